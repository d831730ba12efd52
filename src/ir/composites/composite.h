// The one decomposition of each composite. It defines what the composite means.
#pragma once

#include "ir/graph.h"

// Builds the node's result from primitives at g's cursor, out of `inputs`, which have the types and shapes of the
// node's own.
Value *composite_decompose(Graph *g, const Node *node, Value *const *inputs);

// Replaces the node with primitives alone, which keep its arithmetic, and its result's name and storage type.
void composite_expand(Node *node);
