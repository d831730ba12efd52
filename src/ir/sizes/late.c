#include "ir/sizes/late.h"

static void collect(Arena *arena, const Graph *graph, LateSymbols *list) {
  for_each_node (node, graph) {
    vec_each (symbol, &node->binds) vec_push(arena, list, (LateSymbol){*symbol, node});
    for (int b = 0; b < 2 && node->bodies[b]; ++b) collect(arena, node->bodies[b], list);
  }
}

LateSymbols late_symbols(Arena *arena, const Module *module) {
  LateSymbols list = {0};
  collect(arena, module->graph, &list);
  return list;
}

LateValues late_values_blank(Arena *arena, const Module *module) {
  const int count = late_symbols(arena, module).count;
  const LateValues values = {arena_new(arena, int64_t, count), count};
  for (int i = 0; i < count; ++i) values.items[i] = UNSEEN;
  return values;
}

void late_values_read(LateValues values, const Module *module, const Bindings *bindings) {
  Arena *scratch = arena_open();
  const LateSymbols list = late_symbols(scratch, module);
  ensure(list.count == values.count);
  for (int i = 0; i < list.count; ++i) {
    const LateSymbol *late = &list.items[i];
    // A loop leaves its counter one past the last iteration.
    if (bindings_get(bindings, late->symbol, &values.items[i]) && late->binder->op == OP_LOOP &&
        late->symbol == late->binder->as.loop.iteration && values.items[i] > 0)
      --values.items[i];
  }
  arena_close(scratch);
}

void late_values_merge(LateValues values, LateValues more) {
  for (int i = 0; i < values.count && more.count == values.count; ++i)
    if (values.items[i] == UNSEEN || (!values.items[i] && more.items[i] > 0)) values.items[i] = more.items[i];
}

void late_values_apply(LateValues values, const Module *module) {
  if (!values.count) return;
  Arena *scratch = arena_open();
  const LateSymbols list = late_symbols(scratch, module);
  for (int i = 0; i < list.count && list.count == values.count; ++i) {
    const int64_t value = values.items[i];
    // A size that came out empty does not count as seen. A detector may find nothing in seeded noise, but its later
    // layers must still be tuned for what it finds in real pictures.
    const bool empty = !value && list.items[i].binder->op == OP_COMPACT;
    if (value != UNSEEN) symbol_set_likely(list.items[i].symbol, empty ? GUESSED_EXTENT : value);
  }
  arena_close(scratch);
}
