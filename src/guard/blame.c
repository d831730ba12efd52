// Finds what made a candidate miss, by building it again without some passes or tactics, or with some nodes in a wider
// precision, and bisecting.
#include <math.h>

#include "guard/guard.h"
#include "guard/judge.h"
#include "passes/precision/source_facts.h"

// A repaired precision must pass within this share of the limits, since the GPU rounds a little differently from its
// simulation.
#define PRECISION_HEADROOM 0.7

// Where runs are costly, the nodes to widen are found only to within this share of them all.
enum { COARSE_PARTS = 16 };

typedef struct Inquiry {
  Job *job;
  Case *c;
  Place place;
  Limits limits;
  Choices base;
  Decisions *decisions; // NULL unless the trials are the quick ones of decisions.c
} Inquiry;

typedef struct Trial {
  const Inquiry *inquiry;
  const Choices *choices;
  bool agrees;
} Trial;

static void run_trial(void *argument) {
  Trial *trial = argument;
  const Inquiry *inquiry = trial->inquiry;
  Arena *scratch = arena_open();
  Candidate candidate = {.subject = inquiry->c->subject,
                         .choices = *trial->choices,
                         .place = inquiry->place,
                         .keeps_ports = inquiry->decisions != NULL};
  candidate_build(scratch, inquiry->job, &candidate);
  trial->agrees = inquiry->decisions ? decisions_agree(inquiry->decisions, &candidate, inquiry->limits)
                                     : judge(scratch, inquiry->job, &candidate, inquiry->c, inquiry->limits).miss < 0;
  arena_close(scratch);
}

static bool agrees(const Inquiry *inquiry, Choices choices) {
  Trial trial = {inquiry, &choices, false};
  Error error;
  report_progress(inquiry->job->options->reporter, "checking", 0, 1);
  const double start = seconds_now();
  const bool agreed = job_try(run_trial, &trial, &error) && trial.agrees;
  report_log(inquiry->job->options->reporter, FERRULE_LOG_VERBOSE, "a %strial with %d pins %s, in %.1f s",
             inquiry->decisions ? "quick " : "", choices.pins.count, agreed ? "agrees" : "misses",
             seconds_now() - start);
  return agreed;
}

// Things that can be left out of a build, in the order in which to leave them out.
typedef struct Suspects {
  Vec(const char *) names;
  void (*leave_out)(Arena *arena, const struct Suspects *suspects, const char *name, Choices *choices);
  Precision wider; // for nodes
  int slack;       // the search may leave out this many more than it has to
} Suspects;

static void leave_out_pass(Arena *arena, const Suspects *suspects, const char *name, Choices *choices) {
  (void)suspects;
  choices->disabled_passes = name_list_add(arena, choices->disabled_passes, name);
}

static void leave_out_tactic(Arena *arena, const Suspects *suspects, const char *name, Choices *choices) {
  (void)suspects;
  choices->disabled_tactics = name_list_add(arena, choices->disabled_tactics, name);
}

static void widen_node(Arena *arena, const Suspects *suspects, const char *name, Choices *choices) {
  vec_push(arena, &choices->pins, (PrecisionPin){.pattern = name, .precision = suspects->wider});
}

static Choices without(const Inquiry *inquiry, const Suspects *suspects, int first, int end) {
  Choices choices = choices_copy(&inquiry->base);
  for (int i = first; i < end; ++i)
    suspects->leave_out(inquiry->job->arena, suspects, suspects->names.items[i], &choices);
  return choices;
}

// The least n for which leaving out the first n suspects cures the miss, or 0 if leaving out all of them does not.
static int least_cure(const Inquiry *inquiry, const Suspects *suspects) {
  int misses = 0, cures = suspects->names.count;
  if (!cures || !agrees(inquiry, without(inquiry, suspects, 0, cures))) return 0;
  while (cures - misses > 1 + suspects->slack) {
    const int middle = (misses + cures) / 2;
    *(agrees(inquiry, without(inquiry, suspects, 0, middle)) ? &cures : &misses) = middle;
  }
  return cures;
}

static void convict(Job *job, const char *kind, const char *name) {
  vec_push(job->arena, &job->verdict.culprits, (Culprit){kind, arena_string(job->arena, name)});
}

static bool blame_one(const Inquiry *inquiry, const Suspects *suspects, const char *kind, Choices *choices) {
  const int end = least_cure(inquiry, suspects);
  if (!end) return false;
  *choices = without(inquiry, suspects, end - 1, end);
  convict(inquiry->job, kind, suspects->names.items[end - 1]);
  return true;
}

// Passes are left out from the last one back, so the culprit is the first after which the graph is wrong.
static bool blame_pass(const Inquiry *inquiry, Choices *choices) {
  Suspects suspects = {.leave_out = leave_out_pass};
  const char *listed = inquiry->base.disabled_passes;
  for (int i = passes_count() - 1; i >= 0; --i) {
    if (name_list_has(listed, passes_name(i))) continue;
    listed = name_list_add(inquiry->job->arena, listed, passes_name(i));
    vec_push(inquiry->job->arena, &suspects.names, passes_name(i));
  }
  return blame_one(inquiry, &suspects, "pass", choices);
}

static bool blame_tactic(const Inquiry *inquiry, const CudaOutcome *outcome, Choices *choices) {
  Suspects suspects = {.leave_out = leave_out_tactic};
  vec_each (name, &outcome->tactics) vec_push(inquiry->job->arena, &suspects.names, *name);
  return blame_one(inquiry, &suspects, "tactic", choices);
}

static void list_nodes(Arena *arena, const Graph *graph, Table *seen, Suspects *suspects) {
  for_each_node (node, graph) {
    for (int b = 0; b < 2; ++b)
      if (node->bodies[b]) list_nodes(arena, node->bodies[b], seen, suspects);
    if (!node->input_count || !node->output_count) continue;
    for (int i = 0; i < node->origin.count; ++i) {
      const char *name = node->origin.sources[i]->name;
      if (table_get_string(seen, name)) continue;
      table_put_string(seen, name, name);
      vec_push(arena, &suspects->names, name);
    }
  }
}

// Widens the shortest run of consecutive nodes that cures the miss.
static bool widen_nodes(const Inquiry *inquiry, Precision wider, Choices *choices) {
  Arena *arena = inquiry->job->arena;
  Suspects suspects = {.leave_out = widen_node, .wider = wider};
  list_nodes(arena, inquiry->c->subject->reference->graph, &(Table){.arena = arena}, &suspects);
  if (case_is_costly(inquiry->c)) suspects.slack = suspects.names.count / COARSE_PARTS;
  const int end = least_cure(inquiry, &suspects);
  if (!end) return false;
  int cures = 0, misses = end;
  while (misses - cures > 1 + suspects.slack) {
    const int middle = (misses + cures) / 2;
    *(agrees(inquiry, without(inquiry, &suspects, middle, end)) ? &cures : &misses) = middle;
  }
  *choices = without(inquiry, &suspects, cures, end);
  const char *precision = precision_name(inquiry->base.precision), *first = suspects.names.items[cures];
  convict(inquiry->job, "precision",
          end - cures == 1 ? arena_printf(arena, "%s in %s", precision, first)
                           : arena_printf(arena, "%s in the %d nodes from %s to %s", precision, end - cures, first,
                                          suspects.names.items[end - 1]));
  return true;
}

static bool blame_precision(const Inquiry *inquiry, Choices *choices) {
  if (inquiry->base.precision > PRECISION_TF32 && widen_nodes(inquiry, PRECISION_TF32, choices)) return true;
  return widen_nodes(inquiry, PRECISION_FP32, choices);
}

// ---- Overflow ----

typedef struct Overflow {
  Arena *arena;
  const Inquiry *inquiry;
  const float *magnitudes;
  Table pinned;
  Choices choices;
  const char *first;
} Overflow;

static bool is_float32(const Value *value) { return value->type == DTYPE_F32; }

static void widen_origin(Overflow *o, const Node *node) {
  Arena *arena = o->inquiry->job->arena;
  for (int i = 0; i < node->origin.count; ++i) {
    const char *name = node->origin.sources[i]->name;
    if (table_get_string(&o->pinned, name)) continue;
    table_put_string(&o->pinned, name, name);
    name = arena_string(arena, name);
    vec_push(arena, &o->choices.pins, (PrecisionPin){name, PRECISION_TF32, true});
    if (!o->first) o->first = name;
  }
}

// Widens each node that keeps such a value in FP16, or multiplies it so.
static void widen_overflows(Overflow *o, const Graph *graph) {
  for_each_node (node, graph) {
    bool overflows = false;
    for (int i = 0; i < node->output_count; ++i)
      overflows |= node->outputs[i]->storage == DTYPE_F16 && is_too_large_for_f16(o->magnitudes[node->outputs[i]->id]);
    for (int i = 0; node->arithmetic == ARITHMETIC_F16 && i < node->input_count && i < 3; ++i)
      overflows |= is_too_large_for_f16(o->magnitudes[node->inputs[i]->id]);
    if (overflows) widen_origin(o, node);
    for (int b = 0; b < 2 && node->bodies[b]; ++b) widen_overflows(o, node->bodies[b]);
  }
}

static void find_overflows(void *argument) {
  Overflow *o = argument;
  const Job *job = o->inquiry->job;
  const Case *c = o->inquiry->c;
  Candidate exact = {
      .subject = c->subject, .choices = o->inquiry->base, .place = ON_EXACT_SIMULATION, .keeps_ports = true};
  candidate_build(o->arena, job, &exact);
  float *magnitudes = magnitudes_blank(o->arena, exact.module);
  Bindings *bindings = bindings_create(o->arena);
  signature_bind(&exact.module->signature, c->profile, c->inputs, bindings);
  runner_run(runner_create(o->arena, exact.module, job->gpu), bindings, c->inputs,
             (EvalOptions){.magnitudes = magnitudes,
                           .measures = is_float32,
                           .most_iterations = GUARD_MOST_ITERATIONS,
                           .reporter = job->options->reporter});
  o->magnitudes = magnitudes;
  widen_overflows(o, exact.module->graph);
}

// The reference measures only the model's named tensors. The optimised graph has others, and one run of it without
// rounding shows all of those that are too large, with no search.
static bool blame_overflow(const Inquiry *inquiry, Choices *choices) {
  Overflow o = {.arena = arena_open(), .inquiry = inquiry, .choices = choices_copy(&inquiry->base)};
  o.pinned.arena = o.arena;
  Error error;
  const bool found = job_try(find_overflows, &o, &error) && o.first;
  arena_close(o.arena);
  if (!found) return false;
  *choices = o.choices;
  convict(inquiry->job, "precision", arena_printf(inquiry->job->arena, "fp16 overflows in %s", o.first));
  return true;
}

typedef struct QuickSearch {
  Inquiry inquiry;
  Choices *choices;
  bool found;
} QuickSearch;

static void search_quickly(void *argument) {
  QuickSearch *search = argument;
  Inquiry *inquiry = &search->inquiry;
  Arena *scratch = arena_open();
  inquiry->decisions = decisions_record(scratch, inquiry->job, inquiry->c);
  Inquiry exact = *inquiry;
  exact.place = ON_EXACT_SIMULATION;
  search->found =
      agrees(&exact, inquiry->base) && !agrees(inquiry, inquiry->base) && blame_precision(inquiry, search->choices);
  arena_close(scratch);
}

static bool blame_precision_quickly(const Inquiry *inquiry, Choices *choices) {
  QuickSearch search = {*inquiry, choices, false};
  Error error;
  return case_is_costly(inquiry->c) && job_try(search_quickly, &search, &error) && search.found;
}

bool guard_blame(Job *job, const Candidate *candidate, Miss miss, Choices *choices) {
  const Inquiry real = {job, miss.c, candidate->place, job->verdict.limits, candidate->choices, NULL};
  if (candidate->place == ON_CPU) return blame_pass(&real, choices);

  // Simulations tell a wrong pass, too low a precision and a wrong tactic apart. They run the same graph without the
  // engine's kernels, once with its rounding and once without.
  Inquiry exact = real, rounded;
  exact.c = miss.c->rows ? miss.c->rows : miss.c;
  exact.place = ON_EXACT_SIMULATION;
  rounded = exact;
  rounded.place = ON_SIMULATION;
  rounded.limits.relative *= PRECISION_HEADROOM;
  rounded.limits.worst *= PRECISION_HEADROOM;
  const bool may_overflow = miss.faulted || !isfinite(job->verdict.outputs[miss.output].relative);
  if (candidate->rounding == PRECISION_FP16 && may_overflow && blame_overflow(&exact, choices)) return true;
  if (candidate->rounding != PRECISION_FP32 && blame_precision_quickly(&rounded, choices)) return true;
  if (!agrees(&rounded, real.base) &&
      (agrees(&exact, real.base) ? blame_precision(&rounded, choices) : blame_pass(&exact, choices)))
    return true;
  return blame_tactic(&real, &candidate->outcome, choices) || blame_pass(&real, choices) ||
         (candidate->rounding != PRECISION_FP32 && blame_precision(&real, choices));
}
