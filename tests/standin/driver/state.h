// What the parts of the stand-in driver share. One lock covers it all.
#pragma once

#include "machine/machine.h"
#include "standin.h"

// X(name, value, description)
#define RESULTS(X)                                                                                                     \
  X(INVALID_VALUE, 1, "invalid argument")                                                                              \
  X(OUT_OF_MEMORY, 2, "out of memory")                                                                                 \
  X(NOT_INITIALIZED, 3, "initialization error")                                                                        \
  X(NO_DEVICE, 100, "no CUDA-capable device is detected")                                                              \
  X(INVALID_DEVICE, 101, "invalid device ordinal")                                                                     \
  X(INVALID_IMAGE, 200, "device kernel image is invalid")                                                              \
  X(INVALID_CONTEXT, 201, "invalid device context")                                                                    \
  X(NO_BINARY_FOR_GPU, 209, "no kernel image is available for execution on the device")                                \
  X(INVALID_HANDLE, 400, "invalid resource handle")                                                                    \
  X(ILLEGAL_STATE, 401, "the operation cannot be performed in the present state")                                      \
  X(NOT_FOUND, 500, "named symbol not found")                                                                          \
  X(NOT_READY, 600, "device not ready")                                                                                \
  X(LAUNCH_FAILED, 719, "unspecified launch failure")                                                                  \
  X(NOT_SUPPORTED, 801, "operation not supported")                                                                     \
  X(STREAM_CAPTURE_UNSUPPORTED, 900, "operation not permitted when stream is capturing")                               \
  X(STREAM_CAPTURE_INVALIDATED, 901, "operation failed due to a previous error during capture")                        \
  X(STREAM_CAPTURE_IMPLICIT, 906, "operation would make the legacy stream depend on a capturing blocking stream")      \
  X(CAPTURED_EVENT, 907, "operation not permitted on an event last recorded in a capturing stream")                    \
  X(STREAM_CAPTURE_WRONG_THREAD, 908, "attempt to end a capture on the wrong thread")                                  \
  X(INVALID_CLUSTER_SIZE, 912, "invalid cluster size")                                                                 \
  X(UNKNOWN, 999, "unknown error")
#define RESULT_ENUMERATOR(name, value, description) name = (value),
enum { RESULTS(RESULT_ENUMERATOR) };

// ---- Calls (calls.c) ----

typedef struct Card {
  int count, arch, processors, block_shared_bytes, processor_shared_bytes, version, slowdown;
  size_t memory_bytes;
  bool skip_kernels, skip_replays;
  const char *slow_kernel; // a name, or NULL
} Card;

extern Card card;

// RELEASING calls work after a fault, and no failure is injected into them.
typedef enum Needs { ANYTIME, INITIALISED, IN_CONTEXT, RELEASING } Needs;

CudaResult call_begin(const char *name, Needs needs);
void call_end(const CudaResult *unused);
// Starts every function. It holds the lock until the function returns.
#define ENTER(needs)                                                                                                   \
  const CudaResult refusal __attribute__((cleanup(call_end))) = call_begin(__func__, needs);                           \
  if (refusal) return refusal

// Says on stderr which rule the call broke, and returns `result`.
CudaResult violation(CudaResult result, const char *format, ...) PRINTF_LIKE(2);
#define REQUIRE(condition, result, ...)                                                                                \
  if (!(condition)) return violation(result, __VA_ARGS__)
#define TRY(call)                                                                                                      \
  do {                                                                                                                 \
    const CudaResult failure = call;                                                                                   \
    if (failure) return failure;                                                                                       \
  } while (0)

void card_faulted(void);
CudaResult card_status(void);

// ---- Handles and contexts (contexts.c) ----

typedef enum Kind { CONTEXT, MODULE, FUNCTION, STREAM, EVENT, GRAPH, EXECUTABLE, KIND_COUNT } Kind;

// The first member of every object.
typedef struct Handle {
  Kind kind;
  CudaContext context;
} Handle;

void *handle_new(Kind kind, size_t bytes);
void handle_free(void *handle);
bool handle_is(const void *handle, Kind kind);
#define REQUIRE_HANDLE(handle, kind)                                                                                   \
  REQUIRE(handle_is(handle, kind), INVALID_HANDLE, "%p is not a live " #kind, (const void *)(handle))

CudaContext current_context(void);

// ---- Work (streams.c) ----

typedef enum WorkKind { WORK_KERNEL, WORK_COPY, WORK_FILL, WORK_EVENT } WorkKind;

// An entry in the queue, or a node of a graph.
typedef struct Dependencies {
  size_t count;
  CudaGraphNode nodes[8];
} Dependencies;

typedef struct CUgraphNode_st {
  struct CUgraphNode_st *next;
  WorkKind kind;
  CudaStream stream;
  Dependencies after;     // of a captured node
  bool placed;            // in the executable graph that is being made
  CudaGraphNode original; // of a node of an executable graph
  CudaFunction function;
  Grid grid;
  u8 *to;
  const u8 *from; // NULL if the source is `owned`
  size_t bytes;
  u8 value;
  bool to_device, from_device;
  CudaEvent event;
  u8 *owned; // `bytes` of a kernel's arguments, or of a copy's source
} Work;

struct CUgraph_st {
  Handle handle;
  Work *first, *last;
  Dependencies next; // of the next node that is captured
};

// Copies `work` and what it owns.
Work *work_clone(const Work *work);
void work_free(Work *list);
CudaResult stream_submit(CudaStream stream, const Work *work);
bool stream_is_capturing(CudaStream stream);
CudaContext stream_context(CudaStream stream);
CudaResult stream_finish(CudaStream stream);
void finish_all_work(void);
// For calls that a capture in progress may forbid.
CudaResult check_capture_mode(void);

// ---- Memory (memory.c) and kernels (modules.c) ----

long memory_allocations(void);
CudaResult memory_check(const Work *work);
// Returns false, having said why, if something has been written just past the end of an allocation.
bool memory_fences_hold(const char *kernel);

// Fills in the function, the grid and the arguments, which `work` then borrows. It has the launch's attributes already.
CudaResult kernel_work(Work *work, CudaFunction function, const unsigned *grid, const unsigned *block,
                       unsigned shared_bytes, void **parameters, void **extra);
double kernel_microseconds(const Work *work);
