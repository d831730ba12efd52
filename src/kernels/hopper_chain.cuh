// Two layers in one kernel: the GEMM of hopper_gemm.cuh, and a pointwise one (the follower) that reads its result.
//
// A block takes a tile of rows through all the first layer's columns, BN at a time. Each finished chunk is stored,
// since others may need it, and is also the follower's A operand as it stands in registers: the host orders the
// follower's K to match. So the largest tensor of a bottleneck block is written once and not read back by the next
// block's entry. The follower's weights come through the same ring, a stage for each 128 bytes of its K.

#include "hopper_tile.cuh"

constexpr int SLABS = CHUNKS / 4, SLAB_BYTES = FOLLOWER_TILE * 128;
constexpr int FOLLOWER_CHUNKS = FOLLOWER_TILE / 2 / FOLLOWER_WIDTH;

DEVICE bool has_slab(int column, int slab) { return COLUMNS % BN == 0 || column + slab * 8 * WIDTH < COLUMNS; }

DEVICE int first_row_of(const Arguments &args, int unit, int units) {
  return (args.backwards ? units - 1 - unit : unit) * BM;
}

DEVICE void load_weights(const Arguments &args, Layout shared, u32 stage, int step, int column) {
  barrier_arrive_expecting(shared.full(stage), A_BYTES + B_BYTES);
  bulk_load(shared.stage(stage) + A_BYTES, step_weights(args, step, column), B_BYTES, shared.full(stage));
}

DEVICE void produce(const Arguments &args, Layout shared, int units) {
  int primed = min(STAGES, STEPS);
#pragma unroll 1
  for (int s = 0; s < primed; ++s) load_weights(args, shared, s, s, 0);
  await_predecessors();
  if (units <= gridDim.x) release_successors();

  Position at;
  for (int unit = blockIdx.x; unit < units; unit += gridDim.x) {
    const Pixel pixel = pixel_at(args, first_row_of(args, unit, units));
#pragma unroll 1
    for (int column = 0; column < COLUMNS; column += BN) {
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step, at.advance()) {
        if (primed) {
          --primed;
        } else {
          barrier_wait(shared.empty(at.stage), at.parity ^ 1);
          load_weights(args, shared, at.stage, step, column);
        }
        load_step_rows(args, shared, at.stage, step, pixel);
      }
#pragma unroll 1
      for (int slab = 0; slab < SLABS && has_slab(column, slab); ++slab, at.advance()) {
        const u8 *from = args.follower_weights + (i64)(column / (8 * WIDTH) + slab) * (FOLLOWER_PADDED_COLUMNS * 128);
        barrier_wait(shared.empty(at.stage), at.parity ^ 1);
        barrier_arrive_expecting(shared.full(at.stage), SLAB_BYTES);
        bulk_load(shared.stage(at.stage), from, SLAB_BYTES, shared.full(at.stage));
      }
    }
    if (unit == blockIdx.x) prefetch_share(args.next_weights, args.next_weight_bytes, blockIdx.x, gridDim.x);
  }
}

typedef FollowerSum FollowerSums[1][FOLLOWER_TILE / 2];

// Each four registers are the operand of one wgmma: two words of each of the thread's two rows.
DEVICE void follow(FollowerSums &sums, u32 (&operands)[4 * CHUNKS], Layout shared, Position &at, int column) {
  Position done = at;
  pin_all(operands);
  pin_all(sums[0]);
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    if (!has_slab(column, slab)) break;
    barrier_wait(shared.full(at.stage), at.parity);
    const u64 b = swizzled_tile<128>(shared.stage(at.stage));
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) follower_mma(sums[0], operands + 16 * slab + 4 * i, b + 2 * i, 1);
    wgmma_commit();
    at.advance();
  }
  wgmma_wait<0>();
  pin_all(operands);
  pin_all(sums[0]);
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab, done.advance())
    if (has_slab(column, slab)) release_stage(shared, done.stage);
}

DEVICE void finish_follower(const Arguments &args, FollowerSums &sums, int row) {
#pragma unroll
  for (int c = 0; c < FOLLOWER_CHUNKS; c += 2) {
    const int column = threadIdx.x % 4 * FOLLOWER_WIDTH + chunk_column<FOLLOWER_WIDTH>(c);
    if (column >= FOLLOWER_COLUMNS) break;
    follower::EpilogueShared common;
    follower::epilogue_share(args, column, common);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      f32 results[FOLLOWER_WIDTH];
#pragma unroll
      for (int i = 0; i < FOLLOWER_WIDTH; ++i) results[i] = sum_at<FOLLOWER_WIDTH>(sums, c + r, i);
      if (row + 8 * r >= args.rows) continue;
      follower::EpilogueLoaded loaded;
      follower::epilogue_load(args, row + 8 * r, column, loaded);
      follower::epilogue_finish(args, row + 8 * r, column, results, loaded, common);
    }
  }
}

DEVICE void consume(const Arguments &args, Layout shared, int units, int group) {
  const int own_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, own_column = threadIdx.x % 4 * WIDTH;
  const auto has_columns = [&](int column, int c) {
    return COLUMNS % BN == 0 || column + own_column + chunk_column(c) < COLUMNS;
  };
  const auto is_inside = [&](int row, int column, int c) {
    return row + chunk_row(c) < args.rows && has_columns(column, c);
  };
  // The epilogue's operands are fetched a tile ahead, all at once: waiting for one load can mean waiting for later
  // ones.
  EpilogueLoaded loaded[CHUNKS] = {};
  const auto fetch = [&](int row, int column, int c) {
    if (is_inside(row, column, c))
      epilogue_load(args, row + chunk_row(c), column + own_column + chunk_column(c), loaded[c]);
  };
  await_predecessors();
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) fetch(first_row_of(args, blockIdx.x, units) + own_row, 0, c);

  Position at;
  for (int unit = blockIdx.x; unit < units; unit += gridDim.x) {
    const int row = first_row_of(args, unit, units) + own_row;
    const int next_row = unit + gridDim.x < units ? first_row_of(args, unit + gridDim.x, units) + own_row : args.rows;
    FollowerSums follower_sums;
    start_sums<FOLLOWER_WIDTH>(follower_sums, args.follower_bias + threadIdx.x % 4 * FOLLOWER_WIDTH, FOLLOWER_HAS_BIAS);
#pragma unroll 1
    for (int column = 0; column < COLUMNS; column += BN) {
      Sums sums;
      start_sums(sums, args.bias + column + own_column, HAS_BIAS);
      const u32 last_stage = multiply(sums, shared, at, STEPS, group * 64);
      wgmma_wait<0>();
      pin_all(sums[0]);
      release_stage(shared, last_stage);

      const bool is_last = column + BN >= COLUMNS;
      u32 operands[4 * CHUNKS] = {};
      EpilogueShared common = {};
#pragma unroll
      for (int c = 0; c < CHUNKS; ++c) {
        const int place = column + own_column + chunk_column(c);
        if (c % 2 == 0 && has_columns(column, c)) epilogue_share(args, place, common);
        f32 results[WIDTH];
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) results[i] = sum_at(sums, c, i);
        if (is_inside(row, column, c)) {
          const auto packed = epilogue_finish(args, row + chunk_row(c), place, results, loaded[c], common);
#pragma unroll
          for (int w = 0; w < 4; ++w) operands[c / 2 * 8 + 2 * w + c % 2] = FOLLOWER_OPERAND(packed.words.at[w]);
        }
      }
#pragma unroll
      for (int c = 0; c < CHUNKS; ++c) fetch(is_last ? next_row : row, is_last ? 0 : column + BN, c);
      follow(follower_sums, operands, shared, at, column);
    }
    finish_follower(args, follower_sums, row);
  }
}

KERNEL(THREADS, OCCUPANCY) {
  const Layout shared = {(shared_address(dynamic_shared()) + 1023) & ~1023u};
  const int units = (args.rows + BM - 1) / BM, group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  set_up(args, shared);
  if (group == GROUPS) {
    if constexpr (CONSUMER_REGISTERS > 0) registers_lower<PRODUCER_REGISTERS>();
    if (threadIdx.x == CONSUMERS) produce(args, shared, units);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) registers_raise<CONSUMER_REGISTERS>();
    consume(args, shared, units, group);
  }
}
