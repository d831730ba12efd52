// Sees convolutions and matmuls as the products that portable_gemm.cuh computes.
#include "cuda/tactics/matmul/portable/portable_gemm.h"

enum { LEAST_GROUP_COLUMNS = 16, MOST_MERGED = 32, MOST_PHASES = 1024, LONGEST_K = 1 << 28 };

// A group's channels must start on a chunk, and a narrow group would leave most of a tile idle. Returns 0 if it takes
// too many.
static int64_t groups_to_merge(const PortableGemm *gemm) {
  const Product *f = &gemm->product;
  int64_t best = 0;
  for (int64_t merged = 1; merged <= min_i64(f->groups, MOST_MERGED); ++merged) {
    if (f->groups % merged || (merged < f->groups && merged * f->channels % tiled_per_chunk(gemm))) continue;
    best = merged;
    if (merged * f->columns >= LEAST_GROUP_COLUMNS) break;
  }
  return best;
}

static bool describe_conv(PortableGemm *gemm) {
  if (!(gemm->merged = groups_to_merge(gemm))) return false;
  const ConvAttributes *conv = &gemm->node->as.conv;
  const Shape *result = &gemm->node->outputs[0]->shape;
  gemm->spatial = gemm->product.pointwise ? 0 : conv->window.rank;
  gemm->groups = gemm->product.groups / gemm->merged;
  gemm->channels = size_of(gemm->merged * gemm->product.channels);
  gemm->columns = size_of(gemm->merged * gemm->product.columns);
  gemm->rows = result->dims[0];
  for (int axis = 0; axis < conv->window.rank; ++axis) {
    const int64_t phases = conv->transposed ? conv->window.stride[axis] : 1;
    gemm->slots *= conv_tap_slots(conv, axis);
    gemm->parts = size_times(gemm->parts, phases);
    gemm->rows = size_mul(gemm->rows, size_ceil_div(result->dims[2 + axis], size_of(phases)));
    if (gemm->parts.constant > MOST_PHASES) return false;
  }
  return true;
}

static bool describe_matmul(const Backend *backend, PortableGemm *gemm) {
  const Shape *a = &gemm->node->inputs[0]->shape, *result = &gemm->node->outputs[0]->shape;
  const int last = a->rank - 1;
  gemm->channels = a->dims[last];
  gemm->columns = result->dims[last];
  gemm->batched = !gemm->product.weight.value;
  if (!gemm->batched) {
    gemm->rows = shape_product(a, 0, last);
    return true;
  }
  gemm->b_transposed = !matrix_has_rows_innermost(backend, gemm->node->inputs[1]);
  gemm->parts = shape_product(a, 0, last - 1);
  gemm->rows = a->dims[last - 1];
  // Tiny matrices, and a vector times another, would fill too little of any tile.
  return size_upper_bound(size_mul(gemm->rows, gemm->columns)) >= 64 && size_upper_bound(gemm->channels) >= 4;
}

static int column_axis_of(const Node *node) { return node->op == OP_CONV ? 1 : node->outputs[0]->shape.rank - 1; }

static bool describe(const Backend *backend, Node *node, OperandFormat format, PortableGemm *gemm) {
  *gemm = (PortableGemm){.node = node, .format = format, .merged = 1, .groups = 1, .slots = 1, .parts = size_of(1)};
  return product_of(node, &gemm->product) && epilogue_fits(node->outputs[0], column_axis_of(node)) &&
         (node->op == OP_CONV ? describe_conv(gemm) : describe_matmul(backend, gemm)) &&
         !(gemm->batched && format_is_8_bit(format)) &&
         size_may_be_at_most(tiled_chunks(gemm), LONGEST_K / tiled_per_chunk(gemm));
}

// ---- Sums of two products ----

static bool is_shortcut(const Product *p) {
  for (int axis = 0; p->node->op == OP_CONV && axis < p->node->as.conv.window.rank; ++axis)
    if (conv_may_leave_input(p->node, axis)) return false;
  return p->tap_count == 1;
}

static bool fills_whole_steps(const Product *p) {
  return p->channels % (WIDEST_STEP_BYTES / 2) == 0 && p->channels * p->tap_count <= LONGEST_K;
}

static bool can_join(const Product *first, const Product *second) {
  return first->node->arithmetic < ARITHMETIC_I8 && fills_whole_steps(first) && fills_whole_steps(second) &&
         (is_shortcut(first) || is_shortcut(second));
}

static void claim_sum(Backend *backend, Group *const *owners, Group *group, PortableGemm *gemm) {
  const LinearSum sum =
      linear_sum_claim(backend, group, owners, &gemm->product, product_is_plain(&gemm->product) ? can_join : NULL);
  const Product *first = sum.products, *second = first + 1;
  // Of two that could be the shortcut, the one with a stride is, which spares the kernel a window.
  const bool joined = sum.product_count > 1,
             swapped = joined && (!is_shortcut(second) || (is_shortcut(first) && second->pointwise > first->pointwise));
  if (swapped) ensure(describe(backend, sum.products[1].node, gemm->format, gemm));
  gemm->sum = sum;
  if (joined) gemm->shortcut = &gemm->sum.products[!swapped];
}

// ---- Claiming ----

static void claim_inputs(Backend *backend, Group *group, const PortableGemm *gemm) {
  const int column_axis = column_axis_of(gemm->node);
  const Demand rows = {
      .type = gemm->format.storage, .vector_rows = true, .inner_axis = column_axis, .may_repeat = true};
  Operand a = {.value = product_claim_input(backend, group, gemm->node, gemm->format), .demand = rows};
  if (!gemm->batched && !gemm->spatial) a.demand.merged_axes = ((1u << a.value->shape.rank) - 1) & ~(1u << column_axis);
  vec_push(backend->arena, &group->inputs, a);
  if (!gemm->batched && !gemm->shortcut) return;
  Operand other = {.value = gemm->batched ? gemm->node->inputs[1] : gemm->shortcut->node->inputs[0], .demand = rows};
  other.demand.inner_axis -= gemm->batched && !gemm->b_transposed;
  vec_push(backend->arena, &group->inputs, other);
}

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group, OperandFormat format) {
  PortableGemm found;
  if (!describe(backend, anchor, format, &found)) return false;
  PortableGemm *gemm = group->detail = arena_copy(backend->arena, &found, sizeof found);
  if (size_is_constant(gemm->columns)) {
    claim_sum(backend, owners, group, gemm);
  } else {
    gemm->sum.root = anchor->outputs[0];
    group_add_node(backend, group, anchor);
  }
  group_checks_at_most(backend, group, tiled_chunks(gemm), LONGEST_K / tiled_per_chunk(gemm));
  gemm->arena = backend->arena;
  claim_inputs(backend, group, gemm);
  epilogue_claim(backend, group, owners, gemm->sum.root, column_axis_of(anchor), &gemm->epilogue);
  group->writes_copies = true;
  group->first_overwritable = gemm->epilogue.first_input;
  group->end_overwritable = group->inputs.count;
  return true;
}

bool tiled_claim_with_mma(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  if (anchor->op != OP_CONV && anchor->op != OP_MATMUL) return false;
  const OperandFormat format = product_format(anchor);
  return target_multiplies(&backend->target, format.storage) && claim(backend, anchor, owners, group, format);
}

bool tiled_claim_exactly(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  return (anchor->op == OP_CONV || anchor->op == OP_MATMUL) &&
         claim(backend, anchor, owners, group, (OperandFormat){.storage = DTYPE_F32});
}
