// Merges convolutions of one tensor whose results are added, as in a RepVGG block's 3x3 and 1x1. Where one window lies
// within the other, its taps are added to those that meet the same pixels.
#include "passes/pass.h"

enum { MOST_ADDITIONS = 6 }; // between a convolution and the sum in which it meets the other

static bool can_be_merged(const Node *node) {
  return node->op == OP_CONV && node->outputs[0]->type == DTYPE_F32 && !node->as.conv.transposed &&
         !node_is_8_bit(node) && is_private_weight(node->inputs[1]) && shape_is_constant(&node->inputs[1]->shape) &&
         !weight_form(node->inputs[1]).quantised;
}

// The tap of the large window that meets the same pixel as the small one's first. -1 unless the rest follow it.
static int64_t first_common_tap(const Window *small, const Window *large, int axis) {
  const Size lead = size_sub(large->before[axis], small->before[axis]);
  const int64_t dilation = large->dilation[axis];
  if (small->stride[axis] != large->stride[axis] || (small->taps[axis] > 1 && small->dilation[axis] != dilation) ||
      !size_is_constant(lead) || lead.constant < 0 || lead.constant % dilation)
    return -1;
  return lead.constant / dilation + small->taps[axis] <= large->taps[axis] ? lead.constant / dilation : -1;
}

static bool covers(const Node *large, const Node *small) {
  if (!can_be_merged(large) || large->inputs[0] != small->inputs[0] || large->as.conv.groups != small->as.conv.groups)
    return false;
  for (int axis = 0; axis < large->as.conv.window.rank; ++axis)
    if (first_common_tap(&small->as.conv.window, &large->as.conv.window, axis) < 0) return false;
  return true;
}

// A convolution that covers `small`, among the terms of the sum that nothing else reads.
static Node *find_cover(Value *sum, const Node *small, int additions) {
  if (sum->use_count != 1) return NULL;
  if (!is_map(sum, SCALAR_ADD)) return covers(sum->node, small) ? sum->node : NULL;
  Node *cover = NULL;
  for (int i = 0; i < 2 && additions && !cover; ++i) cover = find_cover(operand(sum, i), small, additions - 1);
  return cover;
}

static Value *zero_taps(Graph *g, const Value *w, int axis, int64_t taps) {
  Shape shape = w->shape;
  shape.dims[axis] = size_of(taps);
  return op_broadcast(g, op_number(g, DTYPE_F32, 0), &shape);
}

// The small convolution's filters in the large one's window.
static Value *widened_filters(Graph *g, const Node *small, const Window *large) {
  Value *w = weight_clone(g, small->inputs[1]);
  for (int axis = 0; axis < large->rank; ++axis) {
    const int64_t before = first_common_tap(&small->as.conv.window, large, axis);
    const int64_t after = large->taps[axis] - before - small->as.conv.window.taps[axis];
    Value *parts[3];
    int count = 0;
    if (before) parts[count++] = zero_taps(g, w, 2 + axis, before);
    parts[count++] = w;
    if (after) parts[count++] = zero_taps(g, w, 2 + axis, after);
    if (count > 1) w = op_concat(g, parts, count, 2 + axis);
  }
  return w;
}

// The values on the way to the sum no longer equal the model's tensors.
static void forget_names(Value *term, const Node *sum) {
  for (; term->node != sum; term = term->uses->node->outputs[0]) term->name = NULL;
}

static void merge(Pass *pass, Node *small, Node *large, const Node *sum) {
  Graph *g = rewrite_at(large);
  Value *filters = op_add(g, large->inputs[1], widened_filters(g, small, &large->as.conv.window));
  if (!value_is_weight(filters)) return;
  node_set_input(large, 1, filters);
  forget_names(small->outputs[0], sum);
  forget_names(large->outputs[0], sum);
  const Use *use = small->outputs[0]->uses;
  Node *addition = use->node;
  large->origin =
      origin_merge(pass->module, origin_merge(pass->module, large->origin, small->origin), addition->origin);
  value_replace(addition->outputs[0], addition->inputs[!use->index]);
  node_remove(addition);
  node_remove(small);
}

static void merge_into_cover(Pass *pass, Node *small) {
  const Value *term = small->outputs[0];
  for (int i = 0; i < MOST_ADDITIONS && term->use_count == 1 && node_is_map(term->uses->node, SCALAR_ADD); ++i) {
    const Node *sum = term->uses->node;
    Node *large = find_cover(sum->inputs[!term->uses->index], small, MOST_ADDITIONS);
    if (large) {
      merge(pass, small, large, sum);
      return;
    }
    term = sum->outputs[0];
  }
}

void merge_parallel_convolutions(Pass *pass, Graph *graph) {
  Vec(Node *) convolutions = {0};
  for_each_node (node, graph) {
    if (can_be_merged(node)) vec_push(pass->scratch, &convolutions, node);
  }
  vec_each (node, &convolutions) merge_into_cover(pass, *node);
}
