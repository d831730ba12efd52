// Non-maximum suppression: ONNX's operator, and the plugin operators that detectors are exported with for TensorRT.
#include <math.h>

#include "onnx/operators/common/shorthand.h"

// EfficientNMS_TRT looks at no more than this many of an image's best candidates.
enum { EFFICIENT_CANDIDATES = 5000 };

// A box's last axis holds two pairs: corners, or a centre and a size.
static Value *box_pair(Graph *g, Value *boxes, int pair) {
  return part_of(g, boxes, boxes->shape.rank - 1, size_of(2 * (int64_t)pair), size_of(2));
}

static Value *box_of(Graph *g, Value *first, Value *second) {
  return op_concat(g, (Value *[]){first, second}, 2, first->shape.rank - 1);
}

static Value *ordered_corners(Graph *g, Value *boxes) {
  Value *a = box_pair(g, boxes, 0), *b = box_pair(g, boxes, 1);
  return box_of(g, op_binary(g, SCALAR_MIN, a, b), op_binary(g, SCALAR_MAX, a, b));
}

static Value *corners_around(Graph *g, Value *centres, Value *sizes) {
  Value *half = times(g, sizes, 0.5);
  return box_of(g, op_sub(g, centres, half), op_add(g, centres, half));
}

// Boxes [B, 1 or C, N, 4] in the order [B, C, K].
static Value *boxes_in_order(Graph *g, Value *boxes, Value *order) {
  return op_gather(g, boxes, op_unsqueeze(g, order, order->shape.rank), order->shape.rank - 1);
}

// Which of the boxes [B, 1 or C, K, 4], best first, are kept within their class.
static Value *suppress_by_class(Graph *g, Value *boxes, Value *eligible, Value *threshold, Size limit) {
  const Shape shape = eligible->shape, spread = shape_join(shape, SHAPE(size_of(4)));
  const Size rows = shape_product(&shape, 0, 2), count = shape.dims[2];
  boxes = RESHAPED(g, op_broadcast(g, boxes, &spread), rows, count, size_of(4));
  return op_reshape(
      g, op_suppress(g, boxes, RESHAPED(g, eligible, rows, count), threshold, (SuppressAttributes){.limit = limit}),
      &shape);
}

static Size boxes_per_class(Lowering *l) {
  Value *limit = scalar_input(l, 2, DTYPE_I64, 0);
  HostTensor known;
  if (known_constant(l, limit, &known))
    return size_of(min_i64(max_i64(element_get_int(known.type, known.data, 0), 0), INT32_MAX));
  return value_sizes(l, clamp_index(l->g, limit, size_of(INT32_MAX)), "the boxes per class", 0, INT32_MAX).items[0];
}

static void lower_non_max_suppression(Lowering *l) {
  Graph *g = l->g;
  Value *scores = input_of_rank(l, 1, 3);
  const Size batch = extent(scores, 0), classes = extent(scores, 1), count = extent(scores, 2);
  Value *boxes = expect_shape(g, input(l, 0), SHAPE(batch, count, size_of(4)), "the boxes");
  boxes = attribute_int(l, "center_point_box", 0) ? corners_around(g, box_pair(g, boxes, 0), box_pair(g, boxes, 1))
                                                  : ordered_corners(g, boxes);
  Value *order = op_sort(g, scores, 2, true);
  Value *eligible = has_input(l, 4) ? is_less(g, scalar_input(l, 4, DTYPE_F32, 0), op_gather(g, scores, order, 2))
                                    : filled(g, DTYPE_BOOL, &scores->shape, 1);
  Value *kept = suppress_by_class(g, boxes_in_order(g, op_unsqueeze(g, boxes, 1), order), eligible,
                                  scalar_input(l, 3, DTYPE_F32, 0), boxes_per_class(l));
  Value *places = op_unsqueeze(g, op_compact(g, flatten_all(g, kept)), 1);
  Value *rows = with_size(g, SCALAR_DIV, places, count);
  Value *fields[] = {with_size(g, SCALAR_DIV, rows, classes), with_size(g, SCALAR_REM, rows, classes),
                     op_take(g, flatten_all(g, order), places, 0)};
  set_output(l, 0, op_concat(g, fields, 3, 1));
}

// ---- The plugin operators ----

typedef struct Candidates {
  Value *boxes;                   // [B, K, 4]
  Value *scores, *classes, *kept; // [B, K]
} Candidates;

static void ignore_plugin_identity(Lowering *l) {
  ignore_attribute(l, "plugin_version");
  ignore_attribute(l, "plugin_namespace");
}

// [B, N, C]
static Value *plugin_scores(Lowering *l) {
  Value *scores = input(l, 1);
  return scores->shape.rank == 4 ? op_squeeze(l->g, scores, 3) : input_of_rank(l, 1, 3);
}

// [B, N, 1 or C, 4]
static Value *plugin_boxes(Lowering *l, const Value *scores) {
  Value *boxes = input(l, 0);
  boxes = boxes->shape.rank == 3 ? op_unsqueeze(l->g, boxes, 2) : input_of_rank(l, 0, 4);
  const Size classes = size_is(extent(boxes, 2), 1) ? ONE : extent(scores, 2);
  return expect_shape(l->g, boxes, SHAPE(extent(scores, 0), extent(scores, 1), classes, size_of(4)), "the boxes");
}

// The best `limit` that were kept, followed by zeros. Returns how many there are, as int32 [B, 1].
static Value *keep_best(Graph *g, Candidates *c, int64_t limit, double absent_class) {
  Value *order = op_sort(g, or_else(g, c->kept, c->scores, -INFINITY), 1, true);
  order = fit_axis(g, order, 1, size_of(limit), MOST_EXTENT);
  Value *kept = op_gather(g, c->kept, order, 1);
  c->boxes = or_else(g, op_unsqueeze(g, kept, 2), boxes_in_order(g, c->boxes, order), 0);
  c->scores = or_else(g, kept, op_gather(g, c->scores, order, 1), 0);
  c->classes = or_else(g, kept, op_gather(g, c->classes, order, 1), absent_class);
  return op_reduce(g, op_cast(g, kept, DTYPE_I32), REDUCE_SUM, 1u << 1);
}

// To corners, from offsets against the anchors if there are any.
static Value *decode_boxes(Lowering *l, Value *boxes) {
  Graph *g = l->g;
  const bool centred = attribute_int(l, "box_coding", 0);
  Value *anchors = has_input(l, 2) ? input_of_rank(l, 2, 3) : NULL;
  if (anchors) {
    anchors = expect_shape(g, anchors, SHAPE(extent(anchors, 0), extent(boxes, 1), size_of(4)), "the anchors");
    anchors = op_unsqueeze(g, anchors, 2);
  }
  if (!centred) return anchors ? op_add(g, ordered_corners(g, boxes), ordered_corners(g, anchors)) : boxes;
  Value *centres = box_pair(g, boxes, 0), *sizes = box_pair(g, boxes, 1);
  if (!anchors) return corners_around(g, centres, sizes);
  Value *scale = box_pair(g, anchors, 1);
  return corners_around(g, op_add(g, op_mul(g, centres, scale), box_pair(g, anchors, 0)),
                        op_mul(g, op_unary(g, SCALAR_EXP, sizes), scale));
}

static void lower_efficient_nms(Lowering *l) {
  Graph *g = l->g;
  ignore_plugin_identity(l);
  const int64_t limit = positive_attribute(l, "max_output_boxes", 100);
  Value *scores = plugin_scores(l), *boxes = decode_boxes(l, plugin_boxes(l, scores));
  const Size batch = extent(scores, 0), classes = extent(scores, 2), pairs = size_mul(extent(scores, 1), classes);
  if (attribute_int(l, "score_activation", 0)) scores = op_unary(g, SCALAR_SIGMOID, scores);
  Value *background = op_integer(g, DTYPE_I64, attribute_int(l, "background_class", -1));
  Value *passing = is_at_most(g, op_number(g, scores->type, attribute_float(l, "score_threshold", 0.5f)), scores);
  passing = both(g, passing, op_binary(g, SCALAR_NE, op_iota(g, classes), background));
  scores = RESHAPED(g, or_else(g, passing, scores, -INFINITY), batch, pairs);

  const Size considered = size_min(pairs, size_of(max_i64(EFFICIENT_CANDIDATES, limit)));
  Value *order = part_of(g, op_sort(g, scores, 1, true), 1, size_of(0), considered);
  Value *box_order = size_is(extent(boxes, 2), 1) ? with_size(g, SCALAR_DIV, order, classes) : order;
  boxes = RESHAPED(g, boxes, batch, shape_product(&boxes->shape, 1, 3), size_of(4));
  Candidates c = {boxes_in_order(g, boxes, box_order), op_gather(g, scores, order, 1),
                  with_size(g, SCALAR_REM, order, classes), NULL};
  Value *eligible = op_unsqueeze(g, op_binary_number(g, SCALAR_NE, c.scores, -INFINITY), 1);
  if (!attribute_int(l, "class_agnostic", 0))
    eligible = both(g, eligible, is_equal(g, op_unsqueeze(g, c.classes, 1), op_iota_along(g, classes, 1, 3)));
  Value *kept = suppress_by_class(g, op_unsqueeze(g, ordered_corners(g, c.boxes), 1), eligible,
                                  op_number(g, DTYPE_F32, attribute_float(l, "iou_threshold", 0.5f)), size_of(limit));
  c.kept = op_squeeze(g, op_reduce(g, kept, REDUCE_MAX, 1u << 1), 1);
  set_output(l, 0, keep_best(g, &c, limit, 0));
  set_output(l, 1, c.boxes);
  set_output(l, 2, c.scores);
  set_output(l, 3, op_cast(g, c.classes, DTYPE_I32));
}

enum { COUNTS_AS_VECTOR, COUNTS_AS_COLUMN };

static void lower_batched_nms(Lowering *l) {
  Graph *g = l->g;
  ignore_plugin_identity(l);
  ignore_attribute(l, "scoreBits");     // an approximation that only speeds up the plugin's sort
  ignore_attribute(l, "shareLocation"); // the boxes' shape says so
  const int64_t limit = positive_attribute(l, "keepTopK", 0);
  Value *scores = plugin_scores(l), *boxes = op_swap_axes(g, plugin_boxes(l, scores), 1, 2);
  const Size batch = extent(scores, 0), classes = extent(scores, 2);
  const Size considered = size_min(extent(scores, 1), size_of(positive_attribute(l, "topK", 0)));
  if (has_attribute(l, "numClasses"))
    op_check_equal(g, classes, size_of(required_int(l, "numClasses")), "the scores' classes and numClasses");
  scores = op_swap_axes(g, scores, 1, 2);
  Value *order = part_of(g, op_sort(g, scores, 2, true), 2, size_of(0), considered);
  scores = op_gather(g, scores, order, 2);
  boxes = boxes_in_order(g, boxes, order);

  Value *labels = op_broadcast(g, op_iota_along(g, classes, 1, 3), &scores->shape);
  Value *background = op_integer(g, DTYPE_I64, attribute_int(l, "backgroundLabelId", -1));
  Value *eligible = both(g, is_less(g, op_number(g, scores->type, attribute_float(l, "scoreThreshold", 0)), scores),
                         op_binary(g, SCALAR_NE, labels, background));
  // In pixels, Caffe's boxes include their far edges.
  const bool in_pixels = !attribute_int(l, "isNormalized", 0);
  const bool inclusive = attribute_int(l, "caffeSemantics", 1) && in_pixels;
  Value *corners = ordered_corners(g, boxes);
  if (inclusive) corners = box_of(g, box_pair(g, corners, 0), plus(g, box_pair(g, corners, 1), 1));
  Value *kept = suppress_by_class(g, corners, eligible, op_number(g, DTYPE_F32, attribute_float(l, "iouThreshold", 0)),
                                  size_of(limit));

  const Shape flat = SHAPE(batch, size_mul(classes, considered));
  Candidates c = {RESHAPED(g, boxes, batch, flat.dims[1], size_of(4)), op_reshape(g, scores, &flat),
                  op_reshape(g, labels, &flat), op_reshape(g, kept, &flat)};
  Value *counts = keep_best(g, &c, limit, -1);
  set_output(l, 0, l->variant == COUNTS_AS_COLUMN ? counts : op_squeeze(g, counts, 1));
  set_output(l, 1, attribute_int(l, "clipBoxes", 1) ? clamp_index(g, c.boxes, size_of(2)) : c.boxes);
  set_output(l, 2, c.scores);
  set_output(l, 3, op_cast(g, c.classes, c.scores->type));
}

const Operator detection_operators[] = {
    {"BatchedNMSDynamic_TRT", 1, .lower = lower_batched_nms, .variant = COUNTS_AS_COLUMN, .domain = "*"},
    {"BatchedNMS_TRT", 1, .lower = lower_batched_nms, .variant = COUNTS_AS_VECTOR, .domain = "*"},
    {"EfficientNMS_TRT", 1, .lower = lower_efficient_nms, .domain = "*",
     .note = "Considers the 5000 best candidates of each image."},
    {"NonMaxSuppression", 10, .lower = lower_non_max_suppression},
    {0},
};
