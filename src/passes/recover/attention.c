// Recovers attention from softmax(q k' * scale + mask) v, however the scale, the masks and the heads are spelled.
#include "passes/pass.h"

enum { MOST_STEPS = 8 };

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

// Putting a number in place of a score is the same as adding it, if the number is so large that it absorbs the score.
static bool absorbs_scores(Value *fill) {
  double number;
  return uniform_number(fill, &number) && number <= -1e12;
}

static bool may_lead_to_products(Value *value, int way) {
  double factor;
  if (regroups_heads(value)) return true;
  if (match_scaling(value, &factor) == operand(value, way)) return is_usable_factor(factor);
  if (is_map(value, SCALAR_SELECT)) return way > 0 && absorbs_scores(operand(value, 3 - way));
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

static bool match_weights(const Pass *pass, Match *match, Value *weights) {
  if (weights->use_count != 1) return false;
  for (int step = 0; step < MOST_STEPS && weights && !value_is(weights, OP_SOFTMAX); ++step) {
    Value *inner = beneath_nan_guard(weights);
    match->zero_masked_rows |= inner != NULL;
    if (!inner && regroups_heads(weights) && operand(weights, 0)->use_count == 1) inner = operand(weights, 0);
    weights = inner ? inner : beneath_rounding(pass, weights);
  }
  return weights && value_is(weights, OP_SOFTMAX) && weights->node->as.axis == weights->shape.rank - 1 &&
         find_products(match, operand(weights, 0), 0);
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

// Follows the steps forwards, keeping the scores as q k' * scale + mask. Returns the mask, or NULL.
static Value *build_mask(Graph *g, const Match *match, const Shape *heads, double *scale) {
  Value *mask = NULL;
  for (int i = match->step_count - 1; i >= 0; --i) {
    const Node *node = match->steps[i].node;
    const int way = match->steps[i].way;
    double factor;
    if (node->op == OP_VIEW) continue;
    if (match_scaling(node->outputs[0], &factor)) {
      *scale *= factor;
      if (mask) mask = op_binary_number(g, SCALAR_MUL, mask, factor);
      continue;
    }
    Value *inputs[3] = {0};
    for (int j = 0; j < node->input_count; ++j) inputs[j] = j == way ? mask : with_heads(g, node->inputs[j], heads);
    if (!mask) inputs[way] = op_number(g, DTYPE_F32, 0);
    mask = !mask && node_is_map(node, SCALAR_ADD) ? inputs[!way] : op_map(g, node->as.scalar, inputs);
  }
  return mask;
}

static void fuse(Pass *pass, Node *last, const Match *match) {
  Graph *g = rewrite_at(last);
  double scale = 1;
  Value *q = without_factors(g, operand(match->products, 0), &scale, 0);
  Value *k = without_factors(g, operand(match->products, 1), &scale, 0);
  const Shape heads = batch_and_heads(match, q);
  Value *mask = build_mask(g, match, &heads, &scale);
  if (!is_usable_factor(scale)) return;
  k = with_heads(g, op_swap_axes(g, k, k->shape.rank - 2, k->shape.rank - 1), &heads);
  Value *v = with_heads(g, last->inputs[1], &heads), *few_k = distinct_heads(g, k), *few_v = distinct_heads(g, v);
  const bool grouped = size_same(few_k->shape.dims[1], few_v->shape.dims[1]);
  Value *result =
      op_attention(g, with_heads(g, q, &heads), grouped ? few_k : k, grouped ? few_v : v, mask,
                   (AttentionAttributes){.scale = (float)scale, .zero_masked_rows = match->zero_masked_rows});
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
