// The compile-time parameters of mma_attention.cuh, which knows them as P, and its shared memory.
#pragma once

#include "attention_parameters.cuh"

typedef struct MmaAttention {
  int warps, tiles;  // each warp has that many tiles of 16 queries
  int element_bytes; // of the operands in memory
  int exact;         // the products are float32 multiply-adds, and tensor cores are not used
  int parts;         // into which the depth of the queries and keys is cut, if it is too great to hold whole
  int stages;        // 1 or 2; 2 if there are several parts
  int teams;         // of that many warps each, which have the same queries and take turns at the blocks of keys
  int occupancy;     // blocks on one multiprocessor
} MmaAttention;

// Offsets and sizes in bytes. Rows are padded by 16 bytes against bank conflicts.
typedef struct MmaAttentionShared {
  int part_bytes, key_pitch, value_pitch;
  int query_bytes, key_bytes, value_bytes; // of one stage
  int queries, keys, values, team_bytes;   // within a team's region, which holds its results at the end
  int bytes;
} MmaAttentionShared;

HOST_AND_KERNEL MmaAttentionShared mma_attention_shared(AttentionParameters a, MmaAttention p) {
  MmaAttentionShared s = {0};
  s.part_bytes = (a.depth * p.element_bytes + 32 * p.parts - 1) / (32 * p.parts) * 32;
  s.key_pitch = s.part_bytes + 16;
  s.value_pitch = (a.columns + 15) / 16 * 16 * p.element_bytes + 16;
  s.query_bytes = 16 * p.tiles * p.warps * s.key_pitch;
  s.key_bytes = a.keys * s.key_pitch;
  s.value_bytes = a.keys * s.value_pitch;
  s.keys = s.queries + (p.parts > 1 ? p.stages : 1) * s.query_bytes;
  s.values = s.keys + p.stages * s.key_bytes;
  const int operands = s.values + (p.parts > 1 ? 1 : p.stages) * s.value_bytes;
  const int results = p.teams > 1 ? 32 * p.warps * p.tiles * (a.columns / 2 + 4) * 4 : 0;
  s.team_bytes = operands > results ? operands : results;
  s.bytes = p.teams * s.team_bytes;
  return s;
}
