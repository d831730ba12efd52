// ferrule_context_time: its options and its report.
#include "api/timing.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_LISTED_RUNS = 50000, MOST_RUNS = 20000000, LEAST_PROFILE_RUNS = 3, MOST_PROFILE_RUNS = 50 };

bool timing_wants_more(const Timing *timing, int done, double start) {
  const ferrule_timing_options *options = &timing->options;
  return done < 1 ||
         (done < MOST_RUNS && (done < options->iterations || (seconds_now() - start) * 1e3 < options->duration_ms));
}

bool timing_wants_profile(const Timing *timing, double start) {
  return timing->options.per_kernel && (timing->profile_runs < LEAST_PROFILE_RUNS ||
                                        (timing->profile_runs < MOST_PROFILE_RUNS && seconds_now() - start < 1));
}

void timing_note_fault(Timing *timing, const char *fault) {
  if (!fault) return;
  if (!timing->seeded) fail(FERRULE_VALUE_FAULT, "%s", fault);
  timing->fault = arena_string(timing->arena, fault);
}

TimedKernel *timing_add_kernel(Timing *timing, const Step *step, const Node *node, double time) {
  const void *key = step ? (const void *)step : node;
  TimedKernel *kernel = table_get_pointer(&timing->kernel_index, key);
  if (!kernel) {
    kernel = arena_copy(timing->arena, &(TimedKernel){.step = step, .node = node}, sizeof *kernel);
    table_put_pointer(&timing->kernel_index, key, kernel);
    vec_push(timing->arena, &timing->kernels, kernel);
  }
  vec_push(timing->arena, &kernel->times, time);
  return kernel;
}

static int by_value(const void *a, const void *b) {
  const double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

// Sorts the times, of which there is at least one, and returns their sum.
static double put_statistics(json_t *object, double *times, int count) {
  qsort(times, (size_t)count, sizeof *times, by_value);
  double total = 0;
  for (int i = 0; i < count; ++i) total += times[i];
  json_put(object, "median_ms", json_finite((times[(count - 1) / 2] + times[count / 2]) / 2));
  json_put(object, "mean_ms", json_finite(total / count));
  json_put(object, "min_ms", json_finite(times[0]));
  json_put(object, "max_ms", json_finite(times[count - 1]));
  return total;
}

// Returns their bytes.
static int64_t put_tensors(json_t *object, const char *key, const Port *ports, const HostTensor *tensors, int count) {
  json_t *list = json_put(object, key, json_array());
  int64_t bytes = 0;
  for (int i = 0; i < count; ++i) {
    json_t *entry = json_add(list, json_object());
    json_put(entry, "name", json_text(ports[i].name));
    json_put(entry, "dtype", json_text(dtype_name(tensors[i].type)));
    json_put(entry, "shape", json_extents(tensors[i].rank, tensors[i].dims));
    bytes += (int64_t)host_tensor_bytes(&tensors[i]);
  }
  return bytes;
}

static void put_memory(json_t *object, const Timing *timing) {
  const ferrule_context *context = timing->context;
  const Signature *signature = context->signature;
  const Plan *plan = context->engine->plan;
  int64_t io = put_tensors(object, "inputs", signature->inputs.items, timing->inputs, signature->inputs.count);
  io += put_tensors(object, "outputs", signature->outputs.items, timing->outputs, signature->outputs.count);
  const int64_t weights = engine_weight_bytes(context->engine);
  const int64_t activations = plan ? plan_arena_layout(plan, context->bindings, NULL) : 0;
  json_put(object, "weight_bytes", json_integer(weights));
  json_put(object, "activation_bytes", json_integer(activations));
  json_put(object, "io_bytes", json_integer(io));
  json_put(object, "device_bytes", json_integer(plan ? weights + activations + io : 0));
}

static void put_runs(json_t *list, const Timing *timing) {
  for (int i = 0; i < timing->runs.count && i < MOST_LISTED_RUNS; ++i) {
    const TimedRun *run = &timing->runs.items[i];
    json_t *entry = json_add(list, json_object());
    json_put(entry, "enqueue_start_ms", json_finite(run->enqueue_start));
    json_put(entry, "enqueue_end_ms", json_finite(run->enqueue_end));
    json_put(entry, "h2d_start_ms", json_finite(run->upload_start));
    json_put(entry, "compute_start_ms", json_finite(run->compute_start));
    json_put(entry, "compute_end_ms", json_finite(run->compute_end));
    json_put(entry, "d2h_end_ms", json_finite(run->download_end));
  }
}

static void put_kernels(json_t *list, const Timing *timing) {
  vec_each (item, &timing->kernels) {
    const TimedKernel *kernel = *item;
    json_t *entry = json_add(list, json_object());
    if (kernel->step)
      describe_step(entry, timing->context->engine->plan, kernel->step, timing->context->bindings);
    else
      describe_node(entry, kernel->node);
    json_put(entry, "count", json_integer(kernel->times.count));
    json_put(entry, "total_ms", json_finite(put_statistics(entry, kernel->times.items, kernel->times.count)));
    if (!kernel->step) continue;
    json_put(entry, "alone_ms", json_finite(kernel->alone / kernel->times.count));
    roofline_place(entry, &timing->roofline);
  }
}

static char *report(const Timing *timing, const char *device) {
  json_t *object = json_own(timing->arena, json_object());
  json_put(object, "device", json_text(device));
  if (timing->fault) json_put(object, "fault", json_text(timing->fault));
  json_put(object, "iterations", json_integer(timing->runs.count));
  double *times = arena_new(timing->arena, double, timing->runs.count);
  for (int i = 0; i < timing->runs.count; ++i)
    times[i] = timing->runs.items[i].compute_end - timing->runs.items[i].compute_start;
  put_statistics(object, times, timing->runs.count);
  json_put(object, "wall_ms", json_finite(timing->wall));
  put_memory(object, timing);
  put_runs(json_put(object, "runs", json_array()), timing);
  if (timing->options.per_kernel) {
    put_kernels(json_put(object, "kernels", json_array()), timing);
    json_put(object, "profile_runs", json_integer(timing->profile_runs));
  }
  if (timing->roofline.bytes > 0) {
    json_put(object, "peak_flop_per_s", json_finite(timing->roofline.operations));
    json_put(object, "peak_bytes_per_s", json_finite(timing->roofline.bytes));
  }
  return json_export(object);
}

static ferrule_timing_options read_options(const ferrule_timing_options *given, bool on_gpu) {
  if (!given) return (ferrule_timing_options){.iterations = on_gpu ? 200 : 10, .warm_up_ms = 50};
  if (given->struct_size < offsetof(ferrule_timing_options, per_kernel) + sizeof given->per_kernel)
    fail(FERRULE_INVALID_ARGUMENT, "set options->struct_size to sizeof(ferrule_timing_options)");
  ferrule_timing_options options = {0};
  memcpy(&options, given, given->struct_size < sizeof options ? given->struct_size : sizeof options);
  if (options.iterations < 0 || options.duration_ms < 0 || options.warm_up_ms < 0 ||
      !isfinite(options.duration_ms + options.warm_up_ms))
    fail(FERRULE_INVALID_ARGUMENT, "the iterations, duration and warm-up must be finite and not negative");
  return options;
}

typedef struct Call {
  ferrule_context *context;
  const ferrule_tensor *inputs;
  int32_t count;
  const ferrule_timing_options *options;
  char **json;
} Call;

static void time_context(void *argument) {
  const Call *call = argument;
  ferrule_context *context = call->context;
  api_require(context, "context");
  api_require((void *)call->json, "json");
  context_require_no_earlier_fault(context);
  Arena *arena = arena_open();
  Timing timing = {.arena = arena, .context = context, .kernel_index.arena = arena};
  timing.options = read_options(call->options, context->cuda);
  if (context->state)
    fail(FERRULE_INVALID_ARGUMENT, "timing would fill the context's state: time a context that has none");
  HostTensor *inputs = context_gather(arena, context, call->inputs, call->count);
  timing.seeded = call->count < context->signature->inputs.count;
  context_seed(arena, context, inputs);
  context_adopt_shapes(context, inputs);
  timing.inputs = inputs;

  DeviceProperties device = {.name = "cpu"};
  DeviceScope scope;
  context_enter(context, &scope);
  if (context->cuda) {
    device = device_properties(DEFAULT_DEVICE);
    if (timing.options.per_kernel)
      timing.roofline = roofline_of_device(json_text_field(context->engine->about, "precision"));
    timing_measure_gpu(&timing);
  } else {
    timing_measure_cpu(&timing);
  }
  context_leave(context, &scope);
  *call->json = report(&timing, device.name);
  arena_close(arena);
}

ferrule_status ferrule_context_time(ferrule_context *context, const ferrule_tensor *inputs, int32_t count,
                                    const ferrule_timing_options *options, char **json) {
  return api_call(time_context, &(Call){context, inputs, count, options, json});
}
