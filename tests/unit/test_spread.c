// Which launches are kept from sharing a multiprocessor, and which get idle blocks.
#include "cuda/backend.h"
#include "unit.h"

enum { SMALL = 90 << 10, HALF = 113 << 10, ALONE = HALF + 128, LARGE = 200 << 10 };

static const struct {
  int blocks, cluster, shared_bytes;
  double microseconds;
  bool takes_idle_blocks;
  int blocks_after, shared_bytes_after;
} launches[] = {{98, 0, SMALL, 4, true, 132, ALONE},  {106, 2, SMALL, 4, true, 106, SMALL},
                {106, 2, SMALL, 4, true, 132, ALONE}, {104, 4, SMALL, 4, true, 104, SMALL},
                {104, 4, SMALL, 4, true, 104, ALONE}, // its clusters could not cover the card
                {98, 0, SMALL, 4, true, 98, ALONE},   // the next would not fit beside it
                {98, 0, HALF, 4, true, 98, ALONE},    {98, 0, LARGE, 4, true, 98, LARGE},
                {128, 4, SMALL, 4, true, 128, SMALL}, // its clusters need two blocks on some
                {133, 0, SMALL, 4, true, 133, SMALL}, {28, 0, SMALL, 4, true, 28, SMALL},
                {98, 0, SMALL, 1.5, true, 98, SMALL}, {98, 0, SMALL, 0, true, 98, SMALL},
                {98, 0, SMALL, 4, false, 98, SMALL}};

static void launches_that_could_be_crowded_take_turns(Arena *arena) {
  Plan plan = {.arena = arena};
  Backend backend = {.arena = arena, .target = target_typical(90), .plan = &plan, .neighbour_slots.arena = arena};
  for (int i = 0; i < COUNT_OF(launches); ++i) {
    Step *step = plan_add_step(&plan, &plan.main, STEP_LAUNCH);
    step->launch = (Launch){.grid = {size_of(launches[i].blocks)},
                            .cluster = launches[i].cluster,
                            .shared_bytes = launches[i].shared_bytes,
                            .overlaps = true};
    step->label = arena_copy(arena, &(Label){.microseconds = launches[i].microseconds}, sizeof(Label));
    const NeighbourSlots slots = {.takes_idle_blocks = launches[i].takes_idle_blocks};
    table_put_pointer(&backend.neighbour_slots, step, arena_copy(arena, &slots, sizeof slots));
  }
  spread_blocks(&backend);
  for (int i = 0; i < COUNT_OF(launches); ++i) {
    assert_int_equal(plan.main.steps.items[i]->launch.grid[0].constant, launches[i].blocks_after);
    assert_int_equal(plan.main.steps.items[i]->launch.shared_bytes, launches[i].shared_bytes_after);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(launches_that_could_be_crowded_take_turns)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
