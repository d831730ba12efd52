// What the claim of the few_rows tactic tells its kernels.
#pragma once

#include "cuda/tactics/decode/inlined.h"
#include "cuda/tactics/decode/weight_units.h"
// After the above.
#include "cuda/tactics/decode/few_rows_parameters.cuh"

enum { ROW_VECTOR = 8 }; // the channels that a thread computes at once

typedef struct Products {
  UnitWeights *weights[MOST_MATRICES];
  int count;
  Value *rows;                        // the first factor
  Value *statistics[MOST_STATISTICS]; // reductions that the group computes, in order
  int statistic_count;
} Products;

static inline int last_axis(const Value *value) { return value->shape.rank - 1; }
static inline Size row_count(const Value *value) { return shape_product(&value->shape, 0, last_axis(value)); }

// The experts that each token has; 1 for a matmul.
static inline int64_t choices_of(const Node *node) {
  const Size rows = product_rows(node);
  return size_is(rows, 0) ? 1 : size_upper_bound(size_div(row_count(node->outputs[0]), rows));
}

// What a value is some whole rows of.
Value *beneath_row_views(Value *value);

// The tactic's `emit`. (few_rows_kernels.c)
void few_rows_emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration);
