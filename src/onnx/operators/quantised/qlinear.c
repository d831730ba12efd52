// ONNX Runtime's QLinear operators: each dequantises, does what the float operator does, and quantises.
#include "onnx/operators/common/quantisation.h"
#include "onnx/operators/common/shorthand.h"

static Value *zero_point_at(Lowering *l, int index, DType type) {
  if (has_input(l, index) && input(l, index)->type != type)
    INVALID("the zero point is %s, not %s", dtype_name(input(l, index)->type), dtype_name(type));
  return scalar_input(l, index, type, 0);
}

static Value *scale_at(Lowering *l, int index) {
  require_positive_scale(l, index, false);
  return op_reshape(l->g, op_cast(l->g, input(l, index), DTYPE_F32), &(Shape){0});
}

// The input at `index` is followed by its scale and its zero point.
static Value *real_input(Lowering *l, int index) {
  Value *x = input(l, index), *scale = scale_at(l, index + 1);
  return op_dequantize(l->g, x, scale, zero_point_at(l, index + 2, x->type));
}

static void set_quantised(Lowering *l, Value *y, int scale_index, DType type) {
  Value *scale = scale_at(l, scale_index);
  set_output(l, 0, op_quantize(l->g, y, scale, zero_point_at(l, scale_index + 1, type), true));
}

static void lower_binary(Lowering *l) {
  Value *a = real_input(l, 0);
  set_quantised(l, op_binary(l->g, (ScalarOp)l->variant, a, real_input(l, 3)), 6, input(l, 0)->type);
}

static void lower_sigmoid(Lowering *l) {
  set_quantised(l, op_unary(l->g, SCALAR_SIGMOID, real_input(l, 0)), 3, input(l, 0)->type);
}

static void lower_leaky_relu(Lowering *l) {
  Graph *g = l->g;
  Value *x = real_input(l, 0), *below = op_binary_number(g, SCALAR_LT, x, 0);
  set_quantised(l, op_select(g, below, times(g, x, attribute_float(l, "alpha", 0.01F)), x), 3, input(l, 0)->type);
}

static void lower_softmax(Lowering *l) {
  Graph *g = l->g;
  Value *x = real_input(l, 0), *y;
  const int axis = attribute_axis(l, "axis", -1, x->shape.rank);
  if (required_int(l, "opset") >= 13) {
    y = op_softmax(g, x, axis);
  } else {
    Value *rows = RESHAPED(g, x, shape_product(&x->shape, 0, axis), shape_product(&x->shape, axis, x->shape.rank));
    y = op_reshape(g, op_softmax(g, rows, 1), &x->shape);
  }
  set_quantised(l, y, 3, input(l, 0)->type);
}

// The variant is true for the global one.
static void lower_pool(Lowering *l) {
  Graph *g = l->g;
  Value *x = real_input(l, 0);
  const int rank = x->shape.rank;
  const bool channels_last = attribute_int(l, "channels_last", 0);
  if (rank < 3) INVALID("the input has rank %d, and needs at least 3", rank);
  if (channels_last) x = move_axis(g, x, rank - 1, 1);
  x = l->variant ? op_div(g, op_reduce(g, x, REDUCE_SUM, (1u << rank) - 4),
                          size_as(g, shape_product(&x->shape, 2, rank), DTYPE_F32))
                 : average_pool(l, x);
  set_quantised(l, channels_last ? move_axis(g, x, 1, rank - 1) : x, 3, input(l, 0)->type);
}

static void lower_concat(Lowering *l) {
  const int count = (l->input_count - 2) / 3;
  if (count < 1 || (l->input_count - 2) % 3)
    INVALID("it takes a scale, a zero point, and then three inputs for each tensor");
  Value **parts = arena_new(l->arena, Value *, count);
  for (int i = 0; i < count; ++i) parts[i] = real_input(l, 2 + 3 * i);
  const int axis = normalize_axis(required_int(l, "axis"), parts[0]->shape.rank);
  set_quantised(l, op_concat(l->g, parts, count, axis), 0, input(l, 2)->type);
}

static void lower_where(Lowering *l) {
  Value *a = real_input(l, 1);
  set_quantised(l, op_select(l->g, input(l, 0), a, real_input(l, 4)), 7, input(l, 1)->type);
}

static Value *per_column(Lowering *l, int index) {
  Value *x = input(l, index);
  return op_reshape(l->g, x, &SHAPE(shape_count(&x->shape)));
}

// The bias is int32, in units of the product.
static void lower_gemm(Lowering *l) {
  enum { A = 0, B = 3, B_SCALE, B_ZERO, BIAS, Y_SCALE, Y_ZERO };
  Graph *g = l->g;
  Value *b = input_of_rank(l, B, 2), *a = real_input(l, A);
  if (a->shape.rank != 2) INVALID("A has rank %d, not 2", a->shape.rank);
  if (attribute_int(l, "transA", 0)) a = op_swap_axes(g, a, 0, 1);
  if (attribute_int(l, "transB", 0)) b = op_swap_axes(g, b, 0, 1);
  require_positive_scale(l, B_SCALE, true);
  Value *b_scale = per_column(l, B_SCALE), *y = op_matmul(g, a, op_dequantize(g, b, b_scale, per_column(l, B_ZERO)));
  if (has_input(l, BIAS))
    y = op_add(g, y, op_mul(g, op_cast(g, input(l, BIAS), DTYPE_F32), op_mul(g, b_scale, scale_at(l, A + 1))));
  y = times(g, y, attribute_float(l, "alpha", 1));
  const DType type = has_input(l, Y_ZERO) ? input(l, Y_ZERO)->type : input(l, A)->type;
  if (has_input(l, Y_SCALE))
    set_quantised(l, y, Y_SCALE, type);
  else
    set_output(l, 0, y);
}

// ---- Products with float results ----

Value *real_operand(Lowering *l, int codes, int scale, int zero_point) {
  Value *x = input(l, codes);
  Value *zero = has_input(l, zero_point) ? input(l, zero_point) : op_number(l->g, x->type, 0);
  return op_dequantize(l->g, x, op_cast(l->g, input(l, scale), DTYPE_F32), zero);
}

static void lower_dynamic_matmul(Lowering *l) {
  Value *a = input(l, 0);
  a = rounded_dynamically(l->g, a, (1u << a->shape.rank) - 1);
  set_output(l, 0, sum_of(l->g, matrix_product(l->g, a, real_operand(l, 1, 2, 3)), optional_input(l, 4)));
}

// Scales that are not per tensor or per column of B multiply the result, as the multiplication that was fused did.
static void lower_integer_matmul(Lowering *l) {
  enum { A, B, A_SCALE, B_SCALE, A_ZERO, B_ZERO, BIAS };
  Graph *g = l->g;
  Value *operands[2], *outside = NULL;
  for (int i = 0; i < 2; ++i) {
    Value *codes = input(l, A + i), *scale = op_cast(g, input(l, A_SCALE + i), DTYPE_F32);
    Value *zero = has_input(l, A_ZERO + i) ? input(l, A_ZERO + i) : op_number(g, codes->type, 0);
    const bool inside = scale->shape.rank <= 1 && (i == B || size_is(shape_count(&scale->shape), 1));
    if (!inside) outside = product_of(g, outside, scale);
    if (i == A) zero = scalar_input(l, A_ZERO, codes->type, 0);
    operands[i] = op_dequantize(g, codes, inside ? scale : op_number(g, DTYPE_F32, 1), zero);
  }
  Value *y = product_of(g, matrix_product(g, operands[A], operands[B]), outside);
  set_output(l, 0, sum_of(g, y, optional_input(l, BIAS)));
}

#define MICROSOFT(function) 1, .lower = (function), .domain = "com.microsoft"

const Operator qlinear_operators[] = {
    {"DynamicQuantizeMatMul", MICROSOFT(lower_dynamic_matmul)},
    {"MatMulIntegerToFloat", MICROSOFT(lower_integer_matmul)},
    {"QGemm", MICROSOFT(lower_gemm)},
    {"QLinearAdd", MICROSOFT(lower_binary), .variant = SCALAR_ADD},
    {"QLinearAveragePool", MICROSOFT(lower_pool)},
    {"QLinearConcat", MICROSOFT(lower_concat)},
    {"QLinearGlobalAveragePool", MICROSOFT(lower_pool), .variant = true},
    {"QLinearLeakyRelu", MICROSOFT(lower_leaky_relu)},
    {"QLinearMul", MICROSOFT(lower_binary), .variant = SCALAR_MUL},
    {"QLinearSigmoid", MICROSOFT(lower_sigmoid)},
    {"QLinearSoftmax", MICROSOFT(lower_softmax)},
    {"QLinearWhere", MICROSOFT(lower_where)},
    {0},
};
