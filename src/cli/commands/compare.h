#pragma once

#include "cli/tensor.h"

typedef struct Tolerance {
  double relative, absolute;
} Tolerance;

// Says how `actual` departs from `expected`, or returns NULL. Types, shapes and integers must be equal. A float may be
// off by absolute + relative * |expected|; a NaN matches a NaN, and an infinity itself.
const char *compare_tensors(Arena *arena, const ferrule_tensor *actual, const ferrule_tensor *expected,
                            Tolerance tolerance);
