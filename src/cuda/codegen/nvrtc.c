#include "cuda/codegen/nvrtc.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "base/integer.h"
#include "base/parallel.h"
#include "cuda/codegen/embedded.h"
#include "target/target.h"

#define NVRTC_FUNCTIONS(X)                                                                                             \
  X(int, Version, int *major, int *minor)                                                                              \
  X(int, CreateProgram, void **program, const char *text, const char *name, int header_count,                          \
    const char *const *headers, const char *const *header_names)                                                       \
  X(int, CompileProgram, void *program, int option_count, const char *const *options)                                  \
  X(int, GetProgramLogSize, void *program, size_t *size)                                                               \
  X(int, GetProgramLog, void *program, char *log)                                                                      \
  X(int, GetCUBINSize, void *program, size_t *size)                                                                    \
  X(int, GetCUBIN, void *program, char *cubin)                                                                         \
  X(int, DestroyProgram, void **program)                                                                               \
  X(const char *, GetErrorString, int result)

struct Nvrtc {
#define X(Result, name, ...) Result (*name)(__VA_ARGS__);
  NVRTC_FUNCTIONS(X)
#undef X
  int version;
  const char *path; // of the library, if it has built-ins beside it as NVIDIA's does
};

enum { NVRTC_OUT_OF_MEMORY = 1, NVRTC_INVALID_OPTION = 5 };

// NVRTC opens its built-ins by bare name, which fails outside the loader's path unless they are already loaded.
static void load_builtins(Nvrtc *nvrtc) {
  Dl_info library;
  const char *slash = dladdr(*(void *const *)&nvrtc->Version, &library) ? strrchr(library.dli_fname, '/') : NULL;
  char builtins[4200];
  if (!slash) return;
  snprintf(builtins, sizeof builtins, "%.*s/libnvrtc-builtins.so.%d.%d", (int)(slash - library.dli_fname),
           library.dli_fname, nvrtc->version / 1000, nvrtc->version % 1000 / 10);
  if (dlopen(builtins, RTLD_NOW | RTLD_LOCAL)) nvrtc->path = library.dli_fname;
}

static bool open_library(Nvrtc *nvrtc, const char *path) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return false;
  bool whole = true;
#define X(Result, name, ...) whole = whole && (*(void **)&nvrtc->name = dlsym(library, "nvrtc" #name));
  NVRTC_FUNCTIONS(X)
#undef X
  int major, minor;
  if (!whole || nvrtc->Version(&major, &minor)) return false;
  nvrtc->version = 1000 * major + 10 * minor;
  load_builtins(nvrtc);
  return true;
}

static bool find_library(Nvrtc *nvrtc, int newest_major) {
  const char *chosen = getenv("FERRULE_NVRTC"),
             *toolkits[] = {getenv("CUDA_HOME"), getenv("CUDA_PATH"), "/usr/local/cuda"};
  if (chosen && *chosen) return open_library(nvrtc, chosen);
  for (int major = newest_major; major >= 12; --major) {
    char path[4096];
    snprintf(path, sizeof path, "libnvrtc.so.%d", major);
    if (open_library(nvrtc, path)) return true;
    for (int i = 0; i < COUNT_OF(toolkits); ++i) {
      if (!toolkits[i]) continue;
      snprintf(path, sizeof path, "%s/lib64/libnvrtc.so.%d", toolkits[i], major);
      if (open_library(nvrtc, path)) return true;
    }
  }
  return false;
}

const Nvrtc *nvrtc_load(int driver_version) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static Nvrtc loaded[2];
  const int newest_major = driver_version && driver_version < 13000 ? 12 : 13;
  Nvrtc *nvrtc = &loaded[newest_major - 12];
  pthread_mutex_lock(&lock);
  const bool found = nvrtc->version || find_library(nvrtc, newest_major);
  pthread_mutex_unlock(&lock);
  if (!found)
    fail(FERRULE_DEVICE_ERROR,
         "building for a GPU needs NVRTC (libnvrtc.so.%s), which was not found: install the CUDA toolkit or the Python "
         "package nvidia-cuda-nvrtc%s, and set FERRULE_NVRTC to the library if the loader does not find it",
         newest_major == 12 ? "12, to suit this driver" : "13 or 12", newest_major == 12 ? "-cu12" : "");
  return nvrtc;
}

int nvrtc_version(const Nvrtc *nvrtc) { return nvrtc->version; }

// NVRTC's front end, a sixth of its time, runs under one lock, so more than a few threads queue for one copy of the
// library. A process that compiles much, on many threads, loads more copies from memory. Each takes about 110 MB.
enum { THREADS_PER_COPY = 3, MOST_COPIES = 4, COMPILES_BEFORE_COPYING = 20 };

// One that compiles may go to. The first stands for the original.
typedef struct Copy {
  Nvrtc nvrtc;
  atomic_bool tried, loaded;
  atomic_int users;
} Copy;

static void load_copy(const Nvrtc *original, Nvrtc *copy) {
  const int from = open(original->path, O_RDONLY | O_CLOEXEC), to = memfd_create("nvrtc", MFD_CLOEXEC);
  ssize_t sent = from < 0 || to < 0 ? -1 : 1;
  while (sent > 0) sent = sendfile(to, from, NULL, 1 << 30);
  char path[64];
  snprintf(path, sizeof path, "/proc/self/fd/%d", to);
  // The descriptor stays open, since the loader knows the library by its number.
  if ((sent < 0 || !open_library(copy, path)) && to >= 0) close(to);
  if (from >= 0) close(from);
}

typedef struct OpenProgram {
  const Nvrtc *nvrtc;
  Copy *copy;
  void *handle;
} OpenProgram;

// Goes to the copy that has fewest users, or loads another if even that one is full.
static OpenProgram share_out(const Nvrtc *original) {
  static Copy copies[1 + MOST_COPIES];
  static atomic_uint compiles;
  Copy *const end = copies + 1 + MOST_COPIES, *chosen = copies;
  for (Copy *copy = copies + 1; copy < end; ++copy)
    if (copy->loaded && copy->nvrtc.version == original->version && copy->users < chosen->users) chosen = copy;
  const bool may_copy = original->path && ++compiles > COMPILES_BEFORE_COPYING;
  for (Copy *copy = copies + 1; may_copy && chosen->users >= THREADS_PER_COPY && copy < end; ++copy) {
    if (copy >= copies + ceil_div(parallel_width(), THREADS_PER_COPY) || atomic_exchange(&copy->tried, true)) continue;
    load_copy(original, &copy->nvrtc);
    copy->loaded = true;
    if (copy->nvrtc.version == original->version) chosen = copy;
    break;
  }
  ++chosen->users;
  return (OpenProgram){chosen == copies ? original : &chosen->nvrtc, chosen, NULL};
}

static void close_program(void *argument) {
  OpenProgram *program = argument;
  if (program->handle) program->nvrtc->DestroyProgram(&program->handle);
  --program->copy->users;
}

static void check(const Nvrtc *nvrtc, int result) {
  if (result)
    fail(result == NVRTC_OUT_OF_MEMORY ? FERRULE_OUT_OF_MEMORY : FERRULE_DEVICE_ERROR, "NVRTC failed: %s",
         nvrtc->GetErrorString(result));
}

Compilation nvrtc_compile(const Nvrtc *nvrtc, Arena *arena, const char *name, const char *text, int arch) {
  OpenProgram program = share_out(nvrtc);
  nvrtc = program.nvrtc;
  Cleanup created;
  cleanup_push(&created, close_program, &program);
  check(nvrtc, nvrtc->CreateProgram(&program.handle, text, name, embedded_count, embedded_texts, embedded_names));
  // The driver's own cache, from 12.9 on, would hide the assembler's report.
  const char *options[] = {arena_printf(arena, "-arch=sm_%d%s", arch, target_typical(arch).wgmma ? "a" : ""),
                           "--ptxas-options=-v",
                           "-std=c++17",
                           "--disable-warnings",
                           "-minimal",
                           "--no-cache"};
  const int unknown = (nvrtc->version < 12040) + (nvrtc->version < 12090);
  const int result = nvrtc->CompileProgram(program.handle, COUNT_OF(options) - unknown, options);
  size_t size;
  check(nvrtc, nvrtc->GetProgramLogSize(program.handle, &size));
  char *log = arena_alloc(arena, size + 1, 1);
  check(nvrtc, nvrtc->GetProgramLog(program.handle, log));
  if (result == NVRTC_INVALID_OPTION)
    fail(FERRULE_UNSUPPORTED, "NVRTC %d.%d cannot compile for sm_%d: %s", nvrtc->version / 1000,
         nvrtc->version % 1000 / 10, arch, log);
  if (result == NVRTC_OUT_OF_MEMORY) check(nvrtc, result);
  if (result)
    fail(FERRULE_INTERNAL_ERROR, "the kernel %s does not compile (%s): %s", name, nvrtc->GetErrorString(result), log);
  check(nvrtc, nvrtc->GetCUBINSize(program.handle, &size));
  char *cubin = arena_alloc(arena, size, 1);
  check(nvrtc, nvrtc->GetCUBIN(program.handle, cubin));
  cleanup_run(&created);
  return (Compilation){{(const uint8_t *)cubin, size}, log};
}
