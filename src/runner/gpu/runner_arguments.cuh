// The arguments of the runner's kernels. Both C and CUDA compile this text, after scalar_math.h and noise_step.cuh.
#pragma once

enum { RUNNER_RANK = 8, RUNNER_SPATIAL = 3, RUNNER_THREADS = 256, RUNNER_TILE = 64 };

// What the map kernel does besides the scalar functions, which keep the numbers of ScalarOp.
enum {
  MAP_SELECT = 100,
  MAP_COPY,       // the bits
  MAP_CAST,       // through float32
  MAP_ROUND,      // to `through`, and back
  MAP_DISTURB,    // by `noise`
  MAP_QUANTIZE,   // clamped between `lowest` and `highest`
  MAP_DEQUANTIZE, // of (codes, scale, zero point)
  MAP_SHIFT_BYTE, // to the right
  MAP_MASK_BYTE,  // a bitwise and
  MAP_GATHER      // of (table, indices), with `extent` and `stride` of the indexed axis
};

// Strides count elements. Without an address, every element is `uniform`.
typedef struct RunnerOperand {
  u64 address;
  i32 type, bytes;
  f32 uniform;
  i64 strides[RUNNER_RANK];
} RunnerOperand;

// An index space, outermost axis first.
typedef struct RunnerSpace {
  i32 rank;
  i64 count, dims[RUNNER_RANK];
} RunnerSpace;

// The magnitude kernel takes these too: it raises the float at y's address to the largest magnitude in x[0].
typedef struct RunnerMap {
  RunnerSpace space;
  RunnerOperand y, x[3];
  i32 function, through;
  f32 lowest, highest;
  i64 extent, stride;
  NoiseStep noise;
} RunnerMap;

// `lanes` threads, a power of two, share each result. `x` walks the kept axes, and `steps` the reduced ones.
typedef struct RunnerReduce {
  RunnerSpace kept, reduced;
  RunnerOperand x;
  i64 steps[RUNNER_RANK];
  u64 y;
  i32 kind, lanes;
} RunnerReduce;

// A window over x [N, C, depth, height, width]; absent axes have extent 1.
typedef struct RunnerWindow {
  i32 input[RUNNER_SPATIAL], output[RUNNER_SPATIAL], taps[RUNNER_SPATIAL];
  i32 stride[RUNNER_SPATIAL], dilation[RUNNER_SPATIAL], before[RUNNER_SPATIAL];
  i32 transposed;
} RunnerWindow;

// y[batch, row, column] is the sum over `depth` of a[batch, row, k] * b[batch, k, column], and is dense. The operands'
// strides are those of the batch's axes.
//
// In a convolution the batch is the groups, `a` is the filters, a row is a filter, k is a channel and a tap, and a
// column is a position in one of the images. Both operands are then dense. A pool has no filters, and one row a group.
typedef struct RunnerProduct {
  RunnerSpace batch;
  RunnerOperand a, b;
  i64 row_stride, a_depth_stride, b_depth_stride, column_stride;
  i64 rows, columns, depth;
  u64 y;
  i32 arithmetic, convolves, takes_largest;
  RunnerWindow window;
} RunnerProduct;
