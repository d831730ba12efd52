// What the passes share. Each pass rewrites one graph; passes.c takes it through the bodies.
#pragma once

#include "eval/weight.h"
#include "ir/ops.h"
#include "passes/passes.h"

typedef struct Pass {
  Module *module;
  const PassOptions *options;
  Arena *scratch;      // lasts until the pass has seen every graph
  const Table *survey; // see passes/precision/source_facts.h
  Vec(Node *) stack;
} Pass;

void share_common_nodes(Pass *pass, Graph *graph);
void simplify(Pass *pass, Graph *graph);
void fold_constants(Pass *pass, Graph *graph);
void delay_broadcasts(Pass *pass, Graph *graph);
void simplify_indices(Pass *pass, Graph *graph);
void spell_out_powers(Pass *pass, Graph *graph);
void join_reads(Pass *pass, Graph *graph);
void recover_gelu(Pass *pass, Graph *graph);
void recover_softmax(Pass *pass, Graph *graph);
void recover_attention(Pass *pass, Graph *graph);
void simplify_masks(Pass *pass, Graph *graph);
void multiply_before_lookups(Pass *pass, Graph *graph);
void shrink_diagonals(Pass *pass, Graph *graph);
void summarise_masks(Pass *pass, Graph *graph);
void copy_masks(Pass *pass, Graph *graph);
void crop_products(Pass *pass, Graph *graph);
void select_before_products(Pass *pass, Graph *graph);
void merge_matmuls(Pass *pass, Graph *graph);
void multiply_by_reciprocals(Pass *pass, Graph *graph);
void absorb_padding(Pass *pass, Graph *graph);
void multiply_patches(Pass *pass, Graph *graph);
void rejoin_slices(Pass *pass, Graph *graph);
void view_pictures_first(Pass *pass, Graph *graph);
void fold_upsampling(Pass *pass, Graph *graph);
void split_batches(Pass *pass, Graph *graph);
void split_gated_halves(Pass *pass, Graph *graph);
void fold_concats(Pass *pass, Graph *graph);
void fold_norms(Pass *pass, Graph *graph);
void ungroup_norms(Pass *pass, Graph *graph);
void pool_before_products(Pass *pass, Graph *graph);
void merge_parallel_convolutions(Pass *pass, Graph *graph);
void merge_siblings(Pass *pass, Graph *graph);
void pad_groups(Pass *pass, Graph *graph);
void hoist_epilogues(Pass *pass, Graph *graph);
void fold_scales(Pass *pass, Graph *graph);
void order_epilogues(Pass *pass, Graph *graph);
void choose_precision(Pass *pass, Graph *graph);
void round_first_filters(Pass *pass, Graph *graph);
void pair_pixels(Pass *pass, Graph *graph);
void multiply_codes(Pass *pass, Graph *graph);
void shape_requantising(Pass *pass, Graph *graph);

// ---- Rewriting (rewrite.c) ----

// Moves the uses of the node's one output to `with`, then removes the node and whatever only it needed: nothing that
// comes after it. The node that computes `with` inherits the origins of the computations that went.
void replace_node(Pass *pass, Node *node, Value *with);

// Replaces a view of a view with one view, and a view that moves nothing with its source.
void merge_view(Pass *pass, Node *view);

// x with extent 1 on these axes (a bit each).
Value *first_along(Graph *g, Value *x, unsigned axes);

// ---- Matching (match.c) ----

static inline bool is_product(const Node *node) { return node->op == OP_MATMUL || node->op == OP_CONV; }
static inline bool node_is_8_bit(const Node *node) { return node->arithmetic >= ARITHMETIC_I8; }
static inline bool is_map(const Value *value, ScalarOp op) { return node_is_map(value->node, op); }
static inline Value *operand(const Value *value, int index) { return value->node->inputs[index]; }

// True for a convolution whose result at each pixel depends on that pixel alone.
bool conv_is_pointwise(const Node *conv);

// The axes (a bit each) along which a view repeats itself, leaving out those of extent 1.
unsigned repeated_axes(Value *value);

// True if the value repeats one constant number.
bool uniform_number(Value *value, double *number);

// If the value is `op` of something and a constant number, in either order for ADD and MUL, returns that something.
Value *match_with_number(Value *value, ScalarOp op, double *number);

// If the value is something times or divided by a constant number, returns that something.
Value *match_scaling(Value *value, double *factor);

// The elements, `*step` apart, of a float32 constant that varies along one axis alone; or NULL.
const float *match_per_channel(Value *value, int axis, int64_t *step);

// True for a weight that can be replaced without keeping two copies of something large.
bool is_private_weight(Value *value);
