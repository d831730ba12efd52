#include "cuda/tactics/attention/hopper_blockings.h"

#include <math.h>

#include "cuda/tactics/attention/mask.h"

enum {
  MOST_COLUMNS = 256,      // that one wgmma gives
  WIDEST_SHORT_HEAD = 128, // that hopper_attention.cuh takes
  FEWEST_PIPELINED_KEYS = 128,
  MOST_STAGES = 4,
};

// ---- What follows from a blocking ----

static int64_t most_keys(const Group *group) {
  return size_upper_bound(group->anchor->inputs[ATTENTION_KEYS]->shape.dims[2]);
}

static void fit_short_kernel(const Backend *backend, const Group *group, HopperBlocking b, HopperTiling *t) {
  enum { SPARE_REGISTERS = 40, LARGE_STAGE_BYTES = 16 << 10 };
  const HopperAttentionShared one = hopper_attention_shared(t->a, t->p);
  const int64_t queries = size_upper_bound(group->anchor->outputs[0]->shape.dims[2]);
  t->p.stages = (int)max_i64(1, min_i64(ceil_div(most_keys(group), b.keys),
                                        one.key_bytes + one.value_bytes > LARGE_STAGE_BYTES ? 2 : MOST_STAGES));
  t->p.query_sets = b.tiles > 1 ? 2 : 1;
  t->p.tiles = b.tiles;
  t->shared = hopper_attention_shared(t->a, t->p);
  if (b.tiles > 1 && (t->a.causal || t->a.windowed || most_keys(group) > (int64_t)t->p.stages * b.keys ||
                      queries <= 32ll * b.groups * b.tiles))
    return;
  const int64_t registers = round_up(b.keys / 2 + max_i64(mask_elements(group, b.keys), b.keys / 8) +
                                         round_up(t->a.columns, 32) / 2 + SPARE_REGISTERS,
                                     8);
  t->p.occupancy = (int)min_i64(PROCESSOR_REGISTERS / 128 / (registers * b.groups),
                                target_blocks_that_fit(&backend->target, t->shared.bytes));
  t->fits = registers <= MOST_THREAD_REGISTERS && t->p.occupancy > 0;
}

static void fit_pipeline(const Backend *backend, HopperBlocking b, HopperTiling *t) {
  enum { SPARE_REGISTERS = 28 };
  // By the number of warpgroups that multiply. One of them has all the registers that it can use anyway.
  static const struct {
    int entry, producer, consumer;
  } budgets[] = {[1] = {0, 0, 0}, [2] = {168, 40, 232}, [3] = {128, 32, 160}, [4] = {96, 32, 112}};
  t->entry_registers = budgets[b.groups].entry;
  t->p.producer_registers = budgets[b.groups].producer;
  t->p.consumer_registers = budgets[b.groups].consumer;
  t->p.run = b.tiles;
  const int sums = t->p.ones ? b.row_bytes / 4 + 4 : t->a.columns / 2;
  if (b.keys / 2 + b.keys / 4 + sums + SPARE_REGISTERS >
      (b.groups > 1 ? t->p.consumer_registers : MOST_THREAD_REGISTERS))
    return;
  // A second tile of queries is worth more than a third stage.
  for (t->p.query_sets = b.options & HOPPER_PERSISTENT || b.tiles > 1 ? 2 : 1; t->p.query_sets; --t->p.query_sets)
    for (t->p.stages = MOST_STAGES; t->p.stages >= 2; --t->p.stages) {
      t->shared = hopper_attention_shared(t->a, t->p);
      t->fits = target_blocks_that_fit(&backend->target, t->shared.bytes) > 0;
      if (t->fits) return;
    }
}

HopperTiling hopper_attention_tiling(const Backend *backend, const Group *group, HopperBlocking b) {
  HopperTiling t = {.a = attention_parameters(group, b.keys, b.slices),
                    .p = {.groups = b.groups,
                          .key_element_bytes = dtype_bytes(group->inputs.items[ATTENTION_KEYS].at.type),
                          .row_bytes = b.row_bytes,
                          .early_release = !!(b.options & HOPPER_EARLY_RELEASE),
                          .paired = !!(b.options & HOPPER_PAIRED),
                          .ping_pong = !!(b.options & HOPPER_PING_PONG),
                          .lazy = !!(b.options & HOPPER_LAZY),
                          .integer_test = !!(b.options & HOPPER_INTEGER_TEST),
                          .overlaps = !!(b.options & HOPPER_OVERLAPS),
                          .polynomial = b.polynomial,
                          .ones = !!(b.options & HOPPER_ONES)}};
  if (b.options & HOPPER_PIPELINED)
    fit_pipeline(backend, b, &t);
  else
    fit_short_kernel(backend, group, b, &t);
  return t;
}

// ---- The cost model. Its constants are clock cycles of one multiprocessor, fitted on an H100 ----

static const double CYCLES_PER_MICROSECOND = 1750, LAUNCH_MICROSECONDS = 2;

typedef struct Problem {
  Backend *backend;
  const Group *group;
  AttentionExtents extents;
  Candidates *candidates;
} Problem;

static double mask_cycles(const Problem *problem, const HopperTiling *t) {
  return mask_elements(problem->group, t->a.keys) * mask_instructions(problem->group);
}

static double short_kernel_microseconds(const Problem *problem, const HopperTiling *t) {
  const double start = 2200, per_step = 350, per_round = 500, softmax_per_key = 5, softmax_per_step = 100;
  const double early_release = 0.4; // microseconds that it saves with one round of blocks, and costs with more
  const HopperAttention *p = &t->p;
  const double head = (double)(round_up(t->a.depth, 32) + round_up(t->a.columns, 32));
  const double steps = attention_steps(&problem->extents, &t->a, 64 * p->groups);
  const double rounds =
      (double)ceil_div(problem->extents.heads * ceil_div(problem->extents.queries, 64ll * p->groups * p->tiles),
                       problem->backend->target.processors);
  const double softmax = p->groups * t->a.keys * softmax_per_key, products = p->groups * t->a.keys * head / 32;
  const double alone = start + p->tiles * steps * (per_step + softmax + products),
               loads = steps * t->a.keys * head / 16;
  const double busy = fmax(p->tiles * steps * (softmax + softmax_per_step), loads);
  const double cycles = alone + (rounds - 1) * (per_round + fmax(busy, alone / p->occupancy));
  return LAUNCH_MICROSECONDS + cycles / CYCLES_PER_MICROSECOND +
         (!p->early_release ? 0
          : rounds > 1      ? early_release
                            : -early_release);
}

static double pipeline_microseconds(const Problem *problem, const HopperTiling *t) {
  const double start = 4000, per_tile = 500, per_step = 150, softmax_per_key = 5, loaded_bytes_per_cycle = 40;
  const HopperAttention *p = &t->p;
  const int cluster = 1 + p->paired, queries = 64 * p->groups * cluster;
  const int64_t tiles =
      problem->extents.heads * ceil_div(problem->extents.queries, queries) * ceil_div(t->a.width, t->a.columns);
  const double rounds =
      (double)(ceil_div(ceil_div(tiles, p->run), problem->backend->target.processors / cluster) * p->run);
  const double products =
      t->a.keys * (double)(round_up((int64_t)t->a.depth * p->key_element_bytes, 32) / 2 + t->a.columns) / 32;
  const double softmax = t->a.keys * softmax_per_key + mask_cycles(problem, t);
  const double loads = (t->shared.key_bytes + t->shared.value_bytes) / (cluster * loaded_bytes_per_cycle);
  const double step = fmax(fmax(p->groups * hypot(products, softmax), products + softmax), loads) + per_step;
  const double cycles = start + rounds * (per_tile + attention_steps(&problem->extents, &t->a, queries) * step);
  return LAUNCH_MICROSECONDS + cycles / CYCLES_PER_MICROSECOND;
}

// ---- The list ----

static void offer(const Problem *problem, HopperBlocking b) {
  const HopperTiling t = hopper_attention_tiling(problem->backend, problem->group, b);
  if (!t.fits) return;
  Candidate candidate = {.microseconds = b.options & HOPPER_PIPELINED ? pipeline_microseconds(problem, &t)
                                                                      : short_kernel_microseconds(problem, &t)};
  memcpy(candidate.configuration.knobs, &b, sizeof b);
  vec_push(problem->backend->arena, &problem->candidates->list, candidate);
}

static int natural_row_bytes(const AttentionParameters *a) {
  return round_up(a->depth, 32) % 64 || round_up(a->columns, 32) % 64 ? 64 : 128;
}

static void list_short_kernels(const Problem *problem, const AttentionParameters *a) {
  static const int key_counts[] = {32, 64, 80, 112, 128, 160, 208, 256};
  for (int i = 0; i < 12 * COUNT_OF(key_counts); ++i)
    offer(problem, (HopperBlocking){1 + i % 2, key_counts[i / 12], i / 2 % 2 * HOPPER_EARLY_RELEASE, 1 << i / 4 % 3, 1,
                                    natural_row_bytes(a), 0});
}

static void list_pipelines(const Problem *problem, int slices) {
  static const int key_counts[] = {16, 32, 48, 64, 80, 96, 128, 160, 192};
  const AttentionParameters a = attention_parameters(problem->group, 16, slices);
  for (int groups = 1; groups <= 4; ++groups)
    for (int i = 0; i < COUNT_OF(key_counts); ++i) {
      const int options =
          HOPPER_PIPELINED | HOPPER_PERSISTENT | HOPPER_LAZY | HOPPER_OVERLAPS | (groups > 1 ? HOPPER_PING_PONG : 0);
      offer(problem, (HopperBlocking){groups, key_counts[i], options, a.causal && !a.windowed ? 2 : 1, slices,
                                      natural_row_bytes(&a), 0});
    }
}

void hopper_attention_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const Problem problem = {backend, group, attention_extents(backend, group, shapes), candidates};
  const AttentionParameters a = attention_parameters(group, 16, 1);
  const bool narrow = a.depth <= WIDEST_SHORT_HEAD && a.width <= WIDEST_SHORT_HEAD;
  if (narrow) list_short_kernels(&problem, &a);
  if (!narrow || most_keys(group) > FEWEST_PIPELINED_KEYS)
    list_pipelines(&problem, (int)ceil_div(a.width, MOST_COLUMNS));
}
