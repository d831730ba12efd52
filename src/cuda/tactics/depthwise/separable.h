// What the files of the tactic for separable.cuh share.
#pragma once

#include "cuda/tactics/depthwise/depthwise.h"
#include "cuda/tactics/fused/pointwise.h"

#include "cuda/tactics/depthwise/separable_parameters.cuh"

// The group's parts are the expansion, the depthwise convolution and the projection, without any that is missing.
typedef struct Separable {
  Pointwise expansion, projection; // all zeros if missing
  const Depthwise *depthwise;
  DType type; // of the tensors between them
} Separable;

// False if the tiling cannot serve the group.
bool separable_parameters(const Backend *backend, const Group *group, const SeparableTiling *tiling,
                          SeparableParameters *p);
Size separable_blocks(const Separable *s, const SeparableTiling *tiling);
void separable_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates);
