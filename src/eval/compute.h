// Computes single nodes: evaluates their sizes, and calls the kernels.
#pragma once

#include "eval/chain.h"
#include "ir/graph.h"

typedef struct Machine {
  Memory *memory;
  Bindings *bindings;
  bool simulate_precision;
} Machine;

// The value's type and present extents, without data.
Tensor shape_now(const Machine *machine, const Value *value);

// For any node with one output, other than OP_INPUT, OP_IF and OP_LOOP. The result is held, or shares an input's
// storage. An input that tensor_is_spare() may be overwritten.
Tensor compute_node(const Machine *machine, const Node *node, const Tensor *inputs);

// Whether the node's results can go through a chain of maps as they are made.
bool node_feeds_chain(const Node *node);

// Computes `result`, the end of a chain. `head` is a node that feeds the chain, or NULL if it starts with tensors.
Tensor compute_chain(const Machine *machine, const Node *head, const Tensor *head_inputs, Chain *chain,
                     const Value *result);

// The outputs of an OP_PLUGIN, which are held. (plugin.c)
Tensor *compute_plugin(const Machine *machine, const Node *node, Tensor *inputs);

// False if the inputs cause the node's fault. (faults.c)
bool operands_are_valid(const Node *node, const Tensor *inputs);

// Of a float32 tensor, without its NaNs. (magnitude.c)
float largest_magnitude(Memory *memory, const Tensor *x);
