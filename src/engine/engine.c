// An engine's file has a plan, a model or both, and a description in JSON.
#include "engine/engine.h"

#include "runtime/device.h"

static const char *const sections[] = {"about", "model", "tuning"};

static EngineFile sections_of(Arena *arena, const Engine *engine) {
  EngineFile file = {.arena = arena};
  engine_file_add(&file, "about", true, engine->about_text);
  if (engine->plan) plan_to_sections(engine->plan, &file);
  if (engine->record.data) engine_file_add(&file, "tuning", false, engine->record);
  if (engine->bundle.data) engine_file_add(&file, "model", !engine->plan, engine->bundle);
  return file;
}

Pieces engine_write(Arena *arena, const Engine *engine) {
  if (engine->file.data) {
    Pieces whole = {0};
    vec_push(arena, &whole, engine->file);
    return whole;
  }
  EngineFile file = engine->parts.arena ? engine->parts : sections_of(arena, engine);
  file.arena = arena;
  return engine_file_write(&file);
}

static Engine *engine_of_sections(EngineFile file) {
  Arena *arena = file.arena;
  Engine *engine = arena_new(arena, Engine, 1);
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

Engine *engine_parse(Arena *arena, Bytes bytes) {
  Engine *engine = engine_of_sections(engine_file_read(arena, bytes, sections, COUNT_OF(sections)));
  engine->file = bytes;
  return engine;
}

Engine *engine_copy(Arena *arena, const Engine *draft) {
  Arena *scratch = arena_open();
  const EngineFile drafted = sections_of(scratch, draft);
  EngineFile kept = {.arena = arena};
  vec_each (section, &drafted.sections) {
    Section own = {.name = arena_string(arena, section->name), .required = section->required};
    vec_each (piece, &section->content) {
      vec_push(arena, &own.content,
               (Bytes){arena_take(arena, draft->plan->arena, piece->data, piece->size), piece->size});
      file_release_pages(*piece);
    }
    vec_push(arena, &kept.sections, own);
  }
  arena_close(scratch);
  Engine *engine = engine_of_sections(kept);
  engine->parts = kept;
  return engine;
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
