// What the files of the tactic for expanded.cuh share.
#pragma once

#include "cuda/tactics/depthwise/depthwise.h"
#include "cuda/tactics/fused/pointwise.h"

#include "cuda/tactics/depthwise/expanded_parameters.cuh"

// The first two parts of a merged group.
typedef struct Expanded {
  Pointwise expansion;
  const Depthwise *depthwise;
} Expanded;

Expanded expanded_of(const Group *group);
// The tiles of an image along an axis, where 0 is y and 1 is x.
Size expanded_tiles_along(const Expanded *e, int which, int tile);
// False if the tiling cannot serve the layers.
bool expanded_parameters(const Backend *backend, const Expanded *e, const ExpandedTiling *tiling,
                         ExpandedParameters *p);
void expanded_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates);
