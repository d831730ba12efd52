// A pointwise convolution that widens a tensor (the expansion), and the depthwise convolution after it. The wide tensor
// exists only in registers, and is never rounded.
//
// The expansion's channels are the rows of a tensor-core product, and its pixels the columns. That leaves a thread with
// two neighbouring columns of every eight. The pixels are so ordered that those are a line of the span under one tile
// of outputs: the four threads of a row each have a tile of their own. A thread thus walks down its tile, holding the
// last few expanded lines, and convolves them without any exchange. Neighbouring tiles repeat each other's borders.
//
// A block has four tiles that start on the same line, of one image or of several, and copies their narrow inputs to
// shared memory once. Each of its warps then takes chunks of 16 channels, whose weights it holds in registers.
// For a pool that follows, a thread may also write the sum of its tile's results.
//
// Barriers: shared memory is written once and then only read. The lines come in two batches, so that the first few
// rows are computed while the rest are on their way, and a barrier of the block follows each.
#include "chunks.cuh"

constexpr ExpandedTiling T = P.tiling;
constexpr int THREADS = 32 * T.warps, PAIRS = (P.span_x + 1) / 2;
// The lines that an output shares with the one below it. After PERIOD outputs, they are in the same registers again.
constexpr int KEPT = P.taps_y - P.stride_y, PERIOD = !KEPT ? 1 : KEPT % P.stride_y ? KEPT : KEPT / P.stride_y;
constexpr int FIRST_ROWS = T.tile_y < 4 ? T.tile_y : (T.tile_y + 1) / 3, FIRST_LINES = FIRST_ROWS * P.stride_y + KEPT;
static_assert(P.inputs % 8 == 0 && P.channels % 2 == 0 && KEPT >= 0 && P.span_x <= 32, "");
static_assert(!T.wgmma || (T.warps % 4 == 0 && P.chunks % 4 == 0), "the warps of a warpgroup have equal work");

typedef Pack<f32, 2> Floats; // of a thread's channels
typedef Floats Line[P.span_x];
typedef f32 Products[4 * PAIRS];

struct Tile {
  int image, top, left; // of its outputs
  int span_y, span_x;   // where its span starts in the input
  int number;           // among the tiles of all images
  bool exists;
};

DEVICE Tile find_tile(const Arguments &args, int which) {
  const Axis down = axis_of(args, 0), across = axis_of(args, 1);
  const u32 tiles_y = (down.output + T.tile_y - 1) / T.tile_y, tiles_x = (across.output + T.tile_x - 1) / T.tile_x;
  const u32 place = (args.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x) / P.shares;
  const u32 index = place / tiles_y * EXPANDED_TILES + which;
  const int image = index / tiles_x, y = place % tiles_y, x = index % tiles_x;
  return {image,
          y * T.tile_y,
          x * T.tile_x,
          y * T.tile_y * P.stride_y - down.before,
          x * T.tile_x * P.stride_x - across.before,
          int((image * tiles_y + y) * tiles_x + x),
          image < args.images};
}

DEVICE bool has_line(const Arguments &args, int y) { return (u32)y < (u32)axis_of(args, 0).input; }
DEVICE bool has_column(const Arguments &args, Tile tile, int x) {
  return (u32)(tile.span_x + x) < (u32)axis_of(args, 1).input;
}

// A copy of no bytes still gets an address within the input.
DEVICE void copy_chunk_or_zeros(const Arguments &args, u8 *to, const u16 *place, bool wanted) {
  const Chunk *from = (const Chunk *)(wanted ? place : args.input);
#if __CUDA_ARCH__ >= 800
  async_copy<false>(shared_address(to), from, wanted ? 16 : 0);
#else
  *(Chunk *)to = load_chunk<false>(from, wanted ? 16 : 0);
#endif
}

// Each thread keeps to a few columns of the spans.
template <int START, int END> DEVICE void fetch_lines(const Arguments &args) {
  constexpr int VECTORS = 2 * P.steps, COLUMNS = 2 * PAIRS * EXPANDED_TILES * VECTORS;
  constexpr int LINES_AT_ONCE = THREADS > COLUMNS ? THREADS / COLUMNS : 1;
#pragma unroll 1
  for (u32 i = threadIdx.x; START < END && i < COLUMNS * LINES_AT_ONCE; i += THREADS) {
    const u32 vector = i % VECTORS, cell = i % COLUMNS / VECTORS, x = cell / (2 * EXPANDED_TILES) * 2 + cell % 2;
    const int first = LINES_AT_ONCE > 1 ? i / COLUMNS : 0;
    const Tile tile = find_tile(args, cell / 2 % EXPANDED_TILES);
    const bool wanted = tile.exists && 8 * vector < P.inputs && has_column(args, tile, x);
    const u16 *from = args.input + (i64)tile.image * args.image_step + (tile.span_y + first) * axis_of(args, 0).step +
                      (tile.span_x + (int)x) * axis_of(args, 1).step + 8 * vector;
    u8 *to = dynamic_shared() + vector * P.plane_bytes + first * P.line_bytes + 16 * cell;
#pragma unroll
    for (int y = START; y < END; y += LINES_AT_ONCE)
      if (y + LINES_AT_ONCE <= END || first + y < END)
        copy_chunk_or_zeros(args, to + y * P.line_bytes, from + y * axis_of(args, 0).step,
                            wanted && has_line(args, tile.span_y + first + y));
  }
#if __CUDA_ARCH__ >= 800
  async_commit();
#endif
}

template <int PENDING> DEVICE void await_lines() {
#if __CUDA_ARCH__ >= 800
  async_wait<PENDING>();
#endif
#ifndef MMA
  fence_async_proxy();
#endif
  __syncthreads();
}

struct Weights {
  Chunk fragments[P.steps];
  Pack<f32, 4> expansion_bias; // as a product starts from it: each twice
  Floats bias, taps[P.taps_y][P.taps_x];
};

DEVICE void load_weights(const Arguments &args, int chunk, Weights &w) {
  const u8 *from = args.weights + (i64)chunk * expanded_chunk_bytes(P);
#pragma unroll
  for (int step = 0; step < P.steps; ++step) w.fragments[step] = ((const Chunk *)from)[32 * step + threadIdx.x % 32];
  from += expanded_fragment_bytes(P);
  w.expansion_bias = ((const Pack<f32, 4> *)from)[threadIdx.x % 32 / 4];
  const Floats *floats = (const Floats *)from + 16 + threadIdx.x % 32 / 4;
  w.bias = floats[0];
#pragma unroll
  for (int i = 0; i < P.taps_y * P.taps_x; ++i) w.taps[i / P.taps_x][i % P.taps_x] = floats[8 * (1 + i)];
}

// ---- Expanding a line ----

// What a thread needs for each line of its tile.
struct Place {
  u32 operands; // the address that it gives for the first line's
  u32 columns;  // a bit for each column of the span that lies within the image
  int span_y, row, rows;
};

// The assembler cannot see through a shuffle. Otherwise it would work these out again for each line.
template <class Word> DEVICE Word held(Word x) { return __shfl_sync(~0u, x, threadIdx.x % 32); }

DEVICE Place find_place(const Arguments &args, Tile tile) {
  const Axis down = axis_of(args, 0), across = axis_of(args, 1);
  const u32 lane = threadIdx.x % 32, base = shared_address(dynamic_shared());
  u32 columns = 0;
#pragma unroll
  for (int x = 0; x < P.span_x; ++x)
    if (x < P.first_sure || x >= P.end_sure) columns |= (u32)has_column(args, tile, x) << x;
  return {T.wgmma ? base : held(base + lane / 8 % 2 * P.plane_bytes + lane / 16 * EXPANDED_PAIR_BYTES + lane % 8 * 16),
          held(columns), tile.span_y, held((tile.image * down.output + tile.top) * across.output + tile.left),
          min(T.tile_y, down.output - tile.top)};
}

DEVICE void start_from_bias(const Weights &w, Products &products) {
#pragma unroll
  for (int i = 0; i < 4 * PAIRS; ++i) products[i] = w.expansion_bias.at[i % 4];
}

#ifdef MMA
DEVICE void start_products(Place, const Weights &, int, Products &) {}
DEVICE void await_products(Products &) {}

// One ldmatrix brings a step's inputs for two pairs.
DEVICE void multiply_now(Place place, const Weights &w, int y, Products &products) {
  const u32 line = place.operands + y * P.line_bytes;
  start_from_bias(w, products);
#pragma unroll
  for (int i = 0; i < P.steps * ((PAIRS + 1) / 2); ++i) {
    const int step = i / ((PAIRS + 1) / 2), first = i % ((PAIRS + 1) / 2) * 2;
    u32 b[4];
    load_matrices<false>(b, line + 2 * step * P.plane_bytes + first * EXPANDED_PAIR_BYTES);
#pragma unroll
    for (int pair = first; pair < first + 2; ++pair) {
      if (pair == PAIRS) break;
      f32 sums[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[e] = products[4 * pair + e];
      MMA(sums, w.fragments[step].at, b[pair % 2 * 2], b[pair % 2 * 2 + 1]);
#pragma unroll
      for (int e = 0; e < 4; ++e) products[4 * pair + e] = sums[e];
    }
  }
}
#else
DEVICE void start_products(Place place, const Weights &w, int y, Products &products) {
  const u64 b = plain_tile(place.operands + y * P.line_bytes, P.plane_bytes, EXPANDED_PAIR_BYTES);
  start_from_bias(w, products);
  pin_all(products);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < P.steps; ++step) mma(products, w.fragments[step].at, b + 2 * step * P.plane_bytes / 16, 1);
  wgmma_commit();
}

DEVICE void await_products(Products &products) {
  wgmma_wait<0>();
  pin_all(products);
}

DEVICE void multiply_now(Place, const Weights &, int, Products &) {}
#endif

// Follows start_products. The depthwise convolution's padding is zeros, and not the expansion of zeros.
DEVICE void finish_line(const Arguments &args, Place place, const Weights &w, const expansion::EpilogueShared &shared,
                        int y, Products &products, Line &line) {
  await_products(products);
  if (!has_line(args, place.span_y + y)) {
    __syncwarp(); // keeps the zeros out of the usual path
#pragma unroll
    for (int x = 0; x < P.span_x; ++x) line[x] = {};
    return;
  }
  multiply_now(place, w, y, products);
#pragma unroll
  for (int x = 0; x < P.span_x; ++x) {
    const f32 sums[] = {products[x / 2 * 4 + x % 2], products[x / 2 * 4 + x % 2 + 2]};
    const auto expanded = expansion::epilogue_finish(args, 0, 0, sums, {}, shared);
    const bool inside = (x >= P.first_sure && x < P.end_sure) || place.columns >> x & 1;
#pragma unroll
    for (int c = 0; c < 2; ++c) line[x].at[c] = inside ? column_at(expanded, c) : 0.f;
  }
}

// ---- Convolving ----

DEVICE void add_line(const Line &line, const Floats (&taps)[P.taps_x], Floats (&sums)[T.tile_x]) {
#pragma unroll
  for (int x = 0; x < T.tile_x; ++x)
#pragma unroll
    for (int i = 0; i < P.taps_x * 2; ++i)
      sums[x].at[i % 2] += line[x * P.stride_x + i / 2].at[i % 2] * taps[i / 2].at[i % 2];
}

DEVICE void convolve_chunk(const Arguments &args, Tile tile, Place place, int chunk, const Weights &w, bool is_first) {
  const Axis across = axis_of(args, 1);
  const int channel = held(tile.exists ? int(EXPANDED_CHUNK * chunk + threadIdx.x % 32 / 4 * 2) : P.channels);
  const bool stores = channel < P.channels;
  expansion::EpilogueShared expansion_shared;
  expansion::epilogue_share(args, stores ? channel : 0, expansion_shared);
  EpilogueShared shared;
  epilogue_share(args, stores ? channel : 0, shared);
#ifdef ADD_RESULT
  Total total[2] = {};
#endif

  Line lines[P.taps_y];
  Products products;
#pragma unroll
  for (int y = 0; y < KEPT; ++y) {
    start_products(place, w, y, products);
    finish_line(args, place, w, expansion_shared, y, products, lines[y]);
  }
  const auto convolve_row = [&](int y) {
    Floats sums[T.tile_x];
#pragma unroll
    for (int x = 0; x < T.tile_x; ++x) sums[x] = w.bias;
    start_products(place, w, y * P.stride_y + KEPT, products);
#pragma unroll
    for (int tap = 0; tap < P.taps_y; ++tap) {
      if (tap >= KEPT) finish_line(args, place, w, expansion_shared, y * P.stride_y + tap, products, lines[tap]);
      if (tap >= KEPT && tap + 1 < P.taps_y) start_products(place, w, y * P.stride_y + tap + 1, products);
      add_line(lines[tap], w.taps[tap], sums);
    }
#pragma unroll
    for (int i = 0; i < KEPT * P.span_x; ++i)
      lines[i / P.span_x][i % P.span_x] = lines[i / P.span_x + P.stride_y][i % P.span_x];
    const int row = place.row + y * across.output;
#pragma unroll
    for (int x = 0; x < T.tile_x; ++x) {
      if (!stores || (P.ragged && tile.left + x >= across.output)) break;
      const auto packed = epilogue_finish(args, row + x, channel, sums[x].at, {}, shared);
#ifdef ADD_RESULT
#pragma unroll
      for (int i = 0; i < 2; ++i) total[i] = ADD_RESULT(total[i], packed, i);
#endif
    }
  };
#pragma unroll 1
  for (int y = 0;; y += PERIOD) {
#pragma unroll
    for (int i = 0; i < PERIOD; ++i) {
      if (FIRST_ROWS < T.tile_y && i == FIRST_ROWS % PERIOD && is_first && y + i == FIRST_ROWS) await_lines<0>();
      convolve_row(y + i);
      if (y + i + 1 == place.rows) goto done;
    }
  }
done:;
#ifdef ADD_RESULT
  if (stores) *(Floats *)(args.sums + (i64)tile.number * P.channels + channel) = {(f32)total[0], (f32)total[1]};
#endif
}

KERNEL(THREADS, P.occupancy) {
  const int first = blockIdx.x % P.shares * (T.rounds * T.warps) + __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Tile tile = find_tile(args, threadIdx.x % EXPANDED_TILES);
  const Place place = find_place(args, tile);
  Weights weights;
  load_weights(args, min(first, P.chunks - 1), weights);
  await_predecessors();
  release_successors();
  fetch_lines<0, FIRST_LINES>(args);
  if (place.rows > FIRST_ROWS) {
    fetch_lines<FIRST_LINES, P.span_y>(args);
    await_lines<1>();
  } else {
    await_lines<0>();
  }
  prefetch_next_weights<THREADS>(args);
#pragma unroll 1
  for (int round = 0; round < T.rounds; ++round) {
    const int chunk = first + round * T.warps;
    // A warp without a chunk goes through one round all the same, for its barrier.
    if (round && chunk >= P.chunks) break;
    if (round) load_weights(args, chunk, weights);
    convolve_chunk(args, tile, place, chunk, weights, round == 0);
  }
}
