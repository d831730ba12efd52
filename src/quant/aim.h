// How far each round of a search under an accuracy budget goes. A power is the square of an error, and the powers of
// separate sites add.
#pragma once

#include <math.h>

// Sites are chosen and judged on the same few rows, which flatters the mix. So a search goes on to this share of the
// budget.
#define BUDGET_AIM 0.9

// The share of the sites' power that may stay in the next round. Each round that misses makes it a little lower, which
// bounds the number of runs.
static inline double share_of_power_kept(double error, double aim, int misses) {
  return fmax(pow(aim / error, 2), 0.25) * pow(0.98, misses * misses);
}
