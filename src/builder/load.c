// Loading an engine for a device: a CPU engine's graph is restored, and one for another device is built again.
#include "builder/builder.h"
#include "builder/port_types.h"
#include "builder/quantise.h"
#include "builder/recipe.h"
#include "runtime/device.h"

static bool suits(const Engine *engine, const Options *options) {
  if (engine->awaits_gpu && device_available(options->ordinal, NULL)) return false;
  if (!engine->plan) return options->device != CHOICE_CUDA;
  if (options->device == CHOICE_CPU) return false;
  return !engine->bundle.data || !device_available(options->ordinal, NULL) ||
         device_properties(options->ordinal).arch == engine->plan->arch;
}

// The passes ran, and were checked, when the engine was built; they run again here on the same model and options.
static void restore_graph(Arena *arena, Engine *engine, const Options *recipe) {
  Module *module = onnx_import(arena, port_types_apply(arena, engine_model(arena, engine).onnx, recipe),
                               &(ImportOptions){.ranges = recipe->ranges.items,
                                                .range_count = recipe->ranges.count,
                                                .hides_caches = recipe->state.automatic,
                                                .sample = recipe->import_sample});
  scheme_apply(recipe->scheme, module);
  weight_scheme_apply(recipe->weight_scheme, module);
  state_prepare(module, &recipe->state);
  passes_run(module, &(PassOptions){.disabled = recipe->choices.disabled_passes, .reporter = recipe->reporter});
  engine->module = module;
  engine->checks_nans = recipe->check_nans;
  engine->unchecked = recipe->unchecked;
  engine->signature = &module->signature;
  engine->seeds = seeds_read(arena, json_field(engine->about, "seeds", JSON_ARRAY), engine->signature);
}

static Engine *rebuild(Arena *arena, const Engine *engine, Options *recipe) {
  report_log(recipe->reporter, FERRULE_LOG_INFO, "the engine is for another device, so its model is built again");
  Arena *scratch = arena_open();
  recipe->portable = true;
  recipe->about = engine->about;
  Cleanup note;
  note_push(&note, engine->awaits_gpu
                       ? "the engine was built without a GPU, and is built again for this one unless the "
                         "device is cpu"
                       : "building the engine again for this device");
  Engine *rebuilt = engine_build(arena, engine_model(scratch, engine), recipe);
  cleanup_pop(&note);
  arena_close(scratch);
  return rebuilt;
}

Engine *engine_load(Arena *arena, Bytes bytes, const Options *options) {
  Engine *engine = engine_parse(arena, bytes);
  engine->awaits_gpu =
      !engine->plan && options->device == CHOICE_ANY && json_is_true(json_object_get(engine->about, "awaits_gpu"));
  const bool suitable = suits(engine, options);
  if (!suitable && !engine->bundle.data)
    fail(FERRULE_INVALID_ENGINE, "the engine is for an sm_%d GPU; only a portable one can also run on the CPU",
         engine->plan->arch);
  if (!suitable || !engine->plan) {
    Options *recipe = recipe_read(arena, engine->about, options);
    if (!suitable) return rebuild(arena, engine, recipe);
    restore_graph(arena, engine, recipe);
  }
  quantise_warn(engine->about, options->reporter);
  engine_log_kernels(engine, options->reporter);
  return engine;
}
