// Depthwise convolution, and convolution in groups of a few channels, over an image with its channels innermost.
//
// A thread computes `width` neighbouring columns of a tile of outputs. Those are a dilation apart, so that their
// windows overlap as they would without one, and each input is loaded once for all of them. The weights of a band of
// rows of taps are held in registers. For a pool that follows, the thread may also write the sum of its tile's results.
// Threads share nothing, so there are no barriers.

constexpr Blocking B = P.blocking;
static_assert(P.taps_y % B.band == 0 && (B.band == P.taps_y || B.tile_y == 1), "a band serves all rows of a tile");
static_assert(B.width % P.group_columns == 0 || P.group_columns % B.width == 0, "whole groups, or part of one");
static_assert(P.padded_columns % B.width == 0, "weights are loaded in whole vectors");

constexpr int INPUTS = (B.width > P.group_columns ? B.width / P.group_columns : 1) * P.group_channels;
constexpr int VECTORS = (P.columns + B.width - 1) / B.width;
constexpr int SPAN_Y = (B.tile_y - 1) * P.stride_y + B.band, SPAN_X = (B.tile_x - 1) * P.stride_x + P.taps_x;

typedef Pack<f32, B.width> Vector;
typedef Vector Sums[B.tile_y][B.tile_x];
typedef Vector Weights[B.band][P.taps_x][P.group_channels];

// Takes this axis's part out of `index`, and returns the first output of that tile.
DEVICE int first_output(Axis axis, int tile, u32 &index) {
  const u32 run = axis.dilation * tile, tiles = (axis.output + run - 1) / run * axis.dilation, own = index % tiles;
  index /= tiles;
  return own / axis.dilation * run + own % axis.dilation;
}

DEVICE void load_weights(const Arguments &args, int band, int column, Weights &weights) {
  const f32 *from = args.weights + band * P.taps_x * P.group_channels * P.padded_columns + column;
#pragma unroll
  for (int i = 0; i < B.band * P.taps_x * P.group_channels; ++i)
    weights[i / P.group_channels / P.taps_x][i / P.group_channels % P.taps_x][i % P.group_channels] =
        *(const Vector *)(from + i * P.padded_columns);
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
      sums[o / B.tile_x][o % B.tile_x].at[column] +=
          inputs[column / P.group_columns * P.group_channels + channel] * weights[tap_y][tap_x][channel].at[column];
    }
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
      Columns<Element, INPUTS> line[SPAN_X];
#pragma unroll
      for (int x = 0; x < SPAN_X; ++x) {
        line[x] = {};
        if (inside && (u32)(first_x + x * across.dilation) < (u32)across.input)
          load_columns<true, false>(line[x], corner + y * down.dilation * down.step + x * across.dilation * across.step,
                                    1, INPUTS);
      }
#pragma unroll
      for (int x = 0; x < SPAN_X; ++x) spread(line[x], y, x, weights, sums);
    }
  }

  Vector total = {};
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
      const auto packed = epilogue_finish(args, row + x * across.dilation, column, sums[y][x].at, loaded[x], shared);
#ifdef DECODE_RESULT
#pragma unroll
      for (int i = 0; i < B.width; ++i) total.at[i] += DECODE_RESULT(packed, i);
#endif
    }
  }
#ifdef DECODE_RESULT
  *(Vector *)(args.sums + (i64)tile * P.columns + column) = total;
#endif
}
