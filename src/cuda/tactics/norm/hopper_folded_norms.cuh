// Has hopper_gemm.cuh do its share of the RMSNorms round it, so that those need no kernel.
//
// - Before a norm, each tile leaves the sum of the squares of each of its rows, as they were rounded, in a slot.
// - After one, the product reads the rows as they are. A row x whose root mean square is s gives x W / s + b, so the
//   sums start from b s, and are divided by s at the end.
//
// A row's slots are added in a fixed order. The four threads that share the row each take every fourth.
//
// The host defines INPUT_COLUMNS and INPUT_SLOTS, which are 0 without a norm in front, EPSILON, and
// OUTPUT_SLOT_COLUMNS, which is 0 without one behind; and input_squares, output_squares and decode_output.
#include "moments.cuh"

// Where K is split, a block finishes only some of the chunks, and perhaps only one of a thread's rows.
constexpr int OWN_ROWS = CHUNKS / T.split < THREAD_ROWS ? 1 : THREAD_ROWS;
constexpr int OWN_COLUMNS = CHUNKS / T.split / OWN_ROWS * 4 * P.width;

static_assert(!P.transposed && !P.batched && !P.slab_columns && !P.promotion && !P.keeping, "a plain product");
static_assert(!OUTPUT_SLOT_COLUMNS || (OUTPUT_SLOT_COLUMNS == OWN_COLUMNS && P.columns % (4 * P.width) == 0),
              "a block fills one slot, with whole chunks");

// The thread's share of the squares of a row of the input.
DEVICE f32 own_squares(const Arguments &args, int place) {
  const int row = has_result(args, place, 0) ? result_row(args, place, 0) : 0;
  f32 sum = 0;
#pragma unroll
  for (int i = 0; i < INPUT_SLOTS; i += 4)
    if (const int slot = i + threadIdx.x % 4; slot < INPUT_SLOTS)
      sum += input_squares(args)[(i64)slot * args.slot_rows + row];
  return sum;
}

DEVICE void start_from_scaled_bias(const Arguments &args, Sums &sums, int column, const f32 (&spreads)[THREAD_ROWS],
                                   bool with_bias) {
  constexpr int RESULT_CHUNKS = CHUNKS >> P.gated;
#pragma unroll
  for (int c = 0; c < CHUNKS; c += THREAD_ROWS) {
    const f32 *biases = c < RESULT_CHUNKS ? args.bias : gate_bias(args);
    Pack<f32, P.width> bias = {};
    if (with_bias) bias = *(const Pack<f32, P.width> *)(biases + column + result_column(c % RESULT_CHUNKS));
#pragma unroll
    for (int i = 0; i < THREAD_ROWS * P.width; ++i)
      sum_at(sums, c + i / P.width, i % P.width) = bias.at[i % P.width] * spreads[i / P.width];
  }
}

// Lasts for one unit, from before its products until after its epilogue.
struct FoldedNorms {
  const Arguments &args;
  int first_place, slot; // of what the block finishes
  bool finished = false; // false in those pieces of a split tile that leave the epilogue to another
  f32 scales[THREAD_ROWS], squares[OWN_ROWS] = {};

  // `place` and `column` are those of the thread's first chunk in the tile.
  __device__ __forceinline__ FoldedNorms(const Arguments &args, Sums &sums, int place, int column, int first_chunk,
                                         bool with_bias)
      : args(args), first_place(place + chunk_row(first_chunk)),
        slot((column + chunk_column(first_chunk)) / OWN_COLUMNS) {
    if constexpr (INPUT_SLOTS > 0) {
      f32 shares[THREAD_ROWS], spreads[THREAD_ROWS];
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; ++r) shares[r] = own_squares(args, place + chunk_row(r));
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; ++r) {
        const f32 mean_square = team_sum<4>(shares[r]) * (1.f / INPUT_COLUMNS) + EPSILON;
        scales[r] = rsqrtf(mean_square);
        spreads[r] = mean_square * scales[r];
      }
      if (P.has_bias) start_from_scaled_bias(args, sums, column, spreads, with_bias);
      if (OWN_ROWS == 1 && first_chunk % 2) scales[0] = scales[1];
    }
  }

  // Chunks are counted from the block's first.
  __device__ __forceinline__ void scale(int chunk, f32 (&results)[P.width]) const {
#pragma unroll
    for (int i = 0; INPUT_SLOTS && i < P.width; ++i) results[i] *= scales[chunk % THREAD_ROWS];
  }

  __device__ __forceinline__ void note(int chunk, Packed packed) {
#pragma unroll
    for (int i = 0; OUTPUT_SLOT_COLUMNS && i < P.width; ++i)
      squares[chunk % OWN_ROWS] += decode_output(packed, i) * decode_output(packed, i);
    finished = true;
  }

  __device__ __forceinline__ ~FoldedNorms() {
#pragma unroll
    for (int r = 0; OUTPUT_SLOT_COLUMNS && r < OWN_ROWS; ++r) {
      const f32 sum = team_sum<4>(squares[r]);
      const int place = first_place + chunk_row(r);
      if (threadIdx.x % 4 == r % 4 && finished && has_result(args, place, 0))
        output_squares(args)[(i64)slot * args.slot_rows + result_row(args, place, 0)] = sum;
    }
  }
};
