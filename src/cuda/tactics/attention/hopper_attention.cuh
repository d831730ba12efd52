// Attention with an online softmax on Hopper's tensor cores.
//
// A block has 64 queries of one head for each of its GROUPS warpgroups, and goes through the keys KEYS at a time. The
// copy engine reads all three operands wherever they lie, and pads a head to whole slabs of ROW_BYTES. Scores, masks
// and sums stay in float32. Several blocks share a processor, so one's softmax runs beside another's products.
//
// Where all the keys fit the stages, a block may go on to further tiles of queries, TILES in all, and load them once.

constexpr int QUERIES = 64 * GROUPS, SLAB = ROW_BYTES / 2;
constexpr int KEY_SLABS = (DEPTH + SLAB - 1) / SLAB, VALUE_SLABS = (WIDTH + SLAB - 1) / SLAB,
              SUMS = VALUE_SLABS * SLAB / 2;
constexpr int QUERY_BYTES = KEY_SLABS * QUERIES * ROW_BYTES, SLAB_BYTES = KEYS * ROW_BYTES;
constexpr int QUERY_SETS = TILES > 1 ? 2 : 1, STAGE_BYTES = (KEY_SLABS + VALUE_SLABS) * SLAB_BYTES;

#include "attention.cuh"

struct SharedLayout {
  u32 base;
  __device__ u32 queries(u32 tile) const { return base + tile % QUERY_SETS * QUERY_BYTES; }
  __device__ u32 keys(u32 s) const { return base + QUERY_SETS * QUERY_BYTES + s * STAGE_BYTES; }
  __device__ u32 values(u32 s) const { return keys(s) + KEY_SLABS * SLAB_BYTES; }
  __device__ u32 has_keys(u32 s) const { return keys(STAGES) + 8 * s; }
  __device__ u32 has_values(u32 s) const { return has_keys(STAGES + s); }
  __device__ u32 empty(u32 s) const { return has_keys(2 * STAGES + s); }
  __device__ u32 has_queries(u32 tile) const { return has_keys(3 * STAGES + tile % QUERY_SETS); }
};

DEVICE void load_queries(const Arguments &args, SharedLayout shared, Head at, u32 tile) {
  barrier_arrive_expecting(shared.has_queries(tile), QUERY_BYTES);
  for (int s = 0; s < KEY_SLABS; ++s)
    tma_load(shared.queries(tile) + s * QUERIES * ROW_BYTES, args.q, shared.has_queries(tile), s * SLAB,
             at.first_query + tile * QUERIES, at.head, at.batch);
}

DEVICE void load_block(const Arguments &args, SharedLayout shared, Head at, u32 block) {
  const u32 stage = block % STAGES, key_head = (u32)at.head / args.heads_per_key;
  barrier_arrive_expecting(shared.has_keys(stage), KEY_SLABS * SLAB_BYTES);
  for (int s = 0; s < KEY_SLABS; ++s)
    tma_load(shared.keys(stage) + s * SLAB_BYTES, args.k, shared.has_keys(stage), s * SLAB, block * KEYS, key_head,
             at.batch);
  barrier_arrive_expecting(shared.has_values(stage), VALUE_SLABS * SLAB_BYTES);
  for (int s = 0; s < VALUE_SLABS; ++s)
    tma_load(shared.values(stage) + s * SLAB_BYTES, args.v, shared.has_values(stage), s * SLAB, block * KEYS, key_head,
             at.batch);
}

DEVICE void start_scores(f32 (&scores)[KEYS / 2], u32 queries, u32 keys) {
  const u64 q = swizzled_tile<ROW_BYTES>(queries), k = swizzled_tile<ROW_BYTES>(keys);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < (DEPTH + 15) / 16; ++step) {
    const int slab = step * 16 / SLAB, within = step * 16 % SLAB / 8;
    score(scores, q + slab * (QUERIES * ROW_BYTES / 16) + within, k + slab * (SLAB_BYTES / 16) + within, step);
  }
  wgmma_commit();
}

DEVICE void add_values(f32 (&sums)[SUMS], const f32 (&weights)[KEYS / 2], u32 values) {
  u32 packed[KEYS / 4];
#pragma unroll
  for (int i = 0; i < KEYS / 4; ++i) packed[i] = PACK_OPERAND(weights[2 * i], weights[2 * i + 1]);
  const u64 v = transposed_tile<ROW_BYTES>(values, SLAB_BYTES);
  pin_all(packed);
  pin_all(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) gather(sums, packed + 4 * step, v + step * ROW_BYTES, 1);
  wgmma_commit();
  wgmma_wait<0>();
  pin_all(packed);
  pin_all(sums);
}

DEVICE void attend(const Arguments &args, SharedLayout shared, Head at, int blocks, u32 tile) {
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int warp_query = at.first_query + tile * QUERIES + warp * 16, query = warp_query + threadIdx.x % 32 / 4;
  f32 sums[SUMS] = {};
  Row rows[2] = {{float_infinity(1), 0.f}, {float_infinity(1), 0.f}};
  barrier_wait(shared.has_queries(tile), tile / QUERY_SETS & 1);
#pragma unroll 1
  for (u32 block = 0; block < blocks; ++block) {
    const u32 stage = block % STAGES, parity = block / STAGES & 1;
    Mask mask;
    load_mask(args, at, query, block, mask);
    f32 scores[KEYS / 2];
    barrier_wait(shared.has_keys(stage), parity);
    start_scores(scores, shared.queries(tile) + group * 64 * ROW_BYTES, shared.keys(stage));
    wgmma_wait<0>();
    pin_all(scores);
    if (TILES == 1 && threadIdx.x == 0 && block && block - 1 + STAGES < blocks) {
      barrier_wait(shared.empty((block - 1) % STAGES), (block - 1) / STAGES & 1);
      load_block(args, shared, at, block - 1 + STAGES);
    }
    __syncwarp();
    if (warp_query < args.queries) {
      mask_scores(args, at, query, block, mask, scores);
      weigh(scores, sums, rows, block == 0);
    }
    barrier_wait(shared.has_values(stage), parity);
    add_values(sums, scores, shared.values(stage));
    if (TILES == 1 && threadIdx.x % 32 == 0 && block + STAGES < blocks) barrier_arrive(shared.empty(stage));
  }
  if (warp_query >= args.queries) return;
#pragma unroll
  for (int r = 0; r < 2; ++r) store_row(args, sums, r, rows[r].total, at, query + 8 * r);
}

KERNEL(128 * GROUPS, OCCUPANCY) {
  const SharedLayout shared = {(shared_address(dynamic_shared()) + 1023) & ~1023u};
  const Head at = head_of_block(args, TILES * QUERIES);
  const int blocks = key_blocks(args, at), tiles = min(TILES, (args.queries - at.first_query + QUERIES - 1) / QUERIES);

  if (threadIdx.x == 0) {
    tensor_map_prefetch(args.q), tensor_map_prefetch(args.k), tensor_map_prefetch(args.v);
    for (int s = 0; s < STAGES; ++s)
      barrier_init(shared.has_keys(s), 1), barrier_init(shared.has_values(s), 1),
          barrier_init(shared.empty(s), 4 * GROUPS);
    for (int set = 0; set < QUERY_SETS; ++set) barrier_init(shared.has_queries(set), 1);
    fence_async_proxy();
  }
  __syncthreads();
  await_predecessors();
  if (EARLY) release_successors();
  if (threadIdx.x == 0) {
    load_queries(args, shared, at, 0);
    for (int block = 0; block < min(blocks, STAGES); ++block) load_block(args, shared, at, block);
    if (tiles > 1) load_queries(args, shared, at, 1);
  }

#pragma unroll 1
  for (int tile = 0; tile < (TILES > 1 ? tiles : 1); ++tile) {
    attend(args, shared, at, blocks, tile);
    if (tile + QUERY_SETS >= tiles) continue;
    __syncthreads();
    if (threadIdx.x == 0) load_queries(args, shared, at, tile + QUERY_SETS);
  }
}
