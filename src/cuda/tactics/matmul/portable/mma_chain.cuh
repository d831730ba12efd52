// Two pointwise products in a row by mma.sync, such as a block's last layer and the next block's first. The second, the
// follower, multiplies the leader's finished results straight from registers, so they are not read again, and are
// stored only if something else needs them.
//
// Blocks are persistent, and both products' weights stay in shared memory. Rows never pass through it. A span is 64
// bytes of K, of which each of a row's four lanes loads 16. The tensor cores expect a lane to have other words of K
// than those, but the order within a sum does not matter so long as the weights are packed in the same one. A warp
// keeps its rows in registers, and takes the leader's columns in rounds. Each vector that the epilogue returns is then
// a lane's part of one span of the follower's K.
//
// Barriers: there is one, once the weights have arrived. After it, warps run on their own.
#include "chunks.cuh"

constexpr MmaChainShared SHARED = mma_chain_shared(P);
constexpr int THREADS = 32 * P.crew.warps, BLOCKS = P.crew.blocks, ROWS = 2 * BLOCKS;
constexpr int ROUND_COLUMNS = ROUND_SPANS * 4 * P.leader.width;

static_assert(P.leader.width * P.follower.element_bytes == 16, "a vector of results is a chunk of the follower's K");
static_assert(P.leader.padded_columns % ROUND_COLUMNS == 0 && P.follower.padded_columns % (4 * P.follower.width) == 0,
              "");
static_assert(!P.leader.shortcut_chunks || (P.leader.chunks - P.leader.shortcut_chunks) % 4 == 0,
              "a span has one input");

// A lane's part of one span, as the operands of two products for each block of rows.
typedef u32 Span[BLOCKS][2][4];

// Takes the chunk of one of the lane's rows, which are 8 apart. An operand interleaves the words of two rows, and ptxas
// would move them together again for every product. It keeps the results of an operation, so they get an idle one.
template <int ELEMENT_BYTES> DEVICE void put_row(const Arguments &args, Span &span, int r, Chunk chunk) {
  const u32 zero = (u32)args.rows >> 31;
  round_operands<ELEMENT_BYTES>(chunk.at);
#pragma unroll
  for (int w = 0; w < 4; ++w) span[r / 2][w / 2][w % 2 * 2 + r % 2] = chunk.at[w] ^ zero;
}

template <class S, int TILES> struct Sums {
  S at[BLOCKS][TILES][4];

  // The vector of row r that starts at the lane's `first` column, counted through its vectors.
  template <int WIDTH>
  __device__ __forceinline__ void read(int r, int first, const Pack<f32, WIDTH> &bias, f32 (&results)[WIDTH]) const {
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) results[i] = at[r / 2][(first + i) / 2][r % 2 * 2 + i % 2] + bias.at[i];
  }

  // `weights` is the offset of those for the span and the first column.
  template <class Mma> __device__ __forceinline__ void add(const Span &rows, int weights, Mma mma) {
    const u32 lane = threadIdx.x % 32;
    const u32 first = shared_address(dynamic_shared()) + lane % 8 * SPAN_BYTES + (lane / 8 ^ lane % 8 / 2) * 16;
#pragma unroll
    for (int n = 0; n < TILES; ++n) {
      u32 b[4];
      load_matrices<false>(b, first + weights + 8 * n * SPAN_BYTES);
#pragma unroll
      for (int i = 0; i < 2 * BLOCKS; ++i) {
        const int m = i % BLOCKS, half = i / BLOCKS;
        mma(at[m][n], rows[m][half], b[2 * half], b[2 * half + 1]);
      }
    }
  }
};

// Sums start at zero and take their bias last. With one value for two rows' sums, ptxas keeps each of them twice.
template <int WIDTH> DEVICE Pack<f32, WIDTH> bias_at(const f32 *bias, bool has_bias) {
  Pack<f32, WIDTH> values;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) values.at[i] = -0.f; // which is nothing to add
  return has_bias ? *(const Pack<f32, WIDTH> *)bias : values;
}

// Where the lane's chunk of a span lies. Rows past the end repeat the last one, and are never stored.
DEVICE const Chunk *chunk_of(const Arguments &args, int row, int span) {
  constexpr int OWN = P.leader.chunks - P.leader.shortcut_chunks;
  const int chunk = 4 * span + threadIdx.x % 4;
  row = min(row, args.rows - 1);
  return 4 * span < OWN ? (const Chunk *)args.a + (i64)row * args.a_step + chunk
                        : shortcut_of(args) + shortcut_offset(args, row) + (chunk - OWN);
}

DEVICE bool has_chunk(int span) {
  return 4 * span + 4 <= P.leader.chunks || 4 * span + threadIdx.x % 4 < P.leader.chunks;
}

DEVICE void load_rows(const Arguments &args, int row, Span (&spans)[SHARED.spans]) {
  Chunk chunks[ROWS * SHARED.spans] = {};
#pragma unroll
  for (int i = 0; i < ROWS * SHARED.spans; ++i)
    if (has_chunk(i % SHARED.spans)) load_once(chunks[i], chunk_of(args, row + i / SHARED.spans * 8, i % SHARED.spans));
#pragma unroll
  for (int i = 0; i < ROWS * SHARED.spans; ++i)
    put_row<P.leader.element_bytes>(args, spans[i % SHARED.spans], i / SHARED.spans, chunks[i]);
}

// The leader's column at which the lane's vector v of a round starts.
DEVICE int column_of(int round, int v) { return round * ROUND_COLUMNS + (4 * v + threadIdx.x % 4) * P.leader.width; }

DEVICE bool has_columns(int round, int v) {
  return P.leader.columns == P.leader.padded_columns || column_of(round, v) < P.leader.columns;
}

DEVICE void load_operands(const Arguments &args, int row, int round, EpilogueLoaded (&loaded)[ROWS][ROUND_SPANS]) {
#pragma unroll
  for (int i = 0; i < ROWS * ROUND_SPANS; ++i) {
    const int r = i / ROUND_SPANS, v = i % ROUND_SPANS;
    if (row + 8 * r < args.rows && has_columns(round, v))
      epilogue_load(args, row + 8 * r, column_of(round, v), loaded[r][v]);
  }
}

// Each of a row's four lanes takes a quarter of the round's columns.
DEVICE void prefetch_operands(const Arguments &args, int row, int round) {
  const int column = round * ROUND_COLUMNS + threadIdx.x % 4 * (ROUND_COLUMNS / 4);
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    if (row + 8 * r < args.rows && column < P.leader.columns) epilogue_prefetch(args, row + 8 * r, column);
}

DEVICE void prefetch_rows(const Arguments &args, int row) {
#pragma unroll
  for (int i = 0; i < ROWS * SHARED.spans; ++i)
    if (has_chunk(i / ROWS)) prefetch_to_l2(chunk_of(args, row + i % ROWS * 8, i / ROWS));
}

template <class FollowerSums> DEVICE void finish_follower(const Arguments &args, int row, FollowerSums &sums) {
  constexpr int WIDTH = P.follower.width;
#pragma unroll
  for (int first = 0; first < P.follower.padded_columns / 4; first += WIDTH) {
    const int column = 4 * first + threadIdx.x % 4 * WIDTH;
    if (column >= P.follower.columns) break;
    const Pack<f32, WIDTH> bias = bias_at<WIDTH>(args.follower_bias + column, P.follower.has_bias);
    follower::EpilogueShared shared;
    follower::epilogue_share(args, column, shared);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      if (row + 8 * r >= args.rows) continue;
      f32 results[WIDTH];
      sums.read(r, first, bias, results);
      follower::EpilogueLoaded loaded;
      follower::epilogue_load(args, row + 8 * r, column, loaded);
      follower::epilogue_finish(args, row + 8 * r, column, results, loaded, shared);
    }
  }
}

// Computes and finishes the lane's vector v of a round, for each of its rows.
DEVICE void lead(const Arguments &args, int row, int round, int v, const Span (&spans)[SHARED.spans],
                 const EpilogueLoaded (&loaded)[ROWS][ROUND_SPANS], Span &middle) {
  Sums<Sum, P.leader.width / 2> sums = {};
  const auto bias = bias_at<P.leader.width>(args.bias + column_of(round, v), P.leader.has_bias);
  const int first_column = round * ROUND_COLUMNS + 4 * v * P.leader.width;
#pragma unroll
  for (int span = 0; span < SHARED.spans; ++span)
    sums.add(spans[span], (span * P.leader.padded_columns + first_column) * SPAN_BYTES,
             [](Sum(&d)[4], const u32(&a)[4], u32 b0, u32 b1) { MMA(d, a, b0, b1); });
  EpilogueShared shared = {};
  if (has_columns(round, v)) epilogue_share(args, column_of(round, v), shared);
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    f32 results[P.leader.width];
    sums.read(r, 0, bias, results);
    Chunk finished = {};
    if (row + 8 * r < args.rows && has_columns(round, v))
      finished = epilogue_finish(args, row + 8 * r, column_of(round, v), results, loaded[r][v], shared).words;
    put_row<P.follower.element_bytes>(args, middle, r, finished);
  }
}

// `next_row` is that of the warp's next unit, whose first operands are loaded meanwhile.
DEVICE void run_unit(const Arguments &args, int row, int next_row, EpilogueLoaded (&loaded)[ROWS][ROUND_SPANS]) {
  Span spans[SHARED.spans];
  load_rows(args, row, spans);
  if (next_row < args.rows) prefetch_rows(args, next_row);
  Sums<FollowerSum, P.follower.padded_columns / 8> sums = {};
#pragma unroll 1
  for (int round = 0; round < SHARED.rounds; ++round) {
    const bool is_last = round == SHARED.rounds - 1;
    const int coming_row = is_last ? next_row : row, coming_round = is_last ? 0 : round + 1;
    prefetch_operands(args, coming_row, coming_round);
#pragma unroll
    for (int v = 0; v < ROUND_SPANS; ++v) {
      Span middle;
      lead(args, row, round, v, spans, loaded, middle);
      if (v == ROUND_SPANS - 1) load_operands(args, coming_row, coming_round, loaded);
      sums.add(middle, SHARED.follower + (round * ROUND_SPANS + v) * P.follower.padded_columns * SPAN_BYTES,
               [](FollowerSum(&d)[4], const u32(&a)[4], u32 b0, u32 b1) { FOLLOWER_MMA(d, a, b0, b1); });
    }
  }
  finish_follower(args, row, sums);
}

DEVICE void fetch_weights(u8 *to, const u8 *from, int bytes) {
#pragma unroll 4
  for (int at = 16 * threadIdx.x; at < bytes; at += 16 * THREADS) copy_chunk(to + at, (const Chunk *)(from + at));
}

KERNEL(THREADS, P.crew.occupancy) {
  fetch_weights(dynamic_shared(), args.weights, SHARED.follower);
  fetch_weights(dynamic_shared() + SHARED.follower, args.follower_weights, SHARED.bytes - SHARED.follower);
  const int units = (args.rows + 16 * BLOCKS - 1) / (16 * BLOCKS), stride = gridDim.x * P.crew.warps;
  const auto row_of = [&](int unit) {
    if (unit >= units) return args.rows;
    return (args.backwards ? units - 1 - unit : unit) * 16 * BLOCKS + int(threadIdx.x % 32 / 4);
  };
  // The units of a last, partial round are spread over all the blocks.
  int unit = threadIdx.x / 32 * gridDim.x + blockIdx.x;
  await_predecessors();
  EpilogueLoaded loaded[ROWS][ROUND_SPANS] = {};
  if (unit < units) prefetch_rows(args, row_of(unit));
  load_operands(args, row_of(unit), 0, loaded);
  prefetch_next_weights<THREADS>(args);
  await_chunks();
  __syncthreads();
#pragma unroll 1
  for (; unit < units; unit += stride) run_unit(args, row_of(unit), row_of(unit + stride), loaded);
}
