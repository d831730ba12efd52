// Turns the constant scales and shifts that follow a convolution or a matmul, channel by channel, into scaled weights
// and one added bias. The weights' product is left for the constant folder, or for the kernel that packs them.
#include <math.h>

#include "passes/pass.h"

// What the maps so far do to channel c: x * scale[c] + shift[c].
typedef struct Affine {
  int axis, steps;
  int64_t channels;
  double *scale, *shift;
  double *peak; // the largest shift on the way, in units of the product's result
  bool scales, shifts;
  Node *last;
} Affine;

// Far from the ends of float32's range, so that the order of the operations cannot decide what overflows.
static bool is_moderate(double number) { return number == 0 || (fabs(number) > 0x1p-40 && fabs(number) < 0x1p40); }

static void apply(ScalarOp op, bool reversed, double number, double *scale, double *shift) {
  if (op == SCALAR_MUL || op == SCALAR_DIV) {
    const double factor = op == SCALAR_MUL ? number : 1 / number;
    *scale *= factor;
    *shift *= factor;
  } else if (op == SCALAR_SUB && reversed) {
    *scale = -*scale;
    *shift = number - *shift;
  } else {
    *shift += op == SCALAR_SUB ? -number : number;
  }
}

// Some models round to whole numbers by adding a large constant and subtracting it again, so such shifts must not be
// merged. Shifts also cancel by chance, as a norm's mean and bias do, but those are small and cancel in few channels.
static bool cancels(const Affine *affine, ScalarOp op, bool reversed, const float *numbers, int64_t step) {
  int64_t cancelled = 0;
  for (int64_t c = 0; c < affine->channels; ++c) {
    double scale = affine->scale[c], shift = affine->shift[c];
    apply(op, reversed, numbers[c * step], &scale, &shift);
    if (!(affine->peak[c] * fabs(scale) > 0x1p8 * fabs(shift))) continue;
    if (affine->peak[c] > 0x1p10) return true;
    ++cancelled;
  }
  return 4 * cancelled > affine->channels;
}

static bool absorb(Affine *affine, Node *map, bool may_scale) {
  if (map->op != OP_MAP || map->input_count != 2) return false;
  const ScalarOp op = map->as.scalar;
  const bool reversed = map->inputs[0] != affine->last->outputs[0], shifts = op == SCALAR_ADD || op == SCALAR_SUB;
  const bool scales = op == SCALAR_MUL || op == (reversed ? SCALAR_SUB : SCALAR_DIV);
  int64_t step;
  const float *numbers = match_per_channel(map->inputs[!reversed], affine->axis, &step);
  if (!numbers || !(scales ? may_scale : shifts) || (shifts && cancels(affine, op, reversed, numbers, step)))
    return false;
  for (int64_t c = 0; c < affine->channels; ++c) {
    double scale = affine->scale[c], shift = affine->shift[c];
    apply(op, reversed, numbers[c * step], &scale, &shift);
    if (!is_moderate(scale) || !(fabs(shift) < 0x1p40)) return false;
  }
  for (int64_t c = 0; c < affine->channels; ++c) {
    apply(op, reversed, numbers[c * step], &affine->scale[c], &affine->shift[c]);
    if (affine->scale[c] != 0) affine->peak[c] = fmax(affine->peak[c], fabs(affine->shift[c] / affine->scale[c]));
  }
  affine->scales |= scales;
  affine->shifts |= shifts;
  affine->last = map;
  ++affine->steps;
  return true;
}

static Value *channel_constant(Graph *g, const Affine *affine, const double *numbers, int axis, int rank) {
  float *data = arena_new(g->module->arena, float, affine->channels);
  for (int64_t c = 0; c < affine->channels; ++c) data[c] = (float)numbers[c];
  Shape shape = {0};
  for (int i = axis; i < rank; ++i) shape_append(&shape, size_of(i == axis ? affine->channels : 1));
  return op_constant(g, DTYPE_F32, &shape, data);
}

static Value *scaled_weights(Graph *g, const Node *product, const Affine *affine) {
  Value *w = product->inputs[1];
  const int rank = w->shape.rank;
  if (product->op == OP_MATMUL || !product->as.conv.transposed) {
    Value *scale = channel_constant(g, affine, affine->scale, product->op == OP_MATMUL ? rank - 1 : 0, rank);
    return op_broadcast(g, op_mul(g, first_along(g, w, repeated_axes(w)), scale), &w->shape);
  }
  const Size groups = size_of(product->as.conv.groups), *dims = w->shape.dims;
  Value *scale = channel_constant(g, affine, affine->scale, 0, 1);
  Value *grouped =
      op_reshape(g, w, &SHAPE(groups, size_div(dims[0], groups), dims[1], shape_product(&w->shape, 2, rank)));
  return op_reshape(g, op_mul(g, grouped, op_reshape(g, scale, &SHAPE(groups, size_of(1), dims[1], size_of(1)))),
                    &w->shape);
}

static void rewrite(Pass *pass, Node *product, const Affine *affine) {
  Origin origin = product->origin;
  for (const Node *node = product; node != affine->last;) {
    node = node->outputs[0]->uses->node;
    origin = origin_merge(pass->module, origin, node->origin);
  }
  Value *result = product->outputs[0];
  if (affine->scales && !node_is_8_bit(product)) {
    node_set_input(product, 1, scaled_weights(rewrite_at(product), product, affine));
    product->origin = origin;
    result->name = NULL;
  }
  Graph *g = rewrite_at(affine->last);
  if (affine->scales && node_is_8_bit(product)) // its weights must stay whole numbers
    result = op_mul(g, result, channel_constant(g, affine, affine->scale, affine->axis, result->shape.rank));
  if (affine->shifts)
    result = op_add(g, result, channel_constant(g, affine, affine->shift, affine->axis, result->shape.rank));
  replace_node(pass, affine->last, result);
}

static void fold_after(Pass *pass, Node *product) {
  const Shape *shape = &product->outputs[0]->shape;
  Affine affine = {.axis = product->op == OP_CONV ? 1 : shape->rank - 1, .last = product};
  if (!size_is_constant(shape->dims[affine.axis]) || size_is(shape_count(shape), 0)) return;
  Arena *arena = arena_open();
  affine.channels = shape->dims[affine.axis].constant;
  affine.scale = arena_new(arena, double, affine.channels);
  affine.shift = arena_new(arena, double, affine.channels);
  affine.peak = arena_new(arena, double, affine.channels);
  for (int64_t c = 0; c < affine.channels; ++c) affine.scale[c] = 1;
  const bool may_scale = node_is_8_bit(product) || is_private_weight(product->inputs[1]);
  while (affine.last->outputs[0]->use_count == 1 && absorb(&affine, affine.last->outputs[0]->uses->node, may_scale)) {
  }
  // A scale as small as a residual branch's at the start of training would push the weights out of FP16's range.
  double largest = 0;
  for (int64_t c = 0; c < affine.channels; ++c) largest = fmax(largest, fabs(affine.scale[c]));
  const bool vanishes = pass->options->precision == PRECISION_FP16 && !node_is_8_bit(product) && largest < 0x1p-12;
  if (!vanishes && (affine.scales || affine.steps > 1)) rewrite(pass, product, &affine);
  arena_close(arena);
}

void fold_scales(Pass *pass, Graph *graph) {
  Vec(Node *) products = {0};
  for_each_node (node, graph) {
    if (is_product(node) && node->outputs[0]->type == DTYPE_F32) vec_push(pass->scratch, &products, node);
  }
  vec_each (product, &products) {
    if ((*product)->graph) fold_after(pass, *product);
  }
}
