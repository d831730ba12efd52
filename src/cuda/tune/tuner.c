// Chooses each group's configuration at each tuning point, and which of the tactics' offers to take.
#include "cuda/codegen/compiler.h"
#include "cuda/tune/problem.h"
#include "cuda/tune/record.h"

// By optimisation level: the tuning points on each side of a range's tuned shape.
static const int range_steps[] = {0, 2, 4, 6, 8, 10};

enum { CHOOSY_ROUNDS = 4 };

// ---- By the cost model ----

static const Candidate *candidate_in_round(const Problem *problem, int round) {
  return &problem->candidates.list
              .items[(round < CHOOSY_ROUNDS ? round : round - CHOOSY_ROUNDS) % problem->candidates.list.count];
}

// An offer is worth compiling only for as long as it promises to win.
static bool is_open(const Problem *problem, int round) {
  if (problem->best || !problem->group->tactic->configure) return false;
  if (problem->parts.count)
    return round < CHOOSY_ROUNDS && candidate_in_round(problem, round)->microseconds < estimate_of_parts(problem);
  if (round >= CHOOSY_ROUNDS + problem->candidates.list.count)
    fail(FERRULE_INTERNAL_ERROR, "no configuration of %s can run", problem->group->tactic->name);
  return true;
}

// Takes the most promising candidate that compiles without a flaw or, after a few, any that can run.
static void solve_by_estimate(Tuner *tuner) {
  Backend **aparts = arena_new(tuner->arena, Backend *, tuner->problems.count);
  for (int round = 0, open = 1; open; ++round) {
    Vec(KernelSource *) sources = {0};
    open = 0;
    for (int i = 0; i < tuner->problems.count; ++i) {
      const Problem *problem = tuner->problems.items[i];
      if (!is_open(problem, round)) continue;
      aparts[i] = emit_apart(tuner, problem->group, &candidate_in_round(problem, round)->configuration);
      vec_each (source, &aparts[i]->sources) vec_push(tuner->arena, &sources, *source);
    }
    compiler_run(tuner->backend->compiler, sources.items, sources.count);
    for (int i = 0; i < tuner->problems.count; ++i) {
      Problem *problem = tuner->problems.items[i];
      if (!is_open(problem, round)) continue;
      const Flaw flaw = flaw_of(aparts[i], &aparts[i]->plan->main);
      if (flaw == FLAW_NONE || (flaw == FLAW_SPILLS && round >= CHOOSY_ROUNDS))
        problem->best = candidate_in_round(problem, round);
      else
        ++open;
    }
  }
}

// ---- The record ----

TimingCache *tuner_open_timings(Arena *arena, const Backend *backend) {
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
               (Timing){solution_key(problem), problem->best->configuration, problem->microseconds});
  }
}

void tune_groups(Backend *backend, CudaOutcome *outcome) {
  bool chooses = backend->offers.count;
  vec_each (pending, &backend->pending) chooses |= pending->group->tactic->configure != NULL;
  if (!chooses) return;
  const CudaOptions *options = backend->options;
  ensure(options->level >= 0 && options->level < COUNT_OF(range_steps));
  Arena *arena = arena_open();
  Tuner tuner = {.backend = backend,
                 .arena = arena,
                 .outcome = outcome,
                 .cache = tuner_open_timings(arena, backend),
                 .points = tuning_points(arena, backend->module, options->for_timing ? 0 : range_steps[options->level]),
                 .by_key.arena = arena};
  pose_problems(&tuner);
  if (options->use_gpu && options->level > 0 && !backend->replayed) hold_contests(&tuner);
  solve_by_estimate(&tuner);
  record_choices(&tuner);
  emit_solutions(&tuner);
  arena_close(arena);
}
