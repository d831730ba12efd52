// A group's engine, from the cache or from a build.
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "group.h"

static void append_file(XXH3_state_t *key, const char *path) {
  FILE *file = path ? fopen(path, "rbe") : NULL;
  if (!file) return;
  char block[4096];
  for (size_t size; (size = fread(block, 1, sizeof block, file));) XXH3_128bits_update(key, block, size);
  fclose(file);
}

// The name covers the release, the model, the options, the calibration cache's content and the ranges. Empty if there
// is no cache.
static OrtStatus *cache_path(const Group *group, bool has_sample, char path[PATH_MAX]) {
  const char *folder = setting(group->settings, "engine_cache");
  *path = 0;
  if (!folder) return NULL;
  XXH3_state_t *key = XXH3_createState();
  if (!key) return refusal("out of host memory");
  XXH3_128bits_reset(key);
  const char *const *names, *const *values;
  size_t count;
  ort->GetKeyValuePairs(group->settings->given, &names, &values, &count);
  for (size_t i = 0; i < count; ++i) {
    if (!strcmp(names[i], "engine_cache")) continue;
    XXH3_128bits_update(key, names[i], strlen(names[i]) + 1);
    XXH3_128bits_update(key, values[i], strlen(values[i]) + 1);
  }
  XXH3_128bits_update(key, &has_sample, sizeof has_sample);
  append_file(key, setting(group->settings, "calibration_cache"));
  XXH3_128bits_update(key, ferrule_version(), strlen(ferrule_version()));
  XXH3_128bits_update(key, &group->model_digest, sizeof group->model_digest);
  for (int i = 0; i < group->input_count; ++i)
    for (const Dims *dims = group->inputs[i].range; dims < group->inputs[i].range + POINTS; ++dims) {
      XXH3_128bits_update(key, &dims->rank, sizeof dims->rank);
      XXH3_128bits_update(key, dims->extents, (size_t)dims->rank * sizeof *dims->extents);
    }
  const XXH128_hash_t digest = XXH3_128bits_digest(key);
  XXH3_freeState(key);
  const int length =
      snprintf(path, PATH_MAX, "%s/%016" PRIx64 "%016" PRIx64 ".engine", folder, digest.high64, digest.low64);
  return length < PATH_MAX ? NULL : refusal("the path of engine_cache is too long");
}

static OrtStatus *describe_build(const Group *group, const ferrule_tensor *sample, ferrule_options *options) {
  TRY(settings_apply(group->settings, options));
  for (const Port *input = group->inputs; input < group->inputs + group->input_count; ++input) {
    const Dims *range = input->range;
    TRY(status_of(ferrule_options_set_shape_range(options, 0, input->name, range->rank, range[MIN].extents,
                                                  range[OPT].extents, range[MAX].extents)));
  }
  return sample ? status_of(ferrule_options_add_sample(options, sample, group->input_count)) : NULL;
}

// The engine knows its outputs' ranks, which ONNX Runtime may not.
static ferrule_status adopt(Group *group, ferrule_engine *engine) {
  for (int i = 0; i < group->output_count; ++i) {
    ferrule_tensor_info info = {.struct_size = sizeof info};
    const ferrule_status status = ferrule_engine_tensor_info(engine, FERRULE_OUTPUT, i, &info);
    if (status) return status;
    group->outputs[i].dims.rank = info.rank;
  }
  return ferrule_context_create(engine, &group->context);
}

// A cache only saves time, so what goes wrong with it is logged.
static bool load(Group *group, const char *path, const ferrule_options *options, const ferrule_tensor *sample) {
  ferrule_engine *engine = NULL;
  if (!*path || access(path, F_OK)) return false;
  bool loaded = !ferrule_engine_load(path, options, &engine) && !adopt(group, engine);
  // An input that decides an axis is built in, perhaps with another value than this process gives it.
  const ferrule_tensor *outputs;
  if (loaded && sample &&
      ferrule_context_run(group->context, sample, group->input_count, &outputs) == FERRULE_INVALID_ARGUMENT) {
    ferrule_context_destroy(group->context);
    group->context = NULL;
    loaded = false;
  }
  ferrule_context_set_run_counter(group->context, 0);
  if (loaded)
    settings_log(group->settings, ORT_LOGGING_LEVEL_INFO, "loaded an engine from the cache");
  else
    settings_log(group->settings, ORT_LOGGING_LEVEL_WARNING, ferrule_last_error());
  ferrule_engine_destroy(engine);
  return loaded;
}

static OrtStatus *build(Group *group, bool has_sample, const ferrule_options *options) {
  char path[PATH_MAX];
  ferrule_engine *engine;
  const ferrule_status built = ferrule_build(group->model, options, &engine);
  group->may_need_sample = built == FERRULE_INVALID_ARGUMENT;
  TRY(status_of(built));
  OrtStatus *status = cache_path(group, has_sample, path); // the build may have written the calibration cache
  if (status) *path = 0;
  if (*path) mkdir(setting(group->settings, "engine_cache"), 0700); // saving reports a failure
  if (*path && ferrule_engine_save(engine, path))
    settings_log(group->settings, ORT_LOGGING_LEVEL_WARNING, ferrule_last_error());
  if (!status) status = status_of(adopt(group, engine));
  ferrule_engine_destroy(engine);
  return status;
}

OrtStatus *group_prepare(Group *group, const ferrule_tensor *sample) {
  char path[PATH_MAX];
  ferrule_options *options;
  ferrule_context_destroy(group->context);
  group->context = NULL;
  TRY(cache_path(group, sample != NULL, path));
  TRY(status_of(ferrule_options_create(&options)));
  OrtStatus *status = describe_build(group, sample, options);
  if (!status && !load(group, path, options, sample)) status = build(group, sample != NULL, options);
  ferrule_options_destroy(options);
  return status;
}
