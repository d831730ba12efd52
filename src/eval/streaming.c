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

typedef struct Banding {
  Value *weight;
  Arithmetic arithmetic;
  Tensor a, b, y;
  Tensor distinct; // b's extents without its repeats
  int64_t columns; // of a band
  bool by_column;  // a column's weights lie together, and so they do in the band
} Banding;

static void multiply_band(const Banding *m, Memory *memory, int64_t first) {
  const int last = m->y.rank - 1, mark = memory_mark(memory);
  Tensor shape = m->distinct, like = m->b;
  like.dims[last] = shape.dims[last] = min_i64(m->columns, m->y.dims[last] - first);
  if (m->by_column) shape = tensor_swap_axes(shape, last - 1, last);
  const Tensor stored = tensor_new(memory, shape.type, &shape);
  const Tensor band = m->by_column ? tensor_swap_axes(stored, last - 1, last) : stored;
  WeightPart part = {0};
  part.start[last] = first;
  weight_read(memory, m->weight, WEIGHT_VALUES, &part, &band);
  const Tensor rounded = round_to_arithmetic(memory, &stored, m->arithmetic);
  const Tensor b = tensor_spread(m->by_column ? tensor_swap_axes(rounded, last - 1, last) : rounded, &like);
  const Tensor result = tensor_slice(m->y, last, first, like.dims[last]);
  Chain finish;
  chain_begin(&finish, m->y.type);
  kernel_matmul(memory, &m->a, &b, &finish, &result);
  memory_release_to(memory, mark);
}

static void multiply_bands(void *argument, int64_t first, int64_t end) {
  const Banding *m = argument;
  Arena *arena = arena_open();
  Memory *memory = memory_create(arena);
  for (int64_t band = first; band < end; ++band) multiply_band(m, memory, band * m->columns);
  arena_close(arena);
}

// Where a column's weights lie together, each thread expands and multiplies narrow bands, which stay in its core's
// cache. Otherwise a narrow band would take a few bytes from each of many pages, so all threads work on one wide band.
static void multiply_in_bands(const Machine *machine, const Node *node, const Tensor *inputs, const Tensor *y) {
  enum { NARROW_BAND = 1 << 16, WIDE_BAND = 1 << 20, COLUMN_MULTIPLE = 64 }; // the first two count elements
  const int last = y->rank - 1;
  Banding m = {node->inputs[1], machine->simulate_precision ? node->arithmetic : ARITHMETIC_EXACT, .b = inputs[1],
               .y = *y, .distinct = inputs[1]};
  m.a = round_to_arithmetic(machine->memory, &inputs[0], m.arithmetic);
  for (int axis = 0; axis < last - 1; ++axis)
    if (repeats_along(m.weight, axis)) m.distinct.dims[axis] = 1;
  Strided walk;
  value_view_source(m.weight, &walk);
  m.by_column = size_is(walk.strides[last - 1], 1);
  const int64_t depth = max_i64(tensor_extent(&m.distinct, 0, last), 1);
  m.columns = round_up(ceil_div(m.by_column ? NARROW_BAND : WIDE_BAND, depth), COLUMN_MULTIPLE);
  if (m.by_column) share_out(ceil_div(y->dims[last], m.columns), INT32_MAX, multiply_bands, &m);
  for (int64_t first = 0; !m.by_column && first < y->dims[last]; first += m.columns)
    multiply_band(&m, machine->memory, first);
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
