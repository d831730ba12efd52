// The passes for a detector's small branches: sums of convolutions, siblings and selected rows.
#include "rewriting.h"

// A square window over 8 channels.
typedef struct Filter {
  int taps, dilation, before, stride, groups;
} Filter;

static Value *filtered(Graph *g, Value *x, int filters, Filter f, Shape extents) {
  const Size before = size_of(f.before);
  const ConvAttributes conv = {
      {2, {f.taps, f.taps}, {f.stride, f.stride}, {f.dilation, f.dilation}, {before, before}}, f.groups, false};
  Value *y = op_conv(g, x, weights_of(g, DIMS(filters, 8 / f.groups, f.taps, f.taps)), &conv, extents.dims);
  return op_add(g, y, weights_of(g, DIMS(filters, 1, 1)));
}

static const struct {
  Filter first, second;
  bool merged;
} sums[] = {
    {{3, 1, 1, 1, 1}, {1, 1, 0, 1, 1}, true},  {{1, 1, 0, 2, 8}, {3, 1, 1, 2, 8}, true},
    {{3, 2, 2, 1, 2}, {1, 1, 0, 1, 2}, true},  {{5, 1, 2, 1, 1}, {3, 1, 0, 1, 1}, true},
    {{3, 1, 1, 1, 1}, {3, 1, 1, 1, 1}, true},  {{3, 2, 1, 1, 1}, {1, 1, 0, 1, 1}, false}, // between two taps
    {{5, 1, 2, 1, 1}, {3, 2, 2, 1, 1}, false}, {{3, 1, 1, 1, 1}, {2, 1, 2, 1, 1}, false}, // in front of the first
    {{3, 1, 2, 1, 1}, {2, 1, 0, 1, 1}, false}, {{3, 1, 1, 2, 1}, {1, 1, 0, 1, 1}, false},
    {{3, 1, 1, 1, 2}, {1, 1, 0, 1, 1}, false}};

static Value *sum_of_two(Graph *g, int variant) {
  Value *x = input_of(g, DTYPE_F32, DIMS(2, 8, 9, 8));
  return op_add(g, filtered(g, x, 8, sums[variant].first, DIMS(5, 4)),
                filtered(g, x, 8, sums[variant].second, DIMS(5, 4)));
}

static void only_a_window_within_another_joins_it(Arena *arena) {
  for (int variant = 0; variant < COUNT_OF(sums); ++variant)
    assert_int_equal(count_ops(rewritten(arena, sum_of_two, variant, GPU(PRECISION_FP32), 1e-5), OP_CONV),
                     sums[variant].merged ? 1 : 2);
}

enum { WHOLE, TERM_IS_READ, PARTIAL_SUM_IS_READ, ACTIVATED, OTHER_INPUT, BLOCKS };

static Value *sum_of_many(Graph *g, int variant) {
  const Filter wide = {3, 1, 1, 1, 1}, narrow = {1, 1, 0, 1, 1};
  Value *x = input_of(g, DTYPE_F32, DIMS(1, 8, 9, 8));
  Value *other = variant == OTHER_INPUT ? input_of(g, DTYPE_F32, DIMS(1, 8, 9, 8)) : x;
  Value *term = op_mul(g, filtered(g, other, 8, narrow, DIMS(9, 8)), weights_of(g, DIMS(8, 1, 1)));
  Value *partial = op_add(g, variant == ACTIVATED ? op_binary_number(g, SCALAR_MAX, term, 0) : term, x);
  Value *y = op_add(g, op_add(g, partial, filtered(g, x, 8, wide, DIMS(9, 8))), filtered(g, x, 8, wide, DIMS(9, 8)));
  return variant == TERM_IS_READ ? op_mul(g, y, term) : variant == PARTIAL_SUM_IS_READ ? op_mul(g, y, partial) : y;
}

static void a_term_that_is_more_than_a_term_stays(Arena *arena) {
  for (int variant = 0; variant < BLOCKS; ++variant)
    assert_int_equal(count_ops(rewritten(arena, sum_of_many, variant, GPU(PRECISION_FP32), 1e-5), OP_CONV),
                     variant == WHOLE ? 1 : 2);
}

static Value *silu(Graph *g, Value *x) { return op_mul(g, x, op_unary(g, SCALAR_SIGMOID, x)); }
static Value *relu(Graph *g, Value *x) { return op_binary_number(g, SCALAR_MAX, x, 0); }

enum { SILUS, RELUS, RELU_AND_NONE, MIXED, FLOOR_OF_ONE, OTHER_WINDOW, MULTIPLIED, SIBLINGS };

// Two branches from one tensor. The second is added to the end of the first.
static Value *two_branches(Graph *g, int variant) {
  const Filter wide = {3, 1, 1, 1, 1}, narrow = {1, 1, 0, 1, 1};
  Value *x = input_of(g, DTYPE_F32, DIMS(2, 8, 9, 8));
  Value *a = filtered(g, x, 8, narrow, DIMS(9, 8));
  a = variant == RELU_AND_NONE ? a : variant == SILUS || variant == MIXED ? silu(g, a) : relu(g, a);
  a = relu(g, filtered(g, a, 16, wide, DIMS(9, 8)));
  Value *b = filtered(g, x, 16, variant == OTHER_WINDOW ? wide : narrow, DIMS(9, 8));
  b = variant == SILUS ? silu(g, b) : op_binary_number(g, SCALAR_MAX, b, variant == FLOOR_OF_ONE);
  return op_binary(g, variant == MULTIPLIED ? SCALAR_MUL : SCALAR_ADD, a, b);
}

static void siblings_merge_if_their_activations_can(Arena *arena) {
  for (int variant = 0; variant < SIBLINGS; ++variant)
    assert_int_equal(count_ops(rewritten(arena, two_branches, variant, GPU(PRECISION_FP32), 1e-5), OP_CONV),
                     variant <= RELU_AND_NONE ? 2 : 3);
}

enum { FEW_ROWS, HIDDEN_IS_READ, MOST_ROWS, ROWS_IS_READ, SINGLE_ELEMENTS, SELECTIONS };

static Value *selection(Graph *g, int variant) {
  static const int64_t places[] = {-1, 3, 3, 0, 8, 2, 7, -9, 1, 4, 6, 5};
  const int count = variant == MOST_ROWS ? 6 : 3;
  Value *hidden = relu(g, op_matmul(g, input_of(g, DTYPE_F32, DIMS(2, 9, 5)), weights_of(g, DIMS(5, 6))));
  Value *rows = op_add(g, op_add(g, op_matmul(g, hidden, weights_of(g, DIMS(6, 2))), weights_of(g, DIMS(2))),
                       weights_of(g, DIMS(9, 2)));
  const Shape shape = DIMS(2, count, 1 + (variant == SINGLE_ELEMENTS));
  Value *y = op_gather(g, rows, op_constant(g, DTYPE_I64, &shape, places), 1);
  if (variant != HIDDEN_IS_READ && variant != ROWS_IS_READ) return y;
  return op_add(g, y, op_reduce(g, variant == ROWS_IS_READ ? rows : hidden, REDUCE_SUM, 6));
}

static void rows_that_nothing_else_reads_are_gathered_first(Arena *arena) {
  for (int variant = 0; variant < SELECTIONS; ++variant) {
    const Module *module = rewritten(arena, selection, variant, GPU(PRECISION_FP32), 1e-6);
    for (int i = 0; i < 2; ++i)
      assert_int_equal(find_op(module, OP_MATMUL, i)->outputs[0]->shape.dims[1].constant, variant <= i ? 3 : 9);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      UNIT_TEST(only_a_window_within_another_joins_it), UNIT_TEST(a_term_that_is_more_than_a_term_stays),
      UNIT_TEST(siblings_merge_if_their_activations_can), UNIT_TEST(rows_that_nothing_else_reads_are_gathered_first)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
