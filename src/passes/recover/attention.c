// Recovers attention from softmax(q k' * scale + mask) v, however the scale, a soft cap, the masks and the heads are
// spelled.
#include <math.h>

#include "passes/precision/quantised.h"
#include "passes/recover/mask_terms.h"

enum { MOST_STEPS = 12 };

// One node between the first matmul and the softmax, and which of its inputs is the scores.
typedef struct Step {
  const Node *node;
  int way;
} Step;

typedef struct Match {
  Value *products; // q k'
  int step_count;
  Step steps[MOST_STEPS]; // last first
  bool zero_masked_rows;
  const Node *zeroing; // a Where that puts 0 in place of some weights, or NULL
} Match;

// A reshape of the leading axes alone.
static bool regroups_heads(const Value *value) {
  if (!value_is(value, OP_VIEW)) return false;
  const Shape *to = &value->shape, *from = &operand(value, 0)->shape;
  const Strided *walk = &value->node->as.view;
  return to->rank >= 2 && from->rank >= 2 && size_is(walk->offset, 0) && strided_is_dense(walk, to) &&
         size_same(shape_count(to), shape_count(from)) &&
         size_same(to->dims[to->rank - 1], from->dims[from->rank - 1]) &&
         size_same(to->dims[to->rank - 2], from->dims[from->rank - 2]);
}

static bool is_usable_factor(double factor) { return factor > 0x1p-30 && factor < 0x1p30; }

static bool is_outweighing(Value *fill) {
  double number;
  return uniform_number(fill, &number) && number <= OUTWEIGHING;
}

static bool may_lead_to_products(Value *value, int way) {
  double factor;
  if (regroups_heads(value) || is_map(value, SCALAR_TANH)) return true;
  if (match_scaling(value, &factor) == operand(value, way)) return is_usable_factor(factor);
  if (is_map(value, SCALAR_SELECT)) return way > 0;
  // A Max with a number this low affects only scores that are masked already, so it can be applied to the mask alone.
  if (is_map(value, SCALAR_MAX)) return is_outweighing(operand(value, !way));
  return is_map(value, SCALAR_ADD) || (is_map(value, SCALAR_SUB) && way == 0);
}

static bool find_products(Match *match, Value *scores, int depth) {
  if (scores->use_count != 1) return false;
  if (value_is(scores, OP_MATMUL)) {
    match->products = scores;
    match->step_count = depth;
    return true;
  }
  for (int way = 0; depth < MOST_STEPS && way < scores->node->input_count; ++way) {
    match->steps[depth] = (Step){scores->node, way};
    if (may_lead_to_products(scores, way) && find_products(match, operand(scores, way), depth + 1)) return true;
  }
  return false;
}

// where(isnan(p), 0, p)
static Value *beneath_nan_guard(Value *value) {
  if (!is_map(value, SCALAR_SELECT) || !value_is_uniform(operand(value, 1), 0)) return NULL;
  Value *test = operand(value, 0), *p = operand(value, 2);
  const bool guards = is_map(test, SCALAR_NE) && operand(test, 0) == p && operand(test, 1) == p;
  return guards && test->use_count == 1 && p->use_count == 3 ? p : NULL;
}

// Half-precision models round the weights to their own type, as a kernel in that type does anyway.
static Value *beneath_rounding(const Pass *pass, Value *value) {
  if (!pass->options->for_gpu || pass->options->precision == PRECISION_FP32 || !is_map(value, SCALAR_CAST)) return NULL;
  Value *half = operand(value, 0);
  if ((half->type != DTYPE_F16 && half->type != DTYPE_BF16) || !is_map(half, SCALAR_CAST)) return NULL;
  Value *p = operand(half, 0);
  return p->type == DTYPE_F32 && half->use_count == 1 && p->use_count == 1 ? p : NULL;
}

// A value that is quantised to FP8 and back.
typedef struct Requantised {
  double coding_scale, decoding_scale; // 0 if it is not
} Requantised;

static Value *beneath_quantising(const Pass *pass, Value *value, Requantised *found) {
  Coding coding, decoding;
  if (!pass->options->for_gpu || pass->options->precision == PRECISION_FP32 || !value_is(value, OP_DEQUANTIZE))
    return NULL;
  Value *codes = operand(value, 0);
  if (!value_is(codes, OP_QUANTIZE) || codes->type != DTYPE_F8_E4M3FN || !codes->node->as.saturate ||
      codes->use_count > 1 || !coding_of(codes->node, &coding) || !coding_of(value->node, &decoding) ||
      coding.zero_point != 0 || decoding.zero_point != 0)
    return NULL;
  *found = (Requantised){coding.scale, decoding.scale};
  return operand(codes, 0);
}

// FP8 whose range ends at 1 neither clips the weights nor loses the small ones. It only rounds them, as a kernel does.
static Value *beneath_fp8_rounding(const Pass *pass, Value *value) {
  Requantised how = {0};
  Value *p = beneath_quantising(pass, value, &how);
  const double range = how.coding_scale * dtype_info(DTYPE_F8_E4M3FN)->highest;
  return p && p->use_count == 1 && how.coding_scale == how.decoding_scale && range > 0.99 && range < 2.01 ? p : NULL;
}

// The branch of a Where that is not 0.
static int weights_branch(const Node *select) { return value_is_uniform(select->inputs[1], 0) ? 2 : 1; }

static Value *beneath_zeroing(Match *match, Value *value) {
  if (match->zeroing || !is_map(value, SCALAR_SELECT)) return NULL;
  const int branch = weights_branch(value->node);
  if (!value_is_uniform(operand(value, 3 - branch), 0) || operand(value, branch)->use_count != 1) return NULL;
  match->zeroing = value->node;
  return operand(value, branch);
}

// Zeroing the weights of the keys that were hidden just before the softmax matters only to a query that sees none.
static bool zeroes_hidden_keys(const Match *match) {
  const Node *last = match->step_count ? match->steps[0].node : NULL;
  const int branch = weights_branch(match->zeroing);
  return last && node_is_map(last, SCALAR_SELECT) && last->inputs[0] == match->zeroing->inputs[0] &&
         match->steps[0].way == branch && is_outweighing(last->inputs[3 - branch]);
}

static bool match_weights(const Pass *pass, Match *match, Value *weights) {
  if (weights->use_count != 1) return false;
  for (int step = 0; step < MOST_STEPS && weights && !value_is(weights, OP_SOFTMAX); ++step) {
    Value *inner = beneath_nan_guard(weights);
    if (!inner) inner = beneath_zeroing(match, weights);
    match->zero_masked_rows |= inner != NULL;
    if (!inner && regroups_heads(weights) && operand(weights, 0)->use_count == 1) inner = operand(weights, 0);
    if (!inner) inner = beneath_fp8_rounding(pass, weights);
    weights = inner ? inner : beneath_rounding(pass, weights);
  }
  return weights && value_is(weights, OP_SOFTMAX) && weights->node->as.axis == weights->shape.rank - 1 &&
         find_products(match, operand(weights, 0), 0) && (!match->zeroing || zeroes_hidden_keys(match));
}

// ---- Building ----

// Takes constant factors out of a matmul's operand, from beneath its views too.
static Value *without_factors(Graph *g, Value *value, double *scale, int depth) {
  double factor;
  if (depth == MOST_STEPS) return value;
  Value *inner = match_scaling(value, &factor);
  if (inner && is_usable_factor(factor) && is_usable_factor(*scale * factor)) {
    *scale *= factor;
    return without_factors(g, inner, scale, depth + 1);
  }
  if (!value_is(value, OP_VIEW)) return value;
  inner = without_factors(g, operand(value, 0), scale, depth + 1);
  return inner == operand(value, 0) ? value : op_view(g, inner, &value->shape, &value->node->as.view);
}

// An operand can as well be quantised after its views, and so with fewer heads.
static Value *without_quantising(const Pass *pass, Graph *g, Value *value, Requantised *found) {
  Value *source = beneath_quantising(pass, value, found);
  if (!source) return value;
  double factor = 1;
  source = without_factors(g, source, &factor, 0);
  found->coding_scale /= factor;
  return source;
}

static Value *requantise(Graph *g, Value *value, Requantised how) {
  if (how.coding_scale == 0) return value;
  Value *zero = op_number(g, DTYPE_F8_E4M3FN, 0);
  Value *codes = op_quantize(g, value, op_number(g, DTYPE_F32, how.coding_scale), zero, true);
  return op_dequantize(g, codes, op_number(g, DTYPE_F32, how.decoding_scale), zero);
}

// [B, H]. A model that merges the two for its matmuls shows them apart in its masks, or where it splits the queries.
static Shape batch_and_heads(const Match *match, Value *q) {
  const Shape *shape = &q->shape;
  if (shape->rank < 4 && regroups_heads(q) && value_is(operand(q, 0), OP_VIEW)) shape = &operand(q, 0)->shape;
  for (int i = 0; i < match->step_count; ++i)
    if (shape->rank < 4 && match->steps[i].node->outputs[0]->shape.rank >= 4)
      shape = &match->steps[i].node->outputs[0]->shape;
  if (shape->rank < 3) return SHAPE(size_of(1), size_of(1));
  if (shape->rank == 3 && value_is(q, OP_VIEW) && value_is(operand(q, 0), OP_VIEW) && operand(q, 0)->shape.rank) {
    // The queries are a slice of a packed projection, whose rows hold the heads of one batch entry.
    const Shape *rows = &operand(q, 0)->shape;
    Size heads, batch;
    if (size_divides(rows->dims[rows->rank - 1], shape->dims[2], &heads) && size_divides(shape->dims[0], heads, &batch))
      return SHAPE(batch, heads);
  }
  return SHAPE(shape_product(shape, 0, shape->rank - 3), shape->dims[shape->rank - 3]);
}

static Value *with_heads(Graph *g, Value *x, const Shape *heads) {
  const Size *matrix = x->shape.dims + x->shape.rank - 2;
  return op_reshape(g, x, &SHAPE(heads->dims[0], heads->dims[1], matrix[0], matrix[1]));
}

// If each head of x is repeated for a group of neighbours, returns x without the repeats.
static Value *distinct_heads(Graph *g, Value *x) {
  if (repeated_axes(x) & 1u << 1) return first_along(g, x, 1u << 1);
  if (!regroups_heads(x)) return x;
  Value *grouped = operand(x, 0);
  const Size *dims = grouped->shape.dims;
  if (grouped->shape.rank != 5 || !(repeated_axes(grouped) & 1u << 2) || !size_same(dims[0], x->shape.dims[0]))
    return x;
  return op_squeeze(g, first_along(g, grouped, 1u << 2), 2);
}

// The scores so far: (kept ? factor * f(q k') : 0) + mask, where f is tanh(inner_factor * x) or nothing.
typedef struct Scores {
  double factor, inner_factor; // the second is 0 without a tanh
  Value *mask, *kept;          // NULL for 0 and for true
} Scores;

static void apply_mask(Graph *g, Scores *scores, Step step, const Shape *heads, Value *fill) {
  const Node *node = step.node;
  Value *inputs[3] = {0};
  for (int j = 0; j < node->input_count; ++j)
    inputs[j] = j != step.way  ? with_heads(g, node->inputs[j], heads)
                : scores->mask ? scores->mask
                               : op_number(g, DTYPE_F32, 0);
  if (node_is_map(node, SCALAR_SELECT)) {
    Value *kept = step.way == 1 ? inputs[0] : op_binary_number(g, SCALAR_XOR, inputs[0], 1);
    scores->kept = scores->kept ? op_binary(g, SCALAR_AND, scores->kept, kept) : kept;
    if (fill) inputs[3 - step.way] = fill;
  }
  scores->mask =
      !scores->mask && node_is_map(node, SCALAR_ADD) ? inputs[!step.way] : op_map(g, node->as.scalar, inputs);
}

// Follows the steps forwards. Returns false if they are not of that form.
static bool follow_steps(Graph *g, const Match *match, const Shape *heads, Scores *scores) {
  for (int i = match->step_count - 1; i >= 0; --i) {
    const Node *node = match->steps[i].node;
    double factor;
    if (node->op == OP_VIEW) continue;
    if (match_scaling(node->outputs[0], &factor)) {
      scores->factor *= factor;
      if (scores->mask) scores->mask = op_binary_number(g, SCALAR_MUL, scores->mask, factor);
    } else if (node_is_map(node, SCALAR_TANH)) {
      if (scores->mask || scores->inner_factor != 0) return false;
      *scores = (Scores){.factor = 1, .inner_factor = scores->factor};
    } else {
      apply_mask(g, scores, match->steps[i], heads, !i && match->zeroing ? op_number(g, DTYPE_F32, -INFINITY) : NULL);
    }
  }
  return true;
}

static void fuse(Pass *pass, Node *last, const Match *match) {
  Graph *g = rewrite_at(last);
  Scores scores = {.factor = 1};
  Value *q = without_factors(g, operand(match->products, 0), &scores.factor, 0);
  Value *k = without_factors(g, operand(match->products, 1), &scores.factor, 0);
  Requantised codings[2] = {0};
  q = without_quantising(pass, g, q, &codings[0]);
  k = without_quantising(pass, g, k, &codings[1]);
  const Shape heads = batch_and_heads(match, q);
  if (!follow_steps(g, match, &heads, &scores)) return;
  const bool capped = scores.inner_factor != 0;
  const double scale = capped ? scores.factor * scores.inner_factor : scores.factor;
  if (!is_usable_factor(scale) || !is_usable_factor(scores.factor)) return;
  k = with_heads(g, op_swap_axes(g, k, k->shape.rank - 2, k->shape.rank - 1), &heads);
  Value *v = with_heads(g, last->inputs[1], &heads), *few_k = distinct_heads(g, k), *few_v = distinct_heads(g, v);
  const bool grouped = size_same(few_k->shape.dims[1], few_v->shape.dims[1]);
  const AttentionOperands operands = {.q = requantise(g, with_heads(g, q, &heads), codings[0]),
                                      .k = requantise(g, grouped ? few_k : k, codings[1]),
                                      .v = grouped ? few_v : v,
                                      .mask = scores.mask,
                                      .kept = scores.kept};
  Value *result = op_attention_of(g, &operands,
                                  (AttentionAttributes){.scale = (float)scale,
                                                        .zero_masked_rows = match->zero_masked_rows,
                                                        .soft_cap = capped ? (float)scores.factor : 0});
  result->node->origin = origin_merge(pass->module, match->products->node->origin, last->origin);
  replace_node(pass, last, op_reshape(g, result, &last->outputs[0]->shape));
}

void recover_attention(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    Match match = {0};
    if (node->op == OP_MATMUL && node->outputs[0]->type == DTYPE_F32 &&
        !size_is(shape_count(&node->inputs[0]->shape), 0) && match_weights(pass, &match, node->inputs[0]))
      fuse(pass, node, &match);
    if (node->op == OP_VIEW) merge_view(pass, node);
  }
}
