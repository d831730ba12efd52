// Two layers in one kernel: the GEMM of hopper_gemm.cuh (the leader), and a pointwise one (the follower) that reads its
// result.
//
// The algorithm. A block takes a tile of rows through all the leader's columns, in rounds of one tile's columns. Each
// finished chunk is stored, if others need it, and is also the follower's A operand as it stands in registers: the host
// orders the follower's K to match. So the largest tensor of a bottleneck block is written once and not read back by
// the next block's entry.
//
// A unit of work may have fewer rows than a tile, so that all blocks have as many units and keep memory busy to the
// end. Its rows are fetched once, with all their K, into one of `row_sets` places. The weights go through a ring, in
// parts: for each round, the leader's and then the follower's. If the ring holds them all, they stay.
//
// Loads from global memory return in order, so an epilogue that read scales from there would wait behind the
// residual. Where the scales are weights, they are therefore kept in tables in shared memory.
//
// The barrier protocol.
// - full[s] and rows_full[set]: the producer arrives, expecting the bytes, and the copies complete them. Weights that
//   stay are filled once, so consumers always wait for their first phase.
// - empty[s] and rows_empty[set]: each consumer warp arrives once its products from there are done. The producer waits
//   for that before it fills the place again.

#include "hopper_tile.cuh"

constexpr ChainShared SHARED = chain_shared(P, CHAIN);
constexpr int STEPS = P.first.steps + P.second.steps, STEP_ROW_BYTES = P.rows * P.step_bytes, PARTS = 2 * SHARED.rounds;
constexpr int FOLLOWER_CHUNKS = CHAIN.tile / 2 / CHAIN.width;

static_assert(T.blocks == 1 && !T.turns && T.columns % (8 * P.width) == 0, "a round is whole slabs of 64 rows");
static_assert(P.width * CHAIN.element_bytes == 16, "a chunk is four registers of the follower's operand");
static_assert(CHAIN.columns <= CHAIN.tile && CHAIN.tile % (4 * CHAIN.width) == 0, "the follower is one tile wide");
static_assert(16 * (P.stages + CHAIN.row_sets) <= GEMM_BARRIER_BYTES, "");

typedef RingPosition<CHAIN.row_sets> SetPosition;

struct SharedMemory {
  u32 base;
  __device__ u32 rows(u32 set, u32 step) const { return base + (set * STEPS + step) * STEP_ROW_BYTES; }
  __device__ u32 stage(u32 s) const {
    return base + SHARED.weights +
           (SHARED.weights_stay ? s / 2 * (SHARED.leader_bytes + SHARED.follower_bytes) + s % 2 * SHARED.leader_bytes
                                : s * SHARED.stage_bytes);
  }
  __device__ u32 full(u32 s) const { return base + SHARED.barriers + 16 * s; }
  __device__ u32 empty(u32 s) const { return full(s) + 8; }
  __device__ u32 rows_full(u32 set) const { return full(P.stages + set); }
  __device__ u32 rows_empty(u32 set) const { return empty(P.stages + set); }
};

// Tensor cores would truncate a float32 to TF32.
DEVICE u32 follower_operand(u32 word) { return CHAIN.element_bytes == 4 ? round_to_tf32(float_of_bits(word)) : word; }

DEVICE bool has_slab(int column, int slab) {
  return P.columns % T.columns == 0 || column + slab * 8 * P.width < P.columns;
}

// Past the last unit, a row that does not exist.
DEVICE int first_row_of(const Arguments &args, int unit, int units) {
  return unit >= units ? args.rows : (args.backwards ? units - 1 - unit : unit) * args.unit_rows;
}

// `own` counts from the unit's first row.
DEVICE bool has_row(const Arguments &args, int first_row, int own) {
  return own < args.unit_rows && first_row + own < args.rows;
}

// ---- The producer ----

DEVICE void load_part(const Arguments &args, SharedMemory shared, u32 stage, int part) {
  const int column = part / 2 * T.columns,
            slabs = min(SHARED.slabs, (P.columns - column + 8 * P.width - 1) / (8 * P.width));
  const int pieces = part % 2 ? slabs : STEPS, bytes = part % 2 ? SHARED.slab_bytes : TILE_WEIGHT_BYTES;
  barrier_arrive_expecting(shared.full(stage), pieces * bytes);
#pragma unroll 1
  for (int i = 0; i < pieces; ++i)
    bulk_load(shared.stage(stage) + i * bytes,
              part % 2 ? args.follower_weights +
                             (i64)(column / (8 * P.width) + i) * (CHAIN.padded_columns * CHAIN_SLAB_BYTES)
                       : step_weights(args.weights, i, column),
              bytes, shared.full(stage));
}

DEVICE void produce(const Arguments &args, SharedMemory shared, int units) {
#pragma unroll 1
  for (int part = 0; part < P.stages; ++part) load_part(args, shared, part, part);
  await_predecessors();
  if (units <= gridDim.x) release_successors();

  Position at = {0, 1};
  SetPosition set;
  for (int unit = blockIdx.x; unit < units; unit += gridDim.x, set.advance()) {
    const Pixel pixel = pixel_at(args, first_row_of(args, unit, units));
    barrier_wait(shared.rows_empty(set.stage), set.parity ^ 1);
    barrier_arrive_expecting(shared.rows_full(set.stage), STEPS * STEP_ROW_BYTES);
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step)
      load_step_rows(args, shared.rows(set.stage, step), shared.rows_full(set.stage), step, pixel);
#pragma unroll 1
    for (int part = unit == blockIdx.x ? P.stages : 0; !SHARED.weights_stay && part < PARTS; ++part, at.advance()) {
      barrier_wait(shared.empty(at.stage), at.parity ^ 1);
      load_part(args, shared, at.stage, part);
    }
  }
  prefetch_share(args);
}

// ---- The consumers ----

typedef FollowerSum FollowerSums[1][CHAIN.tile / 2];

typedef Pack<u32, 4> Words;

// An epilogue's constants for each vector of columns. An entry's words lie apart, so that neighbouring lanes read
// neighbouring banks. With no words, it holds nothing.
template <class Constants, class Shared, int WORDS, int OFFSET, int WIDTH, int VECTORS> struct ConstantTable {
  static_assert(!WORDS || sizeof(Constants) == 16 * WORDS, "");
  union Entry {
    Constants constants;
    Words words[WORDS ? WORDS : 1];
  };
  static __device__ __forceinline__ Words &word(SharedMemory shared, int column, int i) {
    u8 *const start = dynamic_shared() + (shared.base - shared_address(dynamic_shared())) + OFFSET;
    return ((Words *)start)[i * VECTORS + (u32)column / WIDTH];
  }
  static __device__ __forceinline__ void fill(const Arguments &args, SharedMemory shared, int columns) {
#pragma unroll 1
    for (int column = threadIdx.x * WIDTH; WORDS && column < columns; column += P.threads * WIDTH) {
      Shared common;
      epilogue_share(args, column, common);
      const Entry entry = {common};
#pragma unroll
      for (int i = 0; i < WORDS; ++i) word(shared, column, i) = entry.words[i];
    }
  }
  static __device__ __forceinline__ void share(const Arguments &args, SharedMemory shared, int column, Shared &common) {
    if constexpr (WORDS) {
      Entry entry;
#pragma unroll
      for (int i = 0; i < WORDS; ++i) entry.words[i] = word(shared, column, i);
      (Constants &)common = entry.constants;
    } else {
      epilogue_share(args, column, common);
    }
  }
};

typedef ConstantTable<EpilogueConstants, EpilogueShared, CHAIN.table_words[0], SHARED.table, P.width,
                      SHARED.rounds * T.columns / P.width>
    LeaderTable;
typedef ConstantTable<follower::EpilogueConstants, follower::EpilogueShared, CHAIN.table_words[1],
                      SHARED.follower_table, CHAIN.width, CHAIN.tile / CHAIN.width>
    FollowerTable;

// Returns the next part's stage once it has come.
DEVICE u32 take_part(SharedMemory shared, Position &at) {
  const u32 stage = at.stage;
  barrier_wait(shared.full(stage), SHARED.weights_stay ? 0 : at.parity);
  at.advance();
  return stage;
}

DEVICE void release_part(SharedMemory shared, u32 stage) {
  if (!SHARED.weights_stay && threadIdx.x % 32 == 0) barrier_arrive(shared.empty(stage));
}

// Starts the follower's products. Each four registers are the operand of one: two words of each of the thread's rows.
DEVICE void follow(FollowerSums &sums, u32 (&operands)[4 * CHUNKS], u32 weights, int column) {
  pin_all(operands);
  wgmma_fence();
#pragma unroll
  for (int slab = 0; slab < SHARED.slabs; ++slab) {
    if (!has_slab(column, slab)) break;
    const u64 b = swizzled_tile<128>(weights + slab * SHARED.slab_bytes);
#pragma unroll
    for (int i = 0; i < 4; ++i) follower_mma(sums[0], operands + 16 * slab + 4 * i, b + 2 * i, 1);
  }
  wgmma_commit();
}

DEVICE void finish_follower(const Arguments &args, SharedMemory shared, FollowerSums &sums, int first_row,
                            int own_row) {
  const int row = first_row + own_row;
#pragma unroll
  for (int c = 0; c < FOLLOWER_CHUNKS; c += 2) {
    const int column = threadIdx.x % 4 * CHAIN.width + chunk_column<CHAIN.width>(c);
    if (column >= CHAIN.columns) break;
    follower::EpilogueShared common;
    FollowerTable::share(args, shared, column, common);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      f32 results[CHAIN.width];
#pragma unroll
      for (int i = 0; i < CHAIN.width; ++i) results[i] = sum_at<CHAIN.width>(sums, c + r, i);
      if (!has_row(args, first_row, own_row + 8 * r)) continue;
      follower::EpilogueLoaded loaded;
      follower::epilogue_load(args, row + 8 * r, column, loaded);
      follower::epilogue_finish(args, row + 8 * r, column, results, loaded, common);
    }
  }
}

DEVICE void consume(const Arguments &args, SharedMemory shared, int units, int group) {
  const int own_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, own_column = threadIdx.x % 4 * P.width;
  const auto has_columns = [&](int column, int c) {
    return P.columns % T.columns == 0 || column + own_column + chunk_column(c) < P.columns;
  };
  const auto is_inside = [&](int row, int column, int c) {
    return has_row(args, row - own_row, own_row + chunk_row(c)) && has_columns(column, c);
  };
  const auto prefetch = [&](int unit, int round) {
    if (args.rows <= P.streamed_rows) return;
    const int row = first_row_of(args, unit + round / SHARED.rounds * gridDim.x, units) + own_row;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      if (has_row(args, row - own_row, own_row + 8 * r))
        prefetch_operands(args, row + 8 * r, round % SHARED.rounds * T.columns, P.columns);
  };
  // The epilogue's operands come into L2 `prefetch` rounds before they are fetched, and that is a round before their
  // use. Loads return in order, so the bias goes first.
  Sums sums;
  EpilogueLoaded loaded[CHUNKS] = {};
  const auto restart = [&](int round) {
    start_sums(sums, args.bias + round * T.columns + own_column, P.has_bias);
    pin_all(sums[0]);
  };
  const auto fetch = [&](int unit, int round) {
    const int row = first_row_of(args, unit, units) + own_row, column = round * T.columns;
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c)
      if (is_inside(row, column, c))
        epilogue_load(args, row + chunk_row(c), column + own_column + chunk_column(c), loaded[c]);
    if (P.prefetch) prefetch(unit, round + P.prefetch);
  };
  await_predecessors();
  restart(0);
  fetch(blockIdx.x, 0);
#pragma unroll 1
  for (int round = 1; round < P.prefetch; ++round) prefetch(blockIdx.x, round);

  // Without a bias, a round's first product overwrites the sums. If the assembler could see that, it would move
  // registers between the products, and serialise them.
  const bool starts_from_sums = P.has_bias || args.rows < 0;
  Position at;
  SetPosition set;
  for (int unit = blockIdx.x; unit < units; unit += gridDim.x, set.advance()) {
    const int row = first_row_of(args, unit, units) + own_row;
    FollowerSums follower_sums;
    start_sums<CHAIN.width>(follower_sums, args.follower_bias + threadIdx.x % 4 * CHAIN.width, CHAIN.has_bias);
    pin_all(follower_sums[0]);
    u32 operands[4 * CHUNKS] = {}, follower_stage = 0;
    barrier_wait(shared.rows_full(set.stage), set.parity);
#pragma unroll 1
    for (int round = 0; round < SHARED.rounds; ++round) {
      // The follower's products of the last round are still running.
      const u32 stage = take_part(shared, at);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < STEPS * P.slices; ++i) {
        const int step = i / P.slices, slice = i % P.slices;
        mma(sums[0], swizzled_tile<P.step_bytes>(shared.rows(set.stage, step) + group * 64 * P.step_bytes) + 2 * slice,
            swizzled_tile<P.step_bytes>(shared.stage(stage) + step * TILE_WEIGHT_BYTES) + 2 * slice,
            i || starts_from_sums);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin_all(sums[0]), pin_all(operands);
      const bool is_last = round == SHARED.rounds - 1;
      if (round) release_part(shared, follower_stage);
      release_part(shared, stage);
      if (is_last && threadIdx.x % 32 == 0) barrier_arrive(shared.rows_empty(set.stage));

      const int column = round * T.columns;
      EpilogueShared common = {};
#pragma unroll
      for (int c = 0; c < CHUNKS; ++c) {
        const int place = column + own_column + chunk_column(c);
        if (c % 2 == 0 && has_columns(column, c)) LeaderTable::share(args, shared, place, common);
        f32 results[P.width];
#pragma unroll
        for (int i = 0; i < P.width; ++i) results[i] = sum_at(sums, c, i);
        Pack<u32, 4> words = {};
        if (is_inside(row, column, c))
          words = epilogue_finish(args, row + chunk_row(c), place, results, loaded[c], common).words;
#pragma unroll
        for (int w = 0; w < 4; ++w) operands[c / 2 * 8 + 2 * w + c % 2] = follower_operand(words.at[w]);
      }
      if (P.has_bias) restart(is_last ? 0 : round + 1);
      fetch(is_last ? unit + gridDim.x : unit, is_last ? 0 : round + 1);
      follower_stage = take_part(shared, at);
      follow(follower_sums, operands, shared.stage(follower_stage), column);
    }
    wgmma_wait<0>();
    pin_all(follower_sums[0]), pin_all(operands);
    release_part(shared, follower_stage);
    finish_follower(args, shared, follower_sums, row - own_row, own_row);
  }
}

KERNEL(P.threads, T.occupancy) {
  const SharedMemory shared = {(shared_address(dynamic_shared()) + GEMM_ALIGNMENT - 1) & -(u32)GEMM_ALIGNMENT};
  const int units = (args.rows + args.unit_rows - 1) / args.unit_rows, group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (threadIdx.x == CONSUMERS) prefetch_maps(args);
  if (threadIdx.x == 0) {
    set_up_ring<P.stages + CHAIN.row_sets>(shared, 4 * T.groups);
    fence_async_proxy();
  }
  LeaderTable::fill(args, shared, P.columns);
  FollowerTable::fill(args, shared, CHAIN.columns);
  __syncthreads();
  if (group < T.groups) {
    if constexpr (P.consumer_registers > 0) registers_raise<P.consumer_registers>();
    consume(args, shared, units, group);
  } else {
    if constexpr (P.consumer_registers > 0) registers_lower<P.producer_registers>();
    if (threadIdx.x == CONSUMERS) produce(args, shared, units);
  }
}
