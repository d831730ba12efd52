// Quantisation: Q and DQ stay composites, and the integer operators sum exactly in int32.
#include <inttypes.h>
#include <math.h>

#include "onnx/operators/common/quantisation.h"
#include "onnx/operators/common/shorthand.h"

// A variant is the type that an operator quantises to, unless its zero point or an attribute says otherwise.
enum { TENSORRTS = 1 << 8 };

static bool is_single(const Value *x) { return size_is(shape_count(&x->shape), 1); }
static Value *as_scalar(Graph *g, Value *x) { return op_reshape(g, x, &(Shape){0}); }

void require_positive_scale(Lowering *l, int index, bool of_weights) {
  Value *scale = input(l, index);
  HostTensor known;
  if (!known_constant(l, scale, &known)) return;
  const int64_t count = host_tensor_count(&known);
  for (int64_t i = 0; i < count; ++i) {
    const double number = element_get_double(known.type, known.data, i);
    if (isfinite(number) && (number > 0 || (number == 0 && of_weights && count > 1))) continue;
    INVALID("the scale '%s' holds %g, but a scale must be above 0 and finite", scale->name ? scale->name : "?", number);
  }
}

// TensorRT's own operators keep to its parser, not to ONNX.
static bool is_tensorrts(const Lowering *l) { return l->variant & TENSORRTS; }

// A scale of the tensor's own rank is in blocks along the one axis on which it is shorter.
static void infer_blocks(const Value *parameter, const Value *x, int64_t *axis, int64_t *block) {
  if (parameter->shape.rank < 2 || parameter->shape.rank != x->shape.rank) return;
  *block = 1;
  for (int own = 0; own < x->shape.rank; ++own) {
    Size quotient;
    if (size_same(extent(parameter, own), extent(x, own))) continue;
    if (*block > 1 || !size_divides(extent(x, own), extent(parameter, own), &quotient) || !size_is_constant(quotient))
      INVALID("the scale must divide the tensor into whole blocks along one axis");
    *axis = own;
    *block = quotient.constant;
  }
}

// A scale or a zero point, given per tensor, per axis or per block, in a shape that broadcasts to x.
static Value *spread_parameter(Lowering *l, Value *parameter, const Value *x) {
  Graph *g = l->g;
  int64_t block = attribute_int(l, "block_size", 0), given_axis = attribute_int(l, "axis", !is_tensorrts(l));
  if (block < 0) INVALID("block_size is %" PRId64, block);
  if (is_single(parameter)) return as_scalar(g, parameter);
  if (is_tensorrts(l) && !(block && has_attribute(l, "axis"))) infer_blocks(parameter, x, &given_axis, &block);
  const int axis = normalize_axis(given_axis, x->shape.rank);
  const Size size = extent(x, axis);
  const char *what = "a scale or zero point";
  if (!block) return along_axis(g, expect_shape(g, parameter, SHAPE(size), what), axis, x->shape.rank);
  parameter = expect_shape(g, parameter, shape_with(x->shape, axis, size_ceil_div(size, size_of(block))), what);
  if (size_divides(size, size_of(block), NULL)) return repeat_each(g, parameter, axis, size_of(block));
  return op_take(g, parameter, with_size(g, SCALAR_DIV, op_iota(g, size), size_of(block)), axis);
}

static Value *read_scale(Lowering *l, const Value *x) {
  return spread_parameter(l, op_cast(l->g, input(l, 1), DTYPE_F32), x);
}

// TensorRT has no unsigned codes, and takes a uint8 zero point for an int8 one.
static bool has_zero_point(Lowering *l) {
  if (!has_input(l, 2) || !is_tensorrts(l) || input(l, 2)->type != DTYPE_U8) return has_input(l, 2);
  HostTensor known;
  bool zero = known_constant(l, input(l, 2), &known);
  for (int64_t i = 0; zero && i < host_tensor_count(&known); ++i) zero = !element_get_int(known.type, known.data, i);
  if (!zero) INVALID("the zero point is uint8 and not 0, but TensorRT's codes are signed and symmetric");
  return false;
}

static Value *read_zero_point(Lowering *l, const Value *x, DType type) {
  if (!has_zero_point(l)) return op_number(l->g, type, 0);
  if (input(l, 2)->type != type)
    INVALID("the zero point is %s, not %s", dtype_name(declared_type(l, 2)), dtype_name(type));
  return spread_parameter(l, input(l, 2), x);
}

static Value *rounded_to(Graph *g, Value *x, DType type) { return op_cast(g, op_cast(g, x, type), DTYPE_F32); }

static bool is_blocked(Lowering *l) {
  return attribute_int(l, "block_size", 0) || (is_tensorrts(l) && input(l, 1)->shape.rank > 1);
}

static void lower_quantize(Lowering *l) {
  Graph *g = l->g;
  Value *x = op_cast(g, input(l, 0), DTYPE_F32), *scale = read_scale(l, x);
  const DType type =
      attribute_dtype(l, "output_dtype", has_zero_point(l) ? input(l, 2)->type : (DType)(l->variant & ~TENSORRTS));
  if (!is_blocked(l)) require_positive_scale(l, 1, false);
  const DType precision = attribute_dtype(l, "precision", DTYPE_F32);
  if (precision != DTYPE_F32) {
    x = op_cast(g, op_cast(g, x, precision), dtype_info(precision)->widened);
    x = rounded_to(g, op_div(g, x, op_cast(g, op_cast(g, scale, precision), x->type)), precision);
    scale = op_number(g, DTYPE_F32, 1);
  }
  const bool saturate = attribute_int(l, "saturate", 1) || type == DTYPE_F4_E2M1;
  set_output(l, 0, op_quantize(g, x, scale, read_zero_point(l, x, type), saturate));
}

static void lower_dequantize(Lowering *l) {
  Value *q = input(l, 0);
  if (dtype_is_float(q->type) && dtype_bytes(declared_type(l, 0)) > 1)
    INVALID("its input is %s, not codes: the weights have yet to be quantised, which the exporting tool does last",
            dtype_name(declared_type(l, 0)));
  // Tools that pack weights in blocks or in 4 bits use a scale's sign to reach one more code.
  if (!is_blocked(l) && dtype_info(q->type)->highest >= INT8_MAX) require_positive_scale(l, 1, true);
  const DType of_scale = declared_type(l, 1);
  const DType type = attribute_dtype(l, "output_dtype", dtype_bytes(of_scale) > 1 ? of_scale : DTYPE_F32);
  set_output_as(l, 0, op_dequantize(l->g, q, read_scale(l, q), read_zero_point(l, q, q->type)), type);
}

typedef struct Levels {
  Value *scale, *zero_point;
} Levels;

static Levels dynamic_levels(Graph *g, Value *x, unsigned axes) {
  const bool whole = axes == (1u << x->shape.rank) - 1;
  Value *ends[2];
  for (int high = 0; high < 2; ++high) {
    Value *end = op_reduce(g, whole ? flatten_all(g, x) : x, high ? REDUCE_MAX : REDUCE_MIN, whole ? 1 : axes);
    ends[high] = op_binary_number(g, high ? SCALAR_MAX : SCALAR_MIN, whole ? as_scalar(g, end) : end, 0);
  }
  Value *scale = op_binary_number(g, SCALAR_DIV, op_sub(g, ends[1], ends[0]), UINT8_MAX);
  scale = or_else(g, op_binary(g, SCALAR_NE, ends[1], ends[0]), scale, 1);
  return (Levels){scale, from_real(g, op_unary(g, SCALAR_NEG, op_div(g, ends[0], scale)), DTYPE_U8)};
}

Value *rounded_dynamically(Graph *g, Value *x, unsigned axes) {
  const Levels levels = dynamic_levels(g, x, axes);
  return op_dequantize(g, op_quantize(g, x, levels.scale, levels.zero_point, true), levels.scale, levels.zero_point);
}

static void lower_dynamic_quantize(Lowering *l) {
  Value *x = input(l, 0);
  const Levels levels = dynamic_levels(l->g, x, (1u << x->shape.rank) - 1);
  set_output(l, 0, op_quantize(l->g, x, levels.scale, levels.zero_point, true));
  set_output(l, 1, levels.scale);
  set_output(l, 2, levels.zero_point);
}

// ---- Integer products ----

// Input `index` as a scalar, or else running along `axis` of a tensor of that rank. A negative axis counts from the
// end.
static Value *per_channel(Lowering *l, int index, DType type, int axis, int rank) {
  Value *x = op_cast(l->g, input(l, index), type);
  if (is_single(x)) return as_scalar(l->g, x);
  return x->shape.rank == 1 && rank > 1 ? along_axis(l->g, x, normalize_axis(axis, rank), rank) : x;
}

// An operand less its zero point: int32, or float32 for a float8 one.
static Value *centred(Lowering *l, int index, int zero_point, int axis) {
  Value *x = input(l, index);
  x = op_cast(l->g, x, dtype_is_float(x->type) ? DTYPE_F32 : DTYPE_I32);
  return has_input(l, zero_point) ? op_sub(l->g, x, per_channel(l, zero_point, x->type, axis, x->shape.rank)) : x;
}

static Value *integer_matmul(Graph *g, Value *a, Value *b) {
  const DType type = a->type == b->type ? a->type : DTYPE_F32;
  return matrix_product(g, op_cast(g, a, type), op_cast(g, b, type));
}

static void lower_matmul_integer(Lowering *l) {
  Value *a = centred(l, 0, 2, -2);
  set_output(l, 0, integer_matmul(l->g, a, centred(l, 1, 3, -1)));
}

static void lower_conv_integer(Lowering *l) {
  Value *x = centred(l, 0, 2, 1);
  set_output(l, 0, convolve(l, x, centred(l, 1, 3, 0)));
}

enum { A, A_SCALE, A_ZERO, B, B_SCALE, B_ZERO, Y_SCALE, Y_ZERO, BIAS };

static void requantize(Lowering *l, Value *sums, int a_axis, int b_axis) {
  Graph *g = l->g;
  const int rank = sums->shape.rank;
  require_positive_scale(l, A_SCALE, false);
  require_positive_scale(l, B_SCALE, true);
  require_positive_scale(l, Y_SCALE, false);
  Value *a_scale = per_channel(l, A_SCALE, DTYPE_F32, a_axis, rank);
  Value *factor = op_mul(g, a_scale, per_channel(l, B_SCALE, DTYPE_F32, b_axis, rank));
  factor = op_div(g, factor, per_channel(l, Y_SCALE, DTYPE_F32, a_axis, rank));
  Value *zero_point = per_channel(l, Y_ZERO, input(l, Y_ZERO)->type, a_axis, rank);
  set_output(
      l, 0,
      op_quantize(g, op_mul(g, op_cast(g, sums, DTYPE_F32), factor), op_number(g, DTYPE_F32, 1), zero_point, true));
}

static void lower_qlinear_matmul(Lowering *l) {
  Value *a = centred(l, A, A_ZERO, -2);
  requantize(l, integer_matmul(l->g, a, centred(l, B, B_ZERO, -1)), -2, -1);
}

static void lower_qlinear_conv(Lowering *l) {
  Value *x = centred(l, A, A_ZERO, 1), *sums = convolve(l, x, centred(l, B, B_ZERO, 0));
  if (has_input(l, BIAS)) sums = op_add(l->g, sums, along_axis(l->g, input_of_rank(l, BIAS, 1), 1, sums->shape.rank));
  requantize(l, sums, 1, 1);
}

#define QUANTIZE(type) .lower = lower_quantize, .variant = (type), .flags = TAKES_STORAGE_TYPES
#define DEQUANTIZE .lower = lower_dequantize, .flags = TAKES_STORAGE_TYPES
#define TENSORRT_NOTE "The default axis is 0. A scale of the tensor's rank is in blocks."

const Operator quantize_operators[] = {
    {"ConvInteger", 10, .lower = lower_conv_integer},
    {"DequantizeLinear", 10, DEQUANTIZE},
    {"DequantizeLinear", 1, DEQUANTIZE, .domain = "com.microsoft"},
    {"DequantizeLinear", 1, DEQUANTIZE, .variant = TENSORRTS, .domain = "trt", .note = TENSORRT_NOTE},
    {"DynamicQuantizeLinear", 11, .lower = lower_dynamic_quantize},
    {"MatMulInteger", 10, .lower = lower_matmul_integer},
    {"QLinearConv", 10, .lower = lower_qlinear_conv},
    {"QLinearMatMul", 10, .lower = lower_qlinear_matmul, .flags = TAKES_STORAGE_TYPES},
    {"QuantizeLinear", 10, QUANTIZE(DTYPE_U8), .note = "Divides in float32 unless `precision` says otherwise."},
    {"QuantizeLinear", 1, QUANTIZE(DTYPE_U8), .domain = "com.microsoft"},
    {"QuantizeLinear", 1, QUANTIZE(TENSORRTS | DTYPE_I8), .domain = "trt", .note = TENSORRT_NOTE},
    {"TRT_FP8DequantizeLinear", 1, DEQUANTIZE, .variant = TENSORRTS, .domain = "*"},
    {"TRT_FP8QuantizeLinear", 1, QUANTIZE(TENSORRTS | DTYPE_F8_E4M3FN), .domain = "*"},
    {"TRT_INT4DequantizeLinear", 1, DEQUANTIZE, .variant = TENSORRTS, .domain = "*"},
    {"TRT_INT4QuantizeLinear", 1, QUANTIZE(TENSORRTS | DTYPE_I4), .domain = "*"},
    {0},
};
