// How far a tensor is from the reference's, and how far it may be. docs/guard.md defines the measures.
#pragma once

#include "passes/passes.h"

typedef struct Limits {
  double relative, worst;
  double floor; // a smaller scale counts as this; 0 judges every tensor at its own
} Limits;

Limits limits_for(Precision rounding);

// The coarsest rounding that anything in the module is allowed. The CPU only rounds where a cast says so.
Precision module_rounding(const Module *module, bool on_gpu);

typedef struct Difference {
  double relative, worst; // infinite if the shapes, or the places of non-finite values, differ
  const char *problem;    // NULL if it is within the limits
} Difference;

// The whole of a tensor has the number after its parts'.
enum { WHOLE_TENSOR = UINT8_MAX + 1, PART_COUNT };

// The reference's value of a tensor.
typedef struct Expected {
  HostTensor tensor;
  const uint8_t *parts; // NULL, or numbers the part that each element belongs to
  double *floors;       // NULL, or the least scale of each part
} Expected;

// Tells apart the elements of a value that come from different operands of the concatenations that end in it. Returns
// NULL if there are none, or if their sizes are not bound. (compare_parts.c)
const uint8_t *concat_parts(Arena *arena, const Value *value, Bindings *bindings);

Difference compare(Arena *arena, const Expected *expected, const HostTensor *actual, Limits limits);

// The root mean squares of a part's elements, and of their errors.
typedef struct PartSize {
  double values, errors;
} PartSize;

// For float tensors of one shape. Returns false if their infinities or NaNs differ.
bool measure_parts(const Expected *expected, const HostTensor *actual, PartSize sizes[PART_COUNT]);

// For the results of OP_QUANTIZE, which may be one step apart. (compare_codes.c)
Difference compare_codes(Arena *arena, const HostTensor *expected, const HostTensor *actual, Limits limits);
