#include "cuda/tune/rivals.h"

#include <math.h>

// The first rival is the yardstick. If its time has moved once the others are done, each of those is timed again
// between two runs of it, and all are scaled to its best time.
void time_rivals(RivalTimer timer, void *argument, int count, double *times) {
  const double long_microseconds = 25, steady_share = 0.02; // shorter kernels do not reach the limit in a trial
  for (int i = 0; i < count; ++i) times[i] = timer(argument, i);
  if (count == 1 || times[0] < long_microseconds) return;
  double before = timer(argument, 0);
  if (fabs(before - times[0]) <= steady_share * before) return;
  times[0] = fmin(times[0], before);
  for (int i = 1; i < count; ++i) {
    const double own = timer(argument, i), after = timer(argument, 0);
    times[i] = 2 * own / (before + after);
    times[0] = fmin(times[0], before = after);
  }
  for (int i = 1; i < count; ++i) times[i] *= times[0];
}
