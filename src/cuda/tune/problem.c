// Poses the tuner's problems, and recognises those that are equal or already solved.
#include "cuda/tune/problem.h"

#include <stdlib.h>

#include "cuda/codegen/compiler.h"
#include "cuda/fuser.h"
#include "cuda/tune/trial.h"

Backend *emit_apart(const Tuner *tuner, const Group *group, const Configuration *configuration) {
  Backend *apart = backend_fork(tuner->backend, tuner->arena);
  group->tactic->emit(apart, &apart->plan->main, group, configuration);
  return apart;
}

Flaw flaw_of(const Backend *backend, const Block *block) {
  Flaw worst = FLAW_NONE;
  vec_each (step, &block->steps) {
    const KernelSource *source = (*step)->kind == STEP_LAUNCH ? backend->sources.items[(*step)->launch.kernel] : NULL;
    if (source && source->starved) return FLAW_CANNOT_RUN;
    if (source && source->spills) worst = FLAW_SPILLS;
  }
  return worst;
}

double estimate_of_parts(const Problem *offer) {
  double total = 0;
  vec_each (part, &offer->parts) total += estimate_of(*part);
  return total;
}

// The steps of one of a group's configurations, and the backend that has their kernels.
typedef struct Sample {
  const Backend *backend;
  const Block *block;
} Sample;

static void append_size(Text *text, Size size, Bindings *point) {
  int64_t value = -1;
  size_try_eval(size, point, &value);
  text_append(text, &value, sizeof value);
}

// What one configuration would launch tells problems apart, whatever the tactic.
static Digest problem_key(const Tuner *tuner, Sample sample, Bindings *point) {
  const Backend *backend = tuner->backend;
  const Digest identity = compiler_identity(backend->compiler);
  Text text = {.arena = tuner->arena};
  text_append(&text, &identity, sizeof identity);
  text_printf(&text, "%d %d %d", backend->target.processors, backend->options->level,
              (int)(backend->target.l2_bytes >> 20));
  if (backend->options->for_timing) text_printf(&text, " unchecked");
  vec_each (step, &sample.block->steps) {
    if ((*step)->kind != STEP_LAUNCH) continue;
    const char *source = sample.backend->sources.items[(*step)->launch.kernel]->text;
    const Digest digest = digest_of(source, strlen(source));
    text_append(&text, &digest, sizeof digest);
    for (int axis = 0; axis < 3; ++axis) append_size(&text, (*step)->launch.grid[axis], point);
    vec_each (argument, &(*step)->launch.arguments) {
      append_size(&text, argument->value, point);
      for (int axis = 0; argument->map && axis < argument->map->rank; ++axis) {
        append_size(&text, argument->map->extents[axis], point);
        append_size(&text, argument->map->strides[axis], point);
      }
    }
  }
  return digest_of(text.chars, text.length);
}

static int compare_candidates(const void *left, const void *right) {
  const Candidate *a = left, *b = right;
  const double lead = a->microseconds + trial_power_microseconds(a) - (b->microseconds + trial_power_microseconds(b));
  if (lead != 0) return lead < 0 ? -1 : 1;
  return memcmp(&a->configuration, &b->configuration, sizeof a->configuration);
}

// A group with nothing to choose has one candidate, which is taken to be bound by memory.
static void list_candidates(const Tuner *tuner, Problem *problem, Sample sample) {
  Backend *backend = tuner->backend;
  const Group *group = problem->group;
  if (group->tactic->configure) {
    group->tactic->configure(backend, group, problem->point, &problem->candidates);
    qsort(problem->candidates.list.items, (size_t)problem->candidates.list.count, sizeof(Candidate),
          compare_candidates);
    return;
  }
  const double bytes = (double)backend_extent(backend, group_bytes(group), problem->point);
  const double launches = (sample.block->steps.count - 1) * streaming_microseconds(backend, 0);
  vec_push(tuner->arena, &problem->candidates.list,
           (Candidate){.microseconds = launches + streaming_microseconds(backend, bytes)});
}

static Problem *find_problem(Tuner *tuner, const Group *group, Sample sample, int point) {
  const Digest key = problem_key(tuner, sample, tuner->points.list.items[point]);
  Problem *problem = table_get(&tuner->by_key, &key, sizeof key);
  if (problem) return problem;
  problem = arena_new(tuner->arena, Problem, 1);
  *problem =
      (Problem){.key = key, .serial = tuner->problems.count, .group = group, .point = tuner->points.list.items[point]};
  list_candidates(tuner, problem, sample);
  vec_each (part, &group->parts)
    vec_push(tuner->arena, &problem->parts, tuner->scheduled[part->pending]->by_point[point]);
  table_put(&tuner->by_key, &key, sizeof key, problem);
  vec_push(tuner->arena, &tuner->problems, problem);
  return problem;
}

Digest solution_key(const Problem *problem) {
  return (Digest){problem->key.low + (uint64_t)(FULL_EFFORT - problem->effort), problem->key.high};
}

const Candidate *candidate_with(const Problem *problem, const Configuration *configuration) {
  vec_each (candidate, &problem->candidates.list) {
    if (same_configuration(&candidate->configuration, configuration)) return candidate;
  }
  return NULL;
}

static void recall_solution(const Tuner *tuner, Problem *problem) {
  Problem sought = *problem;
  const Timing *known = NULL;
  for (; !known && sought.effort <= FULL_EFFORT; ++sought.effort)
    known = timing_cache_find(tuner->cache, solution_key(&sought));
  problem->best = known ? candidate_with(problem, &known->configuration) : NULL;
  if (!problem->best) return;
  problem->microseconds = known->microseconds;
  tuner->outcome->kernels_checked += known->microseconds > 0 && problem->group->tactic->configure;
}

// `block` has the steps of a group with nothing to choose. Returns NULL for an offer that has no configuration.
static Series *pose_series(Tuner *tuner, const Group *group, const Block *block) {
  const TuningPoints *points = &tuner->points;
  Sample sample = {tuner->backend, block};
  if (group->tactic->configure) {
    Candidates all = {0};
    group->tactic->configure(tuner->backend, group, points->list.items[0], &all);
    if (!all.list.items && group->parts.count) return NULL;
    ensure(all.list.items);
    sample.backend = emit_apart(tuner, group, &all.list.items[0].configuration);
    sample.block = &sample.backend->plan->main;
  }
  Series *series = arena_new(tuner->arena, Series, 1);
  *series = (Series){.group = group, .by_point = arena_new(tuner->arena, Problem *, points->list.count)};
  vec_each (input, &group->inputs) series->size = size_add(series->size, shape_count(&input->value->shape));
  series->size = size_add(series->size, shape_count(&group->anchor->outputs[0]->shape));

  for (int p = 0; p < points->list.count; ++p) {
    Bucket bucket = {.point = p};
    size_try_eval(series->size, points->list.items[p], &bucket.size);
    int place = 0;
    while (place < series->buckets.count && series->buckets.items[place].size < bucket.size) ++place;
    if (place < series->buckets.count && series->buckets.items[place].size == bucket.size) {
      series->by_point[p] = series->by_point[series->buckets.items[place].point];
      continue;
    }
    series->by_point[p] = find_problem(tuner, group, sample, p);
    vec_push(tuner->arena, &series->buckets, bucket);
    Bucket *buckets = series->buckets.items;
    memmove(buckets + place + 1, buckets + place, (size_t)(series->buckets.count - 1 - place) * sizeof bucket);
    buckets[place] = bucket;
  }
  return series;
}

static void pose_offer(Tuner *tuner, const Group *offer) {
  vec_each (part, &offer->parts) {
    if (!tuner->scheduled[part->pending])
      tuner->scheduled[part->pending] =
          pose_series(tuner, part->group, tuner->backend->pending.items[part->pending].block);
  }
  Series *series = pose_series(tuner, offer, NULL);
  if (!series) return;
  vec_push(tuner->arena, &tuner->offers, series);
  Series **offers = tuner->offers.items;
  int place = tuner->offers.count - 1;
  for (; place && offers[place - 1]->group->parts.items[0].pending > offer->parts.items[0].pending; --place)
    offers[place] = offers[place - 1];
  offers[place] = series;
}

void pose_problems(Tuner *tuner) {
  const Backend *backend = tuner->backend;
  tuner->scheduled = arena_new(tuner->arena, Series *, backend->pending.count);
  for (int i = 0; i < backend->pending.count; ++i) {
    const Group *group = backend->pending.items[i].group;
    if (!group->tactic->configure) continue;
    report_progress(backend->options->reporter, "packing weights", i, backend->pending.count);
    tuner->scheduled[i] = pose_series(tuner, group, NULL);
  }
  vec_each (offer, &backend->offers) pose_offer(tuner, *offer);
  plan_effort(tuner);
  vec_each (problem, &tuner->problems) recall_solution(tuner, *problem);
}
