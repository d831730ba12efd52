// Reading a tensor between its elements.
#pragma once

#include "onnx/operators/common/shorthand.h"

typedef enum Interpolation { INTERPOLATE_NEAREST, INTERPOLATE_LINEAR, INTERPOLATE_CUBIC } Interpolation;

typedef struct Tap {
  Value *index;  // int64
  Value *weight; // NULL is 1
  Value *inside; // where this is false the tap reads 0; NULL if it never is
} Tap;

// The elements along one axis that a position draws on.
typedef struct Taps {
  int count;
  Tap items[4];
} Taps;

// The weight of an element at `distance`, which is not negative. `sharpness` is the cubic's coefficient.
Value *interpolation_weight(Graph *g, Interpolation kind, Value *distance, double sharpness);

// The indices may be out of range. A nearest tap rounds ties to even.
Taps taps_around(Graph *g, Interpolation kind, Value *position, double sharpness);

// Two ways to treat the indices that are out of range.
Taps taps_clamped(Graph *g, Taps taps, Size size);
Taps taps_zero_padded(Graph *g, Taps taps, Size size);

// The last axis of `table` is the row-major order of `extents`. For each way to choose a tap on every one of those
// axes, gathers and weighs an element, and combines the results with `combine`. The taps have the table's rank.
Value *blend_taps(Graph *g, Value *table, Shape extents, const Taps *taps, ScalarOp combine);

// Two linear taps on each axis of a picture as four on one flat axis, where the picture lies from `start`.
Taps taps_on_plane(Graph *g, Taps rows, Taps columns, Value *start, Value *width);
