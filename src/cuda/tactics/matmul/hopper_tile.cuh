// The operands and the tile of sums that hopper_gemm.cuh describes, which hopper_chain.cuh also uses.

constexpr int TILE_GROUPS = TURNS ? 1 : GROUPS, BM = 64 * MREP * TILE_GROUPS, CONSUMERS = 128 * GROUPS;
constexpr int B_BYTES = BN * KB, COLUMN_TILES = (COLUMNS + BN - 1) / BN;

// A chunk is what a thread holds of one row and 4 * WIDTH columns.
constexpr int THREAD_ROWS = 2 * MREP, CHUNKS = THREAD_ROWS * BN / (4 * WIDTH);

typedef RingPosition<STAGES> Position;

DEVICE void prefetch_maps(const Arguments &args) {
  tensor_map_prefetch(args.first);
  if (SECOND.steps) tensor_map_prefetch(args.SECOND_MAP);
}

// ---- Fetching operands ----

struct Pixel {
  int row, image, y, x, first_channel;
};

DEVICE Pixel pixel_at(const Arguments &args, int row) {
  const u32 line = (u32)row / args.width;
  return {row, int(line / args.height), int(line % args.height), int(row - line * args.width)};
}

DEVICE void load_rows(const Segment segment, const TensorMap &map, u32 to, u32 barrier, u32 step, Pixel at) {
  const int channel = at.first_channel + step % segment.channel_steps * (KB / ELEMENT_BYTES),
            tap = step / segment.channel_steps;
  if (!segment.im2col)
    tma_load(to, map, barrier, channel, at.row);
  else
    tma_load_im2col(to, map, barrier, channel, at.x * segment.stride_x - segment.before_x,
                    at.y * segment.stride_y - segment.before_y, at.image, tap % segment.taps_x * segment.dilation_x,
                    tap / segment.taps_x * segment.dilation_y);
}

DEVICE void load_step_rows(const Arguments &args, u32 to, u32 barrier, int step, Pixel at) {
  if (!SECOND.steps || step < FIRST.steps)
    load_rows(FIRST, args.first, to, barrier, step, at);
  else
    load_rows(SECOND, args.SECOND_MAP, to, barrier, step - FIRST.steps, at);
}

DEVICE const u8 *step_weights(const Arguments &args, int step, int column) {
  return args.weights + ((i64)step * PADDED_COLUMNS + column) * KB;
}

// Brings what the epilogue will load for one row of a tile into L2. Each of the row's four threads takes 32 bytes in
// 128.
DEVICE void prefetch_operands(const Arguments &args, int row, int first_column, int columns) {
#pragma unroll
  for (int ahead = 0; ahead < BN; ahead += 8 * WIDTH) {
    const int within = ahead + threadIdx.x % 4 * 2 * WIDTH;
    if (within < BN && first_column + within < columns) epilogue_prefetch(args, row, first_column + within);
  }
}

// ---- Sums ----

typedef Sum Sums[MREP][BN / 2];

// Chunks go down a thread's rows first, so that neighbouring ones share what the epilogue reads for their columns.
template <int W = WIDTH, class T, int N> DEVICE T &sum_at(T (&sums)[MREP][N], int chunk, int i) {
  return sums[chunk % THREAD_ROWS / 2][(chunk / THREAD_ROWS * W + i) / 2 * 4 + chunk % 2 * 2 + i % 2];
}

DEVICE int chunk_row(int chunk) { return chunk % THREAD_ROWS / 2 * 64 + chunk % 2 * 8; }
template <int W = WIDTH> DEVICE int chunk_column(int chunk) { return chunk / THREAD_ROWS * 4 * W; }

// `bias` is that of the thread's first column.
template <int W = WIDTH, class T, int N> DEVICE void start_sums(T (&sums)[MREP][N], const f32 *bias, bool with_bias) {
#pragma unroll
  for (int c = 0; c < MREP * N / W; c += THREAD_ROWS) {
    Pack<f32, W> values = {};
    if (with_bias) values = *(const Pack<f32, W> *)(bias + chunk_column<W>(c));
#pragma unroll
    for (int i = 0; i < THREAD_ROWS * W; ++i) sum_at<W>(sums, c + i / W, i % W) = values.at[i % W];
  }
}

// Starts the products of one step of K.
DEVICE void multiply_step(Sums &sums, u32 rows, u32 weights) {
  const u64 a = swizzled_tile<KB>(rows), b = swizzled_tile<KB>(weights);
#pragma unroll
  for (int i = 0; i < KB / 32 * MREP; ++i)
    mma(sums[i % MREP], a + i % MREP * 4 * KB + i / MREP * 2, b + i / MREP * 2, 1);
}
