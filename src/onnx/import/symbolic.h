// One element of a small tensor, as far as it follows from constants and shapes.
#pragma once

#include "ir/graph.h"

// The number `top / bottom`. All zeros is an unknown one. An integer's `bottom` is 1, and any other's is positive.
typedef struct Element {
  bool known;
  bool rounded; // the tensor holds the float nearest to it, which is only good for rounding to an integer
  Size top, bottom;
} Element;

static inline Element element_of(Size size) { return (Element){true, false, size, size_of(1)}; }
Element element_of_constant(DType type, const void *array, int64_t index);

// What a map of that result type computes from operands of type `from`: exactly, or else an unknown element.
Element element_apply(ScalarOp op, DType from, DType type, const Element *operands);
