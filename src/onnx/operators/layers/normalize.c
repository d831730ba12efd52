// Normalisation.
#include <inttypes.h>

#include "onnx/operators/common/layers.h"

static unsigned axes_from(int first, int rank) { return (1u << rank) - (1u << first); }

static Value *channelled_input(Lowering *l) {
  Value *x = input(l, 0);
  if (x->shape.rank < 2) fail(FERRULE_INVALID_MODEL, "the input needs a batch axis and a channel axis");
  return x;
}

// An input with one element for each position along x's axes from 1 up to `end`, in x's type and rank.
static Value *parameter(Lowering *l, int index, const Value *x, int end) {
  Shape shape = x->shape;
  for (int axis = 0; axis < shape.rank; ++axis)
    if (axis < 1 || axis >= end) shape.dims[axis] = size_of(1);
  Value *given = op_cast(l->g, input(l, index), x->type);
  // The parameter's own extent is kept, since it is a constant where x's may vary.
  if (end == 2 && shape.rank > 1)
    shape.dims[1] =
        op_check_equal(l->g, shape_count(&given->shape), shape.dims[1], "a parameter's length and the channels");
  return op_reshape(l->g, given, &shape);
}

static Value *scale_and_shift(Lowering *l, Value *y) {
  y = op_mul(l->g, y, parameter(l, 1, y, 2));
  return op_add(l->g, y, parameter(l, 2, y, 2));
}

static void set_running_statistic(Lowering *l, int index, Value *old, Value *current, float momentum) {
  Graph *g = l->g;
  Value *kept = op_binary_number(g, SCALAR_MUL, old, momentum);
  Value *updated = op_add(g, kept, op_binary_number(g, SCALAR_MUL, current, 1.0 - momentum));
  set_output_as(l, index, op_reshape(g, updated, &input(l, index + 2)->shape), declared_type(l, index + 2));
}

static void lower_batch_normalization(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0);
  const int rank = x->shape.rank, end = l->opset >= 9 || attribute_int(l, "spatial", 1) ? 2 : rank;
  const float epsilon = attribute_float(l, "epsilon", 1e-5f), momentum = attribute_float(l, "momentum", 0.9f);
  Value *mean = parameter(l, 3, x, end), *variance = parameter(l, 4, x, end);
  if (l->opset < 14 && (wants_output(l, 1) || wants_output(l, 2) || wants_output(l, 3) || wants_output(l, 4)))
    fail(FERRULE_UNSUPPORTED, "training outputs are not supported before opset 14");
  if (l->opset >= 14 && attribute_int(l, "training_mode", 0)) {
    const unsigned axes = axes_from(0, rank) & ~2u;
    Value *batch_mean = mean_over(g, x, axes), *centred = op_sub(g, x, batch_mean);
    Value *batch_variance = mean_over(g, op_mul(g, centred, centred), axes);
    set_running_statistic(l, 1, mean, batch_mean, momentum);
    set_running_statistic(l, 2, variance, batch_variance, momentum);
    mean = batch_mean;
    variance = batch_variance;
  }
  Value *deviation = op_unary(g, SCALAR_SQRT, op_binary_number(g, SCALAR_ADD, variance, epsilon));
  Value *factor = op_div(g, parameter(l, 1, x, end), deviation), *bias = parameter(l, 2, x, end);
  Value *shift = op_sub(g, bias, op_mul(g, mean, factor));
  set_output(l, 0, op_add(g, op_mul(g, x, factor), shift));
}

static void lower_instance_normalization(Lowering *l) {
  Value *x = channelled_input(l);
  const float epsilon = attribute_float(l, "epsilon", 1e-5f);
  set_output(l, 0, scale_and_shift(l, standardize(l->g, x, axes_from(2, x->shape.rank), epsilon, NULL, NULL)));
}

// Statistics are never computed in less than float32, or in less than the input's type.
static Value *stashed(Lowering *l, Value *x) {
  return attribute_dtype(l, "stash_type", DTYPE_F32) == DTYPE_F64 ? op_cast(l->g, x, DTYPE_F64) : x;
}

static Value *in_groups(Graph *g, Value *x, int64_t groups) {
  if (groups < 1) fail(FERRULE_INVALID_MODEL, "the number of groups is %" PRId64, groups);
  Shape grouped = SHAPE(x->shape.dims[0], size_of(groups), size_div(x->shape.dims[1], size_of(groups)));
  for (int axis = 2; axis < x->shape.rank; ++axis) shape_append(&grouped, x->shape.dims[axis]);
  return op_reshape(g, x, &grouped);
}

Value *standardize_groups(Graph *g, Value *x, int64_t groups, double epsilon) {
  Value *y = standardize(g, in_groups(g, x, groups), axes_from(2, x->shape.rank + 1), epsilon, NULL, NULL);
  return op_reshape(g, y, &x->shape);
}

// Before opset 21, the scale and the bias have one element for each group.
static void lower_group_normalization(Lowering *l) {
  Graph *g = l->g;
  Value *x = channelled_input(l);
  const int64_t groups = required_int(l, "num_groups");
  Value *y = op_cast(g, standardize_groups(g, stashed(l, x), groups, attribute_float(l, "epsilon", 1e-5f)), x->type);
  set_output(l, 0, op_reshape(g, scale_and_shift(l, l->opset < 21 ? in_groups(g, y, groups) : y), &x->shape));
}

static void lower_layer_normalization(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0), *mean, *inverse_deviation;
  const int rank = x->shape.rank;
  const unsigned axes = axes_from(attribute_axis(l, "axis", -1, rank), rank);
  Value *y = standardize(g, stashed(l, x), axes, attribute_float(l, "epsilon", 1e-5f), &mean, &inverse_deviation);
  y = op_cast(g, y, x->type);
  y = op_mul(g, y, op_broadcast(g, input(l, 1), &x->shape));
  set_output(l, 0, has_input(l, 2) ? op_add(g, y, op_broadcast(g, input(l, 2), &x->shape)) : y);
  set_output_as(l, 1, mean, attribute_dtype(l, "stash_type", DTYPE_F32));
  set_output_as(l, 2, inverse_deviation, attribute_dtype(l, "stash_type", DTYPE_F32));
}

static void lower_rms_normalization(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0), *scale = input(l, 1);
  const int rank = x->shape.rank;
  const unsigned axes = axes_from(attribute_axis(l, "axis", -1, rank), rank);
  Value *y = op_cast(g, rms_normalize(g, stashed(l, x), axes, attribute_float(l, "epsilon", 1e-5f)), scale->type);
  set_output_as(l, 0, op_mul(g, y, op_broadcast(g, scale, &x->shape)), declared_type(l, 1));
}

static void lower_mean_variance_normalization(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0);
  const IntList listed = has_attribute(l, "axes") ? attribute_ints(l, "axes") : (IntList){(int64_t[]){0, 2, 3}, 3};
  const unsigned axes = listed.count ? axis_mask(listed, x->shape.rank) : axes_from(0, x->shape.rank);
  Value *centred = op_sub(g, x, mean_over(g, x, axes));
  Value *deviation = op_unary(g, SCALAR_SQRT, mean_over(g, op_mul(g, centred, centred), axes));
  set_output(l, 0,
             op_div(g, centred, op_binary_number(g, SCALAR_ADD, deviation, attribute_float(l, "epsilon", 1e-9f))));
}

static void lower_lp_normalization(Lowering *l) {
  Graph *g = l->g;
  Value *x = input(l, 0);
  const unsigned axis = 1u << attribute_axis(l, "axis", -1, x->shape.rank);
  const int64_t order = attribute_int(l, "p", 2);
  if (order != 1 && order != 2) fail(FERRULE_INVALID_MODEL, "attribute 'p' is %" PRId64 ", not 1 or 2", order);
  Value *norm = op_reduce(g, order == 1 ? op_unary(g, SCALAR_ABS, x) : op_mul(g, x, x), REDUCE_SUM, axis);
  if (order == 2) norm = op_unary(g, SCALAR_SQRT, norm);
  Value *zero = op_number(g, x->type, 0), *quotient = op_div(g, x, norm);
  set_output(l, 0, op_select(g, op_binary(g, SCALAR_EQ, norm, zero), zero, quotient));
}

// The sum over neighbouring channels is a window, once the channels are a spatial axis.
static void lower_lrn(Lowering *l) {
  Graph *g = l->g;
  Value *x = channelled_input(l);
  const int64_t size = required_int(l, "size");
  if (size < 1 || size > MOST_EXTENT) fail(FERRULE_INVALID_MODEL, "attribute 'size' is %" PRId64, size);
  const Shape planes =
      SHAPE(x->shape.dims[0], size_of(1), x->shape.dims[1], shape_product(&x->shape, 2, x->shape.rank));
  const PoolAttributes pool = {REDUCE_SUM, {2, {size, 1}, {1, 1}, {1, 1}, {size_of((size - 1) / 2)}}};
  Value *sum = op_reshape(g, op_window(g, op_reshape(g, op_mul(g, x, x), &planes), &pool, planes.dims + 2), &x->shape);
  Value *base = op_binary_number(g, SCALAR_MUL, sum, attribute_float(l, "alpha", 1e-4f) / (double)size);
  base = op_binary_number(g, SCALAR_ADD, base, attribute_float(l, "bias", 1));
  set_output(l, 0, op_div(g, x, op_binary_number(g, SCALAR_POW, base, attribute_float(l, "beta", 0.75f))));
}

const Operator normalize_operators[] = {
    {"BatchNormalization", 7, .lower = lower_batch_normalization, .note = "Training outputs from opset 14 on."},
    {"GroupNormalization", 18, .lower = lower_group_normalization},
    {"InstanceNormalization", 6, .lower = lower_instance_normalization},
    {"LRN", 1, .lower = lower_lrn},
    {"LayerNormalization", 1, .lower = lower_layer_normalization,
     .note = "Also before opset 17, as ONNX Runtime writes it."},
    {"LpNormalization", 1, .lower = lower_lp_normalization},
    {"MeanVarianceNormalization", 9, .lower = lower_mean_variance_normalization},
    {"RMSNormalization", 23, .lower = lower_rms_normalization},
    {0},
};
