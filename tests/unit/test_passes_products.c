// The passes that shape convolutions, matmuls and their epilogues.
#include "rewriting.h"

static Value *relu(Graph *g, Value *x) { return op_binary_number(g, SCALAR_MAX, x, 0); }

static Value *conv_and_norm(Graph *g, int variant) {
  enum { PLAIN, TRANSPOSED, SCALE_BY_ROW, READ_TWICE, INFINITE };
  Value *x = input_of(g, DTYPE_F32, SHAPE(varying_size(g), size_of(4), size_of(8), size_of(8)));
  const ConvAttributes spreading = {{2, {2, 2}, {2, 2}, {1, 1}, {{0}}}, 2, true};
  name_next(g, "conv");
  Value *conv = variant == TRANSPOSED ? op_conv(g, x, weights_of(g, DIMS(4, 3, 2, 2)), &spreading, DIMS(16, 16).dims)
                                      : convolved(g, x, weights_of(g, DIMS(6, 4, 3, 3)));
  conv->name = "raw";
  name_next(g, "norm");
  Value *y = op_sub(g, weights_of(g, DIMS(6, 1, 1)), op_add(g, conv, weights_of(g, DIMS(6, 1, 1))));
  y = op_mul(g, variant == SCALE_BY_ROW ? weights_of(g, DIMS(6, 1)) : weights_of(g, DIMS(6, 1, 1)), y);
  y = op_add(g, op_binary_number(g, SCALAR_DIV, y, variant == INFINITE ? 0 : 3), weights_of(g, DIMS(6, 1, 1)));
  y->name = "normal";
  return variant == READ_TWICE ? op_add(g, y, conv) : relu(g, y);
}

static void scales_fold_into_weights(Arena *arena) {
  for (int variant = 0; variant < 2; ++variant) {
    const Module *module = rewritten(arena, conv_and_norm, variant, GPU(PRECISION_FP32), 1e-6);
    const Node *conv = find_op(module, OP_CONV, 0), *bias = value_sole_user(conv->outputs[0]);
    assert_int_equal(count_ops(module, OP_MAP), 2);
    assert_true(node_is_map(bias, SCALAR_ADD) && has_source(conv, "conv") && has_source(conv, "norm"));
    assert_null(conv->outputs[0]->name);
    assert_string_equal(bias->outputs[0]->name, "normal");
  }
  for (int variant = 2; variant < 5; ++variant)
    assert_true(count_ops(rewritten(arena, conv_and_norm, variant, GPU(PRECISION_FP32), 1e-6), OP_MAP) > 2);
}

static Value *padded_conv(Graph *g, int variant) {
  enum { ZEROS, ONES, CROPS, CHANNELS };
  Value *x = input_of(g, DTYPE_F32, DIMS(1, 3, 6, 6));
  x = op_pad(g, x, DIMS(0, variant == CHANNELS, 2, 0).dims, DIMS(0, 0, 1, variant == CROPS ? -1 : 3).dims,
             op_number(g, DTYPE_F32, variant == ONES));
  return convolved(g, x, weights_of(g, DIMS(2, 3 + (variant == CHANNELS), 3, 3)));
}

static void only_a_border_of_zeros_is_absorbed(Arena *arena) {
  for (int variant = 0; variant < 4; ++variant)
    assert_int_equal(count_ops(rewritten(arena, padded_conv, variant, (PassOptions){0}, 1e-6), OP_PAD), variant != 0);
}

static Value *patch_conv(Graph *g, int variant) {
  enum { EVEN, REMAINDER, PAST_THE_END, OVERLAPPING, PADDED };
  Value *x =
      input_of(g, DTYPE_F32, SHAPE(varying_size(g), size_of(3), size_of(8), size_of(variant == REMAINDER ? 14 : 12)));
  const ConvAttributes conv = {
      {2, {2, 4}, {2, variant == OVERLAPPING ? 3 : 4}, {1, 1}, {size_of(variant == PADDED)}}, 1, false};
  // A picture's filters get rounded, so these are ones that half floats hold exactly.
  const Shape filter_shape = DIMS(8, 3, 2, 4);
  float *filters = arena_new(g->module->arena, float, 192);
  for (int i = 0; i < 192; ++i) filters[i] = (float)(i * 37 % 193 - 96) / 128;
  Value *y = op_conv(g, x, op_constant(g, DTYPE_F32, &filter_shape, filters), &conv,
                     DIMS(4, variant == PAST_THE_END ? 4 : 3).dims);
  return op_add(g, y, weights_of(g, DIMS(8, 1, 1)));
}

static void separate_patches_become_a_matmul(Arena *arena) {
  for (int variant = 0; variant < 5; ++variant) {
    const Module *module = rewritten(arena, patch_conv, variant, GPU(PRECISION_FP16), 1e-6);
    assert_int_equal(count_ops(module, OP_CONV), variant >= 2);
    assert_ptr_equal(find_op(module, OP_MAP, 0)->inputs[0]->node,
                     find_op(module, variant < 2 ? OP_MATMUL : OP_CONV, 0));
  }
}

static Value *permuted_epilogue(Graph *g, int variant) {
  enum { PERMUTED, SLICED, NORMALISED };
  const Size n = varying_size(g);
  Value *y = op_matmul(g, input_of(g, DTYPE_F32, SHAPE(size_times(n, 3), size_of(4))), weights_of(g, DIMS(4, 6)));
  y = op_swap_axes(g, reshaped(g, y, SHAPE(n, size_of(3), size_of(6))), 1, 2);
  if (variant == SLICED) y = op_slice(g, y, 1, size_of(0), size_of(5), size_of(1));
  if (variant == NORMALISED) return op_sub(g, y, op_reduce(g, y, REDUCE_SUM, 1u << 2));
  y = op_add(g, y, weights_of(g, SHAPE(y->shape.dims[1], size_of(1))));
  y = op_mul(g, y, op_unary(g, SCALAR_SIGMOID, y));
  return op_add(g, op_unary(g, SCALAR_EXP, input_of(g, DTYPE_F32, y->shape)), y);
}

static void maps_rise_above_bijective_views(Arena *arena) {
  const Node *node = find_op(rewritten(arena, permuted_epilogue, 0, GPU(PRECISION_FP16), 1e-6), OP_MATMUL, 0);
  const Shape shape = node->outputs[0]->shape;
  for (int i = 0; i < 3; ++i) {
    node = node->next;
    assert_true(node->op == OP_MAP && shape_same(&node->outputs[0]->shape, &shape));
  }
  for (int variant = 1; variant < 3; ++variant) {
    node = find_op(rewritten(arena, permuted_epilogue, variant, GPU(PRECISION_FP16), 1e-6), OP_MATMUL, 0);
    assert_int_equal(value_sole_user(node->outputs[0])->op, OP_VIEW);
  }
}

static Value *projections(Graph *g, int variant) {
  enum { ALIKE, ACTIVATED, UNALIGNED, OTHER_INPUT };
  Value *x = input_of(g, DTYPE_F32, SHAPE(varying_size(g), size_of(3), size_of(4))), *parts[3];
  for (int i = 0; i < 3; ++i) {
    const int64_t width = i == 2 && variant == UNALIGNED ? 5 : 8 * (i + 1);
    name_next(g, i == 2 ? "last" : "other");
    parts[i] = op_matmul(g, i == 2 && variant == OTHER_INPUT ? relu(g, x) : x,
                         op_swap_axes(g, weights_of(g, DIMS(width, 4)), 0, 1));
    if (i != 1) parts[i] = op_add(g, weights_of(g, DIMS(width)), parts[i]);
    if (i == 2 && variant == ACTIVATED) parts[i] = relu(g, parts[i]);
  }
  return op_concat(g, (Value *[]){parts[2], parts[0], parts[1]}, 3, 2);
}

static void matmuls_of_one_input_merge(Arena *arena) {
  const Module *module = rewritten(arena, projections, 0, GPU(PRECISION_FP16), 1e-6);
  assert_int_equal(count_ops(module, OP_MATMUL), 1);
  assert_int_equal(count_ops(module, OP_MAP), 1);
  assert_int_equal(count_ops(module, OP_CONSTANT), 2);
  assert_true(has_source(find_op(module, OP_MATMUL, 0), "last") && has_source(find_op(module, OP_MATMUL, 0), "other"));
  for (int variant = 1; variant < 4; ++variant)
    assert_int_equal(count_ops(rewritten(arena, projections, variant, GPU(PRECISION_FP16), 1e-6), OP_MATMUL), 2);
}

static Value *quotient(Graph *g, int variant) {
  enum { BY_SEVEN, BY_EIGHT, FLOORED, BY_ROOT };
  Value *x = input_of(g, DTYPE_F32, DIMS(3, 4));
  if (variant == BY_ROOT) return op_div(g, x, op_unary(g, SCALAR_SQRT, op_reduce(g, op_mul(g, x, x), REDUCE_SUM, 2)));
  x = op_binary_number(g, SCALAR_DIV, x, variant == BY_EIGHT ? 8 : 7);
  return variant == FLOORED ? op_unary(g, SCALAR_FLOOR, op_binary_number(g, SCALAR_ADD, x, 1)) : x;
}

static void division_becomes_multiplication_where_it_may(Arena *arena) {
  for (int variant = 0; variant < 3; ++variant) {
    assert_int_equal(count_maps(rewritten(arena, quotient, variant, GPU(PRECISION_FP32), 0), SCALAR_DIV), variant != 1);
    assert_int_equal(count_maps(rewritten(arena, quotient, variant, GPU(PRECISION_FP16), 2e-7), SCALAR_DIV),
                     variant == 2);
  }
  assert_true(node_is_map(result_of(rewritten(arena, quotient, 3, GPU(PRECISION_FP16), 2e-7))->node, SCALAR_MUL));
}

static Value *upsampled_conv(Graph *g, int variant) {
  enum { GATHERED, EXPANDED, ONE_AXIS, CLAMPED, STRIDED, READ_TWICE };
  const Size height = varying_size(g);
  Value *x = input_of(g, DTYPE_F32, SHAPE(size_of(2), size_of(5), height, size_of(4)));
  if (variant == EXPANDED) {
    x = op_unsqueeze(g, op_unsqueeze(g, x, 4), 3);
    x = op_broadcast(g, x, &SHAPE(size_of(2), size_of(5), height, size_of(2), size_of(4), size_of(3)));
    x = reshaped(g, x, SHAPE(size_of(2), size_of(5), size_times(height, 2), size_of(12)));
  }
  for (int axis = 2 + (variant == ONE_AXIS); axis < 4 && variant != EXPANDED; ++axis) {
    Value *places = op_iota(g, size_times(x->shape.dims[axis], axis));
    x = op_take(
        g, x, op_binary_number(g, variant == CLAMPED ? SCALAR_MIN : SCALAR_DIV, places, variant == CLAMPED ? 3 : axis),
        axis);
  }
  const int64_t stride = 1 + (variant == STRIDED);
  const ConvAttributes conv = {{2, {3, 2}, {1, stride}, {1, 1}, {size_of(1), size_of(0)}}, 1, false};
  Value *y = op_conv(g, x, weights_of(g, DIMS(6, 5, 3, 2)), &conv, (Size[]){x->shape.dims[2], size_of(12 / stride)});
  return variant == READ_TWICE ? op_add(g, y, op_reduce(g, x, REDUCE_SUM, 15)) : y;
}

static void an_upsampling_folds_into_its_convolution(Arena *arena) {
  for (int variant = 0; variant < 6; ++variant) {
    const Node *conv = find_op(rewritten(arena, upsampled_conv, variant, GPU(PRECISION_FP32), 1e-6), OP_CONV, 0);
    assert_int_equal(value_is(conv->inputs[0], OP_INPUT), variant < 3);
    assert_int_equal(conv->as.conv.transposed, variant < 3);
  }
}

static Value *gated_halves(Graph *g, int variant) {
  enum { BIASED, PLAIN, ADDED, OVERLAPPING, READ_WHOLE };
  Value *y = op_matmul(g, input_of(g, DTYPE_F32, SHAPE(varying_size(g), size_of(4))), weights_of(g, DIMS(4, 32)));
  if (variant != PLAIN) y = op_add(g, y, weights_of(g, DIMS(32)));
  Value *first = op_slice(g, y, 1, size_of(0), size_of(16), size_of(1));
  Value *second = op_slice(g, y, 1, size_of(variant == OVERLAPPING ? 8 : 16), size_of(16), size_of(1));
  Value *gated = op_binary(g, variant == ADDED ? SCALAR_ADD : SCALAR_MUL, first, op_unary(g, SCALAR_SIGMOID, second));
  return variant == READ_WHOLE ? op_add(g, gated, op_reduce(g, y, REDUCE_SUM, 2)) : gated;
}

static void only_halves_that_gate_each_other_are_parted(Arena *arena) {
  for (int variant = 0; variant < 5; ++variant)
    assert_int_equal(count_ops(rewritten(arena, gated_halves, variant, GPU(PRECISION_FP32), 1e-6), OP_MATMUL),
                     variant < 2 ? 2 : 1);
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(scales_fold_into_weights),
                                     UNIT_TEST(only_a_border_of_zeros_is_absorbed),
                                     UNIT_TEST(separate_patches_become_a_matmul),
                                     UNIT_TEST(maps_rise_above_bijective_views),
                                     UNIT_TEST(matmuls_of_one_input_merge),
                                     UNIT_TEST(division_becomes_multiplication_where_it_may),
                                     UNIT_TEST(an_upsampling_folds_into_its_convolution),
                                     UNIT_TEST(only_halves_that_gate_each_other_are_parted)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
