// Memory on an instance's device, and copies between it and Triton's buffers, which may be on any device.
#include "backend.h"

TritonError *device_enter(int device) {
  return device == HOST ? NULL : cuda_error(driver_enter(device), "use the GPU");
}

void device_leave(int device) {
  if (device != HOST) driver_leave();
}

void slot_free(const Instance *instance, TensorMemory *slot) {
  if (instance->device == HOST)
    free(slot->data);
  else if (slot->data)
    driver.free(slot->data);
  slot->data = NULL;
}

TritonError *slot_reserve(const Instance *instance, TensorMemory *slot, size_t bytes) {
  if (slot->data && bytes <= slot->capacity) return NULL;
  slot_free(instance, slot);
  slot->capacity = bytes ? bytes : 1;
  if (instance->device == HOST) return allocate((void *)&slot->data, slot->capacity, 1);
  void *data;
  if (driver.allocate(&data, slot->capacity)) return TRITONSERVER_ErrorNew(TRITON_UNAVAILABLE, "out of GPU memory");
  slot->data = data;
  return NULL;
}

TritonError *instance_copy(const Instance *instance, void *to, int to_device, const void *from, int from_device,
                           size_t bytes) {
  const bool to_gpu = to_device != HOST, from_gpu = from_device != HOST;
  if (!bytes) return NULL;
  if (!to_gpu && !from_gpu) {
    memcpy(to, from, bytes);
    return NULL;
  }
  if (instance->device != HOST)
    return cuda_error(driver.copy[to_gpu][from_gpu](to, from, bytes, instance->stream), "copy a tensor");
  TRY(device_enter(to_gpu ? to_device : from_device));
  const int result = driver.copy[to_gpu][from_gpu](to, from, bytes, NULL), waited = driver.wait(NULL);
  driver_leave();
  return cuda_error(result ? result : waited, "copy a tensor");
}

TritonError *instance_wait(const Instance *instance) {
  return instance->device == HOST ? NULL : cuda_error(driver.wait(instance->stream), "finish the GPU's work");
}
