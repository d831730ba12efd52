// Non-maximum suppression.
#include "onnx/operators/common/boxes.h"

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
  Value *kept =
      suppress_by_class(g, boxes_in_order(g, op_unsqueeze(g, boxes, 1), order), eligible,
                        scalar_input(l, 3, DTYPE_F32, 0), (SuppressAttributes){boxes_per_class(l), OVERLAP_OF_AREAS});
  Value *places = op_unsqueeze(g, op_compact(g, flatten_all(g, kept)), 1);
  Value *rows = with_size(g, SCALAR_DIV, places, count);
  Value *fields[] = {with_size(g, SCALAR_DIV, rows, classes), with_size(g, SCALAR_REM, rows, classes),
                     op_take(g, flatten_all(g, order), places, 0)};
  set_output(l, 0, op_concat(g, fields, 3, 1));
}

const Operator detection_operators[] = {
    {"NonMaxSuppression", 10, .lower = lower_non_max_suppression},
    {0},
};
