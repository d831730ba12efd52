// What happens around every call: the settings, the lock, counting, injected failures and leaks.
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "driver/state.h"

Card card;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static const char *current_call;
static bool initialised, faulted;
static long violations;

static struct {
  const char *name;
  long calls;
} counts[128];

static struct {
  char function[64];
  long countdown;
  CudaResult result;
} injected;

// ThreadSanitizer must see neither the stand-in's accesses nor its lock, which would order all the product's threads
// and so hide their races. These functions exist only when it is loaded.
#define ANNOTATIONS(X, when) X(AnnotateIgnoreSync##when) X(AnnotateIgnoreWrites##when)
#define DECLARE_ANNOTATION(name) __attribute__((weak, visibility("default"))) void name(const char *file, int line);
#define CALL_ANNOTATION(name)                                                                                          \
  if (name) name(__FILE__, __LINE__);
ANNOTATIONS(DECLARE_ANNOTATION, Begin)
ANNOTATIONS(DECLARE_ANNOTATION, End)

static void take_lock(void) {
  ANNOTATIONS(CALL_ANNOTATION, Begin)
  pthread_mutex_lock(&lock);
}

static void release_lock(void) {
  pthread_mutex_unlock(&lock);
  ANNOTATIONS(CALL_ANNOTATION, End)
}

static long setting(const char *name, long usual) {
  const char *text = getenv(name);
  return text ? strtol(text + strcspn(text, "0123456789"), NULL, 10) : usual;
}

static void read_settings(void) {
  const int arch = (int)setting("STANDIN_ARCH", 90);
  const int kilobytes = arch < 80 ? 64 : arch == 80 || arch == 87 ? 164 : arch >= 90 && arch < 120 ? 228 : 100;
  card = (Card){.count = (int)setting("STANDIN_DEVICES", 1),
                .arch = arch,
                .processors = (int)setting("STANDIN_PROCESSORS", 4),
                .block_shared_bytes = (kilobytes - (arch >= 80)) << 10,
                .processor_shared_bytes = kilobytes << 10,
                .version = (int)setting("STANDIN_VERSION", 13000),
                .slowdown = (int)setting("STANDIN_SLOWDOWN", 1),
                .slow_kernel = getenv("STANDIN_SLOW_KERNEL"),
                .memory_bytes = (size_t)setting("STANDIN_MEMORY_MB", 16384) << 20,
                .skip_kernels = setting("STANDIN_SKIP_KERNELS", 0),
                .skip_replays = setting("STANDIN_SKIP_REPLAYS", 0)};
}

// STANDIN_FAIL is FUNCTION:NTH.
__attribute__((constructor)) static void start(void) {
  read_settings();
  const char *text = getenv("STANDIN_FAIL");
  if (!text) return;
  const int length = (int)strcspn(text, ":");
  snprintf(injected.function, sizeof injected.function, "%.*s", length, text);
  injected.countdown = text[length] ? strtol(text + length + 1, NULL, 10) : 1;
}

__attribute__((destructor)) static void check_at_exit(void) {
  if (!setting("STANDIN_STRICT", 0) || (!standin_live_objects() && !violations)) return;
  fprintf(stderr, "stand-in: %ld objects leaked, with %zu bytes of device memory; %ld violations\n",
          standin_live_objects(), standin_device_bytes(), violations);
  fflush(NULL);
  _exit(70);
}

static bool starts_with(const char *name, const char *start) { return !strncmp(name, start, strlen(start)); }

CudaResult call_begin(const char *name, Needs needs) {
  take_lock();
  current_call = name;
  int slot = 0;
  while (counts[slot].name && counts[slot].name != name) ++slot;
  counts[slot].name = name;
  ++counts[slot].calls;
  if (needs != RELEASING && injected.countdown && starts_with(name, injected.function) && !--injected.countdown)
    return injected.result ? injected.result : strstr(name, "Alloc") ? OUT_OF_MEMORY : UNKNOWN;
  if (needs == ANYTIME) return DRIVER_SUCCESS;
  REQUIRE(initialised, NOT_INITIALIZED, "cuInit has not been called");
  if (needs != IN_CONTEXT) return DRIVER_SUCCESS;
  REQUIRE(current_context(), INVALID_CONTEXT, "the thread has no current context");
  return card_status();
}

void call_end(const CudaResult *unused) {
  (void)unused;
  release_lock();
}

CudaResult violation(CudaResult result, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fprintf(stderr, "stand-in: %s: ", current_call);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
  ++violations;
  return result;
}

void card_faulted(void) {
  faulted = true;
  ++violations;
}

CudaResult card_status(void) { return faulted ? LAUNCH_FAILED : DRIVER_SUCCESS; }
void standin_clear_fault(void) { faulted = false; }
long standin_violations(void) { return violations; }

long standin_calls(const char *function) {
  long calls = 0;
  take_lock();
  for (int slot = 0; counts[slot].name; ++slot)
    if (starts_with(counts[slot].name, function)) calls += counts[slot].calls;
  release_lock();
  return calls;
}

long standin_fail(const char *function, long nth, CudaResult result) {
  take_lock();
  const long ahead = injected.countdown;
  snprintf(injected.function, sizeof injected.function, "%s", function);
  injected.countdown = nth;
  injected.result = result;
  release_lock();
  return ahead;
}

// The settings are read again, so that a test can make them first.
CudaResult cuInit(unsigned flags) {
  ENTER(ANYTIME);
  REQUIRE(!flags, INVALID_VALUE, "the flags must be 0");
  read_settings();
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!card.count || (visible && (!*visible || *visible == '-'))) return NO_DEVICE;
  initialised = true;
  return DRIVER_SUCCESS;
}

CudaResult cuDriverGetVersion(int *version) {
  ENTER(ANYTIME);
  *version = card.version;
  return DRIVER_SUCCESS;
}

#define RESULT_ROW(name, value, description) {value, "CUDA_ERROR_" #name, description},
static const struct {
  CudaResult result;
  const char *name, *description;
} results[] = {{DRIVER_SUCCESS, "CUDA_SUCCESS", "no error"}, RESULTS(RESULT_ROW)};

static CudaResult describe(CudaResult result, const char **text, bool name) {
  *text = NULL;
  for (size_t i = 0; i < sizeof results / sizeof *results; ++i)
    if (results[i].result == result) *text = name ? results[i].name : results[i].description;
  return *text ? DRIVER_SUCCESS : INVALID_VALUE;
}

CudaResult cuGetErrorName(CudaResult result, const char **name) { return describe(result, name, true); }
CudaResult cuGetErrorString(CudaResult result, const char **text) { return describe(result, text, false); }
