// Pads a grouped convolution with empty groups, where their number would keep it from every tactic. The tiled kernels
// take a few narrow groups at a time, whose channels must together fill whole 16-byte chunks.
#include "ir/weight.h"
#include "passes/pass.h"

enum { CHUNK = 8, MOST_MERGED = 32, MOST_DEPTHWISE_CHANNELS = 4, MOST_DEPTHWISE_FILTERS = 16 };

static bool suits_a_tactic(const ConvAttributes *conv, int64_t channels, int64_t filters) {
  if (!conv->transposed && conv->window.rank <= 2 && MOST_DEPTHWISE_CHANNELS % channels == 0 &&
      filters <= MOST_DEPTHWISE_FILTERS)
    return true;
  for (int64_t merged = 1; merged <= MOST_MERGED; ++merged)
    if (conv->groups % merged == 0 && (merged == conv->groups || merged * channels % CHUNK == 0)) return true;
  return false;
}

static Value *lengthened(Graph *g, Value *x, int axis, int64_t more) {
  Size before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
  after[axis] = size_of(more);
  return op_pad(g, x, before, after, op_number(g, x->type, 0));
}

static void pad_groups_of(Pass *pass, Node *node) {
  Value *x = node->inputs[0], *w = node->inputs[1], *y = node->outputs[0];
  ConvAttributes conv = node->as.conv;
  if (y->type != DTYPE_F32 || !shape_is_constant(&w->shape) || !value_is_weight(w)) return;
  const int64_t outer = w->shape.dims[0].constant / conv.groups, inner = w->shape.dims[1].constant;
  const int64_t channels = conv.transposed ? outer : inner, filters = conv.transposed ? inner : outer;
  if (!channels || suits_a_tactic(&conv, channels, filters)) return;
  const int64_t more = round_up(conv.groups, CHUNK) - conv.groups;
  conv.groups += more;
  Graph *g = rewrite_at(node);
  Value *wide =
      op_conv(g, lengthened(g, x, 1, more * channels), lengthened(g, w, 0, more * outer), &conv, y->shape.dims + 2);
  wide->storage = y->storage;
  replace_node(pass, node, op_slice(g, wide, 1, size_of(0), y->shape.dims[1], size_of(1)));
}

void pad_groups(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    if (node->op == OP_CONV && node->as.conv.groups > 1) pad_groups_of(pass, node);
  }
}
