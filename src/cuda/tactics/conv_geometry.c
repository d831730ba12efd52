#include "cuda/tactics/conv_geometry.h"

int64_t conv_tap_spacing(const ConvAttributes *conv, int axis) {
  int64_t spacing = 1;
  while (conv->transposed && spacing * conv->window.dilation[axis] % conv->window.stride[axis]) ++spacing;
  return spacing;
}

int64_t conv_tap_slots(const ConvAttributes *conv, int axis) {
  return ceil_div(conv->window.taps[axis], conv_tap_spacing(conv, axis));
}

bool conv_may_leave_input(const Node *node, int axis) {
  const Window *window = &node->as.conv.window;
  const Size last = size_plus(size_times(size_plus(node->outputs[0]->shape.dims[2 + axis], -1), window->stride[axis]),
                              (window->taps[axis] - 1) * window->dilation[axis]);
  return node->as.conv.transposed || !size_is(window->before[axis], 0) ||
         !size_proves_le(size_plus(last, 1), node->inputs[0]->shape.dims[2 + axis]);
}

int conv_plane_bytes(int bytes, int planes) {
  enum { ALL_BANKS = 128 };
  const int shift = 16 * (planes % 2 ? planes % 8 : planes <= 4 ? 8 / planes : 1);
  return (int)round_up(bytes + ALL_BANKS - shift, ALL_BANKS) - ALL_BANKS + shift;
}

static const char *spell_axis(KernelWriter *k, const Node *node, const Placement *input, int axis, int unit) {
  const ConvAttributes *conv = &node->as.conv;
  const Window *window = &conv->window;
  const char *extent = kernel_size(k, NULL, node->inputs[0]->shape.dims[2 + axis]);
  const char *output = kernel_size(k, NULL, node->outputs[0]->shape.dims[2 + axis]);
  const char *before = kernel_size(k, NULL, window->before[axis]);
  const char *step = kernel_size(k, NULL, size_div(input->walk.strides[2 + axis], size_of(unit)));
  return kernel_text(k, "Axis{%s, %s, %s, %s, %d, %d, %d, %d, %d}", extent, output, before, step,
                     (int)window->taps[axis], (int)window->stride[axis], (int)window->dilation[axis],
                     (int)conv_tap_spacing(conv, axis), conv_may_leave_input(node, axis));
}

void conv_write_named_axes(KernelWriter *k, const char *name, const Node *node, const Placement *input, int count,
                           int unit) {
  const int rank = count ? node->as.conv.window.rank : 0;
  text_printf(&k->functions, "#include \"window.cuh\"\n\nDEVICE Axis %s(const Arguments &args, int i) {\n", name);
  for (int axis = 0; axis < rank; ++axis)
    text_printf(&k->functions, "  if (i == %d) return %s;\n", count - rank + axis,
                spell_axis(k, node, input, axis, unit));
  text_printf(&k->functions, "  return Axis{1, 1, 0, 0, 1, 1, 1, 1, 0};\n}\n\n");
}
