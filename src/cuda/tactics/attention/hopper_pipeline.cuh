// Attention over many keys on Hopper's tensor cores, as a persistent, warp-specialised pipeline.
//
// A block takes tiles of queries in turn. Its producer warp decides which blocks of keys each tile needs, and loads
// queries, keys and values into three rings by TMA. Beside each stage of keys it leaves a note that says which block
// that is. Each of the other warpgroups has 64 of a tile's queries, and in each step
//
//   1. issues the scores of one block, and the product of the block before with its values;
//   2. waits for the scores, and turns them into weights: while the second product runs or, if `lazy`, after it;
//   3. waits for that product, and fades the sums or, if they are a finished tile's, stores them.
//
// The steps run on from one whole tile into the next, so the tensor cores do not drain between tiles.
//
// Barriers. The producer waits for a buffer's `free` barrier, writes any note, and has TMA complete its `full` one.
// Each warp arrives at `free` once the products that read the buffer are done: in both blocks of a pair, for keys and
// values. With ping-pong, warpgroup g waits at named barrier 1 + g before step 1 and arrives at the next one's after
// it, so that one warpgroup's softmax runs under the others' products.
#include "hopper_lazy_weights.cuh"
#include "hopper_pipeline_work.cuh"

constexpr int CONSUMERS = 128 * P.groups;
// In a ring of two, a block's values are asked for only a step before they are needed.
constexpr bool AWAITS_VALUES_LATE = P.lazy && P.stages == 2;
static_assert(P.stages > 1, "a step holds the keys of one block and the values of another");

typedef RingPosition<P.stages> Position;
typedef RingPosition<P.query_sets> QueryPosition;

DEVICE i32 &note_of(SharedLayout shared, u32 stage) { return *shared.at<i32>(SHARED.notes + 8 * stage); }
DEVICE i32 as_note(KeyBlock block) { return block.key * 4 + block.clear * 2 + block.last; }
DEVICE KeyBlock of_note(i32 note) { return {note >> 2, A.summarised ? (note & 2) != 0 : false, (note & 1) != 0}; }

DEVICE void produce(const Arguments &args, SharedLayout shared) {
  const bool leader = threadIdx.x % 32 == 0;
  Position at;
  QueryPosition set;
  for (Work work(args); work.remains(args); work.advance(), set.advance()) {
    const Tile tile = work.tile(args);
    const int queries = min(CLUSTER * QUERIES, args.queries - tile.first_query);
    KeyWalk<CLUSTER * QUERIES> walk(args, tile,
                                    work.own_keys(key_range(band_of(args, tile.batch), tile.first_query, queries)));
#pragma unroll 1
    for (bool first = true; first || !walk.done(); first = false, at.advance()) {
      // A tile that sees nothing takes one step, on a block from before the first key.
      const KeyBlock block = walk.done() ? KeyBlock{-A.keys, true, true} : walk.take();
      if (leader) {
        barrier_wait(shared.keys(at.stage).free, at.parity ^ 1);
        note_of(shared, at.stage) = as_note(block);
        load_keys(args, shared.keys(at.stage), tile, block.key);
        if (first) {
          barrier_wait(shared.queries(set.stage).free, set.parity ^ 1);
          load_queries(args, shared.queries(set.stage), own_part(tile));
        }
        barrier_wait(shared.values(at.stage).free, at.parity ^ 1);
        load_values(args, shared.values(at.stage), tile, block.key);
      }
      __syncwarp();
    }
  }
  release_successors();
  // The other block still arrives at this one's barriers, so this one must outlast that.
  for (int s = 0; P.paired && leader && s < P.stages; ++s, at.advance())
    barrier_wait(shared.keys(at.stage).free, at.parity ^ 1), barrier_wait(shared.values(at.stage).free, at.parity ^ 1);
}

DEVICE void release_stage(Buffer buffer) {
  const u32 lane = threadIdx.x % 32;
  if (P.paired && lane < 2) barrier_arrive_remote(cluster_address(buffer.free, lane));
  if (!P.paired && lane == 0) barrier_arrive(buffer.free);
}

// Returns the factor that the scores are still owed.
template <class Reader>
DEVICE f32 mask_block(f32 (&scores)[SCORES], const Reader &reader, Band band, int warp_query, KeyBlock block) {
  f32 factor = cap_scores(scores);
  if (A.masked && !block.clear && block.key > -A.keys) {
    MaskAtOnce sink = {scores, factor};
    reader(block.key, sink);
    factor = 1.f;
  }
  hide_outside(scores, band, warp_query, block.key);
  return factor;
}

DEVICE void store_tile(const Arguments &args, u32 item, const f32 (&sums)[ALL_SUMS], const Row (&rows)[2],
                       int own_row) {
  const Tile tile = own_part(Work::tile_at(args, item));
  store_rows(args, sums, rows, tile, tile.first_query + own_row);
}

// Takes a piece of a tile, or else all the tiles that remain.
DEVICE void consume(const Arguments &args, SharedLayout shared, int group, Work &work, Position &at,
                    QueryPosition &set) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), own_row = warp * 16 + threadIdx.x % 32 / 4;
  const int own_turn = 1 + group, next_turn = 1 + (group + 1) % P.groups;
  if (P.ping_pong && group == P.groups - 1) named_barrier_arrive(next_turn, 256);

  // What the step before has left: weights that wait for the values at `earlier`, and perhaps a tile to store.
  f32 sums[ALL_SUMS] = {};
  u32 weights[SCORES / 2] = {};
  Position earlier;
  bool waiting = false, accumulate = false;
  u32 finished = 0;
  Row finished_rows[2];

  for (bool piece = false; !piece && work.remains(args); work.advance(), set.advance()) {
    piece = work.is_shared();
    const Tile tile = own_part(work.tile(args));
    const Band band = band_of(args, tile.batch);
    const auto reader = mask_of_rows<MaskAtOnce>(args, tile, tile.first_query + own_row);
    Row rows[2];
    bool tries = false;
    barrier_wait(shared.queries(set.stage).full, set.parity);
#pragma unroll 1
    for (bool first = true, last = false; !last; first = false, earlier = at, at.advance()) {
      barrier_wait(shared.keys(at.stage).full, at.parity);
      const i32 note = note_of(shared, at.stage);
      f32 scores[SCORES];
      if (P.ping_pong) named_barrier_sync(own_turn, 256);
      pin_all(weights), pin_all(sums);
      wgmma_fence();
      issue_scores(scores, shared.queries(set.stage), group, shared.keys(at.stage));
      wgmma_commit();
      // The very first step has no weights yet. It multiplies zeros by the keys, and drops the result.
      issue_sums(sums, weights, shared, waiting ? shared.values(earlier.stage) : shared.keys(P.tail ? at.stage : 0),
                 accumulate);
      wgmma_commit();
      if (P.ping_pong) named_barrier_arrive(next_turn, 256);

      const KeyBlock block = of_note(__shfl_sync(~0u, note, 0));
      last = block.last;
      wgmma_wait<1>();
      pin_all(scores);
      release_stage(shared.keys(at.stage));
      if (last && threadIdx.x % 32 == 0) barrier_arrive(shared.queries(set.stage).free);
      const f32 factor = mask_block(scores, reader, band, tile.first_query + warp * 16, block);
      f32 fades[2];
      if (!P.lazy) weigh<!P.ones>(scores, factor, rows, fades), pin_all(scores);

      // The assembler moves the next wait ahead of those exponentials unless a loop, such as this one, is in the way.
      if (!AWAITS_VALUES_LATE) barrier_wait(shared.values(at.stage).full, at.parity);
      wgmma_wait<0>();
      pin_all(weights), pin_all(sums);
      if (waiting) release_stage(shared.values(earlier.stage));
      bool weighed = false;
      if (P.lazy && tries) weighed = try_to_weigh(scores, factor, rows, weights);
      // The vote shows the assembler that the warp stays together.
      if (!P.lazy || __any_sync(~0u, !weighed)) {
        if (P.lazy) weigh<!P.ones>(scores, factor, rows, fades);
        pack_weights(weights, scores);
        if (!first) fade_sums(sums, fades);
        // Scores that have risen may well go on rising.
        tries = P.lazy && !tries && are_plain(rows);
      }
      if (first && waiting) store_tile(args, finished, sums, finished_rows, own_row);
      if (AWAITS_VALUES_LATE) barrier_wait(shared.values(at.stage).full, at.parity);
      waiting = true, accumulate = !first;
    }
    finished = work.item, finished_rows[0] = rows[0], finished_rows[1] = rows[1];
  }

  if (P.ping_pong) named_barrier_sync(own_turn, 256);
  pin_all(weights), pin_all(sums);
  wgmma_fence();
  issue_sums(sums, weights, shared, shared.values(earlier.stage), accumulate);
  wgmma_commit();
  if (P.ping_pong && group < P.groups - 1) named_barrier_arrive(next_turn, 256);
  wgmma_wait<0>();
  pin_all(weights), pin_all(sums);
  release_stage(shared.values(earlier.stage));
  if constexpr (P.tail > 0)
    if (!merge_pieces(args, finished, sums, finished_rows)) return;
  store_tile(args, finished, sums, finished_rows, own_row);
}

KERNEL(CONSUMERS + 128, 1) {
  const SharedLayout shared;
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (threadIdx.x == CONSUMERS) shared.set_up(args);
  if (P.ones && threadIdx.x < P.row_bytes) {
    const u32 pair = pack_operand(1.f, 1.f);
    shared.at<Pack<u32, 4>>(SHARED.ones)[threadIdx.x] = {pair, pair, pair, pair};
    fence_async_proxy();
  }
  __syncthreads();
  if (P.paired) cluster_arrive_with_barriers(), cluster_wait();
  await_predecessors();
  if (group < P.groups) {
    if constexpr (P.consumer_registers > 0) registers_raise<P.consumer_registers>();
    Work work(args);
    Position at;
    QueryPosition set;
    if (!P.tail) consume(args, shared, group, work, at, set);
    while (P.tail && work.remains(args)) consume(args, shared, group, work, at, set);
  } else {
    if constexpr (P.consumer_registers > 0) registers_lower<P.producer_registers>();
    if (threadIdx.x < CONSUMERS + 32) produce(args, shared);
  }
}
