#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>

enum { NO_DEVICE = 100, INVALID_DEVICE = 101 };

Driver driver;
static int gpu_count;

static void load_driver(void) {
  const struct {
    const char *name;
    void *slot;
  } symbols[] = {{"cuInit", (void *)&driver.init},
                 {"cuDeviceGetCount", (void *)&driver.count},
                 {"cuDevicePrimaryCtxRetain", (void *)&driver.retain},
                 {"cuCtxPushCurrent_v2", (void *)&driver.push},
                 {"cuCtxPopCurrent_v2", (void *)&driver.pop},
                 {"cuStreamCreate", (void *)&driver.create_stream},
                 {"cuStreamDestroy_v2", (void *)&driver.destroy_stream},
                 {"cuStreamSynchronize", (void *)&driver.wait},
                 {"cuMemAlloc_v2", (void *)&driver.allocate},
                 {"cuMemFree_v2", (void *)&driver.free},
                 {"cuMemcpyDtoHAsync_v2", (void *)&driver.copy[0][1]},
                 {"cuMemcpyHtoDAsync_v2", (void *)&driver.copy[1][0]},
                 {"cuMemcpyDtoDAsync_v2", (void *)&driver.copy[1][1]}};
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return;
  for (size_t i = 0; i < sizeof symbols / sizeof *symbols; ++i) {
    *(void **)symbols[i].slot = dlsym(library, symbols[i].name);
    if (!*(void **)symbols[i].slot) return;
  }
  if (driver.init(0) || driver.count(&gpu_count)) gpu_count = 0;
}

bool driver_open(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_driver);
  return gpu_count > 0;
}

// A context takes memory, so it is made only once it is needed. It is kept for the life of the process.
int driver_enter(int gpu) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static void *contexts[MOST_GPUS];
  if (!driver_open()) return NO_DEVICE;
  if (gpu < 0 || gpu >= gpu_count || gpu >= MOST_GPUS) return INVALID_DEVICE;
  pthread_mutex_lock(&lock);
  void *context = contexts[gpu];
  const int result = context ? 0 : driver.retain(&context, gpu);
  if (!result) contexts[gpu] = context;
  pthread_mutex_unlock(&lock);
  return result ? result : driver.push(context);
}

void driver_leave(void) {
  void *context;
  driver.pop(&context);
}
