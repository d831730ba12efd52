// Sees convolutions and matmuls as the products that hopper_gemm.cuh computes.
#include "cuda/tactics/matmul/hopper_gemm.h"

// ---- Geometry ----

GemmAxis gemm_axis(const Product *p, int axis) {
  const ProductAxis *a = &p->axes[axis];
  return (GemmAxis){(int)a->taps, (int)a->stride, (int)a->dilation, (int)a->before.constant};
}

Size gemm_windows(const Product *p, int axis) {
  const Size extent = spatial_extent(&p->node->outputs[0]->shape, axis);
  return p->transposed ? size_ceil_div(extent, size_of(p->axes[axis].stride)) : extent;
}

Size gemm_upper_corner(const Product *p, int axis) {
  const Size reach = size_times(gemm_windows(p, axis), p->transposed ? 1 : p->axes[axis].stride);
  return size_sub(size_plus(reach, axis_corner(gemm_axis(p, axis), p->transposed)),
                  spatial_extent(&p->node->inputs[0]->shape, axis));
}

Size gemm_places(const Gemm *gemm, bool strips) {
  const Product *p = gemm->sum.products;
  const Shape *result = &gemm->sum.root->shape;
  if (gemm->batched) return result->dims[result->rank - 2];
  if (!p->spatial) return shape_product(result, 0, result->rank - 1);
  const Size lines = size_mul(result->dims[0], size_mul(gemm_windows(p, AXIS_Z), gemm_windows(p, AXIS_Y)));
  return size_mul(lines, size_plus(gemm_windows(p, AXIS_X), strips ? gemm->strips.gap : 0));
}

Size gemm_parts(const Gemm *gemm) {
  const Product *p = gemm->sum.products;
  const Shape *result = &gemm->sum.root->shape;
  if (gemm->batched) return shape_product(result, 0, result->rank - 2);
  return size_of(p->transposed ? p->axes[AXIS_Z].stride * p->axes[AXIS_Y].stride * p->axes[AXIS_X].stride : 1);
}

bool gemm_is_uneven(const Gemm *gemm) {
  const Product *p = gemm->sum.products;
  for (int axis = AXIS_Z; p->transposed && axis <= AXIS_X; ++axis)
    if (p->axes[axis].taps % p->axes[axis].stride) return true;
  return false;
}

int gemm_inner_batch_axis(const Gemm *gemm) {
  const Shape *result = &gemm->sum.root->shape;
  int axis = result->rank - 3;
  while (axis >= 0 && size_is(result->dims[axis], 1)) --axis;
  return axis;
}

// An im2col tensor map keeps each corner, and an instruction each offset, in 8 bits for two axes and in 5 for three.
static int64_t corner_limit(const Product *p) { return p->spatial == 3 ? 16 : 128; }

enum { LONGEST_STRIDE = 8, LONGEST_TRANSPOSED_STRIDE = 16 };

static bool windows_suit_tma(const Product *p, int axis) {
  const ProductAxis *a = &p->axes[axis];
  const Size input = spatial_extent(&p->node->inputs[0]->shape, axis);
  const int64_t limit = corner_limit(p);
  if (!size_is_constant(a->before) || a->stride > (p->transposed ? LONGEST_TRANSPOSED_STRIDE : LONGEST_STRIDE))
    return false;
  // Every phase must meet a tap.
  if (p->transposed && (a->dilation > 1 || a->taps < a->stride || a->before.constant < 0)) return false;
  const int64_t reach = p->transposed ? ceil_div(a->taps, a->stride) : (a->taps - 1) * a->dilation;
  const int64_t lower = axis_corner(gemm_axis(p, axis), p->transposed);
  const Size upper = gemm_upper_corner(p, axis);
  // A tensor map cannot be empty, and with this much padding an empty input still has results.
  const bool pads_widely = !p->transposed && 2 * a->before.constant > reach;
  return reach < 2 * limit && lower >= -limit && lower < limit && size_upper_bound(upper) >= -limit &&
         size_lower_bound(upper) < limit && (size_lower_bound(input) >= 1 || !pads_widely);
}

// Elements of an operand, and places of a tile's rows.
static const int64_t LARGEST_OPERAND = (1ll << 38) - 1, MOST_PLACES = INT32_MAX / 2;

static bool require_for_tma(Backend *backend, Group *group, const Product *p) {
  const Shape *input = &p->node->inputs[0]->shape;
  group_checks_at_most(backend, group, shape_count(input), LARGEST_OPERAND);
  for (int axis = AXIS_Z; axis <= AXIS_X && !p->pointwise; ++axis) {
    const Size upper = gemm_upper_corner(p, axis);
    if (!group_requires(backend, group, size_of(-corner_limit(p)), upper) ||
        !group_requires(backend, group, upper, size_of(corner_limit(p) - 1)) ||
        !group_requires(backend, group, size_of(1), spatial_extent(input, axis)))
      return false;
  }
  return true;
}

static bool tma_can_fetch(const Product *p) {
  if (p->spatial > 3 || !size_may_be_at_most(shape_count(&p->node->inputs[0]->shape), LARGEST_OPERAND) ||
      p->channels * p->tap_count > 1 << 28)
    return false;
  for (int axis = AXIS_Z; axis <= AXIS_X && !p->pointwise; ++axis)
    if (!windows_suit_tma(p, axis)) return false;
  return true;
}

// A window that hangs over the end of a line reads the padding in front of the next, as far as there is any.
static Strips find_strips(const Gemm *gemm) {
  enum { MOST_TAPS = 7, LONGEST_REACH = 48 };
  const Product *p = gemm->sum.products;
  const ProductAxis *x = &p->axes[AXIS_X];
  const int64_t taps = p->transposed ? x->taps / x->stride : x->taps, reach = (taps - 1) * x->dilation;
  if (gemm->sum.product_count > 1 || taps == 1 || taps > MOST_TAPS || reach > LONGEST_REACH ||
      (p->transposed ? x->taps % x->stride : x->stride > 1) || !size_is_constant(gemm_upper_corner(p, AXIS_X)))
    return (Strips){0};
  const int64_t upper = gemm_upper_corner(p, AXIS_X).constant;
  const int64_t shared = p->transposed ? 0 : min_i64(max_i64(min_i64(x->before.constant, upper + reach), 0), reach);
  Gemm with_strips = *gemm;
  with_strips.strips = (Strips){(int)taps, (int)reach, (int)(reach - shared)};
  const bool fits = upper + with_strips.strips.gap < corner_limit(p) &&
                    size_may_be_at_most(gemm_places(&with_strips, true), MOST_PLACES);
  return fits ? with_strips.strips : (Strips){0};
}

bool gemm_pair_lines(Gemm *gemm, bool lines, bool planes) {
  for (Product *p = gemm->sum.products; p < gemm->sum.products + gemm->sum.product_count; ++p)
    for (int axis = planes ? AXIS_Z : AXIS_Y; axis <= (lines ? AXIS_Y : AXIS_Z); ++axis) {
      const ProductAxis *a = &p->axes[axis];
      if (2 * a->stride > LONGEST_STRIDE || (a->taps - 1) * a->dilation + a->stride >= 2 * corner_limit(p))
        return false;
      p->pointwise = false;
    }
  gemm->additions.pool_y = lines, gemm->additions.pool_z = planes;
  gemm->strips.gap += gemm->strips.gap % 2;
  const Product *first = gemm->sum.products;
  if (gemm->strips.taps && gemm_upper_corner(first, AXIS_X).constant + gemm->strips.gap >= corner_limit(first))
    gemm->strips = (Strips){0};
  return true;
}

// Puts as many groups in a slab as fit a narrow tile. False if they are too small, too large or misaligned.
static bool cut_into_slabs(const Product *p, Slabs *slabs) {
  enum { FEWEST_CHANNELS = 8, NARROW_TILE = 64, WIDEST_SLAB = 128, VECTOR = 8 };
  if (p->channels < FEWEST_CHANNELS || p->columns > WIDEST_SLAB || p->node->arithmetic >= ARITHMETIC_I8) return false;
  for (int64_t count = max_i64(NARROW_TILE / p->columns, 1); count; --count) {
    if (p->groups % count || count * p->columns % VECTOR || count * p->channels % VECTOR) continue;
    *slabs = (Slabs){count, count * p->channels, count * p->columns, round_up(count * p->columns, 32)};
    return true;
  }
  return false;
}

// ---- Steps of K ----

enum { LONGEST_K = 1 << 28 };

static int64_t channel_bytes(const Gemm *gemm, const Product *p) {
  const Size channels = gemm->slabs.groups ? size_of(gemm->slabs.channels)
                        : gemm->batched    ? p->node->inputs[0]->shape.dims[p->column_axis]
                                           : size_of(p->channels);
  return min_i64(size_upper_bound(channels), LONGEST_K) * dtype_bytes(gemm->format.storage);
}

// Wide steps are the most efficient, but multiply more padding.
static void choose_steps(Gemm *gemm) {
  enum { STEP_OVERHEAD_BYTES = 40 }; // a step's fixed cost, as a length of K
  const Product *products = gemm->sum.products;
  int64_t least = INT64_MAX;
  for (int bytes = 128; bytes >= (gemm->b_transposed ? 128 : 32); bytes /= 2) {
    int64_t cost = 0;
    for (const Product *p = products; p < products + gemm->sum.product_count; ++p)
      cost += ceil_div(channel_bytes(gemm, p), bytes) * p->tap_count * (bytes + STEP_OVERHEAD_BYTES);
    if (cost < least) least = cost, gemm->step_bytes = bytes;
  }
  for (int i = 0; i < gemm->sum.product_count; ++i) {
    gemm->channel_steps[i] = (int)ceil_div(channel_bytes(gemm, &products[i]), gemm->step_bytes);
    gemm->steps[i] = (int)(gemm->channel_steps[i] * products[i].tap_count);
  }
}

int gemm_promotion(const Gemm *gemm) {
  const bool is_long = gemm->steps[0] + gemm->steps[1] > FP8_LONGEST_PLAIN_SUM / gemm->step_bytes;
  return gemm->format.storage == DTYPE_F8_E4M3FN && is_long ? FP8_PROMOTION_DEPTH / gemm->step_bytes : 0;
}

// A window of few filters is bound by its products, so there a narrower tile is worth narrower stores.
int gemm_width(const Group *group) {
  enum { NARROW_COLUMNS = 48, MANY_TAPS = 9 };
  const Gemm *gemm = group->detail;
  const Product *p = gemm->sum.products;
  const int natural = (int)max_i64(epilogue_natural_width(group), 4);
  if (gemm->batched) return (int)min_i64(natural, 8);
  const bool narrow = p->groups == 1 && p->columns <= NARROW_COLUMNS && round_up(p->columns, 16) % 32 &&
                      p->tap_count >= MANY_TAPS * gemm_parts(gemm).constant;
  return narrow && natural == 8 ? 4 : natural;
}

// ---- Two activations ----

// TMA can repeat a matrix along a batch axis, but not a row.
static bool repeats_within_matrix(Value *operand) {
  Strided walk;
  value_view_source(operand, &walk);
  for (int axis = operand->shape.rank - 2; axis < operand->shape.rank; ++axis)
    if (!size_is(operand->shape.dims[axis], 1) && size_is(walk.strides[axis], 0)) return true;
  return false;
}

static bool describe_batch(const Backend *backend, Gemm *gemm) {
  enum { FEWEST_ROWS = 48, FEWEST_COLUMNS = 32, SHALLOWEST = 16 }; // or mma.sync wastes less
  const Node *node = gemm->sum.products[0].node;
  const Shape *a = &node->inputs[0]->shape, *b = &node->inputs[1]->shape;
  const Size rows = a->dims[a->rank - 2], depth = a->dims[a->rank - 1], columns = b->dims[b->rank - 1];
  gemm->batched = true;
  gemm->columns = columns;
  gemm->b_transposed = !matrix_has_rows_innermost(backend, node->inputs[1]);
  const int size = dtype_bytes(gemm->format.storage);
  return (size == 2 || (size == 4 && !gemm->b_transposed)) && backend_typical(backend, rows) >= FEWEST_ROWS &&
         backend_typical(backend, columns) >= FEWEST_COLUMNS && backend_typical(backend, depth) >= SHALLOWEST &&
         size_lower_bound(depth) >= 1 && size_may_be_at_most(depth, LONGEST_K) &&
         size_may_be_at_most(shape_count(b), LARGEST_OPERAND) && !repeats_within_matrix(node->inputs[0]) &&
         !repeats_within_matrix(node->inputs[1]);
}

static void claim_matrices(Backend *backend, Group *group, const Gemm *gemm) {
  const int inner = gemm_inner_batch_axis(gemm);
  for (int i = 0; i < 2; ++i) {
    Value *operand = group->anchor->inputs[i];
    Strided walk;
    value_view_source(operand, &walk);
    Demand demand = {.type = gemm->format.storage,
                     .vector_rows = true,
                     .inner_axis = operand->shape.rank - 1 - (i && !gemm->b_transposed),
                     .merged_axes = inner > 0 ? (1u << inner) - 1 : 0};
    for (int axis = 0; axis <= inner; ++axis)
      demand.may_repeat |= !size_is(operand->shape.dims[axis], 1) && size_is(walk.strides[axis], 0);
    vec_push(backend->arena, &group->inputs, (Operand){.value = operand, .demand = demand});
  }
  const Shape *right = &group->anchor->inputs[1]->shape;
  group_checks_at_most(backend, group, right->dims[right->rank - 2], LONGEST_K);
  group_checks_at_most(backend, group, shape_count(right), LARGEST_OPERAND);
  group_add_node(backend, group, group->anchor);
}

// ---- Claiming ----

static bool can_join(const Product *first, const Product *second) {
  return product_format(second->node).storage == product_format(first->node).storage && tma_can_fetch(second);
}

static void claim_sum(Backend *backend, Group *group, Group *const *owners, Gemm *gemm) {
  const Product first = gemm->sum.products[0];
  gemm->sum = linear_sum_claim(backend, group, owners, &first, product_is_plain(&first) ? can_join : NULL);
  for (const Product *p = gemm->sum.products; p < gemm->sum.products + gemm->sum.product_count; ++p) {
    Value *input = product_claim_input(backend, group, p->node, gemm->format);
    const unsigned row_axes = ((1u << input->shape.rank) - 1) & ~(1u << p->column_axis);
    vec_push(backend->arena, &group->inputs,
             (Operand){.value = input,
                       .demand = {gemm->format.storage, true, p->column_axis, p->pointwise ? row_axes : 0, false}});
  }
}

bool gemm_claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  Product p;
  if (!product_of(anchor, &p) || !tma_can_fetch(&p) || !epilogue_fits(anchor->outputs[0], p.column_axis)) return false;
  Gemm found = {.sum = {.root = anchor->outputs[0], .products = {p}, .product_count = 1},
                .format = product_format(anchor),
                .columns = size_of(p.columns)};
  if (!found.format.storage || (!p.weight.value && !describe_batch(backend, &found)) ||
      (p.groups > 1 && !cut_into_slabs(&p, &found.slabs)))
    return false;
  if (p.groups > 1) found.columns = size_of(p.groups / found.slabs.groups * found.slabs.tile_columns);

  Gemm *gemm = group->detail = arena_copy(backend->arena, &found, sizeof found);
  gemm->packed = arena_copy(backend->arena, &(GemmPacked){.arena = backend->arena}, sizeof(GemmPacked));
  if (gemm->batched)
    claim_matrices(backend, group, gemm);
  else
    claim_sum(backend, group, owners, gemm);
  for (int i = 0; i < gemm->sum.product_count; ++i)
    if (!require_for_tma(backend, group, &gemm->sum.products[i])) return false;
  choose_steps(gemm);
  gemm->strips = find_strips(gemm);
  epilogue_claim(backend, group, owners, gemm->sum.root, p.column_axis, &gemm->epilogue);
  group->writes_copies = true;
  if (gemm->strips.taps) group_checks_at_most(backend, group, gemm_places(gemm, true), MOST_PLACES);
  group->first_overwritable = gemm->epilogue.first_input;
  group->end_overwritable = group->inputs.count;
  // Bytes are stored 16 at a time, which need not fit a slab.
  return !gemm->slabs.groups || dtype_bytes(group->outputs.items[0].value->type) > 1;
}
