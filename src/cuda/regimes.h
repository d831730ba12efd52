// Regimes. A language model's step has a few rows, and its prompt has hundreds. The kernels that suit the two differ in
// what they fuse, so such a graph is lowered once for each regime, and the plan branches on the size. Weights are
// shared.
#pragma once

#include "cuda/backend.h"

// The most rows, or queries, that count as few.
enum { FEW = 16 };

// True if some attention, in any body, reads keys that are joined to a cache which comes in as an input.
bool graph_decodes(const Graph *graph);

typedef struct Regime {
  Size condition; // under which it applies, unless an earlier one does
  Size few;       // is then at most FEW
} Regime;

typedef struct Regimes {
  Regime list[2];
  int count;
} Regimes;

// The regimes of a graph besides the general one. A graph that is lowered within a regime has none.
Regimes graph_regimes(const Backend *backend, const Graph *graph);

// True if the size is at most FEW wherever the steps that are being lowered run.
bool backend_is_few(const Backend *backend, Size size);

// True for a float32 OP_MATMUL with one constant matrix, or an OP_ROUTED with constant experts, that is not empty.
bool product_has_matrix(const Node *node);
// True for such a product of float rows whose weights are quantised.
bool product_is_quantised(const Node *node);
// The rows that share the product's weights: for experts, the tokens.
Size product_rows(const Node *node);
// True for such a product that is bound by reading its weights when it has few rows.
bool product_streams_weights(const Backend *backend, const Node *node);
