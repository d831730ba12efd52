// What separable.cuh is compiled for, and how it lays out its weights and shared memory. That file explains the terms.
#pragma once

// The tuner's knobs.
typedef struct SeparableTiling {
  int tile_y, tile_x; // of outputs
  int threads;
  int planes; // in a chunk
  int strip;  // the outputs, one above the other, that a thread convolves at once
} SeparableTiling;

typedef struct SeparableParameters {
  SeparableTiling tiling;

  // ---- The problem ----
  int inputs;   // the channels that are expanded; 0 without an expansion
  int channels; // of the depthwise convolution
  int outputs;  // the columns of the projection
  int taps_y, taps_x, stride_y, stride_x;

  // ---- What follows from both ----
  int window_y, window_x;                // the most of a tile's span that lies within the image
  int ragged;                            // a tile may hang over the edge of the result
  int width;                             // the channels that a thread convolves
  int expanded_blocks;                   // the blocks of 16 pixels that a warp expands at once
  int warps_down, warp_blocks, warp_16s; // of the projection: a warp has blocks of 16 pixels by groups of 16 columns
  int occupancy;
} SeparableParameters;

enum { PLANE_CHANNELS = 32, PIXEL_BYTES = 2 * PLANE_CHANNELS, FRAGMENT_BYTES = 32 * 16 };

HOST_AND_KERNEL int divide_up(int a, int b) { return (a + b - 1) / b; }

typedef struct SeparableShape {
  int span_y, span_x; // the inputs that a tile's windows cover
  int pitch, slots;   // of a line of the span, and of a plane
  int chunks;
  int input_steps, input_rows; // 16 channels each; the window's pixels, in whole rounds of a warp
  int output_16s, output_rows; // with the padding that gives all warps the same
} SeparableShape;

HOST_AND_KERNEL SeparableShape separable_shape(SeparableParameters p) {
  SeparableShape s = {0};
  s.span_y = (p.tiling.tile_y - 1) * p.stride_y + p.taps_y;
  s.span_x = (p.tiling.tile_x - 1) * p.stride_x + p.taps_x;
  s.pitch = divide_up(s.span_x, p.stride_x) * p.stride_x;
  s.slots = s.span_y * s.pitch;
  s.chunks = divide_up(p.channels, p.tiling.planes * PLANE_CHANNELS);
  s.input_steps = divide_up(p.inputs, 16);
  if (p.inputs) s.input_rows = divide_up(p.window_y * p.window_x, 16 * p.expanded_blocks) * 16 * p.expanded_blocks;
  s.output_16s = divide_up(p.outputs, 16 * p.warp_16s) * p.warp_16s;
  s.output_rows = p.warps_down * p.warp_blocks * 16;
  return s;
}

// The weights of one round: the projection's for the chunk before, and the others for the round's own. A fragment is 16
// bytes for each lane of a warp.
typedef struct SeparableRound {
  int projection; // [plane][8 columns] fragments of 32 channels
  int expansion;  // [plane][input step][2] fragments of 16 columns
  int floats;     // [the expansion's bias, the depthwise bias, and each tap][channel of the chunk]
  int bytes;
} SeparableRound;

HOST_AND_KERNEL SeparableRound separable_round(SeparableParameters p) {
  const SeparableShape shape = separable_shape(p);
  SeparableRound r = {0};
  r.expansion = r.projection + p.tiling.planes * 2 * shape.output_16s * FRAGMENT_BYTES;
  r.floats = r.expansion + p.tiling.planes * shape.input_steps * 2 * FRAGMENT_BYTES;
  r.bytes = r.floats + (2 + p.taps_y * p.taps_x) * p.tiling.planes * PLANE_CHANNELS * 4;
  return r;
}

// Offsets into shared memory.
typedef struct SeparableShared {
  int rounds;              // two rounds' weights
  int spans, span_bytes;   // [plane][slot][channel]; twice, if they are loaded and there are several chunks
  int convolved;           // [plane][output row][channel]
  int inputs, input_pitch; // [8 channels][input row], padded so that neighbouring channels fall in different banks
  int slots;               // [input row] of 16 bits: the slot that its expansion goes to, if that is below `slots`
  int bytes;
} SeparableShared;

HOST_AND_KERNEL SeparableShared separable_shared(SeparableParameters p) {
  const SeparableShape shape = separable_shape(p);
  SeparableShared s = {0};
  s.spans = s.rounds + 2 * separable_round(p).bytes;
  s.span_bytes = p.tiling.planes * shape.slots * PIXEL_BYTES;
  s.convolved = s.spans + (p.inputs || shape.chunks == 1 ? 1 : 2) * s.span_bytes;
  s.inputs = s.convolved + p.tiling.planes * shape.output_rows * PIXEL_BYTES;
  s.input_pitch = shape.input_rows * 16 + 16;
  s.slots = s.inputs + 2 * shape.input_steps * s.input_pitch;
  s.bytes = s.slots + 2 * shape.input_rows;
  return s;
}
