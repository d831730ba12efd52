// Boxes, for the operators that suppress those which overlap.
#pragma once

#include "onnx/operators/common/shorthand.h"

// A box's last axis starts with two pairs: corners, or a centre and a size.
Value *box_pair(Graph *g, Value *boxes, int pair);
Value *box_of(Graph *g, Value *first, Value *second);
Value *ordered_corners(Graph *g, Value *boxes);
Value *corners_around(Graph *g, Value *centres, Value *sizes);

// Boxes [..., N, F] in the order [..., K].
Value *boxes_in_order(Graph *g, Value *boxes, Value *order);

// Which of the boxes [B, 1 or C, K, F], best first, are kept within their class.
Value *suppress_by_class(Graph *g, Value *boxes, Value *eligible, Value *threshold, SuppressAttributes suppress);
