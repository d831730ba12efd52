// Finding GPUs and entering their contexts.
#include "runtime/device.h"

#include <pthread.h>

enum { MOST_DEVICES = 256 };

// The driver's handle for a device is its ordinal. Returns DEFAULT_DEVICE if no context is current.
static int current_device(CudaContext *context) {
  int device = DEFAULT_DEVICE;
  DRIVER_CALL(CtxGetCurrent, context);
  if (*context) DRIVER_CALL(CtxGetDevice, &device);
  return device;
}

static int find_device(int ordinal) {
  CudaContext context;
  if (ordinal == DEFAULT_DEVICE) {
    const int current = current_device(&context);
    ordinal = context ? current : 0;
  }
  int count, device;
  DRIVER_CALL(DeviceGetCount, &count);
  if (!count) fail(FERRULE_DEVICE_ERROR, "the NVIDIA driver finds no GPU (is CUDA_VISIBLE_DEVICES set?)");
  if (ordinal < 0 || ordinal >= count || ordinal >= MOST_DEVICES)
    fail(FERRULE_DEVICE_ERROR, "there is no GPU cuda:%d: the NVIDIA driver finds %d, numbered from 0", ordinal, count);
  DRIVER_CALL(DeviceGet, &device, ordinal);
  return device;
}

static void probe(void *ordinal) { find_device(*(int *)ordinal); }

bool device_available(int ordinal, Error *why) {
  Error ignored;
  return attempt(probe, &ordinal, why ? why : &ignored);
}

static int attribute(int device, CudaDeviceAttribute which) {
  int value;
  DRIVER_CALL(DeviceGetAttribute, &value, which, device);
  return value;
}

DeviceProperties device_properties(int ordinal) {
  const int device = find_device(ordinal);
  DeviceProperties properties = {.ordinal = device, .driver_version = driver()->version};
  DRIVER_CALL(DeviceGetName, properties.name, sizeof properties.name - 1, device);
  properties.arch = 10 * attribute(device, DEVICE_MAJOR) + attribute(device, DEVICE_MINOR);
  properties.processors = attribute(device, DEVICE_PROCESSORS);
  properties.block_shared_bytes = attribute(device, DEVICE_BLOCK_SHARED_BYTES);
  properties.processor_shared_bytes = attribute(device, DEVICE_PROCESSOR_SHARED_BYTES);
  properties.l2_bytes = attribute(device, DEVICE_L2_BYTES);
  size_t memory;
  DRIVER_CALL(DeviceTotalMem, &memory, device);
  properties.memory_bytes = (int64_t)memory;
  return properties;
}

// Memory moves data on both edges of its clock.
DeviceRates device_rates(int ordinal) {
  const int device = find_device(ordinal);
  return (DeviceRates){1e3 * attribute(device, DEVICE_CLOCK_KHZ), 2e3 * attribute(device, DEVICE_MEMORY_CLOCK_KHZ) *
                                                                      attribute(device, DEVICE_MEMORY_BUS_BITS) / 8};
}

// Making a primary context takes a large part of a second, so it is not given up between one engine and the next.
CudaContext device_primary_context(int ordinal) {
  const int device = find_device(ordinal);
  static CudaContext retained[MOST_DEVICES];
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  const Driver *cuda = driver();
  pthread_mutex_lock(&lock);
  CudaContext context = retained[device];
  const CudaResult result = context ? DRIVER_SUCCESS : cuda->DevicePrimaryCtxRetain(&context, device);
  if (result == DRIVER_SUCCESS) retained[device] = context;
  pthread_mutex_unlock(&lock);
  driver_check("cuDevicePrimaryCtxRetain", result);
  return context;
}

CudaContext device_context(int ordinal) {
  CudaContext context;
  const int device = find_device(ordinal);
  return current_device(&context) == device ? context : device_primary_context(device);
}

// ---- Scopes ----

static void restore_thread(void *argument) {
  DeviceScope *scope = argument;
  CudaContext popped;
  if (scope->capture_mode != CAPTURE_MODE_RELAXED) driver()->ThreadExchangeStreamCaptureMode(&scope->capture_mode);
  if (scope->pushed) driver()->CtxPopCurrent(&popped);
}

void device_enter(DeviceScope *scope, CudaContext context) {
  CudaContext current;
  DRIVER_CALL(CtxGetCurrent, &current);
  *scope = (DeviceScope){.pushed = current != context, .capture_mode = CAPTURE_MODE_RELAXED};
  if (scope->pushed) DRIVER_CALL(CtxPushCurrent, context);
  cleanup_push(&scope->cleanup, restore_thread, scope);
  DRIVER_CALL(ThreadExchangeStreamCaptureMode, &scope->capture_mode);
}

void device_leave(DeviceScope *scope) { cleanup_run(&scope->cleanup); }

typedef struct Resource {
  CudaContext context;
  void (*release)(void *);
  void *handle;
} Resource;

// This runs outside any attempt, and so checks nothing. A context that is gone took its resources with it.
static void release_resource(void *argument) {
  const Resource *resource = argument;
  DeviceScope scope = {.capture_mode = CAPTURE_MODE_RELAXED};
  scope.pushed = driver()->CtxPushCurrent(resource->context) == DRIVER_SUCCESS;
  if (!scope.pushed) return;
  driver()->ThreadExchangeStreamCaptureMode(&scope.capture_mode);
  resource->release(resource->handle);
  restore_thread(&scope);
}

void device_defer(Arena *arena, void (*release)(void *), void *handle) {
  Cleanup pending;
  cleanup_push(&pending, release, handle);
  Resource *resource = arena_new(arena, Resource, 1);
  *resource = (Resource){NULL, release, handle};
  DRIVER_CALL(CtxGetCurrent, &resource->context);
  cleanup_pop(&pending);
  arena_defer(arena, release_resource, resource);
}
