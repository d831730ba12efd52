// Attention over few keys on Hopper's tensor cores.
//
// A block has 64 queries of one head for each of its warpgroups, and each of those does its two products and the
// softmax one after another. Several blocks share a multiprocessor, so that one's softmax runs beside another's
// products, and one's loads and stores beside another's arithmetic. The mask is fetched before the scores are computed.
//
// Thread 0 loads the keys and values into a ring of stages, and refills a stage once every warp has arrived at the
// `free` barrier of its keys. Where all the keys fit the ring, a block may go on to further tiles of queries instead.
#include "hopper_tiles.cuh"

static_assert(P.tiles == 1 || !(A.causal || A.windowed), "a block's tiles share their keys");

DEVICE void load_stage(const Arguments &args, SharedLayout shared, Tile tile, KeyRange range, u32 block) {
  load_keys(args, shared.keys(block % P.stages), tile, range.start + block * A.keys);
  load_values(args, shared.values(block % P.stages), tile, range.start + block * A.keys);
}

DEVICE void attend(const Arguments &args, SharedLayout shared, Tile tile, Band band, KeyRange range, u32 turn) {
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int warp_query = tile.first_query + turn * QUERIES + warp * 16, query = warp_query + threadIdx.x % 32 / 4;
  const auto reader = mask_of_rows<Mask>(args, tile, query);
  const Buffer queries = shared.queries(turn % P.query_sets);
  f32 sums[ALL_SUMS] = {};
  Row rows[2];
  barrier_wait(queries.full, turn / P.query_sets & 1);
#pragma unroll 1
  for (u32 block = 0; block < range.count; ++block) {
    const u32 stage = block % P.stages, parity = block / P.stages & 1;
    const int key = range.start + block * A.keys;
    Mask mask;
    if (A.masked) reader(key, mask);
    f32 scores[SCORES];
    barrier_wait(shared.keys(stage).full, parity);
    wgmma_fence();
    issue_scores(scores, queries, group, shared.keys(stage));
    wgmma_commit();
    wgmma_wait<0>();
    pin_all(scores);
    if (P.tiles == 1 && threadIdx.x == 0 && block && block - 1 + P.stages < range.count) {
      barrier_wait(shared.keys((block - 1) % P.stages).free, (block - 1) / P.stages & 1);
      load_stage(args, shared, tile, range, block - 1 + P.stages);
    }
    __syncwarp();
    if (warp_query < args.queries) {
      const f32 factor = cap_scores(scores);
      if (A.masked) mask.apply(scores, factor);
      hide_outside(scores, band, warp_query, key);
      f32 fades[2];
      weigh(scores, A.masked ? 1.f : factor, rows, fades);
      if (block) fade_sums(sums, fades);
    }
    u32 weights[SCORES / 2];
    pack_weights(weights, scores);
    barrier_wait(shared.values(stage).full, parity);
    pin_all(weights), pin_all(sums);
    wgmma_fence();
    issue_sums(sums, weights, shared, shared.values(stage), true);
    wgmma_commit();
    wgmma_wait<0>();
    pin_all(weights), pin_all(sums);
    if (P.tiles == 1 && threadIdx.x % 32 == 0 && block + P.stages < range.count)
      barrier_arrive(shared.keys(stage).free);
  }
  if (warp_query < args.queries) store_rows(args, sums, rows, tile, query);
}

KERNEL(128 * P.groups, P.occupancy) {
  const SharedLayout shared;
  const Tile tile = tile_of_block(args, P.tiles * QUERIES);
  const int turns = P.tiles > 1 ? min(P.tiles, (args.queries - tile.first_query + QUERIES - 1) / QUERIES) : 1;
  const auto load_turn = [&](int turn) {
    load_queries(args, shared.queries(turn % P.query_sets), {tile.batch, tile.head, tile.first_query + turn * QUERIES});
  };

  if (threadIdx.x == 0) shared.set_up(args);
  __syncthreads();
  await_predecessors();
  if (P.early_release) release_successors();
  const Band band = band_of(args, tile.batch);
  const KeyRange range = key_range(band, tile.first_query, QUERIES);
  if (threadIdx.x == 0) {
    load_turn(0);
    for (int block = 0; block < min(range.count, P.stages); ++block) load_stage(args, shared, tile, range, block);
    if (turns > 1) load_turn(1);
  }

#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    attend(args, shared, tile, band, range, turn);
    if (turn + P.query_sets >= turns) continue;
    __syncthreads();
    if (threadIdx.x == 0) load_turn(turn + P.query_sets);
  }
}
