// The slice layer. Element i along an axis is the input's element start + i * stride, and the mode says what lies
// outside the input. It becomes a Slice or a Pad where it can, since those fuse, and otherwise a Gather along each
// axis.
#include "network/emitter.h"

enum { STRICT_BOUNDS, WRAP, CLAMP, FILL, REFLECT };
enum { START = 1, SIZE, STRIDE, FILL_VALUE, AXES }; // the inputs

// The start, the size or the stride: a number for each sliced axis.
typedef struct SliceNumbers {
  Name name;
  List known; // of count -1 unless they are constants
} SliceNumbers;

typedef struct Slice {
  Operand x;
  List axes;
  SliceNumbers start, size, stride;
} Slice;

static SliceNumbers read_numbers(Emitter *e, int index, const char *attribute, int count) {
  if (!has_operand(e, index)) {
    const List known = required_list(e, attribute, count);
    return (SliceNumbers){constant_list(e, known), known};
  }
  const Operand given = parameter_at(e, index);
  if (given.rank != 1 || given.dims[0] != count) REFUSE("input %d must be a vector of %d integers", index, count);
  return (SliceNumbers){converted(e, given, DTYPE_I64), constant_elements(e, index)};
}

static Slice read_slice(Emitter *e) {
  Slice s = {.x = operand_at(e, 0)};
  const int rank = s.x.rank - e->lead;
  s.axes = has_operand(e, AXES) ? constant_elements(e, AXES)
           : is_set(e, "axes")  ? list_of(e, "axes")
                                : list_range(0, rank);
  if (s.axes.count < 0) REFUSE("its axes must be constants");
  for (int i = 0; i < s.axes.count; ++i) {
    if (s.axes.items[i] < -rank || s.axes.items[i] >= rank) REFUSE("its input has no axis %" PRId64, s.axes.items[i]);
    s.axes.items[i] += s.axes.items[i] < 0 ? s.x.rank : e->lead;
  }
  s.start = read_numbers(e, START, "start", s.axes.count);
  s.size = read_numbers(e, SIZE, "shape", s.axes.count);
  s.stride = read_numbers(e, STRIDE, "stride", s.axes.count);
  for (int i = 0; i < s.size.known.count; ++i)
    if (s.size.known.items[i] < 0) REFUSE("its size is negative");
  return s;
}

static bool all_equal(List list, int64_t number) {
  for (int i = 0; i < list.count; ++i)
    if (list.items[i] != number) return false;
  return list.count >= 0;
}

static bool all_positive(List list) {
  for (int i = 0; i < list.count; ++i)
    if (list.items[i] <= 0) return false;
  return list.count >= 0;
}

static Name sliced_extents(Emitter *e, const Slice *s) {
  const Name shape = NODE(e, "Shape", s->x.name);
  return NODE(e, "Gather", shape, constant_list(e, s->axes));
}

static void require_within(Emitter *e, const Slice *s) {
  const Name zero = constant_integer(e, 0), ends = sliced_extents(e, s);
  const Name steps = NODE(e, "Sub", s->size.name, constant_integer(e, 1));
  const Name last = NODE(e, "Add", s->start.name, NODE(e, "Mul", steps, s->stride.name));
  const Name low = NODE(e, "LessOrEqual", zero, NODE(e, "Min", s->start.name, last));
  const Name within = NODE(e, "And", low, NODE(e, "Less", NODE(e, "Max", s->start.name, last), ends));
  assert_all(e, NODE(e, "Or", within, NODE(e, "Equal", s->size.name, zero)), "the slice reaches outside its input");
}

// Slice clamps its ends, so the reshape is what tells the importer that the extents are the sizes.
static Name as_slice(Emitter *e, const Slice *s) {
  const Name ends = NODE(e, "Add", s->start.name, NODE(e, "Mul", s->size.name, s->stride.name));
  const Name y = NODE(e, "Slice", s->x.name, s->start.name, ends, constant_list(e, s->axes), s->stride.name);
  Name shape[MAX_RANK];
  for (int axis = 0; axis < s->x.rank; ++axis) {
    int i = 0;
    while (i < s->axes.count && s->axes.items[i] != axis) ++i;
    shape[axis] =
        i < s->axes.count ? NODE(e, "Gather", s->size.name, INTS(e, i)) : extents(e, s->x.name, axis, axis + 1);
  }
  return reshaped(e, y, joined(e, 0, shape, s->x.rank));
}

static Name fill_value(Emitter *e, DType type) {
  return has_operand(e, FILL_VALUE) ? converted(e, parameter_at(e, FILL_VALUE), type) : constant_number(e, type, 0);
}

static Name as_pad(Emitter *e, const Slice *s) {
  const Name before = NODE(e, "Neg", s->start.name), ends = NODE(e, "Add", s->start.name, s->size.name);
  const Name pads = JOINED(e, 0, before, NODE(e, "Sub", ends, sliced_extents(e, s))), fill = fill_value(e, s->x.type);
  return NODE(e, "Pad", s->x.name, pads, fill, constant_list(e, s->axes));
}

// A reflection turns at the first and last elements, without repeating them.
static Name folded_inside(Emitter *e, Name index, Name extent, int64_t mode) {
  if (mode == STRICT_BOUNDS) return index;
  if (mode == WRAP) return NODE(e, "Mod", index, extent);
  const Name one = constant_integer(e, 1), last = NODE(e, "Sub", extent, one);
  if (mode != REFLECT) return NODE(e, "Min", NODE(e, "Max", index, constant_integer(e, 0)), last);
  const Name period = NODE(e, "Max", NODE(e, "Add", last, last), one), phase = NODE(e, "Mod", index, period);
  return NODE(e, "Min", phase, NODE(e, "Sub", period, phase));
}

static bool keeps_axis(const Slice *s, int i) {
  return s->start.known.count >= 0 && s->size.known.count >= 0 && s->stride.known.count >= 0 &&
         !s->start.known.items[i] && s->stride.known.items[i] == 1 &&
         s->size.known.items[i] == s->x.dims[s->axes.items[i]];
}

static Name as_gathers(Emitter *e, const Slice *s, int64_t mode) {
  Name y = s->x.name;
  for (int i = 0; i < s->axes.count; ++i) {
    if (keeps_axis(s, i)) continue;
    const int axis = (int)s->axes.items[i];
    const Name at = constant_integer(e, i), steps = counting_to(e, NODE(e, "Gather", s->size.name, at));
    const Name offsets = NODE(e, "Mul", steps, NODE(e, "Gather", s->stride.name, at));
    const Name index = NODE(e, "Add", offsets, NODE(e, "Gather", s->start.name, at));
    const Name inside = folded_inside(e, index, extent_at(e, s->x.name, axis), mode);
    y = with_int(e, NODE(e, "Gather", y, inside), "axis", axis);
    if (mode != FILL) continue;
    Name kept = NODE(e, "Equal", index, inside);
    if (axis < s->x.rank - 1) kept = NODE(e, "Unsqueeze", kept, constant_list(e, list_range(1, s->x.rank - axis)));
    y = NODE(e, "Where", kept, y, fill_value(e, s->x.type));
  }
  return y;
}

// True if the slice overlaps its input on every axis, so that padding and cropping give it.
static bool overlaps_input(const Slice *s) {
  for (int i = 0; i < s->start.known.count; ++i)
    if (s->start.known.items[i] > 0 ||
        (s->size.known.count >= 0 && s->size.known.items[i] + s->start.known.items[i] < 0))
      return false;
  return s->start.known.count >= 0;
}

static void emit_slice(Emitter *e) {
  const Slice s = read_slice(e);
  const int64_t mode = integer_of(e, "mode");
  if (mode == STRICT_BOUNDS && s.axes.count) require_within(e, &s);
  if (mode == STRICT_BOUNDS && s.axes.count && all_positive(s.stride.known))
    set_result(e, 0, as_slice(e, &s));
  else if (mode == FILL && s.axes.count && all_equal(s.stride.known, 1) && overlaps_input(&s))
    set_result(e, 0, as_pad(e, &s));
  else
    set_result(e, 0, as_gathers(e, &s, mode));
}

static const Property slice[] = {
    {"start", FERRULE_INTEGERS, .input = 1 + START},    {"shape", FERRULE_INTEGERS, .input = 1 + SIZE},
    {"stride", FERRULE_INTEGERS, .input = 1 + STRIDE},  {"axes", FERRULE_INTEGERS, .input = 1 + AXES},
    {"mode", FERRULE_INTEGER, .choices = SAMPLE_MODES}, {0}};

const LayerKind slice_kinds[] = {{"slice", "Slice", .emit = emit_slice, 1, 6, 1, slice, true}, {0}};
