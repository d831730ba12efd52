#include "onnx/operators/common/heads.h"

#include <inttypes.h>
#include <math.h>

Value *split_heads(Graph *g, Value *x, int64_t heads) {
  if (x->shape.rank != 3) INVALID("an input has rank %d, not 3", x->shape.rank);
  op_check(g, size_equal(size_mod(extent(x, 2), size_of(heads)), size_of(0)),
           "%" PRId64 " heads do not divide the features", heads);
  x = RESHAPED(g, x, extent(x, 0), extent(x, 1), size_of(heads), size_div(extent(x, 2), size_of(heads)));
  return op_swap_axes(g, x, 1, 2);
}

Value *merge_heads(Graph *g, Value *x) {
  return RESHAPED(g, op_swap_axes(g, x, 1, 2), extent(x, 0), extent(x, 2), size_mul(extent(x, 1), extent(x, 3)));
}

float attention_scale(Lowering *l, Value **queries) {
  const float given = attribute_float(l, "scale", 0);
  const Size width = extent(*queries, -1);
  if (given != 0) return given;
  if (size_is_constant(width)) return (float)(1 / sqrt((double)max_i64(width.constant, 1)));
  *queries = op_div(l->g, *queries, op_unary(l->g, SCALAR_SQRT, size_as(l->g, width, (*queries)->type)));
  return 1;
}

Value *rotate_heads(Graph *g, Value *x, Value *cosines, Value *sines, bool interleaved) {
  const Size pairs = extent(cosines, -1), rotated = size_times(pairs, 2), width = extent(x, 3);
  op_check(g, size_less(rotated, size_plus(width, 1)), "the tables of angles are wider than half a head");
  cosines = op_unsqueeze(g, cosines, 1);
  sines = op_unsqueeze(g, sines, 1);
  const Size step = size_of(interleaved ? 2 : 1);
  Value *first = op_slice(g, x, 3, size_of(0), pairs, step),
        *second = op_slice(g, x, 3, interleaved ? ONE : pairs, pairs, step);
  Value *halves[] = {op_sub(g, op_mul(g, cosines, first), op_mul(g, sines, second)),
                     op_add(g, op_mul(g, sines, first), op_mul(g, cosines, second))};
  for (int i = 0; interleaved && i < 2; ++i) halves[i] = op_unsqueeze(g, halves[i], 4);
  const Shape shape = shape_with(x->shape, 3, rotated);
  Value *parts[] = {op_reshape(g, op_concat(g, halves, 2, interleaved ? 4 : 3), &shape),
                    part_of(g, x, 3, rotated, size_max(size_sub(width, rotated), size_of(0)))};
  return op_concat(g, parts, 2, 3);
}
