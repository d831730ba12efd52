// Reading sizes: their values, their symbols and their text.
#include <inttypes.h>

#include "base/table.h"
#include "ir/sizes/size_float.h"

// A symbol's slot holds a value if its epoch is not 0. Any other atom's holds one if its epoch is the current one.
typedef struct CachedAtom {
  int64_t value;
  uint64_t epoch;
} CachedAtom;

struct Bindings {
  Arena *arena;
  Vec(CachedAtom) slots;
  uint64_t epoch;
};

Bindings *bindings_create(Arena *arena) {
  Bindings *bindings = arena_new(arena, Bindings, 1);
  bindings->arena = arena;
  bindings->epoch = 1;
  return bindings;
}

void bindings_clear(Bindings *bindings) { bindings->slots.count = 0; }

static void remember(Bindings *bindings, const Atom *atom, int64_t value) {
  while (bindings->slots.count <= atom->id) vec_push(bindings->arena, &bindings->slots, (CachedAtom){0});
  bindings->slots.items[atom->id] = (CachedAtom){value, bindings->epoch};
}

void bindings_set(Bindings *bindings, const Symbol *symbol, int64_t value) {
  if (value < symbol->min || value > symbol->max)
    fail(FERRULE_INVALID_ARGUMENT, "%s is %" PRId64 ", outside its range of %" PRId64 " to %" PRId64, symbol->name,
         value, symbol->min, symbol->max);
  int64_t old;
  if (bindings_get(bindings, symbol, &old) && old == value) return;
  ++bindings->epoch;
  remember(bindings, symbol, value);
}

bool bindings_get(const Bindings *bindings, const Symbol *symbol, int64_t *value) {
  if (symbol->id >= bindings->slots.count) return false;
  const CachedAtom slot = bindings->slots.items[symbol->id];
  if (symbol->kind == ATOM_SYMBOL ? !slot.epoch : slot.epoch != bindings->epoch) return false;
  *value = slot.value;
  return true;
}

static bool eval_atom(const Atom *atom, Bindings *bindings, int64_t *value) {
  if (bindings_get(bindings, atom, value)) return true;
  int64_t a, b;
  if (atom->kind == ATOM_SYMBOL || !size_try_eval(atom->a, bindings, &a) || !size_try_eval(atom->b, bindings, &b))
    return false;
  switch (atom->kind) {
  case ATOM_DIV: *value = floor_div(a, b); break;
  case ATOM_MIN: *value = min_i64(a, b); break;
  case ATOM_MAX: *value = max_i64(a, b); break;
  case ATOM_PRODUCT: *value = checked_mul(a, b); break;
  default: *value = float_atom_value(atom->kind, a, b); break;
  }
  remember(bindings, atom, *value);
  return true;
}

bool size_try_eval(Size size, Bindings *bindings, int64_t *value) {
  int64_t total = size.constant;
  for (int i = 0; size.sum && i < size.sum->count; ++i) {
    const Term *term = &size.sum->terms[i];
    int64_t product = term->coefficient, factor;
    for (int f = 0; f < term->degree; ++f) {
      if (!eval_atom(term->factors[f], bindings, &factor)) return false;
      product = checked_mul(product, factor);
    }
    total = checked_add(total, product);
  }
  *value = total;
  return true;
}

int64_t size_eval(Size size, Bindings *bindings) {
  int64_t value;
  if (size_try_eval(size, bindings, &value)) return value;
  Text text = {.arena = arena_open()};
  size_print(&text, size);
  fail(FERRULE_INTERNAL_ERROR, "internal error: the size %s has no value yet", text_string(&text));
}

typedef struct Search {
  bool (*test)(const Symbol *, const void *);
  const void *argument;
  Table visited;
} Search;

static bool search_size(Search *search, Size size) {
  for (int i = 0; size.sum && i < size.sum->count; ++i)
    for (int f = 0; f < size.sum->terms[i].degree; ++f) {
      const Atom *atom = size.sum->terms[i].factors[f];
      if (atom->kind == ATOM_SYMBOL) {
        if (search->test(atom, search->argument)) return true;
      } else if (!table_get_pointer(&search->visited, atom)) {
        table_put_pointer(&search->visited, atom, atom);
        if (search_size(search, atom->a) || search_size(search, atom->b)) return true;
      }
    }
  return false;
}

bool size_any_symbol(Size size, bool (*test)(const Symbol *, const void *), const void *argument) {
  if (!size.sum) return false;
  Search search = {test, argument, {.arena = arena_open()}};
  const bool found = search_size(&search, size);
  arena_close(search.visited.arena);
  return found;
}

static void print_size(Text *text, Size size, int depth);
static void print_atom(Text *text, const Atom *atom, bool is_code, int depth);

// Extents and codes look alike, so the operation says which its operands are.
static void print_operand(Text *text, Size size, bool is_code, int depth) {
  const Atom *atom = size_as_atom(size);
  if (is_code && size_is_constant(size))
    text_printf(text, "%g", float_of_code(size.constant));
  else if (atom)
    print_atom(text, atom, is_code, depth);
  else
    print_size(text, size, depth);
}

static void print_atom(Text *text, const Atom *atom, bool is_code, int depth) {
  static const char *const names[ATOM_KIND_END] = {
      [ATOM_DIV] = "div",           [ATOM_MIN] = "min",          [ATOM_MAX] = "max",        [ATOM_PRODUCT] = "mul",
      [ATOM_FLOAT_ADD] = "fadd",    [ATOM_FLOAT_MUL] = "fmul",   [ATOM_FLOAT_DIV] = "fdiv", [ATOM_FLOAT_SQRT] = "sqrt",
      [ATOM_FLOAT_FLOOR] = "floor", [ATOM_FLOAT_ROUND] = "round"};
  if (atom->kind == ATOM_SYMBOL || !depth) {
    text_printf(text, "%s", atom->name ? atom->name : "...");
    return;
  }
  is_code = (is_code || atom->kind > ATOM_PRODUCT) && atom->kind != ATOM_FLOAT_OF_INTEGER;
  if (!names[atom->kind]) { // a conversion
    print_operand(text, atom->a, is_code, depth);
    return;
  }
  text_printf(text, "%s(", names[atom->kind]);
  print_operand(text, atom->a, is_code, depth - 1);
  if (atom->kind < ATOM_FLOAT_SQRT) {
    text_printf(text, ", ");
    print_operand(text, atom->b, is_code, depth - 1);
  }
  text_printf(text, ")");
}

static uint64_t magnitude(int64_t x) { return x < 0 ? -(uint64_t)x : (uint64_t)x; }

static void print_size(Text *text, Size size, int depth) {
  if (!size.sum) {
    text_printf(text, "%" PRId64, size.constant);
    return;
  }
  for (int i = 0; i < size.sum->count; ++i) {
    const Term *term = &size.sum->terms[i];
    text_printf(text, "%s", term->coefficient < 0 ? (i ? " - " : "-") : (i ? " + " : ""));
    if (magnitude(term->coefficient) != 1) text_printf(text, "%" PRIu64 "*", magnitude(term->coefficient));
    for (int f = 0; f < term->degree; ++f) {
      if (f) text_printf(text, "*");
      print_atom(text, term->factors[f], false, depth);
    }
  }
  if (size.constant) text_printf(text, " %c %" PRIu64, size.constant < 0 ? '-' : '+', magnitude(size.constant));
}

void size_print(Text *text, Size size) { print_size(text, size, 4); }
