// Gives each reader of an attention mask its own copy of the mask's expression, down to the values that are worth
// storing. A node with one reader is computed inside that reader's kernel, so the mask never reaches memory.
#include "eval/eval.h"
#include "passes/recover/mask_terms.h"

enum { MOST_NODES = 48, MOST_CONSTANT_ELEMENTS = 1 << 24 };

typedef struct Copier {
  Graph *g;
  const Node *attention;
  Table copies;  // for this reader, by value
  Table *shared; // for all readers: better forms of constants, by value
  bool as_tree;  // a generic kernel would store a value that it reads twice
  int count;
} Copier;

// Constant indices that are known to be in range, in 16 bits; or NULL. They then need no checks, and a quarter of the
// loads' bytes.
static Value *narrow_indices(Copier *c, const Node *gather) {
  Value *indices = gather->inputs[1];
  Strided walk;
  const Value *constant = value_view_source(indices, &walk);
  if (!value_is(constant, OP_CONSTANT)) return NULL;
  const int64_t count = shape_count(&constant->shape).constant;
  const int64_t end = min_i64(size_lower_bound(gather->inputs[0]->shape.dims[gather->as.axis]), UINT16_MAX);
  for (int64_t i = 0; i < count; ++i)
    if ((uint64_t)element_get_int(constant->type, constant->node->as.constant.data, i) >= (uint64_t)end) return NULL;
  uint16_t *data = arena_new(c->g->module->arena, uint16_t, count);
  for (int64_t i = 0; i < count; ++i)
    data[i] = (uint16_t)element_get_int(constant->type, constant->node->as.constant.data, i);
  Value *narrow = op_view(c->g, op_constant(c->g, DTYPE_U16, &constant->shape, data), &indices->shape, &walk);
  // The minimum changes nothing, but shows the range to the code that looks the indices up.
  return op_binary_number(c->g, SCALAR_MIN, op_cast(c->g, narrow, DTYPE_I32), (double)end - 1);
}

// A table that lies with its heads innermost, laid out again with its keys there; or NULL.
static Value *with_keys_together(Copier *c, Value *value) {
  Strided walk;
  if (value->shape.rank != 4 || !size_same(value->shape.dims[3], c->attention->inputs[ATTENTION_MASK]->shape.dims[3]) ||
      !value_constant_data(value, &walk) || size_lower_bound(walk.strides[3]) <= 1)
    return NULL;
  Value *known = table_get_pointer(c->shared, value), *core = without_repeats(c->g, value);
  if (known) return known;
  Arena *arena = arena_open();
  HostTensor tensor;
  if (shape_is_constant(&core->shape) && eval_constant(arena, core, MOST_CONSTANT_ELEMENTS, &tensor)) {
    const void *data = arena_copy(c->g->module->arena, tensor.data, host_tensor_bytes(&tensor));
    known = op_broadcast(c->g, op_constant(c->g, value->type, &core->shape, data), &value->shape);
    table_put_pointer(c->shared, value, known);
  }
  arena_close(arena);
  return known;
}

static Value *copy_of(Copier *c, Value *value) {
  Value *copy = table_get_pointer(&c->copies, value);
  const Node *node = value->node;
  if (copy || (node->op == OP_VIEW && (copy = with_keys_together(c, value)))) return copy;
  if (node->op != OP_VIEW && !(attention_recomputes(c->attention, value) && c->count++ < MOST_NODES)) return value;
  Value **inputs = arena_new(c->copies.arena, Value *, node->input_count);
  Value *indices = node->op == OP_GATHER ? narrow_indices(c, node) : NULL;
  for (int i = 0; i < node->input_count; ++i) inputs[i] = i && indices ? indices : copy_of(c, node->inputs[i]);
  copy = node_clone(c->g, node, inputs)->outputs[0];
  if (indices) copy->node->fault = NULL;
  if (!c->as_tree) table_put_pointer(&c->copies, value, copy);
  return copy;
}

static void copy_inputs(Pass *pass, Table *shared, const Node *attention, Node *reader, int first, int end) {
  Copier c = {rewrite_at(reader), attention, {.arena = pass->scratch}, shared, reader != attention, 0};
  for (int i = first; i < end; ++i) node_set_input(reader, i, copy_of(&c, reader->inputs[i]));
}

// The table of blocks reads the mask through a sum, and perhaps a maximum of each row beneath that.
static void copy_for_reductions(Pass *pass, Table *visited, const Node *attention, Value *value, bool in_sum) {
  Node *node = value->node;
  if (table_get_pointer(visited, node)) return;
  table_put_pointer(visited, node, node);
  const bool reduces = node->op == OP_REDUCE && node->as.reduce.kind == (in_sum ? REDUCE_MAX : REDUCE_SUM);
  if (!reduces && node->op != OP_VIEW && node->op != OP_MAP && node->op != OP_PAD) return;
  for (int i = 0; i < node->input_count && !(reduces && in_sum); ++i)
    copy_for_reductions(pass, visited, attention, node->inputs[i], in_sum || reduces);
  if (!reduces) return;
  // Padding hides the mask's extents from attention_recomputes.
  while (node->inputs[0]->use_count == 1 && (value_is(node->inputs[0], OP_VIEW) || value_is(node->inputs[0], OP_PAD)))
    node = node->inputs[0]->node;
  copy_inputs(pass, &(Table){.arena = pass->scratch}, attention, node, 0, 1);
}

void copy_masks(Pass *pass, Graph *graph) {
  Table shared = {.arena = pass->scratch}, visited = shared;
  for_each_node (node, graph) {
    if (node->op != OP_ATTENTION || !attention_input(node, ATTENTION_MASK)) continue;
    Value *blocks = attention_input(node, ATTENTION_BLOCKS);
    if (blocks) copy_for_reductions(pass, &visited, node, blocks, false);
    copy_inputs(pass, &shared, node, node, ATTENTION_MASK,
                ATTENTION_MASK + 1 + !!attention_input(node, ATTENTION_KEPT));
  }
}
