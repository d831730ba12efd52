// Recovers softmax from e / sum(e), where e is exp(x - max(x)). A softmax of x - max(x) is one of x.
#include "passes/pass.h"

// If the value is a reduction of x repeated back to x's shape, returns the reduced axes; else 0.
static unsigned spread_reduction(Value *value, Reduction kind, const Value *x) {
  if (!value_is(value, OP_VIEW) || !value_is(operand(value, 0), OP_REDUCE)) return 0;
  const Node *reduce = operand(value, 0)->node;
  const Strided *walk = &value->node->as.view, dense = strided_dense(&reduce->outputs[0]->shape);
  if (reduce->as.reduce.kind != kind || reduce->inputs[0] != x || !size_is(walk->offset, 0)) return 0;
  for (int axis = 0; axis < x->shape.rank; ++axis) {
    const Size stride = reduce->as.reduce.axes >> axis & 1 ? size_of(0) : dense.strides[axis];
    if (!size_is(x->shape.dims[axis], 1) && !size_same(walk->strides[axis], stride)) return 0;
  }
  return reduce->as.reduce.axes;
}

static void drop_shift(Node *softmax) {
  Value *shifted = softmax->inputs[0];
  if (is_map(shifted, SCALAR_SUB) &&
      spread_reduction(operand(shifted, 1), REDUCE_MAX, operand(shifted, 0)) == 1u << softmax->as.axis)
    node_set_input(softmax, 0, operand(shifted, 0));
}

void recover_softmax(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    if (node->op == OP_SOFTMAX) drop_shift(node);
    if (!node_is_map(node, SCALAR_DIV) || !is_map(node->inputs[0], SCALAR_EXP)) continue;
    Value *powers = node->inputs[0], *shifted = operand(powers, 0);
    if (!is_map(shifted, SCALAR_SUB) || powers->use_count != 2) continue;
    Value *x = operand(shifted, 0);
    const unsigned axes = spread_reduction(node->inputs[1], REDUCE_SUM, powers);
    if (__builtin_popcount(axes) == 1 && spread_reduction(operand(shifted, 1), REDUCE_MAX, x) == axes)
      replace_node(pass, node, op_softmax(rewrite_at(node), x, __builtin_ctz(axes)));
  }
}
