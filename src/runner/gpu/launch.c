#include "runner/gpu/launch.h"

#include "cuda/codegen/compiler.h"

static const struct {
  const char *name, *macro, *arguments;
} kernels[RUN_KERNELS] = {[RUN_MAP] = {"runner_map", "IS_MAP", "RunnerMap"},
                          [RUN_MAGNITUDE] = {"runner_magnitude", "IS_MAGNITUDE", "RunnerMap"},
                          [RUN_REDUCE] = {"runner_reduce", "IS_REDUCE", "RunnerReduce"},
                          [RUN_WINDOW] = {"runner_window", "IS_WINDOW", "RunnerProduct"},
                          [RUN_PRODUCT] = {"runner_product", "IS_PRODUCT", "RunnerProduct"}};

static void write_scalar_functions(Text *text) {
  text_printf(text, "DEVICE f32 apply(i32 function, f32 a, f32 b) {\n  typedef f32 T;\n  switch (function) {\n");
  for (int op = 0; op < SCALAR_SELECT; ++op)
    if (scalar_takes(op, DTYPE_F32)) text_printf(text, "  case %d: return %s;\n", op, scalar_info(op)->on_floats);
  text_printf(text, "  }\n  return 0;\n}\n");
}

static const char *source_text(Arena *arena, RunnerKernel kernel) {
  Text text = {.arena = arena};
  text_printf(&text, "#define KERNEL_NAME %s\n#define %s 1\n#include \"device.cuh\"\n", kernels[kernel].name,
              kernels[kernel].macro);
  text_printf(&text, "#include \"noise_step.cuh\"\n#include \"runner_arguments.cuh\"\ntypedef %s Arguments;\nenum {",
              kernels[kernel].arguments);
  for (int type = 0; type < DTYPE_END; ++type)
    if (dtype_is_valid(type)) text_printf(&text, "TYPE_%s = %d, ", dtype_info(type)->tag, type);
  text_printf(&text, "KIND_SUM = %d, KIND_MAX = %d, ROUNDS_TO_TF32 = %d, ROUNDS_TO_F16 = %d, ROUNDS_TO_BF16 = %d};\n",
              REDUCE_SUM, REDUCE_MAX, ARITHMETIC_TF32, ARITHMETIC_F16, ARITHMETIC_BF16);
  if (kernel == RUN_MAP) write_scalar_functions(&text);
  text_printf(&text, "#include \"runner_kernels.cuh\"\n");
  return text_string(&text);
}

static void unload(void *module) { driver()->ModuleUnload(module); }

void gpu_load(RunnerGpu *gpu) {
  if (gpu->stream) return;
  gpu->distrusted = true; // until all is well
  Arena *scratch = arena_open();
  const DeviceProperties device = device_properties(DEFAULT_DEVICE);
  const CudaOptions options = {.arch = device.arch, .cache_folder = gpu->cache_folder, .reporter = gpu->reporter};
  Compiler *compiler = compiler_create(scratch, &options, device.driver_version);
  KernelSource *sources[RUN_KERNELS];
  for (int i = 0; i < RUN_KERNELS; ++i)
    sources[i] = compiler_request(compiler, kernels[i].name, source_text(scratch, i), 0);
  compiler_run(compiler, sources, RUN_KERNELS);
  for (int i = 0; i < RUN_KERNELS; ++i) {
    CudaModule module;
    DRIVER_CALL(ModuleLoadData, &module, sources[i]->cubin.data);
    device_defer(gpu->arena, unload, module);
    DRIVER_CALL(ModuleGetFunction, &gpu->functions[i], module, kernels[i].name);
  }
  gpu->stream = device_stream(gpu->arena);
  gpu->distrusted = false;
  report_log(gpu->reporter, FERRULE_LOG_VERBOSE, "the model's reference runs on the GPU");
  arena_close(scratch);
}

void gpu_launch(const RunnerGpu *gpu, RunnerKernel kernel, int64_t blocks, const void *arguments) {
  ensure(blocks > 0 && blocks <= INT32_MAX);
  const CudaLaunchConfig config = {
      .grid = {(unsigned)blocks, 1, 1}, .block = {RUNNER_THREADS, 1, 1}, .stream = gpu->stream};
  DRIVER_CALL(LaunchKernelEx, &config, gpu->functions[kernel], (void *[]){(void *)arguments}, NULL);
}
