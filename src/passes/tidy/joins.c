// Makes one view of the neighbouring parts of a concatenation that are evenly spaced slices of one value. A split that
// is joined again then copies nothing, and nor does reversing an image's channels one by one.
#include "passes/pass.h"

// Returns the view that shows `first` and then `second` along the axis, or NULL.
static Value *join(Graph *g, Value *first, Value *second, int axis) {
  if (!value_is(first, OP_VIEW) || !value_is(second, OP_VIEW) || operand(first, 0) != operand(second, 0)) return NULL;
  Strided walk = first->node->as.view;
  const Strided *next = &second->node->as.view;
  const Size extent = first->shape.dims[axis], gap = size_sub(next->offset, walk.offset);
  if (size_is(extent, 1)) walk.strides[axis] = gap;
  if (!size_same(gap, size_mul(extent, walk.strides[axis]))) return NULL;
  for (int i = 0; i < first->shape.rank; ++i)
    if (!size_is(second->shape.dims[i], 1) && !size_same(next->strides[i], walk.strides[i])) return NULL;
  Shape shape = first->shape;
  shape.dims[axis] = size_add(extent, second->shape.dims[axis]);
  return op_view(g, operand(first, 0), &shape, &walk);
}

static void rejoin(Pass *pass, Node *concat) {
  Graph *g = rewrite_at(concat);
  Value **parts = arena_new(pass->scratch, Value *, concat->input_count);
  int count = 0;
  for (int i = 0; i < concat->input_count; ++i) {
    Value *joined = count ? join(g, parts[count - 1], concat->inputs[i], concat->as.axis) : NULL;
    count += !joined;
    parts[count - 1] = joined ? joined : concat->inputs[i];
  }
  if (count < concat->input_count) replace_node(pass, concat, op_concat(g, parts, count, concat->as.axis));
}

void rejoin_slices(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    if (node->op == OP_CONCAT) rejoin(pass, node);
  }
}
