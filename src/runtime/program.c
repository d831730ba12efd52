// Loading a plan's kernels and weights.
#include "runtime/program.h"

#include "base/table.h"
#include "plan/walk.h"

enum { WEIGHT_ALIGNMENT = 256, LARGEST_PORTABLE_CLUSTER = 8 };

// The most that any launch asks of a kernel.
typedef struct KernelNeeds {
  int shared_bytes, cluster;
} KernelNeeds;

typedef struct ProgramNeeds {
  Arena *arena;
  Program *program;
  KernelNeeds *needs;
  Table bound;
} ProgramNeeds;

static void raise_to(int *most, int value) {
  if (value > *most) *most = value;
}

static void note_address(void *argument, Address address, Access access) {
  const Program *program = argument;
  const Buffer *buffer = &program->plan->buffers.items[address.buffer];
  (void)access;
  if (buffer->kind == BUFFER_INPUT) program->on_device[buffer->index] = true;
}

static void survey_step(void *argument, Step *step) {
  ProgramNeeds *survey = argument;
  Program *program = survey->program;
  ++program->step_count;
  raise_to(&program->most_symbols, step->symbols.count);
  if (step->kind == STEP_LAUNCH) {
    raise_to(&program->most_argument_bytes, step->launch.argument_bytes);
    raise_to(&survey->needs[step->launch.kernel].shared_bytes, step->launch.shared_bytes);
    raise_to(&survey->needs[step->launch.kernel].cluster, step->launch.cluster);
  }
  if (step->kind == STEP_EXTERNAL)
    program->forbids_capture |= !(plugin_require(&step->external->use, true)->flags & FERRULE_PLUGIN_CAPTURABLE);
  const bool reads_input = step_read_input(program->plan, step) >= 0;
  if (reads_input) {
    vec_push(survey->arena, &program->input_reads, step);
    program->read_values += step->symbols.count;
  } else {
    step_each_address(step, note_address, program);
  }
  if (step->kind != STEP_BIND && !reads_input) return;
  vec_each (symbol, &step->symbols) {
    if (!table_get_pointer(&survey->bound, *symbol)) vec_push(survey->arena, &program->bound_symbols, *symbol);
    table_put_pointer(&survey->bound, *symbol, *symbol);
  }
}

static void survey_interface(Arena *arena, Program *program) {
  const Plan *plan = program->plan;
  program->input_count = plan->signature.inputs.count;
  program->output_count = plan->signature.outputs.count;
  vec_each (buffer, &plan->buffers) {
    if (buffer->kind == BUFFER_INPUT) raise_to(&program->input_count, buffer->index + 1);
    if (buffer->kind == BUFFER_OUTPUT) raise_to(&program->output_count, buffer->index + 1);
  }
  program->on_device = arena_new(arena, bool, program->input_count);
  for (int id = 0; plan->sizes && id < size_pool_atom_count(plan->sizes); ++id) {
    const Atom *atom = size_pool_atom(plan->sizes, id);
    if (atom->kind == ATOM_SYMBOL && !atom->late && atom != plan->signature.run_counter)
      vec_push(arena, &program->shape_symbols, atom);
  }
}

static void unload_module(void *module) { driver()->ModuleUnload(module); }

// A kernel that takes just too much shared memory for two of its blocks leaves the rest to the next kernel. The driver
// would give that to L1.
static bool leaves_half(KernelNeeds needs, const DeviceProperties *device) {
  enum { RESERVED_BYTES = 1024 };
  const int half = device->processor_shared_bytes / 2;
  return needs.shared_bytes > half - RESERVED_BYTES && needs.shared_bytes <= half;
}

static CudaFunction load_kernel(Arena *arena, const Kernel *kernel, KernelNeeds needs, const DeviceProperties *device) {
  ensure(kernel->cubin.size);
  CudaModule module;
  const CudaResult result = driver()->ModuleLoadData(&module, kernel->cubin.data);
  if (result == DRIVER_INVALID_IMAGE || result == DRIVER_NO_BINARY_FOR_GPU)
    fail(FERRULE_INVALID_ENGINE,
         "the NVIDIA driver, which supports CUDA %d.%d, cannot load kernel %s (error %d): update the driver, or "
         "rebuild the engine on this machine",
         driver()->version / 1000, driver()->version % 1000 / 10, kernel->name, result);
  driver_check("cuModuleLoadData", result);
  device_defer(arena, unload_module, module);
  Cleanup note;
  note_push(&note, kernel->name);
  CudaFunction function;
  DRIVER_CALL(ModuleGetFunction, &function, module, kernel->name);
  if (needs.shared_bytes)
    DRIVER_CALL(FuncSetAttribute, function, FUNCTION_MAX_DYNAMIC_SHARED_BYTES, needs.shared_bytes);
  if (leaves_half(needs, device)) DRIVER_CALL(FuncSetAttribute, function, FUNCTION_CARVEOUT, 100);
  if (needs.cluster > LARGEST_PORTABLE_CLUSTER) DRIVER_CALL(FuncSetAttribute, function, FUNCTION_LARGE_CLUSTERS, 1);
  cleanup_pop(&note);
  return function;
}

static size_t padded_size(Bytes weight) { return (size_t)round_up((int64_t)weight.size, WEIGHT_ALIGNMENT); }

static void load_weights(Arena *arena, Arena *scratch, Program *program) {
  const Plan *plan = program->plan;
  if (!plan->weights.count) return;
  size_t total = 0;
  vec_each (weight, &plan->weights) total += padded_size(*weight);
  DeviceAddress address = device_alloc(arena, total);
  CudaStream stream = device_stream(scratch);
  program->weights = arena_new(arena, DeviceAddress, plan->weights.count);
  for (int i = 0; i < plan->weights.count; ++i) {
    const Bytes weight = plan->weights.items[i];
    program->weights[i] = address;
    device_upload(address, weight.data, weight.size, stream);
    address += padded_size(weight);
  }
  device_wait(stream);
}

static void free_arena(void *arena) { arena_free(arena); }

Program *program_load(Arena *arena, const Plan *plan) {
  const DeviceProperties device = device_properties(DEFAULT_DEVICE);
  if (device.arch != plan->arch)
    fail(FERRULE_INVALID_ENGINE,
         "the engine was built for sm_%d, but GPU %d (%s) is sm_%d: build it again for this GPU, or build a portable "
         "engine",
         plan->arch, device.ordinal, device.name, device.arch);
  // A failed load gives its device memory back at once, though `arena` may live on.
  Arena *owner = arena_open(), *scratch = arena_open();
  Program *program = arena_new(owner, Program, 1);
  program->plan = plan;
  program->processors = device.processors;
  DRIVER_CALL(CtxGetCurrent, &program->context);
  ProgramNeeds survey = {owner, program, arena_new(scratch, KernelNeeds, plan->kernels.count), {.arena = scratch}};
  survey_interface(owner, program);
  plan_each_step(&plan->main, survey_step, &survey);
  program->functions = arena_new(owner, CudaFunction, plan->kernels.count);
  for (int i = 0; i < plan->kernels.count; ++i)
    program->functions[i] = load_kernel(owner, &plan->kernels.items[i], survey.needs[i], &device);
  load_weights(owner, scratch, program);
  arena_close(scratch);
  arena_keep(owner);
  arena_defer(arena, free_arena, owner);
  return program;
}

Program *program_with_copied_weights(Arena *arena, const Program *program, size_t least_bytes) {
  const Plan *plan = program->plan;
  Program *copy = arena_copy(arena, program, sizeof *program);
  copy->weights = arena_new(arena, DeviceAddress, plan->weights.count);
  Arena *scratch = arena_open();
  CudaStream stream = device_stream(scratch);
  for (int i = 0; i < plan->weights.count; ++i) {
    const size_t bytes = plan->weights.items[i].size;
    copy->weights[i] =
        bytes > least_bytes ? device_alloc(arena, padded_size(plan->weights.items[i])) : program->weights[i];
    if (bytes > least_bytes) device_copy(copy->weights[i], program->weights[i], bytes, stream);
  }
  device_wait(stream);
  arena_close(scratch);
  return copy;
}
