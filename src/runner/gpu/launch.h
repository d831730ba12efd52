// The runner's kernels on one GPU, whose context must be current.
#pragma once

#include "base/table.h"
#include "eval/noise_step.cuh"
#include "runner/gpu/runner_arguments.cuh"
#include "runner/runner.h"
#include "runtime/device.h"

typedef enum RunnerKernel { RUN_MAP, RUN_MAGNITUDE, RUN_REDUCE, RUN_WINDOW, RUN_PRODUCT, RUN_KERNELS } RunnerKernel;

struct RunnerGpu {
  Arena *arena;
  const char *cache_folder;
  Reporter *reporter;
  double demand;     // the operations that its runners have done, or are sure to
  CudaStream stream; // NULL until the kernels are loaded
  CudaFunction functions[RUN_KERNELS];
  bool insists;            // on every node that it has a kernel for, however small
  bool distrusted;         // it failed to load, or differed from the host, and is used no more
  Table checked;           // the kinds of node that the host has computed too
  double check_operations; // that those took
};

// Compiles and loads the kernels, unless that is done.
void gpu_load(RunnerGpu *gpu);
void gpu_launch(const RunnerGpu *gpu, RunnerKernel kernel, int64_t blocks, const void *arguments);
