// Where the tiles of portable_gemm.cuh come from, and how they get into shared memory.
//
// K is counted in chunks of 16 bytes: those of the first tap's channels, then the next tap's, and so on. A stage holds
// KB bytes of K, for the tile's rows of A and then for its columns of B. Each thread copies one chunk of several rows.
#pragma once

#include "chunks.cuh"

constexpr BlockTiling T = P.tiling;
constexpr BlockShared SHARED = block_shared(P);
constexpr int WM = T.warp_rows, WN = T.warp_columns, KB = T.step_bytes;
constexpr int PER_CHUNK = CHUNK_BYTES / P.element_bytes, DEPTH = KB / P.element_bytes, AXES = P.spatial ? P.spatial : 1;
constexpr int A_CHUNKS = KB / CHUNK_BYTES, B_CHUNKS = P.b_transposed ? P.columns / PER_CHUNK : A_CHUNKS; // in a row
constexpr int A_ROWS_PER_PASS = P.threads / A_CHUNKS, A_PASSES = (P.rows + A_ROWS_PER_PASS - 1) / A_ROWS_PER_PASS;
constexpr int B_ROWS_PER_PASS = P.threads / B_CHUNKS,
              B_PASSES = (SHARED.b_rows + B_ROWS_PER_PASS - 1) / B_ROWS_PER_PASS;

static_assert(WM % 16 == 0 && WN % 16 == 0 && P.rows == T.warps_m * WM && P.columns == T.warps_n * WN, "");
static_assert((P.threads & (P.threads - 1)) == 0 && A_ROWS_PER_PASS % 8 == 0, "each pass has the first one's swizzle");
static_assert(KB == 64 || KB == 128, "");

// Tensor cores leave results 2q and 2q + 1 of every 8 with the q-th lane of four. For a direct epilogue, B's rows are
// put in an order that gives each lane a vector of neighbouring columns. It only moves bits, so the order of a sum of
// rows with different bits is the sum of their orders.
DEVICE int column_of_row(u32 row) {
  if (!T.direct) return row;
  const u32 within = row % (4 * P.width);
  return row - within + within % 8 / 2 * P.width + within / 8 * 2 + within % 2;
}

// The place of a chunk in a tile with K innermost. Eight rows' chunks of one number fall in different banks.
DEVICE u32 swizzled(u32 row, u32 chunk) { return row * KB + (chunk ^ row / (128 / KB) % A_CHUNKS) * 16; }

// ---- Which tile ----

// `part` is the matrix of a batch, or the phase of a transposed convolution.
struct Tile {
  int row, column, group, part;
  int number, piece, first_step, end_step;
};

DEVICE Tile tile_at(const Arguments &args, u32 place) {
  const u32 column_tiles = (args.columns + P.columns - 1) / P.columns, rest = place / column_tiles;
  const int column = place % column_tiles * P.columns;
  if (!P.batched)
    return {int(rest / P.groups / P.phases * P.rows), column, int(rest % P.groups), int(rest / P.groups % P.phases)};
  const u32 row_tiles = (args.rows + P.rows - 1) / P.rows;
  return {int(rest % row_tiles * P.rows), column, 0, int(rest / row_tiles)};
}

DEVICE Tile tile_of_block(const Arguments &args) {
  const u32 place = args.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const u32 steps = (args.chunks + A_CHUNKS - 1) / A_CHUNKS;
  Tile tile = tile_at(args, place / args.pieces);
  tile.number = place / args.pieces, tile.piece = place % args.pieces;
  tile.first_step = tile.piece * steps / args.pieces, tile.end_step = (tile.piece + 1) * steps / args.pieces;
  return tile;
}

// A transposed convolution is one plain convolution for each phase: the outputs whose position leaves one residue by
// the stride. Position q of the phase reads input q * `scale` + `shift` + slot * `pace`, for `slots` slots.
struct Phase {
  int positions, residue, scale, shift, pace, slots;
};

DEVICE Phase phase_of(const Arguments &args, int which, u32 phases) {
  const Axis a = axis_of(args, which);
  if (!P.transposed) return {a.output, 0, a.stride, -a.before, a.dilation, a.taps};
#pragma unroll
  for (int i = P.spatial - 1; i > 0; --i)
    if (i > which) phases /= axis_of(args, i).stride;
  const int phase = phases % a.stride, residue = ((phase - a.before) % a.stride + a.stride) % a.stride;
  int first_tap = 0;
  while (first_tap < a.spacing && first_tap * a.dilation % a.stride != phase) ++first_tap;
  return {(a.output + a.stride - 1) / a.stride,
          residue,
          1,
          (residue + a.before - first_tap * a.dilation) / a.stride,
          -a.spacing * a.dilation / a.stride,
          first_tap < a.spacing ? (a.taps - first_tap + a.spacing - 1) / a.spacing : 0};
}

// What a thread keeps of the rows that it copies. Offsets count chunks.
struct Source {
  const Chunk *a, *b;
  Offset rows[A_PASSES];
  int positions[A_PASSES][AXES];
  Phase phases[AXES];
  int columns_left;
};

// Rows past the end repeat the last one, and are never stored.
DEVICE u32 row_of_pass(const Arguments &args, Tile tile, int pass) {
  return min(tile.row + pass * A_ROWS_PER_PASS + int(threadIdx.x / A_CHUNKS), args.rows - 1);
}

DEVICE void find_source(const Arguments &args, Tile tile, Source &s) {
  s.a =
      (const Chunk *)args.a + (P.batched ? a_batch_offset(args, tile.part) : tile.group * (args.channels / PER_CHUNK));
#pragma unroll
  for (int i = 0; i < P.spatial; ++i) s.phases[i] = phase_of(args, i, tile.part);
#pragma unroll
  for (int pass = 0; pass < A_PASSES; ++pass) {
    u32 rest = row_of_pass(args, tile, pass);
    s.rows[pass] = 0;
#pragma unroll
    for (int i = P.spatial - 1; i >= 0; --i) {
      s.positions[pass][i] = int(rest % s.phases[i].positions) * s.phases[i].scale + s.phases[i].shift;
      s.rows[pass] += s.positions[pass][i] * (Offset)axis_of(args, i).step;
      rest /= s.phases[i].positions;
    }
    s.rows[pass] += (Offset)rest * (Offset)args.a_step;
  }

  const int row = column_of_row(threadIdx.x / B_CHUNKS), chunk = threadIdx.x % B_CHUNKS;
  s.b = (const Chunk *)args.b + chunk + (i64)row * args.b_step +
        (P.batched ? b_batch_offset(args, tile.part)
                   : (i64)(tile.part * P.groups + tile.group) * args.columns * args.b_step) +
        (P.b_transposed ? tile.column / PER_CHUNK : (i64)tile.column * args.b_step);
  s.columns_left = args.columns - tile.column - (P.b_transposed ? chunk * PER_CHUNK : row);
}

// ---- Copying ----

// Of a thread's chunks, A's come first.
DEVICE bool has_chunk(int number) {
  const int rows_left = P.rows - number * A_ROWS_PER_PASS;
  return number < A_PASSES ? rows_left >= A_ROWS_PER_PASS || threadIdx.x / A_CHUNKS < rows_left
                           : SHARED.b_rows >= B_ROWS_PER_PASS || threadIdx.x / B_CHUNKS < SHARED.b_rows;
}

DEVICE u32 chunk_place(int number) {
  const u32 first = swizzled(threadIdx.x / A_CHUNKS, threadIdx.x % A_CHUNKS);
  if (number < A_PASSES) return first + number * A_ROWS_PER_PASS * KB;
  return SHARED.a_bytes + (number - A_PASSES) * B_ROWS_PER_PASS * SHARED.b_pitch +
         (P.b_transposed ? threadIdx.x / B_CHUNKS * SHARED.b_pitch + threadIdx.x % B_CHUNKS * 16 : first);
}

// A step's chunks go through fetch for each, and then commit. Once wait returns, all but the latest stages - 2 steps
// are in shared memory.
#if __CUDA_ARCH__ >= 800
struct Copier {
  template <bool CACHED> __device__ __forceinline__ void fetch(u32 stage, int number, const Chunk *from, int bytes) {
    if (has_chunk(number))
      async_copy<CACHED>(shared_address(dynamic_shared()) + stage + chunk_place(number), from, bytes);
  }
  __device__ __forceinline__ void commit() { async_commit(); }
  __device__ __forceinline__ void wait(u32) { async_wait<T.stages - 2>(); }
};
#else
// Without asynchronous copies, the next step waits in registers.
struct Copier {
  Chunk held[A_PASSES + B_PASSES];

  template <bool CACHED> __device__ __forceinline__ void fetch(u32, int number, const Chunk *from, int bytes) {
    held[number] = load_chunk<P.ragged>(from, has_chunk(number) ? bytes : 0);
  }
  __device__ __forceinline__ void commit() {}
  __device__ __forceinline__ void wait(u32 stage) {
#pragma unroll
    for (int number = 0; number < A_PASSES + B_PASSES; ++number)
      if (has_chunk(number)) *(Chunk *)(dynamic_shared() + stage + chunk_place(number)) = held[number];
  }
};
#endif

// How much of a chunk is wanted, if a row has this many elements from there on.
DEVICE int chunk_bytes(int elements) {
  return P.ragged ? max(min(elements, PER_CHUNK), 0) * P.element_bytes : elements > 0 ? 16 : 0;
}

DEVICE void fetch_a(const Arguments &args, const Source &s, int step, bool wanted, u32 stage, Copier &copier) {
  const u32 per_tap = (args.channels + PER_CHUNK - 1) / PER_CHUNK, own = threadIdx.x % A_CHUNKS;
  // Where steps do not straddle taps, the tap is the same for all threads, which is cheaper.
  u32 tap = !P.spatial ? 0 : (step * A_CHUNKS + (per_tap % A_CHUNKS ? own : 0)) / per_tap;
  const int chunk = step * A_CHUNKS + own - tap * per_tap;
  Offset offset = chunk;
  int moves[AXES];
#pragma unroll
  for (int i = P.spatial - 1; i >= 0; --i) {
    const Axis axis = axis_of(args, i);
    const int slot = i ? tap % axis.slots() : tap;
    tap /= axis.slots();
    if (P.transposed || (i == 0 && per_tap % A_CHUNKS)) wanted &= slot < s.phases[i].slots;
    moves[i] = slot * s.phases[i].pace;
    offset += moves[i] * (Offset)axis.step;
  }
  const bool whole = P.spatial ? !P.ragged : P.whole_steps;
  const int bytes = whole ? 16 : chunk_bytes(args.channels - chunk * PER_CHUNK);
#pragma unroll
  for (int pass = 0; pass < A_PASSES; ++pass) {
    bool inside = wanted;
#pragma unroll
    for (int i = 0; i < P.spatial; ++i)
      if (axis_of(args, i).padded) inside &= (u32)(s.positions[pass][i] + moves[i]) < (u32)axis_of(args, i).input;
    copier.fetch<P.reread>(stage, pass, s.a + (s.rows[pass] + offset), inside ? bytes : 0);
  }
}

// A second product of one tap takes the last steps, so that a sum of two convolutions is one GEMM.
DEVICE void fetch_rows(const Arguments &args, Tile tile, Source &s, int step, bool wanted, u32 stage, Copier &copier) {
  const int own_steps = (args.chunks - P.shortcut_chunks) / A_CHUNKS;
  if (!P.shortcut_chunks || step < own_steps) return fetch_a(args, s, step, wanted, stage, copier);
#pragma unroll
  for (int pass = 0; step == max(own_steps, tile.first_step) && pass < A_PASSES; ++pass)
    s.rows[pass] = shortcut_offset(args, row_of_pass(args, tile, pass)) + threadIdx.x % A_CHUNKS;
#pragma unroll
  for (int pass = 0; pass < A_PASSES; ++pass)
    copier.fetch<false>(stage, pass, shortcut_of(args) + (s.rows[pass] + (step - own_steps) * A_CHUNKS),
                        wanted ? 16 : 0);
}

// Packed weights are padded with zeros to whole steps.
DEVICE void fetch_b(const Arguments &args, const Source &s, int step, bool wanted, u32 stage, Copier &copier) {
  const int depth_left = args.channels - step * DEPTH;
  const Chunk *from = s.b + (P.b_transposed ? (i64)step * DEPTH * args.b_step : step * A_CHUNKS);
#pragma unroll
  for (int pass = 0; pass < B_PASSES; ++pass) {
    const int down = column_of_row(pass * B_ROWS_PER_PASS);
    int bytes;
    if (P.b_transposed)
      bytes = P.whole_steps || down + int(threadIdx.x / B_CHUNKS) < depth_left ? chunk_bytes(s.columns_left) : 0;
    else if (!P.whole_columns && down >= s.columns_left)
      bytes = 0;
    else
      bytes = !P.batched || P.whole_steps ? 16 : chunk_bytes(depth_left - int(threadIdx.x % A_CHUNKS) * PER_CHUNK);
    copier.fetch<false>(stage, A_PASSES + pass, from + (i64)down * args.b_step, wanted ? bytes : 0);
  }
}

// A step that is not `wanted` reads nothing, and leaves zeros.
DEVICE void fetch_step(const Arguments &args, Tile tile, Source &s, int step, bool wanted, u32 stage, Copier &copier) {
  fetch_b(args, s, step, wanted, stage, copier);
  fetch_rows(args, tile, s, step, wanted, stage, copier);
}

// The row of the result that a row of the tile's part is, or -1 if there is none.
DEVICE int result_row(const Arguments &args, Tile tile, int row) {
  if (row >= args.rows) return -1;
  if (!P.transposed) return P.batched ? tile.part * args.rows + row : row;
  u32 rest = row, result = 0, scale = 1;
  bool inside = true;
#pragma unroll
  for (int i = P.spatial - 1; i >= 0; --i) {
    const Axis axis = axis_of(args, i);
    const Phase phase = phase_of(args, i, tile.part);
    const int position = rest % phase.positions * axis.stride + phase.residue;
    inside &= position < axis.output;
    result += position * scale;
    scale *= axis.output;
    rest /= phase.positions;
  }
  return inside ? int(result + rest * scale) : -1;
}
