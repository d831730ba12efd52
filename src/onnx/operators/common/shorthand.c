#include "onnx/operators/common/shorthand.h"

#include <inttypes.h>

Shape shape_with(Shape shape, int axis, Size size) {
  shape.dims[axis] = size;
  return shape;
}

Shape shape_part(const Shape *shape, int first, int end) {
  Shape part = {0};
  for (int axis = first; axis < end; ++axis) shape_append(&part, shape->dims[axis]);
  return part;
}

Shape shape_join(Shape first, Shape second) {
  for (int axis = 0; axis < second.rank; ++axis) shape_append(&first, second.dims[axis]);
  return first;
}

Value *expect_shape(Graph *g, Value *x, Shape shape, const char *what) {
  Size matches = size_of(x->shape.rank == shape.rank);
  for (int axis = 0; axis < shape.rank && axis < x->shape.rank; ++axis)
    matches = size_min(matches, size_equal(x->shape.dims[axis], shape.dims[axis]));
  if (!size_is(matches, 1))
    op_check(g, matches, "the shape of %s is %s, not %s", what, op_spell_shape(g, &x->shape),
             op_spell_shape(g, &shape));
  const Strided dense = strided_dense(&shape);
  return op_view(g, x, &shape, &dense);
}

Value *input_of_least_rank(Lowering *l, int index, int rank) {
  Value *x = input(l, index);
  if (x->shape.rank < rank) INVALID("input %d has rank %d, and needs at least %d", index, x->shape.rank, rank);
  return x;
}

Value *index_input(Lowering *l, int index) {
  Value *x = input(l, index);
  if (x->type != DTYPE_I32 && x->type != DTYPE_I64)
    INVALID("input %d is %s, not int32 or int64", index, dtype_name(declared_type(l, index)));
  return op_cast(l->g, x, DTYPE_I64);
}

int64_t positive_attribute(Lowering *l, const char *name, int64_t absent) {
  const int64_t value = absent > 0 ? attribute_int(l, name, absent) : required_int(l, name);
  if (value < 1 || value > INT32_MAX) INVALID("%s is %" PRId64 ", and must be from 1 to %d", name, value, INT32_MAX);
  return value;
}

Shape shape_attribute(Lowering *l, const char *name) {
  const IntList dims = attribute_ints(l, name);
  Shape shape = {0};
  for (int axis = 0; axis < dims.count; ++axis) {
    if (dims.items[axis] < 0) INVALID("the shape has a negative extent");
    shape_append(&shape, size_of(dims.items[axis]));
  }
  return shape;
}

Value *fit_axis(Graph *g, Value *x, int axis, Size size, double fill) {
  if (size_proves_le(size, extent(x, axis))) return part_of(g, x, axis, size_of(0), size);
  Size before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
  after[axis] = size_sub(size, extent(x, axis));
  return op_pad(g, x, before, after, op_number(g, x->type, fill));
}

Value *repeat_each(Graph *g, Value *x, int axis, Size count) {
  Value *column_of_one = op_unsqueeze(g, x, axis + 1);
  const Shape spread = shape_with(column_of_one->shape, axis + 1, count);
  const Shape joined = shape_with(x->shape, axis, size_mul(extent(x, axis), count));
  return op_reshape(g, op_broadcast(g, column_of_one, &spread), &joined);
}

Value *is_within(Graph *g, Value *index, Size size) {
  return both(g, is_at_most(g, op_number(g, index->type, 0), index), with_size(g, SCALAR_LT, index, size));
}

Value *clamp_index(Graph *g, Value *index, Size size) {
  return op_binary_number(g, SCALAR_MAX, with_size(g, SCALAR_MIN, index, size_plus(size, -1)), 0);
}

Value *wrap_index(Graph *g, Value *index, Size size) {
  Value *rest = with_size(g, SCALAR_REM, index, size);
  return op_select(g, op_binary_number(g, SCALAR_LT, rest, 0), with_size(g, SCALAR_ADD, rest, size), rest);
}

Value *to_real(Graph *g, Value *x) {
  return dtype_is_float(x->type) ? x : op_cast(g, x, dtype_bytes(x->type) < 4 ? DTYPE_F32 : DTYPE_F64);
}

Value *from_real(Graph *g, Value *x, DType type) {
  if (dtype_is_float(type)) return op_cast(g, x, type);
  x = op_binary_number(g, SCALAR_MAX, op_unary(g, SCALAR_ROUND, x), dtype_info(type)->lowest);
  return op_cast(g, op_binary_number(g, SCALAR_MIN, x, dtype_info(type)->highest), type);
}
