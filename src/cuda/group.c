// Questions about a group's nodes and operands.
#include "cuda/layout.h"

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

bool group_find_operand(const Group *group, const Value *value, Placement *at) {
  for (const Value *source = value;; source = source->node->inputs[0]) {
    vec_each (input, &group->inputs) {
      if (input->value == source) return placement_through_views(value, source, &input->at, at);
    }
    if (!value_is(source, OP_VIEW)) return false;
  }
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

static bool lies_in_its_buffer(const Plan *plan, const Operand *operand, Bindings *bindings) {
  const Shape *shape = &operand->value->shape;
  int64_t bytes, offset, extent, stride;
  if (!size_try_eval(plan->buffers.items[operand->at.buffer].bytes, bindings, &bytes) ||
      !size_try_eval(operand->at.walk.offset, bindings, &offset))
    return false;
  double first = (double)offset, last = first;
  for (int axis = 0; axis < shape->rank; ++axis) {
    if (!size_try_eval(shape->dims[axis], bindings, &extent) || extent < 1 ||
        !size_try_eval(operand->at.walk.strides[axis], bindings, &stride))
      return false;
    *(stride < 0 ? &first : &last) += (double)(extent - 1) * (double)stride;
  }
  return first >= 0 && (last + 1) * dtype_bytes(operand->at.type) <= (double)bytes;
}

bool group_can_run_at(const Backend *backend, const Group *group, Bindings *bindings) {
  if (!group_is_late(backend, group)) return true;
  bool can = true;
  int64_t value;
  vec_each (input, &group->inputs) can &= lies_in_its_buffer(backend->plan, input, bindings);
  vec_each (output, &group->outputs) can &= lies_in_its_buffer(backend->plan, output, bindings);
  vec_each (node, &group->nodes) can &= size_try_eval(shape_count(&(*node)->outputs[0]->shape), bindings, &value);
  vec_each (requirement, &group->requirements) can &= size_try_eval(*requirement, bindings, &value) && value;
  return can;
}

bool group_requires(Backend *backend, Group *group, Size a, Size b) {
  if (size_proves_le(a, b)) return true;
  const Size holds = size_less(a, size_plus(b, 1));
  const Size results = shape_count(&group->anchor->outputs[0]->shape);
  if (size_is(holds, 0) || (backend_typical(backend, results) > 0 && !backend_typical(backend, holds))) return false;
  vec_push(backend->arena, &group->requirements, holds);
  return true;
}

void group_checks_at_most(Backend *backend, Group *group, Size size, int64_t limit) {
  if (size_upper_bound(size) > limit)
    vec_push(backend->arena, &group->requirements, size_less(size, size_of(limit + 1)));
}

void group_emit_requirements(Backend *backend, Block *block, const Group *group) {
  if (!group->requirements.count) return;
  const Origin origin = group->anchor->origin;
  const char *name = group->tactic->name;
  const char *message = arena_printf(backend->arena,
                                     "node '%s' has sizes here that its kernel, %s, cannot take: build the engine for "
                                     "these shapes (--shape), or with --disable-tactics %s",
                                     origin.count ? origin.sources[0]->name : op_name(group->anchor->op), name, name);
  Step *branch = plan_add_step(backend->plan, block, STEP_IF);
  branch->size = shape_count(&group->anchor->outputs[0]->shape);
  vec_each (requirement, &group->requirements) {
    Step *check = plan_add_step(backend->plan, &branch->bodies[0], STEP_CHECK);
    check->size = *requirement;
    check->message = message;
  }
}
