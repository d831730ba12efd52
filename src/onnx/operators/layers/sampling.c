// Operators that read images at positions given by data: grids, regions and offsets.
#include <float.h>
#include <math.h>

#include "onnx/operators/common/layers.h"

enum { MOST_SAMPLES = 1 << 20 }; // along one side of a region's bin

static Shape spatial_shape(const Value *x) { return shape_part(&x->shape, 2, x->shape.rank); }

// ---- Grids ----

static Taps taps_reflected(Graph *g, Taps taps, Size size, bool align_corners) {
  const Size period = size_max(size_times(size_plus(size, -align_corners), 2), ONE);
  for (Tap *tap = taps.items; tap < taps.items + taps.count; ++tap) {
    Value *phase = wrap_index(g, tap->index, period);
    Value *returning = op_sub(g, op_size(g, size_plus(period, align_corners - 1)), phase);
    tap->index = op_binary(g, SCALAR_MIN, phase, returning);
  }
  return taps;
}

Value *sample_grid(Graph *g, Value *x, Value *grid, Interpolation kind, GridPadding padding, bool align_corners) {
  const Shape image = spatial_shape(x), points = shape_part(&grid->shape, 1, grid->shape.rank - 1);
  const Size batch = extent(x, 0), channels = extent(x, 1), axes = size_of(image.rank);
  grid = expect_shape(g, grid, shape_join(shape_join(SHAPE(batch), points), SHAPE(axes)), "the grid");
  grid = RESHAPED(g, grid, batch, ONE, shape_count(&points), axes);

  Taps taps[MAX_RANK];
  for (int axis = 0; axis < image.rank; ++axis) {
    const Size size = image.dims[axis];
    Value *shifted = plus(g, op_squeeze(g, column(g, grid, 3, image.rank - 1 - axis), 3), 1);
    Value *scaled = with_size(g, SCALAR_MUL, shifted, size_plus(size, -align_corners));
    const Taps around = taps_around(g, kind, times(g, plus(g, scaled, align_corners - 1), 0.5), -0.75);
    taps[axis] = padding == GRID_ZEROS    ? taps_zero_padded(g, around, size)
                 : padding == GRID_BORDER ? taps_clamped(g, around, size)
                                          : taps_reflected(g, around, size, align_corners);
  }
  Value *table = RESHAPED(g, kind == INTERPOLATE_NEAREST ? x : to_real(g, x), batch, channels, shape_count(&image));
  const Shape shape = shape_join(SHAPE(batch, channels), points);
  return op_cast(g, op_reshape(g, blend_taps(g, table, image, taps, SCALAR_ADD), &shape), x->type);
}

static void lower_grid_sample(Lowering *l) {
  static const Interpolation kinds[] = {INTERPOLATE_LINEAR, INTERPOLATE_NEAREST, INTERPOLATE_CUBIC, INTERPOLATE_LINEAR,
                                        INTERPOLATE_CUBIC};
  const Interpolation kind = kinds[attribute_choice(l, "mode", "linear|nearest|cubic|bilinear|bicubic")];
  const GridPadding padding = attribute_choice(l, "padding_mode", "zeros|border|reflection");
  Value *x = input_of_least_rank(l, 0, 3), *grid = input_of_rank(l, 1, x->shape.rank);
  set_output(l, 0, sample_grid(l->g, x, grid, kind, padding, attribute_int(l, "align_corners", 0)));
}

static void lower_affine_grid(Lowering *l) {
  Graph *g = l->g;
  const bool align_corners = attribute_int(l, "align_corners", 0);
  const SizeList size = input_sizes(l, 1, "an extent of the grid", 0, INT32_MAX);
  if (size.count != 4 && size.count != 5) INVALID("the size has %d elements, not 4 or 5", size.count);
  const int axes = size.count - 2, rank = axes + 2;
  Value *theta = input_of_rank(l, 0, 3);
  const DType type = theta->type;
  op_check_equal(g, extent(theta, 0), size.items[0], "the batches of theta and of the size");
  theta = expect_shape(g, theta, SHAPE(extent(theta, 0), size_of(axes), size_of(axes + 1)), "theta");
  theta = op_cast(g, theta, DTYPE_F64);
  for (int axis = 0; axis < axes; ++axis) theta = op_unsqueeze(g, theta, 1);

  Value *grid = op_squeeze(g, column(g, theta, rank, axes), rank);
  for (int axis = 0; axis < axes; ++axis) {
    const Size count = size.items[2 + axis];
    Value *doubled = times(g, op_cast(g, op_iota_along(g, count, 1 + axis, rank), DTYPE_F64), 2);
    const Size span = size_max(size_plus(count, -align_corners), ONE);
    Value *coordinate = plus(g, with_size(g, SCALAR_DIV, plus(g, doubled, !align_corners), span), -1);
    grid = op_add(g, grid, op_mul(g, coordinate, op_squeeze(g, column(g, theta, rank, axes - 1 - axis), rank)));
  }
  set_output(l, 0, op_cast(g, grid, type));
}

// ---- Regions ----
//
// Samples are laid out as [region, channel, bin row, bin column, sample row, sample column].

enum { SAMPLE_RANK = 6, BIN_AXIS = 2, SAMPLE_AXIS = 4, SAMPLE_AXES = 3 << SAMPLE_AXIS };

static Value *region_field(Graph *g, Value *regions, int field) {
  return along_axis(g, op_squeeze(g, column(g, regions, 1, field), 1), 0, SAMPLE_RANK);
}

static Value *counting(Graph *g, Size count, int axis, DType type) {
  return op_cast(g, op_iota_along(g, count, axis, SAMPLE_RANK), type);
}

// The largest of the counts, and at least 1.
static Size most_samples(Lowering *l, Value *counts) {
  Value *most = op_reduce(l->g, flatten_all(l->g, op_cast(l->g, counts, DTYPE_I64)), REDUCE_MAX, 1);
  return value_sizes(l, op_binary_number(l->g, SCALAR_MAX, most, 1), "the samples in a bin", 1, MOST_SAMPLES).items[0];
}

// `taps` are for the batch, the rows and the columns.
static Value *sample_regions(Graph *g, Value *x, const Taps *taps, ScalarOp combine) {
  const Shape extents = SHAPE(extent(x, 0), extent(x, 2), extent(x, 3));
  Value *table = RESHAPED(g, op_swap_axes(g, x, 0, 1), ONE, extent(x, 1), ONE, ONE, ONE, shape_count(&extents));
  return blend_taps(g, table, extents, taps, combine);
}

Planes planes_of(Lowering *l, Value *x, Value *images, int index, int data) {
  Graph *g = l->g;
  const Size pixels = shape_product(&x->shape, 2, 4);
  return (Planes){RESHAPED(g, op_swap_axes(g, x, 0, 1), extent(x, 1), size_mul(extent(x, 0), pixels)),
                  with_size(g, SCALAR_MUL, checked_below(l, images, extent(x, 0), index, data), pixels),
                  {op_size(g, extent(x, 2)), op_size(g, extent(x, 3))}};
}

static Value *for_each_region(Graph *g, Value *x) { return x->shape.rank ? along_axis(g, x, 0, SAMPLE_RANK) : x; }

// A position within a pixel of the picture reads its edge, and one further out reads 0.
static Taps taps_near(Graph *g, Value *position, Value *side) {
  Value *last = plus(g, side, -1), *zero = op_number(g, position->type, 0);
  Value *near = both(g, is_at_most(g, op_number(g, position->type, -1), position),
                     is_at_most(g, position, op_cast(g, side, position->type)));
  Taps taps = taps_around(g, INTERPOLATE_LINEAR, clamp_between(g, position, zero, op_cast(g, last, position->type)), 0);
  taps.items[1].index = op_binary(g, SCALAR_MIN, taps.items[1].index, last);
  taps.items[0].inside = taps.items[1].inside = near;
  return taps;
}

Value *align_regions(Lowering *l, Planes planes, Value *corners, RegionAlignment how) {
  Graph *g = l->g;
  const bool takes_max = how.pooling != REGION_MEAN, adapts = how.samples <= 0;
  if (how.samples > MOST_SAMPLES) fail(FERRULE_LIMIT_EXCEEDED, "sampling_ratio is above %d", MOST_SAMPLES);
  Taps taps[2];
  Value *used = NULL, *samples_in_bin = NULL;
  for (int axis = 0; axis < 2; ++axis) {
    Value *start = region_field(g, corners, 1 - axis), *length = op_sub(g, region_field(g, corners, 3 - axis), start);
    if (isfinite(how.least_length)) length = op_binary_number(g, SCALAR_MAX, length, how.least_length);
    Value *bin = op_binary_number(g, SCALAR_DIV, length, (double)how.bins[axis]);
    Value *samples = adapts ? op_unary(g, SCALAR_CEIL, bin) : op_number(g, bin->type, (double)how.samples);
    Value *sample =
        counting(g, adapts ? most_samples(l, samples) : size_of(how.samples), SAMPLE_AXIS + axis, bin->type);
    if (adapts) used = both(g, used, is_less(g, sample, samples));
    samples = op_binary_number(g, SCALAR_MAX, samples, 1);
    samples_in_bin = product_of(g, samples_in_bin, samples);
    Value *bin_start =
        op_add(g, start, op_mul(g, counting(g, size_of(how.bins[axis]), BIN_AXIS + axis, bin->type), bin));
    Value *position = op_add(g, bin_start, op_div(g, op_mul(g, plus(g, sample, 0.5), bin), samples));
    taps[axis] = taps_near(g, position, for_each_region(g, planes.sides[axis]));
  }
  const Taps corners_met =
      taps_on_plane(g, taps[0], taps[1], for_each_region(g, planes.start), for_each_region(g, planes.sides[1]));
  const Size pixels = extent(planes.table, 1);
  Value *table = RESHAPED(g, planes.table, ONE, extent(planes.table, 0), ONE, ONE, ONE, pixels);
  Value *values =
      blend_taps(g, table, SHAPE(pixels), &corners_met, how.pooling == REGION_MAX_OF_TAPS ? SCALAR_MAX : SCALAR_ADD);
  if (used) values = or_else(g, used, values, takes_max ? -INFINITY : 0);
  values = op_reduce(g, values, takes_max ? REDUCE_MAX : REDUCE_SUM, SAMPLE_AXES);
  if (!takes_max) values = op_div(g, values, op_cast(g, samples_in_bin, values->type));
  if (takes_max && used)
    values = or_else(g, op_reduce(g, used, REDUCE_MAX, SAMPLE_AXES), values,
                     how.pooling == REGION_MAX_OF_TAPS ? 0 : -FLT_MAX);
  return drop_axes(g, values, SAMPLE_AXES);
}

static void lower_roi_align(Lowering *l) {
  Graph *g = l->g;
  const char *mapping = "coordinate_transformation_mode";
  const bool half_pixel =
      (l->opset >= 16 || has_attribute(l, mapping)) && !attribute_choice(l, mapping, "half_pixel|output_half_pixel");
  const RegionAlignment how = {attribute_choice(l, "mode", "avg|max"),
                               {positive_attribute(l, "output_height", 1), positive_attribute(l, "output_width", 1)},
                               attribute_int(l, "sampling_ratio", 0),
                               half_pixel ? -INFINITY : 1};
  Value *x = input_of_rank(l, 0, 4), *regions = input_of_rank(l, 1, 2);
  const Size count = extent(regions, 0);
  regions = times(g, expect_shape(g, regions, SHAPE(count, size_of(4)), "the regions"),
                  attribute_float(l, "spatial_scale", 1));
  const Planes planes = planes_of(l, x, expect_shape(g, index_input(l, 2), SHAPE(count), "the batch indices"), 2, 0);
  set_output(l, 0, align_regions(l, planes, plus(g, regions, half_pixel ? -0.5 : 0), how));
}

static Value *round_half_away(Graph *g, Value *x) {
  return op_mul(g, op_unary(g, SCALAR_SIGN, x), op_unary(g, SCALAR_FLOOR, plus(g, op_unary(g, SCALAR_ABS, x), 0.5)));
}

static void lower_max_roi_pool(Lowering *l) {
  Graph *g = l->g;
  int64_t bins[2];
  attribute_int_array(l, "pooled_shape", 2, 0, bins);
  if (min_i64(bins[0], bins[1]) < 1) INVALID("pooled_shape must be two positive extents");
  Value *x = input_of_rank(l, 0, 4), *regions = input_of_rank(l, 1, 2);
  regions = expect_shape(g, regions, SHAPE(extent(regions, 0), size_of(5)), "the regions");
  Value *corners = round_half_away(g, times(g, regions, attribute_float(l, "spatial_scale", 1)));

  Taps taps[3] = {{1, {{.index = checked_below(l, region_field(g, regions, 0), extent(x, 0), 1, 0)}}}};
  for (int axis = 0; axis < 2; ++axis) {
    const Size size = extent(x, 2 + axis);
    Value *start = region_field(g, corners, 2 - axis);
    Value *length =
        op_binary_number(g, SCALAR_MAX, plus(g, op_sub(g, region_field(g, corners, 4 - axis), start), 1), 1);
    Value *bin = op_binary_number(g, SCALAR_DIV, length, (double)bins[axis]);
    Value *number = counting(g, size_of(bins[axis]), BIN_AXIS + axis, bin->type);
    Value *first = op_add(g, start, op_unary(g, SCALAR_FLOOR, op_mul(g, number, bin)));
    Value *end = op_add(g, start, op_unary(g, SCALAR_CEIL, op_mul(g, plus(g, number, 1), bin)));
    first = op_cast(g, clamp_index(g, first, size_plus(size, 1)), DTYPE_I64);
    end = op_cast(g, clamp_index(g, end, size_plus(size, 1)), DTYPE_I64);
    // A short bin reads its last element again, and an empty one reads zeros.
    Value *sample = counting(g, most_samples(l, op_sub(g, end, first)), SAMPLE_AXIS + axis, DTYPE_I64);
    Value *index = op_binary(g, SCALAR_MIN, op_add(g, first, sample), plus(g, end, -1));
    taps[1 + axis] = (Taps){1, {{index, NULL, is_less(g, first, end)}}};
  }
  set_output(l, 0,
             drop_axes(g, op_reduce(g, sample_regions(g, x, taps, SCALAR_MAX), REDUCE_MAX, SAMPLE_AXES), SAMPLE_AXES));
}

// ---- Windows ----

// [count of `shape`]: each element's coordinate along `axis`, times `step`.
static Value *coordinates(Graph *g, const Shape *shape, int axis, int64_t step) {
  Value *along = times(g, op_iota_along(g, shape->dims[axis], axis, shape->rank), (double)step);
  return flatten_all(g, op_broadcast(g, along, shape));
}

static void require_spatial_rank(int rank) {
  if (rank > MAX_SPATIAL) fail(FERRULE_UNSUPPORTED, "more than %d spatial axes are not supported", MAX_SPATIAL);
}

// Gathers what each tap meets at each position, and multiplies that matrix by the filter.
Value *deform_convolve(Graph *g, const Deformation *d) {
  Value *x = d->x, *w = d->w;
  const Shape image = spatial_shape(x), window = spatial_shape(w);
  const Sliding sliding = d->sliding;
  Shape positions = {0};
  for (int axis = 0; axis < image.rank; ++axis) shape_append(&positions, sliding.extents[axis]);
  const Size batch = extent(x, 0), channels = extent(x, 1), filters = extent(w, 0);
  const Size tap_count = shape_count(&window), position_count = shape_count(&positions);
  const Size groups = size_of(d->groups), fields = size_of(d->offset_groups);
  const Size moved_taps = size_mul(fields, tap_count), depth = size_mul(extent(w, 1), tap_count);
  op_check_equal(g, channels, size_mul(extent(w, 1), groups), "the input's channels and the filter's");

  Value *offsets = expect_shape(g, d->offsets, shape_join(SHAPE(batch, size_times(moved_taps, image.rank)), positions),
                                "the offsets");
  offsets = RESHAPED(g, offsets, batch, fields, ONE, tap_count, size_of(image.rank), position_count);
  Taps taps[MAX_SPATIAL];
  for (int axis = 0; axis < image.rank; ++axis) {
    Value *tap = op_unsqueeze(g, coordinates(g, &window, axis, sliding.window.dilation[axis]), 1);
    Value *base = op_add(g, tap, coordinates(g, &positions, axis, sliding.window.stride[axis]));
    base = op_cast(g, with_size(g, SCALAR_SUB, base, sliding.window.before[axis]), offsets->type);
    Value *position = op_add(g, base, op_squeeze(g, column(g, offsets, 4, axis), 4));
    taps[axis] = taps_zero_padded(g, taps_around(g, INTERPOLATE_LINEAR, position, 0), image.dims[axis]);
  }
  Value *table = RESHAPED(g, x, batch, fields, size_div(channels, fields), ONE, shape_count(&image));
  Value *met = blend_taps(g, table, image, taps, SCALAR_ADD);
  if (d->mask) {
    Value *mask = expect_shape(g, d->mask, shape_join(SHAPE(batch, moved_taps), positions), "the mask");
    met = op_mul(g, met, RESHAPED(g, mask, batch, fields, ONE, tap_count, position_count));
  }
  Value *y = op_matmul(g, RESHAPED(g, w, groups, size_div(filters, groups), depth),
                       RESHAPED(g, met, batch, groups, depth, position_count));
  const Shape shape = shape_join(SHAPE(batch, filters), positions);
  y = op_reshape(g, y, &shape);
  return d->bias ? op_add(g, y, along_axis(g, expect_shape(g, d->bias, SHAPE(filters), "the bias"), 1, shape.rank)) : y;
}

static void lower_deform_conv(Lowering *l) {
  Value *x = input_of_least_rank(l, 0, 3), *w = input_of_rank(l, 1, x->shape.rank);
  const Shape image = spatial_shape(x), window = spatial_shape(w);
  require_spatial_rank(image.rank);
  int64_t window_extents[MAX_SPATIAL];
  attribute_int_array(l, "kernel_shape", image.rank, 0, window_extents);
  for (int axis = 0; axis < image.rank; ++axis) {
    const int64_t own = constant_extent(window.dims[axis], "the filter's extent");
    if (window_extents[axis] && window_extents[axis] != own) INVALID("kernel_shape is not the filter's shape");
    window_extents[axis] = own;
  }
  const Sliding sliding = read_sliding(l, image.rank, image.dims, window_extents, false);
  const Deformation d = {x,
                         w,
                         input(l, 2),
                         optional_input(l, 4),
                         optional_input(l, 3),
                         sliding,
                         positive_attribute(l, "group", 1),
                         positive_attribute(l, "offset_group", 1)};
  set_output(l, 0, deform_convolve(l->g, &d));
}

static Shape shape_input(Lowering *l, int index, const char *what, int64_t least) {
  const SizeList sizes = input_sizes(l, index, what, least, INT32_MAX);
  Shape shape = {0};
  for (int axis = 0; axis < sizes.count; ++axis) shape_append(&shape, sizes.items[axis]);
  return shape;
}

// Each pixel gathers the blocks that cover it, so that nothing has to be scattered.
static void lower_col2im(Lowering *l) {
  Graph *g = l->g;
  Value *x = input_of_rank(l, 0, 3);
  const Shape image = shape_input(l, 1, "an image extent", 0), block = shape_input(l, 2, "a block extent", 1);
  const int rank = image.rank;
  if (rank < 1 || block.rank != rank) INVALID("the image has %d axes and a block %d", rank, block.rank);
  require_spatial_rank(rank);
  int64_t strides[MAX_SPATIAL], dilations[MAX_SPATIAL], pads[2 * MAX_SPATIAL];
  attribute_int_array(l, "strides", rank, 1, strides);
  attribute_int_array(l, "dilations", rank, 1, dilations);
  attribute_int_array(l, "pads", 2 * rank, 0, pads);

  const Size taps = shape_count(&block), channels = size_div(extent(x, 1), taps);
  Shape extents = SHAPE(taps);
  Taps sources[1 + MAX_SPATIAL] = {{1, {{.index = op_iota_along(g, taps, 2, 4)}}}};
  for (int axis = 0; axis < rank; ++axis) {
    if (strides[axis] < 1 || dilations[axis] < 1) INVALID("strides and dilations must be positive");
    const Size padded = size_plus(image.dims[axis], checked_add(pads[axis], pads[rank + axis]));
    const Size span = size_plus(size_times(size_plus(block.dims[axis], -1), dilations[axis]), 1);
    const Size blocks = size_max(size_plus(size_div(size_sub(padded, span), size_of(strides[axis])), 1), size_of(0));
    shape_append(&extents, blocks);
    Value *start = op_sub(g, plus(g, coordinates(g, &image, axis, 1), (double)pads[axis]),
                          along_axis(g, coordinates(g, &block, axis, dilations[axis]), 2, 4));
    Value *number = with_size(g, SCALAR_DIV, start, size_of(strides[axis]));
    Value *exact = is_equal(g, times(g, number, (double)strides[axis]), start);
    sources[1 + axis] = (Taps){1, {{number, NULL, both(g, exact, is_within(g, number, blocks))}}};
  }
  const Size batch = extent(x, 0);
  x = expect_shape(g, x, SHAPE(batch, size_mul(channels, taps), shape_product(&extents, 1, 1 + rank)), "the input");
  Value *met = blend_taps(g, RESHAPED(g, x, batch, channels, ONE, shape_count(&extents)), extents, sources, SCALAR_ADD);
  const Shape shape = shape_join(SHAPE(batch, channels), image);
  set_output(l, 0, op_reshape(g, op_reduce(g, met, x->type == DTYPE_BOOL ? REDUCE_MAX : REDUCE_SUM, 1u << 2), &shape));
}

static void lower_max_unpool(Lowering *l) {
  Graph *g = l->g;
  Value *x = input_of_least_rank(l, 0, 3), *indices = expect_shape(g, index_input(l, 1), x->shape, "the indices");
  const int rank = x->shape.rank - 2;
  int64_t window[MAX_RANK], strides[MAX_RANK], pads[2 * MAX_RANK];
  attribute_int_array(l, "kernel_shape", rank, 0, window);
  attribute_int_array(l, "strides", rank, 1, strides);
  attribute_int_array(l, "pads", 2 * rank, 0, pads);
  Shape shape = x->shape;
  for (int axis = 0; axis < rank; ++axis) {
    if (window[axis] < 1 || strides[axis] < 1) INVALID("kernel_shape and strides must be positive");
    const Size padded = size_plus(size_times(size_plus(shape.dims[2 + axis], -1), strides[axis]), window[axis]);
    shape.dims[2 + axis] = size_max(size_sub(padded, size_of(checked_add(pads[axis], pads[rank + axis]))), size_of(0));
  }
  if (has_input(l, 2)) shape = shape_input(l, 2, "an output extent", 0);
  if (shape.rank != x->shape.rank) INVALID("output_shape has %d extents for rank %d", shape.rank, x->shape.rank);
  Value *zeros = filled(g, x->type, &SHAPE(shape_count(&shape)), 0);
  Value *y = op_scatter(g, zeros, flatten_all(g, indices), flatten_all(g, x), 0, REDUCE_REPLACE);
  set_output(l, 0, op_reshape(g, checking_indices(l, y, 1, 0), &shape));
}

const Operator sampling_operators[] = {
    {"AffineGrid", 20, .lower = lower_affine_grid},
    {"Col2Im", 18, .lower = lower_col2im},
    {"DeformConv", 19, .lower = lower_deform_conv},
    {"GridSample", 16, .lower = lower_grid_sample},
    {"GridSample", 1, .lower = lower_grid_sample, .domain = "com.microsoft"},
    {"MaxRoiPool", 1, .lower = lower_max_roi_pool},
    {"MaxUnpool", 9, .lower = lower_max_unpool},
    {"RoiAlign", 10, .lower = lower_roi_align},
    {0},
};
