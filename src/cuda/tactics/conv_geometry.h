// The geometry of any convolution, as the portable tier's kernels take it.
#pragma once

#include "cuda/codegen/kernel.h"

// A filter's weights, for a node whose second input is constant.
typedef struct Filter {
  const float *data;
  int64_t strides[2 + MAX_SPATIAL];
  int64_t groups, channels, columns; // the last two are those of one group
  bool transposed;
} Filter;

// True for a float32 convolution with constant weights, whose positions fit in 32 bits and that is not empty.
bool filter_of(Node *node, Filter *filter);

// `tap_offset` is the sum of each tap's index times its stride.
static inline float filter_weight(const Filter *f, int64_t group, int64_t column, int64_t channel, int64_t tap_offset) {
  const int64_t outer = f->transposed ? group * f->channels + channel : group * f->columns + column;
  return f->data[outer * f->strides[0] + (f->transposed ? column : channel) * f->strides[1] + tap_offset];
}

// An output of a transposed convolution meets only taps that are this far apart. For any other it is 1.
int64_t conv_tap_spacing(const ConvAttributes *conv, int axis);
// The most taps that meet one output.
int64_t conv_tap_slots(const ConvAttributes *conv, int axis);

// False if no window reaches into padding along this spatial axis.
bool conv_may_leave_input(const Node *node, int axis);

// Defines axis_of(args, i), which gives the Axis of window.cuh for each of `count` axes: the convolution's own, after
// as many trivial ones as it takes. The input's strides are given in units of `unit` elements.
void conv_write_axes(KernelWriter *k, const Node *node, const Placement *input, int count, int unit);
