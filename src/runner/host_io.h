// Running a plan on tensors in host memory. Everything here needs the executor's CUDA context to be current.
#pragma once

#include "runtime/device.h"
#include "runtime/executor.h"

// Device memory for each input and output, and host memory for the results. It grows as shapes do.
typedef struct HostIo {
  const Signature *signature;
  Executor *executor;
  CudaStream stream;
  DeviceBlock **inputs, **outputs;
  HostTensor *results;
  size_t *result_room;
  bool is_lent_state; // the data of a state's parts is on the device, and their results have none
} HostIo;

HostIo *host_io_create(Arena *arena, const Signature *signature, Executor *executor);

// Queues the inputs' copies, and points the executor at that device memory. Its bindings must be the inputs'.
void host_io_upload(HostIo *io, const HostTensor *inputs);

// Waits for the stream, and fails if the run met a fault. The outputs are valid until the next download.
const HostTensor *host_io_download(HostIo *io);

// Upload, one inference and download.
const HostTensor *host_io_run(HostIo *io, const HostTensor *inputs);
