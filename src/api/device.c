// ferrule_device.h
#include "runtime/device.h"

#include "api/api.h"
#include "ferrule_device.h"

static void count_devices(void *count) {
  DRIVER_CALL(DeviceGetCount, count);
  if (!*(int *)count) fail(FERRULE_DEVICE_ERROR, "the NVIDIA driver finds no GPU");
}

int32_t ferrule_device_count(void) {
  int count = 0;
  return api_call(count_devices, &count) ? 0 : count;
}

static void find_current(void *gpu) {
  CudaContext context;
  DRIVER_CALL(CtxGetCurrent, &context);
  if (context) DRIVER_CALL(CtxGetDevice, gpu);
}

int32_t ferrule_device_current(void) {
  int gpu = -1;
  return api_call(find_current, &gpu) ? -1 : gpu;
}

static void enter(void *argument) {
  const int32_t gpu = *(const int32_t *)argument;
  DRIVER_CALL(CtxPushCurrent, gpu == DEFAULT_DEVICE ? device_context(gpu) : device_primary_context(gpu));
}

ferrule_status ferrule_device_enter(int32_t gpu) { return api_call(enter, &gpu); }

static void leave(void *popped) { DRIVER_CALL(CtxPopCurrent, popped); }

// A call that has no status leaves the last error alone, which may be why its caller is cleaning up.
static void quietly(void (*body)(void *), void *argument) {
  Error ignored;
  attempt(body, argument, &ignored);
}

void ferrule_device_leave(void) { quietly(leave, (void *)&(CudaContext){NULL}); }

typedef struct Allocation {
  size_t bytes;
  void **memory;
} Allocation;

static void allocate(void *argument) {
  const Allocation *call = argument;
  api_require((void *)call->memory, "memory");
  DeviceBlock block = {0};
  device_block_reserve(&block, call->bytes, 0, NULL);
  memcpy((void *)call->memory, &block.address, sizeof *call->memory);
}

ferrule_status ferrule_device_allocate(size_t bytes, void **memory) {
  return api_call(allocate, &(Allocation){bytes, memory});
}

static void release(void *memory) { device_block_clear(&(DeviceBlock){.address = (uintptr_t)memory}); }

void ferrule_device_free(void *memory) { quietly(release, memory); }

typedef struct Copying {
  void *to;
  const void *from;
  bool to_device, from_device;
  size_t bytes;
  CudaStream stream;
} Copying;

static void copy(void *argument) {
  const Copying *call = argument;
  if (!call->bytes) return;
  api_require(call->to, "to");
  api_require(call->from, "from");
  if (call->to_device && call->from_device)
    device_copy((uintptr_t)call->to, (uintptr_t)call->from, call->bytes, call->stream);
  else if (call->to_device)
    device_upload((uintptr_t)call->to, call->from, call->bytes, call->stream);
  else if (call->from_device)
    device_download(call->to, (uintptr_t)call->from, call->bytes, call->stream);
  else
    memcpy(call->to, call->from, call->bytes);
}

ferrule_status ferrule_device_copy(void *to, ferrule_place to_place, const void *from, ferrule_place from_place,
                                   size_t bytes, void *stream) {
  return api_call(copy,
                  &(Copying){to, from, to_place != FERRULE_ON_HOST, from_place != FERRULE_ON_HOST, bytes, stream});
}

static void create_stream(void *stream) {
  api_require(stream, "stream");
  DRIVER_CALL(StreamCreate, stream, STREAM_NON_BLOCKING);
}

ferrule_status ferrule_stream_create(void **stream) { return api_call(create_stream, (void *)stream); }

static void destroy_stream(void *stream) { DRIVER_CALL(StreamDestroy, stream); }

void ferrule_stream_destroy(void *stream) {
  if (stream) quietly(destroy_stream, stream);
}

static void record(void *argument) {
  void **pair = argument;
  DRIVER_CALL(EventRecord, pair[1], pair[0]);
}

ferrule_status ferrule_stream_record(void *stream, void *event) { return api_call(record, (void *[]){stream, event}); }

static void wait_for(void *stream) { device_wait(stream); }

ferrule_status ferrule_stream_wait(void *stream) { return api_call(wait_for, stream); }
