// An engine's file has a plan, a model or both, and a description in JSON.
#include "builder/engine.h"

#include "builder/port_types.h"
#include "builder/quantise.h"
#include "builder/recipe.h"
#include "runtime/device.h"

static const char *const sections[] = {"about", "model", "tuning"};

Pieces engine_write(Arena *arena, const Engine *engine) {
  if (engine->file.data) {
    Pieces whole = {0};
    vec_push(arena, &whole, engine->file);
    return whole;
  }
  EngineFile file = {.arena = arena};
  engine_file_add(&file, "about", true, engine->about_text);
  if (engine->plan) plan_to_sections(engine->plan, &file);
  if (engine->record.data) engine_file_add(&file, "tuning", false, engine->record);
  if (engine->bundle.data) engine_file_add(&file, "model", !engine->plan, engine->bundle);
  return engine_file_write(&file);
}

// A CPU engine has no signature or seeds yet.
static Engine *parse(Arena *arena, Bytes bytes) {
  const EngineFile file = engine_file_read(arena, bytes, sections, COUNT_OF(sections));
  Engine *engine = arena_new(arena, Engine, 1);
  engine->file = bytes;
  engine->about_text = engine_file_find(&file, "about");
  engine->bundle = engine_file_find(&file, "model");
  engine->record = engine_file_find(&file, "tuning");
  engine->plan = plan_from_sections(&file);
  if (!engine->about_text.data || (!engine->plan && !engine->bundle.data))
    fail(FERRULE_INVALID_ENGINE, "the engine is damaged: a section is missing");
  engine->about = json_decode(arena, engine->about_text);
  if (!engine->plan) return engine;
  engine->signature = &engine->plan->signature;
  engine->seeds = seeds_read(arena, json_field(engine->about, "seeds", JSON_ARRAY), engine->signature);
  return engine;
}

Engine *engine_copy(Arena *arena, const Engine *draft) {
  Arena *scratch = arena_open();
  const Pieces pieces = engine_write(scratch, draft);
  const size_t size = pieces_size(&pieces);
  uint8_t *bytes = arena_alloc(arena, size, 1);
  pieces_copy(&pieces, bytes);
  arena_close(scratch);
  return parse(arena, (Bytes){bytes, size});
}

Digest engine_model_identity(const Engine *engine) {
  Arena *scratch = arena_open();
  const Digest identity = *(const Digest *)json_hex_field(scratch, engine->about, "model", sizeof(Digest));
  arena_close(scratch);
  return identity;
}

Model engine_model(Arena *arena, const Engine *engine) {
  const char *name = "the engine's model";
  return (Model){onnx_unbundle(arena, engine->bundle, name), name, engine_model_identity(engine)};
}

void engine_require_device(const Engine *engine, int ordinal) {
  const DeviceProperties device = device_properties(ordinal);
  if (device.arch != engine->plan->arch)
    fail(FERRULE_INVALID_ENGINE,
         "the engine is for sm_%d, but GPU %d (%s) is sm_%d; build it again, or as a portable engine",
         engine->plan->arch, device.ordinal, device.name, device.arch);
}

static bool suits(const Engine *engine, const Options *options) {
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
                                                .sample = recipe->import_sample});
  scheme_apply(recipe->scheme, module);
  passes_run(module, &(PassOptions){.disabled = recipe->choices.disabled_passes, .reporter = recipe->reporter});
  engine->module = module;
  engine->checks_nans = recipe->check_nans;
  engine->signature = &module->signature;
  engine->seeds = seeds_read(arena, json_field(engine->about, "seeds", JSON_ARRAY), engine->signature);
}

static Engine *rebuild(Arena *arena, const Engine *engine, Options *recipe) {
  report_log(recipe->reporter, FERRULE_LOG_INFO, "the engine is for another device, so its model is built again");
  Arena *scratch = arena_open();
  recipe->portable = true;
  Engine *rebuilt = engine_build(arena, engine_model(scratch, engine), recipe);
  arena_close(scratch);
  return rebuilt;
}

Engine *engine_load(Arena *arena, Bytes bytes, const Options *options) {
  Engine *engine = parse(arena, bytes);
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
