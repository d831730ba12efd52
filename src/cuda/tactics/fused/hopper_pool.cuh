// Has hopper_gemm.cuh pool its first output over windows that do not overlap, and run a second epilogue on the result.
// A thread has all the lines of a window itself. Its neighbour along the line is four lanes away, and the two trade
// rows, so that each finishes one window.
static_assert(T.split == 1 && !P.transposed && !P.batched && !P.gated && !P.slab_columns, "a thread has whole chunks");
static_assert(P.strip_gap % 2 == 0, "a window starts at an even place");

struct Addition : NoAddition {
  int first_place;
  Packed held[2 * LINES];

  __device__ __forceinline__ void begin(const Arguments &, const Unit &, int row) {
    first_place = row + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  }

  // Of the thread's upper or lower row in a block.
  __device__ __forceinline__ f32 over_lines(int half, int i) const {
    f32 total = DECODE(held[half], i);
#pragma unroll
    for (int line = 1; line < LINES; ++line) total = POOL(total, DECODE(held[2 * line + half], i));
    return total;
  }

  __device__ __forceinline__ void note(const Arguments &args, int chunk, int column, Packed packed) {
    held[chunk % (2 * LINES)] = packed;
    if (chunk % (2 * LINES) < 2 * LINES - 1) return;
    const bool odd = threadIdx.x & 4;
    f32 results[P.width];
#pragma unroll
    for (int i = 0; i < P.width; ++i) {
      const f32 upper = over_lines(0, i), lower = over_lines(1, i);
      const f32 received = __shfl_xor_sync(~0u, odd ? upper : lower, 4);
      results[i] = POOL(odd ? lower : upper, received);
    }
    const int place = first_place + chunk_row(chunk - 1) + odd * 8;
    if (!has_result(args, place, 0) || (P.columns % T.columns && column >= P.columns)) return;
    const int row = (place - (u32)place / args.width * P.strip_gap) / 2;
    pooled::EpilogueShared common;
    pooled::EpilogueLoaded loaded;
    pooled::epilogue_share(args, column, common);
    pooled::epilogue_load(args, row, column, loaded);
    pooled::epilogue_finish(args, row, column, results, loaded, common);
  }
};
