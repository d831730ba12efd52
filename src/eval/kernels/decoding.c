// OP_APPEND and OP_ROUTED.
#include "ir/composites/decoding.h"

#include <string.h>

#include "eval/kernels/kernels.h"

// Copies the positions from `first` to `end` along the axis that both tensors have. Position 0 of `from` is at `shift`.
static void copy_overlap(const Tensor *to, const Tensor *from, int axis, int64_t shift, int64_t first, int64_t end) {
  first = max_i64(max_i64(first, shift), 0);
  end = min_i64(min_i64(end, shift + from->dims[axis]), to->dims[axis]);
  if (first >= end) return;
  const Tensor place = tensor_slice(*to, axis, first, end - first);
  const Tensor part = tensor_slice(*from, axis, first - shift, end - first);
  tensor_assign(&place, &part);
}

static Tensor batch_entry(const Tensor *x, int axis, int64_t entry) {
  return axis ? tensor_slice(*x, 0, entry, 1) : *x;
}

void kernel_append(const Tensor *inputs, AppendAttributes append, const Tensor *y) {
  const Tensor *starts = &inputs[APPEND_STARTS];
  const int axis = append.axis;
  const bool in_place = y->data == inputs[APPEND_CACHE].data;
  if (!in_place && (append.clears || inputs[APPEND_CACHE].dims[axis] < y->dims[axis]))
    memset(y->data, 0, (size_t)(tensor_count(y) * dtype_bytes(y->type)));
  for (int64_t entry = 0; entry < starts->dims[0]; ++entry) {
    const Tensor to = batch_entry(y, axis, entry), cache = batch_entry(&inputs[APPEND_CACHE], axis, entry);
    const Tensor rows = batch_entry(&inputs[APPEND_ROWS], axis, entry);
    const int64_t given = ((const int64_t *)starts->data)[entry * starts->strides[0]];
    const int64_t start = min_i64(max_i64(given, -rows.dims[axis]), to.dims[axis]);
    if (!in_place) copy_overlap(&to, &cache, axis, 0, 0, append.clears ? start : INT64_MAX);
    copy_overlap(&to, &rows, axis, start, 0, INT64_MAX);
  }
}

static Tensor row_at(const Tensor *x, int64_t row) {
  Tensor line = tensor_shaped(x->type, 2, (int64_t[]){1, x->dims[x->rank - 1]});
  line.strides[1] = x->strides[x->rank - 1];
  line.data = tensor_at(x, tensor_offset(x, 0, x->rank - 1, row));
  return line;
}

static Tensor new_matrix(Memory *memory, DType type, int64_t rows, int64_t columns) {
  const Tensor shape = tensor_shaped(type, 2, (int64_t[]){rows, columns});
  return tensor_new(memory, type, &shape);
}

// Multiplies the listed rows by one expert's matrix.
static void run_expert(Memory *memory, const Tensor *x, const Tensor *matrix, const int64_t *rows, int64_t count,
                       const Tensor *y) {
  const Tensor gathered = new_matrix(memory, x->type, count, matrix->dims[0]);
  const Tensor results = new_matrix(memory, x->type, count, matrix->dims[1]);
  for (int64_t i = 0; i < count; ++i) {
    const Tensor to = row_at(&gathered, i), from = row_at(x, rows[i]);
    tensor_assign(&to, &from);
  }
  Chain chain;
  chain_begin(&chain, x->type);
  kernel_matmul(memory, &gathered, matrix, &chain, &results);
  for (int64_t i = 0; i < count; ++i) {
    const Tensor to = row_at(y, rows[i]), from = row_at(&results, i);
    tensor_assign(&to, &from);
  }
}

void kernel_routed(Memory *memory, const Tensor *inputs, Arithmetic arithmetic, const Tensor *y) {
  const Tensor x = round_to_arithmetic(memory, &inputs[ROUTED_ROWS], arithmetic), *weights = &inputs[ROUTED_WEIGHTS];
  const Tensor experts = tensor_dense(memory, &inputs[ROUTED_EXPERTS]);
  const int64_t total = tensor_count(&experts);
  int64_t *rows = memory_new(memory, int64_t, total);
  memset(y->data, 0, (size_t)(tensor_count(y) * dtype_bytes(y->type)));
  for (int64_t expert = 0; expert < weights->dims[0]; ++expert) {
    int64_t count = 0;
    for (int64_t row = 0; row < total; ++row)
      if (((const int64_t *)experts.data)[row] == expert) rows[count++] = row;
    if (!count) continue;
    const int mark = memory_mark(memory);
    Tensor matrix = tensor_slice(*weights, 0, expert, 1);
    tensor_merge(&matrix, 0);
    matrix = round_to_arithmetic(memory, &matrix, arithmetic);
    run_expert(memory, &x, &matrix, rows, count, y);
    memory_release_to(memory, mark);
  }
}
