// Has hopper_gemm.cuh normalise the rows of its first output, as LayerNorm or RMSNorm does, and run a second epilogue
// on them. A tile keeps its rounded results in registers. Where a row has several tiles, those are the blocks of a
// cluster, which exchange their moments.
//
// Barriers: each block sends its rows' moments to all with st.async, and waits on its own `delivered` barrier.
#include "moments.cuh"

constexpr int ROW_CHUNKS = CHUNKS / THREAD_ROWS;
static_assert(T.split == 1 && !P.transposed && !P.batched && !P.gated && !P.slab_columns, "a thread has whole chunks");
static_assert(P.columns % P.width == 0 && P.columns <= P.across * T.columns, "a cluster has whole rows");

DEVICE int tile_columns(int rank) {
  return P.columns % T.columns == 0 ? T.columns : min(T.columns, P.columns - rank * T.columns);
}

struct Addition : NoAddition {
  f32 values[THREAD_ROWS][ROW_CHUNKS][P.width];

  __device__ __forceinline__ void note(const Arguments &, int chunk, int, Packed packed) {
#pragma unroll
    for (int i = 0; i < P.width; ++i) values[chunk % THREAD_ROWS][chunk / THREAD_ROWS][i] = DECODE(packed, i);
  }

  static __device__ __forceinline__ bool has_columns(int column, int c) {
    return P.columns % T.columns == 0 || column + c * 4 * P.width < P.columns;
  }

  // Without centring, the mean counts as 0.
  __device__ __forceinline__ Moments tile_moments(int r, int rank, int column) const {
    Pack<f32, 4> sums = {}, squares = {};
#pragma unroll
    for (int i = 0; CENTRES && i < ROW_CHUNKS * P.width; ++i) sums.at[i % 4] += values[r][i / P.width][i % P.width];
    const f32 mean =
        CENTRES ? team_sum<4>(sums.at[0] + sums.at[1] + (sums.at[2] + sums.at[3])) / tile_columns(rank) : 0;
#pragma unroll
    for (int i = 0; i < ROW_CHUNKS * P.width; ++i) {
      const f32 distance = values[r][i / P.width][i % P.width] - mean;
      if (has_columns(column, i / P.width)) squares.at[i % 4] += distance * distance;
    }
    return {mean, team_sum<4>(squares.at[0] + squares.at[1] + (squares.at[2] + squares.at[3]))};
  }

  // The inbox has 16 bytes, two rows' moments, for each block, 64 rows of a warpgroup, and quad of lanes.
  static __device__ __forceinline__ void exchange_moments(SharedMemory shared, int rank,
                                                          Moments (&moments)[THREAD_ROWS]) {
    const auto slot = [&](int sender, int block) {
      return shared.inbox() + ((sender * T.blocks + block) * CONSUMERS / 4 + threadIdx.x / 4) * 16;
    };
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; r += 2)
      for (int other = threadIdx.x % 4; other < P.across; other += 4)
        store_remote(cluster_address(slot(rank, r / 2), other), bits_of_float(moments[r].mean),
                     bits_of_float(moments[r].m2), bits_of_float(moments[r + 1].mean), bits_of_float(moments[r + 1].m2),
                     cluster_address(shared.delivered(), other));
    barrier_wait(shared.delivered(), 0);
#pragma unroll
    for (int i = 0; i < T.blocks * P.across; ++i) {
      const int sender = i / T.blocks, r = i % T.blocks * 2;
      const Pack<Moments, 2> pair =
          *(const Pack<Moments, 2> *)(dynamic_shared() + (slot(sender, r / 2) - shared_address(dynamic_shared())));
      const f32 before = sender * T.columns, share = tile_columns(sender) / (before + tile_columns(sender));
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        if (sender) merge_moments(moments[r + j], before, pair.at[j], share);
        if (!sender) moments[r + j] = pair.at[j];
      }
    }
  }

  __device__ __forceinline__ void finish(const Arguments &args, SharedMemory shared, int rank, int row, int column) {
    normalised::EpilogueShared common;
    if (has_columns(column, 0)) normalised::epilogue_share(args, column, common);
    Moments moments[THREAD_ROWS];
    f32 scales[THREAD_ROWS];
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) moments[r] = tile_moments(r, P.across > 1 ? rank : 0, column);
    if constexpr (P.across > 1) exchange_moments(shared, rank, moments);
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) scales[r] = rsqrtf(moments[r].m2 * (1.f / P.columns) + EPSILON);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int r = chunk % THREAD_ROWS, c = chunk / THREAD_ROWS, place = row + chunk_row(chunk);
      if (!has_columns(column, c)) break;
      if (c && !r) normalised::epilogue_share(args, column + chunk_column(chunk), common);
      if (!has_result(args, place, 0)) continue;
      normalised::EpilogueLoaded loaded;
      normalised::epilogue_load(args, result_row(args, place, 0), column + chunk_column(chunk), loaded);
      f32 results[P.width];
#pragma unroll
      for (int i = 0; i < P.width; ++i) results[i] = (values[r][c][i] - moments[r].mean) * scales[r];
      normalised::epilogue_finish(args, result_row(args, place, 0), column + chunk_column(chunk), results, loaded,
                                  common);
    }
  }
};
