// Attention for a few queries and many keys, split along the keys, with the cache's new rows computed and stored on
// the way.
//
// A block has a tile of 8 queries that share a key head, so the heads of a group share their loads. blockIdx.x numbers
// the splits of the keys, and within a split the warps take tiles of 16 keys in turn, straight from memory into the
// registers of mma.sync, with an online softmax. The values are the first operand of the second product, which leaves
// the results transposed and halves their registers. Warps combine through shared memory. Splits leave their partial
// results in global memory and count themselves, and whichever is last combines all in their fixed order. No block
// waits for another. Where the cache must be copied, further blocks along x do that.
//
// The host writes these functions, in which a channel is a multiple of 8, or of 4 for finish:
//
//   void query(args, batch, head, query, channel, f32 (&x)[8]), and check_query(args, x), which records an overflow
//   void mask(args, batch, head, query, key, f32 &added, bool &kept)
//   f32 sink(args, head)
//   int key_count(args, batch)
//   i64 start_of(args, batch)  where the new rows go
//   void finish(args, batch, head, query, channel, const f32 (&x)[4])
//
// It also defines the structures Keys and Values. They say where a cache lies (`row`) and how its elements are stored,
// and they `compute`, `check` and `store` its new rows.
#pragma once

#include "prefetch.cuh"

constexpr DecodeAttentionShared SHARED = decode_attention_shared(P);
constexpr int THREADS = 32 * P.warps, ROUND_KEYS = TILE_KEYS * P.warps, PARTIAL = partial_floats(P);
constexpr int WORDS = P.operand == OPERAND_TF32 ? 8 : 4;                              // of a vector of eight elements
constexpr int KEY_VECTORS = (P.depth + 31) / 32, VALUE_VECTORS = (P.width + 63) / 64; // that a lane has of a row
// Such a cache can be read before the place of the new rows is known, since whatever lies there is then replaced.
constexpr bool READS_EARLY = Keys::IS_OPERAND && Values::IS_OPERAND && !P.copies;
constexpr int KEY_THREAD = THREADS / 2, VALUE_THREAD = THREADS / 4 * 3; // the first that compute new rows
constexpr f32 LOG2_E = 1.44269504f;
static_assert(P.depth % 8 == 0 && P.width % 8 == 0, "rows are whole vectors");

typedef Pack<u32, WORDS> Vector;

// What a block works on.
struct Work {
  int batch, key_head, first_query; // queries are numbered with the heads of the group innermost
  int length, missing;              // the keys that this batch entry has, and those of the S that it lacks
  int first, end, splits;           // this split's keys, and the number of splits that have any
  int start;                        // of the new rows
};

DEVICE int query_tiles(const Arguments &args) { return (args.queries * P.group + TILE_QUERIES - 1) / TILE_QUERIES; }

DEVICE int bounded_length(const Arguments &args, int count) { return max(min(count, args.keys), 0); }
DEVICE int bounded_start(const Arguments &args, i64 start) {
  return max(min(start, (i64)args.keys), -(i64)args.new_keys);
}

DEVICE Work find_work(const Arguments &args, int length) {
  Work w = {};
  const u32 tile = blockIdx.y % query_tiles(args);
  w.batch = blockIdx.z, w.key_head = blockIdx.y / query_tiles(args), w.first_query = tile * TILE_QUERIES;
  w.length = length;
  w.missing = args.keys - w.length;
  const int last_query = min((w.first_query + TILE_QUERIES - 1) / P.group, args.queries - 1);
  const int first = P.windowed ? max(w.first_query / P.group + args.window_offset - w.missing, 0) : 0;
  const int end = P.causal ? min(last_query + args.causal_offset - w.missing + 1, w.length) : w.length;
  const u32 rounds = max(end - first + ROUND_KEYS - 1, ROUND_KEYS) / ROUND_KEYS;
  const u32 each = (rounds + args.splits - 1) / args.splits;
  w.splits = (rounds + each - 1) / each;
  w.first = first + min(blockIdx.x * each, rounds) * ROUND_KEYS;
  w.end = min(w.first + (int)each * ROUND_KEYS, end);
  return w;
}

// ---- Vectors ----

DEVICE Vector to_vector(const f32 (&x)[8]) {
  Vector v;
#pragma unroll
  for (int i = 0; i < WORDS; ++i)
    v.at[i] = WORDS == 8                 ? bits_of_float(x[i])
              : P.operand == OPERAND_F16 ? pack_f16(x[2 * i % 8], x[(2 * i + 1) % 8])
                                         : pack_bf16(x[2 * i % 8], x[(2 * i + 1) % 8]);
  return v;
}

DEVICE void multiply(f32 (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if constexpr (P.operand == OPERAND_F16) mma_f16(d, {a0, a1, a2, a3}, b0, b1);
#if __CUDA_ARCH__ >= 800
  if constexpr (P.operand == OPERAND_BF16) mma_bf16(d, {a0, a1, a2, a3}, b0, b1);
  const auto rounded = [](u32 bits) { return round_to_tf32(float_of_bits(bits)); };
  if constexpr (P.operand == OPERAND_TF32)
    mma_tf32(d, {rounded(a0), rounded(a1), rounded(a2), rounded(a3)}, rounded(b0), rounded(b1));
#endif
}

// ---- The cache ----

DEVICE bool is_new(const Arguments &args, const Work &w, int key) {
  return P.appends && (u32)(key - w.start) < (u32)args.new_keys;
}

DEVICE bool is_cached(const Arguments &args, const Work &w, int key) {
  return !P.appends || (key < args.cached_keys && (key < w.start || (!P.clears && !is_new(args, w, key))));
}

template <class Cache> DEVICE void widen(const typename Cache::Stored *from, f32 (&x)[8]) {
  const auto stored = *(const Pack<typename Cache::Stored, 8> *)from;
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = Cache::decode(stored.at[i]);
}

template <class Cache>
DEVICE void read_cached(const Arguments &args, const Work &w, int key, int channel, f32 (&x)[8]) {
  widen<Cache>(Cache::row(args, w.batch, w.key_head, key) + channel, x);
}

// Zeros for a key that the cache lacks or that is past the split's end, and for a channel past the last.
template <class Cache> DEVICE Vector load_cached(const Arguments &args, const Work &w, int key, int channel) {
  Vector v = {};
  const bool is_there = READS_EARLY ? key < args.cached_keys : is_cached(args, w, key);
  if (key >= w.end || !is_there || (Cache::CHANNELS % 64 && channel >= Cache::CHANNELS)) return v;
  if constexpr (Cache::IS_OPERAND) {
    v = *(const Vector *)(Cache::row(args, w.batch, w.key_head, key) + channel);
  } else {
    f32 x[8];
    read_cached<Cache>(args, w, key, channel, x);
    v = to_vector(x);
    Cache::check(args, x);
  }
  return v;
}

// A hint only, so it may use a length that is out of date.
template <class Cache> DEVICE void prefetch_tile(const Arguments &args, const Work &w, int first_key) {
  constexpr int ROW_BYTES = Cache::CHANNELS * sizeof(typename Cache::Stored),
                PIECES = (ROW_BYTES + PREFETCH_BYTES - 1) / PREFETCH_BYTES;
  const int keys = min(min(w.end, args.cached_keys) - first_key, TILE_KEYS);
  const auto row = [&](int key) { return (const u8 *)Cache::row(args, w.batch, w.key_head, key); };
  if (keys <= 0) return;
  if (row(1) - row(0) == ROW_BYTES) return prefetch_run(row(first_key), keys * ROW_BYTES);
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < keys * PIECES; i += 32)
    prefetch_to_l2(row(first_key + i / PIECES) + i % PIECES * PREFETCH_BYTES);
}

// The blocks after the splits share the rows that are not new.
template <class Cache> DEVICE void copy_cache(const Arguments &args, const Work &w) {
  constexpr int VECTORS = Cache::CHANNELS / 8, BATCH = 4;
  const u32 blocks = gridDim.x - args.splits, step = blocks * THREADS, count = (u32)args.keys * VECTORS;
#pragma unroll 1
  for (u32 first = (blockIdx.x - args.splits) * THREADS + threadIdx.x; first < count; first += BATCH * step) {
    f32 x[BATCH][8] = {};
#pragma unroll
    for (u32 i = 0, at = first; i < BATCH; ++i, at += step)
      if (at < count && is_cached(args, w, at / VECTORS))
        read_cached<Cache>(args, w, at / VECTORS, at % VECTORS * 8, x[i]);
#pragma unroll
    for (u32 i = 0, at = first; i < BATCH; ++i, at += step)
      if (at < count && !is_new(args, w, at / VECTORS))
        Cache::store(args, w.batch, w.key_head, at / VECTORS, at % VECTORS * 8, x[i]);
  }
}

template <class Cache> DEVICE Vector &new_vector(int place, int row, int channel) {
  return ((Vector *)(dynamic_shared() + place))[(row * Cache::CHANNELS + channel) / 8];
}

// Calls visit(row, channel) for the vectors of the new rows, which go to the threads from `first_thread` on.
template <class Cache, class Visit> DEVICE void each_new_vector(const Arguments &args, int first_thread, Visit visit) {
  constexpr u32 VECTORS = Cache::CHANNELS / 8;
#pragma unroll 1
  for (u32 i = (threadIdx.x + THREADS - first_thread) % THREADS; i < args.new_keys * VECTORS; i += THREADS)
    visit(i / VECTORS, i % VECTORS * 8);
}

template <class Cache>
DEVICE void store_new(const Arguments &args, const Work &w, int row, int channel, const f32 (&x)[8]) {
  if (!blockIdx.x && !w.first_query && (u32)(w.start + row) < (u32)args.keys)
    Cache::store(args, w.batch, w.key_head, w.start + row, channel, x);
}

template <class Cache> DEVICE void compute_new(const Arguments &args, const Work &w, int place, int first_thread) {
  each_new_vector<Cache>(args, first_thread, [&](int row, int channel) {
    f32 x[8];
    Cache::compute(args, w.batch, w.key_head, row, channel, x);
    new_vector<Cache>(place, row, channel) = to_vector(x);
    Cache::check(args, x);
    if (!READS_EARLY) store_new<Cache>(args, w, row, channel, x);
  });
}

// Rows that were computed before their place was known.
template <class Cache> DEVICE void store_early(const Arguments &args, const Work &w, int place, int first_thread) {
  each_new_vector<Cache>(args, first_thread, [&](int row, int channel) {
    f32 x[8];
    widen<Cache>((const typename Cache::Stored *)&new_vector<Cache>(place, row, channel), x);
    store_new<Cache>(args, w, row, channel, x);
  });
}

// Queries, keys and values go to different warps, so that their loads overlap. Queries past the last repeat it.
DEVICE void compute_operands(const Arguments &args, const Work &w) {
#pragma unroll 1
  for (int i = threadIdx.x; i < TILE_QUERIES * P.depth / 8; i += THREADS) {
    const int number = min(w.first_query + i / (P.depth / 8), args.queries * P.group - 1);
    f32 x[8];
    query(args, w.batch, w.key_head * P.group + number % P.group, number / P.group, i % (P.depth / 8) * 8, x);
    const Vector v = ((Vector *)(dynamic_shared() + SHARED.queries))[i] = to_vector(x);
    check_query(args, x);
  }
  if constexpr (P.appends) {
    compute_new<Keys>(args, w, SHARED.keys, KEY_THREAD);
    compute_new<Values>(args, w, SHARED.values, VALUE_THREAD);
  }
  __syncthreads();
}

// ---- One tile of keys ----

// Lane 4 * g + t has keys g and g + 8 at vectors t, t + 4, ... For its values, and for the scores of query g, it has
// these four keys, and of the values vectors g, g + 8, ... The order of the channels is the same for all lanes of a
// product, so it does not matter.
DEVICE int own_key(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 2 * 8; }

struct Tile {
  Vector keys[2][KEY_VECTORS], values[4][VALUE_VECTORS];
};

// Calls visit(vector, key, channel) for each of a lane's vectors.
template <class Visit> DEVICE void each_key_vector(Tile &tile, int first_key, Visit visit) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 2 * KEY_VECTORS; ++i)
    visit(tile.keys[i % 2][i / 2], first_key + lane / 4 + i % 2 * 8, (lane % 4 + i / 2 * 4) * 8);
}

template <class Visit> DEVICE void each_value_vector(Tile &tile, int first_key, Visit visit) {
#pragma unroll
  for (int i = 0; i < 4 * VALUE_VECTORS; ++i)
    visit(tile.values[i % 4][i / 4], first_key + own_key(i % 4), (threadIdx.x % 32 / 4 + i / 4 * 8) * 8);
}

DEVICE void load_tile(const Arguments &args, const Work &w, int first_key, Tile &tile) {
  each_key_vector(tile, first_key, [&](Vector &v, int key, int at) { v = load_cached<Keys>(args, w, key, at); });
  each_value_vector(tile, first_key, [&](Vector &v, int key, int at) { v = load_cached<Values>(args, w, key, at); });
}

DEVICE void add_new_rows(const Arguments &args, const Work &w, int first_key, Tile &tile) {
  if (!P.appends || first_key + TILE_KEYS <= w.start || first_key >= w.start + args.new_keys) return;
  each_key_vector(tile, first_key, [&](Vector &v, int key, int at) {
    if (key < w.end && is_new(args, w, key) && at < P.depth) v = new_vector<Keys>(SHARED.keys, key - w.start, at);
  });
  each_value_vector(tile, first_key, [&](Vector &v, int key, int at) {
    if (key < w.end && is_new(args, w, key) && at < P.width) v = new_vector<Values>(SHARED.values, key - w.start, at);
  });
}

// A lane's four entries of the mask, loaded with the keys so that the two wait together.
struct MaskEntries {
  f32 added[4];
  bool kept[4];
};

DEVICE int own_query(const Arguments &args, const Work &w) {
  return min(w.first_query + (int)threadIdx.x % 32 / 4, args.queries * P.group - 1);
}

DEVICE MaskEntries load_mask(const Arguments &args, const Work &w, int first_key) {
  const int number = own_query(args, w);
  MaskEntries m = {};
#pragma unroll
  for (int i = 0; P.masked && i < 4; ++i)
    if (first_key < w.end)
      mask(args, w.batch, w.key_head * P.group + number % P.group, number / P.group,
           min(first_key + own_key(i), w.end - 1), m.added[i], m.kept[i]);
  return m;
}

DEVICE void score_tile(const Arguments &args, const Work &w, int first_key, const Tile &tile, const MaskEntries &m,
                       f32 (&scores)[4]) {
  const int lane = threadIdx.x % 32, position = own_query(args, w) / P.group - w.missing;
  f32 products[2][4] = {};
#pragma unroll
  for (int c = 0; c < KEY_VECTORS; ++c) {
    Vector q = {};
    if (P.depth % 32 == 0 || lane % 4 + 4 * c < P.depth / 8)
      q = ((const Vector *)(dynamic_shared() + SHARED.queries))[lane / 4 * (P.depth / 8) + lane % 4 + 4 * c];
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      const Vector &k = tile.keys[i % 2][c];
      multiply(products[i % 2], q.at[i / 2 * 2], 0, q.at[i / 2 * 2 + 1], 0, k.at[i / 2 * 2], k.at[i / 2 * 2 + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int key = first_key + own_key(i);
    f32 score = products[i / 2][i % 2] * SCALE;
    if (P.capped) score = SOFT_CAP * tanhf(score / SOFT_CAP);
    if (P.masked) score = m.kept[i] ? score + m.added[i] : m.added[i];
    const bool seen = key < w.end && (!P.causal || key <= position + args.causal_offset) &&
                      (!P.windowed || key >= position + args.window_offset);
    scores[i] = seen ? score : float_infinity(1);
  }
}

// What has been summed so far, relative to the highest score.
struct Softmax {
  f32 highest, total;
};

// Raises the highest score, and returns the factor by which earlier sums fade. `base` is what to subtract from scores.
DEVICE f32 raise(Softmax &s, f32 highest, f32 &base) {
  highest = fmaxf(highest, s.highest);
  base = highest == float_infinity(1) ? 0.f : highest;
  const f32 fade = fast_exp2((s.highest - base) * LOG2_E);
  s = {highest, s.total * fade};
  return fade;
}

// sums[c][j][i] is channel 8 * (g + 8 * c) + 2 * j + i / 2 of query 2 * t + i % 2.
DEVICE void add_tile(const Tile &tile, f32 (&weights)[4], Softmax &s, f32 (&sums)[VALUE_VECTORS][4][4]) {
  f32 highest = fmaxf(fmaxf(weights[0], weights[1]), fmaxf(weights[2], weights[3])), base;
  highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
  const f32 fade = raise(s, fmaxf(highest, __shfl_xor_sync(~0u, highest, 2)), base);
  const f32 fades[] = {__shfl_sync(~0u, fade, threadIdx.x % 4 * 8), __shfl_sync(~0u, fade, threadIdx.x % 4 * 8 + 4)};
  f32 padded[8] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) s.total += padded[i] = fast_exp2((weights[i] - base) * LOG2_E);
  const Vector p = to_vector(padded);
#pragma unroll
  for (int n = 0; n < 4 * VALUE_VECTORS; ++n) {
    const int c = n / 4, j = n % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[c][j][i] *= fades[i % 2];
    const auto word = [&](int key, int i) { return tile.values[key][c].at[i % WORDS]; };
    if constexpr (WORDS == 4) {
      multiply(sums[c][j], __byte_perm(word(0, j), word(1, j), 0x5410), __byte_perm(word(0, j), word(1, j), 0x7632),
               __byte_perm(word(2, j), word(3, j), 0x5410), __byte_perm(word(2, j), word(3, j), 0x7632), p.at[0],
               p.at[1]);
    } else {
#pragma unroll
      for (int key = 0; key < 4; key += 2)
        multiply(sums[c][j], word(key, 2 * j), word(key, 2 * j + 1), word(key + 1, 2 * j), word(key + 1, 2 * j + 1),
                 p.at[key], p.at[key + 1]);
    }
  }
}

// ---- Combining ----

DEVICE void leave_partial(Softmax s, const f32 (&sums)[VALUE_VECTORS][4][4]) {
  const int lane = threadIdx.x % 32;
  f32 *rows = (f32 *)(dynamic_shared() + SHARED.partials) + threadIdx.x / 32 * TILE_QUERIES * PARTIAL;
  s.total += __shfl_xor_sync(~0u, s.total, 1);
  s.total += __shfl_xor_sync(~0u, s.total, 2);
  if (lane % 4 == 0) *(Pack<f32, 2> *)(rows + lane / 4 * PARTIAL + P.width) = {{s.highest, s.total}};
#pragma unroll
  for (int n = 0; n < 4 * VALUE_VECTORS; ++n) {
    const int c = n / 4, j = n / 2 % 2 * 2, r = n % 2, channel = 8 * (lane / 4 + 8 * c) + 2 * j;
    if (P.width % 64 == 0 || channel < P.width)
      *(Pack<f32, 4> *)(rows + (lane % 4 * 2 + r) * PARTIAL +
                        channel) = {{sums[c][j][r], sums[c][j][2 + r], sums[c][j + 1][r], sums[c][j + 1][2 + r]}};
  }
  __syncthreads();
}

constexpr int TEAM = 4; // of lanes

// Four channels of one query.
struct Combined {
  Softmax softmax;
  f32 sums[4];
};

// A team of neighbouring lanes shares the partial results, and each member gets their combination. `first` is the
// query's row of the first one. Those in global memory are read past L1.
template <bool GLOBAL> DEVICE Combined combine(const f32 *first, int count, int channel) {
  constexpr int BATCH = GLOBAL ? 4 : (P.warps + TEAM - 1) / TEAM; // of loads in flight
  Combined all = {{float_infinity(1), 0.f}, {}};
#pragma unroll 1
  for (int done = 0; done < count; done += BATCH * TEAM) {
    const int own = done + threadIdx.x % TEAM;
    float2 softmax[BATCH];
    float4 sums[BATCH];
    f32 highest = float_infinity(1), base;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const f32 *row = first + min(own + i * TEAM, count - 1) * TILE_QUERIES * PARTIAL;
      softmax[i] = GLOBAL ? __ldcg((const float2 *)(row + P.width)) : *(const float2 *)(row + P.width);
      sums[i] = GLOBAL ? __ldcg((const float4 *)(row + channel)) : *(const float4 *)(row + channel);
      highest = fmaxf(highest, softmax[i].x);
    }
#pragma unroll
    for (int distance = 1; distance < TEAM; distance *= 2)
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, distance));
    const f32 fade = raise(all.softmax, highest, base);
#pragma unroll
    for (int j = 0; j < 4; ++j) all.sums[j] *= fade;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (own + i * TEAM >= count) continue;
      const f32 share = fast_exp2((softmax[i].x - base) * LOG2_E);
      all.softmax.total += share * softmax[i].y;
      all.sums[0] += share * sums[i].x, all.sums[1] += share * sums[i].y;
      all.sums[2] += share * sums[i].z, all.sums[3] += share * sums[i].w;
    }
  }
#pragma unroll
  for (int distance = 1; distance < TEAM; distance *= 2) {
    all.softmax.total += __shfl_xor_sync(~0u, all.softmax.total, distance);
#pragma unroll
    for (int j = 0; j < 4; ++j) all.sums[j] += __shfl_xor_sync(~0u, all.sums[j], distance);
  }
  return all;
}

DEVICE void finish_query(const Arguments &args, const Work &w, int row, int channel, Combined all) {
  const int number = w.first_query + row, head = w.key_head * P.group + number % P.group;
  f32 share = 1.f;
  if constexpr (P.sinks) {
    f32 base;
    share = raise(all.softmax, sink(args, head), base);
    all.softmax.total += fast_exp2((sink(args, head) - base) * LOG2_E);
  }
  const bool is_zero = (P.zero_masked_rows || !w.length) && all.softmax.total == 0;
  share = is_zero ? 0.f : share * fast_reciprocal(all.softmax.total);
#pragma unroll
  for (int j = 0; j < 4; ++j) all.sums[j] *= share;
  finish(args, w.batch, head, number / P.group, channel, all.sums);
}

// Calls use(row, channel, combined) for every four channels of the block's queries.
template <bool GLOBAL, class Use>
DEVICE void combine_all(const Arguments &args, const Work &w, const f32 *partials, int count, Use use) {
  constexpr u32 ITEMS = P.width / 4;
  const u32 items = min(args.queries * P.group - w.first_query, TILE_QUERIES) * ITEMS;
#pragma unroll 1
  for (u32 first = threadIdx.x / 32 * (32 / TEAM); first < items; first += THREADS / TEAM) {
    const u32 own = first + threadIdx.x % 32 / TEAM, i = min(own, items - 1), row = i / ITEMS, channel = i % ITEMS * 4;
    const Combined all = combine<GLOBAL>(partials + row * PARTIAL, count, channel);
    if (own < items && threadIdx.x % TEAM == 0) use(row, channel, all);
  }
}

DEVICE void finish_block(const Arguments &args, const Work &w) {
  const u32 tile = blockIdx.z * gridDim.y + blockIdx.y;
  f32 *partials = args.partials + (w.splits > 1 ? (u64)tile * args.splits * TILE_QUERIES * PARTIAL : 0);
  const auto finish_here = [&](int row, int channel, Combined all) { finish_query(args, w, row, channel, all); };
  const auto finish_or_leave = [&](int row, int channel, Combined own) {
    if (w.splits == 1) return finish_here(row, channel, own);
    f32 *to = partials + (blockIdx.x * TILE_QUERIES + row) * PARTIAL;
    *(Pack<f32, 4> *)(to + channel) = {{own.sums[0], own.sums[1], own.sums[2], own.sums[3]}};
    if (!channel) *(Pack<f32, 2> *)(to + P.width) = {{own.softmax.highest, own.softmax.total}};
  };
  combine_all<false>(args, w, (const f32 *)(dynamic_shared() + SHARED.partials), P.warps, finish_or_leave);
  if (w.splits == 1) return;

  int &is_last = *(int *)(dynamic_shared() + SHARED.is_last);
  __syncthreads();
  if (!threadIdx.x) is_last = count_arrival(args.arrivals + tile, w.splits - 1) == (u32)w.splits - 1;
  __syncthreads();
  if (is_last) combine_all<true>(args, w, partials, w.splits, finish_here);
}

// What a warp loads for one round.
struct Round {
  Tile tile;
  MaskEntries entries;
};

DEVICE Round load_round(const Arguments &args, const Work &w, int first_key) {
  Round round;
  load_tile(args, w, first_key, round.tile);
  round.entries = load_mask(args, w, first_key);
  return round;
}

// Asking further ahead, or holding the next keys in registers, is slower on an H100.
DEVICE void prefetch_round(const Arguments &args, const Work &w, int first_key) {
  prefetch_tile<Keys>(args, w, first_key);
  prefetch_tile<Values>(args, w, first_key);
}

KERNEL(THREADS, P.occupancy) {
  release_successors();
  const int offset = threadIdx.x / 32 * TILE_KEYS;
  // The length has seldom changed since before the wait, so the first loads do not wait to hear.
  Work w = find_work(args, bounded_length(args, key_count(args, blockIdx.z)));
  prefetch_round(args, w, w.first + offset);
  await_predecessors();

  const int count = key_count(args, blockIdx.z);
  Round round;
  if constexpr (READS_EARLY) round = load_round(args, w, w.first + offset);
  const i64 wanted_start = P.appends ? start_of(args, blockIdx.z) : 0;
  if constexpr (READS_EARLY) compute_operands(args, w);
  const int length = bounded_length(args, count), start = w.start = bounded_start(args, wanted_start);
  if (READS_EARLY && P.appends && !blockIdx.x)
    store_early<Keys>(args, w, SHARED.keys, KEY_THREAD), store_early<Values>(args, w, SHARED.values, VALUE_THREAD);
  if (!READS_EARLY || length != w.length) {
    w = find_work(args, length);
    w.start = start;
    if constexpr (P.copies) {
      if (blockIdx.x >= args.splits && !w.first_query) copy_cache<Keys>(args, w), copy_cache<Values>(args, w);
    }
    if (blockIdx.x < w.splits) round = load_round(args, w, w.first + offset);
  }
  if (blockIdx.x >= w.splits) return;
  if constexpr (!READS_EARLY) compute_operands(args, w);

  Softmax softmax = {float_infinity(1), 0.f};
  f32 sums[VALUE_VECTORS][4][4] = {};
#pragma unroll 1
  for (int first_key = w.first + offset; first_key < w.end; first_key += ROUND_KEYS) {
    prefetch_round(args, w, first_key + ROUND_KEYS);
    f32 scores[4];
    add_new_rows(args, w, first_key, round.tile);
    score_tile(args, w, first_key, round.tile, round.entries, scores);
    add_tile(round.tile, scores, softmax, sums);
    if (first_key + ROUND_KEYS >= w.end) break;
    round = load_round(args, w, first_key + ROUND_KEYS);
  }
  leave_partial(softmax, sums);
  finish_block(args, w);
}
