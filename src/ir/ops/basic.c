// Inputs, constants, checks, and what the other files of this folder share.
#include "ir/ops.h"
#include "ir/weight.h"

#include <string.h>

static Arena *arena_of(const Graph *g) { return g->module->arena; }

const char *op_spell_shape(Graph *g, const Shape *shape) {
  Text text = {.arena = arena_of(g)};
  shape_print(&text, shape);
  return text_string(&text);
}

void op_require_axis(const Value *x, int axis) {
  if (axis < 0 || axis >= x->shape.rank)
    fail(FERRULE_INVALID_MODEL, "axis %d is out of range for a tensor of rank %d", axis, x->shape.rank);
}

void op_require_same_type(const Value *a, const Value *b) {
  if (a->type != b->type)
    fail(FERRULE_INVALID_MODEL, "the operands' types differ: %s and %s", dtype_name(a->type), dtype_name(b->type));
}

static Value *add_input(Graph *g, DType type, const Shape *shape, Value *outer) {
  ensure(!g->owner);
  Value *input = node_define_output(node_create(g, OP_INPUT, NULL, 0, 1), 0, type, shape);
  vec_push(arena_of(g), &g->inputs, input);
  vec_push(arena_of(g), &g->captured, outer);
  return input;
}

Value *op_input(Graph *g, DType type, const Shape *shape) { return add_input(g, type, shape, NULL); }

Value *op_capture(Graph *g, Value *value) {
  const Node *node = value->node;
  if (node->graph == g) return value;
  ensure(g->parent);
  // A value that costs nothing to make is made again inside the body, and not captured, so that passes there can see
  // what it is.
  if (node->op == OP_CONSTANT || node->op == OP_SIZES || node->op == OP_IOTA)
    return node_clone(g, node, NULL)->outputs[0];
  if (node->op == OP_VIEW) return node_clone(g, node, (Value *[]){op_capture(g, node->inputs[0])})->outputs[0];
  if (value_is_weight(value)) return weight_clone(g, value);
  Value *outer = op_capture(g->parent, value);
  for (int i = 0; i < g->captured.count; ++i)
    if (g->captured.items[i] == outer) return g->inputs.items[i];
  return add_input(g, value->type, &value->shape, outer);
}

static Node *capturing_node(Graph *g, Op op, Value *const *operands, int count, int output_count) {
  Value *few[4], **own = count <= COUNT_OF(few) ? few : arena_new(arena_of(g), Value *, count);
  for (int i = 0; i < count; ++i) own[i] = op_capture(g, operands[i]);
  return node_create(g, op, own, count, output_count);
}

Value *op_node(Graph *g, Op op, Value *const *operands, int count, DType type, const Shape *shape) {
  for (int axis = 0; axis < shape->rank; ++axis)
    if (size_upper_bound(shape->dims[axis]) < 0)
      fail(FERRULE_INVALID_MODEL, "the result would have the shape %s", op_spell_shape(g, shape));
  return node_define_output(capturing_node(g, op, operands, count, 1), 0, type, shape);
}

void op_output(Graph *g, Value *const *values, int count) {
  g->cursor = NULL;
  capturing_node(g, OP_OUTPUT, values, count, 0);
}

Value *op_constant(Graph *g, DType type, const Shape *shape, const void *data) {
  ensure(shape_is_constant(shape) && data);
  Value *constant = op_node(g, OP_CONSTANT, NULL, 0, type, shape);
  constant->node->as.constant.data = data;
  return constant;
}

Value *op_number(Graph *g, DType type, double number) {
  void *element = arena_new(arena_of(g), int64_t, 1);
  element_set_double(type, element, 0, number);
  return op_constant(g, type, &(Shape){0}, element);
}

Value *op_integer(Graph *g, DType type, int64_t number) {
  void *element = arena_new(arena_of(g), int64_t, 1);
  element_set_int(type, element, 0, number);
  return op_constant(g, type, &(Shape){0}, element);
}

Value *op_sizes(Graph *g, const Shape *shape, const Size *sizes) {
  ensure(shape_is_constant(shape));
  const int64_t count = shape_count(shape).constant;
  int64_t *numbers = arena_new(arena_of(g), int64_t, count), known = 0;
  for (; known < count && size_is_constant(sizes[known]); ++known) numbers[known] = sizes[known].constant;
  if (known == count) return op_constant(g, DTYPE_I64, shape, numbers);
  Value *value = op_node(g, OP_SIZES, NULL, 0, DTYPE_I64, shape);
  value->node->as.sizes = arena_copy(arena_of(g), sizes, (size_t)count * sizeof *sizes);
  return value;
}

Value *op_size(Graph *g, Size size) { return op_sizes(g, &(Shape){0}, &size); }
Value *op_iota(Graph *g, Size count) { return op_node(g, OP_IOTA, NULL, 0, DTYPE_I64, &SHAPE(count)); }

Value *op_iota_along(Graph *g, Size count, int axis, int rank) {
  Shape shape = {0};
  for (int i = 0; i < rank; ++i) shape_append(&shape, i == axis ? count : size_of(1));
  return op_reshape(g, op_iota(g, count), &shape);
}

void op_check(Graph *g, Size condition, const char *format, ...) {
  if (size_lower_bound(condition) > 0) return;
  Text message = {.arena = arena_of(g)};
  const Origin origin = g->module->origin;
  if (origin.count && !size_is_constant(condition))
    text_printf(&message, "node '%s' (%s): ", origin.sources[0]->name, origin.sources[0]->op_type);
  va_list arguments;
  va_start(arguments, format);
  text_vprintf(&message, format, arguments);
  va_end(arguments);
  if (size_is_constant(condition)) fail(FERRULE_INVALID_MODEL, "%s", text_string(&message));
  node_create(g, OP_CHECK, NULL, 0, 0)->as.check = (CheckAttributes){condition, text_string(&message)};
}

static int complexity(Size size) {
  return size_is_constant(size) ? 0 : size_is_late(size) ? 3 : size_as_symbol(size) ? 1 : 2;
}

Size op_check_equal(Graph *g, Size a, Size b, const char *what) {
  if (size_same(a, b)) return a;
  Text both = {.arena = arena_of(g)};
  size_print(&both, a);
  text_printf(&both, " and ");
  size_print(&both, b);
  op_check(g, size_equal(a, b), "%s must be equal, but are %s", what, text_string(&both));
  return complexity(b) < complexity(a) ? b : a;
}
