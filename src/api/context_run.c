// Inference, from the caller's addresses or from tensors in host memory.
#include "api/nan_watch.h"
#include "api/state.h"

static void count_run(ferrule_context *context) {
  context_advance_state(context);
  context->run_counter = (int64_t)((uint64_t)context->run_counter + 1) & INT64_MAX;
}

// ---- From addresses ----

static void require_addresses(ferrule_context *context) {
  const Signature *signature = context->signature;
  for (int i = 0; i < signature->inputs.count; ++i)
    if (context->values[i].is_set && host_tensor_bytes(&context->inputs[i]) > MOST_VALUE_BYTES)
      context->inputs[i].data = NULL;
  for (int i = 0; i < signature->inputs.count; ++i)
    if (!context->inputs[i].data && host_tensor_count(&context->inputs[i]))
      fail(FERRULE_INVALID_ARGUMENT, "input '%s' has no address", signature->inputs.items[i].name);
  for (int i = 0; i < signature->outputs.count; ++i) {
    const Port *port = &signature->outputs.items[i];
    if (context->output_addresses[i]) continue;
    if (shape_is_late(&port->shape)) {
      if (!context->allocate)
        fail(FERRULE_INVALID_ARGUMENT, "the size of output '%s' depends on data, so it needs an allocator", port->name);
    } else {
      const HostTensor output = tensor_of_port(port, context->bindings);
      if (host_tensor_count(&output)) fail(FERRULE_INVALID_ARGUMENT, "output '%s' has no address", port->name);
    }
  }
}

// An empty output asks for a byte, so that NULL always means a refusal.
static void *allocate(const ferrule_context *context, int output, size_t bytes) {
  const char *name = context->signature->outputs.items[output].name;
  void *memory = context->allocate(context->allocate_user, name, bytes ? bytes : 1);
  if (!memory)
    fail(FERRULE_OUT_OF_MEMORY, "the allocator gave no memory for the %zu bytes of output '%s'", bytes, name);
  return memory;
}

static uint64_t allocate_on_device(void *context, int output, size_t bytes) {
  return (uintptr_t)allocate(context, output, bytes);
}

typedef struct Enqueueing {
  ferrule_context *context;
  void *stream;
  ferrule_kernel_time_fn report; // may be NULL
  void *user;
} Enqueueing;

static void report_step(void *argument, const Step *step, StepTimes times) {
  const Enqueueing *call = argument;
  Text nodes = {.arena = arena_open()};
  for (int i = 0; step->label && i < step->label->nodes.count; ++i)
    text_printf(&nodes, "%s%s", i ? " + " : "", step->label->nodes.items[i]);
  call->report(call->user, nodes.length ? nodes.chars : "(no node)", times.within / 1e3);
  arena_close(nodes.arena);
}

static void enqueue_on_gpu(const Enqueueing *call) {
  ferrule_context *context = call->context;
  Executor *executor = context->executor;
  for (int i = 0; i < context->signature->inputs.count; ++i) {
    const HostTensor *input = &context->inputs[i];
    executor_set_input(executor, i, context->values[i].is_set ? 0 : (uintptr_t)input->data);
    if (context->values[i].is_set) executor_set_value(executor, i, input->data, host_tensor_bytes(input));
  }
  for (int i = 0; i < context->signature->outputs.count; ++i)
    executor_set_output(executor, i, (uintptr_t)context->output_addresses[i]);
  executor_set_allocator(executor, context->allocate ? allocate_on_device : NULL, context);
  if (call->report && !device_is_capturing(call->stream)) {
    executor_profile(executor, call->stream, report_step, (void *)call);
    executor_take_fault(executor); // repeated steps may see values that no real run does
  }
  executor_enqueue(executor, call->stream, LAUNCH_AUTOMATIC);
}

static void evaluate(ferrule_context *context, const HostTensor *inputs, void *const *destinations) {
  EvalOptions options = context->engine->checks_nans ? nan_watch : (EvalOptions){0};
  options.unchecked = context->engine->unchecked;
  options.destinations = destinations;
  evaluator_run(context->evaluator, context->bindings, inputs, context->results, &options);
}

static void deliver_on_cpu(const ferrule_context *context, bool only_state) {
  for (int i = 0; i < context->signature->outputs.count; ++i) {
    if (only_state && !state_part_of_output(context->signature->state, i)) continue;
    const size_t bytes = host_tensor_bytes(&context->results[i]);
    void *address = context->output_addresses[i];
    if (!address && shape_is_late(&context->signature->outputs.items[i].shape)) address = allocate(context, i, bytes);
    if (address && bytes && address != context->results[i].data) memmove(address, context->results[i].data, bytes);
  }
}

static void enqueue(void *argument) {
  const Enqueueing *call = argument;
  ferrule_context *context = call->context;
  api_require(context, "context");
  if (call->report && context->state)
    fail(FERRULE_INVALID_ARGUMENT, "timing repeats steps, which would spoil the context's state");
  context_require_no_earlier_fault(context);
  context_bind(context);
  DeviceScope scope;
  context_enter(context, &scope);
  context_lend_state(context, call->stream);
  require_addresses(context);
  if (context->cuda) {
    enqueue_on_gpu(call);
  } else {
    evaluate(context, context->inputs, context->output_addresses);
    deliver_on_cpu(context, false);
  }
  context_leave(context, &scope);
  count_run(context);
}

ferrule_status ferrule_context_enqueue(ferrule_context *context, void *stream) {
  return api_call(enqueue, &(Enqueueing){context, stream, NULL, NULL});
}

ferrule_status ferrule_context_profile(ferrule_context *context, void *stream, ferrule_kernel_time_fn report,
                                       void *user) {
  return api_call(enqueue, &(Enqueueing){context, stream, report, user});
}

// ---- From host tensors ----

HostTensor *context_gather(Arena *arena, const ferrule_context *context, const ferrule_tensor *tensors, int32_t count) {
  if (count < 0) fail(FERRULE_INVALID_ARGUMENT, "the number of inputs is negative");
  if (count) api_require(tensors, "inputs");
  HostTensor *inputs = arena_new(arena, HostTensor, context->signature->inputs.count);
  for (int i = 0; i < count; ++i) {
    HostTensor tensor = tensor_from_public(&tensors[i]);
    if ((uintptr_t)tensor.data % (uintptr_t)dtype_bytes(tensor.type)) tensor = tensor_clone(arena, &tensor);
    inputs_place(context->signature, tensors[i].name, &tensor, inputs);
  }
  return inputs;
}

// A state's caches are just full after the run.
static Seed seed_of(const ferrule_context *context, int input, Bindings *bindings) {
  const StateLayout *state = context->signature->state;
  const StatePart *part = state_part_of_input(state, input), *growing = state_part_of_kind(state, STATE_GROWING);
  if (!part || part->kind != STATE_LENGTHS || !growing) return context->engine->seeds[input];
  const int64_t capacity =
      size_eval(context->signature->inputs.items[growing->input].shape.dims[growing->axis], bindings);
  const double length = (double)max_i64(capacity - size_eval(state->appended, bindings), 0);
  return (Seed){.kind = SEED_WHOLE, .low = length, .high = length};
}

// A dimension that any input has been given holds for the others too.
void context_seed(Arena *arena, const ferrule_context *context, HostTensor *inputs) {
  const Signature *signature = context->signature;
  Bindings *bindings = bindings_create(arena);
  signature_bind_point(signature, context->profile, POINT_OPT, bindings);
  // Shapes that are set must agree with each other, but give way to inputs at hand: an earlier run may have left them.
  bool none_given = true;
  for (int i = 0; i < signature->inputs.count; ++i) none_given &= inputs[i].type == DTYPE_NONE;
  for (int given = 0; given < 2; ++given)
    for (int i = 0; i < signature->inputs.count; ++i) {
      const HostTensor *known = given ? &inputs[i] : &context->inputs[i];
      if (known->type == DTYPE_NONE || known->rank < 0) continue;
      signature_check_shape(signature, context->profile, i, known->rank, known->dims);
      for (int axis = 0; axis < known->rank; ++axis) {
        const Symbol *symbol = size_as_symbol(signature->inputs.items[i].shape.dims[axis]);
        if (symbol) bindings_set(bindings, symbol, known->dims[axis]);
      }
    }
  for (int i = 0; i < signature->inputs.count; ++i) {
    if (inputs[i].type != DTYPE_NONE) continue;
    inputs[i] = tensor_of_port(&signature->inputs.items[i], bindings);
    if (none_given && context->inputs[i].rank >= 0 && !tensor_same_shape(&inputs[i], &context->inputs[i]))
      fail(FERRULE_INVALID_ARGUMENT,
           "the shape that is set for input '%s' contradicts another input's: the model gives their axes one name",
           signature->inputs.items[i].name);
    const Seed seed = seed_of(context, i, bindings);
    seed_fill(arena, &seed, (uint64_t)i, &inputs[i]);
  }
}

void context_adopt_shapes(ferrule_context *context, const HostTensor *inputs) {
  context->bound = false;
  signature_bind(context->signature, context->profile, inputs, context->bindings);
  for (int i = 0; i < context->signature->inputs.count; ++i) {
    void *address = context->inputs[i].data;
    context->inputs[i] = inputs[i];
    context->inputs[i].data = address;
  }
  context_bind(context);
}

HostIo *context_staging(ferrule_context *context) {
  if (!context->io) context->io = host_io_create(context->arena, context->signature, context->executor);
  context->io->is_lent_state = false;
  return context->io;
}

static const HostTensor *run_from_host(ferrule_context *context, HostTensor *inputs, const StateLayout *lent) {
  HostIo *io = context->cuda ? context_staging(context) : NULL;
  context_lend_state(context, io ? io->stream : NULL);
  for (int i = 0; i < context->signature->inputs.count; ++i)
    if (state_gives_input(lent, i)) inputs[i].data = context->inputs[i].data;
  if (io) {
    io->is_lent_state = lent;
    return host_io_run(io, inputs);
  }
  evaluate(context, inputs, lent ? context->output_addresses : NULL);
  if (lent) deliver_on_cpu(context, true);
  return context->results;
}

typedef struct Running {
  ferrule_context *context;
  const ferrule_tensor *inputs;
  int32_t count;
  const ferrule_tensor **result;
} Running;

static void run(void *argument) {
  const Running *call = argument;
  ferrule_context *context = call->context;
  api_require(context, "context");
  api_require((void *)call->result, "outputs");
  context_require_no_earlier_fault(context);
  Arena *scratch = arena_open();
  const Signature *signature = context->signature;
  const StateLayout *lent = context->state ? signature->state : NULL;
  HostTensor *inputs = context_gather(scratch, context, call->inputs, call->count);
  for (int i = 0; i < signature->inputs.count; ++i)
    if (inputs[i].type && state_gives_input(lent, i))
      fail(FERRULE_INVALID_ARGUMENT, "input '%s' is given, but the context's state supplies it",
           signature->inputs.items[i].name);
  context->bound = false;
  context_shape_state(context, inputs);
  inputs_require_all(signature, inputs);
  context_adopt_shapes(context, inputs);
  DeviceScope scope;
  context_enter(context, &scope);
  const HostTensor *outputs = run_from_host(context, inputs, lent);
  context_leave(context, &scope);
  count_run(context);
  for (int i = 0; i < signature->outputs.count; ++i) {
    context->public_results[i] = tensor_to_public(signature->outputs.items[i].name, &outputs[i]);
    if (state_part_of_output(lent, i)) context->public_results[i].data = NULL;
  }
  arena_close(scratch);
  *call->result = context->public_results;
}

ferrule_status ferrule_context_run(ferrule_context *context, const ferrule_tensor *inputs, int32_t count,
                                   const ferrule_tensor **outputs) {
  return api_call(run, &(Running){context, inputs, count, outputs});
}

static void seed_inputs(void *argument) {
  const Running *call = argument;
  ferrule_context *context = call->context;
  api_require(context, "context");
  api_require((void *)call->result, "inputs");
  Arena *arena = arena_open();
  HostTensor *inputs = context_gather(arena, context, NULL, 0);
  context_seed(arena, context, inputs);
  ferrule_tensor *tensors = arena_new(arena, ferrule_tensor, context->signature->inputs.count);
  for (int i = 0; i < context->signature->inputs.count; ++i)
    tensors[i] = tensor_to_public(context->signature->inputs.items[i].name, &inputs[i]);
  arena_keep(arena);
  arena_free(context->seeded);
  context->seeded = arena;
  *call->result = tensors;
}

ferrule_status ferrule_context_seed_inputs(ferrule_context *context, const ferrule_tensor **inputs) {
  return api_call(seed_inputs, &(Running){.context = context, .result = inputs});
}
