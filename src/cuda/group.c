// Questions about a group's nodes and operands.
#include "cuda/tactic.h"

void group_add_node(Backend *backend, Group *group, Node *node) {
  vec_push(backend->arena, &group->nodes, node);
  Node **nodes = group->nodes.items;
  for (int i = group->nodes.count - 1; i > 0 && nodes[i - 1]->position > node->position; --i) {
    nodes[i] = nodes[i - 1];
    nodes[i - 1] = node;
  }
}

bool group_has_node(const Group *group, const Node *node) {
  vec_each (own, &group->nodes) {
    if (*own == node) return true;
  }
  return false;
}

static bool is_late(const Plan *plan, const Operand *operand) {
  bool late = shape_is_late(&operand->value->shape) || size_is_late(operand->at.walk.offset) ||
              size_is_late(plan->buffers.items[operand->at.buffer].bytes) ||
              plan->buffers.items[operand->at.buffer].kind == BUFFER_GROWING;
  for (int axis = 0; axis < operand->value->shape.rank; ++axis) late |= size_is_late(operand->at.walk.strides[axis]);
  return late;
}

bool group_is_late(const Backend *backend, const Group *group) {
  bool late = false;
  vec_each (input, &group->inputs) late |= is_late(backend->plan, input);
  vec_each (output, &group->outputs) late |= is_late(backend->plan, output);
  return late;
}
