// The tilings of expanded.cuh: which there are, what each needs, and how long it should take.
#include <math.h>

#include "cuda/fuser.h"
#include "cuda/tactics/conv_geometry.h"
#include "cuda/tactics/depthwise/expanded.h"

enum { WIDEST_SPAN = 32, WORKING_REGISTERS = 36, SCHEDULERS = 4, MOST_RESIDENT_WARPS = 24 };

Expanded expanded_of(const Group *group) {
  Expanded e = {.depthwise = group->parts.items[1].group->detail};
  ensure(pointwise_of(group->parts.items[0].group, &e.expansion));
  return e;
}

static Size output_extent(const Expanded *e, int which) {
  return spatial_extent(&e->depthwise->sum.root->shape, AXIS_Y + which);
}

Size expanded_tiles_along(const Expanded *e, int which, int tile) {
  return size_ceil_div(output_extent(e, which), size_of(tile));
}

// ---- What a tiling needs ----

static void find_sure_columns(const Expanded *e, ExpandedParameters *p) {
  const Product *filter = &e->depthwise->filter;
  const Size input = spatial_extent(&filter->node->inputs[0]->shape, AXIS_X), before = filter->axes[AXIS_X].before;
  const Size output = output_extent(e, 1);
  const int tile = p->tiling.tile_x;
  p->ragged = !size_is_constant(output) || output.constant % tile;
  if (!size_is_constant(input) || !size_is_constant(before) || !size_is_constant(output)) return;
  p->first_sure = (int)before.constant;
  p->end_sure = (int)(input.constant + before.constant - (output.constant - 1) / tile * tile * p->stride_x);
}

static int registers(const ExpandedParameters *p) {
  const ExpandedTiling *t = &p->tiling;
  const int lines = (int)max_i64(p->taps_y - p->stride_y, 1) + t->wgmma * p->stride_y;
  return 2 * (2 * p->steps + p->taps_y * p->taps_x + 3 + lines * p->line_bytes / 64 + t->tile_x) + WORKING_REGISTERS;
}

bool expanded_parameters(const Backend *backend, const Expanded *e, const ExpandedTiling *t, ExpandedParameters *p) {
  const Depthwise *d = e->depthwise;
  *p = (ExpandedParameters){.tiling = *t,
                            .inputs = (int)e->expansion.product->channels,
                            .channels = (int)d->filter.groups,
                            .taps_y = d->taps[0],
                            .taps_x = d->taps[1],
                            .stride_y = d->stride[0],
                            .stride_x = d->stride[1],
                            .span_y = (t->tile_y - 1) * d->stride[0] + d->taps[0],
                            .span_x = (t->tile_x - 1) * d->stride[1] + d->taps[1]};
  find_sure_columns(e, p);
  p->steps = (int)ceil_div(p->inputs, 16);
  p->chunks = (int)round_up(ceil_div(p->channels, EXPANDED_CHUNK), t->wgmma ? 4 : 1);
  p->shares = (int)ceil_div(p->chunks, (int64_t)t->warps * t->rounds);
  p->line_bytes = (int)ceil_div(p->span_x, 2) * EXPANDED_PAIR_BYTES;
  p->plane_bytes = conv_plane_bytes(p->span_y * p->line_bytes, 2 * p->steps);
  const int64_t warps = min_i64(target_warps_that_fit(registers(p)), MOST_RESIDENT_WARPS);
  p->occupancy = (int)min_i64(warps / t->warps, target_blocks_that_fit(&backend->target, expanded_shared_bytes(*p)));
  return p->occupancy && p->span_x <= WIDEST_SPAN && registers(p) <= MOST_THREAD_REGISTERS;
}

// ---- The cost model ----

// Cycles of a multiprocessor.
static const struct {
  double issue, lone_issue;    // for an instruction: on a scheduler that has many warps, and in a warp by itself
  double mma, wgmma, ldmatrix; // that a scheduler's share of the tensor cores, or of shared memory, is busy
  double store;                // for an instruction, beside its issue
  double line, chunk, block;   // of waiting, for each
  double uneven_warps;         // small blocks spread unevenly over the card, as if each had this many more warps
  double bytes_per_cycle;      // from L2
} costs = {.issue = 1.15,
           .lone_issue = 1.4,
           .mma = 6,
           .wgmma = 4,
           .ldmatrix = 16,
           .store = 3,
           .line = 100,
           .chunk = 400,
           .block = 1200,
           .uneven_warps = 0.5,
           .bytes_per_cycle = 35};

// The problem at the shapes that are asked about.
typedef struct Workload {
  int64_t images, outputs[2];
  double expansion_work, depthwise_work; // instructions of the two epilogues, for one element
  double launch, memory;                 // in microseconds
} Workload;

static double estimate(const Backend *backend, const Workload *w, const ExpandedParameters *p) {
  const ExpandedTiling *t = &p->tiling;
  const int64_t tiles_y = ceil_div(w->outputs[0], t->tile_y), pairs = p->line_bytes / EXPANDED_PAIR_BYTES;
  const int64_t blocks = ceil_div(w->images * ceil_div(w->outputs[1], t->tile_x), EXPANDED_TILES) * tiles_y * p->shares;
  const double load = (double)ceil_div(blocks, backend->target.processors);
  const double lines = p->span_y - !t->wgmma * fmin((p->taps_y - p->stride_y) / (double)max_i64(tiles_y, 1), 2);
  const double products = (double)pairs * p->steps;
  const double loads = t->wgmma ? 0 : (double)ceil_div(pairs, 2) * p->steps;
  const double expanding =
      12 + 2 * p->span_x * (w->expansion_work + t->wgmma) + loads + (t->wgmma ? 4.0 * p->steps : products);
  const double convolving =
      10 + t->tile_x * (2 * (p->taps_y * p->taps_x + w->depthwise_work) + costs.store + p->ragged);
  const double instructions = 60 + lines * expanding + t->tile_y * convolving;
  const double tensor = lines * fmax(products * (t->wgmma ? costs.wgmma : costs.mma), loads * costs.ldmatrix);
  const double bytes = expanded_shared_bytes(*p) + (double)t->warps * expanded_chunk_bytes(*p);
  const double chunks = ceil(load * t->warps / SCHEDULERS) * p->chunks / p->shares / t->warps;
  const double busy = chunks * hypot(instructions * costs.issue, tensor);
  const double alone = t->rounds * (costs.chunk + lines * costs.line + instructions * costs.lone_issue + tensor);
  const double waiting = ceil(load / p->occupancy) * (costs.block + alone);
  const double cycles = cbrt(pow(busy, 3) + pow(waiting, 3)) + load * bytes / costs.bytes_per_cycle;
  return w->launch + hypot(cycles * (1 + costs.uneven_warps / t->warps) / backend->target.clock_hertz * 1e6, w->memory);
}

// ---- Listing ----

// Adds the ways of sharing the chunks that leave few warps idle.
static void list_crews(Backend *backend, const Expanded *e, const Workload *w, ExpandedTiling t,
                       Candidates *candidates) {
  static const int warps[] = {1, 2, 3, 4, 6, 8, 9, 12, 16};
  enum { MOST_ROUNDS = 6 };
  for (int i = 0; i < COUNT_OF(warps) * MOST_ROUNDS; ++i) {
    t.warps = warps[i / MOST_ROUNDS], t.rounds = i % MOST_ROUNDS + 1;
    ExpandedParameters p;
    if ((t.wgmma && t.warps % 4) || !expanded_parameters(backend, e, &t, &p) ||
        8 * p.shares * t.warps * t.rounds > 9 * p.chunks || (t.warps < 3 && p.chunks > 2))
      continue;
    Candidate candidate = {.microseconds = estimate(backend, w, &p)};
    memcpy(candidate.configuration.knobs, &t, sizeof t);
    vec_push(backend->arena, &candidates->list, candidate);
  }
}

// The smallest tile that cuts a fixed extent into as few pieces as `longest` does.
static int even_tile(Size extent, int longest) {
  if (!size_is_constant(extent) || extent.constant < 1) return longest;
  return (int)ceil_div(extent.constant, ceil_div(extent.constant, longest));
}

void expanded_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  static const int heights[] = {2, 4, 7, 14, 28}, widths[] = {3, 4, 6, 7, 8, 12, 14};
  const Expanded e = expanded_of(group);
  const Size extents[] = {output_extent(&e, 0), output_extent(&e, 1)};
  const double launch = streaming_microseconds(backend, 0);
  const double bytes = (double)backend_extent(backend, group_bytes(group), shapes);
  const Workload w = {backend_extent(backend, e.depthwise->sum.root->shape.dims[0], shapes),
                      {backend_extent(backend, extents[0], shapes), backend_extent(backend, extents[1], shapes)},
                      0.8 + 0.6 * epilogue_map_work(e.expansion.epilogue),
                      0.6 * epilogue_map_work(&e.depthwise->epilogue),
                      launch,
                      streaming_microseconds(backend, bytes) - launch};
  const bool wgmma = backend->target.wgmma && backend->options->tier == TIER_HOPPER;
  for (int y = 0; y < COUNT_OF(heights); ++y)
    for (int x = 0; x < COUNT_OF(widths); ++x) {
      ExpandedTiling t = {.tile_y = even_tile(extents[0], heights[y]), .tile_x = even_tile(extents[1], widths[x])};
      if ((y && t.tile_y == even_tile(extents[0], heights[y - 1])) ||
          (x && t.tile_x == even_tile(extents[1], widths[x - 1])))
        continue;
      for (t.wgmma = 0; t.wgmma <= wgmma; ++t.wgmma) list_crews(backend, &e, &w, t, candidates);
    }
}
