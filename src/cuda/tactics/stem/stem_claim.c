// Finds a convolution over an image of a few channels, with the maps before it and the pool after it.
#include <stdlib.h>

#include "cuda/tactics/stem/stem.h"

static bool can_fuse_pool(const Node *node) {
  if (node->op != OP_WINDOW || node->as.pool.kind != REDUCE_MAX) return false;
  const Window *w = &node->as.pool.window;
  for (int axis = 0; axis < 2; ++axis)
    if (w->taps[axis] < 2 || w->taps[axis] > 3 || w->stride[axis] != 2 || w->dilation[axis] != 1 ||
        !(size_is(w->before[axis], 0) || size_is(w->before[axis], 1)))
      return false;
  return true;
}

const void *stem_channel_element(Value *value, int64_t channel) {
  Strided walk;
  const char *data = value_constant_data(value, &walk);
  if (!data || !size_is_constant(walk.offset) || !size_is_constant(walk.strides[1])) return NULL;
  for (int axis = 0; axis < 4; ++axis)
    if (axis != 1 && !size_is(value->shape.dims[axis], 1) && !size_is(walk.strides[axis], 0)) return NULL;
  return data + (walk.offset.constant + channel * walk.strides[1].constant) * dtype_bytes(value->type);
}

// If the value's one reader applies `op` to it and a constant of that kind, moves the value past that map.
static Value *step_over(Value **value, ScalarOp op, Group *const *owners) {
  const Node *map = value_sole_user(*value);
  if (!map || owners[map->id] || !node_is_map(map, op) ||
      !(op == SCALAR_MAX ? value_uniform_element(map->inputs[1]) : stem_channel_element(map->inputs[1], 0)))
    return NULL;
  *value = map->outputs[0];
  return map->inputs[1];
}

// Adding, clamping and scaling keep order, once the weights have taken a scale's sign. So the kernel may pool first.
// Returns the value that it computes.
static Value *claim_pool(Backend *backend, Group *group, Group *const *owners, Stem *stem) {
  Value *value = stem->sum.root;
  Value *scale = step_over(&value, SCALAR_MUL, owners), *shift = step_over(&value, SCALAR_ADD, owners);
  Value *floor = step_over(&value, SCALAR_MAX, owners);
  Node *pool = value_sole_user(value);
  if (!pool || owners[pool->id] || !can_fuse_pool(pool)) return stem->sum.root;
  stem->scale = scale, stem->shift = shift, stem->floor = floor;
  for (int axis = 0; axis < 2; ++axis) {
    StemAxis *own = axis ? &stem->problem.x : &stem->problem.y;
    own->pool_taps = (int)pool->as.pool.window.taps[axis];
    own->pool_before = (int)pool->as.pool.window.before[axis].constant;
  }
  for (Node *node = pool; node != stem->sum.root->node; node = node->inputs[0]->node)
    group_add_node(backend, group, node);
  return pool->outputs[0];
}

// The one operand of a map that is not such a constant, or NULL.
static Value *varying_operand(const Node *map) {
  Value *varying = NULL;
  for (int i = 0; i < map->input_count; ++i) {
    if (stem_channel_element(map->inputs[i], 0)) continue;
    if (varying) return NULL;
    varying = map->inputs[i];
  }
  return varying;
}

// Takes the cast and the normalisation in front of the convolution, and returns the image that they read.
static Value *claim_preparation(Backend *backend, Group *group, Group *const *owners, Stem *stem) {
  Value *image = group->anchor->inputs[0];
  while (stem->map_count < STEM_MOST_MAPS && value_is(image, OP_MAP) && image->use_count == 1 &&
         !owners[image->node->id] && varying_operand(image->node)) {
    stem->maps[stem->map_count++] = image->node;
    group_add_node(backend, group, image->node);
    image = varying_operand(image->node);
  }
  return image;
}

static bool suits_a_band(const ProductAxis *axis) {
  enum { LONGEST_STRIDE = 4, MOST_TAPS = 16, WIDEST_DILATION = 2, MOST_PADDING = 1 << 15 };
  return axis->stride <= LONGEST_STRIDE && axis->taps <= MOST_TAPS && axis->dilation <= WIDEST_DILATION &&
         llabs(axis->before.constant) <= MOST_PADDING;
}

static bool is_stem(Node *node, Product *p) {
  enum { MOST_CHANNELS = 4, MOST_FILTERS = 1024 };
  return node->op == OP_CONV && node->as.conv.window.rank == 2 && product_of(node, p) && product_is_plain(p) &&
         p->channels <= MOST_CHANNELS && p->columns <= MOST_FILTERS && !p->pointwise &&
         suits_a_band(&p->axes[AXIS_Y]) && suits_a_band(&p->axes[AXIS_X]) && epilogue_fits(node->outputs[0], 1) &&
         epilogue_fits(node->inputs[0], 1) && !size_is(shape_count(&node->outputs[0]->shape), 0);
}

static StemAxis axis_of(const ProductAxis *axis) {
  return (StemAxis){.taps = (int)axis->taps,
                    .stride = (int)axis->stride,
                    .dilation = (int)axis->dilation,
                    .before = (int)axis->before.constant};
}

// A negative scale goes into the weights, which 8 bits cannot take if one is the lowest code.
static bool has_lowest_code(const Product *p) {
  Arena *scratch = arena_open();
  const float *weights = product_weights(scratch, p);
  bool found = false;
  for (int64_t i = 0; i < p->tap_count * p->columns * p->channels; ++i) found |= weights[i] == INT8_MIN;
  arena_close(scratch);
  return found;
}

static void prefer_integers(const Backend *backend, Stem *stem, const Product *p) {
  const OperandFormat codes = product_format(p->node);
  StemParameters folded = stem->problem;
  folded.element_bytes = 1;
  folded.fold = folded.y.dilation == 1 ? folded.y.stride : 1;
  if (codes.storage != DTYPE_I8 || !target_multiplies(&backend->target, DTYPE_I8) ||
      stem_layout(folded).steps >= stem_layout(stem->problem).steps || has_lowest_code(p))
    return;
  stem->format = codes;
  stem->problem = folded;
}

bool stem_claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  enum { MOST_STEPS = 40 };
  Product p;
  // Half floats hold all 8-bit codes exactly.
  const OperandFormat format =
      operand_format(anchor->arithmetic >= ARITHMETIC_I8 ? ARITHMETIC_F16 : anchor->arithmetic);
  if (!format.storage || !target_multiplies(&backend->target, format.storage) || !is_stem(anchor, &p)) return false;
  Stem stem = {.format = format,
               .problem = {.band = {.pixels = STEM_NARROWEST_BAND, .rows = 1},
                           .channels = (int)p.channels,
                           .filters = (int)p.columns,
                           .element_bytes = dtype_bytes(format.storage),
                           .fold = 1,
                           .y = axis_of(&p.axes[AXIS_Y]),
                           .x = axis_of(&p.axes[AXIS_X])},
               .arena = backend->arena};
  prefer_integers(backend, &stem, &p);
  StemParameters pooled = stem.problem;
  pooled.y.pool_taps = 3;
  if (stem_layout(pooled).steps > MOST_STEPS || !target_blocks_that_fit(&backend->target, stem_layout(pooled).bytes))
    return false;
  for (int i = 0; i < 2; ++i) {
    const Shape *shape = &(i ? anchor->outputs : anchor->inputs)[0]->shape;
    group_checks_at_most(backend, group, size_mul(shape->dims[0], shape_product(shape, 2, 4)), MOST_EPILOGUE_ROWS);
  }
  stem.sum = linear_sum_claim(backend, group, owners, &p, NULL);
  vec_push(backend->arena, &group->inputs, (Operand){.value = claim_preparation(backend, group, owners, &stem)});
  epilogue_claim(backend, group, owners, claim_pool(backend, group, owners, &stem), 1, &stem.epilogue);
  group->detail = arena_copy(backend->arena, &stem, sizeof stem);
  return true;
}
