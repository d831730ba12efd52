// How the consumers of hopper_gemm.cuh get the epilogue's constants, such as a scale for each column. Loaded chunk by
// chunk, they would cost a wait for L2 each time. There are two better ways.
//
// - `keeping`, from unit to unit. An 8-bit epilogue has several constants for each column, and a block with resident
//   weights stays on its columns, so those are read only once. No load then waits behind the other operands, which are
//   fetched a whole unit ahead.
// - `lending`. The eight quads of a warp need the same constants, so each loads those of another chunk before the
//   products, and the others borrow them by shuffles.

static_assert(!P.keeping || (T.resident && !P.gated && PHASES == 1 && LINES == 1 && !P.slab_columns), "");

// Lasts for one unit.
struct Lent {
  static constexpr int ACROSS = RESULT_CHUNKS / THREAD_ROWS, WORDS = (sizeof(EpilogueConstants) + 3) / 4;
  union Words {
    EpilogueConstants constants;
    u32 at[WORDS];
  } held[(ACROSS + 7) / 8] = {};

  // `share` loads the constants of a chunk, if that has columns.
  template <class Share> __device__ __forceinline__ explicit Lent(Share share) {
#pragma unroll
    for (int first = 0; P.lending && first < ACROSS; first += 8) {
      const int across = first + threadIdx.x % 32 / 4;
      EpilogueShared common = {};
      if (across < ACROSS) share(across * THREAD_ROWS, common);
      held[first / 8].constants = common;
    }
  }

  // All the lanes of a warp call this together.
  __device__ __forceinline__ void borrow(int chunk, EpilogueConstants &constants) const {
    const int across = chunk / THREAD_ROWS;
    Words words;
#pragma unroll
    for (int i = 0; i < WORDS; ++i)
      words.at[i] = __shfl_sync(~0u, held[across / 8].at[i], across % 8 * 4 + threadIdx.x % 4);
    constants = words.constants;
  }
};

struct Kept {
  EpilogueConstants constants[P.keeping ? CHUNKS / THREAD_ROWS : 1] = {};
  EpilogueLoaded coming[P.ahead] = {};
  int own_row, own_column; // within a tile

  __device__ __forceinline__ void fetch(const Arguments &args, const Work &work, int index) {
    const Unit unit = unit_at(args, work, index);
#pragma unroll
    for (int c = 0; c < P.ahead; ++c) {
      const int place = unit.row + own_row + chunk_row(c), column = unit.column + own_column + chunk_column(c);
      if (index < work.units && has_result(args, place, 0) && (P.columns % T.columns == 0 || column < P.columns))
        epilogue_load(args, result_row(args, place, 0), column, coming[c]);
    }
  }

  __device__ __forceinline__ Kept(const Arguments &args, const Work &work, int index, int row, int column)
      : own_row(row), own_column(column) {
    if (!P.keeping || index >= work.units) return;
    await_predecessors();
#pragma unroll
    for (int i = 0; i < P.keeping * CHUNKS / THREAD_ROWS; ++i) {
      const int first = unit_at(args, work, index).column + own_column + chunk_column(i * THREAD_ROWS);
      EpilogueShared common = {};
      if (first < P.columns) epilogue_share(args, first, common);
      constants[i] = common;
    }
    fetch(args, work, index);
  }

  // Hands over the operands of the unit that begins, and starts on those of the next.
  __device__ __forceinline__ void advance(const Arguments &args, const Work &work, int next,
                                          EpilogueLoaded (&loaded)[OWN_CHUNKS]) {
#pragma unroll
    for (int c = 0; c < P.ahead; ++c) loaded[c] = coming[c];
    fetch(args, work, next);
  }

  // epilogue_share, for the columns of a chunk.
  __device__ __forceinline__ void share(const Arguments &args, int chunk, int column, EpilogueShared &common) const {
    if constexpr (P.keeping)
      (EpilogueConstants &)common = constants[chunk / THREAD_ROWS];
    else
      epilogue_share(args, column, common);
  }
};
