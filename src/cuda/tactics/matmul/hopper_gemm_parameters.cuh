// What hopper_gemm.cuh is compiled for, and how it lays out shared memory. That file explains the terms.
#pragma once

// The tuner's knobs.
typedef struct Tiling {
  int groups, blocks, columns; // consumer warpgroups; 64-row blocks for each; the columns of a tile's sums
  int occupancy;               // thread blocks for each multiprocessor
  int turns;                   // ping-pong: each warpgroup has tiles of its own
  int paired;                  // a cluster of two shares the second operand by multicast
  int split;                   // the blocks of a cluster that share one tile's K; 1 for none
  int resident, strips;
  int even;   // of a chain: units have fewer rows than a tile, so that all blocks have as many
  int banded; // tiles are taken in bands of columns
  int tail;   // the tiles of the last, partial wave are split along K
} Tiling;

typedef struct GemmAxis {
  int taps, stride, dilation, before;
} GemmAxis;

// One input, and its share of K.
typedef struct GemmSegment {
  int steps;         // in all; 0 if the segment is not there, or if K varies
  int channel_steps; // for each tap
  int spatial;       // the axes of its im2col tensor map, 2 or 3; or 0 for a tiled one
  GemmAxis z, y, x;
} GemmSegment;

typedef struct GemmParameters {
  Tiling tiling;

  // ---- The problem ----
  int element_bytes, step_bytes; // of an operand, and of K in one step
  int slices;                    // the 32-byte slices of a step that hold more than padding
  int columns, padded_columns;   // of the product (0 if they vary), and of its packed weights
  GemmSegment first, second;
  int transposed;                  // the convolution is, and the strides of `first` are its phases
  int slab_channels, slab_columns; // of a grouped convolution, or 0
  int has_bias, gated;
  int pool_y, pool_z; // 1 where a thread has the rows of two neighbouring lines, or planes, so that it can pool them
  int promotion;      // FP8 sums move to float32 ones after this many steps; 0 for never
  // Of two activations: which of the two batch axes each moves along (a bit each, the inner one lowest), and whether
  // the second has its columns innermost.
  int batched, a_batch_axes, b_batch_axes, b_transposed;
  int b_dealt;                           // TMA orders its columns so that no sums need be traded
  int head, head_stride, head_starts[3]; // see GemmHeads

  // ---- What follows from both ----
  int rows, threads, stages;
  int entry_registers, producer_registers, consumer_registers; // 0 where no registers change hands
  int strip_taps, strip_reach, strip_gap; // 1, 0 and 0 without strips; the reach is from the first tap to the last
  int full_tiles;                         // every row of every tile has a result
  int long_ending;                        // it has much arithmetic, so full tiles take it four chunks at a time
  int stagger;                            // the last steps of a tile, which its warpgroups take one after another
  int band;                               // tiles across
  int width;                              // the neighbouring columns that a thread finishes at once
  int ahead;                              // chunks whose epilogue operands are loaded before the products
  int keeping, lending;                   // see hopper_gemm_kept.cuh
  int prefetch, streamed_rows;            // with more rows than that, those operands are prefetched into L2
  int across;                             // the tiles of one row that form a cluster, for a row norm; 1 for none
  int table_bytes;                        // of a prologue, or of the keys and values of heads
} GemmParameters;

HOST_AND_KERNEL int gemm_cluster(GemmParameters p) { return p.tiling.paired ? 2 : p.tiling.split * p.across; }

// A tile has the same places of this many lines, in alternate blocks of 64 rows.
HOST_AND_KERNEL int gemm_lines(GemmParameters p) { return 1 << (p.pool_y + p.pool_z); }

enum { GEMM_ALIGNMENT = 1024, GEMM_BARRIER_BYTES = 256, GEMM_MOST_STAGES = 12, GEMM_MOST_PIECES = 4 };

// Offsets from a start that is aligned to GEMM_ALIGNMENT. A stage has its rows, and then its weights unless those are
// resident. The barriers are a `full` and an `empty` one for each stage, and then the inbox's.
typedef struct GemmShared {
  int row_bytes, weight_bytes, stage_bytes; // of one step
  int line_bytes;                           // from one line's rows to the next's
  int resident, inbox, inbox_bytes, table, barriers;
  int bytes; // to launch with
} GemmShared;

HOST_AND_KERNEL GemmShared gemm_shared(GemmParameters p) {
  GemmShared s = {0};
  const int lines = gemm_lines(p);
  s.row_bytes = (p.rows + lines * p.strip_reach) * p.step_bytes;
  s.weight_bytes = p.strip_taps * p.tiling.columns * p.step_bytes;
  s.line_bytes = (s.row_bytes / lines + GEMM_ALIGNMENT - 1) / GEMM_ALIGNMENT * GEMM_ALIGNMENT;
  s.stage_bytes = lines * s.line_bytes;
  if (!p.tiling.resident) s.stage_bytes += s.weight_bytes;
  s.resident = p.stages * s.stage_bytes;
  s.inbox = s.resident + (p.tiling.resident ? (p.first.steps + p.second.steps) / p.strip_taps * s.weight_bytes : 0);
  s.inbox_bytes = p.rows * p.tiling.columns * 4 / p.tiling.split * (p.tiling.split - 1);
  if (p.across > 1) s.inbox_bytes = p.across * p.rows * 8;
  s.table = s.inbox + s.inbox_bytes;
  s.barriers = s.table + p.table_bytes;
  s.bytes = GEMM_ALIGNMENT + s.barriers + GEMM_BARRIER_BYTES;
  return s;
}

// Along one axis of a transposed convolution, the outputs q * stride + phase meet `taps` of its taps. The i-th of those
// is tap last_tap - i * stride, and reads input q + start + i.
typedef struct AxisPhase {
  int taps, last_tap, start;
} AxisPhase;

HOST_AND_KERNEL AxisPhase axis_phase(GemmAxis axis, int phase) {
  const int first_tap = (phase + axis.before) % axis.stride;
  AxisPhase result = {0};
  result.taps = (axis.taps - first_tap + axis.stride - 1) / axis.stride;
  if (axis.taps % axis.stride == 0) result.taps = axis.taps / axis.stride; // which is then a constant
  result.last_tap = first_tap + (result.taps - 1) * axis.stride;
  result.start = (phase + axis.before) / axis.stride - (result.taps - 1);
  return result;
}

// Where the first window starts, in the phase that starts earliest.
HOST_AND_KERNEL int axis_corner(GemmAxis axis, int transposed) {
  int corner = transposed ? axis_phase(axis, 0).start : -axis.before;
  for (int phase = 1; transposed && phase < axis.stride; ++phase)
    if (axis_phase(axis, phase).start < corner) corner = axis_phase(axis, phase).start;
  return corner;
}
