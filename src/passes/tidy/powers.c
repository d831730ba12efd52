// Spells small constant powers as products, quotients and square roots.
#include <math.h>

#include "passes/pass.h"

// pow(x, 0.5) differs from the square root at -0 and at minus infinity.
static Value *half_power(Graph *g, Value *x) {
  Value *root = op_unary(g, SCALAR_ABS, op_unary(g, SCALAR_SQRT, x));
  return op_select(g, op_binary_number(g, SCALAR_EQ, x, -INFINITY), op_number(g, x->type, INFINITY), root);
}

static Value *spell_power(Graph *g, Value *x, double exponent) {
  if (exponent == 1) return x;
  if (exponent == 2) return op_mul(g, x, x);
  if (exponent == 3) return op_mul(g, op_mul(g, x, x), x);
  if (!dtype_is_float(x->type)) return NULL;
  if (exponent == 0.5) return half_power(g, x);
  if (exponent == -0.5 || exponent == -1) return op_div(g, op_number(g, x->type, 1), spell_power(g, x, -exponent));
  return NULL;
}

void spell_out_powers(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    double exponent;
    if (!node_is_map(node, SCALAR_POW) || !uniform_number(node->inputs[1], &exponent)) continue;
    Value *result = spell_power(rewrite_at(node), node->inputs[0], exponent);
    if (result) replace_node(pass, node, result);
  }
}
