// Recovers GELU from its spelling with erf, and shortens its spelling with tanh to x * sigmoid(x * (a + b * x * x)).
#include <math.h>

#include "passes/pass.h"

enum { MOST_DEPTH = 5 };

// Equal to the few last places that an exporter's constants may differ in.
static bool is_near(double number, double wanted) { return fabs(number - wanted) <= 3e-7 * fabs(wanted); }

// A polynomial of at most the third degree in x.
typedef struct Cubic {
  double coefficients[4];
} Cubic;

static bool as_cubic(Value *value, const Value *x, int depth, Cubic *cubic) {
  *cubic = (Cubic){0};
  cubic->coefficients[1] = value == x;
  if (value == x || uniform_number(value, &cubic->coefficients[0])) return true;
  const bool adds = is_map(value, SCALAR_ADD);
  Cubic a, b;
  if (depth > MOST_DEPTH || (!adds && !is_map(value, SCALAR_MUL))) return false;
  if (!as_cubic(operand(value, 0), x, depth + 1, &a) || !as_cubic(operand(value, 1), x, depth + 1, &b)) return false;
  for (int i = 0; i < 4; ++i) {
    if (adds) cubic->coefficients[i] = a.coefficients[i] + b.coefficients[i];
    for (int j = 0; !adds && j < 4; ++j) {
      const double term = a.coefficients[i] * b.coefficients[j];
      if (i + j < 4)
        cubic->coefficients[i + j] += term;
      else if (term != 0)
        return false;
    }
  }
  return true;
}

// x * gate / 2, where the gate is 1 + erf(...) or 1 + tanh(...).
static Value *gated(Graph *g, Value *x, Value *gate) {
  double one;
  Value *curve = match_with_number(gate, SCALAR_ADD, &one);
  if (!curve || one != 1) return NULL;
  double factor;
  if (is_map(curve, SCALAR_ERF) && match_scaling(operand(curve, 0), &factor) == x && is_near(factor, M_SQRT1_2))
    return op_unary(g, SCALAR_GELU, x);
  Cubic cubic;
  const double *c = cubic.coefficients;
  if (!is_map(curve, SCALAR_TANH) || !as_cubic(operand(curve, 0), x, 0, &cubic)) return NULL;
  if (c[0] != 0 || c[2] != 0 || !is_near(c[1], sqrt(M_2_PI)) || fabs(c[3] / c[1] - 0.044715) > 1e-6) return NULL;
  Value *slope = op_binary_number(g, SCALAR_ADD, op_binary_number(g, SCALAR_MUL, op_mul(g, x, x), 2 * c[3]), 2 * c[1]);
  return op_mul(g, x, op_unary(g, SCALAR_SIGMOID, op_mul(g, x, slope)));
}

// The three factors x, the gate and a half may be multiplied in any order.
static Value *recover(Graph *g, const Node *node) {
  double number;
  Value *pair = match_scaling(node->outputs[0], &number);
  if (pair ? number != 0.5 || !is_map(pair, SCALAR_MUL) : !node_is_map(node, SCALAR_MUL)) return NULL;
  for (int side = 0; side < 2; ++side) {
    Value *a = pair ? operand(pair, side) : node->inputs[side];
    Value *b = pair ? operand(pair, !side) : match_scaling(node->inputs[!side], &number);
    if (!b || number != 0.5) continue;
    Value *result = gated(g, a, b);
    if (!result && !pair) result = gated(g, b, a);
    if (result) return result;
  }
  return NULL;
}

void recover_gelu(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    if (node->op != OP_MAP || node->outputs[0]->type != DTYPE_F32) continue;
    Value *result = recover(rewrite_at(node), node);
    if (result) replace_node(pass, node, result);
  }
}
