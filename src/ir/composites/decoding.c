#include "ir/composites/decoding.h"

#include "ir/ops.h"

static Shape with_extent(Shape shape, int axis, Size extent) {
  shape.dims[axis] = extent;
  return shape;
}

static Shape with_last_axis(Shape shape, Size extent) {
  shape_append(&shape, extent);
  return shape;
}

// Returns x with that shape, and adds a run-time check that its own shape is equal.
static Value *conformed(Graph *g, Value *x, const Shape *shape, const char *what) {
  if (x->shape.rank != shape->rank) fail(FERRULE_INVALID_MODEL, "%s differ in rank", what);
  for (int axis = 0; axis < shape->rank; ++axis) op_check_equal(g, x->shape.dims[axis], shape->dims[axis], what);
  const Strided dense = strided_dense(shape);
  return op_view(g, x, shape, &dense);
}

Value *op_append(Graph *g, Value *cache, Value *rows, Value *starts, Size extent, AppendAttributes append) {
  op_require_same_type(cache, rows);
  op_require_axis(cache, append.axis);
  op_require_axis(rows, append.axis);
  ensure(starts->shape.rank == 1 && (append.axis || size_is(starts->shape.dims[0], 1)));
  const Shape shape = with_extent(rows->shape, append.axis, extent);
  const Shape stored = with_extent(shape, append.axis, cache->shape.dims[append.axis]);
  Value *inputs[] = {conformed(g, cache, &stored, "the extents of the cache and of its new rows"), rows,
                     op_broadcast(g, op_cast(g, starts, DTYPE_I64), &SHAPE(append.axis ? shape.dims[0] : size_of(1)))};
  Value *result = op_node(g, OP_APPEND, inputs, COUNT_OF(inputs), cache->type, &shape);
  result->node->as.append = append;
  return result;
}

Value *op_routed(Graph *g, Value *rows, Value *weights, Value *experts) {
  op_require_same_type(rows, weights);
  ensure(weights->shape.rank == 3 && rows->shape.rank && dtype_is_float(rows->type));
  const int last = rows->shape.rank - 1;
  const Shape own = with_extent(rows->shape, last, weights->shape.dims[1]);
  const Shape all = with_last_axis(experts->shape, weights->shape.dims[1]);
  const Shape shape = with_last_axis(experts->shape, weights->shape.dims[2]);
  rows = op_broadcast(g, conformed(g, rows, &own, "the widths of the rows and of the experts"), &all);
  return op_node(g, OP_ROUTED, (Value *[]){rows, weights, op_cast(g, experts, DTYPE_I64)}, 3, rows->type, &shape);
}

bool decoding_is_well_formed(const Node *node) {
  Value *const *in = node->inputs;
  const Value *result = node->outputs[0];
  if (in[0]->type != result->type || in[1]->type != result->type || in[2]->type != DTYPE_I64) return false;
  if (node->op == OP_ROUTED) {
    if (in[ROUTED_WEIGHTS]->shape.rank != 3) return false;
    const Shape rows = with_last_axis(in[ROUTED_EXPERTS]->shape, in[ROUTED_WEIGHTS]->shape.dims[1]);
    const Shape results = with_last_axis(in[ROUTED_EXPERTS]->shape, in[ROUTED_WEIGHTS]->shape.dims[2]);
    return shape_same(&in[ROUTED_ROWS]->shape, &rows) && shape_same(&result->shape, &results);
  }
  const int axis = node->as.append.axis;
  for (int i = APPEND_CACHE; i <= APPEND_ROWS; ++i) {
    const Shape expected = with_extent(result->shape, axis, in[i]->shape.dims[axis]);
    if (!shape_same(&in[i]->shape, &expected)) return false;
  }
  return shape_same(&in[APPEND_STARTS]->shape, &SHAPE(axis ? result->shape.dims[0] : size_of(1)));
}

static Value *decompose_append(Graph *g, const Node *node, Value *const *inputs) {
  const Shape *shape = &node->outputs[0]->shape;
  const int axis = node->as.append.axis;
  Value *cache = inputs[APPEND_CACHE], *rows = inputs[APPEND_ROWS], *zero = op_number(g, cache->type, 0);
  Shape column = inputs[APPEND_STARTS]->shape;
  while (column.rank < shape->rank) shape_append(&column, size_of(1));
  Value *row =
      op_sub(g, op_iota_along(g, shape->dims[axis], axis, shape->rank), op_reshape(g, inputs[APPEND_STARTS], &column));
  const Size before[MAX_RANK] = {0};
  Size after[MAX_RANK] = {0};
  after[axis] = size_sub(shape->dims[axis], cache->shape.dims[axis]);
  cache = op_pad(g, cache, before, after, zero);
  // Past the last of the rows, a gather reads zeros.
  Value *gathered = op_gather(g, rows, row, axis), *keeps = op_binary_number(g, SCALAR_LT, row, 0);
  if (!node->as.append.clears)
    keeps = op_binary(g, SCALAR_OR, keeps, op_binary(g, SCALAR_LE, op_size(g, rows->shape.dims[axis]), row));
  return op_select(g, keeps, cache, gathered);
}

// As a sum of products, which a generic kernel computes without a copy of the chosen matrices.
static Value *decompose_routed(Graph *g, Value *const *inputs) {
  const int depth_axis = inputs[ROUTED_EXPERTS]->shape.rank;
  Value *chosen = op_take(g, inputs[ROUTED_WEIGHTS], inputs[ROUTED_EXPERTS], 0);
  Value *terms = op_mul(g, op_unsqueeze(g, inputs[ROUTED_ROWS], depth_axis + 1), chosen);
  return op_squeeze(g, op_reduce(g, terms, REDUCE_SUM, 1u << depth_axis), depth_axis);
}

Value *decoding_decompose(Graph *g, const Node *node, Value *const *inputs) {
  return node->op == OP_APPEND ? decompose_append(g, node, inputs) : decompose_routed(g, inputs);
}
