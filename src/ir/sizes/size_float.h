// Floating-point arithmetic on sizes, as a model does it when it scales a picture's sides. The host evaluates it with
// the model's own rounding, so such an extent is known from the inputs' shapes, and is not read back from the device.
//
// A float64 is held as its *code*: the bits of its magnitude, with its sign. Codes order as their floats do, so
// size_min, size_max and multiplying by -1 work on them, as bounds do. No other integer arithmetic is meaningful.
#pragma once

#include "ir/sizes/size.h"

Size float_size_of(double number);
double float_of_code(int64_t code);

// True if its bounds prove that it is neither infinite nor NaN.
bool float_size_is_finite(Size code);

// Applies one of the ATOM_FLOAT kinds. `b` is 0 for a kind with one operand.
Size float_size_apply(AtomKind kind, Size a, Size b);

// The same on values. Fails if an integer result does not fit.
int64_t float_atom_value(AtomKind kind, int64_t a, int64_t b);
