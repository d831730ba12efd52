// The few calls of the CUDA runtime that Polygraphy makes, on the stand-in driver. NVIDIA's own runtime needs the real
// driver. Copies are done at once, after whatever is queued.
#include <stddef.h>
#include <stdint.h>

int cuInit(unsigned flags);
int cuCtxGetCurrent(void **context);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuMemAlloc_v2(uint64_t *address, size_t bytes);
int cuMemFree_v2(uint64_t address);
int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t bytes);
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t bytes);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamDestroy_v2(void *stream);
int cuStreamSynchronize(void *stream);

#define EXPORTED __attribute__((visibility("default")))

enum { INVALID_VALUE = 1, HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2 };

// Makes the primary context current if none is. Returns whether that failed.
static int enter(void) {
  void *context = NULL;
  if (cuInit(0) || cuCtxGetCurrent(&context)) return 1;
  return !context && (cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
}

EXPORTED int cudaMalloc(uint64_t *address, size_t bytes) {
  return enter() || cuMemAlloc_v2(address, bytes ? bytes : 1);
}
EXPORTED int cudaFree(uint64_t address) { return enter() || (address && cuMemFree_v2(address)); }
EXPORTED int cudaStreamCreate(void **stream) { return enter() || cuStreamCreate(stream, 0); }
EXPORTED int cudaStreamDestroy(void *stream) { return enter() || cuStreamDestroy_v2(stream); }
EXPORTED int cudaStreamSynchronize(void *stream) { return enter() || cuStreamSynchronize(stream); }

EXPORTED int cudaMemcpy(void *to, const void *from, size_t bytes, int kind) {
  if (enter() || cuCtxSynchronize()) return INVALID_VALUE;
  if (kind == HOST_TO_DEVICE) return cuMemcpyHtoD_v2((uintptr_t)to, from, bytes);
  return kind == DEVICE_TO_HOST ? cuMemcpyDtoH_v2(to, (uintptr_t)from, bytes) : INVALID_VALUE;
}

EXPORTED int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream) {
  (void)stream;
  return cudaMemcpy(to, from, bytes, kind);
}
