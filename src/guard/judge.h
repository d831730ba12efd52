// Deciding whether a candidate agrees with the reference on one case.
#pragma once

#include "eval/noise.h"
#include "guard/cases.h"

typedef struct Judgement {
  Difference *outputs;
  // For each output that passes though it is not within the limits at its own scale, why; NULL for the others.
  const char **excuses;
  bool *chaotic; // for each output, whether its excuse would serve any values of about the right size
  int miss;      // the first output with a problem, or -1
  bool faulted;  // see Miss
} Judgement;

// A candidate with no subject cannot be built again, and so is not probed.
Judgement judge(Arena *arena, Job *job, const Candidate *candidate, Case *c, Limits limits);

// Whether it is a plugin with FERRULE_PLUGIN_UNCHECKED.
bool is_unchecked_plugin(const Node *node);

// ---- Probes (probe.c) ----

typedef struct ProbeResult {
  const HostTensor *outputs; // of the candidate, as built with the probes
  const Expected *expected;  // of the reference
  Difference *differences;   // of each probe
  double *deviations;        // the root mean square of each probe's error
} ProbeResult;

// Builds the candidate again with `probes` as extra outputs, and compares them with the reference's values. With
// `substitute`, the reference carries on from the decisions that the candidate's values lead to. Returns false if that
// cannot be built or run.
bool probe_run(Arena *arena, const Job *job, const Candidate *candidate, const Case *c, Probes probes, bool substitute,
               Limits limits, ProbeResult *result);

// By value id: whether it depends on the elements of an input.
bool *values_from_inputs(Arena *arena, const Module *module);

// Whether the node's result can jump when its float operands move a little.
bool node_jumps(const Node *node);

// The computed float values that feed an operation whose result can jump when they move a little. An OP_QUANTIZE gives
// its result instead.
Probes probes_before_jumps(Arena *arena, const Module *module);

// ---- Noise (noise.c) ----

// A few units in the last place of each rounded result, in the type that the model declares for it.
Noise noise_of_rounding(Arena *arena, const Module *module);

// For each output, the furthest that it moves in a few runs of the reference with that noise.
Difference *noise_response(Arena *arena, const Job *job, const Case *c, Noise noise, Limits limits);

// Whether a miss is no larger than noise that moves the reference so far may cause. (judge.c)
bool noise_explains(Difference movement, Difference miss, Limits limits);

// Finds the outputs, and the parts of them, that are zero but for rounding, because terms cancel. Gives each the size
// of those terms as its floor.
void noise_find_floors(Job *job, Case *c);

// ---- Quick trials (decisions.c) ----

typedef struct Decisions Decisions;

Decisions *decisions_record(Arena *arena, const Job *job, const Case *c);

// Whether a simulated candidate agrees with the reference on the case, if it takes the same decisions. Try one for
// ON_EXACT_SIMULATION first.
bool decisions_agree(Decisions *decisions, const Candidate *simulated, Limits limits);
