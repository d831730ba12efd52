// Where a merged group adds to the consumers of hopper_gemm.cuh. Its file overrides those of these calls that it needs.

// A chunk of the first output, as the epilogue rounded it.
typedef decltype(epilogue_finish(*(const Arguments *)nullptr, 0, 0, nullptr, EpilogueLoaded(),
                                 EpilogueShared())) Packed;

struct NoAddition {
  // Once, and then before each unit. `first_row` is the warpgroup's first place.
  __device__ __forceinline__ void start(const Arguments &, SharedMemory) {}
  __device__ __forceinline__ void begin(const Arguments &, const Unit &, int first_row) {}
  // When a step's operands have come. `rows` is the address of the warpgroup's first. The caller commits the products.
  __device__ __forceinline__ void start_products(const Arguments &, Sums &sums, u32 rows, u32 weights) {
    wgmma_fence();
#pragma unroll
    for (int tap = 0; tap < P.strip_taps; ++tap)
      multiply_step(sums, rows + tap * P.first.x.dilation * P.step_bytes, weights + tap * TILE_WEIGHT_BYTES);
  }
  // After each chunk's epilogue, in all threads. `packed` is zeros if the chunk has no result.
  __device__ __forceinline__ void note(const Arguments &, int chunk, int column, Packed packed) {}
  // After the last chunk's. `row` and `column` are those of the thread's first.
  __device__ __forceinline__ void finish(const Arguments &, SharedMemory, int rank, int row, int column) {}
};

#if defined(PROLOGUE)
#include "hopper_prologue.cuh"
#elif defined(GATED_CHANNELS)
#include "hopper_channel_gate.cuh"
#elif defined(MOMENTS)
#include "hopper_moments.cuh"
#elif defined(ROW_NORM)
#include "hopper_row_norm.cuh"
#elif defined(POOL)
#include "hopper_pool.cuh"
#elif defined(ROTARY)
#include "hopper_rotary.cuh"
#elif defined(SELF_ATTENTION)
#include "hopper_self_attention.cuh"
#else
typedef NoAddition Addition;
#endif

// Any of those kernels, or a plain one, may also do a share of the norms round it.
#ifdef INPUT_SLOTS
#include "hopper_folded_norms.cuh"
#else
struct FoldedNorms {
  __device__ __forceinline__ FoldedNorms(const Arguments &, Sums &, int place, int column, int chunk, bool with_bias) {}
  __device__ __forceinline__ void settle() {}
  __device__ __forceinline__ void scale(int chunk, f32 (&results)[P.width]) const {}
  __device__ __forceinline__ void note(int chunk, Packed packed) {}
};
#endif
