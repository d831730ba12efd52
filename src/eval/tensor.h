// Tensors as the evaluator holds them: strided views of storage.
#pragma once

#include "eval/memory.h"
#include "ir/sizes/shape.h"

// Kernels may split an axis or two of a graph's tensor.
enum { TENSOR_RANK = MAX_RANK + 2 };

typedef struct Tensor {
  DType type;
  int rank;
  int64_t dims[TENSOR_RANK], strides[TENSOR_RANK]; // strides count elements
  char *data;
  Storage *storage; // NULL if the data is a constant's or the caller's
} Tensor;

// Dense, and without data. Fails if an extent is negative or the size overflows.
Tensor tensor_shaped(DType type, int rank, const int64_t *dims);
// Dense and uninitialised, with the extents of `like`.
Tensor tensor_new(Memory *memory, DType type, const Tensor *like);
// One element, repeated to the extents of `like`.
Tensor tensor_uniform(Memory *memory, DType type, double number, const Tensor *like);
Tensor tensor_borrow(const HostTensor *host);
HostTensor tensor_as_host(const Tensor *dense);

int64_t tensor_extent(const Tensor *x, int first_axis, int end_axis);
static inline int64_t tensor_count(const Tensor *x) { return tensor_extent(x, 0, x->rank); }
bool tensor_is_dense(const Tensor *x);
// True if it may be overwritten: it is dense, and the one reference to its storage is the caller's.
bool tensor_is_spare(const Tensor *x);

// The offset, in elements, of the index'th position of a range of axes.
int64_t tensor_offset(const Tensor *x, int first_axis, int end_axis, int64_t index);
// The offset of the index'th line along `axis`.
int64_t tensor_line_offset(const Tensor *x, int axis, int64_t index);
static inline char *tensor_at(const Tensor *x, int64_t offset) { return x->data + offset * dtype_bytes(x->type); }

// ---- Views ----

Tensor tensor_slice(Tensor x, int axis, int64_t start, int64_t count);
Tensor tensor_swap_axes(Tensor x, int a, int b);
// `axis` becomes two, the first of extent `outer`, which is not 0.
Tensor tensor_split_axis(Tensor x, int axis, int64_t outer);
// Repeats the axes of extent 1 to the extents of `like`.
Tensor tensor_spread(Tensor x, const Tensor *like);
// The reverse: each repeating axis gets extent 1.
Tensor tensor_without_repeats(Tensor x);
// Whether `axis` and the next can be walked with one stride, and the view in which they are.
bool tensor_can_merge(const Tensor *x, int axis);
void tensor_merge(Tensor *x, int axis);

// Calls body(argument, first, end) on ranges that cover `count` items, on as many threads as the work is worth. `cost`
// is roughly the number of elements that one item touches.
void share_out(int64_t count, int64_t cost, void (*body)(void *argument, int64_t first, int64_t end), void *argument);
