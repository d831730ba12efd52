// Cases from seeds, for a model that came without samples.
#include <math.h>

#include "guard/cases.h"
#include "guard/seed_roles.h"
#include "runner/tensors.h"

// For the shapes that only the full guard adds.
#define MOST_EXTRA_BYTES 1.6e10
#define RUN_OPERATIONS (2 * CHEAP_OPERATIONS)
enum { QUICK_PROFILES = 4 };

static bool is_largely_nan(const HostTensor *tensor) {
  const int64_t count = dtype_is_float(tensor->type) ? host_tensor_count(tensor) : 0, step = count / 4096 | 1;
  int64_t seen = 0, nans = 0;
  for (int64_t i = 0; i < count; i += step, ++seen)
    nans += isnan(element_get_double(tensor->type, tensor->data, i)) != 0;
  return nans > 0 && 4 * nans >= seen;
}

static bool is_empty(const HostTensor *tensor) { return !host_tensor_count(tensor); }

static bool any_output(const Case *c, bool (*test)(const HostTensor *)) {
  for (int i = 0; i < c->subject->reference->signature.outputs.count; ++i)
    if (test(&c->expected[i].tensor)) return true;
  return false;
}

static bool is_past_memory(const Job *job, const Case *c) {
  double bytes = 0;
  for (int i = 0; i < c->subject->reference->signature.inputs.count; ++i)
    bytes += (double)host_tensor_bytes(&c->inputs[i]);
  return bytes > ROOMY_BYTES && bytes > reference_memory(job);
}

// Tries the seeds' variations until the model gives something worth comparing, and else settles for the first that ran.
// A fault, such as an index out of range, is one more way of refusing them.
Case *seeded_case(Job *job, int profile, Bindings *bindings, CaseKind kind, Error *error) {
  const Module *module = job->subject.reference;
  const int count = module->signature.inputs.count;
  Case *best = NULL;
  int best_variation = 0;
  *error = (Error){FERRULE_LIMIT_EXCEEDED, "its tensors are too large"};
  const double bytes = cost_of(module, bindings).bytes;
  if (!isfinite(bytes) || (kind == CASE_EXTRA && bytes > MOST_EXTRA_BYTES)) return NULL;
  for (int variation = 0; variation < (best ? SEED_LAST_RESORTS : SEED_VARIATIONS); ++variation) {
    if (variation == 1 && best && !any_output(best, is_largely_nan)) continue;
    Seed *seeds = seeds_infer(job->arena, module, job->options, job->fixed, bindings);
    if (!seeds_vary(seeds, count, variation)) continue;
    Case *c = case_shaped(job->arena, job, profile, bindings);
    if (is_past_memory(job, c)) break;
    for (int i = 0; i < count; ++i)
      seed_fill(job->arena, &seeds[i], (uint64_t)job->cases.count << 32 | (uint64_t)i, &c->inputs[i]);
    Error later; // the first refusal is of the likeliest seeds, and says most
    if (!case_compute(job, c, kind, variation ? &later : error)) {
      if (!variation && error->status == FERRULE_LIMIT_EXCEEDED) break;
      continue;
    }
    const bool telling = !any_output(c, is_largely_nan) && !any_output(c, is_empty);
    if (best && !telling) continue;
    best = c;
    best_variation = variation;
    if (telling) break;
  }
  if (!job->cases.count) job->seed_variation = best_variation;
  return best;
}

static bool has_late_products(const Graph *graph) {
  for_each_node (node, graph)
    if ((node->op == OP_MATMUL || node->op == OP_CONV) && shape_is_late(&node->outputs[0]->shape)) return true;
  return false;
}

// Where data decides the sizes, as the length of speech, only a run shows the cost. Each is cut short at the budget.
static void shrink_by_running(const Job *job, int profile, Bindings *bindings) {
  const Module *module = job->subject.reference;
  const double budget = RUN_OPERATIONS * (job->gpu ? GPU_SPEEDUP : 1);
  if (!has_late_products(module->graph) || cost_of(module, bindings).operations > CHEAP_OPERATIONS) return;
  for (bool too_long = true; too_long;) {
    Arena *scratch = arena_open();
    const Seed *seeds = seeds_infer(scratch, module, job->options, job->fixed, bindings);
    Case *c = case_shaped(scratch, job, profile, bindings);
    Bindings *smaller = bindings_create(scratch);
    signature_bind(&module->signature, profile, c->inputs, smaller);
    too_long = shapes_shrink(module, profile, smaller);
    for (int i = 0; too_long && i < module->signature.inputs.count; ++i)
      seed_fill(scratch, &seeds[i], (uint64_t)job->cases.count << 32 | (uint64_t)i, &c->inputs[i]);
    Error error;
    too_long = too_long && !reference_trace(scratch, job, c, budget, &error) && c->trace.operations > budget;
    if (too_long) shapes_shrink(module, profile, bindings);
    arena_close(scratch);
  }
}

static void add_at(Job *job, int profile, ShapeChoice choice, Table *seen) {
  Bindings *bindings = bindings_create(job->arena);
  shapes_choose(job->subject.reference, profile, choice, bindings);
  if (choice == SHAPES_USEFUL) shrink_by_running(job, profile, bindings);
  const char *shapes = case_spell_shapes(job->arena, case_shaped(job->arena, job, profile, bindings));
  if (table_get_string(seen, shapes)) return;
  table_put_string(seen, shapes, seen);
  Error error;
  Case *c = seeded_case(job, profile, bindings, choice == SHAPES_USEFUL ? CASE_SEEDED : CASE_EXTRA, &error);
  if (c)
    case_add(job, c);
  else
    verdict_note(&job->verdict, "seeded inputs%s%s: %s", *shapes ? " at " : "", shapes, error.message);
}

void add_seeded(Job *job) {
  const bool full = job->options->guard == GUARD_FULL;
  const int all = job->subject.reference->signature.profiles.count;
  const int profiles = full || all < QUICK_PROFILES ? all : QUICK_PROFILES, choices = full ? SHAPES_MAX + 1 : 1;
  Table seen = {.arena = job->arena};
  for (int i = 0; i < profiles * choices; ++i) {
    report_progress(job->options->reporter, "running the reference", i, (int64_t)profiles * choices);
    add_at(job, i / choices, (ShapeChoice)(i % choices), &seen);
  }
  if (profiles < all)
    verdict_note(&job->verdict, "the profiles from %d on: only the full guard runs them all", profiles);
}
