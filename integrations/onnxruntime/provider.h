// Ferrule as a plugin execution provider of ONNX Runtime. It uses the public APIs of both alone.
//
// Failures are OrtStatus values, which TRY hands up. Memory that a function holds meanwhile is marked SCOPED.
#pragma once

#include <onnxruntime_c_api.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "ferrule_device.h"
#include "shapes.h"

// Set once, when the library is registered.
extern const OrtApi *ort;
extern const OrtEpApi *ort_plugin;

#define TRY(call)                                                                                                      \
  do {                                                                                                                 \
    OrtStatus *status_ = (call);                                                                                       \
    if (status_) return status_;                                                                                       \
  } while (0)

static inline void free_scoped(void *variable) { free(*(void **)variable); }
#define SCOPED __attribute__((cleanup(free_scoped)))

// ONNX Runtime numbers its types as ONNX does only up to float4. Later ones become 0, which is no type.
static inline ferrule_dtype dtype_of(ONNXTensorElementDataType element) {
  return (int)element <= (int)FERRULE_FLOAT4_E2M1 ? (ferrule_dtype)element : (ferrule_dtype)0;
}

OrtStatus *refusal(const char *format, ...) __attribute__((format(printf, 1, 2)));
// NULL for FERRULE_OK.
OrtStatus *status_of(ferrule_status status);
// Sets the pointer at `variable` to zeroed memory.
OrtStatus *allocate(void *variable, size_t count, size_t size);

// Declares `name` and `name_count`, for one of ONNX Runtime's lists.
#define LIST(Type, name, owner, Count, Get)                                                                            \
  size_t name##_count = 0;                                                                                             \
  SCOPED const Type **name = NULL;                                                                                     \
  TRY(ort->Count(owner, &name##_count));                                                                               \
  TRY(allocate((void *)&name, name##_count, sizeof(void *)));                                                          \
  TRY(ort->Get(owner, name, name##_count))

enum { OLDEST_API = 24, NVIDIA = 0x10DE, MOST_DOMAINS = 256 };

// ---- settings.c ----

typedef struct Settings {
  OrtKeyValuePairs *given; // without the provider's prefix
  ShapeRanges ranges;
  const OrtLogger *logger;
  bool on_device; // ONNX Runtime keeps the tensors in GPU memory
} Settings;

// Refuses an option that neither the provider nor Ferrule has.
OrtStatus *settings_read(Settings *settings, const OrtSessionOptions *options, const char *provider);
const char *setting(const Settings *settings, const char *name); // NULL if it is not given
bool settings_exclude(const Settings *settings, const char *op_type);
// Refuses a range for something that is no tensor of the graph.
OrtStatus *settings_check_ranges(const Settings *settings, const OrtGraph *graph);
OrtStatus *settings_apply(const Settings *settings, ferrule_options *options);
void settings_log(const Settings *settings, OrtLoggingLevel level, const char *message);

// ---- claim.c ----

// Tells ONNX Runtime which groups of nodes Ferrule takes.
OrtStatus *claim_nodes(const Settings *settings, const OrtGraph *graph, OrtEpGraphSupportInfo *claims);

// ---- translate.c ----

// The group as an ONNX model for ferrule_free, with the inputs and outputs of the node that stands for it.
OrtStatus *serialize_group(const OrtGraph *group, const OrtNode *fused, void **bytes, size_t *size);
// NULL for a value that is not a tensor.
OrtStatus *tensor_type_of(const OrtValueInfo *value, const OrtTensorTypeAndShapeInfo **type);
// The tensor's extents lie in `dims`. It has no name.
OrtStatus *tensor_of(const OrtValue *value, ferrule_tensor *tensor, Dims *dims);

typedef struct Opsets {
  size_t count;
  const char *domains[MOST_DOMAINS];
  int64_t versions[MOST_DOMAINS];
} Opsets;

OrtStatus *opsets_of(const OrtGraph *graph, Opsets *opsets);

// ---- group.c ----

OrtStatus *group_create(const Settings *settings, const OrtGraph *graph, const OrtNode *fused,
                        OrtNodeComputeInfo **group);
void group_destroy(OrtNodeComputeInfo *group);

// ---- gpu.c ----

// These need a GPU.
OrtStatus *gpu_allocator_create(const OrtMemoryInfo *memory, OrtAllocator **allocator);
void gpu_allocator_destroy(OrtAllocator *allocator);
OrtDataTransferImpl *gpu_transfer(void);
bool gpu_holds(const OrtValue *value);
// Makes GPU 0's primary context current until gpu_leave, which first waits for its default stream.
OrtStatus *gpu_enter(void);
OrtStatus *gpu_leave(void);
// Between those two. NULL if there is no memory.
void *gpu_allocate(size_t bytes);
OrtStatus *gpu_copy(void *to, bool to_gpu, const void *from, bool from_gpu, size_t bytes);
