// Taking the faults that kernels have recorded. See BUFFER_STATUS.
#include "runtime/run.h"

static const char *message_of(const Plan *plan, uint32_t number) {
  if (number > (uint32_t)plan->faults.count) return "a kernel recorded a fault that its engine does not list";
  return plan->faults.items[number - 1];
}

const char *executor_take_fault(Executor *executor) {
  const uint32_t number = executor->report ? executor->report[0] : 0;
  if (!number) return NULL;
  executor->report[0] = 0;
  return message_of(executor->program->plan, number);
}

void run_raise_fault(const Enqueue *run) {
  const Executor *executor = run->executor;
  if (!executor->report) return;
  device_download((void *)&executor->report[1], executor->status, sizeof(uint32_t), run->stream);
  device_wait(run->stream);
  const uint32_t number = executor->report[1];
  if (!number) return;
  device_fill(executor->status, 0, sizeof(uint32_t), run->stream);
  device_wait(run->stream);
  fail(FERRULE_VALUE_FAULT, "%s", message_of(executor->program->plan, number));
}
