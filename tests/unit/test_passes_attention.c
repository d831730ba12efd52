// The recovery of GELU, softmax and attention, and their near misses.
#include <float.h>

#include "rewriting.h"

static const PassOptions plain = {0};

static Value *times(Graph *g, Value *x, double number) { return op_binary_number(g, SCALAR_MUL, x, number); }
static Value *plus(Graph *g, Value *x, double number) { return op_binary_number(g, SCALAR_ADD, x, number); }
static Value *number_of(Graph *g, double number) { return op_number(g, DTYPE_F32, number); }

static Value *gelu(Graph *g, int variant) {
  enum { HALF_LAST, HALF_FIRST, HALF_GATE, OTHER_ROOT, OTHER_HALF, OTHER_INPUT, TANH, OTHER_CUBIC };
  Value *x = input_of(g, DTYPE_F32, DIMS(50)), *inner = variant == OTHER_INPUT ? plus(g, x, 1) : x;
  Value *curve =
      op_unary(g, SCALAR_ERF, op_binary_number(g, SCALAR_DIV, inner, variant == OTHER_ROOT ? 1.414 : M_SQRT2));
  if (variant >= TANH) {
    Value *cubic = times(g, op_binary_number(g, SCALAR_POW, x, 3), variant == TANH ? 0.044715 : 0.05);
    curve = op_unary(g, SCALAR_TANH, times(g, op_add(g, x, cubic), sqrt(M_2_PI)));
  }
  Value *gate = plus(g, curve, 1);
  if (variant == HALF_FIRST || variant >= TANH) return op_mul(g, times(g, x, 0.5), gate);
  if (variant == HALF_GATE) return op_mul(g, x, op_mul(g, number_of(g, 0.5), gate));
  return times(g, op_mul(g, gate, x), variant == OTHER_HALF ? 0.51 : 0.5);
}

static void gelu_is_recovered(Arena *arena) {
  for (int variant = 0; variant < 8; ++variant) {
    const Module *module = rewritten(arena, gelu, variant, plain, 3e-7);
    assert_int_equal(count_maps(module, SCALAR_GELU), variant < 3);
    assert_int_equal(count_maps(module, SCALAR_SIGMOID), variant == 6);
  }
}

static Value *softmax(Graph *g, int variant) {
  enum { WHOLE, OTHER_AXIS, TRANSPOSED_SUM };
  Value *x = input_of(g, DTYPE_F32, DIMS(4, 4));
  Value *powers = op_unary(g, SCALAR_EXP, op_sub(g, x, op_reduce(g, x, REDUCE_MAX, variant == OTHER_AXIS ? 1 : 2)));
  Value *sums = op_reduce(g, powers, REDUCE_SUM, 2);
  return op_div(g, powers, variant == TRANSPOSED_SUM ? op_swap_axes(g, sums, 0, 1) : sums);
}

static void softmax_is_recovered(Arena *arena) {
  for (int variant = 0; variant < 3; ++variant)
    assert_int_equal(count_ops(rewritten(arena, softmax, variant, plain, 3e-7), OP_SOFTMAX), variant == 0);
}

// ---- Attention ----

typedef enum Spelling {
  SCALE_AFTER,
  SCALE_ON_BOTH,
  SCALE_AFTER_MASK,
  MERGED_HEADS,
  GROUPED_KEYS,
  ADDED_MASK,
  FILLED_MASK,
  GUARDED_MASK,
  ZERO_MASK,
  CONSTANT_CAUSAL,
  ALMOST_CAUSAL,
  WEAK_CAUSAL,
  COMPUTED_CAUSAL,
  STRICT_CAUSAL,
  CAUSAL_AND_PADDING,
  FINITE_CAUSAL_AND_PADDING,
  WEAK_FILL,
  FLOORED,
  SHIFTED,
  CAPPED,
  ZEROED_WEIGHTS,
  // Not attention:
  OTHER_AXIS,
  CAPPED_AFTER_MASK,
  ZEROED_OTHER_WEIGHTS,
  ZEROED_AFTER_WEAK_FILL,
  WEIGHTS_READ_TWICE,
  OTHER_GUARD,
  NEGATIVE_SCALE,
  SPELLINGS
} Spelling;

enum { BATCH = 2, HEADS = 4, WIDTH = 8, LENGTH = 5 };

static Value *heads_of(Graph *g, Size length, int heads) {
  Value *x = input_of(g, DTYPE_F32, SHAPE(size_of(BATCH), length, size_of((int64_t)heads * WIDTH)));
  x = op_swap_axes(g, reshaped(g, x, SHAPE(size_of(BATCH), length, size_of(heads), size_of(WIDTH))), 1, 2);
  if (heads == HEADS) return x;
  const Shape grouped = SHAPE(size_of(BATCH), size_of(heads), size_of(HEADS / heads), length, size_of(WIDTH));
  return reshaped(g, op_broadcast(g, op_unsqueeze(g, x, 2), &grouped),
                  SHAPE(size_of(BATCH), size_of(HEADS), length, size_of(WIDTH)));
}

static Value *constant_mask(Graph *g, Spelling spelling) {
  float *data = arena_new(g->module->arena, float, LENGTH *LENGTH);
  for (int i = 0; i < LENGTH * LENGTH && spelling != ZERO_MASK; ++i)
    if (i % LENGTH > i / LENGTH + 1) data[i] = spelling == WEAK_CAUSAL ? -3 : -FLT_MAX;
  if (spelling == ALMOST_CAUSAL) data[LENGTH * LENGTH - 2] = -FLT_MAX;
  return op_constant(g, DTYPE_F32, &SHAPE(size_of(LENGTH), size_of(LENGTH)), data);
}

static Value *capped(Graph *g, Value *scores) { return times(g, op_unary(g, SCALAR_TANH, times(g, scores, 0.5)), 2); }

static Value *masked(Graph *g, Value *scores, Value *padding, Spelling spelling) {
  const Size length = padding->shape.dims[3];
  Value *keys = op_iota(g, length), *queries = op_iota_along(g, length, 0, 2), *zero = number_of(g, 0);
  Value *both = op_binary(g, SCALAR_AND, op_binary(g, SCALAR_LE, keys, queries), padding);
  switch (spelling) {
  case SCALE_AFTER_MASK: return times(g, op_sub(g, scores, op_cast(g, padding, DTYPE_F32)), 0.7);
  case ADDED_MASK: return op_add(g, op_select(g, padding, zero, number_of(g, -FLT_MAX)), scores);
  case FILLED_MASK:
    return op_select(g, padding, op_add(g, scores, weights_of(g, DIMS(HEADS, 1, 1))), number_of(g, -FLT_MAX));
  case ZEROED_AFTER_WEAK_FILL:
  case WEAK_FILL: return op_select(g, padding, scores, number_of(g, spelling == WEAK_FILL ? -1e4 : -1));
  case ZEROED_OTHER_WEIGHTS:
  case ZEROED_WEIGHTS: return op_select(g, padding, scores, number_of(g, -FLT_MAX));
  case FLOORED: return op_binary_number(g, SCALAR_MAX, masked(g, scores, padding, GUARDED_MASK), -FLT_MAX);
  case SHIFTED: return op_sub(g, scores, op_reduce(g, scores, REDUCE_MAX, 1u << 3));
  case CAPPED: return masked(g, capped(g, scores), padding, ADDED_MASK);
  case CAPPED_AFTER_MASK: return capped(g, masked(g, scores, padding, ADDED_MASK));
  case OTHER_GUARD:
  case GUARDED_MASK: return op_add(g, scores, op_select(g, padding, zero, number_of(g, -INFINITY)));
  case COMPUTED_CAUSAL: return op_select(g, op_binary(g, SCALAR_LT, queries, keys), number_of(g, -FLT_MAX), scores);
  case STRICT_CAUSAL: return op_select(g, op_binary(g, SCALAR_LT, keys, queries), scores, number_of(g, -INFINITY));
  case CAUSAL_AND_PADDING: return op_add(g, scores, op_select(g, both, zero, number_of(g, -INFINITY)));
  case FINITE_CAUSAL_AND_PADDING: return op_add(g, scores, op_select(g, both, zero, number_of(g, -FLT_MAX)));
  default:
    return spelling >= ZERO_MASK && spelling <= WEAK_CAUSAL ? op_add(g, scores, constant_mask(g, spelling)) : scores;
  }
}

static Value *attention(Graph *g, int variant) {
  const Spelling spelling = (Spelling)variant;
  const Size length = spelling >= ZERO_MASK && spelling <= WEAK_CAUSAL ? size_of(LENGTH) : varying_size(g);
  Value *x[3];
  for (int i = 0; i < 3; ++i) {
    x[i] = heads_of(g, length, i && spelling == GROUPED_KEYS ? 2 : HEADS);
    if (spelling == MERGED_HEADS)
      x[i] = reshaped(g, x[i], SHAPE(size_of((int64_t)BATCH * HEADS), length, size_of(WIDTH)));
  }
  const int last = x[0]->shape.rank - 1;
  Value *keys = op_swap_axes(g, x[1], last - 1, last);
  name_next(g, "scores");
  Value *scores = spelling == SCALE_ON_BOTH || spelling == GROUPED_KEYS
                      ? op_matmul(g, times(g, x[0], 0.6), times(g, keys, 0.6))
                      : op_binary_number(g, SCALAR_DIV, op_matmul(g, x[0], keys), spelling == NEGATIVE_SCALE ? -3 : 3);
  name_next(g, "softmax");
  Value *padding = input_of(g, DTYPE_BOOL, SHAPE(size_of(BATCH), size_of(1), size_of(1), length));
  Value *p = op_softmax(g, masked(g, scores, padding, spelling), spelling == OTHER_AXIS ? last - 1 : last);
  if (spelling == ZEROED_WEIGHTS || spelling == ZEROED_AFTER_WEAK_FILL) p = op_select(g, padding, p, number_of(g, 0));
  if (spelling == ZEROED_OTHER_WEIGHTS) p = op_select(g, padding, number_of(g, 0), p);
  if (spelling == GUARDED_MASK || spelling == CAUSAL_AND_PADDING || spelling == OTHER_GUARD)
    p = op_select(g, op_binary(g, SCALAR_NE, p, p), number_of(g, spelling == OTHER_GUARD), p);
  name_next(g, "mix");
  Value *result = op_matmul(g, p, x[2]);
  return spelling == WEIGHTS_READ_TWICE ? op_concat(g, (Value *[]){result, p}, 2, last) : result;
}

static void attention_is_recovered(Arena *arena) {
  for (int spelling = 0; spelling < OTHER_AXIS; ++spelling) {
    const Module *module = rewritten(arena, attention, spelling, plain, 1e-6);
    const Node *node = find_op(module, OP_ATTENTION, 0);
    const bool causal = spelling == CONSTANT_CAUSAL || (spelling >= COMPUTED_CAUSAL && spelling <= CAUSAL_AND_PADDING);
    const bool unmasked = spelling <= SCALE_ON_BOTH || spelling == MERGED_HEADS || spelling == GROUPED_KEYS ||
                          spelling == ZERO_MASK || spelling == SHIFTED || (causal && spelling != CAUSAL_AND_PADDING);
    const bool replaces = spelling == FILLED_MASK || spelling == WEAK_FILL || spelling == ZEROED_WEIGHTS;
    assert_int_equal(100 * spelling + node->as.attention.causal, 100 * spelling + causal);
    assert_int_equal(100 * spelling + node->input_count, 100 * spelling + 4 - unmasked + replaces);
    assert_true(node->as.attention.soft_cap == (spelling == CAPPED ? 2 : 0));
    for (int i = 0; i < 3; ++i) assert_true(value_is(node->inputs[i]->node->inputs[0], OP_INPUT));
    assert_true(size_is(node->inputs[1]->shape.dims[1], spelling == GROUPED_KEYS ? 2 : HEADS));
    assert_true(has_source(node, "scores") && has_source(node, "softmax") && has_source(node, "mix"));
    if (spelling == CAUSAL_AND_PADDING) assert_true(size_is(node->inputs[3]->node->as.view.strides[2], 0));
  }
}

static void near_misses_stay_apart(Arena *arena) {
  for (int spelling = OTHER_AXIS; spelling < SPELLINGS; ++spelling)
    assert_int_equal(count_ops(rewritten(arena, attention, spelling, plain, 1e-6), OP_ATTENTION), 0);
}

// As torch.nn.MultiheadAttention has it: [length, batch, 3 * heads * width], and matmuls over batch * heads.
static Value *packed_attention(Graph *g, int variant) {
  (void)variant;
  const Size length = size_of(LENGTH), batch = varying_size(g), row = size_of((int64_t)HEADS * WIDTH);
  Value *packed = input_of(g, DTYPE_F32, SHAPE(length, batch, size_times(row, 3))), *x[3];
  for (int i = 0; i < 3; ++i) {
    x[i] = op_slice(g, packed, 2, size_times(row, i), row, size_of(1));
    x[i] = op_swap_axes(g, reshaped(g, x[i], SHAPE(length, size_times(batch, HEADS), size_of(WIDTH))), 0, 1);
  }
  return op_matmul(g, op_softmax(g, op_matmul(g, times(g, x[0], 0.3), op_swap_axes(g, x[1], 1, 2)), 2), x[2]);
}

static void packed_heads_are_read_in_place(Arena *arena) {
  const Node *node = find_op(rewritten(arena, packed_attention, 0, plain, 1e-6), OP_ATTENTION, 0);
  for (int i = 0; i < 3; ++i) assert_true(value_is(node->inputs[i]->node->inputs[0], OP_INPUT));
}

// [batch, length, heads, width] times a matrix for each head, or for each position.
static Value *merged_batch(Graph *g, int variant) {
  enum { BY_HEAD, BY_POSITION, FEW_ROWS, ONE_MATRIX };
  const int64_t batch = 3, length = 5, heads = variant == FEW_ROWS ? 2 : 64, width = 4;
  const bool by_head = variant == BY_HEAD || variant == ONE_MATRIX;
  const int64_t matrices = by_head ? batch * heads : length;
  Value *x = op_swap_axes(g, input_of(g, DTYPE_F32, DIMS(batch, length, heads, width)), 1, by_head ? 2 : 0);
  x = reshaped(g, x, DIMS(matrices, batch * length * heads / matrices, width));
  return op_matmul(g, x, input_of(g, DTYPE_F32, DIMS(variant == ONE_MATRIX ? 1 : matrices, width, 6)));
}

static void merged_batches_are_split(Arena *arena) {
  for (int variant = 0; variant < 4; ++variant) {
    const Module *module = rewritten(arena, merged_batch, variant, (PassOptions){.for_gpu = true}, 1e-6);
    const Value *rows = find_op(module, OP_MATMUL, 0)->inputs[0];
    assert_int_equal(value_is(rows->node->inputs[0], OP_INPUT), variant < 2);
  }
}

// Each query is multiplied by its own choice of a table's rows.
static Value *relative_keys(Graph *g, int variant) {
  enum { PLAIN, HALF_TABLE, LARGE_TABLE, UNTRANSPOSED, ONE_CHOICE };
  const Size keys = size_of(4), queries = varying_size(g);
  Value *table = input_of(g, DTYPE_F32, DIMS(variant == LARGE_TABLE ? 9 : 5, 4));
  if (variant == HALF_TABLE) table = op_cast(g, table, DTYPE_F16);
  Value *index = op_sub(g, op_iota(g, keys), op_iota_along(g, variant == ONE_CHOICE ? size_of(1) : queries, 0, 2));
  Value *rows = op_cast(g, op_take(g, table, op_binary_number(g, SCALAR_MAX, index, -2), 0), DTYPE_F32);
  Value *q = input_of(g, DTYPE_F32, SHAPE(queries, size_of(3), size_of(4)));
  return op_matmul(g, q, variant == UNTRANSPOSED ? rows : op_swap_axes(g, rows, 1, 2));
}

static void lookups_follow_the_product(Arena *arena) {
  for (int variant = 0; variant < 5; ++variant)
    assert_int_equal(value_is(result_of(rewritten(arena, relative_keys, variant, plain, 1e-6)), OP_GATHER),
                     variant < 2);
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(gelu_is_recovered),
                                     UNIT_TEST(softmax_is_recovered),
                                     UNIT_TEST(attention_is_recovered),
                                     UNIT_TEST(near_misses_stay_apart),
                                     UNIT_TEST(packed_heads_are_read_in_place),
                                     UNIT_TEST(merged_batches_are_split),
                                     UNIT_TEST(lookups_follow_the_product)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
