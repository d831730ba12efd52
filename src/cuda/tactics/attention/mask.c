#include "cuda/tactics/attention/mask.h"

#include "cuda/generic/emitter.h"

enum { MOST_NODES = 64 };

// ---- Claiming ----

typedef struct Claim {
  Backend *backend;
  Group *group;
  Group *const *owners;
  Table readings; // by value: how many of its uses are within the group
  Table taken, visited;
} Claim;

// Takes a value's node once every use of the value has been found within the mask.
static void note_use(Claim *c, Value *value) {
  int *count = table_get_pointer(&c->readings, value);
  if (!count) table_put_pointer(&c->readings, value, count = arena_new(c->readings.arena, int, 1));
  if (++*count < value->use_count) return;
  Node *node = value->node;
  if (node->op != OP_VIEW) {
    if (c->owners[node->id] || c->group->nodes.count > MOST_NODES || !attention_recomputes(c->group->anchor, value))
      return;
    group_add_node(c->backend, c->group, node);
    table_put_pointer(&c->taken, value, value);
  }
  for (int i = 0; i < node->input_count; ++i) note_use(c, node->inputs[i]);
}

static void add_leaves(Claim *c, Value *value) {
  if (table_get_pointer(&c->visited, value)) return;
  table_put_pointer(&c->visited, value, value);
  if (value_uniform_element(value) || value_is(value, OP_IOTA) || value_is(value, OP_SIZES)) return;
  if (value_is(value, OP_VIEW) || table_get_pointer(&c->taken, value)) {
    for (int i = 0; i < value->node->input_count; ++i) add_leaves(c, value->node->inputs[i]);
  } else {
    vec_push(c->backend->arena, &c->group->inputs, (Operand){.value = value});
  }
}

void mask_claim(Backend *backend, Group *group, Group *const *owners) {
  Arena *arena = arena_open();
  Claim c = {backend, group, owners, {.arena = arena}, {.arena = arena}, {.arena = arena}};
  Value *mask = attention_input(group->anchor, ATTENTION_MASK), *kept = attention_input(group->anchor, ATTENTION_KEPT);
  note_use(&c, mask);
  if (kept) note_use(&c, kept);
  add_leaves(&c, mask);
  if (kept) add_leaves(&c, kept);
  arena_close(arena);
}

// ---- Costs ----

static bool varies_by_query(const Value *value) {
  return value && !size_is(value->shape.dims[2], 1) &&
         !(value_is(value, OP_VIEW) && size_is(value->node->as.view.strides[2], 0));
}

bool mask_is_padding(const Group *group) {
  const AttentionOperands o = attention_operands(group->anchor, group->anchor->inputs);
  return o.mask && !varies_by_query(o.mask) && !varies_by_query(o.kept);
}

int mask_elements(const Group *group, int keys) {
  return !attention_input(group->anchor, ATTENTION_MASK) ? 0 : mask_is_padding(group) ? keys / 4 : keys / 2;
}

double mask_instructions(const Group *group) {
  enum { PER_LOAD = 2, PER_GATHER = 4 };
  const Attention *attention = group->detail;
  double count = PER_LOAD * (attention->end_leaf - attention->first_leaf);
  vec_each (node, &group->nodes) {
    if ((*node)->position < group->anchor->position) count += (*node)->op == OP_GATHER ? PER_GATHER : 1;
  }
  return count;
}

// ---- Writing ----

static Index parameter(Emitter *e, const char *name, Size extent) {
  return size_is(extent, 1) ? (Index){0} : index_named(e, (Expression){name, false}, extent, (Index){0});
}

// The keys of a thread's two neighbouring columns, `ahead` past its first, one in each lane. Those that may be out of
// range are clamped, which leaves the loads free of conditions.
static Index keys_at(Emitter *e, const AttentionParameters *a, Size keys, bool one_block, int ahead) {
  const Index pair = index_add(e, index_of(size_of(ahead / 2)), parameter(e, "quarter", size_of(4)), size_of(1));
  const char *first = one_block ? "0u" : "first_key";
  Size count;
  if (one_block && ahead + 8 <= keys.constant) return index_lanes(e, pair);
  if (a->key_alignment == a->keys && size_divides(keys, size_of(a->keys), &count)) {
    const Index block = index_define(e, count, "%s / %d", first, a->keys);
    return index_lanes(e, index_add(e, pair, block, size_of(a->keys / 2)));
  }
  if (a->key_alignment % 2 == 0 && size_divides(keys, size_of(2), &count))
    return index_lanes(
        e, index_define(e, count, "min(%s / 2 + (u32)%s, (u32)args.keys / 2 - 1)", first, index_text(e, pair).text));
  const Expression key =
      emit_value(e, "Index", true, "min(%s + (u32)(2 * %s + l), (u32)args.keys - 1)", first, index_text(e, pair).text);
  return index_named(e, key, keys, (Index){0});
}

// Looks through the views itself, so that indices are wide only if what is beneath them needs that.
static Expression element_of(Emitter *e, Value *value, const Index *at) {
  if (!value_is(value, OP_VIEW) || table_get_pointer(&e->context->placements, value))
    return emit_element(e, value, at, ALWAYS);
  Value *source = value->node->inputs[0];
  Index inner[MAX_RANK];
  index_through_view(e, at, &value->shape, &value->node->as.view, &source->shape, inner);
  return element_of(e, source, inner);
}

static void write_elements(Emitter *e, const AttentionOperands *o, const AttentionParameters *a) {
  const Size *scores = o->mask->shape.dims;
  const bool one_block = size_is_constant(scores[3]) && scores[3].constant <= a->keys && a->key_alignment == a->keys;
  // What is the same in every block is computed once for a tile.
  e->hoists = !one_block;
  e->hoists_loads = true;
  emitter_await(e, "first_key");
  emitter_set_lanes(e, 2);
  Index at[MAX_RANK] = {parameter(e, "batch", scores[0]), parameter(e, "head", scores[1])};
  for (int ahead = 0; ahead < a->keys; ahead += 8) {
    at[3] = size_is(scores[3], 1) ? (Index){0} : keys_at(e, a, scores[3], one_block, ahead);
    for (int r = 0; r < 2; ++r) {
      at[2] = parameter(e, r ? "lower_row" : "upper_row", scores[2]);
      const char *added = element_of(e, o->mask, at).text, *kept = o->kept ? element_of(e, o->kept, at).text : "true";
      emit_line(e, "EACH_LANE(2) sink.take(%d, %d + l, %s, %s);", r, ahead / 4, added, kept);
    }
  }
}

void mask_write(KernelWriter *k, const Group *group, const AttentionParameters *a) {
  enum { SLACK = 1 << 24 };
  const Attention *attention = group->detail;
  const AttentionOperands o = attention_operands(group->anchor, group->anchor->inputs);
  Arena *arena = k->backend->arena;
  Context context = {k->backend, arena, {.arena = arena}};
  for (int i = attention->first_leaf; i < attention->end_leaf; ++i)
    table_put_pointer(&context.placements, group->inputs.items[i].value, &group->inputs.items[i].at);
  Emitter *e = emitter_begin(&context, k->name, 0);
  e->k = k;
  if (o.mask) write_elements(e, &o, a);
  kernel_define(k, "WIDE_INDICES", e->reach > INT32_MAX - SLACK);
  text_printf(&k->code,
              "#include \"generic.cuh\"\n\n"
              "template <class Sink>\nDEVICE auto mask_reader(const Arguments &args, Index batch, Index head, Index "
              "upper_row, Index lower_row, "
              "Index quarter) {\n%s  return [=, &args](u32 first_key, Sink &sink) {\n%s  };\n}\n\n",
              text_string(&e->prologue), text_string(&e->body));
}
