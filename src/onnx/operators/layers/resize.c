// Resize and Upsample, one axis after another. Positions are worked out in float64, on vectors as long as one axis.
#include <math.h>

#include "onnx/import/importer.h"
#include "onnx/operators/common/interpolation.h"

typedef enum Mapping {
  HALF_PIXEL,
  HALF_PIXEL_SYMMETRIC,
  PYTORCH_HALF_PIXEL,
  ALIGN_CORNERS,
  ASYMMETRIC,
  TF_HALF_PIXEL,
  CROP_AND_RESIZE
} Mapping;

typedef enum Rounding { TIES_DOWN, TIES_UP, DOWN, UP, UP_IF_SHRINKING } Rounding;

typedef struct Method {
  Interpolation kind;
  Mapping mapping;
  Rounding rounding;
  double sharpness, extrapolation;
  bool antialias, exclude_outside;
} Method;

typedef struct ResizedAxis {
  int axis;
  Size from, to;
  Value *numerator, *denominator; // of the scale, kept apart so that a position that is whole comes out whole
  bool float_scale;               // the scale is a float32 from the model
  bool unchanged;
  int64_t factor;     // the scale, where that is a whole number above 1; or else 0
  Size shrinkage;     // at least 1 / scale
  Value *start, *end; // of the region, under CROP_AND_RESIZE
} ResizedAxis;

typedef struct ResizedAxes {
  int count;
  ResizedAxis items[MAX_RANK];
} ResizedAxes;

static Value *real_size(Graph *g, Size size) { return size_as(g, size, DTYPE_F64); }

static Value *unscaled(Graph *g, const Method *method, const ResizedAxis *a, Value *position) {
  Value *source = op_div(g, op_mul(g, position, a->denominator), a->numerator);
  // A float32 0.6 is a little more than 0.6. At float32's precision, 3 / 0.6 is 5 as its author meant, not just under.
  const bool rounds = a->float_scale && method->kind == INTERPOLATE_NEAREST;
  return rounds ? op_cast(g, op_cast(g, source, DTYPE_F32), DTYPE_F64) : source;
}

static Value *source_positions(Graph *g, const Method *method, const ResizedAxis *a) {
  Value *target = op_cast(g, op_iota(g, a->to), DTYPE_F64), *last = real_size(g, size_plus(a->from, -1));
  Value *several = size_as(g, size_less(ONE, a->to), DTYPE_BOOL);
  if (method->mapping == ASYMMETRIC) return unscaled(g, method, a, target);
  if (method->mapping == ALIGN_CORNERS || method->mapping == CROP_AND_RESIZE) {
    Value *spread = with_size(g, SCALAR_DIV, op_mul(g, target, last), size_max(size_plus(a->to, -1), ONE));
    if (method->mapping == ALIGN_CORNERS) return spread;
    spread = op_select(g, several, spread, times(g, last, 0.5));
    return op_add(g, op_mul(g, spread, op_sub(g, a->end, a->start)), op_mul(g, a->start, last));
  }
  Value *centres = plus(g, target, 0.5);
  if (method->mapping == TF_HALF_PIXEL) return unscaled(g, method, a, centres);
  if (method->mapping == HALF_PIXEL_SYMMETRIC) {
    Value *from_middle = op_sub(g, centres, times(g, real_size(g, a->to), 0.5));
    return op_add(g, unscaled(g, method, a, from_middle), times(g, last, 0.5));
  }
  Value *positions = plus(g, unscaled(g, method, a, centres), -0.5);
  return method->mapping == PYTORCH_HALF_PIXEL ? or_else(g, several, positions, 0) : positions;
}

static Value *nearest(Graph *g, const Method *method, const ResizedAxis *a, Value *x, Value *positions) {
  const double shift = method->rounding == TIES_DOWN ? -0.5 : method->rounding == TIES_UP ? 0.5 : 0;
  Value *shifted = plus(g, positions, shift);
  const bool upwards = method->rounding == TIES_DOWN || method->rounding == UP;
  Value *whole = op_unary(g, upwards ? SCALAR_CEIL : SCALAR_FLOOR, shifted);
  if (method->rounding == UP_IF_SHRINKING)
    whole = op_select(g, is_less(g, a->numerator, a->denominator), op_unary(g, SCALAR_CEIL, shifted), whole);
  return op_take(g, x, op_cast(g, clamp_index(g, whole, a->from), DTYPE_I32), a->axis);
}

// True if the nearest source of each position is that position over the factor, rounded down.
static bool only_repeats(const Method *method, const ResizedAxis *a) {
  if (method->kind != INTERPOLATE_NEAREST || !a->factor) return false;
  const bool rounds = method->rounding == TIES_DOWN || method->rounding == TIES_UP;
  if (method->mapping == ASYMMETRIC || method->mapping == TF_HALF_PIXEL) return !rounds && method->rounding != UP;
  return rounds && method->mapping <= PYTORCH_HALF_PIXEL;
}

static Value *interpolated(Graph *g, const Method *method, const ResizedAxis *a, Value *x, Value *positions) {
  Taps taps = taps_around(g, method->kind, positions, method->sharpness);
  Value *total = NULL, *result = NULL;
  for (Tap *tap = taps.items; method->exclude_outside && tap < taps.items + taps.count; ++tap) {
    tap->weight = or_else(g, is_within(g, tap->index, a->from), tap->weight, 0);
    total = sum_of(g, total, tap->weight);
  }
  if (total) total = or_else(g, op_binary_number(g, SCALAR_NE, total, 0), total, 1);
  for (const Tap *tap = taps.items; tap < taps.items + taps.count; ++tap) {
    Value *weight = op_cast(g, total ? op_div(g, tap->weight, total) : tap->weight, x->type);
    Value *elements = op_take(g, x, op_cast(g, clamp_index(g, tap->index, a->from), DTYPE_I32), a->axis);
    result = sum_of(g, result, op_mul(g, elements, along_axis(g, weight, a->axis, x->shape.rank)));
  }
  return result;
}

// When shrinking, the filter widens by 1 / scale, so its taps get an axis of their own.
static Value *antialiased(Graph *g, const Method *method, const ResizedAxis *a, Value *x, Value *positions) {
  const Size reach = size_times(size_max(a->shrinkage, ONE), method->kind == INTERPOLATE_CUBIC ? 2 : 1);
  const Size count = size_times(reach, 2);
  positions = op_unsqueeze(g, positions, 1);
  Value *steps = op_cast(g, with_size(g, SCALAR_SUB, op_iota(g, count), size_plus(reach, -1)), DTYPE_F64);
  Value *sources = op_add(g, op_unary(g, SCALAR_FLOOR, positions), steps);
  Value *scale = op_binary_number(g, SCALAR_MIN, op_div(g, a->numerator, a->denominator), 1);
  Value *distances = op_mul(g, op_unary(g, SCALAR_ABS, op_sub(g, sources, positions)), scale);
  Value *weights = interpolation_weight(g, method->kind, distances, method->sharpness);
  if (method->exclude_outside) weights = or_else(g, is_within(g, sources, a->from), weights, 0);
  Value *total = op_reduce(g, weights, REDUCE_SUM, 1u << 1);
  weights = op_cast(g, op_div(g, weights, or_else(g, op_binary_number(g, SCALAR_NE, total, 0), total, 1)), x->type);
  for (int axis = a->axis + 1; axis < x->shape.rank; ++axis) weights = op_unsqueeze(g, weights, 2);
  Value *elements = op_take(g, x, op_cast(g, clamp_index(g, sources, a->from), DTYPE_I32), a->axis);
  return op_squeeze(g, op_reduce(g, op_mul(g, elements, weights), REDUCE_SUM, 1u << (a->axis + 1)), a->axis + 1);
}

static Value *resize(Graph *g, const Method *method, const ResizedAxes *axes, Value *x) {
  const DType type = x->type;
  Value *inside = NULL;
  for (const ResizedAxis *a = axes->items + axes->count; a-- > axes->items;) {
    if (a->unchanged) continue;
    op_check(g, size_max(size_less(size_of(0), a->from), size_equal(a->to, size_of(0))), "an empty axis cannot grow");
    op_check(g, size_less(a->from, size_of(INT32_MAX)), "a resized axis has 2^31 elements or more");
    if (only_repeats(method, a)) {
      Value *sources = op_binary_number(g, SCALAR_DIV, op_iota(g, a->to), (double)a->factor);
      x = op_take(g, x, op_cast(g, sources, DTYPE_I32), a->axis);
      continue;
    }
    Value *positions = source_positions(g, method, a);
    if (method->kind == INTERPOLATE_NEAREST)
      x = nearest(g, method, a, x, positions);
    else
      x = (method->antialias ? antialiased : interpolated)(g, method, a, to_real(g, x), positions);
    if (method->mapping != CROP_AND_RESIZE) continue;
    Value *within = both(g, is_at_most(g, op_number(g, DTYPE_F64, 0), positions),
                         with_size(g, SCALAR_LE, positions, size_plus(a->from, -1)));
    inside = both(g, inside, along_axis(g, within, a->axis, x->shape.rank));
  }
  if (inside) x = or_else(g, inside, x, method->extrapolation);
  return x->type == type ? x : from_real(g, x, type);
}

// ---- The new extents ----

static int64_t whole_factor(const ResizedAxis *a, double scale) {
  enum { LARGEST = 64 };
  const bool whole = scale > 1 && scale <= LARGEST && scale == floor(scale);
  return whole && size_same(a->to, size_times(a->from, (int64_t)scale)) ? (int64_t)scale : 0;
}

static int64_t scaled_extent(int64_t from, float scale) {
  const float to = floorf((float)from * scale);
  if (!(to < (float)MOST_EXTENT)) fail(FERRULE_LIMIT_EXCEEDED, "the scale %g makes an axis too long", scale);
  return from < 1 << 24 ? (int64_t)to : (int64_t)((double)from * scale);
}

// floor(from * scale), as an expression of `from`, if a small fraction does exactly what the float32 product does.
static bool scaled_size(Size from, float scale, Size *to) {
  enum { LARGEST_DENOMINATOR = 1024, EXTENTS_TRIED = 1 << 16 };
  if (size_is_constant(from)) {
    *to = size_of(scaled_extent(from.constant, scale));
    return true;
  }
  for (int64_t denominator = 1; denominator <= LARGEST_DENOMINATOR && scale < 1e6f; ++denominator) {
    const int64_t numerator = llround((double)scale * (double)denominator);
    if ((float)((double)numerator / (double)denominator) != scale) continue;
    *to = size_div(size_times(from, numerator), size_of(denominator));
    if (!(denominator & (denominator - 1))) return true;
    if (size_upper_bound(from) > EXTENTS_TRIED) return false;
    for (int64_t n = max_i64(size_lower_bound(from), 0); n <= size_upper_bound(from); ++n)
      if (n * numerator / denominator != scaled_extent(n, scale)) return false;
    return true;
  }
  return false;
}

static void apply_scales(Lowering *l, Value *scales, ResizedAxes *axes) {
  Graph *g = l->g;
  if (scales->type != DTYPE_F32) INVALID("the scales are %s, not float32", dtype_name(scales->type));
  scales = expect_shape(g, scales, SHAPE(size_of(axes->count)), "the scales");
  HostTensor known;
  const bool all_constant = known_constant(l, scales, &known);
  for (int i = 0; i < axes->count; ++i) {
    ResizedAxis *a = &axes->items[i];
    Value *scale = op_squeeze(g, column(g, scales, 0, i), 0);
    double number = all_constant ? ((const float *)known.data)[i] : 0;
    const bool constant = all_constant || known_number(l, scale, &number);
    if (constant && !(number > 0)) INVALID("the scale %g is not positive", number);
    if (!constant || !scaled_size(a->from, (float)number, &a->to)) {
      Value *to = op_cast(g, with_size(g, SCALAR_MUL, scale, a->from), DTYPE_I64);
      const double most = constant ? ceil((double)size_upper_bound(a->from) * number) + 1 : INFINITY;
      a->to = value_sizes(l, to, "a resized extent", 0, (int64_t)fmin(most, INT32_MAX)).items[0];
    }
    a->numerator = op_cast(g, scale, DTYPE_F64);
    a->denominator = op_number(g, DTYPE_F64, 1);
    a->float_scale = true;
    a->unchanged = constant && number == 1;
    if (constant) a->factor = whole_factor(a, number);
    a->shrinkage =
        constant ? size_of((int64_t)fmin(ceil(1.0 / number), INT32_MAX)) : size_ceil_div(a->from, size_max(a->to, ONE));
  }
}

static void apply_sizes(Lowering *l, int index, ResizedAxes *axes) {
  enum { STRETCH, NOT_LARGER, NOT_SMALLER };
  const int policy = attribute_choice(l, "keep_aspect_ratio_policy", "stretch|not_larger|not_smaller");
  const SizeList sizes = input_sizes(l, index, "a resized extent", 0, INT32_MAX);
  if (sizes.count != axes->count) INVALID("there are %d sizes for %d axes", sizes.count, axes->count);
  Size numerator = ONE, denominator = ONE;
  for (int i = 0; policy != STRETCH && i < axes->count; ++i) {
    const Size own = size_mul(sizes.items[i], denominator), best = size_mul(numerator, axes->items[i].from);
    const Size better = !i ? ONE : policy == NOT_LARGER ? size_less(own, best) : size_less(best, own);
    numerator = size_select(better, sizes.items[i], numerator);
    denominator = size_select(better, axes->items[i].from, denominator);
  }
  for (int i = 0; i < axes->count; ++i) {
    ResizedAxis *a = &axes->items[i];
    if (policy == STRETCH) {
      a->to = numerator = sizes.items[i];
      denominator = a->from;
    } else {
      const Size doubled = size_add(size_times(size_mul(a->from, numerator), 2), denominator);
      a->to = size_div(doubled, size_times(size_max(denominator, ONE), 2));
    }
    a->numerator = real_size(l->g, numerator);
    a->denominator = real_size(l->g, denominator);
    a->unchanged = size_same(numerator, denominator);
    Size ratio;
    if (size_divides(numerator, denominator, &ratio) && size_is_constant(ratio))
      a->factor = whole_factor(a, (double)ratio.constant);
    a->shrinkage = size_ceil_div(denominator, size_max(numerator, ONE));
  }
}

static ResizedAxes choose_axes(const Value *x, IntList listed) {
  axis_mask(listed, x->shape.rank);
  ResizedAxes axes = {.count = listed.count ? listed.count : x->shape.rank};
  for (int i = 0; i < axes.count; ++i) {
    axes.items[i].axis = listed.count ? normalize_axis(listed.items[i], x->shape.rank) : i;
    axes.items[i].from = extent(x, axes.items[i].axis);
  }
  return axes;
}

static void apply_region(Graph *g, Value *region, ResizedAxes *axes) {
  if (region) region = expect_shape(g, region, SHAPE(size_of(2 * (int64_t)axes->count)), "the region");
  for (int i = 0; i < axes->count; ++i) {
    ResizedAxis *a = &axes->items[i];
    a->start = region ? op_cast(g, column(g, region, 0, i), DTYPE_F64) : op_number(g, DTYPE_F64, 0);
    a->end = region ? op_cast(g, column(g, region, 0, axes->count + i), DTYPE_F64) : op_number(g, DTYPE_F64, 1);
    a->unchanged &= !region;
  }
}

// Before opset 13, an empty tensor stands for an absent input.
static Value *unless_empty(Value *x) { return x && !size_is(shape_count(&x->shape), 0) ? x : NULL; }

static void lower_resize(Lowering *l) {
  Method method = {
      .kind = attribute_choice(l, "mode", "nearest|linear|cubic"),
      .mapping = attribute_choice(l, "coordinate_transformation_mode",
                                  "half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|"
                                  "tf_half_pixel_for_nn|tf_crop_and_resize"),
      .rounding = attribute_choice(l, "nearest_mode", "round_prefer_floor|round_prefer_ceil|floor|ceil"),
      .sharpness = attribute_float(l, "cubic_coeff_a", -0.75f),
      .extrapolation = attribute_float(l, "extrapolation_value", 0),
      .antialias = attribute_int(l, "antialias", 0),
      .exclude_outside = attribute_int(l, "exclude_outside", 0),
  };
  Value *x = input(l, 0), *scales = unless_empty(optional_input(l, 2));
  ResizedAxes axes = choose_axes(x, attribute_ints(l, "axes"));
  if (!scales == !unless_empty(optional_input(l, 3))) INVALID("exactly one of scales and sizes must be given");
  if (scales) {
    ignore_attribute(l, "keep_aspect_ratio_policy");
    apply_scales(l, scales, &axes);
  } else {
    apply_sizes(l, 3, &axes);
  }
  if (method.mapping == CROP_AND_RESIZE) apply_region(l->g, unless_empty(optional_input(l, 1)), &axes);
  set_output(l, 0, resize(l->g, &method, &axes, x));
}

// Also Resize in opset 10.
static void lower_upsample(Lowering *l) {
  const bool linear = attribute_choice(l, "mode", "nearest|linear|bilinear");
  const Method method = {linear ? INTERPOLATE_LINEAR : INTERPOLATE_NEAREST, ASYMMETRIC, .rounding = UP_IF_SHRINKING};
  Value *x = input(l, 0), *scales;
  if (l->opset < 9) {
    const FloatList list = attribute_floats(l, "scales");
    const void *data = arena_copy(l->arena, list.items, (size_t)list.count * sizeof(float));
    scales = op_constant(l->g, DTYPE_F32, &SHAPE(size_of(list.count)), data);
  } else {
    scales = input(l, 1);
  }
  ResizedAxes axes = choose_axes(x, (IntList){0});
  apply_scales(l, scales, &axes);
  set_output(l, 0, resize(l->g, &method, &axes, x));
}

const Operator resize_operators[] = {
    {"Resize", 10, 10, .lower = lower_upsample},
    {"Resize", 11, .lower = lower_resize, .note = "Interpolated integers are rounded to the nearest."},
    {"Upsample", 7, .lower = lower_upsample},
    {0},
};
