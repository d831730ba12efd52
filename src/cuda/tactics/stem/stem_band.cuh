// The band of the image that stem.cuh keeps in shared memory.
#pragma once

constexpr StemLayout L = stem_layout(P);
constexpr int PIXELS = P.band.pixels, PER_CELL = CELL_BYTES / P.element_bytes, LINE_BYTES = L.line_cells * CELL_BYTES;
constexpr int CELLS = L.lines * L.line_cells, USED = P.x.stride * P.channels;

static_assert(sizeof(Operand) == P.element_bytes, "");
static_assert(PIXELS % 8 == 0 && PIXELS <= 256, "a row of the band is one product's N");
static_assert(L.span % 2 == 0, "a step takes two neighbouring cells");

// sums[4 * j + 2 * f + e] is the thread's filter f at pixel_of(j, e). A product's block j of 8 columns has neighbouring
// pixels or, IN_RUNS, every BLOCKS-th, which gives each thread a run of neighbours.
typedef f32 Sums[PIXELS / 2];
constexpr int BLOCKS = PIXELS / 8;

DEVICE int pixel_of(int j, int e) {
  const int column = threadIdx.x % 4 * 2 + e;
  return IN_RUNS ? j + BLOCKS * column : 8 * j + column;
}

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

// Where a line has nearly a cell for each thread, threads keep to their columns, and find those only once.
constexpr bool BY_LINES = L.line_cells <= STEM_THREADS && 5 * L.line_cells > 4 * STEM_THREADS;
constexpr int ROUNDS = BY_LINES ? L.lines : (CELLS + STEM_THREADS - 1) / STEM_THREADS;

struct Cell {
  int line, column;
  bool exists;
};

// The one that this thread loads in a round.
DEVICE Cell cell_of_round(int round) {
  if (BY_LINES) return {round, (int)threadIdx.x, round < L.lines && threadIdx.x < L.line_cells};
  const u32 cell = round * STEM_THREADS + threadIdx.x;
  return {int(cell / L.line_cells), int(cell % L.line_cells), cell < CELLS};
}

// Reads this thread's cells again, to tell a pixel that overflows from an infinity that came in.
DEVICE void check_band(const Arguments &args, const Image *first, int top, int left) {
#pragma unroll 1
  for (int round = 0; cell_of_round(round).exists; ++round) {
    const int y = top + cell_of_round(round).line, x = left + cell_of_round(round).column * P.x.stride;
    const Image *line = first + (i64)y * args.y_stride;
#pragma unroll 1
    for (int i = 0; i < USED; ++i)
      check_pixel(args, image_value(args, line, x + i / P.channels, i % P.channels, (u32)y < (u32)args.height));
  }
}

// Returns true if this thread stored a NaN or an infinity.
DEVICE bool load_band(const Arguments &args, u8 *band, int image, int top, int left) {
  constexpr int VALUES = L.planes * PER_CELL, LARGEST_BATCH = USED > 8 ? 3 : BY_LINES && USED <= 6 ? 12 : 8;
  constexpr int BATCHES = (ROUNDS + LARGEST_BATCH - 1) / LARGEST_BATCH, BATCH = (ROUNDS + BATCHES - 1) / BATCHES;
  const Image *first = args.image + (i64)image * args.image_stride;
  f32 largest = 0;
#pragma unroll 1
  for (int start = 0; start < ROUNDS; start += BATCH) {
    f32 values[BATCH][VALUES];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      const Cell cell = cell_of_round(start + b);
      const int y = top + cell.line, x = left + cell.column * P.x.stride;
      const Image *line = first + (i64)y * args.y_stride;
      const bool inside = cell.exists && (u32)y < (u32)args.height;
#pragma unroll
      for (int i = 0; i < VALUES; ++i)
        values[b][i] = i < USED ? image_value(args, line, x + i / P.channels, i % P.channels, inside) : 0.f;
    }
#pragma unroll
    for (int n = 0; n < BATCH * L.planes; ++n) {
      const Cell cell = cell_of_round(start + n / L.planes);
      const f32 *from = values[n / L.planes] + n % L.planes * PER_CELL;
      Pack<u32, 4> words;
#pragma unroll
      for (int i = 0; i < 4; ++i) words.at[i] = encode_word(from, i);
#pragma unroll
      for (int i = 0; i < PER_CELL && n % L.planes * PER_CELL + i < USED; ++i)
        largest = max_or_nan(largest, fabsf(from[i]));
      if (cell.exists)
        *(Pack<u32, 4> *)(band + (cell.line * L.planes + n % L.planes) * LINE_BYTES + cell.column * CELL_BYTES) = words;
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
    const u8 *window = line + pixel_of(n / 4, n % 2) * CELL_BYTES;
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
