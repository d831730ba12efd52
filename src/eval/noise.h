// Noise in a graph's values, with which the guard learns how sensitive a model is.
#pragma once

#include "eval/noise_step.cuh"
#include "eval/tensor.h"

// How far each float value of the main graph may move, by value id. A value with neither is left alone.
typedef struct Noise {
  double *relative, *absolute;
  bool spare_whole_numbers;
  bool breaks_ties; // equal elements of different values move apart
  int trial;        // each odd one mirrors the one before it
} Noise;

static inline bool is_noisy(const Noise *noise, int id) { return noise->relative[id] > 0 || noise->absolute[id] > 0; }

NoiseStep noise_step(const Noise *noise, int id);

// A disturbed copy of a float32 or float64 tensor.
Tensor noise_apply(Memory *memory, const Tensor *x, NoiseStep step);
