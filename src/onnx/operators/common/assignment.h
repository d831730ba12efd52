// The ScatterNDs that exporters write for `x[a:b] = u` and `x[mask] = u`. Their places are distinct and in order, so
// each element of the result can look up its own update, and nothing is sorted.
#pragma once

#include "onnx/operators/common/shorthand.h"

// The row-major positions at which x is not 0. Asking twice gives one value, so that its count is read only once.
Value *nonzero_places(Lowering *l, Value *x);
// Their coordinates, as [rank, count].
Value *nonzero_coordinates(Lowering *l, Value *x);

typedef struct Assignment {
  Value *assigned; // bool; broadcasts to the data
  Value *updates;  // of the data's shape, and anything where that is false
} Assignment;

// Returns false if the indices are of neither kind. The updates have the shape that ScatterND requires.
bool match_assignment(Lowering *l, Value *data, Value *indices, Value *updates, Assignment *assignment);
