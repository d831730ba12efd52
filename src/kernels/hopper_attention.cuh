// Attention with an online softmax on Hopper's tensor cores.
//
// A block has 64 queries of one head for each of its GROUPS warpgroups, and goes through the keys KEYS at a time. The
// copy engine reads all three operands wherever they lie, and pads a head to whole slabs of ROW_BYTES. Scores, masks
// and sums stay in float32. Several blocks share a processor, so one's softmax runs beside another's products.

constexpr int QUERIES = 64 * GROUPS, SLAB = ROW_BYTES / 2;
constexpr int KEY_SLABS = (DEPTH + SLAB - 1) / SLAB, VALUE_SLABS = (WIDTH + SLAB - 1) / SLAB,
              SUMS = VALUE_SLABS * SLAB / 2;
constexpr int QUERY_BYTES = KEY_SLABS * QUERIES * ROW_BYTES, SLAB_BYTES = KEYS * ROW_BYTES;
constexpr int STAGE_BYTES = (KEY_SLABS + VALUE_SLABS) * SLAB_BYTES;
constexpr f32 LOG2_E = 1.44269504f;

struct Layout {
  u32 queries;
  __device__ u32 keys(u32 s) const { return queries + QUERY_BYTES + s * STAGE_BYTES; }
  __device__ u32 values(u32 s) const { return keys(s) + KEY_SLABS * SLAB_BYTES; }
  __device__ u32 has_keys(u32 s) const { return keys(STAGES) + 8 * s; }
  __device__ u32 has_values(u32 s) const { return has_keys(STAGES + s); }
  __device__ u32 empty(u32 s) const { return has_keys(2 * STAGES + s); }
};

struct Head {
  int batch, head, first_query;
};

// The first block's barrier also counts the queries.
DEVICE void load_block(const Arguments &args, Layout shared, Head at, u32 block) {
  const u32 stage = block % STAGES, key_head = (u32)at.head / args.heads_per_key;
  barrier_arrive_expecting(shared.has_keys(stage), KEY_SLABS * SLAB_BYTES + (block ? 0 : QUERY_BYTES));
  for (int s = 0; s < KEY_SLABS; ++s) {
    if (!block)
      tma_load(shared.queries + s * QUERIES * ROW_BYTES, args.q, shared.has_keys(0), s * SLAB, at.first_query, at.head,
               at.batch);
    tma_load(shared.keys(stage) + s * SLAB_BYTES, args.k, shared.has_keys(stage), s * SLAB, block * KEYS, key_head,
             at.batch);
  }
  barrier_arrive_expecting(shared.has_values(stage), VALUE_SLABS * SLAB_BYTES);
  for (int s = 0; s < VALUE_SLABS; ++s)
    tma_load(shared.values(stage) + s * SLAB_BYTES, args.v, shared.has_values(stage), s * SLAB, block * KEYS, key_head,
             at.batch);
}

// scores[i] belongs to the thread's row i / 2 % 2, and to this key past the thread's first.
DEVICE int key_of(int i) { return i / 4 * 8 + i % 2; }

DEVICE void start_scores(f32 (&scores)[KEYS / 2], Layout shared, u32 stage, int group) {
  const u64 q = swizzled_tile<ROW_BYTES>(shared.queries + group * 64 * ROW_BYTES),
            k = swizzled_tile<ROW_BYTES>(shared.keys(stage));
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < (DEPTH + 15) / 16; ++step) {
    const int slab = step * 16 / SLAB, within = step * 16 % SLAB / 8;
    score(scores, q + slab * (QUERIES * ROW_BYTES / 16) + within, k + slab * (SLAB_BYTES / 16) + within, step);
  }
  wgmma_commit();
}

DEVICE f32 across_row_max(f32 x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

struct Row {
  f32 highest, total;
};

// Turns scores into weights relative to the row's new highest score, and rescales what has been summed. Without a mask
// the scale joins the exponent's factor. With one, the highest is subtracted first: masks come near the type's limit.
DEVICE void weigh(f32 (&scores)[KEYS / 2], f32 (&sums)[SUMS], Row (&rows)[2], bool first_block) {
  const f32 factor = MASKED ? LOG2_E : SCALE * LOG2_E;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    f32 highest = rows[r].highest, other = highest;
#pragma unroll
    for (int j = 0; j < KEYS / 8; ++j)
      highest = fmaxf(highest, scores[4 * j + 2 * r]), other = fmaxf(other, scores[4 * j + 2 * r + 1]);
    highest = across_row_max(fmaxf(highest, other));
    const f32 base = highest == float_infinity(1) ? 0.f : highest, fade = fast_exp2((rows[r].highest - base) * factor);
    f32 totals[2] = {rows[r].total * fade, 0.f};
#pragma unroll
    for (int n = 0; n < KEYS / 4; ++n) {
      f32 &x = scores[n / 2 * 4 + 2 * r + n % 2];
      totals[n % 2] += x = fast_exp2(MASKED ? (x - base) * factor : x * factor - base * factor);
    }
    rows[r] = {highest, totals[0] + totals[1]};
#pragma unroll
    for (int n = 0; n < SUMS / 2; ++n)
      if (!first_block) sums[n / 2 * 4 + 2 * r + n % 2] *= fade;
  }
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

// Four threads trade pairs of columns, so that each ends up with eight neighbouring ones.
DEVICE void trade(f32 (&columns)[8], int quarter) {
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    const int distance = 1 << n / 4, pair = n / 2 % 2, low = (distance == 1 ? 2 * pair : pair) * 2 + n % 2,
              high = low + 2 * distance;
    const bool upper = quarter & distance;
    const f32 received = __shfl_xor_sync(~0u, upper ? columns[low] : columns[high], distance);
    columns[low] = upper ? received : columns[low];
    columns[high] = upper ? columns[high] : received;
  }
}

DEVICE void store_row(const Arguments &args, const f32 (&sums)[SUMS], int r, f32 total, Head at, int query) {
  total += __shfl_xor_sync(~0u, total, 1);
  total += __shfl_xor_sync(~0u, total, 2);
  const f32 share = (ZERO_MASKED_ROWS || args.keys == 0) && total == 0 ? 0.f : fast_reciprocal(total);
  const int quarter = threadIdx.x % 4, row = (at.batch * args.heads + at.head) * args.queries + query;
#pragma unroll
  for (int c = 0; c < SUMS / 16; ++c) {
    f32 columns[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) columns[i] = sums[16 * c + i / 2 * 4 + 2 * r + i % 2] * share;
    trade(columns, quarter);
    if (query < args.queries && 32 * c + 8 * quarter < WIDTH) epilogue_run(args, row, 32 * c + 8 * quarter, columns);
  }
}

KERNEL(128 * GROUPS, OCCUPANCY) {
  const Layout shared = {(shared_address(dynamic_shared()) + 1023) & ~1023u};
  const u32 tiles = (args.queries + QUERIES - 1) / QUERIES;
  const u32 place = CAUSAL ? gridDim.x - 1 - blockIdx.x : blockIdx.x; // the longest rows first
  const Head at = {int(place / tiles / args.heads), int(place / tiles % args.heads), int(place % tiles * QUERIES)};
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0),
            query = at.first_query + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const int seen = CAUSAL ? max(0, min(args.keys, at.first_query + QUERIES + args.causal_offset)) : args.keys;
  const int blocks = (seen + KEYS - 1) / KEYS;

  if (threadIdx.x == 0) {
    tensor_map_prefetch(args.q), tensor_map_prefetch(args.k), tensor_map_prefetch(args.v);
    for (int s = 0; s < STAGES; ++s)
      barrier_init(shared.has_keys(s), 1), barrier_init(shared.has_values(s), 1),
          barrier_init(shared.empty(s), 4 * GROUPS);
    fence_async_proxy();
  }
  __syncthreads();
  await_predecessors();
  if (EARLY) release_successors();
  if (threadIdx.x == 0)
    for (int block = 0; block < min(blocks, STAGES); ++block) load_block(args, shared, at, block);

  f32 sums[SUMS] = {};
  Row rows[2] = {{float_infinity(1), 0.f}, {float_infinity(1), 0.f}};
#pragma unroll 1
  for (u32 block = 0; block < blocks; ++block) {
    const u32 stage = block % STAGES, parity = block / STAGES & 1;
    const int key = block * KEYS + threadIdx.x % 4 * 2;
#if MASKED
    constexpr int MASK_ROWS = MASK_VARIES_BY_QUERY ? 2 : 1;
    f32 mask[MASK_ROWS][KEYS / 4];
#pragma unroll
    for (int r = 0; r < MASK_ROWS; ++r) {
      const auto *line = args.mask + (i64)at.batch * args.mask_batch + (i64)at.head * args.mask_head +
                         (i64)min(query + 8 * r, args.queries - 1) * args.mask_row + (i64)key * args.mask_column;
#pragma unroll
      for (int n = 0; n < KEYS / 4; ++n) {
        const int ahead = n / 2 * 8 + n % 2;
        mask[r][n] = key + ahead < args.keys ? DECODE_MASK(line[(i64)ahead * args.mask_column]) : 0.f;
      }
    }
#endif
    f32 scores[KEYS / 2];
    barrier_wait(shared.has_keys(stage), parity);
    start_scores(scores, shared, stage, group);
    wgmma_wait<0>();
    pin_all(scores);
    if (threadIdx.x == 0 && block && block - 1 + STAGES < blocks) {
      barrier_wait(shared.empty((block - 1) % STAGES), (block - 1) / STAGES & 1);
      load_block(args, shared, at, block - 1 + STAGES);
    }
    __syncwarp();
#if MASKED
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) scores[i] = scores[i] * SCALE + mask[i / 2 % MASK_ROWS][i / 4 * 2 + i % 2];
#endif
    if ((int)(block + 1) * KEYS > (CAUSAL ? min(args.keys, at.first_query + args.causal_offset) : args.keys)) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) {
        const int end = CAUSAL ? min(args.keys, query + i / 2 % 2 * 8 + args.causal_offset + 1) : args.keys;
        if (key_of(i) >= end - key) scores[i] = float_infinity(1);
      }
    }
    weigh(scores, sums, rows, block == 0);
    barrier_wait(shared.has_values(stage), parity);
    add_values(sums, scores, shared.values(stage));
    if (threadIdx.x % 32 == 0 && block + STAGES < blocks) barrier_arrive(shared.empty(stage));
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) store_row(args, sums, r, rows[r].total, at, query + 8 * r);
}
