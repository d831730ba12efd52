#include "cli/subject.h"

#include <string.h>

#include "cli/terminal.h"

static void destroy_options(void *options) { ferrule_options_destroy(options); }
static void destroy_model(void *model) { ferrule_model_destroy(model); }
static void destroy_engine(void *engine) { ferrule_engine_destroy(engine); }
static void destroy_context(void *context) { ferrule_context_destroy(context); }

// `test` builds on several threads, and has a line for each case in place of progress.
static bool shows_progress(const Settings *settings) { return settings->command != for_test; }

ferrule_options *options_from_settings(Arena *arena, const Settings *settings) {
  ferrule_options *options;
  check(ferrule_options_create(&options));
  arena_defer(arena, destroy_options, options);
  if (settings->command == for_test) check(ferrule_options_set(options, "precision", "fp32"));
  if (settings->command == for_verify) check(ferrule_options_set(options, "guard", "full"));
  for (int i = 0; i < settings->options.count; i++) {
    const LibraryOption *option = &settings->options.items[i];
    ferrule_status status = ferrule_options_set(options, option->name, option->value);
    if (status == FERRULE_INVALID_ARGUMENT) refuse_usage("%s: %s", option->flag, ferrule_last_error());
    if (status != FERRULE_OK) fail(status, "%s: %s", option->flag, ferrule_last_error());
  }
  ferrule_options_set_log(options, terminal_log, NULL);
  if (shows_progress(settings)) ferrule_options_set_progress(options, terminal_progress, NULL);
  return options;
}

ferrule_model *model_open(Arena *arena, const char *path) {
  ferrule_model *model;
  check_file(ferrule_model_open(path, &model), path);
  arena_defer(arena, destroy_model, model);
  return model;
}

TensorInfos model_tensors(Arena *arena, const ferrule_model *model, ferrule_side side) {
  TensorInfos infos = {0};
  for (int i = 0; i < ferrule_model_tensor_count(model, side); i++) {
    vec_push(arena, &infos, (ferrule_tensor_info){.struct_size = sizeof(ferrule_tensor_info)});
    check(ferrule_model_tensor_info(model, side, i, &infos.items[i]));
  }
  return infos;
}

TensorInfos engine_tensors(Arena *arena, const ferrule_engine *engine, ferrule_side side) {
  TensorInfos infos = {0};
  for (int i = 0; i < ferrule_engine_tensor_count(engine, side); i++) {
    vec_push(arena, &infos, (ferrule_tensor_info){.struct_size = sizeof(ferrule_tensor_info)});
    check(ferrule_engine_tensor_info(engine, side, i, &infos.items[i]));
  }
  return infos;
}

static bool starts_like_engine(const char *path) {
  char start[8] = {0};
  FILE *file = fopen(path, "rb");
  if (!file) return false;
  size_t size = fread(start, 1, sizeof start, file);
  fclose(file);
  // The library explains a TensorRT plan when it is asked to load one.
  bool plan = !memcmp(start, "ftrt", 4) || !memcmp(start, "ptrt", 4);
  return size == sizeof start && (plan || !memcmp(start, "\211FERRULE", sizeof start));
}

static bool named_like_engine(const char *path) {
  return path_has_extension(path, ".engine") || path_has_extension(path, ".plan") || path_has_extension(path, ".trt");
}

static void warn_of_unused_flags(const Settings *settings, const char *path) {
  static const char *const for_builds[] = {"arch", "precision", "pin", "portable", "tier", "level"};
  for (int i = 0; i < settings->options.count; i++)
    for (int j = 0; j < COUNT_OF(for_builds); j++)
      if (!strcmp(settings->options.items[i].name, for_builds[j]))
        warn("%s has no effect: %s is already built", settings->options.items[i].flag, path);
  for (int i = 0; i < settings->shapes.count; i++)
    if (settings->shapes.items[i].role != shape_in_use)
      warn("%s has no effect: %s is already built", settings->shapes.items[i].flag, path);
}

static void load_engine(Subject *subject) {
  double start = seconds_now();
  terminal_begin_work();
  ferrule_status status = ferrule_engine_load(subject->path, subject->options, &subject->engine);
  if (status == FERRULE_OK) arena_defer(subject->arena, destroy_engine, subject->engine);
  terminal_end_work();
  check_file(status, subject->path);
  subject->load_s = seconds_now() - start;
  subject->inputs = engine_tensors(subject->arena, subject->engine, FERRULE_INPUT);
  warn_of_unused_flags(subject->settings, subject->path);
}

Subject *subject_open(Arena *arena, const Settings *settings, const char *path, FileKind kind) {
  Subject *subject = arena_new(arena, Subject, 1);
  *subject = (Subject){arena, settings, path, .options = options_from_settings(arena, settings)};
  bool is_engine = starts_like_engine(path);
  if (kind == model_file && is_engine) refuse("%s is an engine, not an ONNX model", path);
  if (kind == engine_file || (kind == either_file && (is_engine || named_like_engine(path)))) {
    load_engine(subject);
  } else {
    subject->model = model_open(arena, path);
    subject->inputs = model_tensors(arena, subject->model, FERRULE_INPUT);
  }
  shapes_check(settings, subject->inputs);
  return subject;
}

void subject_cover(Subject *subject, Tensors inputs) {
  for (int i = 0; i < inputs.count; i++) spans_cover(subject->arena, &subject->spans, &inputs.items[i]);
}

void subject_add_sample(Subject *subject, Tensors inputs) {
  if (inputs.count) check(ferrule_options_add_sample(subject->options, inputs.items, inputs.count));
}

void subject_check_samples(const Subject *subject) {
  const Error *problem = subject->sample_problem;
  if (problem && problem->status != FERRULE_OK) fail(problem->status, "%s", problem->message);
}

// The shapes that --shape gives, as tensors without data.
static Tensors shapes_in_use(const Subject *subject) {
  Tensors tensors = {0};
  for (int input = 0; input < subject->inputs.count; input++) {
    const ShapeFlag *shape = shapes_find(subject->settings, subject->inputs, input, shape_in_use, 0);
    if (shape)
      vec_push(subject->arena, &tensors,
               (ferrule_tensor){.name = subject->inputs.items[input].name, .rank = shape->rank, .dims = shape->dims});
  }
  return tensors;
}

void subject_build(Subject *subject) {
  if (!subject->model) return;
  subject_cover(subject, shapes_in_use(subject));
  shapes_set_ranges(subject->settings, subject->inputs, subject->spans, subject->options);
  double start = seconds_now();
  if (shows_progress(subject->settings)) terminal_begin_work();
  ferrule_status status = ferrule_build(subject->model, subject->options, &subject->engine);
  if (status == FERRULE_OK) arena_defer(subject->arena, destroy_engine, subject->engine);
  subject_check_samples(subject);
  if (!shows_progress(subject->settings)) {
    check(status);
    return;
  }
  terminal_end_work();
  check_file(status, subject->path);
  subject->build_s = seconds_now() - start;
}

void subject_save(const Subject *subject, const char *path) {
  terminal_begin_work();
  ferrule_status status = ferrule_engine_save(subject->engine, path);
  terminal_end_work();
  check_file(status, path);
}

json_t *subject_describe(const Subject *subject) {
  char *text;
  check(ferrule_engine_describe(subject->engine, &text));
  return json_from_library(subject->arena, text);
}

static bool profile_takes(const ferrule_engine *engine, int profile, const ferrule_tensor *input) {
  int64_t min[MAX_RANK] = {0}, max[MAX_RANK] = {0};
  if (ferrule_engine_shape_range(engine, profile, input->name, min, NULL, max) != FERRULE_OK) return false;
  for (int axis = 0; axis < input->rank && axis < MAX_RANK; axis++)
    if (input->dims[axis] < min[axis] || input->dims[axis] > max[axis]) return false;
  return true;
}

void subject_choose_profile(const Subject *subject, ferrule_context *context, Tensors inputs) {
  int count = ferrule_engine_profile_count(subject->engine);
  if (subject->settings->profile_in_use >= 0 || count == 1 || !inputs.count) return;
  for (int profile = 0; profile < count; profile++) {
    int taken = 0;
    while (taken < inputs.count && profile_takes(subject->engine, profile, &inputs.items[taken])) taken++;
    if (taken < inputs.count) continue;
    check(ferrule_context_set_profile(context, profile));
    return;
  }
}

ferrule_context *subject_context(const Subject *subject) {
  ferrule_context *context;
  check(ferrule_context_create(subject->engine, &context));
  arena_defer(subject->arena, destroy_context, context);
  int profile = subject->settings->profile_in_use;
  if (profile >= 0) check(ferrule_context_set_profile(context, profile));
  Tensors shapes = shapes_in_use(subject);
  subject_choose_profile(subject, context, shapes);
  for (int i = 0; i < shapes.count; i++)
    check(ferrule_context_set_shape(context, shapes.items[i].name, shapes.items[i].rank, shapes.items[i].dims));
  return context;
}

Tensors subject_run(const Subject *subject, ferrule_context *context, Tensors inputs) {
  subject_choose_profile(subject, context, inputs);
  const ferrule_tensor *outputs;
  check(ferrule_context_run(context, inputs.items, inputs.count, &outputs));
  return (Tensors){.items = (ferrule_tensor *)outputs,
                   .count = ferrule_engine_tensor_count(subject->engine, FERRULE_OUTPUT)};
}
