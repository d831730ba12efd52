// Runs a graph node by node while an observer watches. The guard's reference, its simulation of a GPU's rounding and
// calibration all run here: on the GPU if there is one and the work is worth it, and else on the host.
#pragma once

#include "eval/eval.h"

// A GPU is given this many times the work that a many-core host would get.
enum { GPU_SPEEDUP = 8 };

// The kernels, and the record of their cross-checks, that the runners of one build share.
typedef struct RunnerGpu RunnerGpu;

// For the GPU whose context is current now and whenever its runners run. Nothing is loaded until one needs it.
// FERRULE_REFERENCE=gpu has it take even the smallest work, and with FERRULE_REFERENCE=cpu this returns NULL.
RunnerGpu *runner_gpu_create(Arena *arena, const char *cache_folder, Reporter *reporter);

// The memory that it has free, or 0 for NULL.
double runner_gpu_bytes(const RunnerGpu *gpu);

// Whether runs of this size are worth the GPU, if `later` operations in all are sure to follow. `gpu` may be NULL.
bool runner_gpu_is_worth(RunnerGpu *gpu, double operations, double later);

// It keeps its memory, and the GPU's copy of the constants, from one run to the next and until the arena is freed.
// Between runs that measure no magnitudes, the module may gain and lose nodes.
typedef struct Runner Runner;

// `gpu` may be NULL.
Runner *runner_create(Arena *arena, const Module *module, RunnerGpu *gpu);

const Module *runner_module(const Runner *runner);

// As evaluator_run(). The outputs last until the next run. If the GPU lacks the memory, or differs from the host in a
// cross-check, the run starts again on the host, so the observer may see some values twice.
const HostTensor *runner_run(Runner *runner, Bindings *bindings, const HostTensor *inputs, EvalOptions options);
