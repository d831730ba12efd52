#include "eval/compute.h"

#include <inttypes.h>

#include "eval/kernels/kernels.h"

static int64_t size_now(const Machine *machine, Size size) {
  return size_is_constant(size) ? size.constant : size_eval(size, machine->bindings);
}

Tensor shape_now(const Machine *machine, const Value *value) {
  int64_t dims[MAX_RANK];
  for (int axis = 0; axis < value->shape.rank; ++axis) dims[axis] = size_now(machine, value->shape.dims[axis]);
  return tensor_shaped(value->type, value->shape.rank, dims);
}

static Tensor view(const Machine *machine, const Node *node, const Tensor *x) {
  Tensor y = shape_now(machine, node->outputs[0]);
  if (!tensor_count(&y)) return tensor_new(machine->memory, y.type, &y);
  const int64_t offset = size_now(machine, node->as.view.offset);
  int64_t lowest = offset, highest = offset;
  for (int axis = 0; axis < y.rank; ++axis) {
    y.strides[axis] = y.dims[axis] == 1 ? 0 : size_now(machine, node->as.view.strides[axis]);
    int64_t *end = y.strides[axis] < 0 ? &lowest : &highest;
    *end = checked_add(*end, checked_mul(y.dims[axis] - 1, y.strides[axis]));
  }
  if (lowest < 0 || highest >= tensor_count(x))
    fail(FERRULE_INVALID_ARGUMENT,
         "a view would read elements %" PRId64 " to %" PRId64 " of a tensor that has %" PRId64, lowest, highest,
         tensor_count(x));
  const Tensor source = tensor_dense(machine->memory, x);
  y.data = tensor_at(&source, offset);
  y.storage = source.storage;
  return y;
}

static Sliding sliding_now(const Machine *machine, const Window *window) {
  Sliding sliding = {.window = window};
  for (int axis = 0; axis < window->rank; ++axis) sliding.before[axis] = size_now(machine, window->before[axis]);
  return sliding;
}

static Arithmetic arithmetic_now(const Machine *machine, const Node *node) {
  return machine->simulate_precision ? node->arithmetic : ARITHMETIC_EXACT;
}

static void multiply(const Machine *machine, const Node *node, const Tensor *inputs, Chain *finish, const Tensor *y) {
  Memory *memory = machine->memory;
  const Tensor a = round_to_arithmetic(memory, &inputs[0], arithmetic_now(machine, node));
  const Tensor b = round_to_arithmetic(memory, &inputs[1], arithmetic_now(machine, node));
  if (node->op == OP_MATMUL) {
    kernel_matmul(memory, &a, &b, finish, y);
    return;
  }
  const Sliding sliding = sliding_now(machine, &node->as.conv.window);
  if (node->as.conv.transposed)
    kernel_conv_transposed(memory, &a, &b, &sliding, node->as.conv.groups, y);
  else
    kernel_conv(memory, &a, &b, &sliding, node->as.conv.groups, finish, y);
}

bool node_feeds_chain(const Node *node) {
  return (node->op == OP_MATMUL || (node->op == OP_CONV && !node->as.conv.transposed)) &&
         node->outputs[0]->type == DTYPE_F32;
}

Tensor compute_chain(const Machine *machine, const Node *head, const Tensor *head_inputs, Chain *chain,
                     const Value *result) {
  Tensor y = shape_now(machine, result);
  for (int i = 1; i < chain->tensor_count && !y.storage; ++i) {
    const Tensor *operand = &chain->tensors[i];
    if (operand->type != y.type || !tensor_is_spare(operand)) continue;
    y.data = operand->data;
    y.storage = operand->storage;
  }
  if (!y.storage) y = tensor_new(machine->memory, y.type, &y);
  if (!tensor_count(&y)) return y;
  if (head) {
    multiply(machine, head, head_inputs, chain, &y);
  } else {
    chain_end(chain, &y);
    chain_run(chain);
  }
  return y;
}

static Tensor chain_of_one(const Machine *machine, const Node *node, const Tensor *inputs) {
  Chain chain;
  chain_begin(&chain, node->outputs[0]->type);
  if (node->op != OP_MAP) return compute_chain(machine, node, inputs, &chain, node->outputs[0]);
  const Tensor *operands[3] = {0};
  for (int i = 0; i < node->input_count; ++i) operands[i] = &inputs[i];
  chain_add(&chain, node->as.scalar, node->outputs[0]->type, operands);
  return compute_chain(machine, NULL, NULL, &chain, node->outputs[0]);
}

static void pad(const Machine *machine, const Node *node, const Tensor *inputs, const Tensor *y) {
  int64_t before[MAX_RANK];
  for (int axis = 0; axis < y->rank; ++axis) before[axis] = size_now(machine, node->as.pad.before[axis]);
  kernel_pad(&inputs[0], &inputs[1], before, y);
}

static void concat(const Node *node, const Tensor *inputs, const Tensor *y) {
  const int axis = node->as.axis;
  int64_t start = 0;
  for (int i = 0; i < node->input_count; start += inputs[i++].dims[axis]) {
    ensure(inputs[i].dims[axis] <= y->dims[axis] - start);
    const Tensor place = tensor_slice(*y, axis, start, inputs[i].dims[axis]);
    tensor_assign(&place, &inputs[i]);
  }
}

static void fill_result(const Machine *machine, const Node *node, const Tensor *inputs, const Tensor *y) {
  Memory *memory = machine->memory;
  const Attributes *as = &node->as;
  switch (node->op) {
  case OP_SIZES:
    for (int64_t i = 0; i < tensor_count(y); ++i) ((int64_t *)y->data)[i] = size_now(machine, as->sizes[i]);
    break;
  case OP_IOTA:
    for (int64_t i = 0; i < y->dims[0]; ++i) ((int64_t *)y->data)[i] = i;
    break;
  case OP_PAD: pad(machine, node, inputs, y); break;
  case OP_CONCAT: concat(node, inputs, y); break;
  case OP_REDUCE:
    if (as->reduce.kind <= REDUCE_MAX)
      kernel_reduce(memory, inputs, as->reduce.kind, as->reduce.axes, y);
    else
      kernel_arg_reduce(memory, inputs, as->reduce, y);
    break;
  case OP_SCAN: kernel_scan(memory, inputs, as->scan, y); break;
  case OP_WINDOW: {
    const Sliding sliding = sliding_now(machine, &as->pool.window);
    kernel_pool(memory, inputs, &sliding, as->pool.kind, y);
    break;
  }
  case OP_GATHER: kernel_gather(&inputs[0], &inputs[1], as->axis, y); break;
  case OP_SORT: kernel_sort(memory, inputs, as->sort, y); break;
  case OP_SUPPRESS:
    kernel_suppress(&inputs[0], &inputs[1], as->suppress.measure, *(const float *)inputs[2].data,
                    size_now(machine, as->suppress.limit), y);
    break;
  case OP_SOFTMAX: kernel_softmax(memory, inputs, as->axis, y); break;
  case OP_ATTENTION:
    kernel_attention(memory, node, inputs, size_now(machine, as->attention.causal_offset),
                     size_now(machine, as->attention.window_offset), arithmetic_now(machine, node), y);
    break;
  case OP_APPEND: kernel_append(inputs, as->append, y); break;
  case OP_ROUTED: kernel_routed(memory, inputs, arithmetic_now(machine, node), y); break;
  case OP_QUANTIZE: kernel_quantize(memory, node, inputs, y); break;
  case OP_DEQUANTIZE: kernel_dequantize(memory, node, inputs, y); break;
  default: fail(FERRULE_INTERNAL_ERROR, "internal error: a %s node cannot be computed alone", op_name(node->op));
  }
}

Tensor compute_node(const Machine *machine, const Node *node, const Tensor *inputs) {
  Tensor y;
  switch (node->op) {
  case OP_VIEW: return view(machine, node, inputs);
  case OP_MAP:
  case OP_MATMUL:
  case OP_CONV: return chain_of_one(machine, node, inputs);
  case OP_CONSTANT:
    y = shape_now(machine, node->outputs[0]);
    y.data = (char *)node->as.constant.data;
    return y;
  case OP_SCATTER:
    y = tensor_is_spare(inputs) ? *inputs : tensor_copy(machine->memory, inputs);
    if (tensor_count(&y)) kernel_scatter(&inputs[1], &inputs[2], node->as.scatter, &y);
    return y;
  case OP_COMPACT:
    y = kernel_compact(machine->memory, inputs);
    bindings_set(machine->bindings, node->binds.items[0], y.dims[0]);
    return y;
  default:
    y = shape_now(machine, node->outputs[0]);
    y = tensor_new(machine->memory, y.type, &y);
    if (tensor_count(&y)) fill_result(machine, node, inputs, &y);
    return y;
  }
}
