// The kernels that move elements about.
#include <string.h>

#include "eval/kernels/kernels.h"

void kernel_pad(const Tensor *x, const Tensor *fill, const int64_t *before, const Tensor *y) {
  Tensor filling = *y, from = *x, to = *y;
  filling.data = fill->data;
  memset(filling.strides, 0, sizeof filling.strides);
  tensor_assign(y, &filling);
  for (int axis = 0; axis < y->rank; ++axis) {
    const int64_t start = max_i64(before[axis], 0);
    const int64_t end = min_i64(checked_add(before[axis], x->dims[axis]), y->dims[axis]);
    if (start >= end) return;
    from = tensor_slice(from, axis, start - before[axis], end - start);
    to = tensor_slice(to, axis, start, end - start);
  }
  tensor_assign(&to, &from);
}

// A gather or a scatter, a row of the last axis at a time. `table` is the indexed tensor, with a stride of 0 on the
// indexed axis, and `items` are the gathered elements or the updates.
typedef struct Indexing {
  Tensor table, indices, items;
  int64_t extent, stride; // of the indexed axis
  int bytes, index_bytes;
  bool whole_rows; // one index serves each row
  BlockKernel kernel;
} Indexing;

static Indexing indexing_of(const Tensor *table, const Tensor *indices, const Tensor *items, int axis, ScalarOp op) {
  Indexing indexing = {.table = *table,
                       .indices = *indices,
                       .items = *items,
                       .extent = table->dims[axis],
                       .stride = table->strides[axis],
                       .bytes = dtype_bytes(table->type),
                       .index_bytes = dtype_bytes(indices->type),
                       .kernel = block_kernel(op, table->type)};
  indexing.table.dims[axis] = items->dims[axis];
  indexing.table.strides[axis] = 0;
  Tensor *all[] = {&indexing.table, &indexing.indices, &indexing.items};
  for (int i = table->rank - 2; i >= 0; --i)
    if (tensor_can_merge(all[0], i) && tensor_can_merge(all[1], i) && tensor_can_merge(all[2], i))
      for (int j = 0; j < COUNT_OF(all); ++j) tensor_merge(all[j], i);
  indexing.whole_rows = !indexing.indices.strides[indexing.indices.rank - 1];
  return indexing;
}

static Block row_of(const Tensor *x, int64_t row) {
  return (Block){tensor_at(x, tensor_offset(x, 0, x->rank - 1, row)), 0,
                 x->strides[x->rank - 1] * dtype_bytes(x->type)};
}

// The place that the column's index names, or NULL if it is out of range.
static char *indexed(const Indexing *indexing, Block table, Block indices, int64_t column) {
  const void *element = indices.data + column * indices.step;
  int64_t index = indexing->index_bytes == sizeof(int32_t) ? *(const int32_t *)element : *(const int64_t *)element;
  if (index < 0) index += indexing->extent;
  if (index < 0 || index >= indexing->extent) return NULL;
  return table.data + column * table.step + index * indexing->stride * indexing->bytes;
}

static void gather_rows(void *argument, int64_t first, int64_t end) {
  const Indexing *indexing = argument;
  const int64_t columns = indexing->items.dims[indexing->items.rank - 1], run = indexing->whole_rows ? columns : 1;
  for (int64_t row = first; row < end; ++row) {
    const Block table = row_of(&indexing->table, row), indices = row_of(&indexing->indices, row);
    Block to = row_of(&indexing->items, row);
    for (int64_t column = 0; column < columns; column += run, to.data += indexing->bytes) {
      char *from = indexed(indexing, table, indices, column);
      if (!from)
        memset(to.data, 0, (size_t)(run * indexing->bytes));
      else if (run == 1 && indexing->bytes == sizeof(float))
        memcpy(to.data, from, sizeof(float));
      else
        indexing->kernel((Block[]){to, {from, 0, table.step}}, 1, run);
    }
  }
}

void kernel_gather(const Tensor *x, const Tensor *indices, int axis, const Tensor *y) {
  if (!x->dims[axis]) {
    memset(y->data, 0, (size_t)(tensor_count(y) * dtype_bytes(y->type)));
    return;
  }
  Indexing indexing = indexing_of(x, indices, y, axis, SCALAR_BITCAST);
  const int64_t columns = indexing.items.dims[indexing.items.rank - 1];
  share_out(tensor_count(y) / columns, columns, gather_rows, &indexing);
}

void kernel_scatter(const Tensor *indices, const Tensor *updates, ScatterAttributes scatter, const Tensor *y) {
  if (!tensor_count(updates)) return;
  const Indexing indexing = indexing_of(y, indices, updates, scatter.axis, reduction_function(scatter.kind));
  const int last = indexing.items.rank - 1;
  const int64_t columns = indexing.items.dims[last];
  const int64_t run = indexing.whole_rows && indexing.table.strides[last] ? columns : 1;
  for (int64_t row = 0, rows = tensor_count(updates) / columns; row < rows; ++row) {
    const Block table = row_of(&indexing.table, row), row_indices = row_of(&indexing.indices, row);
    const Block items = row_of(&indexing.items, row);
    for (int64_t column = 0; column < columns; column += run) {
      const Block to = {indexed(&indexing, table, row_indices, column), 0, table.step};
      const Block from = {items.data + column * items.step, 0, items.step};
      if (to.data) indexing.kernel((Block[]){to, scatter.kind == REDUCE_REPLACE ? from : to, from}, 1, run);
    }
  }
}

Tensor kernel_compact(Memory *memory, const Tensor *mask) {
  Tensor shape = {.rank = 1};
  for (int64_t i = 0; i < mask->dims[0]; ++i) shape.dims[0] += mask->data[i * mask->strides[0]] != 0;
  const Tensor y = tensor_new(memory, DTYPE_I64, &shape);
  int64_t *position = (int64_t *)y.data;
  for (int64_t i = 0; i < mask->dims[0]; ++i)
    if (mask->data[i * mask->strides[0]]) *position++ = i;
  return y;
}
