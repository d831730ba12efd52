// Timing the commands of a run.
//
// Within a run, a kernel finds its weights and its code cold. That time is taken between events, which add a few
// microseconds to each command and keep it from overlapping its neighbours; so the same amount is taken off each, until
// they add up to the run's real time. Alone, a command is repeated in one CUDA graph, as the tuner does.
#include <math.h>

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

static double time_alone(const Enqueue *run, const Command *command) {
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

void run_observe_command(const Enqueue *run, const Command *command) {
  const double alone = time_alone(run, command);
  run->observe(run->observer_user, command->step, (StepTimes){alone, alone});
}

static double time_whole(const Enqueue *run, void (*replay)(const Enqueue *run)) {
  enum { WARM_UP = 3, TIMED = 4 };
  const Executor *executor = run->executor;
  for (int i = 0; i < WARM_UP + TIMED; ++i) {
    if (i == WARM_UP) DRIVER_CALL(EventRecord, executor->marks[0], run->stream);
    replay(run);
  }
  DRIVER_CALL(EventRecord, executor->marks[1], run->stream);
  return device_elapsed_microseconds(executor->marks[0], executor->marks[1]) / TIMED;
}

// No command loses more than most of its time.
static double less_overhead(double time, double overhead) { return fmax(time - overhead, time / 8); }

static double find_overhead(const double *times, int count, double whole) {
  enum { HALVINGS = 30 };
  double low = 0, high = 0;
  for (int i = 0; i < count; ++i) high = fmax(high, times[i]);
  for (int round = 0; round < HALVINGS; ++round) {
    const double middle = (low + high) / 2;
    double total = 0;
    for (int i = 0; i < count; ++i) total += less_overhead(times[i], middle);
    *(total > whole ? &low : &high) = middle;
  }
  return low;
}

void run_observe_recording(const Enqueue *run, void (*replay)(const Enqueue *run)) {
  enum { HOST_MICROSECONDS = 10, MOST_LEAD = 32 }; // to queue a command and its event; runs
  const double whole = time_whole(run, replay);
  const Recording *recording = run->schedule->recording;
  const int count = recording->commands.count;
  Arena *scratch = arena_open();
  CudaEvent *marks = arena_new(scratch, CudaEvent, count + 1);
  for (int i = 0; i <= count; ++i) marks[i] = device_event(scratch);
  // Whole runs keep the GPU busy until the host has queued the timed one.
  for (int i = 0; i < MOST_LEAD && i * whole <= (double)count * HOST_MICROSECONDS; ++i) replay(run);
  DRIVER_CALL(EventRecord, marks[0], run->stream);
  for (int i = 0; i < count; ++i) {
    Command command = *recording->commands.items[i];
    command.overlaps = false;
    command_issue(&command, run->stream);
    DRIVER_CALL(EventRecord, marks[i + 1], run->stream);
  }
  double *times = arena_new(scratch, double, count);
  for (int i = 0; i < count; ++i) times[i] = device_elapsed_microseconds(marks[i], marks[i + 1]);
  const double overhead = find_overhead(times, count, whole);
  for (int i = 0; i < count; ++i) {
    Command command = *recording->commands.items[i];
    command.overlaps = false;
    run->observe(run->observer_user, command.step,
                 (StepTimes){less_overhead(times[i], overhead), time_alone(run, &command)});
  }
  arena_close(scratch);
}
