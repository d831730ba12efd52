// Number formats, and the helpers of the scalar functions. Both C and CUDA compile this text.
#pragma once

#ifdef __cplusplus
#define SCALAR_INLINE static __device__ __forceinline__
#else
#include <math.h>
#define SCALAR_INLINE static inline
#endif

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
// Storage-only types are their bits.
typedef u16 f16, bf16;
typedef u8 boolean, e4m3fn, e4m3fnuz, e5m2, e5m2fnuz, e8m0, e2m1, i4, u4;

typedef union FloatBits {
  u32 bits;
  f32 value;
} FloatBits;

SCALAR_INLINE u32 bits_of_float(f32 x) {
  FloatBits both;
  both.value = x;
  return both.bits;
}

SCALAR_INLINE f32 float_of_bits(u32 x) {
  FloatBits both;
  both.bits = x;
  return both.value;
}

// The magnitude code of a small float nearest to |x|, ties to even. It runs past the format's largest code for an x
// that is too large, infinite or NaN.
SCALAR_INLINE u32 small_float_code(f32 x, int mantissa, int bias) {
  const u32 magnitude = bits_of_float(x) & 0x7FFFFFFFu, dropped = 23u - (u32)mantissa;
  if (magnitude < (u32)(128 - bias) << 23) {
    // Subnormal: adding a number whose last place is the format's smallest step does the rounding.
    const u32 shifter = (u32)(151 - bias - mantissa) << 23;
    return bits_of_float(float_of_bits(magnitude) + float_of_bits(shifter)) - shifter;
  }
  return (magnitude - ((u32)(127 - bias) << 23) + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
}

SCALAR_INLINE f32 small_float_value(u32 negative, u32 code, int mantissa, int bias) {
  const f32 magnitude = code >> mantissa ? float_of_bits((code << (23 - mantissa)) + ((u32)(127 - bias) << 23))
                                         : (f32)code * float_of_bits((u32)(128 - bias - mantissa) << 23);
  return negative ? -magnitude : magnitude;
}

SCALAR_INLINE u32 sign_bit(f32 x) { return bits_of_float(x) >> 31; }
SCALAR_INLINE f32 float_nan(void) { return float_of_bits(0x7FC00000u); }
SCALAR_INLINE f32 float_infinity(u32 negative) { return float_of_bits(negative << 31 | 0x7F800000u); }

// TAG_decode and TAG_encode convert between each storage-only type and its widened type. Encoding rounds to nearest,
// ties to even, and does not saturate: what is too large becomes infinity, or NaN in a format that has none.

SCALAR_INLINE f32 f16_decode(f16 x) {
#ifdef __CUDA_ARCH__
  f32 y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
#else
  const u32 code = x & 0x7FFFu;
  return code > 0x7C00    ? float_nan()
         : code == 0x7C00 ? float_infinity(x >> 15)
                          : small_float_value(x >> 15, code, 10, 15);
#endif
}

SCALAR_INLINE f16 f16_encode(f32 x) {
#ifdef __CUDA_ARCH__
  f16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
#else
  const u32 code = small_float_code(x, 10, 15);
  return (f16)(x != x ? 0x7E00 : sign_bit(x) << 15 | (code < 0x7C00 ? code : 0x7C00));
#endif
}

SCALAR_INLINE f32 bf16_decode(bf16 x) { return float_of_bits((u32)x << 16); }
SCALAR_INLINE bf16 bf16_encode(f32 x) {
  const u32 bits = bits_of_float(x);
  return (bf16)(x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

SCALAR_INLINE f32 e4m3fn_decode(e4m3fn x) {
  return (x & 0x7F) == 0x7F ? float_nan() : small_float_value(x >> 7, x & 0x7Fu, 3, 7);
}
SCALAR_INLINE e4m3fn e4m3fn_encode(f32 x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  return (e4m3fn)(fabsf(x) > 464.f ? pair | 0x7F : pair);
#else
  const u32 code = small_float_code(x, 3, 7);
  return (e4m3fn)(sign_bit(x) << 7 | (code < 0x7F ? code : 0x7F));
#endif
}

SCALAR_INLINE f32 e5m2_decode(e5m2 x) { return f16_decode((f16)(x << 8)); }
SCALAR_INLINE e5m2 e5m2_encode(f32 x) {
  const u32 code = small_float_code(x, 2, 15);
  return (e5m2)(sign_bit(x) << 7 | (x != x ? 0x7E : code < 0x7C ? code : 0x7C));
}

// The "fnuz" formats spend negative zero's code on NaN.
SCALAR_INLINE u8 fnuz_encode(f32 x, int mantissa, int bias) {
  const u32 code = small_float_code(x, mantissa, bias);
  return (u8)(code > 0x7F ? 0x80 : code == 0 ? 0 : sign_bit(x) << 7 | code);
}
SCALAR_INLINE f32 fnuz_decode(u8 x, int mantissa, int bias) {
  return x == 0x80 ? float_nan() : small_float_value(x >> 7, x & 0x7Fu, mantissa, bias);
}
SCALAR_INLINE f32 e4m3fnuz_decode(e4m3fnuz x) { return fnuz_decode(x, 3, 8); }
SCALAR_INLINE e4m3fnuz e4m3fnuz_encode(f32 x) { return fnuz_encode(x, 3, 8); }
SCALAR_INLINE f32 e5m2fnuz_decode(e5m2fnuz x) { return fnuz_decode(x, 2, 16); }
SCALAR_INLINE e5m2fnuz e5m2fnuz_encode(f32 x) { return fnuz_encode(x, 2, 16); }

// Having neither infinity nor NaN, this one saturates.
SCALAR_INLINE f32 e2m1_decode(e2m1 x) { return small_float_value(x >> 3 & 1, x & 7u, 1, 1); }
SCALAR_INLINE e2m1 e2m1_encode(f32 x) {
  const u32 code = small_float_code(x, 1, 1);
  return (e2m1)(x != x ? 8 : sign_bit(x) << 3 | (code < 7 ? code : 7));
}

// A bare exponent. Encoding drops the sign and rounds away from zero.
SCALAR_INLINE f32 e8m0_decode(e8m0 x) { return x == 0xFF ? float_nan() : float_of_bits(x ? (u32)x << 23 : 1u << 22); }
SCALAR_INLINE e8m0 e8m0_encode(f32 x) {
  const u32 magnitude = bits_of_float(x) & 0x7FFFFFFFu;
  return (e8m0)(magnitude <= 1u << 22 ? 0 : magnitude > 0x7F000000u ? 0xFF : (magnitude + 0x7FFFFF) >> 23);
}

SCALAR_INLINE i8 i4_decode(i4 x) { return (i8)(((x & 15) ^ 8) - 8); }
SCALAR_INLINE i4 i4_encode(i8 x) { return (i4)(x & 15); }
SCALAR_INLINE u8 u4_decode(u4 x) { return x & 15; }
SCALAR_INLINE u4 u4_encode(u8 x) { return x & 15; }

// Floats become integers by truncation. NaN gives 0, and what does not fit saturates. Types narrower than 32 bits go
// through i32 and then wrap, as they do in other runtimes.
#define FLOAT_TO_INTEGER(Float, Integer, lowest, highest)                                                              \
  SCALAR_INLINE Integer Float##_to_##Integer(Float x) {                                                                \
    return x != x ? 0 : x <= (Float)(lowest) ? (lowest) : x >= (Float)(highest) ? (highest) : (Integer)x;              \
  }
#define FLOAT_TO_INTEGERS(Float)                                                                                       \
  FLOAT_TO_INTEGER(Float, i32, -0x7FFFFFFF - 1, 0x7FFFFFFF)                                                            \
  FLOAT_TO_INTEGER(Float, u32, 0u, 0xFFFFFFFFu)                                                                        \
  FLOAT_TO_INTEGER(Float, i64, -0x7FFFFFFFFFFFFFFFll - 1, 0x7FFFFFFFFFFFFFFFll)                                        \
  FLOAT_TO_INTEGER(Float, u64, 0ull, 0xFFFFFFFFFFFFFFFFull)
FLOAT_TO_INTEGERS(f32)
FLOAT_TO_INTEGERS(f64)

// Wraps on overflow. A negative exponent truncates towards zero.
SCALAR_INLINE u64 integer_power(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (u64)(exponent & 1 ? base : 1) : 0;
  u64 result = 1;
  for (u64 square = (u64)base; exponent; exponent >>= 1, square *= square)
    if (exponent & 1) result *= square;
  return result;
}
