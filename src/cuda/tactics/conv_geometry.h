// The geometry of any convolution, as the portable tier's kernels take it.
#pragma once

#include "cuda/codegen/kernel.h"

// An output of a transposed convolution meets only taps that are this far apart. For any other it is 1.
int64_t conv_tap_spacing(const ConvAttributes *conv, int axis);
// The most taps that meet one output.
int64_t conv_tap_slots(const ConvAttributes *conv, int axis);

// False if no window reaches into padding along this spatial axis.
bool conv_may_leave_input(const Node *node, int axis);

// Pads one of several planes in shared memory that each hold 16 bytes of every pixel, so that threads which copy
// neighbouring bytes of an image write to different banks.
int conv_plane_bytes(int bytes, int planes);

// Defines name(args, i), which gives the Axis of window.cuh for each of `count` axes: the convolution's own, after as
// many trivial ones as it takes. The input's strides are given in units of `unit` elements.
void conv_write_named_axes(KernelWriter *k, const char *name, const Node *node, const Placement *input, int count,
                           int unit);
static inline void conv_write_axes(KernelWriter *k, const Node *node, const Placement *input, int count, int unit) {
  conv_write_named_axes(k, "axis_of", node, input, count, unit);
}
