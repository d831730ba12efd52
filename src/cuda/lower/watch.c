// For CudaOptions.check_nans: looks at the inputs, and at what each kernel has written, and says who is at fault.
#include "cuda/lower/lowering.h"

enum { MOST_NAMED = 12 };

void watch_inputs(Lowering *l, Block *block) {
  for (int i = 0; i < l->graph->inputs.count; ++i) {
    Value *input = l->graph->inputs.items[i];
    const char *name = l->backend->module->signature.inputs.items[i].name;
    emit_nan_check(&l->context, block, input, placement_of(l, input),
                   arena_printf(l->backend->arena, "input '%s' holds a NaN", name));
  }
}

static void watch(Lowering *l, Block *block, const Label *kernel, Value *value, const Placement *at) {
  Text text = {.arena = l->backend->arena};
  text_printf(&text, "the first NaN comes from a %s kernel", kernel->tactic);
  for (int i = 0; i < kernel->nodes.count && i < MOST_NAMED; ++i)
    text_printf(&text, "%s'%s'",
                i                         ? ", "
                : kernel->nodes.count > 1 ? " for nodes "
                                          : " for node ",
                kernel->nodes.items[i]);
  if (kernel->nodes.count > MOST_NAMED) text_printf(&text, " and %d more", kernel->nodes.count - MOST_NAMED);
  text_printf(&text, ", in its result ");
  if (value->name) text_printf(&text, "'%s', ", value->name);
  text_printf(&text, "%s", placement_describe(l->backend, &value->shape, at));
  emit_nan_check(&l->context, block, value, at, text_string(&text));
}

void watch_task(Lowering *l, Block *block, const Task *task) {
  if (task->group) {
    const Label *label = group_label(l->backend, task->group, NULL);
    vec_each (output, &task->group->outputs) watch(l, block, label, output->value, &output->at);
  }
  Node *node = task->node;
  for (int i = 0; node && node->op == OP_PLUGIN && i < node->output_count; ++i) {
    Label *own = group_label(l->backend, &(Group){.nodes = {&node, 1, 1}}, NULL);
    own->tactic = "plugin";
    watch(l, block, own, node->outputs[i], &task->operands[node->input_count + i]);
  }
  const Label *label = task->fusion && block->steps.count ? block->steps.items[block->steps.count - 1]->label : NULL;
  if (!label) return; // it had nothing to write
  vec_each (result, &task->fusion->results) {
    if ((*result)->stored) watch(l, block, label, (*result)->value, &(*result)->at);
  }
}
