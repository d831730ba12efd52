// Inferences are queued back to back with events between them, and the host stays several ahead of the GPU, so that
// an interval between two events holds no waiting for the host.
#include "api/timing.h"
#include "base/interrupt.h"

enum { RUNS_AHEAD = 16, MOST_EVENTS = 3 * RUNS_AHEAD + 1 };

typedef struct Pipeline {
  Timing *timing;
  HostIo *io;
  void **pinned_inputs, **pinned_outputs; // with transfers
  // A ring. Event 0 starts the first run, and each run adds `events_per_run`, of which the last starts the next.
  CudaEvent events[MOST_EVENTS];
  int events_per_run, event_count;
  int64_t recorded, read;
  double clock; // the time of event `read`
} Pipeline;

static void record(Pipeline *p) { DRIVER_CALL(EventRecord, p->events[p->recorded++ % p->event_count], p->io->stream); }

static void upload(const Pipeline *p) {
  for (int i = 0; i < p->io->signature->inputs.count; ++i)
    device_upload(p->io->inputs[i]->address, p->pinned_inputs[i], host_tensor_bytes(&p->timing->inputs[i]),
                  p->io->stream);
}

static void download(const Pipeline *p) {
  for (int i = 0; i < p->io->signature->outputs.count; ++i)
    device_download(p->pinned_outputs[i], p->io->outputs[i]->address, host_tensor_bytes(&p->timing->outputs[i]),
                    p->io->stream);
}

static void enqueue(const Pipeline *p) {
  interrupt_poll();
  context_bind(p->timing->context);
  executor_enqueue(p->io->executor, p->io->stream, p->timing->options.no_graph ? LAUNCH_DIRECTLY : LAUNCH_AUTOMATIC);
}

static void queue_run(Pipeline *p, double start) {
  const bool transfers = p->timing->options.transfers;
  if (transfers) {
    upload(p);
    record(p);
  }
  TimedRun run = {.enqueue_start = (seconds_now() - start) * 1e3};
  enqueue(p);
  run.enqueue_end = (seconds_now() - start) * 1e3;
  record(p);
  if (transfers) {
    download(p);
    record(p);
  }
  vec_push(p->timing->arena, &p->timing->runs, run);
}

static double read_event(Pipeline *p) {
  const CudaEvent from = p->events[p->read % p->event_count], to = p->events[(p->read + 1) % p->event_count];
  ++p->read;
  return p->clock += device_elapsed_microseconds(from, to) / 1e3;
}

// Waits for the oldest run in flight.
static void read_run(Pipeline *p) {
  TimedRun *run = &p->timing->runs.items[p->read / p->events_per_run];
  const bool transfers = p->timing->options.transfers;
  run->upload_start = p->clock;
  run->compute_start = transfers ? read_event(p) : p->clock;
  run->compute_end = read_event(p);
  run->download_end = transfers ? read_event(p) : p->clock;
}

static void **pin(Arena *arena, const HostTensor *tensors, int count) {
  void **copies = arena_new(arena, void *, count);
  for (int i = 0; i < count; ++i) {
    const size_t bytes = host_tensor_bytes(&tensors[i]);
    if (bytes) copies[i] = memcpy(device_alloc_pinned(arena, bytes), tensors[i].data, bytes);
  }
  return copies;
}

// The second run at a shape captures the graph, and the third replays it.
static void warm_up(const Pipeline *p) {
  const double start = seconds_now();
  do {
    for (int i = 0; i < 2; ++i) enqueue(p);
    device_wait(p->io->stream);
  } while ((seconds_now() - start) * 1e3 < p->timing->options.warm_up_ms);
}

static void observe_step(void *timing, const Step *step, StepTimes times) {
  if (step_is_listed(step)) timing_add_kernel(timing, step, NULL, times.within / 1e3)->alone += times.alone / 1e3;
}

void timing_measure_gpu(Timing *timing) {
  Pipeline p = {
      .timing = timing, .io = context_staging(timing->context), .events_per_run = timing->options.transfers ? 3 : 1};
  host_io_upload(p.io, timing->inputs);
  enqueue(&p);
  device_wait(p.io->stream);
  timing_note_fault(timing, executor_take_fault(p.io->executor));
  timing->outputs = host_io_download(p.io);
  p.event_count = p.events_per_run * RUNS_AHEAD + 1;
  for (int i = 0; i < p.event_count; ++i) p.events[i] = device_event(timing->arena);
  if (timing->options.transfers) {
    p.pinned_inputs = pin(timing->arena, timing->inputs, p.io->signature->inputs.count);
    p.pinned_outputs = pin(timing->arena, timing->outputs, p.io->signature->outputs.count);
  }
  warm_up(&p);

  enqueue(&p); // keeps the GPU busy while the first timed run is queued
  record(&p);
  double start = seconds_now();
  while (timing_wants_more(timing, timing->runs.count, start)) {
    if (timing->runs.count >= RUNS_AHEAD) read_run(&p);
    queue_run(&p, start);
  }
  while (p.read + 1 < p.recorded) read_run(&p);
  timing->wall = (seconds_now() - start) * 1e3;

  for (start = seconds_now(); timing_wants_profile(timing, start); ++timing->profile_runs) {
    context_bind(timing->context);
    executor_profile(p.io->executor, p.io->stream, observe_step, timing);
  }
  executor_take_fault(p.io->executor); // the first run has told of any
}
