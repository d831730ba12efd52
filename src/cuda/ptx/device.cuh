// What every kernel starts with. This file and hopper.cuh hold all the inline PTX, one thin function for each
// instruction; the tests' stand-in driver has host versions of both.
#pragma once

#include "scalar_math.h"

#define DEVICE static __device__ __forceinline__
#define KERNEL(threads, blocks_per_processor)                                                                          \
  extern "C" __global__ void __launch_bounds__(threads, blocks_per_processor)                                          \
      KERNEL_NAME(const __grid_constant__ Arguments args)

struct __align__(64) TensorMap {
  u64 opaque[16];
};

// N elements that load and store as one, up to 16 bytes at a time.
template <class T, int N> struct __align__(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };

// A kernel may start before those ahead of it in the stream have ended. This returns when they have.
DEVICE void await_predecessors() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, as far as its own await_predecessors, once every block has called this or ended.
DEVICE void release_successors() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE u8 *dynamic_shared() {
  extern __shared__ __align__(1024) u8 dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}

// The 32-bit address that instructions on shared memory take.
DEVICE u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Barriers 1 to 15, each for `threads` threads, a multiple of 32.
DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// One instruction each, whatever else the registers are wanted for. The load leaves L1 to what is read again.
DEVICE void load_once(Pack<u32, 4> &words, const void *from) {
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(from));
}

DEVICE void store_whole(void *to, const Pack<u32, 4> &words) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.at[0]), "r"(words.at[1]),
               "r"(words.at[2]), "r"(words.at[3]));
}

// For words that the blocks of a cooperative launch pass to one another. They go through L2, and each word is whole.
DEVICE void store_for_grid(u32 *to, u32 word) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}
DEVICE void load_from_grid(Pack<u32, 4> &words, const u32 *from) {
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(from)
               : "memory");
}

// Called after each failed try. A word that never comes traps, and does not hang the card.
DEVICE void keep_polling(u32 tries) {
  if (tries > 1u << 24) asm volatile("trap;");
}

DEVICE void prefetch_to_l2(const void *pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// Two floats, rounded to nearest, with `low` in the low half.
DEVICE u32 pack_f16(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 both;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(low), "f"(high));
  return both;
#else
  return f16_encode(low) | (u32)f16_encode(high) << 16;
#endif
}

DEVICE u32 pack_bf16(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 both;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(low), "f"(high));
  return both;
#else
  return bf16_encode(low) | (u32)bf16_encode(high) << 16;
#endif
}

// Four floats as bytes, the first lowest: rounded to nearest, ties to even, and clamped to the type. NaN gives 0.
#define PACK_INTEGERS(tag, type)                                                                                       \
  DEVICE u32 pack_##tag(f32 a, f32 b, f32 c, f32 d) {                                                                  \
    u32 bytes;                                                                                                         \
    asm("{.reg .s32 a, b, c, d; .reg .b32 t; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3;"     \
        "cvt.rni.s32.f32 d, %4; cvt.pack.sat." type ".s32.b32 t, d, c, 0; cvt.pack.sat." type ".s32.b32 %0, b, a, t;}" \
        : "=r"(bytes)                                                                                                  \
        : "f"(a), "f"(b), "f"(c), "f"(d));                                                                             \
    return bytes;                                                                                                      \
  }
PACK_INTEGERS(i8, "s8")
PACK_INTEGERS(u8, "u8")

// Likewise, but NaN stays NaN.
DEVICE u32 pack_e4m3fn(f32 a, f32 b, f32 c, f32 d) {
  u32 bytes = 0;
#if __CUDA_ARCH__ >= 890
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, "
      "h};}"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
#else
  const f32 values[] = {d, c, b, a};
  for (const f32 x : values) bytes = bytes << 8 | e4m3fn_encode(x > 448.f ? 448.f : x < -448.f ? -448.f : x);
#endif
  return bytes;
}

// The two low bytes as a pair of float16.
DEVICE u32 widen_e4m3fn(u32 bytes) {
#if __CUDA_ARCH__ >= 890
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)bytes));
  return pair;
#else
  return pack_f16(e4m3fn_decode(bytes), e4m3fn_decode(bytes >> 8));
#endif
}

// Adds the products of four bytes of the type with four signed ones.
template <class Byte> DEVICE i32 dot_bytes(u32 bytes, i32 weights, i32 sum) {
  if constexpr (Byte(-1) < 0)
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(weights));
  else
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(weights));
  return sum;
}

// The larger of two, or NaN if either is.
DEVICE f32 max_or_nan(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

DEVICE f32 min_or_nan(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

// min_or_nan of two pairs of float16.
DEVICE u32 min_or_nan_f16x2(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return pack_f16(min_or_nan(f16_decode(a), f16_decode(b)), min_or_nan(f16_decode(a >> 16), f16_decode(b >> 16)));
#endif
}

#if __CUDA_ARCH__ >= 800
// Rounds to nearest, ties away from zero, at TF32's 10 bits of mantissa.
DEVICE u32 round_to_tf32(f32 x) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}
#endif

// The special-function unit's approximations.
DEVICE f32 fast_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Hides from the optimiser how a number was computed.
template <class T> DEVICE T hidden_from_optimiser(T x) {
  if constexpr (sizeof(T) == 8)
    asm("" : "+l"(x));
  else
    asm("" : "+r"(x));
  return x;
}

DEVICE f32 fast_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE f32 fast_tanh(f32 x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
