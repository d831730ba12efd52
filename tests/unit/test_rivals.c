// Rival kernels are ranked by their own speed, on a card whose clock moves while they are timed.
#include "cuda/tune/rivals.h"
#include "unit.h"

enum { RIVALS = 4 };
static const double SHARES[RIVALS] = {1, 1.04, 0.93, 1.08};

typedef struct Card {
  double first, slowdown; // the first rival's time; and the factor on all times after `step` of them
  int step, timings;
} Card;

static double time_on(void *argument, int rival) {
  Card *card = argument;
  return card->first * SHARES[rival] * (card->timings++ < card->step ? 1 : card->slowdown);
}

static void a_step_of_the_clock_favours_nobody(Arena *arena) {
  (void)arena;
  for (int step = 1; step <= RIVALS; ++step)
    for (int slower = 0; slower < 2; ++slower) {
      Card card = {100, slower ? 1.15 : 0.87, step, 0};
      double times[RIVALS];
      time_rivals(time_on, &card, RIVALS, times);
      for (int i = 0; i < RIVALS; ++i) assert_float_equal(times[i], (slower ? 100 : 87) * SHARES[i], 1e-3);
    }
}

static void short_kernels_and_a_steady_clock_cost_little(Arena *arena) {
  (void)arena;
  Card brief = {10, 1, 0, 0}, steady = {100, 1, 0, 0};
  double times[RIVALS];
  time_rivals(time_on, &brief, RIVALS, times);
  time_rivals(time_on, &steady, RIVALS, times);
  assert_int_equal(brief.timings, RIVALS);
  assert_int_equal(steady.timings, RIVALS + 1);
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(a_step_of_the_clock_favours_nobody),
                                     UNIT_TEST(short_kernels_and_a_steady_clock_cost_little)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
