// Decides which nodes the GPU computes, and has the host compute the first of each kind again.
#include <math.h>

#include "eval/kernels/kernels.h"
#include "eval/work.h"
#include "ir/composites/attention.h"
#include "runner/compare.h"
#include "runner/gpu/gpu.h"

// A smaller node is not worth a launch, unless its operands are on the GPU already.
enum { LEAST_ELEMENTS = 4096 };
// What the host spends on cross-checks in all, and how far it may then be from the GPU.
#define CHECK_OPERATIONS 6e10
static const Limits check_limits = {.relative = 1e-3, .worst = 0.05};

// ---- What the kernels take ----

static bool can_store(DType type) {
  return type == DTYPE_F32 || type == DTYPE_F16 || type == DTYPE_BF16 || type == DTYPE_I8 || type == DTYPE_U8 ||
         type == DTYPE_BOOL || type == DTYPE_F8_E4M3FN;
}

static bool can_load(DType type) { return can_store(type) || type == DTYPE_I4 || type == DTYPE_U4; }

// For the maps that unpack 4-bit weights, the kernel's function; or 0.
static int function_of_bytes(const Node *map) {
  if (map->inputs[0]->type != DTYPE_U8 || dtype_bytes(map->outputs[0]->type) != 1) return 0;
  const ScalarOp op = map->as.scalar;
  return op == SCALAR_SHR ? MAP_SHIFT_BYTE : op == SCALAR_AND ? MAP_MASK_BYTE : op == SCALAR_BITCAST ? MAP_COPY : 0;
}

static bool takes_map(const Node *node) {
  if (function_of_bytes(node)) return true;
  const DType from = node->inputs[node->input_count - 1]->type;
  if (node->as.scalar == SCALAR_CAST) return can_load(from) && can_store(node->outputs[0]->type);
  return from == DTYPE_F32 && node->as.scalar != SCALAR_BITCAST;
}

// The kernels count a channel's positions, and a filter's weights, in 32 bits.
static bool takes_window(const Offload *o, const Window *window, const Tensor *x, const Tensor *y) {
  double taps = (double)x->dims[1];
  for (int axis = 0; axis < window->rank; ++axis) {
    taps *= (double)window->taps[axis];
    const double reach = fabs((double)size_eval(window->before[axis], o->machine->bindings)) +
                         (double)window->taps[axis] * (double)window->dilation[axis] +
                         (double)y->dims[axis + 2] * (double)window->stride[axis];
    if (reach > INT32_MAX) return false;
  }
  return window->rank <= RUNNER_SPATIAL && taps < INT32_MAX && tensor_extent(x, 2, x->rank) < INT32_MAX &&
         tensor_extent(y, 2, y->rank) < INT32_MAX;
}

static bool has_kernel(const Offload *o, const Node *node, const Tensor *inputs, const Tensor *y) {
  const bool real = y->type == DTYPE_F32;
  switch (node->op) {
  case OP_MAP: return takes_map(node);
  case OP_PAD:
  case OP_CONCAT:
  case OP_GATHER: return true;
  case OP_REDUCE: return real && node->as.reduce.kind != REDUCE_PRODUCT;
  case OP_MATMUL:
  case OP_SOFTMAX: return real;
  case OP_WINDOW: return real && takes_window(o, &node->as.pool.window, inputs, y);
  case OP_CONV: return real && takes_window(o, &node->as.conv.window, inputs, y);
  case OP_ATTENTION:
    return real && y->dims[1] % inputs[1].dims[1] == 0 && node->as.attention.soft_cap == 0 &&
           !attention_input(node, ATTENTION_LENGTHS) && !attention_input(node, ATTENTION_SINKS);
  case OP_QUANTIZE: return can_store(y->type);
  case OP_DEQUANTIZE: return can_load(inputs[0].type);
  default: return false;
  }
}

static bool goes_to_gpu(const Offload *o, const Node *node, const Tensor *inputs) {
  if (!node->input_count || node->binds.count) return false;
  const Tensor y = shape_now(o->machine, node->outputs[0]);
  bool worth = o->gpu->insists || tensor_count(&y) >= LEAST_ELEMENTS;
  for (int i = 0; i < node->input_count; ++i) {
    if (inputs[i].rank > RUNNER_RANK || (!tensor_count(&inputs[i]) && node->op != OP_CONCAT)) return false;
    worth |= is_on_device_alone(&inputs[i]) || (node->op == OP_MATMUL && tensor_count(&inputs[i]) >= LEAST_ELEMENTS);
  }
  return worth && tensor_count(&y) && has_kernel(o, node, inputs, &y);
}

// ---- Computing ----

static void pad(Offload *o, const Node *node, const Tensor *inputs, const Tensor *y) {
  Tensor filling = *y, from = inputs[0], to = *y;
  filling.data = inputs[1].data;
  filling.storage = inputs[1].storage;
  memset(filling.strides, 0, sizeof filling.strides);
  offload_copy(o, &filling, y);
  for (int axis = 0; axis < y->rank; ++axis) {
    const int64_t before = size_eval(node->as.pad.before[axis], o->machine->bindings), start = max_i64(before, 0);
    const int64_t end = min_i64(checked_add(before, from.dims[axis]), y->dims[axis]);
    if (start >= end) return;
    from = tensor_slice(from, axis, start - before, end - start);
    to = tensor_slice(to, axis, start, end - start);
  }
  offload_copy(o, &from, &to);
}

static void concat(Offload *o, const Node *node, const Tensor *inputs, const Tensor *y) {
  const int axis = node->as.axis;
  int64_t start = 0;
  for (int i = 0; i < node->input_count; start += inputs[i++].dims[axis]) {
    ensure(inputs[i].dims[axis] <= y->dims[axis] - start);
    const Tensor place = tensor_slice(*y, axis, start, inputs[i].dims[axis]);
    if (inputs[i].dims[axis]) offload_copy(o, &inputs[i], &place);
  }
}

static RunnerMap map_of(const Node *node) {
  const DTypeInfo *result = dtype_info(node->outputs[0]->type);
  if (node->op == OP_GATHER) return (RunnerMap){.function = MAP_GATHER, .through = node->as.axis};
  if (node->op == OP_DEQUANTIZE) return (RunnerMap){.function = MAP_DEQUANTIZE};
  if (node->op == OP_QUANTIZE)
    return (RunnerMap){.function = MAP_QUANTIZE,
                       .lowest = node->as.saturate ? (f32)result->lowest : -INFINITY,
                       .highest = node->as.saturate ? (f32)result->highest : INFINITY};
  if (function_of_bytes(node)) return (RunnerMap){.function = function_of_bytes(node)};
  const ScalarOp op = node->as.scalar;
  return (RunnerMap){.function = op == SCALAR_CAST ? MAP_CAST : op == SCALAR_SELECT ? MAP_SELECT : (i32)op};
}

static Tensor compute_on_gpu(Offload *o, const Node *node, const Tensor *inputs) {
  const Tensor shape = shape_now(o->machine, node->outputs[0]), y = offload_new(o, shape.type, &shape);
  const Arithmetic arithmetic = o->machine->simulate_precision ? node->arithmetic : ARITHMETIC_EXACT;
  switch (node->op) {
  case OP_PAD: pad(o, node, inputs, &y); break;
  case OP_CONCAT: concat(o, node, inputs, &y); break;
  case OP_REDUCE: offload_reduce(o, inputs, node->as.reduce.kind, &y); break;
  case OP_MATMUL: offload_matmul(o, &inputs[0], &inputs[1], arithmetic, &y); break;
  case OP_WINDOW:
  case OP_CONV: offload_window(o, node, inputs, arithmetic, &y); break;
  case OP_SOFTMAX: offload_softmax(o, inputs, node->as.axis, &y); break;
  case OP_ATTENTION: offload_attention(o, node, inputs, arithmetic, &y); break;
  default: offload_map(o, map_of(node), inputs, node->input_count, &y);
  }
  return y;
}

static Tensor compute_on_host(Offload *o, const Node *node, const Tensor *inputs) {
  for (int i = 0; i < node->input_count; ++i) offload_fetch(&o->accelerator, &inputs[i]);
  const Tensor y = compute_node(o->machine, node, inputs);
  if (y.storage) y.storage->where = ON_HOST_ALONE; // it may have overwritten an operand
  return y;
}

// ---- The cross-check ----

// Nodes of one kind take the same way through the kernels.
static bool is_first_of_its_kind(const Offload *o, const Node *node, const Tensor *y) {
  RunnerGpu *gpu = o->gpu;
  int kind[] = {(int)node->op, (int)node->inputs[0]->type, (int)y->type, (int)node->arithmetic, 0};
  int *detail = &kind[COUNT_OF(kind) - 1];
  if (node->op == OP_MAP) *detail = (int)node->as.scalar;
  if (node->op == OP_REDUCE) *detail = (int)node->as.reduce.kind;
  if (node->op == OP_WINDOW) *detail = (int)node->as.pool.kind;
  if (node->op == OP_CONV) *detail = 4 * y->rank + 2 * (node->as.conv.groups > 1) + node->as.conv.transposed;
  if (node->op == OP_ATTENTION)
    *detail = 4 * node->input_count + 2 * node->as.attention.windowed + node->as.attention.causal;
  if (table_get(&gpu->checked, kind, sizeof kind)) return false;
  const double operations = gpu->check_operations + node_operations(node, o->machine->bindings);
  if (operations > CHECK_OPERATIONS) return false;
  gpu->check_operations = operations;
  table_put(&gpu->checked, kind, sizeof kind, gpu);
  return true;
}

static void cross_check(Offload *o, const Node *node, const Tensor *inputs, const Tensor *y) {
  const Tensor own = compute_on_host(o, node, inputs);
  offload_fetch(&o->accelerator, y);
  const HostTensor theirs = tensor_as_host(y);
  Arena *scratch = arena_open();
  const char *problem = compare(scratch, &(Expected){.tensor = tensor_as_host(&own)}, &theirs, check_limits).problem;
  o->gpu->distrusted |= problem != NULL;
  if (problem) fail(FERRULE_CHECK_FAILED, "the GPU's %s differs from the CPU's: %s", op_name(node->op), problem);
  arena_close(scratch);
}

// ---- The accelerator ----

static Tensor compute(Accelerator *self, const Machine *machine, const Node *node, const Tensor *inputs) {
  Offload *o = (Offload *)self;
  o->machine = machine;
  if (node->op == OP_VIEW) {
    // A view of a dense tensor reads no element.
    if (inputs->rank > RUNNER_RANK) offload_fetch(self, inputs);
    const Tensor source = is_on_device_alone(inputs) ? offload_dense(o, inputs) : *inputs;
    return compute_node(machine, node, &source);
  }
  if (!goes_to_gpu(o, node, inputs)) return compute_on_host(o, node, inputs);
  const Tensor y = compute_on_gpu(o, node, inputs);
  if (is_first_of_its_kind(o, node, &y)) cross_check(o, node, inputs, &y);
  return y;
}

static bool is_for_kernels(Offload *o, const Tensor *x) {
  if (x->rank > RUNNER_RANK) offload_fetch(&o->accelerator, x);
  return is_on_device_alone(x) && tensor_count(x);
}

static Tensor round_tensor(Accelerator *self, const Machine *machine, const Tensor *x, DType storage) {
  Offload *o = (Offload *)self;
  o->machine = machine;
  if (x->type != DTYPE_F32 || !is_for_kernels(o, x)) return round_to_storage(machine->memory, x, storage);
  const Tensor distinct = tensor_without_repeats(*x), y = offload_new(o, DTYPE_F32, &distinct);
  offload_map(o, (RunnerMap){.function = MAP_ROUND, .through = (i32)storage}, &distinct, 1, &y);
  return tensor_spread(y, x);
}

static Tensor disturb(Accelerator *self, const Machine *machine, const Tensor *x, NoiseStep step) {
  Offload *o = (Offload *)self;
  o->machine = machine;
  if (x->type != DTYPE_F32) offload_fetch(self, x);
  if (!is_for_kernels(o, x)) return noise_apply(machine->memory, x, step);
  const Tensor y = offload_new(o, DTYPE_F32, x);
  offload_map(o, (RunnerMap){.function = MAP_DISTURB, .noise = step}, x, 1, &y);
  return y;
}

static bool measure(Accelerator *self, const Tensor *x, const Value *value) {
  Offload *o = (Offload *)self;
  if (!is_for_kernels(o, x)) return false;
  offload_magnitude(o, x, o->magnitudes + (size_t)value->id * sizeof(u32));
  return true;
}

Offload *offload_create(Arena *arena, RunnerGpu *gpu, const Module *module) {
  gpu_load(gpu);
  Offload *o = arena_new(arena, Offload, 1);
  *o = (Offload){.accelerator = {compute, round_tensor, disturb, offload_fetch, measure},
                 .arena = arena,
                 .gpu = gpu,
                 .constants.arena = arena,
                 .constant_allowance = (size_t)device_free_bytes() / 2};
  for (int i = 0; i < COUNT_OF(o->passing); ++i) o->passing[i] = device_block(arena);
  const size_t bytes = (size_t)module->value_count * sizeof(u32);
  o->magnitudes = device_alloc(arena, bytes);
  device_fill(o->magnitudes, 0, bytes, gpu->stream);
  return o;
}

void offload_collect(Offload *o, float *magnitudes, int count) {
  Arena *scratch = arena_open();
  u32 *seen = arena_new(scratch, u32, count);
  device_download(seen, o->magnitudes, (size_t)count * sizeof(u32), o->gpu->stream);
  device_fill(o->magnitudes, 0, (size_t)count * sizeof(u32), o->gpu->stream);
  device_wait(o->gpu->stream);
  for (int i = 0; magnitudes && i < count; ++i)
    if (seen[i]) magnitudes[i] = fmaxf(magnitudes[i], float_of_bits(seen[i] - 1));
  arena_close(scratch);
}
