// Rewrites the elementwise nodes after 8-bit products into the form that their epilogues run best: one multiplication
// and one addition by constants, the residual, and a saturating conversion. The scale of each OP_QUANTIZE is folded
// into the constants before it, so a result that is halfway between two quantised values may round the other way.
#include <math.h>

#include "eval/eval.h"
#include "passes/precision/quantised.h"

enum { MOST_TERMS = 6, MOST_DEPTH = 12 };

typedef struct Summand {
  Value *value; // of any type
  Channels factor;
} Summand;

// The sum of the terms and the shift. All that varies does so along one axis.
typedef struct Linear {
  Arena *arena;
  int axis; // -1 while nothing varies
  Summand terms[MOST_TERMS];
  int count, promised;
  Channels shift;
  Origin origin;
  DType storage; // of what is quantised
} Linear;

static bool is_8_bit_product(const Value *value) { return node_is_8_bit(value->node); }

// ---- Numbers for each channel ----

static Channels uniform(Arena *arena, double number) {
  return (Channels){0, 1, arena_copy(arena, &number, sizeof number)};
}

static Channels combine(Arena *arena, Channels a, ScalarOp op, Channels b) {
  Channels result = a.count > 1 ? a : b;
  result.at = arena_new(arena, double, result.count);
  for (int64_t i = 0; i < result.count; ++i) {
    const double x = channel_at(&a, i), y = channel_at(&b, i);
    result.at[i] = op == SCALAR_MUL ? x * y : op == SCALAR_DIV ? x / y : op == SCALAR_ADD ? x + y : x - y;
  }
  return result;
}

static bool all_within(Channels numbers, double low, double high) {
  for (int64_t i = 0; i < numbers.count; ++i)
    if (!(numbers.at[i] >= low && numbers.at[i] <= high)) return false;
  return true;
}

static bool is_positive(Channels numbers) { return all_within(numbers, 0x1p-60, 0x1p60); }

// True for a moderate constant that varies along the sum's axis at most.
static bool take_constant(Linear *sum, Value *value, Channels *numbers) {
  if (!channels_of(sum->arena, value, numbers) || !all_within(*numbers, -0x1p60, 0x1p60)) return false;
  if (numbers->count > 1 && sum->axis < 0) sum->axis = numbers->axis;
  return numbers->count == 1 || numbers->axis == sum->axis;
}

// The other operand, if the value is `op` of that and such a constant.
static Value *with_constant(Linear *sum, const Value *value, ScalarOp op, Channels *numbers) {
  if (!is_map(value, op)) return NULL;
  if (take_constant(sum, operand(value, 1), numbers)) return operand(value, 0);
  return op != SCALAR_DIV && op != SCALAR_SUB && take_constant(sum, operand(value, 0), numbers) ? operand(value, 1)
                                                                                                : NULL;
}

static Value *constant_like(Graph *g, Channels numbers, const Value *like) {
  float *data = arena_new(g->module->arena, float, numbers.count);
  for (int64_t i = 0; i < numbers.count; ++i) data[i] = (float)numbers.at[i];
  return op_along(g, data, numbers.count, numbers.axis, like->shape.rank);
}

// ---- Collecting a sum ----

// True if the value is made, by maps that only it needs, of an 8-bit product, or of codes where those count.
static bool leads_to_codes(const Value *value, bool dequantized, int depth) {
  if (is_8_bit_product(value) || (dequantized && value_is(value, OP_DEQUANTIZE))) return true;
  if (!value_is(value, OP_MAP) || value->use_count != 1 || depth == MOST_DEPTH) return false;
  for (int i = 0; i < value->node->input_count; ++i)
    if (leads_to_codes(operand(value, i), dequantized, depth + 1)) return true;
  return false;
}

static void absorb(Linear *sum, const Value *value) {
  sum->origin = origin_merge(value->node->graph->module, value->node->origin, sum->origin);
}

static void add_shift(Linear *sum, ScalarOp op, Channels numbers, Channels factor) {
  sum->shift = combine(sum->arena, sum->shift, op, combine(sum->arena, numbers, SCALAR_MUL, factor));
}

static void collect(Linear *sum, Value *value, Channels factor, int depth);

static bool collect_map(Linear *sum, Value *value, Channels factor, int depth) {
  const ScalarOp op = value->node->as.scalar;
  const bool adds = op == SCALAR_ADD || op == SCALAR_SUB;
  if (!adds && op != SCALAR_MUL && op != SCALAR_DIV) return false;
  Channels numbers;
  Value *x = with_constant(sum, value, op, &numbers);
  if (x && adds) {
    if (is_product(x->node) && !is_8_bit_product(x)) return false; // a float kernel starts its sums from the bias
    add_shift(sum, op, numbers, factor);
    collect(sum, x, factor, depth);
  } else if (x && (op == SCALAR_MUL || is_positive(numbers))) {
    collect(sum, x, combine(sum->arena, factor, op, numbers), depth);
  } else if (op == SCALAR_ADD && sum->promised < MOST_TERMS && leads_to_codes(value, true, 0)) {
    ++sum->promised;
    for (int i = 0; i < 2; ++i) collect(sum, operand(value, i), factor, depth);
  } else {
    return false;
  }
  absorb(sum, value);
  return true;
}

// It is cheaper to dequantise again in each reader than to store the dequantised values.
static bool is_scaled_codes(const Value *value) {
  return is_map(value, SCALAR_MUL) && value_is(operand(value, 0), OP_DEQUANTIZE) &&
         value_is(beneath_views(operand(value, 1)), OP_CONSTANT);
}

static void collect(Linear *sum, Value *value, Channels factor, int depth) {
  Channels scale, zero_point;
  if (value_is(value, OP_DEQUANTIZE) && take_constant(sum, operand(value, 1), &scale) &&
      take_constant(sum, operand(value, 2), &zero_point)) {
    factor = combine(sum->arena, factor, SCALAR_MUL, scale);
    add_shift(sum, SCALAR_SUB, zero_point, factor);
    value = operand(value, 0);
  } else if (value_is(value, OP_MAP) && (value->use_count == 1 || is_scaled_codes(value)) && depth < MOST_DEPTH &&
             collect_map(sum, value, factor, depth + 1)) {
    return;
  }
  sum->terms[sum->count++] = (Summand){value, factor};
}

// ---- Writing it ----

static bool same_magnitudes(const Summand *a, const Summand *b) {
  for (int64_t i = 0; i < max_i64(a->factor.count, b->factor.count); ++i) {
    const double x = fabs(channel_at(&a->factor, i)), y = fabs(channel_at(&b->factor, i));
    if (fabs(x - y) > 1e-6 * x) return false;
  }
  return true;
}

// The term's product, with the filters negated whose factor has the other sign than the lead's; or NULL.
static Value *with_signs_of(Graph *g, const Linear *sum, const Summand *term, const Summand *lead) {
  bool same = true;
  for (int64_t i = 0; i < max_i64(term->factor.count, lead->factor.count); ++i)
    same &= (channel_at(&term->factor, i) < 0) == (channel_at(&lead->factor, i) < 0);
  if (same) return term->value;
  Value *filters = operand(term->value, 1);
  HostTensor known;
  if (!value_is(term->value, OP_CONV) || term->value->node->as.conv.transposed || sum->axis > 1 || sum->axis == 0 ||
      !eval_constant(g->module->arena, filters, INT64_MAX, &known))
    return NULL;
  const int64_t count = shape_count(&filters->shape).constant, depth = count / filters->shape.dims[0].constant;
  float *weights = known.data;
  for (int64_t i = 0; i < count; ++i) {
    if ((channel_at(&term->factor, i / depth) < 0) != (channel_at(&lead->factor, i / depth) < 0))
      weights[i] = -weights[i];
    if (term->value->node->arithmetic == ARITHMETIC_I8 && weights[i] > INT8_MAX) return NULL;
  }
  Value *const inputs[] = {operand(term->value, 0), op_constant(g, DTYPE_F32, &filters->shape, weights)};
  Node *negated = node_clone(g, term->value->node, inputs);
  negated->position = term->value->node->position;
  return negated->outputs[0];
}

static Value *scaled(Graph *g, Value *value, Channels factor) {
  value = op_cast(g, value, DTYPE_F32);
  return all_within(factor, 1, 1) ? value : op_mul(g, value, constant_like(g, factor, value));
}

static int64_t depth_of(const Value *product) {
  const Shape *w = &operand(product, 1)->shape;
  if (!value_is(product, OP_CONV)) return size_upper_bound(w->dims[w->rank - 2]);
  return size_upper_bound(size_mul(w->dims[!product->node->as.conv.transposed], shape_product(w, 2, w->rank)));
}

// The latest 8-bit product comes first, since the sum runs in its epilogue. One with the same factors shares its sums.
static Value *write_sum(Graph *g, Linear *sum) {
  Summand *terms = sum->terms, *lead = terms;
  for (Summand *term = terms; term < terms + sum->count; ++term)
    if (is_8_bit_product(term->value) &&
        (!is_8_bit_product(lead->value) || term->value->node->position > lead->value->node->position))
      lead = term;
  Value *result = lead->value;
  for (Summand *term = terms; term < terms + sum->count && result == lead->value; ++term) {
    if (term == lead || !is_8_bit_product(term->value) || !same_magnitudes(lead, term) ||
        depth_of(term->value) + depth_of(result) > MOST_INTEGER_DEPTH)
      continue;
    Value *partner = with_signs_of(g, sum, term, lead);
    if (!partner) continue;
    result = op_add(g, partner, result);
    term->value = NULL;
  }
  result = scaled(g, result, lead->factor);
  if (!all_within(sum->shift, 0, 0)) result = op_add(g, result, constant_like(g, sum->shift, result));
  for (Summand *term = terms; term < terms + sum->count; ++term) {
    if (term == lead || !term->value) continue;
    Value *addend = scaled(g, term->value, term->factor);
    // A second 8-bit product runs in its own kernel, which must store this term.
    if (is_8_bit_product(term->value) && addend != term->value) addend->storage = sum->storage;
    result = op_add(g, result, addend);
  }
  return result;
}

// ---- Quantising ----

// The codes are x * factor + zero_point, clamped to [low, high] before the zero point is added.
typedef struct Quantiser {
  DType type;
  Channels factor, zero_point;
  double low, high;
} Quantiser;

// Moves the quantiser above a map that keeps order. Returns that map's operand, or NULL.
static Value *peel(Linear *sum, Quantiser *quantiser, const Value *value) {
  Channels numbers;
  Value *x = with_constant(sum, value, SCALAR_MUL, &numbers);
  if (x && is_positive(numbers)) {
    quantiser->factor = combine(sum->arena, quantiser->factor, SCALAR_MUL, numbers);
    return x;
  }
  const bool floors = is_map(value, SCALAR_MAX);
  x = with_constant(sum, value, floors ? SCALAR_MAX : SCALAR_MIN, &numbers);
  if (!x || numbers.count > 1 || (numbers.at[0] != 0 && quantiser->factor.count > 1) || quantiser->zero_point.count > 1)
    return NULL;
  const double bound = fmin(fmax(numbers.at[0] * quantiser->factor.at[0], quantiser->low), quantiser->high);
  *(floors ? &quantiser->low : &quantiser->high) = bound;
  return x;
}

static Value *saturate(Graph *g, Value *x, const Quantiser *quantiser) {
  const DTypeInfo *info = dtype_info(quantiser->type);
  const double low = quantiser->low + quantiser->zero_point.at[0], high = quantiser->high + quantiser->zero_point.at[0];
  if (low > info->lowest) x = op_binary_number(g, SCALAR_MAX, x, low);
  if (high < info->highest) x = op_binary_number(g, SCALAR_MIN, x, high);
  if (!dtype_is_float(quantiser->type)) x = op_unary(g, SCALAR_ROUND, x);
  x = op_binary_number(g, SCALAR_MIN, op_binary_number(g, SCALAR_MAX, x, info->lowest), info->highest);
  return op_cast(g, x, quantiser->type);
}

static bool only_rearranges(const Value *view) {
  Value *source = operand(view, 0);
  return source->use_count == 1 && !repeated_axes((Value *)view) &&
         size_same(shape_count(&view->shape), shape_count(&source->shape));
}

// The kernel of a picture's convolution pools its floats.
static bool follows_picture(const Value *value) {
  while (value_is(value, OP_MAP)) value = operand(value, 0);
  return reads_few_channels(value->node);
}

// Where codes are dequantised and multiplied by a gate, moves their scales to the quantiser. Returns the product that
// is left.
static Value *gate_codes(Graph *g, Linear *sum, Quantiser *quantiser, Value *value) {
  for (int i = 0; i < 2 && value->use_count == 1 && is_map(value, SCALAR_MUL); ++i) {
    Value *decoded = operand(value, i), *gate = operand(value, !i);
    if ((!value_is(decoded, OP_DEQUANTIZE) && !is_scaled_codes(decoded)) || value_is(beneath_views(gate), OP_CONSTANT))
      continue;
    Linear own = *sum;
    own.shift = uniform(sum->arena, 0);
    collect(&own, decoded, quantiser->factor, 0);
    if (dtype_bytes(own.terms[0].value->type) != 1 || !all_within(own.shift, 0, 0)) continue;
    quantiser->factor = own.terms[0].factor;
    sum->axis = own.axis;
    absorb(sum, value);
    g->module->origin = sum->origin;
    return op_mul(g, op_cast(g, own.terms[0].value, DTYPE_F32), gate);
  }
  return value;
}

// A SiLU of x is h + h * tanh(h), where h is half of x. After an 8-bit product the half joins its scales, which saves
// an instruction.
static Value *halve_silu(Graph *g, Linear *sum, Value *value) {
  for (int i = 0; i < 2 && value->use_count == 1 && is_map(value, SCALAR_MUL); ++i) {
    Value *x = operand(value, i), *gate = operand(value, !i);
    if (!is_map(gate, SCALAR_SIGMOID) || operand(gate, 0) != x || gate->use_count != 1 || x->use_count != 2 ||
        !value_is(x, OP_MAP) || !leads_to_codes(operand(x, 0), false, 0))
      continue;
    Linear own = {
        .arena = sum->arena, .axis = -1, .promised = 1, .shift = uniform(sum->arena, 0), .storage = x->storage};
    if (!collect_map(&own, x, uniform(sum->arena, 0.5), 0)) continue;
    absorb(sum, value), absorb(sum, gate);
    g->module->origin = own.origin;
    Value *half = write_sum(g, &own);
    g->module->origin = sum->origin;
    return op_add(g, op_mul(g, half, op_unary(g, SCALAR_TANH, half)), half);
  }
  return value;
}

static Value *write_codes(Graph *g, Linear *sum, Value *value, Quantiser quantiser) {
  for (Value *x; value->use_count == 1 && (x = peel(sum, &quantiser, value)); value = x) absorb(sum, value);
  if (value->use_count == 1 && value_is(value, OP_VIEW) && sum->axis < 0 && only_rearranges(value))
    return op_view(g, write_codes(g, sum, operand(value, 0), quantiser), &value->shape, &value->node->as.view);
  if (value->use_count == 1 && is_max_pool(value->node) && sum->axis <= 1 && !dtype_is_float(quantiser.type) &&
      leads_to_codes(operand(value, 0), false, 0) && !follows_picture(operand(value, 0))) {
    Value *codes = write_codes(g, sum, operand(value, 0), quantiser);
    g->module->origin = value->node->origin;
    return op_window(g, codes, &value->node->as.pool, value->shape.dims + 2);
  }
  value = halve_silu(g, sum, gate_codes(g, sum, &quantiser, value));
  sum->shift = quantiser.zero_point;
  collect(sum, value, quantiser.factor, 0);
  g->module->origin = sum->origin;
  return saturate(g, write_sum(g, sum), &quantiser);
}

static void requantise(Pass *pass, Node *node) {
  Linear sum = {
      .arena = pass->scratch, .axis = -1, .promised = 1, .origin = node->origin, .storage = node->inputs[0]->storage};
  Quantiser quantiser = {.type = node->outputs[0]->type, .low = -INFINITY, .high = INFINITY};
  Channels scale;
  const bool integers = quantiser.type == DTYPE_I8 || quantiser.type == DTYPE_U8;
  if ((!integers && (quantiser.type != DTYPE_F8_E4M3FN || !node->as.saturate)) ||
      !take_constant(&sum, node->inputs[1], &scale) || !is_positive(scale) ||
      !take_constant(&sum, node->inputs[2], &quantiser.zero_point))
    return;
  quantiser.factor = combine(sum.arena, uniform(sum.arena, 1), SCALAR_DIV, scale);
  replace_node(pass, node, write_codes(rewrite_at(node), &sum, node->inputs[0], quantiser));
}

// Lets two products share their sums where the result is not quantised, or is also needed as it is.
static void join_products(Pass *pass, Node *add) {
  if (!leads_to_codes(add->inputs[0], false, 0) || !leads_to_codes(add->inputs[1], false, 0)) return;
  Value *old = add->outputs[0];
  Linear sum = {
      .arena = pass->scratch, .axis = -1, .promised = 1, .shift = uniform(pass->scratch, 0), .storage = old->storage};
  if (!collect_map(&sum, old, uniform(sum.arena, 1), 0)) return;
  Graph *g = rewrite_at(add);
  g->module->origin = sum.origin;
  Value *result = write_sum(g, &sum);
  result->storage = old->storage;
  replace_node(pass, add, result);
}

// ---- Reading codes ----

// Gives a reader its own copy of the maps that decode its operand, so that it can load the codes themselves.
static Value *private_decoding(Graph *g, Value *value) {
  if (value_is(value, OP_DEQUANTIZE)) return composite_decompose(g, value->node, value->node->inputs);
  return op_mul(g, private_decoding(g, operand(value, 0)), operand(value, 1));
}

static void privatise_operands(Node *node) {
  if (node_is_8_bit(node)) node_set_input(node, 0, op_cast(rewrite_at(node), operand(node->inputs[0], 0), DTYPE_F32));
  if (node->op != OP_MAP || is_scaled_codes(node->outputs[0])) return;
  for (int i = 0; i < node->input_count; ++i)
    if (value_is(node->inputs[i], OP_DEQUANTIZE) || is_scaled_codes(node->inputs[i]))
      node_set_input(node, i, private_decoding(rewrite_at(node), node->inputs[i]));
}

void shape_requantising(Pass *pass, Graph *graph) {
  bool any = false;
  for_each_node (node, graph) any |= node_is_8_bit(node) || (node->op == OP_QUANTIZE && pass->options->calibrated);
  if (!any) return;
  graph_number_nodes(graph);
  const int first_new = pass->module->node_count;
  for_each_node (node, graph) {
    if (node->op == OP_QUANTIZE) requantise(pass, node);
  }
  for_each_node (node, graph) {
    if (node->id < first_new && node_is_map(node, SCALAR_ADD)) join_products(pass, node);
  }
  for_each_node (node, graph) privatise_operands(node);
}
