// Device and pinned memory, and copies.
#include "runtime/device.h"

static DeviceAddress allocate(size_t bytes) {
  DeviceAddress address;
  const CudaResult result = driver()->MemAlloc(&address, bytes ? bytes : 1);
  if (result == DRIVER_OUT_OF_MEMORY) {
    size_t available = 0, total = 0;
    driver()->MemGetInfo(&available, &total);
    fail(FERRULE_OUT_OF_MEMORY, "out of device memory (asked for %zu bytes, with %zu of %zu free)", bytes, available,
         total);
  }
  driver_check("cuMemAlloc", result);
  return address;
}

// cuMemFree waits for the work that is queued, so memory in use can be given up at any time.
void device_block_clear(DeviceBlock *block) {
  if (block->address) driver()->MemFree(block->address);
  *block = (DeviceBlock){0};
}

static void clear_block(void *block) { device_block_clear(block); }

DeviceBlock *device_block(Arena *arena) {
  DeviceBlock *block = arena_new(arena, DeviceBlock, 1);
  device_defer(arena, clear_block, block);
  return block;
}

void device_block_reserve(DeviceBlock *block, size_t bytes, size_t kept, CudaStream stream) {
  if (block->address && bytes <= block->bytes) return;
  if (kept > block->bytes) kept = block->bytes;
  if (!kept) device_block_clear(block);
  DeviceBlock larger = {allocate(bytes), bytes};
  if (kept) {
    Cleanup allocated;
    cleanup_push(&allocated, clear_block, &larger);
    device_copy(larger.address, block->address, kept, stream);
    device_wait(stream);
    cleanup_pop(&allocated);
    device_block_clear(block);
  }
  *block = larger;
}

DeviceAddress device_alloc(Arena *arena, size_t bytes) {
  DeviceBlock *block = device_block(arena);
  device_block_reserve(block, bytes, 0, NULL);
  return block->address;
}

static void free_pinned(void *memory) { driver()->MemFreeHost(memory); }

void *device_alloc_pinned(Arena *arena, size_t bytes) {
  void *memory;
  const CudaResult result = driver()->MemAllocHost(&memory, bytes ? bytes : 1);
  if (result == DRIVER_OUT_OF_MEMORY) fail(FERRULE_OUT_OF_MEMORY, "out of pinned memory (asked for %zu bytes)", bytes);
  driver_check("cuMemAllocHost", result);
  device_defer(arena, free_pinned, memory);
  return memory;
}

int64_t device_free_bytes(void) {
  size_t available, total;
  DRIVER_CALL(MemGetInfo, &available, &total);
  return (int64_t)available;
}

void device_upload(DeviceAddress to, const void *from, size_t bytes, CudaStream stream) {
  if (bytes) DRIVER_CALL(MemcpyHtoDAsync, to, from, bytes, stream);
}

void device_download(void *to, DeviceAddress from, size_t bytes, CudaStream stream) {
  if (bytes) DRIVER_CALL(MemcpyDtoHAsync, to, from, bytes, stream);
}

void device_copy(DeviceAddress to, DeviceAddress from, size_t bytes, CudaStream stream) {
  if (bytes) DRIVER_CALL(MemcpyDtoDAsync, to, from, bytes, stream);
}

void device_fill(DeviceAddress to, uint8_t value, size_t bytes, CudaStream stream) {
  if (bytes) DRIVER_CALL(MemsetD8Async, to, value, bytes, stream);
}
