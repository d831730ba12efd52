// Small pieces that many lowerings share.
#include <inttypes.h>
#include <math.h>

#include "onnx/import/lowering.h"

int normalize_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank)
    fail(FERRULE_INVALID_MODEL, "axis %" PRId64 " is out of range for a tensor of rank %d", axis, rank);
  return (int)(axis < 0 ? axis + rank : axis);
}

unsigned axis_mask(IntList axes, int rank) {
  if (rank > MAX_RANK) fail(FERRULE_LIMIT_EXCEEDED, "a tensor has more than %d axes", MAX_RANK);
  unsigned mask = 0;
  for (int i = 0; i < axes.count; ++i) {
    const int axis = normalize_axis(axes.items[i], rank);
    if (mask >> axis & 1) fail(FERRULE_INVALID_MODEL, "axis %d is named twice", axis);
    mask |= 1u << axis;
  }
  return mask;
}

Value *drop_axes(Graph *g, Value *x, unsigned axes) {
  Shape shape = {0};
  for (int axis = 0; axis < x->shape.rank; ++axis) {
    if (axes >> axis & 1)
      op_check(g, size_equal(x->shape.dims[axis], size_of(1)), "cannot remove axis %d, whose extent is not 1", axis);
    else
      shape_append(&shape, x->shape.dims[axis]);
  }
  const Strided dense = strided_dense(&shape);
  return op_view(g, x, &shape, &dense);
}

Value *flatten_all(Graph *g, Value *x) { return op_reshape(g, x, &SHAPE(shape_count(&x->shape))); }

Value *along_axis(Graph *g, Value *vector, int axis, int rank) {
  Shape shape = {0};
  for (int i = 0; i < rank; ++i) shape_append(&shape, i == axis ? shape_count(&vector->shape) : size_of(1));
  return op_reshape(g, vector, &shape);
}

Value *filled(Graph *g, DType type, const Shape *shape, double number) {
  return op_broadcast(g, op_number(g, type, number), shape);
}

Value *size_as(Graph *g, Size size, DType type) {
  return size_is_constant(size) ? op_integer(g, type, size.constant) : op_cast(g, op_size(g, size), type);
}

Value *logical_not(Graph *g, Value *x) { return op_binary(g, SCALAR_XOR, x, op_integer(g, DTYPE_BOOL, 1)); }

Value *clamp_between(Graph *g, Value *x, Value *low, Value *high) {
  return op_binary(g, SCALAR_MIN, op_binary(g, SCALAR_MAX, x, low), high);
}

Value *mean_over(Graph *g, Value *x, unsigned axes) {
  Size count = size_of(1);
  for (int axis = 0; axis < x->shape.rank; ++axis)
    if (axes >> axis & 1) count = size_mul(count, x->shape.dims[axis]);
  if (size_is(count, 1)) return op_reduce(g, x, REDUCE_SUM, axes);
  // A sum of narrow integers, or their count, may not fit where their mean does.
  const DType type = dtype_is_float(x->type) || dtype_bytes(x->type) == 8 ? x->type : DTYPE_I64;
  return op_cast(g, op_div(g, op_reduce(g, op_cast(g, x, type), REDUCE_SUM, axes), size_as(g, count, type)), x->type);
}

// The largest terms are 1. They are counted apart, or else a confident prediction's small log would round to 0.
Value *log_sum_exp_of_shifted(Graph *g, Value *shifted, unsigned axes) {
  Value *largest = op_binary_number(g, SCALAR_EQ, shifted, 0);
  Value *others = op_select(g, largest, op_number(g, shifted->type, 0), op_unary(g, SCALAR_EXP, shifted));
  Value *ties = op_binary_number(g, SCALAR_SUB, op_reduce(g, op_cast(g, largest, shifted->type), REDUCE_SUM, axes), 1);
  return op_unary(g, SCALAR_LOG1P, op_add(g, op_reduce(g, others, REDUCE_SUM, axes), ties));
}

Value *log_softmax(Graph *g, Value *x, int axis) {
  op_require_axis(x, axis);
  Value *shifted = op_sub(g, x, op_reduce(g, x, REDUCE_MAX, 1u << axis));
  return op_sub(g, shifted, log_sum_exp_of_shifted(g, shifted, 1u << axis));
}

Value *softplus(Graph *g, Value *x) {
  Value *small = op_unary(g, SCALAR_EXP, op_unary(g, SCALAR_NEG, op_unary(g, SCALAR_ABS, x)));
  return op_add(g, op_binary_number(g, SCALAR_MAX, x, 0), op_unary(g, SCALAR_LOG1P, small));
}

// 0.5 (1 + tanh(u)) is sigmoid(2u), which is cheaper and loses nothing for negative u.
Value *gelu_tanh(Graph *g, Value *x) {
  const double scale = 2 * sqrt(2 / M_PI);
  Value *square = op_binary_number(g, SCALAR_MUL, op_mul(g, x, x), 0.044715 * scale);
  return op_mul(g, x, op_unary(g, SCALAR_SIGMOID, op_mul(g, x, op_binary_number(g, SCALAR_ADD, square, scale))));
}

static Value *inverse_root_mean_square(Graph *g, Value *x, unsigned axes, double epsilon) {
  Value *mean_square = op_binary_number(g, SCALAR_ADD, mean_over(g, op_mul(g, x, x), axes), epsilon);
  return op_div(g, op_number(g, x->type, 1), op_unary(g, SCALAR_SQRT, mean_square));
}

Value *standardize(Graph *g, Value *x, unsigned axes, double epsilon, Value **mean, Value **inverse_deviation) {
  Value *centre = mean_over(g, x, axes), *centred = op_sub(g, x, centre);
  Value *inverse = inverse_root_mean_square(g, centred, axes, epsilon);
  if (mean) *mean = centre;
  if (inverse_deviation) *inverse_deviation = inverse;
  return op_mul(g, centred, inverse);
}

Value *rms_normalize(Graph *g, Value *x, unsigned axes, double epsilon) {
  return op_mul(g, x, inverse_root_mean_square(g, x, axes, epsilon));
}

Value *matrix_product(Graph *g, Value *a, Value *b) {
  const bool row = a->shape.rank == 1, column = b->shape.rank == 1;
  Value *product = op_matmul(g, row ? op_unsqueeze(g, a, 0) : a, column ? op_unsqueeze(g, b, 1) : b);
  const int rank = product->shape.rank;
  return drop_axes(g, product, (unsigned)row << (rank - 2) | (unsigned)column << (rank - 1));
}

Value *move_axis(Graph *g, Value *x, int from, int to) {
  op_require_axis(x, from);
  op_require_axis(x, to);
  int order[MAX_RANK];
  for (int axis = 0, other = 0; axis < x->shape.rank; ++axis) {
    if (axis != to && other == from) ++other;
    order[axis] = axis == to ? from : other++;
  }
  return op_permute(g, x, order);
}
