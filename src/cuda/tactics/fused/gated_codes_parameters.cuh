// What gated_codes.cuh is compiled for, and how it lays out its weights and shared memory. That file explains the
// terms.
#pragma once

// The tuner's knobs.
typedef struct GatedTiling {
  int warps_down, warps_across;
  int warp_16s; // a warp has WARP_ROWS pixels by this many groups of 16 columns
  int steps;    // in a chunk
} GatedTiling;

typedef struct GatedParameters {
  GatedTiling tiling;
  int channels, columns;
  int chunks, slices; // of the channels, and of the columns
  int stages;
  int occupancy;
} GatedParameters;

enum { WARP_ROWS = 32, STEP_CHANNELS = 16, GROUP_BYTES = 32 * 16 };
// A decoded value is this many powers of two smaller than its code, and so below 1.
enum { DECODING_SHIFT = 9 };

// Offsets into a stage of shared memory. Up to `gates`, it is a copy of a chunk's weights.
typedef struct GatedStage {
  int fragments;     // [step][group of columns][lane] of 16 bytes
  int offsets;       // [channel] of float16
  int gates;         // likewise
  int pixels, pitch; // [pixel][channel], padded so that neighbouring pixels fall in different banks
  int bytes;
} GatedStage;

HOST_AND_KERNEL GatedStage gated_stage(GatedTiling t) {
  GatedStage s = {0};
  s.offsets = s.fragments + t.steps * t.warps_across * t.warp_16s * GROUP_BYTES;
  s.gates = s.offsets + t.steps * STEP_CHANNELS * 2;
  s.pixels = s.gates + t.steps * STEP_CHANNELS * 2;
  s.pitch = (t.steps | 1) * STEP_CHANNELS;
  s.bytes = s.pixels + t.warps_down * WARP_ROWS * s.pitch;
  return s;
}
