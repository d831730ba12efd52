// What the files of the tactic for kernels/hopper_gemm.cuh share.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/product.h"
#include "cuda/wgmma.h"

typedef struct Gemm {
  LinearSum sum;
  Epilogue epilogue;
  OperandFormat format;
  int row_bytes;                                          // of K in one step
  int channel_steps[MOST_PRODUCTS], steps[MOST_PRODUCTS]; // for a tap, and for a whole product
  Arena *arena;
  Bytes weights, bias; // packed on first use
} Gemm;

// The knobs of a Configuration. The kernel's file explains them.
typedef struct Tiling {
  int groups, blocks, columns; // warpgroups; 64-row blocks for each; the tile's columns
  int occupancy, turns, paired, split, early;
} Tiling;

// What follows from a tiling.
typedef struct Resources {
  int rows, stages, shared_bytes, threads;
  int entry_registers, producer_registers, consumer_registers; // 0 where no registers change hands
  int ahead;
} Resources;

Tiling tiling_of(const Configuration *configuration);

// False if the tiling cannot serve the group.
bool gemm_resources(const Backend *backend, const Group *group, const Tiling *tiling, Resources *resources);

void gemm_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates);

// The neighbouring columns that a thread finishes at once.
static inline int gemm_width(const Group *group) { return (int)max_i64(epilogue_natural_width(group), 4); }
