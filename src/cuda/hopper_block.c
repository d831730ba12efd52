// The tactic that puts a narrow convolution in front of a chain, as in the first stage of a ResNet: see
// kernels/hopper_chain.cuh. The chain waits for memory, so the convolution's products cost it little.
#include "cuda/hopper_chain.h"

// The group's inputs are the chain's, with the head's first in place of its own, and then the head's others. Its
// outputs are the chain's and then the head's.
typedef struct Bottleneck {
  Group head, chain;
} Bottleneck;

// The head's whole result must be one step of the next product's K, and its own steps as wide.
static bool fits_in_front(const Group *head, const Gemm *next) {
  const Gemm *gemm = head->detail;
  const Value *result = head->outputs.items[0].value;
  return head->outputs.count == 1 && gemm->strips.taps && result->storage == next->format.storage &&
         format_sum_type(gemm->format) == format_sum_type(next->format) &&
         dtype_bytes(gemm->format.storage) == dtype_bytes(next->format.storage) && next->row_bytes >= 64 &&
         gemm->row_bytes == next->row_bytes && next->sum.product_count == 1 && next->sum.products[0].pointwise &&
         next->sum.products[0].node->op == OP_CONV && gemm_padded_columns(gemm) == 64 &&
         gemm->sum.products[0].columns * dtype_bytes(result->storage) == next->row_bytes;
}

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  Bottleneck block = {.chain = {.tactic = &hopper_chain_tactic, .anchor = anchor}};
  if (!hopper_chain_tactic.claim(backend, anchor, owners, &block.chain)) return false;
  Group parts[2];
  hopper_chain_tactic.divide(backend, &block.chain, parts);
  Value *between = block.chain.inputs.items[0].value;
  if (between->use_count != 1 ||
      !chain_claim_part(backend, chain_product_behind(between, owners), owners, &block.chain, &block.head) ||
      block.head.outputs.items[0].value != between || !fits_in_front(&block.head, parts[0].detail))
    return false;

  vec_each (node, &block.head.nodes) group_add_node(backend, group, *node);
  vec_each (node, &block.chain.nodes) group_add_node(backend, group, *node);
  vec_push(backend->arena, &group->inputs, block.head.inputs.items[0]);
  for (int i = 1; i < block.chain.inputs.count; ++i)
    vec_push(backend->arena, &group->inputs, block.chain.inputs.items[i]);
  for (int i = 1; i < block.head.inputs.count; ++i)
    vec_push(backend->arena, &group->inputs, block.head.inputs.items[i]);
  vec_each (output, &block.chain.outputs) vec_push(backend->arena, &group->outputs, *output);
  vec_push(backend->arena, &group->outputs, block.chain.inputs.items[0]);
  group->outputs.items[block.chain.outputs.count].internal = true;
  group->first_overwritable = block.chain.first_overwritable;
  group->end_overwritable = block.chain.end_overwritable;
  group->detail = arena_copy(backend->arena, &block, sizeof block);
  return true;
}

static void divide(Backend *backend, const Group *group, Group parts[2]) {
  const Bottleneck *block = group->detail;
  Operand between = group->outputs.items[block->chain.outputs.count];
  between.internal = false;
  parts[0] = block->head;
  parts[0].inputs.items = operands_with_first(
      backend, group->inputs.items[0], group->inputs.items + block->chain.inputs.count, block->head.inputs.count);
  parts[0].outputs.items = operands_with_first(backend, between, NULL, 1);
  parts[1] = block->chain;
  parts[1].inputs.items = operands_with_first(backend, between, group->inputs.items + 1, block->chain.inputs.count);
  parts[1].outputs.items = group->outputs.items;
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  Group parts[2];
  divide(backend, group, parts);
  chain_configure(backend, (Chained){group, &parts[1], &parts[0]}, shapes, candidates);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  Group parts[2];
  divide(backend, group, parts);
  parts[0].outputs.items[0].internal = true;
  chain_emit(backend, block, (Chained){group, &parts[1], &parts[0]}, configuration);
}

const Tactic hopper_block_tactic = {.name = "hopper_block",
                                    .tier = TIER_HOPPER,
                                    .claim = claim,
                                    .configure = configure,
                                    .emit = emit,
                                    .divide = divide};
