// A whole recurrent layer (LSTM, GRU, RNN, or any loop of that form) in one kernel, on mma.sync.
//
// A team of blocks takes one direction and a few rows of the batch through every step. Each block owns some hidden
// units: it keeps their weights for all gates in registers and shared memory, and their states in registers. A step has
// one phase for each product. In a phase, every block publishes its units of the product's operand, gathers the whole
// operand, and multiplies it by its weights, with the depth shared among warps. The partial sums meet in shared memory,
// where they are added in a fixed order.
//
// Synchronisation. Within a block, one barrier follows the publishing and one the partial sums; each also protects the
// other's memory from the next phase. A team of one block publishes in shared memory. A larger team uses global memory,
// where every phase of every step has a place of its own, zeroed before the launch. Words are stored inverted, so zero
// means "not yet" and a reader polls the data itself: there is no flag and no fence. Such teams wait for one another's
// blocks, so the launch is cooperative, and the driver runs it only when all of its blocks fit on the card at once.
//
// The host writes, for the unit that a thread has: fetch (what a step reads that does not depend on the state),
// weight_at, operand_of and advance (the cell's arithmetic); and MMA and ENCODE for the operands' type.

#include "mma.cuh"

constexpr RecurrentLayout L = recurrent_layout(P);
constexpr int GATES = P.first_gates + P.second_gates, PHASES = P.second_gates ? 2 : 1, PER_WORD = 4 / P.element_bytes;
static_assert(P.units % 16 == 0 && RECURRENT_WARPS * 16 % P.units == 0 && P.rows % 8 == 0, "warps take whole tiles");
static_assert(P.register_fragments > 0 && P.register_fragments <= L.fragments, "the weights have a place");

typedef Pack<u32, 4> Words;

struct Cell {
  int unit, row; // within the block and the team's rows
  bool active;   // it has a row of the batch,
  bool real;     // and a hidden unit too
  f32 state[P.states], sums[GATES];
  Fetched fetched;
};

struct Place {
  int direction, first_unit, first_row;
  int lane, tile, part; // a warp has one tile of 16 units, and one part of the depth
};

template <class T> DEVICE T *shared_at(int offset) { return (T *)(dynamic_shared() + offset); }

// The word along the depth at which this thread's 16 bytes of a chunk start.
DEVICE int first_word(const Place &at, int chunk) { return (chunk * L.depth_warps + at.part) * 16 + at.lane % 4 * 4; }

// ---- Weights ----

// Fragments go by gate, chunk and half of a chunk. The depth is ordered so that a thread's operand is one vector.
DEVICE Words load_fragment(const Arguments &args, const Place &at, int fragment) {
  const int gate = fragment / (2 * L.chunks), word = first_word(at, fragment / 2 % L.chunks) + fragment % 2 * 2;
  Words words;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int unit = at.first_unit + at.tile * 16 + at.lane / 4 + i % 2 * 8, depth = (word + i / 2) * PER_WORD;
    f32 values[2] = {};
#pragma unroll
    for (int e = 0; e < PER_WORD; ++e)
      if (unit < P.hidden && depth + e < P.hidden) values[e] = weight_at(args, gate, at.direction, depth + e, unit);
    words.at[i] = ENCODE(values[0], values[1]);
  }
  return words;
}

DEVICE Words &shared_fragment(int fragment) {
  return shared_at<Words>(L.weights)[(fragment - P.register_fragments) * RECURRENT_THREADS + threadIdx.x];
}

// ---- A phase ----

DEVICE u32 *published_row(const Arguments &args, const Place &at, int step, int phase, int row) {
  if (L.team == 1) return shared_at<u32>(L.operand) + row * L.operand_pitch;
  const i64 layer = ((i64)step * PHASES + phase) * P.directions + at.direction;
  return args.exchange + (layer * args.batch + at.first_row + row) * L.operand_words;
}

DEVICE void publish(const Arguments &args, const Place &at, int step, int phase, const Cell &cell) {
  const f32 own = cell.real ? operand_of(args, phase, cell.state, cell.sums, cell.fetched) : 0.f;
  const u32 word = ENCODE(own, PER_WORD > 1 ? __shfl_down_sync(~0u, own, 1) : 0.f);
  if (!cell.active || cell.unit % PER_WORD) return;
  u32 *to = published_row(args, at, step, phase, cell.row) + (at.first_unit + cell.unit) / PER_WORD;
  if (L.team == 1)
    *to = word;
  else
    store_for_grid(to, word == ~0u ? 1 : ~word); // all ones is a NaN, and so is its neighbour
}

DEVICE void gather(const Arguments &args, const Place &at, int step, int phase,
                   Words (&operand)[L.chunks][P.rows / 8]) {
  for (u32 tries = 0;; ++tries) {
    u32 least = ~0u;
#pragma unroll
    for (int i = 0; i < L.chunks * P.rows / 8; ++i) {
      const int word = first_word(at, i % L.chunks), row = i / L.chunks * 8 + at.lane / 4;
      Words &words = operand[i % L.chunks][i / L.chunks];
      words = L.team == 1 ? Words{} : Words{~0u, ~0u, ~0u, ~0u};
      if (word >= L.operand_words || at.first_row + row >= args.batch) continue;
      const u32 *from = published_row(args, at, step, phase, row) + word;
      if (L.team == 1)
        words = *(const Words *)from;
      else
        load_from_grid(words, from);
    }
    if (L.team == 1) return;
#pragma unroll
    for (int i = 0; i < L.chunks * P.rows / 2; ++i)
      least = min(least, operand[i / 4 % L.chunks][i / 4 / L.chunks].at[i % 4]);
    if (least) break;
    keep_polling(tries);
  }
#pragma unroll
  for (int i = 0; i < L.chunks * P.rows / 2; ++i) operand[i / 4 % L.chunks][i / 4 / L.chunks].at[i % 4] ^= ~0u;
  __syncwarp();
}

template <int GATE_COUNT> DEVICE f32 &partial_sum(int part, int gate, int row, int unit) {
  return shared_at<f32>(L.sums)[((part * GATE_COUNT + gate) * P.rows + row) * L.sums_pitch + unit];
}

template <int PHASE>
DEVICE void run_phase(const Arguments &args, const Place &at, int step, const Words (&weights)[P.register_fragments],
                      Cell (&cells)[L.cells]) {
  constexpr int FIRST = PHASE ? P.first_gates : 0, COUNT = PHASE ? P.second_gates : P.first_gates;
  __syncthreads();
  Words operand[L.chunks][P.rows / 8];
  gather(args, at, step, PHASE, operand);
  f32 sums[COUNT][P.rows / 8][4] = {};
#pragma unroll
  for (int i = 0; i < L.chunks * 2 * COUNT; ++i) {
    const int gate = i % COUNT, half = i / COUNT % 2, chunk = i / COUNT / 2;
    const int fragment = ((FIRST + gate) * L.chunks + chunk) * 2 + half;
    const Words a =
        fragment < P.register_fragments ? weights[fragment % P.register_fragments] : shared_fragment(fragment);
#pragma unroll
    for (int n = 0; n < P.rows / 8; ++n)
      MMA(sums[gate][n], a.at, operand[chunk][n].at[2 * half], operand[chunk][n].at[2 * half + 1]);
  }
#pragma unroll
  for (int i = 0; i < COUNT * P.rows / 2; ++i) {
    const int gate = i / 4 % COUNT, n = i / 4 / COUNT;
    partial_sum<COUNT>(at.part, gate, n * 8 + at.lane % 4 * 2 + i % 2, at.tile * 16 + at.lane / 4 + i % 4 / 2 * 8) =
        sums[gate][n][i % 4];
  }
  __syncthreads();
#pragma unroll
  for (Cell &cell : cells) {
    if (!cell.real) continue;
#pragma unroll
    for (int gate = 0; gate < COUNT; ++gate) {
      f32 total = partial_sum<COUNT>(0, gate, cell.row, cell.unit);
#pragma unroll
      for (int part = 1; part < L.depth_warps; ++part) total += partial_sum<COUNT>(part, gate, cell.row, cell.unit);
      cell.sums[FIRST + gate] = total;
    }
  }
}

// ---- The sequence ----

// Where a cell is in a state, or in one step's slice.
DEVICE i64 offset_of(const Arguments &args, const Place &at, const Cell &cell) {
  return ((i64)at.direction * args.batch + at.first_row + cell.row) * P.hidden + at.first_unit + cell.unit;
}

DEVICE void run_rows(const Arguments &args, const Place &at, const Words (&weights)[P.register_fragments]) {
  Cell cells[L.cells] = {};
#pragma unroll
  for (int i = 0; i < L.cells; ++i) {
    Cell &cell = cells[i];
    cell.unit = threadIdx.x % P.units;
    cell.row = (threadIdx.x + i * RECURRENT_THREADS) / P.units;
    cell.active = cell.row < P.rows && at.first_row + cell.row < args.batch;
    cell.real = cell.active && at.first_unit + cell.unit < P.hidden;
#pragma unroll
    for (int s = 0; s < P.states; ++s)
      if (cell.real) cell.state[s] = state_memory(args, s)[offset_of(args, at, cell)];
  }
  const auto fetch_all = [&](int step) {
#pragma unroll
    for (Cell &cell : cells)
      if (cell.real) fetch(args, step, at.direction, at.first_row + cell.row, at.first_unit + cell.unit, cell.fetched);
  };
  const auto publish_all = [&](int step, int phase) {
#pragma unroll
    for (const Cell &cell : cells) publish(args, at, step, phase, cell);
  };
#pragma unroll 1
  for (int step = 0; step < args.steps; ++step) {
    // The fetches then overlap with the wait for the other blocks, unless the operand is made of them.
    if (OPERAND_IS_FETCHED) fetch_all(step);
    publish_all(step, 0);
    if (!OPERAND_IS_FETCHED) fetch_all(step);
    run_phase<0>(args, at, step, weights, cells);
    if constexpr (PHASES > 1) {
      publish_all(step, 1);
      run_phase<PHASES - 1>(args, at, step, weights, cells);
    }
#pragma unroll
    for (Cell &cell : cells) {
      const i64 offset = (i64)step * P.directions * args.batch * P.hidden + offset_of(args, at, cell);
      if (cell.real) advance(args, cell.state, cell.sums, cell.fetched, offset);
    }
  }
#pragma unroll
  for (const Cell &cell : cells) {
#pragma unroll
    for (int s = 0; s < P.states; ++s)
      if (cell.real) state_memory(args, s)[offset_of(args, at, cell)] = cell.state[s];
  }
}

KERNEL(RECURRENT_THREADS, 1) {
  constexpr int TILES = P.units / 16, BLOCKS = L.team * P.directions; // that take the same rows
  const int warp = threadIdx.x / 32;
  Place at = {int(blockIdx.x / L.team % P.directions),
              int(blockIdx.x % L.team * P.units),
              0,
              int(threadIdx.x % 32),
              warp % TILES,
              warp / TILES};
  await_predecessors();
  Words weights[P.register_fragments];
#pragma unroll
  for (int fragment = 0; fragment < P.register_fragments; ++fragment)
    weights[fragment] = load_fragment(args, at, fragment);
#pragma unroll 1
  for (int fragment = P.register_fragments; fragment < L.fragments; ++fragment)
    shared_fragment(fragment) = load_fragment(args, at, fragment);
#pragma unroll 1
  for (at.first_row = blockIdx.x / BLOCKS * P.rows; at.first_row < args.batch;
       at.first_row += gridDim.x / BLOCKS * P.rows)
    run_rows(args, at, weights);
}
