#include "ir/composites/composite.h"

#include "ir/composites/attention.h"
#include "ir/composites/decoding.h"
#include "ir/ops.h"

static Value *softmax(Graph *g, Value *x, int axis) {
  Value *powers = op_unary(g, SCALAR_EXP, op_sub(g, x, op_reduce(g, x, REDUCE_MAX, 1u << axis)));
  return op_div(g, powers, op_reduce(g, powers, REDUCE_SUM, 1u << axis));
}

static Value *quantize(Graph *g, const Node *node, Value *const *inputs) {
  const DType type = inputs[2]->type;
  Value *x = op_div(g, inputs[0], inputs[1]);
  if (!dtype_is_float(type)) x = op_unary(g, SCALAR_ROUND, x);
  if (!value_is_uniform(inputs[2], 0)) x = op_add(g, x, op_cast(g, inputs[2], DTYPE_F32));
  if (node->as.saturate) {
    x = op_binary_number(g, SCALAR_MAX, x, dtype_info(type)->lowest);
    x = op_binary_number(g, SCALAR_MIN, x, dtype_info(type)->highest);
  }
  return op_cast(g, x, type);
}

static Value *dequantize(Graph *g, Value *const *inputs) {
  Value *x = op_cast(g, inputs[0], DTYPE_F32);
  if (!value_is_uniform(inputs[2], 0)) x = op_sub(g, x, op_cast(g, inputs[2], DTYPE_F32));
  return op_mul(g, x, inputs[1]);
}

Value *composite_decompose(Graph *g, const Node *node, Value *const *inputs) {
  switch (node->op) {
  case OP_SOFTMAX: return softmax(g, inputs[0], node->as.axis);
  case OP_ATTENTION: return attention_decompose(g, node, inputs);
  case OP_APPEND:
  case OP_ROUTED: return decoding_decompose(g, node, inputs);
  case OP_QUANTIZE: return quantize(g, node, inputs);
  default: ensure(node->op == OP_DEQUANTIZE); return dequantize(g, inputs);
  }
}

void composite_expand(Node *node) {
  Value *result = composite_decompose(rewrite_at(node), node, node->inputs);
  result->storage = node->outputs[0]->storage;
  value_replace(node->outputs[0], result);
  node_remove(node);
}
