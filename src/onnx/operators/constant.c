// Operators that make tensors from attributes and shapes.
#include <math.h>

#include "onnx/import/importer.h"

static HostTensor vector_of(Arena *arena, DType type, const void *items, int count) {
  void *data = arena_alloc(arena, (size_t)count + 1, (size_t)dtype_bytes(type));
  if (count) memcpy(data, items, (size_t)count * (size_t)dtype_bytes(type));
  return (HostTensor){type, 1, {count}, data};
}

static HostTensor scalar_of(Arena *arena, DType type, const void *item) {
  return (HostTensor){.type = type, .data = vector_of(arena, type, item, 1).data};
}

static HostTensor constant_value(Lowering *l) {
  HostTensor tensor;
  if (attribute_tensor(l, "value", &tensor)) return tensor;
  const OnnxAttribute *given;
  if ((given = read_attribute(l, "value_float", ATTRIBUTE_FLOAT))) return scalar_of(l->arena, DTYPE_F32, &given->real);
  if ((given = read_attribute(l, "value_int", ATTRIBUTE_INT))) return scalar_of(l->arena, DTYPE_I64, &given->integer);
  if ((given = read_attribute(l, "value_floats", ATTRIBUTE_FLOATS)))
    return vector_of(l->arena, DTYPE_F32, given->list, given->count);
  if ((given = read_attribute(l, "value_ints", ATTRIBUTE_INTS)))
    return vector_of(l->arena, DTYPE_I64, given->list, given->count);
  if ((given = read_attribute(l, "sparse_value", ATTRIBUTE_SPARSE_TENSOR)))
    return tensor_decode(l->arena, given->tensor);
  if (has_attribute(l, "value_string") || has_attribute(l, "value_strings"))
    fail(FERRULE_UNSUPPORTED, "string tensors are not supported");
  fail(FERRULE_INVALID_MODEL, "it has no value");
}

static void lower_constant(Lowering *l) {
  const HostTensor tensor = constant_value(l);
  set_output_as(l, 0, constant_of(l->g, &tensor), tensor.type);
}

static void lower_constant_of_shape(Lowering *l) {
  HostTensor value = {.type = DTYPE_F32, .data = arena_new(l->arena, float, 1)};
  attribute_tensor(l, "value", &value);
  if (host_tensor_count(&value) != 1) fail(FERRULE_INVALID_MODEL, "attribute 'value' must have one element");
  const SizeList extents = input_sizes(l, 0, "an extent", 0, MOST_EXTENT);
  Shape shape = {0};
  for (int axis = 0; axis < extents.count; ++axis) shape_append(&shape, extents.items[axis]);
  Value *element = dtype_is_half(value.type) ? op_number(l->g, DTYPE_F32, element_get_double(value.type, value.data, 0))
                                             : op_constant(l->g, value.type, &(Shape){0}, value.data);
  set_output_as(l, 0, op_broadcast(l->g, element, &shape), value.type);
}

static int clamped_axis(int64_t axis, int rank) {
  return (int)(axis < 0 ? max_i64(axis + rank, 0) : min_i64(axis, rank));
}

static void lower_shape(Lowering *l) {
  const Shape *shape = &input(l, 0)->shape;
  const int start = clamped_axis(attribute_int(l, "start", 0), shape->rank);
  const int end = clamped_axis(attribute_int(l, "end", shape->rank), shape->rank);
  set_output(l, 0, op_sizes(l->g, &SHAPE(size_of(max_i64(end - start, 0))), shape->dims + start));
}

static void lower_size(Lowering *l) { set_output(l, 0, op_size(l->g, shape_count(&input(l, 0)->shape))); }

// max(ceil(span / delta), 0), or 0 if delta is.
static Value *range_count(Graph *g, Value *start, Value *limit, Value *delta) {
  const DType type = dtype_is_float(start->type) ? DTYPE_F64 : DTYPE_I64;
  delta = op_cast(g, delta, type);
  Value *span = op_sub(g, op_cast(g, limit, type), op_cast(g, start, type)), *count;
  if (type == DTYPE_F64) {
    count = op_cast(g, op_unary(g, SCALAR_CEIL, op_div(g, span, delta)), DTYPE_I64);
  } else {
    Value *pace = op_unary(g, SCALAR_ABS, delta);
    span = op_binary_number(g, SCALAR_MAX, op_mul(g, span, op_unary(g, SCALAR_SIGN, delta)), 0);
    count = op_div(g, op_add(g, span, op_binary_number(g, SCALAR_SUB, pace, 1)), pace);
  }
  return op_binary_number(g, SCALAR_MAX, count, 0);
}

static void lower_range(Lowering *l) {
  Graph *g = l->g;
  ignore_attribute(l, "stash_type"); // half floats are always widened
  const DType type = input(l, 0)->type;
  Value *operands[3];
  for (int i = 0; i < 3; ++i) {
    op_require_same_type(input(l, 0), input(l, i));
    operands[i] = scalar_input(l, i, type, 0);
  }
  Value *start = operands[0], *delta = operands[2];
  if (value_is_uniform(delta, 0)) fail(FERRULE_INVALID_MODEL, "the step is 0");
  const Size count = value_sizes(l, range_count(g, start, operands[1], delta), "the length", 0, MOST_EXTENT).items[0];
  Value *y = op_cast(g, op_iota(g, count), type);
  if (!value_is_uniform(delta, 1)) y = op_mul(g, y, delta);
  if (!value_is_uniform(start, 0)) y = op_add(g, y, start);
  set_output(l, 0, y);
}

const Operator constant_operators[] = {
    {"Constant", 1, .lower = lower_constant},
    {"ConstantOfShape", 9, .lower = lower_constant_of_shape},
    {"Range", 11, .lower = lower_range},
    {"Shape", 1, .lower = lower_shape, .flags = TAKES_STORAGE_TYPES},
    {"Size", 1, .lower = lower_size, .flags = TAKES_STORAGE_TYPES},
    {0},
};
