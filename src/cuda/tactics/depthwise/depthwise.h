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

// The tiles that one image is cut into.
Size depthwise_tiles(const Group *group, const Configuration *configuration);

// Emits the convolution. It also writes the sum of each tile's first results to `sums`, as float32
// [image][tile][column]. The columns must be a multiple of 8, unless `sums` is -1 for none.
void depthwise_emit_with_sums(Backend *backend, Block *block, const Group *group, const Configuration *configuration,
                              int sums);
