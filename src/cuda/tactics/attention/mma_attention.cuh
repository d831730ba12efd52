// Attention with an online softmax by mma.sync, in half floats or TF32.
//
// Each of a block's WARPS warps has MREP tiles of 16 queries of one head. The queries stay in shared memory, and the
// keys and values pass through one or two STAGES of it. Rows there are padded by a chunk against bank conflicts.
#include "chunks.cuh"

constexpr int QUERIES = 16 * MREP * WARPS, THREADS = 32 * WARPS, PADDED_WIDTH = (WIDTH + 31) / 32 * 32;
constexpr int SUMS = PADDED_WIDTH / 2, SLICES = (DEPTH * ELEMENT_BYTES + 31) / 32;
constexpr int KEY_PITCH = 32 * SLICES + 16, VALUE_PITCH = PADDED_WIDTH * ELEMENT_BYTES + 16;
constexpr int QUERY_BYTES = QUERIES * KEY_PITCH, STAGE_BYTES = KEYS * (KEY_PITCH + VALUE_PITCH);

#include "attention.cuh"

// Copies ROWS rows of ELEMENTS, `step` chunks apart. What lies past them, or past `rows_left`, becomes zeros.
template <int ROWS, int ELEMENTS, int PITCH> DEVICE void copy_rows(u32 to, const Chunk *from, i64 step, int rows_left) {
  constexpr int CHUNKS = PITCH / 16 - 1, BYTES = ELEMENTS * ELEMENT_BYTES;
#pragma unroll 4
  for (int first = 0; first < ROWS * CHUNKS; first += THREADS) {
    const int row = (first + threadIdx.x) / CHUNKS, chunk = (first + threadIdx.x) % CHUNKS;
    const int bytes = row >= rows_left ? 0 : BYTES == 16 * CHUNKS ? 16 : max(min(BYTES - 16 * chunk, 16), 0);
    const u32 place = to + row * PITCH + 16 * chunk;
    if (ROWS * CHUNKS % THREADS && row >= ROWS) break;
#if __CUDA_ARCH__ >= 800
    async_copy<false>(shared_address(dynamic_shared()) + place, from + row * step + chunk, bytes);
#else
    *(Chunk *)(dynamic_shared() + place) = load_chunk<BYTES % 16 != 0>(from + row * step + chunk, bytes);
#endif
  }
}

DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  async_commit();
  async_wait<0>();
#endif
  __syncthreads();
}

DEVICE u32 stage_of(u32 block) { return QUERY_BYTES + block % STAGES * STAGE_BYTES; }

DEVICE void copy_block(const Arguments &args, Head at, u32 block) {
  const i64 head = (u32)at.head / args.heads_per_key, batch = at.batch, first = block * KEYS;
  copy_rows<KEYS, DEPTH, KEY_PITCH>(
      stage_of(block), (const Chunk *)args.k + batch * args.k_batch + head * args.k_head + first * args.k_row,
      args.k_row, args.keys - first);
  copy_rows<KEYS, WIDTH, VALUE_PITCH>(stage_of(block) + KEYS * KEY_PITCH,
                                      (const Chunk *)args.v + batch * args.v_batch + head * args.v_head +
                                          first * args.v_row,
                                      args.v_row, args.keys - first);
}

// Adds to the four results of one tile of eight columns.
DEVICE void multiply(f32 *results, const u32 (&a)[4], u32 b0, u32 b1) {
  f32 d[4] = {results[0], results[1], results[2], results[3]};
  MMA(d, a, b0, b1);
#pragma unroll
  for (int i = 0; i < 4; ++i) results[i] = d[i];
}

DEVICE void score(f32 (&scores)[MREP][KEYS / 2], u32 stage) {
  const u32 lane = threadIdx.x % 32, base = shared_address(dynamic_shared());
  const u32 queries = base + (threadIdx.x / 32 * 16 * MREP + lane % 16) * KEY_PITCH + lane / 16 * 16;
  const u32 keys = base + stage + (lane % 8 + lane / 16 * 8) * KEY_PITCH + lane / 8 % 2 * 16;
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    u32 a[MREP][4], b[4];
#pragma unroll
    for (int m = 0; m < MREP; ++m)
      load_matrices<false>(a[m], queries + 16 * m * KEY_PITCH + 32 * slice), round_operands(a[m]);
#pragma unroll
    for (int n = 0; n < KEYS / 16; ++n) {
      load_matrices<false>(b, keys + 16 * n * KEY_PITCH + 32 * slice);
      round_operands(b);
#pragma unroll
      for (int i = 0; i < 2 * MREP; ++i)
        multiply(scores[i / 2] + 8 * n + i % 2 * 4, a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
    }
  }
}

#if ELEMENT_BYTES == 2
DEVICE void weights_as_operand(const f32 *weights, u32 (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = PACK_OPERAND(weights[2 * i], weights[2 * i + 1]);
}

// The registers of two neighbouring tiles of columns.
DEVICE void load_values(u32 corner, u32 (&b)[4]) {
  const u32 lane = threadIdx.x % 32;
  load_matrices<true>(b, shared_address(dynamic_shared()) + corner + lane % 16 * VALUE_PITCH + lane / 16 * 16);
}
#else
// A lane has the weights of keys 2t and 2t + 1, where the instruction expects t and t + 4. It takes the values to
// match.
DEVICE void weights_as_operand(const f32 *weights, u32 (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = round_to_tf32(weights[i % 2 * 2 + i / 2]);
}

DEVICE void load_values(u32 corner, u32 (&b)[4]) {
  const f32 *values =
      (const f32 *)(dynamic_shared() + corner + threadIdx.x % 4 * 2 * VALUE_PITCH) + threadIdx.x % 32 / 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) b[i] = round_to_tf32(values[i % 2 * (VALUE_PITCH / 4) + i / 2 * 8]);
}
#endif

DEVICE void add_values(f32 (&sums)[MREP][SUMS], const f32 (&weights)[MREP][KEYS / 2], u32 values) {
#pragma unroll
  for (int key = 0; key < KEYS; key += 32 / ELEMENT_BYTES) {
    u32 a[MREP][4], b[4];
#pragma unroll
    for (int m = 0; m < MREP; ++m) weights_as_operand(weights[m] + key / 2, a[m]);
#pragma unroll
    for (int n = 0; n < (WIDTH + 15) / 16; ++n) {
      load_values(values + key * VALUE_PITCH + 16 * n * ELEMENT_BYTES, b);
#pragma unroll
      for (int i = 0; i < 2 * MREP; ++i)
        multiply(sums[i / 2] + 8 * n + i % 2 * 4, a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
    }
  }
}

KERNEL(THREADS, OCCUPANCY) {
  const Head at = head_of_block(args);
  const int blocks = key_blocks(args, at), warp_query = at.first_query + threadIdx.x / 32 * 16 * MREP;
  const int query = warp_query + threadIdx.x % 32 / 4;
  await_predecessors();
  if (blocks) {
    const Chunk *head = (const Chunk *)args.q + (i64)at.batch * args.q_batch + (i64)at.head * args.q_head;
    copy_rows<QUERIES, DEPTH, KEY_PITCH>(0, head + (i64)at.first_query * args.q_row, args.q_row,
                                         args.queries - at.first_query);
    copy_block(args, at, 0);
  }

  f32 sums[MREP][SUMS] = {};
  Row rows[MREP][2];
#pragma unroll
  for (int m = 0; m < MREP; ++m) rows[m][0] = rows[m][1] = {float_infinity(1), 0.f};
#pragma unroll 1
  for (u32 block = 0; block < blocks; ++block) {
    Mask masks[MREP];
#pragma unroll
    for (int m = 0; m < (MASK_VARIES_BY_QUERY ? MREP : 1); ++m) load_mask(args, at, query + 16 * m, block, masks[m]);
    await_copies();
    if (STAGES > 1 && block + 1 < blocks) copy_block(args, at, block + 1);
    if (warp_query < args.queries) {
      f32 scores[MREP][KEYS / 2] = {};
      score(scores, stage_of(block));
#pragma unroll
      for (int m = 0; m < MREP; ++m) {
        mask_scores(args, at, query + 16 * m, block, masks[MASK_VARIES_BY_QUERY ? m : 0], scores[m]);
        weigh(scores[m], sums[m], rows[m], false);
      }
      add_values(sums, scores, stage_of(block) + KEYS * KEY_PITCH);
    }
    if (STAGES == 1 && block + 1 < blocks) __syncthreads(), copy_block(args, at, block + 1);
  }
#pragma unroll
  for (int r = 0; r < 2 * MREP; ++r) store_row(args, sums[r / 2], r % 2, rows[r / 2][r % 2].total, at, query + 8 * r);
}
