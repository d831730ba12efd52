#include "ir/composite.h"

#include <math.h>

#include "ir/ops.h"

static Value *softmax(Graph *g, Value *x, int axis) {
  Value *powers = op_unary(g, SCALAR_EXP, op_sub(g, x, op_reduce(g, x, REDUCE_MAX, 1u << axis)));
  return op_div(g, powers, op_reduce(g, powers, REDUCE_SUM, 1u << axis));
}

// [B, G, S, D] as [B, heads, S, D], each of the G heads serving its neighbours.
static Value *repeat_heads(Graph *g, Value *x, Size heads) {
  const Size *dims = x->shape.dims;
  if (size_same(dims[1], heads)) return x;
  x = op_broadcast(g, op_unsqueeze(g, x, 2), &SHAPE(dims[0], dims[1], size_div(heads, dims[1]), dims[2], dims[3]));
  return op_reshape(g, x, &SHAPE(dims[0], heads, dims[2], dims[3]));
}

static Value *attention(Graph *g, const Node *node, Value *const *inputs) {
  const AttentionAttributes *as = &node->as.attention;
  const Size heads = inputs[0]->shape.dims[1];
  Value *products = op_matmul(g, inputs[0], op_swap_axes(g, repeat_heads(g, inputs[1], heads), 2, 3));
  Value *scores = op_binary_number(g, SCALAR_MUL, products, as->scale);
  Value *hidden = op_number(g, scores->type, -INFINITY);
  if (node->input_count > 3) scores = op_add(g, scores, inputs[3]);
  if (as->causal) {
    Value *last_seen = op_add(g, op_iota_along(g, scores->shape.dims[2], 2, 4), op_size(g, as->causal_offset));
    scores = op_select(g, op_binary(g, SCALAR_LE, op_iota(g, scores->shape.dims[3]), last_seen), scores, hidden);
  }
  Value *weights = softmax(g, scores, 3);
  if (as->zero_masked_rows) {
    Value *masked = op_binary(g, SCALAR_EQ, op_reduce(g, scores, REDUCE_MAX, 1u << 3), hidden);
    weights = op_select(g, masked, op_number(g, scores->type, 0), weights);
  }
  Value *result = op_matmul(g, weights, repeat_heads(g, inputs[2], heads));
  products->node->arithmetic = result->node->arithmetic = node->arithmetic;
  return result;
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
  case OP_ATTENTION: return attention(g, node, inputs);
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
