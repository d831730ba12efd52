// An addition to hopper_gemm.cuh: the input of a pointwise convolution in FP16 is multiplied by a gate for each channel
// of each image, as after a squeeze-and-excite block. Rows and gates both come to registers as a product's operand
// lies there, so one instruction gates two channels, and the tensor cores take the result from registers.
//
// Each warpgroup has a table in shared memory, with the gates of the GATE_IMAGES images that its rows can belong to.
//
// Barriers: named barrier GATE_BARRIER + g, of warpgroup g, comes before and after it fills its table for a unit.
#include "mma.cuh"

constexpr int GATE_BARRIER = 8, GATE_VECTORS = GATE_ROW_BYTES / 16, STEP_VECTORS = P.step_bytes / 16;
static_assert(P.element_bytes == 2 && !P.first.spatial && !P.second.steps && !P.batched, "rows are the input's own");
static_assert(T.groups * GATE_IMAGES * GATE_ROW_BYTES <= P.table_bytes, "");

// If a warp's 16 rows are always of one image, one ldmatrix brings the gates of two slices.
constexpr int GATE_LOADS = WARPS_KEEP_TO_IMAGES ? (P.slices + 1) / 2 : P.slices;

struct Addition : NoAddition {
  u32 table;
  u32 row_offset, gates[T.blocks]; // what the lane gives to ldmatrix: in a stage's rows, and for the coming step
  u32 operands[T.blocks * P.slices * 4];

  // Of the warpgroup's first block.
  static __device__ __forceinline__ u32 own_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16; }

  __device__ __forceinline__ void start(const Arguments &, SharedMemory shared) {
    const u32 place = own_row() * P.step_bytes + threadIdx.x % 32 / 16 * 16;
    table = shared.base + SHARED.table + threadIdx.x / 128 * GATE_IMAGES * GATE_ROW_BYTES;
    // The shuffle keeps the assembler from working this out again in every step.
    row_offset = __shfl_sync(~0u, place ^ (place >> 7) % STEP_VECTORS << 4, threadIdx.x % 32);
  }

  // Past the last channel the gates are zeros, as the rows are.
  __device__ __forceinline__ void begin(const Arguments &args, const Unit &unit, int first_row) {
    const u32 first_image = (u32)first_row / (u32)args.pixels, lane = threadIdx.x % 32;
    named_barrier_sync(GATE_BARRIER + threadIdx.x / 128, 128);
#pragma unroll 4
    for (u32 i = threadIdx.x % 128; i < GATE_IMAGES * GATE_VECTORS; i += 128) {
      const u32 image = first_image + i / GATE_VECTORS, channel = i % GATE_VECTORS * 8;
      const bool exists = image < args.images && channel < GATED_CHANNELS;
      async_copy<false>(table + 16 * i, args.gates + (exists ? (i64)image * args.gate_step + channel : 0),
                        exists ? 16 : 0);
    }
    async_commit();
#pragma unroll
    for (int block = 0; block < T.blocks; ++block) {
      const u32 image = (first_row + 64 * block + own_row()) / (u32)args.pixels;
      gates[block] = table + min(image - first_image, GATE_IMAGES - 1u) * GATE_ROW_BYTES +
                     unit.first_step * P.step_bytes + lane / (WARPS_KEEP_TO_IMAGES ? 8 : 16) * 16;
    }
    async_wait<0>();
    named_barrier_sync(GATE_BARRIER + threadIdx.x / 128, 128);
  }

  // The loads run under the products of the step before, whose operands must then be free.
  __device__ __forceinline__ void start_products(const Arguments &, Sums &sums, u32 rows, u32 weights) {
    u32 inputs[T.blocks][P.slices][4], factors[T.blocks][GATE_LOADS][4];
#pragma unroll
    for (int block = 0; block < T.blocks; ++block) {
#pragma unroll
      for (int slice = 0; slice < P.slices; ++slice)
        load_matrices<false>(inputs[block][slice], rows + 64 * block * P.step_bytes + (row_offset ^ 32 * slice));
#pragma unroll
      for (int i = 0; i < GATE_LOADS; ++i)
        load_matrices<false>(factors[block][i], gates[block] + i * (WARPS_KEEP_TO_IMAGES ? 64 : 32));
      gates[block] += P.step_bytes;
    }
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < T.blocks * P.slices * 4; ++i) {
      const int block = i / 4 / P.slices, slice = i / 4 % P.slices, word = i % 4;
      operands[i] = mul_f16x2(inputs[block][slice][word], WARPS_KEEP_TO_IMAGES
                                                              ? factors[block][slice / 2][slice % 2 * 2 + word / 2]
                                                              : factors[block][slice][word]);
    }
    pin_all(operands);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < T.blocks * P.slices; ++i) {
      const int block = i % T.blocks, slice = i / T.blocks;
      mma_from_registers(sums[block], operands + 4 * (block * P.slices + slice),
                         swizzled_tile<P.step_bytes>(weights) + 2 * slice, 1);
    }
  }
};
