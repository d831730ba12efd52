// A pointwise convolution in FP16 whose input is stored in 8 bits and multiplied by a gate for each channel of each
// image, as after a squeeze-and-excite block.
//
// A block takes a tile of one image's pixels and a slice of the columns, and goes through the channels in chunks of a
// few steps of 16. The codes are decoded in registers, on their way to mma.sync, two at a time: a byte is planted in
// the mantissa of a float16, one instruction removes that and the channel's zero point exactly, and another applies the
// gate. The channels' scales are in the weights. The host orders those so that a thread's channels are neighbours in
// both operands, and its results are neighbouring columns.
//
// Barriers: one __syncthreads for each chunk. It publishes the stage that cp.async has filled, and frees the one
// before.
#include "chunks.cuh"

constexpr GatedTiling T = P.tiling;
constexpr GatedStage STAGE = gated_stage(T);
constexpr int THREADS = 32 * T.warps_down * T.warps_across, CHUNK = T.steps * STEP_CHANNELS;
constexpr int ROWS = T.warps_down * WARP_ROWS, COLUMNS = T.warps_across * T.warp_16s * 16;
constexpr int OWN_ROWS = WARP_ROWS / 8;
static_assert(P.channels % 8 == 0, "gates come in vectors");
static_assert(P.stages > 1 || P.chunks == 1, "");

typedef Pack<u32, 2> Halves; // of a thread's four channels in a step
typedef f32 Sums[WARP_ROWS / 16][2 * T.warp_16s][4];

template <class Type> DEVICE Type &shared_at(int offset) { return *(Type *)(dynamic_shared() + offset); }

struct Tile {
  int image, first, rows; // its pixels
  int slice;
};

DEVICE Tile find_tile(const Arguments &args) {
  const u32 tiles = (args.pixels + ROWS - 1) / ROWS;
  const u32 index = (args.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x) / P.slices;
  const int first = index % tiles * ROWS;
  return {int(index / tiles), first, min((int)args.pixels - first, ROWS), int(blockIdx.x % P.slices)};
}

// ---- Fetching ----

DEVICE u32 stage_of(int chunk) { return chunk % (u32)P.stages * STAGE.bytes; }

// Calls `visit(i)` for this thread's share of 0 to COUNT.
template <int COUNT, class Visit> DEVICE void share_out(Visit visit) {
#pragma unroll
  for (int first = 0; first < COUNT; first += THREADS)
    if (first + THREADS <= COUNT || first + threadIdx.x < COUNT) visit(first + threadIdx.x);
}

DEVICE void fetch_weights(const Arguments &args, Tile tile, int chunk) {
  const u8 *from = args.weights + (i64)(tile.slice * P.chunks + chunk) * STAGE.gates;
  const u32 to = shared_address(dynamic_shared()) + stage_of(chunk);
  share_out<STAGE.gates / 16>([&](u32 i) { async_copy<P.chunks == 1>(to + 16 * i, from + 16 * i, 16); });
}

// Channels past the last become zeros.
template <class Type> DEVICE void copy_channels(u32 to, const Type *row, int channel) {
  const int bytes = P.channels % CHUNK ? min(max((P.channels - channel) * (int)sizeof(Type), 0), 16) : 16;
  async_copy<false>(to, row + (bytes ? channel : 0), bytes);
}

// Pixels past the last are not fetched, and their results are dropped.
DEVICE void fetch_inputs(const Arguments &args, Tile tile, int chunk) {
  const u32 to = shared_address(dynamic_shared()) + stage_of(chunk);
  share_out<CHUNK / 8>([&](u32 i) {
    copy_channels(to + STAGE.gates + 16 * i, args.gates + (i64)tile.image * args.gate_step, chunk * CHUNK + 8 * i);
  });
  const Code *pixels = args.input + (i64)tile.image * args.image_step + (i64)tile.first * args.pixel_step;
  share_out<ROWS * T.steps>([&](u32 i) {
    const int row = i / T.steps, within = i % T.steps * STEP_CHANNELS;
    if (row < tile.rows)
      copy_channels(to + STAGE.pixels + row * STAGE.pitch + within, pixels + (i64)row * args.pixel_step,
                    chunk * CHUNK + within);
  });
}

// ---- Multiplying ----

// Two of a word's four codes.
DEVICE u32 decode(u32 codes, int half, u32 offsets, u32 gates) {
  constexpr u32 SMALLER = 0x00010001u * ((15 - DECODING_SHIFT) << 10);
  if constexpr (!INTEGER_CODES) return mul_f16x2(mul_f16x2(widen_e4m3fn(codes >> 16 * half), SMALLER), gates);
  const u32 planted = __byte_perm(Code(-1) < 0 ? codes ^ 0x80808080u : codes, 0x64646464, half ? 0x4342 : 0x4140);
  return mul_f16x2(fma_f16x2(planted, SMALLER, offsets), gates);
}

DEVICE void multiply(int stage, int first_row, int first_group, Sums &sums) {
  const u32 lane = threadIdx.x % 32;
  const u32 pixels = shared_address(dynamic_shared()) + stage + STAGE.pixels + (first_row + lane) * STAGE.pitch;
  const int fragments = stage + STAGE.fragments + first_group * GROUP_BYTES + 16 * lane;
#pragma unroll
  for (int step = 0; step < T.steps; ++step) {
    const int channels = stage + 2 * (step * STEP_CHANNELS + lane % 4 * 4);
    const Halves gates = shared_at<Halves>(channels + STAGE.gates);
    const Halves offsets = INTEGER_CODES ? shared_at<Halves>(channels + STAGE.offsets) : Halves{};
    u32 codes[4], a[2][4];
    load_matrices<false>(codes, pixels + step * STEP_CHANNELS);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      a[i / 4][i % 4] = decode(codes[i / 4 * 2 + i % 2], i / 2 % 2, offsets.at[i / 2 % 2], gates.at[i / 2 % 2]);
#pragma unroll
    for (int n = 0; n < T.warp_16s; ++n) {
      const Chunk b = shared_at<Chunk>(fragments + (step * T.warps_across * T.warp_16s + n) * GROUP_BYTES);
#pragma unroll
      for (int i = 0; i < 4; ++i) mma_f16(sums[i / 2][2 * n + i % 2], a[i / 2], b.at[i % 2 * 2], b.at[i % 2 * 2 + 1]);
    }
  }
}

// ---- Finishing ----

// A thread has 4 neighbouring columns of each 16, in rows 8 apart. What it loads for those past the edges is dropped,
// since a load under a condition would be waited for before the next one starts.
struct Ending {
  int row, rows; // its first among all images', and how many from there on are the tile's
  int column;
  EpilogueLoaded loaded[T.warp_16s][OWN_ROWS];

  __device__ __forceinline__ bool has_column(int n) const {
    return P.columns % COLUMNS == 0 || column + 16 * n < P.columns;
  }
  __device__ __forceinline__ int safe_column(int n) const { return has_column(n) ? column + 16 * n : 0; }
};

struct ColumnConstants {
  Pack<f32, 4> unit, bias;
  EpilogueShared shared;
};

DEVICE void load_constants(const Arguments &args, int column, ColumnConstants &constants) {
  constants.unit = *(const Pack<f32, 4> *)(args.units + column);
  constants.bias = *(const Pack<f32, 4> *)(args.bias + column);
  epilogue_share(args, column, constants.shared);
}

DEVICE void start_ending(const Arguments &args, Tile tile, int first_row, int first_group, Ending &e) {
  const int own_row = first_row + threadIdx.x % 32 / 4;
  e.row = tile.image * args.pixels + tile.first + own_row;
  e.rows = tile.rows - own_row;
  e.column = tile.slice * COLUMNS + first_group * 16 + threadIdx.x % 4 * 4;
#pragma unroll
  for (int i = 0; i < T.warp_16s * OWN_ROWS; ++i) {
    const int n = i % T.warp_16s, r = i / T.warp_16s;
    epilogue_load(args, e.row + min(8 * r, e.rows - 1), e.safe_column(n), e.loaded[n][r]);
  }
}

// The next columns' constants are on their way while these are finished.
DEVICE void finish(const Arguments &args, const Ending &e, const Sums &sums, ColumnConstants &even) {
  ColumnConstants odd; // NVRTC cannot link the destructor of an array of these
#pragma unroll
  for (int n = 0; n < T.warp_16s; ++n) {
    if (n + 1 < T.warp_16s) load_constants(args, e.safe_column(n + 1), n % 2 ? even : odd);
    const ColumnConstants &own = n % 2 ? odd : even;
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      f32 results[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        results[i] = sums[r / 2][2 * n + i / 2][r % 2 * 2 + i % 2] * own.unit.at[i] + own.bias.at[i];
      if (8 * r < e.rows && e.has_column(n))
        epilogue_finish(args, e.row + 8 * r, e.column + 16 * n, results, e.loaded[n][r], own.shared);
    }
  }
}

KERNEL(THREADS, P.occupancy) {
  const Tile tile = find_tile(args);
  const u32 warp = threadIdx.x / 32;
  const int first_row = warp / T.warps_across * WARP_ROWS, first_group = warp % T.warps_across * T.warp_16s;
  constexpr int AHEAD = P.stages < P.chunks ? P.stages - 1 : P.chunks;
#pragma unroll
  for (int chunk = 0; chunk < AHEAD; ++chunk) fetch_weights(args, tile, chunk);
  prefetch_next_weights<THREADS>(args);
  await_predecessors();
  release_successors();
#pragma unroll
  for (int chunk = 0; chunk < AHEAD; ++chunk) {
    fetch_inputs(args, tile, chunk);
    async_commit();
  }

  Ending ending;
  start_ending(args, tile, first_row, first_group, ending);
  ColumnConstants constants;
  load_constants(args, ending.safe_column(0), constants);

  Sums sums = {};
#pragma unroll 1
  for (int chunk = 0; chunk < P.chunks; ++chunk) {
    async_wait<AHEAD - 1>();
    __syncthreads();
    if (chunk + AHEAD < P.chunks) {
      fetch_weights(args, tile, chunk + AHEAD);
      fetch_inputs(args, tile, chunk + AHEAD);
    }
    async_commit();
    if (first_row < tile.rows) multiply(stage_of(chunk), first_row, first_group, sums);
  }
  finish(args, ending, sums, constants);
}
