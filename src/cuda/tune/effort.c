// Decides how much of the tuner's time each problem is worth. Nearly all of a build goes on compiling candidates.
#include <math.h>

#include "cuda/fuser.h"
#include "cuda/tune/problem.h"

// The time lost by trying only k candidates falls about as 1/k, so a budget is best spent with k in proportion to the
// root of a layer's share of the run. One with this share gets the whole shortlist.
static const double FULL_SHARE = 0.025;
enum { LEAST_EFFORT = 2 };

// A network of very many layers asks a larger share, until its trials at a point number no more than this. Each
// further point of a range adds about a tenth to those, which counts too.
typedef struct Budget {
  int trials;
  double largest_share;
} Budget;

static const Budget usual_budget = {400, 0.1}, lean_budget = {200, 0.4};
// To pack, check and write this many bytes of weights takes as long as the trials that the lean budget spares.
static const int64_t HEAVY_WEIGHT_BYTES = 1 << 30;
// Shapes other than the tuned ones count for this much.
static const double FURTHER_WEIGHT = 0.25;

// A kernel this long has filled the card many times over.
static const double SATURATED_MICROSECONDS = 100;

static void find_looped_blocks(Table *looped, const Block *block, bool within) {
  if (within) table_put_pointer(looped, block, block);
  vec_each (step, &block->steps)
    for (int i = 0; i < 2; ++i) find_looped_blocks(looped, &(*step)->bodies[i], within || (*step)->kind == STEP_WHILE);
}

static double estimate_of_run(const Tuner *tuner, int point) {
  const Backend *backend = tuner->backend;
  double total = 0;
  for (int i = 0; i < backend->pending.count; ++i) {
    const Size bytes = group_bytes(backend->pending.items[i].group);
    total +=
        tuner->scheduled[i]
            ? estimate_of(tuner->scheduled[i]->by_point[point])
            : streaming_microseconds(backend, (double)backend_extent(backend, bytes, tuner->points.list.items[point]));
  }
  return total;
}

// Nothing says how often a loop runs, so a layer within one counts as the whole run.
static void add_share(const Tuner *tuner, const Table *looped, const Series *series, int pending, int point,
                      double run) {
  Problem *problem = series->by_point[point];
  problem->share +=
      table_get_pointer(looped, tuner->backend->pending.items[pending].block) ? 1 : estimate_of(problem) / run;
}

static int effort_for(double share) {
  return share > 0 ? (int)fmax(ceil(FULL_EFFORT * sqrt(fmin(share, 1))), LEAST_EFFORT) : TOKEN_EFFORT;
}

// The groups that an offer is expected to replace.
static Table find_outclassed(const Tuner *tuner, int point) {
  Table groups = {.arena = tuner->arena};
  vec_each (offer, &tuner->offers) {
    const Problem *problem = (*offer)->by_point[point];
    if (!problem->group->tactic->outclasses || estimate_of(problem) > estimate_of_parts(problem)) continue;
    vec_each (part, &(*offer)->group->parts) table_put_pointer(&groups, part->group, part->group);
  }
  return groups;
}

// At the default level, where a whole shortlist is about as long as the full effort.
static int count_trials(const Tuner *tuner, double full_share) {
  int trials = 0;
  vec_each (item, &tuner->problems) {
    const Tactic *tactic = (*item)->group->tactic;
    if (tactic->configure && (*item)->share > 0)
      trials += (int)ceil_div(effort_for((*item)->share / full_share), max_i64(tactic->thrift, 1));
  }
  return trials;
}

// An engine that is built only to be timed, for the choice of a precision, need not be quite as fast as it can be.
// The one that follows such engines has less time left.
static Budget budget_of(const Backend *backend) {
  const CudaOptions *options = backend->options;
  return options->for_timing || options->follows_trials || network_weight_bytes(backend) > HEAVY_WEIGHT_BYTES
             ? lean_budget
             : usual_budget;
}

static void weigh_point(const Tuner *tuner, const Table *looped, int point) {
  const double run = estimate_of_run(tuner, point);
  vec_each (problem, &tuner->problems) (*problem)->share = 0;
  const Table outclassed = find_outclassed(tuner, point);
  for (int i = 0; i < tuner->backend->pending.count; ++i)
    if (tuner->scheduled[i] && !table_get_pointer(&outclassed, tuner->scheduled[i]->group))
      add_share(tuner, looped, tuner->scheduled[i], i, point, run);
  vec_each (offer, &tuner->offers) {
    if (!table_get_pointer(&outclassed, (*offer)->group->model))
      add_share(tuner, looped, *offer, (*offer)->group->parts.items[0].pending, point, run);
  }
  const Budget budget = budget_of(tuner->backend);
  const double points = 1 + 0.1 * (tuner->points.list.count - 1);
  double full_share = FULL_SHARE;
  while (full_share < budget.largest_share && points * count_trials(tuner, full_share) > budget.trials)
    full_share = fmin(1.1 * full_share, budget.largest_share);
  if (!tuner->points.is_tuned.items[point]) full_share /= FURTHER_WEIGHT;
  vec_each (problem, &tuner->problems)
    (*problem)->effort = (int)max_i64((*problem)->effort, effort_for((*problem)->share / full_share));
}

// True if the cost model's favourite for the smaller problem is as good as any for the larger.
static bool has_settled(const Problem *smaller, const Problem *larger) {
  const Candidate *same = candidate_with(larger, &smaller->candidates.list.items[0].configuration);
  return estimate_of(smaller) >= SATURATED_MICROSECONDS && same && same->microseconds <= 1.05 * estimate_of(larger);
}

static void find_leaders(const Tuner *tuner, const Series *series) {
  for (int i = 1; series->group->tactic->configure && i < series->buckets.count; ++i) {
    const int point = series->buckets.items[i].point;
    Problem *problem = series->by_point[point];
    const Problem *smaller = series->by_point[series->buckets.items[i - 1].point];
    if (smaller->leader) smaller = smaller->leader;
    if (!tuner->points.is_tuned.items[point] && smaller->serial < problem->serial && has_settled(smaller, problem))
      problem->leader = smaller;
  }
}

void plan_effort(const Tuner *tuner) {
  const Backend *backend = tuner->backend;
  if (backend->options->level > DEFAULT_LEVEL || backend->options->audit) {
    vec_each (problem, &tuner->problems) (*problem)->effort = FULL_EFFORT;
    return;
  }
  Table looped = {.arena = tuner->arena};
  find_looped_blocks(&looped, &backend->plan->main, false);
  for (int point = 0; point < tuner->points.list.count; ++point) weigh_point(tuner, &looped, point);
  for (int i = 0; i < backend->pending.count; ++i)
    if (tuner->scheduled[i]) find_leaders(tuner, tuner->scheduled[i]);
  vec_each (offer, &tuner->offers) find_leaders(tuner, *offer);
  // What is a further size of one layer may be the tuned size of another.
  for (int point = 0; point < tuner->points.list.count; ++point)
    for (int i = 0; tuner->points.is_tuned.items[point] && i < backend->pending.count; ++i)
      if (tuner->scheduled[i]) tuner->scheduled[i]->by_point[point]->leader = NULL;
}
