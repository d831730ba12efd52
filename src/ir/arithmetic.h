// What a product's arithmetic makes of a float operand.
#pragma once

#include "ir/graph.h"
#include "ir/scalar_math.h"

// To ten bits of mantissa, ties away from zero.
static inline float tf32_round(float x) { return x != x ? x : float_of_bits((bits_of_float(x) + 0x1000u) & ~0x1FFFu); }

static inline float arithmetic_round(Arithmetic arithmetic, float x) {
  switch (arithmetic) {
  case ARITHMETIC_TF32: return tf32_round(x);
  case ARITHMETIC_F16: return f16_decode(f16_encode(x));
  case ARITHMETIC_BF16: return bf16_decode(bf16_encode(x));
  default: return x;
  }
}
