// Chooses each group's configuration at each tuning point, and dispatches between them by size.
//
// A problem is a group at a point. Equal problems, in this build or in the timing cache, are solved once: on the card
// by checking and timing the cost model's shortlist, and otherwise by the cost model alone.
#include <math.h>
#include <stdlib.h>

#include "cuda/codegen/compiler.h"
#include "cuda/tune/record.h"
#include "cuda/tune/trial.h"
#include "cuda/tune/tuning_points.h"

// By optimisation level.
static const struct { int candidates, range_steps; } efforts[] = {{1, 0}, {3, 2}, {6, 4}, {10, 6}, {24, 8}, {1000, 10}};

enum { QUICK_REPLAYS = 3, CAREFUL_REPLAYS = 9, FINALISTS = 3, CHOOSY_ROUNDS = 4 };

typedef struct Problem {
  Digest key;
  const Group *group;
  Bindings *point;
  Candidates candidates; // the most promising first
  const Candidate *best;
  double microseconds;      // 0 unless it was timed
  struct Problem *parts[2]; // of a group that can be divided
} Problem;

typedef struct Contest {
  Trial *trial;
  Table entries; // by configuration
  Vec(Problem *) problems;
} Contest;

typedef struct Bucket {
  int64_t size;
  Problem *problem;
} Bucket;

typedef struct Dispatch {
  Size size;
  Vec(Bucket) buckets; // by size
  Problem **by_point;
  const Group *group;
  struct Dispatch *parts; // two, if the group can be divided
} Dispatch;

typedef struct Tuner {
  Backend *backend;
  Arena *arena;
  CudaOutcome *outcome;
  TimingCache *cache;
  Table by_key;
  Vec(Problem *) problems;
  Vec(Contest *) contests;
  Contest *contest; // the one on the card
  Problem *problem;
} Tuner;

static Backend *emit_apart(const Tuner *tuner, const Group *group, const Configuration *configuration) {
  Backend *apart = backend_fork(tuner->backend, tuner->arena);
  group->tactic->emit(apart, &apart->plan->main, group, configuration);
  return apart;
}

// ---- Problems ----

static void append_size(Text *text, Size size, Bindings *point) {
  int64_t value = -1;
  size_try_eval(size, point, &value);
  text_append(text, &value, sizeof value);
}

// What one configuration would launch tells problems apart, whatever the tactic.
static Digest problem_key(const Tuner *tuner, const Backend *apart, Bindings *point) {
  const Backend *backend = tuner->backend;
  const Digest identity = compiler_identity(backend->compiler);
  Text text = {.arena = tuner->arena};
  text_append(&text, &identity, sizeof identity);
  text_printf(&text, "%d %d %d", backend->target.processors, backend->options->level,
              (int)(backend->target.l2_bytes >> 20));
  vec_each (step, &apart->plan->main.steps) {
    if ((*step)->kind != STEP_LAUNCH) continue;
    const char *source = apart->sources.items[(*step)->launch.kernel]->text;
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

static bool same_configuration(const Configuration *a, const Configuration *b) {
  return a && b ? !memcmp(a, b, sizeof *a) : a == b;
}

static int compare_candidates(const void *left, const void *right) {
  const Candidate *a = left, *b = right;
  if (a->microseconds != b->microseconds) return a->microseconds < b->microseconds ? -1 : 1;
  return memcmp(&a->configuration, &b->configuration, sizeof a->configuration);
}

static Problem *find_problem(Tuner *tuner, const Group *group, Bindings *point, Digest key) {
  Problem *problem = table_get(&tuner->by_key, &key, sizeof key);
  if (problem) return problem;
  problem = arena_new(tuner->arena, Problem, 1);
  *problem = (Problem){.key = key, .group = group, .point = point};
  group->tactic->configure(tuner->backend, group, point, &problem->candidates);
  qsort(problem->candidates.list.items, (size_t)problem->candidates.list.count, sizeof(Candidate), compare_candidates);
  table_put(&tuner->by_key, &key, sizeof key, problem);
  vec_push(tuner->arena, &tuner->problems, problem);

  const Timing *known = timing_cache_find(tuner->cache, key);
  vec_each (candidate, &problem->candidates.list) {
    if (!known || !same_configuration(&known->configuration, &candidate->configuration)) continue;
    problem->best = candidate;
    problem->microseconds = known->microseconds;
    tuner->outcome->kernels_checked += known->microseconds > 0;
  }
  return problem;
}

static Dispatch pose_problems(Tuner *tuner, const Group *group, const TuningPoints *points) {
  Dispatch dispatch = {.by_point = arena_new(tuner->arena, Problem *, points->list.count), .group = group};
  Candidates all = {0};
  group->tactic->configure(tuner->backend, group, points->list.items[0], &all);
  if (group->tactic->divide) {
    Group *parts = arena_new(tuner->arena, Group, 2);
    group->tactic->divide(tuner->backend, group, parts);
    if (!all.list.items || tactic_is_allowed(tuner->backend, parts[0].tactic))
      dispatch.parts = arena_new(tuner->arena, Dispatch, 2);
    for (int i = 0; dispatch.parts && i < 2; ++i) dispatch.parts[i] = pose_problems(tuner, &parts[i], points);
  }
  vec_each (input, &group->inputs) dispatch.size = size_add(dispatch.size, shape_count(&input->value->shape));
  dispatch.size = size_add(dispatch.size, shape_count(&group->anchor->outputs[0]->shape));

  if (!all.list.items && dispatch.parts) return dispatch;
  ensure(all.list.items);
  const Backend *apart = emit_apart(tuner, group, &all.list.items[0].configuration);

  for (int p = 0; p < points->list.count; ++p) {
    Bindings *point = points->list.items[p];
    Bucket bucket = {0};
    size_try_eval(dispatch.size, point, &bucket.size);
    int place = 0;
    while (place < dispatch.buckets.count && dispatch.buckets.items[place].size < bucket.size) ++place;
    if (place < dispatch.buckets.count && dispatch.buckets.items[place].size == bucket.size) {
      dispatch.by_point[p] = dispatch.buckets.items[place].problem;
      continue;
    }
    dispatch.by_point[p] = bucket.problem = find_problem(tuner, group, point, problem_key(tuner, apart, point));
    for (int i = 0; dispatch.parts && i < 2; ++i) bucket.problem->parts[i] = dispatch.parts[i].by_point[p];
    vec_push(tuner->arena, &dispatch.buckets, bucket);
    Bucket *buckets = dispatch.buckets.items;
    memmove(buckets + place + 1, buckets + place, (size_t)(dispatch.buckets.count - 1 - place) * sizeof bucket);
    buckets[place] = bucket;
  }
  return dispatch;
}

static double estimate_of(const Problem *problem) { return problem->candidates.list.items[0].microseconds; }

// True of a fusion that is not worth compiling.
static bool is_hopeless(const Problem *problem) {
  return problem->parts[0] &&
         estimate_of(problem) > 1.5 * (estimate_of(problem->parts[0]) + estimate_of(problem->parts[1]));
}

// NULL where the group's parts do better.
static const Configuration *choice_of(const Problem *problem) {
  Problem *const *parts = problem->parts;
  if (!parts[0]) return &problem->best->configuration;
  if (!problem->best) return NULL;
  const bool timed = problem->microseconds && parts[0]->microseconds && parts[1]->microseconds;
  const bool wins = timed ? problem->microseconds < parts[0]->microseconds + parts[1]->microseconds
                          : problem->best->microseconds < parts[0]->best->microseconds + parts[1]->best->microseconds;
  return wins ? &problem->best->configuration : NULL;
}

typedef enum Flaw { FLAW_NONE, FLAW_SPILLS, FLAW_CANNOT_RUN } Flaw;

static Flaw flaw_of(const Backend *backend, const Block *block) {
  Flaw worst = FLAW_NONE;
  vec_each (step, &block->steps) {
    const KernelSource *source = (*step)->kind == STEP_LAUNCH ? backend->sources.items[(*step)->launch.kernel] : NULL;
    if (source && source->starved) return FLAW_CANNOT_RUN;
    if (source && source->spills) worst = FLAW_SPILLS;
  }
  return worst;
}

// ---- On the card ----

static void enter_contests(Tuner *tuner) {
  Table by_group = {.arena = tuner->arena};
  vec_each (item, &tuner->problems) {
    Problem *problem = *item;
    if (problem->best || is_hopeless(problem) || !trial_is_possible(tuner->backend, problem->group)) continue;
    Contest *contest = table_get_pointer(&by_group, problem->group);
    if (!contest) {
      contest = arena_new(tuner->arena, Contest, 1);
      *contest =
          (Contest){.trial = trial_create(tuner->backend, tuner->arena, problem->group), .entries.arena = tuner->arena};
      table_put_pointer(&by_group, problem->group, contest);
      vec_push(tuner->arena, &tuner->contests, contest);
    }
    // Further points add fewer of their own, since they also time what the others brought.
    const int wanted = efforts[tuner->backend->options->level].candidates;
    const int count = (int)min_i64(contest->problems.count ? (wanted + 2) / 3 : wanted, problem->candidates.list.count);
    vec_push(tuner->arena, &contest->problems, problem);
    for (const Candidate *c = problem->candidates.list.items; c < problem->candidates.list.items + count; ++c) {
      if (table_get(&contest->entries, &c->configuration, sizeof c->configuration)) continue;
      const int entry = trial_add(contest->trial, &c->configuration);
      table_put(&contest->entries, &c->configuration, sizeof c->configuration,
                arena_copy(tuner->arena, &entry, sizeof entry));
    }
  }
}

typedef struct Runner {
  const Candidate *candidate;
  int entry;
  double microseconds;
} Runner;

static int compare_runners(const void *left, const void *right) {
  const Runner *a = left, *b = right;
  const double lead = a->microseconds + a->candidate->handicap - (b->microseconds + b->candidate->handicap);
  return lead < 0 ? -1 : lead > 0 ? 1 : a->entry - b->entry;
}

static const Label *first_label(const Block *block) {
  static const Label none = {.tactic = "", .configuration = ""};
  vec_each (step, &block->steps) {
    if ((*step)->label) return (*step)->label;
  }
  return &none;
}

static const char *first_node(const Label *label) { return label->nodes.count ? label->nodes.items[0] : ""; }

static bool passes_check(Tuner *tuner, int entry) {
  const CudaOptions *options = tuner->backend->options;
  if (trial_check(tuner->contest->trial, entry)) return true;
  const Label *label = first_label(trial_steps(tuner->contest->trial, entry));
  const char *message = arena_printf(tuner->arena, "tactic %s (%s) disagrees with the generic kernels on node '%s'",
                                     label->tactic, label->configuration, first_node(label));
  if (options->strict) fail(FERRULE_CHECK_FAILED, "%s", message);
  report_log(options->reporter, FERRULE_LOG_WARNING, "%s, and is passed over", message);
  return false;
}

static void solve_on_card(void *argument) {
  Tuner *tuner = argument;
  Problem *problem = tuner->problem;
  Trial *trial = tuner->contest->trial;
  const CudaOptions *options = tuner->backend->options;
  Arena *arena = arena_open();
  trial_prepare(trial, arena, problem->point);
  Vec(Runner) runners = {0};
  int tried = 0;
  vec_each (candidate, &problem->candidates.list) {
    const int *entry = table_get(&tuner->contest->entries, &candidate->configuration, sizeof candidate->configuration);
    if (!entry || flaw_of(trial_backend(trial), trial_steps(trial, *entry)) == FLAW_CANNOT_RUN) continue;
    if (tried++ == efforts[options->level].candidates) break;
    if (!passes_check(tuner, *entry)) continue;
    const Runner runner = {candidate, *entry, trial_time(trial, *entry, estimate_of(problem), QUICK_REPLAYS)};
    const Label *label = first_label(trial_steps(trial, *entry));
    if (options->level >= 4)
      report_log(options->reporter, FERRULE_LOG_VERBOSE, "tried '%s' with %s: %.2f us, estimated %.2f%s",
                 first_node(label), label->configuration, runner.microseconds, candidate->microseconds,
                 flaw_of(trial_backend(trial), trial_steps(trial, *entry)) ? ", spills" : "");
    vec_push(arena, &runners, runner);
  }
  if (tried && !runners.count)
    fail(FERRULE_CHECK_FAILED, "tactic %s disagrees with the generic kernels in every configuration",
         problem->group->tactic->name);
  if (runners.items) {
    qsort(runners.items, (size_t)runners.count, sizeof(Runner), compare_runners);
    const int finalists = (int)min_i64(runners.count, FINALISTS);
    for (Runner *r = runners.items; finalists > 1 && r < runners.items + finalists; ++r)
      r->microseconds = trial_time(trial, r->entry, r->microseconds, CAREFUL_REPLAYS);
    qsort(runners.items, (size_t)finalists, sizeof(Runner), compare_runners);
    problem->best = runners.items[0].candidate;
    problem->microseconds = round(runners.items[0].microseconds * 1000) / 1000; // as the cache keeps it
    ++tuner->outcome->kernels_checked;
    timing_cache_add(tuner->cache, &(Timing){problem->key, problem->best->configuration, problem->microseconds});
  }
  arena_close(arena);
}

static void hold_contests(Tuner *tuner) {
  Reporter *reporter = tuner->backend->options->reporter;
  Vec(KernelSource *) sources = {0};
  vec_each (contest, &tuner->contests)
    vec_each (source, &trial_backend((*contest)->trial)->sources) vec_push(tuner->arena, &sources, *source);
  compiler_run(tuner->backend->compiler, sources.items, sources.count);

  const double start = seconds_now();
  for (int i = 0; i < tuner->contests.count; ++i) {
    report_progress(reporter, "timing kernels", i, tuner->contests.count);
    Arena *loaded = arena_open();
    tuner->contest = tuner->contests.items[i];
    trial_load(tuner->contest->trial, loaded);
    vec_each (problem, &tuner->contest->problems) {
      Error error;
      tuner->problem = *problem;
      // A point that does not fit on the card is left to the cost model.
      if (!attempt(solve_on_card, tuner, &error) && error.status != FERRULE_OUT_OF_MEMORY)
        fail(error.status, "%s", error.message);
    }
    arena_close(loaded);
  }
  if (!tuner->contests.count) return;
  report_progress(reporter, "timing kernels", tuner->contests.count, tuner->contests.count);
  report_log(reporter, FERRULE_LOG_VERBOSE, "checked and timed the kernels of %d layers in %.2f s",
             tuner->contests.count, seconds_now() - start);
  timing_cache_save(tuner->cache);
}

// ---- By the cost model ----

static const Candidate *candidate_in_round(const Problem *problem, int round) {
  return &problem->candidates.list
              .items[(round < CHOOSY_ROUNDS ? round : round - CHOOSY_ROUNDS) % problem->candidates.list.count];
}

// Takes the most promising candidate that compiles without a flaw or, after a few, any that can run.
static void solve_by_estimate(Tuner *tuner) {
  Backend **aparts = arena_new(tuner->arena, Backend *, tuner->problems.count);
  for (int round = 0, open = 1; open; ++round) {
    Vec(KernelSource *) sources = {0};
    open = 0;
    for (int i = 0; i < tuner->problems.count; ++i) {
      const Problem *problem = tuner->problems.items[i];
      if (problem->best || is_hopeless(problem)) continue;
      const int count = problem->candidates.list.count;
      if (round >= CHOOSY_ROUNDS + count)
        fail(FERRULE_INTERNAL_ERROR, "no configuration of %s can run", problem->group->tactic->name);
      aparts[i] = emit_apart(tuner, problem->group, &candidate_in_round(problem, round)->configuration);
      vec_each (source, &aparts[i]->sources) vec_push(tuner->arena, &sources, *source);
    }
    compiler_run(tuner->backend->compiler, sources.items, sources.count);
    for (int i = 0; i < tuner->problems.count; ++i) {
      Problem *problem = tuner->problems.items[i];
      if (problem->best || is_hopeless(problem)) continue;
      const Flaw flaw = flaw_of(aparts[i], &aparts[i]->plan->main);
      if (flaw == FLAW_NONE || (flaw == FLAW_SPILLS && round >= CHOOSY_ROUNDS))
        problem->best = candidate_in_round(problem, round);
      else
        ++open;
    }
  }
}

// ---- Dispatch ----

static void emit_dispatch(Backend *backend, Block *block, const Dispatch *dispatch) {
  const Group *group = dispatch->group;
  for (int i = 0; !dispatch->buckets.count && i < 2; ++i) emit_dispatch(backend, block, &dispatch->parts[i]);
  const Bucket *buckets = dispatch->buckets.items, *end = buckets + dispatch->buckets.count;
  for (const Bucket *first = buckets, *next; first < end; first = next) {
    const Configuration *configuration = choice_of(first->problem);
    const Problem *shown = first->problem;
    for (next = first; next < end && same_configuration(choice_of(next->problem), configuration); ++next)
      if (next->problem == dispatch->by_point[0]) shown = next->problem;
    Block *own = block;
    if (next < end) {
      Step *branch = plan_add_step(backend->plan, block, STEP_IF);
      const int64_t between = (int64_t)sqrt((double)next[-1].size * (double)next->size);
      branch->size = size_less(dispatch->size, size_of(min_i64(max_i64(between, next[-1].size + 1), next->size)));
      own = &branch->bodies[0];
      block = &branch->bodies[1];
    }
    if (!configuration) {
      for (int i = 0; i < 2; ++i) emit_dispatch(backend, own, &dispatch->parts[i]);
      continue;
    }
    const int start = own->steps.count;
    group->tactic->emit(backend, own, group, configuration);
    if (own->steps.count > start && own->steps.items[start]->label)
      ((Label *)own->steps.items[start]->label)->microseconds = shown->microseconds;
  }
}

// A refit knows the choices of the engine that it comes from, and no others.
static TimingCache *open_timings(Arena *arena, const Backend *backend) {
  if (!backend->replayed) return timing_cache_open(arena, backend->options);
  TimingCache *cache = timing_cache_open(arena, &(CudaOptions){0});
  vec_each (choice, &backend->replayed->choices) timing_cache_add(cache, choice);
  return cache;
}

static void record_choices(const Tuner *tuner) {
  vec_each (item, &tuner->problems) {
    const Problem *problem = *item;
    if (problem->best)
      vec_push(tuner->backend->arena, &tuner->backend->record->choices,
               (Timing){problem->key, problem->best->configuration, problem->microseconds});
  }
}

void tune_groups(Backend *backend, CudaOutcome *outcome) {
  if (!backend->pending.count) return;
  const CudaOptions *options = backend->options;
  ensure(options->level >= 0 && options->level < COUNT_OF(efforts));
  Arena *arena = arena_open();
  Tuner tuner = {.backend = backend,
                 .arena = arena,
                 .outcome = outcome,
                 .cache = open_timings(arena, backend),
                 .by_key.arena = arena};
  const TuningPoints points = tuning_points(arena, &backend->module->signature, efforts[options->level].range_steps);
  Dispatch *dispatches = arena_new(arena, Dispatch, backend->pending.count);
  for (int i = 0; i < backend->pending.count; ++i) {
    report_progress(options->reporter, "packing weights", i, backend->pending.count);
    dispatches[i] = pose_problems(&tuner, backend->pending.items[i].group, &points);
  }
  if (options->use_gpu && options->level > 0 && !backend->replayed) {
    enter_contests(&tuner);
    hold_contests(&tuner);
  }
  solve_by_estimate(&tuner);
  record_choices(&tuner);
  for (int i = 0; i < backend->pending.count; ++i)
    emit_dispatch(backend, backend->pending.items[i].block, &dispatches[i]);
  arena_close(arena);
}
