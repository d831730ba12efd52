// The model or engine that a command works on. Its handles belong to its arena.
#pragma once

#include "cli/json.h"
#include "cli/shapes.h"
#include "ferrule_network.h"

typedef struct Subject {
  Arena *arena;
  const Settings *settings;
  const char *path;
  ferrule_options *options;
  ferrule_model *model;   // NULL if the file is an engine
  ferrule_engine *engine; // NULL until a model is built
  TensorInfos inputs;     // the model's if there is one, else the engine's
  TensorInfos defaulted;  // the model's inputs that have a default value
  const json_t *built_in; // the names of those that the engine does not take; NULL until they are needed
  Tensors shapes;         // those of --shape, without data
  Spans spans;            // shapes that the engine must take
  Error *sample_problem;  // why a sample could not be read during the build; NULL if none are read then
  double build_s, load_s;
  Tensors shape_tensors;    // the values that trtexec's --shapes gives
  ferrule_network *network; // the model with the changes that trtexec's formats need; usually NULL
} Subject;

typedef enum FileKind { model_file, engine_file, either_file } FileKind;

Subject *subject_open(Arena *arena, const Settings *settings, const char *path, FileKind kind);

// The input's index, or -1. One that has a default value joins the inputs, or is refused if the engine is already
// built.
int subject_find_input(Subject *subject, const char *name);

// Has a build take these inputs' shapes, and check itself on their values.
void subject_cover(Subject *subject, Tensors inputs);
void subject_add_sample(Subject *subject, Tensors inputs);

// Refuses with the reason, if the library asked for a sample that could not be read.
void subject_check_samples(const Subject *subject);

// Builds the engine, unless the file is one.
void subject_build(Subject *subject);
// Replaces the engine by one with these weights, and the rest from `model`, which may be NULL.
void subject_refit(Subject *subject, const ferrule_model *model, Tensors weights);
void subject_save(const Subject *subject, const char *path);

// What ferrule_engine_describe says.
json_t *subject_describe(const Subject *subject);

// A context with the profile and the shapes that the flags ask for.
ferrule_context *subject_context(const Subject *subject);

// Selects the first profile that takes these inputs, unless the flags name one.
void subject_choose_profile(const Subject *subject, ferrule_context *context, Tensors inputs);

// Gives the context the shapes of the inputs at hand, and returns seeded values for all of the engine's.
const ferrule_tensor *subject_seed_inputs(const Subject *subject, ferrule_context *context, Tensors given);

// The outputs are valid until the context's next run.
Tensors subject_run(const Subject *subject, ferrule_context *context, Tensors inputs);

// Ferrule's options as the flags set them. Refuses a bad value as bad usage.
ferrule_options *options_from_settings(Arena *arena, const Settings *settings);

ferrule_model *model_open(Arena *arena, const Settings *settings, const char *path);
TensorInfos model_tensors(Arena *arena, const ferrule_model *model, ferrule_side side);
TensorInfos engine_tensors(Arena *arena, const ferrule_engine *engine, ferrule_side side);
