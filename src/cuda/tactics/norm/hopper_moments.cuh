// Has hopper_gemm.cuh leave the partial moments of its first output for group_norm.cuh, which then need not read that
// output for them. Each warp writes one slot for each image that its warpgroup's rows touch. The moments are those of
// the rounded values, summed about the warp's first.
#include "moments.cuh"

constexpr int ATOM = MOMENTS, ATOMS = P.width / ATOM;
static_assert(T.split == 1 && !P.transposed && !P.batched && !P.gated, "a warp has whole chunks of consecutive places");

struct AtomSums {
  f32 pivot, sum, squares;
};

// Adds up across the warp's eight rows of lanes. While a lane has several atoms, it hands half of them over in each
// round, which takes far fewer shuffles than a butterfly for each. Returns which atom sums[0] ends up with, or -1 in a
// lane that only repeats another.
DEVICE int sum_down_lanes(AtomSums (&sums)[ATOMS]) {
  int atom = 0;
#pragma unroll
  for (int round = 0; round < 3; ++round) {
    const int half = ATOMS >> (round + 1), distance = 4 << round;
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int a = 0; a < (half ? half : 1); ++a) {
      const AtomSums kept = upper ? sums[a + half] : sums[a], sent = upper ? sums[a] : sums[a + half];
      sums[a] = {kept.pivot, kept.sum + __shfl_xor_sync(~0u, sent.sum, distance),
                 kept.squares + __shfl_xor_sync(~0u, sent.squares, distance)};
    }
    if (upper) atom = half ? atom + half : -1;
  }
  return atom;
}

struct Addition : NoAddition {
  int first_row, first_image, end_image;
  u32 inside; // a bit for each of the thread's rows that has a result
  Packed held[THREAD_ROWS];

  __device__ __forceinline__ int place_of(int r) const {
    return first_row + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + chunk_row(r);
  }

  __device__ __forceinline__ void begin(const Arguments &args, const Unit &, int row) {
    first_row = row;
    first_image = (u32)row / args.image_places;
    end_image = row < args.rows ? u32(min(row + 64 * T.blocks, args.rows) - 1) / args.image_places + 1 : 0;
    inside = 0;
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) inside |= has_result(args, place_of(r), 0) << r;
  }

  __device__ __forceinline__ void write_slot(const Arguments &args, int image, int column) const {
    u32 own = inside, count = 0;
    Packed first = {};
#pragma unroll
    for (int r = THREAD_ROWS - 1; r >= 0; --r) {
      if (u32(place_of(r) - image * args.image_places) >= (u32)args.image_places) own &= ~(1u << r);
      if (own >> r & 1) first = held[r];
      count += __popc(__ballot_sync(~0u, own >> r & 1)) / 4 * ATOM;
    }
    const int source = max(__ffs(__ballot_sync(~0u, own)) - 1, 0) + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < (int)sizeof first / 4; ++i) first.words.at[i] = __shfl_sync(~0u, first.words.at[i], source);
    AtomSums sums[ATOMS];
#pragma unroll
    for (int a = 0; a < ATOMS; ++a) sums[a] = {DECODE(first, a * ATOM), 0, 0};
#pragma unroll
    for (int i = 0; i < THREAD_ROWS * P.width; ++i) {
      AtomSums &to = sums[i % P.width / ATOM];
      const f32 distance = DECODE(held[i / P.width], i % P.width) - to.pivot;
      if (own >> i / P.width & 1) to.sum += distance, to.squares += distance * distance;
    }
    const int atom = sum_down_lanes(sums);
    const i64 slot = (first_row / (64 * T.blocks) + image) * 4 + threadIdx.x / 32 % 4;
    const f32 shift = __fdividef(sums[0].sum, fmaxf(count, 1));
    if (atom >= 0 && column < P.columns)
      ((Moments *)args.moments)[slot * args.slot_atoms + column / ATOM + atom] = {
          sums[0].pivot + shift, sums[0].squares - sums[0].sum * shift};
    if (column == 0 && threadIdx.x % 32 == 0) args.counts[slot] = count;
  }

  __device__ __forceinline__ void note(const Arguments &args, int chunk, int column, Packed packed) {
    held[chunk % THREAD_ROWS] = packed;
    if (chunk % THREAD_ROWS < THREAD_ROWS - 1) return;
#pragma unroll 1
    for (int image = first_image; image < end_image; ++image) write_slot(args, image, column);
  }
};
