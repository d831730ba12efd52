// The guard, applied to an engine that exists already.
#include "builder/builder.h"
#include "builder/port_types.h"
#include "builder/recipe.h"
#include "guard/guard.h"
#include "guard/knowledge.h"
#include "runtime/device.h"

// A resident state adds ports after the model's, and has its own types.
static void require_same_ports(const Signature *engine, const Signature *model, bool inputs) {
  const Port *ours = inputs ? engine->inputs.items : engine->outputs.items,
             *theirs = inputs ? model->inputs.items : model->outputs.items;
  const int our_count = inputs ? engine->inputs.count : engine->outputs.count,
            count = inputs ? model->inputs.count : model->outputs.count;
  const int added = engine->state && model->state ? engine->state->parts.count - model->state->parts.count : 0;
  const char *side = inputs ? "input" : "output";
  if (our_count - added != count)
    fail(FERRULE_INVALID_ARGUMENT, "the engine has %d %ss, but the model has %d", our_count - added, side, count);
  for (int i = 0; i < min_i64(count, our_count); ++i) {
    const bool is_state = (inputs ? state_part_of_input : state_part_of_output)(engine->state, i);
    if (strcmp(ours[i].name, theirs[i].name) != 0 || (ours[i].type != theirs[i].type && !is_state))
      fail(FERRULE_INVALID_ARGUMENT, "%s %d is '%s' (%s) in the engine, but '%s' (%s) in the model", side, i,
           ours[i].name, dtype_name(ours[i].type), theirs[i].name, dtype_name(theirs[i].type));
  }
}

void signature_require_same_ports(const Signature *engine, const Signature *model) {
  require_same_ports(engine, model, true);
  require_same_ports(engine, model, false);
}

static Options *options_for(Arena *arena, const Engine *engine, const Options *given) {
  Options *options = recipe_read(arena, engine->about, given);
  options->guard = given->guard == GUARD_FULL ? GUARD_FULL : GUARD_QUICK;
  options->strict = false;
  options->about = engine->about;
  options_take_data(options, given);
  return options;
}

static Precision rounding_of(const Engine *engine) {
  const char *name = json_text_field(engine->about, "rounding");
  for (Precision rounding = PRECISION_FP32; rounding <= PRECISION_BF16; ++rounding)
    if (!strcmp(name, precision_name(rounding))) return rounding;
  fail(FERRULE_UNSUPPORTED, "this release cannot verify an engine in %s", name);
}

// A finished engine cannot be rebuilt with extra outputs or without a pass. So the search for the cause uses a new
// build, provided that it shows the same miss.
static void investigate(Job *job, const Candidate *engine, Miss miss) {
  Verdict *verdict = &job->verdict;
  const Verdict found = *verdict;
  if (!engine->subject) {
    verdict->miss = arena_printf(job->arena, "%s. The engine was built from a different model file", verdict->miss);
    return;
  }
  Candidate again = {.subject = engine->subject, .choices = engine->choices, .place = engine->place};
  candidate_build(job->arena, job, &again);
  miss = guard_check(job, &again);
  *verdict = found;
  if (!miss.c) {
    verdict->miss = arena_printf(job->arena, "%s. A new build of the model agrees with it", verdict->miss);
    return;
  }
  Choices repaired;
  guard_investigate(job, &again, miss, &repaired);
}

bool engine_verify(json_t *object, const Engine *engine, const Model *model, const Options *given) {
  if (!model && !engine->bundle.data)
    fail(FERRULE_INVALID_ARGUMENT, "the engine does not hold its model, so one must be given to compare it with");
  Arena *scratch = arena_open();
  Options *options = options_for(scratch, engine, given);
  Model source = model ? *model : engine_model(scratch, engine);
  source.onnx = port_types_apply(scratch, source.onnx, options);
  DeviceScope scope;
  if (engine->plan) {
    engine_require_device(engine, options->ordinal);
    device_enter(&scope, device_context(options->ordinal));
  }
  Job *job =
      job_create(scratch, source, options, engine->plan ? ON_GPU : ON_CPU, engine->plan ? engine->plan->arch : 0);
  job->verifying = true;
  signature_require_same_ports(engine->signature, &job->subject.reference->signature);
  cases_prepare(job);
  knowledge_recall_magnitudes(job);

  const Digest identity = engine_model_identity(engine);
  const Candidate candidate = {.subject =
                                   memcmp(&identity, &job->model.identity, sizeof identity) ? NULL : &job->subject,
                               .choices = options->choices,
                               .place = job->place,
                               .module = engine->module,
                               .plan = engine->plan,
                               .rounding = rounding_of(engine)};
  const Miss miss = guard_check(job, &candidate);
  if (miss.c) investigate(job, &candidate, miss);
  const json_t *recorded = json_field(engine->about, "verdict", JSON_OBJECT);
  job->verdict.kernels_checked = (int)json_integer_value(json_object_get(recorded, "kernels_checked"));
  verdict_write(object, &job->verdict);
  if (engine->plan) device_leave(&scope);
  arena_close(scratch);
  return !miss.c;
}
