// Simplifies index arithmetic that only restates positions. A ramp is a tensor whose elements are a linear function of
// their position. A gather by a ramp becomes a view, and a comparison that the ramps' bounds decide becomes a constant.
// A view of one part of a concatenation becomes a view of that part, and a scatter that replaces every element in order
// becomes its updates.
#include "ir/sizes/ramp.h"
#include "passes/pass.h"

static Value *gather_as_view(Graph *g, const Node *gather) {
  Value *x = gather->inputs[0];
  const Shape *shape = &gather->outputs[0]->shape;
  const int axis = gather->as.axis;
  Strided ramp, walk;
  Size low, high;
  if (!value_as_ramp(gather->inputs[1], &ramp) || !ramp_bounds(&ramp, shape, &low, &high)) return NULL;
  // Negative indices count from the end.
  const Size extent = x->shape.dims[axis], start = size_upper_bound(high) < 0 ? extent : size_of(0);
  if (!size_proves_le(size_of(0), size_add(start, low)) || !size_proves_le(size_plus(size_add(start, high), 1), extent))
    return NULL;
  Value *source = value_view_source(x, &walk);
  const Size step = walk.strides[axis];
  walk.strides[axis] = size_of(0);
  walk.offset = size_add(walk.offset, size_mul(size_add(start, ramp.offset), step));
  for (int i = 0; i < shape->rank; ++i) walk.strides[i] = size_add(walk.strides[i], size_mul(ramp.strides[i], step));
  return op_view(g, source, shape, &walk);
}

static Value *decide_comparison(Graph *g, const Node *map) {
  const Shape *shape = &map->outputs[0]->shape;
  Strided margin;
  Size low, high;
  if (!ramp_difference(map->inputs[0], map->inputs[1], &margin) || !ramp_bounds(&margin, shape, &low, &high))
    return NULL;
  const int64_t needed = map->as.scalar == SCALAR_LT;
  const bool always = size_proves_le(size_of(needed), low);
  if (!always && !size_proves_le(high, size_of(needed - 1))) return NULL;
  return op_broadcast(g, op_integer(g, DTYPE_BOOL, always), shape);
}

static Value *view_of_part(Graph *g, const Node *view) {
  enum { MOST_PARTS = 64 };
  const Node *concat = view->inputs[0]->node;
  const Shape *whole = &view->inputs[0]->shape, *shape = &view->outputs[0]->shape;
  if (concat->input_count > MOST_PARTS) return NULL;
  const int axis = concat->as.axis;
  // The position along the joined axis is a ramp over the concatenation, and so over the view.
  Strided along = {0}, positions;
  along.strides[axis] = size_of(1);
  Size low, high, start = size_of(0);
  if (!strided_compose(&view->as.view, shape, &along, whole, &positions) ||
      !ramp_bounds(&positions, shape, &low, &high))
    return NULL;
  for (int i = 0; i < concat->input_count; ++i) {
    Value *part = concat->inputs[i];
    const Size end = size_add(start, part->shape.dims[axis]);
    Strided within = strided_dense(&part->shape), walk;
    within.offset = size_times(size_mul(start, within.strides[axis]), -1);
    if (size_proves_le(start, low) && size_proves_le(size_plus(high, 1), end) &&
        strided_compose(&view->as.view, shape, &within, whole, &walk))
      return op_view(g, part, shape, &walk);
    start = end;
  }
  return NULL;
}

static bool counts_along(Value *indices, int axis) {
  Strided ramp, walk;
  const Shape *shape = &indices->shape;
  Value *source = value_view_source(indices, &walk);
  if (size_same(shape->dims[axis], shape_count(&source->shape)) && size_same(shape->dims[axis], shape_count(shape)) &&
      size_is(walk.offset, 0) && strided_is_dense(&walk, shape))
    return value_as_ramp(source, &ramp) && size_is(ramp.offset, 0) && strided_is_dense(&ramp, &source->shape);
  bool counts = value_as_ramp(indices, &ramp) && size_is(ramp.offset, 0);
  for (int i = 0; counts && i < shape->rank; ++i)
    counts = size_is(shape->dims[i], 1) || size_is(ramp.strides[i], i == axis);
  return counts;
}

static bool replaces_all(const Node *scatter) {
  return scatter->as.scatter.kind == REDUCE_REPLACE &&
         shape_same(&scatter->inputs[0]->shape, &scatter->inputs[2]->shape) &&
         counts_along(scatter->inputs[1], scatter->as.scatter.axis);
}

static Value *restate(Graph *g, const Node *node) {
  if (node->output_count != 1 || size_is(shape_count(&node->outputs[0]->shape), 0)) return NULL;
  if (node->op == OP_SCATTER) return replaces_all(node) ? node->inputs[2] : NULL;
  if (node->op == OP_GATHER) return gather_as_view(g, node);
  if (node_is_map(node, SCALAR_LT) || node_is_map(node, SCALAR_LE)) return decide_comparison(g, node);
  return node->op == OP_VIEW && value_is(node->inputs[0], OP_CONCAT) ? view_of_part(g, node) : NULL;
}

void simplify_indices(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    Value *simpler = restate(rewrite_at(node), node);
    if (simpler)
      replace_node(pass, node, simpler);
    else if (node->op == OP_VIEW)
      merge_view(pass, node);
  }
}
