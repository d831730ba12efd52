// Calls a plugin's reference.
#include "eval/compute.h"

static ferrule_plugin_tensor for_plugin(const Tensor *x) {
  return (ferrule_plugin_tensor){(ferrule_dtype)x->type, x->rank, x->dims, x->data};
}

Tensor *compute_plugin(const Machine *machine, const Node *node, Tensor *inputs) {
  Memory *memory = machine->memory;
  const ferrule_plugin *plugin = plugin_require(node->as.plugin.use, false);
  ferrule_plugin_tensor *tensors = memory_new(memory, ferrule_plugin_tensor, node->input_count + node->output_count);
  Tensor *outputs = memory_new(memory, Tensor, node->output_count);
  for (int i = 0; i < node->input_count; ++i) {
    inputs[i] = tensor_dense(memory, &inputs[i]);
    tensors[i] = for_plugin(&inputs[i]);
  }
  for (int i = 0; i < node->output_count; ++i) {
    const Tensor shape = shape_now(machine, node->outputs[i]);
    outputs[i] = tensor_new(memory, shape.type, &shape);
    tensors[node->input_count + i] = for_plugin(&outputs[i]);
  }
  ferrule_plugin_call call = plugin_call(node->as.plugin.use, tensors, node->input_count, node->output_count);
  const Tensor workspace = {.rank = 1, .dims = {size_eval(node->as.plugin.workspace, machine->bindings)}};
  call.workspace = tensor_new(memory, DTYPE_U8, &workspace).data;
  call.workspace_bytes = (size_t)workspace.dims[0];
  plugin_check(plugin, FERRULE_INVALID_ARGUMENT, plugin->reference(&call));
  return outputs;
}
