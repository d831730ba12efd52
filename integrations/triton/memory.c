// Memory on an instance's device, and copies between it and Triton's buffers, which may be on any device.
#include "backend.h"

TritonError *device_enter(int device) { return device == HOST ? NULL : error_of(ferrule_device_enter(device)); }

void device_leave(int device) {
  if (device != HOST) ferrule_device_leave();
}

void slot_free(const Instance *instance, TensorMemory *slot) {
  if (instance->device == HOST)
    free(slot->data);
  else
    ferrule_device_free(slot->data);
  slot->data = NULL;
}

TritonError *slot_reserve(const Instance *instance, TensorMemory *slot, size_t bytes) {
  if (slot->data && bytes <= slot->capacity) return NULL;
  slot_free(instance, slot);
  slot->capacity = bytes ? bytes : 1;
  if (instance->device == HOST) return allocate((void *)&slot->data, slot->capacity, 1);
  return error_of(ferrule_device_allocate(slot->capacity, (void **)&slot->data));
}

TritonError *instance_copy(const Instance *instance, void *to, int to_device, const void *from, int from_device,
                           size_t bytes) {
  const ferrule_place to_place = to_device == HOST ? FERRULE_ON_HOST : FERRULE_ON_DEVICE;
  const ferrule_place from_place = from_device == HOST ? FERRULE_ON_HOST : FERRULE_ON_DEVICE;
  if (instance->device != HOST || (to_device == HOST && from_device == HOST))
    return error_of(ferrule_device_copy(to, to_place, from, from_place, bytes, instance->stream));
  TRY(device_enter(to_device == HOST ? from_device : to_device));
  ferrule_status status = ferrule_device_copy(to, to_place, from, from_place, bytes, NULL);
  if (!status) status = ferrule_stream_wait(NULL);
  ferrule_device_leave();
  return error_of(status);
}

TritonError *instance_wait(const Instance *instance) {
  return instance->device == HOST ? NULL : error_of(ferrule_stream_wait(instance->stream));
}
