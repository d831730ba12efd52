// The parts of CUDA C++ that NVRTC knows with no header, for the host compiler. Every kernel starts with this.
#pragma once

#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __constant__ const
#define __align__(bytes) __attribute__((aligned(bytes)))
// So a module's .bss section is its static shared memory.
#define __shared__ static

#include "calls.h"

// Only now, so that scalar_math.h has chosen its portable code.
#define __CUDA_ARCH__ STANDIN_ARCH

typedef __SIZE_TYPE__ size_t;
extern "C" __attribute__((visibility("default"))) const StandinIndex threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

#define STANDIN_VECTORS(name, T)                                                                                       \
  struct __align__(2 * sizeof(T)) name##2 {                                                                            \
    T x, y;                                                                                                            \
  };                                                                                                                   \
  struct __align__(4 * sizeof(T)) name##4 {                                                                            \
    T x, y, z, w;                                                                                                      \
  };                                                                                                                   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                                                           \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
STANDIN_VECTORS(float, f32)
STANDIN_VECTORS(int, i32)
STANDIN_VECTORS(uint, u32)

template <class To, class From> inline To standin_bits(From from) {
  To to = 0;
  __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

#define memcpy __builtin_memcpy
#define memset __builtin_memset
extern "C" __attribute__((visibility("default"))) int printf(const char *format, ...);

// ---- Maths ----

#define STANDIN_UNARY(name)                                                                                            \
  inline f32 name##f(f32 x) { return __builtin_##name##f(x); }                                                         \
  inline f32 name(f32 x) { return __builtin_##name##f(x); }                                                            \
  inline f64 name(f64 x) { return __builtin_##name(x); }
#define STANDIN_BINARY(name)                                                                                           \
  inline f32 name##f(f32 x, f32 y) { return __builtin_##name##f(x, y); }                                               \
  inline f32 name(f32 x, f32 y) { return __builtin_##name##f(x, y); }                                                  \
  inline f64 name(f64 x, f64 y) { return __builtin_##name(x, y); }
#define STANDIN_ORDERED(T)                                                                                             \
  inline T min(T a, T b) { return a < b ? a : b; }                                                                     \
  inline T max(T a, T b) { return a > b ? a : b; }
#define STANDIN_MIXED(A, B, T)                                                                                         \
  inline T min(A a, B b) { return min((T)a, (T)b); }                                                                   \
  inline T max(A a, B b) { return max((T)a, (T)b); }

// clang-format off
STANDIN_UNARY(fabs) STANDIN_UNARY(floor) STANDIN_UNARY(ceil) STANDIN_UNARY(rint) STANDIN_UNARY(nearbyint)
STANDIN_UNARY(round) STANDIN_UNARY(trunc) STANDIN_UNARY(sqrt) STANDIN_UNARY(exp) STANDIN_UNARY(exp2)
STANDIN_UNARY(expm1) STANDIN_UNARY(log) STANDIN_UNARY(log2) STANDIN_UNARY(log1p) STANDIN_UNARY(sin) STANDIN_UNARY(cos)
STANDIN_UNARY(tan) STANDIN_UNARY(asin) STANDIN_UNARY(acos) STANDIN_UNARY(atan) STANDIN_UNARY(sinh) STANDIN_UNARY(cosh)
STANDIN_UNARY(tanh) STANDIN_UNARY(asinh) STANDIN_UNARY(acosh) STANDIN_UNARY(atanh) STANDIN_UNARY(erf)
STANDIN_UNARY(erfc)
STANDIN_BINARY(fmod) STANDIN_BINARY(pow) STANDIN_BINARY(fmin) STANDIN_BINARY(fmax) STANDIN_BINARY(copysign)
STANDIN_BINARY(atan2)
STANDIN_ORDERED(i32) STANDIN_ORDERED(u32) STANDIN_ORDERED(i64) STANDIN_ORDERED(u64)
STANDIN_MIXED(i32, u32, u32) STANDIN_MIXED(u32, i32, u32) STANDIN_MIXED(i64, u64, u64) STANDIN_MIXED(u64, i64, u64)
    // clang-format on

    inline f32 min(f32 a, f32 b) {
  return fmin(a, b);
}
inline f32 max(f32 a, f32 b) { return fmax(a, b); }
inline f64 min(f64 a, f64 b) { return fmin(a, b); }
inline f64 max(f64 a, f64 b) { return fmax(a, b); }
inline f32 fmaf(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
inline f32 fma(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
inline f64 fma(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
inline f32 rsqrtf(f32 x) { return 1 / sqrt(x); }
template <class T> inline T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> inline T abs(T x) { return x < 0 ? -x : x; }
template <class T> inline bool isnan(T x) { return x != x; }
template <class T> inline bool isinf(T x) { return __builtin_isinf(x); }
template <class T> inline bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> inline bool signbit(T x) { return __builtin_signbit(x); }

#define __expf expf
#define __logf logf
#define __log2f log2f
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
inline f32 __fadd_rn(f32 a, f32 b) { return a + b; }
inline f32 __fsub_rn(f32 a, f32 b) { return a - b; }
inline f32 __fmul_rn(f32 a, f32 b) { return a * b; }
inline f32 __fdiv_rn(f32 a, f32 b) { return a / b; }
inline f32 __fdividef(f32 a, f32 b) { return a / b; }
inline f32 __frcp_rn(f32 x) { return 1 / x; }
inline f32 __saturatef(f32 x) { return x > 0 ? x < 1 ? x : 1 : 0; }
inline i32 __float2int_rn(f32 x) { return f32_to_i32(rint(x)); }
inline i32 __float2int_rd(f32 x) { return f32_to_i32(floor(x)); }
inline f32 __int2float_rn(i32 x) { return (f32)x; }
#define __float_as_int standin_bits<i32, f32>
#define __float_as_uint standin_bits<u32, f32>
#define __int_as_float standin_bits<f32, i32>
#define __uint_as_float standin_bits<f32, u32>
#define __double_as_longlong standin_bits<i64, f64>
#define __longlong_as_double standin_bits<f64, i64>

// ---- Bits ----

inline int __popc(u32 x) { return __builtin_popcount(x); }
inline int __popcll(u64 x) { return __builtin_popcountll(x); }
inline int __clz(u32 x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(u64 x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(u32 x) { return __builtin_ffs(x); }
inline int __ffsll(u64 x) { return __builtin_ffsll(x); }
inline u32 __umulhi(u32 a, u32 b) { return (u64)a * b >> 32; }
inline u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> shift % 32; }
inline u32 __funnelshift_l(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) << shift % 32 >> 32; }

inline u32 __brev(u32 x) {
  u32 reversed = 0;
  for (int i = 0; i < 32; ++i) reversed |= (x >> i & 1) << (31 - i);
  return reversed;
}

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= (u32)(u8)(((u64)high << 32 | low) >> 8 * (selector >> 4 * i & 7)) << 8 * i;
  return result;
}

inline i32 __dp4a(i32 a, i32 b, i32 sum) {
  for (int i = 0; i < 32; i += 8) sum += (i8)(a >> i) * (i8)(b >> i);
  return sum;
}

// ---- Memory. Threads take turns, so every access is atomic. ----

template <class T> struct StandinSame { typedef T Type; };
template <class T> inline T __ldg(const T *from) { return *from; }
template <class T> inline void __stcg(T *to, typename StandinSame<T>::Type value) { *to = value; }
#define __ldcg __ldg
#define __ldcs __ldg
#define __stcs __stcg
inline void __threadfence() {}
inline void __threadfence_block() {}

// There are none for floats: no result may depend on the order of arrival.
#define STANDIN_ATOMIC(name, result)                                                                                   \
  template <class T> inline T name(T *at, typename StandinSame<T>::Type value) {                                       \
    static_assert(sizeof(T) >= 4 && (T)0.5 == 0, "atomics take 32-bit or 64-bit integers");                            \
    const T old = *at;                                                                                                 \
    *at = result;                                                                                                      \
    return old;                                                                                                        \
  }
STANDIN_ATOMIC(atomicAdd, (T)((u64)old + (u64)value))
STANDIN_ATOMIC(atomicSub, (T)((u64)old - (u64)value))
STANDIN_ATOMIC(atomicMin, min(old, value))
STANDIN_ATOMIC(atomicMax, max(old, value))
STANDIN_ATOMIC(atomicAnd, (old) & (value))
STANDIN_ATOMIC(atomicOr, old | value)
STANDIN_ATOMIC(atomicXor, old ^ value)
STANDIN_ATOMIC(atomicExch, value)
STANDIN_ATOMIC(atomicInc, old >= value ? 0 : old + 1)

template <class T>
inline T atomicCAS(T *at, typename StandinSame<T>::Type expected, typename StandinSame<T>::Type value) {
  const T old = *at;
  if (old == expected) *at = value;
  return old;
}

// ---- Threads ----

inline void __trap() { standin_fault("the kernel trapped"); }
inline void __nanosleep(u32) { standin_sleep(); }
inline void __builtin_assume(bool holds) {
  if (!holds) standin_fault("an assumption does not hold");
}

inline void __syncthreads() { standin_block_sync(0); }
inline int __syncthreads_count(int predicate) { return standin_block_sync(predicate); }
inline int __syncthreads_or(int predicate) { return standin_block_sync(predicate) != 0; }
inline int __syncthreads_and(int predicate) { return standin_block_sync(!predicate) == 0; }
inline void __syncwarp(u32 mask = ~0u) { standin_ballot(mask, 0); }
inline u32 __ballot_sync(u32 mask, int predicate) { return standin_ballot(mask, predicate); }
inline int __any_sync(u32 mask, int predicate) { return standin_ballot(mask, predicate) != 0; }
inline int __all_sync(u32 mask, int predicate) { return standin_ballot(mask, !predicate) == 0; }

// Types narrower than int are promoted, as CUDA's overloads have it.
#define STANDIN_SHUFFLE(name, source)                                                                                  \
  template <class T> inline auto name(u32 mask, T value, int by, int width = 32) {                                     \
    const int lane = threadIdx.x % 32, first = lane & -width;                                                          \
    return standin_bits<decltype(+value)>(standin_shuffle(mask, standin_bits<u64>(+value), source));                   \
  }
STANDIN_SHUFFLE(__shfl_sync, first + (by & (width - 1)))
STANDIN_SHUFFLE(__shfl_up_sync, lane - by >= first ? lane - by : lane)
STANDIN_SHUFFLE(__shfl_down_sync, lane + by < first + width ? lane + by : lane)
STANDIN_SHUFFLE(__shfl_xor_sync, (lane ^ by) < first + width ? lane ^ by : lane)

template <class T> inline u32 __match_any_sync(u32 mask, T value) {
  u32 equal = 0;
  for (int lane = 0; lane < 32; ++lane)
    if (mask >> lane & 1) equal |= (u32)(__shfl_sync(mask, value, lane) == value) << lane;
  return equal;
}
