// The inputs of OP_ATTENTION, most of which are optional.
#pragma once

#include "ir/graph.h"

// In the order in which a node has them.
typedef enum AttentionInput {
  ATTENTION_QUERIES, // [B, H, L, D]
  ATTENTION_KEYS,    // [B, G, S, D]
  ATTENTION_VALUES,  // [B, G, S, E]
  ATTENTION_MASK,    // [B, H, L, S], added to the scaled products
  // bool [B, H, L, S], with a mask. Where it is false the score is the mask alone, whatever the product: this is how a
  // Where differs from an addition.
  ATTENTION_KEPT,
  // int32 [B], clamped to 0..S. A batch entry has only that many keys and values, and what lies past them is not used.
  // The causal and window offsets are less by the number of keys that are left out.
  ATTENTION_LENGTHS,
  ATTENTION_SINKS, // [H]: one more score for each query of a head, which takes its share of the weights and has no
                   // value
  // uint8 [B, H, ceil(L / BLOCK_QUERIES), ceil(S / BLOCK_KEYS)]: what is known of each block of the mask, as
  // BlockFacts. It saves work and changes no result, so it may be ignored.
  ATTENTION_BLOCKS,
  ATTENTION_INPUTS
} AttentionInput;

enum { BLOCK_QUERIES = 64, BLOCK_KEYS = 16 };
// Nearly all the blocks of plain padding are hidden or clear, so their table pays from this many keys on.
enum { FEWEST_PADDED_KEYS = 256 };

typedef enum BlockFact {
  BLOCK_HIDDEN = 1, // every key gets a weight of 0
  BLOCK_CLEAR = 2,  // the mask is 0 and every product is kept
} BlockFact;

// A node's inputs by name; NULL for those that it lacks.
typedef struct AttentionOperands {
  Value *q, *k, *v, *mask, *kept, *lengths, *sinks, *blocks;
} AttentionOperands;

// The place among the node's inputs, or -1.
int attention_input_index(const Node *node, AttentionInput which);
Value *attention_input(const Node *node, AttentionInput which);
// Sorts a list of values that stand for the node's inputs.
AttentionOperands attention_operands(const Node *node, Value *const *inputs);

// Makes a node as ir/ops.h does, and sets `extras` itself. The mask, `kept` and `blocks` broadcast.
Value *op_attention_of(Graph *g, const AttentionOperands *operands, AttentionAttributes attention);

bool attention_is_well_formed(const Node *node);

// The decomposition that says what the node means.
Value *attention_decompose(Graph *g, const Node *node, Value *const *inputs);

// True if a value within the node's mask is better computed where the scores are than stored: it has an element for
// each query and key, and is cheap or differs between heads.
bool attention_recomputes(const Node *node, const Value *value);

// Which keys each query sees by position alone, as a bool that broadcasts to [B, H, L, S]; NULL for all.
Value *attention_seen_keys(Graph *g, const AttentionOperands *operands, const AttentionAttributes *as);
