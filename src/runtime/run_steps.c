// Following a plan's steps, either to queue them or to record them.
#include <inttypes.h>
#include <string.h>

#include "base/interrupt.h"
#include "plan/walk.h"
#include "runtime/run.h"
#include "target/target.h"

// A recording unrolls loops, by up to this many steps.
enum { MOST_UNROLLED = 20000, MOST_GRID_YZ = 65535, READS_BETWEEN_CHECKS = 64 };

typedef struct Walker {
  const Enqueue *run;
  const Plan *plan;
  Bindings *bindings;
  Recording *recording; // NULL if steps are queued
  bool abandoned;       // the recording met something that it cannot hold
  int64_t steps_left;   // for the recording
  int64_t reads;
  int main_step;
  bool after_transfer; // the latest work was a copy, a fill or a plugin's, which no kernel can overlap
} Walker;

static int64_t evaluate(void *argument, Size size) {
  Walker *walker = argument;
  if (size_is_constant(size)) return size.constant;
  if (walker->recording && plan_counts_runs(walker->plan, size)) walker->abandoned = true;
  return size_eval(size, walker->bindings);
}

static void add_relocation(const Walker *walker, int slot, Relocation relocation) {
  relocation.command->movable = true;
  vec_push(walker->recording->arena, &walker->recording->slots[slot].relocations, relocation);
}

// Finds an address of which `bytes` will be used, or an unknown amount if that is 0. A recording notes that it is kept
// where `relocation` says.
static DeviceAddress locate(Walker *walker, Address address, int64_t bytes, Relocation relocation) {
  const Region region = run_region(walker->run, walker->run->executor->homes[address.buffer]);
  const int64_t offset = evaluate(walker, address.offset);
  if (bytes && (offset < 0 || offset > region.bytes || bytes > region.bytes - offset))
    fail(FERRULE_INVALID_ENGINE, "a step uses %" PRId64 " bytes at offset %" PRId64 " of a buffer of %" PRId64, bytes,
         offset, region.bytes);
  const DeviceAddress found = region.start + (uint64_t)offset;
  if (walker->recording && region.slot >= 0) {
    relocation.offset = (int64_t)(found - walker->run->executor->slots[region.slot]);
    add_relocation(walker, region.slot, relocation);
  }
  walker->abandoned |= walker->recording && walker->plan->buffers.items[address.buffer].kind == BUFFER_GROWING;
  return found;
}

// ---- Commands ----

static void fill_argument(Walker *walker, Command *command, const Argument *argument) {
  Relocation relocation = {.command = command, .where = command->arguments + argument->position};
  if (argument->kind == ARGUMENT_ADDRESS) {
    const DeviceAddress address = locate(walker, argument->address, 0, relocation);
    memcpy(relocation.where, &address, sizeof address);
  } else if (argument->kind == ARGUMENT_TENSOR_MAP) {
    const MapGeometry geometry = tensor_map_geometry(argument->map, evaluate, walker);
    if (walker->recording) relocation.geometry = arena_copy(walker->recording->arena, &geometry, sizeof geometry);
    tensor_map_encode(&geometry, locate(walker, argument->map->base, 0, relocation), relocation.where);
  } else if (walker->recording && !size_is_late(argument->value) && plan_counts_runs(walker->plan, argument->value)) {
    relocation.counted = argument;
    add_relocation(walker, counter_slot(walker->run->executor->program), relocation);
    argument_store(argument, size_eval(argument->value, walker->bindings), relocation.where);
  } else {
    argument_store(argument, evaluate(walker, argument->value), relocation.where);
  }
}

// Each of these two returns false if there is nothing to do.
static bool resolve_launch(Walker *walker, Command *command) {
  const Launch *launch = &command->step->launch;
  const Executor *executor = walker->run->executor;
  int64_t grid[3];
  for (int axis = 0; axis < 3; ++axis)
    if ((grid[axis] = evaluate(walker, launch->grid[axis])) <= 0) return false;
  if (grid[0] > INT32_MAX || grid[1] > MOST_GRID_YZ || grid[2] > MOST_GRID_YZ)
    fail(FERRULE_LIMIT_EXCEEDED, "kernel %s needs a grid of %" PRId64 "x%" PRId64 "x%" PRId64 ", which is too large",
         walker->plan->kernels.items[launch->kernel].name, grid[0], grid[1], grid[2]);
  for (int axis = 0; axis < 3; ++axis) command->grid[axis] = (unsigned)grid[axis];
  command->function = executor->program->functions[launch->kernel];
  command->overlaps = launch->overlaps && target_typical(walker->plan->arch).dependent_launch &&
                      !walker->after_transfer && !walker->run->observe;
  command->arguments = walker->recording ? command_arguments(walker->recording->arena, launch->argument_bytes)
                                         : memset(executor->arguments, 0, (size_t)launch->argument_bytes);
  vec_each (argument, &launch->arguments) fill_argument(walker, command, argument);
  return true;
}

static bool resolve_transfer(Walker *walker, Command *command) {
  const Step *step = command->step;
  const int64_t bytes = evaluate(walker, step->size);
  if (bytes <= 0) return false;
  command->bytes = (size_t)bytes;
  command->to = locate(walker, step->to, bytes, (Relocation){.command = command, .where = &command->to});
  if (step->kind == STEP_COPY)
    command->from = locate(walker, step->from, bytes, (Relocation){.command = command, .where = &command->from});
  return true;
}

static void locate_pointer(Walker *walker, Command *command, Address address, int64_t bytes, void **where) {
  const DeviceAddress found = locate(walker, address, bytes, (Relocation){.command = command, .where = (void *)where});
  memcpy((void *)where, &found, sizeof found);
}

typedef struct PluginState {
  const ferrule_plugin *plugin;
  CudaContext cuda;
  void *own;
} PluginState;

static void release_in_context(void *argument) {
  const PluginState *state = argument;
  DeviceScope scope;
  device_enter(&scope, state->cuda);
  state->plugin->release(state->own);
  device_leave(&scope);
}

static void release_state(void *argument) {
  const PluginState *state = argument;
  Error ignored;
  if (state->own && PLUGIN_MEMBER(state->plugin, release)) attempt(release_in_context, argument, &ignored);
}

// What the plugin keeps for this step, for as long as the executor lives.
static void **plugin_state(Executor *executor, const External *external, const ferrule_plugin *plugin) {
  PluginState *state = table_get_pointer(&executor->plugin_states, external);
  if (state) return &state->own;
  state = arena_copy(executor->arena, &(PluginState){plugin, executor->program->context, NULL}, sizeof *state);
  arena_defer(executor->arena, release_state, state);
  executor->plugin_states.arena = executor->arena;
  table_put_pointer(&executor->plugin_states, external, state);
  return &state->own;
}

static void resolve_external(Walker *walker, Command *command, Arena *arena) {
  const Step *step = command->step;
  const External *external = step->external;
  ferrule_plugin_tensor *tensors = arena_new(arena, ferrule_plugin_tensor, external->tensors.count);
  for (int i = 0; i < external->tensors.count; ++i) {
    const ExternalTensor *tensor = &external->tensors.items[i];
    int64_t *dims = arena_new(arena, int64_t, tensor->shape.rank), bytes = dtype_bytes(tensor->type);
    for (int axis = 0; axis < tensor->shape.rank; ++axis) {
      dims[axis] = max_i64(evaluate(walker, tensor->shape.dims[axis]), 0);
      bytes = checked_mul(bytes, dims[axis]);
    }
    tensors[i] = (ferrule_plugin_tensor){(ferrule_dtype)tensor->type, tensor->shape.rank, dims, NULL};
    locate_pointer(walker, command, tensor->address, bytes, &tensors[i].data);
  }
  command->plugin = plugin_require(&external->use, true);
  command->call = arena_new(arena, ferrule_plugin_call, 1);
  *command->call =
      plugin_call(&external->use, tensors, external->input_count, external->tensors.count - external->input_count);
  command->call->state = plugin_state(walker->run->executor, external, command->plugin);
  locate_pointer(walker, command, step->to, max_i64(evaluate(walker, step->size), 0), &command->call->workspace);
}

static void follow_command(Walker *walker, const Step *step) {
  Recording *recording = walker->recording;
  Command passing = {0}, *command = recording ? arena_new(recording->arena, Command, 1) : &passing;
  command->step = step;
  command->main_step = walker->main_step;
  Arena *scratch = step->kind == STEP_EXTERNAL && !recording ? arena_open() : NULL;
  if (step->kind == STEP_EXTERNAL)
    resolve_external(walker, command, recording ? recording->arena : scratch);
  else if (!(step->kind == STEP_LAUNCH ? resolve_launch(walker, command) : resolve_transfer(walker, command)))
    return;
  walker->after_transfer = step->kind != STEP_LAUNCH;
  if (recording)
    vec_push(recording->arena, &recording->commands, command);
  else if (walker->run->observe)
    run_observe_command(walker->run, command);
  else
    command_issue(command, walker->run->stream);
  if (scratch) arena_close(scratch);
}

// ---- Control ----

static void bind_all(const Walker *walker, const Step *step, const int64_t *values) {
  for (int i = 0; i < step->symbols.count; ++i) bindings_set(walker->bindings, step->symbols.items[i], values[i]);
}

static size_t bytes_read_by(const Step *read) {
  return (size_t)read->symbols.count * (size_t)dtype_bytes(read->type ? read->type : DTYPE_I64);
}

static void widen(const Step *read, const void *from, int64_t *values) {
  for (int i = 0; i < read->symbols.count; ++i)
    values[i] = read->type == DTYPE_BOOL ? ((const uint8_t *)from)[i] != 0
                : read->type             ? ((const int32_t *)from)[i]
                                         : ((const int64_t *)from)[i];
}

bool run_knows_values(const Enqueue *run, const Step *read, int64_t *values) {
  const int input = step_read_input(run->executor->program->plan, read);
  const Bytes value = input < 0 ? (Bytes){0} : run->executor->endpoints[input].value;
  const size_t offset = (size_t)read->from.offset.constant;
  const bool knows = value.data && offset <= value.size && bytes_read_by(read) <= value.size - offset;
  memset(values, 0, (size_t)read->symbols.count * sizeof *values);
  if (knows) widen(read, value.data + offset, values);
  return knows;
}

static void wait_for_values(Walker *walker, const Step *step) {
  const Enqueue *run = walker->run;
  Executor *executor = run->executor;
  if (run->capturing)
    fail(FERRULE_INVALID_ARGUMENT, "this engine cannot run while its stream is being captured: it waits for data that "
                                   "decides a shape or a branch");
  if (!executor->read_back)
    executor->read_back =
        device_alloc_pinned(executor->arena, (size_t)executor->program->most_symbols * sizeof(int64_t));
  const size_t bytes = bytes_read_by(step);
  device_download(executor->read_back, locate(walker, step->from, (int64_t)bytes, (Relocation){0}), bytes, run->stream);
  device_wait(run->stream);
  // A loop whose condition a fault has spoiled might never end.
  if (++walker->reads % READS_BETWEEN_CHECKS == 0) run_raise_fault(run);
  widen(step, executor->read_back, executor->values);
}

static void follow_read(Walker *walker, const Step *step) {
  int64_t *values = walker->run->executor->values;
  const bool knows = run_knows_values(walker->run, step, values);
  if (!knows && !walker->recording) wait_for_values(walker, step);
  walker->abandoned |= !knows && walker->recording;
  if (!walker->abandoned) bind_all(walker, step, values);
}

static void follow_bind(Walker *walker, const Step *step) {
  int64_t *values = walker->run->executor->values;
  for (int i = 0; i < step->symbols.count; ++i) values[i] = evaluate(walker, step->values.items[i]);
  bind_all(walker, step, values);
}

static void follow_swap(const Walker *walker, const Step *step) {
  int *homes = walker->run->executor->homes;
  const int home = homes[step->to.buffer];
  homes[step->to.buffer] = homes[step->from.buffer];
  homes[step->from.buffer] = home;
}

// False once a recording is abandoned.
static bool go_on(Walker *walker) {
  if (walker->recording && --walker->steps_left < 0) walker->abandoned = true;
  return !walker->abandoned;
}

static void follow_block(Walker *walker, const Block *block);

static void follow_step(Walker *walker, const Step *step) {
  if (walker->recording && step->kind == STEP_ALLOCATE) {
    walker->abandoned = true;
    return;
  }
  switch (step->kind) {
  case STEP_LAUNCH:
  case STEP_COPY:
  case STEP_EXTERNAL:
  case STEP_FILL: follow_command(walker, step); break;
  case STEP_READ: follow_read(walker, step); break;
  case STEP_PROCESSORS:
    vec_each (symbol, &step->symbols)
      bindings_set(walker->bindings, *symbol, walker->run->executor->program->processors);
    break;
  case STEP_SWAP: follow_swap(walker, step); break;
  case STEP_BIND: follow_bind(walker, step); break;
  case STEP_CHECK:
    if (!evaluate(walker, step->size)) fail(FERRULE_INVALID_ARGUMENT, "%s", step->message);
    break;
  case STEP_ALLOCATE:
    run_allocate(walker->run, step->to.buffer, evaluate(walker, step->size), evaluate(walker, step->to.offset));
    break;
  case STEP_IF: follow_block(walker, &step->bodies[!evaluate(walker, step->size)]); break;
  case STEP_WHILE:
    while (go_on(walker) && evaluate(walker, step->size)) {
      interrupt_poll();
      follow_block(walker, &step->bodies[0]);
    }
    break;
  }
}

static void follow_block(Walker *walker, const Block *block) {
  for (int i = 0; i < block->steps.count && go_on(walker); ++i) {
    if (block == &walker->plan->main) walker->main_step = i;
    follow_step(walker, block->steps.items[i]);
  }
}

static Walker start_walker(const Enqueue *run) {
  for (int i = 0; i < run->executor->program->plan->buffers.count; ++i) run->executor->homes[i] = i;
  return (Walker){.run = run, .plan = run->executor->program->plan, .bindings = run->executor->bindings};
}

void run_steps(const Enqueue *run) {
  Walker walker = start_walker(run);
  follow_block(&walker, &walker.plan->main);
}

static void free_recording(void *recording) { recording_free(recording); }

Recording *run_record(const Enqueue *run) {
  const Program *program = run->executor->program;
  Walker walker = start_walker(run);
  walker.steps_left = (int64_t)program->step_count + MOST_UNROLLED;
  Recording *recording = walker.recording = recording_create(program, run->executor->slots);
  Cleanup created;
  cleanup_push(&created, free_recording, recording);
  follow_block(&walker, &walker.plan->main);
  if (walker.abandoned) {
    cleanup_run(&created);
    return NULL;
  }
  vec_each (symbol, &program->bound_symbols) {
    Binding result = {.symbol = *symbol};
    if (bindings_get(walker.bindings, *symbol, &result.value)) vec_push(recording->arena, &recording->results, result);
  }
  cleanup_pop(&created);
  return recording;
}
