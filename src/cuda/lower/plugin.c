// A plugin's node is one step. Its operands are dense, in their own types, and each output has a buffer to itself.
#include "cuda/lower/lowering.h"

void schedule_plugin(Lowering *l, Node *node) {
  plugin_require(node->as.plugin.use, true);
  Placement *operands = arena_new(l->context.arena, Placement, node->input_count + node->output_count);
  for (int i = 0; i < node->input_count; ++i) operands[i] = place_densely(l, node->inputs[i], node->inputs[i]->type);
  for (int i = 0; i < node->output_count; ++i) {
    const Value *value = node->outputs[i];
    const Layout layout = layout_dense(value->type, value->shape.rank);
    operands[node->input_count + i] = place_in_new_buffer(l, &layout, &value->shape);
    placement_record(l, value, &operands[node->input_count + i]);
  }
  vec_push(l->context.arena, &l->tasks, (Task){.node = node, .operands = operands});
}

void emit_plugin(Lowering *l, Block *block, const Task *task) {
  Node *node = task->node;
  Arena *arena = l->backend->plan->arena;
  External *external =
      arena_copy(arena, &(External){.use = *node->as.plugin.use, .input_count = node->input_count}, sizeof *external);
  Group group = {.nodes = {&node, 1, 1}};
  for (int i = 0; i < node->input_count + node->output_count; ++i) {
    const bool is_input = i < node->input_count;
    Value *value = is_input ? node->inputs[i] : node->outputs[i - node->input_count];
    const Operand operand = {.value = value, .at = task->operands[i]};
    if (is_input) {
      vec_push(arena, &group.inputs, operand);
    } else {
      vec_push(arena, &group.outputs, operand);
      allocate_now(l, block, operand.at.buffer);
    }
    vec_push(arena, &external->tensors, (ExternalTensor){value->type, value->shape, placement_address(&operand.at)});
  }
  const int workspace = scratch_buffer(l->backend, block, node->as.plugin.workspace);
  Label *label = group_label(l->backend, &group, external->use.op_type);
  label->tactic = "plugin";
  Step *step = plan_add_step(l->backend->plan, block, STEP_EXTERNAL);
  step->label = label;
  step->external = external;
  step->to = (Address){.buffer = workspace};
  step->size = node->as.plugin.workspace;
}
