// Shapes and strides. A walk is an offset and a stride for each axis, which together say where a tensor's elements are.
#pragma once

#include "ir/dtype.h"
#include "ir/sizes/size.h"

enum { MAX_RANK = 12 };

typedef struct Shape {
  int rank;
  Size dims[MAX_RANK];
} Shape;

// SHAPE(size_of(2), batch). Rank 0 is (Shape){0}.
#define SHAPE(...) ((Shape){(int)(sizeof((Size[]){__VA_ARGS__}) / sizeof(Size)), {__VA_ARGS__}})

Shape shape_of_ints(int rank, const int64_t *dims);
void shape_append(Shape *shape, Size dim); // fails past MAX_RANK
Size shape_product(const Shape *shape, int first_axis, int end_axis);
static inline Size shape_count(const Shape *shape) { return shape_product(shape, 0, shape->rank); }
bool shape_same(const Shape *a, const Shape *b);
bool shape_is_constant(const Shape *shape);
bool shape_is_late(const Shape *shape);
void shape_print(Text *text, const Shape *shape); // "[batch, 3, 224, 224]"

// Element (i0, i1, ...) of some shape is at offset + i0 * strides[0] + i1 * strides[1] + ... Strides count elements,
// and may be zero or negative. An axis of extent 1 may have any stride.
typedef struct Strided {
  Size offset;
  Size strides[MAX_RANK];
} Strided;

Strided strided_dense(const Shape *shape);
bool strided_is_constant(const Strided *strided, int rank);
// True if it visits consecutive elements in row-major order, from any offset.
bool strided_is_dense(const Strided *strided, const Shape *shape);

// `outer` walks the row-major order of a tensor of `inner_shape`, which itself lies as `inner` says. Finds one walk
// that does both, if it can prove that there is one.
bool strided_compose(const Strided *outer, const Shape *outer_shape, const Strided *inner, const Shape *inner_shape,
                     Strided *result);

// A dense row-major tensor in host memory.
typedef struct HostTensor {
  DType type;
  int rank;
  int64_t dims[MAX_RANK];
  void *data;
} HostTensor;

int64_t host_tensor_count(const HostTensor *tensor);
size_t host_tensor_bytes(const HostTensor *tensor);
