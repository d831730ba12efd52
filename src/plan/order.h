// What the dependencies of the main block's steps say about which of them may be running at once.
#pragma once

#include "plan/plan.h"

// For each lane, how many of the main block's steps there are up to its latest one that is known to have ended.
typedef struct LaneClock {
  int ended[MOST_STEP_LANES];
} LaneClock;

// What is known once that step, whose own clock is `before`, has ended as well.
void clock_wait_for(LaneClock *clock, const Step *step, int index, const LaneClock *before);

// For each step of the main block, the last one that may run at the same time, or else itself.
int *plan_last_concurrent(Arena *arena, const Plan *plan);
