#include <math.h>

#include "passes/pass.h"

Value *beneath_views(Value *value) {
  while (value_is(value, OP_VIEW)) value = operand(value, 0);
  return value;
}

unsigned repeated_axes(Value *value) {
  if (!value_is(value, OP_VIEW) || size_is(shape_count(&value->shape), 0)) return 0;
  unsigned axes = 0;
  for (int axis = 0; axis < value->shape.rank; ++axis)
    if (!size_is(value->shape.dims[axis], 1) && size_is(value->node->as.view.strides[axis], 0)) axes |= 1u << axis;
  return axes;
}

bool uniform_number(Value *value, double *number) {
  const void *element = value_uniform_element(value);
  if (element) *number = element_get_double(value->type, element, 0);
  return element != NULL;
}

Value *match_with_number(Value *value, ScalarOp op, double *number) {
  if (!is_map(value, op)) return NULL;
  if (uniform_number(operand(value, 1), number)) return operand(value, 0);
  const bool commutes = op == SCALAR_ADD || op == SCALAR_MUL;
  return commutes && uniform_number(operand(value, 0), number) ? operand(value, 1) : NULL;
}

double constant_magnitude(const Value *constant) {
  ensure(constant->type == DTYPE_F32);
  const float *data = constant->node->as.constant.data;
  const int64_t count = shape_count(&constant->shape).constant;
  float largest = 0;
  for (int64_t i = 0; i < count; ++i)
    if (fabsf(data[i]) > largest && isfinite(data[i])) largest = fabsf(data[i]);
  return largest;
}
