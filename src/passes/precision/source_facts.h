// What is known of each source node before the rewrites. Rewrites lose tensors' names and declared types, but they keep
// origins, so this is how those facts reach the choice of precision.
#pragma once

#include "passes/passes.h"

typedef struct SourceFacts {
  DType declared;    // float16 or bfloat16 if the model gave its results that type, else DTYPE_NONE
  const char *unfit; // the name of a result that float16 cannot hold well, or NULL
  double magnitude;  // of that result
  const PrecisionPin *pin;
  bool sets_durations; // it feeds rounded numbers whose sum is a size: see find_durations
} SourceFacts;

// From each Source to its SourceFacts. Fails if a pin matches no node.
const Table *source_facts_collect(Arena *arena, const Module *module, const PassOptions *options);

// The facts of all the node's sources together. Of several pins, the most precise holds.
SourceFacts source_facts_of_node(const Table *survey, const Node *node);

// Large values leave a factor of 4 for inputs that the samples did not show. Tiny ones would be mostly subnormal.
static inline bool is_too_large_for_f16(double magnitude) { return magnitude > 65504.0 / 4; }
static inline bool is_unfit_for_f16(double magnitude) {
  return is_too_large_for_f16(magnitude) || (magnitude > 0 && magnitude < 0x1p-13);
}

// NULL if the reference did not see the value.
const double *magnitude_of(const PassOptions *options, const Value *value);
