#include "cli/subject.h"

#include <string.h>

#include "cli/files/ledger.h"
#include "cli/terminal.h"
#include "cli/trtexec/formats.h"
#include "cli/trtexec/shape_tensors.h"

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

ferrule_model *model_open(Arena *arena, const Settings *settings, const char *path) {
  ferrule_model *model;
  check_file(ferrule_model_open(path, &model), path);
  arena_defer(arena, destroy_model, model);
  ledger_read_model(settings, model);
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

static bool applies_to_engine(const Settings *settings, const char *option) {
  const bool checks = settings->command & (for_verify | for_refit);
  return !strcmp(option, "device") || !strcmp(option, "cache") || !strcmp(option, "timing_cache") ||
         (checks && (!strcmp(option, "guard") || !strcmp(option, "strict") || !strcmp(option, "input_range") ||
                     !strcmp(option, "input_values")));
}

static void warn_of_unused_flags(const Settings *settings, const char *path) {
  vec_each (option, &settings->options) {
    if (!applies_to_engine(settings, option->name)) warn("%s has no effect: %s is already built", option->flag, path);
  }
  if (settings->samples && !(settings->command & (for_verify | for_refit | for_eval)))
    warn("--samples has no effect: %s is already built", path);
  for (int i = 0; i < settings->shapes.count; i++)
    if (settings->shapes.items[i].role != shape_in_use)
      warn("%s has no effect: %s is already built", settings->shapes.items[i].flag, path);
}

static void load_engine(Subject *subject) {
  // A refit may update its engine in place: the new one has all that the old one had.
  const Settings *settings = subject->settings;
  if (settings->command != for_refit || !path_is_same_file(subject->path, settings->output))
    ledger_read(settings, subject->path);
  double start = seconds_now();
  terminal_begin_work();
  ferrule_status status = ferrule_engine_load(subject->path, subject->options, &subject->engine);
  if (status == FERRULE_OK) arena_defer(subject->arena, destroy_engine, subject->engine);
  terminal_end_work();
  check_file(status, subject->path);
  subject->load_s = seconds_now() - start;
  subject->inputs = engine_tensors(subject->arena, subject->engine, FERRULE_INPUT);
  warn_of_unused_flags(settings, subject->path);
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

Subject *subject_open(Arena *arena, const Settings *settings, const char *path, FileKind kind) {
  Subject *subject = arena_new(arena, Subject, 1);
  *subject = (Subject){arena, settings, path, .options = options_from_settings(arena, settings)};
  bool is_engine = starts_like_engine(path);
  if (kind == model_file && is_engine) refuse("%s is an engine, not an ONNX model", path);
  if (kind == engine_file || (kind == either_file && (is_engine || named_like_engine(path)))) {
    load_engine(subject);
  } else {
    subject->model = model_open(arena, settings, path);
    subject->inputs = model_tensors(arena, subject->model, FERRULE_INPUT);
    subject->defaulted = model_tensors(arena, subject->model, FERRULE_DEFAULTED_INPUT);
  }
  vec_each (shape, &settings->shapes) {
    if (shape->pattern) subject_find_input(subject, shape->pattern);
  }
  const bool is_laid_out = settings->command == for_trtexec && subject->engine;
  if (is_laid_out) trtexec_declare_inputs(subject);
  if (settings->command == for_trtexec) trtexec_take_shape_tensors(subject);
  shapes_check(subject->settings, subject->inputs);
  subject->shapes = shapes_in_use(subject);
  if (is_laid_out) trtexec_lay_out_shapes(subject);
  return subject;
}

static bool engine_has_built_in(Subject *subject, const char *name) {
  if (!subject->built_in) subject->built_in = json_object_get(subject_describe(subject), "defaulted_inputs");
  for_each_json (item, subject->built_in) {
    if (json_is_string(item) && !strcmp(json_string_value(item), name)) return true;
  }
  return false;
}

int subject_find_input(Subject *subject, const char *name) {
  const int index = infos_find(subject->inputs, name), defaulted = infos_find(subject->defaulted, name);
  if (index >= 0) return index;
  if (defaulted >= 0 && !subject->engine) {
    vec_push(subject->arena, &subject->inputs, subject->defaulted.items[defaulted]);
    return subject->inputs.count - 1;
  }
  if (subject->engine && engine_has_built_in(subject, name))
    refuse("input '%s' is given, but the engine of %s has its default value built in. Build the engine with --shape "
           "%s=DIMS to make it an input, or set a new value with ferrule refit --weights",
           name, subject->path, name);
  return -1;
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

// An input with a default value becomes the engine's by having a range. The samples may be all that gives it one.
static void cover_defaulted_inputs(Subject *subject) {
  for (int i = ferrule_model_tensor_count(subject->model, FERRULE_INPUT); i < subject->inputs.count; i++) {
    const ferrule_tensor_info *info = &subject->inputs.items[i];
    bool fixed = info->rank >= 0;
    for (int axis = 0; axis < info->rank; axis++) fixed &= info->dims[axis] >= 0;
    if (fixed)
      spans_cover(subject->arena, &subject->spans,
                  &(ferrule_tensor){.name = info->name, .rank = info->rank, .dims = info->dims});
  }
}

static bool profile_takes(const ferrule_engine *engine, int profile, Tensors inputs) {
  vec_each (input, &inputs) {
    int64_t min[MAX_RANK] = {0}, max[MAX_RANK] = {0};
    if (ferrule_engine_shape_range(engine, profile, input->name, min, NULL, max) != FERRULE_OK) return false;
    for (int axis = 0; axis < input->rank && axis < MAX_RANK; axis++)
      if (input->dims[axis] < min[axis] || input->dims[axis] > max[axis]) return false;
  }
  return true;
}

// The first profile that takes these inputs and the shapes of --shape, or -1.
static int fitting_profile(const Subject *subject, Tensors inputs) {
  for (int profile = 0; profile < ferrule_engine_profile_count(subject->engine); profile++)
    if (profile_takes(subject->engine, profile, inputs) && profile_takes(subject->engine, profile, subject->shapes))
      return profile;
  return -1;
}

// A command that runs nothing would otherwise pass over --shape in silence.
static void check_shapes_in_use(const Subject *subject) {
  if (fitting_profile(subject, (Tensors){0}) >= 0) return;
  const char *shapes = "";
  vec_each (shape, &subject->shapes)
    shapes = arena_printf(subject->arena, "%s%s'%s' %s", shapes, *shapes ? ", " : "", shape->name,
                          shape_text(subject->arena, shape->rank, shape->dims));
  refuse("the shape to run (%s) is outside the ranges that the other flags and the model allow", shapes);
}

void subject_build(Subject *subject) {
  if (!subject->model) return;
  subject_cover(subject, subject->shapes);
  cover_defaulted_inputs(subject);
  shapes_set_ranges(subject->settings, subject->inputs, subject->spans, subject->options);
  double start = seconds_now();
  if (shows_progress(subject->settings)) terminal_begin_work();
  ferrule_status status = subject->network ? ferrule_network_build(subject->network, subject->options, &subject->engine)
                                           : ferrule_build(subject->model, subject->options, &subject->engine);
  if (status == FERRULE_OK) arena_defer(subject->arena, destroy_engine, subject->engine);
  subject_check_samples(subject);
  if (!shows_progress(subject->settings)) {
    check(status);
    return;
  }
  terminal_end_work();
  check_file(status, subject->path);
  subject->build_s = seconds_now() - start;
  if (subject->network) trtexec_lay_out_shapes(subject);
  check_shapes_in_use(subject);
}

void subject_refit(Subject *subject, const ferrule_model *model, Tensors weights) {
  terminal_begin_work();
  ferrule_status status =
      ferrule_engine_refit(subject->engine, model, weights.items, weights.count, subject->options, &subject->engine);
  if (status == FERRULE_OK) arena_defer(subject->arena, destroy_engine, subject->engine);
  terminal_end_work();
  subject_check_samples(subject);
  check_file(status, subject->path);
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

// Selecting a profile forgets the shapes that it does not allow, so those of --shape are set again.
static void set_profile(const Subject *subject, ferrule_context *context, int profile) {
  check(ferrule_context_set_profile(context, profile));
  vec_each (shape, &subject->shapes) check(ferrule_context_set_shape(context, shape->name, shape->rank, shape->dims));
}

void subject_choose_profile(const Subject *subject, ferrule_context *context, Tensors inputs) {
  if (subject->settings->profile_in_use >= 0 || ferrule_engine_profile_count(subject->engine) == 1) return;
  const int profile = fitting_profile(subject, inputs);
  if (profile >= 0) set_profile(subject, context, profile);
}

ferrule_context *subject_context(const Subject *subject) {
  ferrule_context *context;
  check(ferrule_context_create(subject->engine, &context));
  arena_defer(subject->arena, destroy_context, context);
  int profile = subject->settings->profile_in_use;
  if (profile < 0) profile = fitting_profile(subject, (Tensors){0});
  set_profile(subject, context, profile < 0 ? 0 : profile);
  return context;
}

const ferrule_tensor *subject_seed_inputs(const Subject *subject, ferrule_context *context, Tensors given) {
  subject_choose_profile(subject, context, given);
  vec_each (input, &given) check(ferrule_context_set_shape(context, input->name, input->rank, input->dims));
  const ferrule_tensor *seeded;
  check(ferrule_context_seed_inputs(context, &seeded));
  return seeded;
}

Tensors subject_run(const Subject *subject, ferrule_context *context, Tensors inputs) {
  subject_choose_profile(subject, context, inputs);
  const ferrule_tensor *outputs;
  check(ferrule_context_run(context, inputs.items, inputs.count, &outputs));
  return (Tensors){.items = (ferrule_tensor *)outputs,
                   .count = ferrule_engine_tensor_count(subject->engine, FERRULE_OUTPUT)};
}
