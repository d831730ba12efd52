// Ferrule as a back end of Triton Inference Server. It uses the public APIs of both alone.
//
// Failures are TritonError values, which TRY hands up.
#pragma once

#include <jansson.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "ferrule_device.h"
#include "shapes.h"
#include "triton.h"

#define TRY(call)                                                                                                      \
  do {                                                                                                                 \
    TritonError *error_ = (call);                                                                                      \
    if (error_) return error_;                                                                                         \
  } while (0)

// A device is a GPU's number, or this.
enum { HOST = -1, MOST_GPUS = 256 };

// An input or an output of the engine.
typedef struct Port {
  const char *name;
  ferrule_dtype dtype;
  const char *type_name; // Triton's, such as "FP32"; NULL if it has none
  Dims dims;             // -1 for an extent that varies
} Port;

typedef struct Model {
  TritonModel *handle;
  const char *name;
  json_t *config;
  char path[PATH_MAX];
  pthread_mutex_t lock;                   // for the engines
  ferrule_engine *engines[1 + MOST_GPUS]; // for each device that has an instance, from HOST on
  ferrule_engine *first;                  // which the ports describe
  Port *ports[2];                         // by side
  int32_t counts[2];
  bool is_batched; // each tensor's first axis holds the rows of requests
} Model;

// Memory on an instance's device for one of the engine's tensors.
typedef struct TensorMemory {
  Dims dims; // in the current run
  char *data;
  size_t capacity;
  bool is_late; // an output whose size depends on data
} TensorMemory;

typedef struct Instance {
  TritonInstance *handle;
  Model *model;
  int device;
  void *stream;
  ferrule_context *context;
  TensorMemory *slots[2]; // by side
} Instance;

// ---- backend.c ----

// An error that blames the request or the configuration, for which HTTP's status is 400.
TritonError *refusal(const char *format, ...) __attribute__((format(printf, 1, 2)));
// NULL for FERRULE_OK.
TritonError *error_of(ferrule_status status);
// Sets the pointer at `variable` to zeroed memory.
TritonError *allocate(void *variable, size_t count, size_t size);
void log_line(const Model *model, int level, const char *message);
// Logs and frees an error that nobody else can be told of.
void log_error(const Model *model, TritonError *error);

// ---- model.c ----

// Finds the model's file, and makes its first engine and its ports.
TritonError *model_open(Model *model);
// Loads or builds the device's engine, once.
TritonError *model_engine(Model *model, int device, ferrule_engine **engine);
// -1 if there is none.
int model_find_port(const Model *model, ferrule_side side, const char *name);
TritonError *model_range(const Model *model, int32_t profile, const Port *input, Dims range[POINTS]);

// ---- config.c ----

// Fills in what the configuration leaves out, if Triton wants that, and holds the rest against the engine.
TritonError *config_complete(Model *model);

// ---- batching.c ----

// The most rows that the engine takes; 0 unless all its tensors start with one axis, which may hold a single row.
TritonError *batching_limit(const Model *model, int64_t *rows);
// Whether, on seeded inputs, a row's results stay the same when the row beside it changes.
bool batching_keeps_rows_apart(const Model *model);

// ---- memory.c ----

// Makes the device's CUDA context current until device_leave. The other functions are called between the two.
TritonError *device_enter(int device);
void device_leave(int device);
TritonError *slot_reserve(const Instance *instance, TensorMemory *slot, size_t bytes);
void slot_free(const Instance *instance, TensorMemory *slot);
// Each end is on a device. The copy is done once instance_wait has returned.
TritonError *instance_copy(const Instance *instance, void *to, int to_device, const void *from, int from_device,
                           size_t bytes);
TritonError *instance_wait(const Instance *instance);

// ---- execute.c ----

// Answers and releases each request.
void instance_execute(Instance *instance, TritonRequest **requests, uint32_t count);
