#include "builder/staging.h"

#include <stdlib.h>

#include "builder/tensors.h"

static void free_results(void *argument) {
  const Staging *staging = argument;
  for (int i = 0; i < staging->signature->outputs.count; ++i) free(staging->results[i].data);
}

static DeviceBlock **create_blocks(Arena *arena, int count) {
  DeviceBlock **blocks = arena_new(arena, DeviceBlock *, count);
  for (int i = 0; i < count; ++i) blocks[i] = device_block(arena);
  return blocks;
}

Staging *staging_create(Arena *arena, const Signature *signature, Executor *executor) {
  Staging *staging = arena_new(arena, Staging, 1);
  staging->signature = signature;
  staging->executor = executor;
  staging->stream = device_stream(arena);
  staging->inputs = create_blocks(arena, signature->inputs.count);
  staging->outputs = create_blocks(arena, signature->outputs.count);
  staging->results = arena_new(arena, HostTensor, signature->outputs.count);
  staging->result_room = arena_new(arena, size_t, signature->outputs.count);
  arena_defer(arena, free_results, staging);
  return staging;
}

static DeviceAddress reserve(const Staging *staging, DeviceBlock *block, size_t bytes) {
  device_block_reserve(block, bytes ? bytes : 1, 0, staging->stream);
  return block->address;
}

static uint64_t allocate_output(void *user, int output, size_t bytes) {
  const Staging *staging = user;
  return reserve(staging, staging->outputs[output], bytes);
}

void staging_upload(Staging *staging, const HostTensor *inputs) {
  const Signature *signature = staging->signature;
  Executor *executor = staging->executor;
  for (int i = 0; i < signature->inputs.count; ++i) {
    const size_t bytes = host_tensor_bytes(&inputs[i]);
    executor_set_input(executor, i, reserve(staging, staging->inputs[i], bytes));
    device_upload(staging->inputs[i]->address, inputs[i].data, bytes, staging->stream);
  }
  for (int i = 0; i < signature->outputs.count; ++i) {
    const Port *port = &signature->outputs.items[i];
    DeviceAddress address = 0;
    if (!shape_is_late(&port->shape)) {
      // Extents are only negative at shapes that one of the plan's checks is about to refuse.
      HostTensor output = tensor_of_port(port, executor_bindings(executor));
      for (int axis = 0; axis < output.rank; ++axis) output.dims[axis] = max_i64(output.dims[axis], 0);
      address = allocate_output(staging, i, host_tensor_bytes(&output));
    }
    executor_set_output(executor, i, address);
  }
  executor_set_allocator(executor, allocate_output, staging);
}

const HostTensor *staging_download(Staging *staging) {
  for (int i = 0; i < staging->signature->outputs.count; ++i) {
    HostTensor *result = &staging->results[i];
    HostTensor output = tensor_of_port(&staging->signature->outputs.items[i], executor_bindings(staging->executor));
    const size_t bytes = host_tensor_bytes(&output);
    const bool fits = result->data && bytes <= staging->result_room[i];
    output.data = fits ? result->data : heap_alloc(bytes);
    if (!fits) {
      free(result->data);
      staging->result_room[i] = bytes;
    }
    *result = output;
    device_download(output.data, staging->outputs[i]->address, bytes, staging->stream);
  }
  device_wait(staging->stream);
  return staging->results;
}

const HostTensor *staging_run(Staging *staging, const HostTensor *inputs) {
  staging_upload(staging, inputs);
  executor_enqueue(staging->executor, staging->stream, LAUNCH_AUTOMATIC);
  return staging_download(staging);
}
