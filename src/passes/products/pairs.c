// Tensor cores take a pixel's channels eight halves at a time, so a picture's three are mostly padding. A convolution
// of stride 2 can instead read each two neighbouring pixels as one, with twice the channels and half the taps.
#include "passes/pass.h"

enum { MOST_CHANNELS = 4 };

static bool can_pair(const Node *node) {
  if (node->op != OP_CONV || (node->arithmetic != ARITHMETIC_F16 && node->arithmetic != ARITHMETIC_BF16)) return false;
  const ConvAttributes *conv = &node->as.conv;
  const Window *window = &conv->window;
  const Value *filters = node->inputs[1];
  return !conv->transposed && conv->groups == 1 && window->rank == 2 && window->stride[1] == 2 &&
         window->dilation[1] == 1 && window->taps[1] > 2 && size_is_constant(window->before[1]) &&
         window->before[1].constant >= 0 && value_is(filters, OP_CONSTANT) && filters->type == DTYPE_F32 &&
         filters->shape.dims[1].constant <= MOST_CHANNELS &&
         size_divides(node->inputs[0]->shape.dims[3], size_of(2), NULL);
}

// Tap t of channel c becomes tap (t + shift) / 2 of channel c, in the half (t + shift) % 2 of the channels.
static Value *paired_filters(Graph *g, const Value *filters, int64_t shift) {
  const Size *dims = filters->shape.dims;
  const int64_t plane = dims[1].constant * dims[2].constant, taps = dims[3].constant, pairs = ceil_div(taps + shift, 2);
  const float *from = filters->node->as.constant.data;
  float *to = arena_new(g->module->arena, float, dims[0].constant * 2 * plane * pairs);
  for (int64_t line = 0; line < dims[0].constant * plane; ++line)
    for (int64_t t = shift; t < taps + shift; ++t)
      to[((line / plane * 2 + t % 2) * plane + line % plane) * pairs + t / 2] = from[line * taps + t - shift];
  Value *paired = op_constant(g, DTYPE_F32, &SHAPE(dims[0], size_times(dims[1], 2), dims[2], size_of(pairs)), to);
  paired->storage = filters->storage;
  return paired;
}

static Value *paired_picture(Graph *g, Value *x) {
  const Size *dims = x->shape.dims, two = size_of(2), half = size_div(dims[3], two);
  Value *parted = op_reshape(g, x, &SHAPE(dims[0], dims[1], dims[2], half, two));
  return op_reshape(g, op_permute(g, parted, (const int[]){0, 4, 1, 2, 3}),
                    &SHAPE(dims[0], size_times(dims[1], 2), dims[2], half));
}

void pair_pixels(Pass *pass, Graph *graph) {
  if (pass->options->abilities & ABILITY_STEM) return;
  for_each_node (node, graph) {
    if (!can_pair(node)) continue;
    Graph *g = rewrite_at(node);
    Window *window = &node->as.conv.window;
    const int64_t shift = window->before[1].constant % 2;
    node_set_input(node, 0, paired_picture(g, node->inputs[0]));
    node_set_input(node, 1, paired_filters(g, node->inputs[1], shift));
    window->before[1] = size_of((window->before[1].constant + shift) / 2);
    window->taps[1] = node->inputs[1]->shape.dims[3].constant;
    window->stride[1] = 1;
  }
}
