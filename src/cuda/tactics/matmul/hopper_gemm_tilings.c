// The tilings of hopper_gemm.cuh: which there are, what each needs, and what each gives its cost model to weigh.
#include <math.h>

#include "cuda/tactics/matmul/hopper_gemm.h"
#include "cuda/tactics/matmul/hopper_gemm_cost.h"

enum { WORKING_REGISTERS = 36 }; // of a consumer, beside its sums and its epilogue's operands

_Static_assert(sizeof(Tiling) <= sizeof(Configuration), "a tiling is a configuration's knobs");

Tiling tiling_of(const Configuration *configuration) {
  Tiling tiling;
  memcpy(&tiling, configuration->knobs, sizeof tiling);
  return tiling;
}

// ---- What a tiling needs ----

// A lone small warpgroup has enough as it is, beside a producer warp. Otherwise the producer is a warpgroup, which
// hands its registers over.
int gemm_share_registers(int sums, GemmParameters *p) {
  const Tiling *t = &p->tiling;
  if (t->groups == 1 && (sums <= 64 || t->occupancy == 1)) {
    p->threads = 160;
    return t->occupancy == 1 ? 232 : t->occupancy == 2 ? 168 : 128;
  }
  p->threads = 128 * (t->groups + 1);
  p->entry_registers = PROCESSOR_REGISTERS / (p->threads * t->occupancy) / 8 * 8;
  p->producer_registers = t->groups == 2 && t->occupancy == 1 && sums < 192 ? 40 : t->groups == 3 ? 32 : 24;
  return p->consumer_registers = (p->entry_registers * (t->groups + 1) - p->producer_registers) / t->groups / 8 * 8;
}

int gemm_shared_room(const Backend *backend, const Tiling *t) {
  const Target *target = &backend->target;
  return (int)min_i64(target->block_shared_bytes,
                      target->processor_shared_bytes / t->occupancy - target->reserved_shared_bytes);
}

static Size column_tiles(const Gemm *gemm, const Tiling *t) {
  return size_ceil_div(gemm->columns, size_of(t->columns >> (gemm->gate != NULL)));
}

Size gemm_units(const Gemm *gemm, const GemmParameters *p) {
  const Size places =
      p->head ? size_times(gemm->additions.heads.sequences, p->rows) : gemm_places(gemm, p->tiling.strips);
  const Size down = size_ceil_div(places, size_of((int64_t)p->rows << p->tiling.paired));
  return size_mul(size_mul(down, column_tiles(gemm, &p->tiling)), gemm_parts(gemm));
}

// With resident weights, each block must keep to its columns and its phase.
int64_t gemm_most_clusters(const Backend *backend, const Gemm *gemm, const Tiling *t) {
  const int64_t most = max_i64(1, backend->target.processors * t->occupancy / (t->paired ? 2 : t->split));
  return t->resident ? most - most % (column_tiles(gemm, t).constant * gemm_parts(gemm).constant) : most;
}

// Those of a transposed convolution are for its longest phase.
static GemmSegment segment_of(const Gemm *gemm, int index) {
  const Product *p = &gemm->sum.products[index < gemm->sum.product_count ? index : 0];
  GemmSegment s = {.channel_steps = gemm->channel_steps[p - gemm->sum.products],
                   .z = gemm_axis(p, AXIS_Z),
                   .y = gemm_axis(p, AXIS_Y),
                   .x = gemm_axis(p, AXIS_X)};
  if (index >= gemm->sum.product_count || gemm->batched) return s;
  s.spatial = p->pointwise ? 0 : p->spatial == 3 ? 3 : 2;
  s.steps = s.channel_steps;
  for (int axis = AXIS_Z; axis <= AXIS_X; ++axis)
    s.steps *= (int)ceil_div(p->axes[axis].taps, p->transposed ? p->axes[axis].stride : 1);
  return s;
}

// The 32-byte slices of a step that any product needs.
static int slices_of(const Gemm *gemm) {
  int64_t bytes = 0;
  for (const Product *p = gemm->sum.products; p < gemm->sum.products + gemm->sum.product_count; ++p)
    bytes =
        max_i64(bytes, (gemm->slabs.groups ? gemm->slabs.channels : p->channels) * dtype_bytes(gemm->format.storage));
  return (int)(bytes && bytes < gemm->step_bytes ? ceil_div(bytes, 32) : gemm->step_bytes / 32);
}

// The bytes of the weights that one column of the result needs.
static int64_t column_bytes(const Gemm *gemm) {
  return (int64_t)(gemm->steps[0] + gemm->steps[1]) * gemm->step_bytes << (gemm->gate != NULL);
}

// All multiprocessors read the weights, and L2 keeps a copy in each of its halves, beside the rows.
static int64_t cached_weight_bytes(const Backend *backend) { return backend->target.l2_bytes * 3 / 10; }

// Wide enough for a wave's tiles to form a square, and wider if the weights still stay in L2. Bands are about equal.
static int band_of(const Backend *backend, const Gemm *gemm, const GemmParameters *p) {
  const int64_t columns = p->tiling.columns >> p->gated, parts = gemm_parts(gemm).constant;
  const double square = sqrt((double)backend->target.processors * p->rows / p->tiling.columns);
  const int64_t widest =
      max_i64((int64_t)ceil(square), cached_weight_bytes(backend) * parts / column_bytes(gemm) / columns);
  const int64_t across = column_tiles(gemm, &p->tiling).constant * parts;
  return (int)ceil_div(across, ceil_div(across, widest));
}

GemmParameters gemm_problem(const Backend *backend, const Group *group, const Tiling *t) {
  enum { RESIDUAL_PERCENT = 45 }; // a residual larger than this share of L2 has left it by the time that it is read
  const Gemm *gemm = group->detail;
  const Strips strips = t->strips ? gemm->strips : (Strips){1, 0, 0};
  const int size = dtype_bytes(gemm->format.storage);
  const int64_t place_bytes = max_i64(backend_typical(backend, gemm->columns), 1) * size
                              << (gemm->additions.pool_y + gemm->additions.pool_z);
  return (GemmParameters){.tiling = *t,
                          .element_bytes = size,
                          .step_bytes = gemm->step_bytes,
                          .slices = slices_of(gemm),
                          .columns = size_is_constant(gemm->columns) ? (int)gemm->columns.constant : 0,
                          .padded_columns = (int)gemm_padded_columns(gemm),
                          .first = segment_of(gemm, 0),
                          .second = segment_of(gemm, 1),
                          .transposed = gemm->sum.products[0].transposed && !gemm->sum.products[0].pointwise,
                          .slab_channels = (int)gemm->slabs.channels,
                          .slab_columns = (int)gemm->slabs.columns,
                          .has_bias = gemm->sum.bias_count || (gemm->gate && gemm->gate->sum.bias_count),
                          .gated = gemm->gate != NULL,
                          .pool_y = gemm->additions.pool_y,
                          .pool_z = gemm->additions.pool_z,
                          .promotion = gemm_promotion(gemm),
                          .batched = gemm->batched,
                          .b_transposed = gemm->b_transposed,
                          .b_dealt = gemm->batched && !gemm->b_transposed &&
                                     size_divides(gemm->columns, size_of(gemm_width(group)), NULL),
                          .rows = 64 * t->blocks * (t->turns ? 1 : t->groups),
                          .strip_taps = strips.taps,
                          .strip_reach = strips.reach,
                          .strip_gap = strips.gap,
                          .width = gemm_width(group),
                          .across = gemm->additions.whole_rows ? (int)column_tiles(gemm, t).constant : 1,
                          .table_bytes = gemm->additions.table_bytes,
                          .streamed_rows = (int)(backend->target.l2_bytes * RESIDUAL_PERCENT / 100 / place_bytes)};
}

// Of a whole tile, at the given shapes or, without any, at least.
static int64_t steps_of(const Backend *backend, const Gemm *gemm, const GemmParameters *p, Bindings *shapes) {
  if (!p->batched) return (p->first.steps + p->second.steps) / p->strip_taps;
  const Size depth = gemm->sum.products[0].node->inputs[0]->shape.dims[gemm->sum.products[0].column_axis];
  return ceil_div((shapes ? backend_extent(backend, depth, shapes) : size_lower_bound(depth)) * p->element_bytes,
                  p->step_bytes);
}

// Each tile that is in the making has room for its keys and values. False unless a tile is a head of a sequence.
static bool fit_heads(const GemmHeads *heads, GemmParameters *p) {
  const Tiling *t = &p->tiling;
  p->head = heads->size, p->head_stride = heads->stride;
  memcpy(p->head_starts, heads->starts, sizeof p->head_starts);
  p->table_bytes = (t->turns ? t->groups : 1) * 2 * p->rows * heads->size * 2;
  return t->columns == 3 * heads->size && p->rows == round_up(size_upper_bound(heads->rows), 64) && !t->tail;
}

// The epilogue then has no branches, so the arithmetic of one chunk can fill the waits of another.
static bool has_full_tiles(const Gemm *gemm, const GemmParameters *p) {
  return !p->transposed && !p->strip_gap && (!p->head || size_is(gemm->additions.heads.rows, p->rows)) &&
         size_divides(gemm_places(gemm, p->tiling.strips), size_of((int64_t)p->rows << p->tiling.paired), NULL);
}

// Where some tiles are not full, that is a second epilogue to compile, which only a long one repays.
static bool has_long_ending(const Group *group, const GemmParameters *p) {
  enum { FEWEST_SUMS = 96, LEAST_MAP_WORK = 8 };
  const Gemm *gemm = group->detail;
  const Tiling *t = &p->tiling;
  double work = 0;
  for (const Gemm *half = gemm; half; half = half->gate) work += epilogue_map_work(&half->epilogue);
  return group->anchor->op == OP_MATMUL && !p->head && t->split == 1 && t->blocks * t->columns / 2 >= FEWEST_SUMS &&
         work >= LEAST_MAP_WORK;
}

// What the kernel's static assertions ask.
static bool tiling_suits(const Gemm *gemm, const GemmParameters *p, int64_t steps) {
  const Tiling *t = &p->tiling;
  const int chunks = t->blocks * t->columns / 2 / p->width, own_chunks = chunks / t->split;
  // Only in im2col mode may a tensor map's box have more than 256 rows.
  if ((p->rows > 256 && !t->strips) || t->blocks % gemm_lines(*p) || t->columns % (4 * p->width << p->gated) ||
      (gemm->slabs.groups && t->columns != gemm->slabs.tile_columns))
    return false;
  if (t->split > 1 &&
      (p->gated || chunks % t->split || t->blocks > 1 || (own_chunks > 1 && own_chunks % 2) || steps < 2ll * t->split))
    return false;
  if ((gemm->additions.whole_chunks && t->split > 1) || p->across > GEMM_LARGEST_CLUSTER ||
      (p->across > 1 && (t->paired || t->turns || t->resident || t->banded || t->tail)))
    return false;
  if (gemm_is_uneven(gemm) && (t->turns || t->resident || t->tail || t->split > 1)) return false;
  return !(p->b_transposed && t->columns % (64 << t->paired)) && !(p->promotion && t->turns);
}

// A stagger pays where tiles are large enough to be bound by their products, but not in a pair that has only one each.
// With fewer steps than stages, a warpgroup could be a whole tile ahead, and arrive at its barrier twice.
static int stagger_of(const Backend *backend, const Group *group, const GemmParameters *p, int64_t steps) {
  enum { SMALLEST_TILE = 128 * 128 };
  const Gemm *gemm = group->detail;
  const Tiling *t = &p->tiling;
  const bool suits = group->anchor->op == OP_MATMUL && !t->turns && t->groups > 1 && t->occupancy == 1 &&
                     t->split == 1 && !t->tail && !p->promotion && p->across == 1 && !p->table_bytes &&
                     p->rows * t->columns >= SMALLEST_TILE && steps >= p->stages;
  const bool pays =
      suits && (!t->paired || backend_typical(backend, gemm_units(gemm, p)) > gemm_most_clusters(backend, gemm, t));
  return pays ? p->stages - 1 : 0;
}

Epilogue gemm_epilogue(const Gemm *gemm, const GemmParameters *p) {
  Epilogue epilogue = gemm->epilogue;
  const bool places_are_rows = !p->batched && !p->transposed && !p->strip_gap && !p->head && gemm_lines(*p) == 1;
  if (p->lending && places_are_rows) epilogue.alike_rows = 64 * p->tiling.blocks;
  return epilogue;
}

int gemm_loaded_registers(const Group *group, const GemmParameters *p) {
  const Epilogue epilogue = gemm_epilogue(group->detail, p);
  return epilogue_loaded_registers(group, &epilogue, p->width);
}

// Those of the epilogue's constants: for the chunk at hand, and what a thread holds to lend.
static int constant_registers(const Group *group, const GemmParameters *p) {
  const Epilogue epilogue = gemm_epilogue(group->detail, p);
  const int held = p->lending ? (int)ceil_div(p->tiling.columns >> p->gated, 32ll * p->width) : 0;
  return (1 + held) * epilogue_shared_registers(group, &epilogue, p->width);
}

// In 8 bits there are too many constants to pass round.
static void choose_lending(const Group *group, int room, GemmParameters *p) {
  p->lending = p->element_bytes > 1 && p->tiling.split == 1 && p->tiling.columns >> p->gated > 4 * p->width;
  const int registers = constant_registers(group, p);
  if (!registers || registers > room + p->width / 2) p->lending = false;
}

// Shares out what the sums leave among the epilogue's operands. False if that is too little.
static bool fit_registers(const Group *group, GemmParameters *p) {
  const Gemm *gemm = group->detail;
  const Tiling *t = &p->tiling;
  const int sums = t->blocks * t->columns / 2, held = p->promotion ? 2 * sums : sums;
  const int room = gemm_share_registers(held, p) - held - WORKING_REGISTERS - p->width - gemm->additions.registers -
                   t->blocks * gemm->additions.block_registers;
  choose_lending(group, room, p);
  const int loaded = gemm_loaded_registers(group, p), constants = constant_registers(group, p);
  const int spare = room - constants;
  p->ahead = loaded ? (int)max_i64(1, min_i64((sums / p->width >> p->gated) / t->split, spare / loaded)) : 1;
  const int kept = (t->columns / (4 * p->width) - 1) * constants + 2 * sums / p->width * loaded;
  p->keeping = t->resident && p->element_bytes == 1 && !p->transposed && !p->gated && !p->promotion &&
               !p->slab_columns && gemm_lines(*p) == 1 && spare >= 0 && kept <= spare + p->width;
  if (p->keeping && loaded) p->ahead = sums / p->width;
  p->prefetch = loaded && t->split == 1 && !gemm->slabs.groups && !p->head;
  return spare >= -WORKING_REGISTERS / 2 || held <= 32;
}

bool gemm_resources(const Backend *backend, const Group *group, const Tiling *t, GemmParameters *p) {
  const Gemm *gemm = group->detail;
  if ((t->strips && !gemm->strips.taps) || (t->resident && gemm->batched)) return false;
  *p = gemm_problem(backend, group, t);
  if (gemm->additions.heads.size && !fit_heads(&gemm->additions.heads, p)) return false;
  const int64_t steps = steps_of(backend, gemm, p, NULL);
  const int room = gemm_shared_room(backend, t);
  if (!tiling_suits(gemm, p, steps) || !gemm_most_clusters(backend, gemm, t) ||
      (t->resident && steps * gemm->step_bytes * t->columns > room))
    return false;
  p->full_tiles = has_full_tiles(gemm, p);
  if (t->banded) p->band = band_of(backend, gemm, p);

  const bool has_registers = fit_registers(group, p);
  const GemmShared without_stages = gemm_shared(*p);
  p->stages = (int)min_i64(max_i64(room - without_stages.bytes, 0) / without_stages.stage_bytes, GEMM_MOST_STAGES);
  if (t->split > 1) p->stages = (int)min_i64(p->stages, ceil_div(steps, t->split));
  if (p->across > 1) p->stages = (int)min_i64(p->stages, max_i64(steps, 3));
  p->stagger = stagger_of(backend, group, p, steps);
  p->long_ending = has_long_ending(group, p);
  return p->stages >= (t->split > 1 ? 2 : 3) && gemm_can_start(p, t->columns) && has_registers;
}

const char *gemm_describe(Arena *arena, const Gemm *gemm, const GemmParameters *p) {
  const Tiling *t = &p->tiling;
  Text text = {.arena = arena};
  text_printf(&text, "%s %dx%d tiles, %d warpgroup%s%s, %d stages, %d per SM%s%s%s", gemm->format.name, p->rows,
              t->columns, t->groups, t->groups > 1 ? "s" : "", t->turns ? " in turn" : "", p->stages, t->occupancy,
              t->strips ? ", strips" : "", t->resident ? ", resident weights" : "", t->paired ? ", paired" : "");
  if (t->split > 1) text_printf(&text, ", K split %d ways", t->split);
  if (p->across > 1) text_printf(&text, ", in clusters of %d across", p->across);
  if (t->banded) text_printf(&text, ", in bands of %d", p->band);
  if (p->stagger) text_printf(&text, ", staggered");
  text_printf(&text, "%s%s", t->tail ? ", last wave split" : "", p->promotion ? ", promoted sums" : "");
  return text_string(&text);
}

// ---- Estimates ----

static HopperGemmWork ending_work(const Group *group, const Tiling *t, double elements) {
  const Gemm *gemm = group->detail;
  const int width = gemm_width(group);
  HopperGemmWork w = {.groups = t->groups, .turns = t->turns, .split = t->split, .elements = elements};
  w.moved_bytes = 4.0 * epilogue_loaded_registers(group, &gemm->epilogue, width) / width;
  vec_each (output, &group->outputs) w.moved_bytes += dtype_bytes(output->at.type);
  w.map_work = gemm->additions.map_work;
  w.moved_bytes += gemm->additions.moved_bytes;
  for (const Gemm *half = gemm; half; half = half->gate) w.map_work += epilogue_map_work(&half->epilogue);
  return w;
}

double gemm_ending_cycles(const Group *group, const Tiling *t, double elements) {
  const HopperGemmWork w = ending_work(group, t, elements);
  return hopper_gemm_ending_cycles(&hopper_gemm_costs, &w);
}

static void note_footprint(Backend *backend, const Group *group, Bindings *shapes, HopperGemmWork *w) {
  w->l2_bytes = (double)backend->target.l2_bytes;
  w->footprint = (double)backend_extent(backend, group_bytes(group), shapes) / w->l2_bytes;
}

double gemm_microseconds(Backend *backend, const Group *group, Bindings *shapes, double cycles) {
  HopperGemmWork w = {0};
  note_footprint(backend, group, shapes, &w);
  return hopper_gemm_bounded_microseconds(&hopper_gemm_costs, &w, cycles);
}

static bool weights_leave_l2(const Backend *backend, const Gemm *gemm) {
  return !gemm->batched && gemm->columns.constant * column_bytes(gemm) > cached_weight_bytes(backend) * 4 / 3;
}

static HopperGemmWork work_of(Backend *backend, const Group *group, const GemmParameters *p, Bindings *shapes) {
  // Large clusters do not fill every multiprocessor: 32 rows of 4 tiles take two waves on an H100, which has 132.
  const int idle = p->across > 2 ? backend->target.processors / 11 : 0;
  const double large_cluster_load =
      fmax((double)backend->target.processors / (backend->target.processors - idle), 1.03);
  const Gemm *gemm = group->detail;
  const Tiling *t = &p->tiling;
  HopperGemmWork w = ending_work(group, t, (double)(p->rows * t->columns >> p->gated) / t->split);
  const int64_t units = max_i64(backend_extent(backend, gemm_units(gemm, p), shapes), 1);
  const int64_t clusters = gemm_most_clusters(backend, gemm, t), steps = max_i64(steps_of(backend, gemm, p, shapes), 1);
  const double tiles = (double)(units * t->split << t->paired);
  const int chunks = (t->blocks * t->columns / 2 / p->width >> p->gated) / t->split;
  w.occupancy = t->occupancy, w.paired = t->paired, w.resident = t->resident, w.stages = p->stages;
  w.load = t->resident ? tiles / (double)clusters * t->occupancy
                       : tiles / backend->target.processors * (gemm_cluster(*p) > 2 ? large_cluster_load : 1);
  w.pieces = t->tail && units % clusters
                 ? (double)max_i64(min_i64(min_i64(clusters / (units % clusters), GEMM_MOST_PIECES), steps / 4), 1)
                 : 1;
  w.steps = gemm_is_uneven(gemm) ? (double)gemm->steps[0] / p->strip_taps / (double)gemm_parts(gemm).constant
                                 : (double)ceil_div(steps, t->split);
  w.product_cycles = p->strip_taps * p->slices * (p->rows / 64.0) * gemm_wgmma_cycles(t->columns);
  if (gemm->additions.prologue_work > 0) {
    // Each of the four schedulers issues one instruction, for 32 elements, in a cycle.
    const double elements = (double)p->rows * p->step_bytes / p->element_bytes, prologue_latency_cycles = 120;
    w.product_cycles =
        hypot(w.product_cycles, prologue_latency_cycles + elements / 128 * gemm->additions.prologue_work);
  }
  w.row_bytes = gemm_shared(*p).row_bytes;
  w.weight_bytes = gemm_shared(*p).weight_bytes;
  if (gemm_loaded_registers(group, p)) w.waits = (double)ceil_div(chunks, p->ahead) - 1;
  note_footprint(backend, group, shapes, &w);
  if (weights_leave_l2(backend, gemm))
    w.refetched_bytes = (double)(gemm->columns.constant * column_bytes(gemm)) * (t->banded ? 1 : ceil(w.load));
  return w;
}

static double fetched_bytes(const Backend *backend, const HopperGemmWork *w) {
  const double weight_users = w->paired ? 2 : w->resident ? fmax(w->load / w->occupancy, 1) : 1;
  return w->load * backend->target.processors * w->steps * (w->row_bytes + w->weight_bytes / weight_users);
}

// The share by which a convolution with resident weights is slower in a network than in its trial.
static double resident_handicap(const Group *group, const GemmParameters *p, const HopperGemmWork *w) {
  enum { NARROW_COLUMNS = 64, MANY_TILES = 4, DEEP_BYTES = 2 << 10 };
  const double refetching = 0.2, late_operands = 0.03;
  const Tiling *t = &p->tiling;
  if (!t->resident || !t->turns || t->strips || group->anchor->op != OP_CONV) return 0;
  // Narrow tiles of a deep layer fetch its rows many times over. They can win a trial, but lose to wider ones in a run.
  if (t->columns <= NARROW_COLUMNS && p->columns >= MANY_TILES * t->columns && w->steps * p->step_bytes >= DEEP_BYTES)
    return refetching;
  // With a residual to wait for, two warpgroups tie with three in a trial, and are slower in a run.
  return t->groups == 2 && p->prefetch ? late_operands : 0;
}

static Candidate estimate(Backend *backend, const Group *group, const GemmParameters *p, Bindings *shapes) {
  const double needless_us = 10, needless_factor = 1.5, crowding_share = 0.25, crowding_free_us = 3.5,
               pair_wait_us = 0.4, cluster_wait_us = 0.2, long_pair_wait_us = 1.2, long_us = 80;
  const Tiling *t = &p->tiling;
  const HopperGemmWork w = work_of(backend, group, p, shapes);
  const bool is_matmul = group->anchor->op == OP_MATMUL;
  Candidate candidate = {.microseconds = hopper_gemm_microseconds(&hopper_gemm_costs, &w)};
  // The blocks of a pair fall into step during a long matmul, and then do not wait for each other.
  if (t->paired && is_matmul && candidate.microseconds > long_us) {
    HopperGemmCosts in_step = hopper_gemm_costs;
    in_step.paired_step_cycles = 0;
    candidate.microseconds = hopper_gemm_microseconds(&in_step, &w);
  }
  // Weights that are used once gain nothing by staying, and a last wave that is nearly full nothing by being split.
  if ((t->resident && w.load <= t->occupancy) || (t->tail && w.pieces == 1))
    candidate.microseconds = candidate.microseconds * needless_factor + needless_us;
  // Blocks that start early crowd onto the multiprocessors that the kernel before left idle.
  const double main_us = hopper_gemm_main_cycles(&hopper_gemm_costs, &w) / hopper_gemm_costs.cycles_per_us;
  if (t->occupancy > 1 && w.load <= 1) candidate.handicap = crowding_share * fmax(main_us - crowding_free_us, 0);
  // A pair starts only when both its multiprocessors are free, so pairing does not pay in every matmul.
  // It waits longer with three warpgroups in each block, and for a single tile, whose first operands come late.
  if (t->paired) candidate.handicap = is_matmul && (t->groups > 2 || w.load <= 1) ? long_pair_wait_us : pair_wait_us;
  // A larger cluster, too, waits longer behind another kernel than behind a copy of itself.
  if (t->split > 2) candidate.handicap += cluster_wait_us;
  candidate.handicap += candidate.microseconds * resident_handicap(group, p, &w);
  candidate.microseconds += candidate.handicap;
  if (is_matmul) candidate.fetched_bytes = fetched_bytes(backend, &w);
  memcpy(candidate.configuration.knobs, t, sizeof *t);
  if (tactic_logs_costs(backend))
    tactic_log_cost(backend, group, "hopper_gemm", gemm_describe(backend->arena, group->detail, p), &w, sizeof w);
  return candidate;
}

// ---- The tilings on offer ----

typedef struct Tile {
  int groups, blocks, columns, occupancy, turns;
} Tile;

static const Tile tiles_for_all[] = {
    {1, 1, 32, 2, 0},  {1, 1, 64, 1, 0},  {1, 1, 64, 2, 0},  {1, 1, 64, 3, 0},  {1, 1, 96, 2, 0},  {1, 1, 128, 1, 0},
    {1, 1, 128, 2, 0}, {1, 2, 32, 2, 0},  {1, 2, 64, 2, 0},  {1, 2, 128, 2, 0}, {2, 1, 32, 2, 0},  {2, 1, 64, 1, 0},
    {2, 1, 64, 2, 0},  {2, 1, 96, 1, 0},  {2, 1, 128, 1, 0}, {2, 1, 160, 1, 0}, {2, 1, 192, 1, 0}, {2, 1, 256, 1, 0},
    {2, 2, 64, 1, 0},  {2, 2, 128, 1, 0}, {2, 2, 160, 1, 0}, {3, 1, 128, 1, 0}, {3, 1, 192, 1, 0}, {2, 1, 128, 1, 1},
    {2, 1, 256, 1, 1}, {2, 2, 64, 1, 1},  {2, 2, 96, 1, 1},  {2, 2, 128, 1, 1}, {2, 2, 160, 1, 1}, {2, 2, 192, 1, 1},
    {2, 4, 64, 1, 1},  {3, 1, 160, 1, 0}, {2, 2, 192, 1, 0}, {3, 1, 128, 1, 1}, {5, 1, 64, 1, 0},  {2, 1, 64, 1, 1}};

// One more width, with which a wide product's last wave may be full.
static const Tile tiles_for_wide[] = {{2, 1, 224, 1, 0}};

// For windows with few filters.
static const Tile tiles_for_narrow[] = {{1, 2, 16, 2, 0}, {2, 2, 16, 2, 0}, {2, 4, 16, 1, 1}, {2, 2, 32, 2, 0},
                                        {2, 4, 32, 1, 0}, {2, 4, 32, 1, 1}, {1, 1, 48, 2, 0}, {1, 2, 48, 2, 0},
                                        {2, 2, 48, 1, 0}, {2, 2, 48, 1, 1}, {2, 4, 48, 1, 1}};

// What a problem is worth trying, beyond what all are.
typedef struct Extras {
  bool wide, narrow, deep, bands, tail;
} Extras;

static Extras extras_of(Backend *backend, const Gemm *gemm) {
  enum { WIDE_COLUMNS = 2048, NARROW_COLUMNS = 48, MANY_TAPS = 9, DEEP_BYTES = 8 << 10 };
  // A split last wave takes a workspace as large as a wave's sums, which only a long kernel repays.
  const double long_operations = 3e8 * backend->target.processors;
  const int64_t columns = backend_typical(backend, gemm->columns);
  const double rows = (double)backend_typical(backend, gemm_places(gemm, false));
  const double operations = 2 * rows * (double)columns * (double)column_bytes(gemm) / dtype_bytes(gemm->format.storage);
  return (Extras){.wide = columns >= WIDE_COLUMNS,
                  .narrow = columns <= NARROW_COLUMNS && gemm->sum.products[0].tap_count >= MANY_TAPS,
                  .deep = column_bytes(gemm) >= DEEP_BYTES,
                  .bands = weights_leave_l2(backend, gemm),
                  .tail = !gemm->batched && operations >= long_operations};
}

static bool is_usual_split(const Tiling *t) { return t->columns <= 128 && (t->split & (t->split - 1)) == 0; }

static bool is_large_tile(const Tiling *t) {
  return t->groups > 1 && t->occupancy == 1 && t->columns >= 128 && t->split == 1 && !t->resident;
}

static bool is_worth_trying(const Tiling *t, const Extras *extras, int64_t columns) {
  if (t->columns > round_up(columns, t->columns == 64 ? 64 : t->columns % 32 ? 16 : 32)) return false;
  if (t->split > 1 && (t->turns || t->groups > 2 || !(is_usual_split(t) || extras->deep))) return false;
  if (t->paired && (t->groups == 1 || t->occupancy > 1)) return false;
  return (!t->banded || (extras->bands && is_large_tile(t))) && (!t->tail || (extras->tail && is_large_tile(t)));
}

static void offer_tiles(Backend *backend, const Group *group, Bindings *shapes, const Tile *tiles, int count,
                        Candidates *candidates) {
  static const Tiling ways[] = {
      {.split = 1}, {.split = 2}, {.split = 4}, {.split = 8}, {.split = 1, .paired = 1}, {.split = 1, .resident = 1},
      {.split = 3}, {.split = 5}, {.split = 6}};
  const Gemm *gemm = group->detail;
  const Extras extras = extras_of(backend, gemm);
  const int64_t columns = min_i64(size_upper_bound(gemm->columns), GEMM_WIDEST_TILE) << (gemm->gate != NULL);
  for (const Tile *tile = tiles; tile < tiles + count; ++tile)
    for (int n = 0; n < 8 * COUNT_OF(ways); ++n) {
      Tiling t = ways[n % COUNT_OF(ways)];
      t.groups = tile->groups, t.blocks = tile->blocks, t.columns = tile->columns;
      t.occupancy = tile->occupancy, t.turns = tile->turns;
      t.strips = n / COUNT_OF(ways) & 1, t.banded = n / COUNT_OF(ways) >> 1 & 1, t.tail = n / COUNT_OF(ways) >> 2;
      GemmParameters p;
      if (!is_worth_trying(&t, &extras, columns) || !gemm_resources(backend, group, &t, &p)) continue;
      Candidate candidate = estimate(backend, group, &p, shapes);
      // The model was fitted to weights that stay in L2. Larger ones do so only in bands.
      const bool refetches = extras.bands && is_large_tile(&t) && !t.banded;
      candidate.unfitted = tiles != tiles_for_all || refetches || t.tail || (t.split > 1 && !is_usual_split(&t));
      vec_push(backend->arena, &candidates->list, candidate);
    }
}

void gemm_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const Extras extras = extras_of(backend, group->detail);
  offer_tiles(backend, group, shapes, tiles_for_all, COUNT_OF(tiles_for_all), candidates);
  if (extras.wide) offer_tiles(backend, group, shapes, tiles_for_wide, COUNT_OF(tiles_for_wide), candidates);
  if (extras.narrow) offer_tiles(backend, group, shapes, tiles_for_narrow, COUNT_OF(tiles_for_narrow), candidates);
}
