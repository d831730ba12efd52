#include "runner/runner.h"

#include <stdlib.h>

#include "runner/gpu/gpu.h"
#include "runner/shapes.h"

// The least work, in operations of a matrix product, that is worth the GPU. The first is what the host could do while
// the GPU's kernels compile, and the second what it could do during one run's launches and copies.
#define LEAST_TO_COMPILE 5e10
#define LEAST_TO_LAUNCH 2e9

struct Runner {
  const Module *module;
  RunnerGpu *gpu;
  HostTensor *outputs;
  Arena *working; // holds the rest; NULL before the first run
  Evaluator *evaluator;
  Offload *offload;
};

RunnerGpu *runner_gpu_create(Arena *arena, const char *cache_folder, Reporter *reporter) {
  const char *wish = getenv("FERRULE_REFERENCE");
  if (wish && !strcmp(wish, "cpu")) return NULL;
  RunnerGpu *gpu = arena_new(arena, RunnerGpu, 1);
  *gpu = (RunnerGpu){.arena = arena_child(arena), .cache_folder = cache_folder, .reporter = reporter};
  gpu->checked.arena = gpu->arena;
  gpu->insists = wish && !strcmp(wish, "gpu");
  return gpu;
}

double runner_gpu_bytes(const RunnerGpu *gpu) { return gpu ? (double)device_free_bytes() : 0; }

bool runner_gpu_is_worth(RunnerGpu *gpu, double operations, double later) {
  if (!gpu || gpu->distrusted) return false;
  gpu->demand += later;
  return gpu->insists || (operations >= LEAST_TO_LAUNCH && gpu->demand + operations >= LEAST_TO_COMPILE);
}

static void stop_working(void *argument) {
  Runner *runner = argument;
  if (runner->offload) driver()->StreamSynchronize(runner->gpu->stream); // kernels may still be reading its memory
  arena_free(runner->working);
  runner->working = NULL;
  runner->evaluator = NULL;
  runner->offload = NULL;
}

Runner *runner_create(Arena *arena, const Module *module, RunnerGpu *gpu) {
  Runner *runner = arena_new(arena, Runner, 1);
  *runner = (Runner){.module = module, .gpu = gpu};
  runner->outputs = arena_new(arena, HostTensor, module->signature.outputs.count);
  arena_defer(arena, stop_working, runner);
  return runner;
}

const Module *runner_module(const Runner *runner) { return runner->module; }

typedef struct Call {
  Runner *runner;
  Bindings *bindings;
  const HostTensor *inputs;
  EvalOptions options;
  bool on_gpu;
} Call;

static void run(void *argument) {
  const Call *call = argument;
  Runner *runner = call->runner;
  if (!runner->working) {
    runner->working = arena_open();
    arena_keep(runner->working);
  }
  if (!runner->evaluator) runner->evaluator = evaluator_create(runner->working, runner->module);
  if (call->on_gpu && !runner->offload) runner->offload = offload_create(runner->working, runner->gpu, runner->module);
  EvalOptions options = call->options;
  options.accelerator = call->on_gpu ? &runner->offload->accelerator : NULL;
  evaluator_run(runner->evaluator, call->bindings, call->inputs, runner->outputs, &options);
  if (call->on_gpu && options.magnitudes)
    offload_collect(runner->offload, options.magnitudes, runner->module->value_count);
}

// Sizes that data decides are not in the estimate, so the host gives up once the work turns out to be worth the GPU.
static bool try_on_host(Call call) {
  double operations = 0, *total = call.options.operations;
  const bool limited = call.options.most_operations > 0 && call.options.most_operations <= LEAST_TO_COMPILE;
  call.options.operations = &operations;
  if (!limited) call.options.most_operations = LEAST_TO_COMPILE;
  Error error;
  const bool done = attempt(run, &call, &error);
  call.runner->gpu->demand += operations;
  if (!done && (limited || operations <= LEAST_TO_COMPILE)) fail(error.status, "%s", error.message);
  if (done && total) *total = operations;
  return done;
}

static bool try_on_gpu(Call call) {
  Runner *runner = call.runner;
  RunnerGpu *gpu = runner->gpu;
  Error error;
  call.on_gpu = true;
  gpu->demand += LEAST_TO_COMPILE;
  if (attempt(run, &call, &error)) return true;
  stop_working(runner);
  const bool host_may_do = gpu->distrusted || error.status == FERRULE_OUT_OF_MEMORY;
  if (!host_may_do || error.status == FERRULE_CANCELLED || error.status == FERRULE_DEVICE_ERROR)
    fail(error.status, "%s", error.message);
  report_log(gpu->reporter, gpu->distrusted ? FERRULE_LOG_WARNING : FERRULE_LOG_VERBOSE,
             "the model's reference runs on the CPU instead: %s", error.message);
  runner->gpu = NULL;
  return false;
}

const HostTensor *runner_run(Runner *runner, Bindings *bindings, const HostTensor *inputs, EvalOptions options) {
  Call call = {runner, bindings, inputs, options, false};
  if (runner->gpu && !runner->gpu->distrusted) {
    const bool worth =
        runner->offload || runner_gpu_is_worth(runner->gpu, cost_of(runner->module, bindings).operations, 0);
    if ((!worth && try_on_host(call)) || try_on_gpu(call)) return runner->outputs;
  }
  run(&call);
  return runner->outputs;
}
