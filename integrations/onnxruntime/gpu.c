// GPU memory for ONNX Runtime's tensors.
#include <pthread.h>

#include "provider.h"

OrtStatus *gpu_enter(void) { return status_of(ferrule_device_enter(0)); }

OrtStatus *gpu_leave(void) {
  OrtStatus *status = status_of(ferrule_stream_wait(NULL));
  ferrule_device_leave();
  return status;
}

void *gpu_allocate(size_t bytes) {
  void *memory;
  return ferrule_device_allocate(bytes, &memory) ? NULL : memory;
}

OrtStatus *gpu_copy(void *to, bool to_gpu, const void *from, bool from_gpu, size_t bytes) {
  TRY(status_of(ferrule_device_copy(to, (ferrule_place)to_gpu, from, (ferrule_place)from_gpu, bytes, NULL)));
  return status_of(ferrule_stream_wait(NULL));
}

// ---- The allocator ----

// The driver's allocations are slow, and a model asks for the same sizes in each run, so a few are kept for reuse.
enum { KEPT_BLOCKS = 64 };

typedef struct Block {
  void *memory;
  size_t bytes;
  bool in_use;
} Block;

typedef struct Allocator {
  OrtAllocator base;
  const OrtMemoryInfo *memory;
  pthread_mutex_t lock;
  bool was_used; // if not, the GPU may have no context, and needs none
  Block blocks[KEPT_BLOCKS];
} Allocator;

static bool entered(void) {
  OrtStatus *status = gpu_enter();
  ort->ReleaseStatus(status);
  return !status;
}

static void drop_idle_blocks(Allocator *allocator) {
  for (Block *block = allocator->blocks; block < allocator->blocks + KEPT_BLOCKS; ++block) {
    if (block->in_use) continue;
    ferrule_device_free(block->memory);
    *block = (Block){0};
  }
}

static void *take_block(Allocator *allocator, size_t bytes) {
  Block *vacant = NULL;
  for (Block *block = allocator->blocks; block < allocator->blocks + KEPT_BLOCKS; ++block) {
    if (!block->memory) vacant = block;
    if (!block->memory || block->in_use || block->bytes < bytes || block->bytes / 2 > bytes) continue;
    block->in_use = true;
    return block->memory;
  }
  if (!entered()) return NULL;
  allocator->was_used = true;
  void *memory = gpu_allocate(bytes);
  if (!memory || !vacant) drop_idle_blocks(allocator);
  if (!memory) memory = gpu_allocate(bytes);
  if (memory && vacant) *vacant = (Block){memory, bytes, true};
  ort->ReleaseStatus(gpu_leave());
  return memory;
}

static void *allocator_take(OrtAllocator *base, size_t bytes) {
  Allocator *allocator = (Allocator *)base;
  pthread_mutex_lock(&allocator->lock);
  void *memory = take_block(allocator, bytes);
  pthread_mutex_unlock(&allocator->lock);
  return memory;
}

static void allocator_give_back(OrtAllocator *base, void *memory) {
  Allocator *allocator = (Allocator *)base;
  bool kept = !memory;
  pthread_mutex_lock(&allocator->lock);
  for (Block *block = allocator->blocks; !kept && block < allocator->blocks + KEPT_BLOCKS; ++block) {
    kept = block->memory == memory;
    if (kept) block->in_use = false;
  }
  pthread_mutex_unlock(&allocator->lock);
  if (kept || !entered()) return;
  ferrule_device_free(memory);
  ort->ReleaseStatus(gpu_leave());
}

static const OrtMemoryInfo *allocator_memory(const OrtAllocator *base) { return ((const Allocator *)base)->memory; }

OrtStatus *gpu_allocator_create(const OrtMemoryInfo *memory, OrtAllocator **made) {
  Allocator *allocator;
  TRY(allocate((void *)&allocator, 1, sizeof *allocator));
  *allocator = (Allocator){.base = {.version = OLDEST_API,
                                    .Alloc = allocator_take,
                                    .Free = allocator_give_back,
                                    .Info = allocator_memory,
                                    .Reserve = allocator_take},
                           .memory = memory,
                           .lock = PTHREAD_MUTEX_INITIALIZER};
  *made = &allocator->base;
  return NULL;
}

void gpu_allocator_destroy(OrtAllocator *base) {
  Allocator *allocator = (Allocator *)base;
  if (!allocator) return;
  if (allocator->was_used && entered()) {
    drop_idle_blocks(allocator);
    ort->ReleaseStatus(gpu_leave());
  }
  pthread_mutex_destroy(&allocator->lock);
  free(allocator);
}

// ---- Copies ----

static bool is_host(const OrtMemoryDevice *device) {
  return ort_plugin->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU;
}

static bool is_ours(const OrtMemoryDevice *device) {
  return ort_plugin->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
         ort_plugin->MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_DEFAULT &&
         ort_plugin->MemoryDevice_GetVendorId(device) == NVIDIA && !ort_plugin->MemoryDevice_GetDeviceId(device);
}

bool gpu_holds(const OrtValue *value) { return is_ours(ort_plugin->Value_GetMemoryDevice(value)); }

static bool can_copy(const OrtDataTransferImpl *transfer, const OrtMemoryDevice *from, const OrtMemoryDevice *to) {
  (void)transfer;
  return is_ours(from) ? is_ours(to) || is_host(to) : is_host(from) && is_ours(to);
}

static OrtStatus *copy_tensor(const OrtValue *from, OrtValue *to) {
  const void *source;
  void *target;
  size_t bytes;
  TRY(ort->GetTensorData(from, &source));
  TRY(ort->GetTensorMutableData(to, &target));
  TRY(ort->GetTensorSizeInBytes(from, &bytes));
  return gpu_copy(target, gpu_holds(to), source, gpu_holds(from), bytes);
}

static OrtStatus *copy_tensors(OrtDataTransferImpl *transfer, const OrtValue **from, OrtValue **to,
                               OrtSyncStream **streams, size_t count) {
  (void)transfer, (void)streams;
  OrtStatus *status = NULL;
  TRY(gpu_enter());
  for (size_t i = 0; i < count && !status; ++i) status = copy_tensor(from[i], to[i]);
  ort->ReleaseStatus(gpu_leave()); // each copy has been waited for
  return status;
}

static void release_transfer(OrtDataTransferImpl *transfer) { (void)transfer; }

OrtDataTransferImpl *gpu_transfer(void) {
  static OrtDataTransferImpl transfer = {OLDEST_API, release_transfer, can_copy, copy_tensors};
  return &transfer;
}
