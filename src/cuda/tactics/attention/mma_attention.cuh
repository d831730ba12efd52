// Attention for every card: by mma.sync in half floats or TF32, or by plain multiply-adds in exact float32.
//
// Each of a block's warps has some tiles of 16 queries of one head. The queries stay in shared memory, and the keys and
// values pass through one or two stages of it. A head that is too deep for that comes in parts: each step then brings a
// part of the queries and of the keys, and a block's values arrive while its scores are summed. A head that is too wide
// for the registers is shared between thread blocks, each of which computes the scores.
//
// A layer with too few queries to fill the card has several teams of warps in a block. In each step every team takes
// one block of keys, into shared memory of its own. At the end the first team adds up their results, in order.
//
// Barriers. Each step starts with a wait for the thread's copies and a __syncthreads. That also shows that every warp
// has left the step before, whose stage can then be refilled. With one stage, a second __syncthreads ends the step. A
// team that has run out of keys still comes to these barriers, and to the two round the exchange of results.
#include "attention.cuh"
#include "chunks.cuh"

constexpr MmaAttentionShared SHARED = mma_attention_shared(A, P);
constexpr int QUERIES = 16 * P.tiles * P.warps, THREADS = 32 * P.warps; // of a team
constexpr int BLOCK_THREADS = P.teams * THREADS;
constexpr bool IN_TF32 = P.element_bytes == 4 && !P.exact;
static_assert(P.parts == 1 || P.stages == 2, "one part is multiplied while the next arrives");
static_assert(P.parts == 1 || P.teams == 1, "teams hold whole heads");
static_assert(!P.exact || P.element_bytes == 4, "exact products read float32");
static_assert(SLICES == 1 || A.columns * P.element_bytes % 16 == 0, "a slice starts with a chunk");

typedef f32 Scores[P.tiles][SCORES];
typedef f32 Sums[P.tiles][SUMS];

DEVICE u32 own_team() { return P.teams > 1 ? threadIdx.x / THREADS : 0; }
DEVICE u32 own_thread() { return P.teams > 1 ? threadIdx.x % THREADS : threadIdx.x; }

// ---- Copies ----

struct Share {
  int row, chunk;
};

// The thread's chunk in one turn of its team. Where a turn takes whole rows, only the row moves, by a constant.
template <int CHUNKS> DEVICE Share share_of(int turn) {
  const u32 within = turn * (THREADS % CHUNKS) + own_thread();
  return {int(turn * (THREADS / CHUNKS) + within / CHUNKS), int(within % CHUNKS)};
}

// Copies the first `bytes` of ROWS rows, `step` chunks apart, from row `first` of the `count` that there are. All else
// within PITCH becomes zeros.
template <int ROWS, int PITCH, bool WHOLE_CHUNKS>
DEVICE void copy_rows(u32 to, const Chunk *from, i64 step, int first, int count, int bytes) {
  constexpr int CHUNKS = PITCH / 16 - 1;
  from += first * step;
#pragma unroll 4
  for (int turn = 0; turn * THREADS < ROWS * CHUNKS; ++turn) {
    const auto [row, chunk] = share_of<CHUNKS>(turn);
    const int own = (u32)(first + row) >= count ? 0 : bytes >= 16 * CHUNKS ? 16 : max(min(bytes - 16 * chunk, 16), 0);
    const u32 place = to + row * PITCH + 16 * chunk;
    if (ROWS * CHUNKS % THREADS && row >= ROWS) break;
#if __CUDA_ARCH__ >= 800
    async_copy<false>(shared_address(dynamic_shared()) + place, from + row * step + chunk, own);
#else
    *(Chunk *)(dynamic_shared() + place) = load_chunk<!WHOLE_CHUNKS>(from + row * step + chunk, own);
#endif
  }
}

DEVICE void await_own_copies() {
#if __CUDA_ARCH__ >= 800
  async_commit();
  async_wait<0>();
#endif
}

// Tensor cores truncate a float32, so adding half of TF32's last place makes them round it.
constexpr u32 HALF_UNIT = 1 << 12;
DEVICE u32 as_tf32(u32 bits) { return fabsf(float_of_bits(bits)) < float_infinity(0) ? bits + HALF_UNIT : bits; }

// Each thread rounds the chunks that it copied, which spares every warp from rounding them all.
template <int PITCH> DEVICE void round_rows(u32 rows) {
  constexpr int CHUNKS = PITCH / 16 - 1;
#pragma unroll 8
  for (int turn = 0; IN_TF32 && turn * THREADS < A.keys * CHUNKS; ++turn) {
    const auto [row, chunk] = share_of<CHUNKS>(turn);
    if (A.keys * CHUNKS % THREADS && row >= A.keys) break;
    Pack<u32, 4> *const place = (Pack<u32, 4> *)(dynamic_shared() + rows + row * PITCH + 16 * chunk), words = *place;
    *place = {{as_tf32(words.at[0]), as_tf32(words.at[1]), as_tf32(words.at[2]), as_tf32(words.at[3])}};
  }
}

DEVICE u32 region() { return own_team() * SHARED.team_bytes; }
DEVICE u32 queries_of(u32 step) {
  return region() + SHARED.queries + (P.parts > 1 ? step % 2 : 0) * SHARED.query_bytes;
}
DEVICE u32 keys_of(u32 step) { return region() + SHARED.keys + step % P.stages * SHARED.key_bytes; }
DEVICE u32 values_of(u32 step) {
  return region() + SHARED.values + (P.parts > 1 ? 0 : step % P.stages) * SHARED.value_bytes;
}

// Where a tile's operands start.
struct Operands {
  const Chunk *q, *k, *v;
};

DEVICE Operands operands_of(const Arguments &args, Tile tile) {
  const i64 batch = tile.batch, head = tile.head, key_head = (u32)tile.head / args.heads_per_key;
  return {(const Chunk *)args.q + batch * args.q_batch + head * args.q_head,
          (const Chunk *)args.k + batch * args.k_batch + key_head * args.k_head,
          (const Chunk *)args.v + batch * args.v_batch + key_head * args.v_head +
              tile.first_column * P.element_bytes / 16};
}

DEVICE void copy_values(const Arguments &args, Operands from, Tile tile, Band band, u32 step, int key) {
  copy_rows<A.keys, SHARED.value_pitch, A.width * P.element_bytes % 16 == 0>(
      values_of(step), from.v, args.v_row, key, band.keys, (A.width - tile.first_column) * P.element_bytes);
}

DEVICE void copy_step(const Arguments &args, Operands from, Tile tile, Band band, u32 step, int key, int part) {
  constexpr bool WHOLE_CHUNKS = A.depth * P.element_bytes % 16 == 0;
  const int skipped = part * SHARED.part_bytes, bytes = A.depth * P.element_bytes - skipped;
  if (P.parts > 1 || step == 0)
    copy_rows<QUERIES, SHARED.key_pitch, WHOLE_CHUNKS>(queries_of(step), from.q + skipped / 16, args.q_row,
                                                       tile.first_query, args.queries, bytes);
  copy_rows<A.keys, SHARED.key_pitch, WHOLE_CHUNKS>(keys_of(step), from.k + skipped / 16, args.k_row, key, band.keys,
                                                    bytes);
  if (P.parts == 1) copy_values(args, from, tile, band, step, key);
}

// ---- Products on tensor cores, by the instruction that the host names tensor_product ----

// Adds to the four results of one tile of eight columns.
DEVICE void multiply(f32 *results, const u32 (&a)[4], u32 b0, u32 b1) {
  f32 d[4] = {results[0], results[1], results[2], results[3]};
  tensor_product(d, a, b0, b1);
#pragma unroll
  for (int i = 0; i < 4; ++i) results[i] = d[i];
}

template <bool TRANSPOSE> DEVICE void load_operand(u32 (&words)[4], u32 place) {
  load_matrices<TRANSPOSE>(words, shared_address(dynamic_shared()) + place);
}

DEVICE void load_queries(u32 (&words)[4], u32 place) {
  load_operand<false>(words, place);
#pragma unroll
  for (int i = 0; IN_TF32 && i < 4; ++i) words[i] = as_tf32(words[i]);
}

DEVICE void add_scores(Scores &scores, u32 queries, u32 keys) {
  const u32 lane = threadIdx.x % 32;
  queries += (own_thread() / 32 * 16 * P.tiles + lane % 16) * SHARED.key_pitch + lane / 16 * 16;
  keys += (lane % 8 + lane / 16 * 8) * SHARED.key_pitch + lane / 8 % 2 * 16;
#pragma unroll
  for (int byte = 0; byte < SHARED.part_bytes; byte += 32) {
    u32 a[P.tiles][4], b[4];
#pragma unroll
    for (int m = 0; m < P.tiles; ++m) load_queries(a[m], queries + 16 * m * SHARED.key_pitch + byte);
#pragma unroll
    for (int n = 0; n < A.keys / 16; ++n) {
      load_operand<false>(b, keys + 16 * n * SHARED.key_pitch + byte);
#pragma unroll
      for (int i = 0; i < 2 * P.tiles; ++i)
        multiply(scores[i / 2] + 8 * n + i % 2 * 4, a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
    }
  }
}

// In TF32 a lane has the weights of keys 2t and 2t + 1, where the instruction expects t and t + 4. It takes the values
// to match. A NaN among the weights may not survive their rounding, but it stays in the row's total.
DEVICE void weights_as_operand(const f32 *weights, u32 (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    a[i] = IN_TF32 ? bits_of_float(weights[i % 2 * 2 + i / 2]) + HALF_UNIT
                   : pack_operand(weights[2 * i], weights[2 * i + 1]);
}

// The registers of two neighbouring tiles of columns.
DEVICE void load_values(u32 corner, u32 (&b)[4]) {
  const u32 lane = threadIdx.x % 32;
  if (P.element_bytes == 2) return load_operand<true>(b, corner + lane % 16 * SHARED.value_pitch + lane / 16 * 16);
  const u32 *values = (const u32 *)(dynamic_shared() + corner + lane % 4 * 2 * SHARED.value_pitch) + lane / 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) b[i] = values[i % 2 * (SHARED.value_pitch / 4) + i / 2 * 8];
}

DEVICE void add_values(Sums &sums, const Scores &weights, u32 values) {
#pragma unroll
  for (int key = 0; key < A.keys; key += 32 / P.element_bytes) {
    u32 a[P.tiles][4], b[4];
#pragma unroll
    for (int m = 0; m < P.tiles; ++m) weights_as_operand(weights[m] + key / 2, a[m]);
#pragma unroll
    for (int column = 0; column < A.columns; column += 16) {
      load_values(values + key * SHARED.value_pitch + column * P.element_bytes, b);
#pragma unroll
      for (int i = 0; i < 2 * P.tiles; ++i)
        if (column + i % 2 * 8 < A.columns)
          multiply(sums[i / 2] + column / 2 + i % 2 * 4, a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
    }
  }
}

// ---- Exact products ----

template <int N> DEVICE Pack<f32, N> floats_at(u32 place) { return *(const Pack<f32, N> *)(dynamic_shared() + place); }

DEVICE void add_exact_scores(Scores &scores, u32 queries, u32 keys) {
  queries += (own_thread() / 32 * 16 * P.tiles + threadIdx.x % 32 / 4) * SHARED.key_pitch;
  keys += threadIdx.x % 4 * 2 * SHARED.key_pitch;
#pragma unroll 1
  for (int byte = 0; byte < SHARED.part_bytes; byte += 16) {
    Pack<f32, 4> q[2 * P.tiles];
#pragma unroll
    for (int r = 0; r < 2 * P.tiles; ++r) q[r] = floats_at<4>(queries + 8 * r * SHARED.key_pitch + byte);
#pragma unroll
    for (int n = 0; n < SCORES / 2; ++n) {
      const Pack<f32, 4> k = floats_at<4>(keys + (n / 2 * 8 + n % 2) * SHARED.key_pitch + byte);
#pragma unroll
      for (int i = 0; i < 8 * P.tiles; ++i) {
        f32 &score = scores[i / 8][element_at(i / 4 % 2, n)];
        score = fmaf(q[i / 4].at[i % 4], k.at[i % 4], score);
      }
    }
  }
}

// The four threads that share a row each lend their weights to the others in turn.
DEVICE void add_exact_values(Sums &sums, const Scores &weights, u32 values) {
#pragma unroll 1
  for (int lender = 0; lender < 4; ++lender) {
#pragma unroll
    for (int n = 0; n < SCORES / 2; ++n) {
      f32 weight[2 * P.tiles];
#pragma unroll
      for (int r = 0; r < 2 * P.tiles; ++r)
        weight[r] = __shfl_sync(~0u, weights[r / 2][element_at(r % 2, n)], lender, 4);
      const u32 row = values + (n / 2 * 8 + 2 * lender + n % 2) * SHARED.value_pitch + threadIdx.x % 4 * 8;
#pragma unroll
      for (int c = 0; c < SUMS / 2; c += 2) {
        const Pack<f32, 2> v = floats_at<2>(row + 16 * c);
#pragma unroll
        for (int i = 0; i < 4 * P.tiles; ++i) {
          f32 &sum = sums[i / 4][element_at(i / 2 % 2, c + i % 2)];
          sum = fmaf(weight[i / 2], v.at[i % 2], sum);
        }
      }
    }
  }
}

// ---- Teams ----

// A team's block of keys in one step, if it has one.
struct Turn {
  KeyBlock block;
  bool own;
};

DEVICE Turn take_turn(KeyWalk<QUERIES> &walk) {
  Turn turn = {};
#pragma unroll 1
  for (u32 team = 0; team < P.teams && !walk.done(); ++team) {
    const KeyBlock block = walk.take();
    if (team == own_team()) turn = {block, true};
  }
  turn.own |= P.teams == 1;
  return turn;
}

DEVICE f32 &result_of(int team, int tile, int i) {
  return ((f32 *)(dynamic_shared() + team * SHARED.team_bytes))[(tile * (SUMS + 4) + i) * THREADS + own_thread()];
}

// Leaves the results over all keys with the first team.
DEVICE void add_up_teams(Sums &sums, Row (&rows)[P.tiles][2]) {
  __syncthreads();
#pragma unroll
  for (int i = 0; own_team() && i < P.tiles * (SUMS + 4); ++i) {
    const int m = i / (SUMS + 4), n = i % (SUMS + 4);
    result_of(own_team(), m, n) = n < SUMS       ? sums[m][n]
                                  : n < SUMS + 2 ? rows[m][n % 2].reference
                                                 : rows[m][n % 2].total;
  }
  __syncthreads();
#pragma unroll 1
  for (int team = 1; !own_team() && team < P.teams; ++team)
#pragma unroll
    for (int i = 0; i < 2 * P.tiles; ++i) {
      const int m = i / 2, r = i % 2;
      Row &row = rows[m][r];
      const f32 mine = row.reference, theirs = result_of(team, m, SUMS + r);
      row.reference = fmaxf(mine, theirs);
      const f32 my_fade = fast_exp2((mine - row.base()) * LOG2_E),
                their_fade = fast_exp2((theirs - row.base()) * LOG2_E);
      row.total = row.total * my_fade + result_of(team, m, SUMS + 2 + r) * their_fade;
#pragma unroll
      for (int n = 0; n < SUMS / 2; ++n) {
        f32 &sum = sums[m][element_at(r, n)];
        sum = sum * my_fade + result_of(team, m, element_at(r, n)) * their_fade;
      }
    }
}

KERNEL(BLOCK_THREADS, P.occupancy) {
  const Tile tile = tile_of_block(args, QUERIES);
  const Operands from = operands_of(args, tile);
  const int warp_query = tile.first_query + own_thread() / 32 * 16 * P.tiles, query = warp_query + threadIdx.x % 32 / 4;
  const bool has_queries = warp_query < args.queries;
  await_predecessors();
  const Band band = band_of(args, tile.batch);
  // The first blocks are seldom hidden, so their copies need not wait for the mask's summary.
  const KeyRange range = key_range(band, tile.first_query, min(QUERIES, args.queries - tile.first_query));
  const int likely_key = range.start + own_team() * A.keys;
  if ((int)own_team() < range.count) copy_step(args, from, tile, band, 0, likely_key, 0);
  KeyWalk<QUERIES> walk(args, tile, range);
  bool more = !walk.done();
  Turn next = take_turn(walk);
  if (A.summarised && (!more || next.block.key != likely_key)) {
    await_own_copies();
    if (more && next.own) copy_step(args, from, tile, band, 0, next.block.key, 0);
  }

  Sums sums = {};
  Row rows[P.tiles][2];
#pragma unroll 1
  for (u32 step = 0; more;) {
    const auto [block, own] = next;
    const bool works = has_queries && own;
    more = !walk.done();
    next = take_turn(walk);
    const bool masked = A.masked && own && !block.clear;
    Mask masks[P.tiles];
#pragma unroll
    for (int m = 0; m < P.tiles; ++m)
      if (masked) mask_of_rows<Mask>(args, tile, query + 16 * m)(block.key, masks[m]);
    Scores scores = {};
#pragma unroll 1
    for (int part = 0; part < P.parts; ++part, ++step) {
      await_own_copies();
      if (own) round_rows<SHARED.key_pitch>(keys_of(step));
      if (own && part == (P.parts > 1)) round_rows<SHARED.value_pitch>(values_of(step));
      __syncthreads();
      const bool same_block = part + 1 < P.parts;
      if (P.stages > 1 && (same_block || (more && next.own)))
        copy_step(args, from, tile, band, step + 1, same_block ? block.key : next.block.key, same_block ? part + 1 : 0);
      if (P.parts > 1 && part == 0) copy_values(args, from, tile, band, step, block.key);
      if (works) (P.exact ? add_exact_scores : add_scores)(scores, queries_of(step), keys_of(step));
    }
    if (works) {
#pragma unroll
      for (int m = 0; m < P.tiles; ++m) {
        const f32 factor = cap_scores(scores[m]);
        if (masked) masks[m].apply(scores[m], factor);
        hide_outside(scores[m], band, warp_query + 16 * m, block.key);
        f32 fades[2];
        weigh(scores[m], masked ? 1.f : factor, rows[m], fades);
        fade_sums(sums[m], fades);
      }
      (P.exact ? add_exact_values : add_values)(sums, scores, values_of(step - 1));
    }
    if (P.stages == 1 && more) {
      __syncthreads();
      if (next.own) copy_step(args, from, tile, band, step, next.block.key, 0);
    }
  }
  if (P.teams > 1) add_up_teams(sums, rows);
  if (own_team()) return;
#pragma unroll
  for (int r = 0; r < 2 * P.tiles; ++r) {
    const Row row = rows[r / 2][r % 2];
    store_row(args, sums[r / 2], r % 2, row.reference, row_total(row), tile, query + 8 * r);
  }
}
