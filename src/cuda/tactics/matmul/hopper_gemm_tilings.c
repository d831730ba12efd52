// The tilings of the Hopper GEMM: which there are, what each needs, and how long it should take.
#include <math.h>

#include "cuda/tactics/matmul/hopper_gemm.h"

enum { WORKING_REGISTERS = 36 };

// groups, blocks, columns, occupancy, turns.
static const int tiles_on_offer[][5] = {
    {1, 1, 32, 2, 0},  {1, 1, 64, 1, 0},  {1, 1, 64, 2, 0},  {1, 1, 64, 3, 0},  {1, 1, 96, 2, 0},  {1, 1, 128, 1, 0},
    {1, 1, 128, 2, 0}, {1, 2, 32, 2, 0},  {1, 2, 64, 2, 0},  {1, 2, 128, 2, 0}, {2, 1, 32, 2, 0},  {2, 1, 64, 1, 0},
    {2, 1, 64, 2, 0},  {2, 1, 96, 1, 0},  {2, 1, 128, 1, 0}, {2, 1, 160, 1, 0}, {2, 1, 192, 1, 0}, {2, 1, 256, 1, 0},
    {2, 2, 64, 1, 0},  {2, 2, 128, 1, 0}, {2, 2, 160, 1, 0}, {3, 1, 128, 1, 0}, {3, 1, 192, 1, 0}, {2, 1, 128, 1, 1},
    {2, 1, 256, 1, 1}, {2, 2, 64, 1, 1},  {2, 2, 96, 1, 1},  {2, 2, 128, 1, 1}, {2, 2, 160, 1, 1}, {2, 2, 192, 1, 1},
    {2, 4, 64, 1, 1},  {3, 1, 160, 1, 0}, {2, 2, 192, 1, 0}, {3, 1, 128, 1, 1}, {5, 1, 64, 1, 0},  {2, 1, 64, 1, 1}};

Tiling tiling_of(const Configuration *configuration) {
  Tiling tiling;
  memcpy(&tiling, configuration->knobs, sizeof tiling);
  return tiling;
}

// A lone small warpgroup has enough as it is, beside a producer warp.
// Otherwise the producer is a warpgroup, which hands its registers over.
int gemm_share_registers(const Tiling *t, int sums, Resources *r) {
  if (t->groups == 1 && (sums <= 64 || t->occupancy == 1)) {
    r->threads = 160;
    return t->occupancy == 1 ? 232 : t->occupancy == 2 ? 168 : 128;
  }
  r->threads = 128 * (t->groups + 1);
  r->entry_registers = PROCESSOR_REGISTERS / (r->threads * t->occupancy) / 8 * 8;
  r->producer_registers = t->groups == 2 && t->occupancy == 1 && sums < 192 ? 40 : t->groups == 3 ? 32 : 24;
  return r->consumer_registers = (r->entry_registers * (t->groups + 1) - r->producer_registers) / t->groups / 8 * 8;
}

int gemm_shared_room(const Backend *backend, const Tiling *t) {
  return (int)min_i64(backend->target.block_shared_bytes,
                      backend->target.processor_shared_bytes / t->occupancy - backend->target.reserved_shared_bytes) -
         GEMM_FIXED_BYTES;
}

int64_t gemm_most_clusters(const Backend *backend, const Gemm *gemm, const Tiling *t) {
  const int64_t most = max_i64(1, backend->target.processors * t->occupancy / (t->paired ? 2 : t->split));
  return t->resident ? most - most % ceil_div(gemm->sum.products[0].columns, t->columns) : most;
}

static int steps_of(const Gemm *gemm, const Tiling *t) {
  return (gemm->steps[0] + gemm->steps[1]) / gemm_strips(gemm, t).taps;
}

bool gemm_resources(const Backend *backend, const Group *group, const Tiling *t, Resources *r) {
  const Gemm *gemm = group->detail;
  if ((t->strips && !gemm->strips.taps) || !gemm_most_clusters(backend, gemm, t)) return false;
  const Strips strips = gemm_strips(gemm, t);
  const int width = gemm_width(group), steps = steps_of(gemm, t), sums = t->blocks * t->columns / 2;
  const int chunks = sums / width, loaded = epilogue_loaded_registers(group, &gemm->epilogue, width);
  *r = (Resources){.rows = 64 * t->blocks * (t->turns ? 1 : t->groups)};
  // Only in im2col mode may a tensor map's box have more than 256 rows.
  if ((r->rows > 256 && !t->strips) || t->columns % (4 * width) ||
      (gemm->slabs.groups && t->columns != gemm->slabs.tile_columns))
    return false;
  if (t->split > 1 &&
      (chunks % t->split || t->blocks > 1 || (chunks / t->split > 1 && chunks / t->split % 2) || steps < 2 * t->split))
    return false;

  const int spare = gemm_share_registers(t, sums, r) - sums - WORKING_REGISTERS - width -
                    epilogue_shared_registers(group, &gemm->epilogue, width);
  r->ahead = loaded ? (int)max_i64(1, min_i64(chunks / t->split, spare / loaded)) : 1;

  r->prefetch = loaded && t->split == 1 && !gemm->slabs.groups;

  const int weight_bytes = strips.taps * t->columns * gemm->row_bytes; // of a step
  r->stage_bytes =
      (int)round_up((r->rows + strips.reach) * (int64_t)gemm->row_bytes, 1024) + (t->resident ? 0 : weight_bytes);
  // The resident weights, or the inbox.
  const int64_t other =
      t->resident ? (int64_t)steps * weight_bytes : r->rows * t->columns * 4 / t->split * (t->split - 1);
  r->stages = (int)min_i64(max_i64(gemm_shared_room(backend, t) - other, 0) / r->stage_bytes, GEMM_MOST_STAGES);
  if (t->split > 1) r->stages = (int)min_i64(r->stages, ceil_div(steps, t->split));
  r->shared_bytes = GEMM_FIXED_BYTES + (int)min_i64(other, INT32_MAX / 2) + r->stages * r->stage_bytes;
  return r->stages >= (t->split > 1 ? 2 : 3) && gemm_can_start(r, t->columns) &&
         (spare >= -WORKING_REGISTERS / 2 || sums <= 32);
}

// ---- The cost model ----
// Its constants are fitted to the tuner's timings of ResNets, BERT and ViT at several batch sizes on an H100, so that
// it ranks tilings well. Cycles are those of one processor.

// The larger of two times when they are far apart, and a little more when they are close.
static double overlapped(double a, double b, double sharpness) {
  return pow(pow(a, sharpness) + pow(b, sharpness), 1 / sharpness);
}

// What the epilogue loads and stores for each element.
static double moved_bytes(const Group *group) {
  const int width = gemm_width(group);
  double moved = 4.0 * epilogue_loaded_registers(group, &((const Gemm *)group->detail)->epilogue, width) / width;
  vec_each (output, &group->outputs) moved += dtype_bytes(output->at.type);
  return moved;
}

// One tile's products. `load` is the number of tiles for each processor, and `cold` the share that comes from memory.
static double main_cycles(const Group *group, const Tiling *t, const Resources *r, double load, double cold) {
  const Gemm *gemm = group->detail;
  const Strips strips = gemm_strips(gemm, t);
  const double steps = (double)ceil_div(steps_of(gemm, t), t->split), sharing = fmin(ceil(load), t->occupancy);
  const double products = strips.taps * gemm->row_bytes / 32.0 * r->rows / 64 * gemm_wgmma_cycles(t->columns) +
                          40 / sharing + (t->paired ? 163 : 0);
  const double weight_users = t->paired ? 1.25 : t->resident ? fmax(load / t->occupancy, 1) : 1;
  const double fetched = (r->rows + strips.reach + strips.taps * t->columns / weight_users) * gemm->row_bytes;
  // The epilogue's traffic shares the way to L2.
  const double traffic = fetched + 4.1 * moved_bytes(group) * r->rows * t->columns / t->split / steps;
  const double loads = fmax(traffic / 70.5 * fmin(load, 1), fetched / 103);
  return steps * overlapped(overlapped(products, loads, 2), (764 + 1470 * cold) / sharing / (r->stages - 1), 4);
}

double gemm_ending_cycles(const Group *group, const Tiling *t, double elements) {
  const Gemm *gemm = group->detail;
  double work = 0;
  vec_each (map, &gemm->epilogue.nodes)
    work += (*map)->as.scalar > SCALAR_ROUND && (*map)->as.scalar <= SCALAR_GELU ? 8 : 1;
  return 316 + elements * (moved_bytes(group) / 76 + work / 560) * (1 + 0.26 / (t->turns ? 1 : t->groups)) +
         (t->split > 1 ? 307 + elements * t->split / 5.7 : 0);
}

// In units of L2's size.
static double footprint(Backend *backend, const Group *group, Bindings *shapes) {
  return (double)backend_extent(backend, group_bytes(group), shapes) / (double)backend->target.l2_bytes;
}

double gemm_microseconds(Backend *backend, const Group *group, Bindings *shapes, double cycles) {
  const double streamed = fmax(footprint(backend, group, shapes) - 0.34, 0) * (double)backend->target.l2_bytes;
  return 1 + overlapped(cycles / 2000, streamed / 2.8e6, 3);
}

static Candidate estimate(Backend *backend, const Group *group, const Tiling *t, const Resources *r, Bindings *shapes) {
  const Gemm *gemm = group->detail;
  const int width = gemm_width(group), chunks = t->blocks * t->columns / 2 / width / t->split;
  const int64_t rows = max_i64(backend_extent(backend, gemm_places(gemm, t), shapes), 1);
  const int64_t tiles =
      round_up(ceil_div(rows, r->rows), 1 + t->paired) * ceil_div(gemm->sum.products[0].columns, t->columns) * t->split;
  const double clusters = (double)gemm_most_clusters(backend, gemm, t);
  // Large clusters do not fill every processor.
  const double load = t->resident ? (double)tiles / clusters * t->occupancy
                                  : (double)tiles / backend->target.processors * (t->split > 2 ? 1.03 : 1);
  const double main = main_cycles(group, t, r, load, fmin(footprint(backend, group, shapes), 1));
  // Operands that find no registers early are waited for.
  const int64_t waits = epilogue_loaded_registers(group, &gemm->epilogue, width) ? ceil_div(chunks, r->ahead) - 1 : 0;
  const double ending = gemm_ending_cycles(group, t, (double)r->rows * t->columns / t->split) + 1100.0 * (double)waits;
  const int workers = t->turns ? t->groups : t->occupancy;
  const double further = workers > 1 ? fmax(main, (1.86 * main + ending) / workers) : main + 1.25 * ending;
  // A block that fills its processor keeps the next kernel from starting early there.
  const double start = (t->paired ? 0.2 : 0) + (t->occupancy > 1 ? 0 : t->split > 1 ? 0.32 : 0.23);

  Candidate candidate = {
      .microseconds = start + gemm_microseconds(backend, group, shapes, main + ending + (ceil(load) - 1) * further)};
  // Weights that are used once gain nothing by staying.
  if (t->resident && (double)tiles <= clusters) candidate.microseconds += 10;
  // Blocks that start early crowd onto the processors that the kernel before left idle.
  if (t->occupancy > 1 && load <= 1) candidate.handicap = 0.25 * fmax(main / 2000 - 3.5, 0);
  // A pair starts only when both its processors are free.
  if (t->paired) candidate.handicap = 0.4;
  candidate.microseconds += candidate.handicap;
  memcpy(candidate.configuration.knobs, t, sizeof *t);
  return candidate;
}

void gemm_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  enum { PAIRED = 4, RESIDENT, WAYS }; // the first ways split K in 1, 2, 4 and 8
  const int64_t columns = ((const Gemm *)group->detail)->sum.products[0].columns;
  for (int i = 0; i < COUNT_OF(tiles_on_offer); ++i)
    for (int n = 0; n < 2 * WAYS; ++n) {
      const int *s = tiles_on_offer[i], way = n % WAYS;
      const Tiling t = {s[0],     s[1], s[2], s[3], s[4], way == PAIRED, way < PAIRED ? 1 << way : 1, way == RESIDENT,
                        n / WAYS, 0};

      Resources r;
      if (t.columns > round_up(columns, t.columns == 64 ? 64 : 32) ||
          (t.split > 1 && (t.turns || t.groups > 2 || t.columns > 128)) ||
          (t.paired && (t.groups == 1 || t.occupancy > 1)) || !gemm_resources(backend, group, &t, &r))
        continue;
      vec_push(backend->arena, &candidates->list, estimate(backend, group, &t, &r, shapes));
    }
}
