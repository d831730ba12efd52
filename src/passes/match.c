#include "passes/pass.h"

unsigned repeated_axes(Value *value) {
  if (!value_is(value, OP_VIEW) || size_is(shape_count(&value->shape), 0)) return 0;
  unsigned axes = 0, maybe_empty = 0;
  Shape first = value->shape;
  for (int axis = 0; axis < first.rank; ++axis) {
    if (size_is(first.dims[axis], 1) || !size_is(value->node->as.view.strides[axis], 0)) continue;
    axes |= 1u << axis;
    if (size_lower_bound(first.dims[axis]) < 1) maybe_empty |= 1u << axis;
    first.dims[axis] = size_of(1);
  }
  // An empty view may point anywhere, so it has a first slice only if that is the whole of its source.
  const bool whole =
      size_is(value->node->as.view.offset, 0) && size_same(shape_count(&first), shape_count(&operand(value, 0)->shape));
  return whole ? axes : axes & ~maybe_empty;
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

Value *match_scaling(Value *value, double *factor) {
  Value *x = match_with_number(value, SCALAR_MUL, factor);
  if (!x && (x = match_with_number(value, SCALAR_DIV, factor))) *factor = 1 / *factor;
  return x;
}

const float *match_per_channel(Value *value, int axis, int64_t *step) {
  Strided walk;
  const float *data = value_constant_data(value, &walk);
  if (!data || !size_is_constant(walk.offset) || !size_is_constant(walk.strides[axis])) return NULL;
  for (int i = 0; i < value->shape.rank; ++i)
    if (i != axis && !size_is(value->shape.dims[i], 1) && !size_is(walk.strides[i], 0)) return NULL;
  *step = walk.strides[axis].constant;
  return data + walk.offset.constant;
}

bool is_private_weight(Value *value) {
  if (!value_is_weight(value)) return false;
  const Value *source = beneath_views(value);
  bool shared = source->use_count > 1;
  for (; value != source; value = operand(value, 0)) shared |= value->use_count > 1;
  return !shared || shape_count(&source->shape).constant <= LARGE_WEIGHT;
}

bool conv_is_pointwise(const Node *conv) {
  const Window *window = &conv->as.conv.window;
  for (int axis = 0; axis < window->rank; ++axis)
    if (window->taps[axis] != 1 || window->stride[axis] != 1 || !size_is(window->before[axis], 0) ||
        !size_same(conv->inputs[0]->shape.dims[2 + axis], conv->outputs[0]->shape.dims[2 + axis]))
      return false;
  return !conv->as.conv.transposed;
}
