// Finds the error that each site causes alone. That takes a run for each, which a large model cannot afford. Its sites
// are then measured in groups: the group that does most harm is halved, again and again, which finds the few sites that
// do most of it. Sites of one shape mostly have one role in their layers, so those are kept together the longest.
#include <math.h>
#include <stdlib.h>

#include "quant/weights/search.h"

// The work of all the runs: some seconds on a many-core host, or on a GPU. Expanding a weight counts as some too.
#define HARM_OPERATIONS 2e12
enum { OPERATIONS_PER_WEIGHT = 128, FEWEST_RUNS = 16, MOST_RUNS = 160, MIXED_PRIORITY = 4 };

typedef struct SiteGroup {
  WeightSite **sites;
  int count;
  double power;
} SiteGroup;

static int compare_shapes(const WeightSite *a, const WeightSite *b) {
  const int64_t first = a->matrices.items[0]->depth, second = b->matrices.items[0]->depth;
  return a->count != b->count ? (a->count > b->count) - (a->count < b->count) : (first > second) - (first < second);
}

static int by_shape_then_place(const void *left, const void *right) {
  const WeightSite *a = *(WeightSite *const *)left, *b = *(WeightSite *const *)right;
  return compare_shapes(a, b) ? compare_shapes(a, b) : (a > b) - (a < b);
}

static double power_of(double error) { return pow(fmin(error, 1e3), 2) + 1e-20; }

static bool is_mixed(const SiteGroup *group) { return compare_shapes(group->sites[0], group->sites[group->count - 1]); }

static double priority(const SiteGroup *group) {
  return group->count < 2 ? 0 : group->power * (is_mixed(group) ? MIXED_PRIORITY : 1);
}

// The middle, or the change of shape that is nearest to it.
static int place_to_cut(const SiteGroup *group) {
  int best = is_mixed(group) ? 0 : group->count / 2;
  for (int i = 1; i < group->count; ++i)
    if (compare_shapes(group->sites[i - 1], group->sites[i]) &&
        abs(2 * i - group->count) < abs(2 * best - group->count))
      best = i;
  return best;
}

static int affordable_runs(const WeightSearch *s) {
  double work = 0;
  vec_each (trial, &s->request->trials) {
    work += trial->operations;
    vec_each (site, &s->sites) work += OPERATIONS_PER_WEIGHT * (double)site->count;
  }
  return (int)fmin(fmax(HARM_OPERATIONS * (s->request->gpu ? GPU_SPEEDUP : 1) / work, FEWEST_RUNS), MOST_RUNS);
}

static SiteGroup measured(WeightSearch *s, WeightSite **sites, int count, int run, int runs) {
  report_progress(s->request->reporter, "measuring layers", run, runs);
  return (SiteGroup){sites, count, power_of(search_error(s, sites, count))};
}

static void share_power(const SiteGroup *group) {
  double shares = 0;
  for (int i = 0; i < group->count; ++i) shares += power_of_width(group->sites[i]->bits);
  for (int i = 0; i < group->count; ++i) {
    WeightSite *site = group->sites[i];
    site->power = group->power * power_of_width(site->bits) / shares;
    site->harm = sqrt(site->power);
  }
}

void search_powers(WeightSearch *s, double error) {
  Vec(WeightSite *) narrow = {0};
  vec_each (site, &s->sites)
    if (site->bits) vec_push(s->arena, &narrow, site);
  if (!narrow.count) return;
  qsort((void *)narrow.items, (size_t)narrow.count, sizeof(WeightSite *), by_shape_then_place);
  const int runs = affordable_runs(s);
  Vec(SiteGroup) groups = {0};
  if (narrow.count <= runs) {
    for (int i = 0; i < narrow.count; ++i)
      vec_push(s->arena, &groups, measured(s, narrow.items + i, 1, i, narrow.count));
  } else {
    vec_push(s->arena, &groups, (SiteGroup){narrow.items, narrow.count, power_of(error)});
    for (int run = 0; run + 2 <= runs; run += 2) {
      SiteGroup *worst = groups.items;
      vec_each (group, &groups) worst = priority(group) > priority(worst) ? group : worst;
      const SiteGroup whole = *worst;
      const int cut = place_to_cut(&whole);
      *worst = measured(s, whole.sites, cut, run, runs);
      vec_push(s->arena, &groups, measured(s, whole.sites + cut, whole.count - cut, run + 1, runs));
    }
  }
  vec_each (group, &groups) share_power(group);
  report_progress(s->request->reporter, "measuring layers", 1, 1);
}
