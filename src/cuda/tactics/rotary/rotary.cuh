// A rotary embedding, and any norm before it, in one pass. A team of neighbouring lanes has a head, eight elements to a
// lane, and shuffles bring each lane its partners. Beside what rotary_heads.cuh needs, `Heads` has the input's type,
// pointer and decoder, and `place_of` for a row.
#include "rotary_heads.cuh"

constexpr RotaryParameters R = Heads::R;
constexpr int VECTORS = R.head / 8, ACROSS = R.rotated / 16;
static_assert(TEAM >= VECTORS && TEAM <= 32 && THREADS % TEAM == 0, "a head is within a warp");

KERNEL(THREADS, 0) {
  const u32 row = blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM;
  const int lane = threadIdx.x % TEAM, element = 8 * min(lane, VECTORS - 1);
  const Heads::Place place = Heads::place_of(args, min(row, (u32)args.rows - 1));
  await_predecessors();
  release_successors();
  Columns<Heads::Input, 8> loaded;
  Angles<Heads> angles;
  load_columns<true, true>(loaded, Heads::input_of(args, place) + element, 1, 8);
  angles.load(args, place, element);
  f32 x[1][8], across[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) x[0][i] = Heads::decode_input(column_at(loaded, i));
  if (R.normalises) normalise<Heads, TEAM>(x, lane < VECTORS), Heads::adjust(args, element, x[0]);
#pragma unroll
  for (int i = 0; R.rotated && !R.interleaved && i < 8; ++i)
    across[i] = __shfl_sync(~0u, x[0][i], lane < ACROSS ? lane + ACROSS : lane - ACROSS, TEAM);
  if (row < args.rows && lane < VECTORS) rotate_and_store(args, place, element, x[0], across, angles);
}
