#include "cuda/tactics/attention/hopper_blockings.h"

#include <math.h>
#include <stdlib.h>

#include "cuda/tactics/attention/mask.h"

enum {
  MOST_COLUMNS = 256,      // that one wgmma gives
  WIDEST_SHORT_HEAD = 128, // that hopper_attention.cuh takes
  FEWEST_PIPELINED_KEYS = 128,
  MOST_STAGES = 4,
};

// ---- What follows from a blocking ----

bool hopper_attention_suits_projection(Backend *backend, const Group *group) {
  enum { MOST_TOKENS = 128 };
  const Shape *keys = &group->anchor->inputs[ATTENTION_KEYS]->shape;
  return (size_is(keys->dims[3], 32) || size_is(keys->dims[3], 64)) && size_lower_bound(keys->dims[2]) > 0 &&
         attention_most_keys(group) <= MOST_TOKENS &&
         size_same(keys->dims[2], group->anchor->outputs[0]->shape.dims[2]) &&
         2 * backend_typical(backend, shape_product(keys, 0, 2)) >= backend->target.processors;
}

static void fit_short_kernel(const Backend *backend, const Group *group, HopperBlocking b, HopperTiling *t) {
  enum { SPARE_REGISTERS = 40, LARGE_STAGE_BYTES = 16 << 10 };
  const HopperAttentionShared one = hopper_attention_shared(t->a, t->p);
  const int64_t queries = size_upper_bound(group->anchor->outputs[0]->shape.dims[2]);
  t->p.stages = (int)max_i64(1, min_i64(ceil_div(attention_most_keys(group), b.keys),
                                        one.key_bytes + one.value_bytes > LARGE_STAGE_BYTES ? 2 : MOST_STAGES));
  t->p.query_sets = b.tiles > 1 ? 2 : 1;
  t->p.tiles = b.tiles;
  t->shared = hopper_attention_shared(t->a, t->p);
  if (b.tiles > 1 && (t->a.causal || t->a.windowed || attention_most_keys(group) > (int64_t)t->p.stages * b.keys ||
                      queries <= 32ll * b.groups * b.tiles))
    return;
  const int64_t registers = round_up(b.keys / 2 + max_i64(mask_elements(group, b.keys), b.keys / 8) +
                                         round_up(t->a.columns, 32) / 2 + SPARE_REGISTERS,
                                     8);
  t->p.occupancy = (int)min_i64(PROCESSOR_REGISTERS / 128 / (registers * b.groups),
                                target_blocks_that_fit(&backend->target, t->shared.bytes));
  t->fits = registers <= MOST_THREAD_REGISTERS && t->p.occupancy > 0;
}

int hopper_attention_most_clusters(const Backend *backend, const HopperAttention *p) {
  return (int)max_i64(backend->target.processors / (1 + p->paired), 1);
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
  t->p.tail = b.options & HOPPER_TAIL ? hopper_attention_most_clusters(backend, &t->p) : 0;
  if (b.keys / 2 + b.keys / 4 + hopper_attention_sums(t->a, t->p) + SPARE_REGISTERS >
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
                          .ones = !!(b.options & HOPPER_ONES)}};
  if (b.options & HOPPER_PIPELINED)
    fit_pipeline(backend, b, &t);
  else
    fit_short_kernel(backend, group, b, &t);
  return t;
}

// ---- The cost model. Its constants are clock cycles of one multiprocessor of an H100 ----

static const double CYCLES_PER_MICROSECOND = 1750, LAUNCH_MICROSECONDS = 2;

typedef struct Problem {
  Backend *backend;
  const Group *group;
  AttentionExtents extents;
  bool has_few_keys; // for each tile of queries, in a head that both kernels take
} Problem;

static bool is_small(const Problem *problem) {
  return problem->extents.heads * problem->extents.queries <= 128ll * problem->backend->target.processors;
}

// True if the pipeline gains much by leaving a padding mask out of most blocks.
static bool favours_pipeline(const Problem *problem, const AttentionParameters *a) {
  return a->summarised && mask_is_padding(problem->group) && !is_small(problem) &&
         problem->extents.keys >= FEWEST_PADDED_KEYS;
}

static int64_t tile_count(const Problem *problem, const HopperTiling *t, int queries) {
  return problem->extents.heads * ceil_div(problem->extents.queries, queries) * ceil_div(t->a.width, t->a.columns);
}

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
  const double softmax = p->groups * (t->a.keys * softmax_per_key + mask_cycles(problem, t)),
               products = p->groups * t->a.keys * head / 32;
  const double alone = start + p->tiles * steps * (per_step + softmax + products),
               loads = steps * t->a.keys * head / 16;
  // Other blocks hide the products only while those are shorter than the softmax.
  const double exposed = 3 * fmax(products - softmax, 0);
  const double busy = fmax(p->tiles * steps * (softmax + softmax_per_step + exposed), loads);
  const double cycles = alone + (rounds - 1) * (per_round + fmax(busy, alone / p->occupancy));
  return LAUNCH_MICROSECONDS + cycles / CYCLES_PER_MICROSECOND +
         (!p->early_release ? 0
          : rounds > 1      ? early_release
                            : -early_release);
}

static double step_cycles(const Problem *problem, const HopperTiling *t) {
  const double per_turn = 100, per_step = 350, softmax_per_key = 5, crowding = 0.6, loaded_bytes_per_cycle = 40;
  const HopperAttention *p = &t->p;
  const double products =
      t->a.keys * (double)(round_up((int64_t)t->a.depth * p->key_element_bytes, 32) + 2ll * t->a.columns) / 64;
  const double softmax = t->a.keys * softmax_per_key + mask_cycles(problem, t);
  const double loads = (t->shared.key_bytes + t->shared.value_bytes) / ((1 + p->paired) * loaded_bytes_per_cycle);
  if (problem->has_few_keys)
    return fmax(fmax(p->groups * hypot(products, softmax), products + softmax), loads) + p->groups * per_turn;
  // A warpgroup does one thing after another, and each of the others slows its softmax.
  const double alone = per_step + products + softmax * (1 + crowding * (p->groups - 1)) + per_turn;
  return fmax(fmax(alone, p->groups * (products + per_turn)), loads);
}

static double pipeline_microseconds(const Problem *problem, const HopperTiling *t) {
  const double start = 4000, per_tile = 500, per_tail = 10000;
  const HopperAttention *p = &t->p;
  const int queries = 64 * p->groups * (1 + p->paired), clusters = hopper_attention_most_clusters(problem->backend, p);
  const int64_t tiles = tile_count(problem, t, queries);
  const double steps = attention_steps(&problem->extents, &t->a, queries);
  const double rounds = p->tail ? fmax((double)tiles / clusters, ATTENTION_FEWEST_SHARED_STEPS / steps)
                                : (double)(ceil_div(ceil_div(tiles, p->run), clusters) * p->run);
  const double cycles = start + (p->tail ? per_tail : 0) + rounds * (per_tile + steps * step_cycles(problem, t));
  return LAUNCH_MICROSECONDS + cycles / CYCLES_PER_MICROSECOND;
}

// Of keys and values.
static double fetched_bytes(const Problem *problem, const HopperTiling *t) {
  const int queries = 64 * t->p.groups * (int)max_i64(t->p.tiles, 1 + t->p.paired);
  return (double)tile_count(problem, t, queries) * attention_steps(&problem->extents, &t->a, queries) *
         (t->shared.key_bytes + t->shared.value_bytes);
}

// ---- The list ----

// The pipeline skips some of a summarised mask's blocks, and the other kernel does not. A trial shows that for padding.
static Candidate short_kernel_candidate(const Problem *problem, const HopperTiling *t) {
  const double any_mask = 0.2, much_padding = 0.6, alone = short_kernel_microseconds(problem, t);
  if (!t->a.summarised) return (Candidate){.microseconds = alone};
  const double more = alone * (favours_pipeline(problem, &t->a) ? much_padding : any_mask);
  return (Candidate){.microseconds = alone + more, .handicap = mask_is_padding(problem->group) ? 0 : more};
}

// A split last wave takes a workspace of two tiles' sums for each block, which only a long kernel repays.
static bool gains_by_tail(const Problem *problem, HopperBlocking b) {
  const double long_microseconds = 60, least_gain = 1.03;
  const HopperTiling plain = hopper_attention_tiling(problem->backend, problem->group, b);
  const AttentionParameters *a = &plain.a;
  if (!(b.options & HOPPER_PIPELINED) || a->causal || a->windowed || a->has_lengths || a->summarised) return false;
  b.options |= HOPPER_TAIL;
  const HopperTiling split = hopper_attention_tiling(problem->backend, problem->group, b);
  return split.fits && pipeline_microseconds(problem, &plain) >
                           fmax(long_microseconds, least_gain * pipeline_microseconds(problem, &split));
}

static void offer(const Problem *problem, Candidates *family, HopperBlocking b) {
  b.options &= ~HOPPER_TAIL;
  if (gains_by_tail(problem, b)) b.options |= HOPPER_TAIL;
  const HopperTiling t = hopper_attention_tiling(problem->backend, problem->group, b);
  if (!t.fits) return;
  Candidate candidate = b.options & HOPPER_PIPELINED ? (Candidate){.microseconds = pipeline_microseconds(problem, &t)}
                                                     : short_kernel_candidate(problem, &t);
  candidate.fetched_bytes = fetched_bytes(problem, &t);
  memcpy(candidate.configuration.knobs, &b, sizeof b);
  vec_push(problem->backend->arena, &family->list, candidate);
}

static HopperBlocking blocking_of(const Candidate *candidate) {
  HopperBlocking b;
  memcpy(&b, candidate->configuration.knobs, sizeof b);
  return b;
}

static int by_estimate(const void *a, const void *b) {
  const Candidate *first = a, *second = b;
  if (first->microseconds != second->microseconds) return first->microseconds < second->microseconds ? -1 : 1;
  return memcmp(&first->configuration, &second->configuration, sizeof first->configuration);
}

static void sort(Candidates *family) {
  if (family->list.count) qsort(family->list.items, (size_t)family->list.count, sizeof(Candidate), by_estimate);
}

static int natural_row_bytes(const AttentionParameters *a) {
  return round_up(a->depth, 32) % 64 || round_up(a->columns, 32) % 64 ? 64 : 128;
}

static Candidates short_kernels(const Problem *problem, const AttentionParameters *a, bool may_release) {
  static const int key_counts[] = {32, 64, 80, 112, 128, 160, 208, 256};
  Candidates family = {0};
  for (int i = 0; i < 12 * COUNT_OF(key_counts); ++i)
    if (may_release || i / 2 % 2 == 0)
      offer(problem, &family,
            (HopperBlocking){1 + i % 2, key_counts[i / 12], i / 2 % 2 * HOPPER_EARLY_RELEASE, 1 << i / 4 % 3, 1,
                             natural_row_bytes(a)});
  sort(&family);
  return family;
}

static Candidates pipelines(const Problem *problem, int slices) {
  enum { FEWEST_LAZY_STEPS = 4 };
  static const int key_counts[] = {16, 32, 48, 64, 80, 96, 112, 128, 160, 176, 192};
  const AttentionParameters a = attention_parameters(problem->group, 16, slices);
  Candidates family = {0};
  for (int groups = 1; groups <= 4; ++groups)
    for (int i = 0; i < COUNT_OF(key_counts); ++i) {
      const AttentionParameters own = attention_parameters(problem->group, key_counts[i], slices);
      const bool lazy = attention_steps(&problem->extents, &own, 64 * groups) >= FEWEST_LAZY_STEPS;
      const int options = HOPPER_PIPELINED | HOPPER_PERSISTENT | lazy * HOPPER_LAZY | (groups > 1) * HOPPER_PING_PONG;
      offer(problem, &family,
            (HopperBlocking){groups, key_counts[i], options, a.causal && !a.windowed ? 2 : 1, slices,
                             natural_row_bytes(&a)});
    }
  sort(&family);
  // The model ranks blocks of keys better than numbers of warpgroups, so the best of each number should be timed.
  int ahead[5] = {0};
  vec_each (candidate, &family.list) candidate->microseconds *= 1 + 0.03 * ahead[blocking_of(candidate).groups]++;
  sort(&family);
  return family;
}

// Small heads are bound by the softmax, and larger ones by the power that their fetches draw.
static void offer_relief(const Problem *problem, Candidates *family, HopperBlocking b) {
  const HopperTiling t = hopper_attention_tiling(problem->backend, problem->group, b);
  if (t.shared.value_slabs > 1 && (t.a.causal || t.a.windowed)) return;
  b.options |= t.shared.value_slabs == 1 ? HOPPER_ONES : HOPPER_PAIRED;
  if (b.options & HOPPER_PAIRED && t.a.depth <= WIDEST_SHORT_HEAD) b.options &= ~HOPPER_PING_PONG;
  offer(problem, family, b);
}

// Other schedules of the best pipeline, and of the best with other warpgroups. The cost model cannot tell them apart.
static Candidates variations(const Problem *problem, const Candidates *all) {
  const Candidate *best = all->list.items;
  const HopperBlocking b = blocking_of(best);
  Candidates family = {0};
  HopperBlocking without_turns = b;
  without_turns.options &= ~HOPPER_PING_PONG;
  if (b.groups > 1) offer(problem, &family, without_turns);
  offer_relief(problem, &family, b);
  vec_each (other, &all->list) {
    if (blocking_of(other).groups == b.groups) continue;
    offer_relief(problem, &family, blocking_of(other));
    break;
  }
  vec_each (candidate, &family.list) candidate->microseconds = fmax(candidate->microseconds, 1.01 * best->microseconds);
  return family;
}

// The tuner times the first few of the list. So that those are of every kind, a family's best `count` go to the front,
// and the others are held back.
static void share_out(Arena *arena, const Candidates *family, int count, Candidates *front, Candidates *back) {
  for (int i = 0; i < family->list.count; ++i)
    vec_push(arena, &(i < count ? front : back)->list, family->list.items[i]);
}

void hopper_attention_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  enum { MOST_SHORT_KEYS = 512, THOROUGH_LEVEL = 4 };
  const AttentionExtents extents = attention_extents(backend, group, shapes);
  const AttentionParameters a = attention_parameters(group, 16, 1);
  const bool narrow = a.depth <= WIDEST_SHORT_HEAD && a.width <= WIDEST_SHORT_HEAD;
  const bool few = narrow && attention_steps(&extents, &a, 64) * a.keys <= MOST_SHORT_KEYS;
  const Problem problem = {backend, group, extents, few};
  // Two trials then go to hopper_self_attention, so that this tactic keeps only its first eight.
  const bool thrifty = backend->options->level < THOROUGH_LEVEL && hopper_attention_suits_projection(backend, group);
  const bool outrun = favours_pipeline(&problem, &a), mostly_short = few && !outrun;
  Candidates back = {0};
  if (narrow) {
    const Candidates family = short_kernels(&problem, &a, (few && !thrifty) || is_small(&problem));
    share_out(backend->arena, &family, mostly_short ? 7 + thrifty : outrun && !few ? 0 : 2, candidates, &back);
  }
  if (!narrow || attention_most_keys(group) > FEWEST_PIPELINED_KEYS) {
    const Candidates family = pipelines(&problem, (int)ceil_div(a.width, MOST_COLUMNS));
    share_out(backend->arena, &family, mostly_short ? 2 : 5, candidates, &back);
    const Candidates others = variations(&problem, &family);
    share_out(backend->arena, &others, mostly_short ? 1 : 3, candidates, &back);
  }
  if (thrifty) return;
  double slowest = 0;
  vec_each (candidate, &candidates->list) slowest = fmax(slowest, candidate->microseconds);
  vec_each (candidate, &back.list) {
    candidate->microseconds += slowest;
    vec_push(backend->arena, &candidates->list, *candidate);
  }
}
