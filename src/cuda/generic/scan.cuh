// Running totals along part of a row. A thread adds a few items, a warp scans those sums with shuffles, and the warps
// of a team pass theirs through shared memory, between two __syncthreads.
#pragma once

#include "generic.cuh"

template <class T> DEVICE T shuffle_up(T value, int distance) {
  Shuffled<T> both = {};
  both.value = value;
  EACH_LANE((sizeof(T) + 3) / 4) both.words[l] = __shfl_up_sync(~0u, both.words[l], distance);
  return both.value;
}

// Gives `*before` the total of the threads before this one in its team, and returns the whole team's. A team is one
// thread, one warp or the block.
template <class How, int TEAM, class T> DEVICE T scan_team(T own, T identity, T *before) {
  static_assert(TEAM == 1 || (TEAM % 32 == 0 && TEAM <= 1024), "a team is one thread or whole warps");
  *before = identity;
  if constexpr (TEAM > 1) {
    const int lane = threadIdx.x % 32;
    T through = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const T earlier = shuffle_up(through, distance);
      if (lane >= distance) through = How::of(earlier, through);
    }
    const T earlier = shuffle_up(through, 1);
    if (lane) *before = earlier;
    __shared__ T warps[32];
    if (lane == 31) warps[threadIdx.x / 32] = through;
    __syncthreads();
    const int first = threadIdx.x / TEAM * (TEAM / 32);
    own = identity;
    for (int warp = first; warp < first + TEAM / 32; ++warp) {
      if (warp == threadIdx.x / 32) *before = How::of(own, *before);
      own = How::of(own, warps[warp]);
    }
    __syncthreads();
  }
  return own;
}

// Calls write(i, the total before i, the total through i) for each i in [begin, end), and returns the last total.
// The whole block calls this, with the same range.
template <class How, int TEAM, class T, class Read, class Write>
DEVICE T scan_range(Index begin, Index end, T total, T identity, Read read, Write write) {
  constexpr int ITEMS = 4;
  for (Index base = begin; base < end; base += TEAM * ITEMS) {
    const Index first = base + threadIdx.x % TEAM * ITEMS;
    T items[ITEMS], own = identity, before;
    EACH_LANE(ITEMS) items[l] = first + l < end ? read(first + l) : identity;
    EACH_LANE(ITEMS) own = How::of(own, items[l]);
    const T all = scan_team<How, TEAM>(own, identity, &before);
    T running = How::of(total, before);
    EACH_LANE(ITEMS) {
      const T through = How::of(running, items[l]);
      if (first + l < end) write(first + l, running, through);
      running = through;
    }
    total = TEAM > 1 ? How::of(total, all) : running;
  }
  return total;
}
