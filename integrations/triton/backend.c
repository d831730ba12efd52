// The functions that Triton calls, and errors.
#include "backend.h"

#include <stdarg.h>
#include <stdio.h>

enum { LONGEST_MESSAGE = 4352 };

TritonError *refusal(const char *format, ...) {
  char message[LONGEST_MESSAGE];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return TRITONSERVER_ErrorNew(TRITON_INVALID_ARGUMENT, message);
}

TritonError *error_of(ferrule_status status) {
  if (!status) return NULL;
  const bool is_ours = status == FERRULE_DEVICE_ERROR || status == FERRULE_INTERNAL_ERROR;
  const int code = is_ours ? TRITON_INTERNAL : TRITON_INVALID_ARGUMENT;
  return TRITONSERVER_ErrorNew(status == FERRULE_OUT_OF_MEMORY ? TRITON_UNAVAILABLE : code, ferrule_last_error());
}

TritonError *allocate(void *variable, size_t count, size_t size) {
  *(void **)variable = calloc(count ? count : 1, size);
  return *(void **)variable ? NULL : TRITONSERVER_ErrorNew(TRITON_UNAVAILABLE, "out of host memory");
}

void log_line(const Model *model, int level, const char *message) {
  if (!TRITONSERVER_LogIsEnabled(level)) return;
  char line[LONGEST_MESSAGE];
  snprintf(line, sizeof line, "%s: %s", model->name, message);
  TRITONSERVER_ErrorDelete(TRITONSERVER_LogMessage(level, "ferrule", 0, line));
}

void log_error(const Model *model, TritonError *error) {
  if (!error) return;
  log_line(model, TRITON_LOG_ERROR, TRITONSERVER_ErrorMessage(error));
  TRITONSERVER_ErrorDelete(error);
}

FERRULE_API TritonError *TRITONBACKEND_Initialize(TritonBackend *backend) {
  (void)backend;
  uint32_t major, minor;
  TRY(TRITONBACKEND_ApiVersion(&major, &minor));
  return major == TRITON_API_MAJOR ? NULL : refusal("Ferrule does not know version %u of the back-end API", major);
}

// Triton finalises a model or an instance even if this failed, so each has its state from the start.
FERRULE_API TritonError *TRITONBACKEND_ModelInitialize(TritonModel *handle) {
  Model *model;
  TRY(allocate((void *)&model, 1, sizeof *model));
  model->handle = handle;
  pthread_mutex_init(&model->lock, NULL);
  TRY(TRITONBACKEND_ModelSetState(handle, model));
  TRY(TRITONBACKEND_ModelName(handle, &model->name));
  TRY(model_open(model));
  return config_complete(model);
}

FERRULE_API TritonError *TRITONBACKEND_ModelFinalize(TritonModel *handle) {
  Model *model;
  TRY(TRITONBACKEND_ModelState(handle, (void **)&model));
  if (!model) return NULL;
  for (int i = 0; i <= MOST_GPUS; ++i) ferrule_engine_destroy(model->engines[i]);
  json_decref(model->config);
  pthread_mutex_destroy(&model->lock);
  free(model->ports[FERRULE_INPUT]);
  free(model->ports[FERRULE_OUTPUT]);
  free(model);
  return NULL;
}

static TritonError *start_instance(Instance *instance) {
  ferrule_engine *engine;
  TRY(model_engine(instance->model, instance->device, &engine));
  if (instance->device != HOST) TRY(error_of(ferrule_stream_create(&instance->stream)));
  return error_of(ferrule_context_create(engine, &instance->context));
}

FERRULE_API TritonError *TRITONBACKEND_ModelInstanceInitialize(TritonInstance *handle) {
  TritonModel *owner;
  Model *model;
  Instance *instance;
  int kind;
  int32_t gpu;
  TRY(TRITONBACKEND_ModelInstanceModel(handle, &owner));
  TRY(TRITONBACKEND_ModelState(owner, (void **)&model));
  TRY(TRITONBACKEND_ModelInstanceKind(handle, &kind));
  TRY(TRITONBACKEND_ModelInstanceDeviceId(handle, &gpu));
  if (kind != TRITON_KIND_CPU && kind != TRITON_KIND_GPU)
    return refusal("an instance_group's kind must be KIND_GPU or KIND_CPU");
  TRY(allocate((void *)&instance, 1, sizeof *instance));
  *instance = (Instance){.handle = handle, .model = model, .device = kind == TRITON_KIND_GPU ? gpu : HOST};
  TRY(TRITONBACKEND_ModelInstanceSetState(handle, instance));
  for (int side = 0; side < 2; ++side)
    TRY(allocate((void *)&instance->slots[side], (size_t)model->counts[side], sizeof(TensorMemory)));
  TRY(device_enter(instance->device));
  TritonError *error = start_instance(instance);
  device_leave(instance->device);
  return error;
}

FERRULE_API TritonError *TRITONBACKEND_ModelInstanceFinalize(TritonInstance *handle) {
  Instance *instance;
  TRY(TRITONBACKEND_ModelInstanceState(handle, (void **)&instance));
  if (!instance) return NULL;
  ferrule_context_destroy(instance->context);
  TritonError *error = device_enter(instance->device);
  for (int side = 0; side < 2; ++side) {
    for (int i = 0; !error && instance->slots[side] && i < instance->model->counts[side]; ++i)
      slot_free(instance, &instance->slots[side][i]);
    free(instance->slots[side]);
  }
  if (!error) ferrule_stream_destroy(instance->stream);
  if (!error) device_leave(instance->device);
  free(instance);
  return error;
}

// After an error, the requests are still Triton's, and it answers them.
FERRULE_API TritonError *TRITONBACKEND_ModelInstanceExecute(TritonInstance *handle, TritonRequest **requests,
                                                            uint32_t count) {
  Instance *instance;
  TRY(TRITONBACKEND_ModelInstanceState(handle, (void **)&instance));
  TRY(device_enter(instance->device));
  instance_execute(instance, requests, count);
  device_leave(instance->device);
  return NULL;
}
