// Layers that work on a tensor's last few axes: convolutions, pooling, resizing and padding.
#include <math.h>

#include "network/emitter.h"

enum { ROUND_DOWN, ROUND_UP, SAME_UPPER, SAME_LOWER, CAFFE_ROUND_DOWN, CAFFE_ROUND_UP };

// ---- The axes before the channels ----

// ONNX has exactly one axis before the channels, where a layer may have any number.
static Name with_one_batch_axis(Emitter *e, Operand x, int spatial_rank) {
  const int before = x.rank - spatial_rank - 1;
  if (before < e->lead) REFUSE("its input has %d axes, but needs at least %d", x.rank - e->lead, spatial_rank + 1);
  if (!before) e->network->lacks_batch_axis = true;
  if (before == 1) return x.name;
  const Name rows = before ? reduced(e, "ReduceProd", extents(e, x.name, 0, before), LIST_OF(0), true) : INTS(e, 1);
  return reshaped(e, x.name, JOINED(e, 0, rows, extents(e, x.name, before, x.rank)));
}

static Name with_own_batch_axes(Emitter *e, Name y, Operand x, int spatial_rank) {
  const int before = x.rank - spatial_rank - 1;
  if (before == 1) return y;
  return reshaped(e, y, JOINED(e, 0, extents(e, x.name, 0, before), extents(e, y, 1, spatial_rank + 2)));
}

// ---- Padding ----

typedef struct Sweep {
  int mode;
  List window, stride, dilation, before, after;
} Sweep;

static Sweep read_sweep(const Emitter *e, const char *window, bool dilates) {
  Sweep s = {.mode = (int)integer_of(e, "padding_mode"), .window = required_list(e, window, -1)};
  const int rank = s.window.count;
  if (!rank) REFUSE("its window has no axes");
  s.stride = required_list(e, "stride_nd", rank);
  s.dilation = dilates ? required_list(e, "dilation_nd", rank) : list_repeat(rank, 1);
  s.before = required_list(e, "pre_padding", rank);
  s.after = s.mode >= CAFFE_ROUND_DOWN ? s.before : required_list(e, "post_padding", rank);
  for (int axis = 0; axis < rank; ++axis)
    if (s.window.items[axis] < 1 || s.stride.items[axis] < 1 || s.dilation.items[axis] < 1)
      REFUSE("its window, strides and dilations must be above 0");
  return s;
}

static bool is_same(const Sweep *s) { return s->mode == SAME_UPPER || s->mode == SAME_LOWER; }
static bool rounds_up(const Sweep *s) { return s->mode == ROUND_UP || s->mode == CAFFE_ROUND_UP; }
static int64_t reach(const Sweep *s, int axis) {
  return checked_mul(s->window.items[axis] - 1, s->dilation.items[axis]) + 1;
}

static Name with_sweep(Emitter *e, Name node, const Sweep *s) {
  with_list(e, with_list(e, node, "kernel_shape", s->window), "strides", s->stride);
  if (is_same(s)) return with_text(e, node, "auto_pad", s->mode == SAME_UPPER ? "SAME_UPPER" : "SAME_LOWER");
  return with_list(e, node, "pads", list_join(s->before, s->after));
}

// ---- Convolutions ----

static Name filter_of(Emitter *e, DType type, List shape) {
  return has_operand(e, 1) ? converted(e, parameter_at(e, 1), type) : weights_of(e, "kernel", type, shape);
}

static Name bias_of(Emitter *e, DType type, int64_t count) {
  if (has_operand(e, 2)) return reshaped(e, converted(e, parameter_at(e, 2), type), INTS(e, count));
  return weights_count(e, "bias") ? weights_of(e, "bias", type, LIST_OF(count)) : NULL;
}

static void emit_filter(Emitter *e, const char *op_type, Sweep *s, bool is_transposed) {
  const Operand x = operand_at(e, 0);
  const Name input = with_one_batch_axis(e, x, s->window.count);
  const int64_t channels = x.dims[x.rank - s->window.count - 1];
  const int64_t maps = integer_of(e, "num_output_maps"), groups = integer_of(e, "num_groups");
  if (channels < 0 && !has_operand(e, 1)) REFUSE("the number of its input's channels must not vary");
  if (groups < 1 || maps < 1 || maps % groups || (channels >= 0 && channels % groups))
    REFUSE("%" PRId64 " groups do not divide %" PRId64 " channels and %" PRId64 " maps", groups, channels, maps);
  const List sides = is_transposed ? LIST_OF(channels, maps / groups) : LIST_OF(maps, channels / groups);
  const Name filter = filter_of(e, x.type, list_join(sides, s->window)), bias = bias_of(e, x.type, maps);
  const Name y = with_sweep(e, NODE(e, op_type, input, filter, bias), s);
  with_int(e, with_list(e, y, "dilations", s->dilation), "group", groups);
  set_result(e, 0, with_own_batch_axes(e, y, x, s->window.count));
}

static void emit_convolution(Emitter *e) {
  Sweep s = read_sweep(e, "kernel_size_nd", true);
  for (int axis = 0; rounds_up(&s) && axis < s.window.count; ++axis) s.after.items[axis] += s.stride.items[axis] - 1;
  emit_filter(e, "Conv", &s, false);
}

static void emit_deconvolution(Emitter *e) {
  Sweep s = read_sweep(e, "kernel_size_nd", true);
  for (int axis = 0; is_same(&s) && axis < s.window.count; ++axis) {
    const int64_t total = max_i64(reach(&s, axis) - s.stride.items[axis], 0);
    s.before.items[axis] = s.mode == SAME_UPPER ? total / 2 : total - total / 2;
    s.after.items[axis] = total - s.before.items[axis];
  }
  s.mode = ROUND_DOWN;
  emit_filter(e, "ConvTranspose", &s, true);
}

// The last three axes are the features, and become [outputs, 1, 1].
static void emit_fully_connected(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const int64_t outputs = integer_of(e, "num_output_channels"), *last = x.dims + x.rank;
  const Name input = with_one_batch_axis(e, x, 2);
  if (last[-1] < 0 || last[-2] < 0 || last[-3] < 0) REFUSE("the last three extents of its input must not vary");
  const int64_t features = checked_mul(checked_mul(last[-1], last[-2]), last[-3]);
  const Name rows = NODE(e, "Flatten", input);
  Name matrix = filter_of(e, x.type, LIST_OF(outputs, features));
  if (has_operand(e, 1)) matrix = reshaped(e, matrix, INTS(e, outputs, features));
  const Name y = with_int(e, NODE(e, "Gemm", rows, matrix, bias_of(e, x.type, outputs)), "transB", 1);
  set_result(e, 0, with_own_batch_axes(e, NODE(e, "Unsqueeze", y, INTS(e, 2, 3)), x, 2));
}

// ---- Pooling ----

static bool covers_all(const Sweep *s, Operand x) {
  for (int axis = 0; axis < s->window.count; ++axis)
    if (x.dims[x.rank - s->window.count + axis] != s->window.items[axis] || s->before.items[axis] ||
        s->after.items[axis])
      return false;
  return !is_same(s);
}

static Name pooled(Emitter *e, Name x, const Sweep *s, bool is_global, bool averages) {
  if (is_global) return NODE(e, averages ? "GlobalAveragePool" : "GlobalMaxPool", x);
  const Name y =
      with_int(e, with_sweep(e, NODE(e, averages ? "AveragePool" : "MaxPool", x), s), "ceil_mode", rounds_up(s));
  return averages ? with_int(e, y, "count_include_pad", !integer_of(e, "average_count_excludes_padding")) : y;
}

// ONNX leaves out a last window that starts in the far padding. TensorRT keeps it, and only more padding does that
// here.
static void keep_last_window(Sweep *s, Operand x) {
  bool is_dropped = false;
  List after = s->after;
  for (int axis = 0; axis < s->window.count; ++axis) {
    const int64_t extent = x.dims[x.rank - s->window.count + axis], stride = s->stride.items[axis];
    const int64_t room = extent + s->before.items[axis] + after.items[axis] - s->window.items[axis];
    if (extent < 0 || room < 0) return;
    is_dropped |= round_up(room, stride) >= extent + s->before.items[axis];
    after.items[axis] += round_up(room, stride) - room;
  }
  if (!is_dropped) return;
  s->after = after;
  s->mode = ROUND_DOWN;
}

static void emit_pooling(Emitter *e) {
  enum { MAXIMUM, AVERAGE, BLEND };
  const Operand x = operand_at(e, 0);
  Sweep s = read_sweep(e, "window_size_nd", false);
  const Name input = with_one_batch_axis(e, x, s.window.count);
  if (s.mode == ROUND_UP) keep_last_window(&s, x);
  const int64_t type = integer_of(e, "pooling_type");
  Name y = pooled(e, input, &s, covers_all(&s, x), type == AVERAGE);
  if (type == BLEND) {
    const double share = real_of(e, "blend_factor");
    const Name maximum = NODE(e, "Mul", y, constant_number(e, x.type, 1 - share));
    const Name average = pooled(e, input, &s, covers_all(&s, x), true);
    y = NODE(e, "Add", maximum, NODE(e, "Mul", average, constant_number(e, x.type, share)));
  }
  set_result(e, 0, with_own_batch_axes(e, y, x, s.window.count));
}

static void emit_lrn(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const Name y = with_int(e, NODE(e, "LRN", with_one_batch_axis(e, x, 2)), "size", integer_of(e, "window_size"));
  with_float(e, with_float(e, y, "alpha", real_of(e, "alpha")), "beta", real_of(e, "beta"));
  set_result(e, 0, with_own_batch_axes(e, with_float(e, y, "bias", real_of(e, "k")), x, 2));
}

// Padding may be negative, and then crops.
static void emit_padding(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const List before = required_list(e, "pre_padding_nd", -1), after = required_list(e, "post_padding_nd", before.count);
  if (before.count > x.rank - e->lead) REFUSE("it pads more axes than its input has");
  const List none = list_repeat(x.rank - before.count, 0);
  set_result(e, 0,
             NODE(e, "Pad", x.name, constant_list(e, list_join(list_join(none, before), list_join(none, after)))));
}

// ---- Resizing ----

// TensorRT takes coordinates from the ratio of the extents, which only a whole scale is sure to equal.
static Name resized_by_scales(Emitter *e, Operand x) {
  const ferrule_attribute given = layer_get(e->layer, "scales");
  if (given.kind && given.count != x.rank - e->lead)
    REFUSE("it needs a shape, or a scale for each of %d axes", x.rank - e->lead);
  Name scales[MAX_RANK], sizes[MAX_RANK];
  bool are_whole = true;
  for (int axis = 0; axis < x.rank; ++axis) {
    const float scale = axis < e->lead || !given.kind ? 1 : (float)((const double *)given.values)[axis - e->lead];
    if (!(scale > 0 && scale < 0x1p30f)) REFUSE("it has the scale %g", scale);
    are_whole &= scale == floorf(scale);
    scales[axis] = NODE(e, "Unsqueeze", constant_number(e, DTYPE_F32, scale), INTS(e, 0));
    sizes[axis] =
        x.dims[axis] >= 0 ? INTS(e, (int64_t)((float)x.dims[axis] * scale)) : extents(e, x.name, axis, axis + 1);
    if (x.dims[axis] < 0 && scale != 1)
      sizes[axis] =
          cast_to(e, NODE(e, "Floor", NODE(e, "Mul", cast_to(e, sizes[axis], DTYPE_F32), scales[axis])), DTYPE_I64);
  }
  if (are_whole) return NODE(e, "Resize", x.name, NULL, joined(e, 0, scales, x.rank));
  return NODE(e, "Resize", x.name, NULL, NULL, joined(e, 0, sizes, x.rank));
}

static Name resized(Emitter *e, Operand x) {
  if (!has_operand(e, 1) && !is_set(e, "shape")) return resized_by_scales(e, x);
  Name sizes = has_operand(e, 1) ? converted(e, parameter_at(e, 1), DTYPE_I64)
                                 : constant_list(e, required_list(e, "shape", x.rank - e->lead));
  if (e->lead) sizes = JOINED(e, 0, extents(e, x.name, 0, 1), sizes);
  return NODE(e, "Resize", x.name, NULL, NULL, sizes);
}

static void emit_resize(Emitter *e) {
  static const char *const modes[] = {"nearest", "linear", "cubic"};
  static const char *const roundings[] = {"round_prefer_ceil", "round_prefer_floor", "floor", "ceil"};
  const char *const coordinates[] = {"align_corners", "asymmetric",
                                     integer_of(e, "selector_for_single_pixel") ? "pytorch_half_pixel" : "half_pixel"};
  const Name y = with_text(e, resized(e, operand_at(e, 0)), "mode", modes[integer_of(e, "resize_mode")]);
  with_text(e, y, "coordinate_transformation_mode", coordinates[integer_of(e, "coordinate_transformation")]);
  with_text(e, y, "nearest_mode", roundings[integer_of(e, "nearest_rounding")]);
  with_float(e, y, "cubic_coeff_a", real_of(e, "cubic_coeff"));
  set_result(e, 0, with_int(e, y, "exclude_outside", integer_of(e, "exclude_outside")));
}

static void emit_grid_sample(Emitter *e) {
  static const char *const modes[] = {"nearest", "linear", "cubic"};
  static const char *const paddings[] = {NULL, NULL, "border", "zeros", "reflection"};
  const char *padding = paddings[integer_of(e, "sample_mode")];
  if (!padding) REFUSE("its sample mode must be clamp, fill or reflect");
  const Name y = NODE(e, "GridSample", operand_at(e, 0).name, operand_at(e, 1).name);
  with_text(e, with_text(e, y, "mode", modes[integer_of(e, "interpolation_mode")]), "padding_mode", padding);
  set_result(e, 0, with_int(e, y, "align_corners", integer_of(e, "align_corners")));
}

// ---- The table ----

#define INTERPOLATIONS "nearest|linear|cubic"
// clang-format off
#define SWEEP_PROPERTIES                                                                                               \
  {"stride_nd", .kind = FERRULE_INTEGERS, 1, USUAL_FOR_WINDOW},                                                                \
  {"pre_padding", .kind = FERRULE_INTEGERS, 0, USUAL_FOR_WINDOW},                                                              \
  {"post_padding", .kind = FERRULE_INTEGERS, 0, USUAL_FOR_WINDOW},                                                             \
  {"padding_mode", FERRULE_INTEGER,                                                                                    \
   .choices = "explicit_round_down|explicit_round_up|same_upper|same_lower|caffe_round_down|caffe_round_up"}
// clang-format on

static const Property convolution[] = {{"kernel_size_nd", .kind = FERRULE_INTEGERS},
                                       {"num_output_maps", .kind = FERRULE_INTEGER},
                                       {"num_groups", .kind = FERRULE_INTEGER, 1},
                                       {"kernel", .kind = FERRULE_WEIGHTS},
                                       {"bias", .kind = FERRULE_WEIGHTS},
                                       {"dilation_nd", .kind = FERRULE_INTEGERS, 1, USUAL_FOR_WINDOW},
                                       SWEEP_PROPERTIES,
                                       {0}};
static const Property fully_connected[] = {{"num_output_channels", .kind = FERRULE_INTEGER},
                                           {"kernel", .kind = FERRULE_WEIGHTS},
                                           {"bias", .kind = FERRULE_WEIGHTS},
                                           {0}};
static const Property pooling[] = {{"window_size_nd", .kind = FERRULE_INTEGERS},
                                   {"pooling_type", FERRULE_INTEGER, .choices = "max|average|max_average_blend"},
                                   {"blend_factor", .kind = FERRULE_REAL},
                                   {"average_count_excludes_padding", .kind = FERRULE_INTEGER, 1},
                                   SWEEP_PROPERTIES,
                                   {0}};
static const Property lrn[] = {{"window_size", .kind = FERRULE_INTEGER},
                               {"alpha", .kind = FERRULE_REAL},
                               {"beta", .kind = FERRULE_REAL},
                               {"k", .kind = FERRULE_REAL},
                               {0}};
static const Property padding[] = {
    {"pre_padding_nd", .kind = FERRULE_INTEGERS}, {"post_padding_nd", .kind = FERRULE_INTEGERS}, {0}};
static const Property resize[] = {
    {"shape", FERRULE_INTEGERS, .input = 2, .replaces = "scales"},
    {"scales", FERRULE_REALS, .input = 2, .replaces = "shape"},
    {"resize_mode", FERRULE_INTEGER, .choices = INTERPOLATIONS},
    {"coordinate_transformation", FERRULE_INTEGER, 1, .choices = "align_corners|asymmetric|half_pixel"},
    {"selector_for_single_pixel", FERRULE_INTEGER, .choices = "formula|upper"},
    {"nearest_rounding", FERRULE_INTEGER, 2, .choices = "half_up|half_down|floor|ceil"},
    {"cubic_coeff", .kind = FERRULE_REAL, -0.75},
    {"exclude_outside", .kind = FERRULE_INTEGER},
    {0}};
static const Property grid_sample[] = {{"interpolation_mode", FERRULE_INTEGER, 1, .choices = INTERPOLATIONS},
                                       {"align_corners", .kind = FERRULE_INTEGER},
                                       {"sample_mode", FERRULE_INTEGER, 3, .choices = SAMPLE_MODES},
                                       {0}};

const LayerKind window_kinds[] = {
    {"convolution", "Convolution", .emit = emit_convolution, 1, 3, 1, convolution, true},
    {"deconvolution", "Deconvolution", .emit = emit_deconvolution, 1, 3, 1, convolution, true},
    {"fully_connected", "Fully Connected", .emit = emit_fully_connected, 1, 3, 1, fully_connected, true},
    {"pooling", "Pooling", .emit = emit_pooling, 1, 1, 1, pooling, true},
    {"lrn", "LRN", .emit = emit_lrn, 1, 1, 1, lrn, true},
    {"padding", "Padding", .emit = emit_padding, 1, 1, 1, padding, true},
    {"resize", "Resize", .emit = emit_resize, 1, 2, 1, resize, true},
    {"grid_sample", "GridSample", .emit = emit_grid_sample, 2, 2, 1, grid_sample},
    {0},
};
