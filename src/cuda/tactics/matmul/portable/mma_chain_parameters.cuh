// What mma_chain.cuh is compiled for, and how it lays out shared memory. That file explains the terms.
#pragma once

// The tuner's knobs.
typedef struct Crew {
  int warps, occupancy; // of a thread block; thread blocks for each multiprocessor
  int blocks;           // of 16 rows, that a warp has at a time
} Crew;

// One of the two products.
typedef struct Link {
  int element_bytes, has_bias;
  int chunks, shortcut_chunks; // of K, of 16 bytes each; and those among them that a second input supplies
  int columns, padded_columns;
  int width; // the neighbouring columns that a thread finishes at once
} Link;

typedef struct MmaChainParameters {
  Crew crew;
  Link leader, follower;
} MmaChainParameters;

enum { SPAN_BYTES = 64, ROUND_SPANS = 2 };

// The weights of both products, each as [span][column][SPAN_BYTES], and swizzled.
typedef struct MmaChainShared {
  int spans, rounds; // of the leader's K, and of its columns
  int follower, bytes;
} MmaChainShared;

HOST_AND_KERNEL MmaChainShared mma_chain_shared(MmaChainParameters p) {
  MmaChainShared s = {0};
  s.spans = (p.leader.chunks + 3) / 4;
  s.rounds = p.leader.padded_columns / (ROUND_SPANS * 4 * p.leader.width);
  s.follower = s.spans * p.leader.padded_columns * SPAN_BYTES;
  s.bytes = s.follower + s.rounds * ROUND_SPANS * p.follower.padded_columns * SPAN_BYTES;
  return s;
}
