// One element of a small tensor, as far as it follows from constants and shapes.
#pragma once

#include "ir/graph.h"

// All zeros is an unknown element. An integer is `top`. A float is the fraction `top / bottom` where it can be, since
// that keeps sizes polynomial, and otherwise has a `bottom` of 0 and is `code`: see ir/sizes/size_float.h.
//
// Sizes from open ranges may be too large for a float to hold exactly, or for an int32 to hold at all. They are
// presumed not to be, and each run checks that the presumption changed nothing.
typedef struct Element {
  bool known;
  bool rounded;  // the tensor holds the float nearest to the fraction, which is only good for rounding to an integer
  bool presumed; // the fraction holds only while its top is small, and `code` holds always
  Size top, bottom, code;
  Size doubt; // a condition that is 1 at the shapes where a presumption has made the element wrong
} Element;

static inline Element element_of(Size size) { return (Element){.known = true, .top = size, .bottom = size_of(1)}; }
Element element_of_constant(DType type, const void *array, int64_t index);

// What a map of that result type computes from operands of type `from`: exactly, or else an unknown element.
Element element_apply(ScalarOp op, DType from, DType type, const Element *operands);

// True if a float element of that type is a constant.
bool element_number(Element element, DType type, double *number);
