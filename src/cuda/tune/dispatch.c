// Emits the tuner's choices. Where those differ between tuning points, the steps branch on the size of the operands.
#include <math.h>

#include "cuda/tune/problem.h"

// Adds a branch that takes the sizes nearer to `low` than to `high`, and returns it. `*rest` becomes the other.
static Block *branch_between(Backend *backend, Block **rest, Size size, int64_t low, int64_t high) {
  Step *branch = plan_add_step(backend->plan, *rest, STEP_IF);
  const int64_t between = (int64_t)sqrt((double)low * (double)high);
  branch->size = size_less(size, size_of(min_i64(max_i64(between, low + 1), high)));
  *rest = &branch->bodies[1];
  return &branch->bodies[0];
}

static void emit_problem(Backend *backend, Block *block, const Group *group, const Problem *problem) {
  const int start = block->steps.count;
  group->tactic->emit(backend, block, group, group->tactic->configure ? &problem->best->configuration : NULL);
  if (block->steps.count > start && block->steps.items[start]->label)
    ((Label *)block->steps.items[start]->label)->microseconds = problem->microseconds;
}

// `reached` says which tuning points lead to this block; NULL stands for all.
static void emit_series(const Tuner *tuner, Block *block, const Series *series, const bool *reached) {
  Backend *backend = tuner->backend;
  const Problem *shown = NULL;
  int64_t largest = 0;
  vec_each (bucket, &series->buckets) {
    const Problem *problem = series->by_point[bucket->point];
    bool wanted = !reached;
    for (int p = 0; reached && p < tuner->points.list.count; ++p)
      wanted |= reached[p] && series->by_point[p] == problem;
    if (!wanted) continue;
    if (shown && series->group->tactic->configure &&
        !same_configuration(&shown->best->configuration, &problem->best->configuration)) {
      emit_problem(backend, branch_between(backend, &block, series->size, largest, bucket->size), series->group, shown);
      shown = NULL;
    }
    if (!shown || bucket->point == 0) shown = problem;
    largest = bucket->size;
  }
  ensure(shown);
  emit_problem(backend, block, series->group, shown);
}

// Each offer of the cover runs at the place of its last part.
static void emit_cover(const Tuner *tuner, Block *block, const Group *region, const Cover *cover, const bool *reached) {
  vec_each (part, &region->parts) {
    const Series *series = tuner->scheduled[part->pending];
    vec_each (offer, &cover->offers) {
      const Group *fused = (*offer)->group;
      for (int i = 0; i < fused->parts.count; ++i)
        if (fused->parts.items[i].pending == part->pending) series = i == fused->parts.count - 1 ? *offer : NULL;
    }
    if (series) emit_series(tuner, block, series, reached);
  }
}

static bool same_cover(const Cover *a, const Cover *b) {
  bool same = a->offers.count == b->offers.count;
  for (int i = 0; same && i < a->offers.count; ++i) same = a->offers.items[i] == b->offers.items[i];
  return same;
}

static Cover offers_within(const Tuner *tuner, const Series *region) {
  Cover within = {0};
  vec_each (offer, &tuner->offers) {
    if (offer_is_within((*offer)->group, region->group)) vec_push(tuner->arena, &within.offers, *offer);
  }
  return within;
}

static void emit_region(const Tuner *tuner, Block *block, const Series *region) {
  const Cover within = offers_within(tuner, region);
  Cover cover = {0};
  bool *reached = arena_new(tuner->arena, bool, tuner->points.list.count);
  vec_each (bucket, &region->buckets) {
    const Cover own = best_cover(tuner, &within, bucket->point);
    if (bucket > region->buckets.items && !same_cover(&own, &cover)) {
      Block *smaller = branch_between(tuner->backend, &block, region->size, bucket[-1].size, bucket->size);
      emit_cover(tuner, smaller, region->group, &cover, reached);
      memset(reached, 0, (size_t)tuner->points.list.count);
    }
    cover = own;
    reached[bucket->point] = true;
  }
  emit_cover(tuner, block, region->group, &cover, reached);
}

// True if one configuration of the series, which may be a region, is the choice at all points.
static bool is_settled(const Tuner *tuner, const Series *series) {
  if (!series || !series->group->tactic->configure) return false;
  const bool is_region = series->group->parts.count;
  const Cover within = is_region ? offers_within(tuner, series) : (Cover){0};
  for (int point = 0; point < tuner->points.list.count; ++point) {
    const Cover cover = is_region ? best_cover(tuner, &within, point) : within;
    if (is_region && (cover.offers.count != 1 || cover.offers.items[0] != series)) return false;
    if (!same_configuration(&series->by_point[point]->best->configuration, &series->by_point[0]->best->configuration))
      return false;
  }
  return true;
}

// Returns the groups that do the work of folded norms, by pending group.
static const Group **folded_groups(Tuner *tuner, const Series *const *region_of) {
  const Backend *backend = tuner->backend;
  const Group **folded = arena_new(tuner->arena, const Group *, backend->pending.count);
  if (!backend->norm_folds.count) return folded;
  const Series **settled = arena_new(tuner->arena, const Series *, backend->pending.count);
  for (int i = 0; i < backend->pending.count; ++i) {
    const Series *series = region_of[i] ? region_of[i] : tuner->scheduled[i];
    if (is_settled(tuner, series)) settled[i] = series;
  }
  choose_folds(tuner, settled, folded);
  return folded;
}

void emit_solutions(Tuner *tuner) {
  Backend *backend = tuner->backend;
  const Cover regions = choose_regions(tuner);
  const Series **region_of = arena_new(tuner->arena, const Series *, backend->pending.count);
  vec_each (region, &regions.offers)
    vec_each (part, &(*region)->group->parts) region_of[part->pending] = *region;
  const Group **folded = folded_groups(tuner, region_of);
  for (int i = 0; i < backend->pending.count; ++i) {
    PendingGroup *pending = &backend->pending.items[i];
    const Series *region = region_of[i];
    if (folded[i]) {
      pending->group = folded[i];
      emit_problem(backend, pending->block, folded[i], (region ? region : tuner->scheduled[i])->by_point[0]);
      continue;
    }
    if (!region) {
      if (pending->group && pending->group->tactic->configure)
        emit_series(tuner, pending->block, tuner->scheduled[i], NULL);
      continue;
    }
    *pending->block = (Block){0};
    const bool last = region->group->parts.items[region->group->parts.count - 1].pending == i;
    pending->group = last ? region->group : NULL;
    if (last) emit_region(tuner, pending->block, region);
  }
}
