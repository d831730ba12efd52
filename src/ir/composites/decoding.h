// The composites that language models add: OP_APPEND and OP_ROUTED. They are made as ir/ops.h makes any node.
#pragma once

#include "ir/graph.h"

enum { APPEND_CACHE, APPEND_ROWS, APPEND_STARTS };

// `extent` is the result's along the axis. The starts have one element for each position of axis 0, or one for all.
Value *op_append(Graph *g, Value *cache, Value *rows, Value *starts, Size extent, AppendAttributes append);

enum { ROUTED_ROWS, ROUTED_WEIGHTS, ROUTED_EXPERTS };

// The rows broadcast to the shape of `experts`, with their last axis after it.
Value *op_routed(Graph *g, Value *rows, Value *weights, Value *experts);

// For a node of either op.
bool decoding_is_well_formed(const Node *node);
Value *decoding_decompose(Graph *g, const Node *node, Value *const *inputs);
