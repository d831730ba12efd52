// The compile-time parameters of the two Hopper attention kernels, which know them as P, and their shared memory.
#pragma once

#include "attention_parameters.cuh"

typedef struct HopperAttention {
  int groups;            // warpgroups that multiply, each with 64 queries
  int key_element_bytes; // 2, or 1 for queries and keys in FP8. Values and weights always have 2
  int row_bytes;         // TMA cuts a head into slabs of this width, which is that of their swizzle
  int stages;            // blocks of keys and values in shared memory
  int query_sets;        // tiles of queries in shared memory

  // ---- hopper_attention.cuh alone ----
  int tiles;         // of queries that a block takes in turn, if all the keys stay in shared memory
  int occupancy;     // blocks on one multiprocessor
  int early_release; // the next kernel may start as soon as this one has

  // ---- hopper_pipeline.cuh alone ----
  int run;       // consecutive tiles that a block takes before it strides on
  int paired;    // two blocks of a cluster each fetch half of the keys and values for both
  int tail;      // the blocks, or pairs, if they share the tiles of a last, partial wave; else 0
  int ping_pong; // the warpgroups issue their products in strict turns
  int lazy;      // see hopper_lazy_weights.cuh
  int ones;      // the values have 8 more columns, of ones, which add up the weights
  int producer_registers, consumer_registers; // after setmaxnreg, or 0 without it
} HopperAttention;

enum { ATTENTION_FEWEST_SHARED_STEPS = 4 }; // of a block's share of a `tail`

// Of a thread. The ones are the first 8 columns of a second slab.
HOST_AND_KERNEL int hopper_attention_sums(AttentionParameters a, HopperAttention p) {
  return p.ones ? p.row_bytes / 4 + 4 : a.columns / 2;
}

// Offsets from a base that is a multiple of 1024, and sizes, in bytes.
typedef struct HopperAttentionShared {
  int key_slabs, value_slabs, slab_bytes; // of one stage
  int query_bytes, key_bytes, value_bytes;
  int queries, keys, values, ones, barriers, notes;
  int bytes; // with room to align the base
} HopperAttentionShared;

HOST_AND_KERNEL HopperAttentionShared hopper_attention_shared(AttentionParameters a, HopperAttention p) {
  HopperAttentionShared s = {0};
  s.key_slabs = (p.key_element_bytes * a.depth + p.row_bytes - 1) / p.row_bytes;
  s.value_slabs = (2 * a.columns + p.row_bytes - 1) / p.row_bytes;
  s.slab_bytes = a.keys * p.row_bytes;
  s.query_bytes = s.key_slabs * 64 * p.groups * p.row_bytes;
  s.key_bytes = s.key_slabs * s.slab_bytes;
  s.value_bytes = s.value_slabs * s.slab_bytes;
  s.keys = s.queries + p.query_sets * s.query_bytes;
  s.values = s.keys + p.stages * s.key_bytes;
  s.ones = s.values + p.stages * s.value_bytes;
  s.barriers = s.ones + p.ones * 16 * p.row_bytes;
  s.notes = s.barriers + 16 * (2 * p.stages + p.query_sets);
  s.bytes = s.notes + 8 * p.stages + 1024;
  return s;
}
