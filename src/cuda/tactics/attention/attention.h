// What the two tactics for attention share, as their kernels share cuda/tactics/attention/attention.cuh.
#pragma once

#include "cuda/codegen/epilogue.h"
#include "cuda/codegen/wgmma.h"

enum { QUERY, KEY, VALUE, MASK };

// True for a float32 attention whose heads have a constant size of at most `widest_head`.
bool attention_fits(const Node *node, int widest_head);

// The group's inputs are the node's, in order, and its detail is its Epilogue.
void attention_claim(Backend *backend, Node *anchor, Group *const *owners, Group *group);

// The registers that hold a thread's part of the mask.
int attention_mask_registers(const Group *group, int keys);

// Adds all that attention.cuh needs but QUERIES, KEYS and SUMS.
void attention_write(KernelWriter *k, const Group *group);
