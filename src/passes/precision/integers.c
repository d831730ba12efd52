// Turns a convolution or matmul of dequantised operands into one of their quantised values, or codes, followed by the
// scales. Quantised constants that are left over become casts, shifts and scales.
#include <math.h>

#include "base/parallel.h"
#include "eval/eval.h"
#include "passes/precision/quantised.h"
#include "passes/precision/source_facts.h"

// ---- Keeping tensors narrow ----

static bool is_8_bit_integer(DType type) { return type == DTYPE_I8 || type == DTYPE_U8; }

static Value *with_coding(Graph *g, Value *codes, const Coding *coding) {
  return op_dequantize(g, codes, op_number(g, DTYPE_F32, coding->scale), op_number(g, codes->type, coding->zero_point));
}

// An int8 whose zero point is -128 is a uint8 whose zero point is 0, and the other way round with 128. Kernels pad
// with 0.
static void move_zero_point(Pass *pass, Node *node) {
  Value *codes = node->outputs[0];
  Coding coding, read;
  if (!coding_of(node, &coding) || coding.zero_point != (codes->type == DTYPE_I8 ? -128 : 128)) return;
  for_each_use (use, codes) {
    if (use->node->op == OP_OUTPUT) continue;
    if (use->node->op != OP_DEQUANTIZE || !coding_of(use->node, &read) || read.zero_point != coding.zero_point) return;
  }
  Graph *g = rewrite_at(node);
  Value *zero = op_number(g, codes->type == DTYPE_I8 ? DTYPE_U8 : DTYPE_I8, 0);
  Value *moved = op_quantize(g, node->inputs[0], node->inputs[1], zero, true);
  zero = moved->node->inputs[2];
  for (Use *use = codes->uses, *next; use; use = next) {
    next = use->next;
    Node *reader = use->node;
    if (reader->op == OP_OUTPUT) continue;
    node_set_input(reader, 0, moved);
    node_set_input(reader, 2, zero);
  }
  Value *shifted = op_binary_number(g, SCALAR_ADD, op_cast(g, moved, DTYPE_F32), coding.zero_point);
  replace_node(pass, node, op_cast(g, shifted, codes->type));
}

// Views and maxima commute with dequantising, so they can work on the codes.
static void sink_dequantize(Pass *pass, Node *node) {
  Node *dequantize = node->inputs[0]->node;
  Coding coding;
  if (dequantize->op != OP_DEQUANTIZE || !coding_of(dequantize, &coding)) return;
  Value *codes = dequantize->inputs[0];
  if (dtype_bytes(codes->type) != 1 || (node->op == OP_WINDOW && !is_8_bit_integer(codes->type))) return;
  Graph *g = rewrite_at(node);
  Value *moved;
  if (node->op == OP_VIEW) {
    moved = op_view(g, codes, &node->outputs[0]->shape, &node->as.view);
  } else if (value_is(codes, OP_QUANTIZE) && codes->use_count == 1 && node->inputs[0]->use_count == 1 &&
             coding_of(codes->node, &(Coding){0})) {
    // Quantising comes after the pool, which a float convolution can then fuse.
    Value *pooled = node_clone(g, node, codes->node->inputs)->outputs[0];
    moved =
        op_quantize(g, pooled, first_along(g, operand(codes, 1), ~0u), first_along(g, operand(codes, 2), ~0u), true);
  } else {
    moved = op_window(g, codes, &node->as.pool, node->outputs[0]->shape.dims + 2);
  }
  replace_node(pass, node, with_coding(g, moved, &coding));
}

static bool undoes_dequantize(const Node *node) {
  const Node *before = node->inputs[0]->node;
  Coding ours, theirs;
  return before->op == OP_DEQUANTIZE && before->inputs[0]->type == node->outputs[0]->type &&
         is_8_bit_integer(node->outputs[0]->type) && coding_of(node, &ours) && coding_of(before, &theirs) &&
         ours.scale == theirs.scale && ours.zero_point == theirs.zero_point;
}

static void keep_narrow(Pass *pass, Graph *graph, const bool *constant, int known) {
  for_each_node (node, graph) {
    if (node->op == OP_QUANTIZE && !constant[node->id] && is_8_bit_integer(node->outputs[0]->type))
      move_zero_point(pass, node);
  }
  for_each_node (node, graph) {
    if (node->id < known && constant[node->id]) continue;
    if (node->op == OP_VIEW || is_max_pool(node))
      sink_dequantize(pass, node);
    else if (node->op == OP_QUANTIZE && undoes_dequantize(node))
      replace_node(pass, node, operand(node->inputs[0], 0));
  }
}

// ---- Matching a product ----

typedef struct Match {
  Node *product;
  Value *codes;
  Coding coding;
  Value *scale, *zero_point; // of rank 0, where they are only known at run time and `coding` has 1 in their place
  int64_t columns, depth;    // of the weights, seen as a matrix
  Value *weights, *scales;   // their codes less their zero points, and a scale for each; without a matmul's repeats
  struct Column *by_column;
  bool has_excess;
} Match;

typedef struct Column {
  float scale, low, high;
  bool several_scales;
  double sum;   // of its codes
  float excess; // what its codes must lose to fit an int8
} Column;

static Value *without_batch(Graph *g, const Node *product, Value *w) {
  return product->op == OP_MATMUL ? first_along(g, w, repeated_axes(w) & ((1u << (w->shape.rank - 2)) - 1)) : w;
}

// What the weights' views would show of another operand of the dequantising.
static Value *viewed_alike(Graph *g, Value *w, int index) {
  if (!value_is(w, OP_VIEW)) return operand(w, index);
  return op_view(g, viewed_alike(g, operand(w, 0), index), &w->shape, &w->node->as.view);
}

static int column_axis_of(const Match *m) { return weights_column_axis(m->product, m->weights->shape.rank); }

enum { BAND_COLUMNS = 32 };

// Returns [columns][depth] of a band of the weights' columns, which lies within one of any stacked groups.
static const float *read_band(Memory *memory, const Match *m, Value *value, int64_t first, int64_t count) {
  const int axis = column_axis_of(m), rank = value->shape.rank;
  Tensor band = {.rank = rank};
  for (int i = 0; i < rank; ++i) band.dims[i] = i == axis ? count : value->shape.dims[i].constant;
  const int64_t groups = weights_stacked_groups(m->product), across = m->columns / groups;
  band.dims[0] /= groups;
  WeightPart part = {0};
  part.start[0] = first / across * band.dims[0];
  part.start[axis] = first % across;
  const int outer = axis ? axis - 1 : 0; // only a matrix's axes of extent 1 are before it
  band = tensor_swap_axes(band, axis, outer);
  band = tensor_swap_axes(tensor_new(memory, DTYPE_F32, &band), axis, outer);
  weight_read(memory, value, WEIGHT_VALUES, &part, &band);
  return (const float *)band.data;
}

static void survey_band(void *argument, int64_t band) {
  const Match *m = argument;
  Arena *arena = arena_open();
  Memory *memory = memory_create(arena);
  const int64_t groups = weights_stacked_groups(m->product), across = m->columns / groups;
  const int64_t within = band / groups * BAND_COLUMNS, count = min_i64(BAND_COLUMNS, across - within);
  const int64_t first = band % groups * across + within;
  const float *codes = read_band(memory, m, m->weights, first, count);
  const float *scales = read_band(memory, m, m->scales, first, count);
  for (int64_t i = 0; i < count; ++i, codes += m->depth, scales += m->depth) {
    Column column = {.scale = scales[0]};
    for (int64_t k = 0; k < m->depth; ++k) {
      column.several_scales |= scales[k] != scales[0];
      column.low = codes[k] < column.low ? codes[k] : column.low;
      column.high = codes[k] > column.high ? codes[k] : column.high;
      column.sum += codes[k];
    }
    m->by_column[first + i] = column;
  }
  arena_close(arena);
}

static bool is_transposed(const Node *product) { return product->op == OP_CONV && product->as.conv.transposed; }

static const char *fit_columns(Arena *arena, Match *m, bool integers) {
  m->by_column = arena_new(arena, Column, m->columns);
  const int64_t groups = weights_stacked_groups(m->product);
  parallel_for(groups * ceil_div(m->columns / groups, BAND_COLUMNS), survey_band, m);
  for (Column *column = m->by_column; column < m->by_column + m->columns; ++column) {
    if (column->several_scales) return "its weights have several scales within one sum";
    if (!integers || (column->low >= INT8_MIN && column->high <= INT8_MAX)) continue;
    if (column->high - column->low > UINT8_MAX) return "its weights span more than 8 bits within one sum";
    if (m->product->op == OP_CONV && m->product->as.conv.groups != 1) return "its grouped weights do not fit an int8";
    if (is_transposed(m->product)) return "its transposed weights do not fit an int8";
    column->excess = column->high > INT8_MAX ? column->high - INT8_MAX : column->low - INT8_MIN;
    m->has_excess = true;
  }
  return NULL;
}

// Computes now what depends on constants alone in some other way than a weight does. False if it does not.
static bool as_weight(Graph *g, Value **value) {
  HostTensor tensor;
  if (value_is_weight(*value)) return true;
  if (!eval_constant(g->module->arena, *value, INT64_MAX, &tensor)) return false;
  *value = op_constant(g, tensor.type, &(*value)->shape, tensor.data);
  return true;
}

static const char *match_weights(Arena *arena, Match *m) {
  Graph *g = rewrite_at(m->product);
  Value *w = without_batch(g, m->product, m->product->inputs[1]), *dequantized = beneath_views(w);
  if (!value_is(dequantized, OP_DEQUANTIZE)) return "its weights are not quantised";
  const DType type = operand(dequantized, 0)->type;
  const bool integers = m->codes->type != DTYPE_F8_E4M3FN;
  if (integers ? !dtype_is_integer(type) : type != DTYPE_F8_E4M3FN || !value_is_uniform(operand(dequantized, 2), 0))
    return "no tensor core multiplies the types of its two operands";
  const int rank = w->shape.rank;
  if (!shape_is_constant(&w->shape) || size_is(shape_count(&w->shape), 0) ||
      (m->product->op != OP_CONV && !size_is(shape_product(&w->shape, 0, rank - 2), 1)))
    return "its second operand is not a constant matrix";
  Value *zero_points = viewed_alike(g, w, 2);
  m->weights = op_cast(g, viewed_alike(g, w, 0), DTYPE_F32);
  if (!value_is_uniform(zero_points, 0)) m->weights = op_sub(g, m->weights, op_cast(g, zero_points, DTYPE_F32));
  m->scales = viewed_alike(g, w, 1);
  if (!as_weight(g, &m->weights) || !as_weight(g, &m->scales)) return "its second operand is not a constant matrix";
  m->columns = w->shape.dims[column_axis_of(m)].constant * weights_stacked_groups(m->product);
  m->depth = shape_count(&w->shape).constant / m->columns;
  if (integers && m->depth > MOST_INTEGER_DEPTH) return "its sums could overflow 32 bits";
  return fit_columns(arena, m, integers);
}

static bool match_parameter(const Match *m, Value *parameter, double *number, Value **unknown) {
  if (uniform_number(parameter, number)) return true;
  Graph *g = rewrite_at(m->product);
  Value *distinct = first_along(g, parameter, repeated_axes(parameter));
  if (!size_is(shape_count(&distinct->shape), 1)) return false;
  *number = 1;
  *unknown = op_reshape(g, distinct, &(Shape){0});
  return true;
}

// Returns why the product must run in floats, or NULL.
static const char *match(Arena *arena, Match *m) {
  const Node *dequantize = m->product->inputs[0]->node;
  if (dequantize->op != OP_DEQUANTIZE) return "its input is not quantised";
  const char *unfit = product_unfit_for_8_bits(m->product, true);
  if (unfit) return unfit;
  m->codes = dequantize->inputs[0];
  if (!is_8_bit_integer(m->codes->type) && m->codes->type != DTYPE_F8_E4M3FN)
    return "no tensor core multiplies its input's type";
  if (!match_parameter(m, dequantize->inputs[1], &m->coding.scale, &m->scale) ||
      !match_parameter(m, dequantize->inputs[2], &m->coding.zero_point, &m->zero_point))
    return "its input has several scales or zero points";
  if (m->codes->type == DTYPE_F8_E4M3FN && m->coding.zero_point != 0) return "its FP8 input has a zero point";
  // Each result of a transposed convolution sums a different set of taps, so no single bias can remove the zero point.
  if (is_transposed(m->product) && m->coding.zero_point != 0) return "it is transposed, and its input has a zero point";
  return match_weights(arena, m);
}

// ---- Rewriting it ----

// Padding stands for the real number 0, whose code is the zero point.
static Value *padded_codes(Graph *g, const Match *m, ConvAttributes *conv) {
  const Shape *x = &m->codes->shape, *y = &m->product->outputs[0]->shape;
  Window *window = &conv->window;
  Size before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
  bool pads = false;
  for (int i = 0; i < window->rank; ++i) {
    const Size reach = size_plus(size_times(size_plus(y->dims[i + 2], -1), window->stride[i]),
                                 (window->taps[i] - 1) * window->dilation[i] + 1);
    before[i + 2] = window->before[i];
    after[i + 2] = size_max(size_sub(size_sub(reach, window->before[i]), x->dims[i + 2]), size_of(0));
    pads |= !size_is(before[i + 2], 0) || !size_is(after[i + 2], 0);
    window->before[i] = size_of(0);
  }
  if (!pads) return m->codes;
  return op_pad(g, m->codes, before, after,
                m->zero_point ? m->zero_point : op_number(g, m->codes->type, m->coding.zero_point));
}

static Value *multiply(Graph *g, const Match *m, Value *codes, const ConvAttributes *conv, Value *weights) {
  Value *x = op_cast(g, codes, DTYPE_F32);
  Value *y = conv ? op_conv(g, x, weights, conv, m->product->outputs[0]->shape.dims + 2) : op_matmul(g, x, weights);
  y->node->arithmetic = codes->type == DTYPE_F8_E4M3FN ? ARITHMETIC_F8 : ARITHMETIC_I8;
  return y;
}

static void rewrite(Pass *pass, const Match *m) {
  Graph *g = rewrite_at(m->product);
  Arena *arena = g->module->arena;
  const int rank = m->product->outputs[0]->shape.rank, axis = product_column_axis(m->product);
  ConvAttributes *conv =
      m->product->op == OP_CONV ? arena_copy(pass->scratch, &m->product->as.conv, sizeof *conv) : NULL;
  Value *codes = conv && m->coding.zero_point != 0 ? padded_codes(g, m, conv) : m->codes;

  float *scale = arena_new(arena, float, m->columns), *shift = arena_new(arena, float, m->columns);
  float *excess = arena_new(arena, float, m->columns), *lost = arena_new(arena, float, m->columns);
  for (int64_t i = 0; i < m->columns; ++i) {
    const Column *column = &m->by_column[i];
    const double both = m->coding.scale * column->scale;
    scale[i] = (float)both;
    lost[i] = column->excess;
    excess[i] = (float)(both * column->excess);
    shift[i] = (float)(-both * column->sum * m->coding.zero_point);
  }
  Value *weights = m->weights;
  if (m->has_excess)
    weights = op_sub(g, weights, op_along(g, lost, m->columns, column_axis_of(m), weights->shape.rank));
  Value *y = multiply(g, m, codes, conv, weights);
  y = op_mul(g, y, op_along(g, scale, m->columns, axis, rank));
  if (m->coding.zero_point != 0) {
    Value *shifts = op_along(g, shift, m->columns, axis, rank);
    y = op_add(g, y, m->zero_point ? op_mul(g, shifts, op_cast(g, m->zero_point, DTYPE_F32)) : shifts);
  }
  if (m->has_excess) {
    Shape one_column = m->weights->shape;
    one_column.dims[conv ? 0 : one_column.rank - 1] = size_of(1);
    Value *sums = multiply(g, m, codes, conv, op_broadcast(g, op_number(g, DTYPE_F32, 1), &one_column));
    y = op_add(g, y, op_mul(g, sums, op_along(g, excess, m->columns, axis, rank)));
  }
  replace_node(pass, m->product, m->scale ? op_mul(g, y, m->scale) : y);
}

static void visit_product(Pass *pass, Node *product) {
  const PassOptions *options = pass->options;
  const PrecisionPin *pin = source_facts_of_node(pass->survey, product).pin;
  Arena *arena = arena_open();
  Match m = {.product = product};
  const char *reason =
      dtype_is_float(product->outputs[0]->type) ? match(arena, &m) : "its integer sums must stay exact";
  if (!reason && options->for_gpu && (pin || options->precision == PRECISION_FP32))
    reason = pin ? "its precision is pinned" : "the precision is fp32";
  if (!reason && options->for_gpu &&
      !(options->abilities & (dtype_is_float(m.codes->type) ? ABILITY_FP8 : ABILITY_INT8)))
    reason = options->abilities & ABILITY_INT8 ? "FP8 kernels need sm_89 or later"
                                               : "no tactic that the build may use has 8-bit kernels";
  if (options->products) {
    const Value *w = product->inputs[1];
    const Size depth =
        product->op == OP_CONV ? shape_product(&w->shape, 1, w->shape.rank) : w->shape.dims[w->shape.rank - 2];
    const Value *each =
        product->op == OP_CONV && product->as.conv.transposed ? product->inputs[0] : product->outputs[0];
    vec_push(pass->module->arena, options->products,
             (ProductOutcome){product->origin, reason ? DTYPE_NONE : m.codes->type, reason,
                              size_mul(shape_count(&each->shape), depth)});
  }
  if (!reason && options->for_gpu) rewrite(pass, &m);
  arena_close(arena);
}

// ---- The rest ----

// The codes of an operand that is dequantised from FP8 with one scale, which multiplies `*scale`; or NULL.
static Value *fp8_codes(const Pass *pass, Value *value, double *scale) {
  Coding coding;
  if (!pass->options->for_gpu && value_is(value, OP_VIEW)) value = operand(value, 0); // as keep_narrow would
  if (!value_is(value, OP_DEQUANTIZE) || operand(value, 0)->type != DTYPE_F8_E4M3FN ||
      !coding_of(value->node, &coding) || coding.zero_point != 0)
    return NULL;
  *scale *= coding.scale;
  return operand(value, 0);
}

// Queries and keys become casts of their codes, which a tactic can multiply as they are. The values stay wide.
static void visit_attention(Pass *pass, Node *node) {
  const PassOptions *options = pass->options;
  double scale = node->as.attention.scale;
  Value *codes[] = {fp8_codes(pass, node->inputs[0], &scale), fp8_codes(pass, node->inputs[1], &scale)};
  const char *reason = NULL;
  if (!codes[0] || !codes[1] || !isnormal((float)scale))
    reason = "its queries and keys are not both in FP8";
  else if (options->for_gpu && source_facts_of_node(pass->survey, node).pin)
    reason = "its precision is pinned";
  else if (options->for_gpu && options->precision == PRECISION_FP32)
    reason = "the precision is fp32";
  else if (options->for_gpu && !(options->abilities & ABILITY_FP8_ATTENTION))
    reason = "FP8 attention needs the Hopper tier";
  const Shape *q = &node->inputs[0]->shape, *v = &node->inputs[2]->shape;
  const Size scores = size_mul(shape_product(q, 0, 3), v->dims[2]);
  if (options->products)
    vec_push(pass->module->arena, options->products,
             (ProductOutcome){node->origin, reason ? DTYPE_NONE : DTYPE_F8_E4M3FN, reason,
                              size_mul(scores, size_add(q->dims[3], v->dims[3]))});
  if (reason || !options->for_gpu) return;
  for (int i = 0; i < 2; ++i) node_set_input(node, i, op_cast(rewrite_at(node), codes[i], DTYPE_F32));
  node->as.attention.scale = (float)scale;
}

// By node id.
static bool *find_constants(Pass *pass, const Graph *graph) {
  bool *constant = arena_new(pass->scratch, bool, pass->module->node_count);
  for_each_node (node, graph) {
    constant[node->id] = node->op == OP_CONSTANT || (node->input_count && node->output_count == 1 && !node->bodies[0]);
    for (int i = 0; i < node->input_count; ++i) constant[node->id] &= constant[node->inputs[i]->node->id];
  }
  return constant;
}

// Constant folding leaves quantisation alone, so that it is still there to be matched above.
static void expand_constants(Pass *pass, Graph *graph) {
  const bool *constant = find_constants(pass, graph);
  for_each_node (node, graph) {
    if (is_coding(node) && constant[node->id]) composite_expand(node);
  }
}

// A scale that is the same along its axis is one number.
static void unify_parameters(Node *node) {
  for (int i = 1; i < 3; ++i) {
    Channels numbers;
    if (value_uniform_element(node->inputs[i]) || !channels_of(node->graph->module->arena, node->inputs[i], &numbers) ||
        numbers.count != 1)
      continue;
    Graph *g = rewrite_at(node);
    node_set_input(node, i,
                   op_broadcast(g, op_number(g, node->inputs[i]->type, numbers.at[0]), &node->inputs[i]->shape));
  }
}

void multiply_codes(Pass *pass, Graph *graph) {
  bool any = pass->options->calibrated;
  if (pass->options->for_gpu && pass->options->precision != PRECISION_FP32) dequantize_integer_products(pass, graph);
  for_each_node (node, graph) {
    if (is_coding(node)) unify_parameters(node);
    any |= is_coding(node);
  }
  if (!any) return;
  if (pass->options->for_gpu) keep_narrow(pass, graph, find_constants(pass, graph), pass->module->node_count);
  for_each_node (node, graph) {
    if (is_product(node)) visit_product(pass, node);
    if (node->op == OP_ATTENTION) visit_attention(pass, node);
  }
  expand_constants(pass, graph);
}
