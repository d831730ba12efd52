// What the tactics for attention share, as their kernels share attention.cuh.
#pragma once

#include "cuda/codegen/epilogue.h"
#include "cuda/codegen/wgmma.h"
#include "cuda/tactics/attention/attention_parameters.cuh"
#include "ir/composites/attention.h"

// A group's detail. Its inputs are the queries, the keys and the values, and then these.
typedef struct Attention {
  int lengths, sinks, blocks; // places among the inputs, or 0
  int first_leaf, end_leaf;   // the range of inputs that the mask is computed from
  Epilogue epilogue;
} Attention;

// True for a float32 attention whose heads have a constant size.
bool attention_fits(const Node *node);

// `storage` is the type in which the kernel reads the queries, the keys and the values.
void attention_claim(Backend *backend, Node *anchor, Group *const *owners, Group *group, DType storage);

int64_t attention_most_keys(const Group *group);

// For a kernel that takes `keys` at a time, and shares the result's columns between `slices` thread blocks.
AttentionParameters attention_parameters(const Group *group, int keys, int slices);

// The thread blocks, or the turns of persistent ones, that it takes with that many queries in each.
Size attention_tiles(const Group *group, const AttentionParameters *a, int queries);

// The layer at some shapes, for the cost models.
typedef struct AttentionExtents {
  int64_t heads, queries, keys; // the heads are those of the whole batch
  int64_t causal_offset, window_offset;
} AttentionExtents;

AttentionExtents attention_extents(Backend *backend, const Group *group, Bindings *shapes);

// The mean number of blocks of keys that a tile of queries takes.
double attention_steps(const AttentionExtents *extents, const AttentionParameters *a, int queries);

// Adds an int to the arguments, or a constant in its place.
void attention_count(KernelWriter *k, const char *name, Size size);

// Defines all that attention.cuh needs.
void attention_write(KernelWriter *k, const Group *group, const AttentionParameters *a);
// With the epilogue in a namespace, for a kernel that has another.
void attention_write_in(KernelWriter *k, const char *space, const Group *group, const AttentionParameters *a);
