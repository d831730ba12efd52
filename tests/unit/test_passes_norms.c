// The recognition of norms, and the passes for GroupNorm, pools and concatenations.
#include "ir/composites/norm.h"
#include "rewriting.h"

static Value *mean_of(Graph *g, Value *x, unsigned axes, double count) {
  return op_binary_number(g, SCALAR_DIV, op_reduce(g, x, REDUCE_SUM, axes), count);
}

enum { DIVIDED, MULTIPLIED, UNCENTRED, WRONG_COUNT, OTHER_AXIS, MEAN_IS_READ, CUBED, SPELLINGS };

static Value *normalised(Graph *g, Value *x, unsigned axes, double count, int spelling) {
  Value *mean = mean_of(g, x, spelling == OTHER_AXIS ? axes >> 1 : axes, count);
  Value *d = spelling == UNCENTRED ? x : op_sub(g, x, mean), *square = op_mul(g, d, d);
  Value *variance =
      mean_of(g, spelling == CUBED ? op_mul(g, square, d) : square, axes, count - (spelling == WRONG_COUNT));
  Value *deviation = op_unary(g, SCALAR_SQRT, op_binary_number(g, SCALAR_ADD, variance, 0.25));
  if (spelling == MEAN_IS_READ) op_unary(g, SCALAR_NEG, mean);
  if (spelling != MULTIPLIED) return op_div(g, d, deviation);
  return op_mul(g, op_div(g, op_number(g, DTYPE_F32, 1), deviation), d);
}

static Value *spelled_norm(Graph *g, int spelling) {
  return normalised(g, input_of(g, DTYPE_F32, DIMS(2, 6, 6)), 4, 6, spelling);
}

static void norms_are_told_from_near_misses(Arena *arena) {
  for (int spelling = 0; spelling < SPELLINGS; ++spelling) {
    Norm norm;
    const bool found = match_norm(result_of(built(arena, spelled_norm, spelling)), &norm);
    // What has lost some other mean is still scaled as an RMSNorm is.
    assert_int_equal(found, spelling <= UNCENTRED || spelling == OTHER_AXIS);
    if (!found) continue;
    assert_int_equal(norm.centres, spelling < UNCENTRED);
    assert_int_equal(value_is(norm.input, OP_INPUT), spelling != OTHER_AXIS);
    assert_true(norm.axes == 4 && norm.epsilon == 0.25f);
  }
}

static void groups_are_counted_in_either_layout(Arena *arena) {
  Norm norm;
  assert_true(match_norm(result_of(built(arena, spelled_norm, DIVIDED)), &norm));
  const Shape first = DIMS(2, 12, 3), across = DIMS(2, 9, 4), last = DIMS(12, 2, 3), other_batch = DIMS(4, 3, 6);
  assert_int_equal(norm_groups(&norm, &first, 1), 6);
  assert_int_equal(norm_groups(&norm, &across, 1), 0);
  assert_int_equal(norm_groups(&norm, &first, 2), 0);
  assert_int_equal(norm_groups(&norm, &last, 2), 1);
  assert_int_equal(norm_groups(&norm, &other_batch, 1), 3);
}

static Value *grouped_norm(Graph *g, int variant) {
  enum { BY_GROUP, BY_CHANNEL, CHANNELS_LAST, BY_PIXEL, BY_IMAGE };
  const Shape images = variant == CHANNELS_LAST ? DIMS(2, 5, 6) : DIMS(2, 6, 5);
  const Shape grouped = variant == CHANNELS_LAST ? DIMS(2, 5, 3, 2) : DIMS(2, 3, 2, 5);
  const Shape scales[] = {DIMS(3, 1, 1), DIMS(3, 2, 1), DIMS(3, 2), DIMS(5), DIMS(2, 1, 1, 1)};
  Value *y = reshaped(g, input_of(g, DTYPE_F32, images), grouped);
  y = normalised(g, y, variant == CHANNELS_LAST ? 10 : 12, 10, DIVIDED);
  y = op_add(g, op_mul(g, weights_of(g, scales[variant]), y), weights_of(g, scales[variant]));
  return reshaped(g, y, images);
}

static void only_what_varies_by_channel_leaves_the_groups(Arena *arena) {
  for (int variant = 0; variant < 5; ++variant)
    assert_int_equal(value_is(result_of(rewritten(arena, grouped_norm, variant, GPU(PRECISION_FP32), 1e-6)), OP_MAP),
                     variant < 3);
}

static Value *pooled_conv(Graph *g, int variant) {
  enum { BIASED, BARE, OVERHANGING, MAXIMUM, ACTIVATED, WINDOWED, NO_MEAN };
  Value *x = input_of(g, DTYPE_F32, DIMS(2, 4, 6, 7 + (variant == WINDOWED)));
  Value *y = convolved(g, x, weights_of(g, DIMS(3, 4, 1, 1 + (variant == WINDOWED))));
  if (variant != BARE) y = op_add(g, y, weights_of(g, DIMS(3, 1, 1)));
  if (variant == ACTIVATED) y = op_binary_number(g, SCALAR_MAX, y, 0);
  const PoolAttributes pool = {variant == MAXIMUM ? REDUCE_MAX : REDUCE_SUM, {2, {2, 2}, {2, 2}, {1, 1}, {{0}}}};
  y = op_window(g, y, &pool, DIMS(3, 3 + (variant == OVERHANGING)).dims);
  return op_binary_number(g, SCALAR_DIV, y, variant == NO_MEAN ? 3 : 4);
}

static void only_a_mean_of_whole_windows_goes_first(Arena *arena) {
  for (int variant = 0; variant < 7; ++variant) {
    const Module *module = rewritten(arena, pooled_conv, variant, GPU(PRECISION_FP32), 1e-6);
    assert_int_equal(value_is(find_op(module, OP_WINDOW, 0)->inputs[0], OP_INPUT), variant < 2);
  }
}

static Value *concatenated(Graph *g, int variant) {
  enum { SHARED, SLICED, NESTED, MISALIGNED, WINDOWED, PRIVATE };
  Value *x = input_of(g, DTYPE_F32, DIMS(1, 16, 3, 3));
  Value *a = convolved(g, x, weights_of(g, DIMS(16, 16, 1, 1))), *b = convolved(g, x, weights_of(g, DIMS(8, 16, 1, 1)));
  Value *first = variant == SLICED || variant == MISALIGNED
                     ? op_slice(g, a, 1, size_of(variant == SLICED ? 8 : 4), size_of(8), size_of(1))
                     : a;
  Value *both = op_concat(g, (Value *[]){b, first}, 2, 1);
  Value *y = convolved(g, both, weights_of(g, DIMS(8, both->shape.dims[1].constant, 1, variant == WINDOWED ? 3 : 1)));
  if (first != a || variant == PRIVATE) return y;
  y = op_broadcast(g, y, &b->shape);
  return variant == NESTED ? op_concat(g, (Value *[]){b, a, y}, 3, 1) : op_concat(g, (Value *[]){a, y}, 2, 1);
}

static void only_a_part_that_would_be_copied_is_read_apart(Arena *arena) {
  for (int variant = 0; variant < 6; ++variant) {
    const Module *module = rewritten(arena, concatenated, variant, GPU(PRECISION_FP32), 1e-6);
    int readers = 0;
    for_each_node (node, module->graph) readers += node->op == OP_CONV && !value_is(node->inputs[0], OP_INPUT);
    assert_int_equal(readers, variant < 2 ? 2 : 1);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      UNIT_TEST(norms_are_told_from_near_misses), UNIT_TEST(groups_are_counted_in_either_layout),
      UNIT_TEST(only_what_varies_by_channel_leaves_the_groups), UNIT_TEST(only_a_mean_of_whole_windows_goes_first),
      UNIT_TEST(only_a_part_that_would_be_copied_is_read_apart)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
