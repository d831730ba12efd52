// Turns division by a constant, or by a square root that a whole row shares, into multiplication. Unless the divisor is
// a power of two that can change the last place, so it is not done in FP32, nor to a mean that is subtracted, nor on
// the way to a rounding or a test.
#include <math.h>

#include "passes/pass.h"
#include "passes/precision/source_facts.h"

static bool is_discontinuous(const Node *node) {
  if (node->op != OP_MAP)
    return node->op != OP_VIEW && node->op != OP_CONCAT && node->op != OP_PAD && node->op != OP_OUTPUT &&
           node->op != OP_REDUCE && node->op != OP_WINDOW && node->op != OP_SOFTMAX;
  const ScalarOp op = node->as.scalar;
  return op == SCALAR_FLOOR || op == SCALAR_CEIL || op == SCALAR_ROUND || op == SCALAR_REM || op == SCALAR_SIGN ||
         !dtype_is_float(node->outputs[0]->type);
}

// By position: whether the last bit of the node's result could change a rounding or a comparison, with no product on
// the way.
static bool *find_decisive(Pass *pass, Graph *graph) {
  graph_number_nodes(graph);
  bool *decisive = arena_new(pass->scratch, bool, graph->last->position + 1);
  for_each_node_backwards (node, graph) {
    if (is_product(node) || node->op == OP_ATTENTION) continue;
    if (decisive[node->position] || is_discontinuous(node) || (node->op == OP_OUTPUT && graph->owner))
      for (int i = 0; i < node->input_count; ++i) decisive[node->inputs[i]->node->position] = true;
  }
  return decisive;
}

static bool may_round(const Pass *pass, const Node *node) {
  const PrecisionPin *pin = source_facts_of_node(pass->survey, node).pin;
  return (pin ? pin->precision : pass->options->precision) != PRECISION_FP32;
}

static Value *reciprocal_of(Graph *g, Value *divisor, bool exactly) {
  double number;
  int exponent;
  if (uniform_number(divisor, &number)) {
    const bool usable =
        fabs(number) > 0x1p-100 && fabs(number) < 0x1p100 && (!exactly || fabs(frexp(number, &exponent)) == 0.5);
    return usable ? op_number(g, DTYPE_F32, 1 / number) : NULL;
  }
  // The reciprocal of a square root neither overflows nor underflows.
  if (exactly || !repeated_axes(divisor) || !is_map(operand(divisor, 0), SCALAR_SQRT)) return NULL;
  return op_view(g, op_div(g, op_number(g, DTYPE_F32, 1), operand(divisor, 0)), &divisor->shape,
                 &divisor->node->as.view);
}

static bool is_subtracted(const Value *value) {
  for_each_use (use, value)
    if (node_is_map(use->node, SCALAR_SUB) || (use->node->op == OP_VIEW && is_subtracted(use->node->outputs[0])))
      return true;
  return false;
}

// A constant row less its mean must be exactly 0, since a norm would blow up any remainder to about 1.
static bool is_centring_mean(const Node *quotient) {
  return value_is(beneath_views(quotient->inputs[0]), OP_REDUCE) && is_subtracted(quotient->outputs[0]);
}

void multiply_by_reciprocals(Pass *pass, Graph *graph) {
  const bool *decisive = find_decisive(pass, graph);
  for_each_node (node, graph) {
    if (!node_is_map(node, SCALAR_DIV) || node->outputs[0]->type != DTYPE_F32) continue;
    Graph *g = rewrite_at(node);
    const bool exactly = decisive[node->position] || !may_round(pass, node) || is_centring_mean(node);
    Value *reciprocal = reciprocal_of(g, node->inputs[1], exactly);
    if (reciprocal) replace_node(pass, node, op_mul(g, node->inputs[0], reciprocal));
  }
}
