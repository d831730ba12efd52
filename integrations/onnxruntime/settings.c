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

static OrtStatus *find_name(const OrtValueInfo **values, size_t count, const char *wanted, bool *found) {
  for (size_t i = 0; i < count && !*found; ++i) {
    const char *name = "";
    if (values[i]) TRY(ort->GetValueInfoName(values[i], &name));
    *found = !strcmp(name, wanted);
  }
  return NULL;
}

static OrtStatus *find_in_node(const OrtNode *node, const char *wanted, bool *found) {
  LIST(OrtValueInfo, inputs, node, Node_GetNumInputs, Node_GetInputs);
  return find_name(inputs, inputs_count, wanted, found);
}

OrtStatus *settings_check_ranges(const Settings *settings, const OrtGraph *graph) {
  LIST(OrtValueInfo, inputs, graph, Graph_GetNumInputs, Graph_GetInputs);
  LIST(OrtNode, nodes, graph, Graph_GetNumNodes, Graph_GetNodes);
  for (int i = 0; i < settings->ranges.counts[MIN]; ++i) {
    const char *name = settings->ranges.shapes[MIN][i].name;
    bool found = false;
    TRY(find_name(inputs, inputs_count, name, &found));
    for (size_t n = 0; n < nodes_count && !found; ++n) TRY(find_in_node(nodes[n], name, &found));
    if (!found) return refusal("min_shapes names '%s', which the model lacks", name);
  }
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

static OrtStatus *check_settings(Settings *settings) {
  const char *lists[POINTS];
  for (int point = 0; point < POINTS; ++point) lists[point] = setting(settings, shape_options[point]);
  if (!shape_ranges_read(&settings->ranges, lists)) return refusal("%s", settings->ranges.problem);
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
  if (!setting(settings, "device"))
    ort->AddKeyValuePair(settings->given, "device", ferrule_device_count() ? "cuda:0" : "cpu");
  return check_settings(settings);
}
