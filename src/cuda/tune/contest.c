// Solves problems on the card. A contest is one group's trial: its shortlisted configurations are checked and timed at
// each of its tuning points, while those of later contests are being compiled.
#include <math.h>
#include <stdlib.h>

#include "cuda/audit.h"
#include "cuda/codegen/compiler.h"
#include "cuda/tune/problem.h"
#include "cuda/tune/rivals.h"
#include "cuda/tune/trial.h"

// By optimisation level.
static const int shortlist_lengths[] = {1, 3, 6, 10, 24, 1000};

enum { QUICK_REPLAYS = 3, CAREFUL_REPLAYS = 9, FINALISTS = 3 };

typedef struct Contest {
  Tuner *tuner;
  Trial *trial;
  Table entries; // by configuration
  Vec(Problem *) problems;
  Problem *problem; // the one on the card
  int end_source;   // its kernels come before this one, among those of its round
} Contest;

typedef struct Contests {
  Vec(Contest *) list;
  Table by_group;
  int held, source_count;
  double seconds;
} Contests;

// ---- Entering ----

static int shortlist_length(const Tuner *tuner, const Problem *problem) {
  const int level = tuner->backend->options->level, thrift = problem->group->tactic->thrift;
  if (problem->effort == TOKEN_EFFORT || (tuner->backend->options->for_timing && level == 1)) return 1;
  const int64_t full = ceil_div(shortlist_lengths[level], thrift && level < EXHAUSTIVE_LEVEL ? thrift : 1);
  return (int)max_i64(ceil_div(full * problem->effort, FULL_EFFORT), min_i64(full, 2));
}

typedef struct Shortlist {
  int length, seen, fitted, unfitted;
} Shortlist;

// Is shown the candidates, best first. An unfitted one must rank within the length, and they add at most half to it.
static bool admits(Shortlist *list, const Candidate *candidate) {
  ++list->seen;
  if (!candidate->unfitted) return list->fitted++ < list->length;
  return list->seen <= list->length && 2 * list->unfitted++ < list->length;
}

// True of an offer that is not worth compiling.
static bool is_hopeless(const Tuner *tuner, const Problem *problem) {
  return problem->parts.count && !tuner->backend->options->audit && tuner->backend->options->level < EXHAUSTIVE_LEVEL &&
         estimate_of(problem) > 1.5 * estimate_of_parts(problem);
}

// An offer that only adds to one part's kernel is likely to do best as that part did.
static void prefer_winner_of_model(Problem *problem) {
  Candidate *list = problem->candidates.list.items;
  for (int i = 0; i < problem->parts.count; ++i) {
    const Candidate *winner = problem->parts.items[i]->best;
    if (!winner || problem->group->parts.items[i].group != problem->group->model) continue;
    for (int place = 1; place < problem->candidates.list.count; ++place) {
      if (!same_configuration(&list[place].configuration, &winner->configuration)) continue;
      const Candidate found = list[place];
      memmove(list + 1, list, (size_t)place * sizeof *list);
      list[0] = found;
      return;
    }
  }
}

// How many of the configurations that the contest has already are estimated to be about as good as any for the problem.
static int count_promising_entries(const Contest *contest, const Problem *problem) {
  int count = 0;
  vec_each (c, &problem->candidates.list)
    count += c->microseconds <= 1.05 * estimate_of(problem) &&
             table_get(&contest->entries, &c->configuration, sizeof c->configuration);
  return count;
}

static void enter(Tuner *tuner, Contests *contests, Problem *problem) {
  if (problem->best || problem->leader || !group_can_run_at(tuner->backend, problem->group, problem->point)) return;
  Contest *contest = table_get_pointer(&contests->by_group, problem->group);
  if (!contest) {
    contest = arena_new(tuner->arena, Contest, 1);
    *contest = (Contest){.tuner = tuner,
                         .trial = trial_create(tuner->backend, tuner->arena, problem->group),
                         .entries.arena = tuner->arena};
    table_put_pointer(&contests->by_group, problem->group, contest);
    vec_push(tuner->arena, &contests->list, contest);
  }
  vec_each (entered, &contest->problems) {
    if (*entered == problem) return;
  }
  prefer_winner_of_model(problem);
  // Further points add fewer of their own, since they also time what the others brought.
  const int wanted = shortlist_length(tuner, problem);
  Shortlist shortlist = {.length = contest->problems.count ? (wanted + 2) / 3 : wanted};
  vec_push(tuner->arena, &contest->problems, problem);
  if (problem->effort == TOKEN_EFFORT && contest->problems.count > 1) return;
  if (problem->effort < FULL_EFFORT && contest->problems.count > 1 &&
      count_promising_entries(contest, problem) >= shortlist.length)
    return;
  vec_each (c, &problem->candidates.list) {
    if (!admits(&shortlist, c) || table_get(&contest->entries, &c->configuration, sizeof c->configuration)) continue;
    const int entry = trial_add(contest->trial, problem->group->tactic->configure ? &c->configuration : NULL);
    table_put(&contest->entries, &c->configuration, sizeof c->configuration,
              arena_copy(tuner->arena, &entry, sizeof entry));
  }
}

// Offers that have a model wait for a second round. A group with nothing to choose is timed only for an offer's sake.
static Contests enter_round(Tuner *tuner, bool second) {
  Contests contests = {.by_group.arena = tuner->arena};
  vec_each (item, &tuner->problems) {
    Problem *problem = *item;
    if (problem->group->tactic->configure && (problem->group->model != NULL) == second && !is_hopeless(tuner, problem))
      enter(tuner, &contests, problem);
  }
  vec_each (offer, &tuner->offers) {
    const Group *group = (*offer)->group;
    for (int point = 0; !second && point < tuner->points.list.count; ++point) {
      if (is_hopeless(tuner, (*offer)->by_point[point])) continue;
      vec_each (part, &group->parts) enter(tuner, &contests, tuner->scheduled[part->pending]->by_point[point]);
    }
  }
  return contests;
}

// ---- On the card ----

typedef struct Runner {
  const Candidate *candidate;
  int entry;
  double microseconds;
} Runner;

static double in_real_runs(const Runner *runner) {
  return runner->microseconds + runner->candidate->handicap + trial_power_microseconds(runner->candidate);
}

static int compare_runners(const void *left, const void *right) {
  const Runner *a = left, *b = right;
  const double lead = in_real_runs(a) - in_real_runs(b);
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

static bool passes_check(const Contest *contest, int entry) {
  const CudaOptions *options = contest->tuner->backend->options;
  const Tactic *tactic = contest->problem->group->tactic;
  const bool right = tactic == &generic_tactic || options->for_timing || trial_check(contest->trial, entry);
  Audit *audit = options->audit;
  if (audit) audit_entry(audit, tactic->name)->checked += 1;
  if (right) return true;
  const Label *label = first_label(trial_steps(contest->trial, entry));
  const char *message =
      arena_printf(contest->tuner->arena, "tactic %s (%s) disagrees with the generic kernels on node '%s'",
                   label->tactic, label->configuration, first_node(label));
  if (options->strict) fail(FERRULE_CHECK_FAILED, "%s", message);
  if (audit) {
    audit_entry(audit, tactic->name)->wrong += 1;
    vec_push(audit->entries.arena, &audit->failures, arena_string(audit->entries.arena, message));
  }
  report_log(options->reporter, FERRULE_LOG_WARNING, "%s, and is passed over", message);
  return false;
}

static void settle(const Tuner *tuner, Problem *problem, const Candidate *best, double microseconds) {
  problem->best = best;
  problem->microseconds = round(microseconds * 1000) / 1000; // as the cache keeps it
  tuner->outcome->kernels_checked += problem->group->tactic != &generic_tactic;
  timing_cache_add(tuner->cache, &(Timing){solution_key(problem), best->configuration, problem->microseconds});
}

static void log_runner(const Contest *contest, const Runner *runner) {
  const Block *steps = trial_steps(contest->trial, runner->entry);
  const Label *label = first_label(steps);
  report_log(contest->tuner->backend->options->reporter, FERRULE_LOG_VERBOSE,
             "tried '%s' with %s %s: %.2f us, estimated %.2f%s", first_node(label), label->tactic, label->configuration,
             runner->microseconds, runner->candidate->microseconds,
             flaw_of(trial_backend(contest->trial), steps) ? ", spills" : "");
}

typedef struct Race {
  Trial *trial;
  const Runner *runners;
  int replays;
} Race;

static double time_runner(void *argument, int index) {
  const Race *race = argument;
  return trial_time(race->trial, race->runners[index].entry, race->runners[index].microseconds, race->replays);
}

static void rank(const Contest *contest, Runner *runners, int count, int replays) {
  Arena *scratch = arena_open();
  double *times = arena_new(scratch, double, count);
  time_rivals(time_runner, &(Race){contest->trial, runners, replays}, count, times);
  for (int i = 0; i < count; ++i) runners[i].microseconds = times[i];
  qsort(runners, (size_t)count, sizeof(Runner), compare_runners);
  arena_close(scratch);
}

static void choose_winner(const Contest *contest, Runner *runners, int count) {
  rank(contest, runners, count, QUICK_REPLAYS);
  for (int i = 0; contest->tuner->backend->options->level >= 4 && i < count; ++i) log_runner(contest, &runners[i]);
  // A lone runner is timed well too, since an offer may be measured against it.
  rank(contest, runners, (int)min_i64(count, FINALISTS), CAREFUL_REPLAYS);
  settle(contest->tuner, contest->problem, runners[0].candidate, runners[0].microseconds);
}

// Takes the leader's winner, whose time grows as the cost model says.
static void follow_leader(const Tuner *tuner, Problem *problem) {
  const Problem *leader = problem->leader;
  if (problem->best || !leader || !leader->best || !leader->microseconds) return;
  const Candidate *same = candidate_with(problem, &leader->best->configuration);
  if (leader->microseconds >= REJECTED_MICROSECONDS)
    problem->best = same, problem->microseconds = REJECTED_MICROSECONDS;
  else if (same)
    settle(tuner, problem, same, leader->microseconds * same->microseconds / leader->best->microseconds);
}

static void solve_on_card(void *argument) {
  const Contest *contest = argument;
  Problem *problem = contest->problem;
  Trial *trial = contest->trial;
  Arena *arena = arena_open();
  trial_prepare(trial, arena, problem->point);
  Vec(Runner) runners = {0};
  Shortlist shortlist = {.length = shortlist_length(contest->tuner, problem)};
  vec_each (candidate, &problem->candidates.list) {
    const int *entry = table_get(&contest->entries, &candidate->configuration, sizeof candidate->configuration);
    if (!entry || flaw_of(trial_backend(trial), trial_steps(trial, *entry)) == FLAW_CANNOT_RUN) continue;
    if (!admits(&shortlist, candidate) || !passes_check(contest, *entry)) continue;
    vec_push(arena, &runners, (Runner){candidate, *entry, estimate_of(problem)});
  }
  if (runners.items) {
    choose_winner(contest, runners.items, runners.count);
  } else if (shortlist.seen && problem->parts.count) {
    problem->best = problem->candidates.list.items;
    problem->microseconds = REJECTED_MICROSECONDS;
  } else if (shortlist.seen) {
    fail(FERRULE_CHECK_FAILED, "tactic %s disagrees with the generic kernels in every configuration",
         problem->group->tactic->name);
  }
  arena_close(arena);
}

static void hold_contest(Contest *contest) {
  Arena *loaded = arena_open();
  trial_load(contest->trial, loaded);
  vec_each (problem, &contest->problems) {
    Error error;
    contest->problem = *problem;
    // A point that does not fit on the card is left to the cost model.
    if (!attempt(solve_on_card, contest, &error) && error.status != FERRULE_OUT_OF_MEMORY)
      fail(error.status, "%s", error.message);
  }
  arena_close(loaded);
}

static void hold_compiled_contests(void *argument, int ready) {
  Contests *contests = argument;
  const double start = seconds_now();
  for (; contests->held < contests->list.count; ++contests->held) {
    Contest *contest = contests->list.items[contests->held];
    report_progress(contest->tuner->backend->options->reporter, "timing kernels", contests->held, contests->list.count);
    if (contest->end_source > ready) break;
    hold_contest(contest);
  }
  contests->seconds += seconds_now() - start;
}

static double estimate_of_contest(const Contest *contest) {
  double total = 0;
  vec_each (problem, &contest->problems) total += estimate_of(*problem);
  return total;
}

static int longest_first(const void *left, const void *right) {
  const Contest *a = *(Contest *const *)left, *b = *(Contest *const *)right;
  const double lead = estimate_of_contest(a) - estimate_of_contest(b);
  return lead > 0 ? -1 : lead < 0 ? 1 : a->problems.items[0]->serial - b->problems.items[0]->serial;
}

static void hold_round(Tuner *tuner, Contests *contests) {
  if (!contests->list.count) return;
  Reporter *reporter = tuner->backend->options->reporter;
  // What takes longest goes first, so that threads do not idle at the end: the engine's own kernels, of which a few are
  // slow to compile, and then the contests that are slow to time.
  qsort((void *)contests->list.items, (size_t)contests->list.count, sizeof(Contest *), longest_first);
  Vec(KernelSource *) sources = {0};
  vec_each (source, &tuner->backend->sources) vec_push(tuner->arena, &sources, *source);
  vec_each (contest, &contests->list) {
    vec_each (source, &trial_backend((*contest)->trial)->sources) vec_push(tuner->arena, &sources, *source);
    (*contest)->end_source = sources.count;
  }
  contests->source_count = sources.count;
  compiler_run_and_use(tuner->backend->compiler, sources.items, sources.count, hold_compiled_contests, contests);
  report_progress(reporter, "timing kernels", contests->list.count, contests->list.count);
  report_log(reporter, FERRULE_LOG_VERBOSE, "checked and timed the kernels of %d layers in %.2f s",
             contests->list.count, contests->seconds);
}

void hold_contests(Tuner *tuner) {
  for (int round = 0; round < 2; ++round) {
    Contests contests = enter_round(tuner, round);
    hold_round(tuner, &contests);
    vec_each (problem, &tuner->problems) follow_leader(tuner, *problem);
    timing_cache_save(tuner->cache);
  }
}
