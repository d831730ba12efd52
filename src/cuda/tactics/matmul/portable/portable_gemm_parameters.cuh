// What portable_gemm.cuh is compiled for, and how it lays out shared memory. That file explains the terms.
#pragma once

// The tuner's knobs.
typedef struct BlockTiling {
  int warps_m, warps_n, warp_rows, warp_columns;
  int step_bytes, stages;
  int pipelined; // a warp loads its next fragments while it multiplies, across the barrier too
  int direct;    // results go to the epilogue from their registers
  int split;     // unless this is 0, K is split until there are this many blocks for each multiprocessor
} BlockTiling;

typedef struct BlockParameters {
  BlockTiling tiling;

  // ---- The problem ----
  int element_bytes, has_bias;
  int spatial, transposed, phases, groups; // the axes that a window moves along are 0 for a pointwise product
  int batched, b_transposed;               // B is an input; and it has its columns innermost
  int shortcut_chunks;                     // of a second product, which end K
  int ragged;                              // a row may end within a chunk
  int reread;                              // neighbouring taps follow so closely that L1 still has their pixels
  int promotes;                            // each FP8 product is added to its sums in float32

  // ---- What follows from both ----
  int rows, columns, threads, occupancy;
  int used_stages;                // fewer than the ring's, if K is short
  int whole_steps, whole_columns; // no tile hangs over the end of a tap's channels, or of the columns
  int width;                      // the neighbouring columns that a thread finishes at once
  int ahead;                      // vectors, or rows if direct, whose epilogue operands are loaded early
} BlockParameters;

enum { CHUNK_BYTES = 16, SLAB_ROWS = 16 };

// A stage has A's rows and then B's. A B that has its columns innermost stays so, in rows that are padded against bank
// conflicts. The warps' slabs of results, whose rows are padded too, later take the stages' place.
typedef struct BlockShared {
  int a_bytes, b_rows, b_pitch, stage_bytes;
  int slab_pitch; // in floats
  int bytes;
} BlockShared;

HOST_AND_KERNEL BlockShared block_shared(BlockParameters p) {
  BlockShared s = {0};
  s.a_bytes = p.rows * p.tiling.step_bytes;
  s.b_rows = p.b_transposed ? p.tiling.step_bytes / p.element_bytes : p.columns;
  s.b_pitch = p.b_transposed ? (p.columns + 8) * p.element_bytes : p.tiling.step_bytes;
  s.stage_bytes = s.a_bytes + s.b_rows * s.b_pitch;
  s.slab_pitch = p.tiling.warp_columns + 8;
  const int slabs = p.tiling.direct ? 0 : p.threads / 32 * SLAB_ROWS * s.slab_pitch * 4;
  s.bytes = p.used_stages * s.stage_bytes > slabs ? p.used_stages * s.stage_bytes : slabs;
  return s;
}
