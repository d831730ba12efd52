#include "eval/tensor.h"

#include <inttypes.h>

#include "base/parallel.h"

Tensor tensor_shaped(DType type, int rank, const int64_t *dims) {
  Tensor x = {.type = type, .rank = rank};
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (dims[axis] < 0) fail(FERRULE_INVALID_ARGUMENT, "a tensor would have the extent %" PRId64, dims[axis]);
    x.dims[axis] = dims[axis];
    x.strides[axis] = stride;
    stride = checked_mul(stride, max_i64(dims[axis], 1));
  }
  checked_mul(stride, dtype_bytes(type));
  return x;
}

Tensor tensor_new(Memory *memory, DType type, const Tensor *like) {
  Tensor x = tensor_shaped(type, like->rank, like->dims);
  x.storage = memory_allocate(memory, tensor_count(&x), dtype_bytes(type));
  x.data = x.storage->data;
  return x;
}

Tensor tensor_uniform(Memory *memory, DType type, double number, const Tensor *like) {
  Tensor x = tensor_new(memory, type, &(Tensor){0});
  element_set_double(type, x.data, 0, number);
  x.rank = like->rank;
  for (int axis = 0; axis < x.rank; ++axis) x.dims[axis] = like->dims[axis];
  return x;
}

Tensor tensor_borrow(const HostTensor *host) {
  Tensor x = tensor_shaped(host->type, host->rank, host->dims);
  x.data = host->data;
  return x;
}

HostTensor tensor_as_host(const Tensor *dense) {
  HostTensor host = {.type = dense->type, .rank = dense->rank, .data = dense->data};
  for (int axis = 0; axis < host.rank; ++axis) host.dims[axis] = dense->dims[axis];
  return host;
}

int64_t tensor_extent(const Tensor *x, int first_axis, int end_axis) {
  int64_t count = 1;
  for (int axis = first_axis; axis < end_axis; ++axis) count *= x->dims[axis];
  return count;
}

bool tensor_is_dense(const Tensor *x) {
  int64_t stride = 1;
  for (int axis = x->rank - 1; axis >= 0; stride *= x->dims[axis--])
    if (x->dims[axis] != 1 && x->strides[axis] != stride) return !tensor_count(x);
  return true;
}

bool tensor_is_spare(const Tensor *x) { return x->storage && x->storage->references == 1 && tensor_is_dense(x); }

int64_t tensor_offset(const Tensor *x, int first_axis, int end_axis, int64_t index) {
  int64_t offset = 0;
  for (int axis = end_axis - 1; axis >= first_axis && index; --axis) {
    offset += index % x->dims[axis] * x->strides[axis];
    index /= x->dims[axis];
  }
  return offset;
}

int64_t tensor_line_offset(const Tensor *x, int axis, int64_t index) {
  const int64_t inner = tensor_extent(x, axis + 1, x->rank);
  return tensor_offset(x, 0, axis, index / inner) + tensor_offset(x, axis + 1, x->rank, index % inner);
}

Tensor tensor_slice(Tensor x, int axis, int64_t start, int64_t count) {
  x.dims[axis] = count;
  if (tensor_count(&x)) x.data = tensor_at(&x, start * x.strides[axis]);
  return x;
}

Tensor tensor_swap_axes(Tensor x, int a, int b) {
  const int64_t extent = x.dims[a], stride = x.strides[a];
  x.dims[a] = x.dims[b];
  x.strides[a] = x.strides[b];
  x.dims[b] = extent;
  x.strides[b] = stride;
  return x;
}

Tensor tensor_split_axis(Tensor x, int axis, int64_t outer) {
  ensure(x.rank < TENSOR_RANK);
  for (int i = x.rank++; i > axis; --i) {
    x.dims[i] = x.dims[i - 1];
    x.strides[i] = x.strides[i - 1];
  }
  x.dims[axis] = outer;
  x.dims[axis + 1] /= outer;
  x.strides[axis] *= x.dims[axis + 1];
  return x;
}

Tensor tensor_spread(Tensor x, const Tensor *like) {
  for (int axis = 0; axis < x.rank; ++axis) {
    if (x.dims[axis] != 1) continue;
    x.dims[axis] = like->dims[axis];
    x.strides[axis] = 0;
  }
  return x;
}

Tensor tensor_without_repeats(Tensor x) {
  for (int axis = 0; axis < x.rank; ++axis)
    if (!x.strides[axis] && x.dims[axis]) x.dims[axis] = 1;
  return x;
}

bool tensor_can_merge(const Tensor *x, int axis) {
  return x->dims[axis] == 1 || x->dims[axis + 1] == 1 || x->strides[axis] == x->strides[axis + 1] * x->dims[axis + 1];
}

void tensor_merge(Tensor *x, int axis) {
  if (x->dims[axis + 1] != 1) x->strides[axis] = x->strides[axis + 1];
  x->dims[axis] *= x->dims[axis + 1];
  --x->rank;
  for (int i = axis + 1; i < x->rank; ++i) {
    x->dims[i] = x->dims[i + 1];
    x->strides[i] = x->strides[i + 1];
  }
}

typedef struct Sharing {
  int64_t count, each;
  void (*body)(void *, int64_t, int64_t);
  void *argument;
} Sharing;

static void run_share(void *argument, int64_t index) {
  const Sharing *sharing = argument;
  sharing->body(sharing->argument, index * sharing->each, min_i64((index + 1) * sharing->each, sharing->count));
}

void share_out(int64_t count, int64_t cost, void (*body)(void *, int64_t, int64_t), void *argument) {
  enum { LEAST_SHARE = 16384, SHARES_PER_THREAD = 16 };
  if (!count) return;
  const int64_t worthwhile = ceil_div(LEAST_SHARE, max_i64(cost, 1));
  Sharing sharing = {count, max_i64(worthwhile, count / SHARES_PER_THREAD / parallel_width()), body, argument};
  parallel_for(ceil_div(count, sharing.each), run_share, &sharing);
}
