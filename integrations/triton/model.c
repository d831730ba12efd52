// A model's engines, loaded from an engine file or built from an ONNX file as the configuration's parameters say.
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "backend.h"

static const char *text_of(const json_t *object, const char *key) {
  const char *text = json_string_value(json_object_get(object, key));
  return text ? text : "";
}

static const char *parameter(const Model *model, const char *name) {
  return text_of(json_object_get(json_object_get(model->config, "parameters"), name), "string_value");
}

static bool is_onnx(const Model *model) {
  const char *suffix = strrchr(model->path, '.');
  return suffix && !strcmp(suffix, ".onnx");
}

static void forward_log(void *model, ferrule_log_level level, const char *message) {
  static const int levels[] = {[FERRULE_LOG_WARNING] = TRITON_LOG_WARNING,
                               [FERRULE_LOG_INFO] = TRITON_LOG_INFO,
                               [FERRULE_LOG_VERBOSE] = TRITON_LOG_VERBOSE};
  log_line(model, levels[level], message);
}

static TritonError *set_options(Model *model, int device, ferrule_options *options) {
  const char *name;
  json_t *value;
  json_object_foreach(json_object_get(model->config, "parameters"), name, value) {
    if (!strcmp(name, "device")) return refusal("the device is not a parameter: instance_group chooses it");
    if (!is_shape_option(name))
      TRY(error_of(ferrule_options_set(options, name, text_of(value, "string_value"))));
    else if (!is_onnx(model))
      return refusal("%s is for an ONNX file, and %s has its ranges already", name, model->path);
  }
  char place[32] = "cpu";
  if (device != HOST) snprintf(place, sizeof place, "cuda:%d", device);
  ferrule_options_set_log(options, forward_log, model);
  return error_of(ferrule_options_set(options, "device", place));
}

// From 1 to max_batch_size rows, if the first extent is the only one that varies.
static bool range_of_batches(const Model *model, const ferrule_tensor_info *input, Dims range[POINTS]) {
  const int64_t most = json_integer_value(json_object_get(model->config, "max_batch_size"));
  if (most < 1 || input->rank < 1 || input->rank > MAX_RANK || input->dims[0] >= 0) return false;
  Dims dims = {.rank = input->rank, .extents = {most}};
  for (int axis = 1; axis < input->rank; ++axis) {
    if (input->dims[axis] < 0) return false;
    dims.extents[axis] = input->dims[axis];
  }
  range[MIN] = range[OPT] = range[MAX] = dims;
  range[MIN].extents[0] = 1;
  return true;
}

static TritonError *set_range(ferrule_options *options, const char *input, const Dims range[POINTS]) {
  return error_of(ferrule_options_set_shape_range(options, 0, input, range[MIN].rank, range[MIN].extents,
                                                  range[OPT].extents, range[MAX].extents));
}

static bool config_lists_input(const Model *model, const char *name) {
  const json_t *inputs = json_object_get(model->config, "input");
  for (size_t i = 0; i < json_array_size(inputs); ++i)
    if (!strcmp(text_of(json_array_get(inputs, i), "name"), name)) return true;
  return false;
}

// An input with a default value takes the requests' if the configuration lists it, which having a range brings about.
static TritonError *set_default_ranges(const Model *model, const ferrule_model *onnx, ferrule_side side,
                                       ferrule_options *options) {
  for (int i = 0; i < ferrule_model_tensor_count(onnx, side); ++i) {
    ferrule_tensor_info input = {.struct_size = sizeof input};
    Dims range[POINTS];
    TRY(error_of(ferrule_model_tensor_info(onnx, side, i, &input)));
    if (side == FERRULE_DEFAULTED_INPUT && !config_lists_input(model, input.name)) continue;
    bool fixed = side == FERRULE_DEFAULTED_INPUT && input.rank >= 0;
    for (int axis = 0; axis < input.rank; ++axis) fixed &= input.dims[axis] >= 0;
    if (fixed)
      TRY(error_of(
          ferrule_options_set_shape_range(options, 0, input.name, input.rank, input.dims, input.dims, input.dims)));
    else if (range_of_batches(model, &input, range))
      TRY(set_range(options, input.name, range));
  }
  return NULL;
}

// A build refuses a range for what is not an input.
static TritonError *set_given_ranges(const Model *model, ferrule_options *options) {
  const char *lists[POINTS];
  for (int point = 0; point < POINTS; ++point) lists[point] = parameter(model, shape_options[point]);
  ShapeRanges ranges;
  TritonError *error = shape_ranges_read(&ranges, lists) ? NULL : refusal("%s", ranges.problem);
  for (int i = 0; !error && i < ranges.counts[MIN]; ++i) {
    Dims range[POINTS];
    shape_ranges_find(&ranges, ranges.shapes[MIN][i].name, range);
    error = set_range(options, ranges.shapes[MIN][i].name, range);
  }
  shape_ranges_free(&ranges);
  return error;
}

static TritonError *build(const Model *model, ferrule_options *options, ferrule_engine **engine) {
  ferrule_model *onnx;
  TRY(error_of(ferrule_model_open(model->path, &onnx)));
  TritonError *error = set_default_ranges(model, onnx, FERRULE_INPUT, options);
  if (!error) error = set_default_ranges(model, onnx, FERRULE_DEFAULTED_INPUT, options);
  if (!error) error = set_given_ranges(model, options);
  if (!error) error = error_of(ferrule_build(onnx, options, engine));
  ferrule_model_destroy(onnx);
  return error;
}

static TritonError *make_engine(Model *model, int device, ferrule_engine **engine) {
  ferrule_options *options;
  TRY(error_of(ferrule_options_create(&options)));
  TritonError *error = set_options(model, device, options);
  if (!error)
    error =
        is_onnx(model) ? build(model, options, engine) : error_of(ferrule_engine_load(model->path, options, engine));
  ferrule_options_destroy(options);
  return error;
}

TritonError *model_engine(Model *model, int device, ferrule_engine **engine) {
  if (device < HOST || device >= MOST_GPUS) return refusal("there is no GPU %d", device);
  ferrule_engine **kept = &model->engines[device - HOST];
  pthread_mutex_lock(&model->lock);
  TritonError *error = *kept ? NULL : make_engine(model, device, kept);
  *engine = *kept;
  pthread_mutex_unlock(&model->lock);
  return error;
}

static TritonError *read_config(Model *model) {
  TritonMessage *message;
  const char *json;
  size_t size;
  TRY(TRITONBACKEND_ModelConfig(model->handle, TRITON_CONFIG_VERSION, &message));
  TritonError *error = TRITONSERVER_MessageSerializeToJson(message, &json, &size);
  json_error_t why;
  if (!error) model->config = json_loadb(json, size, 0, &why);
  TRITONSERVER_ErrorDelete(TRITONSERVER_MessageDelete(message));
  return error || model->config ? error : refusal("cannot read the configuration: %s", why.text);
}

static TritonError *find_file(Model *model) {
  const char *folder, *given = text_of(model->config, "default_model_filename");
  if (!strcmp(given, "model.ferrule")) given = ""; // Triton's own guess, for a model that is called NAME.ferrule
  const char *names[] = {*given ? given : "model.engine", "model.onnx"};
  uint64_t version;
  int kind;
  TRY(TRITONBACKEND_ModelRepository(model->handle, &kind, &folder));
  TRY(TRITONBACKEND_ModelVersion(model->handle, &version));
  for (int i = 0; i < 2; ++i) {
    if (snprintf(model->path, PATH_MAX, "%s/%" PRIu64 "/%s", folder, version, names[i]) >= PATH_MAX)
      return refusal("the path of the model's file is too long");
    if (*given || !access(model->path, F_OK)) return NULL;
  }
  return refusal("%s/%" PRIu64 " has neither model.engine nor model.onnx", folder, version);
}

static const char *triton_type_name(ferrule_dtype dtype) {
  static const char *const names[] = {
      [FERRULE_BOOL] = "BOOL",     [FERRULE_UINT8] = "UINT8",  [FERRULE_UINT16] = "UINT16", [FERRULE_UINT32] = "UINT32",
      [FERRULE_UINT64] = "UINT64", [FERRULE_INT8] = "INT8",    [FERRULE_INT16] = "INT16",   [FERRULE_INT32] = "INT32",
      [FERRULE_INT64] = "INT64",   [FERRULE_FLOAT16] = "FP16", [FERRULE_FLOAT32] = "FP32",  [FERRULE_FLOAT64] = "FP64",
      [FERRULE_BFLOAT16] = "BF16"};
  return (size_t)dtype < sizeof names / sizeof *names ? names[dtype] : NULL;
}

static TritonError *read_ports(Model *model, ferrule_side side) {
  const int32_t count = ferrule_engine_tensor_count(model->first, side);
  TRY(allocate((void *)&model->ports[side], (size_t)count, sizeof(Port)));
  model->counts[side] = count;
  for (int i = 0; i < count; ++i) {
    ferrule_tensor_info info = {.struct_size = sizeof info};
    TRY(error_of(ferrule_engine_tensor_info(model->first, side, i, &info)));
    if (info.rank > MAX_RANK) return refusal("'%s' has more than %d axes", info.name, MAX_RANK);
    Port *port = &model->ports[side][i];
    *port = (Port){info.name, info.dtype, triton_type_name(info.dtype), {.rank = info.rank}};
    for (int axis = 0; axis < info.rank; ++axis) port->dims.extents[axis] = info.dims[axis];
  }
  return NULL;
}

// Triton has settled the instance groups by now. The first engine is one that an instance will use.
TritonError *model_open(Model *model) {
  TRY(read_config(model));
  TRY(find_file(model));
  const json_t *group = json_array_get(json_object_get(model->config, "instance_group"), 0);
  const int gpu = (int)json_integer_value(json_array_get(json_object_get(group, "gpus"), 0));
  const int device = strcmp(text_of(group, "kind"), "KIND_GPU") ? HOST : gpu;
  TRY(device_enter(device));
  TritonError *error = model_engine(model, device, &model->first);
  device_leave(device);
  TRY(error);
  TRY(read_ports(model, FERRULE_INPUT));
  return read_ports(model, FERRULE_OUTPUT);
}

int model_find_port(const Model *model, ferrule_side side, const char *name) {
  for (int i = 0; name && i < model->counts[side]; ++i)
    if (!strcmp(model->ports[side][i].name, name)) return i;
  return -1;
}

TritonError *model_range(const Model *model, int32_t profile, const Port *input, Dims range[POINTS]) {
  range[MIN].rank = range[OPT].rank = range[MAX].rank = input->dims.rank;
  return error_of(ferrule_engine_shape_range(model->first, profile, input->name, range[MIN].extents, range[OPT].extents,
                                             range[MAX].extents));
}
