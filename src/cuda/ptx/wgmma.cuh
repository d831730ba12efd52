// What the kernels built on wgmma share.
#pragma once

#include "hopper.cuh"

// A tile with K innermost, whose rows are SWIZZLE wide and swizzled at that width, as the copy engine leaves it.
// Adding 2 moves 32 bytes along K.
template <int SWIZZLE> DEVICE u64 swizzled_tile(u32 address) {
  constexpr u64 mode = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
  return (address & 0x3FFFF) >> 4 | 1ull << 16 | u64(8 * SWIZZLE >> 4) << 32 | mode << 62;
}

// The same bytes as a B operand with N innermost: a row for each K, and further slabs of N `slab_bytes` apart. Adding
// SWIZZLE moves 16 along K.
template <int SWIZZLE> DEVICE u64 transposed_tile(u32 address, u32 slab_bytes) {
  return (swizzled_tile<SWIZZLE>(address) & ~(1ull << 16)) | u64(slab_bytes >> 4) << 16;
}

// A tile without swizzle, made of blocks of 8 rows of 16 bytes that lie the given distances apart.
DEVICE u64 plain_tile(u32 address, u32 along_k, u32 along_rows) {
  return (address & 0x3FFFF) >> 4 | u64(along_k >> 4) << 16 | u64(along_rows >> 4) << 32;
}

// A place in a ring of buffers, and the parity of its barriers' current phase.
template <int STAGE_COUNT> struct RingPosition {
  u32 stage = 0, parity = 0;
  __device__ __forceinline__ void advance() {
    if (++stage == STAGE_COUNT) stage = 0, parity ^= 1;
  }
  __device__ __forceinline__ void skip(u32 count) {
    parity ^= (stage + count) / STAGE_COUNT & 1;
    stage = (stage + count) % STAGE_COUNT;
  }
};

template <class T, int N> DEVICE void pin_all(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(registers[i]);
}

// This block's share of the next kernels' weights.
template <class Args> DEVICE void prefetch_share(const Args &args) {
  const int blocks = gridDim.x, block = blockIdx.x;
  const int share = min((args.next0_bytes / blocks + 127) & ~127, 1 << 17), start = block * share;
  if (start < args.next0_bytes && share) bulk_prefetch_to_l2(args.next0 + start, min(share, args.next0_bytes - start));
  if (block != blocks - 1) return;
  if (args.next1_bytes) bulk_prefetch_to_l2(args.next1, args.next1_bytes);
  if (args.next2_bytes) bulk_prefetch_to_l2(args.next2, args.next2_bytes);
  if (args.next3_bytes) bulk_prefetch_to_l2(args.next3, args.next3_bytes);
  if (args.next4_bytes) bulk_prefetch_to_l2(args.next4, args.next4_bytes);
}
