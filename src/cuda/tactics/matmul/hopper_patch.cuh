// A 2-D convolution of few channels (the leader), whose weights stay in shared memory, and perhaps the pointwise layer
// after it (the follower), which multiplies straight from registers.
//
// The algorithm. Blocks are persistent, and each warpgroup has tiles of its own. A tile is a few squares of 8 x 8
// outputs, each of which is the rows of a wgmma. The patch of inputs under a tile is copied to shared memory once, as
// planes of 16-byte cells that hold 8 channels of a pixel. That is the layout of an unswizzled operand, in which a line
// of a square is one block of 8 rows. So every tap reads the patch in place, and nothing is unfolded. The two halves of
// a step of K may belong to different taps, so the channels need no padding either.
//
// The barrier protocol.
// - The mbarrier completes once, when the weights have come.
// - Named barrier OWN_BARRIER + g is warpgroup g's own. It follows the arrival of a patch, and again the products that
//   read the patch, after which its stage is filled anew.
// - Named barrier 1 + g: warpgroup g waits there until the one before has issued its products. They thus take turns,
//   and one's epilogue runs under another's products.
#include "chunks.cuh"

constexpr PatchTiling T = P.tiling;
constexpr PatchShared SHARED = patch_shared(P);
constexpr int OWN_BARRIER = 8, THREAD_ROWS = 2 * T.squares, TILE_X = SQUARE_SIDE * T.squares;

struct Tile {
  int image, top, left; // of its outputs
};

DEVICE Tile find_tile(const Arguments &args, int index) {
  const u32 tiles_y = (axis_of(args, 0).output + SQUARE_SIDE - 1) / SQUARE_SIDE;
  const u32 tiles_x = (axis_of(args, 1).output + TILE_X - 1) / TILE_X;
  const u32 place = args.backwards ? args.tiles - 1 - index : index;
  return {int(place / tiles_x / tiles_y), int(place / tiles_x % tiles_y * SQUARE_SIDE), int(place % tiles_x * TILE_X)};
}

// The row of the result that the thread has r-th, or -1. Those are two neighbouring lines of each square.
DEVICE int result_row(const Arguments &args, Tile tile, int r) {
  const int y = tile.top + threadIdx.x / 32 % 4 * 2 + r % 2, x = tile.left + r / 2 * SQUARE_SIDE + threadIdx.x % 32 / 4;
  const int height = axis_of(args, 0).output, width = axis_of(args, 1).output;
  return !P.ragged || (y < height && x < width) ? (tile.image * height + y) * width + x : -1;
}

DEVICE bool has_row(int row) { return !P.ragged || row >= 0; }

// Each thread keeps to a few columns of the patch. The copies are one group, even if there is no such tile.
DEVICE void fetch_patch(const Arguments &args, u32 patch, int index) {
  constexpr int COLUMNS = P.span_x * P.vectors, LINES_AT_ONCE = COLUMNS < 128 ? 128 / COLUMNS : 1;
  const Axis down = axis_of(args, 0), across = axis_of(args, 1);
  const Tile tile = find_tile(args, index);
#pragma unroll
  for (int start = 0; start < COLUMNS; start += 128) {
    const u32 i = start + threadIdx.x % 128, vector = i % P.vectors, column = i % COLUMNS / P.vectors;
    if (i >= COLUMNS * LINES_AT_ONCE || index >= args.tiles) break;
    const int first = LINES_AT_ONCE > 1 ? i / COLUMNS : 0;
    const int y = tile.top * P.y.stride - down.before + first, x = tile.left * P.x.stride - across.before + column;
    const u16 *from = args.input + (i64)tile.image * args.image_step + y * down.step + x * across.step + 8 * vector;
    const u32 to = patch + vector * P.plane_bytes + patch_cell(P, first, column) * PATCH_CELL_BYTES;
#pragma unroll
    for (int line = 0; line < P.span_y; line += LINES_AT_ONCE) {
      const bool inside = (u32)x < (u32)across.input && (u32)(y + line) < (u32)down.input;
      if (line + LINES_AT_ONCE <= P.span_y || first + line < P.span_y)
        async_copy<false>(to + line * P.pitch * PATCH_CELL_BYTES, inside ? from + line * down.step : args.input,
                          inside ? 16 : 0);
    }
  }
  async_commit();
}

// A layer's sums for a tile. The host orders the weights' columns so that a thread has vectors of WIDTH neighbours.
template <int COLUMNS, int TILE, int WIDTH> struct Sums {
  static constexpr int VECTORS = TILE / (4 * WIDTH);
  f32 of[T.squares][TILE / 2];

  __device__ __forceinline__ f32 &at(int r, int vector, int i) {
    return of[r / 2][(vector * WIDTH + i) / 2 * 4 + r % 2 * 2 + i % 2];
  }
  static __device__ __forceinline__ int column(int vector) { return (4 * vector + threadIdx.x % 4) * WIDTH; }
  static __device__ __forceinline__ bool has(int vector) {
    return 4 * (vector + 1) * WIDTH <= COLUMNS || column(vector) < COLUMNS;
  }
  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int square = 0; square < T.squares; ++square) pin_all(of[square]);
  }
  __device__ __forceinline__ void start_from(int bias) {
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) {
      const auto values = *(const Pack<f32, WIDTH> *)(dynamic_shared() + bias + 4 * column(vector));
#pragma unroll
      for (int i = 0; i < THREAD_ROWS * WIDTH; ++i) at(i / WIDTH, vector, i % WIDTH) = values.at[i % WIDTH];
    }
    pin();
  }
  __device__ __forceinline__ void read(int r, int vector, f32 (&results)[WIDTH]) {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) results[i] = at(r, vector, i);
  }
};

typedef Sums<P.leader.columns, P.leader.tile, P.leader.width> LeaderSums;

// The descriptor of a step's operand, for a patch at address 0.
DEVICE u64 step_operand(int step) {
  const int first = 2 * step + patch_place_in_step(P, 2 * step), offset = patch_term_offset(P, first);
  return plain_tile(offset, patch_term_offset(P, first ^ 1) - offset, P.y.stride * P.pitch * PATCH_CELL_BYTES);
}

DEVICE void start_leader(LeaderSums &sums, u32 patch) {
  const u64 b = plain_tile(shared_address(dynamic_shared()) + SHARED.leader, 16 * P.leader.tile, 128);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < P.leader.steps * T.squares; ++i) {
    const int step = i / T.squares, square = i % T.squares;
    mma(sums.of[square], step_operand(step) + square * SQUARE_SIDE + (patch & 0x3FFFF) / 16,
        b + step * 2 * P.leader.tile, 1);
  }
  wgmma_commit();
}

#if FOLLOWS
constexpr PatchLayer LAST = P.follower;
typedef Sums<LAST.columns, LAST.tile, LAST.width> LastSums;

// The leader's rounded results are the follower's operand as they stand, since the host orders its K to match.
DEVICE void follow(const Arguments &args, const int (&rows)[THREAD_ROWS], LeaderSums &first, LastSums &sums) {
  constexpr int WORDS = P.leader.width / 2;
  u32 operands[T.squares][4 * LAST.steps];
  {
    leader::EpilogueShared shared;
#pragma unroll
    for (int i = 0; i < first.VECTORS * THREAD_ROWS; ++i) {
      const int vector = i / THREAD_ROWS, r = i % THREAD_ROWS;
      if (r == 0 && first.has(vector)) leader::epilogue_share(args, first.column(vector), shared);
      f32 results[P.leader.width];
      first.read(r, vector, results);
      Pack<u32, WORDS> words = {};
      if (has_row(rows[r]) && first.has(vector))
        words = leader::epilogue_finish(args, rows[r], first.column(vector), results, {}, shared).words;
#pragma unroll
      for (int w = 0; w < WORDS; ++w) operands[r / 2][2 * (vector * WORDS + w) + r % 2] = words.at[w];
    }
  }
  const auto pin_operands = [&] {
#pragma unroll
    for (int square = 0; square < T.squares; ++square) pin_all(operands[square]);
  };
  const u64 b = plain_tile(shared_address(dynamic_shared()) + SHARED.follower, 16 * LAST.tile, 128);
  sums.start_from(SHARED.follower_bias);
  pin_operands();
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < LAST.steps * T.squares; ++i) {
    const int step = i / T.squares, square = i % T.squares;
    follower_mma(sums.of[square], operands[square] + 4 * step, b + step * 2 * LAST.tile, 1);
  }
  wgmma_commit();
  wgmma_wait<0>();
  sums.pin(), pin_operands();
}
#else
constexpr PatchLayer LAST = P.leader;
typedef LeaderSums LastSums;
#endif

typedef EpilogueLoaded Loaded[THREAD_ROWS][LastSums::VECTORS];

DEVICE void load_operands(const Arguments &args, const int (&rows)[THREAD_ROWS], Loaded &loaded) {
#pragma unroll
  for (int i = 0; i < LastSums::VECTORS * THREAD_ROWS; ++i) {
    const int vector = i / THREAD_ROWS, r = i % THREAD_ROWS;
    if (has_row(rows[r]) && LastSums::has(vector))
      epilogue_load(args, rows[r], LastSums::column(vector), loaded[r][vector]);
  }
}

DEVICE void finish_tile(const Arguments &args, const int (&rows)[THREAD_ROWS], LastSums &sums, const Loaded &loaded) {
  EpilogueShared shared;
#pragma unroll
  for (int i = 0; i < sums.VECTORS * THREAD_ROWS; ++i) {
    const int vector = i / THREAD_ROWS, r = i % THREAD_ROWS;
    if (!sums.has(vector)) break;
    if (r == 0) epilogue_share(args, sums.column(vector), shared);
    f32 results[LAST.width];
    sums.read(r, vector, results);
    if (has_row(rows[r])) epilogue_finish(args, rows[r], sums.column(vector), results, loaded[r][vector], shared);
  }
}

DEVICE void set_up(const Arguments &args) {
  constexpr int PIECE = 16 << 10, ZEROS = (SHARED.patch_bytes - P.vectors * P.plane_bytes) / 16;
  const u32 base = shared_address(dynamic_shared());
  if (threadIdx.x == 0) {
    barrier_init(base + SHARED.barrier, 1);
    fence_async_proxy();
    barrier_arrive_expecting(base + SHARED.barrier, SHARED.weight_bytes);
#pragma unroll 1
    for (int at = 0; at < SHARED.weight_bytes; at += PIECE)
      bulk_load(base + SHARED.leader + at, args.weights + at, min(PIECE, SHARED.weight_bytes - at),
                base + SHARED.barrier);
  }
  for (int stage = 0; ZEROS && stage < T.stages; ++stage) {
    Chunk *end = (Chunk *)(dynamic_shared() + (threadIdx.x / 128 * T.stages + stage + 1) * SHARED.patch_bytes);
    for (int i = threadIdx.x % 128; i < ZEROS; i += 128) end[i - ZEROS] = {};
  }
  __syncthreads();
}

KERNEL(128 * T.groups, T.occupancy) {
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  const int first = blockIdx.x + group * gridDim.x, stride = T.groups * gridDim.x;
  const u32 base = shared_address(dynamic_shared());
  const u32 patches = base + group * T.stages * SHARED.patch_bytes;
  set_up(args);
  await_predecessors();
#pragma unroll 1
  for (int stage = 0; stage < T.stages; ++stage)
    fetch_patch(args, patches + stage * SHARED.patch_bytes, first + stage * stride);
  barrier_wait(base + SHARED.barrier, 0);
  if (threadIdx.x == 0) prefetch_share(args);

  RingPosition<T.stages> at;
#pragma unroll 1
  for (int index = first; index < args.tiles; index += stride, at.advance()) {
    const u32 patch = patches + at.stage * SHARED.patch_bytes;
    const Tile tile = find_tile(args, index);
    int rows[THREAD_ROWS];
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) rows[r] = result_row(args, tile, r);
    LeaderSums sums;
    sums.start_from(SHARED.leader_bias);
    async_wait<T.stages - 1>();
    fence_async_proxy();
    named_barrier_sync(OWN_BARRIER + group, 128);
    Loaded loaded;
    load_operands(args, rows, loaded);
    if (index != blockIdx.x) named_barrier_sync(1 + group, 256);
    start_leader(sums, patch);
    if (index + (int)gridDim.x < args.tiles) named_barrier_arrive(1 + (group + 1) % T.groups, 256);
    wgmma_wait<0>();
    sums.pin();
    named_barrier_sync(OWN_BARRIER + group, 128);
    fetch_patch(args, patch, index + T.stages * stride);
#if FOLLOWS
    LastSums last;
    follow(args, rows, sums, last);
    finish_tile(args, rows, last, loaded);
#else
    finish_tile(args, rows, sums, loaded);
#endif
  }
}
