// The operands and the tile of sums that hopper_gemm.cuh describes, which hopper_chain.cuh also uses.

constexpr Tiling T = P.tiling;
constexpr int CONSUMERS = 128 * T.groups, TILE_GROUPS = T.turns ? 1 : T.groups;
constexpr int TILE_WEIGHT_BYTES = T.columns * P.step_bytes; // of one tap

constexpr int LINES = gemm_lines(P), LINE_BYTES = gemm_shared(P).line_bytes;

// A chunk is what a thread holds of one row and 4 * width columns.
constexpr int THREAD_ROWS = 2 * T.blocks, CHUNKS = THREAD_ROWS * T.columns / (4 * P.width);

static_assert(P.rows == 64 * T.blocks * TILE_GROUPS && P.threads > CONSUMERS, "warpgroups take blocks of 64 rows");
static_assert(T.blocks % LINES == 0, "a thread has each of its places in all the lines");
static_assert(T.columns <= 256 && T.columns % (4 * P.width) == 0, "a tile is whole chunks, and one wgmma wide");
static_assert(P.step_bytes == 32 || P.step_bytes == 64 || P.step_bytes == 128, "a step is as wide as its swizzle");
static_assert(P.slices > 0 && 32 * P.slices <= P.step_bytes && P.stages <= GEMM_MOST_STAGES, "");

typedef RingPosition<P.stages> Position;

DEVICE void prefetch_maps(const Arguments &args) {
  tensor_map_prefetch(args.first);
  if (P.second.steps || P.batched) tensor_map_prefetch(second_map(args));
}

// For one thread. Lanes that each took a stage would run one after another anyway, with a fence for every barrier.
template <int STAGES, class Shared> DEVICE void set_up_ring(Shared shared, u32 reading_warps) {
#pragma unroll
  for (int s = 0; s < STAGES; ++s) barrier_init(shared.full(s), 1), barrier_init(shared.empty(s), reading_warps);
}

// ---- Fetching operands ----

// The first row of a tile, as a place in the grid of windows.
struct Pixel {
  int row, image, z, y, x, first_channel;
};

DEVICE Pixel pixel_at(const Arguments &args, int row) {
  const u32 line = (u32)row / args.width, plane = line / args.height;
  return {row, int(plane / args.depth), int(plane % args.depth), int(line % args.height), int(row - line * args.width)};
}

// One step of K: where its rows lie within each window, and which step of the packed weights goes with them.
struct Slice {
  int channel, z, y, x, weights;
};

// `step` counts through the packed weights, which are in order of tap and then of channel.
DEVICE Slice slice_of_window(const GemmSegment s, u32 step) {
  const u32 tap = step / s.channel_steps, line = tap / s.x.taps;
  return {int(step % s.channel_steps * (P.step_bytes / P.element_bytes)), int(line / s.y.taps * s.z.dilation),
          int((s.spatial == 3 ? line % s.y.taps : line) * s.y.dilation), int(tap % s.x.taps * s.x.dilation), int(step)};
}

DEVICE void load_rows(const GemmSegment s, const TensorMap &map, u32 to, u32 barrier, Slice slice, Pixel at) {
  const int channel = at.first_channel + slice.channel;
  const auto corner = [](GemmAxis axis, int position) {
    return position * (P.transposed ? 1 : axis.stride) + axis_corner(axis, P.transposed);
  };
  if (!s.spatial) return tma_load(to, map, barrier, channel, at.row);
  const int x = corner(s.x, at.x), y = corner(s.y, at.y << P.pool_y), z = corner(s.z, at.z << P.pool_z);
#pragma unroll
  for (int line = 0; line < LINES; ++line, to += LINE_BYTES) {
    const int down = slice.y + (line & P.pool_y) * s.y.stride, deep = slice.z + (line >> P.pool_y) * s.z.stride;
    if (s.spatial == 2)
      tma_load_im2col(to, map, barrier, channel, x, y, at.image, slice.x, down);
    else
      tma_load_im2col(to, map, barrier, channel, x, y, z, at.image, slice.x, down, deep);
  }
}

DEVICE void load_step_rows(const Arguments &args, u32 to, u32 barrier, int step, Pixel at) {
  if (!P.second.steps || step < P.first.steps)
    load_rows(P.first, args.first, to, barrier, slice_of_window(P.first, step), at);
  else
    load_rows(P.second, second_map(args), to, barrier, slice_of_window(P.second, step - P.first.steps), at);
}

DEVICE const u8 *step_weights(const u8 *weights, int step, int column) {
  return weights + ((i64)step * P.padded_columns + column) * P.step_bytes;
}

// Brings what the epilogue will load for one row of a tile into L2. Each of the row's four threads takes 32 bytes in
// 128.
DEVICE void prefetch_operands(const Arguments &args, int row, int first_column, int columns) {
  constexpr int TILE = T.columns >> P.gated;
#pragma unroll
  for (int ahead = 0; ahead < TILE; ahead += 8 * P.width) {
    const int within = ahead + threadIdx.x % 4 * 2 * P.width;
    if (within < TILE && first_column + within < columns) epilogue_prefetch(args, row, first_column + within);
  }
}

// ---- Sums ----

typedef Sum Sums[T.blocks][T.columns / 2];

// Chunks go down a thread's rows first, so that neighbouring ones share what the epilogue reads for their columns.
template <int W = P.width, class S, int N> DEVICE S &sum_at(S (&sums)[T.blocks][N], int chunk, int i) {
  const int across = chunk / THREAD_ROWS, pair = P.b_dealt ? i / 2 * (2 * N / (4 * W)) + across : (across * W + i) / 2;
  return sums[chunk % THREAD_ROWS / 2][pair * 4 + chunk % 2 * 2 + i % 2];
}

DEVICE int chunk_row(int chunk) { return chunk % THREAD_ROWS / (2 * LINES) * 64 + chunk % 2 * 8; }
DEVICE int chunk_line(int chunk) { return chunk / 2 % LINES; }
template <int W = P.width> DEVICE int chunk_column(int chunk) { return chunk / THREAD_ROWS * 4 * W; }

// Sets `count` chunks from `first` on. `bias` is that of the thread's first column in those.
template <int W = P.width, class S, int N>
DEVICE void start_sums(S (&sums)[T.blocks][N], const f32 *bias, bool with_bias, int first = 0,
                       int count = T.blocks * N / W) {
#pragma unroll
  for (int c = 0; c < count; c += THREAD_ROWS) {
    Pack<f32, W> values = {};
    if (with_bias) values = *(const Pack<f32, W> *)(bias + chunk_column<W>(c));
#pragma unroll
    for (int i = 0; i < THREAD_ROWS * W; ++i) sum_at<W>(sums, first + c + i / W, i % W) = values.at[i % W];
  }
}

DEVICE void pin_sums(Sums &sums) {
#pragma unroll
  for (int m = 0; m < T.blocks; ++m) pin_all(sums[m]);
}

// A second operand that has its columns innermost lies in panels of 64 columns.
constexpr int PANEL_BYTES = 64 * P.step_bytes;

// Starts the products of one step of K.
DEVICE void multiply_step(Sums &sums, u32 rows, u32 weights) {
  const u64 a = swizzled_tile<P.step_bytes>(rows);
  const u64 b = P.b_transposed ? transposed_tile<128>(weights, PANEL_BYTES) : swizzled_tile<P.step_bytes>(weights);
#pragma unroll
  for (int i = 0; i < P.slices * T.blocks; ++i) {
    const int block = i % T.blocks, slice = i / T.blocks;
    const int offset = block / LINES * 64 * P.step_bytes + block % LINES * LINE_BYTES;
    mma(sums[block], a + offset / 16 + slice * 2, b + slice * (P.b_transposed ? 128 : 2), 1);
  }
}
