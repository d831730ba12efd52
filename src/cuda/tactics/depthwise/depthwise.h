// The tactic for depthwise.cuh, as the tactics that merge it with its neighbours see it.
#pragma once

#include "cuda/codegen/epilogue.h"
#include "cuda/tactics/matmul/product.h"

// Pairs are (y, x).
typedef struct Depthwise {
  Product filter;
  int taps[2], stride[2], dilation[2];
  LinearSum sum;
  Epilogue epilogue;
  struct DepthwisePacked *packed;
} Depthwise;

extern const Tactic depthwise_tactic;

// True if it multiplies 8-bit integers, four at a time.
bool depthwise_is_dotted(const Depthwise *d);

// The tiles that one image is cut into.
Size depthwise_tiles(const Group *group, const Configuration *configuration);

// Emits the convolution. It also writes the sum of each tile's first results to `sums`, as float32
// [image][tile][column]. The columns must be a multiple of 8, unless `sums` is -1 for none.
void depthwise_emit_with_sums(Backend *backend, Block *block, const Group *group, const Configuration *configuration,
                              int sums);
// Adds `args.sums` for that, and ADD_RESULT, which adds one column of a result of this type to a sum.
void depthwise_write_sums(KernelWriter *k, DType type, int sums);

// A kernel that computes an expansion and the depthwise convolution after it, and can leave such sums. Its functions
// take any merged group whose first two parts are those.
typedef struct ExpandingKernel {
  // The expansion with which the kernel can compute this convolution, or NULL.
  const Group *(*find)(const Backend *backend, const Fuser *fuser, const Group *convolution);
  void (*configure)(Backend *backend, const Group *merged, Bindings *shapes, Candidates *candidates);
  Size (*tiles)(const Group *merged, const Configuration *configuration);
  void (*emit_with_sums)(Backend *backend, Block *block, const Group *merged, const Configuration *configuration,
                         int sums);
} ExpandingKernel;

extern const ExpandingKernel expanded_kernel, expanded_int8_kernel;
