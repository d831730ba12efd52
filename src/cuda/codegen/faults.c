#include "cuda/codegen/faults.h"

static int fault_number(Backend *backend, const char *message) {
  const int *known = table_get_string(&backend->fault_numbers, message);
  if (known) return *known;
  Plan *plan = backend->plan;
  if (!plan->faults.count) backend->status_buffer = plan_add_buffer(plan, BUFFER_STATUS, 0, size_of(sizeof(uint32_t)));
  vec_push(plan->arena, &plan->faults, message);
  table_put_string(&backend->fault_numbers, message, arena_copy(backend->arena, &plan->faults.count, sizeof(int)));
  return plan->faults.count;
}

const char *kernel_fault(KernelWriter *k, const char *message) {
  Backend *backend = k->backend;
  if (!message || backend->options->unchecked) return NULL;
  const char *expression = table_get_string(&k->known, message);
  if (expression) return expression;
  // The number is an argument, so that equal layers still share one kernel.
  const char *number =
      kernel_int(k, kernel_text(k, "fault%d", k->launch.arguments.count), size_of(fault_number(backend, message)));
  const char *status = kernel_address(k, NULL, DTYPE_U32, (Address){.buffer = backend->status_buffer}, ACCESS_BOTH);
  text_printf(&k->functions, "#include \"faults.cuh\"\n");
  expression = kernel_text(k, "Fault{%s, %s}", status, number);
  table_put_string(&k->known, message, expression);
  return expression;
}

// The source node to name: the one that made the value or, for an input of the graph, the first to read it.
static const Source *source_of(const Value *value) {
  const Origin origin = value->node->origin;
  if (origin.count && !value_is(value, OP_INPUT)) return origin.sources[origin.count - 1];
  for_each_use (use, value) {
    const Source *source = use->node->output_count ? source_of(use->node->outputs[0]) : NULL;
    if (source) return use->node->origin.count ? use->node->origin.sources[0] : source;
  }
  return NULL;
}

const char *kernel_overflow_fault(KernelWriter *k, Value *value, DType stored) {
  if (value->type != DTYPE_F32 || stored != DTYPE_F16) return NULL;
  Value *made = beneath_views(value);
  if (node_is_map(made->node, SCALAR_CAST) &&
      dtype_info(made->node->inputs[0]->type)->highest <= dtype_info(stored)->highest)
    return NULL;
  const char *name = made->name ? made->name : value->name;
  const Source *source = source_of(made);
  Text text = {.arena = k->backend->arena};
  if (source) text_printf(&text, "node '%s' (%s): ", source->name, source->op_type);
  text_printf(&text, "a value of %s overflows FP16; build the engine with samples like this input (--samples), ",
              name ? kernel_text(k, "tensor '%s'", name) : "its result");
  if (source) text_printf(&text, "with --pin '%s=tf32', ", source->name);
  text_printf(&text, "or with --precision bf16");
  return kernel_fault(k, text_string(&text));
}

const char *kernel_map_fails(KernelWriter *k, const Node *map, const char *const *operands, const char *result) {
  if (!node_is_map(map, SCALAR_CAST)) return kernel_text(k, "%s == 0", operands[1]);
  const DType from = map->inputs[0]->type, to = map->outputs[0]->type;
  if (dtype_is_float(to)) {
    const char *before = kernel_cast(k, from, dtype_info(from)->widened, operands[0]);
    const char *after = kernel_cast(k, to, dtype_info(to)->widened, result);
    return kernel_text(k, "(%s - %s == 0 && !(%s - %s == 0))", before, before, after, after);
  }
  return kernel_text(k, "((%s)%s != %s || (%s < 0) != (%s < 0))", device_type(from), result, operands[0], result,
                     operands[0]);
}
