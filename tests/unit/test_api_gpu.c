// The public API on the stand-in driver.
#include "models.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/device.h"
#include "standin.h"

static const float numbers[8] = {1, -2, 3, -4, 5, -6, 7, 8};

static void *pointer_to(DeviceAddress address) {
  return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr): the API takes device addresses as pointers
}

static ferrule_options *ranged_options(Arena *arena, const char *settings) {
  ferrule_options *options = make_options(arena, arena_printf(arena, "strict=true precision=fp32 %s", settings));
  assert_ok(ferrule_options_set_shape_range(options, 0, "x", 1, (int64_t[]){1}, (int64_t[]){4}, (int64_t[]){8}));
  return options;
}

// y = x - the sum of all of x's running sums, which needs activations.
static ferrule_model *summing_model(Arena *arena) {
  Sketch *s = sketch_create(arena);
  sketch_input(s, "x", FERRULE_FLOAT32, "n");
  sketch_constant(s, "axis", FERRULE_INT64, "", &(int64_t){0});
  sketch_node(s, "CumSum", "x,axis", "sums", "");
  sketch_node(s, "ReduceSum", "sums", "total", "");
  sketch_node(s, "Sub", "x,total", "y", "");
  sketch_output(s, "y");
  return sketch_model(s);
}

static ferrule_engine *summing_engine(Arena *arena, const char *settings) {
  return make_engine(arena, summing_model(arena), ranged_options(arena, settings));
}

static bool is_right(const float *y, int64_t count) {
  float total = 0;
  for (int64_t i = 0; i < count; ++i) total += numbers[i] * (float)(count - i);
  for (int64_t i = 0; i < count; ++i)
    if (y[i] != numbers[i] - total) return false;
  return true;
}

static bool runs_right(ferrule_context *context, int64_t count) {
  const ferrule_tensor *y = NULL;
  return !ferrule_context_run(context, &(ferrule_tensor){"x", FERRULE_FLOAT32, 1, &count, numbers}, 1, &y) &&
         y->dims[0] == count && is_right(y->data, count);
}

static void the_gpu_is_the_default_and_nothing_is_left_on_it(Arena *arena) {
  const long before = standin_live_objects();
  Arena *brief = arena_open();
  ferrule_options *options = ranged_options(brief, "");
  const Text *log = capture_log(arena, options);
  ferrule_engine *engine = reload_engine(brief, make_engine(brief, summing_model(brief), options), NULL);
  assert_contains(text_string(log), "2 building for GPU 0");
  assert_contains(text_string(log), "nodes make_sums");
  assert_int_equal(ferrule_engine_uses_gpu(engine), 1);
  json_t *description = describe_engine(arena, engine);
  assert_string_equal(text_at(description, "arch"), "sm_90");
  assert_string_equal(text_at(description, "verdict.kernels"), "checked");
  assert_true(number_at(description, "activation_bytes") > 0);
  ferrule_context *context = make_context(brief, engine);
  for (int i = 0; i < 12; ++i) assert_true(runs_right(context, 1 + i * 3 % 8 / 2 * 2));
  arena_close(brief);
  CudaContext current = NULL;
  cuCtxGetCurrent(&current);
  assert_null(current);
  assert_int_equal(standin_live_objects(), before);
  assert_int_equal(standin_violations(), 0);
}

static void an_arch_build_touches_no_gpu_and_runs_on_one(Arena *arena) {
  const long launches = standin_calls("cuLaunchKernel"), allocations = standin_calls("cuMemAlloc");
  ferrule_engine *engine = reload_engine(arena, summing_engine(arena, "arch=sm_90"), NULL);
  assert_int_equal(standin_calls("cuLaunchKernel"), launches);
  assert_int_equal(standin_calls("cuMemAlloc"), allocations);
  json_t *description = describe_engine(arena, engine);
  assert_string_equal(text_at(description, "verdict.ran_on"), "simulation");
  assert_contains(text_at(description, "verdict.summary"), "kernels unchecked");
  assert_true(runs_right(make_context(arena, engine), 8));

  char *text = NULL;
  assert_refused(ferrule_engine_verify(engine, NULL, NULL, &text), FERRULE_INVALID_ARGUMENT, "does not hold its model");
  assert_ok(ferrule_engine_verify(engine, summing_model(arena), make_options(arena, ""), &text));
  assert_string_equal(text_at(parse_report(arena, text), "kernels"), "checked");
}

static void only_a_portable_engine_moves_to_another_device(Arena *arena) {
  ferrule_engine *fixed = reload_engine(arena, summing_engine(arena, "arch=sm_80"), NULL), *loaded = NULL;
  ferrule_context *context = NULL;
  assert_refused(ferrule_context_create(fixed, &context), FERRULE_INVALID_ENGINE, "for sm_80");
  void *bytes = NULL;
  size_t size = 0;
  assert_ok(ferrule_engine_serialize(fixed, &bytes, &size));
  arena_defer(arena, free, bytes);
  assert_refused(ferrule_engine_deserialize(bytes, size, make_options(arena, "device=cpu"), &loaded),
                 FERRULE_INVALID_ENGINE, "portable");

  const ferrule_engine *portable = summing_engine(arena, "arch=sm_80 portable=true");
  loaded = reload_engine(arena, portable, make_options(arena, ""));
  assert_string_equal(text_at(describe_engine(arena, loaded), "arch"), "sm_90");
  assert_string_equal(text_at(describe_engine(arena, loaded), "precision"), "fp32");
  assert_true(runs_right(make_context(arena, loaded), 8));
  loaded = reload_engine(arena, portable, make_options(arena, "device=cpu"));
  assert_int_equal(ferrule_engine_uses_gpu(loaded), 0);
  assert_true(runs_right(make_context(arena, loaded), 7));
  assert_int_equal(ferrule_engine_uses_gpu(reload_engine(arena, loaded, make_options(arena, "device=cuda"))), 1);
}

static void equal_builds_give_equal_bytes(Arena *arena) {
  void *bytes[2] = {0};
  size_t sizes[2] = {0};
  for (int i = 0; i < 2; ++i) {
    assert_ok(ferrule_engine_serialize(
        summing_engine(arena, i ? arena_printf(arena, "cache=%s", make_folder(arena)) : ""), &bytes[i], &sizes[i]));
    arena_defer(arena, free, bytes[i]);
  }
  assert_int_equal(sizes[0], sizes[1]);
  assert_memory_equal(bytes[0], bytes[1], sizes[0]);
}

// Gives the context eight numbers on the device, and returns the output's address, which is `skew` bytes off alignment.
static DeviceAddress attach(Arena *arena, ferrule_context *context, CudaStream stream, int skew) {
  const DeviceAddress x = device_alloc(arena, sizeof numbers), y = device_alloc(arena, sizeof numbers + 16) + skew;
  device_upload(x, numbers, sizeof numbers, stream);
  assert_ok(ferrule_context_set_shape(context, "x", 1, &(int64_t){8}));
  assert_ok(ferrule_context_set_address(context, "x", pointer_to(x)));
  assert_ok(ferrule_context_set_address(context, "y", pointer_to(y)));
  return y;
}

static void assert_right_at(DeviceAddress address, CudaStream stream) {
  float y[8];
  device_download(y, address, sizeof y, stream);
  device_fill(address, 0, sizeof y, stream);
  device_wait(stream);
  assert_true(is_right(y, 8));
}

static void enqueue_uses_the_callers_stream_and_memory(Arena *arena) {
  ferrule_context *context = make_context(arena, summing_engine(arena, ""));
  DeviceScope scope;
  device_enter(&scope, device_context(0));
  CudaStream stream = device_stream(arena);
  const DeviceAddress y = attach(arena, context, stream, 0);
  size_t bytes = 0;
  assert_ok(ferrule_context_memory_size(context, &bytes));
  const DeviceAddress memory = device_alloc(arena, bytes);
  assert_refused(ferrule_context_set_memory(context, pointer_to(memory + 16), bytes), FERRULE_INVALID_ARGUMENT, "256");
  assert_ok(ferrule_context_set_memory(context, pointer_to(memory), bytes - 1));
  assert_int_equal(ferrule_context_enqueue(context, stream), FERRULE_INVALID_ARGUMENT);
  assert_ok(ferrule_context_set_memory(context, pointer_to(memory), bytes));
  const size_t held = standin_device_bytes();
  for (int i = 0; i < 3; ++i) {
    assert_ok(ferrule_context_enqueue(context, stream));
    assert_right_at(y, stream);
  }
  assert_int_equal(standin_device_bytes(), held);

  assert_true(runs_right(context, 8));
  assert_ok(ferrule_context_set_memory(context, NULL, 0));
  assert_ok(ferrule_context_enqueue(context, stream));
  assert_right_at(y, stream);
  const DeviceAddress skewed = attach(arena, context, stream, 4);
  assert_ok(ferrule_context_enqueue(context, stream));
  assert_right_at(skewed, stream);
  device_leave(&scope);
  assert_int_equal(standin_violations(), 0);
}

static void enqueue_context(void *context, CudaStream stream) { assert_ok(ferrule_context_enqueue(context, stream)); }

static void the_caller_can_capture_an_inference(Arena *arena) {
  ferrule_context *context = make_context(arena, summing_engine(arena, ""));
  DeviceScope scope;
  device_enter(&scope, device_context(0));
  CudaStream stream = device_stream(arena);
  const DeviceAddress y = attach(arena, context, stream, 0);
  enqueue_context(context, stream);
  assert_right_at(y, stream);
  DRIVER_CALL(GraphLaunch, device_capture(arena, stream, enqueue_context, context), stream);
  assert_right_at(y, stream);
  device_leave(&scope);
  assert_int_equal(standin_violations(), 0);
}

static void each_cuda_context_loads_the_engine_once(Arena *arena) {
  Arena *brief = arena_open();
  ferrule_engine *engine = summing_engine(brief, "");
  const long before = standin_calls("cuModuleLoad");
  ferrule_context *first = make_context(brief, engine);
  const long loads = standin_calls("cuModuleLoad") - before;
  make_context(brief, engine);
  CudaContext own = NULL, current = NULL;
  assert_int_equal(cuCtxCreate_v2(&own, 0, 0), DRIVER_SUCCESS);
  ferrule_context *second = make_context(brief, engine);
  assert_true(runs_right(first, 5) && runs_right(second, 6));
  assert_true(loads > 0);
  assert_int_equal(standin_calls("cuModuleLoad") - before, 2 * loads);
  cuCtxGetCurrent(&current);
  assert_ptr_equal(current, own);
  arena_close(brief);
  cuCtxDestroy_v2(own);
  assert_int_equal(standin_violations(), 0);
  (void)arena;
}

static void *give_memory(void *memory, const char *output, size_t bytes) {
  return !strcmp(output, "y") && bytes == 5 * sizeof(float) ? memory : NULL;
}

static void a_size_that_depends_on_data_uses_the_allocator(Arena *arena) {
  ferrule_context *context =
      make_context(arena, make_engine(arena, filter_model(arena), make_options(arena, "strict=true")));
  DeviceScope scope;
  device_enter(&scope, device_context(0));
  const DeviceAddress x = device_alloc(arena, sizeof numbers), y = device_alloc(arena, 5 * sizeof(float));
  device_upload(x, numbers, sizeof numbers, NULL);
  assert_ok(ferrule_context_set_address(context, "x", pointer_to(x)));
  ferrule_context_set_allocator(context, give_memory, NULL);
  assert_refused(ferrule_context_enqueue(context, NULL), FERRULE_OUT_OF_MEMORY, "output 'y'");
  ferrule_context_set_allocator(context, give_memory, pointer_to(y));
  assert_ok(ferrule_context_enqueue(context, NULL));
  float kept[5];
  int64_t count = 0;
  device_download(kept, y, sizeof kept, NULL);
  device_wait(NULL);
  device_leave(&scope);
  assert_ok(ferrule_context_get_shape(context, "y", &count));
  assert_int_equal(count, 5);
  assert_memory_equal(kept, ((float[]){1, 3, 5, 7, 8}), sizeof kept);

  const ferrule_tensor *outputs = NULL;
  assert_ok(ferrule_context_run(context, &(ferrule_tensor){"x", FERRULE_FLOAT32, 1, &(int64_t){8}, (float[8]){0}}, 1,
                                &outputs));
  assert_int_equal(outputs->dims[0], 0);
}

static ferrule_status build_run_and_time(const ferrule_model *model, const ferrule_options *options) {
  const ferrule_tensor x = {"x", FERRULE_FLOAT32, 1, &(int64_t){8}, numbers}, *y = NULL;
  const ferrule_timing_options timing = {.struct_size = sizeof timing, .iterations = 1, .transfers = 1};
  ferrule_engine *engine = NULL;
  ferrule_context *context = NULL;
  char *report = NULL;
  ferrule_status status = ferrule_build(model, options, &engine);
  if (!status) status = ferrule_context_create(engine, &context);
  if (!status) status = ferrule_context_run(context, &x, 1, &y);
  if (!status) assert_true(is_right(y->data, 8));
  if (!status) status = ferrule_context_time(context, &x, 1, &timing, &report);
  ferrule_free(report);
  ferrule_engine_destroy(engine);
  ferrule_context_destroy(context);
  return status;
}

static void any_driver_call_may_fail(Arena *arena) {
  const ferrule_model *model = summing_model(arena);
  const ferrule_options *options =
      ranged_options(arena, arena_printf(arena, "device=cuda cache=%s", make_folder(arena)));
  const long before = standin_live_objects();
  int failures = 0;
  for (long nth = 1, ahead = 0; !ahead; ++nth) {
    standin_fail("cu", nth, DRIVER_OUT_OF_MEMORY);
    const ferrule_status status = build_run_and_time(model, options);
    ahead = standin_fail("cu", 0, DRIVER_SUCCESS);
    assert_true(!status || (!ahead && (status == FERRULE_OUT_OF_MEMORY || status == FERRULE_DEVICE_ERROR)));
    failures += status != FERRULE_OK;
    assert_int_equal(standin_live_objects(), before);
  }
  assert_true(failures > 50);
  assert_int_equal(standin_violations(), 0);
}

typedef struct Worker {
  pthread_t thread;
  ferrule_engine *engine;
  int right;
} Worker;

static void *work(void *argument) {
  Worker *worker = argument;
  ferrule_context *context = NULL;
  if (ferrule_context_create(worker->engine, &context)) return NULL;
  for (int i = 0; i < 30; ++i) worker->right += runs_right(context, 1 + i / 3 % 8);
  ferrule_context_destroy(context);
  return NULL;
}

static void threads_share_an_engine(Arena *arena) {
  ferrule_engine *engine = summing_engine(arena, "");
  Worker workers[4];
  for (int i = 0; i < COUNT_OF(workers); ++i) {
    workers[i] = (Worker){.engine = engine};
    assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
  }
  for (int i = 0; i < COUNT_OF(workers); ++i) pthread_join(workers[i].thread, NULL);
  for (int i = 0; i < COUNT_OF(workers); ++i) assert_int_equal(workers[i].right, 30);
  assert_int_equal(standin_violations(), 0);
}

static json_t *time_context(Arena *arena, ferrule_context *context, ferrule_timing_options options) {
  char *text = NULL;
  options.struct_size = sizeof options;
  assert_ok(ferrule_context_time(context, NULL, 0, &options, &text));
  return parse_report(arena, text);
}

static void timing_replays_a_graph_unless_told_not_to(Arena *arena) {
  ferrule_context *context = make_context(arena, summing_engine(arena, ""));
  long replays = standin_calls("cuGraphLaunch");
  const long uploads = standin_calls("cuMemcpyHtoD");
  json_t *report = time_context(arena, context, (ferrule_timing_options){.iterations = 40});
  assert_int_equal(number_at(report, "iterations"), 40);
  assert_int_equal(number_at(report, "inputs.0.shape.0"), 4);
  assert_true(standin_calls("cuGraphLaunch") - replays >= 40);
  assert_int_equal(standin_calls("cuMemcpyHtoD") - uploads, 1);
  assert_true(number_at(report, "runs.38.compute_end_ms") == number_at(report, "runs.39.compute_start_ms"));

  replays = standin_calls("cuGraphLaunch");
  report = time_context(arena, context, (ferrule_timing_options){.iterations = 20, .transfers = 1, .no_graph = 1});
  assert_true(standin_calls("cuGraphLaunch") - replays <= 1);
  assert_true(standin_calls("cuMemcpyHtoD") - uploads > 20);
  assert_true(number_at(report, "runs.19.h2d_start_ms") <= number_at(report, "runs.19.compute_start_ms"));
  assert_true(number_at(report, "runs.19.compute_end_ms") <= number_at(report, "runs.19.d2h_end_ms"));

  report = time_context(arena, context, (ferrule_timing_options){.per_kernel = 1});
  assert_string_equal(text_at(report, "kernels.0.nodes.0"), "make_sums");
  assert_true(number_at(report, "kernels.0.bytes") > 0);
  assert_int_equal(standin_violations(), 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      UNIT_TEST(the_gpu_is_the_default_and_nothing_is_left_on_it),
      UNIT_TEST(an_arch_build_touches_no_gpu_and_runs_on_one),
      UNIT_TEST(only_a_portable_engine_moves_to_another_device),
      UNIT_TEST(equal_builds_give_equal_bytes),
      UNIT_TEST(enqueue_uses_the_callers_stream_and_memory),
      UNIT_TEST(the_caller_can_capture_an_inference),
      UNIT_TEST(each_cuda_context_loads_the_engine_once),
      UNIT_TEST(a_size_that_depends_on_data_uses_the_allocator),
      UNIT_TEST(any_driver_call_may_fail),
      UNIT_TEST(threads_share_an_engine),
      UNIT_TEST(timing_replays_a_graph_unless_told_not_to),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
