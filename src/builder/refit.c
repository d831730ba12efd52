// A refit is a build with the engine's own options, tuning and kernels. The passes run again on the new weights, so
// whatever they fold or pack follows, and so does the guard.
#include "builder/builder.h"
#include "builder/recipe.h"
#include "runtime/device.h"

static bool has_its_gpu(const Engine *engine, int ordinal) {
  return device_available(ordinal, NULL) && device_properties(ordinal).arch == engine->plan->arch;
}

static Options *options_for(Arena *arena, const Engine *engine, const Options *given) {
  Options *options = recipe_read(arena, engine->about, given);
  options->guard = given->guard;
  options->strict |= given->strict;
  options->about = engine->about;
  options_take_data(options, given);
  // New weights have new errors, so the budget is met again.
  options->earlier_weight_scheme = options->weight_scheme;
  options->weight_scheme = NULL;
  if (options->weight_bits && given->quant.max_error > 0) options->quant.max_error = given->quant.max_error;
  options->device = engine->plan ? CHOICE_CUDA : CHOICE_CPU;
  options->awaits_gpu = json_is_true(json_object_get(engine->about, "awaits_gpu"));
  options->portable = engine->bundle.data != NULL;
  if (!engine->plan) return options;
  if (!engine->record.data) fail(FERRULE_UNSUPPORTED, "the engine holds no record of its tuning: build it again");
  options->arch = has_its_gpu(engine, options->ordinal) ? 0 : engine->plan->arch;
  options->record = engine->record;
  options->recorded_plan = engine->plan;
  return options;
}

Engine *engine_refit(Arena *arena, const Engine *engine, const Model *given, TensorSet weights, const Options *local) {
  if (!given && !engine->bundle.data)
    fail(FERRULE_INVALID_ARGUMENT, "the engine does not hold its model, so a refit must be given one");
  Arena *scratch = arena_open();
  Model model = given ? *given : engine_model(scratch, engine);
  if (weights.count) {
    const Bytes bundle = onnx_bundle_with_weights(scratch, model.onnx, weights);
    model = (Model){onnx_unbundle(scratch, bundle, model.name), model.name, digest_of(bundle.data, bundle.size)};
  }
  const Options *options = options_for(scratch, engine, local);
  // The guard could not tell: its reference would clip the new weights in the same way.
  if (options->scheme)
    fail(FERRULE_UNSUPPORTED,
         "a calibrated engine cannot be refitted, since its scales suit the old weights: build it again");
  Engine *refitted = engine_build(arena, model, options);
  signature_require_same_ports(engine->signature, refitted->signature);
  arena_close(scratch);
  return refitted;
}
