#include "onnx/operators/common/boxes.h"

Value *box_pair(Graph *g, Value *boxes, int pair) {
  return part_of(g, boxes, boxes->shape.rank - 1, size_of(2 * (int64_t)pair), size_of(2));
}

Value *box_of(Graph *g, Value *first, Value *second) {
  return op_concat(g, (Value *[]){first, second}, 2, first->shape.rank - 1);
}

Value *ordered_corners(Graph *g, Value *boxes) {
  Value *a = box_pair(g, boxes, 0), *b = box_pair(g, boxes, 1);
  return box_of(g, op_binary(g, SCALAR_MIN, a, b), op_binary(g, SCALAR_MAX, a, b));
}

Value *corners_around(Graph *g, Value *centres, Value *sizes) {
  Value *half = times(g, sizes, 0.5);
  return box_of(g, op_sub(g, centres, half), op_add(g, centres, half));
}

Value *boxes_in_order(Graph *g, Value *boxes, Value *order) {
  return op_gather(g, boxes, op_unsqueeze(g, order, order->shape.rank), order->shape.rank - 1);
}

Value *suppress_by_class(Graph *g, Value *boxes, Value *eligible, Value *threshold, SuppressAttributes suppress) {
  const Shape shape = eligible->shape, spread = shape_join(shape, SHAPE(extent(boxes, 3)));
  const Size rows = shape_product(&shape, 0, 2), count = shape.dims[2];
  boxes = RESHAPED(g, op_broadcast(g, boxes, &spread), rows, count, extent(boxes, 3));
  return op_reshape(g, op_suppress(g, boxes, RESHAPED(g, eligible, rows, count), threshold, suppress), &shape);
}
