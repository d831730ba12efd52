// Named ranges on the timeline of a profiler such as Nsight Systems (NVTX). Without one they do nothing.
#pragma once

#include "base/error.h"

typedef struct Range {
  Cleanup cleanup;
} Range;

// A failure closes the range too. Ranges nest. Closing one that is all zeros does nothing.
void range_open(Range *range, const char *name);
void range_close(Range *range);
