// Operands of the portable tier's kernels, which move in chunks of 16 bytes.
#pragma once

#include "mma.cuh"

typedef Pack<u32, 4> Chunk;

// The first `bytes` of a chunk, and then zeros. Unless PARTLY, that is all of it or none.
template <bool PARTLY> DEVICE Chunk load_chunk(const Chunk *from, int bytes) {
  Chunk chunk = {};
  if (bytes) chunk = *from;
#pragma unroll
  for (int i = 0; PARTLY && i < 4; ++i)
    chunk.at[i] &= bytes >= 4 * i + 4 ? ~0u : bytes > 4 * i ? (1u << bytes % 4 * 8) - 1 : 0;
  return chunk;
}

// Copies a chunk to shared memory. It is there once this thread has called await_chunks.
DEVICE void copy_chunk(u8 *to, const Chunk *from) {
#if __CUDA_ARCH__ >= 800
  async_copy<false>(shared_address(to), from, 16);
#else
  *(Chunk *)to = *from;
#endif
}

DEVICE void await_chunks() {
#if __CUDA_ARCH__ >= 800
  async_commit();
  async_wait<0>();
#endif
}

// Tensor cores would truncate a float32 to TF32.
template <int ELEMENT_BYTES> DEVICE void round_operands(u32 (&words)[4]) {
#if __CUDA_ARCH__ >= 800
#pragma unroll
  for (int i = 0; ELEMENT_BYTES == 4 && i < 4; ++i) words[i] = round_to_tf32(float_of_bits(words[i]));
#endif
}

// The first blocks bring the next kernel's weights into L2 between them.
template <int THREADS, class Args> DEVICE void prefetch_next_weights(const Args &args) {
  constexpr u32 LINE = 128, MOST_BLOCKS = 128;
  if (blockIdx.x >= MOST_BLOCKS) return;
#pragma unroll 1
  for (u32 at = (blockIdx.x * THREADS + threadIdx.x) * LINE; at < args.next0_bytes;
       at += min(gridDim.x, MOST_BLOCKS) * THREADS * LINE)
    prefetch_to_l2(args.next0 + at);
}
