// The convolution that repair.cuh computes again.
#pragma once

typedef struct RepairParameters {
  int spatial, transposed; // the window's axes, and whether the convolution is transposed
  int taps, groups;
  int channels, columns; // of one group
} RepairParameters;
