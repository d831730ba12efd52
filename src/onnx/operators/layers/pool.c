// Pooling.
#include "onnx/operators/common/quantisation.h"

static Sliding read_pool(Lowering *l, const Value *x) {
  const int rank = x->shape.rank - 2;
  int64_t taps[MAX_RANK] = {0};
  if (!has_attribute(l, "kernel_shape")) fail(FERRULE_INVALID_MODEL, "attribute 'kernel_shape' is missing");
  if (rank > 0) attribute_int_array(l, "kernel_shape", rank, 0, taps);
  return read_sliding(l, rank, x->shape.dims + 2, taps, attribute_int(l, "ceil_mode", 0));
}

static Value *pool(Graph *g, Value *x, Reduction kind, const Sliding *sliding) {
  return op_window(g, x, &(PoolAttributes){kind, sliding->window}, sliding->extents);
}

// Where each window starts on a spatial axis, counted from `origin`, along `place` of a tensor of rank `rank`.
static Value *window_starts(Graph *g, const Sliding *sliding, int axis, Size origin, int place, int rank) {
  Value *steps = op_iota_along(g, sliding->extents[axis], place, rank);
  steps = op_mul(g, steps, op_integer(g, DTYPE_I64, sliding->window.stride[axis]));
  return op_sub(g, steps, op_size(g, size_add(sliding->window.before[axis], origin)));
}

// The number of taps that lie at or after `low` and before `high`, for each window along a spatial axis.
static Value *taps_within(Graph *g, const Sliding *sliding, int axis, Size low, Size high) {
  const Window *window = &sliding->window;
  const int64_t taps = window->taps[axis], dilation = window->dilation[axis];
  const Size last_start = size_times(size_plus(sliding->extents[axis], -1), window->stride[axis]);
  const Size end = size_plus(size_sub(last_start, window->before[axis]), (taps - 1) * dilation + 1);
  if (size_proves_le(low, size_times(window->before[axis], -1)) && size_proves_le(end, high))
    return op_integer(g, DTYPE_I64, taps);
  Value *below[2];
  for (int i = 0; i < 2; ++i) {
    Value *distance =
        op_unary(g, SCALAR_NEG, window_starts(g, sliding, axis, i ? high : low, axis + 2, window->rank + 2));
    if (dilation > 1)
      distance = op_binary_number(g, SCALAR_DIV, op_binary_number(g, SCALAR_ADD, distance, (double)(dilation - 1)),
                                  (double)dilation);
    below[i] = op_binary_number(g, SCALAR_MIN, op_binary_number(g, SCALAR_MAX, distance, 0), (double)taps);
  }
  return op_sub(g, below[1], below[0]);
}

// Rounding up may make the last window reach past the padding. PyTorch and ONNX Runtime do not count that part, while
// ONNX's reference does. Exported models rely on the former, and PyTorch has no dilated windows, for which ONNX's
// conformance tests require the latter.
static bool counts_overhang(const Window *window) {
  for (int axis = 0; axis < window->rank; ++axis)
    if (window->dilation[axis] > 1) return true;
  return false;
}

Value *average_pool(Lowering *l, Value *x) {
  Graph *g = l->g;
  const Sliding sliding = read_pool(l, x);
  const bool count_padding = attribute_int(l, "count_include_pad", 0);
  Value *count = op_integer(g, DTYPE_I64, 1);
  for (int axis = 0; axis < sliding.window.rank; ++axis) {
    const Size low = count_padding ? size_times(sliding.window.before[axis], -1) : size_of(0);
    const Size high = size_add(x->shape.dims[axis + 2], count_padding ? sliding.after[axis] : size_of(0));
    const bool whole = count_padding && counts_overhang(&sliding.window);
    count =
        op_mul(g, count,
               whole ? op_integer(g, DTYPE_I64, sliding.window.taps[axis]) : taps_within(g, &sliding, axis, low, high));
  }
  SizeList known;
  const bool uniform = !count->shape.rank && known_sizes(l, count, &known);
  count =
      uniform ? size_as(g, known.items[0], x->type) : op_cast(g, op_binary_number(g, SCALAR_MAX, count, 1), x->type);
  return op_div(g, pool(g, x, REDUCE_SUM, &sliding), count);
}

static void lower_average_pool(Lowering *l) { set_output(l, 0, average_pool(l, input(l, 0))); }

// The flat position of each window's first maximum. Each window's taps are gathered along a new last axis.
static Value *maximum_positions(Graph *g, Value *x, Value *maxima, const Sliding *sliding, bool column_major) {
  const Window *window = &sliding->window;
  const int rank = x->shape.rank, last = rank;
  int64_t tap_count = 1;
  for (int axis = 0; axis < window->rank; ++axis) tap_count = checked_mul(tap_count, window->taps[axis]);
  Value *tap = op_iota_along(g, size_of(tap_count), last, rank + 1), *inside = op_integer(g, DTYPE_BOOL, 1);
  Value *plane = op_mul(g, op_iota(g, shape_product(&x->shape, 0, 2)), op_size(g, shape_product(&x->shape, 2, rank)));
  Shape planes = x->shape;
  for (int axis = 2; axis < rank; ++axis) planes.dims[axis] = size_of(1);
  shape_append(&planes, size_of(1));
  Value *read = op_reshape(g, plane, &planes), *reported = read;
  for (int axis = window->rank - 1; axis >= 0; --axis) {
    Value *own = op_binary_number(g, SCALAR_REM, tap, (double)window->taps[axis]);
    tap = op_binary_number(g, SCALAR_DIV, tap, (double)window->taps[axis]);
    own = op_binary_number(g, SCALAR_MUL, own, (double)window->dilation[axis]);
    Value *position = op_add(g, own, window_starts(g, sliding, axis, size_of(0), axis + 2, rank + 1));
    inside = op_binary(g, SCALAR_AND, inside, op_binary(g, SCALAR_LE, op_size(g, size_of(0)), position));
    inside = op_binary(g, SCALAR_AND, inside, op_binary(g, SCALAR_LT, position, op_size(g, x->shape.dims[axis + 2])));
    read = op_add(g, read, op_mul(g, position, op_size(g, shape_product(&x->shape, axis + 3, rank))));
    reported = op_add(g, reported, op_mul(g, position, op_size(g, shape_product(&x->shape, 2, axis + 2))));
  }
  Value *values = op_take(g, flatten_all(g, x), read, 0);
  Value *is_maximum = op_binary(g, SCALAR_EQ, values, op_unsqueeze(g, maxima, last));
  if (dtype_is_float(x->type))
    is_maximum = op_binary(g, SCALAR_OR, is_maximum, op_binary(g, SCALAR_NE, values, values));
  Value *best =
      op_arg_reduce(g, op_cast(g, op_binary(g, SCALAR_AND, is_maximum, inside), DTYPE_U8), REDUCE_ARGMAX, last, false);
  return op_squeeze(g, op_gather(g, column_major ? reported : read, best, last), last);
}

static void lower_max_pool(Lowering *l) {
  Value *x = input(l, 0);
  const Sliding sliding = read_pool(l, x);
  const bool column_major = attribute_int(l, "storage_order", 0);
  Value *maxima = pool(l->g, x, REDUCE_MAX, &sliding);
  set_output(l, 0, maxima);
  if (wants_output(l, 1)) set_output(l, 1, maximum_positions(l->g, x, maxima, &sliding, column_major));
}

static double read_order(Lowering *l) {
  const int64_t order = attribute_int(l, "p", 2);
  if (order < 1) fail(FERRULE_INVALID_MODEL, "attribute 'p' must be positive");
  return (double)order;
}

static Value *raise_magnitude(Graph *g, Value *x, double order) {
  if (order == 2) return op_mul(g, x, x);
  return order == 1 ? op_unary(g, SCALAR_ABS, x) : op_binary_number(g, SCALAR_POW, op_unary(g, SCALAR_ABS, x), order);
}

static Value *take_root(Graph *g, Value *x, double order) {
  return order == 1 ? x : order == 2 ? op_unary(g, SCALAR_SQRT, x) : op_binary_number(g, SCALAR_POW, x, 1 / order);
}

static void lower_lp_pool(Lowering *l) {
  Value *x = input(l, 0);
  const Sliding sliding = read_pool(l, x);
  const double order = read_order(l);
  set_output(l, 0, take_root(l->g, pool(l->g, raise_magnitude(l->g, x, order), REDUCE_SUM, &sliding), order));
}

static unsigned spatial_axes(const Value *x) {
  if (x->shape.rank < 2) fail(FERRULE_INVALID_MODEL, "the input needs a batch axis and a channel axis");
  return (1u << x->shape.rank) - 4;
}

static void lower_global_average_pool(Lowering *l) {
  Value *x = input(l, 0);
  set_output(l, 0, mean_over(l->g, x, spatial_axes(x)));
}

static void lower_global_max_pool(Lowering *l) {
  Value *x = input(l, 0);
  set_output(l, 0, op_reduce(l->g, x, REDUCE_MAX, spatial_axes(x)));
}

static void lower_global_lp_pool(Lowering *l) {
  Value *x = input(l, 0);
  const double order = read_order(l);
  set_output(l, 0,
             take_root(l->g, op_reduce(l->g, raise_magnitude(l->g, x, order), REDUCE_SUM, spatial_axes(x)), order));
}

const Operator pool_operators[] = {
    {"AveragePool", 7, .lower = lower_average_pool,
     .note = "Under `ceil_mode` and `count_include_pad`, what a window has beyond the padding is not counted, as in "
             "PyTorch; "
             "a dilated window is counted whole, as in ONNX's reference."},
    {"GlobalAveragePool", 1, .lower = lower_global_average_pool},
    {"GlobalLpPool", 2, .lower = lower_global_lp_pool},
    {"GlobalMaxPool", 1, .lower = lower_global_max_pool},
    {"LpPool", 2, .lower = lower_lp_pool},
    {"MaxPool", 1, .lower = lower_max_pool},
    {0},
};
