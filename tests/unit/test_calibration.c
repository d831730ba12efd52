// The sample callback, the choice of ranges, and the comparison of codes.
#include "models.h"

#include <math.h>

#include "quant/statistics.h"
#include "runner/compare.h"

enum { WIDTH = 16, SAMPLES = 20, COUNT = 4096 };

typedef struct Supplier {
  float row[WIDTH]; // overwritten by every call
  ferrule_tensor tensor;
  int64_t refused, poisoned;
  bool asked[SAMPLES];
} Supplier;

static int32_t supply(void *user, int64_t index, const ferrule_tensor **inputs) {
  static const int64_t dims[] = {1, WIDTH};
  Supplier *supplier = user;
  if (index == supplier->refused) return -1;
  supplier->asked[index] = true;
  for (int i = 0; i < WIDTH; ++i)
    supplier->row[i] = index == supplier->poisoned ? NAN : sinf((float)(index * WIDTH + i));
  supplier->tensor = (ferrule_tensor){"x", FERRULE_FLOAT32, 2, dims, supplier->row};
  *inputs = &supplier->tensor;
  return 1;
}

static ferrule_model *linear_model(Arena *arena) {
  Sketch *sketch = sketch_create(arena);
  sketch_input(sketch, "x", FERRULE_FLOAT32, "8,16");
  sketch_weight(sketch, "w", "16,12", 1);
  sketch_node(sketch, "MatMul", "x,w", "y", "");
  sketch_output(sketch, "y");
  return sketch_model(sketch);
}

static ferrule_options *supplied_by(Arena *arena, Supplier *supplier) {
  ferrule_options *options = make_options(arena, "device=cpu strict=true precision=best");
  assert_ok(ferrule_options_set_sample_source(options, SAMPLES, supply, supplier));
  return options;
}

static void a_callback_supplies_the_samples(Arena *arena) {
  Supplier supplier = {.refused = -1, .poisoned = -1};
  json_t *report = describe_engine(arena, make_engine(arena, linear_model(arena), supplied_by(arena, &supplier)));
  for (int i = 0; i < SAMPLES; ++i) assert_true(supplier.asked[i]);
  assert_string_equal(text_at(report, "quantisation.layers.0.precision"), "int8");
  assert_string_equal(text_at(report, "verdict.data"), "samples");
  assert_int_equal(number_at(report, "quantisation.held_out"), SAMPLES / 5);
  assert_true(number_at(report, "quantisation.error") > 1e-4 && number_at(report, "quantisation.error") < 0.03);
}

static void a_callback_that_fails_stops_the_build(Arena *arena) {
  ferrule_engine *engine = NULL;
  assert_refused(
      ferrule_build(linear_model(arena), supplied_by(arena, &(Supplier){.refused = 18, .poisoned = -1}), &engine),
      FERRULE_CANCELLED, "did not supply sample 19");
  assert_refused(
      ferrule_build(linear_model(arena), supplied_by(arena, &(Supplier){.refused = -1, .poisoned = 6}), &engine),
      FERRULE_INVALID_ARGUMENT, "sample 7: element 0 of input 'x' is NaN");
  assert_refused(ferrule_options_set_sample_source(make_options(arena, ""), 1, NULL, NULL), FERRULE_INVALID_ARGUMENT,
                 "supply");
}

// A great many values below 1, and one of 8.
static void methods_differ_on_an_outlier(Arena *arena) {
  Statistics *statistics = statistics_create(arena, -1, 1);
  float *values = arena_new(arena, float, COUNT);
  for (int i = 0; i < COUNT; ++i) values[i] = powf((float)i / COUNT, 2);
  for (int i = 0; i < 1000; ++i)
    assert_int_equal(statistics_add(statistics, &(HostTensor){DTYPE_F32, 1, {COUNT}, values}, 1, 1, false), -1);
  assert_int_equal(statistics_add(statistics, &(HostTensor){DTYPE_F32, 1, {1}, &(float){8}}, 1, 1, false), -1);
  double limits[METHOD_ENTROPY + 1];
  for (int method = 0; method <= METHOD_ENTROPY; ++method)
    limits[method] = range_choose(statistics, (Method)method, INT8_MAX, (Weighting){0}).limit;
  assert_true(limits[METHOD_MIN_MAX] == 8);
  assert_true(fabs(limits[METHOD_PERCENTILE] - 1) < 0.01);
  assert_true(limits[METHOD_ENTROPY] > 0.95 && limits[METHOD_ENTROPY] < 2);
  assert_true(limits[METHOD_LEAST_ERROR] > 2 && limits[METHOD_LEAST_ERROR] < 8);
}

// Every `spacing`-th code is moved.
static const char *codes_problem(Arena *arena, DType type, int spacing, int by) {
  uint8_t *wanted = arena_new(arena, uint8_t, COUNT), *got = arena_new(arena, uint8_t, COUNT);
  for (int i = 0; i < COUNT; ++i) {
    wanted[i] = (uint8_t)(i % 61 + (type == DTYPE_I8 ? -30 : 20));
    got[i] = (uint8_t)(wanted[i] + (i % spacing ? 0 : by));
  }
  return compare_codes(arena, &(HostTensor){type, 1, {COUNT}, wanted}, &(HostTensor){type, 1, {COUNT}, got},
                       limits_for(PRECISION_FP32))
      .problem;
}

static void codes_may_be_one_step_off_now_and_then(Arena *arena) {
  static const DType types[] = {DTYPE_I8, DTYPE_U8, DTYPE_F8_E4M3FN};
  for (int i = 0; i < COUNT_OF(types); ++i) {
    assert_null(codes_problem(arena, types[i], 10, 1));
    assert_null(codes_problem(arena, types[i], 10, -1));
    assert_non_null(codes_problem(arena, types[i], 2, -1)); // as truncating would
    assert_non_null(codes_problem(arena, types[i], COUNT - 40, 2));
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      UNIT_TEST(a_callback_supplies_the_samples), UNIT_TEST(a_callback_that_fails_stops_the_build),
      UNIT_TEST(methods_differ_on_an_outlier), UNIT_TEST(codes_may_be_one_step_off_now_and_then)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
