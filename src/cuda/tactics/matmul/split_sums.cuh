// Adds up, through global memory, the sums of a tile whose K was split among blocks.
#pragma once

// Counts a warp in, once it has left its piece in the workspace. The last of a tile's to do so gets true, and sees what
// the others left. No block waits for another, so they need not all be running. The counter ends at zero, as it began.
DEVICE bool arrives_last(u32 *arrivals, u32 pieces) {
  __threadfence();
  __syncwarp();
  const u32 earlier = threadIdx.x % 32 ? 0 : atomicInc(arrivals, pieces - 1);
  if (__shfl_sync(~0u, earlier, 0) != pieces - 1) return false;
  __threadfence();
  return true;
}

// Each warp leaves its sums in the workspace. The last to arrive takes the total, in the order of the pieces, and gets
// true.
//
// `own` is the warp's room in the tile's first piece, and the others follow `stride` apart. sum(i, j) is sum j of four.
template <int FOURS, class Four, class At>
DEVICE bool gather_sums(Four *own, int stride, int piece, int pieces, u32 *arrivals, At sum) {
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < FOURS; ++i) own[piece * stride + 32 * i + lane] = {sum(i, 0), sum(i, 1), sum(i, 2), sum(i, 3)};
  if (!arrives_last(arrivals, pieces)) return false;
#pragma unroll
  for (int i = 0; i < 4 * FOURS; ++i) sum(i / 4, i % 4) = 0;
#pragma unroll 1
  for (piece = 0; piece < pieces; ++piece)
#pragma unroll
    for (int i = 0; i < FOURS; ++i) {
      const Four four = own[piece * stride + 32 * i + lane];
#pragma unroll
      for (int j = 0; j < 4; ++j) sum(i, j) += four.at[j];
    }
  return true;
}
