// Greedy suppression of overlapping boxes, a block for each row of them.
#pragma once

#include "generic.cuh"
#include "overlap.cuh"

// Takes THREADS boxes at a time. Each is first held against those kept so far. Then the warps take turns: one settles
// its 32 boxes among themselves, and the later ones hold theirs against those that it kept. `kept` has room for all
// that may be.
template <int THREADS, class Overlaps, class ReadBox, class ReadEligible, class Write>
DEVICE void suppress_row(Index count, i64 limit, Box *kept, Overlaps overlaps, ReadBox read_box,
                         ReadEligible read_eligible, Write write) {
  static_assert(THREADS % 32 == 0, "whole warps take turns");
  __shared__ Box boxes[THREADS];
  __shared__ u32 survivors[THREADS / 32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  i64 total = 0;
  for (Index base = 0; base < count; base += THREADS) {
    const Index i = base + threadIdx.x;
    bool alive = i < count && total < limit && read_eligible(i);
    const Box box = alive ? read_box(i) : Box{};
    for (i64 j = 0; alive && j < total; ++j) alive = !overlaps(kept[j], box);
    boxes[threadIdx.x] = box;
    const bool any = __syncthreads_or(alive);
    u32 rivals = 0; // the earlier boxes of the warp that overlap this one
    for (int j = 0; alive && j < lane; ++j) rivals |= (u32)overlaps(boxes[warp * 32 + j], box) << j;
    for (int turn = 0; any && turn < THREADS / 32; ++turn) {
      if (warp == turn) {
        u32 chosen = 0;
        for (u32 left = __ballot_sync(~0u, alive); left && total + __popc(chosen) < limit;) {
          const u32 next = left & (0u - left);
          chosen |= next;
          left &= ~next & ~__ballot_sync(~0u, (rivals & next) != 0);
        }
        alive = chosen >> lane & 1;
        if (alive) kept[total + __popc(chosen & ((1u << lane) - 1))] = box;
        if (!lane) survivors[turn] = chosen;
      }
      __syncthreads();
      for (u32 left = survivors[turn]; warp > turn && alive && left; left &= left - 1)
        alive = !overlaps(boxes[turn * 32 + __ffs(left) - 1], box);
      total += __popc(survivors[turn]);
    }
    if (i < count) write(i, alive);
    __syncthreads();
  }
}
