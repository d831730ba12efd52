// The models that the self-test builds, in the notation of notation.h.
#pragma once

typedef struct Family {
  const char *name, *precision, *model;
  const char *rivals; // tactics to disable, where the card's timings could otherwise keep another from being reached
} Family;

// Each list ends with a family that has no name. The first has layers for every tactic; the second, large layers that
// should come near the card's limits.
extern const Family checked_families[], timed_families[];
