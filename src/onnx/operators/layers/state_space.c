// The operators of linear-attention models, which carry a state of fixed size from one call to the next.
#include "onnx/operators/common/heads.h"

// Each is [B, heads, T, features]; decay and rate may be NULL, and their heads and features may be 1.
typedef struct Tokens {
  Value *queries, *keys, *values, *decay, *rate;
} Tokens;

// The state is [B, H, key features, value features]. Gives the new state, and what the queries read from it.
static void attend_once(Graph *g, const Tokens *all, Size time, Value *state, Value **results) {
  Value *now = op_unsqueeze(g, op_size(g, time), 0);
  Value *key = op_take(g, all->keys, now, 2), *value = op_take(g, all->values, now, 2);
  if (all->decay) state = op_mul(g, state, op_swap_axes(g, op_take(g, all->decay, now, 2), 2, 3));
  if (all->rate) value = op_mul(g, op_take(g, all->rate, now, 2), op_sub(g, value, op_matmul(g, key, state)));
  results[0] = results[2] = op_add(g, state, op_mul(g, op_swap_axes(g, key, 2, 3), value));
  Value *queries = op_take(g, all->queries, now, 2);
  const Size heads = extent(state, 1);
  queries = RESHAPED(g, queries, extent(state, 0), heads, size_div(extent(queries, 1), heads), extent(queries, 3));
  results[1] = op_matmul(g, queries, results[0]);
}

static Tokens read_tokens(Lowering *l) {
  enum { GATED_DELTA, LINEAR, GATED, DELTA };
  Graph *g = l->g;
  const int rule = attribute_choice(l, "update_rule", "gated_delta|linear|gated|delta");
  if (has_input(l, 4) != (rule == GATED || rule == GATED_DELTA)) INVALID("decay goes with the gated rules alone");
  if (has_input(l, 5) != (rule == DELTA || rule == GATED_DELTA)) INVALID("beta goes with the delta rules alone");
  const int64_t query_heads = positive_attribute(l, "q_num_heads", 0),
                key_heads = positive_attribute(l, "kv_num_heads", 0);
  const int64_t heads = attribute_int(l, "v_num_heads", 0) ? positive_attribute(l, "v_num_heads", 0) : key_heads;
  if (query_heads % key_heads || heads % key_heads || (heads != key_heads && query_heads != key_heads))
    INVALID("the numbers of heads do not divide each other");
  const Size repeats = size_of(heads / key_heads);
  Tokens all = {repeat_each(g, split_heads(g, input(l, 0), query_heads), 1, repeats),
                repeat_each(g, split_heads(g, input(l, 1), key_heads), 1, repeats), split_heads(g, input(l, 2), heads),
                NULL, NULL};
  if (has_input(l, 4)) all.decay = op_unary(g, SCALAR_EXP, split_heads(g, input(l, 4), heads));
  if (has_input(l, 5)) all.rate = op_unsqueeze(g, op_swap_axes(g, input_of_rank(l, 5, 3), 1, 2), 3);
  Value **others[] = {&all.keys, &all.values, &all.decay, &all.rate};
  for (int i = 0; i < COUNT_OF(others); ++i) {
    Value *x = *others[i];
    const Size *dims = all.queries->shape.dims;
    if (x) *others[i] = expect_shape(g, x, SHAPE(dims[0], extent(x, 1), dims[2], extent(x, 3)), "an input's heads");
  }
  return all;
}

static void lower_linear_attention(Lowering *l) {
  Graph *g = l->g;
  ignore_attribute(l, "chunk_size");
  Tokens all = read_tokens(l);
  const float scale = attention_scale(l, &all.queries);
  const Size batch = extent(all.queries, 0), steps = extent(all.queries, 2);
  const Shape shape = SHAPE(batch, extent(all.values, 1), extent(all.keys, 3), extent(all.values, 3));
  Value *initial =
      has_input(l, 3) ? expect_shape(g, input(l, 3), shape, "past_state") : filled(g, all.keys->type, &shape, 0);
  LoopBuilder loop = loop_begin(g, steps, false);
  Value *results[3];
  attend_once(loop.body, &all, loop.iteration, loop_carry(&loop, initial, 0), results);
  op_output(loop.body, results, wants_output(l, 2) ? 3 : 2);
  const Node *node = loop_end(&loop);
  Value *read = op_swap_axes(g, node->outputs[1], 0, 1);
  set_output(l, 0, times(g, RESHAPED(g, read, batch, steps, shape_product(&read->shape, 2, 5)), scale));
  const DType state_type = declared_type(l, has_input(l, 3) ? 3 : 0);
  set_output_as(l, 1, node->outputs[0], state_type);
  if (wants_output(l, 2)) set_output_as(l, 2, op_swap_axes(g, node->outputs[2], 0, 1), state_type);
}

static void lower_causal_conv(Lowering *l) {
  Graph *g = l->g;
  Value *x = input_of_rank(l, 0, 3), *w = input_of_rank(l, 1, 3);
  const Size length = extent(x, 2);
  const ConvAttributes conv = {
      .window = {1,
                 {constant_extent(extent(w, 2), "the filter's length")},
                 {1},
                 {positive_attribute(l, "dilation", 1)},
                 {{0}}},
      .groups = constant_extent(extent(w, 0), "the number of channels"),
  };
  const Size history = size_times(size_of(max_i64(conv.window.taps[0] - 1, 0)), conv.window.dilation[0]);
  const Shape state = shape_with(x->shape, 2, history);
  Value *past = has_input(l, 3) ? expect_shape(g, input(l, 3), state, "past_state") : filled(g, x->type, &state, 0);
  Value *joined = op_concat(g, (Value *[]){past, x}, 2, 2), *y = op_conv(g, joined, w, &conv, &length);
  if (has_input(l, 2))
    y = op_add(g, y, along_axis(g, expect_shape(g, input(l, 2), SHAPE(extent(w, 0)), "the bias"), 1, 3));
  if (attribute_choice(l, "activation", "none|silu|swish")) y = op_mul(g, y, op_unary(g, SCALAR_SIGMOID, y));
  set_output(l, 0, y);
  set_output(l, 1, part_of(g, joined, 2, length, history));
}

const Operator state_space_operators[] = {
    {"CausalConvWithState", 27, .lower = lower_causal_conv},
    {"LinearAttention", 27, .lower = lower_linear_attention, .note = "Runs one token at a time."},
    {0},
};
