// The host version of src/cuda/ptx/device.cuh, which says what each function does.
#pragma once

#define DEVICE static inline
#define STANDIN_PASTE(a, b) a##b
#define STANDIN_FACTS(name) STANDIN_PASTE(facts_of_, name)
#define KERNEL(threads, blocks_per_processor)                                                                          \
  extern "C" __attribute__((visibility("default"), section(".standin")))                                               \
  const StandinKernel STANDIN_FACTS(KERNEL_NAME) = {threads, blocks_per_processor, sizeof(Arguments)};                 \
  extern "C" __attribute__((visibility("default"))) void KERNEL_NAME(const Arguments &args)

struct __align__(64) TensorMap {
  u64 opaque[16];
};

template <class T, int N> struct __align__(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };

DEVICE void await_predecessors() { standin_await_predecessors(); }
DEVICE void release_successors() {}

DEVICE u8 *dynamic_shared() { return standin_dynamic_shared(); }
DEVICE u32 shared_address(const void *pointer) { return standin_shared_address(pointer); }

DEVICE void named_barrier_sync(int id, int threads) { standin_named_barrier(id, threads, 1); }
DEVICE void named_barrier_arrive(int id, int threads) { standin_named_barrier(id, threads, 0); }

DEVICE void store_for_grid(u32 *to, u32 word) { *(volatile u32 *)to = word; }
DEVICE void load_from_grid(Pack<u32, 4> &words, const u32 *from) {
  for (int i = 0; i < 4; ++i) words.at[i] = ((const volatile u32 *)from)[i];
}
DEVICE void keep_polling(u32) { standin_sleep(); }

DEVICE void prefetch_to_l2(const void *) {}

DEVICE u32 pack_f16(f32 low, f32 high) { return f16_encode(low) | (u32)f16_encode(high) << 16; }
DEVICE u32 pack_bf16(f32 low, f32 high) { return bf16_encode(low) | (u32)bf16_encode(high) << 16; }

DEVICE void load_once(Pack<u32, 4> &words, const void *from) { words = *(const Pack<u32, 4> *)from; }
DEVICE void store_whole(void *to, const Pack<u32, 4> &words) { *(Pack<u32, 4> *)to = words; }

DEVICE f32 standin_clamp(f32 x, f32 low, f32 high) { return x < low ? low : x > high ? high : x; }
DEVICE u32 standin_i8(f32 x) { return (u8)f32_to_i32(rint(standin_clamp(x, -128, 127))); }
DEVICE u32 standin_u8(f32 x) { return (u8)f32_to_i32(rint(standin_clamp(x, 0, 255))); }
DEVICE u32 standin_e4m3fn(f32 x) { return e4m3fn_encode(standin_clamp(x, -448, 448)); }
#define PACK_BYTES(tag)                                                                                                \
  DEVICE u32 pack_##tag(f32 a, f32 b, f32 c, f32 d) {                                                                  \
    return standin_##tag(a) | standin_##tag(b) << 8 | standin_##tag(c) << 16 | standin_##tag(d) << 24;                 \
  }
PACK_BYTES(i8)
PACK_BYTES(u8)
PACK_BYTES(e4m3fn)

DEVICE u32 widen_e4m3fn(u32 bytes) { return pack_f16(e4m3fn_decode(bytes), e4m3fn_decode(bytes >> 8)); }

template <class Byte> DEVICE i32 dot_bytes(u32 bytes, i32 weights, i32 sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (Byte)(bytes >> shift) * (i8)(weights >> shift);
  return sum;
}

DEVICE f32 max_or_nan(f32 a, f32 b) { return a > b || a != a ? a : b; }
DEVICE f32 min_or_nan(f32 a, f32 b) { return a < b || a != a ? a : b; }
DEVICE u32 min_or_nan_f16x2(u32 a, u32 b) {
  return pack_f16(min_or_nan(f16_decode(a), f16_decode(b)), min_or_nan(f16_decode(a >> 16), f16_decode(b >> 16)));
}

#if __CUDA_ARCH__ >= 800
DEVICE u32 round_to_tf32(f32 x) { return x != x ? 0x7FFFE000u : (bits_of_float(x) + 0x1000) & ~0x1FFFu; }
#endif

template <class T> DEVICE T hidden_from_optimiser(T x) { return x; }

DEVICE f32 standin_flush(f32 x) { return fabs(x) < 0x1p-126f ? copysign(0.f, x) : x; }
DEVICE f32 fast_exp2(f32 x) { return standin_flush(exp2(x)); }
DEVICE f32 fast_reciprocal(f32 x) { return standin_flush(1 / standin_flush(x)); }

// The instruction is good to 11 bits, and so is this.
DEVICE f32 fast_tanh(f32 x) { return x != x ? x : float_of_bits((bits_of_float(tanh(x)) + 0x800) & ~0xFFFu); }
