// Where every operand of a map or a gather repeats along an axis, computes one slice and repeats that.
#include "passes/pass.h"

static unsigned redundant_axes(const Node *node) {
  if (node->op == OP_GATHER)
    return repeated_axes(node->inputs[1]) & (repeated_axes(node->inputs[0]) | 1u << node->as.axis);
  if (node->op != OP_MAP) return 0;
  unsigned axes = ~0u;
  for (int i = 0; i < node->input_count; ++i) axes &= repeated_axes(node->inputs[i]);
  return axes;
}

static void delay(Pass *pass, Node *node, unsigned axes) {
  Graph *g = rewrite_at(node);
  Value *inputs[3] = {0};
  for (int i = 0; i < node->input_count; ++i)
    inputs[i] = first_along(g, node->inputs[i], node->op == OP_GATHER && !i ? axes & ~(1u << node->as.axis) : axes);
  Value *slice = node_clone(g, node, inputs)->outputs[0];
  for (int axis = 0; axis < slice->shape.rank; ++axis)
    if (axes >> axis & 1) slice->shape.dims[axis] = size_of(1);
  replace_node(pass, node, op_broadcast(g, slice, &node->outputs[0]->shape));
}

void delay_broadcasts(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    const unsigned axes = redundant_axes(node);
    if (axes) delay(pass, node, axes);
    if (node->op == OP_VIEW) merge_view(pass, node);
  }
}
