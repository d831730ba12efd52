// A quick way to try precisions. Judging a miss takes several runs, to learn whether rounding only changed a decision.
// Here the reference's decisions are recorded once, by name, and the simulation is made to take the same ones, so each
// trial is one run. The operands of those decisions must be within the limits, as in a full judgement. It only steers a
// search: the engine that comes of it is judged in full.
#include "guard/judge.h"
#include "runner/tensors.h"

struct Decisions {
  Arena *arena;
  const Job *job;
  const Case *c;
  bool *decided; // by the reference's value id
  Table tensors; // by name
  // The operands, by name. One that is off even in FP32 says nothing of precision, and is taken out.
  Table operands;
  bool *is_operand; // by the reference's value id
  Limits limits;
  bool operand_is_off, is_exact;
  const HostTensor *last; // for the value that the simulation observed last, or NULL
};

// The named results of the source nodes that have a jump.
static bool *find_decided(Arena *arena, const Module *module) {
  bool *decided = arena_new(arena, bool, module->value_count);
  const bool *from_inputs = values_from_inputs(arena, module);
  Table sources = {.arena = arena};
  for_each_node (node, module->graph) {
    if (!node->origin.count || node_is_opaque(node)) continue;
    bool reads_floats = false;
    for (int i = 0; i < node->input_count; ++i) reads_floats |= dtype_is_float(node->inputs[i]->type);
    const bool jumps = reads_floats && node_jumps(node);
    if (jumps) table_put_pointer(&sources, node->origin.sources[0], node);
    for (int i = 0; i < node->output_count; ++i) {
      const Value *value = node->outputs[i];
      const bool rounded = jumps && node->op == OP_MAP && node->as.scalar != SCALAR_REM;
      decided[value->id] = value->name && from_inputs[value->id] &&
                           table_get_pointer(&sources, node->origin.sources[0]) &&
                           (rounded || !dtype_is_float(value->type));
    }
  }
  return decided;
}

static bool is_decided(void *user, const Value *value) {
  const Decisions *d = user;
  return d->decided[value->id] || d->is_operand[value->id];
}

static void record(void *user, const Value *value, const HostTensor *tensor) {
  Decisions *d = user;
  table_put_string(d->decided[value->id] ? &d->tensors : &d->operands, value->name, tensors_clone(d->arena, tensor, 1));
}

Decisions *decisions_record(Arena *arena, const Job *job, const Case *c) {
  const Module *module = c->subject->reference;
  Decisions *d = arena_new(arena, Decisions, 1);
  *d = (Decisions){.arena = arena,
                   .job = job,
                   .c = c,
                   .decided = find_decided(arena, module),
                   .tensors.arena = arena,
                   .operands.arena = arena,
                   .is_operand = arena_new(arena, bool, module->value_count)};
  const Probes probes = probes_before_jumps(arena, module);
  vec_each (probe, &probes) d->is_operand[(*probe)->id] = (*probe)->name && !value_is(*probe, OP_QUANTIZE);
  bool any = false;
  for (int i = 0; i < module->value_count; ++i) any |= d->decided[i] || d->is_operand[i];
  if (any) reference_run(arena, job, c, (EvalOptions){.observe = record, .wants = is_decided, .user = d});
  return d;
}

static bool was_recorded(void *user, const Value *value) {
  const Decisions *d = user;
  return value->name && (table_get_string(&d->tensors, value->name) || table_get_string(&d->operands, value->name));
}

static void judge_operand(Decisions *d, const char *name, const HostTensor *tensor) {
  const HostTensor *recorded = table_get_string(&d->operands, name);
  if (!recorded || recorded->type != tensor->type) return;
  Arena *scratch = arena_open();
  const bool is_off = compare(scratch, &(Expected){.tensor = *recorded}, tensor, d->limits).problem;
  arena_close(scratch);
  if (is_off && d->is_exact) table_put_string(&d->operands, name, NULL);
  d->operand_is_off |= is_off && !d->is_exact;
}

static void match(void *user, const Value *value, const HostTensor *tensor) {
  Decisions *d = user;
  const HostTensor *recorded = table_get_string(&d->tensors, value->name);
  judge_operand(d, value->name, tensor);
  d->last = recorded && recorded->type == tensor->type && tensor_same_shape(recorded, tensor) ? recorded : NULL;
}

static const HostTensor *replay(void *user, const Value *value) {
  (void)value;
  return ((const Decisions *)user)->last;
}

bool decisions_agree(Decisions *d, const Candidate *simulated, Limits limits) {
  const Module *module = simulated->module;
  const Case *c = d->c;
  d->limits = limits;
  d->is_exact = simulated->place == ON_EXACT_SIMULATION;
  d->operand_is_off = false;
  Arena *scratch = arena_open();
  Bindings *bindings = bindings_create(scratch);
  signature_bind(&module->signature, c->profile, c->inputs, bindings);
  const HostTensor *outputs = runner_run(runner_create(scratch, module, d->job->gpu), bindings, c->inputs,
                                         (EvalOptions){.simulate_precision = !d->is_exact,
                                                       .observe = match,
                                                       .wants = was_recorded,
                                                       .substitute = replay,
                                                       .user = d,
                                                       .unchecked = true,
                                                       .most_iterations = GUARD_MOST_ITERATIONS,
                                                       .reporter = d->job->options->reporter});
  bool agrees = !d->operand_is_off;
  for (int i = 0; i < module->signature.outputs.count; ++i) {
    const Difference difference = compare(scratch, &c->expected[i], &outputs[i], limits);
    agrees &= !difference.problem || (c->sensitivity && noise_explains(c->sensitivity[i], difference, limits));
  }
  arena_close(scratch);
  return agrees;
}
