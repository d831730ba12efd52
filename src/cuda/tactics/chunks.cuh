// Operands of the portable tier's kernels, which move in chunks of 16 bytes and have ELEMENT_BYTES to an element.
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

#ifdef MMA
// Tensor cores would truncate a float32 to TF32.
DEVICE void round_operands(u32 (&words)[4]) {
#if ELEMENT_BYTES == 4
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = round_to_tf32(float_of_bits(words[i]));
#endif
}
#endif
