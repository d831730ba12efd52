// Any convolution or matmul as an implicit GEMM, on any card: by mma.sync if MMA names an instruction, and otherwise in
// exact FP32. A block computes one tile, or one piece of its K. Each of its warps sums WM x WN results, laid out over
// the lanes as mma.sync has them. A ring of stages in shared memory feeds them, and all threads fill it.
//
// Barriers: each step has one barrier of the block. Before it, a thread waits for its own copies of the next stage to
// be read, so after it that stage is whole. Every warp has by then loaded its last fragments of the stage before, so
// that one is filled next. Results that go through slabs need one more barrier, since the slabs lie over the ring.
#include "portable_gemm_ending.cuh"
#include "split_sums.cuh"

constexpr int SLICES = KB / 32;

static_assert(!T.split || T.direct, "warps that do not finish a tile leave early, so no barrier may follow");
static_assert(!T.pipelined || (SLICES % 2 == 0 && T.stages > 2 && P.used_stages == T.stages), "see sum_pipelined");

DEVICE void start_sums(const Arguments &args, Tile tile, Lane lane, Sums &sums) {
  const int column = tile.group * args.columns + tile.column + lane.column + column_of_row(lane.index % 4 * 2);
#pragma unroll
  for (int i = 0; i < WN / 4; ++i) {
    const f32 bias = P.has_bias && !tile.piece ? args.bias[column + column_of_row(i / 2 * 8 + i % 2)] : 0;
#pragma unroll
    for (int r = 0; r < WM / 8; ++r) sums[r / 2][i / 2][r % 2 * 2 + i % 2] = bias;
  }
}

DEVICE u32 next_stage(u32 stage) {
  return stage == (T.stages - 1) * SHARED.stage_bytes ? 0 : stage + SHARED.stage_bytes;
}

// Starts on all stages but the last. Weights do not depend on earlier kernels, and so need not wait for them.
DEVICE void start_ring(const Arguments &args, Tile tile, Source &source, Copier &copier) {
  constexpr bool EARLY = !P.batched;
  const int steps = tile.end_step - tile.first_step;
#pragma unroll 1
  for (int i = 0; EARLY && i < min(T.stages - 1, steps); ++i)
    fetch_b(args, source, tile.first_step + i, true, i * SHARED.stage_bytes, copier);
  await_predecessors();
#pragma unroll 1
  for (int i = 0; i < T.stages - 1; ++i) {
    if (i < steps && !EARLY) fetch_b(args, source, tile.first_step + i, true, i * SHARED.stage_bytes, copier);
    if (i < steps) fetch_rows(args, tile, source, tile.first_step + i, true, i * SHARED.stage_bytes, copier);
    copier.commit();
  }
}

DEVICE void sum_in_steps(const Arguments &args, Tile tile, Lane lane, Source &source, Copier &copier, Sums &sums) {
  u32 filling = (T.stages - 1) * SHARED.stage_bytes, reading = 0;
#pragma unroll 1
  for (int step = tile.first_step; step < tile.end_step; ++step, filling = reading, reading = next_stage(reading)) {
    copier.wait(reading);
    __syncthreads();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      // With stages to spare, the tensor cores get their first work before the copies are issued.
      if (slice == (T.stages > 2)) {
        const int coming = step + T.stages - 1;
        if (coming < tile.end_step) fetch_step(args, tile, source, coming, true, filling, copier);
        copier.commit();
      }
      Fragments fragments;
      load_fragments(reading, lane, slice, fragments);
      multiply(fragments, sums);
    }
  }
}

// The barrier comes before a step's last products, whose fragments are loaded already, so a block that is alone on its
// multiprocessor keeps the tensor cores busy. Steps past the end copy no bytes, which leaves the loop without a branch.
DEVICE void sum_pipelined(const Arguments &args, Tile tile, Lane lane, Source &source, Copier &copier, Sums &sums) {
  u32 filling = (T.stages - 1) * SHARED.stage_bytes, reading = 0;
  Fragments fragments[2];
  copier.wait(reading);
  __syncthreads();
  load_fragments(reading, lane, 0, fragments[0]);
#pragma unroll 1
  for (int coming = tile.first_step + T.stages - 1; coming < tile.end_step + T.stages - 1; ++coming) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      if (slice == SLICES - 1) {
        filling = reading, reading = next_stage(reading);
        copier.wait(reading);
        __syncthreads();
      }
      load_fragments(reading, lane, (slice + 1) % SLICES, fragments[(slice + 1) % 2]);
      if (slice == 0) {
        fetch_step(args, tile, source, coming, coming < tile.end_step, filling, copier);
        copier.commit();
      }
      multiply(fragments[slice % 2], sums);
    }
  }
  await_chunks();
}

// True for the warp that now has the sums of all the tile's pieces.
template <class Args> DEVICE bool gather_pieces(const Args &args, Tile tile, Sums &sums) {
  constexpr int WARPS = P.threads / 32, FOURS = WM / 16 * (WN / 8), BLOCK_FOURS = P.threads * FOURS;
  const int warp = threadIdx.x / 32;
  Pack<Sum, 4> *own = (Pack<Sum, 4> *)args.workspace + tile.number * args.pieces * BLOCK_FOURS + warp * 32 * FOURS;
  return gather_sums<FOURS>(own, BLOCK_FOURS, tile.piece, args.pieces, args.arrivals + tile.number * WARPS + warp,
                            [&](int four, int j) -> Sum & { return sums[four / (WN / 8)][four % (WN / 8)][j]; });
}

KERNEL(P.threads, P.occupancy) {
  const Tile tile = tile_of_block(args);
  const int warp = threadIdx.x / 32;
  const Lane lane = {int(threadIdx.x % 32), warp / T.warps_n * WM, warp % T.warps_n * WN};
  Source source;
  find_source(args, tile, source);
  Sums sums;
  start_sums(args, tile, lane, sums);
  Copier copier;
  start_ring(args, tile, source, copier);
  prefetch_next_weights<P.threads>(args);
  if (!tile.piece) prefetch_operands(args, tile);

  if constexpr (T.pipelined)
    sum_pipelined(args, tile, lane, source, copier, sums);
  else
    sum_in_steps(args, tile, lane, source, copier, sums);
  release_successors();
  if constexpr (T.split > 0)
    if (args.pieces > 1 && !gather_pieces(args, tile, sums)) return;
  if constexpr (T.direct)
    finish_directly(args, tile, lane, sums);
  else
    finish_through_slab(args, tile, lane, sums);
}
