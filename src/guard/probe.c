// Looking inside a candidate, by building it again with some of the model's inner values as outputs.
#include <math.h>

#include "guard/judge.h"
#include "runner/tensors.h"

// A small probability's relative error equals its logit's absolute error, and so can be large. Probabilities below this
// decide nothing, so their error is measured against this floor.
#define PROBABILITY_FLOOR 1e-3
enum { MOST_STEPS = 8 };

static bool passes_probabilities(const Node *node) {
  return node->op == OP_VIEW || node->op == OP_CONCAT || node->op == OP_GATHER || node_is_map(node, SCALAR_CAST) ||
         node_is_map(node, SCALAR_MUL) || node_is_map(node, SCALAR_SQRT) || node_is_map(node, SCALAR_SELECT) ||
         (node->op == OP_REDUCE && node->as.reduce.kind == REDUCE_MAX) || node->op == OP_WINDOW;
}

typedef struct Probing {
  Arena *arena;
  const Job *job;
  Candidate candidate;
  const Case *c;
  bool substitute;
  Limits limits;
  int *slots; // by value id: 1 more than the index of its probe, or 0
  const HostTensor *probed;
  bool same_shape; // as the value that was observed last
  ProbeResult *result;
  // By value id, for the results of jumps whose operands are also read otherwise: whether it is one, and what it is.
  bool *is_decision;
  const HostTensor **decisions, *replayed;
} Probing;

static double deviation(const HostTensor *a, const HostTensor *b) {
  double squares = 0;
  const int64_t count = dtype_is_float(a->type) ? host_tensor_count(a) : 0;
  for (int64_t i = 0; i < count; ++i) {
    const double x = element_get_double(a->type, a->data, i), error = x - element_get_double(b->type, b->data, i);
    if (fabs(x) < 1e30 && isfinite(error)) squares += error * error;
  }
  return sqrt(squares / (double)max_i64(count, 1));
}

// Whether the value is, or is picked from or is a product of, results of sigmoids or softmaxes.
static bool is_probability(const Value *value, int depth) {
  const Node *node = value->node;
  if (node->op == OP_SOFTMAX || node_is_map(node, SCALAR_SIGMOID)) return true;
  if (depth > MOST_STEPS || !passes_probabilities(node)) return false;
  const bool needs_all = node_is_map(node, SCALAR_MUL);
  for (int i = 0; i < node->input_count; ++i)
    if (is_probability(node->inputs[i], depth + 1) != needs_all) return !needs_all;
  return needs_all;
}

static bool is_watched(void *user, const Value *value) {
  const Probing *p = user;
  return p->slots[value->id] > 0 || (p->is_decision && p->is_decision[value->id]);
}

static void observe(void *user, const Value *value, const HostTensor *tensor) {
  Probing *p = user;
  if (p->is_decision && p->is_decision[value->id]) p->decisions[value->id] = tensors_clone(p->arena, tensor, 1);
  if (!p->slots[value->id]) return;
  const int index = p->slots[value->id] - 1;
  p->same_shape = tensor_same_shape(tensor, &p->probed[index]);
  Limits limits = p->limits;
  if (is_probability(value, 0)) limits.floor = PROBABILITY_FLOOR;
  p->result->differences[index] = value_is(value, OP_QUANTIZE)
                                      ? compare_codes(p->arena, tensor, &p->probed[index], p->limits)
                                      : compare(p->arena, &(Expected){.tensor = *tensor}, &p->probed[index], limits);
  if (p->same_shape && !value_is(value, OP_QUANTIZE))
    p->result->deviations[index] = deviation(tensor, &p->probed[index]);
}

static const HostTensor *substitute(void *user, const Value *value) {
  const Probing *p = user;
  return p->substitute && p->slots[value->id] && p->same_shape ? &p->probed[p->slots[value->id] - 1] : NULL;
}

// ---- Taking the decisions alone ----
// An operand of a jump may also flow on smoothly, as x does in x - floor(x). Were the reference to take the candidate's
// there too, an error that later nodes magnify would cancel out. So it runs again, with the jumps' results alone.

static bool is_decided_by_operands(const Node *node) {
  return node_jumps(node) && !node_is_opaque(node) && node->op != OP_QUANTIZE;
}

// Counts the readers of a value, through views, that jump and that do not.
static void count_readers(const Value *value, int *jumping, int *smooth) {
  for_each_use (use, value) {
    if (use->node->op == OP_VIEW)
      count_readers(use->node->outputs[0], jumping, smooth);
    else
      ++*(is_decided_by_operands(use->node) ? jumping : smooth);
  }
}

static bool flows_on(const Value *value) {
  int jumping = 0, smooth = 0;
  count_readers(value, &jumping, &smooth);
  return jumping && smooth && !value_is(value, OP_QUANTIZE);
}

static void mark_decisions(const Value *value, bool *marks) {
  for_each_use (use, value) {
    if (use->node->op == OP_VIEW) mark_decisions(use->node->outputs[0], marks);
    if (is_decided_by_operands(use->node)) marks[use->node->outputs[0]->id] = true;
  }
}

static void find_decisions(Probing *p) {
  const int count = p->c->subject->reference->value_count;
  vec_each (value, &p->candidate.probes) {
    if (!flows_on(*value)) continue;
    if (!p->is_decision) p->is_decision = arena_new(p->arena, bool, count);
    mark_decisions(*value, p->is_decision);
  }
  if (p->is_decision) p->decisions = arena_new(p->arena, const HostTensor *, count);
}

static void choose_replay(void *user, const Value *value, const HostTensor *tensor) {
  Probing *p = user;
  p->replayed = p->decisions[value->id];
  if (!p->replayed && p->slots[value->id] && !flows_on(value)) p->replayed = &p->probed[p->slots[value->id] - 1];
  if (p->replayed && !tensor_same_shape(p->replayed, tensor)) p->replayed = NULL;
}

static const HostTensor *replay(void *user, const Value *value) {
  (void)value;
  return ((const Probing *)user)->replayed;
}

static bool all_within_limits(const Probing *p) {
  for (int i = 0; i < p->candidate.probes.count; ++i)
    if (p->result->differences[i].problem) return false;
  return true;
}

// ---- Running ----

static void probe(void *argument) {
  Probing *p = argument;
  Arena *scratch = arena_open();
  candidate_build(scratch, p->job, &p->candidate);
  p->result->outputs = candidate_run(p->arena, p->job, &p->candidate, p->c->profile, p->c->inputs);
  arena_close(scratch);
  p->probed = p->result->outputs + p->c->subject->reference->signature.outputs.count;
  if (p->substitute) find_decisions(p);
  p->result->expected =
      reference_run(p->arena, p->job, p->c,
                    (EvalOptions){.observe = observe, .wants = is_watched, .substitute = substitute, .user = p});
  if (p->is_decision && all_within_limits(p))
    p->result->expected =
        reference_run(p->arena, p->job, p->c,
                      (EvalOptions){.observe = choose_replay, .wants = is_watched, .substitute = replay, .user = p});
}

bool probe_run(Arena *arena, const Job *job, const Candidate *candidate, const Case *c, Probes probes,
               bool substitute_values, Limits limits, ProbeResult *result) {
  *result = (ProbeResult){.differences = arena_new(arena, Difference, probes.count),
                          .deviations = arena_new(arena, double, probes.count)};
  Probing p = {.arena = arena, .job = job, .c = c, .substitute = substitute_values, .limits = limits, .result = result};
  p.candidate =
      (Candidate){.subject = c->subject, .choices = candidate->choices, .place = candidate->place, .probes = probes};
  // Where the reference carries on from the probes, any configuration of the kernels will do.
  if (substitute_values) p.candidate.tuning = TUNING_NONE;
  p.slots = arena_new(arena, int, c->subject->reference->value_count);
  for (int i = 0; i < probes.count; ++i) p.slots[probes.items[i]->id] = i + 1;
  Error error;
  if (job_try(probe, &p, &error)) return true;
  report_log(job->options->reporter, FERRULE_LOG_VERBOSE, "a build with extra outputs failed: %s", error.message);
  return false;
}

bool *values_from_inputs(Arena *arena, const Module *module) {
  bool *derived = arena_new(arena, bool, module->value_count);
  for_each_node (node, module->graph) {
    bool from_input = node->op == OP_INPUT;
    for (int i = 0; i < node->input_count; ++i) from_input |= derived[node->inputs[i]->id];
    for (int i = 0; i < node->output_count; ++i) derived[node->outputs[i]->id] = from_input;
  }
  return derived;
}

static bool map_jumps(const Node *node) {
  const DType result = node->outputs[0]->type;
  switch (node->as.scalar) {
  case SCALAR_SIGN:
  case SCALAR_FLOOR:
  case SCALAR_CEIL:
  case SCALAR_ROUND:
  case SCALAR_REM:
  case SCALAR_BITCAST: return true;
  case SCALAR_CAST: return !dtype_is_float(result) || dtype_bytes(result) == 1;
  default: return result == DTYPE_BOOL;
  }
}

// These compare their operand only to choose between pieces that meet.
static bool is_continuous_activation(const Node *node) {
  static const char *const types[] = {"LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Softplus", "Mish"};
  for (int i = 0; node->origin.count && i < COUNT_OF(types); ++i)
    if (!strcmp(node->origin.sources[0]->op_type, types[i])) return true;
  return false;
}

bool node_jumps(const Node *node) {
  if (is_continuous_activation(node)) return false;
  for (int b = 0; b < 2 && node->bodies[b]; ++b)
    for_each_node (inner, node->bodies[b]) {
      bool reads_floats = false;
      for (int i = 0; i < inner->input_count; ++i) reads_floats |= dtype_is_float(inner->inputs[i]->type);
      if (reads_floats && node_jumps(inner)) return true;
    }
  switch (node->op) {
  case OP_MAP: return map_jumps(node);
  case OP_REDUCE: return node->as.reduce.kind == REDUCE_ARGMIN || node->as.reduce.kind == REDUCE_ARGMAX;
  default: return node->op == OP_PLUGIN || node->op == OP_SORT || node->op == OP_SUPPRESS || node->op == OP_QUANTIZE;
  }
}

// By node id: whether its result reaches an output through nothing but what picks or multiplies probabilities.
static bool *final_nodes(Arena *arena, const Module *module) {
  bool *final = arena_new(arena, bool, module->node_count);
  for_each_node_backwards (node, module->graph) {
    const bool moves =
        passes_probabilities(node) && (!node_is_map(node, SCALAR_MUL) || is_probability(node->outputs[0], 0));
    if (node->op != OP_OUTPUT && !(moves && final[node->id])) continue;
    for (int i = 0; i < node->input_count; ++i) final[node->inputs[i]->node->id] = true;
  }
  return final;
}

Probes probes_before_jumps(Arena *arena, const Module *module) {
  bool *open = values_from_inputs(arena, module);
  const bool *final = final_nodes(arena, module);
  Probes probes = {0};
  for_each_node (node, module->graph) {
    // Probabilities turn their logits' absolute error into a relative one, so the logits are judged instead.
    const bool magnifies = final[node->id] && (node->op == OP_SOFTMAX || node_is_map(node, SCALAR_SIGMOID));
    if (!magnifies && !node_jumps(node)) continue;
    // Quantised values are stored anyway, so making them outputs changes no arithmetic.
    if (node->op == OP_QUANTIZE) {
      if (open[node->outputs[0]->id]) vec_push(arena, &probes, node->outputs[0]);
      continue;
    }
    for (int i = 0; i < node->input_count; ++i) {
      const Value *value = node->inputs[i];
      while (value_is(value, OP_VIEW)) value = value->node->inputs[0];
      if (!open[value->id] || value_is(value, OP_INPUT) || !dtype_is_float(value->type)) continue;
      open[value->id] = false;
      vec_push(arena, &probes, value);
    }
  }
  return probes;
}
