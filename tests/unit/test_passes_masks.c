// What becomes of attention masks: bands, tables of distances and tables of blocks.
#include <float.h>

#include "eval/eval.h"
#include "ir/composites/attention.h"
#include "rewriting.h"

static const PassOptions plain = {0};

static Value *number_of(Graph *g, double number) { return op_number(g, DTYPE_F32, number); }

static Value *attend(Graph *g, Size queries, Size keys, Value *mask) {
  const Size two = size_of(2);
  Value *q = input_of(g, DTYPE_F32, SHAPE(two, two, queries, two));
  Value *k = input_of(g, DTYPE_F32, SHAPE(two, two, keys, two)),
        *v = input_of(g, DTYPE_F32, SHAPE(two, two, keys, two));
  return op_attention(g, q, k, v, mask, (AttentionAttributes){.scale = 0.5F, .zero_masked_rows = true});
}

// key - query
static Value *distances(Graph *g, Size queries, Size keys) {
  return op_sub(g, op_iota(g, keys), op_iota_along(g, queries, 0, 2));
}

static Value *at_most(Graph *g, Value *x, double number) { return op_binary_number(g, SCALAR_LE, x, number); }
static Value *both(Graph *g, Value *a, Value *b) { return op_binary(g, SCALAR_AND, a, b); }
static Value *hide_unless(Graph *g, Value *shown, double fill) {
  return op_select(g, shown, number_of(g, 0), number_of(g, fill));
}

// ---- Bands ----

enum { NONE = 99 };

typedef enum BandSpelling {
  TRIANGLE_OF_ONES,
  ONE_MINUS,
  ABSOLUTE_DISTANCE,
  TWO_COMPARISONS,
  WINDOW_AND_PADDING,
  WINDOW_AND_BIAS,
  FINITE_WINDOW_AND_PADDING,
  FINITE_WINDOW_PAST_THE_KEYS,
  OUTSIDE_A_WINDOW,
  EVERY_OTHER_KEY,
  MILD_WINDOW,
  BAND_SPELLINGS
} BandSpelling;

// The low bit of the variant makes the length a constant, so that the conditions fold.
static Value *banded(Graph *g, int variant) {
  const Size length = variant % 2 ? size_of(7) : varying_size(g);
  Value *distance = distances(g, length, length), *causal = at_most(g, distance, 0);
  Value *near = at_most(g, op_unary(g, SCALAR_ABS, distance), 1), *mask;
  Value *padding = input_of(g, DTYPE_BOOL, SHAPE(size_of(2), size_of(1), size_of(1), length));
  Value *ahead = op_binary(g, SCALAR_LT, op_integer(g, DTYPE_I64, 0), distance);
  switch (variant / 2) {
  case TRIANGLE_OF_ONES:
    mask = op_binary_number(g, SCALAR_EQ, op_select(g, causal, number_of(g, 1), number_of(g, 0)), 0);
    mask = op_select(g, mask, number_of(g, -INFINITY), number_of(g, 0));
    break;
  case ONE_MINUS:
    mask = op_binary_number(g, SCALAR_MUL, op_sub(g, number_of(g, 1), op_cast(g, causal, DTYPE_F32)), -FLT_MAX);
    break;
  case ABSOLUTE_DISTANCE: mask = hide_unless(g, near, -FLT_MAX); break;
  case TWO_COMPARISONS:
    mask = op_select(g, op_binary(g, SCALAR_OR, ahead, at_most(g, distance, -3)), number_of(g, -INFINITY),
                     number_of(g, 0));
    break;
  case WINDOW_AND_PADDING: mask = hide_unless(g, both(g, padding, near), -INFINITY); break;
  case WINDOW_AND_BIAS: mask = op_add(g, weights_of(g, DIMS(2, 1, 1)), hide_unless(g, near, -FLT_MAX)); break;
  case FINITE_WINDOW_AND_PADDING: mask = hide_unless(g, both(g, padding, near), -FLT_MAX); break;
  case FINITE_WINDOW_PAST_THE_KEYS: mask = hide_unless(g, ahead, -FLT_MAX); break;
  case OUTSIDE_A_WINDOW: mask = op_select(g, near, number_of(g, -INFINITY), number_of(g, 0)); break;
  case EVERY_OTHER_KEY:
    mask = hide_unless(g, op_binary_number(g, SCALAR_EQ, op_binary_number(g, SCALAR_REM, distance, 2), 0), -INFINITY);
    break;
  default: mask = hide_unless(g, near, -3);
  }
  return attend(g, length, length, mask);
}

static void bands_become_offsets(Arena *arena) {
  static const struct {
    int first, last;
    bool masked;
  } expected[] = {{NONE, 0, false}, {NONE, 0, false}, {-1, 1, false}, {-2, 0, false}, {-1, 1, true}, {-1, 1, true}};
  for (int variant = 0; variant < 2 * BAND_SPELLINGS; ++variant) {
    const Node *node = find_op(rewritten(arena, banded, variant, plain, 1e-6), OP_ATTENTION, 0);
    const AttentionAttributes *as = &node->as.attention;
    const int spelling = variant / 2, tag = 1000 * variant;
    const bool is_band = spelling < COUNT_OF(expected);
    assert_int_equal(tag + (as->windowed ? as->window_offset.constant : NONE),
                     tag + (is_band ? expected[spelling].first : NONE));
    assert_int_equal(tag + (as->causal ? as->causal_offset.constant : NONE),
                     tag + (is_band ? expected[spelling].last : NONE));
    assert_int_equal(tag + node->input_count, tag + 3 + (!is_band || expected[spelling].masked));
  }
}

// ---- Distances ----

enum { QUERIES = 17, KEYS = 20 };

static Value *relative(Graph *g, int variant) {
  enum { COMPUTED, FOLDED, ALMOST };
  const Size queries = variant == COMPUTED ? varying_size(g) : size_of(QUERIES), keys = size_of(KEYS);
  Value *bucket = op_binary_number(g, SCALAR_MIN, op_unary(g, SCALAR_ABS, distances(g, queries, keys)), 7);
  if (variant == ALMOST) bucket = op_binary(g, SCALAR_MIN, bucket, op_iota(g, keys));
  Value *bias = op_take(g, input_of(g, DTYPE_F32, DIMS(8, 2)), bucket, 0);
  return attend(g, queries, keys, op_permute(g, bias, (int[]){2, 0, 1}));
}

static void a_table_has_an_entry_for_each_distance(Arena *arena) {
  for (int variant = 0; variant < 3; ++variant) {
    const Node *node = find_op(rewritten(arena, relative, variant, plain, 1e-6), OP_ATTENTION, 0);
    const Shape *table = &beneath_views(node->inputs[ATTENTION_MASK])->shape;
    const Size line = size_plus(node->outputs[0]->shape.dims[2], KEYS - 1);
    assert_int_equal(shape_same(table, &SHAPE(size_of(2), line)), variant < 2);
  }
}

// ---- Blocks ----

enum { LONG = 8 * BLOCK_QUERIES + 8, DOCUMENT = 2 * BLOCK_QUERIES };

// Documents of equal length that see only themselves. The last query, which is a short document's, sees nothing.
static Value *packed(Graph *g, int variant) {
  Value *key = op_iota(g, size_of(LONG)), *query = op_iota_along(g, size_of(LONG), 0, 2);
  Value *same = op_binary(g, SCALAR_EQ, op_binary_number(g, SCALAR_DIV, key, DOCUMENT),
                          op_binary_number(g, SCALAR_DIV, query, DOCUMENT));
  Value *mask = hide_unless(g, both(g, same, at_most(g, query, LONG - 2)), variant ? -FLT_MAX : -INFINITY);
  return attend(g, size_of(LONG), size_of(LONG), mask);
}

static void blocks_are_hidden_only_from_queries_that_see_others(Arena *arena) {
  for (int finite = 0; finite < 2; ++finite) {
    Module *module = built(arena, packed, finite);
    passes_run(module, &GPU(PRECISION_FP32));
    HostTensor facts;
    assert_true(
        eval_constant(arena, attention_input(find_op(module, OP_ATTENTION, 0), ATTENTION_BLOCKS), 1 << 24, &facts));
    const int64_t rows = facts.dims[2], columns = facts.dims[3];
    for (int64_t i = 0; i < rows * columns; ++i) {
      const bool own = i / columns * BLOCK_QUERIES / DOCUMENT == i % columns * BLOCK_KEYS / DOCUMENT;
      const int expected = i / columns < rows - 1 ? (own ? BLOCK_CLEAR : BLOCK_HIDDEN)
                           : own || finite        ? 0
                                                  : BLOCK_HIDDEN;
      assert_int_equal(((const uint8_t *)facts.data)[i] & (BLOCK_CLEAR | BLOCK_HIDDEN), expected);
    }
  }
}

enum { VERY_LONG = 2048 };

// The second half of the keys is padding. Every query and key holds one number, so the scores are its square.
static Value *mildly_padded(Graph *g, int variant) {
  const Shape shape = DIMS(1, 1, VERY_LONG, 2);
  Value *x = op_broadcast(g, number_of(g, (double[]){60, 80, NAN}[variant]), &shape);
  Value *mask = hide_unless(g, at_most(g, op_iota(g, size_of(VERY_LONG)), VERY_LONG / 2.0 - 1), -1e4);
  return op_attention(g, x, x, input_of(g, DTYPE_F32, shape), mask, (AttentionAttributes){.scale = 0.5F});
}

static void a_mild_fill_hides_blocks_while_the_scores_are_small(Arena *arena) {
  for (int variant = 0; variant < 3; ++variant) {
    Module *module = built(arena, mildly_padded, variant);
    passes_run(module, &GPU(PRECISION_FP32));
    HostTensor facts;
    assert_true(
        eval_constant(arena, attention_input(find_op(module, OP_ATTENTION, 0), ATTENTION_BLOCKS), 1 << 24, &facts));
    for (int64_t i = 0; i < facts.dims[3]; ++i)
      assert_int_equal(((const uint8_t *)facts.data)[i] & (BLOCK_CLEAR | BLOCK_HIDDEN), 2 * i < facts.dims[3]
                                                                                            ? BLOCK_CLEAR
                                                                                        : variant == 0 ? BLOCK_HIDDEN
                                                                                                       : 0);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(bands_become_offsets), UNIT_TEST(a_table_has_an_entry_for_each_distance),
                                     UNIT_TEST(blocks_are_hidden_only_from_queries_that_see_others),
                                     UNIT_TEST(a_mild_fill_hides_blocks_while_the_scores_are_small)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
