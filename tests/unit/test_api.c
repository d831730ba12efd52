// The public API on the CPU, with no driver.
#include "models.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"

static const float numbers[8] = {1, -2, 3, -4, 5, -6, 7, 8};

static ferrule_options *with_range(ferrule_options *options, int profile, int64_t min, int64_t opt, int64_t max) {
  assert_ok(ferrule_options_set_shape_range(options, profile, "x", 2, (int64_t[]){min, 2}, (int64_t[]){opt, 2},
                                            (int64_t[]){max, 2}));
  return options;
}

static ferrule_engine *affine_engine(Arena *arena) {
  return make_engine(arena, affine_model(arena, "n,2"),
                     with_range(make_options(arena, "device=cpu strict=true"), 0, 1, 2, 4));
}

static void assert_affine(ferrule_context *context, int64_t rows) {
  const ferrule_tensor *y = NULL;
  assert_ok(
      ferrule_context_run(context, &(ferrule_tensor){"x", FERRULE_FLOAT32, 2, (int64_t[]){rows, 2}, numbers}, 1, &y));
  assert_string_equal(y->name, "y");
  assert_int_equal(y->dims[0], rows);
  for (int i = 0; i < 2 * rows; ++i) assert_true(((const float *)y->data)[i] == 2 * numbers[i] + 1);
}

static void bad_options_are_refused_by_name(Arena *arena) {
  static const char *const bad[][3] = {{"colour", "red", "no option 'colour'"},
                                       {"device", "cuda:x", "device: 'cuda:x'"},
                                       {"arch", "hopper", "such as sm_90"},
                                       {"precision", "half", "fp32, tf32"},
                                       {"guard", "", "off, quick or full"},
                                       {"strict", "yes", "true or false"},
                                       {"level", "6", "0 to 5"},
                                       {"pin", "conv1", "PATTERN=PRECISION"},
                                       {"input_range", "x=2:1", "LOW at most HIGH"},
                                       {"input_range", "x=0:1z", "NAME=LOW:HIGH"},
                                       {"disable_passes", "fold,folder", "no pass 'folder'"},
                                       {"disable_tactics", "fastest", "not a tactic"},
                                       {"cache", "", "a path"}};
  ferrule_options *options = make_options(arena, "");
  for (int i = 0; i < COUNT_OF(bad); ++i)
    assert_refused(ferrule_options_set(options, bad[i][0], bad[i][1]), FERRULE_INVALID_ARGUMENT, bad[i][2]);
  assert_refused(ferrule_options_set(options, "arch", "sm_70"), FERRULE_UNSUPPORTED, "sm_75");
  assert_refused(ferrule_options_set_shape_range(options, 0, "x", 1, (int64_t[]){3}, (int64_t[]){2}, (int64_t[]){4}),
                 FERRULE_INVALID_ARGUMENT, "min <= opt <= max");
  assert_refused(
      ferrule_options_add_sample(options, &(ferrule_tensor){"x", FERRULE_FLOAT32, 1, (int64_t[]){2}, NULL}, 1),
      FERRULE_INVALID_ARGUMENT, "no data");
}

static void options_that_do_not_fit_the_model_fail_the_build(Arena *arena) {
  const ferrule_model *model = affine_model(arena, "4");
  ferrule_engine *engine = NULL;
  assert_refused(ferrule_build(model, make_options(arena, "device=cpu input_range=z=0:1"), &engine),
                 FERRULE_INVALID_ARGUMENT, "no input 'z'; the inputs are 'x'");
  assert_refused(ferrule_build(model, make_options(arena, "device=cpu arch=sm_90"), &engine), FERRULE_INVALID_ARGUMENT,
                 "sm_90");
  ferrule_options *options = make_options(arena, "device=cpu");
  assert_ok(ferrule_options_add_sample(options, &(ferrule_tensor){"x", FERRULE_INT32, 1, (int64_t[]){4}, numbers}, 1));
  assert_refused(ferrule_build(model, options, &engine), FERRULE_INVALID_ARGUMENT, "int32");
  assert_null(engine);
}

static void null_arguments_are_errors(Arena *arena) {
  ferrule_engine *engine = NULL;
  char *json = NULL;
  assert_refused(ferrule_build(NULL, NULL, &engine), FERRULE_INVALID_ARGUMENT, "'model' is NULL");
  assert_refused(ferrule_build(affine_model(arena, "4"), NULL, NULL), FERRULE_INVALID_ARGUMENT, "'engine' is NULL");
  assert_refused(ferrule_engine_load(NULL, NULL, &engine), FERRULE_INVALID_ARGUMENT, "NULL");
  assert_refused(ferrule_engine_describe(NULL, &json), FERRULE_INVALID_ARGUMENT, "NULL");
  assert_refused(ferrule_context_enqueue(NULL, NULL), FERRULE_INVALID_ARGUMENT, "NULL");
  assert_refused(ferrule_model_open("/no/such/model.onnx", &(ferrule_model *){NULL}), FERRULE_IO_ERROR,
                 "/no/such/model.onnx");
  ferrule_model_destroy(NULL);
  ferrule_options_destroy(NULL);
  ferrule_engine_destroy(NULL);
  ferrule_context_destroy(NULL);
  assert_int_equal(ferrule_dtype_size((ferrule_dtype)8), 0);
  assert_null(ferrule_dtype_name((ferrule_dtype)99));
}

// No machine has this many GPUs, whether or not it has a driver.
static void a_missing_gpu_is_a_device_error(Arena *arena) {
  ferrule_engine *engine = NULL;
  assert_int_equal(ferrule_build(affine_model(arena, "4"), make_options(arena, "device=cuda:999"), &engine),
                   FERRULE_DEVICE_ERROR);
}

static void a_build_says_what_it_chose(Arena *arena) {
  ferrule_options *options = make_options(arena, "device=cpu precision=best");
  const Text *log = capture_log(arena, options);
  make_engine(arena, affine_model(arena, "4"), options);
  assert_contains(text_string(log), "2 building for the CPU");
  assert_contains(text_string(log), "precision 'best' chose FP16");
  assert_contains(text_string(log), "3 kernel mul");
  assert_contains(text_string(log), "2 guard: agrees with the model");
}

static void tensors_and_profiles_are_described(Arena *arena) {
  const ferrule_engine *engine = affine_engine(arena);
  ferrule_tensor_info info = {0};
  assert_refused(ferrule_engine_tensor_info(engine, FERRULE_OUTPUT, 0, &info), FERRULE_INVALID_ARGUMENT, "struct_size");
  info.struct_size = sizeof info;
  assert_refused(ferrule_engine_tensor_info(engine, FERRULE_OUTPUT, 1, &info), FERRULE_INVALID_ARGUMENT, "no output 1");
  assert_ok(ferrule_engine_tensor_info(engine, FERRULE_OUTPUT, 0, &info));
  assert_string_equal(info.name, "y");
  assert_memory_equal(info.dims, ((int64_t[]){-1, 2}), 2 * sizeof(int64_t));
  int64_t max[2];
  assert_ok(ferrule_engine_shape_range(engine, 0, "x", NULL, NULL, max));
  assert_int_equal(max[0], 4);

  json_t *description = describe_engine(arena, engine);
  assert_string_equal(text_at(description, "inputs.0.shape.0"), "n");
  assert_int_equal(number_at(description, "profiles.0.0.opt.0"), 2);
  assert_string_equal(text_at(description, "kernels.0.nodes.0"), "make_doubled");
  assert_string_equal(text_at(description, "verdict.status"), "passed");
}

static void wrong_inputs_are_refused_and_the_context_goes_on(Arena *arena) {
  ferrule_context *context = make_context(arena, affine_engine(arena));
  const ferrule_tensor good = {"x", FERRULE_FLOAT32, 2, (int64_t[]){2, 2}, numbers}, *outputs = NULL;
  ferrule_tensor bad = good;
  bad.name = "data";
  assert_refused(ferrule_context_run(context, &bad, 1, &outputs), FERRULE_INVALID_ARGUMENT, "no input 'data'");
  bad = good;
  bad.dtype = FERRULE_INT32;
  assert_refused(ferrule_context_run(context, &bad, 1, &outputs), FERRULE_INVALID_ARGUMENT,
                 "must be float32, not int32");
  bad = good;
  bad.dims = (int64_t[]){0, 2};
  assert_refused(ferrule_context_run(context, &bad, 1, &outputs), FERRULE_INVALID_ARGUMENT, "1x2 to 4x2");
  assert_refused(ferrule_context_run(context, NULL, 0, &outputs), FERRULE_INVALID_ARGUMENT, "'x' is missing");
  assert_refused(ferrule_context_run(context, (ferrule_tensor[]){good, good}, 2, &outputs), FERRULE_INVALID_ARGUMENT,
                 "twice");
  assert_null(outputs);
  assert_affine(context, 4);
  assert_affine(context, 1);
}

static void enqueue_needs_shapes_and_addresses(Arena *arena) {
  ferrule_context *context = make_context(arena, affine_engine(arena));
  float y[7] = {[6] = 99};
  int64_t dims[2];
  assert_refused(ferrule_context_enqueue(context, NULL), FERRULE_INVALID_ARGUMENT, "shape of input 'x'");
  assert_refused(ferrule_context_get_shape(context, "y", dims), FERRULE_INVALID_ARGUMENT, "shape of input 'x'");
  assert_ok(ferrule_context_set_shape(context, "x", 2, (int64_t[]){3, 2}));
  assert_ok(ferrule_context_get_shape(context, "y", dims));
  assert_int_equal(dims[0], 3);
  assert_refused(ferrule_context_enqueue(context, NULL), FERRULE_INVALID_ARGUMENT, "input 'x' has no address");
  assert_ok(ferrule_context_set_address(context, "x", (void *)numbers));
  assert_refused(ferrule_context_enqueue(context, NULL), FERRULE_INVALID_ARGUMENT, "output 'y' has no address");
  assert_refused(ferrule_context_set_address(context, "y", (char *)y + 1), FERRULE_INVALID_ARGUMENT, "multiple");
  assert_refused(ferrule_context_set_address(context, "z", y), FERRULE_INVALID_ARGUMENT, "'z'");
  assert_ok(ferrule_context_set_address(context, "y", y));
  assert_ok(ferrule_context_enqueue(context, NULL));
  assert_memory_equal(y, ((float[]){3, -3, 7, -7, 11, -11, 99}), sizeof y);
}

static void each_profile_has_its_own_range(Arena *arena) {
  ferrule_options *options = with_range(with_range(make_options(arena, "device=cpu"), 0, 1, 1, 2), 1, 4, 4, 4);
  ferrule_engine *engine = reload_engine(arena, make_engine(arena, affine_model(arena, "n,2"), options), NULL);
  assert_int_equal(ferrule_engine_profile_count(engine), 2);
  ferrule_context *context = make_context(arena, engine);
  assert_affine(context, 2);
  assert_refused(ferrule_context_set_shape(context, "x", 2, (int64_t[]){4, 2}), FERRULE_INVALID_ARGUMENT,
                 "in profile 0");
  assert_refused(ferrule_context_set_profile(context, 2), FERRULE_INVALID_ARGUMENT, "no profile 2");
  assert_ok(ferrule_context_set_profile(context, 1));
  int64_t dims[2];
  assert_ok(ferrule_context_get_shape(context, "y", dims));
  assert_int_equal(dims[0], 4);
}

static void *give_memory(void *memory, const char *output, size_t bytes) {
  return !strcmp(output, "y") && bytes == 5 * sizeof(float) ? memory : NULL;
}

static void a_size_that_depends_on_data_uses_the_allocator(Arena *arena) {
  ferrule_context *context =
      make_context(arena, make_engine(arena, filter_model(arena), make_options(arena, "device=cpu")));
  float y[5];
  int64_t count;
  assert_ok(ferrule_context_set_address(context, "x", (void *)numbers));
  assert_ok(ferrule_context_get_shape(context, "y", &count));
  assert_int_equal(count, -1);
  assert_refused(ferrule_context_enqueue(context, NULL), FERRULE_INVALID_ARGUMENT, "needs an allocator");
  ferrule_context_set_allocator(context, give_memory, NULL);
  assert_refused(ferrule_context_enqueue(context, NULL), FERRULE_OUT_OF_MEMORY, "output 'y'");
  ferrule_context_set_allocator(context, give_memory, y);
  assert_ok(ferrule_context_enqueue(context, NULL));
  assert_ok(ferrule_context_get_shape(context, "y", &count));
  assert_int_equal(count, 5);
  assert_memory_equal(y, ((float[]){1, 3, 5, 7, 8}), sizeof y);
}

static void a_context_outlives_everything_else(Arena *arena) {
  Arena *brief = arena_open();
  ferrule_context *context = make_context(arena, affine_engine(brief));
  arena_close(brief);
  assert_affine(context, 3);
}

static void an_input_that_decides_an_axis_is_kept_in_the_engine(Arena *arena) {
  Sketch *s = sketch_create(arena);
  sketch_input(s, "x", FERRULE_FLOAT32, "4,2");
  sketch_input(s, "axis", FERRULE_INT64, "");
  sketch_node(s, "CumSum", "x,axis", "y", "");
  sketch_output(s, "y");
  int64_t axis = 1;
  const ferrule_tensor inputs[] = {{"x", FERRULE_FLOAT32, 2, (int64_t[]){4, 2}, numbers},
                                   {"axis", FERRULE_INT64, 0, NULL, &axis}};
  ferrule_options *options = make_options(arena, "device=cpu");
  assert_ok(ferrule_options_add_sample(options, inputs, 2));
  ferrule_context *context =
      make_context(arena, reload_engine(arena, make_engine(arena, sketch_model(s), options), NULL));
  const ferrule_tensor *tensors = NULL;
  assert_ok(ferrule_context_run(context, inputs, 2, &tensors));
  assert_true(((const float *)tensors->data)[1] == -1);
  assert_ok(ferrule_context_seed_inputs(context, &tensors));
  assert_int_equal(*(const int64_t *)tensors[1].data, 1);
  axis = 0;
  assert_refused(ferrule_context_run(context, inputs, 2, &tensors), FERRULE_INVALID_ARGUMENT, "'axis'");
}

static void equal_builds_save_equal_files(Arena *arena) {
  const char *folder = make_folder(arena), *path = arena_printf(arena, "%s/a.engine", folder);
  assert_ok(ferrule_engine_save(affine_engine(arena), path));
  const Bytes saved = file_map(arena, path);
  void *bytes = NULL;
  size_t size = 0;
  assert_ok(ferrule_engine_serialize(affine_engine(arena), &bytes, &size));
  arena_defer(arena, free, bytes);
  assert_int_equal(size, saved.size);
  assert_memory_equal(bytes, saved.data, size);

  ferrule_engine *engine = NULL;
  assert_ok(ferrule_engine_load(path, NULL, &engine));
  assert_affine(make_context(arena, engine), 4);
  assert_refused(ferrule_engine_save(engine, arena_printf(arena, "%s/no/b.engine", folder)), FERRULE_IO_ERROR,
                 "b.engine");
  ferrule_engine_destroy(engine);
}

static void every_damaged_or_short_engine_is_refused(Arena *arena) {
  uint8_t *bytes = NULL;
  size_t size = 0;
  ferrule_engine *engine = NULL;
  assert_ok(ferrule_engine_serialize(affine_engine(arena), (void **)&bytes, &size));
  arena_defer(arena, free, bytes);
  for (size_t at = 0; at < size; ++at) {
    assert_int_equal(ferrule_engine_deserialize(bytes, at, NULL, &engine), FERRULE_INVALID_ENGINE);
    bytes[at] ^= 4;
    assert_int_equal(ferrule_engine_deserialize(bytes, size, NULL, &engine), FERRULE_INVALID_ENGINE);
    bytes[at] ^= 4;
  }
  assert_null(engine);
}

static int count_down(void *remaining, const char *phase, int64_t done, int64_t total) {
  (void)phase, (void)done, (void)total;
  return --*(int *)remaining < 0;
}

static void a_build_can_be_cancelled_at_every_step(Arena *arena) {
  const ferrule_model *model = affine_model(arena, "4");
  ferrule_options *options = make_options(arena, "device=cpu");
  ferrule_engine *engine = NULL;
  int steps = 0;
  for (; !engine; ++steps) {
    int remaining = steps;
    ferrule_options_set_progress(options, count_down, &remaining);
    const ferrule_status status = ferrule_build(model, options, &engine);
    assert_int_equal(status, remaining < 0 ? FERRULE_CANCELLED : FERRULE_OK);
  }
  assert_true(steps > 5);
  ferrule_engine_destroy(engine);
}

typedef struct Worker {
  pthread_t thread;
  const ferrule_model *model;
  const ferrule_options *options;
  ferrule_engine *shared;
  int right;
} Worker;

static void *work(void *argument) {
  Worker *worker = argument;
  for (int i = 0; i < 40; ++i) {
    ferrule_engine *own = NULL;
    ferrule_context *context = NULL;
    const ferrule_tensor x = {"x", FERRULE_FLOAT32, 2, (int64_t[]){1 + i % 4, 2}, numbers}, *y = NULL;
    if (i % 8 == 0 && ferrule_build(worker->model, worker->options, &own)) break;
    if (!ferrule_context_create(own ? own : worker->shared, &context) && !ferrule_context_run(context, &x, 1, &y))
      worker->right += y->dims[0] == x.dims[0] && ((const float *)y->data)[1] == -3;
    ferrule_engine_destroy(own);
    ferrule_context_destroy(context);
  }
  return NULL;
}

static void threads_share_models_options_and_engines(Arena *arena) {
  Worker workers[4] = {{.model = affine_model(arena, "n,2"),
                        .options = with_range(make_options(arena, "device=cpu"), 0, 1, 2, 4),
                        .shared = affine_engine(arena)}};
  for (int i = 1; i < COUNT_OF(workers); ++i) workers[i] = workers[0];
  for (int i = 0; i < COUNT_OF(workers); ++i)
    assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
  for (int i = 0; i < COUNT_OF(workers); ++i) pthread_join(workers[i].thread, NULL);
  for (int i = 0; i < COUNT_OF(workers); ++i) assert_int_equal(workers[i].right, 40);
}

static void timing_reports_each_run_and_operation(Arena *arena) {
  ferrule_context *context = make_context(arena, affine_engine(arena));
  char *text = NULL;
  ferrule_timing_options options = {.iterations = 7, .per_kernel = 1};
  assert_refused(ferrule_context_time(context, NULL, 0, &options, &text), FERRULE_INVALID_ARGUMENT, "struct_size");
  options.struct_size = sizeof options;
  assert_ok(ferrule_context_set_shape(context, "x", 2, (int64_t[]){3, 2}));
  assert_ok(ferrule_context_time(context, NULL, 0, &options, &text));
  json_t *report = parse_report(arena, text);
  assert_int_equal(json_array_size(report_at(report, "runs")), 7);
  assert_int_equal(number_at(report, "outputs.0.shape.0"), 3);
  assert_true(number_at(report, "min_ms") <= number_at(report, "median_ms"));
  assert_int_equal(number_at(report, "kernels.1.count"), number_at(report, "profile_runs"));
}

static void a_tensor_file_is_decoded_into_one_allocation(Arena *arena) {
  (void)arena;
  const uint8_t file[] = {0x08, 2, 0x10, FERRULE_UINT8, 0x4A, 2, 7, 9};
  ferrule_tensor *tensors = NULL;
  int32_t count = 0;
  assert_int_not_equal(ferrule_decode_onnx_value(file, sizeof file - 1, FERRULE_TENSOR, "t", &tensors, &count),
                       FERRULE_OK);
  assert_ok(ferrule_decode_onnx_value(file, sizeof file, FERRULE_TENSOR, "t", &tensors, &count));
  assert_int_equal(count, 1);
  assert_string_equal(tensors->name, "t");
  assert_int_equal(tensors->dims[0], 2);
  assert_memory_equal(tensors->data, file + 6, 2);
  ferrule_free(tensors);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      UNIT_TEST(bad_options_are_refused_by_name),
      UNIT_TEST(options_that_do_not_fit_the_model_fail_the_build),
      UNIT_TEST(null_arguments_are_errors),
      UNIT_TEST(a_missing_gpu_is_a_device_error),
      UNIT_TEST(a_build_says_what_it_chose),
      UNIT_TEST(tensors_and_profiles_are_described),
      UNIT_TEST(wrong_inputs_are_refused_and_the_context_goes_on),
      UNIT_TEST(enqueue_needs_shapes_and_addresses),
      UNIT_TEST(each_profile_has_its_own_range),
      UNIT_TEST(a_size_that_depends_on_data_uses_the_allocator),
      UNIT_TEST(a_context_outlives_everything_else),
      UNIT_TEST(an_input_that_decides_an_axis_is_kept_in_the_engine),
      UNIT_TEST(equal_builds_save_equal_files),
      UNIT_TEST(every_damaged_or_short_engine_is_refused),
      UNIT_TEST(a_build_can_be_cancelled_at_every_step),
      UNIT_TEST(threads_share_models_options_and_engines),
      UNIT_TEST(timing_reports_each_run_and_operation),
      UNIT_TEST(a_tensor_file_is_decoded_into_one_allocation),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
