// How noise moves one element. Both C and CUDA compile this text.
#pragma once

#ifndef __cplusplus
#include "ir/scalar_math.h"
#endif

typedef struct NoiseStep {
  f64 relative, absolute; // both are negative in a mirrored trial
  u64 salt;
  i32 spares_whole_numbers;
} NoiseStep;

// Equal elements move alike, so that ties stay ties. Zeros, and the huge values of masks, stay as they are.
SCALAR_INLINE f64 noise_move(NoiseStep step, f64 x) {
  const f64 size = x < 0 ? -x : x;
  if (x == 0 || !(size < 1e30) || (step.spares_whole_numbers && size <= 65536 && x == (i32)x)) return x;
  union {
    f64 value;
    u64 bits;
  } both = {x};
  u64 hash = both.bits + step.salt;
  hash = (hash ^ hash >> 30) * 0xBF58476D1CE4E5B9ull;
  hash = (hash ^ hash >> 27) * 0x94D049BB133111EBull;
  const f64 direction = (i32)(hash >> 32) / 2147483648.0;
  return x + direction * (step.relative * size + step.absolute);
}
