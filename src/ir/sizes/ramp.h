// Integer tensors whose elements are a linear function of their position, as index arithmetic on ranges gives.
#pragma once

#include "ir/graph.h"

// True if element (i0, i1, ...) is offset + i0 * strides[0] + i1 * strides[1] + ...
bool value_as_ramp(Value *value, Strided *ramp);

// b - a, for operands of one shape.
bool ramp_difference(Value *a, Value *b, Strided *ramp);

// The least and the greatest element, if the sign of each stride is known.
bool ramp_bounds(const Strided *ramp, const Shape *shape, Size *low, Size *high);
