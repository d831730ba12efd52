// Finds the GroupNorms and InstanceNorms whose neighbours keep the channels innermost. Any other is left to the generic
// row kernel, which suits groups that are contiguous in memory.
#include "cuda/tactics/norm/group_norm.h"
#include "ir/composites/norm.h"

// A block has a thread for each vector of a group, and the smallest vector has 4 channels.
enum { SEARCH_STEPS = 64, WIDEST_SLAB = 4096, MOST_PIXELS = 1 << 30 };

static bool keeps_axes(Op op) {
  return op == OP_MAP || op == OP_CONCAT || op == OP_PAD || op == OP_GATHER || op == OP_WINDOW;
}

// The axis of a view's source that one of its own runs along, or -1.
static int source_axis(const Node *view, int axis) {
  const Shape *source = &view->inputs[0]->shape;
  const Strided dense = strided_dense(source);
  for (int i = 0; i < source->rank; ++i)
    if (!size_is(source->dims[i], 1) && size_same(dense.strides[i], view->as.view.strides[axis])) return i;
  return -1;
}

// True if the value comes from a product that writes this axis innermost.
static bool is_written_along(const Value *value, int axis, int *steps) {
  const Node *node = value->node;
  if (axis < 0 || --*steps < 0) return false;
  if (node->op == OP_CONV || node->op == OP_MATMUL) return axis == (node->op == OP_CONV ? 1 : value->shape.rank - 1);
  if (node->op == OP_VIEW) return is_written_along(node->inputs[0], source_axis(node, axis), steps);
  for (int i = 0; keeps_axes(node->op) && i < node->input_count; ++i)
    if (node->inputs[i]->shape.rank == value->shape.rank && is_written_along(node->inputs[i], axis, steps)) return true;
  return false;
}

static bool reaches_convolution(const Value *value, int *steps) {
  for_each_use (use, value) {
    if (--*steps < 0) return false;
    if (use->node->op == OP_CONV && use->index == 0) return true;
    if (keeps_axes(use->node->op) && reaches_convolution(use->node->outputs[0], steps)) return true;
  }
  return false;
}

// The norm's result in a shape like that of the images, or NULL.
static Value *result_as_images(const Norm *norm, const Shape *images, int channel_axis, bool channels_first) {
  Value *result = norm->output;
  for (int reshapes = 0; reshapes < 2; ++reshapes) {
    const Shape *shape = &result->shape;
    if (shape->rank >= 3 && size_same(shape->dims[0], images->dims[0]) &&
        size_same(shape->dims[channels_first ? 1 : shape->rank - 1], images->dims[channel_axis]))
      return result;
    if (result->use_count != 1 || result->uses->node->op != OP_VIEW) return NULL;
    result = result->uses->node->outputs[0];
    if (!value_is_reshape(result)) return NULL;
  }
  return NULL;
}

static bool try_images(Backend *backend, const Norm *norm, Value *images, bool channels_first, Group *const *owners,
                       Group *group) {
  const Shape *shape = &images->shape;
  const int axis = channels_first ? 1 : shape->rank - 1;
  const int64_t groups = shape->rank >= 3 ? norm_groups(norm, shape, axis) : 0;
  Value *root = groups ? result_as_images(norm, shape, axis, channels_first) : NULL;
  if (!root || owners[root->node->id]) return false;
  const int root_axis = channels_first ? 1 : root->shape.rank - 1;
  const int64_t channels = shape->dims[axis].constant, size = channels / groups;
  const Size pixels = shape_product(shape, channels_first ? 2 : 1, shape->rank - !channels_first);
  const Size planes = size_times(shape->dims[0], channels);
  enum { MOST_PLANES = INT32_MAX / 8 };
  if (!epilogue_fits(root, root_axis) || !size_may_be_at_most(pixels, MOST_PIXELS) ||
      !size_may_be_at_most(planes, MOST_PLANES) || size_upper_bound(pixels) <= 1 || size_is(shape_count(shape), 0) ||
      min_i64(size * 8 / gcd_i64(size, 8), round_up(channels, 8)) > WIDEST_SLAB)
    return false;
  if (!is_written_along(images, axis, &(int){SEARCH_STEPS}) &&
      !(channels_first && reaches_convolution(root, &(int){SEARCH_STEPS})))
    return false;

  group_checks_at_most(backend, group, pixels, MOST_PIXELS);
  group_checks_at_most(backend, group, planes, MOST_PLANES);
  GroupNorm *own = group->detail = arena_new(backend->arena, GroupNorm, 1);
  *own = (GroupNorm){shape->dims[0], pixels, axis, (int)channels, (int)size, norm->epsilon, {0}, 0};
  for (int i = 0; i < norm->node_count; ++i) group_add_node(backend, group, norm->nodes[i]);
  if (root != norm->output) group_add_node(backend, group, root->node);
  const unsigned pixel_axes = ((1u << shape->rank) - 2) & ~(1u << axis);
  vec_push(backend->arena, &group->inputs,
           (Operand){.value = images, .demand = {.vector_rows = true, .inner_axis = axis, .merged_axes = pixel_axes}});
  epilogue_claim(backend, group, owners, root, root_axis, &own->epilogue);
  // An element is read for the statistics before any is stored, and after that only by the thread that stores it.
  group->end_overwritable = shape_same(shape, &root->shape);
  return true;
}

bool group_norm_claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  Norm norm;
  if (anchor->op != OP_MAP || !match_norm(anchor->outputs[0], &norm) || !norm.centres) return false;
  for (int i = 0; i < norm.node_count; ++i)
    if (owners[norm.nodes[i]->id]) return false;
  Value *shown = value_is_reshape(norm.input) ? norm.input->node->inputs[0] : norm.input;
  for (int way = 0; way < 4; ++way)
    if (try_images(backend, &norm, way < 2 ? shown : norm.input, way % 2 == 0, owners, group)) return true;
  return false;
}
