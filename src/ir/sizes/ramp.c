#include "ir/sizes/ramp.h"

// Ramps whose terms stay within these limits cannot overflow, in the tensor or in the arithmetic on sizes here.
enum { MOST_DEPTH = 8, LARGEST_NUMBER = 1 << 24, MOST_TERMS = 4, MOST_FACTORS = 2 };

static bool is_small(int64_t number) { return number >= -LARGEST_NUMBER && number <= LARGEST_NUMBER; }

static bool is_tame(Size size) {
  if (!is_small(size.constant) || (size.sum && size.sum->count > MOST_TERMS)) return false;
  for (int i = 0; size.sum && i < size.sum->count; ++i)
    if (!is_small(size.sum->terms[i].coefficient) || size.sum->terms[i].degree > MOST_FACTORS) return false;
  return true;
}

static bool constant_as_ramp(const Value *value, Strided *ramp) {
  const Shape *shape = &value->shape;
  const void *data = value->node->as.constant.data;
  const int64_t count = shape_count(shape).constant;
  if (!count) return false;
  const int64_t first = element_get_int(value->type, data, 0);
  if (!is_small(first)) return false;
  const Strided dense = strided_dense(shape);
  *ramp = (Strided){.offset = size_of(first)};
  for (int axis = 0; axis < shape->rank; ++axis) {
    const int64_t next =
        size_is(shape->dims[axis], 1) ? first : element_get_int(value->type, data, dense.strides[axis].constant);
    if (!is_small(next)) return false;
    ramp->strides[axis] = size_of(next - first);
  }
  for (int64_t i = 0; i < count; ++i) {
    int64_t expected = first;
    for (int axis = 0; axis < shape->rank; ++axis)
      expected += i / dense.strides[axis].constant % shape->dims[axis].constant * ramp->strides[axis].constant;
    if (element_get_int(value->type, data, i) != expected) return false;
  }
  return true;
}

static bool is_flat(const Strided *ramp, int rank) {
  for (int axis = 0; axis < rank; ++axis)
    if (!size_is(ramp->strides[axis], 0)) return false;
  return true;
}

static Strided combine(const Strided *a, Size factor, const Strided *b, int rank) {
  Strided sum = {.offset = size_add(size_mul(a->offset, factor), b->offset)};
  for (int axis = 0; axis < rank; ++axis)
    sum.strides[axis] = size_add(size_mul(a->strides[axis], factor), b->strides[axis]);
  return sum;
}

static bool as_ramp(Value *value, int depth, Strided *ramp);

static bool map_as_ramp(Value *value, int depth, Strided *ramp) {
  const ScalarOp op = value->node->as.scalar;
  const int rank = value->shape.rank;
  Strided a, b;
  if (value->type != DTYPE_I64) return false;
  if (op == SCALAR_CAST) return as_ramp(value->node->inputs[0], depth, ramp);
  if (op != SCALAR_ADD && op != SCALAR_SUB && op != SCALAR_MUL) return false;
  if (!as_ramp(value->node->inputs[0], depth, &a) || !as_ramp(value->node->inputs[1], depth, &b)) return false;
  if (op != SCALAR_MUL) {
    *ramp = combine(&b, size_of(op == SCALAR_ADD ? 1 : -1), &a, rank);
    return true;
  }
  if (!is_flat(&a, rank) && !is_flat(&b, rank)) return false;
  *ramp = is_flat(&a, rank) ? combine(&b, a.offset, &(Strided){0}, rank) : combine(&a, b.offset, &(Strided){0}, rank);
  return true;
}

static bool node_as_ramp(Value *value, int depth, Strided *ramp) {
  const Node *node = value->node;
  Strided inner;
  switch (node->op) {
  case OP_IOTA: *ramp = (Strided){.strides = {size_of(1)}}; return true;
  case OP_SIZES: *ramp = (Strided){.offset = node->as.sizes[0]}; return size_is(shape_count(&value->shape), 1);
  case OP_CONSTANT: return constant_as_ramp(value, ramp);
  case OP_MAP: return map_as_ramp(value, depth + 1, ramp);
  case OP_VIEW:
    return as_ramp(node->inputs[0], depth, &inner) &&
           strided_compose(&node->as.view, &value->shape, &inner, &node->inputs[0]->shape, ramp);
  default: return false;
  }
}

static bool as_ramp(Value *value, int depth, Strided *ramp) {
  if (depth > MOST_DEPTH || (value->type != DTYPE_I64 && value->type != DTYPE_I32)) return false;
  if (!node_as_ramp(value, depth, ramp)) return false;
  for (int axis = 0; axis < value->shape.rank; ++axis) {
    if (size_is(value->shape.dims[axis], 1)) ramp->strides[axis] = size_of(0);
    if (!is_tame(ramp->strides[axis])) return false;
  }
  return is_tame(ramp->offset);
}

bool value_as_ramp(Value *value, Strided *ramp) { return as_ramp(value, 0, ramp); }

bool ramp_difference(Value *a, Value *b, Strided *ramp) {
  Strided first, second;
  if (!value_as_ramp(a, &first) || !value_as_ramp(b, &second)) return false;
  *ramp = combine(&first, size_of(-1), &second, a->shape.rank);
  return true;
}

bool ramp_bounds(const Strided *ramp, const Shape *shape, Size *low, Size *high) {
  *low = *high = ramp->offset;
  for (int axis = 0; axis < shape->rank; ++axis) {
    const Size stride = ramp->strides[axis];
    Size *end = size_lower_bound(stride) >= 0 ? high : size_upper_bound(stride) <= 0 ? low : NULL;
    if (!end) return false;
    *end = size_add(*end, size_mul(stride, size_plus(shape->dims[axis], -1)));
  }
  return true;
}
