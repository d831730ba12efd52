// Greedy suppression of overlapping boxes. A block takes a chunk of one row's boxes. It first finds which of them
// overlap one another, then holds them against the survivors of each earlier chunk as those become known, and then
// settles its own. All blocks but the next in line thus work at once, and memory stays in proportion to the boxes.
//
// Blocks take their chunks in the order in which they start, so whatever one waits for is already running.
#pragma once

#include "generic.cuh"
#include "overlap.cuh"

// What a chunk tells later ones, in memory that starts as zeros: a word for each 16 boxes, with a bit for each
// survivor.
constexpr u32 SUPPRESS_SETTLED = 1u << 31;

template <int CHUNK> struct SuppressShared {
  static constexpr int WORDS = CHUNK / 32;
  Box boxes[CHUNK];
  u32 rivals[WORDS][CHUNK]; // for each box, the earlier ones of the chunk that overlap it
  u32 chosen[WORDS], alive[WORDS];
};

DEVICE u32 suppress_ticket(u32 *counter) {
  __shared__ u32 ticket;
  if (!threadIdx.x) ticket = atomicAdd(counter, 1u);
  __syncthreads();
  return ticket;
}

template <int CHUNK> DEVICE void await_survivors(SuppressShared<CHUNK> &shared, const u32 *verdicts) {
  if (threadIdx.x >= CHUNK / 64) return;
  Pack<u32, 4> words;
  for (u32 tries = 0;; keep_polling(++tries)) {
    load_from_grid(words, verdicts + 4 * threadIdx.x);
    if (words.at[0] & words.at[1] & words.at[2] & words.at[3] & SUPPRESS_SETTLED) break;
  }
  for (int i = 0; i < 2; ++i)
    shared.chosen[2 * threadIdx.x + i] = (words.at[2 * i] & 0xFFFF) | words.at[2 * i + 1] << 16;
}

// For one warp. A box's fate follows from those of earlier boxes, so guesses that are corrected in rounds become right
// from the first box on, and seldom take more than a few rounds.
template <int CHUNK> DEVICE void settle_chunk(SuppressShared<CHUNK> &shared, i64 room, u32 *verdicts) {
  constexpr int WORDS = CHUNK / 32;
  const int lane = threadIdx.x;
  u32 chosen[WORDS];
#pragma unroll
  for (int w = 0; w < WORDS; ++w) {
    bool alive = shared.alive[w] >> lane & 1;
#pragma unroll
    for (int v = 0; v < w; ++v) alive &= !(shared.rivals[v][32 * w + lane] & chosen[v]);
    const u32 rivals = shared.rivals[w][32 * w + lane];
    chosen[w] = __ballot_sync(~0u, alive);
    for (u32 before = 0; chosen[w] != before;) {
      before = chosen[w];
      chosen[w] = __ballot_sync(~0u, alive && !(rivals & before));
    }
    chosen[w] &= __ballot_sync(~0u, __popc(chosen[w] & ((1u << lane) - 1)) < room);
    room -= __popc(chosen[w]);
    if (lane < 2) store_for_grid(verdicts + 2 * w + lane, SUPPRESS_SETTLED | (chosen[w] >> 16 * lane & 0xFFFF));
    if (!lane) shared.chosen[w] = chosen[w];
  }
}

// Several threads stand for each box, and share out the words of its comparisons. `verdicts` is the row's.
template <int THREADS, int CHUNK, class Overlaps, class ReadBox, class ReadEligible, class Write>
DEVICE void suppress_chunk(Index chunk, Index count, i64 limit, u32 *verdicts, Overlaps overlaps, ReadBox read_box,
                           ReadEligible read_eligible, Write write) {
  static_assert(CHUNK % 64 == 0 && THREADS % CHUNK == 0, "verdicts are read 64 boxes at a time");
  constexpr int WORDS = CHUNK / 32, VERDICTS = CHUNK / 16, SHARERS = THREADS / CHUNK;
  __shared__ SuppressShared<CHUNK> shared;
  const int own = threadIdx.x % CHUNK, sharer = threadIdx.x / CHUNK, own_word = own / 32;
  const Index i = chunk * CHUNK + own;
  bool alive = i < count && read_eligible(i);
  const Box box = alive ? read_box(i) : Box{};
  if (!sharer) shared.boxes[own] = box;
  if (threadIdx.x < WORDS) shared.alive[threadIdx.x] = ~0u;
  bool any = __syncthreads_or(alive);

  for (int w = sharer; w <= own_word; w += SHARERS) {
    u32 rivals = 0;
    if (alive)
#pragma unroll 4
      for (int j = 0; j < 32; ++j) rivals |= (u32)overlaps(shared.boxes[32 * w + j], box) << j;
    shared.rivals[w][own] = w < own_word ? rivals : rivals & ((1u << own % 32) - 1);
  }

  i64 room = limit;
  for (Index earlier = 0; any && room > 0 && earlier < chunk; ++earlier) {
    const Box other = sharer == SHARERS - 1 ? read_box(earlier * CHUNK + own) : Box{};
    __syncthreads();
    if (sharer == SHARERS - 1) shared.boxes[own] = other;
    await_survivors(shared, verdicts + earlier * VERDICTS);
    any = __syncthreads_or(alive);
    for (int w = 0; w < WORDS; ++w) room -= __popc(shared.chosen[w]);
    for (int w = sharer; alive && room > 0 && w < WORDS; w += SHARERS)
      for (u32 left = shared.chosen[w]; left; left &= left - 1)
        alive &= !overlaps(shared.boxes[32 * w + __ffs(left) - 1], box);
  }

  const u32 living = __ballot_sync(~0u, alive);
  if (own % 32 == 0) atomicAnd(&shared.alive[own_word], living);
  __syncthreads();
  if (threadIdx.x < 32) settle_chunk(shared, room, verdicts + chunk * VERDICTS);
  __syncthreads();
  if (!sharer && i < count) write(i, shared.chosen[own_word] >> own % 32 & 1);
}
