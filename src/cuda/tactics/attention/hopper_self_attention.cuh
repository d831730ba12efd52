// Attention over short sequences, added to the kernel of their QKV projection: see hopper_gemm_additions.cuh.
//
// A tile is the queries, the keys and the values of one head of one sequence, and none of them reaches global memory.
// The queries stay in registers, the keys and the values go to shared memory, and all the keys are one block of
// attention.cuh. In ping-pong, all of that runs under the other warpgroup's projection.
//
// The channels keep the order in which the tensor cores gave them, which is that of the packed weights. It does not
// matter to the scores, and it leaves each thread with eight neighbouring columns of the result.
//
// Barriers: the warpgroups of a tile meet at a named barrier once its keys and values are written, and before they
// overwrite them. In ping-pong, waiting for its turn does the latter.
//
// The host includes attention.cuh in the namespace `attended`.

constexpr int HEAD_CHUNKS = P.head / 32, HEAD_BYTES = 2 * P.head, KEY_BYTES = P.rows * HEAD_BYTES;
constexpr int FIRST_TILE_BARRIER = 8;
static_assert(P.width == 8 && T.columns == 3 * P.head && T.split == 1 && !T.tail, "a warpgroup has whole heads");
static_assert(A.keys <= P.rows && A.depth == P.head && A.columns == P.head, "a tile has all the keys");
static_assert(SHARED.table % GEMM_ALIGNMENT == 0 && P.table_bytes == (T.turns ? T.groups : 1) * 2 * KEY_BYTES, "");

// In a tile's order, in which the sums of the first two have made room before the queries need it.
enum Section { KEYS, VALUES, QUERIES };

DEVICE int own_set() { return T.turns ? __shfl_sync(~0u, threadIdx.x / 128, 0) : 0; }

struct Addition : NoAddition {
  u32 keys;            // their address, which the values follow
  attended::Tile tile; // its first query is the warpgroup's
  u32 queries[T.blocks][P.head / 4];

  __device__ __forceinline__ void start(const Arguments &, SharedMemory shared) {
    keys = shared.base + SHARED.table + own_set() * 2 * KEY_BYTES;
  }

  __device__ __forceinline__ void begin(const Arguments &args, const Unit &unit, int first_row) {
    tile = {int((u32)unit.row / args.sequence), int((u32)unit.column / P.head_stride), first_row - unit.row, 0};
  }

  __device__ __forceinline__ bool is_idle(const Arguments &args) const {
    return T.paired && tile.batch >= args.batches;
  }

  __device__ __forceinline__ void note(const Arguments &args, int chunk, int, Packed packed) {
    const int r = chunk % THREAD_ROWS, c = chunk / THREAD_ROWS % HEAD_CHUNKS,
              section = chunk / THREAD_ROWS / HEAD_CHUNKS;
    const u32 row = tile.first_query + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    const u32 swizzle = row * HEAD_BYTES >> 7 & (HEAD_BYTES / 16 - 1);
    u8 *const to =
        dynamic_shared() + (keys - shared_address(dynamic_shared())) + row * HEAD_BYTES + threadIdx.x % 4 * 4;
    // The rows past the keys are another sequence's. A NaN among their values would not be hidden by a weight of 0.
    if (section == VALUES && (is_idle(args) || (int)row + chunk_row(r) >= attended::band_of(args, tile.batch).keys))
      packed = {};
    if (!T.turns && chunk == 0) named_barrier_sync(FIRST_TILE_BARRIER, 128 * TILE_GROUPS);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (section == QUERIES)
        queries[r / 2][8 * c + 2 * i + r % 2] = packed.words.at[i];
      else
        *(u32 *)(to + ((4 * c + i) ^ swizzle) * 16 + section * KEY_BYTES + chunk_row(r) * HEAD_BYTES) =
            packed.words.at[i];
    }
  }

  __device__ __forceinline__ void multiply_keys(f32 (&scores)[T.blocks][attended::SCORES]) {
#pragma unroll
    for (int b = 0; b < T.blocks; ++b) pin_all(queries[b]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < T.blocks * P.head / 16; ++i) {
      const int b = i % T.blocks, step = i / T.blocks;
      score(scores[b], queries[b] + 4 * step, swizzled_tile<HEAD_BYTES>(keys) + 2 * step, step);
    }
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (int b = 0; b < T.blocks; ++b) pin_all(queries[b]), pin_all(scores[b]);
  }

  __device__ __forceinline__ void weigh_scores(const Arguments &args, f32 (&scores)[attended::SCORES],
                                               attended::Band band, int warp_query, attended::Row (&rows)[2]) const {
    using namespace attended;
    MaskAtOnce sink = {scores, cap_scores(scores)};
    if (A.masked) mask_of_rows<MaskAtOnce>(args, tile, warp_query + threadIdx.x % 32 / 4)(0, sink);
    hide_outside(scores, band, warp_query, 0);
    f32 fades[2];
    weigh(scores, A.masked ? 1.f : sink.factor, rows, fades);
    // Or the assembler puts off the additions, and keeps all the weights for them.
#pragma unroll
    for (Row &row : rows) row.total = row_total(row);
  }

  __device__ __forceinline__ void finish(const Arguments &args, SharedMemory, int, int, int) {
    if (is_idle(args)) return;
    const int warp_query = tile.first_query + __shfl_sync(~0u, threadIdx.x / 32 % 4, 0) * 16;
    const int query = warp_query + threadIdx.x % 32 / 4;
    const attended::Band band = attended::band_of(args, tile.batch);
    fence_async_proxy();
    named_barrier_sync(FIRST_TILE_BARRIER + own_set(), 128 * TILE_GROUPS);

    f32 scores[T.blocks][attended::SCORES], sums[T.blocks][attended::SUMS];
    u32 weights[T.blocks][attended::SCORES / 2];
    attended::Row rows[T.blocks][2];
    multiply_keys(scores);
#pragma unroll
    for (int b = 0; b < T.blocks; ++b) {
      weigh_scores(args, scores[b], band, warp_query + 64 * b, rows[b]);
      attended::pack_weights(weights[b], scores[b]);
      pin_all(weights[b]);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < A.keys / 16; ++step)
        gather(sums[b], weights[b] + 4 * step,
               transposed_tile<HEAD_BYTES>(keys + KEY_BYTES, KEY_BYTES) + step * HEAD_BYTES, step);
      wgmma_commit();
    }
    wgmma_wait<0>();
#pragma unroll
    for (int b = 0; b < T.blocks; ++b) pin_all(weights[b]), pin_all(sums[b]);
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) {
      const attended::Row row = rows[r / 2][r % 2];
      attended::store_row<false>(args, sums[r / 2], r % 2, row.reference, row.total, tile, query + chunk_row(r));
    }
  }
};
