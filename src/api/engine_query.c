// Questions about an engine.
#include "api/api.h"
#include "engine/layers.h"
#include "plan/walk.h"

int ferrule_engine_uses_gpu(const ferrule_engine *engine) { return engine && engine->engine->plan; }

static void note_wait(void *waits, Step *step) {
  *(bool *)waits |= step->kind == STEP_READ || step->kind == STEP_WHILE;
}

int ferrule_engine_may_wait(const ferrule_engine *engine) {
  if (!engine) return 0;
  bool waits = !engine->engine->plan;
  if (!waits) plan_each_step(&engine->engine->plan->main, note_wait, &waits);
  return waits;
}

int32_t ferrule_engine_tensor_count(const ferrule_engine *engine, ferrule_side side) {
  if (!engine) return 0;
  const Signature *signature = engine->engine->signature;
  return side == FERRULE_INPUT ? signature->inputs.count : side == FERRULE_OUTPUT ? signature->outputs.count : 0;
}

int32_t ferrule_engine_profile_count(const ferrule_engine *engine) {
  return engine ? engine->engine->signature->profiles.count : 0;
}

typedef struct TensorQuery {
  const ferrule_engine *engine;
  ferrule_side side;
  int32_t index;
  ferrule_tensor_info *info;
} TensorQuery;

typedef struct Steering {
  const Plan *plan;
  int input;
  bool steers;
} Steering;

static void note_read(void *argument, Step *step) {
  Steering *s = argument;
  s->steers |= step_read_input(s->plan, step) == s->input;
}

static ferrule_role role_of(const Engine *engine, bool input, int index) {
  const StateLayout *state = engine->signature->state;
  if (input ? state_gives_input(state, index) : state_part_of_output(state, index) != NULL) return FERRULE_ROLE_STATE;
  Steering s = {engine->plan, index, false};
  if (input && engine->plan) plan_each_step(&engine->plan->main, note_read, &s);
  return s.steers ? FERRULE_ROLE_STEERS : FERRULE_ROLE_DATA;
}

static void tensor_info(void *argument) {
  const TensorQuery *call = argument;
  api_require(call->engine, "engine");
  const bool input = call->side == FERRULE_INPUT;
  api_require_index(call->index, ferrule_engine_tensor_count(call->engine, call->side), input ? "input" : "output");
  const Signature *signature = call->engine->engine->signature;
  const Port *port = (input ? signature->inputs.items : signature->outputs.items) + call->index;
  api_write_info(call->info, (ferrule_tensor_info){.name = port->name,
                                                   .dtype = (ferrule_dtype)port->type,
                                                   .rank = port->shape.rank,
                                                   .dims = call->engine->extents[call->side][call->index],
                                                   .kind = port->kind,
                                                   .role = role_of(call->engine->engine, input, call->index)});
}

ferrule_status ferrule_engine_tensor_info(const ferrule_engine *engine, ferrule_side side, int32_t index,
                                          ferrule_tensor_info *info) {
  return api_call(tensor_info, &(TensorQuery){engine, side, index, info});
}

typedef struct RangeQuery {
  const ferrule_engine *engine;
  int32_t profile;
  const char *input;
  int64_t *min, *opt, *max;
} RangeQuery;

static void shape_range(void *argument) {
  const RangeQuery *call = argument;
  api_require(call->engine, "engine");
  api_require(call->input, "input");
  const Signature *signature = call->engine->engine->signature;
  api_require_index(call->profile, signature->profiles.count, "profile");
  const ShapeRange *range = &signature->profiles.items[call->profile][input_index(signature, call->input)];
  const size_t bytes = (size_t)range->rank * sizeof(int64_t);
  if (call->min) memcpy(call->min, range->min, bytes);
  if (call->opt) memcpy(call->opt, range->opt, bytes);
  if (call->max) memcpy(call->max, range->max, bytes);
}

ferrule_status ferrule_engine_shape_range(const ferrule_engine *engine, int32_t profile, const char *input,
                                          int64_t *min, int64_t *opt, int64_t *max) {
  return api_call(shape_range, &(RangeQuery){engine, profile, input, min, opt, max});
}

typedef struct Reporting {
  const ferrule_engine *engine;
  const ferrule_model *model;
  const ferrule_options *options;
  char **json;
} Reporting;

static void describe(void *argument) {
  const Reporting *call = argument;
  api_require(call->engine, "engine");
  api_require((void *)call->json, "json");
  Arena *scratch = arena_open();
  json_t *description = json_own(scratch, json_object());
  engine_describe(description, call->engine->engine);
  *call->json = json_export(description);
  arena_close(scratch);
}

ferrule_status ferrule_engine_describe(const ferrule_engine *engine, char **json) {
  return api_call(describe, &(Reporting){.engine = engine, .json = json});
}

static void describe_layers(void *argument) {
  const Reporting *call = argument;
  api_require(call->engine, "engine");
  api_require((void *)call->json, "json");
  Arena *scratch = arena_open();
  json_t *description = json_own(scratch, json_object());
  engine_describe_layers(description, call->engine->engine);
  *call->json = json_export(description);
  arena_close(scratch);
}

ferrule_status ferrule_engine_describe_layers(const ferrule_engine *engine, char **json) {
  return api_call(describe_layers, &(Reporting){.engine = engine, .json = json});
}

static void verify(void *argument) {
  const Reporting *call = argument;
  api_require(call->engine, "engine");
  api_require((void *)call->json, "json");
  Arena *scratch = arena_open();
  Options *options = options_derive(scratch, api_options(scratch, call->options));
  if (options->ordinal < 0) options->ordinal = call->engine->ordinal;
  const Model model = call->model ? api_model(call->model) : (Model){0};
  json_t *verdict = json_own(scratch, json_object());
  const bool agrees = engine_verify(verdict, call->engine->engine, call->model ? &model : NULL, options);
  *call->json = json_export(verdict);
  if (!agrees) fail(FERRULE_CHECK_FAILED, "%s", json_text_field(verdict, "summary"));
  arena_close(scratch);
}

ferrule_status ferrule_engine_verify(const ferrule_engine *engine, const ferrule_model *model,
                                     const ferrule_options *options, char **json) {
  return api_call(verify, &(Reporting){engine, model, options, json});
}
