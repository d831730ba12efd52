// Narrows a wrong output down to the first of the model's named tensors that is wrong. Each extra output undoes some
// fusion and may hide the fault, so only a few are added at a time.
#include "guard/guard.h"
#include "guard/judge.h"

enum { PROBES_AT_ONCE = 12, MOST_ROUNDS = 6 };

// Marks, by value id, everything that the marked values are computed from.
static void mark_ancestors(const Module *module, bool *marks) {
  for_each_node_backwards (node, module->graph) {
    bool marked = false;
    for (int i = 0; i < node->output_count; ++i) marked |= marks[node->outputs[i]->id];
    for (int i = 0; marked && i < node->input_count; ++i) marks[node->inputs[i]->id] = true;
  }
}

// Evenly spaced among the named values that lead to `wrong` and are not cleared.
static Probes choose_probes(Arena *arena, const Module *module, const Value *wrong, const bool *cleared) {
  bool *leads = arena_new(arena, bool, module->value_count);
  leads[wrong->id] = true;
  mark_ancestors(module, leads);
  Probes suspects = {0}, probes = {0};
  for_each_node (node, module->graph) {
    for (int i = 0; node->input_count && i < node->output_count; ++i) {
      const Value *value = node->outputs[i];
      if (value != wrong && value->name && leads[value->id] && !cleared[value->id]) vec_push(arena, &suspects, value);
    }
  }
  if (suspects.count <= PROBES_AT_ONCE) return suspects;
  for (int64_t i = 1; i <= PROBES_AT_ONCE; ++i)
    vec_push(arena, &probes, suspects.items[i * suspects.count / (PROBES_AT_ONCE + 1)]);
  return probes;
}

// Returns false if there is nothing more to learn.
static bool narrow(Arena *arena, Job *job, const Candidate *candidate, Miss miss, bool *cleared) {
  const Module *module = miss.c->subject->reference;
  Departure *departure = &job->verdict.departure;
  const Limits limits = job->verdict.limits;
  const Probes probes = choose_probes(arena, module, departure->value, cleared);
  ProbeResult result;
  if (!probes.count || !probe_run(arena, job, candidate, miss.c, probes, false, limits, &result)) return false;
  if (!compare(arena, &result.expected[miss.output], &result.outputs[miss.output], limits).problem) return false;
  for (int i = 0; i < probes.count; ++i) {
    if (result.differences[i].problem) {
      *departure = (Departure){probes.items[i], probes.items[i]->name, result.differences[i].relative};
      break;
    }
    cleared[probes.items[i]->id] = true;
  }
  mark_ancestors(module, cleared);
  return true;
}

void guard_find_departure(Job *job, const Candidate *candidate, Miss miss) {
  Verdict *verdict = &job->verdict;
  if (verdict->departure.value || miss.faulted) return; // a fault's message names its tensor
  const Module *module = miss.c->subject->reference;
  verdict->departure =
      (Departure){graph_output(module->graph)->inputs[miss.output], module->signature.outputs.items[miss.output].name,
                  verdict->outputs[miss.output].relative};
  bool *cleared = arena_new(job->arena, bool, module->value_count), more = !miss.c->too_large;
  Arena *held = arena_open();
  reference_hold(held, job);
  for (int round = 0; more && round < MOST_ROUNDS; ++round) {
    Arena *scratch = arena_open();
    more = narrow(scratch, job, candidate, miss, cleared);
    arena_close(scratch);
  }
  arena_close(held);
}
