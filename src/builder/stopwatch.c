// Times trial engines at the first profile's tuned shapes, on seeded inputs.
#include "builder/stopwatch.h"

#include <math.h>

#include "eval/work.h"
#include "guard/seed_roles.h"
#include "job/resident_run.h"
#include "runner/host_io.h"
#include "runner/tensors.h"

// The second run captures the graph. A burst is long enough to hide its launch, and the fastest of them counts.
enum { WARM_UP_RUNS = 3, BURSTS = 7, MOST_IN_A_BURST = 32, BURST_MICROSECONDS = 3000 };

typedef struct Stopwatch {
  Arena *arena;
  Job job;
  EngineTimes times;
  Bindings *shapes; // of the plan that is running
} Stopwatch;

static void note_kernel(void *user, const Step *step, StepTimes times) {
  Stopwatch *watch = user;
  KernelTime kernel = {.microseconds = times.within};
  if (step->label) {
    kernel.operations = likely_extent(step->label->operations, watch->shapes);
    kernel.bytes = likely_extent(step->label->bytes, watch->shapes);
  }
  for (int i = 0; step->label && i < step->label->nodes.count; ++i)
    vec_push(watch->arena, &kernel.nodes, arena_string(watch->arena, step->label->nodes.items[i]));
  vec_push(watch->arena, &watch->times.kernels, kernel);
}

static double time_runs(Arena *arena, const HostIo *io) {
  CudaEvent start = device_event(arena), end = device_event(arena);
  for (int i = 0; i < WARM_UP_RUNS; ++i) executor_enqueue(io->executor, io->stream, LAUNCH_AUTOMATIC);
  double fastest = INFINITY;
  for (int burst = 0, runs = 1; burst < BURSTS; ++burst) {
    DRIVER_CALL(EventRecord, start, io->stream);
    for (int i = 0; i < runs; ++i) executor_enqueue(io->executor, io->stream, LAUNCH_AUTOMATIC);
    DRIVER_CALL(EventRecord, end, io->stream);
    fastest = fmin(fastest, device_elapsed_microseconds(start, end) / runs);
    runs = (int)fmin(ceil(BURST_MICROSECONDS / fastest), MOST_IN_A_BURST);
  }
  return fastest;
}

static void time_candidate(void *argument) {
  Stopwatch *watch = argument;
  const Job *job = &watch->job;
  Arena *scratch = arena_open();
  Candidate candidate = {
      .subject = &job->subject, .choices = job->options->choices, .place = ON_GPU, .tuning = TUNING_FOR_TIMING};
  candidate_build(scratch, job, &candidate);
  const Signature *signature = &job->subject.reference->signature;
  Bindings *shapes = bindings_create(scratch);
  signature_bind_point(signature, 0, POINT_OPT, shapes);
  const Seed *seeds = seeds_infer(scratch, job->subject.reference, job->options, job->fixed, shapes);
  HostTensor *inputs = arena_new(scratch, HostTensor, signature->inputs.count);
  for (int i = 0; i < signature->inputs.count; ++i) {
    inputs[i] = tensor_of_port(&signature->inputs.items[i], shapes);
    seed_fill(scratch, &seeds[i], (uint64_t)i, &inputs[i]);
  }
  if (signature->state) inputs = resident_inputs(scratch, &candidate.plan->signature, signature, 0, inputs);
  Executor *executor = executor_create(scratch, program_load(scratch, candidate.plan));
  signature_bind(&candidate.plan->signature, 0, inputs, executor_bindings(executor));
  HostIo *io = host_io_create(scratch, &candidate.plan->signature, executor);
  host_io_upload(io, inputs);
  const double total = time_runs(scratch, io);
  watch->shapes = executor_bindings(executor);
  executor_profile(executor, io->stream, note_kernel, watch);
  device_wait(io->stream);
  watch->times.total = total;
  arena_close(scratch);
}

EngineTimes stopwatch_time(void *job, Arena *arena, const Scheme *scheme, bool thorough) {
  Stopwatch watch = {arena, *(const Job *)job, {.total = NAN}, NULL};
  Options options = *watch.job.options;
  if (!thorough) options.level = 1;
  watch.job.options = &options;
  watch.job.scheme = scheme;
  Error error;
  if (attempt(time_candidate, &watch, &error)) return watch.times;
  if (error.status == FERRULE_CANCELLED || error.status == FERRULE_DEVICE_ERROR)
    fail(error.status, "%s", error.message);
  report_log(watch.job.options->reporter, FERRULE_LOG_INFO, "precision 'best' could not time a trial engine: %s",
             error.message);
  return (EngineTimes){.total = NAN};
}
