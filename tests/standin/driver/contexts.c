// Devices, contexts, and the register of live handles.
#include <search.h>
#include <stdio.h>
#include <stdlib.h>

#include "driver/state.h"

enum { MAX_DEVICES = 8, MAX_NESTING = 32 };

struct CUctx_st {
  Handle handle;
  int device;
};

static void *handles;
static long live[KIND_COUNT], primary_count;
static CudaContext primaries[MAX_DEVICES];
static _Thread_local CudaContext stack[MAX_NESTING];
static _Thread_local int depth;

static int compare_handles(const void *a, const void *b) { return (a > b) - (a < b); }

void *handle_new(Kind kind, size_t bytes) {
  Handle *handle = allocate(bytes);
  *handle = (Handle){kind, current_context()};
  if (!tsearch(handle, &handles, compare_handles)) abort();
  ++live[kind];
  return handle;
}

void handle_free(void *handle) {
  --live[((Handle *)handle)->kind];
  tdelete(handle, &handles, compare_handles);
  free(handle);
}

bool handle_is(const void *handle, Kind kind) {
  return tfind(handle, &handles, compare_handles) && ((const Handle *)handle)->kind == kind;
}

long standin_live_objects(void) {
  long count = memory_allocations() - primary_count;
  for (Kind kind = 0; kind < KIND_COUNT; ++kind) count += kind == FUNCTION ? 0 : live[kind];
  return count;
}

CudaContext current_context(void) { return depth && handle_is(stack[depth - 1], CONTEXT) ? stack[depth - 1] : NULL; }

static bool device_exists(int device) { return device >= 0 && device < card.count && device < MAX_DEVICES; }

CudaResult cuDeviceGetCount(int *count) {
  ENTER(INITIALISED);
  *count = card.count;
  return DRIVER_SUCCESS;
}

CudaResult cuDeviceGet(int *device, int ordinal) {
  ENTER(INITIALISED);
  *device = ordinal;
  return device_exists(ordinal) ? DRIVER_SUCCESS : INVALID_DEVICE;
}

CudaResult cuDeviceGetName(char *name, int room, int device) {
  ENTER(INITIALISED);
  REQUIRE(device_exists(device), INVALID_DEVICE, "there is no device %d", device);
  snprintf(name, (size_t)room, "Stand-in sm_%d x%d", card.arch, card.processors);
  return DRIVER_SUCCESS;
}

CudaResult cuDeviceGetAttribute(int *value, CudaDeviceAttribute attribute, int device) {
  ENTER(INITIALISED);
  REQUIRE(device_exists(device), INVALID_DEVICE, "there is no device %d", device);
  switch (attribute) {
  case DEVICE_PROCESSORS: *value = card.processors; break;
  case DEVICE_CLOCK_KHZ:
  case DEVICE_MEMORY_CLOCK_KHZ: *value = 1000000; break;
  case DEVICE_MEMORY_BUS_BITS: *value = 256; break;
  case DEVICE_L2_BYTES: *value = 1 << 20; break;
  case DEVICE_MAJOR: *value = card.arch / 10; break;
  case DEVICE_MINOR: *value = card.arch % 10; break;
  case DEVICE_PROCESSOR_SHARED_BYTES: *value = card.processor_shared_bytes; break;
  case DEVICE_BLOCK_SHARED_BYTES: *value = card.block_shared_bytes; break;
  default: return violation(INVALID_VALUE, "the stand-in lacks attribute %d", attribute);
  }
  return DRIVER_SUCCESS;
}

CudaResult cuDeviceTotalMem_v2(size_t *bytes, int device) {
  ENTER(INITIALISED);
  REQUIRE(device_exists(device), INVALID_DEVICE, "there is no device %d", device);
  *bytes = card.memory_bytes;
  return DRIVER_SUCCESS;
}

static CudaContext context_new(int device) {
  CudaContext context = handle_new(CONTEXT, sizeof *context);
  context->device = device;
  return context;
}

CudaResult cuDevicePrimaryCtxRetain(CudaContext *context, int device) {
  ENTER(INITIALISED);
  REQUIRE(device_exists(device), INVALID_DEVICE, "there is no device %d", device);
  if (!primaries[device]) primaries[device] = context_new(device), ++primary_count;
  *context = primaries[device];
  return DRIVER_SUCCESS;
}

CudaResult cuCtxCreate_v2(CudaContext *context, unsigned flags, int device) {
  ENTER(INITIALISED);
  REQUIRE(device_exists(device) && flags < 256, INVALID_DEVICE, "there is no device %d with these flags", device);
  return cuCtxPushCurrent_v2(*context = context_new(device));
}

CudaResult cuCtxDestroy_v2(CudaContext context) {
  ENTER(RELEASING);
  REQUIRE_HANDLE(context, CONTEXT);
  REQUIRE(context != primaries[context->device], INVALID_CONTEXT, "that is a primary context");
  finish_all_work();
  if (context == current_context()) --depth;
  handle_free(context);
  return DRIVER_SUCCESS;
}

CudaResult cuCtxGetCurrent(CudaContext *context) {
  ENTER(RELEASING);
  *context = depth ? stack[depth - 1] : NULL;
  return DRIVER_SUCCESS;
}

CudaResult cuCtxGetDevice(int *device) {
  ENTER(INITIALISED);
  if (!current_context()) return INVALID_CONTEXT;
  *device = current_context()->device;
  return DRIVER_SUCCESS;
}

CudaResult cuCtxPushCurrent_v2(CudaContext context) {
  ENTER(RELEASING);
  REQUIRE(handle_is(context, CONTEXT), INVALID_CONTEXT, "%p is not a live context", (void *)context);
  REQUIRE(depth < MAX_NESTING, INVALID_VALUE, "contexts are pushed and never popped");
  stack[depth++] = context;
  return DRIVER_SUCCESS;
}

CudaResult cuCtxPopCurrent_v2(CudaContext *context) {
  ENTER(RELEASING);
  REQUIRE(depth, INVALID_CONTEXT, "the thread has no current context");
  --depth;
  if (context) *context = stack[depth];
  return DRIVER_SUCCESS;
}

CudaResult cuCtxSetCurrent(CudaContext context) {
  ENTER(RELEASING);
  if (depth) --depth;
  return context ? cuCtxPushCurrent_v2(context) : DRIVER_SUCCESS;
}
