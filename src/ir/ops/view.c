#include "ir/ops.h"

static bool moves_nothing(const Value *x, const Shape *shape, const Strided *walk) {
  return shape_same(&x->shape, shape) && size_is(walk->offset, 0) && strided_is_dense(walk, shape);
}

Value *op_view(Graph *g, Value *x, const Shape *shape, const Strided *walk) {
  // A body may never run, as in a scan of no steps. Only then can it take elements from a tensor that has none.
  if (g->parent && size_is(shape_count(&x->shape), 0) && size_lower_bound(shape_count(shape)) > 0)
    return op_broadcast(g, op_number(g, x->type, 0), shape);
  Strided merged = *walk;
  while (!moves_nothing(x, shape, &merged) && value_is(x, OP_VIEW) &&
         strided_compose(&merged, shape, &x->node->as.view, &x->shape, &merged))
    x = x->node->inputs[0];
  if (moves_nothing(x, shape, &merged)) return op_capture(g, x);
  Value *view = op_node(g, OP_VIEW, &x, 1, x->type, shape);
  view->storage = x->storage;
  // Strides that cannot matter are 0, so that equal views look equal.
  view->node->as.view.offset = merged.offset;
  for (int axis = 0; axis < shape->rank; ++axis)
    if (!size_is(shape->dims[axis], 1)) view->node->as.view.strides[axis] = merged.strides[axis];
  return view;
}

Value *op_reshape(Graph *g, Value *x, const Shape *shape) {
  const Size have = shape_count(&x->shape), want = shape_count(shape);
  if (!size_same(have, want))
    op_check(g, size_equal(have, want), "cannot reshape %s to %s", op_spell_shape(g, &x->shape),
             op_spell_shape(g, shape));
  const Strided dense = strided_dense(shape);
  return op_view(g, x, shape, &dense);
}

Value *op_permute(Graph *g, Value *x, const int *order) {
  const Strided dense = strided_dense(&x->shape);
  Shape shape = {.rank = x->shape.rank};
  Strided walk = {0};
  unsigned seen = 0;
  for (int axis = 0; axis < shape.rank; ++axis) {
    op_require_axis(x, order[axis]);
    if (seen >> order[axis] & 1) fail(FERRULE_INVALID_MODEL, "the permutation names axis %d twice", order[axis]);
    seen |= 1u << order[axis];
    shape.dims[axis] = x->shape.dims[order[axis]];
    walk.strides[axis] = dense.strides[order[axis]];
  }
  return op_view(g, x, &shape, &walk);
}

Value *op_swap_axes(Graph *g, Value *x, int a, int b) {
  op_require_axis(x, a);
  op_require_axis(x, b);
  int order[MAX_RANK];
  for (int axis = 0; axis < MAX_RANK; ++axis) order[axis] = axis == a ? b : axis == b ? a : axis;
  return op_permute(g, x, order);
}

Value *op_unsqueeze(Graph *g, Value *x, int axis) {
  if (axis != x->shape.rank) op_require_axis(x, axis);
  Shape shape = {0};
  for (int i = 0; i <= x->shape.rank; ++i) shape_append(&shape, i == axis ? size_of(1) : x->shape.dims[i - (i > axis)]);
  return op_reshape(g, x, &shape);
}

Value *op_squeeze(Graph *g, Value *x, int axis) {
  op_require_axis(x, axis);
  op_check(g, size_equal(x->shape.dims[axis], size_of(1)), "cannot squeeze axis %d, whose extent is not 1", axis);
  Shape shape = {0};
  for (int i = 0; i < x->shape.rank; ++i)
    if (i != axis) shape_append(&shape, x->shape.dims[i]);
  const Strided dense = strided_dense(&shape);
  return op_view(g, x, &shape, &dense);
}

Value *op_slice(Graph *g, Value *x, int axis, Size start, Size count, Size step) {
  op_require_axis(x, axis);
  Shape shape = x->shape;
  Strided walk = strided_dense(&shape);
  shape.dims[axis] = count;
  walk.offset = size_mul(start, walk.strides[axis]);
  walk.strides[axis] = size_upper_bound(count) <= 1 ? size_of(0) : size_mul(step, walk.strides[axis]);
  return op_view(g, x, &shape, &walk);
}

static Size is_one(Size extent) { return size_equal(extent, size_of(1)); }

Value *op_broadcast(Graph *g, Value *x, const Shape *shape) {
  const int added = shape->rank - x->shape.rank;
  if (added < 0)
    fail(FERRULE_INVALID_MODEL, "cannot broadcast %s to %s", op_spell_shape(g, &x->shape), op_spell_shape(g, shape));
  const Strided dense = strided_dense(&x->shape);
  Strided walk = {0};
  for (int axis = 0; axis < x->shape.rank; ++axis) {
    const Size have = x->shape.dims[axis], want = shape->dims[added + axis];
    if (size_is(have, 1)) continue;
    walk.strides[added + axis] = dense.strides[axis];
    if (size_same(have, want)) continue;
    op_check(g, size_max(is_one(have), size_equal(have, want)), "cannot broadcast %s to %s",
             op_spell_shape(g, &x->shape), op_spell_shape(g, shape));
    walk.strides[added + axis] = size_select(is_one(have), size_of(0), dense.strides[axis]);
  }
  return op_view(g, x, shape, &walk);
}

// op_broadcast checks that the extents fit.
static Size broadcast_extent(Size a, Size b) {
  if (size_same(a, b) || size_is(b, 1)) return a;
  if (size_is(a, 1)) return b;
  const bool a_decides = size_is(is_one(a), 0), b_decides = size_is(is_one(b), 0);
  if (a_decides && b_decides) return size_is_constant(b) || (size_is_late(a) && !size_is_late(b)) ? b : a;
  if (a_decides || b_decides) return a_decides ? a : b;
  if (size_lower_bound(a) > 0 && size_lower_bound(b) > 0) return size_max(a, b);
  return size_mul(size_max(a, b), size_min(size_min(a, b), size_of(1))); // 0 wins over 1
}

Shape op_broadcast_shape(Graph *g, const Shape *a, const Shape *b) {
  Shape shape = {.rank = a->rank > b->rank ? a->rank : b->rank};
  for (int back = 1; back <= shape.rank; ++back) {
    const Size x = back <= a->rank ? a->dims[a->rank - back] : size_of(1);
    const Size y = back <= b->rank ? b->dims[b->rank - back] : size_of(1);
    if (size_is_constant(x) && size_is_constant(y) && x.constant != y.constant && x.constant != 1 && y.constant != 1)
      fail(FERRULE_INVALID_MODEL, "cannot broadcast %s with %s", op_spell_shape(g, a), op_spell_shape(g, b));
    shape.dims[shape.rank - back] = broadcast_extent(x, y);
  }
  return shape;
}
