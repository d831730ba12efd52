#include "onnx/operators/common/activations.h"

#include <math.h>
#include <strings.h>

enum {
  RELU,
  TANH,
  SIGMOID,
  AFFINE,
  LEAKY_RELU,
  THRESHOLDED_RELU,
  SCALED_TANH,
  HARD_SIGMOID,
  ELU,
  SOFTSIGN,
  SOFTPLUS,
  SELU,
  CLIP,
  SILU,
  HARD_SWISH,
  PARAMETRIC_SOFTPLUS
};

static const struct {
  const char *name;
  Activation activation;
} functions[] = {
    {"Relu", {.function = RELU}},
    {"Tanh", {.function = TANH}},
    {"Sigmoid", {.function = SIGMOID}},
    {"Affine", {AFFINE, 2, {1, 0}}},
    {"LeakyRelu", {LEAKY_RELU, 1, {0.01f}}},
    {"ThresholdedRelu", {THRESHOLDED_RELU, 1, {1}}},
    {"ScaledTanh", {SCALED_TANH, 2, {1, 1}}},
    {"HardSigmoid", {HARD_SIGMOID, 2, {0.2f, 0.5f}}},
    {"Elu", {ELU, 1, {1}}},
    {"Softsign", {.function = SOFTSIGN}},
    {"Softplus", {.function = SOFTPLUS}},
    {"Selu", {SELU, 2, {1.67326319217681884765625f, 1.05070102214813232421875f}}},
    {"Clip", {CLIP, 2, {-INFINITY, INFINITY}}},
    {"Silu", {.function = SILU}},
    {"HardSwish", {.function = HARD_SWISH}},
    {"ParametricSoftplus", {PARAMETRIC_SOFTPLUS, 2, {1, 1}}},
};

Activation activation_named(const char *name) {
  for (int i = 0; i < COUNT_OF(functions); ++i)
    if (!strcasecmp(functions[i].name, name)) return functions[i].activation;
  INVALID("unknown activation '%s'", name);
}

bool activation_same(const Activation *a, const Activation *b) {
  return a->function == b->function && a->parameters[0] == b->parameters[0] && a->parameters[1] == b->parameters[1];
}

static Value *clipped(Graph *g, Value *x, double low, double high) {
  return clamp_between(g, x, op_number(g, x->type, low), op_number(g, x->type, high));
}

static Value *unless_negative(Graph *g, Value *x, Value *otherwise) {
  return op_select(g, op_binary_number(g, SCALAR_LT, x, 0), otherwise, x);
}

Value *activate(Graph *g, Activation activation, Value *x) {
  const float alpha = activation.parameters[0], beta = activation.parameters[1];
  switch (activation.function) {
  case RELU: return op_binary_number(g, SCALAR_MAX, x, 0);
  case TANH: return op_unary(g, SCALAR_TANH, x);
  case SIGMOID: return op_unary(g, SCALAR_SIGMOID, x);
  case AFFINE: return plus(g, times(g, x, alpha), beta);
  case LEAKY_RELU: return unless_negative(g, x, times(g, x, alpha));
  case THRESHOLDED_RELU: return op_select(g, op_binary_number(g, SCALAR_LE, x, alpha), op_number(g, x->type, 0), x);
  case SCALED_TANH: return times(g, op_unary(g, SCALAR_TANH, times(g, x, beta)), alpha);
  case HARD_SIGMOID: return clipped(g, plus(g, times(g, x, alpha), beta), 0, 1);
  case ELU: return unless_negative(g, x, times(g, op_unary(g, SCALAR_EXPM1, x), alpha));
  case SOFTSIGN: return op_div(g, x, plus(g, op_unary(g, SCALAR_ABS, x), 1));
  case SOFTPLUS: return softplus(g, x);
  case SELU: return times(g, unless_negative(g, x, times(g, op_unary(g, SCALAR_EXPM1, x), alpha)), beta);
  case CLIP: return clipped(g, x, alpha, beta);
  case SILU: return op_mul(g, x, op_unary(g, SCALAR_SIGMOID, x));
  case HARD_SWISH: return op_mul(g, x, clipped(g, plus(g, times(g, x, 1.0 / 6), 0.5), 0, 1));
  default: return times(g, softplus(g, times(g, x, beta)), alpha);
  }
}
