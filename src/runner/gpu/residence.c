// Tracks whether a tensor's bytes are on the host or on the GPU. Each block of the evaluator's storage may have a twin
// on the device, and is copied whole when the other side needs it. Constants stay on the device from one run to the
// next, while there is room.
#include "base/parallel.h"
#include "runner/gpu/gpu.h"

enum { ALIGNMENT = 256, SLAB_BYTES = 64 << 20, PAGE_BYTES = 4096, TOUCHED_AT_ONCE = 2 << 20 };

static DeviceAddress twin_of(Offload *o, Storage *storage) {
  if (!storage->twin) storage->twin = device_block(o->arena);
  DeviceBlock *twin = storage->twin;
  if (twin->address && twin->bytes < storage->capacity) device_wait(o->gpu->stream);
  device_block_reserve(twin, storage->capacity, 0, o->gpu->stream);
  return twin->address;
}

// The bytes that a tensor's elements lie among.
static Bytes span_of(const Tensor *x) {
  int64_t lowest = 0, highest = 0;
  for (int axis = 0; axis < x->rank; ++axis)
    *(x->strides[axis] < 0 ? &lowest : &highest) += (x->dims[axis] - 1) * x->strides[axis];
  return (Bytes){(const uint8_t *)tensor_at(x, lowest), (size_t)((highest - lowest + 1) * dtype_bytes(x->type))};
}

static void touch_pages(void *argument, int64_t part) {
  const Bytes *span = argument;
  const int64_t end = min_i64((part + 1) * TOUCHED_AT_ONCE, (int64_t)span->size);
  for (int64_t at = part * TOUCHED_AT_ONCE; at < end; at += PAGE_BYTES)
    (void)((const volatile uint8_t *)span->data)[at];
}

// Returns 0 if no more constants may be kept.
static DeviceAddress keep_room(Offload *o, size_t bytes) {
  bytes = (size_t)round_up((int64_t)bytes, ALIGNMENT);
  if (bytes > o->constant_allowance) return 0;
  o->constant_allowance -= bytes;
  if (bytes > SLAB_BYTES / 4) return device_alloc(o->arena, bytes);
  if (bytes > o->slab_room) {
    o->slab = device_alloc(o->arena, SLAB_BYTES);
    o->slab_room = SLAB_BYTES;
  }
  o->slab += bytes;
  o->slab_room -= bytes;
  return o->slab - bytes;
}

static DeviceAddress place_constant(Offload *o, Bytes span, int slot) {
  const DeviceAddress *known = table_get(&o->constants, &span, sizeof span);
  if (known) return *known;
  CudaStream stream = o->gpu->stream;
  DeviceAddress address = keep_room(o, span.size);
  const bool kept = address != 0;
  if (!kept) {
    device_wait(stream);
    device_block_reserve(o->passing[slot], span.size, 0, stream);
    address = o->passing[slot]->address;
  }
  // Weights are mapped from their file, and one thread's page faults would take longer than the copy.
  parallel_for(ceil_div((int64_t)span.size, TOUCHED_AT_ONCE), touch_pages, &span);
  device_upload(address, span.data, span.size, stream);
  if (kept) table_put(&o->constants, &span, sizeof span, arena_copy(o->arena, &address, sizeof address));
  return address;
}

DeviceAddress offload_read(Offload *o, const Tensor *x, int slot) {
  Storage *storage = x->storage;
  if (!storage) {
    const Bytes span = span_of(x);
    return place_constant(o, span, slot) + (size_t)((const uint8_t *)x->data - span.data);
  }
  const DeviceAddress twin = twin_of(o, storage);
  if (storage->where == ON_HOST_ALONE) {
    device_upload(twin, storage->data, storage->bytes, o->gpu->stream);
    storage->where = ON_BOTH_SIDES;
  }
  return twin + (size_t)(x->data - storage->data);
}

Tensor offload_new(Offload *o, DType type, const Tensor *like) {
  const Tensor y = tensor_new(o->machine->memory, type, like);
  y.storage->where = ON_DEVICE_ALONE;
  return y;
}

void offload_fetch(Accelerator *self, const Tensor *x) {
  if (!is_on_device_alone(x)) return;
  Offload *o = (Offload *)self;
  device_download(x->storage->data, twin_of(o, x->storage), x->storage->bytes, o->gpu->stream);
  device_wait(o->gpu->stream);
  x->storage->where = ON_BOTH_SIDES;
}
