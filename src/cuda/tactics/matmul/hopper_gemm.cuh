// Convolutions and matmuls as an implicit GEMM on Hopper's tensor cores.
//
// The algorithm. Blocks are persistent. One producer thread fills a ring of stages in shared memory, a step of K at a
// time: rows of the input by TMA (in im2col mode for a convolution), and weights that the host laid out as they lie in
// a stage. The consumer warpgroups multiply, together on one tile or, with `turns`, in ping-pong, so that one's
// epilogue runs under the other's products. The host also orders the weights' columns so that a thread ends up with
// `width` neighbouring ones, and stores them as one vector.
//
// The kinds of product:
// - K is one or two segments, each with its own input, so a sum of two convolutions is one GEMM.
// - In a grouped convolution a tile is a slab of whole groups, which reads its own channels alone.
// - A transposed convolution is a plain one for each phase: the outputs that leave one residue by the stride.
// - A `batched` product has an activation for its second operand, which TMA fetches too. With `b_dealt`, it takes a
//   pair of every `width` columns at a time. Otherwise they come in their natural order, and the four threads of a row
//   trade sums before the epilogue.
// - A `gated` tile has one product in its first half and another of the same input in its second, whose epilogue feeds
//   the first one's.
// - A tile of `head`s has the rows of one sequence, and one head from each of three sections of the columns.
// - Before a pool, a tile's blocks of rows come from neighbouring lines of the result, and places count only the first.
// - The tensor cores keep FP8 sums to about 14 bits, so long ones are promoted: added to float32 sums every few steps.
//
// Most layers are bound by what they fetch from L2, and three options fetch less. Two `paired` blocks, on neighbouring
// rows, each fetch half of the weights for both. With `resident`, a block keeps to one tile of columns, whose weights
// stay in shared memory. With `strips`, a stage holds a strip of pixels that serves a whole row of the window: each tap
// reads it from a later pixel on. A line of the image then has `strip_gap` more places than results, for the padding
// between it and the next line, and what is computed there is dropped. Where there are too few tiles for the card, K is
// split: see hopper_gemm_partial.cuh.
//
// The barrier protocol.
// - full[s]: the producer arrives, expecting the stage's bytes, and the copies complete it. Consumers wait for it
//   before they multiply.
// - empty[s]: each warp that reads the stage arrives once its products are done, in both blocks of a pair. The producer
//   waits for it before it fills the stage again, and in a pair also before it ends.
// - delivered: with `split`, it expects the inbox's bytes from the other blocks' stores.
// - Named barrier 1 + g: with `turns`, warpgroup g waits there until the one before has issued its last products. With
//   a `stagger`, it does so that many steps before the end of their common tile. The warpgroups then finish one after
//   another, and part of each epilogue runs under the others' products.

#include "hopper_tile.cuh"

#include "hopper_gemm_units.cuh"

constexpr GemmShared SHARED = gemm_shared(P);
constexpr int RESULT_CHUNKS = CHUNKS >> P.gated;
constexpr bool TRADES = P.batched && !P.b_dealt;
static_assert((2 * P.stages + 1) * 8 <= GEMM_BARRIER_BYTES, "");
static_assert(!P.b_transposed || (P.element_bytes == 2 && P.step_bytes == 128 && T.columns % (64 << T.paired) == 0),
              "wgmma transposes only 16-bit operands, in whole panels");
static_assert(P.stagger < P.stages && !(P.stagger && (T.turns || T.tail || P.promotion)),
              "the ring holds the last steps of one sum");
static_assert(!P.batched || P.width == 4 || P.width == 8, "threads trade sums in one round or two");

struct SharedMemory {
  u32 base;
  __device__ u32 rows(u32 s) const { return base + s * SHARED.stage_bytes; }
  __device__ u32 weights(u32 s, u32 step) const {
    return T.resident ? base + SHARED.resident + step * SHARED.weight_bytes : rows(s + 1) - SHARED.weight_bytes;
  }
  __device__ u32 inbox() const { return base + SHARED.inbox; }
  __device__ u32 full(u32 s) const { return base + SHARED.barriers + 8 * s; }
  __device__ u32 empty(u32 s) const { return full(P.stages + s); }
  __device__ u32 delivered() const { return full(2 * P.stages); }
};

#include "hopper_gemm_partial.cuh"

#include "hopper_gemm_additions.cuh"

#include "hopper_gemm_kept.cuh"

DEVICE void set_up(const Arguments &args, SharedMemory shared) {
  if (threadIdx.x == CONSUMERS) prefetch_maps(args);
  if (threadIdx.x == 0) {
    set_up_ring<P.stages>(shared, 4 * TILE_GROUPS << T.paired);
    if (SHARED.inbox_bytes) {
      barrier_init(shared.delivered(), 1);
      barrier_arrive_expecting(shared.delivered(), SHARED.inbox_bytes);
    }
    fence_async_proxy();
  }
  if (CLUSTER > 1)
    cluster_arrive_with_barriers(), cluster_wait();
  else
    __syncthreads();
}

// ---- The producer ----

// With strips, that of the step's first tap.
DEVICE Slice slice_of(const Unit &unit, u32 step) {
  const GemmSegment s = P.first;
  if (!P.transposed)
    return slice_of_window(
        s, step + (P.strip_taps > 1 ? step / s.channel_steps * (P.strip_taps - 1) * s.channel_steps : 0));
  const Phase phase = phase_of(unit.part);
  const u32 across = P.strip_taps > 1 ? 1 : phase.x.taps, slot = step / s.channel_steps, line = slot / across;
  const int x = slot % across, y = line % phase.y.taps, z = line / phase.y.taps, channel_step = step % s.channel_steps;
  const int tap_line = (phase.z.last_tap - z * s.z.stride) * s.y.taps + phase.y.last_tap - y * s.y.stride;
  return {channel_step * (P.step_bytes / P.element_bytes), phase.z.start + z - axis_corner(s.z, true),
          phase.y.start + y - axis_corner(s.y, true), phase.x.start + x - axis_corner(s.x, true),
          (tap_line * s.x.taps + phase.x.last_tap - x * s.x.stride) * s.channel_steps + channel_step};
}

DEVICE void load_sections(u32 to, const u8 *weights, u32 full, int rank) {
  constexpr int BYTES = P.head * P.step_bytes, HALF = BYTES / 2;
#pragma unroll
  for (int s = 0; s < 3; ++s) {
    const u8 *from = weights + section_start(s) * P.step_bytes;
    if (T.paired)
      bulk_multicast(to + s * BYTES + rank * HALF, from + rank * HALF, HALF, full, 3);
    else
      bulk_load(to + s * BYTES, from, BYTES, full);
  }
}

// A pair of blocks, and a gated tile, take the weights in halves.
DEVICE void load_weights(const Arguments &args, SharedMemory shared, int rank, u32 stage, const Unit &unit, int step) {
  constexpr int HALF = TILE_WEIGHT_BYTES / 2, TAP_PACE = (P.transposed ? -P.first.x.stride : 1) * P.first.channel_steps;
  const u32 full = shared.full(stage);
  barrier_arrive_expecting(full, SHARED.row_bytes + SHARED.weight_bytes);
#pragma unroll
  for (int tap = 0; tap < P.strip_taps; ++tap) {
    const int slice = slice_of(unit, step).weights + tap * TAP_PACE;
    const u8 *first = step_weights(args.weights, slice, unit.column);
    const u8 *second = P.gated ? step_weights(gate_weights(args), slice, unit.column) : first + HALF;
    const u32 to = shared.weights(stage, step) + tap * TILE_WEIGHT_BYTES;
    if (P.head) {
      load_sections(to, first, full, rank);
    } else if (T.paired) {
      bulk_multicast(to + rank * HALF, P.gated ? (rank ? second : first) : first + rank * HALF, HALF, full, 3);
    } else {
      bulk_load(to, first, P.gated ? HALF : 2 * HALF, full);
      if (P.gated) bulk_load(to + HALF, second, HALF, full);
    }
  }
}

template <class... Place> DEVICE void load_box(const Arguments &args, u32 to, u32 full, Place... place) {
  if (T.paired)
    tma_multicast(to, second_map(args), full, 3, place...);
  else
    tma_load(to, second_map(args), full, place...);
}

DEVICE void load_matrices(const Arguments &args, SharedMemory shared, int rank, u32 stage, const Unit &unit, int step) {
  constexpr int BOX_COLUMNS = P.b_transposed ? 64 : P.b_dealt ? 2 * T.columns / P.width : T.columns >> T.paired;
  constexpr int BOXES = T.columns / BOX_COLUMNS >> T.paired;
  const u32 full = shared.full(stage);
  const int k = step * (P.step_bytes / P.element_bytes);
  const int inner = (u32)unit.part % args.inner_batches, outer = (u32)unit.part / args.inner_batches;
  barrier_arrive_expecting(full, SHARED.row_bytes + SHARED.weight_bytes);
  tma_load(shared.rows(stage), args.first, full, k, unit.row, P.a_batch_axes & 1 ? inner : 0,
           P.a_batch_axes & 2 ? outer : 0);
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    const int within = ((T.paired ? rank * BOXES : 0) + box) * BOX_COLUMNS, column = unit.column + within;
    const u32 to = shared.weights(stage, 0) + within * P.step_bytes;
    const int x = P.b_transposed ? column : k, y = P.b_transposed ? k : column;
    const int z = P.b_batch_axes & 1 ? inner : 0, w = P.b_batch_axes & 2 ? outer : 0;
    if (P.b_dealt)
      load_box(args, to, full, k, within / BOX_COLUMNS * 2, unit.column / P.width, z, w);
    else
      load_box(args, to, full, x, y, z, w);
  }
}

DEVICE void produce(const Arguments &args, SharedMemory shared, const Work &work) {
  // Weights do not depend on the kernel before this one, so the ring is primed with them while it ends. That has often
  // ended already, and the first rows would then queue behind any further stages.
  constexpr int MOST_PRIMED = 2;
  static_assert(MOST_PRIMED <= P.stages, "");
  const bool idle = T.tail && work.first >= work.units;
  Unit unit = unit_at(args, work, idle ? 0 : work.first);
  int primed = P.batched || idle ? 0 : min(MOST_PRIMED, unit.end_step - unit.first_step);
#pragma unroll 1
  for (int s = 0; s < primed; ++s) load_weights(args, shared, work.rank, s, unit, unit.first_step + s);
  await_predecessors();
  // Letting the next kernel in early only measured faster where each block has one tile.
  if (work.units <= work.stride) release_successors();

  Position at;
  for (int index = work.first; index < work.units; index += work.stride) {
    unit = unit_at(args, work, index);
    Pixel pixel = pixel_at(args, unit.row);
    pixel.first_channel = unit.column / T.columns * P.slab_channels;
#pragma unroll 1
    for (int step = unit.first_step; step < unit.end_step; ++step, at.advance()) {
      if (primed) {
        --primed;
      } else {
        barrier_wait(shared.empty(at.stage), at.parity ^ 1);
        if (P.batched)
          load_matrices(args, shared, work.rank, at.stage, unit, step);
        else if (T.resident && index != work.first)
          barrier_arrive_expecting(shared.full(at.stage), SHARED.row_bytes);
        else
          load_weights(args, shared, work.rank, at.stage, unit, step);
      }
      if (P.transposed)
        load_rows(P.first, args.first, shared.rows(at.stage), shared.full(at.stage), slice_of(unit, step), pixel);
      else if (!P.batched)
        load_step_rows(args, shared.rows(at.stage), shared.full(at.stage), slice_of(unit, step).weights, pixel);
    }
  }
  // Issued any earlier, this holds up the loads behind it.
  prefetch_share(args);
  // Small blocks would crowd onto the multiprocessors that are free first.
  if (args.next_is_large) release_successors();

  // The other block still arrives at this one's barriers, so this one must outlast that.
  for (int s = 0; T.paired && s < P.stages; ++s, at.advance()) barrier_wait(shared.empty(at.stage), at.parity ^ 1);
}

// ---- The consumers ----

DEVICE void release_stage(SharedMemory shared, u32 stage) {
  const u32 lane = threadIdx.x % 32;
  if (T.paired && lane < 2) barrier_arrive_remote(cluster_address(shared.empty(stage), lane));
  if (!T.paired && lane == 0) barrier_arrive(shared.empty(stage));
}

// Leaves the last step's products in flight, and returns its stage.
template <class Start>
DEVICE u32 multiply(Sums &sums, SharedMemory shared, Position &at, int first_step, int steps, int first_row,
                    Start start_step) {
  u32 previous = 0;
  pin_sums(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, at.advance()) {
    const u32 rows = shared.rows(at.stage) + first_row * P.step_bytes;
    const u32 weights = shared.weights(at.stage, first_step + step);
    barrier_wait(shared.full(at.stage), at.parity);
    start_step(step, sums, rows, weights);
    wgmma_commit();
    wgmma_wait<1>();
    if (step) release_stage(shared, previous);
    previous = at.stage;
  }
  return previous;
}

DEVICE void finish_products(Sums &sums, SharedMemory shared, u32 last_stage) {
  wgmma_wait<0>();
  pin_sums(sums);
  release_stage(shared, last_stage);
}

// While one warpgroup adds, the tensor cores work for another.
template <class Start>
DEVICE void multiply_and_promote(Sums &sums, SharedMemory shared, Position &at, int steps, int first_row,
                                 Start start_step) {
  static_assert(!P.promotion || !T.turns, "in ping-pong, no other warpgroup would have products ready");
#pragma unroll 1
  for (int step = 0; step < steps; step += P.promotion) {
    Sums partial = {};
    finish_products(partial, shared,
                    multiply(partial, shared, at, step, min(P.promotion, steps - step), first_row, start_step));
#pragma unroll
    for (int i = 0; i < T.blocks * T.columns / 2; ++i)
      sums[i % T.blocks][i / T.blocks] += partial[i % T.blocks][i / T.blocks];
  }
}

DEVICE void prefetch_unit(const Arguments &args, const Work &work, int index, int own_row) {
  if (index >= work.units) return;
  const Unit unit = unit_at(args, work, index);
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r)
    if (const int place = unit.row + own_row + chunk_row(r); has_result(args, place, unit.part))
      prefetch_operands(args, result_row(args, place, unit.part + chunk_line(r)), unit.column, args.columns);
}

// Where the columns of a chunk that end up with this thread start.
DEVICE int own_column() {
  const int quarter = threadIdx.x % 4;
  return (TRADES && P.width == 4 ? quarter % 2 * 2 + quarter / 2 : quarter) * P.width;
}

// In their natural order, a thread has a pair of every 8 columns. Transposing the pairs among the row's four threads
// gives each `width` neighbours.
DEVICE void trade_columns(f32 (&results)[P.width]) {
#pragma unroll
  for (int distance = 1; 2 * distance < P.width; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int low = 0; low < P.width; ++low) {
      const int high = low | 2 * distance;
      if (low == high) continue;
      const f32 received = __shfl_xor_sync(~0u, upper ? results[low] : results[high], distance);
      results[low] = upper ? received : results[low];
      results[high] = upper ? results[high] : received;
    }
  }
}

// `column` is the thread's first among the packed weights'.
DEVICE void start_from_bias(const Arguments &args, Sums &sums, int column, bool with_bias) {
  constexpr int SECTION_CHUNKS = RESULT_CHUNKS / (P.head ? 3 : 1);
#pragma unroll
  for (int c = 0; c < RESULT_CHUNKS; c += SECTION_CHUNKS)
    start_sums(sums, args.bias + column + result_column(c), with_bias, c, SECTION_CHUNKS);
  if (P.gated) start_sums(sums, gate_bias(args) + column, with_bias, RESULT_CHUNKS, RESULT_CHUNKS);
}

// For each chunk past those `ahead`, the chunk after which its epilogue's operands are fetched. They come in a few
// batches, into the registers that finished chunks leave, since a wait for one load is often a wait for all.
struct LateFetches {
  int after[OWN_CHUNKS] = {};

  __device__ constexpr LateFetches() {
    constexpr int GROWTH = sizeof(EpilogueLoaded) <= 2 * P.width ? 2 : 1;
    for (int done = 1, next = P.ahead; next < OWN_CHUNKS; ++done) {
      const int room = P.ahead + GROWTH * done;
      if (done < next && room < OWN_CHUNKS) continue;
      while (next < room && next < OWN_CHUNKS) after[next++] = done - 1;
    }
  }
};

DEVICE void consume(const Arguments &args, SharedMemory shared, const Work &work, int group) {
  const int first_row = T.turns ? 0 : group * 64 * T.blocks / LINES,
            first_chunk = T.split > 1 ? work.rank * OWN_CHUNKS : 0;
  const int own_row = first_row + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4, within = own_column();
  const int stride = (T.turns ? T.groups : 1) * work.stride,
            first_unit = work.first + (T.turns ? group * work.stride : 0);
  Addition addition;
  addition.start(args, shared);
  Position at;
  if (T.turns) at.skip(group * steps_of(args, 0));
  Kept kept(args, work, first_unit, own_row, within);
  for (int index = first_unit; index < work.units; index += stride) {
    const Unit unit = unit_at(args, work, index);
    const int row = unit.row + own_row, steps = unit.end_step - unit.first_step;
    const int column = (P.slab_columns ? unit.column / T.columns * P.slab_columns : unit.column) + within;
    const auto has_columns = [&](int chunk) {
      if (P.slab_columns) return P.slab_columns == T.columns || within + chunk_column(chunk) < P.slab_columns;
      return (P.columns && P.columns % RESULT_COLUMNS == 0) || column + chunk_column(chunk) < args.columns;
    };
    const auto is_inside = [&](int chunk) {
      return has_result(args, row + chunk_row(chunk), unit.part) && has_columns(chunk);
    };
    const auto row_of = [&](int chunk) {
      return result_row(args, row + chunk_row(chunk), unit.part + chunk_line(chunk));
    };
    EpilogueLoaded loaded[OWN_CHUNKS];
    const auto fetch = [&](int c, bool whole) {
      const int chunk = first_chunk + c;
      if (c >= P.ahead) loaded[c] = {}; // or its registers would be taken from the start
      if (whole || is_inside(chunk)) epilogue_load(args, row_of(chunk), column + result_column(chunk), loaded[c]);
    };

    Sums sums;
    const bool with_bias = P.has_bias && unit.first_step == 0;
    start_from_bias(args, sums, unit.column + within, with_bias);
    await_predecessors();
    addition.begin(args, unit, unit.row + first_row);
    // The watches for overflow end with this scope. If they outlasted it, they could keep every sum in its register.
    {
      EpilogueShared common;
      FoldedNorms norms(args, sums, row, column, first_chunk, with_bias);
      GateShared gate_common;
      // Loads return in order, so those that L1 can answer go first.
      if (!P.lending && has_columns(first_chunk)) kept.share(args, 0, column + result_column(first_chunk), common);
      const Lent lent([&](int chunk, EpilogueShared &to) {
        if (has_columns(chunk)) epilogue_share(args, column + result_column(chunk), to, min(row, args.rows - 1));
      });
      if (P.keeping) kept.advance(args, work, index + stride, loaded);
#pragma unroll
      for (int c = 0; !P.keeping && c < P.ahead; ++c) fetch(c, false);
      if (P.prefetch && args.rows > P.streamed_rows) {
        if (P.ahead < RESULT_CHUNKS && index == first_unit) prefetch_unit(args, work, index, own_row);
        prefetch_unit(args, work, index + (1 + P.keeping) * stride, own_row);
      }

      const auto start_step = [&](int step, Sums &into, u32 rows, u32 weights) {
        if (P.stagger && group && step == steps - P.stagger) named_barrier_sync(1 + group, 256);
        addition.start_products(args, into, rows, weights);
      };
      if constexpr (P.promotion) {
        multiply_and_promote(sums, shared, at, steps, first_row, start_step);
      } else {
        if (T.turns && index != work.first) named_barrier_sync(1 + group, 256);
        const u32 last_stage = multiply(sums, shared, at, 0, steps, first_row, start_step);
        if (P.stagger && group + 1 < T.groups) named_barrier_arrive(2 + group, 256);
        if (T.turns && index + work.stride < work.units) named_barrier_arrive(1 + (group + 1) % T.groups, 256);
        finish_products(sums, shared, last_stage);
        if (T.turns) at.skip((T.groups - 1) * steps_of(args, 0));
      }

      Sum own[OWN_CHUNKS][P.width];
      if constexpr (T.split > 1) exchange(sums, shared, work.rank, own);
      if constexpr (T.tail)
        if (unit.tail >= 0 && !gather_pieces(args, work, unit.tail, sums)) break;
      norms.settle();
      const auto finish_chunks = [&](bool whole) __attribute__((always_inline)) {
        constexpr LateFetches LATE;
#pragma unroll
        for (int c = 0; c < OWN_CHUNKS; ++c) {
          const int chunk = first_chunk + c, place = column + result_column(chunk);
          if (P.lending && c % THREAD_ROWS == 0)
            lent.borrow(c, common);
          else if (c && c % THREAD_ROWS == 0 && (whole || has_columns(chunk)))
            kept.share(args, c, place, common);
          f32 results[P.width], gates[P.width];
#pragma unroll
          for (int i = 0; i < P.width; ++i) {
            results[i] = T.split > 1 ? own[c][i] : sum_at(sums, c, i);
            gates[i] = sum_at(sums, c + P.gated * RESULT_CHUNKS, i);
          }
          if (TRADES) trade_columns(results);
          Packed packed = {};
          // A full tile has more rows than that. Without some branches, the assembler leaves all the stores until last.
          if (whole ? args.rows > c / 4 : is_inside(chunk)) {
            repair_columns(args, row_of(chunk), place, results);
            norms.scale(c, results), norms.scale(c, gates);
            if (P.gated) finish_gate(args, row_of(chunk), place, gates, gate_common, loaded[c]);
            packed = epilogue_finish(args, row_of(chunk), place, results, loaded[c], common);
            norms.note(c, packed);
          }
#pragma unroll
          for (int later = P.ahead; later < OWN_CHUNKS; ++later)
            if (LATE.after[later] == c) fetch(later, whole);
          addition.note(args, c, place, packed);
        }
      };
      if (P.long_ending && (P.full_tiles || unit.row + P.rows <= args.rows) &&
          ((P.columns && P.columns % RESULT_COLUMNS == 0) || unit.column + RESULT_COLUMNS <= args.columns))
        finish_chunks(true);
      else
        finish_chunks(false);
    }
    addition.finish(args, shared, work.rank, row, column);
    if (T.split > 1 || P.across > 1) break; // the grid has a cluster for each unit
  }
}

// A block without work holds its multiprocessor until the next kernel's blocks have found their places.
DEVICE void stand_by(const Arguments &args) {
  constexpr u32 LAUNCH_CYCLES = 2200;
  if (threadIdx.x) return;
  await_predecessors();
  release_successors();
  prefetch_share(args);
  pause_for(LAUNCH_CYCLES);
}

KERNEL(P.threads, T.occupancy) {
  const SharedMemory shared = {(shared_address(dynamic_shared()) + GEMM_ALIGNMENT - 1) & -(u32)GEMM_ALIGNMENT};
  const Work work = work_of_block(args);
  const bool idle = !T.tail && work.first >= work.units;
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);

  set_up(args, shared);
  // The compiler lays out the last branch first, so the producer starts without a miss in the instruction cache.
  if (group < T.groups) {
    if (idle) return stand_by(args);
    if constexpr (P.consumer_registers > 0) registers_raise<P.consumer_registers>();
    consume(args, shared, work, group);
  } else {
    if constexpr (P.consumer_registers > 0) registers_lower<P.producer_registers>();
    if (threadIdx.x == CONSUMERS && !idle) produce(args, shared, work);
  }
}
