#include "ir/sizes/branch.h"

bool if_condition_size(const Node *node, Size *condition) {
  Value *value = beneath_views(node->inputs[0]);
  if (node_is_map(value->node, SCALAR_CAST)) value = beneath_views(value->node->inputs[0]);
  if (!value_is(value, OP_SIZES) || !size_is(shape_count(&value->shape), 1)) return false;
  *condition = value->node->as.sizes[0];
  return true;
}
