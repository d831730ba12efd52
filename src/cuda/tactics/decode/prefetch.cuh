// Asking for memory before it is needed.
#pragma once

#include "mma.cuh"
#if __CUDA_ARCH__ >= 900
#include "hopper.cuh"
#endif

constexpr int PREFETCH_BYTES = 64; // that one prefetch_to_l2 is relied on to bring

// A warp brings these bytes into L2. The address and the size are multiples of 16.
DEVICE void prefetch_run(const u8 *from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x % 32 == 0 && bytes) bulk_prefetch_to_l2(from, bytes);
#else
#pragma unroll 1
  for (u32 at = threadIdx.x % 32 * PREFETCH_BYTES; at < bytes; at += 32 * PREFETCH_BYTES) prefetch_to_l2(from + at);
#endif
}
