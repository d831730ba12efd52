// Attention, RotaryEmbedding and FlexAttention. They become the attention composite unless they need its scores.
#include <inttypes.h>
#include <math.h>

#include "onnx/operators/common/heads.h"

enum { Q, K, V, MASK, PAST_KEY, PAST_VALUE, KEY_LENGTHS };

// Each key head serves its neighbouring query heads.
static Value *for_each_query_head(Graph *g, Value *x, const Value *q) {
  op_check(g, size_equal(size_mod(extent(q, 1), extent(x, 1)), size_of(0)),
           "the key heads do not divide the query heads");
  return repeat_each(g, x, 1, size_div(extent(q, 1), extent(x, 1)));
}

static Value *scaled_scores(Graph *g, Value *q, Value *k, float scale) {
  return times(g, op_matmul(g, q, op_swap_axes(g, for_each_query_head(g, k, q), 2, 3)), scale);
}

static Value *weighted_values(Graph *g, Value *weights, Value *v) {
  return op_matmul(g, weights, for_each_query_head(g, op_cast(g, v, weights->type), weights));
}

// Sums and softmax are at least float32 anyway.
static DType softmax_type(Lowering *l, const Value *q) {
  return attribute_dtype(l, "softmax_precision", q->type) == DTYPE_F64 ? DTYPE_F64 : q->type;
}

static Value *heads_input(Lowering *l, int index, const char *attribute) {
  if (input(l, Q)->shape.rank == 3) return split_heads(l->g, input(l, index), positive_attribute(l, attribute, 0));
  ignore_attribute(l, attribute);
  return input_of_rank(l, index, 4);
}

static Value *after_past(Lowering *l, int index, Value *x) {
  return has_input(l, index) ? op_concat(l->g, (Value *[]){input(l, index), x}, 2, 2) : x;
}

static int64_t window_size(Lowering *l, const char *name) {
  const int64_t size = attribute_int(l, name, -1);
  if (size < -1) INVALID("%s is %" PRId64, name, size);
  return min_i64(size, MOST_EXTENT);
}

// Which keys each query may see, by position alone; NULL for all. Leaves a plain causal mask to `attention` if `fused`.
static Value *visible_keys(Lowering *l, const Value *q, const Value *k, bool fused, AttentionAttributes *attention) {
  Graph *g = l->g;
  const Size past = has_input(l, PAST_KEY) ? extent(input(l, PAST_KEY), 2) : size_of(0);
  Value *keys = op_iota(g, extent(k, 2)), *offset = op_size(g, past), *visible = NULL;
  if (has_input(l, KEY_LENGTHS)) {
    if (has_input(l, PAST_KEY)) INVALID("nonpad_kv_seqlen cannot go with past_key");
    Value *lengths = expect_shape(g, index_input(l, KEY_LENGTHS), SHAPE(extent(q, 0)), "nonpad_kv_seqlen");
    lengths = along_axis(g, lengths, 0, 4);
    visible = is_less(g, keys, lengths);
    offset = with_size(g, SCALAR_SUB, lengths, extent(q, 2));
  }
  const int64_t left = window_size(l, "left_window_size");
  int64_t right = window_size(l, "right_window_size");
  if (attribute_int(l, "is_causal", 0)) right = 0;
  if (right >= 0 && fused && !has_input(l, KEY_LENGTHS)) {
    attention->causal = true;
    attention->causal_offset = size_plus(past, right);
    right = -1;
  }
  Value *own = op_add(g, op_iota_along(g, extent(q, 2), 2, 4), offset);
  if (left >= 0) visible = both(g, visible, is_at_most(g, plus(g, own, (double)-left), keys));
  if (right >= 0) visible = both(g, visible, is_at_most(g, keys, plus(g, own, (double)right)));
  return visible;
}

// What is added to the scores, or NULL. Keys past the end of the mask are hidden.
static Value *score_bias(Lowering *l, DType type, Size keys, Value *visible) {
  Graph *g = l->g;
  Value *zero = op_number(g, type, 0), *bias = NULL;
  if (has_input(l, MASK)) {
    Value *mask = input(l, MASK);
    bias = mask->type == DTYPE_BOOL ? or_else(g, mask, zero, -INFINITY) : op_cast(g, mask, type);
    // Padding a short mask came with opset 24. Before, one column could only mean broadcasting.
    if (mask->shape.rank && (l->opset >= 24 || !size_is(extent(mask, -1), 1))) {
      op_check(g, size_less(extent(mask, -1), size_plus(keys, 1)), "the mask is longer than the keys");
      bias = fit_axis(g, bias, mask->shape.rank - 1, keys, -INFINITY);
    }
  }
  return visible ? or_else(g, visible, bias ? bias : zero, -INFINITY) : bias;
}

static Value *attention_in_stages(Lowering *l, Value *scores, Value *bias, Value *v, float cap) {
  enum { RAW, CAPPED, BIASED, WEIGHTS, STAGES };
  Graph *g = l->g;
  const int64_t shown = attribute_int(l, "qk_matmul_output_mode", RAW);
  if (shown < RAW || shown >= STAGES) INVALID("qk_matmul_output_mode is %" PRId64, shown);
  Value *stages[STAGES] = {scores, scores};
  if (cap > 0) stages[CAPPED] = times(g, op_unary(g, SCALAR_TANH, op_binary_number(g, SCALAR_DIV, scores, cap)), cap);
  stages[BIASED] = sum_of(g, stages[CAPPED], bias);
  Value *sees_any = op_binary_number(g, SCALAR_NE, op_reduce(g, stages[BIASED], REDUCE_MAX, 1u << 3), -INFINITY);
  Value *weights = op_cast(g, op_softmax(g, op_cast(g, stages[BIASED], softmax_type(l, scores)), 3), scores->type);
  stages[WEIGHTS] = or_else(g, sees_any, weights, 0);
  set_output(l, 3, stages[shown]);
  return weighted_values(g, stages[WEIGHTS], v);
}

static void lower_attention(Lowering *l) {
  Graph *g = l->g;
  if (has_input(l, PAST_KEY) != has_input(l, PAST_VALUE)) INVALID("past_key and past_value go together");
  Value *q = heads_input(l, Q, "q_num_heads");
  Value *k = after_past(l, PAST_KEY, heads_input(l, K, "kv_num_heads"));
  Value *v = after_past(l, PAST_VALUE, heads_input(l, V, "kv_num_heads"));
  const float cap = attribute_float(l, "softcap", 0);
  const bool zero_scale = has_attribute(l, "scale") && attribute_float(l, "scale", 0) == 0;
  const bool fused = softmax_type(l, q) == q->type && !wants_output(l, 3);
  AttentionAttributes attention = {.scale = zero_scale ? 0 : attention_scale(l, &q), .soft_cap = cap > 0 ? cap : 0};
  Value *bias = score_bias(l, q->type, extent(k, 2), visible_keys(l, q, k, fused, &attention));
  attention.zero_masked_rows = bias != NULL;
  ignore_attribute(l, "qk_matmul_output_mode");
  Value *y = fused ? op_attention(g, q, k, op_cast(g, v, q->type), bias, attention)
                   : attention_in_stages(l, scaled_scores(g, q, k, attention.scale), bias, v, cap);
  set_output(l, 0, input(l, Q)->shape.rank == 3 ? merge_heads(g, y) : y);
  set_output(l, 1, k);
  set_output_as(l, 2, v, declared_type(l, V));
}

static Value *modified(Lowering *l, const char *attribute, Value *x) {
  Value *result = x;
  if (has_attribute(l, attribute)) inline_graph_attribute(l, attribute, &x, 1, &result, 1);
  return expect_shape(l->g, op_cast(l->g, result, x->type), x->shape, attribute);
}

static void lower_flex_attention(Lowering *l) {
  Graph *g = l->g;
  const DType own = input(l, Q)->type, type = softmax_type(l, to_real(g, input(l, Q)));
  Value *q = op_cast(g, input_of_rank(l, Q, 4), type), *k = op_cast(g, input_of_rank(l, K, 4), type);
  Value *v = op_cast(g, input_of_rank(l, V, 4), type), *y;
  const float scale = attention_scale(l, &q);
  if (has_attribute(l, "score_mod") || has_attribute(l, "prob_mod")) {
    Value *weights = op_softmax(g, modified(l, "score_mod", scaled_scores(g, q, k, scale)), 3);
    y = weighted_values(g, modified(l, "prob_mod", weights), v);
  } else {
    y = op_attention(g, q, k, v, NULL, (AttentionAttributes){.scale = scale});
  }
  set_output(l, 0, op_cast(g, y, own));
}

static void lower_rotary_embedding(Lowering *l) {
  Graph *g = l->g;
  Value *x = heads_input(l, 0, "num_heads"), *tables[2];
  const int64_t given = attribute_int(l, "rotary_embedding_dim", 0);
  const Size pairs = size_div(given > 0 ? size_of(given) : extent(x, 3), size_of(2));
  for (int i = 0; i < 2; ++i) {
    Value *table = input_of_rank(l, 1 + i, has_input(l, 3) ? 2 : 3);
    table = expect_shape(g, table, shape_with(table->shape, table->shape.rank - 1, pairs), "a table of angles");
    tables[i] = has_input(l, 3) ? checking_indices(l, op_take(g, table, input_of_rank(l, 3, 2), 0), 3, 1 + i) : table;
  }
  Value *y = rotate_heads(g, x, tables[0], tables[1], attribute_int(l, "interleaved", 0));
  set_output(l, 0, input(l, 0)->shape.rank == 3 ? merge_heads(g, y) : y);
}

const Operator attention_operators[] = {
    {"Attention", 23, .lower = lower_attention, .note = "Not fused when the scores are an output."},
    {"FlexAttention", 1, .lower = lower_flex_attention, .domain = "ai.onnx.preview"},
    {"RotaryEmbedding", 23, .lower = lower_rotary_embedding},
    {0},
};
