// What hopper_chain.cuh is compiled for, beside the leader's GemmParameters, and how it lays out shared memory.
#pragma once

typedef struct ChainParameters {
  int row_sets; // places for a unit's rows
  // A vector's constants in 16-byte words, for the leader and the follower, if they wait in a table; otherwise zeros.
  int table_words[2];
  // Of the follower:
  int element_bytes, has_bias;
  int columns, padded_columns; // of the product, and of its packed weights
  int tile, width;             // the columns of its sums, and those that a thread finishes at once
} ChainParameters;

enum { CHAIN_SLAB_BYTES = 128, CHAIN_MOST_ROW_SETS = 3 }; // a slab is that much of the follower's K

// Offsets from a start that is aligned to GEMM_ALIGNMENT. The sets of rows come first, and then the stages of weights.
// The barriers are a `full` and an `empty` one for each stage, and then for each set. The tables are last.
typedef struct ChainShared {
  int rounds, slabs;                // of the leader's columns; of the follower's K in one round
  int set_bytes, slab_bytes;        // a slab of the follower's weights
  int leader_bytes, follower_bytes; // the two parts of a round's weights
  int weights_stay, stage_bytes;    // the stages hold all parts, each at its own size; or else one of either
  int weights, barriers, table, follower_table;
  int bytes; // to launch with
} ChainShared;

HOST_AND_KERNEL ChainShared chain_shared(GemmParameters p, ChainParameters chain) {
  const int depth = (p.first.steps + p.second.steps) * p.step_bytes;
  ChainShared s = {0};
  s.rounds = (p.columns + p.tiling.columns - 1) / p.tiling.columns;
  s.slabs = p.tiling.columns / (8 * p.width);
  s.set_bytes = p.rows * depth;
  s.slab_bytes = chain.tile * CHAIN_SLAB_BYTES;
  s.leader_bytes = p.tiling.columns * depth;
  s.follower_bytes = s.slabs * s.slab_bytes;
  s.weights_stay = p.stages == 2 * s.rounds;
  s.stage_bytes = s.leader_bytes > s.follower_bytes ? s.leader_bytes : s.follower_bytes;
  s.weights = chain.row_sets * s.set_bytes;
  s.barriers = s.weights + (s.weights_stay ? s.rounds * (s.leader_bytes + s.follower_bytes) : p.stages * s.stage_bytes);
  s.table = s.barriers + GEMM_BARRIER_BYTES;
  s.follower_table = s.table + 16 * chain.table_words[0] * (s.rounds * p.tiling.columns / p.width);
  s.bytes = GEMM_ALIGNMENT + s.follower_table + 16 * chain.table_words[1] * (chain.tile / chain.width);
  return s;
}
