// Arithmetic, comparisons and logic, element by element.
#include <math.h>
#include <string.h>

#include "onnx/import/lowering.h"

static void lower_unary(Lowering *l) { set_output(l, 0, op_unary(l->g, (ScalarOp)l->variant, input(l, 0))); }

static Value *operand(Lowering *l, int index) {
  if (declared_type(l, index) != declared_type(l, 0))
    fail(FERRULE_INVALID_MODEL, "the operands' types differ: %s and %s", dtype_name(declared_type(l, 0)),
         dtype_name(declared_type(l, index)));
  return input(l, index);
}

static void lower_binary(Lowering *l) {
  Value *a = input(l, 0);
  set_output(l, 0, checking_divisor(l, op_binary(l->g, (ScalarOp)l->variant, a, operand(l, 1)), 1));
}

static void lower_swapped(Lowering *l) {
  Value *a = input(l, 0);
  set_output(l, 0, op_binary(l->g, (ScalarOp)l->variant, operand(l, 1), a));
}

static Value *fold_inputs(Lowering *l, ScalarOp op) {
  Value *result = input(l, 0);
  for (int i = 1; i < l->input_count; ++i) result = op_binary(l->g, op, result, operand(l, i));
  return result;
}

static void lower_variadic(Lowering *l) { set_output(l, 0, fold_inputs(l, (ScalarOp)l->variant)); }

static void lower_mean(Lowering *l) {
  set_output(l, 0, op_binary_number(l->g, SCALAR_DIV, fold_inputs(l, SCALAR_ADD), l->input_count));
}

// Some opsets let these take integers.
static void lower_real_function(Lowering *l) {
  Value *x = input(l, 0);
  Value *real = op_cast(l->g, x, dtype_is_float(x->type) ? x->type : DTYPE_F64);
  set_output(l, 0, op_cast(l->g, op_unary(l->g, (ScalarOp)l->variant, real), x->type));
}

static bool is_reduction(const Value *value, Reduction kind) {
  return value_is(value, OP_REDUCE) && value->node->as.reduce.kind == kind;
}

// If `sum` is sum(exp(x - max(x))) over some axes, x - max(x). Otherwise NULL.
static Value *shifted_logits(Graph *g, Value *sum) {
  if (!is_reduction(sum, REDUCE_SUM) || !node_is_map(sum->node->inputs[0]->node, SCALAR_EXP)) return NULL;
  Value *shifted = sum->node->inputs[0]->node->inputs[0];
  if (!node_is_map(shifted->node, SCALAR_SUB) || !value_is(shifted->node->inputs[1], OP_VIEW)) return NULL;
  const Node *spread = shifted->node->inputs[1]->node;
  Value *largest = spread->inputs[0];
  if (!is_reduction(largest, REDUCE_MAX) || largest->node->inputs[0] != shifted->node->inputs[0] ||
      largest->node->as.reduce.axes != sum->node->as.reduce.axes)
    return NULL;
  const Strided *broadcast = &op_broadcast(g, largest, &shifted->shape)->node->as.view;
  return memcmp(broadcast, &spread->as.view, sizeof *broadcast) != 0 ? NULL : shifted;
}

// A log-softmax that is spelled out gets the accuracy of the operator.
static void lower_log(Lowering *l) {
  Value *x = input(l, 0), *shifted = shifted_logits(l->g, x);
  set_output(l, 0,
             shifted ? log_sum_exp_of_shifted(l->g, shifted, x->node->as.reduce.axes) : op_unary(l->g, SCALAR_LOG, x));
}

static void lower_reciprocal(Lowering *l) {
  Value *x = input(l, 0);
  set_output(l, 0, op_div(l->g, op_number(l->g, x->type, 1), x));
}

static void lower_pow(Lowering *l) {
  Graph *g = l->g;
  Value *base = input(l, 0), *exponent = input(l, 1);
  DType type = base->type;
  if (!dtype_is_float(type) && exponent->type != type) type = dtype_is_float(exponent->type) ? DTYPE_F64 : DTYPE_I64;
  Value *wide = op_cast(g, base, type);
  set_output_as(l, 0, op_binary(g, SCALAR_POW, wide, op_cast(g, exponent, type)), declared_type(l, 0));
}

static Value *is_negative(Graph *g, Value *x) { return op_binary_number(g, SCALAR_LT, x, 0); }

static void lower_mod(Lowering *l) {
  Graph *g = l->g;
  Value *a = input(l, 0), *b = operand(l, 1), *rest = checking_divisor(l, op_binary(g, SCALAR_REM, a, b), 1);
  if (!attribute_int(l, "fmod", 0) && dtype_info(a->type)->kind != KIND_UNSIGNED) {
    Value *nonzero = op_binary_number(g, SCALAR_NE, rest, 0), *negative = is_negative(g, b);
    Value *wrong_sign = op_binary(g, SCALAR_AND, nonzero, op_binary(g, SCALAR_XOR, is_negative(g, rest), negative));
    rest = op_select(g, wrong_sign, op_add(g, rest, b), rest);
    if (dtype_is_float(a->type))
      rest = op_select(g, nonzero, rest, op_select(g, negative, op_number(g, a->type, -0.0), op_number(g, a->type, 0)));
  }
  set_output(l, 0, rest);
}

static void lower_not(Lowering *l) { set_output(l, 0, logical_not(l->g, input(l, 0))); }

static void lower_bitwise_not(Lowering *l) {
  Value *x = input(l, 0);
  set_output(l, 0, op_binary(l->g, SCALAR_XOR, x, op_integer(l->g, x->type, -1)));
}

static void lower_bit_shift(Lowering *l) {
  if (!has_attribute(l, "direction")) fail(FERRULE_INVALID_MODEL, "attribute 'direction' is missing");
  l->variant = attribute_choice(l, "direction", "LEFT|RIGHT") ? SCALAR_SHR : SCALAR_SHL;
  lower_binary(l);
}

static void lower_is_nan(Lowering *l) {
  Value *x = input(l, 0);
  set_output(l, 0, op_binary(l->g, SCALAR_NE, x, x));
}

static void lower_is_inf(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0);
  const bool positive = attribute_int(l, "detect_positive", 1), negative = attribute_int(l, "detect_negative", 1);
  if (positive && negative) x = op_unary(g, SCALAR_ABS, x);
  set_output(l, 0, op_binary_number(g, SCALAR_EQ, x, positive ? INFINITY : negative ? -INFINITY : NAN));
}

static void lower_where(Lowering *l) {
  Value *condition = input(l, 0), *if_true = input(l, 1);
  set_output(l, 0, op_select(l->g, condition, if_true, input(l, 2)));
}

// Either bound may be absent. A NaN passes through.
static Value *clip_side(Lowering *l, Value *x, ScalarOp op, const char *attribute, int index) {
  if (l->opset < 11)
    return has_attribute(l, attribute) ? op_binary_number(l->g, op, x, attribute_float(l, attribute, 0)) : x;
  return has_input(l, index) ? op_binary(l->g, op, x, scalar_input(l, index, x->type, 0)) : x;
}

static void lower_clip(Lowering *l) {
  set_output(l, 0, clip_side(l, clip_side(l, input(l, 0), SCALAR_MAX, "min", 1), SCALAR_MIN, "max", 2));
}

#define MAP(name, opset, lowering, OP)                                                                                 \
  { name, opset, .lower = (lowering), .variant = SCALAR_##OP }

const Operator elementwise_operators[] = {
    MAP("Abs", 6, lower_unary, ABS),
    MAP("Acos", 7, lower_unary, ACOS),
    MAP("Acosh", 9, lower_unary, ACOSH),
    MAP("Add", 7, lower_binary, ADD),
    MAP("And", 7, lower_binary, AND),
    MAP("Asin", 7, lower_unary, ASIN),
    MAP("Asinh", 9, lower_unary, ASINH),
    MAP("Atan", 7, lower_unary, ATAN),
    MAP("Atanh", 9, lower_unary, ATANH),
    {"BitShift", 11, .lower = lower_bit_shift},
    MAP("BitwiseAnd", 18, lower_binary, AND),
    {"BitwiseNot", 18, .lower = lower_bitwise_not},
    MAP("BitwiseOr", 18, lower_binary, OR),
    MAP("BitwiseXor", 18, lower_binary, XOR),
    MAP("Ceil", 6, lower_unary, CEIL),
    {"Clip", 6, .lower = lower_clip},
    MAP("Cos", 7, lower_unary, COS),
    MAP("Cosh", 9, lower_unary, COSH),
    {"Div", 7, .lower = lower_binary, .variant = SCALAR_DIV},
    MAP("Equal", 7, lower_binary, EQ),
    MAP("Erf", 9, lower_real_function, ERF),
    MAP("Exp", 6, lower_unary, EXP),
    MAP("Expm1", 29, lower_unary, EXPM1),
    MAP("Floor", 6, lower_unary, FLOOR),
    MAP("Greater", 7, lower_swapped, LT),
    MAP("GreaterOrEqual", 12, lower_swapped, LE),
    {"IsInf", 10, .lower = lower_is_inf},
    {"IsNaN", 9, .lower = lower_is_nan},
    MAP("Less", 7, lower_binary, LT),
    MAP("LessOrEqual", 12, lower_binary, LE),
    {"Log", 6, .lower = lower_log},
    MAP("Log1p", 29, lower_unary, LOG1P),
    MAP("Max", 6, lower_variadic, MAX),
    {"Mean", 6, .lower = lower_mean},
    MAP("Min", 6, lower_variadic, MIN),
    {"Mod", 10, .lower = lower_mod},
    MAP("Mul", 7, lower_binary, MUL),
    MAP("Neg", 6, lower_unary, NEG),
    {"Not", 1, .lower = lower_not},
    MAP("Or", 7, lower_binary, OR),
    {"Pow", 7, .lower = lower_pow},
    {"Reciprocal", 6, .lower = lower_reciprocal},
    MAP("Round", 11, lower_unary, ROUND),
    MAP("Sign", 9, lower_unary, SIGN),
    MAP("Sin", 7, lower_unary, SIN),
    MAP("Sinh", 9, lower_unary, SINH),
    MAP("Sqrt", 6, lower_unary, SQRT),
    MAP("Sub", 7, lower_binary, SUB),
    MAP("Sum", 6, lower_variadic, ADD),
    MAP("Tan", 7, lower_unary, TAN),
    {"Where", 9, .lower = lower_where, .flags = TAKES_STORAGE_TYPES},
    MAP("Xor", 7, lower_binary, XOR),
    {0},
};
