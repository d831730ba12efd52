#include "runner/host_io.h"

#include <stdlib.h>

#include "runner/tensors.h"

static void free_results(void *argument) {
  const HostIo *io = argument;
  for (int i = 0; i < io->signature->outputs.count; ++i) free(io->results[i].data);
}

static DeviceBlock **create_blocks(Arena *arena, int count) {
  DeviceBlock **blocks = arena_new(arena, DeviceBlock *, count);
  for (int i = 0; i < count; ++i) blocks[i] = device_block(arena);
  return blocks;
}

HostIo *host_io_create(Arena *arena, const Signature *signature, Executor *executor) {
  HostIo *io = arena_new(arena, HostIo, 1);
  io->signature = signature;
  io->executor = executor;
  io->stream = device_stream(arena);
  io->inputs = create_blocks(arena, signature->inputs.count);
  io->outputs = create_blocks(arena, signature->outputs.count);
  io->results = arena_new(arena, HostTensor, signature->outputs.count);
  io->result_room = arena_new(arena, size_t, signature->outputs.count);
  arena_defer(arena, free_results, io);
  return io;
}

static DeviceAddress reserve(const HostIo *io, DeviceBlock *block, size_t bytes) {
  device_block_reserve(block, bytes ? bytes : 1, 0, io->stream);
  return block->address;
}

static uint64_t allocate_output(void *user, int output, size_t bytes) {
  const HostIo *io = user;
  return reserve(io, io->outputs[output], bytes);
}

void host_io_upload(HostIo *io, const HostTensor *inputs) {
  const Signature *signature = io->signature;
  Executor *executor = io->executor;
  for (int i = 0; i < signature->inputs.count; ++i) {
    const size_t bytes = host_tensor_bytes(&inputs[i]);
    if (io->is_lent_state && state_part_of_input(signature->state, i)) {
      executor_set_input(executor, i, (uintptr_t)inputs[i].data);
      continue;
    }
    executor_set_input(executor, i, reserve(io, io->inputs[i], bytes));
    executor_set_value(executor, i, inputs[i].data, bytes);
    device_upload(io->inputs[i]->address, inputs[i].data, bytes, io->stream);
  }
  for (int i = 0; i < signature->outputs.count; ++i) {
    const Port *port = &signature->outputs.items[i];
    const StatePart *part = state_part_of_output(signature->state, i);
    DeviceAddress address = 0;
    if (part && io->is_lent_state) {
      address = (uintptr_t)inputs[part->input].data;
    } else if (part && state_is_in_place(part)) {
      address = io->inputs[part->input]->address;
    } else if (!shape_is_late(&port->shape)) {
      // Extents are only negative at shapes that one of the plan's checks is about to refuse.
      HostTensor output = tensor_of_port(port, executor_bindings(executor));
      for (int axis = 0; axis < output.rank; ++axis) output.dims[axis] = max_i64(output.dims[axis], 0);
      address = allocate_output(io, i, host_tensor_bytes(&output));
    }
    executor_set_output(executor, i, address);
  }
  executor_set_allocator(executor, allocate_output, io);
}

const HostTensor *host_io_download(HostIo *io) {
  for (int i = 0; i < io->signature->outputs.count; ++i) {
    HostTensor *result = &io->results[i];
    HostTensor output = tensor_of_port(&io->signature->outputs.items[i], executor_bindings(io->executor));
    const StatePart *part = state_part_of_output(io->signature->state, i);
    const size_t bytes = part && io->is_lent_state ? 0 : host_tensor_bytes(&output);
    const DeviceBlock *block = part && state_is_in_place(part) ? io->inputs[part->input] : io->outputs[i];
    const bool fits = result->data && bytes <= io->result_room[i];
    output.data = fits ? result->data : heap_alloc(bytes);
    if (!fits) {
      free(result->data);
      io->result_room[i] = bytes;
    }
    *result = output;
    device_download(output.data, block->address, bytes, io->stream);
  }
  device_wait(io->stream);
  const char *fault = executor_take_fault(io->executor);
  if (fault) fail(FERRULE_VALUE_FAULT, "%s", fault);
  return io->results;
}

const HostTensor *host_io_run(HostIo *io, const HostTensor *inputs) {
  host_io_upload(io, inputs);
  executor_enqueue(io->executor, io->stream, LAUNCH_AUTOMATIC);
  return host_io_download(io);
}
