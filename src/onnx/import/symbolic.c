// Shape arithmetic: works out the elements of small tensors as sizes, from the nodes that produce them.
#include "onnx/import/symbolic.h"

#include <inttypes.h>

#include "eval/eval.h"
#include "onnx/import/importer.h"

enum { MOST_ELEMENTS = 64, MOST_READ = 1 << 16, MOST_FOLDED = 1 << 16, MOST_DEPTH = 128 };

typedef struct Fact {
  bool constant; // it depends on constants alone
  int count;
  Element *elements; // NULL if none is known
} Fact;

static Element element_at(const Fact *fact, int64_t index) {
  return fact->elements && index >= 0 && index < fact->count ? fact->elements[index] : (Element){0};
}

// -1 if it is not a constant, or is above `most`.
static int small_count(const Shape *shape, int most) {
  int64_t count = 1;
  for (int axis = 0; axis < shape->rank; ++axis) {
    if (!size_is_constant(shape->dims[axis]) || shape->dims[axis].constant > most) return -1;
    count *= shape->dims[axis].constant;
    if (count > most) return -1;
  }
  return (int)count;
}

Value *captured_value(const Value *input) {
  const Graph *body = input->node->graph;
  for (int i = 0; i < body->captured.count && body->parent; ++i)
    if (body->inputs.items[i] == input) return body->captured.items[i];
  return NULL;
}

// ---- One element of each primitive's result ----

// A row-major position, split about one axis.
typedef struct Place {
  int64_t outer, along, inner, inner_count;
} Place;

static Place place_of(const Shape *shape, int axis, int64_t index) {
  const int64_t inner = shape_product(shape, axis + 1, shape->rank).constant, extent = shape->dims[axis].constant;
  return (Place){index / inner / extent, index / inner % extent, index % inner, inner};
}

static Element element_along(const Fact *fact, const Value *x, int axis, Place place) {
  if (!fact->elements) return (Element){0};
  return element_at(fact, (place.outer * x->shape.dims[axis].constant + place.along) * place.inner_count + place.inner);
}

static Element view_element(const Node *node, const Fact *x, int64_t index) {
  const Shape *shape = &node->outputs[0]->shape;
  Size position = node->as.view.offset;
  for (int axis = 0; axis < shape->rank; ++axis)
    position = size_add(position, size_times(node->as.view.strides[axis], place_of(shape, axis, index).along));
  return size_is_constant(position) ? element_at(x, position.constant) : (Element){0};
}

static Element concat_element(const Node *node, const Fact *const *parts, int64_t index) {
  const int axis = node->as.axis;
  Place place = place_of(&node->outputs[0]->shape, axis, index);
  for (int i = 0; i < node->input_count && size_is_constant(node->inputs[i]->shape.dims[axis]); ++i) {
    const int64_t extent = node->inputs[i]->shape.dims[axis].constant;
    if (place.along < extent) return element_along(parts[i], node->inputs[i], axis, place);
    place.along -= extent;
  }
  return (Element){0};
}

static Element pad_element(const Node *node, const Fact *const *inputs, int64_t index) {
  const Shape *shape = &node->inputs[0]->shape;
  int64_t position = 0;
  if (small_count(shape, MOST_ELEMENTS) < 0) return (Element){0};
  for (int axis = 0; axis < shape->rank; ++axis) {
    const Size before = node->as.pad.before[axis];
    if (!size_is_constant(before)) return (Element){0};
    const int64_t along = place_of(&node->outputs[0]->shape, axis, index).along - before.constant;
    if (along < 0 || along >= shape->dims[axis].constant) return element_at(inputs[1], 0);
    position = position * shape->dims[axis].constant + along;
  }
  return element_at(inputs[0], position);
}

// The position that a known index stands for, or -1.
static int64_t position_of(Element index, Size extent) {
  if (!index.known || !size_is_constant(index.top) || !size_is_constant(extent)) return -1;
  const int64_t position = index.top.constant < 0 ? index.top.constant + extent.constant : index.top.constant;
  return position >= 0 && position < extent.constant ? position : -1;
}

static Element gather_element(const Node *node, const Fact *const *inputs, int64_t index) {
  const int axis = node->as.axis;
  Place place = place_of(&node->outputs[0]->shape, axis, index);
  place.along = position_of(element_at(inputs[1], index), node->inputs[0]->shape.dims[axis]);
  return place.along < 0 ? (Element){0} : element_along(inputs[0], node->inputs[0], axis, place);
}

static Element combine(Reduction kind, DType type, Element a, Element b) {
  static const ScalarOp ops[] = {SCALAR_ADD, SCALAR_MUL, SCALAR_MIN, SCALAR_MAX};
  return kind == REDUCE_REPLACE ? b : element_apply(ops[kind], type, type, (Element[]){a, b});
}

static Element scatter_element(const Node *node, const Fact *const *inputs, int64_t index) {
  const int axis = node->as.scatter.axis;
  const Value *x = node->inputs[0], *updates = node->inputs[2];
  if (small_count(&updates->shape, MOST_ELEMENTS) < 0) return (Element){0};
  Place place = place_of(&x->shape, axis, index);
  const int64_t target = place.along;
  Element result = element_at(inputs[0], index);
  for (place.along = 0; place.along < updates->shape.dims[axis].constant; ++place.along) {
    const int64_t position = position_of(element_along(inputs[1], updates, axis, place), x->shape.dims[axis]);
    if (position < 0) return (Element){0};
    if (position == target)
      result = combine(node->as.scatter.kind, x->type, result, element_along(inputs[2], updates, axis, place));
  }
  return result;
}

static Element reduce_element(const Node *node, const Fact *x, int64_t index) {
  const Value *source = node->inputs[0];
  Element result = {0};
  const Reduction kind = node->as.reduce.kind;
  // ONNX does not fix the order in which more than two floats are added or multiplied, so the rounding is unknown.
  const bool ordered = kind == REDUCE_MIN || kind == REDUCE_MAX || x->count <= 2 || !dtype_is_float(source->type);
  if (!x->elements || kind > REDUCE_MAX || !ordered) return result;
  for (int i = 0, taken = 0; i < x->count; ++i) {
    int64_t target = 0;
    for (int axis = 0; axis < source->shape.rank; ++axis)
      if (!(node->as.reduce.axes >> axis & 1))
        target = target * source->shape.dims[axis].constant + place_of(&source->shape, axis, i).along;
    if (target == index) result = taken++ ? combine(kind, source->type, result, x->elements[i]) : x->elements[i];
  }
  return result;
}

static Element scan_element(const Node *node, const Fact *x, int64_t index) {
  const ScanAttributes *scan = &node->as.scan;
  const Value *source = node->inputs[0];
  if (dtype_is_float(source->type)) return (Element){0};
  Place place = place_of(&source->shape, scan->axis, index);
  const int64_t own = place.along;
  Element result = element_of(size_of(scan->kind == REDUCE_PRODUCT));
  for (place.along = 0; place.along < source->shape.dims[scan->axis].constant; ++place.along)
    if (place.along == own ? !scan->exclusive : (place.along > own) == scan->reverse)
      result = combine(scan->kind, source->type, result, element_along(x, source, scan->axis, place));
  return result;
}

static Element map_element(const Node *node, const Fact *const *inputs, int64_t index) {
  Element operands[3] = {0};
  for (int i = 0; i < node->input_count; ++i) operands[i] = element_at(inputs[i], index);
  return element_apply(node->as.scalar, node->inputs[node->input_count - 1]->type, node->outputs[0]->type, operands);
}

static Element node_element(const Node *node, const Fact *const *inputs, int64_t index) {
  switch (node->op) {
  case OP_CONSTANT: return element_of_constant(node->outputs[0]->type, node->as.constant.data, index);
  case OP_SIZES: return element_of(node->as.sizes[index]);
  case OP_IOTA: return element_of(size_of(index));
  case OP_VIEW: return view_element(node, inputs[0], index);
  case OP_PAD: return pad_element(node, inputs, index);
  case OP_CONCAT: return concat_element(node, inputs, index);
  case OP_MAP: return map_element(node, inputs, index);
  case OP_REDUCE: return reduce_element(node, inputs[0], index);
  case OP_SCAN: return scan_element(node, inputs[0], index);
  case OP_GATHER: return gather_element(node, inputs, index);
  case OP_SCATTER: return scatter_element(node, inputs, index);
  default: return (Element){0};
  }
}

// ---- Whole values ----

static bool is_complete(const Fact *fact) {
  for (int i = 0; i < fact->count; ++i)
    if (!element_at(fact, i).known) return false;
  return fact->count >= 0;
}

static void set_element(Importer *importer, Fact *fact, int index, Element element) {
  if (!element.known) return;
  if (!fact->elements) fact->elements = arena_new(importer->scratch, Element, fact->count);
  fact->elements[index] = element;
}

static void evaluate_constant(Importer *importer, Value *value, Fact *fact) {
  Arena *scratch = arena_open();
  HostTensor tensor;
  fact->constant = eval_constant(scratch, value, MOST_FOLDED, &tensor);
  for (int i = 0; i < fact->count && fact->constant; ++i)
    set_element(importer, fact, i, element_of_constant(tensor.type, tensor.data, i));
  arena_close(scratch);
}

static Fact *fact_of(Importer *importer, Value *value, int depth) {
  Fact *fact = table_get_pointer(&importer->facts, value);
  if (fact) return fact;
  const Node *node = value->node;
  if (node->op == OP_INPUT && captured_value(value)) {
    fact = arena_copy(importer->scratch, fact_of(importer, captured_value(value), depth), sizeof *fact);
    fact->constant = false; // as far as the evaluator can see
    if (fact->elements)
      fact->elements = arena_copy(importer->scratch, fact->elements, (size_t)fact->count * sizeof(Element));
    table_put_pointer(&importer->facts, value, fact);
    return fact;
  }
  fact = arena_new(importer->scratch, Fact, 1);
  fact->count = small_count(&value->shape, MOST_ELEMENTS);
  table_put_pointer(&importer->facts, value, fact);
  if (depth > MOST_DEPTH || node->op == OP_INPUT || node_is_opaque(node)) return fact;

  const Fact **inputs = arena_new(importer->scratch, const Fact *, node->input_count);
  fact->constant = node->op != OP_SIZES && shape_is_constant(&value->shape);
  if (fact->count < 0 && !fact->constant) return fact;
  for (int i = 0; i < node->input_count; ++i) {
    inputs[i] = fact_of(importer, node->inputs[i], depth + 1);
    fact->constant &= inputs[i]->constant;
  }
  for (int i = 0; i < fact->count; ++i) set_element(importer, fact, i, node_element(node, inputs, i));
  if (fact->constant && fact->count > 0 && !is_complete(fact) && !dtype_is_float(value->type))
    evaluate_constant(importer, value, fact);
  return fact;
}

static SizeList sizes_of_tensor(Arena *arena, const HostTensor *tensor) {
  const int count = (int)host_tensor_count(tensor);
  Size *items = arena_new(arena, Size, count);
  for (int i = 0; i < count; ++i) items[i] = size_of(element_get_int(tensor->type, tensor->data, i));
  return (SizeList){items, count};
}

static Size size_of_element(Lowering *l, Element element) {
  const Size condition = size_sub(size_of(1), element.doubt);
  Table *presumed = &importer_of(l)->presumed;
  if (size_is(condition, 1) || table_get(presumed, &condition, sizeof condition) == l->g) return element.top;
  table_put(presumed, &condition, sizeof condition, l->g);
  op_check(l->g, condition,
           "the model's arithmetic on these shapes overflows or rounds; build with a range that ends (--max-shape)");
  return element.top;
}

bool known_number(Lowering *l, Value *value, double *number) {
  return dtype_is_float(value->type) && small_count(&value->shape, 1) == 1 &&
         element_number(element_at(fact_of(importer_of(l), value, 0), 0), value->type, number);
}

bool known_sizes(Lowering *l, Value *value, SizeList *sizes) {
  if (dtype_is_float(value->type) || small_count(&value->shape, MOST_READ) < 0) return false;
  Importer *importer = importer_of(l);
  const Fact *fact = fact_of(importer, value, 0);
  HostTensor tensor;
  if (fact->count < 0 && fact->constant && value->type != DTYPE_U64 && known_constant(l, value, &tensor)) {
    *sizes = sizes_of_tensor(importer->scratch, &tensor);
    return true;
  }
  if (!is_complete(fact)) return false;
  Size *items = arena_new(importer->scratch, Size, fact->count);
  for (int i = 0; i < fact->count; ++i) items[i] = size_of_element(l, fact->elements[i]);
  *sizes = (SizeList){items, fact->count};
  return true;
}

bool known_to_be(Lowering *l, Value *value, int64_t number) {
  SizeList sizes;
  return known_sizes(l, value, &sizes) && sizes.count == 1 && size_is(sizes.items[0], number);
}

// The size, with the bounds that the checks give it.
static Size require_within(Graph *g, Size size, const char *what, int64_t min, int64_t max) {
  if (size_is_constant(size) && (size.constant < min || size.constant > max))
    fail(size.constant > max && max >= MOST_EXTENT ? FERRULE_LIMIT_EXCEEDED : FERRULE_INVALID_MODEL,
         "%s is %" PRId64 ", outside %" PRId64 " to %" PRId64, what, size.constant, min, max);
  if (size_lower_bound(size) < min && min > -MOST_EXTENT && !size_proves_le(size_of(min), size)) {
    op_check(g, size_less(size_of(min - 1), size), "%s is below %" PRId64, what, min);
    size = size_max(size, size_of(min));
  }
  if (size_upper_bound(size) > max && max < MOST_EXTENT && !size_proves_le(size, size_of(max))) {
    op_check(g, size_less(size, size_of(max + 1)), "%s is above %" PRId64, what, max);
    // A limit of this order proves little, and would hide that the size equals others.
    if (max < OPEN_EXTENT || size_is_late(size)) size = size_min(size, size_of(max));
  }
  return size;
}

// If earlier reads gave some of the elements, puts `filler` in place of all that are known, so that this read need not
// come after those.
static Value *without_late_sizes(Lowering *l, Value *value, const Fact *fact, int64_t filler) {
  bool any = false;
  for (int i = 0; i < fact->count; ++i) any |= element_at(fact, i).known && size_is_late(fact->elements[i].top);
  if (!any) return value;
  Value *flat = op_reshape(l->g, op_cast(l->g, value, DTYPE_I64), &SHAPE(size_of(fact->count)));
  Value **parts = arena_new(l->arena, Value *, fact->count);
  for (int i = 0; i < fact->count; ++i)
    parts[i] = fact->elements[i].known
                   ? op_constant(l->g, DTYPE_I64, &SHAPE(size_of(1)), arena_copy(l->arena, &filler, sizeof filler))
                   : op_slice(l->g, flat, 0, size_of(i), size_of(1), size_of(1));
  return op_concat(l->g, parts, fact->count, 0);
}

// Keeps what is known of the elements, and reads the others.
static SizeList read_unknown(Lowering *l, Value *value, const char *what, int64_t min, int64_t max) {
  Importer *importer = importer_of(l);
  constant_extent(shape_count(&value->shape), arena_printf(importer->scratch, "the length of %s", what));
  const int count = small_count(&value->shape, MOST_READ);
  if (count < 0) fail(FERRULE_LIMIT_EXCEEDED, "%s has more than %d elements", what, MOST_READ);
  value = op_capture(l->g, value);
  Size *items = arena_new(importer->scratch, Size, count);
  Fact *fact = fact_of(importer, value, 0);
  op_read(l->g, without_late_sizes(l, value, fact, min),
          arena_printf(importer->scratch, "%s of '%.200s'", what, l->state->name), min, max, items);
  for (int i = 0; i < fact->count; ++i) {
    if (element_at(fact, i).known) items[i] = size_of_element(l, fact->elements[i]);
    set_element(importer, fact, i, element_of(items[i]));
  }
  return (SizeList){items, count};
}

SizeList value_sizes(Lowering *l, Value *value, const char *what, int64_t min, int64_t max) {
  if (dtype_is_float(value->type))
    fail(FERRULE_INVALID_MODEL, "%s must be of an integer type, not %s", what, dtype_name(value->type));
  SizeList sizes;
  if (!known_sizes(l, value, &sizes)) sizes = read_unknown(l, value, what, min, max);
  Size *items = arena_new(l->arena, Size, sizes.count);
  for (int i = 0; i < sizes.count; ++i) items[i] = require_within(l->g, sizes.items[i], what, min, max);
  return (SizeList){items, sizes.count};
}

Value *fold_known(Lowering *l, Value *value) {
  SizeList sizes;
  if (value_is(value, OP_CONSTANT) || value_is(value, OP_SIZES) || dtype_is_storage_only(value->type) ||
      small_count(&value->shape, MOST_ELEMENTS) < 0 || !known_sizes(l, value, &sizes))
    return value;
  void *data = arena_new(l->arena, int64_t, sizes.count + 1);
  for (int i = 0; i < sizes.count; ++i) {
    if (!size_is_constant(sizes.items[i]))
      return op_cast(l->g, op_sizes(l->g, &value->shape, sizes.items), value->type);
    element_set_int(value->type, data, i, sizes.items[i].constant);
  }
  return op_constant(l->g, value->type, &value->shape, data);
}
