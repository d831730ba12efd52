// Turns the maps of a generic kernel into an epilogue, for a tactic that offers to take that kernel over.
#include "cuda/codegen/epilogue.h"

enum { MOST_MAPS = 32, MOST_INPUTS = 6 };

static bool has_input(const Group *group, const Value *value) {
  vec_each (input, &group->inputs) {
    if (input->value == value) return true;
  }
  return false;
}

// Adds what the value is computed from, operands first.
static bool adopt_value(Backend *backend, const Group *generic, Value *value, Adopted *adopted) {
  Group *group = &adopted->group;
  Node *node = value->node;
  Operand operand = {.value = value};
  if (value == adopted->epilogue.root || group_has_node(group, node) || has_input(group, value) ||
      value_uniform_element(value))
    return true;
  if (group_find_operand(generic, value, &operand.at)) {
    vec_push(backend->arena, &group->inputs, operand);
    return group->inputs.count <= MOST_INPUTS;
  }
  if (node->op != OP_MAP || node->fault || !group_has_node(generic, node)) return false;
  for (int i = 0; i < node->input_count; ++i)
    if (!adopt_value(backend, generic, node->inputs[i], adopted)) return false;
  group_add_node(backend, group, node);
  vec_push(backend->arena, &adopted->epilogue.nodes, node);
  return group->nodes.count <= MOST_MAPS;
}

bool epilogue_adopt(Backend *backend, const Group *generic, Value *root, int column_axis, Adopted *adopted) {
  *adopted = (Adopted){.group = {.anchor = generic->anchor, .outputs = generic->outputs},
                       .epilogue = {.root = root, .column_axis = column_axis}};
  vec_each (output, &generic->outputs) {
    if ((root && !shape_same(&output->value->shape, &root->shape)) ||
        !adopt_value(backend, generic, output->value, adopted))
      return false;
  }
  return true;
}

bool adopted_reads_from(const Adopted *adopted, const Group *group) {
  vec_each (input, &adopted->group.inputs)
    vec_each (output, &group->outputs) {
      if (input->at.buffer == output->at.buffer) return true;
    }
  return false;
}
