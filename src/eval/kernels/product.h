// Batches of matrix products whose right factor lies in memory in any regular way. Matmuls and convolutions are both
// this: a convolution's right factor is its input, read once for each tap.
#pragma once

#include "eval/chain.h"

typedef struct Product {
  Tensor left; // [batch..., rows, depth]
  // [batch..., columns...], with as many batch axes as `left`. Row k is this tensor, depth_offsets[k] elements on.
  Tensor right;
  const int64_t *depth_offsets;
  // Its tensors are [images, batch..., rows, columns of one image]; a matmul has one image, and no axis for it.
  const Chain *finish;
  bool thin; // few rows, little depth, and a right factor in the evaluator's own storage
} Product;

// The factors have a tile_type(), and the result is not empty.
void product_run(const Product *product);
