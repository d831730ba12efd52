// What expanded_int8.cuh is compiled for, and how it lays out its weights and shared memory. That file explains the
// terms.
#pragma once

typedef struct DottedParameters {
  int tile_x; // the outputs across a strip
  int warps;
  int input_bytes; // of one pixel's channels
  int channels;    // of the depthwise convolution
  int output_bytes;
  int taps_y, taps_x, stride_y, stride_x;
  int first, end;           // the pixels of a strip's span that may lie within the image
  int safe_first, safe_end; // and those that always do
  int ragged;               // a strip may hang over the edge of the result
  int occupancy;
} DottedParameters;

enum { WARP_CHANNELS = 16, BLOCK_STRIPS = 4, COLUMN_TAPS = 4, INPUT_STAGES = 3 };

// In 32-bit words. Each lane of each warp has `steps` fragments of 4 words, and each channel has a `record`.
typedef struct DottedWeights {
  int steps;
  int bias, columns, last_row; // within a record
  int record;
} DottedWeights;

HOST_AND_KERNEL DottedWeights dotted_weights(DottedParameters p) {
  DottedWeights w = {0};
  w.steps = (p.input_bytes + 31) / 32;
  w.columns = w.bias + 1;
  w.last_row = w.columns + p.taps_x;
  w.record = (w.last_row + (p.taps_y > COLUMN_TAPS ? 2 : 0) + 3) / 4 * 4;
  return w;
}

// In bytes. The pitches keep neighbouring pixels and strips in different banks.
typedef struct DottedShared {
  int input_pitch, strip_pitch, stage_bytes; // INPUT_STAGES of [strip][pixel][channel]
  int outputs, output_pitch, row_bytes;      // two of [pixel][strip][channel]
  int bytes;
} DottedShared;

HOST_AND_KERNEL DottedShared dotted_shared(DottedParameters p) {
  DottedShared s = {0};
  s.input_pitch = 16 * ((p.input_bytes + 15) / 16 | 1);
  s.strip_pitch = ((p.end - p.first + 1) / 2 | 1) * 2 * s.input_pitch;
  s.stage_bytes = BLOCK_STRIPS * s.strip_pitch;
  s.outputs = INPUT_STAGES * s.stage_bytes + 64; // the last ldmatrix may read that far
  s.output_pitch = WARP_CHANNELS * p.output_bytes * (p.warps | 1);
  s.row_bytes = p.tile_x * BLOCK_STRIPS * s.output_pitch;
  s.bytes = s.outputs + 2 * s.row_bytes;
  return s;
}
