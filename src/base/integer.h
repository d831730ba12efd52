// Small integer helpers.
#pragma once

#include <stdint.h>

#include "base/error.h"

static inline int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }

static inline _Noreturn void fail_size_overflow(void) {
  fail(FERRULE_LIMIT_EXCEEDED, "a size does not fit in 64 bits");
}

static inline int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum;
  if (__builtin_add_overflow(a, b, &sum)) fail_size_overflow();
  return sum;
}

static inline int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product)) fail_size_overflow();
  return product;
}

// Rounds towards minus infinity. Division by 0 gives 0.
static inline int64_t floor_div(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return checked_mul(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// For a >= 0 and b > 0.
static inline int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
static inline int64_t gcd_i64(int64_t a, int64_t b) { return b ? gcd_i64(b, a % b) : a; }
static inline int64_t round_up(int64_t a, int64_t b) { return checked_mul(ceil_div(a, b), b); }

// The next of a seeded series of well-mixed numbers (SplitMix64).
static inline uint64_t random_next(uint64_t *state) {
  uint64_t z = *state += 0x9E3779B97F4A7C15u;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
  z = (z ^ z >> 27) * 0x94D049BB133111EBu;
  return z ^ z >> 31;
}
