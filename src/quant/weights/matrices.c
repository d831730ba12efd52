#include "quant/weights/matrices.h"

#include <inttypes.h>

#include "base/integer.h"
#include "base/table.h"
#include "base/text.h"
#include "ir/ops.h"
#include "ir/weight.h"

// ---- Finding ----

typedef struct Finder {
  Arena *arena;
  bool *varies; // by value id
  Table names;  // to the number of products that had each
  Matrices found;
} Finder;

static void spell_expression(Text *text, const Value *value) {
  const Node *node = value->node;
  text_printf(text, "(%d %d", node->op, value->type);
  if (node->op == OP_CONSTANT) text_printf(text, " %p", node->as.constant.data);
  if (node->op == OP_MAP) text_printf(text, " %d", node->as.scalar);
  if (node->op == OP_CONCAT || node->op == OP_GATHER) text_printf(text, " %d", node->as.axis);
  if (node->op == OP_VIEW) text_printf(text, " %" PRId64, node->as.view.offset.constant);
  for (int axis = 0; axis < value->shape.rank; ++axis)
    text_printf(text, " %" PRId64 ":%" PRId64, value->shape.dims[axis].constant,
                node->op == OP_VIEW ? node->as.view.strides[axis].constant : 0);
  for (int i = 0; i < node->input_count; ++i) spell_expression(text, node->inputs[i]);
  text_printf(text, ")");
}

// Returns false unless the operand is one matrix, or one for each expert.
static bool describe(Arena *arena, Matrix *matrix) {
  const Shape *shape = &matrix->weight->shape;
  const bool is_routed = matrix->node->op == OP_ROUTED;
  Strided walk;
  const Value *source = value_view_source(matrix->weight, &walk);
  int64_t extents[] = {1, 1, 1}, strides[] = {0, 0, 0};
  for (int axis = 0; axis < shape->rank; ++axis) {
    const int place = axis + COUNT_OF(extents) - shape->rank;
    if (place < !is_routed) {
      if (!size_is(shape->dims[axis], 1) && !size_is(walk.strides[axis], 0)) return false;
      continue;
    }
    if (!size_is_constant(shape->dims[axis])) return false;
    extents[place] = shape->dims[axis].constant;
    strides[place] = walk.strides[axis].constant;
  }
  Text text = {.arena = arena};
  for (int i = 0; i < COUNT_OF(extents); ++i) text_printf(&text, "%" PRId64 ":%" PRId64 " ", extents[i], strides[i]);
  text_printf(&text, "%" PRId64, walk.offset.constant);
  spell_expression(&text, source);
  matrix->identity = text_string(&text);
  matrix->experts = extents[0];
  matrix->depth = extents[1];
  matrix->columns = extents[2];
  return strides[1] && strides[2] && matrix_count(matrix) > LARGE_WEIGHT;
}

static const char *next_key(Finder *f, const Node *node) {
  const char *name = node->origin.count ? node->origin.sources[0]->name : "";
  int *count = table_get_string(&f->names, name);
  if (!count) table_put_string(&f->names, name, count = arena_new(f->arena, int, 1));
  return ++*count == 1 ? name : arena_printf(f->arena, "%s#%d", name, *count);
}

static void find_in(Finder *f, const Graph *graph) {
  for_each_node (node, graph) {
    bool varies = node->op == OP_INPUT || node_is_opaque(node);
    for (int i = 0; i < node->input_count; ++i) varies |= f->varies[node->inputs[i]->id];
    for (int i = 0; i < node->output_count; ++i) f->varies[node->outputs[i]->id] = varies;
    for (int b = 0; b < 2 && node->bodies[b]; ++b) find_in(f, node->bodies[b]);
    if (node->op != OP_MATMUL && node->op != OP_ROUTED) continue;
    Matrix matrix = {.node = node, .key = next_key(f, node), .weight = node->inputs[1]};
    if (varies && matrix.weight->type == DTYPE_F32 && value_is_large_weight(matrix.weight) &&
        !weight_form(matrix.weight).quantised && describe(f->arena, &matrix))
      vec_push(f->arena, &f->found, matrix);
  }
}

Matrices matrices_find(Arena *arena, const Module *module) {
  Finder f = {arena, arena_new(arena, bool, module->value_count), {.arena = arena}, {0}};
  find_in(&f, module->graph);
  return f.found;
}

// ---- Replacing ----

// The form that the importer gives a model's own blocks, so that the passes and the kernels treat both alike.
static Value *op_blocks(Graph *g, const Matrix *matrix, const Blocks *blocks) {
  const int64_t per_column = ceil_div(matrix->depth, blocks->block), padded = per_column * blocks->block;
  const Size rows = size_of(matrix->experts * matrix->columns), depth = size_of(matrix->depth);
  const Size zero = size_of(0), one = size_of(1);
  Value *codes = op_constant(g, DTYPE_U8, &SHAPE(rows, size_of(padded * blocks->bits / 8)), blocks->codes);
  if (blocks->bits == 4) codes = op_unpack_nibbles(g, codes, DTYPE_U4);
  Value *scales =
      op_cast(g, op_constant(g, DTYPE_BF16, &SHAPE(rows, size_of(per_column), one), blocks->scales), DTYPE_F32);
  scales = op_broadcast(g, scales, &SHAPE(rows, size_of(per_column), size_of(blocks->block)));
  scales = op_reshape(g, scales, &codes->shape);
  Value *values = op_dequantize(g, op_slice(g, codes, 1, zero, depth, one), op_slice(g, scales, 1, zero, depth, one),
                                op_number(g, codes->type, 1 << (blocks->bits - 1)));
  if (matrix->node->op == OP_ROUTED)
    values = op_reshape(g, values, &SHAPE(size_of(matrix->experts), size_of(matrix->columns), depth));
  return op_broadcast(g, op_swap_axes(g, values, values->shape.rank - 2, values->shape.rank - 1),
                      &matrix->weight->shape);
}

static void remove_if_unused(Value *value) {
  Node *node = value->node;
  if (!node->graph || value->uses) return;
  node_remove(node);
  for (int i = 0; i < node->input_count; ++i) remove_if_unused(node->inputs[i]);
}

void matrix_set(const Matrix *matrix, const Blocks *blocks) {
  Node *node = matrix->node;
  Graph *g = rewrite_at(node);
  Node *before = node->previous;
  Value *old = node->inputs[1];
  node_set_input(node, 1, blocks ? op_blocks(g, matrix, blocks) : weight_clone(g, matrix->weight));
  // Views that merged leave their first forms behind, and an unused node is still evaluated.
  for (Node *made = node->previous, *previous; made != before; made = previous) {
    previous = made->previous;
    if (!made->outputs[0]->uses) node_remove(made);
  }
  g->cursor = NULL;
  remove_if_unused(old);
}
