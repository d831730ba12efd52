// The composites, computed step for step as ir/composites/composite.c decomposes them.
#include <math.h>

#include "eval/kernels/kernels.h"
#include "ir/composites/attention.h"

static void run_into(Chain *chain, const Tensor *y) {
  chain_end(chain, y);
  chain_run(chain);
}

static Tensor reduce_lines(Memory *memory, const Tensor *x, Reduction kind, int axis) {
  Tensor shape = *x;
  shape.dims[axis] = 1;
  const Tensor y = tensor_new(memory, x->type, &shape);
  kernel_reduce(memory, x, kind, 1u << axis, &y);
  return y;
}

// Returns the largest element of each line. `y` may be x. `extra` is NULL, or one more element of each line.
static Tensor softmax(Memory *memory, const Tensor *x, int axis, const Tensor *extra, const Tensor *y) {
  const Tensor largest = reduce_lines(memory, x, REDUCE_MAX, axis), spread = tensor_spread(largest, x);
  Chain chain;
  if (extra) {
    chain_begin(&chain, x->type);
    chain_binary(&chain, SCALAR_MAX, &largest, extra);
    run_into(&chain, &largest);
  }
  chain_begin(&chain, x->type);
  chain_binary(&chain, SCALAR_SUB, x, &spread);
  chain_unary(&chain, SCALAR_EXP, x->type, NULL);
  run_into(&chain, y);
  const Tensor sums = reduce_lines(memory, y, REDUCE_SUM, axis), divisors = tensor_spread(sums, y);
  if (extra) {
    chain_begin(&chain, x->type);
    chain_binary(&chain, SCALAR_SUB, extra, &largest);
    chain_unary(&chain, SCALAR_EXP, x->type, NULL);
    chain_binary(&chain, SCALAR_ADD, &sums, NULL);
    run_into(&chain, &sums);
  }
  chain_begin(&chain, x->type);
  chain_binary(&chain, SCALAR_DIV, y, &divisors);
  run_into(&chain, y);
  return spread;
}

void kernel_softmax(Memory *memory, const Tensor *x, int axis, const Tensor *y) { softmax(memory, x, axis, NULL, y); }

// ---- Attention, with the heads as two axes: [B, G, H / G, L, ...] ----

enum { QUERY_AXIS = 3, KEY_AXIS = 4, MOST_SCORES = 8 << 20, LEAST_QUERIES = 24 };

// The part of an attention that is computed at once. The optional operands have no type where they are absent.
typedef struct Attending {
  const AttentionAttributes *as;
  Arithmetic arithmetic;
  Tensor queries, keys, values, mask, kept, sinks, result;
  int64_t last_seen, first_seen; // by the first query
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

static void hide_by_position(Memory *memory, const Attending *at, const Tensor *scores) {
  if (!at->as->causal && !at->as->windowed) return;
  const Tensor hidden = tensor_uniform(memory, scores->type, -INFINITY, scores);
  const Tensor key = count_along(memory, scores, KEY_AXIS, 0);
  const Tensor last = count_along(memory, scores, QUERY_AXIS, at->last_seen);
  const Tensor first = count_along(memory, scores, QUERY_AXIS, at->first_seen);
  if (at->as->causal) replace_where(SCALAR_LT, &last, &key, &hidden, scores);
  if (at->as->windowed) replace_where(SCALAR_LT, &key, &first, &hidden, scores);
}

static void attend(Memory *memory, const Attending *at) {
  const DType type = at->result.type;
  Tensor shape = at->queries;
  shape.dims[KEY_AXIS] = at->keys.dims[KEY_AXIS];
  const Tensor scores = tensor_new(memory, type, &shape), scale = tensor_uniform(memory, type, at->as->scale, &shape);
  const Tensor cap = tensor_uniform(memory, type, at->as->soft_cap, &shape);
  Chain chain;
  chain_begin(&chain, type);
  chain_binary(&chain, SCALAR_MUL, NULL, &scale);
  if (at->as->soft_cap != 0) {
    chain_binary(&chain, SCALAR_DIV, NULL, &cap);
    chain_unary(&chain, SCALAR_TANH, type, NULL);
    chain_binary(&chain, SCALAR_MUL, NULL, &cap);
  }
  if (at->mask.type) chain_binary(&chain, SCALAR_ADD, NULL, &at->mask);
  if (at->kept.type) chain_add(&chain, SCALAR_SELECT, type, (const Tensor *[]){&at->kept, NULL, &at->mask});
  kernel_matmul(memory, &at->queries, &at->keys, &chain, &scores);
  hide_by_position(memory, at, &scores);
  const Tensor largest = softmax(memory, &scores, KEY_AXIS, at->sinks.type ? &at->sinks : NULL, &scores);
  if (at->as->zero_masked_rows) {
    const Tensor hidden = tensor_uniform(memory, type, -INFINITY, &shape),
                 zero = tensor_uniform(memory, type, 0, &shape);
    replace_where(SCALAR_EQ, &largest, &hidden, &zero, &scores);
  }
  const Tensor weights = round_to_arithmetic(memory, &scores, at->arithmetic);
  chain_begin(&chain, type);
  kernel_matmul(memory, &weights, &at->values, &chain, &at->result);
}

static void slice_each(Tensor *const *tensors, int count, int axis, int64_t start, int64_t extent) {
  for (int i = 0; i < count; ++i)
    if (tensors[i]->type) *tensors[i] = tensor_slice(*tensors[i], axis, start, extent);
}

static void attend_in_parts(Memory *memory, const Attending *whole) {
  const int64_t length = whole->result.dims[QUERY_AXIS], keys = whole->keys.dims[KEY_AXIS];
  if (!keys) {
    const Tensor zero = tensor_uniform(memory, whole->result.type, 0, &whole->result);
    tensor_assign(&whole->result, &zero);
    return;
  }
  const int64_t each =
      max_i64(LEAST_QUERIES, MOST_SCORES / checked_mul(tensor_extent(&whole->result, 0, QUERY_AXIS), keys));
  for (int64_t first = 0; first < length; first += each) {
    Attending part = *whole;
    Tensor *const rows[] = {&part.queries, &part.mask, &part.kept, &part.sinks, &part.result};
    slice_each(rows, COUNT_OF(rows), QUERY_AXIS, first, min_i64(each, length - first));
    part.last_seen = checked_add(part.last_seen, first);
    part.first_seen = checked_add(part.first_seen, first);
    const int mark = memory_mark(memory);
    attend(memory, &part);
    memory_release_to(memory, mark);
  }
}

static void attend_to_first_keys(Memory *memory, Attending at, int64_t entry, int64_t length) {
  Tensor *const all[] = {&at.keys, &at.mask, &at.kept, &at.queries, &at.values, &at.sinks, &at.result};
  const int64_t keys = at.keys.dims[KEY_AXIS], count = max_i64(0, min_i64(length, keys));
  slice_each(all, COUNT_OF(all), 0, entry, 1);
  slice_each(all, 3, KEY_AXIS, 0, count);
  at.values = tensor_slice(at.values, QUERY_AXIS, 0, count);
  at.last_seen = checked_add(at.last_seen, count - keys);
  at.first_seen = checked_add(at.first_seen, count - keys);
  attend_in_parts(memory, &at);
}

static Tensor for_each_query_head(Tensor x, int64_t heads) {
  x = tensor_split_axis(x, 1, x.dims[1]);
  x.dims[2] = heads / x.dims[1];
  x.strides[2] = 0;
  return x;
}

static Tensor optional_input(const Node *node, const Tensor *inputs, AttentionInput which, const Tensor *y) {
  const int index = attention_input_index(node, which);
  if (index < 0) return (Tensor){0};
  Tensor x = inputs[index];
  if (which == ATTENTION_SINKS)
    x = (Tensor){x.type, 4, {y->dims[0], y->dims[1], y->dims[2], 1}, {0, x.strides[0]}, x.data, x.storage};
  return tensor_split_axis(x, 1, inputs[ATTENTION_KEYS].dims[1]);
}

void kernel_attention(Memory *memory, const Node *node, const Tensor *inputs, int64_t causal_offset,
                      int64_t window_offset, Arithmetic arithmetic, const Tensor *y) {
  const int64_t heads = y->dims[1], groups = inputs[ATTENTION_KEYS].dims[1];
  if (!groups || heads % groups) fail(FERRULE_INVALID_ARGUMENT, "the key heads do not divide the query heads");
  const Attending at = {
      &node->as.attention,
      arithmetic,
      tensor_split_axis(round_to_arithmetic(memory, &inputs[ATTENTION_QUERIES], arithmetic), 1, groups),
      tensor_swap_axes(for_each_query_head(round_to_arithmetic(memory, &inputs[ATTENTION_KEYS], arithmetic), heads),
                       QUERY_AXIS, KEY_AXIS),
      for_each_query_head(round_to_arithmetic(memory, &inputs[ATTENTION_VALUES], arithmetic), heads),
      optional_input(node, inputs, ATTENTION_MASK, y),
      optional_input(node, inputs, ATTENTION_KEPT, y),
      optional_input(node, inputs, ATTENTION_SINKS, y),
      tensor_split_axis(*y, 1, groups),
      causal_offset,
      window_offset};
  const int lengths = attention_input_index(node, ATTENTION_LENGTHS);
  if (lengths < 0) attend_in_parts(memory, &at);
  for (int64_t entry = 0; lengths >= 0 && entry < y->dims[0]; ++entry)
    attend_to_first_keys(memory, at, entry,
                         *(const int32_t *)tensor_at(&inputs[lengths], entry * inputs[lengths].strides[0]));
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
