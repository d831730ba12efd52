// Checks runtime/driver.h against the CUDA toolkit's header, where one is installed. Most checks are at compile time.
#include "runtime/driver.h"
#include "unit.h"

#if __has_include(<cuda.h>)
#include <cuda.h>
#endif

#if CUDA_VERSION >= 12000
#include <dlfcn.h>
#include <string.h>

#define SAME_VALUE(ours, theirs, value) _Static_assert((int)(ours) == (int)(theirs), #theirs);
DRIVER_CONSTANTS(SAME_VALUE)

#define SAME_TYPE(Ours, Theirs)                                                                                        \
  _Static_assert(sizeof(Ours) == sizeof(Theirs) && _Alignof(Ours) >= _Alignof(Theirs), #Ours)
#define SAME_FIELD(Ours, ours, Theirs, theirs)                                                                         \
  _Static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) &&                                                   \
                     sizeof(__typeof__(((Ours *)0)->ours)) == sizeof(__typeof__(((Theirs *)0)->theirs)),               \
                 #ours)

SAME_TYPE(DeviceAddress, CUdeviceptr);
SAME_TYPE(CudaResult, CUresult);
SAME_TYPE(CudaCaptureMode, CUstreamCaptureMode);
SAME_TYPE(CudaCaptureStatus, CUstreamCaptureStatus);
SAME_TYPE(CudaTensorMap, CUtensorMap);

SAME_TYPE(CudaLaunchAttribute, CUlaunchAttribute);
SAME_FIELD(CudaLaunchAttribute, id, CUlaunchAttribute, id);
SAME_FIELD(CudaLaunchAttribute, value.cluster, CUlaunchAttribute, value.clusterDim);
SAME_FIELD(CudaLaunchAttribute, value.overlap, CUlaunchAttribute, value.programmaticStreamSerializationAllowed);

#define SAME_GEOMETRY(Ours, Theirs)                                                                                    \
  SAME_TYPE(Ours, Theirs);                                                                                             \
  SAME_FIELD(Ours, grid[0], Theirs, gridDimX);                                                                         \
  SAME_FIELD(Ours, grid[2], Theirs, gridDimZ);                                                                         \
  SAME_FIELD(Ours, block[0], Theirs, blockDimX);                                                                       \
  SAME_FIELD(Ours, block[2], Theirs, blockDimZ);                                                                       \
  SAME_FIELD(Ours, shared_bytes, Theirs, sharedMemBytes)

SAME_GEOMETRY(CudaLaunchConfig, CUlaunchConfig);
SAME_FIELD(CudaLaunchConfig, stream, CUlaunchConfig, hStream);
SAME_FIELD(CudaLaunchConfig, attributes, CUlaunchConfig, attrs);
SAME_FIELD(CudaLaunchConfig, attribute_count, CUlaunchConfig, numAttrs);

SAME_GEOMETRY(CudaKernelNode, CUDA_KERNEL_NODE_PARAMS_v2);
SAME_FIELD(CudaKernelNode, function, CUDA_KERNEL_NODE_PARAMS_v2, func);
SAME_FIELD(CudaKernelNode, parameters, CUDA_KERNEL_NODE_PARAMS_v2, kernelParams);
SAME_FIELD(CudaKernelNode, extra, CUDA_KERNEL_NODE_PARAMS_v2, extra);
SAME_FIELD(CudaKernelNode, context, CUDA_KERNEL_NODE_PARAMS_v2, ctx);

SAME_TYPE(CudaCopyNode, CUDA_MEMCPY3D);
SAME_FIELD(CudaCopyNode, from.memory_type, CUDA_MEMCPY3D, srcMemoryType);
SAME_FIELD(CudaCopyNode, from.device, CUDA_MEMCPY3D, srcDevice);
SAME_FIELD(CudaCopyNode, from.pitch, CUDA_MEMCPY3D, srcPitch);
SAME_FIELD(CudaCopyNode, from.height, CUDA_MEMCPY3D, srcHeight);
SAME_FIELD(CudaCopyNode, to.memory_type, CUDA_MEMCPY3D, dstMemoryType);
SAME_FIELD(CudaCopyNode, to.device, CUDA_MEMCPY3D, dstDevice);
SAME_FIELD(CudaCopyNode, to.pitch, CUDA_MEMCPY3D, dstPitch);
SAME_FIELD(CudaCopyNode, to.height, CUDA_MEMCPY3D, dstHeight);
SAME_FIELD(CudaCopyNode, width, CUDA_MEMCPY3D, WidthInBytes);
SAME_FIELD(CudaCopyNode, height, CUDA_MEMCPY3D, Height);
SAME_FIELD(CudaCopyNode, depth, CUDA_MEMCPY3D, Depth);

SAME_TYPE(CudaFillNode, CUDA_MEMSET_NODE_PARAMS);
SAME_FIELD(CudaFillNode, to, CUDA_MEMSET_NODE_PARAMS, dst);
SAME_FIELD(CudaFillNode, pitch, CUDA_MEMSET_NODE_PARAMS, pitch);
SAME_FIELD(CudaFillNode, value, CUDA_MEMSET_NODE_PARAMS, value);
SAME_FIELD(CudaFillNode, element_bytes, CUDA_MEMSET_NODE_PARAMS, elementSize);
SAME_FIELD(CudaFillNode, width, CUDA_MEMSET_NODE_PARAMS, width);
SAME_FIELD(CudaFillNode, height, CUDA_MEMSET_NODE_PARAMS, height);

// With the header's types in place of ours, each parameter list must be the header's.
#define DeviceAddress CUdeviceptr
#define CudaResult CUresult
#define CudaDeviceAttribute CUdevice_attribute
#define CudaFunctionAttribute CUfunction_attribute
#define CudaCaptureMode CUstreamCaptureMode
#define CudaCaptureStatus CUstreamCaptureStatus
#define CudaMapType CUtensorMapDataType
#define CudaMapInterleave CUtensorMapInterleave
#define CudaMapSwizzle CUtensorMapSwizzle
#define CudaMapPromotion CUtensorMapL2promotion
#define CudaMapFill CUtensorMapFloatOOBfill
#define CudaTensorMap CUtensorMap
#define CudaLaunchConfig CUlaunchConfig
#define CudaKernelNode CUDA_KERNEL_NODE_PARAMS_v2
#define CudaCopyNode CUDA_MEMCPY3D
#define CudaFillNode CUDA_MEMSET_NODE_PARAMS

// CUDA 13 moved on to later versions of three functions, which drivers for 12.0 lack. These are their CUDA 12 forms.
#if CUDA_VERSION >= 13000
#undef cuEventElapsedTime
#undef cuStreamUpdateCaptureDependencies
CUresult cuStreamUpdateCaptureDependencies(CUstream, CUgraphNode *, size_t, unsigned);
CUresult cuEventElapsedTime(float *, CUevent, CUevent);
CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus *, cuuint64_t *, CUgraph *, const CUgraphNode **,
                                   size_t *);
#endif

#define SAME_PROTOTYPE(name, version, parameters)                                                                      \
  _Static_assert(__builtin_types_compatible_p(__typeof__(cu##name##version), CUresult parameters), #name);
DRIVER_FUNCTIONS(SAME_PROTOTYPE)

#define SPELLED(symbol) #symbol
#define EXPANDED(symbol) SPELLED(symbol)
#define NAMES(name, version, parameters) {"cu" #name #version, EXPANDED(cu##name)},
static const struct { const char *ours, *theirs; } names[] = {DRIVER_FUNCTIONS(NAMES)};

static void symbols_have_the_headers_versions(Arena *arena) {
  (void)arena;
  for (int i = 0; i < COUNT_OF(names); ++i)
    if (strcmp(names[i].theirs, "cuStreamGetCaptureInfo_v3") != 0) assert_string_equal(names[i].ours, names[i].theirs);
}

static void the_toolkits_stub_exports_every_symbol(Arena *arena) {
  (void)arena;
  void *stub = dlopen("/usr/local/cuda/lib64/stubs/libcuda.so", RTLD_LAZY);
  if (!stub) {
    skip();
    return;
  }
  for (int i = 0; i < COUNT_OF(names); ++i)
    if (!dlsym(stub, names[i].ours)) fail(FERRULE_INTERNAL_ERROR, "%s is not exported", names[i].ours);
  dlclose(stub);
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(symbols_have_the_headers_versions),
                                     UNIT_TEST(the_toolkits_stub_exports_every_symbol)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
#else
int main(void) {
  print_message("skipped: no CUDA toolkit is installed in /usr/local/cuda\n");
  return 0;
}
#endif
