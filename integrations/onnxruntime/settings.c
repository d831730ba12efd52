// The provider's options. Those that are not its own go to ferrule_options_set.
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <strings.h>

#include "provider.h"

static const char *const shape_options[POINTS] = {"min_shapes", "opt_shapes", "max_shapes"};

static bool is_own(const char *name) {
  for (int point = 0; point < POINTS; ++point)
    if (!strcmp(name, shape_options[point])) return true;
  return !strcmp(name, "engine_cache") || !strcmp(name, "exclude");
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

static bool parse_dims(const char *at, const char *end, Dims *dims) {
  for (dims->rank = 0; dims->rank < MAX_RANK && isdigit((unsigned char)*at); ++at) {
    errno = 0;
    dims->extents[dims->rank++] = strtoll(at, (char **)&at, 10);
    if (errno || at == end || tolower((unsigned char)*at) != 'x') return !errno && at == end;
  }
  return false;
}

// Looks through a list such as "a:1x3,b:4". A name may hold colons.
static OrtStatus *find_shape(const Settings *settings, Point point, const char *input, Dims *found) {
  found->rank = -1;
  for (const char *at = setting(settings, shape_options[point]); at && *at; at += strspn(at, ", ")) {
    const size_t length = strcspn(at, ",");
    const char *colon = memrchr(at, ':', length);
    Dims dims;
    if (!colon || !parse_dims(colon + 1, at + length, &dims))
      return refusal("%s has '%.*s', which is not of the form NAME:1x3x224x224", shape_options[point], (int)length, at);
    if ((size_t)(colon - at) == strlen(input) && !strncmp(at, input, strlen(input))) *found = dims;
    at += length;
  }
  return NULL;
}

OrtStatus *settings_range(const Settings *settings, const char *input, Dims range[POINTS], bool *given) {
  for (int point = 0; point < POINTS; ++point) TRY(find_shape(settings, (Point)point, input, &range[point]));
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
  Dims dims;
  for (int point = 0; point < POINTS; ++point) TRY(find_shape(settings, (Point)point, "", &dims));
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
  if (!setting(settings, "device")) ort->AddKeyValuePair(settings->given, "device", gpu_open() ? "cuda:0" : "cpu");
  return check_settings(settings);
}
