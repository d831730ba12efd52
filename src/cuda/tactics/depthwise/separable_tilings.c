// The tilings of separable.cuh: which there are, what each needs, and how long it should take.
#include <math.h>

#include "cuda/fuser.h"
#include "cuda/tactics/depthwise/separable.h"

enum { MOST_SUMS = 64, MOST_EXPANDED_BLOCKS = 4, WORKING_REGISTERS = 28, MOST_RESIDENT_THREADS = 1024 };

static Size output_extent(const Separable *s, int which) {
  return spatial_extent(&s->depthwise->sum.root->shape, AXIS_Y + which);
}

Size separable_blocks(const Separable *s, const SeparableTiling *t) {
  const Size tiles = size_mul(size_ceil_div(output_extent(s, 0), size_of(t->tile_y)),
                              size_ceil_div(output_extent(s, 1), size_of(t->tile_x)));
  return size_mul(s->depthwise->sum.root->shape.dims[0], tiles);
}

// The most inputs along an axis that lie both in one tile's span and in the image.
static int window_extent(const Separable *s, int which, int tile) {
  const ProductAxis *axis = &s->depthwise->filter.axes[AXIS_Y + which];
  const Size input = spatial_extent(&s->depthwise->filter.node->inputs[0]->shape, AXIS_Y + which);
  const int64_t span = (tile - 1) * axis->stride + axis->taps;
  if (!size_is_constant(input) || !size_is_constant(axis->before) || input.constant > 4 * span)
    return (int)min_i64(span, max_i64(size_upper_bound(input), 1));
  int64_t most = 1;
  for (int64_t start = -axis->before.constant; start < input.constant; start += tile * axis->stride)
    most = max_i64(most, min_i64(start + span, input.constant) - max_i64(start, 0));
  return (int)most;
}

// ---- Instructions of one warp, for one chunk ----

// With the rounding, and the check for overflow.
static double epilogue_instructions(const Epilogue *epilogue) { return 1.2 + epilogue_map_work(epilogue); }

// An mma.sync keeps its scheduler's tensor core for as long as this many instructions take.
static const double MMA_INSTRUCTIONS = 5;

static int expansion_tasks(const SeparableParameters *p) {
  return p->inputs ? p->tiling.planes * separable_shape(*p).input_rows / 16 / p->expanded_blocks : 0;
}

static double expansion_task(const Separable *s, const SeparableParameters *p) {
  if (!p->inputs) return 0;
  const double steps = separable_shape(*p).input_steps;
  return 25 + 8 * steps +
         p->expanded_blocks * (16 * epilogue_instructions(s->expansion.epilogue) + 12 + steps * 4 * MMA_INSTRUCTIONS);
}

static int depthwise_tasks(const SeparableParameters *p) {
  const SeparableTiling *t = &p->tiling;
  return divide_up(PLANE_CHANNELS / p->width * t->planes * t->tile_x * t->tile_y / t->strip, 32);
}

static double depthwise_task(const Separable *s, const SeparableParameters *p) {
  const double taps = p->taps_y * p->taps_x, loads = ((p->tiling.strip - 1) * p->stride_y + p->taps_y) * p->taps_x;
  return 30 + 2 * taps + loads * (p->width + 1.5) +
         p->tiling.strip * (p->width * (taps + epilogue_instructions(&s->depthwise->epilogue)) + 1);
}

static double projection_task(const SeparableParameters *p) {
  return p->tiling.planes *
         (8.0 * (p->warp_blocks + p->warp_16s) + 4 * MMA_INSTRUCTIONS * p->warp_blocks * p->warp_16s);
}

// ---- What a tiling needs ----

// The warps are arranged to give each the least to do.
static bool arrange_projection(SeparableParameters *p) {
  const int warps = p->tiling.threads / 32, blocks = divide_up(p->tiling.tile_y * p->tiling.tile_x, 16);
  SeparableParameters best = *p;
  for (p->warps_down = 1; p->warps_down <= warps; p->warps_down *= 2) {
    p->warp_blocks = divide_up(blocks, p->warps_down);
    p->warp_16s = divide_up(divide_up(p->outputs, 16), warps / p->warps_down);
    if (!best.warps_down || projection_task(p) < projection_task(&best)) best = *p;
  }
  *p = best;
  return 8 * p->warp_blocks * p->warp_16s <= MOST_SUMS;
}

static void arrange_expansion(const Separable *s, SeparableParameters *p) {
  SeparableParameters best = *p;
  double least = INFINITY;
  for (p->expanded_blocks = 1; p->expanded_blocks <= MOST_EXPANDED_BLOCKS; ++p->expanded_blocks) {
    const int tasks = expansion_tasks(p), warps = p->tiling.threads / 32;
    // Both the time of the busiest warp and the work of all count.
    const double cost = (divide_up(tasks, warps) * warps + tasks) * expansion_task(s, p);
    if (cost < least) best = *p, least = cost;
  }
  *p = best;
}

static int registers(const Group *group, const SeparableParameters *p) {
  const Separable *s = group->detail;
  const int vectors = 2 * p->warp_blocks * p->warp_16s;
  const int convolving = p->width * (p->taps_y * p->taps_x + (int)min_i64(p->tiling.strip, 6));
  const int ending =
      vectors * epilogue_loaded_registers(group->parts.items[group->parts.count - 1].group, s->projection.epilogue, 4) +
      10 * p->warp_blocks;
  return 4 * vectors + (int)max_i64(max_i64(convolving, 16 * p->expanded_blocks + 12), ending) + WORKING_REGISTERS;
}

bool separable_parameters(const Backend *backend, const Group *group, const SeparableTiling *t,
                          SeparableParameters *p) {
  const Separable *s = group->detail;
  const Depthwise *d = s->depthwise;
  *p = (SeparableParameters){.tiling = *t,
                             .inputs = s->expansion.product ? (int)s->expansion.product->channels : 0,
                             .channels = (int)d->filter.groups,
                             .outputs = (int)s->projection.product->columns,
                             .taps_y = d->taps[0],
                             .taps_x = d->taps[1],
                             .stride_y = d->stride[0],
                             .stride_x = d->stride[1],
                             .window_y = window_extent(s, 0, t->tile_y),
                             .window_x = window_extent(s, 1, t->tile_x),
                             .ragged = !size_divides(output_extent(s, 0), size_of(t->tile_y), NULL) ||
                                       !size_divides(output_extent(s, 1), size_of(t->tile_x), NULL),
                             .width = d->filter.tap_count > 9 ? 2 : 4};
  if (!arrange_projection(p)) return false;
  if (p->inputs) arrange_expansion(s, p);
  p->occupancy =
      (int)min_i64(min_i64(PROCESSOR_REGISTERS / round_up(registers(group, p), 8), MOST_RESIDENT_THREADS) / t->threads,
                   target_blocks_that_fit(&backend->target, separable_shared(*p).bytes));
  return p->occupancy && t->planes <= divide_up(p->channels, PLANE_CHANNELS);
}

// ---- The cost model ----

// Cycles of a multiprocessor.
static const double ISSUE_CYCLES = 0.36;      // for a warp's instruction, among many warps
static const double LONE_CYCLES = 1.6;        // the same, for a warp that waits for its own results
static const double ROUND_CYCLES = 250;       // for a round's barriers and first loads
static const double BLOCK_CYCLES = 2000;      // for a block to start, load its first inputs and store its results
static const double BYTES_PER_CYCLE = 40;     // from L2
static const double START_INSTRUCTIONS = 150; // of each warp

static double estimate(Backend *backend, const Group *group, const SeparableParameters *p, Bindings *shapes) {
  const Separable *s = group->detail;
  const SeparableShape shape = separable_shape(*p);
  const int warps = p->tiling.threads / 32;
  const double chunks = shape.chunks, round_bytes = separable_round(*p).bytes;
  const double span_bytes = p->inputs ? 0 : separable_shared(*p).span_bytes,
               input_bytes = 32.0 * shape.input_rows * shape.input_steps;
  // A copy of 16 bytes for each lane takes about 4 instructions, or 20 if its pixel must be found.
  const double copying = (4 * round_bytes + 20 * span_bytes) / FRAGMENT_BYTES;
  const double ending = 8.0 * p->warp_blocks * p->warp_16s * (epilogue_instructions(s->projection.epilogue) + 3);
  const double once = warps * (START_INSTRUCTIONS + ending) + 24 * input_bytes / FRAGMENT_BYTES;
  const double work = once + chunks * (copying + expansion_tasks(p) * expansion_task(s, p) +
                                       depthwise_tasks(p) * depthwise_task(s, p) + warps * projection_task(p));
  const double path =
      once / warps + chunks * (copying / warps + divide_up(expansion_tasks(p), warps) * expansion_task(s, p) +
                               divide_up(depthwise_tasks(p), warps) * depthwise_task(s, p) + projection_task(p));
  const double load =
      (double)ceil_div(backend_extent(backend, separable_blocks(s, &p->tiling), shapes), backend->target.processors);
  const double busy =
      load * fmax(work * ISSUE_CYCLES, (input_bytes + chunks * (round_bytes + span_bytes)) / BYTES_PER_CYCLE);
  const double waiting = ceil(load / p->occupancy) * (BLOCK_CYCLES + chunks * ROUND_CYCLES + path * LONE_CYCLES);
  const double launch = streaming_microseconds(backend, 0);
  const double memory =
      streaming_microseconds(backend, (double)backend_extent(backend, group_bytes(group), shapes)) - launch;
  return launch + hypot(hypot(busy, waiting) / backend->target.clock_hertz * 1e6, memory);
}

// The strip that gives the busiest warp the least to do.
static bool choose_strip(const Backend *backend, const Group *group, SeparableTiling t, SeparableParameters *best) {
  enum { LONGEST_STRIP = 14 };
  double least = INFINITY;
  for (t.strip = 1; t.strip <= min_i64(t.tile_y, LONGEST_STRIP); ++t.strip) {
    SeparableParameters p;
    if (t.tile_y % t.strip || !separable_parameters(backend, group, &t, &p)) continue;
    const int tasks = depthwise_tasks(&p), warps = t.threads / 32;
    const double cost = (divide_up(tasks, warps) * warps + tasks) * depthwise_task(group->detail, &p);
    if (cost < least) *best = p, least = cost;
  }
  return isfinite(least);
}

void separable_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  static const int tiles[][2] = {{4, 4},  {4, 7},  {4, 8},   {7, 7},   {8, 8},   {7, 14},  {14, 7},
                                 {8, 14}, {8, 16}, {10, 10}, {12, 12}, {14, 14}, {16, 16}, {14, 28}};
  for (int i = 0; i < COUNT_OF(tiles); ++i)
    for (int threads = 128; threads <= 512; threads *= 2)
      for (int planes = 1; planes <= 4; ++planes) {
        SeparableParameters p = {0};
        if (!choose_strip(backend, group, (SeparableTiling){tiles[i][0], tiles[i][1], threads, planes, 0}, &p))
          continue;
        Candidate candidate = {.microseconds = estimate(backend, group, &p, shapes)};
        memcpy(candidate.configuration.knobs, &p.tiling, sizeof p.tiling);
        vec_push(backend->arena, &candidates->list, candidate);
      }
}
