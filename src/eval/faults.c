// The checks of Node.fault, on the host.
#include <math.h>

#include "eval/compute.h"

typedef struct Rule {
  const Node *node;
  int64_t extent; // that indices address
  bool (*accepts)(const struct Rule *rule, DType type, const void *element);
} Rule;

static bool is_in_range(const Rule *rule, DType type, const void *element) {
  const int64_t index = element_get_int(type, element, 0);
  return index >= -rule->extent && index < rule->extent;
}

static bool is_not_zero(const Rule *rule, DType type, const void *element) {
  (void)rule;
  return element_get_int(type, element, 0) != 0;
}

static bool survives_cast(const Rule *rule, DType from, const void *element) {
  const DType to = rule->node->outputs[0]->type;
  const double x = element_get_double(from, element, 0);
  uint64_t cast;
  if (dtype_is_float(to)) {
    element_set_double(to, &cast, 0, x);
    return !isfinite(x) || isfinite(element_get_double(to, &cast, 0));
  }
  const int64_t whole = element_get_int(from, element, 0);
  element_set_int(to, &cast, 0, whole);
  return element_get_int(to, &cast, 0) == whole && (element_get_double(to, &cast, 0) < 0) == (x < 0);
}

static bool accepts_all(const Rule *rule, const Tensor *operand) {
  if (!tensor_count(operand)) return true;
  const Tensor x = tensor_without_repeats(*operand);
  const int64_t count = tensor_count(&x);
  const bool dense = tensor_is_dense(&x);
  for (int64_t i = 0; i < count; ++i)
    if (!rule->accepts(rule, x.type, tensor_at(&x, dense ? i : tensor_offset(&x, 0, x.rank, i)))) return false;
  return true;
}

bool operands_are_valid(const Node *node, const Tensor *inputs) {
  if (!node->fault) return true;
  if (node_is_map(node, SCALAR_CAST)) return accepts_all(&(Rule){node, 0, survives_cast}, &inputs[0]);
  if (node->op == OP_MAP) return accepts_all(&(Rule){node, 0, is_not_zero}, &inputs[1]);
  const int axis = node->op == OP_GATHER ? node->as.axis : node->as.scatter.axis;
  return accepts_all(&(Rule){node, inputs[0].dims[axis], is_in_range}, &inputs[1]);
}
