// Layers that work on each element alone.
#include <math.h>

#include "network/emitter.h"

// ---- Activations ----

enum { RELU, SIGMOID, TANH, LEAKY_RELU, ELU, SELU, SOFTSIGN, SOFTPLUS, CLIP, HARD_SIGMOID, SCALED_TANH };
enum { THRESHOLDED_RELU = SCALED_TANH + 1, GELU_ERF, GELU_TANH };

typedef struct Activation {
  const char *op_type;
  const char *alpha_name, *beta_name; // of the operator's attributes, or NULL
  double alpha, beta;                 // unless they are set
} Activation;

static const Activation activations[] = {
    [RELU] = {.op_type = "Relu"},
    [SIGMOID] = {.op_type = "Sigmoid"},
    [TANH] = {.op_type = "Tanh"},
    [LEAKY_RELU] = {.op_type = "LeakyRelu", "alpha", NULL, 0.01},
    [ELU] = {.op_type = "Elu", "alpha", NULL, 1},
    [SELU] = {.op_type = "Selu", "alpha", "gamma", 1.6732632423543772, 1.0507009873554805},
    [SOFTSIGN] = {.op_type = "Softsign"},
    [SOFTPLUS] = {.op_type = "Softplus", NULL, NULL, 1, 1},
    [CLIP] = {.op_type = "Clip", NULL, NULL, -INFINITY, INFINITY},
    [HARD_SIGMOID] = {.op_type = "HardSigmoid", "alpha", "beta", 0.2, 0.5},
    [SCALED_TANH] = {.op_type = "Tanh", NULL, NULL, 1, 1},
    [THRESHOLDED_RELU] = {.op_type = "ThresholdedRelu", "alpha", NULL, 1},
    [GELU_ERF] = {.op_type = "Gelu"},
    [GELU_TANH] = {.op_type = "Gelu"},
};

static Name scaled_by(Emitter *e, Name x, DType type, double factor) {
  return factor == 1 ? x : NODE(e, "Mul", x, constant_number(e, type, factor));
}

static void emit_activation(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const int64_t type = integer_of(e, "activation_type");
  const Activation *a = &activations[type];
  const double alpha = is_set(e, "alpha") ? real_of(e, "alpha") : a->alpha;
  const double beta = is_set(e, "beta") ? real_of(e, "beta") : a->beta;
  Name y;
  if (type == CLIP) {
    const Name low = constant_number(e, x.type, alpha);
    y = NODE(e, "Clip", x.name, low, constant_number(e, x.type, beta));
  } else if (type == SOFTPLUS || type == SCALED_TANH) {
    y = scaled_by(e, NODE(e, a->op_type, scaled_by(e, x.name, x.type, beta)), x.type, alpha);
  } else {
    y = NODE(e, a->op_type, x.name);
  }
  if (a->alpha_name) with_float(e, y, a->alpha_name, alpha);
  if (a->beta_name) with_float(e, y, a->beta_name, beta);
  set_result(e, 0, type == GELU_TANH ? with_text(e, y, "approximate", "tanh") : y);
}

static void emit_unary(Emitter *e) {
  static const char *const operators[] = {
      "Exp",  "Log",   "Sqrt",  "Reciprocal", "Abs",  "Neg",   "Sin", "Cos", "Tan",  "Sinh",  "Cosh",  "Asin", "Acos",
      "Atan", "Asinh", "Acosh", "Atanh",      "Ceil", "Floor", "Erf", "Not", "Sign", "Round", "IsInf", "IsNaN"};
  set_result(e, 0, NODE(e, operators[integer_of(e, "op")], operand_at(e, 0).name));
}

// ---- Two and three operands ----

// An implicit batch would be matched with another axis.
static void require_same_rank(const Emitter *e, Operand a, Operand b) {
  if (e->lead && a.rank != b.rank) REFUSE("its inputs have %d and %d axes", a.rank - 1, b.rank - 1);
}

static void emit_elementwise(Emitter *e) {
  enum { FLOOR_DIV = 7 };
  static const char *const operators[] = {"Add", "Mul", "Max", "Min", "Sub",   "Div",     "Pow",
                                          "Div", "And", "Or",  "Xor", "Equal", "Greater", "Less"};
  const Operand first = operand_at(e, 0), second = operand_at(e, 1);
  require_same_rank(e, first, second);
  const DType type = common_type(first.type, second.type);
  const int64_t op = integer_of(e, "op");
  Name a = converted(e, first, type);
  const Name b = converted(e, second, type);
  if (op == FLOOR_DIV && !dtype_is_float(type)) a = NODE(e, "Sub", a, NODE(e, "Mod", a, b));
  const Name y = NODE(e, operators[op], a, b);
  set_result(e, 0, op == FLOOR_DIV && dtype_is_float(type) ? NODE(e, "Floor", y) : y);
}

static void emit_parametric_relu(Emitter *e) {
  const Operand x = operand_at(e, 0), slope = operand_at(e, 1);
  require_same_rank(e, x, slope);
  set_result(e, 0, NODE(e, "PRelu", x.name, converted(e, slope, x.type)));
}

static void emit_select(Emitter *e) {
  const Operand condition = operand_at(e, 0), a = operand_at(e, 1), b = operand_at(e, 2);
  require_same_rank(e, condition, a);
  require_same_rank(e, a, b);
  const DType type = common_type(a.type, b.type);
  const Name chosen = converted(e, a, type);
  set_result(e, 0, NODE(e, "Where", condition.name, chosen, converted(e, b, type)));
}

// ---- Scaling ----

static bool are_all_ones(const Emitter *e, const char *name) {
  const int64_t count = weights_count(e, name);
  const ferrule_tensor *weights = layer_get(e->layer, name).values;
  if (count && weights_bytes((DType)weights->dtype, 2) == 1) return false;
  for (int64_t i = 0; i < count; ++i)
    if (element_get_double((DType)weights->dtype, weights->data, i) != 1) return false;
  return true;
}

// (x * scale + shift) ^ power. Weights that are not given change nothing.
static void emit_scale(Emitter *e) {
  enum { UNIFORM, CHANNEL, ELEMENTWISE };
  const Operand x = operand_at(e, 0);
  const int64_t mode = integer_of(e, "mode");
  List shape = {0};
  for (int axis = mode == UNIFORM ? x.rank : axis_of(e, "channel_axis", x.rank); axis < x.rank; ++axis)
    list_add(&shape, mode == ELEMENTWISE || !shape.count ? x.dims[axis] : 1);
  if (mode == CHANNEL && shape.items[0] < 0)
    shape.items[0] = max_i64(weights_count(e, "scale"), weights_count(e, "shift"));
  Name y = x.name;
  if (weights_count(e, "scale")) y = NODE(e, "Mul", y, weights_of(e, "scale", x.type, shape));
  if (weights_count(e, "shift")) y = NODE(e, "Add", y, weights_of(e, "shift", x.type, shape));
  if (!are_all_ones(e, "power")) y = NODE(e, "Pow", y, weights_of(e, "power", x.type, shape));
  set_result(e, 0, y);
}

// ---- Types ----

// Between a float and int8 it only asks for a precision, which the build's own flags decide.
static void emit_identity(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const DType type = (DType)part_integer(&e->layer->part, "output_type.0", x.type);
  set_result(e, 0, type == DTYPE_I8 && dtype_is_float(x.type) ? x.name : converted(e, x, type));
}

// Floats saturate at the ends of an 8-bit integer. With a range, int8 only stands for the same real numbers.
static void emit_cast(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const DType type = (DType)integer_of(e, "to_type");
  if (!dtype_is_float(x.type) || (type != DTYPE_I8 && type != DTYPE_U8)) {
    set_result(e, 0, cast_to(e, x.name, type));
  } else if (type == DTYPE_I8 && part_find(&e->layer->outputs.items[0]->part, "range")) {
    set_result(e, 0, x.name);
  } else {
    const Name low = constant_number(e, DTYPE_F32, type == DTYPE_I8 ? INT8_MIN : 0);
    const Name high = constant_number(e, DTYPE_F32, type == DTYPE_I8 ? INT8_MAX : UINT8_MAX);
    set_result(e, 0, cast_to(e, NODE(e, "Clip", converted(e, x, DTYPE_F32), low, high), type));
  }
}

static void emit_assertion(Emitter *e) {
  assert_all(e, operand_at(e, 0).name, part_text(&e->layer->part, "message", ""));
}

// ---- The table ----

static const Property activation[] = {
    {"activation_type", FERRULE_INTEGER,
     .choices = "relu|sigmoid|tanh|leaky_relu|elu|selu|softsign|softplus|clip|hard_sigmoid|scaled_tanh|"
                "thresholded_relu|gelu_erf|gelu_tanh"},
    {"alpha", .kind = FERRULE_REAL},
    {"beta", .kind = FERRULE_REAL},
    {0}};
static const Property unary[] = {{"op", FERRULE_INTEGER,
                                  .choices = "exp|log|sqrt|recip|abs|neg|sin|cos|tan|sinh|cosh|asin|acos|atan|asinh|"
                                             "acosh|atanh|ceil|floor|erf|not|sign|round|isinf|isnan"},
                                 {0}};
static const Property elementwise[] = {
    {"op", FERRULE_INTEGER, .choices = "sum|prod|max|min|sub|div|pow|floor_div|and|or|xor|equal|greater|less"}, {0}};
static const Property scale[] = {{"mode", FERRULE_INTEGER, .choices = "uniform|channel|elementwise"},
                                 {"shift", .kind = FERRULE_WEIGHTS},
                                 {"scale", .kind = FERRULE_WEIGHTS},
                                 {"power", .kind = FERRULE_WEIGHTS},
                                 {"channel_axis", FERRULE_INTEGER, .usual = USUAL_CHANNEL_AXIS},
                                 {0}};
static const Property cast[] = {{"to_type", FERRULE_INTEGER, DTYPE_F32, .is_type = true}, {0}};
static const Property assertion[] = {{"message", .kind = FERRULE_TEXT}, {0}};

const LayerKind map_kinds[] = {
    {"activation", "Activation", .emit = emit_activation, 1, 1, 1, activation, true},
    {"unary", "Unary", .emit = emit_unary, 1, 1, 1, unary, true},
    {"elementwise", "ElementWise", .emit = emit_elementwise, 2, 2, 1, elementwise, true},
    {"parametric_relu", "Parametric ReLU", .emit = emit_parametric_relu, 2, 2, 1, NULL, true},
    {"select", "Select", .emit = emit_select, 3, 3, 1, NULL, true},
    {"scale", "Scale", .emit = emit_scale, 1, 1, 1, scale, true},
    {"identity", "Identity", .emit = emit_identity, 1, 1, 1, NULL, true},
    {"cast", "Cast", .emit = emit_cast, 1, 1, 1, cast, true},
    {"assertion", "Assertion", .emit = emit_assertion, 1, 1, 0, assertion},
    {0},
};
