// The tilings of the Hopper GEMM: which there are, what each needs, and how long it should take.
#include <math.h>

#include "cuda/hopper_gemm.h"

enum { RESERVED_BYTES = 1024, WORKING_REGISTERS = 36 };

// groups, blocks, columns, occupancy, turns. A tensor map's box has at most 256 rows.
static const int tiles_on_offer[][5] = {
    {1, 1, 32, 2, 0},  {1, 1, 64, 1, 0},  {1, 1, 64, 2, 0},  {1, 1, 64, 3, 0},  {1, 1, 96, 2, 0},  {1, 1, 128, 1, 0},
    {1, 1, 128, 2, 0}, {1, 2, 32, 2, 0},  {1, 2, 64, 2, 0},  {1, 2, 128, 2, 0}, {2, 1, 32, 2, 0},  {2, 1, 64, 1, 0},
    {2, 1, 64, 2, 0},  {2, 1, 96, 1, 0},  {2, 1, 128, 1, 0}, {2, 1, 160, 1, 0}, {2, 1, 192, 1, 0}, {2, 1, 256, 1, 0},
    {2, 2, 64, 1, 0},  {2, 2, 128, 1, 0}, {2, 2, 160, 1, 0}, {3, 1, 128, 1, 0}, {3, 1, 192, 1, 0}, {2, 1, 128, 1, 1},
    {2, 1, 256, 1, 1}, {2, 2, 64, 1, 1},  {2, 2, 96, 1, 1},  {2, 2, 128, 1, 1}, {2, 2, 160, 1, 1}, {2, 2, 192, 1, 1},
    {2, 4, 64, 1, 1},  {3, 1, 160, 1, 0}, {2, 2, 192, 1, 0}, {3, 1, 128, 1, 1}};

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
  r->entry_registers = 65536 / (r->threads * t->occupancy) / 8 * 8;
  r->producer_registers = t->groups == 2 && t->occupancy == 1 && sums < 192 ? 40 : t->groups == 3 ? 32 : 24;
  return r->consumer_registers = (r->entry_registers * (t->groups + 1) - r->producer_registers) / t->groups / 8 * 8;
}

int gemm_shared_room(const Backend *backend, const Tiling *t) {
  return (int)min_i64(backend->target.block_shared_bytes,
                      backend->target.processor_shared_bytes / t->occupancy - RESERVED_BYTES) -
         GEMM_FIXED_BYTES;
}

bool gemm_resources(const Backend *backend, const Group *group, const Tiling *t, Resources *r) {
  const Gemm *gemm = group->detail;
  const int width = gemm_width(group), steps = gemm->steps[0] + gemm->steps[1], sums = t->blocks * t->columns / 2;
  const int chunks = sums / width, loaded = epilogue_loaded_registers(group, &gemm->epilogue, width);
  *r = (Resources){.rows = 64 * t->blocks * (t->turns ? 1 : t->groups)};
  if (t->columns % (4 * width) || (gemm->slabs.groups && t->columns != gemm->slabs.tile_columns)) return false;
  if (t->split > 1 &&
      (chunks % t->split || t->blocks > 1 || (chunks / t->split > 1 && chunks / t->split % 2) || steps < 2 * t->split))
    return false;

  const int spare = gemm_share_registers(t, sums, r) - sums - WORKING_REGISTERS - width -
                    epilogue_shared_registers(group, &gemm->epilogue, width);
  r->ahead = loaded ? (int)max_i64(1, min_i64(chunks / t->split, spare / loaded)) : 1;

  r->stage_bytes = (r->rows + t->columns) * gemm->row_bytes;
  const int inbox = r->rows * t->columns * 4 / t->split * (t->split - 1);
  r->stages = (int)min_i64((gemm_shared_room(backend, t) - inbox) / r->stage_bytes, GEMM_MOST_STAGES);
  if (t->split > 1) r->stages = (int)min_i64(r->stages, ceil_div(steps, t->split));
  r->shared_bytes = GEMM_FIXED_BYTES + inbox + r->stages * r->stage_bytes;
  return r->stages >= (t->split > 1 ? 2 : 3) && gemm_can_start(r, t->columns) &&
         (spare >= -WORKING_REGISTERS / 2 || sums <= 32);
}

// ---- The cost model ----
// Its constants are a least-squares fit to the tuner's timings of ResNet-50, BERT and ViT on an H100. Cycles are those
// of one processor.

// The larger of two times when they are far apart, and a little more when they are close.
static double overlapped(double a, double b) { return sqrt(hypot(a * a, b * b)); }

// `load` is the number of tiles for each processor.
double gemm_main_cycles(const Group *group, const Tiling *t, const Resources *r, double load) {
  const Gemm *gemm = group->detail;
  const double steps = (double)ceil_div(gemm->steps[0] + gemm->steps[1], t->split),
               resident = fmin(ceil(load), t->occupancy);
  const double products = gemm->row_bytes / 32.0 * r->rows / 64 * fmax(t->columns / 2.0, 16 + t->columns / 4.0);
  const double loads =
      (r->rows + t->columns / (t->paired ? 1.5 : 1.0)) * gemm->row_bytes / 42 * fmax(fmin(load, 1), 0.16);
  return steps * overlapped(overlapped(products + 110 / resident, loads), 525 / resident / (r->stages - 1));
}

double gemm_ending_cycles(const Group *group, const Tiling *t, double elements) {
  const Gemm *gemm = group->detail;
  const int width = gemm_width(group);
  double work = 0, moved = 4.0 * epilogue_loaded_registers(group, &gemm->epilogue, width) / width;
  vec_each (output, &group->outputs) moved += dtype_bytes(output->at.type);
  vec_each (map, &gemm->epilogue.nodes)
    work += (*map)->as.scalar > SCALAR_ROUND && (*map)->as.scalar <= SCALAR_GELU ? 8 : 1;
  return 80 + elements * (moved / 22.5 + work / 107) * (1 + 0.88 / (t->turns ? 1 : t->groups)) +
         (t->split > 1 ? 560 + elements * t->split / 3.5 : 0);
}

double gemm_microseconds(Backend *backend, const Group *group, Bindings *shapes, double cycles) {
  const double bytes = (double)backend_extent(backend, group_bytes(group), shapes);
  return 1.1 + overlapped(cycles / 2130, fmax(bytes - 0.4 * (double)backend->target.l2_bytes, 0) / 2.6e6);
}

static double estimate(Backend *backend, const Group *group, const Tiling *t, const Resources *r, Bindings *shapes) {
  const Gemm *gemm = group->detail;
  const int64_t rows = max_i64(backend_extent(backend, epilogue_rows(&gemm->epilogue), shapes), 1);
  const int64_t tiles =
      round_up(ceil_div(rows, r->rows), 1 + t->paired) * ceil_div(gemm->sum.products[0].columns, t->columns) * t->split;
  // Large clusters do not fill every processor.
  const double load = (double)tiles / backend->target.processors * (t->split > 2 ? 1.1 : 1);
  const double main = gemm_main_cycles(group, t, r, load),
               ending = gemm_ending_cycles(group, t, (double)r->rows * t->columns / t->split);
  const double further = t->turns || t->occupancy > 1 ? overlapped(main, ending) : main + 0.7 * ending;
  // A block that fills its processor keeps the next kernel from starting early there.
  const double start = (t->paired ? 0.8 : 0) + (t->occupancy == 1 ? 0.2 : 0);
  return start + gemm_microseconds(backend, group, shapes, main + ending + (ceil(load) - 1) * further);
}

void gemm_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const int64_t columns = ((const Gemm *)group->detail)->sum.products[0].columns;
  for (int i = 0; i < COUNT_OF(tiles_on_offer); ++i)
    for (int way = 0; way < 5; ++way) {
      const int *s = tiles_on_offer[i];
      const Tiling t = {s[0], s[1], s[2], s[3], s[4], way == 4, way < 4 ? 1 << way : 1};
      Resources r;
      if (t.columns > round_up(columns, t.columns == 64 ? 64 : 32) ||
          (t.split > 1 && (t.turns || t.groups > 2 || t.columns > 128)) ||
          (t.paired && (t.groups == 1 || t.occupancy > 1)) || !gemm_resources(backend, group, &t, &r))
        continue;
      Candidate candidate = {.microseconds = estimate(backend, group, &t, &r, shapes)};
      memcpy(candidate.configuration.knobs, &t, sizeof t);
      vec_push(backend->arena, &candidates->list, candidate);
    }
}
