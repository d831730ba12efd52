// One spatial axis of a convolution. Whatever is known when the kernel is written is a constant once axis_of is
// inlined.
#pragma once

struct Axis {
  int input, output, before; // the two extents, and the padding
  i64 step;                  // through the input's memory
  int taps, stride, dilation;
  int spacing; // between the taps that meet one output; 1 unless the convolution is transposed
  bool padded; // a window may reach outside the input

  __device__ __forceinline__ int slots() const { return (taps + spacing - 1) / spacing; }
};
