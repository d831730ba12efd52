// Depthwise convolution, and convolution in groups of a few channels, over an image with its channels innermost.
//
// A thread computes `width` neighbouring columns of a tile of outputs. Those are a dilation apart, so that their
// windows overlap as they would without one, and each input is loaded once for all of them. The weights of a band of
// rows of taps are held in registers. For a pool that follows, the thread may also write the sum of its tile's results.
// Threads share nothing, so there are no barriers.
//
// 8-bit integers in groups of one channel are `dotted`: the bytes that four neighbouring taps meet are gathered into a
// word, which one instruction multiplies by a word of weights. Everything else is multiplied in float32.

constexpr Blocking B = P.blocking;
static_assert(P.taps_y % B.band == 0 && (B.band == P.taps_y || B.tile_y == 1), "a band serves all rows of a tile");
static_assert(B.width % P.group_columns == 0 || P.group_columns % B.width == 0, "whole groups, or part of one");
static_assert(P.padded_columns % B.width == 0, "weights are loaded in whole vectors");
static_assert(!P.dotted || (B.width % 4 == 0 && !P.has_bias), "the weights say where a channel lies in its word");

constexpr int INPUTS = (B.width > P.group_columns ? B.width / P.group_columns : 1) * P.group_channels;
constexpr int VECTORS = (P.columns + B.width - 1) / B.width;
constexpr int SPAN_Y = (B.tile_y - 1) * P.stride_y + B.band, SPAN_X = (B.tile_x - 1) * P.stride_x + P.taps_x;

constexpr int ROW_WEIGHTS = P.dotted ? (P.taps_x + 3) / 4 : P.taps_x * P.group_channels;

typedef Pack<Number, B.width> Vector;
typedef Vector Sums[B.tile_y][B.tile_x];
typedef Vector Weights[B.band][ROW_WEIGHTS];
typedef Columns<Element, INPUTS> Line[SPAN_X];

// Takes this axis's part out of `index`, and returns the first output of that tile.
DEVICE int first_output(Axis axis, int tile, u32 &index) {
  const u32 run = axis.dilation * tile, tiles = (axis.output + run - 1) / run * axis.dilation, own = index % tiles;
  index /= tiles;
  return own / axis.dilation * run + own % axis.dilation;
}

DEVICE void load_weights(const Arguments &args, int band, int column, Weights &weights) {
  const Number *from = args.weights + band * ROW_WEIGHTS * P.padded_columns + column;
#pragma unroll
  for (int i = 0; i < B.band * ROW_WEIGHTS; ++i)
    weights[i / ROW_WEIGHTS][i % ROW_WEIGHTS] = *(const Vector *)(from + i * P.padded_columns);
}

// Adds the input at (y, x) of the span to each sum whose window holds it.
DEVICE void spread(const Columns<Element, INPUTS> &loaded, int y, int x, const Weights &weights, Sums &sums) {
  f32 inputs[INPUTS];
#pragma unroll
  for (int i = 0; i < INPUTS; ++i) inputs[i] = DECODE(loaded, i);
#pragma unroll
  for (int o = 0; o < B.tile_y * B.tile_x; ++o) {
    const int tap_y = y - o / B.tile_x * P.stride_y, tap_x = x - o % B.tile_x * P.stride_x;
    if (tap_y < 0 || tap_y >= B.band || tap_x < 0 || tap_x >= P.taps_x) continue;
#pragma unroll
    for (int i = 0; i < B.width * P.group_channels; ++i) {
      const int column = i % B.width, channel = i / B.width;
      sums[o / B.tile_x][o % B.tile_x].at[column] += inputs[column / P.group_columns * P.group_channels + channel] *
                                                     weights[tap_y][tap_x * P.group_channels + channel].at[column];
    }
  }
}

// A channel's bytes in up to four pixels from `x` on. Those of one or two pixels stay beside other channels', where
// tap_byte() says, and meet zeros in the weights. Neighbouring windows and channels share the pairs.
DEVICE u32 gather_taps(const Line &line, int x, int taps, int channel) {
  const int byte = channel % 4, half = channel % 2 * 2;
  const auto word = [&](int tap) -> u32 { return line[x + tap].words.at[channel / 4]; };
  const auto pair = [&](int tap) { return __byte_perm(word(tap), word(tap + 1), byte < 2 ? 0x5140 : 0x7362); };
  if (taps <= 2) return taps == 1 ? word(0) : pair(0);
  if (taps == 3) return __byte_perm(pair(0), word(2), 0x0410 + 0x11 * half + 0x100 * byte);
  return __byte_perm(pair(0), pair(2), 0x5410 + 0x1111 * half);
}

// Adds line y of the span to each sum whose window holds it.
DEVICE void add_line(const Line &line, int y, const Weights &weights, Sums &sums) {
  if constexpr (P.dotted) {
#pragma unroll
    for (int i = 0; i < B.tile_x * ROW_WEIGHTS * B.width; ++i) {
      const int x = i / B.width / ROW_WEIGHTS, four = i / B.width % ROW_WEIGHTS, channel = i % B.width;
      const u32 bytes = gather_taps(line, x * P.stride_x + 4 * four, P.taps_x - 4 * four, channel);
#pragma unroll
      for (int o = 0; o < B.tile_y; ++o)
        if (const int tap_y = y - o * P.stride_y; tap_y >= 0 && tap_y < B.band)
          sums[o][x].at[channel] = dot_bytes<Element>(bytes, weights[tap_y][four].at[channel], sums[o][x].at[channel]);
    }
  } else {
#pragma unroll
    for (int x = 0; x < SPAN_X; ++x) spread(line[x], y, x, weights, sums);
  }
}

KERNEL(P.threads, P.occupancy) {
  const Axis down = axis_of(args, 0), across = axis_of(args, 1);
  u32 index = blockIdx.x * P.threads + threadIdx.x;
  const int column = index % VECTORS * B.width;
  index /= VECTORS;
  const u32 tile = index;
  const int left = first_output(across, B.tile_x, index), top = first_output(down, B.tile_y, index), image = index;

  Weights weights;
  load_weights(args, 0, column, weights);
  const Vector bias = P.has_bias ? *(const Vector *)(args.bias + column) : Vector{};
  Sums sums;
#pragma unroll
  for (int o = 0; o < B.tile_y * B.tile_x; ++o) sums[o / B.tile_x][o % B.tile_x] = bias;
  await_predecessors();
  if (B.early) release_successors();
  if (image >= args.images) return;

  const int first_x = left * P.stride_x - across.before;
  const Element *pixels =
      args.input + (i64)image * args.image_step + first_x * across.step + column / P.group_columns * P.group_channels;
#pragma unroll 1
  for (int band = 0; band < P.taps_y; band += B.band) {
    if (band) load_weights(args, band, column, weights);
    const int first_y = top * P.stride_y - down.before + band * down.dilation;
    const Element *corner = pixels + first_y * down.step;
#pragma unroll
    for (int y = 0; y < SPAN_Y; ++y) {
      const bool inside = (u32)(first_y + y * down.dilation) < (u32)down.input;
      Line line;
#pragma unroll
      for (int x = 0; x < SPAN_X; ++x) {
        line[x] = {};
        if (inside && (u32)(first_x + x * across.dilation) < (u32)across.input)
          load_columns<true, false>(line[x], corner + y * down.dilation * down.step + x * across.dilation * across.step,
                                    1, INPUTS);
      }
      add_line(line, y, weights, sums);
    }
  }

#ifdef ADD_RESULT
  Total total[B.width] = {};
#endif
  EpilogueShared shared;
  epilogue_share(args, column, shared);
#pragma unroll
  for (int y = 0; y < B.tile_y; ++y) {
    if (top + y * down.dilation >= down.output) break;
    const int row = (image * down.output + top + y * down.dilation) * across.output + left;
    EpilogueLoaded loaded[B.tile_x];
#pragma unroll
    for (int x = 0; x < B.tile_x; ++x)
      if (left + x * across.dilation < across.output) epilogue_load(args, row + x * across.dilation, column, loaded[x]);
#pragma unroll
    for (int x = 0; x < B.tile_x; ++x) {
      if (left + x * across.dilation >= across.output) continue;
      f32 results[B.width];
#pragma unroll
      for (int i = 0; i < B.width; ++i) results[i] = sums[y][x].at[i];
      const auto packed = epilogue_finish(args, row + x * across.dilation, column, results, loaded[x], shared);
#ifdef ADD_RESULT
#pragma unroll
      for (int i = 0; i < B.width; ++i) total[i] = ADD_RESULT(total[i], packed, i);
#endif
    }
  }
#ifdef ADD_RESULT
  Pack<f32, B.width> floats;
#pragma unroll
  for (int i = 0; i < B.width; ++i) floats.at[i] = total[i];
  *(Pack<f32, B.width> *)(args.sums + (i64)tile * P.columns + column) = floats;
#endif
}
