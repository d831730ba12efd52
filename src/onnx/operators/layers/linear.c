// Matrix products and convolutions.
#include <inttypes.h>

#include "onnx/operators/common/layers.h"

static void lower_matmul(Lowering *l) {
  Value *a = input(l, 0);
  set_output(l, 0, matrix_product(l->g, a, input(l, 1)));
}

// An integer tensor may have a factor that is not one.
static Value *scaled(Graph *g, Value *x, float factor, DType type) {
  x = op_cast(g, x, type);
  return factor == 1 ? x : op_binary_number(g, SCALAR_MUL, x, factor);
}

Value *general_product(Lowering *l) {
  Graph *g = l->g;
  Value *a = l->opset < 29 ? input_of_rank(l, 0, 2) : input(l, 0), *b = input_of_rank(l, 1, 2);
  const float alpha = attribute_float(l, "alpha", 1), beta = attribute_float(l, "beta", 1);
  if (attribute_int(l, "transA", 0) && a->shape.rank > 1) a = op_swap_axes(g, a, a->shape.rank - 2, a->shape.rank - 1);
  if (attribute_int(l, "transB", 0)) b = op_swap_axes(g, b, 0, 1);
  const DType type = dtype_is_float(a->type) || (alpha == 1 && (beta == 1 || beta == 0)) ? a->type : DTYPE_F64;
  Value *y = scaled(g, matrix_product(g, a, b), alpha, type);
  if (has_input(l, 2) && beta != 0) {
    op_require_same_type(a, input(l, 2));
    y = op_add(g, y, op_broadcast(g, scaled(g, input(l, 2), beta, type), &y->shape));
  }
  return y;
}

static void lower_gemm(Lowering *l) { set_output_as(l, 0, general_product(l), declared_type(l, 0)); }

// ---- Windows ----

enum { NOT_SET, SAME_UPPER, SAME_LOWER, VALID };

// Some exporters write an empty string for NOTSET.
static int read_auto_pad(Lowering *l) {
  if (!*attribute_string(l, "auto_pad", "")) return NOT_SET;
  return attribute_choice(l, "auto_pad", "NOTSET|SAME_UPPER|SAME_LOWER|VALID");
}

static int64_t window_reach(const Window *window, int axis) {
  return checked_add(checked_mul(window->taps[axis] - 1, window->dilation[axis]), 1);
}

static Sliding read_window(Lowering *l, int rank, const int64_t *taps) {
  if (rank < 1) fail(FERRULE_INVALID_MODEL, "the input needs a batch axis, a channel axis and at least one more");
  if (rank > MAX_SPATIAL) fail(FERRULE_UNSUPPORTED, "windows of more than %d axes are not supported", MAX_SPATIAL);
  Sliding sliding = {.window.rank = rank};
  Window *window = &sliding.window;
  int64_t pads[2 * MAX_SPATIAL];
  attribute_int_array(l, "strides", rank, 1, window->stride);
  attribute_int_array(l, "dilations", rank, 1, window->dilation);
  attribute_int_array(l, "pads", 2 * rank, 0, pads);
  const bool padded = read_auto_pad(l) == NOT_SET;
  for (int axis = 0; axis < rank; ++axis) {
    window->taps[axis] = taps[axis];
    if (taps[axis] < 1 || window->stride[axis] < 1 || window->dilation[axis] < 1)
      fail(FERRULE_INVALID_MODEL, "a window's extents, strides and dilations must be positive");
    if (pads[axis] < 0 || pads[rank + axis] < 0) fail(FERRULE_INVALID_MODEL, "attribute 'pads' has a negative entry");
    window->before[axis] = size_of(padded ? pads[axis] : 0);
    sliding.after[axis] = size_of(padded ? pads[rank + axis] : 0);
  }
  return sliding;
}

static void share_padding(Sliding *sliding, int axis, Size total, bool more_after) {
  const Size half = size_div(total, size_of(2));
  sliding->window.before[axis] = more_after ? half : size_sub(total, half);
  sliding->after[axis] = size_sub(total, sliding->window.before[axis]);
}

Sliding read_sliding(Lowering *l, int rank, const Size *extents, const int64_t *taps, bool ceil_mode) {
  Sliding sliding = read_window(l, rank, taps);
  const int auto_pad = read_auto_pad(l);
  for (int axis = 0; axis < rank; ++axis) {
    const Size stride = size_of(sliding.window.stride[axis]);
    const int64_t reach = window_reach(&sliding.window, axis);
    Size *count = &sliding.extents[axis];
    if (auto_pad == SAME_UPPER || auto_pad == SAME_LOWER) {
      *count = size_ceil_div(extents[axis], stride);
      const Size covered = size_plus(size_mul(size_plus(*count, -1), stride), reach);
      share_padding(&sliding, axis, size_max(size_sub(covered, extents[axis]), size_of(0)), auto_pad == SAME_UPPER);
      continue;
    }
    const Size leading = size_add(extents[axis], sliding.window.before[axis]);
    const Size room = size_plus(size_add(leading, sliding.after[axis]), -reach);
    *count = size_plus(ceil_mode ? size_ceil_div(room, stride) : size_div(room, stride), 1);
    // Rounding up never adds a window that starts in the far padding.
    if (ceil_mode && !size_proves_le(*count, size_ceil_div(leading, stride)))
      *count = size_sub(*count, size_less(size_ceil_div(leading, stride), *count));
    if (size_upper_bound(*count) < 0)
      fail(FERRULE_INVALID_MODEL, "the window spans %" PRId64 " on axis %d, more than the padded input", reach,
           axis + 2);
    op_check(l->g, size_less(size_of(-1), *count),
             "the window spans %" PRId64 " on axis %d, more than the padded input", reach, axis + 2);
  }
  return sliding;
}

// ---- Convolutions ----

static void read_filter_taps(Lowering *l, const Value *x, const Value *w, int64_t *taps) {
  if (w->shape.rank != x->shape.rank)
    fail(FERRULE_INVALID_MODEL, "the input has rank %d, but the filter has rank %d", x->shape.rank, w->shape.rank);
  const int rank = x->shape.rank - 2;
  attribute_int_array(l, "kernel_shape", rank < 0 ? 0 : rank, 0, taps);
  for (int axis = 0; axis < rank; ++axis)
    if (!taps[axis]) taps[axis] = constant_extent(w->shape.dims[axis + 2], "the filter's size");
}

Value *convolve(Lowering *l, Value *x, Value *w) {
  int64_t taps[MAX_RANK] = {0};
  read_filter_taps(l, x, w, taps);
  const Sliding sliding = read_sliding(l, x->shape.rank - 2, x->shape.dims + 2, taps, false);
  for (int axis = 0; axis < sliding.window.rank; ++axis) {
    const Size extent = x->shape.dims[axis + 2], count = sliding.extents[axis];
    if (size_is_constant(count) || size_is_late(count)) continue;
    op_check(l->g, size_max(size_less(size_of(0), count), size_equal(extent, size_of(0))),
             "the filter spans %" PRId64 " on axis %d, more than the padded input", window_reach(&sliding.window, axis),
             axis + 2);
  }
  return op_conv(l->g, x, w, &(ConvAttributes){sliding.window, attribute_int(l, "group", 1), false}, sliding.extents);
}

static void set_biased_output(Lowering *l, Value *y) {
  if (has_input(l, 2)) {
    Value *bias = op_reshape(l->g, input(l, 2), &SHAPE(y->shape.dims[1]));
    y = op_add(l->g, y, along_axis(l->g, bias, 1, y->shape.rank));
  }
  set_output(l, 0, y);
}

static void lower_conv(Lowering *l) {
  Value *x = input(l, 0);
  set_biased_output(l, convolve(l, x, input(l, 1)));
}

static void lower_conv_transpose(Lowering *l) {
  Value *x = input(l, 0), *w = input(l, 1);
  int64_t taps[MAX_RANK] = {0}, extra[MAX_SPATIAL];
  read_filter_taps(l, x, w, taps);
  const int rank = x->shape.rank - 2, auto_pad = read_auto_pad(l);
  Sliding sliding = read_window(l, rank, taps);
  attribute_int_array(l, "output_padding", rank, 0, extra);
  const IntList wanted = attribute_ints(l, "output_shape");
  if (wanted.count && wanted.count != rank && wanted.count != rank + 2)
    fail(FERRULE_INVALID_MODEL, "attribute 'output_shape' has %d numbers, not %d", wanted.count, rank);
  for (int axis = 0; axis < rank; ++axis) {
    const Size extent = x->shape.dims[axis + 2];
    const int64_t stride = sliding.window.stride[axis];
    const Size full = size_plus(size_plus(size_times(size_plus(extent, -1), stride), extra[axis]),
                                window_reach(&sliding.window, axis));
    if (wanted.count || auto_pad == SAME_UPPER || auto_pad == SAME_LOWER) {
      sliding.extents[axis] =
          wanted.count ? size_of(wanted.items[wanted.count - rank + axis]) : size_times(extent, stride);
      share_padding(&sliding, axis, size_max(size_sub(full, sliding.extents[axis]), size_of(0)),
                    auto_pad == SAME_UPPER);
    } else {
      sliding.extents[axis] = size_sub(full, size_add(sliding.window.before[axis], sliding.after[axis]));
    }
  }
  const ConvAttributes conv = {sliding.window, attribute_int(l, "group", 1), true};
  set_biased_output(l, op_conv(l->g, x, w, &conv, sliding.extents));
}

const Operator linear_operators[] = {
    {"Conv", 1, .lower = lower_conv, .note = "Up to 6 spatial axes."},
    {"ConvTranspose", 1, .lower = lower_conv_transpose, .note = "Up to 6 spatial axes."},
    {"Gemm", 7, .lower = lower_gemm},
    {"MatMul", 1, .lower = lower_matmul},
    {0},
};
