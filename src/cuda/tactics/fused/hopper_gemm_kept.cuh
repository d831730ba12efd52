// What the consumers of hopper_gemm.cuh keep from unit to unit, if they are `keeping`. An 8-bit epilogue has several
// constants for each column, and a block with resident weights stays on its columns, so those are read only once. No
// load then waits behind the other operands, which are fetched a whole unit ahead.

static_assert(!P.keeping || (T.resident && !P.gated && PHASES == 1 && LINES == 1 && !P.slab_columns), "");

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
