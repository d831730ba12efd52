// The band of the image that stem.cuh keeps in shared memory.
#pragma once

constexpr StemLayout L = stem_layout(P);
constexpr int PIXELS = P.band.pixels, PER_CELL = CELL_BYTES / P.element_bytes, LINE_BYTES = L.line_cells * CELL_BYTES;
constexpr int CELLS = L.lines * L.line_cells, USED = P.fold * P.x.stride * P.channels;
constexpr bool INTEGERS = P.element_bytes == 1;

static_assert(sizeof(Operand) == P.element_bytes, "");
static_assert(PIXELS % 8 == 0 && PIXELS <= 256, "a row of the band is one product's N");
static_assert(P.fold == 1 || (P.fold == P.y.stride && P.y.dilation == 1), "every window starts on a line of cells");
static_assert(L.span % 2 == 0, "a step takes two neighbouring cells");

// sums[4 * j + 2 * f + e] is the thread's filter f at pixel_of(j, e). A product's block j of 8 columns has neighbouring
// pixels or, IN_RUNS, every BLOCKS-th, which gives each thread a run of neighbours.
typedef Sum Sums[stem_product_columns(P) / 2];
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

// The part of the image that a band holds.
struct Patch {
  const Image *first;
  int top, left;
};

// A cell's values are in order of line, of pixel, and of channel.
DEVICE f32 cell_value(const Arguments &args, Patch patch, Cell cell, int i) {
  const int pixel = i / P.channels, channel = i % P.channels;
  const int y = patch.top + cell.line * P.fold + pixel / P.x.stride;
  const int x = patch.left + cell.column * P.x.stride + pixel % P.x.stride;
  const bool inside = cell.exists && (u32)y < (u32)args.height && (u32)x < (u32)args.width;
  const Image *line = patch.first + (i64)y * args.y_stride;
  const f32 value =
      decode(inside ? line[(i64)x * args.x_stride + (i64)channel * args.channel_stride] : Image(), channel);
  // Choosing by `inside` would keep a predicate until each load had come, and for want of predicates the loads would
  // wait for one another.
  const int outside = (y | (int)args.height - 1 - y | x | (int)args.width - 1 - x) >> 31;
  return decode(Image(), channel) == 0 ? value : float_of_bits(bits_of_float(value) & ~outside);
}

// Reads this thread's cells again, to tell a pixel that overflows from an infinity that came in.
DEVICE void check_band(const Arguments &args, Patch patch) {
#pragma unroll 1
  for (int round = 0; cell_of_round(round).exists; ++round)
#pragma unroll 1
    for (int i = 0; i < USED; ++i) check_pixel(args, cell_value(args, patch, cell_of_round(round), i));
}

// Returns true if this thread stored a NaN or an infinity.
DEVICE bool load_band(const Arguments &args, u8 *band, int image, int top, int left) {
  constexpr int VALUES = L.planes * PER_CELL, LARGEST_BATCH = BY_LINES && USED <= 6    ? 12
                                                              : USED <= 8              ? 8
                                                              : INTEGERS && USED <= 12 ? 6
                                                                                       : 3;
  constexpr int BATCHES = (ROUNDS + LARGEST_BATCH - 1) / LARGEST_BATCH, BATCH = (ROUNDS + BATCHES - 1) / BATCHES;
  const Patch patch = {args.image + (i64)image * args.image_stride, top, left};
  f32 largest = 0;
#pragma unroll 1
  for (int start = 0; start < ROUNDS; start += BATCH) {
    f32 values[BATCH][VALUES];
#pragma unroll
    for (int b = 0; b < BATCH; ++b)
#pragma unroll
      for (int i = 0; i < VALUES; ++i)
        values[b][i] = i < USED ? cell_value(args, patch, cell_of_round(start + b), i) : 0.f;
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
  const bool met = !INTEGERS && !(widen(narrow(largest)) < float_infinity(0));
  if (__builtin_expect(met, 0)) check_band(args, patch);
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
