// The ring of stages and the tile of sums that hopper_gemm.cuh describes, which hopper_chain.cuh also uses.

constexpr int TILE_GROUPS = TURNS ? 1 : GROUPS, BM = 64 * MREP * TILE_GROUPS, CONSUMERS = 128 * GROUPS;
constexpr int A_BYTES = BM * KB, B_BYTES = BN * KB; // STAGE_BYTES holds at least both
constexpr int STEPS = FIRST.steps + SECOND.steps, COLUMN_TILES = (COLUMNS + BN - 1) / BN;
constexpr int CLUSTER = PAIRED ? 2 : SPLIT;

// A chunk is what a thread holds of one row and 4 * WIDTH columns.
constexpr int THREAD_ROWS = 2 * MREP, CHUNKS = THREAD_ROWS * BN / (4 * WIDTH), OWN_CHUNKS = CHUNKS / SPLIT;
constexpr int INBOX_BYTES = (SPLIT - 1) * OWN_CHUNKS * WIDTH * 4 * CONSUMERS;

typedef RingPosition<STAGES> Position;

struct Layout {
  u32 base;
  __device__ u32 stage(u32 s) const { return base + s * STAGE_BYTES; }
  __device__ u32 inbox() const { return stage(STAGES); }
  __device__ u32 full(u32 s) const { return inbox() + INBOX_BYTES + 8 * s; }
  __device__ u32 empty(u32 s) const { return full(STAGES + s); }
  __device__ u32 delivered() const { return full(2 * STAGES); }
};

DEVICE void set_up(const Arguments &args, Layout shared) {
  if (threadIdx.x == CONSUMERS) {
    tensor_map_prefetch(args.first);
    if (SECOND.steps) tensor_map_prefetch(args.SECOND_MAP);
  }
  if (threadIdx.x < STAGES) {
    barrier_init(shared.full(threadIdx.x), 1);
    barrier_init(shared.empty(threadIdx.x), 4 * TILE_GROUPS * (PAIRED ? 2 : 1));
    if (SPLIT > 1 && threadIdx.x == 0) {
      barrier_init(shared.delivered(), 1);
      barrier_arrive_expecting(shared.delivered(), INBOX_BYTES);
    }
    fence_async_proxy();
  }
  if (CLUSTER > 1)
    cluster_arrive(), cluster_wait();
  else
    __syncthreads();
}

// ---- Filling stages ----

struct Pixel {
  int row, image, y, x, first_channel;
};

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

DEVICE Pixel pixel_at(const Arguments &args, int row) {
  const u32 line = (u32)row / args.width;
  return {row, int(line / args.height), int(line % args.height), int(row - line * args.width)};
}

DEVICE void load_step_rows(const Arguments &args, Layout shared, u32 stage, int step, Pixel at) {
  if (!SECOND.steps || step < FIRST.steps)
    load_rows(FIRST, args.first, shared.stage(stage), shared.full(stage), step, at);
  else
    load_rows(SECOND, args.SECOND_MAP, shared.stage(stage), shared.full(stage), step - FIRST.steps, at);
}

DEVICE const u8 *step_weights(const Arguments &args, int step, int column) {
  return args.weights + ((i64)step * PADDED_COLUMNS + column) * KB;
}

// ---- Multiplying them ----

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

DEVICE void release_stage(Layout shared, u32 stage) {
  const u32 lane = threadIdx.x % 32;
  if (PAIRED && lane < 2) barrier_arrive_remote(cluster_address(shared.empty(stage), lane));
  if (!PAIRED && lane == 0) barrier_arrive(shared.empty(stage));
}

// Leaves the last step's products in flight, and returns its stage.
DEVICE u32 multiply(Sums &sums, Layout shared, Position &at, int steps, int first_row) {
  u32 previous = 0;
#pragma unroll
  for (int m = 0; m < MREP; ++m) pin_all(sums[m]);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, at.advance()) {
    const u64 a = swizzled_tile<KB>(shared.stage(at.stage) + first_row * KB),
              b = swizzled_tile<KB>(shared.stage(at.stage) + A_BYTES);
    barrier_wait(shared.full(at.stage), at.parity);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < KB / 32 * MREP; ++i)
      mma(sums[i % MREP], a + i % MREP * 4 * KB + i / MREP * 2, b + i / MREP * 2, 1);
    wgmma_commit();
    wgmma_wait<1>();
    if (step) release_stage(shared, previous);
    previous = at.stage;
  }
  return previous;
}
