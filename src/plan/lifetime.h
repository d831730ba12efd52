// When each buffer holds something that is still needed.
#pragma once

#include "plan/plan.h"

// Steps are numbered from 1 in the order in which they are written, so both branches of an IF have numbers of their
// own. Both ends are included. `first` is 0 for a buffer that no step uses.
typedef struct Lifetime {
  int first, last;
} Lifetime;

// One for each of the plan's buffers. A buffer that may carry a value into a loop, out of it or from one trip to the
// next lives through the whole loop, and any lives through the steps that may run at the same time as its own.
Lifetime *plan_lifetimes(Arena *arena, const Plan *plan);
