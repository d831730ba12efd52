// Depthwise convolution, and convolution in groups of a few channels, over an image with its channels innermost.
//
// A thread computes WIDTH neighbouring columns of TILE_Y x TILE_X outputs. Those are a dilation apart, so that their
// windows overlap as they would without one, and each input is loaded once for all of them. The weights of BAND rows of
// taps are held in registers.

constexpr int INPUTS = (WIDTH > GROUP_COLUMNS ? WIDTH / GROUP_COLUMNS : 1) * GROUP_CHANNELS;
constexpr int VECTORS = (COLUMNS + WIDTH - 1) / WIDTH;
constexpr int SPAN_Y = (TILE_Y - 1) * STRIDE_Y + BAND, SPAN_X = (TILE_X - 1) * STRIDE_X + TAPS_X;

typedef Pack<f32, WIDTH> Vector;
typedef Vector Sums[TILE_Y][TILE_X];
typedef Vector Weights[BAND][TAPS_X][GROUP_CHANNELS];

// Takes this axis's part out of `index`, and returns the first output of that tile.
DEVICE int first_output(Axis axis, int tile, u32 &index) {
  const u32 run = axis.dilation * tile, tiles = (axis.output + run - 1) / run * axis.dilation, own = index % tiles;
  index /= tiles;
  return own / axis.dilation * run + own % axis.dilation;
}

DEVICE void load_weights(const Arguments &args, int band, int column, Weights &weights) {
  const f32 *from = args.weights + band * TAPS_X * GROUP_CHANNELS * PADDED_COLUMNS + column;
#pragma unroll
  for (int i = 0; i < BAND * TAPS_X * GROUP_CHANNELS; ++i)
    weights[i / GROUP_CHANNELS / TAPS_X][i / GROUP_CHANNELS % TAPS_X][i % GROUP_CHANNELS] =
        *(const Vector *)(from + i * PADDED_COLUMNS);
}

// Adds the input at (y, x) of the span to each sum whose window holds it.
DEVICE void spread(const Columns<Element, INPUTS> &loaded, int y, int x, const Weights &weights, Sums &sums) {
  f32 inputs[INPUTS];
#pragma unroll
  for (int i = 0; i < INPUTS; ++i) inputs[i] = DECODE(loaded, i);
#pragma unroll
  for (int o = 0; o < TILE_Y * TILE_X; ++o) {
    const int tap_y = y - o / TILE_X * STRIDE_Y, tap_x = x - o % TILE_X * STRIDE_X;
    if (tap_y < 0 || tap_y >= BAND || tap_x < 0 || tap_x >= TAPS_X) continue;
#pragma unroll
    for (int i = 0; i < WIDTH * GROUP_CHANNELS; ++i) {
      const int column = i % WIDTH, channel = i / WIDTH;
      sums[o / TILE_X][o % TILE_X].at[column] +=
          inputs[column / GROUP_COLUMNS * GROUP_CHANNELS + channel] * weights[tap_y][tap_x][channel].at[column];
    }
  }
}

KERNEL(THREADS, OCCUPANCY) {
  const Axis down = axis_of(args, 0), across = axis_of(args, 1);
  u32 index = blockIdx.x * THREADS + threadIdx.x;
  const int column = index % VECTORS * WIDTH;
  index /= VECTORS;
  const int left = first_output(across, TILE_X, index), top = first_output(down, TILE_Y, index), image = index;

  Weights weights;
  load_weights(args, 0, column, weights);
  const Vector bias = HAS_BIAS ? *(const Vector *)(args.bias + column) : Vector{};
  Sums sums;
#pragma unroll
  for (int o = 0; o < TILE_Y * TILE_X; ++o) sums[o / TILE_X][o % TILE_X] = bias;
  await_predecessors();
  if (EARLY) release_successors();
  if (image >= args.images) return;

  const int first_x = left * STRIDE_X - across.before;
  const Element *pixels =
      args.input + (i64)image * args.image_step + first_x * across.step + column / GROUP_COLUMNS * GROUP_CHANNELS;
#pragma unroll 1
  for (int band = 0; band < TAPS_Y; band += BAND) {
    if (band) load_weights(args, band, column, weights);
    const int first_y = top * STRIDE_Y - down.before + band * down.dilation;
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

  EpilogueShared shared;
  epilogue_share(args, column, shared);
#pragma unroll
  for (int y = 0; y < TILE_Y; ++y) {
    if (top + y * down.dilation >= down.output) break;
    const int row = (image * down.output + top + y * down.dilation) * across.output + left;
    EpilogueLoaded loaded[TILE_X];
#pragma unroll
    for (int x = 0; x < TILE_X; ++x)
      if (left + x * across.dilation < across.output) epilogue_load(args, row + x * across.dilation, column, loaded[x]);
#pragma unroll
    for (int x = 0; x < TILE_X; ++x)
      if (left + x * across.dilation < across.output)
        epilogue_finish(args, row + x * across.dilation, column, sums[y][x].at, loaded[x], shared);
  }
}
