// Timing one command. Launching it between two events adds several microseconds, so it is also run many times in one
// CUDA graph, as the tuner does.
#include "plan/walk.h"
#include "runtime/run.h"
#include "target/target.h"

enum { GRAPH_MICROSECONDS = 200, MOST_REPEATS = 24, REPLAYS = 3 };
// Beyond this, the launch's share is not worth the repeats.
enum { LONGEST_REPEATED_MICROSECONDS = 1000 };

typedef struct Overlap {
  const Plan *plan;
  const Step *step;
  int written; // a buffer
  bool found;
} Overlap;

static void find_read(void *argument, Address address, Access access) {
  Overlap *overlap = argument;
  overlap->found |= (access & ACCESS_READ) && address.buffer == overlap->written;
}

static void find_write(void *argument, Address address, Access access) {
  Overlap *overlap = argument;
  const BufferKind kind = overlap->plan->buffers.items[address.buffer].kind;
  if (!(access & ACCESS_WRITE) || kind == BUFFER_COUNTERS || kind == BUFFER_STATUS) return;
  overlap->written = address.buffer;
  step_each_address(overlap->step, find_read, overlap);
}

// A step that reads what it writes gives other results when it is repeated, which must not steer the rest of the run.
static bool is_repeatable(const Enqueue *run, const Step *step) {
  if (step->kind == STEP_EXTERNAL && run->executor->program->forbids_capture) return false;
  Overlap overlap = {.plan = run->executor->program->plan, .step = step};
  if (!run->schedule->recording) step_each_address(step, find_write, &overlap);
  return !overlap.found;
}

typedef struct Repetition {
  Command command;
  int count;
  bool may_overlap;
} Repetition;

static void issue_repeatedly(void *argument, CudaStream stream) {
  Repetition *repetition = argument;
  const Step *step = repetition->command.step;
  for (int i = 0; i < repetition->count; ++i) {
    repetition->command.overlaps =
        i > 0 && step->kind == STEP_LAUNCH && step->launch.overlaps && repetition->may_overlap;
    command_issue(&repetition->command, stream);
  }
}

double run_time_command(const Enqueue *run, const Command *command) {
  const Executor *executor = run->executor;
  DRIVER_CALL(EventRecord, executor->marks[0], run->stream);
  command_issue(command, run->stream);
  DRIVER_CALL(EventRecord, executor->marks[1], run->stream);
  const double once = device_elapsed_microseconds(executor->marks[0], executor->marks[1]);
  if (once > LONGEST_REPEATED_MICROSECONDS || !is_repeatable(run, command->step)) return once;

  Arena *scratch = arena_open();
  Repetition repetition = {*command, (int)min_i64(MOST_REPEATS, 2 + (int64_t)(GRAPH_MICROSECONDS / (once + 1))),
                           target_typical(executor->program->plan->arch).dependent_launch};
  const CudaGraphExec graph = device_capture(scratch, executor->private_stream, issue_repeatedly, &repetition);
  const double total = device_time_graph(graph, run->stream, REPLAYS, NULL);
  arena_close(scratch);
  return total / repetition.count;
}
