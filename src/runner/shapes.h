// The shapes at which the guard runs a model, and what a run on the host costs there.
#pragma once

#include "ir/graph.h"

typedef struct Cost {
  double operations;
  double bytes; // of the tensors alive at once, without constants
  bool valid;   // no check that depends on shapes alone fails
} Cost;

// About a tenth of a second on a many-core host.
#define CHEAP_OPERATIONS 4e10

// Sizes that depend on data count as 1, and so do the trips of a loop that has a condition.
Cost cost_of(const Module *module, Bindings *bindings);

typedef enum ShapeChoice {
  SHAPES_USEFUL, // the tuned ones, with no varying extent below 2, and made smaller if they are not cheap
  SHAPES_ODD,    // a little larger than those, and odd where the model allows it
  SHAPES_MIN,
  SHAPES_OPT,
  SHAPES_MAX
} ShapeChoice;

// Divides the bound extents other than batches by 4, down to 4. Returns false if the model allows none to shrink.
bool shapes_shrink(const Module *module, int profile, Bindings *bindings);

// Binds the inputs' symbols within the profile.
void shapes_choose(const Module *module, int profile, ShapeChoice choice, Bindings *bindings);
