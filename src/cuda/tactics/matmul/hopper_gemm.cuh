// Convolution and matmul with constant weights, as an implicit GEMM on Hopper's tensor cores.
//
// One producer thread fills a ring of shared-memory stages: rows of the input through a tensor map (in im2col mode for
// a convolution), and weights that the host laid out as they lie in a stage. GROUPS warpgroups multiply, together on
// one tile or, with TURNS, each on its own, so that one's epilogue runs under the other's products. The host also
// orders the weights' columns so that a thread ends up with WIDTH neighbouring ones, and stores them as one vector.
//
// K is one or two segments, FIRST and SECOND, each with its own input: a sum of two convolutions is one GEMM.
// In a grouped convolution a tile has SLAB_COLUMNS of the result, which depend on SLAB_CHANNELS of the input alone.
// In a cluster, either two blocks on neighbouring rows each fetch half of the weights for both (PAIRED), or SPLIT
// blocks each take a part of K and then add up a part of the tile, in a fixed order.
//
// Most layers are bound by what they fetch from L2, and two options fetch less. With RESIDENT, a block keeps to one
// tile of columns, whose weights stay in shared memory. With TAPS above 1, a stage holds a strip of pixels that serves
// a whole row of the window: each tap reads it from a later pixel on. A line of the image then has GAP more places than
// results, for the padding between it and the next line, and what is computed there is dropped.

#include "hopper_tile.cuh"

constexpr int STEPS = (FIRST.steps + SECOND.steps) / TAPS, TAP_BYTES = FIRST.dilation_x * KB;
constexpr int A_BYTES = BM * KB + (TAPS - 1) * TAP_BYTES, WEIGHT_BYTES = TAPS * B_BYTES; // of a step
constexpr int CLUSTER = PAIRED ? 2 : SPLIT, OWN_CHUNKS = CHUNKS / SPLIT;
constexpr int INBOX_BYTES = (SPLIT - 1) * OWN_CHUNKS * WIDTH * 4 * CONSUMERS;

struct SharedLayout {
  u32 base;
  __device__ u32 rows(u32 s) const { return base + s * STAGE_BYTES; }
  __device__ u32 weights(u32 s, u32 step) const {
    return RESIDENT ? rows(STAGES) + step * WEIGHT_BYTES : rows(s + 1) - WEIGHT_BYTES;
  }
  __device__ u32 inbox() const { return rows(STAGES) + RESIDENT * STEPS * WEIGHT_BYTES; }
  __device__ u32 full(u32 s) const { return inbox() + INBOX_BYTES + 8 * s; }
  __device__ u32 empty(u32 s) const { return full(STAGES + s); }
  __device__ u32 delivered() const { return full(2 * STAGES); }
};

DEVICE void set_up(const Arguments &args, SharedLayout shared) {
  if (threadIdx.x == CONSUMERS) prefetch_maps(args);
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

// What this block does: units first, first + stride, ... A unit is the tile, or the pair of tiles, of one cluster.
struct Work {
  int rank, first, stride, units, first_step, end_step;
  bool backwards;

  __device__ void locate(int unit, int &row, int &column) const {
    const u32 place = backwards ? units - 1 - unit : unit;
    row = (PAIRED ? place / COLUMN_TILES * 2 + rank : place / COLUMN_TILES) * BM;
    column = place % COLUMN_TILES * BN;
  }
};

// ---- The producer ----

// Where a step's first tap is in the order of the weights, which is by tap and then by channel.
DEVICE int first_slice(u32 step) {
  return TAPS > 1 ? step / FIRST.channel_steps * (TAPS - 1) * FIRST.channel_steps + step : step;
}

DEVICE void load_weights(const Arguments &args, SharedLayout shared, const Work &work, u32 stage, int step,
                         int column) {
  barrier_arrive_expecting(shared.full(stage), A_BYTES + WEIGHT_BYTES);
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    const u8 *from = step_weights(args, first_slice(step) + tap * FIRST.channel_steps, column);
    const u32 to = shared.weights(stage, step) + tap * B_BYTES, half = work.rank * (B_BYTES / 2);
    if (PAIRED)
      bulk_multicast(to + half, from + half, B_BYTES / 2, shared.full(stage), 3);
    else
      bulk_load(to, from, B_BYTES, shared.full(stage));
  }
}

DEVICE void produce(const Arguments &args, SharedLayout shared, const Work &work) {
  // Weights do not depend on the kernel before this one, so the ring is primed with them while it ends.
  int row, column, primed = min(STAGES, work.end_step - work.first_step);
  work.locate(work.first, row, column);
#pragma unroll 1
  for (int s = 0; s < primed; ++s) load_weights(args, shared, work, s, work.first_step + s, column);
  await_predecessors();
  // Letting the next kernel in early only measured faster where each block has one tile.
  if (work.units <= work.stride) release_successors();

  Position at;
  for (int unit = work.first; unit < work.units; unit += work.stride) {
    work.locate(unit, row, column);
    Pixel pixel = pixel_at(args, row);
    pixel.first_channel = column / BN * SLAB_CHANNELS;
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, at.advance()) {
      if (primed) {
        --primed;
      } else {
        barrier_wait(shared.empty(at.stage), at.parity ^ 1);
        if (RESIDENT && unit != work.first)
          barrier_arrive_expecting(shared.full(at.stage), A_BYTES);
        else
          load_weights(args, shared, work, at.stage, step, column);
      }
      load_step_rows(args, shared.rows(at.stage), shared.full(at.stage), first_slice(step), pixel);
    }
  }
  // Issued any earlier, this holds up the loads behind it.
  prefetch_share(args);

  // The other block still arrives at this one's barriers, so this one must outlast that.
  for (int s = 0; PAIRED && s < STAGES; ++s, at.advance()) barrier_wait(shared.empty(at.stage), at.parity ^ 1);
}

// ---- The consumers ----

DEVICE void release_stage(SharedLayout shared, u32 stage) {
  const u32 lane = threadIdx.x % 32;
  if (PAIRED && lane < 2) barrier_arrive_remote(cluster_address(shared.empty(stage), lane));
  if (!PAIRED && lane == 0) barrier_arrive(shared.empty(stage));
}

// Leaves the last step's products in flight, and returns its stage.
DEVICE u32 multiply(Sums &sums, SharedLayout shared, Position &at, int steps, int first_row) {
  u32 previous = 0;
#pragma unroll
  for (int m = 0; m < MREP; ++m) pin_all(sums[m]);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, at.advance()) {
    const u32 rows = shared.rows(at.stage) + first_row * KB, weights = shared.weights(at.stage, step);
    barrier_wait(shared.full(at.stage), at.parity);
    wgmma_fence();
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) multiply_step(sums, rows + tap * TAP_BYTES, weights + tap * B_BYTES);
    wgmma_commit();
    wgmma_wait<1>();
    if (step) release_stage(shared, previous);
    previous = at.stage;
  }
  return previous;
}

DEVICE bool has_result(const Arguments &args, int place) {
  return place < args.rows && (!GAP || (u32)place % args.width < args.width - GAP);
}
DEVICE int result_row(const Arguments &args, int place) { return GAP ? place - (u32)place / args.width * GAP : place; }

DEVICE void prefetch_unit(const Arguments &args, const Work &work, int unit, int own_row) {
  int row, column;
  work.locate(unit, row, column);
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r)
    if (const int place = row + own_row + chunk_row(r); unit < work.units && has_result(args, place))
      prefetch_operands(args, result_row(args, place), column, COLUMNS);
}

DEVICE u32 bits_of(f32 sum) { return bits_of_float(sum); }
DEVICE u32 bits_of(i32 sum) { return sum; }

// Sends each chunk to the block that owns it, and adds what the others sent to this block's own.
DEVICE void exchange(Sums &sums, SharedLayout shared, int rank, Sum (&own)[OWN_CHUNKS][WIDTH]) {
  const auto slot = [](int sender, int chunk, int i) {
    return (((sender * OWN_CHUNKS + chunk) * WIDTH + i) / 4 * CONSUMERS + threadIdx.x) * 16;
  };
#pragma unroll
  for (int owner = 0; owner < SPLIT; ++owner) {
    const u32 inbox = cluster_address(shared.inbox(), owner), delivered = cluster_address(shared.delivered(), owner);
#pragma unroll
    for (int n = 0; n < OWN_CHUNKS * WIDTH; n += 4) {
      const int c = n / WIDTH, i = n % WIDTH;
      Sum four[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) four[j] = sum_at(sums, owner * OWN_CHUNKS + c, i + j);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (owner == 0 || owner == rank) own[c][i + j] = four[j];
      if (owner != rank)
        store_remote(inbox + slot(rank - (rank > owner), c, i), bits_of(four[0]), bits_of(four[1]), bits_of(four[2]),
                     bits_of(four[3]), delivered);
    }
  }
  barrier_wait(shared.delivered(), 0);
  const u8 *inbox = dynamic_shared() + (shared.inbox() - shared_address(dynamic_shared()));
#pragma unroll
  for (int n = 0; n < (SPLIT - 1) * OWN_CHUNKS * WIDTH; n += 4) {
    const int c = n / WIDTH % OWN_CHUNKS, i = n % WIDTH;
    const Pack<Sum, 4> four = *(const Pack<Sum, 4> *)(inbox + slot(n / (OWN_CHUNKS * WIDTH), c, i));
#pragma unroll
    for (int j = 0; j < 4; ++j) own[c][i + j] += four.at[j];
  }
}

DEVICE void consume(const Arguments &args, SharedLayout shared, const Work &work, int group) {
  const int lane = threadIdx.x % 32, first_row = TURNS ? 0 : group * 64 * MREP, steps = work.end_step - work.first_step;
  const int first_chunk = SPLIT > 1 ? work.rank * OWN_CHUNKS : 0;
  Position at;
  if (TURNS) at.skip(group * STEPS);
  const int own_row = first_row + threadIdx.x / 32 % 4 * 16 + lane / 4, stride = (TURNS ? GROUPS : 1) * work.stride,
            first_unit = work.first + (TURNS ? group * work.stride : 0);
  for (int unit = first_unit; unit < work.units; unit += stride) {
    int row, column;
    work.locate(unit, row, column);
    row += own_row;
    const int within = lane % 4 * WIDTH;
    const f32 *const bias = args.bias + column + within;
    column = (SLAB_COLUMNS ? column / BN * SLAB_COLUMNS : column) + within;
    const auto has_columns = [&](int chunk) {
      if (SLAB_COLUMNS) return SLAB_COLUMNS == BN || within + chunk_column(chunk) < SLAB_COLUMNS;
      return COLUMNS % BN == 0 || column + chunk_column(chunk) < COLUMNS;
    };
    const auto is_inside = [&](int chunk) { return has_result(args, row + chunk_row(chunk)) && has_columns(chunk); };
    const auto row_of = [&](int chunk) { return result_row(args, row + chunk_row(chunk)); };
    // The epilogue's operands are fetched AHEAD chunks before they are used.
    EpilogueLoaded loaded[AHEAD];
    const auto fetch = [&](int c) {
      const int chunk = first_chunk + c;
      if (is_inside(chunk)) epilogue_load(args, row_of(chunk), column + chunk_column(chunk), loaded[c % AHEAD]);
    };

    Sums sums;
    start_sums(sums, bias, HAS_BIAS && (SPLIT == 1 || work.rank == 0));
    await_predecessors();
    // Loads return in order, so those that L1 can answer go first.
    EpilogueShared common;
    if (has_columns(first_chunk)) epilogue_share(args, column + chunk_column(first_chunk), common);
#pragma unroll
    for (int c = 0; c < AHEAD; ++c) fetch(c);
    if (PREFETCH && args.rows > STREAMED_ROWS) {
      if (AHEAD < CHUNKS && unit == first_unit) prefetch_unit(args, work, unit, own_row);
      prefetch_unit(args, work, unit + stride, own_row);
    }

    if (TURNS && unit != work.first) named_barrier_sync(1 + group, 256);
    const u32 last_stage = multiply(sums, shared, at, steps, first_row);
    if (TURNS && unit + work.stride < work.units) named_barrier_arrive(1 + (group + 1) % GROUPS, 256);
    wgmma_wait<0>();
#pragma unroll
    for (int m = 0; m < MREP; ++m) pin_all(sums[m]);
    release_stage(shared, last_stage);
    if (TURNS) at.skip((GROUPS - 1) * STEPS);

    Sum own[OWN_CHUNKS][WIDTH];
    if constexpr (SPLIT > 1) exchange(sums, shared, work.rank, own);
#pragma unroll
    for (int c = 0; c < OWN_CHUNKS; ++c) {
      const int chunk = first_chunk + c;
      if (c && c % THREAD_ROWS == 0 && has_columns(chunk)) epilogue_share(args, column + chunk_column(chunk), common);
      f32 results[WIDTH];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) results[i] = SPLIT > 1 ? own[c][i] : sum_at(sums, c, i);
      if (is_inside(chunk))
        epilogue_finish(args, row_of(chunk), column + chunk_column(chunk), results, loaded[c % AHEAD], common);
      if (c + AHEAD < OWN_CHUNKS) fetch(c + AHEAD);
    }
    if (SPLIT > 1) break; // the grid has a cluster for each unit
  }
}

KERNEL(THREADS, OCCUPANCY) {
  const SharedLayout shared = {(shared_address(dynamic_shared()) + 1023) & ~1023u};
  const int rank = CLUSTER > 1 ? cluster_rank() : 0, part = SPLIT > 1 ? rank : 0, unit_rows = PAIRED ? 2 * BM : BM;
  const Work work = {rank,
                     int(blockIdx.x / CLUSTER),
                     int(gridDim.x / CLUSTER),
                     (args.rows + unit_rows - 1) / unit_rows * COLUMN_TILES,
                     STEPS * part / SPLIT,
                     STEPS * (part + 1) / SPLIT,
                     args.backwards != 0};
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);

  set_up(args, shared);
  if (group == GROUPS) {
    if constexpr (CONSUMER_REGISTERS > 0) registers_lower<PRODUCER_REGISTERS>();
    if (threadIdx.x == CONSUMERS) produce(args, shared, work);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) registers_raise<CONSUMER_REGISTERS>();
    consume(args, shared, work, group);
  }
}
