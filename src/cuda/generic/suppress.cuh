// Greedy suppression of overlapping boxes, a block for each row of them.
#pragma once

#include "generic.cuh"

struct __align__(16) Box {
  f32 low0, low1, high0, high1;
};

DEVICE f32 area_of(Box box) {
  const f32 height = box.high0 - box.low0, width = box.high1 - box.low1;
  return height > 0 && width > 0 ? __fmul_rn(height, width) : 0;
}

DEVICE bool overlaps(Box a, Box b, f32 threshold) {
  const Box common = {a.low0 > b.low0 ? a.low0 : b.low0, a.low1 > b.low1 ? a.low1 : b.low1,
                      a.high0 < b.high0 ? a.high0 : b.high0, a.high1 < b.high1 ? a.high1 : b.high1};
  const f32 shared = area_of(common), first = area_of(a), second = area_of(b);
  return first > 0 && second > 0 && shared / (first + second - shared) > threshold;
}

// Takes THREADS boxes at a time. Each is first held against those kept so far. Then the warps take turns: one settles
// its 32 boxes among themselves, and the later ones hold theirs against those that it kept. `kept` has room for all
// that may be.
template <int THREADS, class ReadBox, class ReadEligible, class Write>
DEVICE void suppress_row(Index count, i64 limit, f32 threshold, Box *kept, ReadBox read_box, ReadEligible read_eligible,
                         Write write) {
  __shared__ Box boxes[THREADS];
  __shared__ u32 survivors[THREADS / 32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  i64 total = 0;
  for (Index base = 0; base < count; base += THREADS) {
    const Index i = base + threadIdx.x;
    bool alive = i < count && total < limit && read_eligible(i);
    const Box box = alive ? read_box(i) : Box{};
    for (i64 j = 0; alive && j < total; ++j) alive = !overlaps(kept[j], box, threshold);
    boxes[threadIdx.x] = box;
    const bool any = __syncthreads_or(alive);
    u32 rivals = 0; // the earlier boxes of the warp that overlap this one
    for (int j = 0; alive && j < lane; ++j) rivals |= (u32)overlaps(boxes[warp * 32 + j], box, threshold) << j;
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
        alive = !overlaps(boxes[turn * 32 + __ffs(left) - 1], box, threshold);
      total += __popc(survivors[turn]);
    }
    if (i < count) write(i, alive);
    __syncthreads();
  }
}
