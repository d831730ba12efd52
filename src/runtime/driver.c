#include "runtime/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "base/arena.h"

enum { OLDEST_VERSION = 12000 };

static Driver table;
static atomic_bool ready;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

#define DRIVER_SYMBOL(name, version, parameters) {"cu" #name #version, offsetof(Driver, name)},
static const struct {
  const char *name;
  size_t offset;
} symbols[] = {DRIVER_FUNCTIONS(DRIVER_SYMBOL)};

void driver_fail(const char *call, CudaResult result) {
  const char *name = NULL, *text = NULL;
  if (table.GetErrorName(result, &name) || !name) name = "an unknown error";
  if (table.GetErrorString(result, &text) || !text) text = "no description";
  if (result == DRIVER_OUT_OF_MEMORY) fail(FERRULE_OUT_OF_MEMORY, "out of device memory (%s: %s)", call, name);
  fail(FERRULE_DEVICE_ERROR, "%s failed with %s (%d): %s", call, name, result, text);
}

// Returns the name of a symbol that the library lacks, or NULL.
static const char *find_symbols(void *library) {
  const char *missing = NULL;
  for (int i = 0; i < COUNT_OF(symbols); ++i) {
    void *address = dlsym(library, symbols[i].name);
    memcpy((char *)&table + symbols[i].offset, (const void *)&address, sizeof address);
    if (!address) missing = symbols[i].name;
  }
  return missing;
}

// The library is never closed: the driver does not survive being unloaded.
static void load(void) {
  static void *library;
  if (!library) library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) fail(FERRULE_DEVICE_ERROR, "no NVIDIA driver is installed (%s)", dlerror());
  const char *missing = find_symbols(library);
  if (table.DriverGetVersion && !table.DriverGetVersion(&table.version) && table.version < OLDEST_VERSION)
    fail(FERRULE_DEVICE_ERROR, "the NVIDIA driver supports CUDA %d.%d, but Ferrule needs 12.0 (driver 525) or later",
         table.version / 1000, table.version % 1000 / 10);
  if (missing) fail(FERRULE_DEVICE_ERROR, "the NVIDIA driver, libcuda.so.1, has no function %s", missing);
  const CudaResult result = table.Init(0);
  if (result == DRIVER_NO_DEVICE)
    fail(FERRULE_DEVICE_ERROR, "the NVIDIA driver finds no GPU (is CUDA_VISIBLE_DEVICES set?)");
  driver_check("cuInit", result);
  driver_check("cuDriverGetVersion", table.DriverGetVersion(&table.version));
}

static void unlock(void *mutex) { pthread_mutex_unlock(mutex); }

const Driver *driver(void) {
  if (atomic_load_explicit(&ready, memory_order_acquire)) return &table;
  Cleanup locked;
  pthread_mutex_lock(&loading);
  cleanup_push(&locked, unlock, &loading);
  if (!atomic_load(&ready)) load();
  atomic_store(&ready, true);
  cleanup_run(&locked);
  return &table;
}
