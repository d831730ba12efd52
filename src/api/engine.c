// An engine's life: building, loading, saving and sharing it.
#include "api/api.h"

typedef struct Making {
  const ferrule_model *model;
  const char *path;
  Bytes bytes;
  const ferrule_options *options;
  ferrule_engine **engine;
} Making;

static void *public_extents(Arena *arena, const Port *ports, int count) {
  int64_t(*extents)[MAX_RANK] = arena_alloc(arena, (size_t)count, sizeof *extents);
  for (int i = 0; i < count; ++i)
    for (int axis = 0; axis < ports[i].shape.rank; ++axis)
      extents[i][axis] = size_is_constant(ports[i].shape.dims[axis]) ? ports[i].shape.dims[axis].constant : -1;
  return extents;
}

static ferrule_engine *hand_over(Arena *arena, const Engine *made, int ordinal) {
  const Signature *signature = made->signature;
  ferrule_engine *engine = arena_new(arena, ferrule_engine, 1);
  *engine = (ferrule_engine){
      .arena = arena, .engine = made, .ordinal = ordinal, .owners = 1, .lock = PTHREAD_MUTEX_INITIALIZER};
  engine->extents[FERRULE_INPUT] = public_extents(arena, signature->inputs.items, signature->inputs.count);
  engine->extents[FERRULE_OUTPUT] = public_extents(arena, signature->outputs.items, signature->outputs.count);
  arena_keep(arena);
  return engine;
}

// Refuses options by which a build would overwrite its own model, or one of its results with another.
static void check_written_files(const ferrule_model *model, const Options *options) {
  const struct {
    const char *option, *path;
  } written[] = {{"export_quantised", options->quant.export_path},
                 {"calibration_cache", options->quant.cache},
                 {"timing_cache", options->timing_cache}};
  for (int i = 0; i < COUNT_OF(written); ++i) {
    if (!written[i].path) continue;
    for (int file = 0; ferrule_model_file(model, file); ++file)
      if (path_is_same_file(written[i].path, ferrule_model_file(model, file)))
        fail(FERRULE_INVALID_ARGUMENT, "%s: %s is a file of the model", written[i].option, written[i].path);
    for (int j = 0; j < i; ++j)
      if (written[j].path && path_is_same_file(written[i].path, written[j].path))
        fail(FERRULE_INVALID_ARGUMENT, "%s and %s are both %s", written[j].option, written[i].option, written[i].path);
  }
}

ferrule_engine *api_build(Model model, const ferrule_model *files, const Options *options) {
  check_written_files(files, options);
  Arena *arena = arena_open();
  return hand_over(arena, engine_build(arena, model, options), options->ordinal);
}

static void build(void *argument) {
  const Making *call = argument;
  api_require(call->model, "model");
  api_require(call->engine, "engine");
  Arena *scratch = arena_open();
  *call->engine = api_build(api_model(call->model), call->model, api_options(scratch, call->options));
  arena_close(scratch);
}

ferrule_status ferrule_build(const ferrule_model *model, const ferrule_options *options, ferrule_engine **engine) {
  return api_call(build, &(Making){.model = model, .options = options, .engine = engine});
}

static void load(void *argument) {
  const Making *call = argument;
  api_require(call->engine, "engine");
  if (!call->path) api_require(call->bytes.data, call->bytes.size ? "bytes" : "path or bytes");
  Arena *arena = arena_open(), *scratch = arena_open();
  Bytes bytes = call->path ? file_map(scratch, call->path) : call->bytes;
  bytes.data = arena_copy(arena, bytes.data, bytes.size);
  arena_close(scratch);

  const Options *options = api_options(arena, call->options);
  Cleanup note;
  if (call->path) note_push(&note, call->path);
  const Engine *engine = engine_load(arena, bytes, options);
  if (call->path) cleanup_pop(&note);
  *call->engine = hand_over(arena, engine, options->ordinal);
}

ferrule_status ferrule_engine_load(const char *path, const ferrule_options *options, ferrule_engine **engine) {
  return api_call(load, &(Making){.path = path, .options = options, .engine = engine});
}

ferrule_status ferrule_engine_deserialize(const void *bytes, size_t size, const ferrule_options *options,
                                          ferrule_engine **engine) {
  return api_call(load, &(Making){.bytes = {bytes, size}, .options = options, .engine = engine});
}

typedef struct Refitting {
  const ferrule_engine *engine;
  const ferrule_model *model;
  const ferrule_tensor *weights;
  int32_t count;
  const ferrule_options *options;
  ferrule_engine **refitted;
} Refitting;

static void refit(void *argument) {
  const Refitting *call = argument;
  api_require(call->engine, "engine");
  api_require((void *)call->refitted, "refitted");
  if (call->count < 0) fail(FERRULE_INVALID_ARGUMENT, "the number of weights is negative");
  if (call->count) api_require(call->weights, "weights");
  Arena *arena = arena_open(), *scratch = arena_open();
  TensorSet weights = {arena_new(scratch, NamedTensor, call->count), 0};
  for (int i = 0; i < call->count; ++i) {
    const NamedTensor weight = {call->weights[i].name, tensor_from_public(&call->weights[i])};
    if (tensor_set_find(weights, weight.name))
      fail(FERRULE_INVALID_ARGUMENT, "weight '%s' is given twice", weight.name);
    weights.items[weights.count++] = weight;
  }
  Options *options = options_derive(scratch, api_options(scratch, call->options));
  if (options->ordinal < 0) options->ordinal = call->engine->ordinal;
  const int ordinal = options->ordinal;
  const Model model = call->model ? api_model(call->model) : (Model){0};
  const Engine *made = engine_refit(arena, call->engine->engine, call->model ? &model : NULL, weights, options);
  arena_close(scratch);
  *call->refitted = hand_over(arena, made, ordinal);
}

ferrule_status ferrule_engine_refit(const ferrule_engine *engine, const ferrule_model *model,
                                    const ferrule_tensor *weights, int32_t count, const ferrule_options *options,
                                    ferrule_engine **refitted) {
  return api_call(refit, &(Refitting){engine, model, weights, count, options, refitted});
}

typedef struct Saving {
  const ferrule_engine *engine;
  const char *path;
  void **bytes;
  size_t *size;
} Saving;

static void save(void *argument) {
  const Saving *call = argument;
  api_require(call->engine, "engine");
  api_require(call->path, "path");
  Arena *scratch = arena_open();
  const Pieces pieces = engine_write(scratch, call->engine->engine);
  file_replace(call->path, pieces.items, pieces.count, true);
  arena_close(scratch);
}

ferrule_status ferrule_engine_save(const ferrule_engine *engine, const char *path) {
  return api_call(save, &(Saving){.engine = engine, .path = path});
}

static void serialize(void *argument) {
  const Saving *call = argument;
  api_require(call->engine, "engine");
  api_require((void *)call->bytes, "bytes");
  api_require(call->size, "size");
  Arena *scratch = arena_open();
  const Pieces pieces = engine_write(scratch, call->engine->engine);
  *call->bytes = heap_alloc(pieces_size(&pieces));
  *call->size = pieces_size(&pieces);
  pieces_copy(&pieces, *call->bytes);
  arena_close(scratch);
}

ferrule_status ferrule_engine_serialize(const ferrule_engine *engine, void **bytes, size_t *size) {
  return api_call(serialize, &(Saving){.engine = engine, .bytes = bytes, .size = size});
}

void ferrule_engine_destroy(ferrule_engine *engine) {
  if (!engine || atomic_fetch_sub(&engine->owners, 1) > 1) return;
  for (Loaded *loaded = engine->loaded, *next; loaded; loaded = next) {
    next = loaded->next;
    arena_free(loaded->arena);
  }
  pthread_mutex_destroy(&engine->lock);
  arena_free(engine->arena);
}

static void unlock(void *lock) { pthread_mutex_unlock(lock); }

Program *api_engine_program(ferrule_engine *engine, CudaContext cuda) {
  Cleanup locked;
  pthread_mutex_lock(&engine->lock);
  cleanup_push(&locked, unlock, &engine->lock);
  Loaded *loaded = engine->loaded;
  while (loaded && loaded->cuda != cuda) loaded = loaded->next;
  if (!loaded) {
    Arena *arena = arena_open();
    loaded = arena_new(arena, Loaded, 1);
    *loaded = (Loaded){engine->loaded, arena, cuda, program_load(arena, engine->engine->plan)};
    arena_keep(arena);
    engine->loaded = loaded;
  }
  cleanup_run(&locked);
  return loaded->program;
}
