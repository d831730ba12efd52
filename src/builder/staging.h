// Running a plan on tensors in host memory. Everything here needs the executor's CUDA context to be current.
#pragma once

#include "runtime/device.h"
#include "runtime/executor.h"

// Device memory for each input and output, and host memory for the results. It grows as shapes do.
typedef struct Staging {
  const Signature *signature;
  Executor *executor;
  CudaStream stream;
  DeviceBlock **inputs, **outputs;
  HostTensor *results;
  size_t *result_room;
} Staging;

Staging *staging_create(Arena *arena, const Signature *signature, Executor *executor);

// Queues the inputs' copies, and points the executor at the staging memory. Its bindings must be the inputs'.
void staging_upload(Staging *staging, const HostTensor *inputs);

// Waits for the stream. The outputs are valid until the next download.
const HostTensor *staging_download(Staging *staging);

// Upload, one inference and download.
const HostTensor *staging_run(Staging *staging, const HostTensor *inputs);
