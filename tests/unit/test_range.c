// Profiler ranges, with a small NVTX tool of the test's own. It is compiled against the toolkit's header.
#include "unit.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/range.h"

#define CODE(...) #__VA_ARGS__
#define HEADER "/usr/local/cuda/include/nvtx3/nvToolsExt.h"

// clang-format off
static const char TOOL[] = CODE(
  char trace[64];
  static int push(const char *name) { return !strcat(strcat(trace, name), "("); }
  static int pop(void) { return !strcat(trace, ")"); }
  int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get) {
    const NvtxExportTableVersionInfo *version = get(NVTX_ETID_VERSIONINFO);
    const NvtxExportTableCallbacks *callbacks = get(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned count;
    if (version->struct_size != sizeof *version || version->version != NVTX_VERSION) return 0;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &count) || count < NVTX_CBID_CORE_SIZE) return 0;
    *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
    *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
    return 1;
  });
// clang-format on

static void fail_in_a_range(void *unused) {
  (void)unused;
  Range range;
  range_open(&range, "inner");
  fail(FERRULE_CANCELLED, "stop");
}

static void remove_file(void *path) { unlink(path); }

static void ranges_nest_and_close_on_failure(Arena *arena) {
  char *path = arena_string(arena, "/tmp/ferrule-nvtx-XXXXXX");
  assert_int_equal(close(mkstemp(path)), 0);
  arena_defer(arena, remove_file, path);
  FILE *compiler =
      popen(arena_printf(arena, "cc -shared -fPIC -include string.h -include " HEADER " -x c - -o %s", path), "w");
  assert_non_null(compiler);
  fputs(TOOL, compiler);
  assert_int_equal(pclose(compiler), 0);
  setenv("NVTX_INJECTION64_PATH", path, 1);

  Range range;
  range_open(&range, "outer");
  assert_fails(fail_in_a_range, NULL, FERRULE_CANCELLED, "stop");
  range_close(&range);
  assert_string_equal(dlsym(dlopen(path, RTLD_LAZY), "trace"), "outer(inner())");
}

int main(void) {
  const struct CMUnitTest tests[] = {UNIT_TEST(ranges_nest_and_close_on_failure)};
  if (!access(HEADER, R_OK)) return cmocka_run_group_tests(tests, NULL, NULL);
  print_message("skipped: no CUDA toolkit is installed in /usr/local/cuda\n");
  return 0;
}
