// The host version of src/cuda/ptx/mma.cuh, which says what each function does.
#pragma once

DEVICE u32 count_arrival(u32 *counter, u32 last) { return atomicInc(counter, last); }
DEVICE u32 mask_and_set(u32 x, u32 mask, u32 bits) { return (x & mask) | bits; }

DEVICE u32 fma_f16x2(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    return fmaf(f16_decode(a >> shift), f16_decode(b >> shift), f16_decode(c >> shift));
  };
  return pack_f16(half(0), half(16));
}
DEVICE u32 mul_f16x2(u32 a, u32 b) { return fma_f16x2(a, b, 0x80008000); }

template <bool TRANSPOSE> DEVICE void load_matrices(u32 (&words)[4], u32 address) {
  standin_load_matrices(words, address, TRANSPOSE);
}

#define DEFINE_MMA(type, Sum)                                                                                          \
  DEVICE void mma_##type(Sum(&d)[4], const u32(&a)[4], u32 b0, u32 b1) { standin_mma(STANDIN_##type, d, a, b0, b1); }

DEFINE_MMA(f16, f32)
DEFINE_MMA(i8, i32)
DEFINE_MMA(u8, i32)

#if __CUDA_ARCH__ >= 890
DEFINE_MMA(e4m3fn, f32)
#endif

#if __CUDA_ARCH__ >= 800
DEFINE_MMA(bf16, f32)
DEFINE_MMA(tf32, f32)

template <bool CACHED> DEVICE void async_copy(u32 to, const void *from, int bytes) {
  standin_async_copy(to, from, bytes);
}
DEVICE void async_copy_once(u32 to, const void *from, int bytes) { standin_async_copy(to, from, bytes); }
DEVICE void async_commit() { standin_async_commit(); }
template <int PENDING> DEVICE void async_wait() { standin_async_wait(PENDING); }
#endif
