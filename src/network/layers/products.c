// Matrix products, and the layers of transformers.
#include <math.h>

#include "network/emitter.h"

enum { AS_IT_IS, TRANSPOSE, VECTOR };

static Name swapped(Emitter *e, Name x, int rank) { return axis_moved(e, x, rank, rank - 1, rank - 2); }

// A vector becomes a row on the left, and a column on the right.
static Name factor(Emitter *e, int side, int64_t op, DType type, int *rank) {
  const Operand x = operand_at(e, side);
  if (x.rank - e->lead < (op == VECTOR ? 1 : 2)) REFUSE("input %d has too few axes", side);
  const bool is_shared = e->lead && x.dims[0] == 1 && side; // so that weights are a plain matrix
  const Name y = converted(e, is_shared ? parameter_at(e, side) : x, type);
  *rank = x.rank + (op == VECTOR);
  if (op == VECTOR) return NODE(e, "Unsqueeze", y, INTS(e, side ? -1 : -2));
  return op == TRANSPOSE ? swapped(e, y, x.rank - is_shared) : y;
}

static void emit_matrix_multiply(Emitter *e) {
  const int64_t left_op = integer_of(e, "op0"), right_op = integer_of(e, "op1");
  const DType type = common_type(operand_at(e, 0).type, operand_at(e, 1).type);
  int left_rank, right_rank;
  const Name left = factor(e, 0, left_op, type, &left_rank), right = factor(e, 1, right_op, type, &right_rank);
  if (e->lead && left_rank != right_rank) REFUSE("its matrices have %d and %d axes", left_rank - 1, right_rank - 1);
  List added = {0};
  if (left_op == VECTOR) list_add(&added, -2);
  if (right_op == VECTOR) list_add(&added, -1);
  const Name y = NODE(e, "MatMul", left, right);
  set_result(e, 0, added.count ? NODE(e, "Squeeze", y, constant_list(e, added)) : y);
}

static void emit_einsum(Emitter *e) {
  const int count = e->layer->inputs.count;
  DType type = operand_at(e, 0).type;
  for (int i = 1; i < count; ++i) type = common_type(type, operand_at(e, i).type);
  Name *inputs = arena_new(e->arena, Name, count);
  for (int i = 0; i < count; ++i) inputs[i] = converted(e, operand_at(e, i), type);
  set_result(e, 0, with_text(e, add_node(e, "Einsum", inputs, count), "equation", text_of(e, "equation")));
}

// ---- Attention ----

enum { QUERY, KEY, VALUE, MASK, PROBABILITY_SCALE };
enum { NOT_CAUSAL, UPPER_LEFT, LOWER_RIGHT };

// [queries, keys]. From the lower right, the last query sees the last key.
static Name causal_mask(Emitter *e, Name query, Name key, int64_t kind) {
  const Name queries = extent_at(e, query, 2), keys = extent_at(e, key, 2);
  Name last_seen = NODE(e, "Unsqueeze", counting_to(e, queries), INTS(e, 1));
  if (kind == LOWER_RIGHT) last_seen = NODE(e, "Add", last_seen, NODE(e, "Sub", keys, queries));
  return NODE(e, "LessOrEqual", counting_to(e, keys), last_seen);
}

// Keys or values, repeated for the query heads that share them.
static Name for_each_head(Emitter *e, Name x, Name query) {
  const Name heads = extent_at(e, query, 1), sharing = NODE(e, "Div", heads, extent_at(e, x, 1));
  return with_int(e, NODE(e, "Gather", x, NODE(e, "Div", counting_to(e, heads), sharing)), "axis", 1);
}

// For what ONNX's Attention lacks: no softmax, or quantised probabilities.
static Name attention_in_parts(Emitter *e, const Name *inputs, DType type, bool mask_is_bool) {
  const bool normalises = integer_of(e, "norm_op");
  Name y = NODE(e, "MatMul", inputs[QUERY], swapped(e, for_each_head(e, inputs[KEY], inputs[QUERY]), 4));
  if (inputs[MASK] && mask_is_bool)
    y = NODE(e, "Where", inputs[MASK], y, constant_number(e, type, normalises ? -INFINITY : 0));
  if (inputs[MASK] && !mask_is_bool) y = NODE(e, "Add", y, inputs[MASK]);
  if (normalises) y = NODE(e, "Softmax", y);
  if (has_operand(e, PROBABILITY_SCALE)) {
    const Name scale = converted(e, operand_at(e, PROBABILITY_SCALE), type);
    y = with_int(e, NODE(e, "QuantizeLinear", y, scale), "output_dtype",
                 integer_of(e, "normalization_quantize_to_type"));
    y = NODE(e, "DequantizeLinear", y, scale);
  }
  return NODE(e, "MatMul", y, for_each_head(e, inputs[VALUE], inputs[QUERY]));
}

// The scores are not scaled: that is left to the caller.
static void emit_attention(Emitter *e) {
  const Operand query = operand_at(e, QUERY);
  if (query.rank != 4) REFUSE("its query must be [batch, heads, length, width]");
  const int64_t causal = integer_of(e, "causal_kind");
  if (causal && has_operand(e, MASK)) REFUSE("it is causal, and so cannot have a mask too");
  const bool mask_is_bool = !has_operand(e, MASK) || operand_at(e, MASK).type == DTYPE_BOOL;
  const bool whole = integer_of(e, "norm_op") && !has_operand(e, PROBABILITY_SCALE);
  Name inputs[MASK + 1] = {0};
  for (int i = QUERY; i <= MASK && has_operand(e, i); ++i)
    inputs[i] = converted(e, operand_at(e, i), i == MASK && mask_is_bool ? DTYPE_BOOL : query.type);
  if (causal == LOWER_RIGHT || (causal && !whole)) inputs[MASK] = causal_mask(e, inputs[QUERY], inputs[KEY], causal);
  if (!whole) {
    set_result(e, 0, attention_in_parts(e, inputs, query.type, mask_is_bool));
    return;
  }
  const Name y = with_float(e, add_node(e, "Attention", inputs, COUNT_OF(inputs)), "scale", 1);
  set_result(e, 0, with_int(e, y, "is_causal", causal == UPPER_LEFT));
}

static void emit_rotary_embedding(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const Name cosines = converted(e, operand_at(e, 1), x.type), sines = converted(e, operand_at(e, 2), x.type);
  const Name y = NODE(e, "RotaryEmbedding", x.name, cosines, sines,
                      has_operand(e, 3) ? converted(e, operand_at(e, 3), DTYPE_I64) : NULL);
  with_int(e, y, "interleaved", integer_of(e, "interleaved"));
  set_result(e, 0, with_int(e, y, "rotary_embedding_dim", integer_of(e, "rotary_embedding_dim")));
}

static void emit_kv_cache_update(Emitter *e) {
  const Operand cache = operand_at(e, 0);
  const Name update = converted(e, operand_at(e, 1), cache.type);
  set_result(e, 0, NODE(e, "TensorScatter", cache.name, update, converted(e, operand_at(e, 2), DTYPE_I64)));
}

// ---- Mixtures of experts ----

enum { STATES, CHOICES, SHARES, GATE, UP, DOWN, BIASES = 3 }; // the inputs; a matrix's bias is BIASES after it

// [experts, tokens, features], from that or from [tokens, features].
static Name through_experts(Emitter *e, Name x, int matrix, DType type) {
  const Name y = NODE(e, "MatMul", x, converted(e, operand_at(e, matrix), type));
  if (!has_operand(e, matrix + BIASES)) return y;
  const Name bias = converted(e, operand_at(e, matrix + BIASES), type);
  return NODE(e, "Add", y, NODE(e, "Unsqueeze", bias, INTS(e, 1)));
}

static Name gated(Emitter *e, Name gate, Name up, DType type) {
  const double limit = real_of(e, "swiglu_param_limit");
  if (isfinite(limit)) {
    const Name high = constant_number(e, type, limit);
    gate = NODE(e, "Min", gate, high);
    up = NODE(e, "Clip", up, constant_number(e, type, -limit), high);
  }
  if (integer_of(e, "activation_type")) {
    const Name steep = NODE(e, "Mul", gate, constant_number(e, type, real_of(e, "swiglu_param_alpha")));
    gate = NODE(e, "Mul", gate, NODE(e, "Sigmoid", steep));
  }
  return NODE(e, "Mul", gate, NODE(e, "Add", up, constant_number(e, type, real_of(e, "swiglu_param_beta"))));
}

// Every expert sees every token, and each token then takes the results of those that it chose.
static void emit_moe(Emitter *e) {
  const Operand x = operand_at(e, STATES);
  if (x.rank != 3) REFUSE("its hidden states must be [batch, length, width]");
  const Name tokens = with_int(e, NODE(e, "Flatten", x.name), "axis", 2),
             gate = through_experts(e, tokens, GATE, x.type);
  const Name all = through_experts(e, gated(e, gate, through_experts(e, tokens, UP, x.type), x.type), DOWN, x.type);
  Name choices = with_int(e, NODE(e, "Flatten", converted(e, operand_at(e, CHOICES), DTYPE_I64)), "axis", 2);
  choices = NODE(e, "Unsqueeze", choices, INTS(e, 2));
  const Name chosen = with_int(e, NODE(e, "GatherND", transposed(e, all, LIST_OF(1, 0, 2)), choices), "batch_dims", 1);
  const Name shares = reshaped(e, converted(e, operand_at(e, SHARES), x.type), NODE(e, "Shape", choices));
  const Name y = reduced(e, "ReduceSum", NODE(e, "Mul", chosen, shares), LIST_OF(1), false);
  set_result(e, 0, reshaped(e, y, NODE(e, "Shape", x.name)));
}

// ---- The table ----

#define MATRIX_OPERATIONS "none|transpose|vector"
static const Property matrix_multiply[] = {{"op0", FERRULE_INTEGER, .choices = MATRIX_OPERATIONS},
                                           {"op1", FERRULE_INTEGER, .choices = MATRIX_OPERATIONS},
                                           {0}};
static const Property einsum[] = {{"equation", .kind = FERRULE_TEXT}, {0}};
static const Property attention[] = {
    {"norm_op", FERRULE_INTEGER, 1, .choices = "none|softmax"},
    {"causal_kind", FERRULE_INTEGER, .choices = "none|upper_left|lower_right"},
    {"decomposable", .kind = FERRULE_INTEGER}, // it always may be
    {"normalization_quantize_to_type", FERRULE_INTEGER, DTYPE_F8_E4M3FN, .is_type = true},
    {0}};
static const Property rotary_embedding[] = {
    {"interleaved", .kind = FERRULE_INTEGER}, {"rotary_embedding_dim", .kind = FERRULE_INTEGER}, {0}};
static const Property kv_cache_update[] = {{"cache_mode", FERRULE_INTEGER, .choices = "linear"}, {0}};
static const Property moe[] = {{"activation_type", FERRULE_INTEGER, .choices = "none|silu"},
                               {"swiglu_param_limit", .kind = FERRULE_REAL, INFINITY},
                               {"swiglu_param_alpha", .kind = FERRULE_REAL, 1},
                               {"swiglu_param_beta", .kind = FERRULE_REAL},
                               {0}};

const LayerKind product_kinds[] = {
    {"matrix_multiply", "Matrix Multiply", .emit = emit_matrix_multiply, 2, 2, 1, matrix_multiply, true},
    {"einsum", "Einsum", .emit = emit_einsum, 1, MOST_INPUTS, 1, einsum},
    {"attention", "Attention", .emit = emit_attention, 3, 5, 1, attention},
    {"rotary_embedding", "RotaryEmbedding", .emit = emit_rotary_embedding, 3, 4, 1, rotary_embedding},
    {"kv_cache_update", "KVCacheUpdate", .emit = emit_kv_cache_update, 3, 3, 1, kv_cache_update},
    {"moe", "MoE", .emit = emit_moe, 3, 9, 1, moe},
    {0},
};
