// The host side of state_commit.cuh.
#include "cuda/codegen/kernel.h"

// A launch takes at most 4 KB of arguments on older drivers.
enum { THREADS = 256, PARTS_PER_LAUNCH = 96 };

static void emit_launch(Backend *backend, const Replacement *first, const Replacement *end) {
  KernelWriter *k = kernel_begin(backend, "state_commit");
  const char *sound = "true";
  if (backend->plan->faults.count)
    sound = kernel_text(
        k, "!*%s", kernel_address(k, "status", DTYPE_U32, (Address){.buffer = backend->status_buffer}, ACCESS_READ));
  text_printf(&k->code, "#include \"state_commit.cuh\"\n\nDEVICE void commit_parts(const Arguments &args) {\n");
  Size most = size_of(0);
  for (const Replacement *part = first; part < end; ++part) {
    const Port *port = &backend->plan->signature.outputs.items[backend->plan->buffers.items[part->next].index];
    const char *next = kernel_address(k, NULL, port->type, (Address){.buffer = part->next}, ACCESS_WRITE);
    const char *computed = kernel_address(k, NULL, port->type, (Address){.buffer = part->computed}, ACCESS_READ);
    const char *old = kernel_address(k, NULL, port->type, (Address){.buffer = part->old}, ACCESS_READ);
    text_printf(&k->code, "  commit(%s, %s, %s, %s, %s);\n", next, computed, old,
                kernel_size(k, NULL, shape_count(&port->shape)), sound);
    most = size_max(most, shape_count(&port->shape));
  }
  text_printf(&k->code, "}\n");
  kernel_define(k, "THREADS", THREADS);
  k->launch.threads = THREADS;
  k->launch.grid[0] = size_min(size_ceil_div(most, size_of(THREADS)), size_of(4 * (int64_t)backend->target.processors));
  kernel_finish(k, &backend->plan->main, NULL);
}

void emit_state_commit(Backend *backend) {
  const Replacement *all = backend->replacements.items;
  for (int done = 0; done < backend->replacements.count; done += PARTS_PER_LAUNCH)
    emit_launch(backend, all + done, all + min_i64(done + PARTS_PER_LAUNCH, backend->replacements.count));
}
