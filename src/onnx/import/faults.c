// Marks the nodes that check the model's own values while it runs, and words their faults. The gathers and divisions
// that lowerings make for their own ends stay unmarked, since some rely on reading 0 past an edge.
#include "ir/sizes/ramp.h"
#include "onnx/import/importer.h"

static const char *input_name(const Lowering *l, int index) { return l->state->node->inputs[index]; }

// The node beneath `result`, if this lowering made it.
static Node *own_node(const Lowering *l, Value *result) {
  const Value *made = beneath_views(result);
  return made->id >= l->state->first_value ? made->node : NULL;
}

// Positions that count up with a length are checked by shape, which also ends that length's range.
static void check_positions(Lowering *l, const Node *node, int indices, int data) {
  Value *positions = node->inputs[1];
  const Size rows = node->inputs[0]->shape.dims[node->op == OP_GATHER ? node->as.axis : node->as.scatter.axis];
  Strided ramp;
  Size low, high;
  if (!value_as_ramp(positions, &ramp) || !ramp_bounds(&ramp, &positions->shape, &low, &high)) return;
  const Size fits = size_max(size_less(high, rows), size_equal(shape_count(&positions->shape), size_of(0)));
  if (size_is_constant(fits) || size_is_late(fits)) return;
  op_check(l->g, fits, "the positions in '%s' go past the end of '%s', whose shape is %s", input_name(l, indices),
           input_name(l, data), op_spell_shape(l->g, &input(l, data)->shape));
}

Value *checking_indices(Lowering *l, Value *result, int indices, int data) {
  Node *node = own_node(l, result);
  if (!node || (node->op != OP_GATHER && node->op != OP_SCATTER)) return result;
  check_positions(l, node, indices, data);
  node->fault = arena_printf(l->arena,
                             "node '%s' (%s): an index in '%s' is out of range for '%s', whose shape is %s; check the "
                             "inputs that these indices come from, such as token ids or positions",
                             l->state->name, l->op_type, input_name(l, indices), input_name(l, data),
                             op_spell_shape(l->g, &input(l, data)->shape));
  return result;
}

Value *checked_below(Lowering *l, Value *x, Size limit, int indices, int data) {
  Graph *g = l->g;
  x = op_cast(g, x, DTYPE_I64);
  // A gather would count a negative index from the end.
  x = op_select(g, op_binary_number(g, SCALAR_LT, x, 0), op_size(g, limit), x);
  return checking_indices(l, op_take(g, op_iota(g, limit), x, 0), indices, data);
}

Value *checking_divisor(Lowering *l, Value *result, int divisor) {
  Node *node = own_node(l, result);
  if (!node || !dtype_is_integer(result->type) || !(node_is_map(node, SCALAR_DIV) || node_is_map(node, SCALAR_REM)))
    return result;
  if (!value_uniform_element(node->inputs[1]) || value_is_uniform(node->inputs[1], 0))
    node->fault = arena_printf(l->arena,
                               "node '%s' (%s): an integer is divided by zero, which '%s' holds; check the inputs that "
                               "the divisor comes from",
                               l->state->name, l->op_type, input_name(l, divisor));
  return result;
}

Value *exchange_as(Graph *g, Value *x, DType type, const char *side, const char *name) {
  Value *result = narrow_to(g, x, type);
  if (result == x || !node_is_map(result->node, SCALAR_CAST)) return result;
  const DTypeInfo *from = dtype_info(result->node->inputs[0]->type), *to = dtype_info(type);
  if (from->lowest < to->lowest || from->highest > to->highest)
    result->node->fault =
        arena_printf(g->module->arena, "%s '%s' holds a value that does not fit in %s; give the %s a wider type", side,
                     name, dtype_name(type), side);
  return result;
}
