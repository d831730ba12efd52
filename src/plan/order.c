#include "plan/order.h"

void clock_wait_for(LaneClock *clock, const Step *step, int index, const LaneClock *before) {
  for (int lane = 0; lane < MOST_STEP_LANES; ++lane)
    clock->ended[lane] = (int)max_i64(clock->ended[lane], lane == step->lane ? index + 1 : before->ended[lane]);
}

int *plan_last_concurrent(Arena *arena, const Plan *plan) {
  Step *const *steps = plan->main.steps.items;
  const int count = plan->main.steps.count;
  LaneClock *clocks = arena_new(arena, LaneClock, count), lanes[MOST_STEP_LANES] = {0};
  int *last = arena_new(arena, int, count);
  for (int i = 0; i < count; ++i) {
    LaneClock *lane = &lanes[steps[i]->lane];
    vec_each (earlier, &steps[i]->after) clock_wait_for(lane, steps[*earlier], *earlier, &clocks[*earlier]);
    clocks[i] = *lane;
    clock_wait_for(lane, steps[i], i, &clocks[i]);
    last[i] = i;
  }
  // From the end, each step is the answer for those that it does not wait for and that no later step has taken.
  for (int lane = 0; lane < MOST_STEP_LANES; ++lane)
    for (int later = count - 1, open = count; later >= 0; --later)
      for (open = (int)min_i64(open, later); open > clocks[later].ended[lane]; --open)
        if (steps[open - 1]->lane == lane) last[open - 1] = later;
  return last;
}
