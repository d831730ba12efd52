// What the files of the tactic for separable.cuh share.
#pragma once

#include "cuda/tactics/depthwise/depthwise.h"
#include "cuda/tactics/fused/pointwise.h"

#include "cuda/tactics/depthwise/separable_parameters.cuh"

// The group's parts are the expansion, the depthwise convolution and the projection, of which the first may be missing.
typedef struct Separable {
  Pointwise expansion; // all zeros if missing
  Pointwise projection;
  const Depthwise *depthwise;
  DType type; // of the tensors between them
} Separable;

// True for a depthwise convolution that a kernel with its neighbours can do.
bool separable_suits(const Group *group);
// The pointwise layer before such a convolution, or NULL if that cannot join it.
const Group *separable_find_expansion(const Fuser *fuser, const Group *middle, Pointwise *expansion);

// False if the tiling cannot serve the group.
bool separable_parameters(const Backend *backend, const Group *group, const SeparableTiling *tiling,
                          SeparableParameters *p);
Size separable_blocks(const Separable *s, const SeparableTiling *tiling);
void separable_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates);
