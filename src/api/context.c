// Making a context, and setting its shapes, addresses and memory.
#include "api/state.h"

void context_enter(const ferrule_context *context, DeviceScope *scope) {
  if (context->cuda) device_enter(scope, context->cuda);
}

void context_leave(const ferrule_context *context, DeviceScope *scope) {
  if (context->cuda) device_leave(scope);
}

static bool range_allows(const ShapeRange *range, const HostTensor *tensor) {
  for (int axis = 0; axis < tensor->rank; ++axis)
    if (tensor->dims[axis] < range->min[axis] || tensor->dims[axis] > range->max[axis]) return false;
  return tensor->rank == range->rank;
}

// Keeps the shapes that the profile allows.
static void select_profile(ferrule_context *context, int profile) {
  context->profile = profile;
  context->bound = false;
  for (int i = 0; i < context->signature->inputs.count; ++i) {
    const ShapeRange *range = &context->signature->profiles.items[profile][i];
    HostTensor *input = &context->inputs[i];
    if (range_allows(range, input)) continue;
    input->rank = memcmp(range->min, range->max, (size_t)range->rank * sizeof(int64_t)) ? -1 : range->rank;
    memcpy(input->dims, range->min, sizeof input->dims);
  }
}

static void attach_gpu(ferrule_context *context) {
  engine_require_device(context->engine, context->owner->ordinal);
  context->cuda = device_context(context->owner->ordinal);
  DeviceScope scope;
  device_enter(&scope, context->cuda);
  context->executor = executor_create(context->arena, api_engine_program(context->owner, context->cuda));
  context->bindings = executor_bindings(context->executor);
  device_leave(&scope);
}

typedef struct Creation {
  ferrule_engine *engine;
  ferrule_context **context;
} Creation;

static void create(void *argument) {
  const Creation *call = argument;
  api_require(call->engine, "engine");
  api_require((void *)call->context, "context");
  const Engine *engine = call->engine->engine;
  const Signature *signature = engine->signature;
  Arena *arena = arena_open();
  ferrule_context *context = arena_new(arena, ferrule_context, 1);
  *context = (ferrule_context){.arena = arena, .owner = call->engine, .engine = engine, .signature = signature};
  context->inputs = arena_new(arena, HostTensor, signature->inputs.count);
  context->values = arena_new(arena, HeldValue, signature->inputs.count);
  context->output_addresses = arena_new(arena, void *, signature->outputs.count);
  context->results = arena_new(arena, HostTensor, signature->outputs.count);
  context->public_results = arena_new(arena, ferrule_tensor, signature->outputs.count);
  for (int i = 0; i < signature->inputs.count; ++i)
    context->inputs[i] = (HostTensor){.type = signature->inputs.items[i].type, .rank = -1};
  select_profile(context, 0);
  if (engine->plan) {
    attach_gpu(context);
  } else {
    context->evaluator = evaluator_create(arena, engine->module);
    context->bindings = bindings_create(arena);
  }
  arena_keep(arena);
  atomic_fetch_add(&call->engine->owners, 1);
  *call->context = context;
}

ferrule_status ferrule_context_create(ferrule_engine *engine, ferrule_context **context) {
  return api_call(create, &(Creation){engine, context});
}

void ferrule_context_destroy(ferrule_context *context) {
  if (!context) return;
  context_take_fault(context);
  ferrule_engine *owner = context->owner;
  ferrule_state *state = context->state;
  if (state) state->may_be_ahead = true;
  arena_free(context->seeded);
  arena_free(context->arena);
  ferrule_state_destroy(state);
  ferrule_engine_destroy(owner);
}

void context_bind(ferrule_context *context) {
  const Signature *signature = context->signature;
  context->bound = false;
  context_shape_state(context, context->inputs);
  for (int i = 0; i < signature->inputs.count; ++i)
    if (context->inputs[i].rank < 0)
      fail(FERRULE_INVALID_ARGUMENT, "the shape of input '%s' varies, and has not been set",
           signature->inputs.items[i].name);
  signature_bind(signature, context->profile, context->inputs, context->bindings);
  if (signature->run_counter) bindings_set(context->bindings, signature->run_counter, context->run_counter);
  context->bound = true;
}

// The arguments of any of the functions below.
typedef struct Call {
  ferrule_context *context;
  const char *tensor;
  int32_t number; // a profile or a rank
  const int64_t *dims;
  int64_t *dims_result;
  void *address;
  size_t bytes, *bytes_result;
} Call;

static void set_profile(void *argument) {
  const Call *call = argument;
  api_require(call->context, "context");
  api_require_index(call->number, call->context->signature->profiles.count, "profile");
  select_profile(call->context, call->number);
}

ferrule_status ferrule_context_set_profile(ferrule_context *context, int32_t profile) {
  return api_call(set_profile, &(Call){.context = context, .number = profile});
}

static void set_shape(void *argument) {
  const Call *call = argument;
  ferrule_context *context = call->context;
  api_require(context, "context");
  api_require(call->tensor, "input");
  const int index = input_index(context->signature, call->tensor);
  HostTensor input = context->inputs[index];
  input.rank = call->number;
  api_read_extents(input.rank, call->dims, input.dims, call->tensor);
  signature_check_shape(context->signature, context->profile, index, input.rank, input.dims);
  const bool is_same = tensor_same_shape(&input, &context->inputs[index]);
  if (!is_same && context->values[index].is_set) input.data = NULL;
  context->bound &= is_same;
  context->inputs[index] = input;
}

ferrule_status ferrule_context_set_shape(ferrule_context *context, const char *input, int32_t rank,
                                         const int64_t *dims) {
  return api_call(set_shape, &(Call){.context = context, .tensor = input, .number = rank, .dims = dims});
}

// Sets either or both to a port's index, and the other to -1: a model may give an input out again under its own name.
static void find_tensor(const Call *call, int *input, int *output) {
  api_require(call->context, "context");
  api_require(call->tensor, "tensor");
  *input = signature_find_input(call->context->signature, call->tensor);
  *output = signature_find_output(call->context->signature, call->tensor);
  if (*input < 0 && *output < 0) fail(FERRULE_INVALID_ARGUMENT, "the engine has no input or output '%s'", call->tensor);
}

static void get_shape(void *argument) {
  const Call *call = argument;
  ferrule_context *context = call->context;
  int input, output;
  find_tensor(call, &input, &output);
  HostTensor tensor;
  if (input >= 0 && context->inputs[input].rank >= 0) {
    tensor = context->inputs[input];
  } else {
    const Port *port =
        input >= 0 ? &context->signature->inputs.items[input] : &context->signature->outputs.items[output];
    if (!context->bound && !shape_is_constant(&port->shape)) context_bind(context);
    tensor = tensor_of_port(port, context->bindings);
  }
  if (tensor.rank) api_require(call->dims_result, "dims");
  for (int axis = 0; axis < tensor.rank; ++axis) call->dims_result[axis] = tensor.dims[axis];
}

ferrule_status ferrule_context_get_shape(ferrule_context *context, const char *tensor, int64_t *dims) {
  return api_call(get_shape, &(Call){.context = context, .tensor = tensor, .dims_result = dims});
}

static void output_bound(void *argument) {
  const Call *call = argument;
  ferrule_context *context = call->context;
  int input, output;
  find_tensor(call, &input, &output);
  api_require(call->bytes_result, "bytes");
  if (output < 0) fail(FERRULE_INVALID_ARGUMENT, "'%s' is not an output", call->tensor);
  const Port *port = &context->signature->outputs.items[output];
  if (!context->bound && !shape_is_constant(&port->shape)) context_bind(context);
  int64_t bytes = dtype_bytes(port->type);
  for (int axis = 0; axis < port->shape.rank; ++axis) {
    const Size extent = port->shape.dims[axis];
    const int64_t most = size_is_late(extent) ? size_upper_bound(extent) : size_eval(extent, context->bindings);
    if (most >= INT32_MAX || __builtin_mul_overflow(bytes, most, &bytes))
      fail(FERRULE_UNSUPPORTED, "the size of output '%s' has no useful bound: give it an allocator", port->name);
  }
  *call->bytes_result = (size_t)max_i64(bytes, 0);
}

ferrule_status ferrule_context_output_bound(ferrule_context *context, const char *output, size_t *bytes) {
  return api_call(output_bound, &(Call){.context = context, .tensor = output, .bytes_result = bytes});
}

static void set_address(void *argument) {
  const Call *call = argument;
  int input, output;
  find_tensor(call, &input, &output);
  const Signature *signature = call->context->signature;
  const int alignment =
      dtype_bytes(input >= 0 ? signature->inputs.items[input].type : signature->outputs.items[output].type);
  if ((uintptr_t)call->address % (uintptr_t)alignment)
    fail(FERRULE_INVALID_ARGUMENT, "the address of '%s' is not a multiple of its element's %d bytes", call->tensor,
         alignment);
  if (input >= 0) call->context->inputs[input].data = call->address;
  if (input >= 0) call->context->values[input].is_set = false;
  if (output >= 0) call->context->output_addresses[output] = call->address;
}

ferrule_status ferrule_context_set_address(ferrule_context *context, const char *tensor, void *address) {
  return api_call(set_address, &(Call){.context = context, .tensor = tensor, .address = address});
}

void context_hold_value(ferrule_context *context, int input, const void *value) {
  HeldValue *held = &context->values[input];
  HostTensor *tensor = &context->inputs[input];
  const char *name = context->signature->inputs.items[input].name;
  if (tensor->rank < 0) fail(FERRULE_INVALID_ARGUMENT, "the shape of input '%s' must be set before its value", name);
  const size_t bytes = host_tensor_bytes(tensor);
  if (bytes > MOST_VALUE_BYTES)
    fail(FERRULE_INVALID_ARGUMENT, "input '%s' has %zu bytes, and only %d can be given by value", name, bytes,
         MOST_VALUE_BYTES);
  if (!held->bytes) held->bytes = arena_alloc(context->arena, MOST_VALUE_BYTES, 1);
  tensor->data = memcpy(held->bytes, value, bytes);
  held->is_set = true;
}

static void set_value(void *argument) {
  const Call *call = argument;
  api_require(call->context, "context");
  api_require(call->tensor, "input");
  api_require(call->address, "value");
  context_hold_value(call->context, input_index(call->context->signature, call->tensor), call->address);
}

ferrule_status ferrule_context_set_value(ferrule_context *context, const char *input, const void *value) {
  return api_call(set_value, &(Call){.context = context, .tensor = input, .address = (void *)value});
}

void ferrule_context_set_allocator(ferrule_context *context, ferrule_allocate_fn allocate, void *user) {
  if (!context) return;
  context->allocate = allocate;
  context->allocate_user = user;
}

static void memory_size(void *argument) {
  const Call *call = argument;
  ferrule_context *context = call->context;
  api_require(context, "context");
  api_require(call->bytes_result, "bytes");
  if (!context->bound) context_bind(context);
  *call->bytes_result = context->cuda ? (size_t)plan_arena_layout(context->engine->plan, context->bindings, NULL) : 0;
}

ferrule_status ferrule_context_memory_size(ferrule_context *context, size_t *bytes) {
  return api_call(memory_size, &(Call){.context = context, .bytes_result = bytes});
}

static void set_memory(void *argument) {
  const Call *call = argument;
  api_require(call->context, "context");
  if ((uintptr_t)call->address % 256) fail(FERRULE_INVALID_ARGUMENT, "activation memory must be aligned to 256 bytes");
  if (!call->context->cuda) return;
  DeviceScope scope;
  device_enter(&scope, call->context->cuda);
  executor_set_memory(call->context->executor, (uintptr_t)call->address, call->bytes);
  device_leave(&scope);
}

ferrule_status ferrule_context_set_memory(ferrule_context *context, void *memory, size_t bytes) {
  return api_call(set_memory, &(Call){.context = context, .address = memory, .bytes = bytes});
}

// The counter's symbol is not negative, so its sign bit is dropped.
void ferrule_context_set_run_counter(ferrule_context *context, int64_t counter) {
  if (context) context->run_counter = counter & INT64_MAX;
}
