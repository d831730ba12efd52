// The parameters of group_norm.cuh.
#pragma once

typedef struct NormParameters {
  int channels, group_channels;
  int width;         // the channels in a vector, which is 16 bytes of the input
  int atom;          // the neighbouring channels that always share both a vector and a group
  int slab_vectors;  // a block's share of the channels: whole groups
  int lanes;         // the threads that have the same vector of different pixels
  int threads;       // lanes * slab_vectors, rounded up to whole warps
  int occupancy;     // blocks for each multiprocessor
  int batch;         // the pixels that a thread loads at once
  int ahead;         // for how many of those it loads the epilogue's operands at once
  int reads_moments; // the statistics come from an earlier kernel's partial moments, and not from the pixels
  int tile_slots;    // if that kernel is a product: the slots that each of its tiles has for an image. Otherwise 0
  int applies;       // it normalises the pixels. Otherwise it writes partial moments
  int backwards;     // it applies from the last pixel to the first
  int shares_early;  // the epilogue's constants are weights, which need not wait for the kernel before
  int cluster;       // the blocks that share a slab's pixels and exchange their moments; 1 for none
} NormParameters;

// A unit is what statistics are wanted for: a group to normalise by, or an atom to pass on.
HOST_AND_KERNEL int norm_unit_atoms(NormParameters p) { return p.applies ? p.group_channels / p.atom : 1; }
HOST_AND_KERNEL int norm_units(NormParameters p) { return p.slab_vectors * p.width / p.atom / norm_unit_atoms(p); }

// The neighbouring threads that merge one unit.
HOST_AND_KERNEL int norm_team(NormParameters p) {
  int size = 32;
  while (size > 1 && size * norm_units(p) > p.threads) size /= 2;
  return size;
}

// Offsets into shared memory.
typedef struct NormShared {
  int totals;  // [cluster][units] of count, mean and M2, in 16 bytes
  int entries; // [lanes][atoms of the slab] of mean and M2
  int counts;  // [lanes]
  int barrier; // counts the bytes of `totals` that a cluster has delivered
  int bytes;
} NormShared;

HOST_AND_KERNEL NormShared norm_shared(NormParameters p) {
  NormShared s = {0};
  s.entries = s.totals + p.cluster * norm_units(p) * 16;
  s.barrier = s.entries + p.lanes * p.slab_vectors * p.width / p.atom * 8;
  s.counts = s.barrier + 8;
  s.bytes = s.counts + p.lanes * 4;
  return s;
}
