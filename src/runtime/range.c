#include "runtime/range.h"

// A build that finds no NVTX headers has no ranges.
#ifdef FERRULE_NVTX
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) ((void)(name))
#define nvtxRangePop() ((void)0)
#endif

static void pop(void *unused) {
  (void)unused;
  nvtxRangePop();
}

void range_open(Range *range, const char *name) {
  nvtxRangePushA(name);
  cleanup_push(&range->cleanup, pop, NULL);
}

void range_close(Range *range) {
  if (range->cleanup.undo) cleanup_run(&range->cleanup);
}
