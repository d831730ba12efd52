// Lays out the input of a sliding window so that, for each tap, neighbouring outputs read neighbouring elements and
// padding needs no test. A strided axis is dealt into one run for each remainder that some tap reads.
#pragma once

#include "eval/kernels/kernels.h"

// Of `positions` along one axis, those that meet something within `extent` at a tap; and what the first of them meets.
typedef struct Span {
  int64_t first, count, met;
} Span;

Span sliding_span(const Sliding *sliding, int axis, int64_t tap, int64_t positions, int64_t extent);

typedef struct Staged {
  Tensor first_tap;           // [N, C, the output's extents...]: what the first tap reads at each output position
  const int64_t *tap_offsets; // how many elements further on each tap reads, in row-major order
  int64_t tap_count;
} Staged;

// `fill` is the element that padding holds. Nothing is copied if x is in the evaluator's storage and will do as it is.
Staged stage_input(Memory *memory, const Tensor *x, const Sliding *sliding, const void *fill, const Tensor *y);

// How many images to stage at a time, so that the copy stays small.
int64_t images_per_stage(const Tensor *x);
