// The primitives and composites of ir/graph.h on tensors. Each fills in `y`, which is dense and not empty; its
// operands may be empty and have any strides. No result depends on the number of threads.
#pragma once

#include "eval/chain.h"
#include "ir/graph.h"

// ---- move.c ----

void kernel_pad(const Tensor *x, const Tensor *fill, const int64_t *before, const Tensor *y);
void kernel_gather(const Tensor *x, const Tensor *indices, int axis, const Tensor *y);
// `y` holds the data already.
void kernel_scatter(const Tensor *indices, const Tensor *updates, ScatterAttributes scatter, const Tensor *y);
Tensor kernel_compact(Memory *memory, const Tensor *mask);

// ---- reduce.c ----

// The function that combines two elements, and the element that changes nothing.
ScalarOp reduction_function(Reduction kind);
void element_set_identity(Reduction kind, DType type, void *element);
// float64, int64 or uint64: whichever holds all the type's values.
DType widest_alike(DType type);

void kernel_reduce(Memory *memory, const Tensor *x, Reduction kind, unsigned axes, const Tensor *y);
void kernel_scan(Memory *memory, const Tensor *x, ScanAttributes scan, const Tensor *y);

// ---- order.c ----

void kernel_arg_reduce(Memory *memory, const Tensor *x, ReduceAttributes reduce, const Tensor *y);
void kernel_sort(Memory *memory, const Tensor *x, SortAttributes sort, const Tensor *y);
void kernel_suppress(const Tensor *boxes, const Tensor *eligible, Overlap measure, float threshold, int64_t limit,
                     const Tensor *y);

// ---- matmul.c, conv.c and pool.c ----

// A Window whose padding is known.
typedef struct Sliding {
  const Window *window;
  int64_t before[MAX_SPATIAL];
} Sliding;

// The sums go through `finish`, which is begun but not ended, and is empty unless the factors are float32.
void kernel_matmul(Memory *memory, const Tensor *a, const Tensor *b, Chain *finish, const Tensor *y);
void kernel_conv(Memory *memory, const Tensor *x, const Tensor *w, const Sliding *sliding, int64_t groups,
                 Chain *finish, const Tensor *y);
void kernel_conv_transposed(Memory *memory, const Tensor *x, const Tensor *w, const Sliding *sliding, int64_t groups,
                            const Tensor *y);
void kernel_pool(Memory *memory, const Tensor *x, const Sliding *sliding, Reduction kind, const Tensor *y);

// ---- precision.c: float32 values, rounded as a GPU may hold them ----

Tensor round_to_storage(Memory *memory, const Tensor *x, DType storage);
Tensor round_to_arithmetic(Memory *memory, const Tensor *x, Arithmetic arithmetic);

// ---- composites.c ----

void kernel_softmax(Memory *memory, const Tensor *x, int axis, const Tensor *y);
void kernel_attention(Memory *memory, const Node *node, const Tensor *inputs, int64_t causal_offset,
                      int64_t window_offset, Arithmetic arithmetic, const Tensor *y);
void kernel_quantize(Memory *memory, const Node *node, const Tensor *inputs, const Tensor *y);
void kernel_dequantize(Memory *memory, const Node *node, const Tensor *inputs, const Tensor *y);

// ---- decoding.c ----

// `y` may be the cache itself, unless the node clears.
void kernel_append(const Tensor *inputs, AppendAttributes append, const Tensor *y);
void kernel_routed(Memory *memory, const Tensor *inputs, Arithmetic arithmetic, const Tensor *y);
