// Completes a model's configuration from its engine, and refuses one that contradicts it.
#include <inttypes.h>
#include <stdio.h>

#include "backend.h"

static const char *const sides[] = {[FERRULE_INPUT] = "input", [FERRULE_OUTPUT] = "output"};

static const char *name_of(const json_t *tensor) { return json_string_value(json_object_get(tensor, "name")); }

// The extents that the engine sees, after those of the batch. NULL if they are not given.
static const json_t *extents_of(const json_t *tensor) {
  const json_t *reshape = json_object_get(tensor, "reshape"), *dims = json_object_get(tensor, "dims");
  return reshape ? json_object_get(reshape, "shape") : json_array_size(dims) ? dims : NULL;
}

// Triton cannot tell a max_batch_size of 0 from none, so a tensor that lists all its axes is what says "no batches".
static bool lists_first_axis(const Model *model) {
  for (int side = 0; side < 2; ++side) {
    const json_t *tensors = json_object_get(model->config, sides[side]);
    for (size_t i = 0; i < json_array_size(tensors); ++i) {
      const json_t *tensor = json_array_get(tensors, i), *extents = extents_of(tensor);
      const int index = model_find_port(model, (ferrule_side)side, name_of(tensor));
      if (extents && index >= 0 && (int)json_array_size(extents) == model->ports[side][index].dims.rank) return true;
    }
  }
  return false;
}

static TritonError *settle_batches(Model *model, bool may_complete) {
  int64_t limit, rows = json_integer_value(json_object_get(model->config, "max_batch_size"));
  TRY(batching_limit(model, &limit));
  if (rows && !limit)
    return refusal("max_batch_size must be 0: the engine's tensors do not all start with one axis that may be 1");
  if (rows > limit)
    return refusal("max_batch_size is %" PRId64 ", but the engine takes at most %" PRId64 " rows", rows, limit);
  if (!rows && may_complete && limit > 1 && !lists_first_axis(model)) rows = limit < INT32_MAX ? limit : INT32_MAX;
  json_object_set_new(model->config, "max_batch_size", json_integer(rows));
  model->is_batched = rows > 0;
  if (!may_complete || rows < 2 || json_object_get(model->config, "dynamic_batching")) return NULL;
  if (batching_keeps_rows_apart(model))
    json_object_set_new(model->config, "dynamic_batching", json_object());
  else
    log_line(model, TRITON_LOG_WARNING, "dynamic batching stays off: the rows of a batch may affect each other");
  return NULL;
}

// Triton has no empty list of extents. A row of one element is reshaped, and a scalar is taken as [1].
static void complete_extents(const Model *model, const Port *port, json_t *tensor) {
  json_t *dims = json_array();
  for (int axis = model->is_batched; axis < port->dims.rank; ++axis)
    json_array_append_new(dims, json_integer(port->dims.extents[axis]));
  if (!json_array_size(dims)) {
    json_array_append_new(dims, json_integer(1));
    if (model->is_batched) json_object_set_new(tensor, "reshape", json_pack("{s[]}", "shape"));
  }
  json_object_set_new(tensor, "dims", dims);
}

static TritonError *check_extents(const Model *model, const char *side, const Port *port, const json_t *extents) {
  const Dims dims = port->dims.rank ? port->dims : (Dims){1, {1}};
  const int first = model->is_batched, count = (int)json_array_size(extents);
  if (first + count != dims.rank)
    return refusal("%s '%s' has %d axes in the configuration%s, and %d in the engine", side, port->name, first + count,
                   first ? ", with that of the batch" : "", dims.rank);
  for (int axis = first; axis < dims.rank; ++axis) {
    const int64_t given = json_integer_value(json_array_get(extents, (size_t)(axis - first)));
    if (given >= 0 && dims.extents[axis] >= 0 && given != dims.extents[axis])
      return refusal("axis %d of %s '%s' is %" PRId64 " in the configuration, and %" PRId64 " in the engine", axis,
                     side, port->name, given, dims.extents[axis]);
  }
  return NULL;
}

static TritonError *settle_tensor(const Model *model, ferrule_side side, json_t *tensor) {
  const int index = model_find_port(model, side, name_of(tensor));
  if (index < 0) return refusal("the engine has no %s '%s'", sides[side], name_of(tensor));
  const Port *port = &model->ports[side][index];
  if (!port->type_name)
    return refusal("%s '%s' is %s, which Triton lacks", sides[side], port->name, ferrule_dtype_name(port->dtype));
  if (json_is_true(json_object_get(tensor, "allow_ragged_batch")))
    return refusal("input '%s' cannot have allow_ragged_batch", port->name);
  char type[32];
  snprintf(type, sizeof type, "TYPE_%s", port->type_name);
  const char *given = json_string_value(json_object_get(tensor, "data_type"));
  if (given && strcmp(given, "TYPE_INVALID") && strcmp(given, type))
    return refusal("%s '%s' is %s in the configuration, and %s in the engine", sides[side], port->name, given, type);
  json_object_set_new(tensor, "data_type", json_string(type));
  if (!extents_of(tensor)) complete_extents(model, port, tensor);
  return check_extents(model, sides[side], port, extents_of(tensor));
}

// Every input is needed, but a configuration may offer only some of the outputs.
static TritonError *settle_tensors(Model *model, ferrule_side side, bool may_complete) {
  if (!json_object_get(model->config, sides[side])) json_object_set_new(model->config, sides[side], json_array());
  json_t *tensors = json_object_get(model->config, sides[side]);
  const bool needs_all = side == FERRULE_INPUT || !json_array_size(tensors);
  for (const Port *port = model->ports[side]; needs_all && port < model->ports[side] + model->counts[side]; ++port) {
    bool listed = false;
    for (size_t i = 0; i < json_array_size(tensors); ++i)
      listed |= model_find_port(model, side, name_of(json_array_get(tensors, i))) == port - model->ports[side];
    if (listed) continue;
    if (!may_complete) return refusal("the configuration lacks %s '%s'", sides[side], port->name);
    if (json_array_append_new(tensors, json_pack("{ss}", "name", port->name)))
      return refusal("the name of %s '%s' is not UTF-8", sides[side], port->name);
  }
  for (size_t i = 0; i < json_array_size(tensors); ++i) TRY(settle_tensor(model, side, json_array_get(tensors, i)));
  return NULL;
}

static TritonError *hand_back(const Model *model) {
  TritonMessage *message;
  char *json = json_dumps(model->config, JSON_COMPACT);
  if (!json) return refusal("cannot write the completed configuration");
  TritonError *error = TRITONSERVER_MessageNewFromSerializedJson(&message, json, strlen(json));
  free(json);
  TRY(error);
  error = TRITONBACKEND_ModelSetConfig(model->handle, TRITON_CONFIG_VERSION, message);
  TRITONSERVER_ErrorDelete(TRITONSERVER_MessageDelete(message));
  return error;
}

TritonError *config_complete(Model *model) {
  bool may_complete;
  TRY(TRITONBACKEND_ModelAutoCompleteConfig(model->handle, &may_complete));
  if (json_object_get(model->config, "sequence_batching")) return refusal("Ferrule does not do sequence_batching");
  TRY(settle_batches(model, may_complete));
  TRY(settle_tensors(model, FERRULE_INPUT, may_complete));
  TRY(settle_tensors(model, FERRULE_OUTPUT, may_complete));
  return may_complete ? hand_back(model) : NULL;
}
