// An executor's life, and the choice of how each run is launched.
#include <string.h>

#include "runtime/range.h"
#include "runtime/run.h"

// A shape gets its graph on this run. Once shapes outnumber the cache, a graph is less likely to repay its capture.
enum { GRAPH_RUN = 2, GRAPH_RUN_AFTER_OVERFLOW = 5, ALIGNMENT = 256 };

// The status and the counters share one allocation, whose start stands in for the addresses of empty tensors.
static void create_counters(Executor *executor) {
  const Plan *plan = executor->program->plan;
  int64_t total = 2 * (int64_t)ALIGNMENT;
  for (int i = 0; i < plan->buffers.count; ++i) {
    const Buffer *buffer = &plan->buffers.items[i];
    if (buffer->kind == BUFFER_REPORT && !executor->report)
      executor->report = memset(device_alloc_pinned(executor->arena, 2 * sizeof(uint32_t)), 0, 2 * sizeof(uint32_t));
    if (buffer->kind != BUFFER_COUNTERS) continue;
    ensure(size_is_constant(buffer->bytes));
    executor->counters[i] = (uint64_t)total;
    total = checked_add(total, round_up(buffer->bytes.constant, ALIGNMENT));
  }
  executor->nowhere = device_alloc(executor->arena, (size_t)total);
  for (int i = 0; i < plan->buffers.count; ++i) executor->counters[i] += executor->nowhere;
  executor->status = executor->nowhere + ALIGNMENT;
  device_fill(executor->nowhere, 0, (size_t)total, executor->private_stream);
  device_wait(executor->private_stream);
}

Executor *executor_create(Arena *arena, Program *program) {
  const int buffer_count = program->plan->buffers.count;
  Executor *executor = arena_new(arena, Executor, 1);
  executor->arena = arena_child(arena);
  executor->program = program;
  executor->bindings = bindings_create(executor->arena);
  executor->private_stream = device_stream(executor->arena);
  executor->schedules = schedule_cache_create(executor->arena, program);
  executor->endpoints = arena_new(arena, Endpoint, arena_slot(program));
  executor->slots = arena_new(arena, uint64_t, slot_count(program));
  executor->homes = arena_new(arena, int, buffer_count);
  executor->growing = arena_new(arena, Store, buffer_count);
  executor->counters = arena_new(arena, DeviceAddress, buffer_count);
  executor->arguments = command_arguments(arena, program->most_argument_bytes);
  executor->values = arena_new(arena, int64_t, program->most_symbols);
  create_counters(executor);
  return executor;
}

Bindings *executor_bindings(Executor *executor) { return executor->bindings; }

void executor_set_input(Executor *executor, int index, uint64_t address) {
  ensure(index >= 0 && index < executor->program->input_count);
  executor->endpoints[index].given = address;
  executor->endpoints[index].value = (Bytes){0};
}

void executor_set_value(Executor *executor, int index, const void *bytes, size_t size) {
  ensure(index >= 0 && index < executor->program->input_count);
  executor->endpoints[index].value = (Bytes){bytes, size};
}

void executor_set_output(Executor *executor, int index, uint64_t address) {
  ensure(index >= 0 && index < executor->program->output_count);
  executor->endpoints[executor->program->input_count + index].given = address;
}

void executor_set_allocator(Executor *executor, OutputAllocator allocate, void *user) {
  executor->allocate = allocate;
  executor->allocator_user = user;
}

void executor_set_memory(Executor *executor, uint64_t address, size_t bytes) {
  if (address % ALIGNMENT) fail(FERRULE_INVALID_ARGUMENT, "activation memory must be aligned to %d bytes", ALIGNMENT);
  executor->given_memory = address;
  executor->given_bytes = bytes;
}

static Enqueue start_run(Executor *executor, CudaStream stream) {
  const Program *program = executor->program;
  Enqueue run = {.executor = executor, .stream = stream, .capturing = device_is_capturing(stream)};
  const Schedule *previous = executor->schedules->latest;
  int64_t *known = schedule_key_values(executor->schedules);
  vec_each (read, &program->input_reads) {
    *known = run_knows_values(&run, *read, known + 1);
    known += 1 + (*read)->symbols.count;
  }
  run.schedule = schedule_for(executor->schedules, executor->bindings);
  if (!run.capturing) {
    if (run.schedule != previous) schedule_cache_trim(executor->schedules);
    const Store *own = &executor->activations;
    if (executor->given_memory && own->block && !own->captured) device_block_clear(own->block);
  }
  int64_t counter = 0;
  if (program->plan->signature.run_counter)
    bindings_get(executor->bindings, program->plan->signature.run_counter, &counter);
  executor->slots[counter_slot(program)] = (uint64_t)counter;
  run_place(&run);
  return run;
}

static void forget_recording(void *argument) {
  Schedule *schedule = argument;
  recording_free(schedule->recording);
  schedule->recording = NULL;
  schedule->runs = 0;
}

static void replay(const Enqueue *run, LaunchMode mode) {
  const Executor *executor = run->executor;
  Schedule *schedule = run->schedule;
  Recording *recording = schedule->recording;
  run_check_addresses(run, recording);
  Cleanup half_done;
  cleanup_push(&half_done, forget_recording, schedule);
  recording_relocate(recording, executor->program, executor->slots, executor->bindings);
  const int graph_run = executor->schedules->overflowed ? GRAPH_RUN_AFTER_OVERFLOW : GRAPH_RUN;
  const bool repeated = ++schedule->runs >= graph_run || recording->graph;
  if (executor->program->forbids_capture) mode = LAUNCH_DIRECTLY;
  if (mode == LAUNCH_AUTOMATIC && repeated && !run->capturing && recording->commands.count)
    recording_launch_graph(recording, executor->program, executor->private_stream, run->stream);
  else
    recording_issue(recording, run->stream);
  cleanup_pop(&half_done);
  vec_each (result, &recording->results) bindings_set(executor->bindings, result->symbol, result->value);
}

static void follow_steps(void *run) { run_steps(run); }

// A fault can derail a run that data steers, which then never reaches the kernel that reports it.
static void steer(const Enqueue *run) {
  Error error;
  if (attempt(follow_steps, (void *)run, &error)) return;
  if (!run->capturing && error.status != FERRULE_DEVICE_ERROR) run_raise_fault(run);
  fail(error.status, "%s", error.message);
}

// Records the run's steps, if that has not been tried yet.
static bool is_recorded(const Enqueue *run) {
  Schedule *schedule = run->schedule;
  if (!schedule->recording && !schedule->steered) {
    schedule->recording = run_record(run);
    schedule->steered = !schedule->recording;
  }
  return !schedule->steered;
}

// Once shapes outnumber the cache, as a growing cache's do, most never come again. Without a recording, the first
// kernel starts before the later ones are worked out. A state's run is always recorded, so that a failure queues
// nothing.
static bool skips_recording(const Enqueue *run) {
  Schedule *schedule = run->schedule;
  const bool skips = run->executor->schedules->overflowed && !run->executor->program->plan->signature.state &&
                     !run->capturing && !schedule->recording && !schedule->runs;
  schedule->runs += skips;
  return skips;
}

void executor_enqueue(Executor *executor, void *stream, LaunchMode mode) {
  Range range;
  range_open(&range, "ferrule_context_enqueue");
  const Enqueue run = start_run(executor, stream);
  if (skips_recording(&run) || !is_recorded(&run))
    steer(&run);
  else
    replay(&run, mode);
  run_deliver(&run);
  range_close(&range);
}

static void replay_automatically(const Enqueue *run) { replay(run, LAUNCH_AUTOMATIC); }

void executor_profile(Executor *executor, void *stream, StepObserver observe, void *user) {
  if (device_is_capturing(stream))
    fail(FERRULE_INVALID_ARGUMENT, "steps cannot be timed while the stream is being captured");
  for (int i = 0; i < 2; ++i)
    if (!executor->marks[i]) executor->marks[i] = device_event(executor->arena);
  Enqueue run = start_run(executor, stream);
  const bool recorded = is_recorded(&run);
  run.observe = observe;
  run.observer_user = user;
  if (recorded)
    run_observe_recording(&run, replay_automatically);
  else
    steer(&run);
  run_deliver(&run);
  device_wait(stream);
}
