// What the two tactics for kernels/hopper_chain.cuh share.
#pragma once

#include "cuda/hopper_gemm.h"

extern const Tactic hopper_chain_tactic;

// Claims a group of the Hopper GEMM, without slabs, as if `taken` already had its nodes. `taken` may be NULL.
bool chain_claim_part(Backend *backend, Node *anchor, Group *const *owners, Group *taken, Group *part);
// The latest product that reaches the value through maps alone, or NULL.
Node *chain_product_behind(Value *value, Group *const *owners);

// `chain` is a group of hopper_chain_tactic, and `whole` that or the one which adds `head` in front; else `head` is
// NULL.
typedef struct Chained {
  const Group *whole, *chain, *head;
} Chained;

void chain_configure(Backend *backend, Chained layers, Bindings *shapes, Candidates *candidates);
void chain_emit(Backend *backend, Block *block, Chained layers, const Configuration *configuration);
