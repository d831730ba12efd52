// The mean and the variance of a set of numbers, in a form that can be merged without cancellation. M2 is the sum of
// squared distances from the mean. The merge is that of Chan, Golub and LeVeque.
#pragma once

struct __align__(8) Moments {
  f32 mean, m2;
};

// Adds `more`, of `more_count` numbers, to moments of `count` numbers. `share` is more_count over the new count.
DEVICE void merge_moments(Moments &moments, f32 count, Moments more, f32 share) {
  const f32 step = more.mean - moments.mean;
  moments.mean += step * share;
  moments.m2 += more.m2 + step * (step * count * share);
}

// 0 for an empty set.
DEVICE f32 share_of(f32 part, f32 whole) { return part == whole ? f32(part > 0) : __fdividef(part, whole); }

// Gives each of TEAM neighbouring lanes their sum. The whole warp calls this.
template <int TEAM> DEVICE f32 team_sum(f32 x) {
#pragma unroll
  for (int distance = 1; distance < TEAM; distance *= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}
