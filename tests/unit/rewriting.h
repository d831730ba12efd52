// For tests of the passes: builds a graph, rewrites it, and checks that it still computes the same.
#pragma once

#include <math.h>

#include "ir/ops.h"
#include "passes/passes.h"
#include "unit.h"

// Adds the inputs and the nodes of one variant of a graph, and returns its output.
typedef Value *(*BuildGraph)(Graph *g, int variant);

#define DIMS(...) shape_of_ints(COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})
#define GPU(which) ((PassOptions){.for_gpu = true, .precision = (which)})

// Float32 inputs get seeded numbers, and bool inputs a mask whose last row hides everything. An input of 8 float32
// elements in one axis gets the awkward ones: NaN, both infinities, both zeros.
Value *input_of(Graph *g, DType type, Shape shape);
Value *weights_of(Graph *g, Shape shape);
Value *reshaped(Graph *g, Value *x, Shape shape);
// With stride 1 and no padding.
Value *convolved(Graph *g, Value *x, Value *w);
// A size from 1 to 64, which is 5 when the graph runs.
Size varying_size(Graph *g);
// Gives the nodes that follow this source name.
void name_next(Graph *g, const char *name);

Module *built(Arena *arena, BuildGraph build, int variant);
// Asserts that the result is the original's to within `tolerance` times its largest magnitude, with every pass on and
// with each one off in turn. A tolerance of 0 also compares the signs of zeros. Returns it with every pass on.
Module *rewritten(Arena *arena, BuildGraph build, int variant, PassOptions options, double tolerance);

int count_ops(const Module *module, Op op);
int count_maps(const Module *module, ScalarOp op);
// Fails the test if there is none.
Node *find_op(const Module *module, Op op, int index);
Value *result_of(const Module *module);
bool has_source(const Node *node, const char *name);
