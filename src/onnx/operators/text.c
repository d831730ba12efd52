// TfIdfVectorizer, on integer tokens.
#include "onnx/operators/common/shorthand.h"

enum { MOST_SKIPS = 1024 };

static Value *integer_constant(Lowering *l, const int64_t *items, Shape shape) {
  const size_t bytes = (size_t)shape_count(&shape).constant * sizeof *items;
  return op_constant(l->g, DTYPE_I64, &shape, arena_copy(l->arena, items, bytes));
}

// int32 [B, G]: how often each of the n-grams [G, 1, n] occurs in each row of tokens, with its items `distance` apart.
static Value *occurrences(Graph *g, Value *tokens, Value *grams, int64_t distance) {
  const Size length = extent(grams, 2), columns = extent(tokens, 1);
  const Size starts = size_max(size_sub(columns, size_times(size_plus(length, -1), distance)), size_of(0));
  const Strided walk = {.strides = {columns, size_of(0), ONE, size_of(distance)}};
  Value *windows = op_view(g, tokens, &SHAPE(extent(tokens, 0), ONE, starts, length), &walk);
  Value *matches = op_cast(g, op_reduce(g, is_equal(g, windows, grams), REDUCE_MIN, 1u << 3), DTYPE_I32);
  return drop_axes(g, op_reduce(g, matches, REDUCE_SUM, 1u << 2), 3u << 2);
}

static Value *count_grams(Lowering *l, Value *tokens, IntList places, int64_t width) {
  Graph *g = l->g;
  const IntList pool = attribute_ints(l, "pool_int64s"), starts = attribute_ints(l, "ngram_counts");
  const int64_t shortest = positive_attribute(l, "min_gram_length", 0),
                longest = positive_attribute(l, "max_gram_length", 0);
  const int64_t skips = required_int(l, "max_skip_count");
  if (skips < 0 || skips > MOST_SKIPS) INVALID("max_skip_count must be from 0 to %d", MOST_SKIPS);
  Value *counts = filled(g, DTYPE_I32, &SHAPE(extent(tokens, 0), size_of(width)), 0);
  for (int64_t length = 1, first = 0; length <= starts.count; ++length) {
    const int64_t start = starts.items[length - 1], end = length < starts.count ? starts.items[length] : pool.count;
    if (start < 0 || end < start || end > pool.count) INVALID("ngram_counts does not divide up the pool");
    const int64_t count = (end - start) / length;
    if (first + count > places.count) INVALID("ngram_indexes is shorter than the pool");
    if (count && length >= shortest && length <= longest) {
      Value *grams = integer_constant(l, pool.items + start, SHAPE(size_of(count), ONE, size_of(length))),
            *found = NULL;
      for (int64_t skip = 0; skip <= (length > 1 ? skips : 0); ++skip)
        found = sum_of(g, found, occurrences(g, tokens, grams, skip + 1));
      counts =
          op_scatter(g, counts, integer_constant(l, places.items + first, SHAPE(size_of(count))), found, 1, REDUCE_SUM);
    }
    first += count;
  }
  return counts;
}

static void lower_tf_idf(Lowering *l) {
  enum { TF, IDF, TFIDF };
  Graph *g = l->g;
  if (has_attribute(l, "pool_strings")) fail(FERRULE_UNSUPPORTED, "string tensors are not supported");
  Value *tokens = index_input(l, 0);
  const bool batched = tokens->shape.rank > 1;
  if (tokens->shape.rank > 2) INVALID("the input has rank %d, not 1 or 2", tokens->shape.rank);
  const IntList places = attribute_ints(l, "ngram_indexes");
  int64_t width = 0;
  for (int i = 0; i < places.count; ++i) {
    if (places.items[i] < 0) INVALID("ngram_indexes holds a negative index");
    width = max_i64(width, checked_add(places.items[i], 1));
  }
  Value *y = count_grams(l, batched ? tokens : op_unsqueeze(g, flatten_all(g, tokens), 0), places, width);
  const int mode = attribute_choice(l, "mode", "TF|IDF|TFIDF");
  y = op_cast(g, mode == IDF ? op_binary_number(g, SCALAR_MIN, y, 1) : y, DTYPE_F32);
  const FloatList weights = attribute_floats(l, "weights");
  if (mode != TF && weights.count) {
    const void *data = arena_copy(l->arena, weights.items, (size_t)weights.count * sizeof(float));
    y = op_mul(g, y,
               fit_axis(g, op_constant(g, DTYPE_F32, &SHAPE(size_of(weights.count)), data), 0, size_of(width), 0));
  }
  set_output(l, 0, batched ? y : op_squeeze(g, y, 0));
}

const Operator text_operators[] = {
    {"TfIdfVectorizer", 9, .lower = lower_tf_idf, .note = "Integer tokens only."},
    {0},
};
