// The innermost loops of matrix products, for each type and each width of vector.
#pragma once

#include "ir/dtype.h"

// A panel is PANEL_BYTES wide: it holds some columns of the right factor, or of the sums. It is filled by moves of
// MOVE_BYTES, in order, each of which may spill into the place of the next.
enum { PANEL_BYTES = 256, MOVE_BYTES = 64, TILE_ROWS = 6 };

typedef struct Move {
  int64_t from, to; // in bytes
} Move;

// Some of the right factor: row k starts at data + offsets[k] elements.
typedef struct Rows {
  const char *data;
  const int64_t *offsets;
  int64_t depth;
  const Move *moves;
  int move_count;
} Rows;

// Some of the left factor. Strides count elements.
typedef struct Left {
  const char *data;
  int64_t rows, row_stride, depth_stride;
} Left;

typedef struct TileKernels {
  void (*pack)(const Rows *rows, char *panel);
  // Sets `sums`, or adds to them. They have room for an even number of rows.
  void (*multiply)(const Left *left, const char *panel, int64_t depth, int64_t columns, char *sums, bool add);
  // One row of sums, with no panel: for few rows, packing would cost more than it saves.
  void (*multiply_row)(const Left *left, const Rows *rows, char *sums);
} TileKernels;

// The type in which products of `type` are summed. Integers wrap, so a wider one gives the same low bits.
DType tile_type(DType type);
// The best that this processor runs, with vectors no wider than asked.
const TileKernels *tile_kernels(DType type, int most_vector_bytes);
