// Layers that combine or rank the elements along some axes.
#include <math.h>

#include "network/emitter.h"

static int only_axis(const Emitter *e, int rank) {
  const List axes = axes_of(e, "axes", rank);
  if (axes.count != 1) REFUSE("it works along exactly one axis");
  return (int)axes.items[0];
}

static void emit_reduce(Emitter *e) {
  static const char *const operators[] = {"ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean"};
  const Operand x = operand_at(e, 0);
  set_result(
      e, 0, reduced(e, operators[integer_of(e, "op")], x.name, axes_of(e, "axes", x.rank), integer_of(e, "keep_dims")));
}

static void emit_softmax(Emitter *e) {
  const Operand x = operand_at(e, 0);
  set_result(e, 0, with_int(e, NODE(e, "Softmax", x.name), "axis", only_axis(e, x.rank)));
}

// Each row has its own length, and zeros past it.
static void emit_ragged_softmax(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const Name lengths = converted(e, operand_at(e, 1), DTYPE_I64);
  const Name inside = NODE(e, "Less", counting_to(e, extent_at(e, x.name, x.rank - 1)), lengths);
  const Name y = NODE(e, "Softmax", NODE(e, "Where", inside, x.name, constant_number(e, x.type, -INFINITY)));
  set_result(e, 0, NODE(e, "Where", inside, y, constant_number(e, x.type, 0)));
}

static void emit_cumulative(Emitter *e) {
  const Name y =
      with_int(e, NODE(e, "CumSum", operand_at(e, 0).name, operand_at(e, 1).name), "reverse", integer_of(e, "reverse"));
  set_result(e, 0, with_int(e, y, "exclusive", integer_of(e, "exclusive")));
}

// ---- Normalisation ----

static Name standardised(Emitter *e, Name x, DType type, int first_axis) {
  const Name y = NODE(e, "LayerNormalization", x, constant_number(e, type, 1));
  return with_float(e, with_int(e, y, "axis", first_axis), "epsilon", real_of(e, "epsilon"));
}

static Name standardised_over(Emitter *e, Operand x, List axes) {
  List order = {0}, back = list_repeat(x.rank, 0);
  for (int axis = 0, next = 0; axis < x.rank; ++axis) {
    if (next < axes.count && axes.items[next] == axis)
      ++next;
    else
      list_add(&order, axis);
  }
  order = list_join(order, axes);
  for (int axis = 0; axis < x.rank; ++axis) back.items[order.items[axis]] = axis;
  return transposed(e, standardised(e, transposed(e, x.name, order), x.type, x.rank - axes.count), back);
}

// A scale or a bias that has one number for each group is repeated for the group's channels.
static Name for_each_channel(Emitter *e, int index, Operand x, int64_t groups) {
  const Operand given = operand_at(e, index);
  const Name y = converted(e, given, x.type);
  if (groups == 1 || given.rank != x.rank || given.dims[1] != groups || x.dims[1] == groups) return y;
  const Name channels = counting_to(e, extent_at(e, x.name, 1));
  const Name width = NODE(e, "Div", extent_at(e, x.name, 1), constant_integer(e, groups));
  return with_int(e, NODE(e, "Gather", y, NODE(e, "Div", channels, width)), "axis", 1);
}

static void emit_normalization(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const int64_t groups = integer_of(e, "num_groups");
  const List axes = axes_of(e, "axes", x.rank);
  Name y;
  if (groups == 1) {
    y = standardised_over(e, x, axes);
  } else {
    if (groups < 1 || axes.items[0] < 1 || axes.items[0] > 2 || axes.count != x.rank - axes.items[0])
      REFUSE("with groups, its axes must be all those after the channels");
    y = standardised(e, NODE(e, "Reshape", x.name, INTS(e, 0, groups, -1)), x.type, 2);
    y = reshaped(e, y, NODE(e, "Shape", x.name));
  }
  y = NODE(e, "Mul", y, for_each_channel(e, 1, x, groups));
  set_result(e, 0, NODE(e, "Add", y, for_each_channel(e, 2, x, groups)));
}

// ---- Ranking ----

static void emit_topk(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const Name k = has_operand(e, 1) ? reshaped(e, converted(e, parameter_at(e, 1), DTYPE_I64), INTS(e, 1))
                                   : INTS(e, integer_of(e, "k"));
  const Name values = with_int(e, NODE(e, "TopK", x.name, k), "axis", only_axis(e, x.rank));
  const Name indices = another_output(e, with_int(e, values, "largest", !integer_of(e, "op")));
  const Name narrow = cast_to(e, indices, (DType)integer_of(e, "indices_type"));
  set_result(e, 0, values);
  set_result(e, 1, narrow);
}

// Scores [batch, boxes, classes], with -infinity for all but the best few of each picture.
static Name best_scores(Emitter *e, Name scores) {
  const Name flat = NODE(e, "Flatten", scores);
  const Name best =
      NODE(e, "TopK", flat, NODE(e, "Min", extents(e, flat, 1, 2), INTS(e, integer_of(e, "topk_box_limit"))));
  const Name places = another_output(e, best);
  const Name none = NODE(e, "Expand", constant_number(e, DTYPE_F32, -INFINITY), NODE(e, "Shape", flat));
  const Name kept = with_int(e, NODE(e, "ScatterElements", none, places, best), "axis", 1);
  return reshaped(e, kept, NODE(e, "Shape", scores));
}

static Name column(Emitter *e, Name rows, int index) {
  return with_int(e, NODE(e, "Gather", rows, INTS(e, index)), "axis", 1);
}

// The rows in the order of a key [rows, 1]. Rows with equal keys keep their order.
static Name sorted_rows(Emitter *e, Name rows, Name key, bool largest_first) {
  const Name sorted = NODE(e, "TopK", reshaped(e, key, extents(e, rows, 0, 1)), extents(e, rows, 0, 1));
  return NODE(e, "Gather", rows, another_output(e, with_int(e, sorted, "largest", largest_first)));
}

static Name threshold(Emitter *e, int index) {
  return has_operand(e, index) ? converted(e, operand_at(e, index), DTYPE_F32) : constant_number(e, DTYPE_F32, 0);
}

// Rows of (picture, class, box), by picture and then by score; and their number. Where each class has its own boxes,
// each class of each picture is suppressed as a picture of its own.
static void emit_nms(Emitter *e) {
  const Operand given = operand_at(e, 0);
  if (operand_at(e, 1).rank != 3) REFUSE("its scores must be [batch, boxes, classes]");
  const Name scores = transposed(e, best_scores(e, converted(e, operand_at(e, 1), DTYPE_F32)), LIST_OF(0, 2, 1));
  const bool by_class = given.rank == 4;
  Name boxes = converted(e, given, DTYPE_F32), judged = scores;
  if (by_class) {
    const Name count = extents(e, scores, 2, 3), any = INTS(e, -1);
    boxes = NODE(e, "Expand", transposed(e, boxes, LIST_OF(0, 2, 1, 3)),
                 JOINED(e, 0, NODE(e, "Shape", scores), INTS(e, 4)));
    boxes = NODE(e, "Reshape", boxes, JOINED(e, 0, any, count, INTS(e, 4)));
    judged = NODE(e, "Reshape", scores, JOINED(e, 0, any, INTS(e, 1), count));
  }
  const Name most = converted(e, operand_at(e, 2), DTYPE_I64), overlap = threshold(e, 3);
  Name rows = NODE(e, "NonMaxSuppression", boxes, judged, most, overlap, threshold(e, 4));
  with_int(e, rows, "center_point_box", integer_of(e, "bounding_box_format"));
  if (by_class) {
    const Name both = column(e, rows, 0), classes = extents(e, scores, 1, 2), pictures = NODE(e, "Div", both, classes);
    const Name labels = NODE(e, "Mod", both, classes);
    rows = JOINED(e, 1, pictures, labels, column(e, rows, 2));
  }
  rows = sorted_rows(e, rows, NODE(e, "GatherND", scores, rows), true);
  rows = sorted_rows(e, rows, column(e, rows, 0), false);
  const Name count = cast_to(e, extent_at(e, rows, 0), DTYPE_I32);
  set_result(e, 0, cast_to(e, rows, (DType)integer_of(e, "indices_type")));
  set_result(e, 1, count);
}

// ---- The table ----

static const Property reduce[] = {{"op", FERRULE_INTEGER, .choices = "sum|prod|max|min|avg"},
                                  {"axes", .kind = FERRULE_INTEGER},
                                  {"keep_dims", .kind = FERRULE_INTEGER},
                                  {0}};
static const Property softmax[] = {{"axes", FERRULE_INTEGER, .usual = USUAL_CHANNEL_BIT}, {0}};
static const Property cumulative[] = {{"op", FERRULE_INTEGER, .choices = "sum"},
                                      {"exclusive", .kind = FERRULE_INTEGER},
                                      {"reverse", .kind = FERRULE_INTEGER},
                                      {0}};
// Statistics are always summed in float32, whatever "compute_precision" allows.
static const Property normalization[] = {
    {"epsilon", .kind = FERRULE_REAL, 1e-5},    {"axes", .kind = FERRULE_INTEGER},
    {"num_groups", .kind = FERRULE_INTEGER, 1}, {"compute_precision", FERRULE_INTEGER, DTYPE_F32, .is_type = true},
    {"is_v2", .kind = FERRULE_INTEGER},         {0}};
static const Property topk[] = {{"op", FERRULE_INTEGER, .choices = "max|min"},
                                {"k", FERRULE_INTEGER, 1, .input = 2},
                                {"axes", .kind = FERRULE_INTEGER},
                                {"indices_type", FERRULE_INTEGER, DTYPE_I32, .is_type = true},
                                {0}};
static const Property nms[] = {{"bounding_box_format", FERRULE_INTEGER, .choices = "corner_pairs|center_sizes"},
                               {"topk_box_limit", .kind = FERRULE_INTEGER, 5000},
                               {"indices_type", FERRULE_INTEGER, DTYPE_I32, .is_type = true},
                               {0}};

const LayerKind reduction_kinds[] = {
    {"reduce", "Reduce", .emit = emit_reduce, 1, 1, 1, reduce, true},
    {"softmax", "Softmax", .emit = emit_softmax, 1, 1, 1, softmax, true},
    {"ragged_softmax", "Ragged Softmax", .emit = emit_ragged_softmax, 2, 2, 1, NULL, true},
    {"cumulative", "Cumulative", .emit = emit_cumulative, 2, 2, 1, cumulative},
    {"normalization", "Normalization", .emit = emit_normalization, 3, 3, 1, normalization},
    {"topk", "TopK", .emit = emit_topk, 1, 2, 2, topk, true},
    {"nms", "NMS", .emit = emit_nms, 3, 5, 2, nms},
    {0},
};
