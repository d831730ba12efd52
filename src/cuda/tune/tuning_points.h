// The shapes at which a range is tuned.
#pragma once

#include "ir/graph.h"

typedef struct TuningPoints {
  Vec(Bindings *) list;
  Vec(bool) is_tuned; // for each: it is a profile's tuned shapes
} TuningPoints;

// Each profile's tuned shapes, the first profile's first. With `steps` above 0, also up to that many on the way from
// there to each end of the range, each about twice or half the size of the one before.
TuningPoints tuning_points(Arena *arena, const Module *module, int steps);
