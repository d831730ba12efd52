// The classification losses.
#include "onnx/operators/common/shorthand.h"

static Value *negative_likelihood(Lowering *l, Value *log_probabilities) {
  enum { MEAN, SUM, NONE };
  Graph *g = l->g;
  const Shape all = log_probabilities->shape;
  const Shape shape = shape_join(shape_part(&all, 0, 1), shape_part(&all, 2, all.rank));
  Value *labels = expect_shape(g, index_input(l, 1), shape, "the labels"), *counted = NULL;
  if (has_attribute(l, "ignore_index")) {
    counted = op_binary(g, SCALAR_NE, labels, op_integer(g, DTYPE_I64, required_int(l, "ignore_index")));
    labels = or_else(g, counted, labels, 0);
  }
  labels = checked_below(l, labels, all.dims[1], 1, 0);
  Value *losses =
      op_unary(g, SCALAR_NEG, op_squeeze(g, op_gather(g, log_probabilities, op_unsqueeze(g, labels, 1), 1), 1));
  Value *weights = filled(g, losses->type, &shape, 1);
  if (has_input(l, 2)) {
    weights = op_take(g, expect_shape(g, input(l, 2), SHAPE(all.dims[1]), "the weights"), labels, 0);
    losses = op_mul(g, losses, weights);
  }
  if (counted) {
    losses = or_else(g, counted, losses, 0);
    weights = or_else(g, counted, weights, 0);
  }
  const int reduction = attribute_choice(l, "reduction", "mean|sum|none");
  if (reduction == NONE) return losses;
  Value *total = op_reduce(g, flatten_all(g, losses), REDUCE_SUM, 1);
  if (reduction == MEAN) total = op_div(g, total, op_reduce(g, flatten_all(g, weights), REDUCE_SUM, 1));
  return op_squeeze(g, total, 0);
}

static void lower_likelihood_loss(Lowering *l) {
  set_output(l, 0, negative_likelihood(l, input_of_least_rank(l, 0, 2)));
}

static void lower_cross_entropy_loss(Lowering *l) {
  Value *log_probabilities = log_softmax(l->g, input_of_least_rank(l, 0, 2), 1);
  set_output(l, 0, negative_likelihood(l, log_probabilities));
  set_output(l, 1, log_probabilities);
}

const Operator loss_operators[] = {
    {"NegativeLogLikelihoodLoss", 12, .lower = lower_likelihood_loss},
    {"SoftmaxCrossEntropyLoss", 12, .lower = lower_cross_entropy_loss},
    {0},
};
