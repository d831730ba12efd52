// The tilings of the Hopper GEMM: which there are, what each needs, and how long it should take.
#include <math.h>

#include "cuda/hopper_gemm.h"

enum { MOST_STAGES = 12, BARRIER_BYTES = 256, ALIGNMENT_BYTES = 1024, RESERVED_BYTES = 1024, WORKING_REGISTERS = 36 };

// groups, blocks, columns, occupancy, turns
static const int shapes[][5] = {
    {1, 1, 32, 2, 0},  {1, 1, 64, 1, 0},  {1, 1, 64, 2, 0},  {1, 1, 64, 3, 0},  {1, 1, 96, 2, 0},  {1, 1, 128, 1, 0},
    {1, 1, 128, 2, 0}, {1, 2, 32, 2, 0},  {1, 2, 64, 2, 0},  {1, 2, 128, 2, 0}, {2, 1, 32, 2, 0},  {2, 1, 64, 1, 0},
    {2, 1, 64, 2, 0},  {2, 1, 96, 1, 0},  {2, 1, 128, 1, 0}, {2, 1, 160, 1, 0}, {2, 1, 192, 1, 0}, {2, 1, 256, 1, 0},
    {2, 2, 64, 1, 0},  {2, 2, 128, 1, 0}, {2, 2, 160, 1, 0}, {3, 1, 128, 1, 0}, {3, 1, 192, 1, 0}, {2, 1, 128, 1, 1},
    {2, 1, 256, 1, 1}, {2, 2, 64, 1, 1},  {2, 2, 96, 1, 1},  {2, 2, 128, 1, 1}, {2, 2, 160, 1, 1}, {2, 2, 192, 1, 1},
    {2, 4, 64, 1, 1}};

Tiling tiling_of(const Configuration *configuration) {
  Tiling tiling;
  memcpy(&tiling, configuration->knobs, sizeof tiling);
  return tiling;
}

// Returns the registers that a consumer has. A lone small warpgroup has enough as it is, beside a producer warp.
// Otherwise the producer is a warpgroup, which hands its registers over.
static int share_registers(const Tiling *t, Resources *r) {
  const int sums = t->blocks * t->columns / 2;
  if (t->groups == 1 && sums <= 64) {
    r->threads = 160;
    return t->occupancy == 1 ? 232 : t->occupancy == 2 ? 168 : 128;
  }
  r->threads = 128 * (t->groups + 1);
  r->entry_registers = 65536 / (r->threads * t->occupancy) / 8 * 8;
  r->producer_registers = t->groups == 2 && t->occupancy == 1 && sums < 192 ? 40 : t->groups == 3 ? 32 : 24;
  return r->consumer_registers = (r->entry_registers * (t->groups + 1) - r->producer_registers) / t->groups / 8 * 8;
}

bool gemm_resources(const Backend *backend, const Group *group, const Tiling *t, Resources *r) {
  const Gemm *gemm = group->detail;
  const int width = gemm_width(group), steps = gemm->steps[0] + gemm->steps[1], sums = t->blocks * t->columns / 2;
  const int chunks = sums / width, loaded = epilogue_loaded_registers(group, &gemm->epilogue, width);
  *r = (Resources){.rows = 64 * t->blocks * (t->turns ? 1 : t->groups)};
  if (t->columns % (4 * width)) return false;
  if (t->split > 1 &&
      (chunks % t->split || t->blocks > 1 || (chunks / t->split > 1 && chunks / t->split % 2) || steps < 2 * t->split))
    return false;

  const int spare = share_registers(t, r) - sums - WORKING_REGISTERS - width -
                    epilogue_shared_registers(group, &gemm->epilogue, width);
  r->ahead = loaded ? (int)max_i64(1, min_i64(chunks / t->split, spare / loaded)) : 1;

  const int stage = (r->rows + t->columns) * gemm->row_bytes;
  const int fixed = ALIGNMENT_BYTES + BARRIER_BYTES + r->rows * t->columns * 4 / t->split * (t->split - 1);
  const int room = (int)min_i64(backend->target.block_shared_bytes,
                                backend->target.processor_shared_bytes / t->occupancy - RESERVED_BYTES);
  r->stages = (int)min_i64(min_i64((room - fixed) / stage, MOST_STAGES),
                           t->split > 1 ? ceil_div(steps, t->split) : MOST_STAGES);
  r->shared_bytes = fixed + r->stages * stage;
  return r->stages >= (t->split > 1 ? 2 : 3);
}

// A norm that is the larger of two times when they overlap well, and a little more when they are close.
static double overlapped(double a, double b) { return cbrt(a * a * a + b * b * b); }

// Times are in clock cycles of one processor.
static double estimate(const Backend *backend, const Group *group, const Tiling *t, const Resources *r, int64_t rows) {
  const Gemm *gemm = group->detail;
  const int width = gemm_width(group);
  const int64_t columns = gemm->sum.products[0].columns;
  const int64_t tiles = round_up(ceil_div(rows, r->rows), 1 + t->paired) * ceil_div(columns, t->columns) * t->split;
  const int processors =
      t->split > 2 ? (int)max_i64(1, backend->target.processors * 10 / 11) : backend->target.processors;
  const double rounds = (double)ceil_div(tiles, processors),
               steps = (double)ceil_div(gemm->steps[0] + gemm->steps[1], t->split);

  const double products = gemm->row_bytes / 32.0 * r->rows / 64 * fmax(t->columns / 2.0, 16 + t->columns / 4.0);
  const double loads =
      (r->rows + t->columns / (t->paired ? 1.7 : 1.0)) * gemm->row_bytes / (tiles < processors / 2 ? 60.0 : 48.0);
  const double latency = 1100.0 / (r->stages - 1) / fmin(rounds, t->occupancy);
  const double main = steps * overlapped(overlapped(products, loads), latency);

  const double elements = (double)r->rows * t->columns / t->split;
  const double moved = dtype_bytes(group->outputs.items[0].at.type) * group->outputs.count +
                       4.0 * epilogue_loaded_registers(group, &gemm->epilogue, width) / width;
  const double ending = 400 + elements * (moved / 40 + gemm->epilogue.nodes.count / 64.0) +
                        (t->split > 1 ? 700 + elements * t->split / 10 : 0);

  const bool hidden = t->turns || t->occupancy > 1;
  const double cycles = main + ending + (rounds - 1) * (hidden ? overlapped(main, ending) : main + ending);
  return 2.0 + (t->paired ? 0.3 : 0) - (t->early ? 0.4 : 0) + (t->early && rounds > 1 ? 1 : 0) + cycles / 1750;
}

void gemm_configure(Backend *backend, const Group *group, Bindings *shapes_in_use, Candidates *candidates) {
  const Gemm *gemm = group->detail;
  const Size rows = epilogue_rows(&gemm->epilogue);
  const int64_t columns = gemm->sum.products[0].columns;
  const int64_t row_count = backend_extent(backend, rows, shapes_in_use);
  for (int i = 0; i < COUNT_OF(shapes); ++i)
    for (int variant = 0; variant < 10; ++variant) {
      const int *s = shapes[i], way = variant / 2;
      const Tiling t = {s[0], s[1], s[2], s[3], s[4], way == 4, way < 4 ? 1 << way : 1, variant % 2};
      const int sums = t.blocks * t.columns / 2;
      Resources r;
      if (t.columns > round_up(columns, 32) + (t.columns == 64 ? 32 : 0) ||
          (t.split > 1 && (t.turns || t.groups > 2 || sums > 64)) || (t.paired && (t.groups == 1 || t.occupancy > 1)) ||
          (t.early && (t.turns || sums > 64)) || !gemm_resources(backend, group, &t, &r))
        continue;
      Candidate candidate = {.microseconds = estimate(backend, group, &t, &r, max_i64(row_count, 1))};
      memcpy(candidate.configuration.knobs, &t, sizeof t);
      vec_push(backend->arena, &candidates->list, candidate);
    }
}
