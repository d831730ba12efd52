#include "ir/sizes/shape.h"

void shape_append(Shape *shape, Size dim) {
  if (shape->rank == MAX_RANK) fail(FERRULE_LIMIT_EXCEEDED, "a tensor has more than %d axes", MAX_RANK);
  shape->dims[shape->rank++] = dim;
}

Shape shape_of_ints(int rank, const int64_t *dims) {
  Shape shape = {0};
  for (int axis = 0; axis < rank; ++axis) shape_append(&shape, size_of(dims[axis]));
  return shape;
}

Size shape_product(const Shape *shape, int first_axis, int end_axis) {
  Size product = size_of(1);
  for (int axis = first_axis; axis < end_axis; ++axis) product = size_mul(product, shape->dims[axis]);
  return product;
}

bool shape_same(const Shape *a, const Shape *b) {
  if (a->rank != b->rank) return false;
  for (int axis = 0; axis < a->rank; ++axis)
    if (!size_same(a->dims[axis], b->dims[axis])) return false;
  return true;
}

bool shape_is_constant(const Shape *shape) {
  for (int axis = 0; axis < shape->rank; ++axis)
    if (!size_is_constant(shape->dims[axis])) return false;
  return true;
}

bool shape_is_late(const Shape *shape) {
  for (int axis = 0; axis < shape->rank; ++axis)
    if (size_is_late(shape->dims[axis])) return true;
  return false;
}

void shape_print(Text *text, const Shape *shape) {
  text_printf(text, "[");
  for (int axis = 0; axis < shape->rank; ++axis) {
    if (axis) text_printf(text, ", ");
    size_print(text, shape->dims[axis]);
  }
  text_printf(text, "]");
}

Strided strided_dense(const Shape *shape) {
  Strided dense = {0};
  Size stride = size_of(1);
  for (int axis = shape->rank - 1; axis >= 0; --axis) {
    dense.strides[axis] = stride;
    stride = size_mul(stride, shape->dims[axis]);
  }
  return dense;
}

bool strided_is_constant(const Strided *strided, int rank) {
  for (int axis = 0; axis < rank; ++axis)
    if (!size_is_constant(strided->strides[axis])) return false;
  return size_is_constant(strided->offset);
}

bool strided_is_dense(const Strided *strided, const Shape *shape) {
  const Strided dense = strided_dense(shape);
  for (int axis = 0; axis < shape->rank; ++axis)
    if (!size_is(shape->dims[axis], 1) && !size_same(strided->strides[axis], dense.strides[axis])) return false;
  return true;
}

// Neighbouring axes that step through memory as one axis would. `step` is the run's stride in row-major order, and
// `low` and `high` are the first and last positions along it that the outer walk reaches.
typedef struct MergedAxes {
  Size extent, stride, step, low, high;
} MergedAxes;

// Innermost first.
static int find_runs(const Strided *strided, const Shape *shape, MergedAxes *runs) {
  int count = 0;
  Size step = size_of(1);
  for (int axis = shape->rank - 1; axis >= 0; --axis) {
    const Size extent = shape->dims[axis], stride = strided->strides[axis];
    if (size_is(extent, 1)) continue;
    if (count && size_same(stride, size_mul(runs[count - 1].stride, runs[count - 1].extent)))
      runs[count - 1].extent = size_mul(runs[count - 1].extent, extent);
    else
      runs[count++] = (MergedAxes){.extent = extent, .stride = stride, .step = step};
    step = size_mul(step, extent);
  }
  return count;
}

bool strided_compose(const Strided *outer, const Shape *outer_shape, const Strided *inner, const Shape *inner_shape,
                     Strided *result) {
  MergedAxes runs[MAX_RANK];
  const int count = find_runs(inner, inner_shape, runs);
  Strided composed = {.offset = inner->offset};
  if (!count || size_is(shape_count(outer_shape), 0) || size_is(shape_count(inner_shape), 0)) {
    *result = composed;
    return true;
  }
  Size rest = outer->offset;
  for (int r = count - 1; r >= 0; --r) {
    const bool within = size_proves_le(size_of(0), rest) && size_proves_le(size_plus(rest, 1), runs[r].step);
    runs[r].low = runs[r].high = within ? size_of(0) : size_div(rest, runs[r].step);
    rest = size_sub(rest, size_mul(runs[r].low, runs[r].step));
    composed.offset = size_add(composed.offset, size_mul(runs[r].low, runs[r].stride));
  }
  // Each outer axis must move along one run, and never past that run's ends.
  for (int axis = 0; axis < outer_shape->rank; ++axis) {
    if (size_is(outer_shape->dims[axis], 1) || size_is(outer->strides[axis], 0)) continue;
    int r = count - 1;
    Size pace;
    while (!size_divides(outer->strides[axis], runs[r].step, &pace)) --r; // the innermost step is 1
    composed.strides[axis] = size_mul(pace, runs[r].stride);
    Size *end = size_lower_bound(pace) >= 0 ? &runs[r].high : size_upper_bound(pace) <= 0 ? &runs[r].low : NULL;
    if (end)
      *end = size_add(*end, size_mul(pace, size_plus(outer_shape->dims[axis], -1)));
    else if (r < count - 1)
      return false;
  }
  for (int r = 0; r < count - 1; ++r)
    if (!size_proves_le(size_of(0), runs[r].low) || !size_proves_le(size_plus(runs[r].high, 1), runs[r].extent))
      return false;
  *result = composed;
  return true;
}

int64_t host_tensor_count(const HostTensor *tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor->rank; ++axis) count = checked_mul(count, tensor->dims[axis]);
  return count;
}

size_t host_tensor_bytes(const HostTensor *tensor) {
  return (size_t)checked_mul(host_tensor_count(tensor), dtype_bytes(tensor->type));
}
