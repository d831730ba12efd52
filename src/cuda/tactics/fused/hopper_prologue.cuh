// A prologue for hopper_gemm.cuh: maps on the rows of a pointwise product's input, such as a BatchNorm and ReLU or the
// gate of a squeeze-and-excite block. A thread takes a vector of each of its rows from the stage, and its results go to
// the tensor cores in registers, for which the host ordered K. The four vectors of a row's threads are a part of a
// step, and each part is computed while the one before is multiplied. The maps are generated as an epilogue is, and
// what they share between rows waits in a table in shared memory.
//
// Barriers: named barrier TABLE_BARRIER, of all consumers, follows the filling of the table.

constexpr int TABLE_BARRIER = 15;
constexpr int STEP_VECTORS = P.step_bytes / 16, PARTS = STEP_VECTORS / 4;
constexpr int VECTOR = 16 / P.element_bytes, CHANNEL_VECTORS = PROLOGUE / VECTOR;
constexpr int TABLE_WORDS = P.table_bytes / 16 / CHANNEL_VECTORS;
static_assert(PARTS == 1 || PARTS == 2, "");
static_assert(!T.paired || P.full_tiles, "every tile has a real row");
static_assert(P.element_bytes <= 2 && !P.first.spatial && !P.second.steps && !P.batched, "rows are the input's own");
static_assert(TABLE_WORDS == 0 || sizeof(prologue::EpilogueConstants) == 16 * TABLE_WORDS, "");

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

// Of the thread's, within the warpgroup's.
DEVICE int input_row(int r) { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + chunk_row(r); }

DEVICE int real_vector(int vector) { return min(vector, CHANNEL_VECTORS - 1); }

// For each block of rows, the operands of two products: two words of each of the thread's two rows.
typedef u32 Operands[T.blocks * 8];

// The maps might report a fault on the zeros past the last row or channel, and a branch round them is slow. A thread
// takes the last real ones in their place.
struct Addition : NoAddition {
  typedef Columns<Fetched, VECTOR> Inputs[THREAD_ROWS];

  SharedMemory shared;
  int first_row, vector;    // the thread's first vector of channels in the coming step
  int offsets[THREAD_ROWS]; // of its rows' first vectors, from the warpgroup's first row in a stage
  prologue::EpilogueLoaded loaded[PARTS][THREAD_ROWS];
  prologue::EpilogueShared common;
  Operands operands[PARTS];

  __device__ __forceinline__ void start(const Arguments &args, SharedMemory memory) {
    shared = memory;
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

  __device__ __forceinline__ int real_row(const Arguments &args, int r) const {
    return P.full_tiles ? first_row + input_row(r) : min(first_row + input_row(r), args.rows - 1);
  }

  __device__ __forceinline__ void fetch(const Arguments &args, int part, int own) {
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r)
      prologue::epilogue_load(args, real_row(args, r), VECTOR * real_vector(own), loaded[part][r]);
  }

  __device__ __forceinline__ void look_up(int own) {
    TableEntry entry;
#pragma unroll
    for (int i = 0; i < TABLE_WORDS; ++i) entry.words[i] = table_words(shared, real_vector(own), i);
    if (TABLE_WORDS) (prologue::EpilogueConstants &)common = entry.constants;
  }

  __device__ __forceinline__ void begin(const Arguments &args, const Unit &unit, int row) {
    first_row = row;
    vector = unit.first_step * STEP_VECTORS + threadIdx.x % 4 * PARTS;
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) {
      const int place = (real_row(args, r) - first_row) * P.step_bytes;
      // The shuffle keeps the assembler from working this out again in every step.
      offsets[r] = P.full_tiles && r
                       ? offsets[0] + chunk_row(r) * P.step_bytes
                       : __shfl_sync(~0u, place | (place >> 7 & (STEP_VECTORS - 1)) << 4, threadIdx.x % 32);
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) fetch(args, part, vector + part);
    look_up(vector);
  }

  __device__ __forceinline__ void apply(const Arguments &args, int part, const Inputs &inputs) {
    const bool real = CHANNEL_VECTORS % STEP_VECTORS == 0 || vector + part < CHANNEL_VECTORS;
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) {
      f32 values[VECTOR];
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) values[i] = DECODE(inputs[r], i);
      const Words words = prologue::epilogue_finish(args, 0, 0, values, loaded[part][r], common).words;
#pragma unroll
      for (int w = 0; w < 4; ++w) operands[part][r / 2 * 8 + 2 * w + r % 2] = real ? words.at[w] : 0;
    }
  }

  __device__ __forceinline__ void start_products(const Arguments &args, Sums &sums, u32 rows, u32 weights) {
    Inputs inputs[PARTS];
#pragma unroll
    for (int i = 0; i < PARTS * THREAD_ROWS; ++i) {
      const int part = i / THREAD_ROWS, r = i % THREAD_ROWS;
      inputs[part][r].words =
          shared_words(rows + (offsets[r] ^ (real_vector(vector + part) & (STEP_VECTORS - 1)) << 4));
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      // The products that last read this part's registers must have ended before anything is computed for them. The
      // assembler would see through a copy. For the first of two parts, the caller has waited.
      if (part) wgmma_commit();
      if (part == PARTS - 1) wgmma_wait<PARTS - 1>();
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; ++r) pin_all(inputs[part][r].words.at);
      apply(args, part, inputs[part]);
      fetch(args, part, vector + part + STEP_VECTORS);
      look_up(vector + (part + 1 < PARTS ? part + 1 : STEP_VECTORS));
      pin_all(operands[part]);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * T.blocks; ++i) {
        const int block = i % T.blocks, slice = i / T.blocks;
        mma_from_registers(sums[block], operands[part] + 8 * block + 4 * slice,
                           swizzled_tile<P.step_bytes>(weights) + 2 * (2 * part + slice), 1);
      }
    }
    vector += STEP_VECTORS;
  }
};
