// A pointwise convolution (the expansion) and the depthwise convolution in INT8 after it. The wide tensor between them
// never leaves the registers.
//
// A thread has two channels of a strip of outputs, and walks down a band of its rows. A warp has 16 channels of four
// strips, and the warps of a block have more channels of the same strips. For each row of input, a warp
//   1. expands the span of pixels under its strips by mma.sync. The weights are the first operand and the pixels the
//      second, in an order that leaves each thread with its own strip. Neighbouring strips and bands repeat each
//      other's borders, and padding becomes zero;
//   2. shifts each quantised value into the word of its column, which so holds the last four rows;
//   3. multiplies those words by the columns of the filter with dp4a, if the row ends a window. A fifth row of taps
//      meets the newest row instead, before that is shifted in, as words of four neighbouring pixels.
// For a pool that follows, the thread may also write the sum of its results.
//
// Barriers: one __syncthreads for each row of input. It publishes that row, which cp.async has brought, and the last
// row of results, which the block then stores in whole vectors.
#include "mma.cuh"

constexpr DottedWeights WEIGHTS = dotted_weights(P);
constexpr DottedShared SHARED = dotted_shared(P);
constexpr int THREADS = 32 * P.warps, BLOCK_CHANNELS = WARP_CHANNELS * P.warps;
constexpr int SPAN = (P.tile_x - 1) * P.stride_x + P.taps_x, PIXELS = P.end - P.first, PAIRS = (PIXELS + 1) / 2;
constexpr int INPUT_VECTORS = (P.input_bytes + 15) / 16;
constexpr int OUTPUT_WIDTH = 16 / P.output_bytes, OUTPUT_VECTORS = BLOCK_CHANNELS / OUTPUT_WIDTH;
constexpr int STORES = (P.tile_x * BLOCK_STRIPS * OUTPUT_VECTORS + THREADS - 1) / THREADS;
constexpr bool TALL = P.taps_y > COLUMN_TAPS, INTEGERS = sizeof(Input) == 1;
static_assert(P.taps_y <= COLUMN_TAPS + 1 && P.taps_x <= 5, "a row of taps meets at most two words");

typedef Pack<u32, 4> Words;
typedef u32 Line[SPAN]; // each pixel's two channels, in the low bytes

template <class Type> DEVICE Type &shared_at(int offset) { return *(Type *)(dynamic_shared() + offset); }

// ---- Places ----

struct Band {
  int index, top, rows; // of outputs
  int channel;          // the block's first
  u32 strip;            // likewise
};

DEVICE Band find_band(const Arguments &args) {
  constexpr u32 SLICES = (P.channels + BLOCK_CHANNELS - 1) / BLOCK_CHANNELS;
  const u32 rest = blockIdx.x / SLICES, index = rest % args.bands;
  const int top = index * args.band_rows;
  return {int(index), top, min(args.band_rows, axis_of(args, 0).output - top),
          int(blockIdx.x % SLICES * BLOCK_CHANNELS), rest / args.bands * BLOCK_STRIPS};
}

struct Strip {
  int image, index, left;
  bool live; // one past the last repeats the last, and stores nothing
};

DEVICE u32 strips_across(const Arguments &args) { return (axis_of(args, 1).output + P.tile_x - 1) / P.tile_x; }

DEVICE Strip find_strip(const Arguments &args, Band band, u32 own) {
  const u32 across = strips_across(args), count = args.images * across, strip = min(band.strip + own, count - 1);
  return {int(strip / across), int(strip % across), int(strip % across * P.tile_x), band.strip + own < count};
}

// `x` is within the span.
DEVICE bool is_in_image(const Arguments &args, Strip strip, int x) {
  return (P.safe_first == P.first && P.safe_end == P.end) ||
         (u32)(strip.left * P.stride_x - axis_of(args, 1).before + x) < (u32)axis_of(args, 1).input;
}

DEVICE bool has_output(const Arguments &args, Strip strip, int x) {
  return !P.ragged || strip.left + x < axis_of(args, 1).output;
}

// ---- Between memory and shared memory ----

// A quarter of the threads fetch each strip. What lies outside the image is not fetched, and its results are dropped.
struct Fetcher {
  Strip strip;
  const Input *row; // the next one's span
  int y, end_y;

  __device__ __forceinline__ Fetcher(const Arguments &args, Band band, int rows) {
    const Axis down = axis_of(args, 0), across = axis_of(args, 1);
    strip = find_strip(args, band, threadIdx.x / (THREADS / BLOCK_STRIPS));
    y = band.top * P.stride_y - down.before;
    end_y = max(min(y + rows, down.input), 0);
    row = args.input + (i64)strip.image * args.image_step + y * down.step +
          (strip.left * P.stride_x - across.before + P.first) * across.step;
  }

  __device__ __forceinline__ void fetch(const Arguments &args, int stage) {
    constexpr int TEAM = THREADS / BLOCK_STRIPS, COUNT = PIXELS * INPUT_VECTORS;
    const u32 to = shared_address(dynamic_shared()) + stage + threadIdx.x / TEAM * SHARED.strip_pitch;
#pragma unroll
    for (int first = 0; first < COUNT; first += TEAM) {
      const u32 i = first + threadIdx.x % TEAM, x = i / INPUT_VECTORS, byte = i % INPUT_VECTORS * 16;
      if ((u32)y < (u32)end_y && (first + TEAM <= COUNT || i < COUNT) && is_in_image(args, strip, P.first + x))
        async_copy<false>(to + x * SHARED.input_pitch + byte, (const u8 *)(row + x * axis_of(args, 1).step) + byte,
                          INTEGERS ? 16 : min(P.input_bytes - (int)byte, 16));
    }
    async_commit();
    row += axis_of(args, 0).step;
    ++y;
  }
};

struct Storer {
  Output *to[STORES]; // in the next row
  int left[STORES];   // the channels from there on; none if the thread has nothing to store

  __device__ __forceinline__ Storer(const Arguments &args, Band band) {
#pragma unroll
    for (int n = 0; n < STORES; ++n) {
      const u32 i = n * THREADS + threadIdx.x, x = i / OUTPUT_VECTORS / BLOCK_STRIPS;
      const int channel = band.channel + i % OUTPUT_VECTORS * OUTPUT_WIDTH;
      const Strip strip = find_strip(args, band, i / OUTPUT_VECTORS % BLOCK_STRIPS);
      to[n] = args.output + (i64)strip.image * args.output_image_step + (i64)band.top * args.output_y_step +
              (i64)(strip.left + x) * args.output_x_step + channel;
      left[n] = x < P.tile_x && strip.live && has_output(args, strip, x) ? P.channels - channel : 0;
    }
  }

  __device__ __forceinline__ void store(const Arguments &args, int row) {
#pragma unroll
    for (int n = 0; n < STORES; ++n) {
      const u32 i = n * THREADS + threadIdx.x;
      if (left[n] > 0)
        store_columns<true>(shared_at<Columns<Output, OUTPUT_WIDTH>>(row + i / OUTPUT_VECTORS * SHARED.output_pitch +
                                                                     i % OUTPUT_VECTORS * 16),
                            to[n], 1, P.channels % OUTPUT_WIDTH ? left[n] : OUTPUT_WIDTH);
      to[n] += args.output_y_step;
    }
  }
};

// ---- Weights ----

struct Filter {
  Sum bias;              // of the expansion
  i32 columns[P.taps_x]; // of the first four rows of taps, the last of them in the highest byte
  i32 last_row[4][2];    // of the fifth, for a window that starts at each byte of a word
};

struct Weights {
  Words expansion[WEIGHTS.steps];
  Filter filters[2];
};

DEVICE void load_weights(const Arguments &args, int channel, Weights &w) {
  const Words *fragments = (const Words *)args.fragments + channel / WARP_CHANNELS * WEIGHTS.steps * 32;
#pragma unroll
  for (int step = 0; step < WEIGHTS.steps; ++step) w.expansion[step] = fragments[32 * step + threadIdx.x % 32];
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    const auto record = ((const Pack<u32, WEIGHTS.record> *)args.records)[channel + c];
    Filter &filter = w.filters[c];
    filter.bias = INTEGERS ? (Sum)(i32)record.at[WEIGHTS.bias] : (Sum)float_of_bits(record.at[WEIGHTS.bias]);
#pragma unroll
    for (int x = 0; x < P.taps_x; ++x) filter.columns[x] = record.at[WEIGHTS.columns + x];
    if constexpr (TALL) {
      const u64 taps = record.at[WEIGHTS.last_row] | (u64)record.at[WEIGHTS.last_row + 1] << 32;
#pragma unroll
      for (int i = 0; i < 8; ++i) filter.last_row[i / 2][i % 2] = taps << i / 2 * 8 >> i % 2 * 32;
    }
  }
}

// ---- Step 1 ----

// The second operand of mma.sync is signed here, so unsigned bytes lose 128, which the bias makes up for.
DEVICE u32 as_operand(u32 word) { return INTEGERS && Input(-1) > 0 ? word ^ 0x80808080u : word; }

DEVICE void expand(const Arguments &args, Strip strip, int stage, const Weights &w,
                   const expansion::EpilogueShared &shared, Line &line) {
  const u32 lane = threadIdx.x % 32;
  const u32 pixels = shared_address(dynamic_shared()) + stage + lane % 8 / 2 * SHARED.strip_pitch +
                     lane % 2 * SHARED.input_pitch + lane / 8 * 16;
#pragma unroll
  for (int pair = 0; pair < PAIRS; ++pair) {
    Sum sums[] = {w.filters[0].bias, w.filters[0].bias, w.filters[1].bias, w.filters[1].bias};
    u32 b[4];
#pragma unroll
    for (int step = 0; step < WEIGHTS.steps; ++step) {
      if (step % 2 == 0) load_matrices<false>(b, pixels + 2 * pair * SHARED.input_pitch + 32 * step);
      MMA(sums, w.expansion[step].at, as_operand(b[step % 2 * 2]),
          2 * step + 1 < INPUT_VECTORS ? as_operand(b[step % 2 * 2 + 1]) : 0);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int x = P.first + 2 * pair + i;
      if (x >= P.end) break;
      const f32 results[] = {(f32)sums[i], (f32)sums[2 + i]};
      const u32 codes = expansion::epilogue_finish(args, 0, 0, results, {}, shared).words.at[0];
      line[x] = (x >= P.safe_first && x < P.safe_end) || is_in_image(args, strip, x) ? codes : 0;
    }
  }
}

// ---- Step 2 ----

DEVICE void shift_in(const Line &line, Line (&columns)[2]) {
#pragma unroll
  for (int x = P.first; x < P.end; ++x) {
    columns[0][x] = __byte_perm(columns[0][x], line[x], 0x4321);
    columns[1][x] = __byte_perm(columns[1][x], line[x], 0x5321);
  }
}

// ---- Step 3 ----

// A channel of four pixels from `x` on. The two channels share the pairs.
DEVICE u32 row_word(const Line &line, int x, int c) {
  const auto at = [&](int i) { return i >= P.first && i < P.end ? line[i] : 0; };
  return __byte_perm(__byte_perm(at(x), at(x + 1), 0x5140), __byte_perm(at(x + 2), at(x + 3), 0x5140),
                     c ? 0x7632 : 0x5410);
}

DEVICE i32 convolve(const Line &line, const Line &columns, const Filter &filter, int start, int c) {
  i32 sum = 0;
#pragma unroll
  for (int tap = 0; tap < P.taps_x; ++tap)
    if (start + tap >= P.first && start + tap < P.end)
      sum = dot_bytes<Element>(columns[start + tap], filter.columns[tap], sum);
  // Words are aligned with the first pixel.
  const int byte = (start - P.first) & 3;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int x = start - byte + 4 * i;
    if (TALL && x < start + P.taps_x && x >= P.first && x < P.end)
      sum = dot_bytes<Element>(row_word(line, x, c), filter.last_row[byte][i], sum);
  }
  return sum;
}

KERNEL(THREADS, P.occupancy) {
  const Band band = find_band(args);
  const Strip strip = find_strip(args, band, threadIdx.x % 4);
  const int channel = band.channel + threadIdx.x / 4 * 2, rows = (band.rows - 1) * P.stride_y + P.taps_y;
  const bool warp_is_live = P.channels % BLOCK_CHANNELS == 0 || channel / WARP_CHANNELS * WARP_CHANNELS < P.channels;
  const bool thread_is_live = P.channels % WARP_CHANNELS == 0 || channel < P.channels;
  Weights weights;
  load_weights(args, warp_is_live ? channel : 0, weights);
  Fetcher fetcher(args, band, rows);
  Storer storer(args, band);
  await_predecessors();
  release_successors();
#pragma unroll
  for (int i = 0; i < INPUT_STAGES - 1; ++i) fetcher.fetch(args, i * SHARED.stage_bytes);
  expansion::EpilogueShared expansion_shared;
  EpilogueShared shared;
  expansion::epilogue_share(args, channel < P.channels ? channel : 0, expansion_shared);
  epilogue_share(args, channel < P.channels ? channel : 0, shared);

#ifdef ADD_RESULT
  Total total[2] = {};
#endif
  typedef typename WordOf<2 * P.output_bytes>::Type Results;
  const int first_y = band.top * P.stride_y - axis_of(args, 0).before;
  const int own_results = threadIdx.x % 4 * SHARED.output_pitch + threadIdx.x / 4 * sizeof(Results);
  Line columns[2] = {};
  int stage = 0, free_stage = (INPUT_STAGES - 1) * SHARED.stage_bytes, results = SHARED.outputs;
  bool has_results = false;
#pragma unroll 1
  for (int y = 0;; ++y) {
    async_wait<INPUT_STAGES - 2>();
    __syncthreads();
    if (has_results) {
      storer.store(args, results);
      results = 2 * SHARED.outputs + SHARED.row_bytes - results;
    }
    if (y == rows) break;
    fetcher.fetch(args, free_stage);
    free_stage = stage;
    stage = stage == (INPUT_STAGES - 1) * SHARED.stage_bytes ? 0 : stage + SHARED.stage_bytes;
    has_results = y >= P.taps_y - 1 && (y + 1 - P.taps_y) % P.stride_y == 0;
    if (!warp_is_live) continue;

    Line line = {};
    if ((u32)(first_y + y) < (u32)axis_of(args, 0).input)
      expand(args, strip, free_stage, weights, expansion_shared, line);
    if (!TALL) shift_in(line, columns);
    if (has_results && thread_is_live) {
#pragma unroll
      for (int x = 0; x < P.tile_x; ++x) {
        if (!has_output(args, strip, x)) break;
        f32 sums[2];
#pragma unroll
        for (int c = 0; c < 2; ++c) sums[c] = convolve(line, columns[c], weights.filters[c], x * P.stride_x, c);
        const auto packed = epilogue_finish(args, 0, channel, sums, {}, shared);
        shared_at<Results>(results + own_results + x * BLOCK_STRIPS * SHARED.output_pitch) = packed.words.at[0];
#ifdef ADD_RESULT
#pragma unroll
        for (int i = 0; i < 2; ++i) total[i] = ADD_RESULT(total[i], packed, i);
#endif
      }
    }
    if (TALL) shift_in(line, columns);
  }
#ifdef ADD_RESULT
  const i64 tile = ((i64)strip.image * args.bands + band.index) * strips_across(args) + strip.index;
  if (strip.live && channel < P.channels)
    *(Pack<f32, 2> *)(args.sums + tile * P.channels + channel) = {(f32)total[0], (f32)total[1]};
#endif
}
