// Packs a product's weights, once and on all threads, from the model's own bytes to those that a kernel reads.
#pragma once

#include "cuda/codegen/wgmma.h"
#include "cuda/tactics/matmul/product.h"

// Packed weights are a matrix with a row for each column of the product. K runs along the rows, and is cut into steps.
// Byte b of row r is at b / step_bytes * step_stride + r * row_stride + b % step_bytes, before any swizzle.
typedef struct PackedLayout {
  int step_bytes; // a multiple of 16
  int64_t step_stride, row_stride;
  bool swizzled; // each step is a tile as TMA would leave it, so row_stride is step_bytes
  // Tensor cores leave results 2q and 2q + 1 of every 8 with the q-th thread of four. Unless this is 0, the rows are
  // ordered so that each thread gets this many neighbouring columns.
  int width;
  // Tensor cores expect each of four threads to have every fourth word of an operand in registers. Unless this is 0, K
  // is ordered for threads that have this many neighbouring bytes, such as an epilogue's vector.
  int thread_bytes;
  // Of a grouped convolution: this many groups share a stretch of K, with zeros beside each one's channels, and take
  // `slab_rows` rows together. Both may be 0 if there is one group.
  int64_t slab_groups, slab_rows;
} PackedLayout;

// Where the channels of one tap start.
typedef struct TapPlace {
  int64_t row, byte;
} TapPlace;

// Writes the product's weights, rounded to the format, into zeroed bytes. An integer format takes them as int8.
void product_pack(const Product *p, OperandFormat format, const PackedLayout *layout, const TapPlace *taps,
                  uint8_t *bytes);

// One matrix as a kernel of the plan reads it.
typedef struct PackedMatrix {
  Bytes bytes;
  DType type;
  PackedLayout layout;
} PackedMatrix;

// Lets other kernels for the same node read these bytes too. They must hold the product's weights alone.
void product_note_packed(Backend *backend, const Product *p, PackedMatrix packed);
// NULL if no kernel so far has packed the node's weights.
const PackedMatrix *product_packed(const Backend *backend, const Node *node);
