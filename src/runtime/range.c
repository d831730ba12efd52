// NVTX has no library to link with. A profiler names one of its own in the environment, and that library asks its
// client for tables of function pointers and fills them in.
#include "runtime/range.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

// Numbers from nvtxTypes.h, and room for more functions than any of its modules has.
enum { NVTX_VERSION = 3, TABLE_CALLBACKS = 1, TABLE_VERSION = 3, MODULE_CORE = 1, MODULES = 7, FUNCTIONS = 32 };
enum { RANGE_PUSH = 9, RANGE_POP = 11 };

typedef void (*Function)(void);

static Function functions[MODULES][FUNCTIONS];
static Function *places[MODULES][FUNCTIONS + 1];
static bool attached;

static int get_function_table(int module, Function ***table, unsigned *count) {
  if (module < MODULE_CORE || module >= MODULES) return 0;
  for (int i = 1; i < FUNCTIONS; ++i) places[module][i] = &functions[module][i];
  if (table) *table = places[module];
  if (count) *count = FUNCTIONS;
  return 1;
}

static void ignore_version(uint32_t version) { (void)version; }

static const void *get_export_table(uint32_t id) {
  static const struct {
    size_t size;
    int (*get)(int, Function ***, unsigned *);
  } callbacks = {sizeof callbacks, get_function_table};
  static const struct {
    size_t size;
    uint32_t version, reserved;
    void (*set)(uint32_t);
  } version = {sizeof version, NVTX_VERSION, 0, ignore_version};
  return id == TABLE_CALLBACKS ? (const void *)&callbacks : id == TABLE_VERSION ? (const void *)&version : NULL;
}

static void attach(void) {
  const char *path = secure_getenv("NVTX_INJECTION64_PATH");
  void *library = path && *path ? dlopen(path, RTLD_LAZY) : NULL;
  void *symbol = library ? dlsym(library, "InitializeInjectionNvtx2") : NULL;
  int (*initialise)(const void *(*)(uint32_t));
  memcpy((void *)&initialise, (const void *)&symbol, sizeof symbol);
  attached =
      symbol && initialise(get_export_table) && functions[MODULE_CORE][RANGE_PUSH] && functions[MODULE_CORE][RANGE_POP];
}

static void pop(void *unused) {
  (void)unused;
  ((int (*)(void))functions[MODULE_CORE][RANGE_POP])();
}

void range_open(Range *range, const char *name) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, attach);
  range->open = attached;
  if (!attached) return;
  ((int (*)(const char *))functions[MODULE_CORE][RANGE_PUSH])(name);
  cleanup_push(&range->cleanup, pop, NULL);
}

void range_close(Range *range) {
  if (range->open) cleanup_run(&range->cleanup);
}
