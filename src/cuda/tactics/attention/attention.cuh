// The online softmax of all the attention kernels, which take the keys a block at a time.
//
// Their products leave results in the same registers: a thread has two rows, eight apart, and two neighbouring columns
// of every eight. Element i of its scores or sums is in its row i / 2 % 2, and in column i / 4 * 8 + i % 2 past its
// first. Scores, masks and sums are float32.
//
// For each row a thread keeps a reference score and the total of its weights, which are exp(score - reference). When
// the reference moves, the total and the sums of weighted values fade to match. The result is the sums over the total.
//
// The host defines A, SCALE, SOFT_CAP, pack_operand, key_count, sink_of, block_facts, mask_reader and the epilogue.
#pragma once

#include "key_blocks.cuh"

constexpr int SCORES = A.keys / 2, SUMS = A.columns / 2;
constexpr f32 LOG2_E = 1.44269504f;
static_assert(A.keys % 16 == 0 && A.columns % 8 == 0, "the products take 16 keys and give 8 columns at a time");

// The element of a thread's row `r` that is in its `n`th column.
DEVICE constexpr int element_at(int r, int n) { return n / 2 * 4 + 2 * r + n % 2; }

// ---- Masks ----

// A bit for each of a thread's columns in one row.
struct ColumnBits {
  u32 words[(SCORES / 2 + 31) / 32];
  __device__ bool has(int n) const { return words[n / 32] >> n % 32 & 1; }
};

// Makes scaled scores of the products if a soft cap or the mask needs them so. Returns the factor that is still owed.
DEVICE f32 cap_scores(f32 (&scores)[SCORES]) {
  if (!A.capped) return SCALE;
#pragma unroll
  for (f32 &x : scores) x = A.half_precision ? fast_tanh(x * (SCALE / SOFT_CAP)) : tanhf(x * (SCALE / SOFT_CAP));
  return SOFT_CAP;
}

DEVICE f32 masked_score(f32 score, f32 factor, f32 added, bool kept) {
  return A.replaces && !kept ? added : fmaf(score, factor, added);
}

// The generated function that computes the mask, for a thread whose first row is `query`. Given a block's first key and
// a Sink, it calls take(r, n, added, kept) for each element. It reads nothing out of bounds, whatever the key.
template <class Sink> DEVICE auto mask_of_rows(const Arguments &args, Tile tile, int query) {
  return mask_reader<Sink>(args, (u32)tile.batch, (u32)tile.head, (u32)min(query, args.queries - 1),
                           (u32)min(query + 8, args.queries - 1), threadIdx.x % 4);
}

// Masks the scores as their mask is computed.
struct MaskAtOnce {
  f32 (&scores)[SCORES];
  f32 factor;

  __device__ __forceinline__ void take(int r, int n, f32 added, bool kept) {
    scores[element_at(r, n)] = masked_score(scores[element_at(r, n)], factor, added, kept);
  }
};

// Holds a block's mask, for a kernel that fetches it before it has the scores.
struct Mask {
  f32 added[2][SCORES / 2];
  ColumnBits kept[2] = {};

  __device__ __forceinline__ void take(int r, int n, f32 value, bool keep) {
    added[r][n] = value;
    kept[r].words[n / 32] |= (u32)keep << n % 32;
  }

  __device__ __forceinline__ void apply(f32 (&scores)[SCORES], f32 factor) const {
#pragma unroll
    for (int i = 0; i < SCORES; ++i) {
      const int r = i / 2 % 2, n = i / 4 * 2 + i % 2;
      scores[i] = masked_score(scores[i], factor, added[r][n], kept[r].has(n));
    }
  }
};

// The thread's columns that are before `key`, which counts from its first.
DEVICE ColumnBits columns_before(int key) {
  const int count = max(key, 0) / 8 * 2 + min(max(key, 0) % 8, 2);
  ColumnBits bits;
#pragma unroll
  for (int w = 0; w < (SCORES / 2 + 31) / 32; ++w)
    bits.words[w] = count >= 32 * w + 32 ? ~0u : (1u << max(count - 32 * w, 0)) - 1;
  return bits;
}

// Hides the keys that are outside the band. The warp's 16 rows start at `warp_query`.
DEVICE void hide_outside(f32 (&scores)[SCORES], Band band, int warp_query, int key) {
  constexpr bool HAS_START = A.windowed || A.has_lengths;
  if (key + A.keys <= band.end(warp_query) && (!HAS_START || key >= band.first(warp_query + 15))) return;
  // Only one block can then reach past the keys, and the compiler may know which of its columns do.
  if (!A.causal && !HAS_START && A.key_alignment == A.keys) {
    const int left = (u32)band.keys % A.keys;
#pragma unroll
    for (int i = 0; i < SCORES; ++i)
      if (i / 4 * 8 + i % 2 + int(threadIdx.x % 4) * 2 >= left) scores[i] = float_infinity(1);
    return;
  }
  const int own_key = key + threadIdx.x % 4 * 2;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int query = warp_query + threadIdx.x % 32 / 4 + 8 * r;
    ColumnBits seen = columns_before(band.end(query) - own_key);
    const ColumnBits passed = columns_before(band.first(query) - own_key);
#pragma unroll
    for (int w = 0; HAS_START && w < (SCORES / 2 + 31) / 32; ++w) seen.words[w] &= ~passed.words[w];
#pragma unroll
    for (int n = 0; n < SCORES / 2; ++n)
      if (!seen.has(n)) scores[element_at(r, n)] = float_infinity(1);
  }
}

// ---- Weights ----

struct Row {
  f32 reference = float_infinity(1), total = 0.f;
  // A row that has seen nothing yet still needs a finite number to subtract.
  __device__ f32 base() const { return reference == float_infinity(1) ? 0.f : reference; }
};

// Beyond this, the reference is subtracted from the scores on its own, since its product with LOG2_E would be rounded
// by too much, or overflow. Masks bring scores near the type's limit.
constexpr f32 LARGEST_PLAIN_REFERENCE = 1024.f;

DEVICE f32 highest_score(const f32 (&scores)[SCORES], int r) {
  f32 highest[2] = {scores[element_at(r, 0)], scores[element_at(r, 1)]};
#pragma unroll
  for (int n = 2; n < SCORES / 2; ++n) highest[n % 2] = fmaxf(highest[n % 2], scores[element_at(r, n)]);
  return fmaxf(highest[0], highest[1]);
}

// What weights that were taken against `reference` must be multiplied by, to be against the row's.
DEVICE f32 fade_to(Row row, f32 reference) { return fast_exp2((reference - row.base()) * LOG2_E); }

// Returns the fade, which the total has taken already.
DEVICE f32 raise_reference(Row &row, f32 highest) {
  const f32 before = row.reference;
  row.reference = fmaxf(before, highest);
  const f32 fade = fade_to(row, before);
  row.total *= fade;
  return fade;
}

// Turns scores, which are still to be multiplied by `factor`, into weights. The sums must then fade. Without `TOTALS`,
// the product with the values adds up the weights too.
template <bool TOTALS = true> DEVICE void weigh(f32 (&scores)[SCORES], f32 factor, Row (&rows)[2], f32 (&fades)[2]) {
  f32 slopes[2], offsets[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    f32 highest = highest_score(scores, r) * factor;
    highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
    fades[r] = raise_reference(rows[r], fmaxf(highest, __shfl_xor_sync(~0u, highest, 2)));
    slopes[r] = factor * LOG2_E, offsets[r] = rows[r].base() * LOG2_E;
  }
  if (__any_sync(~0u, fmaxf(fabsf(rows[0].base()), fabsf(rows[1].base())) > LARGEST_PLAIN_REFERENCE)) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool large = fabsf(rows[r].base()) > LARGEST_PLAIN_REFERENCE;
      const f32 early_factor = large ? factor : 1.f, early_base = large ? rows[r].base() : 0.f;
#pragma unroll
      for (int n = 0; n < SCORES / 2; ++n)
        scores[element_at(r, n)] = __fmul_rn(scores[element_at(r, n)], early_factor) - early_base;
      if (large) slopes[r] = LOG2_E, offsets[r] = 0.f;
    }
  }
  f32 totals[2][2] = {{rows[0].total}, {rows[1].total}};
#pragma unroll
  for (int i = 0; i < SCORES; ++i) {
    scores[i] = fast_exp2(fmaf(scores[i], slopes[i / 2 % 2], -offsets[i / 2 % 2]));
    f32 &total = totals[i / 2 % 2][i % 2];
    total = i < 4 && i % 2 ? scores[i] : total + scores[i];
  }
#pragma unroll
  for (int r = 0; TOTALS && r < 2; ++r) rows[r].total = totals[r][0] + totals[r][1];
}

DEVICE void pack_weights(u32 (&packed)[SCORES / 2], const f32 (&weights)[SCORES]) {
#pragma unroll
  for (int i = 0; i < SCORES / 2; ++i) packed[i] = pack_operand(weights[2 * i], weights[2 * i + 1]);
}

template <int COUNT> DEVICE void fade_sums(f32 (&sums)[COUNT], const f32 (&fades)[2]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sums[i] *= fades[i / 2 % 2];
}

// ---- Results ----

DEVICE f32 row_total(Row row) {
  row.total += __shfl_xor_sync(~0u, row.total, 1);
  return row.total + __shfl_xor_sync(~0u, row.total, 2);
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

// Stores the thread's row `r`, which is that of `query`. `total` is the whole row's. Without `TRADES`, the values'
// columns were ordered so that the thread has eight neighbouring ones already.
template <bool TRADES = true>
DEVICE void store_row(const Arguments &args, const f32 *sums, int r, f32 reference, f32 total, Tile tile, int query) {
  if (A.has_sinks) total += fast_exp2((sink_of(args, tile.head) - reference) * LOG2_E);
  const bool gives_zero = total == 0 && (A.zero_masked_rows || band_of(args, tile.batch).keys == 0);
  const f32 share = gives_zero ? 0.f : fast_reciprocal(total);
  const int quarter = threadIdx.x % 4, row = (tile.batch * args.heads + tile.head) * args.queries + query;
#pragma unroll
  for (int c = 0; c < A.columns; c += 32) {
    f32 columns[8];
#pragma unroll
    for (int n = 0; n < 8; ++n) columns[n] = c + n / 2 * 8 < A.columns ? sums[element_at(r, c / 4 + n)] * share : 0.f;
    if (TRADES) trade(columns, quarter);
    const int within = c + 8 * quarter, column = (SLICES > 1 ? tile.first_column : 0) + within;
    if (query < args.queries && within < A.columns && column < A.width) epilogue_run(args, row, column, columns);
  }
}
