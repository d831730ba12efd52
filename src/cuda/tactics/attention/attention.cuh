// The online softmax of both attention kernels, whose tensor cores leave results in the same registers: a thread has
// two rows, eight apart, and two neighbouring columns of every eight. A block has QUERIES queries and takes KEYS keys
// at a time, and a thread has SUMS results.
#pragma once

constexpr f32 LOG2_E = 1.44269504f;

struct Head {
  int batch, head, first_query;
};

DEVICE Head head_of_block(const Arguments &args, int queries = QUERIES) {
  const u32 tiles = (args.queries + queries - 1) / queries;
  const u32 place = CAUSAL ? gridDim.x - 1 - blockIdx.x : blockIdx.x; // the longest rows first
  return {int(place / tiles / args.heads), int(place / tiles % args.heads), int(place % tiles * queries)};
}

DEVICE int key_blocks(const Arguments &args, Head at) {
  const int seen = CAUSAL ? max(0, min(args.keys, at.first_query + QUERIES + args.causal_offset)) : args.keys;
  return (seen + KEYS - 1) / KEYS;
}

// scores[i] belongs to the thread's row i / 2 % 2, and to this key past the thread's first.
DEVICE int key_of(int i) { return i / 4 * 8 + i % 2; }

constexpr int MASK_ROWS = MASK_VARIES_BY_QUERY ? 2 : 1;
typedef f32 Mask[MASK_ROWS][KEYS / 4];

DEVICE void load_mask(const Arguments &args, Head at, int query, u32 block, Mask &mask) {
#if MASKED
  const int key = block * KEYS + threadIdx.x % 4 * 2;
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
}

// Adds the mask, and hides the keys that are past the end or in the future.
DEVICE void mask_scores(const Arguments &args, Head at, int query, u32 block, const Mask &mask,
                        f32 (&scores)[KEYS / 2]) {
  const int key = block * KEYS + threadIdx.x % 4 * 2;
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
