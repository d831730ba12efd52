// The host side of fault_report.cuh.
#include <math.h>

#include "cuda/codegen/faults.h"

// A launch takes at most 4 KB of arguments on older drivers.
enum { THREADS = 256, OUTPUTS_PER_LAUNCH = 128 };

static void write_spoiling(KernelWriter *k, int buffer) {
  const Plan *plan = k->backend->plan;
  const Buffer *output = &plan->buffers.items[buffer];
  const Port *port = &plan->signature.outputs.items[output->index];
  uint64_t nan = 0;
  element_set_double(port->type, &nan, 0, NAN);
  text_printf(&k->code, "  fill_with(%s, %s, %s);\n",
              kernel_address(k, NULL, port->type, (Address){.buffer = buffer}, ACCESS_WRITE),
              kernel_long(k, kernel_text(k, "count%d", k->launch.arguments.count), shape_count(&port->shape)),
              kernel_literal(k, port->type, &nan));
}

static bool is_float_output(const Plan *plan, int buffer) {
  const Buffer *output = &plan->buffers.items[buffer];
  if (output->kind != BUFFER_OUTPUT || output->index >= plan->signature.outputs.count) return false;
  return dtype_is_float(plan->signature.outputs.items[output->index].type) &&
         !state_part_of_output(plan->signature.state, output->index);
}

void emit_fault_report(Backend *backend) {
  Plan *plan = backend->plan;
  if (!plan->faults.count) return;
  const int report = plan_add_buffer(plan, BUFFER_REPORT, 0, size_of(sizeof(uint32_t)));
  for (int buffer = 0; buffer < report;) {
    KernelWriter *k = kernel_begin(backend, "fault_report");
    kernel_address(k, "status", DTYPE_U32, (Address){.buffer = backend->status_buffer}, ACCESS_BOTH);
    kernel_address(k, "report", DTYPE_U32, (Address){.buffer = report}, ACCESS_BOTH);
    text_printf(&k->code, "#include \"fault_report.cuh\"\n\nDEVICE void spoil_outputs(const Arguments &args) {\n");
    for (int outputs = 0; buffer < report && outputs < OUTPUTS_PER_LAUNCH; ++buffer) {
      if (!is_float_output(plan, buffer)) continue;
      write_spoiling(k, buffer);
      ++outputs;
    }
    text_printf(&k->code, "}\n");
    kernel_define(k, "THREADS", THREADS);
    kernel_define(k, "LAST", buffer == report);
    k->launch.threads = THREADS;
    kernel_finish(k, &plan->main, NULL);
  }
}
