// QLinearConv, QLinearMatMul, ConvInteger and MatMulInteger sum in int32. Where those sums are only turned into floats,
// they are the same as products of operands that are dequantised with a scale of 1.
#include "passes/precision/quantised.h"

static bool is_widened_codes(const Value *value) {
  return is_map(value, SCALAR_CAST) && (operand(value, 0)->type == DTYPE_I8 || operand(value, 0)->type == DTYPE_U8);
}

// The value as 8-bit codes, or NULL. Constant folding has widened what was constant.
static Value *as_codes(Graph *g, Value *value, DType type) {
  if (value_is(value, OP_VIEW)) {
    Value *source = as_codes(g, operand(value, 0), type);
    return source ? op_view(g, source, &value->shape, &value->node->as.view) : NULL;
  }
  if (is_widened_codes(value)) return operand(value, 0)->type == type ? operand(value, 0) : NULL;
  if (!value_is(value, OP_CONSTANT)) return NULL;
  const int32_t *wide = value->node->as.constant.data;
  const int64_t count = shape_count(&value->shape).constant;
  const int lowest = (int)dtype_info(type)->lowest;
  uint8_t *codes = arena_new(g->module->arena, uint8_t, count);
  for (int64_t i = 0; i < count; ++i) {
    if (wide[i] < lowest || wide[i] > lowest + UINT8_MAX) return NULL;
    codes[i] = (uint8_t)wide[i];
  }
  return op_constant(g, type, &value->shape, codes);
}

static Value *dequantized_input(Graph *g, Value *x) {
  if (value_is(x, OP_VIEW)) {
    Value *source = dequantized_input(g, operand(x, 0));
    return source ? op_view(g, source, &x->shape, &x->node->as.view) : NULL;
  }
  Value *widened = is_map(x, SCALAR_SUB) ? operand(x, 0) : x;
  if (!is_widened_codes(widened)) return NULL;
  Value *codes = operand(widened, 0);
  Value *zero_point = widened == x ? op_number(g, codes->type, 0) : as_codes(g, operand(x, 1), codes->type);
  return zero_point ? op_dequantize(g, codes, op_number(g, DTYPE_F32, 1), zero_point) : NULL;
}

// Weights have lost their zero points, so they may need 9 bits.
static Value *dequantized_weights(Graph *g, Value *w) {
  if (value_is(w, OP_VIEW)) {
    Value *source = dequantized_weights(g, operand(w, 0));
    return source ? op_view(g, source, &w->shape, &w->node->as.view) : NULL;
  }
  if (!value_is_weight(w)) return NULL;
  return op_dequantize(g, w, op_number(g, DTYPE_F32, 1), op_number(g, DTYPE_I32, 0));
}

static void visit_cast(Pass *pass, Node *cast) {
  Value *sums = cast->inputs[0], *bias = NULL;
  if (is_map(sums, SCALAR_ADD) && sums->use_count == 1) {
    bias = operand(sums, 1);
    sums = operand(sums, 0);
  }
  Node *product = sums->node;
  if (!is_product(product) || sums->use_count != 1) return;
  Graph *g = rewrite_at(cast);
  g->module->origin = product->origin;
  Value *operands[] = {dequantized_input(g, product->inputs[0]), dequantized_weights(g, product->inputs[1])};
  if (!operands[0] || !operands[1]) return;
  Value *y = node_clone(g, product, operands)->outputs[0];
  y->type = y->storage = DTYPE_F32;
  replace_node(pass, cast, bias ? op_add(g, y, op_cast(g, bias, DTYPE_F32)) : y);
}

void dequantize_integer_products(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    if (node_is_map(node, SCALAR_CAST) && node->inputs[0]->type == DTYPE_I32 && node->outputs[0]->type == DTYPE_F32)
      visit_cast(pass, node);
  }
}
