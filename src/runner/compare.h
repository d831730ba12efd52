// How far a tensor is from the reference's, and how far it may be. docs/guard.md defines the measures.
#pragma once

#include "passes/passes.h"

typedef struct Limits {
  double relative, worst;
  double floor; // magnitudes below this count as this
} Limits;

Limits limits_for(Precision rounding);

// The coarsest rounding that anything in the module is allowed. The CPU only rounds where a cast says so.
Precision module_rounding(const Module *module, bool on_gpu);

typedef struct Difference {
  double relative, worst; // infinite if the shapes, or the places of non-finite values, differ
  const char *problem;    // NULL if it is within the limits
} Difference;

// The reference's value of a tensor. `parts` may be NULL, or numbers the part that each element belongs to.
typedef struct Expected {
  HostTensor tensor;
  const uint8_t *parts;
} Expected;

// Tells apart the elements of a value that come from different operands of the concatenations that end in it. Returns
// NULL if there are none, or if their sizes are not bound. (compare_parts.c)
const uint8_t *concat_parts(Arena *arena, const Value *value, Bindings *bindings);

Difference compare(Arena *arena, const Expected *expected, const HostTensor *actual, Limits limits);

// For the results of OP_QUANTIZE, which may be one step apart. (compare_codes.c)
Difference compare_codes(Arena *arena, const HostTensor *expected, const HostTensor *actual, Limits limits);
