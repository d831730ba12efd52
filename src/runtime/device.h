// GPUs, their contexts, and the things that live in a context. Everything below device_enter needs a current context.
#pragma once

#include "base/arena.h"
#include "runtime/driver.h"

// As an ordinal: the GPU of the thread's current context, or else GPU 0.
enum { DEFAULT_DEVICE = -1 };

typedef struct DeviceProperties {
  int ordinal;
  char name[256];
  int arch; // 90 for sm_90
  int processors;
  int block_shared_bytes, processor_shared_bytes;
  int64_t l2_bytes, memory_bytes;
  int driver_version; // 13000 for CUDA 13.0
} DeviceProperties;

// If it returns false, `*why` says what is missing. `why` may be NULL.
bool device_available(int ordinal, Error *why);

// Makes no context.
DeviceProperties device_properties(int ordinal);

// The nominal peaks. Asking for them can take a millisecond.
typedef struct DeviceRates {
  double clock_hertz, bytes_per_second;
} DeviceRates;

DeviceRates device_rates(int ordinal);

// The thread's current context if it is on that GPU, or else the GPU's primary context, which then stays alive for
// the rest of the process.
CudaContext device_context(int ordinal);
CudaContext device_primary_context(int ordinal);

typedef struct DeviceScope {
  Cleanup cleanup;
  bool pushed;
  CudaCaptureMode capture_mode;
} DeviceScope;

// Makes a context current until device_leave or a failure, either of which restores the thread's state. In between,
// this thread's allocations do not disturb stream captures. Scopes nest.
void device_enter(DeviceScope *scope, CudaContext context);
void device_leave(DeviceScope *scope);

// ---- Resources ----
// Each belongs to the current context and is released with its arena, on any thread and under any context.

// Aligned to 256 bytes, never 0, and not zeroed.
DeviceAddress device_alloc(Arena *arena, size_t bytes);
void *device_alloc_pinned(Arena *arena, size_t bytes);
int64_t device_free_bytes(void);

// The stream does not synchronise with the default one.
CudaStream device_stream(Arena *arena);
CudaEvent device_event(Arena *arena);

// Calls release(handle) under the current context when the arena is freed; or at once, if this call fails.
void device_defer(Arena *arena, void (*release)(void *handle), void *handle);

// Memory that can be replaced by more. Start one with device_block.
typedef struct DeviceBlock {
  DeviceAddress address; // 0 while it holds nothing
  size_t bytes;
} DeviceBlock;

DeviceBlock *device_block(Arena *arena);

// Makes the block hold at least `bytes`. If it has to move, it keeps its first `kept` bytes, copying them on `stream`.
// After a failure it is as it was, or empty if nothing was to be kept.
void device_block_reserve(DeviceBlock *block, size_t bytes, size_t kept, CudaStream stream);
void device_block_clear(DeviceBlock *block);

// ---- Work on a stream ----
// These queue their work, and do nothing for 0 bytes. Call device_wait before reading what was downloaded, and
// before changing pinned memory that was uploaded.

void device_upload(DeviceAddress to, const void *from, size_t bytes, CudaStream stream);
void device_download(void *to, DeviceAddress from, size_t bytes, CudaStream stream);
void device_copy(DeviceAddress to, DeviceAddress from, size_t bytes, CudaStream stream);
void device_fill(DeviceAddress to, uint8_t value, size_t bytes, CudaStream stream);
void device_wait(CudaStream stream);
bool device_is_capturing(CudaStream stream);

// Waits for `end`, and returns the time between two recorded events.
double device_elapsed_microseconds(CudaEvent start, CudaEvent end);

// ---- CUDA graphs ----

// Captures what `work` queues on `stream`, which must not be the default one. Nothing runs until
// DRIVER_CALL(GraphLaunch).
CudaGraphExec device_capture(Arena *arena, CudaStream stream, void (*work)(void *argument, CudaStream stream),
                             void *argument);

// Replays a graph once to warm up and then `count` times, back to back, and waits. Returns the median time in
// microseconds. Unless it is NULL, `times` gets each replay's, in order.
double device_time_graph(CudaGraphExec graph, CudaStream stream, int count, double *times);
