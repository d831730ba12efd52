// What expanded.cuh is compiled for, and how it lays out its weights and shared memory. That file explains the terms.
#pragma once

// The tuner's knobs.
typedef struct ExpandedTiling {
  int tile_y, tile_x; // the outputs that a thread computes, for two neighbouring channels
  int warps;
  int rounds; // the chunks that a warp takes, one after another
  int wgmma;  // four warps expand together
} ExpandedTiling;

typedef struct ExpandedParameters {
  ExpandedTiling tiling;

  // ---- The problem ----
  int inputs, channels; // before the expansion, and after it
  int taps_y, taps_x, stride_y, stride_x;

  // ---- What follows from both ----
  int span_y, span_x;          // the inputs that a tile's windows cover
  int first_sure, end_sure;    // these columns of every span lie within the image
  int ragged;                  // a tile may hang over the right edge of the result
  int steps;                   // of 16 inputs
  int chunks, shares;          // the chunks are divided among `shares` blocks
  int line_bytes, plane_bytes; // of the four spans, for 8 inputs
  int occupancy;
} ExpandedParameters;

enum { EXPANDED_CHUNK = 16 };                           // channels
enum { EXPANDED_TILES = 4 };                            // of a block
enum { EXPANDED_PAIR_BYTES = 2 * EXPANDED_TILES * 16 }; // two neighbouring pixels of each span, for 8 inputs

// A chunk's weights are the expansion's fragments, as [step][lane] of 16 bytes, and then
// floats, as [channel][twice] for the expansion's bias and [the depthwise bias, and each tap][channel].
HOST_AND_KERNEL int expanded_fragment_bytes(ExpandedParameters p) { return p.steps * 32 * 16; }
HOST_AND_KERNEL int expanded_chunk_bytes(ExpandedParameters p) {
  return expanded_fragment_bytes(p) + (3 + p.taps_y * p.taps_x) * EXPANDED_CHUNK * 4;
}

// Shared memory is [8 inputs][line][pair][tile][pixel of the pair] of 16 bytes. ldmatrix may read one pair too many.
HOST_AND_KERNEL int expanded_shared_bytes(ExpandedParameters p) {
  return 2 * p.steps * p.plane_bytes + EXPANDED_PAIR_BYTES;
}
