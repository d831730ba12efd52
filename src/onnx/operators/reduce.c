// Reductions and running totals.
#include <math.h>

#include "onnx/import/importer.h"

typedef enum Statistic { SUM, PRODUCT, MINIMUM, MAXIMUM, MEAN, L1, L2, SUM_SQUARE, LOG_SUM, LOG_SUM_EXP } Statistic;

static Value *sum_over(Graph *g, Value *x, unsigned axes) { return op_reduce(g, x, REDUCE_SUM, axes); }
static Value *as_real(Graph *g, Value *x) { return dtype_is_float(x->type) ? x : op_cast(g, x, DTYPE_F64); }

// What to subtract before exp: the largest value, unless that is not finite.
static Value *finite_or_zero(Graph *g, Value *x) {
  Value *finite = op_binary_number(g, SCALAR_LT, op_unary(g, SCALAR_ABS, x), INFINITY);
  return op_select(g, finite, x, op_number(g, x->type, 0));
}

static Value *log_sum_exp(Graph *g, Value *x, unsigned axes) {
  Value *shift = finite_or_zero(g, op_reduce(g, x, REDUCE_MAX, axes));
  return op_add(g, op_unary(g, SCALAR_LOG, sum_over(g, op_unary(g, SCALAR_EXP, op_sub(g, x, shift)), axes)), shift);
}

static Value *statistic_over(Graph *g, Value *x, Statistic statistic, unsigned axes) {
  switch (statistic) {
  case SUM: return sum_over(g, x, axes);
  case PRODUCT: return op_reduce(g, x, REDUCE_PRODUCT, axes);
  case MINIMUM: return op_reduce(g, x, REDUCE_MIN, axes);
  case MAXIMUM: return op_reduce(g, x, REDUCE_MAX, axes);
  case MEAN: return mean_over(g, x, axes);
  case L1: return sum_over(g, op_unary(g, SCALAR_ABS, x), axes);
  case L2: return op_unary(g, SCALAR_SQRT, statistic_over(g, as_real(g, x), SUM_SQUARE, axes));
  case SUM_SQUARE: return sum_over(g, op_mul(g, x, x), axes);
  case LOG_SUM: return op_unary(g, SCALAR_LOG, sum_over(g, as_real(g, x), axes));
  default: return log_sum_exp(g, as_real(g, x), axes);
  }
}

static void lower_reduce(Lowering *l) {
  Value *x = input(l, 0);
  IntList listed = {0};
  bool empty_means_none = false;
  if (l->opset < (l->variant == SUM ? 13 : 18)) {
    listed = attribute_ints(l, "axes");
  } else {
    if (has_input(l, 1)) listed = fixed_ints(l, 1);
    empty_means_none = attribute_int(l, "noop_with_empty_axes", 0);
  }
  unsigned axes = listed.count || empty_means_none ? 0 : (1u << x->shape.rank) - 1;
  for (int i = 0; i < listed.count; ++i) axes |= 1u << normalize_axis(listed.items[i], x->shape.rank);
  Value *y = statistic_over(l->g, x, (Statistic)l->variant, axes);
  set_output_as(l, 0, attribute_int(l, "keepdims", 1) ? y : drop_axes(l->g, y, axes), declared_type(l, 0));
}

static void lower_arg_reduce(Lowering *l) {
  Value *x = input(l, 0);
  const int axis = attribute_axis(l, "axis", 0, x->shape.rank);
  Value *y = op_arg_reduce(l->g, x, (Reduction)l->variant, axis, attribute_int(l, "select_last_index", 0));
  set_output(l, 0, attribute_int(l, "keepdims", 1) ? y : drop_axes(l->g, y, 1u << axis));
}

static void lower_running_total(Lowering *l) {
  Value *x = input(l, 0);
  const IntList axis = fixed_ints(l, 1);
  if (axis.count != 1) fail(FERRULE_INVALID_MODEL, "the axis has %d elements", axis.count);
  const ScanAttributes scan = {.kind = (Reduction)l->variant,
                               .axis = normalize_axis(axis.items[0], x->shape.rank),
                               .reverse = attribute_int(l, "reverse", 0),
                               .exclusive = attribute_int(l, "exclusive", 0)};
  set_output(l, 0, op_scan(l->g, x, scan));
}

static Value *log_add_exp(Graph *g, Value *a, Value *b) {
  Value *high = op_binary(g, SCALAR_MAX, a, b), *low = op_binary(g, SCALAR_MIN, a, b);
  Value *gap = op_binary_number(g, SCALAR_MIN, op_sub(g, low, finite_or_zero(g, high)), 0);
  return op_add(g, high, op_unary(g, SCALAR_LOG1P, op_unary(g, SCALAR_EXP, gap)));
}

// No one shift suits every prefix, so each round joins each prefix with the one that ends twice as far back.
static void lower_log_cum_sum_exp(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0), *nothing = op_number(g, x->type, -INFINITY);
  const int axis = attribute_axis(l, "axis", 0, x->shape.rank);
  const int64_t longest = min_i64(size_upper_bound(x->shape.dims[axis]), MOST_EXTENT);
  for (int64_t distance = 1; distance < longest; distance *= 2) {
    Size before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    before[axis] = size_of(distance);
    after[axis] = size_of(-distance);
    x = log_add_exp(g, x, op_pad(g, x, before, after, nothing));
  }
  set_output(l, 0, x);
}

#define FIXED_AXES "The axes are fixed at build time."
#define REDUCES(name, statistic)                                                                                       \
  { name, 1, .lower = lower_reduce, .variant = (statistic), .note = FIXED_AXES }

const Operator reduce_operators[] = {
    {"ArgMax", 1, .lower = lower_arg_reduce, .variant = REDUCE_ARGMAX},
    {"ArgMin", 1, .lower = lower_arg_reduce, .variant = REDUCE_ARGMIN},
    {"CumProd", 26, .lower = lower_running_total, .variant = REDUCE_PRODUCT,
     .note = "The axis is fixed at build time."},
    {"CumSum", 11, .lower = lower_running_total, .variant = REDUCE_SUM, .note = "The axis is fixed at build time."},
    {"LogCumSumExp", 29, .lower = lower_log_cum_sum_exp},
    REDUCES("ReduceL1", L1),
    REDUCES("ReduceL2", L2),
    REDUCES("ReduceLogSum", LOG_SUM),
    REDUCES("ReduceLogSumExp", LOG_SUM_EXP),
    REDUCES("ReduceMax", MAXIMUM),
    REDUCES("ReduceMean", MEAN),
    REDUCES("ReduceMin", MINIMUM),
    REDUCES("ReduceProd", PRODUCT),
    REDUCES("ReduceSum", SUM),
    REDUCES("ReduceSumSquare", SUM_SQUARE),
    {0},
};
