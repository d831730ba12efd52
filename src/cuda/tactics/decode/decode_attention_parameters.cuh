// The compile-time parameters of decode_attention.cuh.
#pragma once

#include "weight_units_parameters.cuh"

enum { TILE_QUERIES = 8, TILE_KEYS = 16, MOST_NEW_KEYS = 16, MOST_SPLITS = 32 };

typedef struct DecodeAttention {
  int operand;      // OPERAND_F16, OPERAND_BF16 or OPERAND_TF32
  int depth, width; // of a key and of a value
  int group;        // the query heads that share a key head
  int warps, occupancy;
  int causal, windowed, capped, masked, sinks, zero_masked_rows;
  int appends; // 1 if some keys and values are new, and are stored as they are computed
  int clears;  // 1 if what follows the new ones is zeros, and not what the cache held
  int copies;  // 1 if the cache is not where its next value goes
} DecodeAttention;

// A partial result is a row of `width` sums, then the highest score and the total weight, and padding.
HOST_AND_KERNEL int partial_floats(DecodeAttention p) { return p.width + 4; }

// Offsets in shared memory.
typedef struct DecodeAttentionShared {
  int queries, keys, values, partials, is_last, bytes;
} DecodeAttentionShared;

HOST_AND_KERNEL DecodeAttentionShared decode_attention_shared(DecodeAttention p) {
  const int element_bytes = p.operand == OPERAND_TF32 ? 4 : 2, new_keys = p.appends ? MOST_NEW_KEYS : 0;
  DecodeAttentionShared s = {0};
  s.keys = TILE_QUERIES * p.depth * element_bytes;
  s.values = s.keys + new_keys * p.depth * element_bytes;
  s.partials = s.values + new_keys * p.width * element_bytes;
  s.is_last = s.partials + p.warps * TILE_QUERIES * partial_floats(p) * 4;
  s.bytes = s.is_last + 16;
  return s;
}
