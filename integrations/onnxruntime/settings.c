// The provider's options. Those that are not its own go to ferrule_options_set.
#include <stdio.h>
#include <strings.h>

#include "provider.h"

static bool is_own(const char *name) {
  return is_shape_option(name) || !strcmp(name, "engine_cache") || !strcmp(name, "exclude");
}

const char *setting(const Settings *settings, const char *name) { return ort->GetKeyValue(settings->given, name); }

bool settings_exclude(const Settings *settings, const char *op_type) {
  for (const char *at = setting(settings, "exclude"); at && *at; at += strspn(at, ", ")) {
    const size_t length = strcspn(at, ", ");
    if (length == strlen(op_type) && !strncmp(at, op_type, length)) return true;
    at += length;
  }
  return false;
}

OrtStatus *settings_range(const Settings *settings, const char *input, Dims range[POINTS], bool *given) {
  for (int point = 0; point < POINTS; ++point)
    range[point] = shape_list_find(setting(settings, shape_options[point]), input);
  if (range[MIN].rank != range[OPT].rank || range[OPT].rank != range[MAX].rank)
    return refusal("input '%s' needs a shape of one rank in each of min_shapes, opt_shapes and max_shapes", input);
  *given = range[MIN].rank >= 0;
  return NULL;
}

void settings_log(const Settings *settings, OrtLoggingLevel level, const char *message) {
  ort->ReleaseStatus(ort->Logger_LogMessage(settings->logger, level, message, "ferrule", 0, ""));
}

static void forward_log(void *settings, ferrule_log_level level, const char *message) {
  static const OrtLoggingLevel levels[] = {[FERRULE_LOG_WARNING] = ORT_LOGGING_LEVEL_WARNING,
                                           [FERRULE_LOG_INFO] = ORT_LOGGING_LEVEL_INFO,
                                           [FERRULE_LOG_VERBOSE] = ORT_LOGGING_LEVEL_VERBOSE};
  settings_log(settings, levels[level], message);
}

OrtStatus *settings_apply(const Settings *settings, ferrule_options *options) {
  const char *const *names, *const *values;
  size_t count;
  ort->GetKeyValuePairs(settings->given, &names, &values, &count);
  for (size_t i = 0; i < count; ++i)
    if (!is_own(names[i])) TRY(status_of(ferrule_options_set(options, names[i], values[i])));
  ferrule_options_set_log(options, forward_log, (void *)settings);
  return NULL;
}

static OrtStatus *check_settings(const Settings *settings) {
  for (int point = 0; point < POINTS; ++point) {
    const char *list = setting(settings, shape_options[point]);
    for (NamedShape entry; shape_list_next(&list, &entry);)
      if (entry.dims.rank < 0)
        return refusal("%s has '%.*s', which is not of the form NAME:1x3x224x224", shape_options[point], entry.length,
                       entry.text);
  }
  ferrule_options *options;
  TRY(status_of(ferrule_options_create(&options)));
  OrtStatus *status = settings_apply(settings, options);
  ferrule_options_destroy(options);
  return status;
}

OrtStatus *settings_read(Settings *settings, const OrtSessionOptions *options, const char *provider) {
  char prefix[64];
  const size_t length = (size_t)snprintf(prefix, sizeof prefix, "ep.%s.", provider);
  OrtKeyValuePairs *all;
  ort->CreateKeyValuePairs(&settings->given);
  TRY(ort->GetSessionOptionsConfigEntries(options, &all));
  const char *const *names, *const *values;
  size_t count;
  ort->GetKeyValuePairs(all, &names, &values, &count);
  for (size_t i = 0; i < count; ++i)
    if (!strncasecmp(names[i], prefix, length)) ort->AddKeyValuePair(settings->given, names[i] + length, values[i]);
  ort->ReleaseKeyValuePairs(all);
  if (settings->on_device && setting(settings, "device")) return refusal("%s always uses GPU 0", provider);
  if (!setting(settings, "device")) ort->AddKeyValuePair(settings->given, "device", driver_open() ? "cuda:0" : "cpu");
  return check_settings(settings);
}
