// What hopper_patch.cuh is compiled for, and how it lays out its weights and shared memory. That file explains the
// terms.
#pragma once

// The tuner's knobs.
typedef struct PatchTiling {
  int groups;    // warpgroups
  int squares;   // in a tile, side by side
  int stages;    // the patches that a warpgroup has room for
  int occupancy; // thread blocks for each multiprocessor
} PatchTiling;

typedef struct PatchAxis {
  int taps, stride, dilation;
} PatchAxis;

typedef struct PatchLayer {
  int columns, tile; // of its result, and of its sums; zeros for a follower that is not there
  int width;         // the neighbouring columns that a thread finishes at once
  int steps;         // of K
} PatchLayer;

typedef struct PatchParameters {
  PatchTiling tiling;
  PatchAxis y, x;
  int vectors; // of 8 channels, in an input pixel
  PatchLayer leader, follower;
  int ragged;         // a tile may hang over the edge of the result
  int span_y, span_x; // of a patch
  int pitch;          // the cells from one line of a patch to the next
  int plane_bytes;
} PatchParameters;

enum { SQUARE_SIDE = 8, PATCH_CELL_BYTES = 16 };

// A line holds its pixels in the order of their residues by the stride, so that neighbouring outputs read neighbouring
// cells.
HOST_AND_KERNEL int patch_cell(PatchParameters p, int y, int x) {
  return y * p.pitch + x % p.x.stride * (p.pitch / p.x.stride) + x / p.x.stride;
}

// The terms of K are numbered by vector and then by tap. This is where a square's first window has one.
HOST_AND_KERNEL int patch_term_offset(PatchParameters p, int term) {
  const int taps = p.y.taps * p.x.taps, tap = term % taps;
  return term / taps * p.plane_bytes +
         patch_cell(p, tap / p.x.taps * p.y.dilation, tap % p.x.taps * p.x.dilation) * PATCH_CELL_BYTES;
}

// A step takes two terms, and the one at the lower address must come first. Returns 0 or 1.
HOST_AND_KERNEL int patch_place_in_step(PatchParameters p, int term) {
  return patch_term_offset(p, term) > patch_term_offset(p, term ^ 1);
}

// Offsets into shared memory. A layer's weights are [8 of K][column] of 16 bytes. The patches come first because
// compute-sanitizer takes a wgmma's operand to be dense, and so sees a read past the end of the last one.
typedef struct PatchShared {
  int patch_bytes;                                  // of each of [warpgroup][stage], which is [vector][line][cell]
  int leader, follower, leader_bias, follower_bias; // these come from device memory as they are
  int weight_bytes;                                 // of those four
  int barrier;
  int bytes;
} PatchShared;

HOST_AND_KERNEL PatchShared patch_shared(PatchParameters p) {
  PatchShared s = {0};
  // If the terms are odd in number, the last step ends in a plane of zeros.
  s.patch_bytes = (p.vectors + p.vectors * p.y.taps * p.x.taps % 2) * p.plane_bytes;
  s.leader = (p.tiling.groups * p.tiling.stages * s.patch_bytes + 127) / 128 * 128;
  s.follower = s.leader + 32 * p.leader.steps * p.leader.tile;
  s.leader_bias = s.follower + 32 * p.follower.steps * p.follower.tile;
  s.follower_bias = s.leader_bias + 4 * p.leader.tile;
  s.barrier = s.follower_bias + 4 * p.follower.tile;
  s.weight_bytes = s.barrier - s.leader;
  s.bytes = s.barrier + 8;
  return s;
}
