// Exporters spell GroupNorm as a reshape into groups, a normalisation with a scale and a shift for each group, and a
// reshape back. This moves that scale and shift past the second reshape, as constants for each channel. All that
// follows the statistics is then in the shape of the images, where one kernel can do it with the channels innermost.
#include "ir/composites/norm.h"
#include "passes/pass.h"

enum { MOST_MAPS = 4 };

// The axes of the grouped shape that together count the channels, or whole groups of them.
typedef struct ChannelAxes {
  int first, end;
  int64_t count, channels;
} ChannelAxes;

static ChannelAxes find_channel_axes(const Shape *grouped, const Shape *images, int channel_axis) {
  ChannelAxes axes = {.count = 1, .channels = images->dims[channel_axis].constant};
  const Size before = shape_product(images, 0, channel_axis);
  while (axes.first < grouped->rank && !size_same(shape_product(grouped, 0, axes.first), before)) ++axes.first;
  for (axes.end = axes.first; axes.end < grouped->rank; ++axes.end) {
    const Size extent = grouped->dims[axes.end];
    if (!size_is_constant(extent) || extent.constant < 1 || axes.channels / axes.count % extent.constant) break;
    axes.count *= extent.constant;
  }
  return axes;
}

// The constant with an element for each channel, or NULL if it varies in any other way.
static float *by_channel(Arena *arena, Value *constant, const ChannelAxes *axes) {
  const Shape *shape = &constant->shape;
  Strided walk;
  const float *data = value_constant_data(constant, &walk);
  if (!data || !strided_is_constant(&walk, shape->rank)) return NULL;
  for (int axis = 0; axis < shape->rank; ++axis)
    if ((axis < axes->first || axis >= axes->end) && !size_is(shape->dims[axis], 1) && !size_is(walk.strides[axis], 0))
      return NULL;
  float *numbers = arena_new(arena, float, axes->channels);
  for (int64_t c = 0; c < axes->channels; ++c) {
    int64_t index = c / (axes->channels / axes->count), offset = walk.offset.constant;
    for (int axis = axes->end - 1; axis >= axes->first; index /= shape->dims[axis--].constant)
      offset += index % shape->dims[axis].constant * walk.strides[axis].constant;
    numbers[c] = data[offset];
  }
  return numbers;
}

static Node *sole_reader(const Value *value) { return value->use_count == 1 ? value->uses->node : NULL; }

static bool scales_or_shifts(const Node *node) {
  return node && (node_is_map(node, SCALAR_MUL) || node_is_map(node, SCALAR_ADD));
}

static void move_past_reshape(Pass *pass, const Norm *norm) {
  const Use *uses[MOST_MAPS];
  int count = 0;
  Value *last = norm->output;
  for (; count < MOST_MAPS && scales_or_shifts(sole_reader(last)); last = last->uses->node->outputs[0])
    uses[count++] = last->uses;
  Node *reshape = sole_reader(last);
  if (!count || !reshape || reshape->op != OP_VIEW || !value_is_reshape(reshape->outputs[0])) return;
  const Shape *images = &reshape->outputs[0]->shape;
  if (images->rank < 3) return;
  const int axis = norm_groups(norm, images, 1) ? 1 : images->rank - 1;
  const int64_t groups = norm_groups(norm, images, axis);
  if (!groups || images->dims[axis].constant > 1 << 20) return;

  const ChannelAxes axes = find_channel_axes(&last->shape, images, axis);
  const float *numbers[MOST_MAPS];
  for (int i = 0; i < count; ++i)
    if (!(numbers[i] = by_channel(pass->module->arena, uses[i]->node->inputs[!uses[i]->index], &axes))) return;
  Graph *g = rewrite_at(reshape);
  Value *moved = op_reshape(g, norm->output, images);
  Shape shape = {0};
  for (int i = axis; i < images->rank; ++i) shape_append(&shape, i == axis ? images->dims[axis] : size_of(1));
  for (int i = 0; i < count; ++i) {
    const Node *map = uses[i]->node;
    if (value_is_uniform(map->inputs[!uses[i]->index], node_is_map(map, SCALAR_MUL))) continue;
    moved = op_binary(g, map->as.scalar, moved, op_constant(g, DTYPE_F32, &shape, numbers[i]));
  }
  replace_node(pass, reshape, moved);
}

void ungroup_norms(Pass *pass, Graph *graph) {
  Vec(Norm) norms = {0};
  for_each_node (node, graph) {
    Norm norm;
    if (node->op == OP_MAP && match_norm(node->outputs[0], &norm) && norm.centres)
      vec_push(pass->scratch, &norms, norm);
  }
  // Last to first, since moving a reshape replaces the input of a norm that follows it.
  for (int i = norms.count - 1; i >= 0; --i) move_past_reshape(pass, &norms.items[i]);
}
