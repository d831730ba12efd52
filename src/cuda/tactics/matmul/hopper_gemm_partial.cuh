// The two ways in which hopper_gemm.cuh adds up the partial sums of a tile whose K was split. Both add in a fixed
// order.
#include "split_sums.cuh"

DEVICE u32 bits_of(f32 sum) { return bits_of_float(sum); }
DEVICE u32 bits_of(i32 sum) { return sum; }

// ---- Within a cluster ----

constexpr int OWN_CHUNKS = (CHUNKS >> P.gated) / T.split;
static_assert(T.split == 1 ||
                  (!P.gated && !T.turns && CHUNKS % T.split == 0 && (OWN_CHUNKS == 1 || OWN_CHUNKS % THREAD_ROWS == 0)),
              "each block of the cluster finishes whole columns of chunks, or one chunk");

// Sends each chunk to the block that owns it, and adds what the others sent to this block's own.
DEVICE void exchange(Sums &sums, SharedMemory shared, int rank, Sum (&own)[OWN_CHUNKS][P.width]) {
  const auto slot = [](int sender, int chunk, int i) {
    return (((sender * OWN_CHUNKS + chunk) * P.width + i) / 4 * CONSUMERS + threadIdx.x) * 16;
  };
#pragma unroll
  for (int owner = 0; owner < T.split; ++owner) {
    const u32 inbox = cluster_address(shared.inbox(), owner), delivered = cluster_address(shared.delivered(), owner);
#pragma unroll
    for (int n = 0; n < OWN_CHUNKS * P.width; n += 4) {
      const int c = n / P.width, i = n % P.width;
      Sum four[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) four[j] = sum_at(sums, owner * OWN_CHUNKS + c, i + j);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (owner == 0 || owner == rank) own[c][i + j] = four[j];
      if (owner != rank)
        store_remote(inbox + slot(rank - (rank > owner), c, i), bits_of(four[0]), bits_of(four[1]), bits_of(four[2]),
                     bits_of(four[3]), delivered);
    }
  }
  barrier_wait(shared.delivered(), 0);
  const u8 *inbox = dynamic_shared() + (shared.inbox() - shared_address(dynamic_shared()));
#pragma unroll
  for (int n = 0; n < (T.split - 1) * OWN_CHUNKS * P.width; n += 4) {
    const int c = n / P.width % OWN_CHUNKS, i = n % P.width;
    const Pack<Sum, 4> four = *(const Pack<Sum, 4> *)(inbox + slot(n / (OWN_CHUNKS * P.width), c, i));
#pragma unroll
    for (int j = 0; j < 4; ++j) own[c][i + j] += four.at[j];
  }
}

// ---- Through global memory, for the last wave ----

// True for the warp that now has the sums of all the tile's pieces.
template <class Args> DEVICE bool gather_pieces(const Args &args, const Work &work, int tail, Sums &sums) {
  constexpr int WARPS = 4 * TILE_GROUPS, FOURS = T.blocks * T.columns / 8, UNIT_FOURS = CLUSTER * WARPS * FOURS * 32;
  const u32 warp = work.rank * WARPS + threadIdx.x / 32 % WARPS, tile = (u32)tail / work.pieces;
  Pack<Sum, 4> *own = (Pack<Sum, 4> *)args.workspace + tile * work.pieces * UNIT_FOURS + warp * FOURS * 32;
  return gather_sums<FOURS>(
      own, UNIT_FOURS, tail - tile * work.pieces, work.pieces, args.arrivals + tile * CLUSTER * WARPS + warp,
      [&](int four, int j) -> Sum & { return sums[four / (T.columns / 8)][four % (T.columns / 8) * 4 + j]; });
}
