// A depthwise convolution with the pointwise one after it (the projection), and perhaps the one before it (the
// expansion), as in an inverted residual block. The wide tensors between them never leave the multiprocessor.
//
// A block takes a tile of one image's outputs, and goes through the depthwise channels in chunks of a few planes of 32.
// For each chunk it
//   1. expands the span of pixels under the tile's windows, by mma.sync, into shared memory. Only the window of the
//      span that lies within the image is computed, and the padding round it stays zero. Neighbouring tiles repeat
//      each other's borders. Without an expansion, the span is copied in by cp.async;
//   2. convolves that in FP32, each thread a strip of outputs for a few channels, into shared memory again;
//   3. adds the chunk's share of the projection to sums that stay in registers.
// Each step rounds as the kernel that it replaces would. A line of the span holds its pixels in the order of their
// residues by the stride, so that neighbouring outputs read neighbouring slots. The host orders the weights so that a
// thread's fragment is one 16-byte load, and its results are neighbouring channels.
//
// Barriers: a round is step 3 of the chunk before and step 1, __syncthreads, step 2, and __syncthreads. The next
// round's weights, and span, are copied meanwhile into the other of two buffers, and awaited before the second barrier.
#include "mma.cuh"

constexpr SeparableTiling T = P.tiling;
constexpr SeparableShape SHAPE = separable_shape(P);
constexpr SeparableRound ROUND = separable_round(P);
constexpr SeparableShared SHARED = separable_shared(P);
constexpr int WARPS = T.threads / 32, CHUNK = T.planes * PLANE_CHANNELS, PIXELS = T.tile_y * T.tile_x;
static_assert(P.inputs % 8 == 0 && P.channels % 8 == 0, "pixels are whole vectors");
static_assert(T.tile_y % T.strip == 0 && PLANE_CHANNELS % P.width == 0, "threads share a tile evenly");
static_assert(SHAPE.output_rows >= PIXELS, "one block has all of a tile's sums");
static_assert(SHAPE.slots < 1 << 16, "a slot's number has 16 bits");

typedef Pack<u32, 4> Words;

template <class Type> DEVICE Type &shared_at(int offset) { return *(Type *)(dynamic_shared() + offset); }

// 16 bytes, or zeros.
DEVICE void copy_in(int offset, const void *from, bool wanted) {
#if __CUDA_ARCH__ >= 800
  async_copy<false>(shared_address(dynamic_shared()) + offset, from, wanted ? 16 : 0);
#else
  shared_at<Words>(offset) = wanted ? *(const Words *)from : Words{};
#endif
}

DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  async_commit();
  async_wait<0>();
#endif
  __syncthreads();
}

// Calls `visit(i)` for this thread's share of 0 to COUNT.
template <int COUNT, class Visit> DEVICE void share_out(Visit visit) {
#pragma unroll 4
  for (int first = 0; first < COUNT; first += T.threads)
    if (COUNT % T.threads == 0 || first + threadIdx.x < COUNT) visit(first + threadIdx.x);
}

struct Tile {
  int image, top, left; // of its outputs
  int span_y, span_x;   // where its span starts in the input
};

DEVICE Tile find_tile(const Arguments &args) {
  const Axis down = axis_of(args, 0), across = axis_of(args, 1);
  const u32 tiles_y = divide_up(down.output, T.tile_y), tiles_x = divide_up(across.output, T.tile_x);
  const u32 index = blockIdx.x;
  const int top = index / tiles_x % tiles_y * T.tile_y, left = index % tiles_x * T.tile_x;
  return {int(index / tiles_x / tiles_y), top, left, top * P.stride_y - down.before, left * P.stride_x - across.before};
}

DEVICE int slot_of(u32 y, u32 x) {
  return y * SHAPE.pitch + x % P.stride_x * (SHAPE.pitch / P.stride_x) + x / P.stride_x;
}

// (y, x) is within the span.
DEVICE bool is_in_image(const Arguments &args, Tile tile, int y, int x) {
  return (u32)(tile.span_y + y) < (u32)axis_of(args, 0).input && (u32)(tile.span_x + x) < (u32)axis_of(args, 1).input;
}

DEVICE const u16 *input_at(const Arguments &args, Tile tile, int y, int x, int channel) {
  return args.input + (i64)tile.image * args.image_step + (tile.span_y + y) * axis_of(args, 0).step +
         (tile.span_x + x) * axis_of(args, 1).step + channel;
}

// (y, x) is within the tile.
DEVICE bool has_output(const Arguments &args, Tile tile, int y, int x) {
  return !P.ragged || (tile.top + y < axis_of(args, 0).output && tile.left + x < axis_of(args, 1).output);
}

DEVICE int output_row(const Arguments &args, Tile tile, int y, int x) {
  return (tile.image * axis_of(args, 0).output + tile.top + y) * axis_of(args, 1).output + tile.left + x;
}

DEVICE bool has_channel(int channel) { return P.channels % CHUNK == 0 || channel < P.channels; }

// Where a round's weights are in shared memory.
DEVICE int weights_of(int round) { return SHARED.rounds + round % 2 * ROUND.bytes; }

template <int START, int END> DEVICE void fetch_weights(const Arguments &args, int round) {
  const u8 *from = args.weights + (i64)round * ROUND.bytes + START;
  share_out<(END - START) / 16>([&](int i) { copy_in(weights_of(round) + START + 16 * i, from + 16 * i, true); });
}

// ---- Step 1 ----

#if EXPANDS
// Where one of the window's pixels is in the span. False if it is outside that, or outside the image.
DEVICE bool locate_row(const Arguments &args, Tile tile, u32 row, int &y, int &x) {
  y = max(-tile.span_y, 0) + row / P.window_x;
  x = max(-tile.span_x, 0) + row % P.window_x;
  return y < SHAPE.span_y && x < SHAPE.span_x && is_in_image(args, tile, y, x);
}

DEVICE void prepare_span(const Arguments &args, Tile tile) {
  share_out<SHAPE.input_rows>([&](int row) {
    int y, x;
    shared_at<u16>(SHARED.slots + 2 * row) = locate_row(args, tile, row, y, x) ? slot_of(y, x) : SHAPE.slots;
  });
  if (!is_in_image(args, tile, 0, 0) || !is_in_image(args, tile, SHAPE.span_y - 1, SHAPE.span_x - 1))
    share_out<SHARED.span_bytes / 16>([&](int i) { shared_at<Words>(SHARED.spans + 16 * i) = {}; });
}

DEVICE void fetch_inputs(const Arguments &args, Tile tile) {
  constexpr int VECTORS = 2 * SHAPE.input_steps;
  share_out<SHAPE.input_rows * VECTORS>([&](u32 i) {
    int y, x;
    const bool wanted = i % VECTORS * 8 < P.inputs, inside = locate_row(args, tile, i / VECTORS, y, x);
    const int channel = wanted ? i % VECTORS * 8 : 0;
    // A row that is dropped repeats a real pixel, since zeros might make the epilogue report a fault.
    copy_in(SHARED.inputs + i % VECTORS * SHARED.input_pitch + i / VECTORS * 16,
            inside ? input_at(args, tile, y, x, channel) : args.input + channel, wanted);
  });
}

DEVICE void expand_rows(const Arguments &args, int chunk, int plane, int first_row) {
  const int lane = threadIdx.x % 32, within = plane * PLANE_CHANNELS + lane % 4 * 8, channel = chunk * CHUNK + within;
  const Pack<f32, 8> bias = shared_at<Pack<f32, 8>>(weights_of(chunk) + ROUND.floats + 4 * within);
  f32 sums[P.expanded_blocks][4][4];
#pragma unroll
  for (int i = 0; i < 16 * P.expanded_blocks; ++i) sums[i / 16][i / 4 % 4][i % 4] = bias.at[i / 4 % 4 * 2 + i % 2];
  const u32 rows =
      shared_address(dynamic_shared()) + SHARED.inputs + lane / 16 * SHARED.input_pitch + (first_row + lane % 16) * 16;
  const int fragments =
      weights_of(chunk) + ROUND.expansion + plane * SHAPE.input_steps * 2 * FRAGMENT_BYTES + 16 * lane;
#pragma unroll
  for (int step = 0; step < SHAPE.input_steps; ++step) {
    const Words b[] = {shared_at<Words>(fragments + 2 * step * FRAGMENT_BYTES),
                       shared_at<Words>(fragments + (2 * step + 1) * FRAGMENT_BYTES)};
#pragma unroll
    for (int m = 0; m < P.expanded_blocks; ++m) {
      u32 a[4];
      load_matrices<false>(a, rows + 2 * step * SHARED.input_pitch + m * 16 * 16);
#pragma unroll
      for (int n = 0; n < 4; ++n) MMA(sums[m][n], a, b[n / 2].at[n % 2 * 2], b[n / 2].at[n % 2 * 2 + 1]);
    }
  }
  if (!has_channel(channel)) return;
  expansion::EpilogueShared shared;
  expansion::epilogue_share(args, channel, shared);
#pragma unroll
  for (int r = 0; r < 2 * P.expanded_blocks; ++r) {
    f32 results[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) results[i] = sums[r / 2][i / 2][r % 2 * 2 + i % 2];
    const int slot = shared_at<u16>(SHARED.slots + 2 * (first_row + 8 * r + lane / 4));
    const Words packed = expansion::epilogue_finish(args, 0, channel, results, {}, shared).words;
    if (slot < SHAPE.slots)
      shared_at<Words>(SHARED.spans + (plane * SHAPE.slots + slot) * PIXEL_BYTES + lane % 4 * 16) = packed;
  }
}

DEVICE void expand(const Arguments &args, int chunk) {
  constexpr int ROWS = 16 * P.expanded_blocks, TASKS = T.planes * SHAPE.input_rows / ROWS;
#pragma unroll 1
  for (u32 task = threadIdx.x / 32; task < TASKS; task += WARPS)
    expand_rows(args, chunk, task % T.planes, task / T.planes * ROWS);
}

DEVICE int span_of(int) { return SHARED.spans; }
#else
DEVICE int span_of(int chunk) { return SHARED.spans + chunk % 2 * SHARED.span_bytes; }

DEVICE void fetch_span(const Arguments &args, Tile tile, int chunk) {
  constexpr int VECTORS = CHUNK / 8;
  share_out<SHAPE.span_y * SHAPE.span_x * VECTORS>([&](u32 i) {
    const u32 y = i / VECTORS / SHAPE.span_x, x = i / VECTORS % SHAPE.span_x, vector = i % VECTORS;
    const int channel = chunk * CHUNK + 8 * vector;
    const bool wanted = is_in_image(args, tile, y, x) && has_channel(channel);
    copy_in(span_of(chunk) + (vector / 4 * SHAPE.slots + slot_of(y, x)) * PIXEL_BYTES + vector % 4 * 16,
            wanted ? input_at(args, tile, y, x, channel) : args.input, wanted);
  });
}
#endif

// ---- Step 2 ----

typedef Pack<f32, P.width> Floats;
typedef Columns<u16, P.width> Halves;

DEVICE void convolve_strip(const Arguments &args, Tile tile, int chunk, int plane, int top, int x, int vector) {
  const int within = plane * PLANE_CHANNELS + vector * P.width, channel = chunk * CHUNK + within;
  const int floats = weights_of(chunk) + ROUND.floats + 4 * (CHUNK + within);
  const int from = span_of(chunk) + (plane * SHAPE.slots + top * P.stride_y * SHAPE.pitch + x) * PIXEL_BYTES +
                   vector * sizeof(Halves);
  const int to =
      SHARED.convolved + (plane * SHAPE.output_rows + top * T.tile_x + x) * PIXEL_BYTES + vector * sizeof(Halves);
  if (!has_channel(channel)) {
    for (int y = 0; y < T.strip; ++y) shared_at<Halves>(to + y * T.tile_x * PIXEL_BYTES) = {};
    return;
  }
  Floats weights[P.taps_y * P.taps_x], sums[T.strip];
#pragma unroll
  for (int tap = 0; tap < P.taps_y * P.taps_x; ++tap) weights[tap] = shared_at<Floats>(floats + 4 * CHUNK * (1 + tap));
#pragma unroll
  for (int y = 0; y < T.strip; ++y) sums[y] = shared_at<Floats>(floats);
#pragma unroll
  for (int i = 0; i < ((T.strip - 1) * P.stride_y + P.taps_y) * P.taps_x; ++i) {
    const int line = i / P.taps_x, tap_x = i % P.taps_x;
    const Halves loaded = shared_at<Halves>(from + slot_of(line, tap_x) * PIXEL_BYTES);
#pragma unroll
    for (int c = 0; c < P.width; ++c) {
      const f32 input = DECODE(loaded, c);
#pragma unroll
      for (int y = 0; y < T.strip; ++y)
        if (const int tap_y = line - y * P.stride_y; tap_y >= 0 && tap_y < P.taps_y)
          sums[y].at[c] += input * weights[tap_y * P.taps_x + tap_x].at[c];
    }
  }
  depthwise::EpilogueShared shared;
  depthwise::epilogue_share(args, channel, shared);
#pragma unroll
  for (int y = 0; y < T.strip; ++y) {
    if (!has_output(args, tile, top + y, x)) break;
    const auto packed =
        depthwise::epilogue_finish(args, output_row(args, tile, top + y, x), channel, sums[y].at, {}, shared);
    shared_at<decltype(packed.words)>(to + y * T.tile_x * PIXEL_BYTES) = packed.words;
  }
}

DEVICE void convolve(const Arguments &args, Tile tile, int chunk) {
  constexpr int VECTORS = PLANE_CHANNELS / P.width, STRIPS = T.tile_y / T.strip;
#pragma unroll 1
  for (u32 task = threadIdx.x; task < VECTORS * T.tile_x * STRIPS * T.planes; task += T.threads) {
    const u32 strip = task / VECTORS / T.tile_x;
    convolve_strip(args, tile, chunk, strip / STRIPS, strip % STRIPS * T.strip, task / VECTORS % T.tile_x,
                   task % VECTORS);
  }
}

// ---- Step 3 ----

// A thread has 4 neighbouring columns of each 16, in rows 8 apart. Rows past the tile's outputs hold anything.
struct Projection {
  f32 sums[P.warp_blocks][2 * P.warp_16s][4];
  int row, column; // the thread's first
  bool live;       // the warp has a share
};

DEVICE void start_projection(const Arguments &args, Projection &p) {
  const u32 warp = threadIdx.x / 32;
  p.row = warp % P.warps_down * P.warp_blocks * 16 + threadIdx.x % 32 / 4;
  p.column = warp / P.warps_down * P.warp_16s * 16 + threadIdx.x % 4 * 4;
  p.live = WARPS / P.warps_down * P.warp_16s == SHAPE.output_16s || p.column < 16 * SHAPE.output_16s;
#pragma unroll
  for (int n = 0; n < P.warp_16s; ++n) {
    const Pack<f32, 4> bias = p.live ? *(const Pack<f32, 4> *)(args.bias + p.column + 16 * n) : Pack<f32, 4>{};
#pragma unroll
    for (int i = 0; i < 8 * P.warp_blocks; ++i)
      p.sums[i / 8][2 * n + i / 4 % 2][i % 4] = bias.at[i / 4 % 2 * 2 + i % 2];
  }
}

DEVICE void project(int round, Projection &p) {
  if (!p.live) return;
  const int rows = SHARED.convolved + p.row * PIXEL_BYTES + threadIdx.x % 4 * 16;
  const int fragments =
      weights_of(round) + ROUND.projection + p.column / 16 * 2 * FRAGMENT_BYTES + threadIdx.x % 32 * 16;
#pragma unroll
  for (int plane = 0; plane < T.planes; ++plane) {
    Words a[2 * P.warp_blocks];
#pragma unroll
    for (int r = 0; r < 2 * P.warp_blocks; ++r)
      a[r] = shared_at<Words>(rows + (plane * SHAPE.output_rows + 8 * r) * PIXEL_BYTES);
#pragma unroll
    for (int n = 0; n < 2 * P.warp_16s; ++n) {
      const Words b = shared_at<Words>(fragments + (plane * 2 * SHAPE.output_16s + n) * FRAGMENT_BYTES);
#pragma unroll
      for (int i = 0; i < 2 * P.warp_blocks; ++i) {
        const int m = i % P.warp_blocks, k = i / P.warp_blocks * 2;
        const u32 operand[] = {a[2 * m].at[k], a[2 * m + 1].at[k], a[2 * m].at[k + 1], a[2 * m + 1].at[k + 1]};
        MMA(p.sums[m][n], operand, b.at[k], b.at[k + 1]);
      }
    }
  }
}

// The residual is on its way while the last chunk is projected.
DEVICE void finish_projection(const Arguments &args, Tile tile, Projection &p) {
  int rows[2 * P.warp_blocks];
  EpilogueLoaded loaded[P.warp_16s][2 * P.warp_blocks];
#pragma unroll
  for (int r = 0; r < 2 * P.warp_blocks; ++r) {
    const u32 pixel = p.row + 8 * r, y = pixel / T.tile_x, x = pixel % T.tile_x;
    rows[r] = pixel < PIXELS && has_output(args, tile, y, x) ? output_row(args, tile, y, x) : -1;
#pragma unroll
    for (int n = 0; n < P.warp_16s; ++n)
      if (rows[r] >= 0 && p.column + 16 * n < P.outputs) epilogue_load(args, rows[r], p.column + 16 * n, loaded[n][r]);
  }
  project(SHAPE.chunks, p);
  EpilogueShared shared;
#pragma unroll
  for (int n = 0; n < P.warp_16s; ++n) {
    if (p.column + 16 * n >= P.outputs) break;
    epilogue_share(args, p.column + 16 * n, shared);
#pragma unroll
    for (int r = 0; r < 2 * P.warp_blocks; ++r) {
      f32 results[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) results[i] = p.sums[r / 2][2 * n + i / 2][r % 2 * 2 + i % 2];
      if (rows[r] >= 0) epilogue_finish(args, rows[r], p.column + 16 * n, results, loaded[n][r], shared);
    }
  }
}

KERNEL(T.threads, P.occupancy) {
  const Tile tile = find_tile(args);
  fetch_weights<ROUND.expansion, ROUND.bytes>(args, 0);
  Projection projection;
  start_projection(args, projection);
#if EXPANDS
  prepare_span(args, tile);
#endif
  await_predecessors();
  release_successors();
#if EXPANDS
  fetch_inputs(args, tile);
#else
  fetch_span(args, tile, 0);
#endif
  await_copies();

#pragma unroll 1
  for (int chunk = 0; chunk < SHAPE.chunks; ++chunk) {
    fetch_weights<ROUND.projection, ROUND.expansion>(args, chunk + 1);
    if (chunk + 1 < SHAPE.chunks) fetch_weights<ROUND.expansion, ROUND.bytes>(args, chunk + 1);
    if (chunk) project(chunk, projection);
#if EXPANDS
    expand(args, chunk);
#else
    if (chunk + 1 < SHAPE.chunks) fetch_span(args, tile, chunk + 1);
#endif
    __syncthreads();
    convolve(args, tile, chunk);
    await_copies();
  }
  finish_projection(args, tile, projection);
}
