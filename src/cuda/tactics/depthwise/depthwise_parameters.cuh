// What depthwise.cuh is compiled for. That file explains the terms.
#pragma once

// The tuner's knobs.
typedef struct Blocking {
  int width;          // the neighbouring columns that a thread computes
  int tile_y, tile_x; // for this many outputs
  int band;           // the rows of taps whose weights are in registers at once
  int early;          // the next kernel may start as soon as this one has
} Blocking;

typedef struct DepthwiseParameters {
  Blocking blocking;
  int taps_y, taps_x, stride_y, stride_x;
  int group_channels, group_columns;
  int columns, padded_columns; // of all groups, and of the packed weights
  int has_bias;
  int dotted; // integers are multiplied four taps at a time
  int threads, occupancy;
} DepthwiseParameters;
