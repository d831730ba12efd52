// Modules, functions and launches.
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "driver/state.h"

enum { USUAL_SHARED_BYTES = 48 << 10 };

struct CUmod_st {
  Handle handle;
  void *library;
  u64 key;
  Elf64_Shdr bss;
  CudaFunction functions;
};

struct CUfunc_st {
  Handle handle;
  CudaFunction next;
  u64 key;
  Grid grid; // as much of it as does not depend on the launch
  const StandinKernel *facts;
  int static_bytes, max_dynamic_bytes;
  bool large_clusters;
  char name[];
};

static bool runs_on_card(int arch) { return arch / 10 == card.arch / 10 && arch <= card.arch; }

CudaResult cuModuleLoadData(CudaModule *module, const void *image) {
  ENTER(IN_CONTEXT);
  if (memcmp(image, ELFMAG, SELFMAG) == 0) return violation(NO_BINARY_FOR_GPU, "that is code for a real card");
  if (memcmp(image, CUBIN_MAGIC, 8) != 0) return INVALID_IMAGE;
  Cubin cubin;
  memcpy(&cubin, image, sizeof cubin);
  if (!runs_on_card(cubin.arch)) return NO_BINARY_FOR_GPU;
  REQUIRE(cubin.sanitized == SANITIZED, INVALID_IMAGE, "that was compiled with other sanitizers");

  const u8 *object = (const u8 *)image + sizeof cubin;
  char path[PATH_BYTES], draft[PATH_BYTES];
  cache_path(path, cubin.key, ".so");
  cache_private_path(draft, cubin.key, ".so");
  if (access(path, R_OK) && write_whole(draft, object, cubin.size)) rename(draft, path);
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  REQUIRE(library, INVALID_IMAGE, "%s", dlerror());
  *module = handle_new(MODULE, sizeof **module);
  (*module)->library = library;
  (*module)->key = cubin.key;
  (*module)->bss = elf_section(object, ".bss");
  return DRIVER_SUCCESS;
}

CudaResult cuModuleUnload(CudaModule module) {
  ENTER(RELEASING);
  REQUIRE_HANDLE(module, MODULE);
  REQUIRE(module->handle.context == current_context(), INVALID_CONTEXT, "the module's context is not current");
  finish_all_work();
  for (CudaFunction function = module->functions, next; function; function = next) {
    next = function->next;
    handle_free(function);
  }
  // AddressSanitizer needs the library to name the lines of a stack.
  if (!SANITIZED) dlclose(module->library);
  handle_free(module);
  return DRIVER_SUCCESS;
}

CudaResult cuModuleGetFunction(CudaFunction *result, CudaModule module, const char *name) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(module, MODULE);
  for (*result = module->functions; *result; *result = (*result)->next)
    if (!strcmp((*result)->name, name)) return DRIVER_SUCCESS;
  char facts_name[1024];
  snprintf(facts_name, sizeof facts_name, "facts_of_%s", name);
  const StandinKernel *facts = dlsym(module->library, facts_name);
  if (!facts) return NOT_FOUND;
  // Red zones make a sanitized module's size meaningless.
  const int static_bytes = SANITIZED ? 0 : (int)module->bss.sh_size;
  REQUIRE(static_bytes <= USUAL_SHARED_BYTES, INVALID_IMAGE, "%s has %d bytes of static shared memory", name,
          static_bytes);

  struct link_map *map;
  dlinfo(module->library, RTLD_DI_LINKMAP, (void *)&map);
  CudaFunction function = *result = handle_new(FUNCTION, sizeof *function + strlen(name) + 1);
  function->handle.context = module->handle.context;
  function->next = module->functions;
  module->functions = function;
  function->key = module->key;
  function->facts = facts;
  function->static_bytes = static_bytes;
  function->max_dynamic_bytes = USUAL_SHARED_BYTES - static_bytes;
  function->grid = (Grid){.name = memcpy(function->name, name, strlen(name) + 1),
                          .entry = (void (*)(const void *))dlsym(module->library, name),
                          .registers = kernel_registers(facts),
                          .static_shared = (u8 *)(map->l_addr + module->bss.sh_addr),
                          .static_bytes = (u32)module->bss.sh_size};
  return DRIVER_SUCCESS;
}

CudaResult cuFuncSetAttribute(CudaFunction function, CudaFunctionAttribute attribute, int value) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(function, FUNCTION);
  if (attribute == FUNCTION_MAX_DYNAMIC_SHARED_BYTES) {
    // Dynamic shared memory is aligned to 1024 bytes, and the padding counts.
    REQUIRE(value >= 0 && value <= card.block_shared_bytes - (function->static_bytes + 1023) / 1024 * 1024,
            INVALID_VALUE, "%s wants %d + %d bytes of shared memory, and a block may have %d", function->name,
            function->static_bytes, value, card.block_shared_bytes);
    function->max_dynamic_bytes = value;
  } else if (attribute == FUNCTION_LARGE_CLUSTERS) {
    function->large_clusters = value;
  } else {
    REQUIRE(attribute == FUNCTION_CARVEOUT, INVALID_VALUE, "the stand-in lacks attribute %d", attribute);
  }
  return DRIVER_SUCCESS;
}

CudaResult kernel_work(Work *work, CudaFunction function, const unsigned *grid, const unsigned *block,
                       unsigned shared_bytes, void **parameters, void **extra) {
  REQUIRE_HANDLE(function, FUNCTION);
  const char *name = function->name;
  const bool cooperative = work->grid.cooperative;
  const int cluster = cooperative ? 1 : work->grid.cluster;
  const u64 threads = (u64)block[0] * block[1] * block[2];
  REQUIRE(grid[0] && grid[1] && grid[2] && grid[0] <= 0x7FFFFFFF && grid[1] <= 65535 && grid[2] <= 65535, INVALID_VALUE,
          "%s has a grid of %u x %u x %u", name, grid[0], grid[1], grid[2]);
  REQUIRE(threads && threads <= 1024 && threads <= (u64)function->facts->threads && block[2] <= 64, INVALID_VALUE,
          "%s has %llu threads in a block, and was compiled for %d", name, threads, function->facts->threads);
  REQUIRE(shared_bytes <= (unsigned)function->max_dynamic_bytes, INVALID_VALUE,
          "%s has %u bytes of dynamic shared memory, and its limit is %d", name, shared_bytes,
          function->max_dynamic_bytes);
  REQUIRE(cluster >= 1 && cluster <= (function->large_clusters ? 16 : 8) && grid[0] % (unsigned)cluster == 0,
          INVALID_CLUSTER_SIZE, "%s has %u blocks in clusters of %d", name, grid[0], cluster);
  REQUIRE(function->facts->argument_bytes <= 4096, INVALID_VALUE, "%s has over 4096 bytes of arguments", name);
  REQUIRE(parameters && parameters[0] && !extra, INVALID_VALUE, "%s is not given its one parameter", name);
  REQUIRE(!cooperative || ((int)grid[0] <= card.processors && grid[0] <= 16 && grid[1] * grid[2] == 1), INVALID_VALUE,
          "%s is cooperative, and its %u blocks cannot all run at once", name, grid[0]);
  Grid launched = function->grid;
  launched.cooperative = cooperative;
  launched.blocks = (StandinIndex){grid[0], grid[1], grid[2]};
  launched.threads = (StandinIndex){block[0], block[1], block[2]};
  launched.dynamic_bytes = shared_bytes;
  launched.cluster = cooperative ? (int)grid[0] : cluster; // the blocks of a cluster run together
  launched.overlaps = work->grid.overlaps;
  work->grid = launched;
  work->function = function;
  work->owned = parameters[0];
  work->bytes = (size_t)function->facts->argument_bytes;
  return DRIVER_SUCCESS;
}

// Repeatable, and different enough between kernels that a tuner has a choice to make.
double kernel_microseconds(const Work *work) {
  const bool slow = card.slow_kernel && !strcmp(card.slow_kernel, work->function->name);
  return (100 + (double)(work->function->key % 64)) * card.slowdown * (slow ? 10 : 1);
}

CudaResult cuLaunchKernelEx(const CudaLaunchConfig *config, CudaFunction function, void **parameters, void **extra) {
  ENTER(IN_CONTEXT);
  Work work = {.kind = WORK_KERNEL, .grid.cluster = 1};
  for (unsigned i = 0; i < config->attribute_count; ++i) {
    const CudaLaunchAttribute *attribute = &config->attributes[i];
    const unsigned *size = attribute->value.cluster;
    if (attribute->id == LAUNCH_OVERLAP) {
      work.grid.overlaps = attribute->value.overlap;
    } else if (attribute->id == LAUNCH_COOPERATIVE) {
      work.grid.cooperative = attribute->value.cooperative;
    } else {
      REQUIRE(attribute->id == LAUNCH_CLUSTER, NOT_SUPPORTED, "the stand-in lacks attribute %d", attribute->id);
      REQUIRE(size[1] == 1 && size[2] == 1, NOT_SUPPORTED, "the stand-in has clusters along x only");
      work.grid.cluster = (int)size[0];
    }
  }
  REQUIRE(card.arch >= 90 || (work.grid.cluster == 1 && !work.grid.overlaps), NOT_SUPPORTED,
          "sm_%d has neither clusters nor overlapping launches", card.arch);
  TRY(kernel_work(&work, function, config->grid, config->block, config->shared_bytes, parameters, extra));
  REQUIRE(function->handle.context == stream_context(config->stream), INVALID_HANDLE,
          "the function and the stream are of different contexts");
  return stream_submit(config->stream, &work);
}
