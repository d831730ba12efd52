// A prologue for hopper_gemm.cuh: maps on the rows of a pointwise product's input, such as a BatchNorm and ReLU or the
// gate of a squeeze-and-excite block. Each warp rewrites its own rows of a stage in place, while the tensor cores work
// on the step before. The maps are generated as an epilogue is, and what they share between rows waits in a table in
// shared memory.
//
// Barriers: named barrier TABLE_BARRIER, of all consumers, follows the filling of the table. Named barrier
// ROWS_BARRIER + g, of warpgroup g, follows its rewriting of a stage and a fence for the async proxy.

constexpr int ROWS_BARRIER = 8, TABLE_BARRIER = 15;
constexpr int STEP_VECTORS = P.step_bytes / 16, PASS_ROWS = 32 / STEP_VECTORS, PASSES = T.blocks * 16 / PASS_ROWS;
constexpr int VECTOR = 16 / P.element_bytes, CHANNEL_VECTORS = PROLOGUE / VECTOR;
constexpr int TABLE_WORDS = P.table_bytes / 16 / CHANNEL_VECTORS;
static_assert(P.element_bytes <= 2 && !P.first.spatial && !P.second.steps && !P.batched, "rows are the input's own");
static_assert(TABLE_WORDS == 0 || sizeof(prologue::EpilogueConstants) == 16 * TABLE_WORDS, "");

// A vector of bytes has too many other operands to hold those of two steps.
constexpr bool FETCHES_EARLY = P.element_bytes == 2;

typedef Pack<u32, 4> Words;

union TableEntry {
  prologue::EpilogueConstants constants;
  Words words[TABLE_WORDS ? TABLE_WORDS : 1];
};

DEVICE Words &shared_words(u32 address) {
  return *(Words *)(dynamic_shared() + (address - shared_address(dynamic_shared())));
}

// An entry's words lie apart, so that neighbouring lanes read neighbouring banks.
DEVICE Words &table_words(SharedMemory shared, int vector, int i) {
  return shared_words(shared.base + SHARED.table + (i * CHANNEL_VECTORS + vector) * 16);
}

// Within the warpgroup's rows.
DEVICE int pass_row(int pass) {
  return pass * PASS_ROWS / 16 * 64 + threadIdx.x / 32 % 4 * 16 + pass * PASS_ROWS % 16 +
         threadIdx.x % 32 / STEP_VECTORS;
}

struct Addition : NoAddition {
  int first_row, vector;                 // the thread's vector of channels in the coming step
  prologue::EpilogueLoaded next[PASSES]; // and its other operands there
  prologue::EpilogueShared common;

  __device__ __forceinline__ void start(const Arguments &args, SharedMemory shared) {
    if (!TABLE_WORDS) return;
    if (!TABLE_HOLDS_WEIGHTS) await_predecessors();
    for (int v = threadIdx.x; v < CHANNEL_VECTORS; v += CONSUMERS) {
      prologue::epilogue_share(args, VECTOR * v, common);
      const TableEntry entry = {common};
#pragma unroll
      for (int i = 0; i < TABLE_WORDS; ++i) table_words(shared, v, i) = entry.words[i];
    }
    named_barrier_sync(TABLE_BARRIER, CONSUMERS);
  }

  __device__ __forceinline__ void fetch(const Arguments &args) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      prologue::epilogue_load(args, min(first_row + pass_row(pass), args.rows - 1),
                              VECTOR * min(vector, CHANNEL_VECTORS - 1), next[pass]);
  }

  __device__ __forceinline__ void begin(const Arguments &args, const Unit &unit, int row) {
    first_row = row;
    vector = unit.first_step * STEP_VECTORS + threadIdx.x % STEP_VECTORS;
    fetch(args);
  }

  // The rows past the last stay zeros, on which the maps might report a fault.
  template <bool ALL>
  __device__ __forceinline__ void rewrite(const Arguments &args, u32 rows,
                                          const prologue::EpilogueLoaded (&loaded)[PASSES]) {
    const auto words_of = [&](int pass) -> Words & {
      const u32 offset = pass_row(pass) * P.step_bytes + threadIdx.x % STEP_VECTORS * 16;
      return shared_words(rows + (offset ^ (offset >> 7) % STEP_VECTORS << 4));
    };
    Columns<Fetched, VECTOR> inputs[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) inputs[pass].words = words_of(pass);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      f32 values[VECTOR];
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) values[i] = DECODE(inputs[pass], i);
      if (ALL || first_row + pass_row(pass) < args.rows)
        words_of(pass) = prologue::epilogue_finish(args, 0, 0, values, loaded[pass], common).words;
    }
  }

  __device__ __forceinline__ void prepare_rows(const Arguments &args, SharedMemory shared, u32 rows) {
    prologue::EpilogueLoaded loaded[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) loaded[pass] = next[pass];
    const int own = vector;
    vector += STEP_VECTORS;
    if (FETCHES_EARLY) fetch(args);
    // The channels past the last stay zeros too.
    if (CHANNEL_VECTORS % STEP_VECTORS == 0 || own < CHANNEL_VECTORS) {
      TableEntry entry;
#pragma unroll
      for (int i = 0; i < TABLE_WORDS; ++i) entry.words[i] = table_words(shared, own, i);
      if (TABLE_WORDS) (prologue::EpilogueConstants &)common = entry.constants;
      if (first_row + 64 * T.blocks <= args.rows)
        rewrite<true>(args, rows, loaded);
      else
        rewrite<false>(args, rows, loaded);
    }
    fence_async_proxy();
    if (!FETCHES_EARLY) fetch(args);
    named_barrier_sync(ROWS_BARRIER + threadIdx.x / 128, 128);
  }
};
