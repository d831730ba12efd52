// What must hold of a plan that goes into a file or comes out of one. Offsets that depend on shapes are checked when
// the executor evaluates them.
#include "plan/format.h"
#include "plan/walk.h"

enum { MOST_THREADS = 1024, MOST_SHARED_BYTES = 1 << 20, MOST_CLUSTER = 16, MOST_ARGUMENT_BYTES = 32764 };

typedef struct Validator {
  const Plan *plan;
  bool *ordered; // for each buffer: it is in arena_order
} Validator;

static bool in_range(int64_t index, int64_t count) { return index >= 0 && index < count; }

static void validate_ports(Arena *scratch, const Port *ports, int count, bool inputs) {
  Table names = {.arena = scratch};
  for (int i = 0; i < count; ++i) {
    expect(ports[i].name && dtype_is_valid(ports[i].type), "input or output");
    expect(!inputs || !table_get_string(&names, ports[i].name), "name of an input");
    table_put_string(&names, ports[i].name, &ports[i]);
  }
}

static bool is_no_extent(const Symbol *symbol, const void *signature) {
  vec_each (port, &((const Signature *)signature)->inputs)
    for (int axis = 0; axis < port->shape.rank; ++axis)
      if (size_as_symbol(port->shape.dims[axis]) == symbol) return symbol->late;
  return true;
}

static void validate_range(const Signature *signature, const Shape *shape, const ShapeRange *range) {
  expect(range->rank == shape->rank, "rank in a profile");
  for (int axis = 0; axis < range->rank; ++axis) {
    const Size extent = shape->dims[axis];
    expect(size_as_symbol(extent) ? !size_is_late(extent) : !size_any_symbol(extent, is_no_extent, signature),
           "extent of an input");
    expect(range->min[axis] >= max_i64(0, size_lower_bound(extent)) && range->min[axis] <= range->opt[axis] &&
               range->opt[axis] <= range->max[axis] && range->max[axis] <= size_upper_bound(extent),
           "range in a profile");
  }
}

static void validate_signature(Arena *scratch, const Signature *signature) {
  validate_ports(scratch, signature->inputs.items, signature->inputs.count, true);
  validate_ports(scratch, signature->outputs.items, signature->outputs.count, false);
  expect(signature->profiles.count > 0, "number of profiles");
  vec_each (profile, &signature->profiles) {
    for (int i = 0; i < signature->inputs.count; ++i)
      validate_range(signature, &signature->inputs.items[i].shape, &(*profile)[i]);
  }
}

static void validate_buffer(const Plan *plan, const Buffer *buffer) {
  switch (buffer->kind) {
  case BUFFER_INPUT: expect(in_range(buffer->index, plan->signature.inputs.count), "index of an input"); break;
  case BUFFER_OUTPUT: expect(in_range(buffer->index, plan->signature.outputs.count), "index of an output"); break;
  case BUFFER_WEIGHT: expect(in_range(buffer->index, plan->weights.count), "index of a weight"); break;
  case BUFFER_COUNTERS:
    expect(size_is_constant(buffer->bytes) && buffer->bytes.constant >= 0, "size of counters");
    break;
  default: break;
  }
}

static void validate_arena(const Validator *validator) {
  const Plan *plan = validator->plan;
  vec_each (index, &plan->arena_order) {
    expect(in_range(*index, plan->buffers.count) && !validator->ordered[*index], "order of activations");
    const Buffer *buffer = &plan->buffers.items[*index];
    expect(buffer->kind == BUFFER_ACTIVATION && !size_is_late(buffer->bytes), "activation");
    vec_each (lower, &buffer->above)
      expect(in_range(*lower, plan->buffers.count) && validator->ordered[*lower], "order of activations");
    validator->ordered[*index] = true;
  }
}

static void validate_address(void *argument, Address address, Access access) {
  const Validator *validator = argument;
  expect(in_range(address.buffer, validator->plan->buffers.count), "index of a buffer");
  const Buffer *buffer = &validator->plan->buffers.items[address.buffer];
  expect(buffer->kind != BUFFER_ACTIVATION || validator->ordered[address.buffer], "order of activations");
  expect(buffer->kind != BUFFER_WEIGHT || !(access & ACCESS_WRITE), "access to a weight");
}

static void validate_tensor_map(const TensorMap *map) {
  const int bytes = map->element_bytes, swizzle = map->swizzle_bytes;
  expect(map->rank >= (map->im2col ? 3 : 1) && map->rank <= COUNT_OF(map->extents), "rank of a tensor map");
  expect(bytes == 4 || (!map->round_to_tf32 && (bytes == 1 || bytes == 2 || bytes == 8)), "element of a tensor map");
  expect(!swizzle || swizzle == 32 || swizzle == 64 || swizzle == 128, "swizzle of a tensor map");
  for (int axis = 0; axis < map->rank; ++axis) {
    expect(in_range(map->element_strides[axis], 9), "element stride of a tensor map");
    if (!map->im2col || axis < 2) expect(map->box[axis] > 0 && map->box[axis] <= 1024, "box of a tensor map");
  }
}

static void validate_launch(const Plan *plan, const Launch *launch) {
  static const int sizes[] = {
      [ARGUMENT_ADDRESS] = 8, [ARGUMENT_I32] = 4, [ARGUMENT_I64] = 8, [ARGUMENT_TENSOR_MAP] = 128};
  expect(in_range(launch->kernel, plan->kernels.count), "index of a kernel");
  expect(launch->threads > 0 && launch->threads <= MOST_THREADS, "number of threads");
  expect(in_range(launch->shared_bytes, MOST_SHARED_BYTES), "amount of shared memory");
  expect(in_range(launch->cluster, MOST_CLUSTER + 1), "size of a cluster");
  expect(in_range(launch->argument_bytes, MOST_ARGUMENT_BYTES + 1), "size of arguments");
  vec_each (argument, &launch->arguments) {
    const int size = sizes[argument->kind];
    expect(in_range(argument->position, launch->argument_bytes - size + 1) &&
               argument->position % min_i64(size, 64) == 0,
           "position of an argument");
    if (argument->kind == ARGUMENT_TENSOR_MAP) validate_tensor_map(argument->map);
  }
}

static void validate_block(Validator *validator, const Block *block, int depth) {
  const Plan *plan = validator->plan;
  expect(depth <= MOST_BLOCK_DEPTH, "depth of blocks");
  vec_each (item, &block->steps) {
    const Step *step = *item;
    vec_each (earlier, &step->after) expect(!depth && in_range(*earlier, item - block->steps.items), "dependency");
    step_each_address(step, validate_address, validator);
    if (step->label) expect(step->label->microseconds >= 0 && step->label->microseconds < 1e15, "time in a label");
    if (step->kind == STEP_LAUNCH) validate_launch(plan, &step->launch);
    if (step->kind == STEP_CHECK) expect(step->message, "message");
    if (step->kind == STEP_BIND) expect(step->values.count == step->symbols.count, "number of values");
    vec_each (symbol, &step->symbols) expect(*symbol && (*symbol)->late, "symbol in a step");
    if (step->kind == STEP_ALLOCATE) {
      const BufferKind kind = plan->buffers.items[step->to.buffer].kind;
      expect(kind == BUFFER_OUTPUT || kind == BUFFER_GROWING, "buffer to allocate");
    }
    if (step->kind == STEP_SWAP) {
      const Buffer *a = &plan->buffers.items[step->to.buffer], *b = &plan->buffers.items[step->from.buffer];
      expect(a->kind == BUFFER_ACTIVATION && b->kind == BUFFER_ACTIVATION && size_same(a->bytes, b->bytes),
             "buffers to swap");
    }
    if (step->kind == STEP_IF || step->kind == STEP_WHILE)
      for (int i = 0; i < 2; ++i) validate_block(validator, &step->bodies[i], depth + 1);
  }
}

void plan_validate(const Plan *plan) {
  Arena *scratch = arena_open();
  Validator validator = {plan, arena_new(scratch, bool, plan->buffers.count)};
  expect(plan->arch > 0 && plan->arch < 10000, "architecture");
  validate_signature(scratch, &plan->signature);
  vec_each (kernel, &plan->kernels) expect(kernel->name && kernel->cubin.size, "kernel");
  vec_each (buffer, &plan->buffers) validate_buffer(plan, buffer);
  vec_each (fault, &plan->faults) expect(*fault, "message");
  validate_arena(&validator);
  validate_block(&validator, &plan->main, 0);
  arena_close(scratch);
}
