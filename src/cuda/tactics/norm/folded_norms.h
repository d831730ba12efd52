// RMSNorms that have no kernel, because the products round them do their work: see hopper_folded_norms.cuh. A fold
// spans kernels that the tuner configures apart, and that may be merged groups, so it is not an offer. Folds are chosen
// once those kernels are settled.
#pragma once

#include "cuda/tactics/matmul/hopper_gemm.h"

extern const Tactic hopper_folded_norm_tactic;

// A norm that could be folded.
struct NormFold {
  int pending, writer; // the norm's generic group and the product before it, in backend->pending
  Vec(int) readers;    // likewise
  int input_buffer, output_buffer;
  Size rows;
  int columns;
  float epsilon;
  // Set by norm_fold_prepare. The buffer has the sums of squares as [slot][row].
  int slot_columns, slots, squares_buffer;
};

// The norms in front of a kernel and behind it. Either may be NULL.
struct Folding {
  const NormFold *input, *output;
};

// A kernel as the tuner settled it.
typedef struct SettledKernel {
  const Group *group;
  Configuration configuration;
} SettledKernel;

// `kernels` has an entry for each pending group, which is NULL unless one kernel serves it at all shapes. Returns false
// if the fold does not suit those kernels.
bool norm_fold_prepare(Backend *backend, NormFold *fold, const SettledKernel *const *kernels);

// The group, reading what the norm in front of it would have read.
const Group *group_with_folding(Backend *backend, const Group *group, const Folding *folding);

// Adds to a product's kernel what hopper_folded_norms.cuh needs, and includes it.
void folding_write(KernelWriter *k, const Group *product);
// What follows the configuration in its label.
const char *folding_describe(Arena *arena, const Folding *folding);
