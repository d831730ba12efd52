// A group of nodes that runs as one engine.
#pragma once

#include <pthread.h>
#include <xxhash.h>

#include "provider.h"

typedef struct Port {
  const char *name;
  ferrule_dtype dtype;
  Dims dims;          // in the current run
  Dims range[POINTS]; // of an input; of rank -1 until a shape is known
  bool range_is_given;
  bool is_late;   // an output whose size depends on data
  bool is_staged; // such an output, or one that is wanted in host memory
  void *staging;  // GPU memory that stands in for ONNX Runtime's
  size_t staging_bytes;
} Port;

typedef struct Group {
  OrtNodeComputeInfo base;
  const Settings *settings;
  pthread_mutex_t lock; // ONNX Runtime may run a model on many threads
  ferrule_model *model;
  XXH128_hash_t model_digest;
  ferrule_context *context; // NULL until an engine is built
  bool is_stale;            // a range has grown since then
  bool may_need_sample;     // the latest build was refused for its arguments
  Port *inputs, *outputs;
  ferrule_tensor *tensors; // the inputs of the current run
  int32_t input_count, output_count;
} Group;

// Loads or builds the engine for the inputs' ranges, and replaces the context. `sample` is in host memory, or NULL.
OrtStatus *group_prepare(Group *group, const ferrule_tensor *sample);
