#include "passes/precision/quantised.h"

#include <math.h>

enum { FEW_CHANNELS = 4, FEWEST_GAINING_TAPS = 5 };

bool reads_few_channels(const Node *node) {
  return node->op == OP_CONV && size_upper_bound(node->inputs[0]->shape.dims[1]) <= FEW_CHANNELS;
}

const char *product_unfit_for_8_bits(const Node *product, bool given) {
  if (product->op != OP_CONV) return NULL;
  const ConvAttributes *conv = &product->as.conv;
  if (conv->window.rank > 3) return "convolutions over four or more axes are not run in 8 bits";
  // A network's first layer is bound by memory, unless its window is large. If the model has quantised it, it still
  // multiplies the quantised values exactly, because one result that rounds differently there changes many in later
  // layers.
  const Window *window = &conv->window;
  const bool overlaps =
      window->rank == 2 && conv->groups == 1 && !conv->transposed && window->taps[1] > window->stride[1];
  const bool gains = overlaps && window->taps[0] >= FEWEST_GAINING_TAPS && window->stride[0] == 2 &&
                     window->stride[1] == 2 && window->dilation[0] == 1;
  if (reads_few_channels(product) && !gains && !(given && overlaps))
    return "with so few input channels, floats are faster";
  return NULL;
}

bool coding_of(const Node *node, Coding *coding) {
  return uniform_number(node->inputs[1], &coding->scale) && uniform_number(node->inputs[2], &coding->zero_point) &&
         coding->scale > 0 && isfinite(coding->scale);
}

bool channels_of(Arena *arena, Value *value, Channels *numbers) {
  Strided walk;
  const void *data = value_constant_data(value, &walk);
  if (!data || !size_is_constant(walk.offset) || size_is(shape_count(&value->shape), 0)) return false;
  *numbers = (Channels){.count = 1};
  int64_t step = 0;
  for (int axis = 0; axis < value->shape.rank; ++axis) {
    const Size extent = value->shape.dims[axis], stride = walk.strides[axis];
    if (size_is(extent, 1) || size_is(stride, 0)) continue;
    if (step || !size_is_constant(extent) || !size_is_constant(stride)) return false;
    *numbers = (Channels){axis, extent.constant, NULL};
    step = stride.constant;
  }
  numbers->at = arena_new(arena, double, numbers->count);
  bool same = true;
  for (int64_t i = 0; i < numbers->count; ++i) {
    numbers->at[i] = element_get_double(value->type, data, walk.offset.constant + i * step);
    same &= numbers->at[i] == numbers->at[0];
  }
  if (same) numbers->count = 1;
  return true;
}

Value *op_along(Graph *g, const float *data, int64_t count, int axis, int rank) {
  Shape shape = {0};
  for (int i = axis; count > 1 && i < rank; ++i) shape_append(&shape, size_of(i == axis ? count : 1));
  return op_constant(g, DTYPE_F32, &shape, data);
}
