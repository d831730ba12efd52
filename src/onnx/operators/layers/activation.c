// Activations.
#include "onnx/import/lowering.h"

static Value *times(Graph *g, Value *x, double factor) {
  return factor == 1 ? x : op_binary_number(g, SCALAR_MUL, x, factor);
}

// x where it is not negative. A NaN passes through.
static Value *unless_negative(Graph *g, Value *x, Value *otherwise) {
  return op_select(g, op_binary_number(g, SCALAR_LT, x, 0), otherwise, x);
}

static Value *exceeds(Graph *g, Value *x, double bound) {
  return op_binary(g, SCALAR_LT, op_number(g, x->type, bound), x);
}

static void lower_scalar(Lowering *l) { set_output(l, 0, op_unary(l->g, (ScalarOp)l->variant, input(l, 0))); }
static void lower_relu(Lowering *l) { set_output(l, 0, op_binary_number(l->g, SCALAR_MAX, input(l, 0), 0)); }

static void lower_leaky_relu(Lowering *l) {
  Value *x = input(l, 0);
  set_output(l, 0, unless_negative(l->g, x, times(l->g, x, attribute_float(l, "alpha", 0.01f))));
}

static void lower_prelu(Lowering *l) {
  Value *x = input(l, 0);
  set_output(l, 0, unless_negative(l->g, x, op_mul(l->g, x, input(l, 1))));
}

static void lower_thresholded_relu(Lowering *l) {
  Value *x = input(l, 0), *zero = op_number(l->g, x->type, 0);
  set_output(l, 0, op_select(l->g, exceeds(l->g, x, attribute_float(l, "alpha", 1)), x, zero));
}

static Value *elu(Graph *g, Value *x, Value *exponent, double alpha) {
  return unless_negative(g, x, times(g, op_unary(g, SCALAR_EXPM1, exponent), alpha));
}

static void lower_elu(Lowering *l) {
  Value *x = input(l, 0);
  set_output(l, 0, elu(l->g, x, x, attribute_float(l, "alpha", 1)));
}

static void lower_celu(Lowering *l) {
  Value *x = input(l, 0);
  const float alpha = attribute_float(l, "alpha", 1);
  set_output(l, 0, elu(l->g, x, op_binary_number(l->g, SCALAR_DIV, x, alpha), alpha));
}

static void lower_selu(Lowering *l) {
  Value *x = input(l, 0), *y = elu(l->g, x, x, attribute_float(l, "alpha", 1.67326319217681884765625f));
  set_output(l, 0, times(l->g, y, attribute_float(l, "gamma", 1.05070102214813232421875f)));
}

static Value *hard_sigmoid(Graph *g, Value *x, double alpha, double beta) {
  Value *line = op_binary_number(g, SCALAR_ADD, times(g, x, alpha), beta);
  return op_binary_number(g, SCALAR_MIN, op_binary_number(g, SCALAR_MAX, line, 0), 1);
}

static void lower_hard_sigmoid(Lowering *l) {
  const float alpha = attribute_float(l, "alpha", 0.2f), beta = attribute_float(l, "beta", 0.5f);
  set_output(l, 0, hard_sigmoid(l->g, input(l, 0), alpha, beta));
}

static void lower_hard_swish(Lowering *l) {
  Value *x = input(l, 0);
  set_output(l, 0, op_mul(l->g, x, hard_sigmoid(l->g, x, 1.0 / 6, 0.5)));
}

static void lower_softplus(Lowering *l) { set_output(l, 0, softplus(l->g, input(l, 0))); }

static void lower_softsign(Lowering *l) {
  Value *x = input(l, 0);
  set_output(l, 0, op_div(l->g, x, op_binary_number(l->g, SCALAR_ADD, op_unary(l->g, SCALAR_ABS, x), 1)));
}

static void lower_mish(Lowering *l) {
  Value *x = input(l, 0);
  set_output(l, 0, op_mul(l->g, x, op_unary(l->g, SCALAR_TANH, softplus(l->g, x))));
}

static void lower_shrink(Lowering *l) {
  Graph *g = l->g;
  Value *given = input(l, 0), *x = op_cast(g, given, dtype_is_float(given->type) ? given->type : DTYPE_F64);
  const float bias = attribute_float(l, "bias", 0), bound = attribute_float(l, "lambd", 0.5f);
  Value *lowered = op_binary_number(g, SCALAR_SUB, x, bias), *raised = op_binary_number(g, SCALAR_ADD, x, bias);
  Value *zero = op_number(g, x->type, 0), *upper = op_select(g, exceeds(g, x, bound), lowered, zero);
  set_output_as(l, 0, op_select(g, op_binary_number(g, SCALAR_LT, x, -bound), raised, upper), declared_type(l, 0));
}

enum { PLAIN, GATED };

static void set_gated_output(Lowering *l, Value *y) {
  if (l->variant == GATED) {
    Value *linear = input_of_rank(l, 1, y->shape.rank);
    for (int axis = 0; axis < y->shape.rank; ++axis)
      op_check_equal(l->g, y->shape.dims[axis], linear->shape.dims[axis], "the inputs' extents");
    y = op_mul(l->g, y, linear);
  }
  set_output(l, 0, y);
}

static void lower_gelu(Lowering *l) {
  Value *x = input(l, 0);
  const bool approximate = attribute_choice(l, "approximate", "none|tanh");
  set_gated_output(l, approximate ? gelu_tanh(l->g, x) : op_unary(l->g, SCALAR_GELU, x));
}

static void lower_swish(Lowering *l) {
  Value *x = input(l, 0);
  set_gated_output(l, op_mul(l->g, x, op_unary(l->g, SCALAR_SIGMOID, times(l->g, x, attribute_float(l, "alpha", 1)))));
}

static bool never_drops(Lowering *l, Value *ratio, Value *training) {
  SizeList known;
  return value_is_uniform(ratio, 0) || (known_sizes(l, training, &known) && size_is(known.items[0], 0));
}

// The mask has the data's type before opset 10.
static void lower_dropout(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0), *kept = filled(g, DTYPE_BOOL, &x->shape, 1);
  if (l->opset < 12) ignore_attribute(l, "ratio");
  const uint64_t seed = (uint64_t)attribute_int(l, "seed", node_number(l) << 32);
  Value *ratio = scalar_input(l, 1, DTYPE_F32, 0.5), *training = scalar_input(l, 2, DTYPE_BOOL, 0);
  if (!never_drops(l, ratio, training)) {
    Value *zero = op_number(g, x->type, 0);
    ratio = op_select(g, training, op_cast(g, ratio, x->type), zero);
    kept = op_binary(g, SCALAR_LE, ratio, random_uniform(l, &x->shape, x->type, seed));
    x = op_select(g, kept, op_div(g, x, op_sub(g, op_number(g, x->type, 1), ratio)), zero);
  }
  set_output_as(l, 0, x, declared_type(l, 0));
  set_output_as(l, 1, kept, l->opset < 10 ? declared_type(l, 0) : DTYPE_BOOL);
}

enum { SOFTMAX, LOG_SOFTMAX, HARDMAX };

static Value *hardmax(Graph *g, Value *x, int axis) {
  Value *best = op_arg_reduce(g, x, REDUCE_ARGMAX, axis, false);
  return op_cast(g, op_binary(g, SCALAR_EQ, op_iota_along(g, x->shape.dims[axis], axis, x->shape.rank), best), x->type);
}

// Before opset 13, all the axes from `axis` on count as one.
static void lower_softmax(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0);
  const Shape shape = x->shape;
  const int axis = attribute_axis(l, "axis", l->opset < 13 ? 1 : -1, shape.rank);
  if (l->opset < 13) {
    Shape merged = shape;
    merged.rank = axis + 1;
    merged.dims[axis] = shape_product(&shape, axis, shape.rank);
    x = op_reshape(g, x, &merged);
  }
  Value *y = (l->variant == SOFTMAX ? op_softmax : l->variant == LOG_SOFTMAX ? log_softmax : hardmax)(g, x, axis);
  set_output(l, 0, op_reshape(g, y, &shape));
}

const Operator activation_operators[] = {
    {"Celu", 12, .lower = lower_celu},
    {"Dropout", 7, .lower = lower_dropout, .note = "In training mode, the mask is drawn as the random operators draw."},
    {"Elu", 6, .lower = lower_elu},
    {"GeGLU", 29, .lower = lower_gelu, .variant = GATED},
    {"Gelu", 20, .lower = lower_gelu},
    {"HardSigmoid", 6, .lower = lower_hard_sigmoid},
    {"HardSwish", 14, .lower = lower_hard_swish},
    {"Hardmax", 1, .lower = lower_softmax, .variant = HARDMAX},
    {"LeakyRelu", 6, .lower = lower_leaky_relu},
    {"LogSoftmax", 1, .lower = lower_softmax, .variant = LOG_SOFTMAX},
    {"Mish", 18, .lower = lower_mish},
    {"PRelu", 7, .lower = lower_prelu},
    {"Relu", 6, .lower = lower_relu},
    {"Selu", 6, .lower = lower_selu},
    {"Shrink", 9, .lower = lower_shrink},
    {"Sigmoid", 6, .lower = lower_scalar, .variant = SCALAR_SIGMOID},
    {"Softmax", 1, .lower = lower_softmax, .variant = SOFTMAX},
    {"Softplus", 1, .lower = lower_softplus},
    {"Softsign", 1, .lower = lower_softsign},
    {"SwiGLU", 28, .lower = lower_swish, .variant = GATED},
    {"Swish", 24, .lower = lower_swish},
    {"Tanh", 6, .lower = lower_scalar, .variant = SCALAR_TANH},
    {"ThresholdedRelu", 1, .lower = lower_thresholded_relu},
    {0},
};
