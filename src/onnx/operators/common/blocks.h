// What the operators share whose weights are quantised in blocks.
#pragma once

#include "onnx/operators/common/shorthand.h"

// The attribute, which must be 2, 4 or 8.
int attribute_bits(Lowering *l, const char *name, int absent);

// The first `count` codes along the last axis of a tensor of bytes, each byte's lowest bits first.
Value *unpack_codes(Graph *g, Value *bytes, int bits, Size count);

// (codes - zero points) * scales, where the last two have an element for each block of codes along the axis. The zero
// points are codes, or floats, or NULL for `usual_zero_point`.
Value *dequantise_blocks(Graph *g, Value *codes, Value *scales, Value *zero_points, int usual_zero_point, int axis,
                         int64_t block);

// A parameter with an element for each block along the axis, repeated to that extent.
Value *spread_over_blocks(Graph *g, Value *parameter, int axis, int64_t block, Size size);
