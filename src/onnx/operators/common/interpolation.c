#include "onnx/operators/common/interpolation.h"

enum { MOST_CORNERS = 4096 };

// The two pieces of Keys' cubic: up to distance 1, and from 1 to 2.
static Value *cubic_near(Graph *g, Value *d, double a) {
  return plus(g, op_mul(g, plus(g, times(g, d, a + 2), -(a + 3)), op_mul(g, d, d)), 1);
}

static Value *cubic_far(Graph *g, Value *d, double a) {
  Value *rest = plus(g, d, -2);
  return op_mul(g, times(g, plus(g, d, -1), a), op_mul(g, rest, rest));
}

static Value *from_number(Graph *g, double number, Value *x) { return op_sub(g, op_number(g, x->type, number), x); }

Value *interpolation_weight(Graph *g, Interpolation kind, Value *distance, double sharpness) {
  if (kind == INTERPOLATE_LINEAR) return op_binary_number(g, SCALAR_MAX, from_number(g, 1, distance), 0);
  Value *far = cubic_far(g, op_binary_number(g, SCALAR_MIN, distance, 2), sharpness);
  return op_select(g, op_binary_number(g, SCALAR_LE, distance, 1), cubic_near(g, distance, sharpness), far);
}

// Far enough inside int64 that neighbours do not wrap.
static Value *to_index(Graph *g, Value *whole) {
  whole = op_binary_number(g, SCALAR_MAX, op_binary_number(g, SCALAR_MIN, whole, MOST_EXTENT), -MOST_EXTENT);
  return op_cast(g, whole, DTYPE_I64);
}

Taps taps_around(Graph *g, Interpolation kind, Value *position, double sharpness) {
  if (kind == INTERPOLATE_NEAREST) return (Taps){1, {{.index = to_index(g, op_unary(g, SCALAR_ROUND, position))}}};
  Value *whole = op_unary(g, SCALAR_FLOOR, position), *low = to_index(g, whole);
  Value *past = op_sub(g, position, whole), *short_of = from_number(g, 1, past);
  if (kind == INTERPOLATE_LINEAR) return (Taps){2, {{low, short_of, NULL}, {plus(g, low, 1), past, NULL}}};
  Taps taps = {.count = 4};
  for (int i = 0; i < 4; ++i) {
    Value *distance = i < 2 ? past : short_of;
    taps.items[i].index = plus(g, low, i - 1);
    taps.items[i].weight = i % 3 ? cubic_near(g, distance, sharpness) : cubic_far(g, plus(g, distance, 1), sharpness);
  }
  return taps;
}

Taps taps_clamped(Graph *g, Taps taps, Size size) {
  for (int i = 0; i < taps.count; ++i) taps.items[i].index = clamp_index(g, taps.items[i].index, size);
  return taps;
}

Taps taps_zero_padded(Graph *g, Taps taps, Size size) {
  for (int i = 0; i < taps.count; ++i) taps.items[i].inside = is_within(g, taps.items[i].index, size);
  return taps;
}

typedef struct Blend {
  Graph *g;
  Value *table, *result;
  Shape extents;
  const Taps *taps;
  ScalarOp combine;
} Blend;

// `chosen` stands for the taps of the axes before `axis`.
static void blend_from(Blend *blend, int axis, Tap chosen) {
  Graph *g = blend->g;
  if (axis == blend->extents.rank) {
    Value *past_end = op_size(g, extent(blend->table, -1));
    Value *index = chosen.inside ? op_select(g, chosen.inside, chosen.index, past_end) : chosen.index;
    Value *term = op_gather(g, blend->table, index, blend->table->shape.rank - 1);
    if (chosen.weight) term = op_mul(g, term, op_cast(g, chosen.weight, term->type));
    blend->result = blend->result ? op_binary(g, blend->combine, blend->result, term) : term;
    return;
  }
  Value *row = chosen.index ? with_size(g, SCALAR_MUL, chosen.index, blend->extents.dims[axis]) : NULL;
  for (int i = 0; i < blend->taps[axis].count; ++i) {
    const Tap *tap = &blend->taps[axis].items[i];
    const Tap joined = {sum_of(g, row, tap->index), product_of(g, chosen.weight, tap->weight),
                        both(g, chosen.inside, tap->inside)};
    blend_from(blend, axis + 1, joined);
  }
}

Value *blend_taps(Graph *g, Value *table, Shape extents, const Taps *taps, ScalarOp combine) {
  int corners = 1;
  for (int axis = 0; axis < extents.rank; ++axis) corners *= taps[axis].count;
  if (corners > MOST_CORNERS) fail(FERRULE_LIMIT_EXCEEDED, "each element would blend over %d others", MOST_CORNERS);
  ensure(extents.rank > 0);
  Blend blend = {g, table, NULL, extents, taps, combine};
  blend_from(&blend, 0, (Tap){0});
  return blend.result;
}

Taps taps_on_plane(Graph *g, Taps rows, Taps columns, Value *start, Value *width) {
  Taps taps = {0};
  for (const Tap *row = rows.items; row < rows.items + 2; ++row)
    for (const Tap *column = columns.items; column < columns.items + 2; ++column)
      taps.items[taps.count++] = (Tap){op_add(g, op_add(g, start, op_mul(g, row->index, width)), column->index),
                                       op_mul(g, row->weight, column->weight), both(g, row->inside, column->inside)};
  return taps;
}
