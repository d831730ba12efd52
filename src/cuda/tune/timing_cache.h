// What the tuner has found before. docs/formats.md gives the file's format.
#pragma once

#include "cuda/tactic.h"

#define MOST_TUNED_NANOSECONDS (INT64_C(1) << 50)

typedef struct Timing {
  Digest key; // of the kernel's text and arguments, the compiler and the card
  Configuration configuration;
  double microseconds;
} Timing;

typedef struct TimingCache {
  Arena *arena;
  const char *path; // NULL keeps nothing
  bool named;       // by the user, who is then told if it cannot be read or written
  Reporter *reporter;
  Table by_key;
  Vec(Timing *) timings;
  bool changed;
} TimingCache;

// A missing or damaged file gives an empty or a smaller cache.
TimingCache *timing_cache_open(Arena *arena, const CudaOptions *options);
const Timing *timing_cache_find(const TimingCache *cache, Digest key);
void timing_cache_add(TimingCache *cache, const Timing *timing);

// Also keeps what other builds have saved meanwhile.
void timing_cache_save(TimingCache *cache);
