// Where the tiles of portable_gemm.cuh come from, and how they get into shared memory.
//
// K is counted in chunks of 16 bytes: those of the first tap's channels, then the next tap's, and so on. A stage holds
// KB bytes of K, for the tile's rows of A and then for its columns of B. Each thread copies one chunk of several rows.
#pragma once

#include "chunks.cuh"

constexpr int BM = WARPS_M * WM, BN = WARPS_N * WN, THREADS = 32 * WARPS_M * WARPS_N;
constexpr int PER_CHUNK = 16 / ELEMENT_BYTES, DEPTH = KB / ELEMENT_BYTES, AXES = SPATIAL ? SPATIAL : 1;
constexpr int A_CHUNKS = KB / 16, A_ROWS_PER_PASS = THREADS / A_CHUNKS;

// A B that has its columns innermost stays so, in rows that are padded against bank conflicts.
constexpr int B_CHUNKS = B_TRANSPOSED ? BN / PER_CHUNK : A_CHUNKS, B_ROWS = B_TRANSPOSED ? DEPTH : BN;
constexpr int B_PITCH = B_TRANSPOSED ? (BN + 8) * ELEMENT_BYTES : KB, B_ROWS_PER_PASS = THREADS / B_CHUNKS;
constexpr int A_PASSES = (BM + A_ROWS_PER_PASS - 1) / A_ROWS_PER_PASS;
constexpr int B_PASSES = (B_ROWS + B_ROWS_PER_PASS - 1) / B_ROWS_PER_PASS;
constexpr int A_BYTES = BM * KB, STAGE_BYTES = A_BYTES + B_ROWS * B_PITCH;

// The place of a chunk in a tile with K innermost. Eight rows' chunks of one number fall in different banks.
DEVICE u32 swizzled(u32 row, u32 chunk) { return row * KB + (chunk ^ row / (128 / KB) % A_CHUNKS) * 16; }

// ---- Which tile ----

// `part` is the matrix of a batch, or the phase of a transposed convolution.
struct Tile {
  int row, column, group, part;
};

DEVICE Tile tile_of_block(const Arguments &args) {
  const u32 place = args.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const u32 column_tiles = (args.columns + BN - 1) / BN, rest = place / column_tiles;
  const int column = place % column_tiles * BN;
  if (!BATCHED) return {int(rest / GROUPS / PHASES * BM), column, int(rest % GROUPS), int(rest / GROUPS % PHASES)};
  const u32 row_tiles = (args.rows + BM - 1) / BM;
  return {int(rest % row_tiles * BM), column, 0, int(rest / row_tiles)};
}

// A transposed convolution is one plain convolution for each phase: the outputs whose position leaves one residue by
// the stride. Position q of the phase reads input q * `scale` + `shift` + slot * `pace`, for `slots` slots.
struct Phase {
  int positions, residue, scale, shift, pace, slots;
};

DEVICE Phase phase_of(const Arguments &args, int which, u32 phases) {
  const Axis a = axis_of(args, which);
  if (!TRANSPOSED) return {a.output, 0, a.stride, -a.before, a.dilation, a.taps};
#pragma unroll
  for (int i = SPATIAL - 1; i > 0; --i)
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
  s.a = (const Chunk *)args.a + (BATCHED ? a_batch_offset(args, tile.part) : tile.group * (args.channels / PER_CHUNK));
#pragma unroll
  for (int i = 0; i < SPATIAL; ++i) s.phases[i] = phase_of(args, i, tile.part);
#pragma unroll
  for (int pass = 0; pass < A_PASSES; ++pass) {
    u32 rest = row_of_pass(args, tile, pass);
    s.rows[pass] = 0;
#pragma unroll
    for (int i = SPATIAL - 1; i >= 0; --i) {
      s.positions[pass][i] = int(rest % s.phases[i].positions) * s.phases[i].scale + s.phases[i].shift;
      s.rows[pass] += s.positions[pass][i] * (Offset)axis_of(args, i).step;
      rest /= s.phases[i].positions;
    }
    s.rows[pass] += (Offset)rest * (Offset)args.a_step;
  }

  const int row = threadIdx.x / B_CHUNKS, chunk = threadIdx.x % B_CHUNKS;
  s.b = (const Chunk *)args.b + chunk + (i64)row * args.b_step +
        (BATCHED ? b_batch_offset(args, tile.part)
                 : (i64)(tile.part * GROUPS + tile.group) * args.columns * args.b_step) +
        (B_TRANSPOSED ? tile.column / PER_CHUNK : (i64)tile.column * args.b_step);
  s.columns_left = args.columns - tile.column - (B_TRANSPOSED ? chunk * PER_CHUNK : row);
}

// ---- Copying ----

// Of a thread's chunks, A's come first.
DEVICE bool has_chunk(int number) {
  return number < A_PASSES ? BM >= A_ROWS_PER_PASS || threadIdx.x / A_CHUNKS < BM
                           : B_ROWS >= B_ROWS_PER_PASS || threadIdx.x / B_CHUNKS < B_ROWS;
}

DEVICE u32 chunk_place(int number) {
  const u32 first = swizzled(threadIdx.x / A_CHUNKS, threadIdx.x % A_CHUNKS);
  if (number < A_PASSES) return first + number * A_ROWS_PER_PASS * KB;
  return A_BYTES + (number - A_PASSES) * B_ROWS_PER_PASS * B_PITCH +
         (B_TRANSPOSED ? threadIdx.x / B_CHUNKS * B_PITCH + threadIdx.x % B_CHUNKS * 16 : first);
}

// A step's chunks go through fetch for each, and then commit. Once wait returns, all but the latest STAGES - 2 steps
// are in shared memory.
#if __CUDA_ARCH__ >= 800
struct Copier {
  template <bool CACHED> __device__ __forceinline__ void fetch(u32 stage, int number, const Chunk *from, int bytes) {
    if (has_chunk(number))
      async_copy<CACHED>(shared_address(dynamic_shared()) + stage + chunk_place(number), from, bytes);
  }
  __device__ __forceinline__ void commit() { async_commit(); }
  __device__ __forceinline__ void wait(u32) { async_wait<STAGES - 2>(); }
};
#else
// Without asynchronous copies, the next step waits in registers.
struct Copier {
  Chunk held[A_PASSES + B_PASSES];

  template <bool CACHED> __device__ __forceinline__ void fetch(u32, int number, const Chunk *from, int bytes) {
    held[number] = load_chunk<RAGGED>(from, has_chunk(number) ? bytes : 0);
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
  return RAGGED ? max(min(elements, PER_CHUNK), 0) * ELEMENT_BYTES : elements > 0 ? 16 : 0;
}

DEVICE void fetch_a(const Arguments &args, const Source &s, int step, u32 stage, Copier &copier) {
  const u32 per_tap = (args.channels + PER_CHUNK - 1) / PER_CHUNK, own = threadIdx.x % A_CHUNKS;
  // Where steps do not straddle taps, the tap is the same for all threads, which is cheaper.
  u32 tap = !SPATIAL ? 0 : (step * A_CHUNKS + (per_tap % A_CHUNKS ? own : 0)) / per_tap;
  const int chunk = step * A_CHUNKS + own - tap * per_tap;
  Offset offset = chunk;
  int moves[AXES];
  bool wanted = true;
#pragma unroll
  for (int i = SPATIAL - 1; i >= 0; --i) {
    const Axis axis = axis_of(args, i);
    const int slot = i ? tap % axis.slots() : tap;
    tap /= axis.slots();
    if (TRANSPOSED || (i == 0 && per_tap % A_CHUNKS)) wanted &= slot < s.phases[i].slots;
    moves[i] = slot * s.phases[i].pace;
    offset += moves[i] * (Offset)axis.step;
  }
  const bool whole = SPATIAL ? !RAGGED : WHOLE_STEPS;
  const int bytes = whole ? 16 : chunk_bytes(args.channels - chunk * PER_CHUNK);
#pragma unroll
  for (int pass = 0; pass < A_PASSES; ++pass) {
    bool inside = wanted;
#pragma unroll
    for (int i = 0; i < SPATIAL; ++i)
      if (axis_of(args, i).padded) inside &= (u32)(s.positions[pass][i] + moves[i]) < (u32)axis_of(args, i).input;
    copier.fetch<REREAD>(stage, pass, s.a + (s.rows[pass] + offset), inside ? bytes : 0);
  }
}

#if SHORTCUT_CHUNKS
// A second product of one tap takes the last steps, so that a sum of two convolutions is one GEMM.
DEVICE void fetch_shortcut(const Arguments &args, Tile tile, Source &s, int step, u32 stage, Copier &copier) {
#pragma unroll
  for (int pass = 0; step == 0 && pass < A_PASSES; ++pass)
    s.rows[pass] = shortcut_offset(args, row_of_pass(args, tile, pass)) + threadIdx.x % A_CHUNKS;
#pragma unroll
  for (int pass = 0; pass < A_PASSES; ++pass)
    copier.fetch<false>(stage, pass, (const Chunk *)args.shortcut + (s.rows[pass] + step * A_CHUNKS), 16);
}
#endif

// Packed weights are padded with zeros to whole steps.
DEVICE void fetch_b(const Arguments &args, const Source &s, int step, u32 stage, Copier &copier) {
  const int depth_left = args.channels - step * DEPTH;
  const Chunk *from = s.b + (B_TRANSPOSED ? (i64)step * DEPTH * args.b_step : step * A_CHUNKS);
#pragma unroll
  for (int pass = 0; pass < B_PASSES; ++pass) {
    const int down = pass * B_ROWS_PER_PASS;
    int bytes;
    if (B_TRANSPOSED)
      bytes = WHOLE_STEPS || down + int(threadIdx.x / B_CHUNKS) < depth_left ? chunk_bytes(s.columns_left) : 0;
    else if (!WHOLE_COLUMNS && down >= s.columns_left)
      bytes = 0;
    else
      bytes = !BATCHED || WHOLE_STEPS ? 16 : chunk_bytes(depth_left - int(threadIdx.x % A_CHUNKS) * PER_CHUNK);
    copier.fetch<false>(stage, A_PASSES + pass, from + (i64)down * args.b_step, bytes);
  }
}

DEVICE void fetch_step(const Arguments &args, Tile tile, Source &s, int step, u32 stage, Copier &copier) {
  fetch_b(args, s, step, stage, copier);
#if SHORTCUT_CHUNKS
  const int own_steps = (args.chunks - SHORTCUT_CHUNKS) / A_CHUNKS;
  if (step >= own_steps) return fetch_shortcut(args, tile, s, step - own_steps, stage, copier);
#endif
  fetch_a(args, s, step, stage, copier);
}

// The first blocks bring the next kernel's weights into L2 between them.
DEVICE void prefetch_next_weights(const Arguments &args) {
  constexpr u32 LINE = 128, MOST_BLOCKS = 128;
  if (blockIdx.x >= MOST_BLOCKS) return;
#pragma unroll 1
  for (u32 at = (blockIdx.x * THREADS + threadIdx.x) * LINE; at < args.next0_bytes;
       at += min(gridDim.x, MOST_BLOCKS) * THREADS * LINE)
    prefetch_to_l2(args.next0 + at);
}

// The row of the result that a row of the tile's part is, or -1 if there is none.
DEVICE int result_row(const Arguments &args, Tile tile, int row) {
  if (row >= args.rows) return -1;
  if (!TRANSPOSED) return BATCHED ? tile.part * args.rows + row : row;
  u32 rest = row, result = 0, scale = 1;
  bool inside = true;
#pragma unroll
  for (int i = SPATIAL - 1; i >= 0; --i) {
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
