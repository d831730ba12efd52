#include "cli/commands/test_case.h"

#include <math.h>
#include <string.h>

#include "cli/commands/compare.h"
#include "cli/files/feed.h"
#include "cli/files/ledger.h"

static const Tolerance default_tolerance = {1e-3, 1e-4};

// What ONNX's own runner allows a bfloat16: two steps.
static const double bfloat16_tolerance = 1.0 / 64;

typedef struct DataSet {
  const char *name;
  Tensors inputs, outputs;
} DataSet;
typedef Vec(DataSet) DataSets;

static Tensors read_values(Arena *arena, const char *folder, const char *side, TensorInfos infos) {
  Tensors tensors = {0};
  for (int i = 0; i < infos.count; i++)
    read_onnx_value(arena, arena_printf(arena, "%s/%s_%d.pb", folder, side, i), &infos.items[i], &tensors);
  return tensors;
}

static DataSets read_data_sets(const Subject *subject, const char *folder) {
  Arena *arena = subject->arena;
  TensorInfos outputs = model_tensors(arena, subject->model, FERRULE_OUTPUT);
  Texts entries = folder_list(arena, folder);
  DataSets sets = {0};
  for (int i = 0; i < entries.count; i++) {
    const char *path = entries.items[i], *name = path_name(arena, path);
    if (strncmp(name, "test_data_set", strlen("test_data_set")) != 0 || !is_folder(path)) continue;
    ledger_read(subject->settings, path);
    refuse_surplus_file(arena, subject, path);
    Tensors inputs = read_values(arena, path, "input", subject->inputs);
    vec_push(arena, &sets, (DataSet){name, inputs, read_values(arena, path, "output", outputs)});
  }
  if (!sets.count) refuse("%s has no test_data_set_0", folder);
  return sets;
}

static Tolerance read_tolerance(Arena *arena, const Settings *settings, const char *folder) {
  Tolerance tolerance = default_tolerance;
  const char *path = arena_printf(arena, "%s/data.json", folder);
  const json_t *own = file_exists(path) ? json_from_file(arena, path) : NULL;
  if (json_object_get(own, "rtol")) tolerance.relative = number_of(own, "rtol");
  if (json_object_get(own, "atol")) tolerance.absolute = number_of(own, "atol");
  if (settings->rtol >= 0) tolerance.relative = settings->rtol;
  if (settings->atol >= 0) tolerance.absolute = settings->atol;
  return tolerance;
}

// The tensor NAME + `suffix` of the ONNX value that `part` is a part of, or NULL.
static const ferrule_tensor *companion(Arena *arena, Tensors tensors, const char *part, const char *suffix) {
  const ferrule_tensor *found = tensors_find(tensors, arena_printf(arena, "%s%s", part, suffix));
  if (found || !path_has_extension(part, ".shapes")) return found;
  return tensors_find(tensors, arena_printf(arena, "%.*s%s", (int)(strlen(part) - strlen(".shapes")), part, suffix));
}

// An absent optional has no content, and an empty sequence has no type or rank, so a file cannot state them.
static bool is_vacant(Arena *arena, Tensors tensors, const char *name) {
  const ferrule_tensor *present = companion(arena, tensors, name, ".present");
  const ferrule_tensor *shapes = companion(arena, tensors, name, ".shapes");
  return (present && tensor_count(present) == 1 && tensor_get(present, 0) == 0) ||
         (shapes && shapes->rank == 2 && shapes->dims[0] == 0);
}

static void check_outputs(Arena *arena, const Settings *settings, const DataSet *set, Tensors actual,
                          Tolerance tolerance) {
  for (int i = 0; i < set->outputs.count; i++) {
    const ferrule_tensor *expected = &set->outputs.items[i], *output = tensors_find(actual, expected->name);
    if (is_vacant(arena, set->outputs, expected->name) && is_vacant(arena, actual, expected->name)) continue;
    Tolerance allowed = tolerance;
    if (expected->dtype == FERRULE_BFLOAT16 && settings->rtol < 0)
      allowed.relative = fmax(allowed.relative, bfloat16_tolerance);
    const char *difference = output ? compare_tensors(arena, output, expected, allowed)
                                    : arena_printf(arena, "there is no output '%s'", expected->name);
    if (difference) fail(FERRULE_CHECK_FAILED, "%s: %s", set->name, difference);
  }
}

void test_case_run(Arena *arena, const Settings *settings, const char *folder) {
  Subject *subject = subject_open(arena, settings, arena_printf(arena, "%s/model.onnx", folder), model_file);
  Tolerance tolerance = read_tolerance(arena, settings, folder);
  DataSets sets = read_data_sets(subject, folder);
  for (int i = 0; i < sets.count; i++) subject_cover(subject, sets.items[i].inputs);
  subject_add_sample(subject, sets.items[0].inputs);
  subject_build(subject);
  ferrule_context *context = subject_context(subject);
  for (int i = 0; i < sets.count; i++)
    check_outputs(arena, settings, &sets.items[i], subject_run(subject, context, sets.items[i].inputs), tolerance);
}
