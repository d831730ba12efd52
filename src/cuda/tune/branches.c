// Decides whether a plan's independent branches run at once. They do where that takes no more memory, and where the
// whole plan is then measured to be faster: kernels that share the card slow one another, which no estimate shows.
#include <math.h>

#include "cuda/codegen/compiler.h"
#include "cuda/schedule/lanes.h"
#include "cuda/tune/problem.h"
#include "cuda/tune/record.h"
#include "plan/walk.h"
#include "runtime/device.h"
#include "runtime/executor.h"

// Shares of a run's time.
static const double LEAST_PROMISED = 0.04, LEAST_MEASURED = 0.02;
// Timing loads the weights, and a network with more has no kernels that leave the card idle.
static const int64_t MOST_WEIGHT_BYTES = 1 << 30;

static void note_steering(void *steers, Step *step) {
  *(bool *)steers |= step->kind == STEP_READ || step->kind == STEP_ALLOCATE || step->kind == STEP_EXTERNAL;
}

// Only a CUDA graph has branches.
static bool could_gain(const Plan *plan) {
  bool steers = false;
  plan_each_step(&plan->main, note_steering, &steers);
  int64_t bytes = 0;
  vec_each (weight, &plan->weights) bytes += (int64_t)weight->size;
  return !steers && bytes <= MOST_WEIGHT_BYTES && plan->main.steps.count > 2;
}

// Fewer and fewer steps may share, until the memory does not grow.
static bool assign_within_memory(Backend *backend, int64_t arena_bytes) {
  for (int64_t share = 2; share <= 32; share *= 4) {
    if (lanes_assign(backend, arena_bytes / share) < LEAST_PROMISED) return false;
    if (plan_arena_layout(backend->plan, backend->typical, NULL) <= arena_bytes) return true;
  }
  return false;
}

static void hash_step(void *text, Step *step) {
  text_printf(text, "%d %d %s %d;", step->kind, step->lane,
              step->label && step->label->configuration ? step->label->configuration : "", step->launch.kernel);
}

static Digest key_of(Arena *arena, const Backend *backend, int64_t arena_bytes) {
  const Digest identity = compiler_identity(backend->compiler);
  Text text = {.arena = arena};
  text_append(&text, &identity, sizeof identity);
  text_append(&text, &arena_bytes, sizeof arena_bytes);
  text_printf(&text, "branches %d ", backend->target.processors);
  plan_each_step(&backend->plan->main, hash_step, &text);
  return digest_of(text.chars, text.length);
}

// On inputs of zeros, which every index may be.
static double time_plan(const Backend *backend, Program *program) {
  enum { WARM_UP = 4, ROUNDS = 5, RUNS = 3 };
  const Plan *plan = backend->plan;
  Arena *arena = arena_open();
  Executor *executor = executor_create(arena, program);
  CudaStream stream = device_stream(arena);
  signature_bind_point(&plan->signature, 0, POINT_OPT, executor_bindings(executor));
  vec_each (buffer, &plan->buffers) {
    if (buffer->kind != BUFFER_INPUT && buffer->kind != BUFFER_OUTPUT) continue;
    const size_t bytes = (size_t)max_i64(size_eval(buffer->bytes, executor_bindings(executor)), 0);
    const DeviceAddress address = device_alloc(arena, bytes);
    device_fill(address, 0, bytes, stream);
    (buffer->kind == BUFFER_INPUT ? executor_set_input : executor_set_output)(executor, buffer->index, address);
  }
  CudaEvent marks[ROUNDS + 1];
  for (int round = 0; round <= ROUNDS; ++round) marks[round] = device_event(arena);
  for (int round = 0; round <= ROUNDS; ++round) {
    for (int i = 0; i < (round ? RUNS : WARM_UP); ++i) executor_enqueue(executor, stream, LAUNCH_AUTOMATIC);
    DRIVER_CALL(EventRecord, marks[round], stream);
  }
  double least = device_elapsed_microseconds(marks[0], marks[1]);
  for (int round = 1; round < ROUNDS; ++round)
    least = fmin(least, device_elapsed_microseconds(marks[round], marks[round + 1]));
  arena_close(arena);
  return least / RUNS;
}

typedef struct Race {
  Backend *backend;
  int64_t arena_bytes;
  Timing timing; // its one knob is 1 if the lanes win
} Race;

// The plan starts and ends with its lanes.
static void hold_race(void *argument) {
  Race *race = argument;
  Backend *backend = race->backend;
  Arena *arena = arena_open();
  Program *program = program_load(arena, backend->plan);
  const double in_lanes = time_plan(backend, program);
  lanes_clear(backend);
  const double in_a_row = time_plan(backend, program);
  arena_close(arena);
  assign_within_memory(backend, race->arena_bytes);
  report_log(backend->options->reporter, FERRULE_LOG_VERBOSE,
             "a run takes %.1f us with its branches at once, and %.1f in a row", in_lanes, in_a_row);
  race->timing.configuration.knobs[0] = in_lanes < (1 - LEAST_MEASURED) * in_a_row;
  race->timing.microseconds = round(fmin(in_lanes, in_a_row));
}

static bool lanes_win(Backend *backend, int64_t arena_bytes) {
  Arena *arena = arena_open();
  TimingCache *cache = tuner_open_timings(arena, backend);
  Race race = {backend, arena_bytes, {.key = key_of(arena, backend, arena_bytes)}};
  const Timing *known = timing_cache_find(cache, race.timing.key);
  Error error;
  if (known) {
    race.timing = *known;
  } else if (backend->options->use_gpu && !backend->replayed) {
    // A model may refuse its tuned shapes, and a card may lack the memory for them.
    if (attempt(hold_race, &race, &error)) {
      timing_cache_add(cache, &race.timing);
      timing_cache_save(cache);
    } else if (error.status == FERRULE_DEVICE_ERROR || error.status == FERRULE_CANCELLED) {
      fail(error.status, "%s", error.message);
    }
  }
  vec_push(backend->arena, &backend->record->choices, race.timing);
  arena_close(arena);
  return race.timing.configuration.knobs[0];
}

void tune_branches(Backend *backend) {
  if (!backend->options->level || !could_gain(backend->plan)) return;
  const int64_t arena_bytes = plan_arena_layout(backend->plan, backend->typical, NULL);
  if (!assign_within_memory(backend, arena_bytes) || !lanes_win(backend, arena_bytes)) lanes_clear(backend);
}
