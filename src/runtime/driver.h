// The part of the CUDA driver's interface that Ferrule uses, loaded at run time, so that building needs no toolkit.
// tests/unit/test_driver_abi.c checks every declaration here against cuda.h.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef uint64_t DeviceAddress;
typedef struct CUctx_st *CudaContext;
typedef struct CUmod_st *CudaModule;
typedef struct CUfunc_st *CudaFunction;
typedef struct CUstream_st *CudaStream;
typedef struct CUevent_st *CudaEvent;
typedef struct CUgraph_st *CudaGraph;
typedef struct CUgraphNode_st *CudaGraphNode;
typedef struct CUgraphExec_st *CudaGraphExec;

// Enumerations. Their values are in DRIVER_CONSTANTS.
typedef int CudaResult, CudaDeviceAttribute, CudaFunctionAttribute, CudaCaptureMode, CudaCaptureStatus;
typedef int CudaMapType, CudaMapInterleave, CudaMapSwizzle, CudaMapPromotion, CudaMapFill;

// X(our name, the driver's name, value)
#define DRIVER_CONSTANTS(X)                                                                                            \
  X(DRIVER_SUCCESS, CUDA_SUCCESS, 0)                                                                                   \
  X(DRIVER_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                 \
  X(DRIVER_NO_DEVICE, CUDA_ERROR_NO_DEVICE, 100)                                                                       \
  X(DRIVER_INVALID_IMAGE, CUDA_ERROR_INVALID_IMAGE, 200)                                                               \
  X(DRIVER_NO_BINARY_FOR_GPU, CUDA_ERROR_NO_BINARY_FOR_GPU, 209)                                                       \
  X(DEVICE_CLOCK_KHZ, CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 13)                                                              \
  X(DEVICE_MEMORY_CLOCK_KHZ, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 36)                                                \
  X(DEVICE_MEMORY_BUS_BITS, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 37)                                           \
  X(DEVICE_PROCESSORS, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                   \
  X(DEVICE_L2_BYTES, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)                                                            \
  X(DEVICE_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                                    \
  X(DEVICE_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                                    \
  X(DEVICE_PROCESSOR_SHARED_BYTES, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 81)                       \
  X(DEVICE_BLOCK_SHARED_BYTES, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                              \
  X(FUNCTION_MAX_DYNAMIC_SHARED_BYTES, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                             \
  X(FUNCTION_CARVEOUT, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 9)                                          \
  X(FUNCTION_LARGE_CLUSTERS, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 14)                                  \
  X(LAUNCH_COOPERATIVE, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 2)                                                            \
  X(LAUNCH_CLUSTER, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 4)                                                          \
  X(LAUNCH_OVERLAP, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)                                          \
  X(STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING, 1)                                                                    \
  X(CAPTURE_MODE_THREAD_LOCAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1)                                                 \
  X(CAPTURE_MODE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                           \
  X(CAPTURE_STATUS_NONE, CU_STREAM_CAPTURE_STATUS_NONE, 0)                                                             \
  X(MEMORY_TYPE_DEVICE, CU_MEMORYTYPE_DEVICE, 2)                                                                       \
  X(TENSOR_MAP_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                                                                \
  X(TENSOR_MAP_UINT16, CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                                              \
  X(TENSOR_MAP_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2)                                                              \
  X(TENSOR_MAP_UINT64, CU_TENSOR_MAP_DATA_TYPE_UINT64, 4)                                                              \
  X(TENSOR_MAP_TFLOAT32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, 11)                                                         \
  X(TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                                                      \
  X(TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE, 0)                                                            \
  X(TENSOR_MAP_SWIZZLE_32, CU_TENSOR_MAP_SWIZZLE_32B, 1)                                                               \
  X(TENSOR_MAP_SWIZZLE_64, CU_TENSOR_MAP_SWIZZLE_64B, 2)                                                               \
  X(TENSOR_MAP_SWIZZLE_128, CU_TENSOR_MAP_SWIZZLE_128B, 3)                                                             \
  X(TENSOR_MAP_PROMOTE_128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                                                     \
  X(TENSOR_MAP_FILL_ZERO, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)

#define DRIVER_ENUMERATOR(ours, theirs, value) ours = (value),
enum { DRIVER_CONSTANTS(DRIVER_ENUMERATOR) };

typedef struct CudaTensorMap {
  _Alignas(128) uint64_t words[16];
} CudaTensorMap;

typedef struct CudaLaunchAttribute {
  int id;
  union {
    uint64_t room[8];
    unsigned cluster[3];
    int overlap, cooperative;
  } value;
} CudaLaunchAttribute;

typedef struct CudaLaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  CudaStream stream;
  CudaLaunchAttribute *attributes;
  unsigned attribute_count;
} CudaLaunchConfig;

typedef struct CudaKernelNode {
  CudaFunction function;
  unsigned grid[3], block[3], shared_bytes;
  void **parameters, **extra;
  void *kernel;
  CudaContext context;
} CudaKernelNode;

typedef struct CudaCopySide {
  size_t x, y, z, level;
  int memory_type;
  const void *host;
  DeviceAddress device;
  void *array, *reserved;
  size_t pitch, height;
} CudaCopySide;

typedef struct CudaCopyNode {
  CudaCopySide from, to;
  size_t width, height, depth;
} CudaCopyNode;

typedef struct CudaFillNode {
  DeviceAddress to;
  size_t pitch;
  unsigned value, element_bytes;
  size_t width, height;
} CudaFillNode;

// X(name, version, parameters): the symbol is "cu", the name and the version. All are in drivers from CUDA 12.0 on.
// clang-format off
#define DRIVER_FUNCTIONS(X) \
  X(DriverGetVersion, , (int *version)) \
  X(Init, , (unsigned flags)) \
  X(GetErrorName, , (CudaResult result, const char **name)) \
  X(GetErrorString, , (CudaResult result, const char **text)) \
  X(DeviceGetCount, , (int *count)) \
  X(DeviceGet, , (int *device, int ordinal)) \
  X(DeviceGetName, , (char *name, int room, int device)) \
  X(DeviceGetAttribute, , (int *value, CudaDeviceAttribute attribute, int device)) \
  X(DeviceTotalMem, _v2, (size_t *bytes, int device)) \
  X(DevicePrimaryCtxRetain, , (CudaContext *context, int device)) \
  X(CtxGetCurrent, , (CudaContext *context)) \
  X(CtxGetDevice, , (int *device)) \
  X(CtxPushCurrent, _v2, (CudaContext context)) \
  X(CtxPopCurrent, _v2, (CudaContext *context)) \
  X(MemGetInfo, _v2, (size_t *free_bytes, size_t *total_bytes)) \
  X(MemAlloc, _v2, (DeviceAddress *address, size_t bytes)) \
  X(MemFree, _v2, (DeviceAddress address)) \
  X(MemAllocHost, _v2, (void **memory, size_t bytes)) \
  X(MemFreeHost, , (void *memory)) \
  X(MemcpyHtoDAsync, _v2, (DeviceAddress to, const void *from, size_t bytes, CudaStream stream)) \
  X(MemcpyDtoHAsync, _v2, (void *to, DeviceAddress from, size_t bytes, CudaStream stream)) \
  X(MemcpyDtoDAsync, _v2, (DeviceAddress to, DeviceAddress from, size_t bytes, CudaStream stream)) \
  X(MemsetD8Async, , (DeviceAddress to, unsigned char value, size_t bytes, CudaStream stream)) \
  X(ModuleLoadData, , (CudaModule *module, const void *image)) \
  X(ModuleUnload, , (CudaModule module)) \
  X(ModuleGetFunction, , (CudaFunction *function, CudaModule module, const char *name)) \
  X(FuncSetAttribute, , (CudaFunction function, CudaFunctionAttribute attribute, int value)) \
  X(LaunchKernelEx, , (const CudaLaunchConfig *config, CudaFunction function, void **parameters, void **extra)) \
  X(TensorMapEncodeTiled, , \
    (CudaTensorMap *map, CudaMapType type, uint32_t rank, void *base, const uint64_t *extents, \
     const uint64_t *strides, const uint32_t *box, const uint32_t *element_strides, CudaMapInterleave interleave, \
     CudaMapSwizzle swizzle, CudaMapPromotion promotion, CudaMapFill fill)) \
  X(TensorMapEncodeIm2col, , \
    (CudaTensorMap *map, CudaMapType type, uint32_t rank, void *base, const uint64_t *extents, \
     const uint64_t *strides, const int *lower_corner, const int *upper_corner, uint32_t channels, uint32_t pixels, \
     const uint32_t *element_strides, CudaMapInterleave interleave, CudaMapSwizzle swizzle, \
     CudaMapPromotion promotion, CudaMapFill fill)) \
  X(StreamCreate, , (CudaStream *stream, unsigned flags)) \
  X(StreamDestroy, _v2, (CudaStream stream)) \
  X(StreamSynchronize, , (CudaStream stream)) \
  X(StreamIsCapturing, , (CudaStream stream, CudaCaptureStatus *status)) \
  X(StreamBeginCapture, _v2, (CudaStream stream, CudaCaptureMode mode)) \
  X(StreamEndCapture, , (CudaStream stream, CudaGraph *graph)) \
  X(StreamGetCaptureInfo, _v2, \
    (CudaStream stream, CudaCaptureStatus *status, uint64_t *id, CudaGraph *graph, const CudaGraphNode **last_nodes, \
     size_t *count)) \
  X(StreamUpdateCaptureDependencies, , (CudaStream stream, CudaGraphNode *nodes, size_t count, unsigned flags)) \
  X(ThreadExchangeStreamCaptureMode, , (CudaCaptureMode *mode)) \
  X(EventCreate, , (CudaEvent *event, unsigned flags)) \
  X(EventDestroy, _v2, (CudaEvent event)) \
  X(EventRecord, , (CudaEvent event, CudaStream stream)) \
  X(EventSynchronize, , (CudaEvent event)) \
  X(EventElapsedTime, , (float *milliseconds, CudaEvent start, CudaEvent end)) \
  X(GraphInstantiateWithFlags, , (CudaGraphExec *executable, CudaGraph graph, unsigned long long flags)) \
  X(GraphLaunch, , (CudaGraphExec executable, CudaStream stream)) \
  X(GraphDestroy, , (CudaGraph graph)) \
  X(GraphExecDestroy, , (CudaGraphExec executable)) \
  X(GraphExecKernelNodeSetParams, _v2, (CudaGraphExec executable, CudaGraphNode node, const CudaKernelNode *kernel)) \
  X(GraphExecMemcpyNodeSetParams, , \
    (CudaGraphExec executable, CudaGraphNode node, const CudaCopyNode *copy, CudaContext context)) \
  X(GraphExecMemsetNodeSetParams, , \
    (CudaGraphExec executable, CudaGraphNode node, const CudaFillNode *fill, CudaContext context))
// clang-format on

typedef struct Driver {
  int version; // 13000 for CUDA 13.0
#define DRIVER_FIELD(name, version, parameters) CudaResult(*name) parameters;
  DRIVER_FUNCTIONS(DRIVER_FIELD)
} Driver;

// Loads and initialises libcuda.so.1 on first use. Fails with FERRULE_DEVICE_ERROR, and the reason, if it cannot.
const Driver *driver(void);

// Fails with the call's name and the driver's words: FERRULE_OUT_OF_MEMORY if that is the cause.
_Noreturn void driver_fail(const char *call, CudaResult result);

static inline void driver_check(const char *call, CudaResult result) {
  if (result != DRIVER_SUCCESS) driver_fail(call, result);
}

// A checked call: DRIVER_CALL(MemAlloc, &address, bytes).
#define DRIVER_CALL(name, ...) driver_check("cu" #name, driver()->name(__VA_ARGS__))
