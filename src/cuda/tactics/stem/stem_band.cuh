// The band of the image that stem.cuh keeps in shared memory.
#pragma once

constexpr StemLayout L = stem_layout(P);
constexpr int PIXELS = P.band.pixels, PER_CELL = CELL_BYTES / P.element_bytes, LINE_BYTES = L.line_cells * CELL_BYTES;
constexpr int CELLS = L.lines * L.line_cells, USED = P.x.stride * P.channels;

static_assert(sizeof(Operand) == P.element_bytes, "");
static_assert(PIXELS % 8 == 0 && PIXELS <= 256, "a row of the band is one product's N");
static_assert(L.span % 2 == 0, "a step takes two neighbouring cells");

// sums[4 * j + 2 * f + e] is the thread's filter f at pixel 8 * j + 2 * (lane % 4) + e.
typedef f32 Sums[PIXELS / 2];

// The first of a step's two cells, counted from the window's.
DEVICE int cell_of_step(int step) {
  const int part = step / (L.span / 2);
  return (part / L.planes * P.y.dilation * L.planes + part % L.planes) * L.line_cells + step % (L.span / 2) * 2;
}

DEVICE f32 image_value(const Arguments &args, const Image *line, int x, int channel, bool inside) {
  // Decoding comes after the choice, so that a thread's loads do not wait for one another.
  inside &= (u32)x < (u32)args.width;
  const f32 value =
      decode(inside ? line[(i64)x * args.x_stride + (i64)channel * args.channel_stride] : Image(), channel);
  return inside ? value : 0.f;
}

// Reads this thread's cells again, to tell a pixel that overflows from an infinity that came in.
DEVICE void check_band(const Arguments &args, const Image *first, int top, int left) {
#pragma unroll 1
  for (u32 cell = threadIdx.x; cell < CELLS; cell += STEM_THREADS) {
    const int y = top + cell / L.line_cells, x = left + cell % L.line_cells * P.x.stride;
    const Image *line = first + (i64)y * args.y_stride;
#pragma unroll 1
    for (int i = 0; i < USED; ++i)
      check_pixel(args, image_value(args, line, x + i / P.channels, i % P.channels, (u32)y < (u32)args.height));
  }
}

// Returns true if this thread stored a NaN or an infinity.
DEVICE bool load_band(const Arguments &args, u8 *band, int image, int top, int left) {
  constexpr int VALUES = L.planes * PER_CELL, BATCH = USED > 8 ? 3 : 8;
  const Image *first = args.image + (i64)image * args.image_stride;
  f32 largest = 0;
#pragma unroll 1
  for (int start = threadIdx.x; start < CELLS; start += BATCH * STEM_THREADS) {
    f32 values[BATCH][VALUES];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      const u32 cell = start + b * STEM_THREADS;
      const int y = top + cell / L.line_cells, x = left + cell % L.line_cells * P.x.stride;
      const Image *line = first + (i64)y * args.y_stride;
      const bool inside = cell < CELLS && (u32)y < (u32)args.height;
#pragma unroll
      for (int i = 0; i < VALUES; ++i)
        values[b][i] = i < USED ? image_value(args, line, x + i / P.channels, i % P.channels, inside) : 0.f;
    }
#pragma unroll
    for (int n = 0; n < BATCH * L.planes; ++n) {
      const u32 cell = start + n / L.planes * STEM_THREADS;
      const f32 *from = values[n / L.planes] + n % L.planes * PER_CELL;
      Pack<u32, 4> words;
#pragma unroll
      for (int i = 0; i < 4; ++i) words.at[i] = encode_word(from, i);
#pragma unroll
      for (int i = 0; i < PER_CELL && n % L.planes * PER_CELL + i < USED; ++i)
        largest = max_or_nan(largest, fabsf(from[i]));
      if (cell < CELLS)
        *(Pack<u32, 4> *)(band + (cell / L.line_cells * L.planes + n % L.planes) * LINE_BYTES +
                          cell % L.line_cells * CELL_BYTES) = words;
    }
  }
  // Rounding keeps the order of magnitudes, so the largest stands for all. A branch for each cell would cost a fifth
  // more.
  const bool met = !(widen(narrow(largest)) < float_infinity(0));
  if (__builtin_expect(met, 0)) check_band(args, first, top, left);
  return met;
}

// A window's cells also hold pixels beside it, whose weights are zeros. Zero times an infinity is NaN, so in a band
// that has one, each sum that is not finite is computed again from its own taps alone.
DEVICE void repair_row(Sums &sums, const u8 *weights, const u8 *line) {
#pragma unroll 1
  for (int n = 0; n < PIXELS / 2; ++n) {
    f32 sum = 0;
#pragma unroll
    for (int i = 0; i < PIXELS / 2; ++i) sum = i == n ? sums[i] : sum;
    if (fabsf(sum) < float_infinity(0)) continue;
    const u8 *window = line + (n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2) * CELL_BYTES;
    const u8 *filter = weights + stem_filter_row(threadIdx.x / 4 * 2 + n / 2 % 2) * CELL_BYTES;
    sum = 0;
#pragma unroll 1
    for (int product = 0; product < P.y.taps * P.x.taps * P.channels; ++product) {
      const StemOperands at = stem_operands(P, product);
      sum += widen(*(const Operand *)(window + at.pixel)) * widen(*(const Operand *)(filter + at.weight));
    }
#pragma unroll
    for (int i = 0; i < PIXELS / 2; ++i) sums[i] = i == n ? sum : sums[i];
  }
}
