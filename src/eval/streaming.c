#include "eval/streaming.h"

#include <string.h>

#include "eval/kernels/kernels.h"
#include "eval/weight.h"

// Whether a view repeats along an axis at every size.
static bool repeats_along(const Value *value, int axis) {
  return value_is(value, OP_VIEW) && size_is(value->node->as.view.strides[axis], 0);
}

int streamed_operand(const Node *node) {
  enum { SHORTEST_ROW = 16 };
  if (node->op == OP_MATMUL) return 1;
  if (node->op != OP_GATHER) return -1;
  const Value *indices = node->inputs[1];
  const int last = indices->shape.rank - 1;
  const bool takes_rows = node->as.axis != last && repeats_along(indices, last) &&
                          size_lower_bound(indices->shape.dims[last]) >= SHORTEST_ROW;
  return takes_rows ? 0 : -1;
}

static void multiply_in_bands(const Machine *machine, const Node *node, const Tensor *inputs, const Tensor *y) {
  enum { BAND_ELEMENTS = 1 << 20, COLUMN_MULTIPLE = 64 };
  Memory *memory = machine->memory;
  const Arithmetic arithmetic = machine->simulate_precision ? node->arithmetic : ARITHMETIC_EXACT;
  const Tensor a = round_to_arithmetic(memory, &inputs[0], arithmetic);
  const int last = y->rank - 1;
  Tensor distinct = inputs[1];
  for (int axis = 0; axis < last - 1; ++axis)
    if (repeats_along(node->inputs[1], axis)) distinct.dims[axis] = 1;
  const int64_t each =
      round_up(ceil_div(BAND_ELEMENTS, max_i64(tensor_extent(&distinct, 0, last), 1)), COLUMN_MULTIPLE);
  for (int64_t first = 0; first < y->dims[last]; first += each) {
    const int mark = memory_mark(memory);
    distinct.dims[last] = min_i64(each, y->dims[last] - first);
    const Tensor band = tensor_new(memory, distinct.type, &distinct);
    const Tensor result = tensor_slice(*y, last, first, distinct.dims[last]);
    WeightPart part = {0};
    part.start[last] = first;
    weight_read(memory, node->inputs[1], WEIGHT_VALUES, &part, &band);
    Tensor like = inputs[1];
    like.dims[last] = distinct.dims[last];
    const Tensor b = tensor_spread(round_to_arithmetic(memory, &band, arithmetic), &like);
    Chain finish;
    chain_begin(&finish, y->type);
    kernel_matmul(memory, &a, &b, &finish, &result);
    memory_release_to(memory, mark);
  }
}

static void gather_rows(Memory *memory, const Node *node, const Tensor *inputs, const Tensor *y) {
  const int axis = node->as.axis, last = y->rank - 1;
  const int64_t extent = inputs[0].dims[axis];
  for (int64_t row = 0; row < tensor_extent(y, 0, last); ++row) {
    const Tensor *indices = &inputs[1];
    const int64_t index = element_get_int(indices->type, indices->data, tensor_offset(indices, 0, last, row));
    WeightPart part = {0};
    Tensor to = *y;
    for (int64_t i = last - 1, rest = row; i >= 0; rest /= y->dims[i--]) {
      part.start[i] = rest % y->dims[i];
      to = tensor_slice(to, (int)i, part.start[i], 1);
    }
    part.start[axis] = index < 0 ? index + extent : index;
    if (index >= -extent && index < extent)
      weight_read(memory, node->inputs[0], WEIGHT_VALUES, &part, &to);
    else
      memset(to.data, 0, (size_t)(y->dims[last] * dtype_bytes(y->type)));
  }
}

Tensor compute_streaming(const Machine *machine, const Node *node, const Tensor *inputs) {
  Tensor y = shape_now(machine, node->outputs[0]);
  y = tensor_new(machine->memory, y.type, &y);
  if (!tensor_count(&y)) return y;
  if (node->op == OP_MATMUL)
    multiply_in_bands(machine, node, inputs, &y);
  else
    gather_rows(machine->memory, node, inputs, &y);
  return y;
}
