// What the two Hopper attention kernels share: their tiles in shared memory, the loads that fill them, and the two
// products. TMA reads all three operands wherever they lie, and fills what is past a head or the keys with zeros.
#pragma once

#include "attention.cuh"

constexpr HopperAttentionShared SHARED = hopper_attention_shared(A, P);
constexpr int QUERIES = 64 * P.groups, SLAB = P.row_bytes / 2, KEY_SLAB = P.row_bytes / P.key_element_bytes;
constexpr int ALL_SUMS = hopper_attention_sums(A, P);
static_assert(!P.ones || SHARED.value_slabs == 1, "the ones stand in for a second slab");
static_assert(SHARED.slab_bytes % 1024 == 0 && A.keys <= 256 && A.columns <= 256, "what wgmma and its swizzle allow");

// Each buffer has a barrier that TMA completes when it is full, and one that its readers complete when it is free.
struct Buffer {
  u32 bytes, full, free;
};

struct SharedLayout {
  u32 base = (shared_address(dynamic_shared()) + 1023) & ~1023u;

  __device__ Buffer buffer(u32 offset, u32 number) const {
    return {base + offset, base + SHARED.barriers + 16 * number, base + SHARED.barriers + 16 * number + 8};
  }
  __device__ Buffer keys(u32 s) const { return buffer(SHARED.keys + s * SHARED.key_bytes, s); }
  __device__ Buffer values(u32 s) const { return buffer(SHARED.values + s * SHARED.value_bytes, P.stages + s); }
  __device__ Buffer queries(u32 s) const { return buffer(SHARED.queries + s * SHARED.query_bytes, 2 * P.stages + s); }
  template <class T> __device__ T *at(u32 offset) const {
    return (T *)(dynamic_shared() + (base - shared_address(dynamic_shared())) + offset);
  }

  // By one thread. Each warp that multiplies frees a buffer once.
  __device__ void set_up(const Arguments &args) const {
    tensor_map_prefetch(args.q), tensor_map_prefetch(args.k), tensor_map_prefetch(args.v);
    for (int i = 0; i < 2 * P.stages + P.query_sets; ++i) {
      barrier_init(buffer(0, i).full, 1);
      barrier_init(buffer(0, i).free, 4 * P.groups * (P.paired && i < 2 * P.stages ? 2 : 1));
    }
    fence_async_proxy();
  }
};

DEVICE void load_queries(const Arguments &args, Buffer to, Tile tile) {
  barrier_arrive_expecting(to.full, SHARED.query_bytes);
  for (int s = 0; s < SHARED.key_slabs; ++s)
    tma_load(to.bytes + s * QUERIES * P.row_bytes, args.q, to.full, s * KEY_SLAB, tile.first_query, tile.head,
             tile.batch);
}

DEVICE void load_block(const Arguments &args, const TensorMap &map, Buffer to, int slabs, int slab, Tile tile,
                       int column, int key) {
  const int head = (u32)tile.head / args.heads_per_key, skipped = P.paired ? cluster_rank() * (A.keys / 2) : 0;
  barrier_arrive_expecting(to.full, slabs * SHARED.slab_bytes);
  for (int s = 0; s < slabs; ++s) {
    const u32 place = to.bytes + s * SHARED.slab_bytes + skipped * P.row_bytes;
    if (P.paired)
      tma_multicast(place, map, to.full, 3, column + s * slab, key + skipped, head, tile.batch);
    else
      tma_load(place, map, to.full, column + s * slab, key, head, tile.batch);
  }
}

DEVICE void load_keys(const Arguments &args, Buffer to, Tile tile, int key) {
  load_block(args, args.k, to, SHARED.key_slabs, KEY_SLAB, tile, 0, key);
}

DEVICE void load_values(const Arguments &args, Buffer to, Tile tile, int key) {
  load_block(args, args.v, to, SHARED.value_slabs, SLAB, tile, tile.first_column, key);
}

// Starts scores = Q K' for one warpgroup.
DEVICE void issue_scores(f32 (&scores)[SCORES], Buffer queries, int group, Buffer keys) {
  const u64 q = swizzled_tile<P.row_bytes>(queries.bytes + group * 64 * P.row_bytes);
  const u64 k = swizzled_tile<P.row_bytes>(keys.bytes);
#pragma unroll
  for (int step = 0; step < (A.depth * P.key_element_bytes + 31) / 32; ++step) {
    const int slab = step * 32 / P.row_bytes, within = step * 32 % P.row_bytes / 16;
    score(scores, q + slab * (QUERIES * P.row_bytes / 16) + within, k + slab * (SHARED.slab_bytes / 16) + within, step);
  }
}

// Starts sums = weights V, or sums += weights V.
DEVICE void issue_sums(f32 (&sums)[ALL_SUMS], const u32 (&weights)[SCORES / 2], SharedLayout shared, Buffer values,
                       bool accumulate) {
  const u64 v =
      transposed_tile<P.row_bytes>(values.bytes, P.ones ? shared.base + SHARED.ones - values.bytes : SHARED.slab_bytes);
  // All the steps read the same 16 rows of ones, so the distance to them shrinks as the start moves on.
  constexpr i64 STRIDE = P.row_bytes - ((i64)P.ones * P.row_bytes << 16);
#pragma unroll
  for (int step = 0; step < A.keys / 16; ++step)
    gather(sums, weights + 4 * step, v + step * STRIDE, step || accumulate);
}

DEVICE void store_rows(const Arguments &args, const f32 (&sums)[ALL_SUMS], const Row (&rows)[2], Tile tile, int query) {
#pragma unroll
  for (int r = 0; r < 2; ++r)
    store_row(args, sums, r, rows[r].reference, P.ones ? sums[ALL_SUMS - 4 + 2 * r] : row_total(rows[r]), tile,
              query + 8 * r);
}
