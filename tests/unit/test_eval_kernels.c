// The evaluator's maps, reductions, indexing and composites.
#include <math.h>

#include "ir/composites/attention.h"
#include "ir/composites/composite.h"
#include "trial.h"

static void casts_agree_with_single_elements(Arena *arena) {
  static const double numbers[] = {0,   -0.0,  1,   -1,   0.5, 2.5,   -2.5, 7.9,   -8,       15,        127, 128,
                                   300, -1000, 7e4, 1e-7, 3e9, -3e10, 1e19, 1e300, INFINITY, -INFINITY, NAN};
  for (DType from = 1; from < DTYPE_END; ++from)
    for (DType to = 1; to < DTYPE_END; ++to) {
      if (!dtype_is_valid(from) || !dtype_is_valid(to) || from == to) continue;
      Trial *t = trial_create(arena, 0);
      trial_run(t, (Value *[]){op_cast(t->g, trial_input_of(t, from, DIMS(COUNT_OF(numbers)), numbers), to)}, 1);
      for (int i = 0; i < COUNT_OF(numbers); ++i) {
        int64_t expected = 0;
        if (dtype_is_float(from) || dtype_is_float(to))
          element_set_double(to, &expected, 0, element_of(t->inputs, i));
        else
          element_set_int(to, &expected, 0, element_get_int(from, t->inputs[0].data, i));
        assert_same_number(element_of(t->outputs, i), element_get_double(to, &expected, 0));
      }
    }
}

static void integers_wrap_and_never_trap(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *a = trial_input_of(t, DTYPE_I32, DIMS(4), (double[]){INT32_MIN, 7, -7, INT32_MAX});
  Value *b = trial_input_of(t, DTYPE_I32, DIMS(4), (double[]){-1, 0, 2, 40});
  trial_run(t, (Value *[]){op_div(t->g, a, b), op_binary(t->g, SCALAR_REM, a, b), op_add(t->g, a, b)}, 3);
  assert_elements(&t->outputs[0], ELEMENTS(INT32_MIN, 0, -3, 53687091));
  assert_elements(&t->outputs[1], ELEMENTS(0, 0, -1, 7));
  assert_elements(&t->outputs[2], ELEMENTS(INT32_MAX, 7, -5, INT32_MIN + 39));
}

static void long_chains_read_transposed_operands(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *x = trial_input(t, DTYPE_F32, DIMS(3, 70, 301)), *other = trial_input(t, DTYPE_F32, DIMS(301, 3, 70));
  other = op_permute(t->g, other, (int[]){1, 2, 0});
  for (int i = 0; i < 30; ++i) x = op_add(t->g, op_add(t->g, x, other), op_unary(t->g, SCALAR_ABS, other));
  trial_run(t, &x, 1);
  for (int64_t i = 0; i < host_tensor_count(t->outputs); ++i)
    assert_same_number(element_of(t->outputs, i),
                       element_of(t->inputs, i) + 60 * fmax(0, element_of(&t->inputs[1], i % 301 * 210 + i / 301)));
}

static void reductions_match_their_definition(Arena *arena) {
  for (int seed = 0; seed < 150; ++seed) {
    Trial *t = trial_create(arena, seed);
    int64_t dims[4];
    for (int axis = 0; axis < 4; ++axis) dims[axis] = trial_random(t, seed % 7 != 0, axis == seed % 4 ? 300 : 4);
    const unsigned axes = (unsigned)trial_random(t, 1, 15);
    const bool sum = seed % 3;
    Value *x = trial_input(t, seed % 5 ? DTYPE_F32 : DTYPE_I16, 4, dims);
    trial_run(t, (Value *[]){op_reduce(t->g, x, sum ? REDUCE_SUM : REDUCE_MIN, axes)}, 1);
    const int64_t count = host_tensor_count(t->outputs);
    double *expected = arena_new(arena, double, count);
    for (int64_t i = 0; i < count && !sum; ++i) expected[i] = seed % 5 ? INFINITY : INT16_MAX;
    for (int64_t i = 0; i < host_tensor_count(t->inputs); ++i) {
      int64_t at = 0, stride = 1, rest = i;
      for (int axis = 3; axis >= 0; stride *= t->outputs[0].dims[axis], rest /= dims[axis--])
        if (!(axes >> axis & 1)) at += rest % dims[axis] * stride;
      expected[at] = sum ? expected[at] + element_of(t->inputs, i) : fmin(expected[at], element_of(t->inputs, i));
    }
    assert_elements(t->outputs, expected, count);
  }
}

static void long_sums_are_accurate(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *tenths = op_broadcast(t->g, op_number(t->g, DTYPE_F32, 0.1), &SHAPE(size_of(1 << 22)));
  trial_run(t, (Value *[]){op_reduce(t->g, tenths, REDUCE_SUM, 1)}, 1);
  assert_elements(t->outputs, ELEMENTS(0.1F * (1 << 22)));
}

static void scans_run_both_ways(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *x = trial_input_of(t, DTYPE_I32, DIMS(3, 2), (double[]){1, -2, 3, 4, 5, 6});
  trial_run(t,
            (Value *[]){op_scan(t->g, x, (ScanAttributes){REDUCE_SUM, 0, true, true}),
                        op_scan(t->g, op_cast(t->g, x, DTYPE_F32), (ScanAttributes){REDUCE_PRODUCT, 1, false, false})},
            2);
  assert_elements(&t->outputs[0], ELEMENTS(8, 10, 5, 6, 0, 0));
  assert_elements(&t->outputs[1], ELEMENTS(1, -2, 3, 12, 5, 30));
}

static void ranking_is_stable_and_places_nan(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *x = trial_input_of(t, DTYPE_F32, DIMS(7), (double[]){0, NAN, -0.0, INFINITY, -3, NAN, -3});
  trial_run(t,
            (Value *[]){op_sort(t->g, x, 0, false), op_sort(t->g, x, 0, true),
                        op_arg_reduce(t->g, x, REDUCE_ARGMIN, 0, false), op_arg_reduce(t->g, x, REDUCE_ARGMAX, 0, true),
                        op_reduce(t->g, x, REDUCE_MAX, 1)},
            5);
  assert_elements(&t->outputs[0], ELEMENTS(4, 6, 0, 2, 3, 1, 5));
  assert_elements(&t->outputs[1], ELEMENTS(1, 5, 3, 0, 2, 4, 6));
  assert_elements(&t->outputs[2], ELEMENTS(1));
  assert_elements(&t->outputs[3], ELEMENTS(5));
  assert_elements(&t->outputs[4], ELEMENTS(NAN));
}

static void wild_indices_touch_nothing(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *x = trial_input_of(t, DTYPE_F32, DIMS(3, 2), (double[]){1, 2, 3, 4, 5, 6});
  Value *indices = trial_input_of(t, DTYPE_I64, DIMS(4, 1), (double[]){-1, 3, 2, -4});
  Value *updates = trial_input_of(t, DTYPE_F32, DIMS(4, 2), (double[]){10, 20, 30, 40, 50, 60, 70, 80});
  Value *across = trial_input_of(t, DTYPE_I32, DIMS(3, 2), (double[]){1, 1, 9, 0, -1, -2});
  trial_run(t,
            (Value *[]){op_gather(t->g, x, indices, 0), op_scatter(t->g, x, indices, updates, 0, REDUCE_SUM),
                        op_scatter(t->g, x, indices, updates, 0, REDUCE_REPLACE), op_gather(t->g, x, across, 1),
                        op_scatter(t->g, x, across, x, 1, REDUCE_PRODUCT)},
            5);
  assert_elements(&t->outputs[0], ELEMENTS(5, 6, 0, 0, 5, 6, 0, 0));
  assert_elements(&t->outputs[1], ELEMENTS(1, 2, 3, 4, 65, 86));
  assert_elements(&t->outputs[2], ELEMENTS(1, 2, 3, 4, 50, 60));
  assert_elements(&t->outputs[3], ELEMENTS(2, 2, 0, 3, 6, 5));
  assert_elements(&t->outputs[4], ELEMENTS(1, 4, 12, 4, 30, 30));
}

static void pads_crop_and_parts_join(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *x = trial_input_of(t, DTYPE_I8, DIMS(2, 3), (double[]){1, 2, 3, 4, 5, 6});
  Value *padded = op_pad(t->g, x, (Size[]){size_of(1), size_of(-2)}, (Size[]){size_of(-1), size_of(1)},
                         op_number(t->g, DTYPE_I8, 9));
  Value *backwards = op_slice(t->g, x, 1, size_of(2), size_of(2), size_of(-2));
  trial_run(t, (Value *[]){op_concat(t->g, (Value *[]){padded, backwards}, 2, 1)}, 1);
  assert_elements(t->outputs, ELEMENTS(9, 9, 3, 1, 3, 9, 6, 4));
}

static void suppression_keeps_the_first_of_overlapping_boxes(Arena *arena) {
  Trial *t = trial_create(arena, 0);
  Value *boxes = trial_input_of(t, DTYPE_F32, DIMS(1, 6, 4),
                                (double[]){0, 0, 2, 2, 0, 0, 2, 3, 1, 1, 1, 1, 5, 5, 6, 6, 0, 0, 2, 4, 8, 8, 9, 9});
  Value *eligible = trial_input_of(t, DTYPE_BOOL, DIMS(1, 6), (double[]){1, 1, 1, 0, 1, 1});
  trial_run(t,
            (Value *[]){op_suppress(t->g, boxes, eligible, op_number(t->g, DTYPE_F32, 0.5),
                                    (SuppressAttributes){.limit = size_of(3)})},
            1);
  assert_elements(t->outputs, ELEMENTS(1, 0, 1, 0, 1, 0));
}

static void assert_matches_decomposition(Trial *t, Value *composite) {
  trial_run(t, (Value *[]){composite, composite_decompose(t->g, composite->node, composite->node->inputs)}, 2);
  for (int64_t i = 0; i < host_tensor_count(t->outputs); ++i)
    assert_same_number(element_of(&t->outputs[0], i), element_of(&t->outputs[1], i));
}

static void attention_means_its_decomposition(Arena *arena) {
  for (int seed = 0; seed < 32; ++seed) {
    Trial *t = trial_create(arena, seed);
    const bool huge = seed == 31; // enough scores to be done in parts
    const int64_t length = huge ? 600 : 5, keys = huge ? 1800 : trial_random(t, 0, 70);
    Value *q = trial_input(t, DTYPE_F32, DIMS(2, 4, length, 3)), *k = trial_input(t, DTYPE_F32, DIMS(2, 2, keys, 3));
    Value *v = trial_input(t, DTYPE_F32, DIMS(2, 2, keys, 6));
    Value *mask = seed & 1 ? trial_input(t, DTYPE_F32, DIMS(length, keys)) : NULL;
    AttentionOperands operands = {.q = q, .k = k, .v = v, .mask = mask};
    if (mask && seed % 3 == 1) operands.kept = trial_input(t, DTYPE_BOOL, DIMS(2, 1, length, keys));
    if (seed % 7 > 3)
      operands.lengths = trial_input_of(t, DTYPE_I32, DIMS(2), (double[]){seed % 2 ? -1 : 99, (double)keys / 2});
    if (seed % 5 < 2) operands.sinks = trial_input(t, DTYPE_F32, DIMS(4));
    const AttentionAttributes attributes = {.scale = 0.3F,
                                            .causal = seed & 2,
                                            .causal_offset = size_of(operands.lengths ? keys - length : -1),
                                            .zero_masked_rows = seed & 4,
                                            .windowed = seed & 16,
                                            .window_offset = size_of(-3),
                                            .soft_cap = seed % 3 ? 0 : 2.5F};
    Value *y = op_attention_of(t->g, &operands, attributes);
    y->node->arithmetic = seed & 8 ? ARITHMETIC_BF16 : ARITHMETIC_EXACT;
    t->options.simulate_precision = true;
    assert_matches_decomposition(t, y);
  }
}

static void quantisation_means_its_decomposition(Arena *arena) {
  static const DType types[] = {DTYPE_I8, DTYPE_U8, DTYPE_I4, DTYPE_U16, DTYPE_F8_E4M3FN, DTYPE_F4_E2M1};
  for (int seed = 0; seed < 4 * COUNT_OF(types); ++seed) {
    Trial *t = trial_create(arena, seed);
    const DType type = types[seed / 4];
    Value *x = trial_input(t, seed & 1 ? DTYPE_F32 : type, DIMS(3, 40));
    Value *scale = trial_input_of(t, DTYPE_F32, DIMS(3, 1), (double[]){0.001, 2, 0.3});
    Value *zero_point = trial_input(t, type, DIMS(3, 1));
    assert_matches_decomposition(t, seed & 1 ? op_quantize(t->g, x, scale, zero_point, seed & 2)
                                             : op_dequantize(t->g, x, scale, zero_point));
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(casts_agree_with_single_elements),
                                     UNIT_TEST(integers_wrap_and_never_trap),
                                     UNIT_TEST(long_chains_read_transposed_operands),
                                     UNIT_TEST(reductions_match_their_definition),
                                     UNIT_TEST(long_sums_are_accurate),
                                     UNIT_TEST(scans_run_both_ways),
                                     UNIT_TEST(ranking_is_stable_and_places_nan),
                                     UNIT_TEST(wild_indices_touch_nothing),
                                     UNIT_TEST(pads_crop_and_parts_join),
                                     UNIT_TEST(suppression_keeps_the_first_of_overlapping_boxes),
                                     UNIT_TEST(attention_means_its_decomposition),
                                     UNIT_TEST(quantisation_means_its_decomposition)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
