// Tensor cores take a pixel's channels eight halves at a time, so a picture's three are mostly padding. A convolution
// of stride 2 can instead read each two neighbouring pixels as one, with twice the channels and half the taps. Its
// windows must be whole pairs: a weight of zero for a pixel beside them would let a NaN or an infinity in.
#include "passes/pass.h"

enum { MOST_CHANNELS = 4 };

static bool can_pair(const Pass *pass, const Node *node) {
  if (node->op != OP_CONV || (node->arithmetic != ARITHMETIC_F16 && node->arithmetic != ARITHMETIC_BF16)) return false;
  const ConvAttributes *conv = &node->as.conv;
  const Window *window = &conv->window;
  const int last = window->rank - 1;
  if (window->rank == 2 && pass->options->abilities & ABILITY_STEM) return false;
  return !conv->transposed && conv->groups == 1 && window->rank < MAX_RANK - 2 && window->stride[last] == 2 &&
         window->dilation[last] == 1 && window->taps[last] > 2 && window->taps[last] % 2 == 0 &&
         size_is_constant(window->before[last]) && window->before[last].constant % 2 == 0 &&
         value_is(node->inputs[1], OP_CONSTANT) && node->inputs[1]->shape.dims[1].constant <= MOST_CHANNELS &&
         size_divides(node->inputs[0]->shape.dims[2 + last], size_of(2), NULL);
}

// The odd places along the last axis become a second half of the channels.
static Value *paired(Graph *g, Value *x) {
  const int rank = x->shape.rank;
  Shape shape = x->shape;
  shape.dims[rank - 1] = size_div(shape.dims[rank - 1], size_of(2));
  Shape parted = shape;
  parted.dims[parted.rank++] = size_of(2);
  int order[MAX_RANK] = {0, rank};
  for (int axis = 1; axis < rank; ++axis) order[axis + 1] = axis;
  shape.dims[1] = size_times(shape.dims[1], 2);
  return op_reshape(g, op_permute(g, op_reshape(g, x, &parted), order), &shape);
}

void pair_pixels(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    if (!can_pair(pass, node)) continue;
    Graph *g = rewrite_at(node);
    Window *window = &node->as.conv.window;
    const int last = window->rank - 1;
    for (int i = 0; i < 2; ++i) node_set_input(node, i, paired(g, node->inputs[i]));
    window->before[last] = size_of(window->before[last].constant / 2);
    window->taps[last] /= 2;
    window->stride[last] = 1;
  }
}
