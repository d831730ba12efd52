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

// The slots of a row of the input that a thread adds. Without a bias, a few can stay in registers while the products
// run, so that those need not wait for them.
constexpr int OWN_SLOTS = (INPUT_SLOTS + 3) / 4;
constexpr bool SETTLES_LATE = !P.has_bias && OWN_SLOTS * THREAD_ROWS <= 16;

DEVICE void start_from_scaled_bias(const Arguments &args, Sums &sums, int column, const f32 (&spreads)[THREAD_ROWS],
                                   bool with_bias) {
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
  bool second_row;       // the first chunk is in it
  bool finished = false; // false in those pieces of a split tile that leave the epilogue to another
  f32 slots[THREAD_ROWS][OWN_SLOTS ? OWN_SLOTS : 1], scales[THREAD_ROWS], squares[OWN_ROWS] = {};

  // `place` and `column` are those of the thread's first chunk in the tile.
  __device__ __forceinline__ FoldedNorms(const Arguments &args, Sums &sums, int place, int column, int first_chunk,
                                         bool with_bias)
      : args(args), first_place(place + chunk_row(first_chunk)),
        slot((column + chunk_column(first_chunk)) / OWN_COLUMNS), second_row(first_chunk % 2) {
    if constexpr (INPUT_SLOTS > 0) {
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; ++r) fetch_slots(r, place + chunk_row(r));
      f32 spreads[THREAD_ROWS];
      if (!SETTLES_LATE) add_slots(spreads);
      if (P.has_bias) start_from_scaled_bias(args, sums, column, spreads, with_bias);
    }
  }

  __device__ __forceinline__ void fetch_slots(int r, int place) {
    const int row = has_result(args, place, 0) ? result_row(args, place, 0) : 0;
#pragma unroll
    for (int i = 0; i < OWN_SLOTS; ++i) {
      const int own = 4 * i + threadIdx.x % 4;
      slots[r][i] = own < INPUT_SLOTS ? input_squares(args)[(i64)own * args.slot_rows + row] : 0.f;
    }
  }

  // Sets the scales, and gives their reciprocals.
  __device__ __forceinline__ void add_slots(f32 (&spreads)[THREAD_ROWS]) {
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) {
      f32 sum = slots[r][0];
#pragma unroll
      for (int i = 1; i < OWN_SLOTS; ++i) sum += slots[r][i];
      const f32 mean_square = team_sum<4>(sum) * (1.f / max(INPUT_COLUMNS, 1)) + EPSILON;
      scales[r] = rsqrtf(mean_square);
      spreads[r] = mean_square * scales[r];
    }
    if (OWN_ROWS == 1 && second_row) scales[0] = scales[1];
  }

  // After the products.
  __device__ __forceinline__ void settle() {
    f32 spreads[THREAD_ROWS];
    if (INPUT_SLOTS && SETTLES_LATE) add_slots(spreads);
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
