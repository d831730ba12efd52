// How the work of hopper_pipeline.cuh is dealt out among its blocks, or its pairs of them.
//
// Blocks take whole tiles in turn. With `tail`, the tiles that would make a last, partial wave are shared instead:
// their steps are laid end to end and cut into equal shares, one for each block. A share has a piece of one tile or of
// two. Blocks take their pieces first, and the warp that is the last to finish its rows of a tile merges the pieces.
#pragma once

#include "hopper_tiles.cuh"
#include "split_sums.cuh"

constexpr int CLUSTER = P.paired ? 2 : 1;
static_assert(!P.tail || !(A.causal || A.windowed || A.has_lengths || A.summarised || P.run > 1),
              "every tile must take the same number of steps");

// The shared tiles, which are the first ones.
struct Tail {
  u32 tiles, steps, share; // the steps of one tile, and of one block

  __device__ explicit Tail(const Arguments &args) {
    constexpr u32 BLOCKS = P.tail ? P.tail : 1;
    tiles = args.items % BLOCKS;
    steps = max((args.keys + A.keys - 1) / A.keys, 1);
    share = max((tiles * steps + BLOCKS - 1) / BLOCKS, min(steps, (u32)ATTENTION_FEWEST_SHARED_STEPS));
  }
  __device__ u32 own_start() const { return blockIdx.x / CLUSTER * share; }
  __device__ u32 own_end() const { return min(own_start() + share, tiles * steps); }
  __device__ u32 first_block(u32 item) const { return item * steps / share; }
  __device__ u32 pieces(u32 item) const {
    return item < tiles ? ((item + 1) * steps - 1) / share - first_block(item) + 1 : 1;
  }
};

// The tiles of this block. In a causal layer, a run of two is a long tile and a short one.
struct Work {
  Tail tail;
  u32 item;

  __device__ explicit Work(const Arguments &args) : tail(args) { go_to_piece(tail.own_start()); }
  __device__ bool remains(const Arguments &args) const { return item < args.items; }
  __device__ bool is_shared() const { return P.tail && item < tail.tiles; }
  __device__ void advance() {
    if (is_shared())
      go_to_piece((item + 1) * tail.steps);
    else if (++item % P.run == 0)
      item += (gridDim.x / CLUSTER - 1) * P.run;
  }
  __device__ Tile tile(const Arguments &args) const { return tile_at(args, item); }
  static __device__ Tile tile_at(const Arguments &args, u32 item) {
    return locate_tile(args, item, CLUSTER * QUERIES, [](u32 i, u32 tiles) {
      return !A.causal ? i : P.run == 1 ? tiles - 1 - i : i % 2 ? i / 2 : tiles - 1 - i / 2;
    });
  }

  // This block's part of the tile's range.
  __device__ KeyRange own_keys(KeyRange whole) const {
    if (!is_shared()) return whole;
    const u32 before = item * tail.steps, first = max(tail.own_start(), before) - before;
    return {int(first * A.keys), min(int(tail.own_end() - before), whole.count) - int(first)};
  }

private:
  __device__ void go_to_piece(u32 step) {
    item = P.tail && step < tail.own_end() ? step / tail.steps : tail.tiles + blockIdx.x / CLUSTER * P.run;
  }
};

DEVICE Tile own_part(Tile tile) {
  if (P.paired) tile.first_query += cluster_rank() * QUERIES;
  return tile;
}

// True for the warp that now has the sums and the rows of all the tile's pieces, which it merged in their order.
template <class Args> DEVICE bool merge_pieces(const Args &args, u32 item, f32 (&sums)[ALL_SUMS], Row (&rows)[2]) {
  constexpr int WARPS = 4 * P.groups, FOURS = ALL_SUMS / 4, WARP_FOURS = 32 * (FOURS + 1);
  constexpr int PIECE_FOURS = CLUSTER * WARPS * WARP_FOURS;
  const Tail tail(args);
  const u32 pieces = tail.pieces(item), warp = (P.paired ? cluster_rank() * WARPS : 0) + threadIdx.x / 32;
  if (pieces == 1) return true;
  // No two pieces have the same sum of their block's number and their tile's.
  Pack<f32, 4> *rooms = (Pack<f32, 4> *)args.workspace + item * PIECE_FOURS + warp * WARP_FOURS + threadIdx.x % 32;
  Pack<f32, 4> *own = rooms + blockIdx.x / CLUSTER * PIECE_FOURS;
#pragma unroll
  for (int i = 0; i < FOURS; ++i) own[32 * i] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
  own[32 * FOURS] = {rows[0].reference, rows[1].reference, rows[0].total, rows[1].total};
  if (!arrives_last(args.arrivals + item * CLUSTER * WARPS + warp, pieces)) return false;

  rows[0] = rows[1] = Row();
#pragma unroll
  for (f32 &sum : sums) sum = 0.f;
#pragma unroll 1
  for (u32 i = 0; i < pieces; ++i) {
    const Pack<f32, 4> *piece = rooms + (tail.first_block(item) + i) * PIECE_FOURS, theirs = piece[32 * FOURS];
    f32 fades[2], their_fades[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      fades[r] = raise_reference(rows[r], theirs.at[r]);
      their_fades[r] = fade_to(rows[r], theirs.at[r]);
      rows[r].total += theirs.at[2 + r] * their_fades[r];
    }
#pragma unroll
    for (int n = 0; n < FOURS; ++n) {
      const Pack<f32, 4> four = piece[32 * n];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        sums[4 * n + j] = fmaf(four.at[j], their_fades[j / 2], sums[4 * n + j] * fades[j / 2]);
    }
  }
  return true;
}
