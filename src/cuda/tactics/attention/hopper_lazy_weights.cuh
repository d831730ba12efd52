// The softmax of hopper_pipeline.cuh for the blocks after a row's first, which seldom need the references to move.
//
// While the tensor cores work, they leave the other instructions only about a third of their usual rate, so it is the
// number of those that limits attention. This spares the search for each block's highest scores: it takes the weights
// against the references as they are, and looks afterwards whether any came out too large for its type.
#pragma once

#include "hopper_tiles.cuh"

// True, in all the warp's lanes, if try_to_weigh can take the references as they are.
DEVICE bool are_plain(const Row (&rows)[2]) {
  return __all_sync(~0u, fmaxf(fabsf(rows[0].reference), fabsf(rows[1].reference)) <= LARGEST_PLAIN_REFERENCE);
}

// Returns false, in all the warp's lanes, if a weight is too large or is NaN. The rows are then as they were.
DEVICE bool try_to_weigh(const f32 (&scores)[SCORES], f32 factor, Row (&rows)[2], u32 (&packed)[SCORES / 2]) {
  constexpr f32 LARGEST_WEIGHT = 0x1p15f;
  const f32 slope = factor * LOG2_E, offsets[2] = {rows[0].reference * LOG2_E, rows[1].reference * LOG2_E};
  f32 totals[2];
  u32 largest[2] = {}; // two chains, since each step waits for the one before
#pragma unroll
  for (int i = 0; i < SCORES / 2; ++i) {
    const f32 low = fast_exp2(fmaf(scores[2 * i], slope, -offsets[i % 2]));
    const f32 high = fast_exp2(fmaf(scores[2 * i + 1], slope, -offsets[i % 2]));
    totals[i % 2] = i < 2 ? low + high : totals[i % 2] + (low + high);
    packed[i] = pack_operand(low, high);
    largest[i / 2 % 2] = max_u16x2(largest[i / 2 % 2], packed[i]);
  }
  if (P.ones) {
    // Numbers that are not negative are in the order of their bits, and NaN comes after them.
    const u32 limits = pack_operand(LARGEST_WEIGHT, LARGEST_WEIGHT);
    return __all_sync(~0u, max_u16x2(max_u16x2(largest[0], largest[1]), limits) == limits);
  }
  const bool fits = __all_sync(~0u, totals[0] + totals[1] <= LARGEST_WEIGHT);
#pragma unroll
  for (int r = 0; r < 2; ++r) rows[r].total += fits ? totals[r] : 0.f;
  return fits;
}
