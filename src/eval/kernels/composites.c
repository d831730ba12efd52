// The composites, computed step for step as ir/composite.c decomposes them.
#include <math.h>
#include <string.h>

#include "eval/kernels/kernels.h"

static void run_into(Chain *chain, const Tensor *y) {
  chain_end(chain, y);
  chain_run(chain);
}

static Tensor reduce_and_spread(Memory *memory, const Tensor *x, Reduction kind, int axis) {
  Tensor shape = *x;
  shape.dims[axis] = 1;
  const Tensor y = tensor_new(memory, x->type, &shape);
  kernel_reduce(memory, x, kind, 1u << axis, &y);
  return tensor_spread(y, x);
}

// Returns the largest element of each line. `y` may be x.
static Tensor softmax(Memory *memory, const Tensor *x, int axis, const Tensor *y) {
  const Tensor largest = reduce_and_spread(memory, x, REDUCE_MAX, axis);
  Chain chain;
  chain_begin(&chain, x->type);
  chain_binary(&chain, SCALAR_SUB, x, &largest);
  chain_unary(&chain, SCALAR_EXP, x->type, NULL);
  run_into(&chain, y);
  const Tensor sums = reduce_and_spread(memory, y, REDUCE_SUM, axis);
  chain_begin(&chain, x->type);
  chain_binary(&chain, SCALAR_DIV, y, &sums);
  run_into(&chain, y);
  return largest;
}

void kernel_softmax(Memory *memory, const Tensor *x, int axis, const Tensor *y) { softmax(memory, x, axis, y); }

// ---- Attention, with the heads as two axes: [B, G, H / G, L, ...] ----

enum { QUERY_AXIS = 3, KEY_AXIS = 4, MOST_SCORES = 8 << 20, LEAST_QUERIES = 24 };

typedef struct Attending {
  const AttentionAttributes *as;
  Arithmetic arithmetic;
  Tensor keys, values;
} Attending;

// `first`, `first` + 1, ... along one axis of `like`.
static Tensor count_along(Memory *memory, const Tensor *like, int axis, int64_t first) {
  Tensor shape = *like;
  for (int i = 0; i < shape.rank; ++i) shape.dims[i] = i == axis ? like->dims[i] : 1;
  const Tensor y = tensor_new(memory, DTYPE_I64, &shape);
  for (int64_t i = 0; i < like->dims[axis]; ++i) ((int64_t *)y.data)[i] = checked_add(first, i);
  return tensor_spread(y, like);
}

static void replace_where(ScalarOp test, const Tensor *a, const Tensor *b, const Tensor *replacement, const Tensor *y) {
  Chain chain;
  chain_begin(&chain, y->type);
  chain_binary(&chain, test, a, b);
  chain_add(&chain, SCALAR_SELECT, y->type, (const Tensor *[]){NULL, replacement, y});
  run_into(&chain, y);
}

static void attend(Memory *memory, const Attending *at, const Tensor *queries, const Tensor *mask, int64_t last_seen,
                   const Tensor *y) {
  Tensor shape = *queries;
  shape.dims[KEY_AXIS] = at->keys.dims[KEY_AXIS];
  const Tensor scores = tensor_new(memory, y->type, &shape),
               hidden = tensor_uniform(memory, y->type, -INFINITY, &shape);
  const Tensor scale = tensor_uniform(memory, y->type, at->as->scale, &shape);
  Chain chain;
  chain_begin(&chain, y->type);
  chain_binary(&chain, SCALAR_MUL, NULL, &scale);
  if (mask) chain_binary(&chain, SCALAR_ADD, NULL, mask);
  kernel_matmul(memory, queries, &at->keys, &chain, &scores);
  if (at->as->causal) {
    const Tensor seen = count_along(memory, &scores, QUERY_AXIS, last_seen);
    const Tensor key = count_along(memory, &scores, KEY_AXIS, 0);
    replace_where(SCALAR_LT, &seen, &key, &hidden, &scores);
  }
  const Tensor largest = softmax(memory, &scores, KEY_AXIS, &scores);
  if (at->as->zero_masked_rows) {
    const Tensor zero = tensor_uniform(memory, y->type, 0, &shape);
    replace_where(SCALAR_EQ, &largest, &hidden, &zero, &scores);
  }
  const Tensor weights = round_to_arithmetic(memory, &scores, at->arithmetic);
  chain_begin(&chain, y->type);
  kernel_matmul(memory, &weights, &at->values, &chain, y);
}

static Tensor for_each_query_head(Tensor x, int64_t heads) {
  x = tensor_split_axis(x, 1, x.dims[1]);
  x.dims[2] = heads / x.dims[1];
  x.strides[2] = 0;
  return x;
}

void kernel_attention(Memory *memory, const Node *node, const Tensor *inputs, int64_t causal_offset,
                      Arithmetic arithmetic, const Tensor *y) {
  const int64_t heads = y->dims[1], length = y->dims[2], groups = inputs[1].dims[1], keys = inputs[1].dims[2];
  if (!groups || heads % groups) fail(FERRULE_INVALID_ARGUMENT, "the key heads do not divide the query heads");
  if (!keys) {
    memset(y->data, 0, (size_t)(tensor_count(y) * dtype_bytes(y->type)));
    return;
  }
  const Tensor all_queries = round_to_arithmetic(memory, &inputs[0], arithmetic);
  const Attending at = {
      &node->as.attention, arithmetic,
      tensor_swap_axes(for_each_query_head(round_to_arithmetic(memory, &inputs[1], arithmetic), heads), 3, 4),
      for_each_query_head(round_to_arithmetic(memory, &inputs[2], arithmetic), heads)};
  const bool masked = node->input_count > 3;
  const int64_t each = max_i64(LEAST_QUERIES, MOST_SCORES / checked_mul(y->dims[0] * heads, keys));
  for (int64_t first = 0; first < length; first += each) {
    Tensor parts[] = {all_queries, inputs[masked ? 3 : 0], *y};
    for (int i = 0; i < COUNT_OF(parts); ++i)
      parts[i] = tensor_split_axis(tensor_slice(parts[i], 2, first, min_i64(each, length - first)), 1, groups);
    const int mark = memory_mark(memory);
    attend(memory, &at, &parts[0], masked ? &parts[1] : NULL, checked_add(causal_offset, first), &parts[2]);
    memory_release_to(memory, mark);
  }
}

// ---- Quantisation ----

static void shift_by_zero_point(Memory *memory, Chain *chain, ScalarOp op, const Node *node, const Tensor *inputs) {
  if (value_is_uniform(node->inputs[2], 0)) return;
  const Tensor zero_point = tensor_cast(memory, &inputs[2], DTYPE_F32);
  chain_binary(chain, op, NULL, &zero_point);
}

void kernel_quantize(Memory *memory, const Node *node, const Tensor *inputs, const Tensor *y) {
  Chain chain;
  chain_begin(&chain, DTYPE_F32);
  chain_binary(&chain, SCALAR_DIV, &inputs[0], &inputs[1]);
  if (!dtype_is_float(y->type)) chain_unary(&chain, SCALAR_ROUND, DTYPE_F32, NULL);
  shift_by_zero_point(memory, &chain, SCALAR_ADD, node, inputs);
  if (node->as.saturate) {
    const Tensor lowest = tensor_uniform(memory, DTYPE_F32, dtype_info(y->type)->lowest, y);
    const Tensor highest = tensor_uniform(memory, DTYPE_F32, dtype_info(y->type)->highest, y);
    chain_binary(&chain, SCALAR_MAX, NULL, &lowest);
    chain_binary(&chain, SCALAR_MIN, NULL, &highest);
  }
  chain_unary(&chain, SCALAR_CAST, y->type, NULL);
  run_into(&chain, y);
}

void kernel_dequantize(Memory *memory, const Node *node, const Tensor *inputs, const Tensor *y) {
  Chain chain;
  chain_begin(&chain, DTYPE_F32);
  chain_unary(&chain, SCALAR_CAST, DTYPE_F32, &inputs[0]);
  shift_by_zero_point(memory, &chain, SCALAR_SUB, node, inputs);
  chain_binary(&chain, SCALAR_MUL, NULL, &inputs[1]);
  run_into(&chain, y);
}
