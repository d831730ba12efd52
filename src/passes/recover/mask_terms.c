#include "passes/recover/mask_terms.h"

#include <math.h>

#include "eval/eval.h"

enum { MOST_DEPTH = 10 };

const Node *map_beneath(const Value *value) {
  const Node *node = value_is(value, OP_VIEW) ? operand(value, 0)->node : value->node;
  return node->op == OP_MAP ? node : NULL;
}

Value *input_seen(Graph *g, Value *value, int index) {
  Value *input = map_beneath(value)->inputs[index];
  return value_is(value, OP_VIEW) ? op_view(g, input, &value->shape, &value->node->as.view) : input;
}

// ---- Choices ----

// The map on rank-0 constants, with `x` for the one operand that is not a number.
static Value *apply_to_number(Graph *g, const Node *map, Value *x) {
  Value *inputs[3] = {0};
  for (int i = 0; i < map->input_count; ++i) {
    const void *element = value_uniform_element(map->inputs[i]);
    inputs[i] = element ? op_constant(g, map->inputs[i]->type, &(Shape){0}, element) : x;
  }
  Value *result = node_clone(g, map, inputs)->outputs[0];
  result->shape = (Shape){0};
  return result;
}

// Returns the condition, or NULL. `outcomes` are expressions for the value where that is true, and where it is false.
static Value *find_condition(Graph *g, Value *value, int depth, Value *outcomes[2]) {
  const Node *map = depth < MOST_DEPTH ? map_beneath(value) : NULL;
  int varying = 0, count = 0;
  for (int i = 0; map && i < map->input_count; ++i)
    if (!value_uniform_element(map->inputs[i])) varying = i, ++count;
  Value *condition =
      count == 1 && !map->fault ? find_condition(g, input_seen(g, value, varying), depth + 1, outcomes) : NULL;
  if (!condition && value->type != DTYPE_BOOL) return NULL;
  for (int i = 0; i < 2; ++i)
    outcomes[i] = condition ? apply_to_number(g, map, outcomes[i]) : op_integer(g, DTYPE_BOOL, !i);
  return condition ? condition : value;
}

bool value_as_choice(Graph *g, Value *value, Choice *choice) {
  Value *outcomes[2];
  choice->condition = find_condition(g, value, 0, outcomes);
  if (!choice->condition) return false;
  Arena *arena = arena_open();
  HostTensor yes, no;
  const bool known = eval_constant(arena, outcomes[0], 1, &yes) && eval_constant(arena, outcomes[1], 1, &no);
  if (known) {
    choice->yes = element_get_double(yes.type, yes.data, 0);
    choice->no = element_get_double(no.type, no.data, 0);
  }
  arena_close(arena);
  return known;
}

// ---- Biases ----

// Models hide keys with numbers from -1e4 down.
static const double LARGEST_SMALL_CONSTANT = 9000, LARGEST_BIAS = 1e10;

static double constant_bound(const Value *constant) {
  double bound = 0;
  for (int64_t i = 0; i < shape_count(&constant->shape).constant; ++i) {
    const double magnitude = fabs(element_get_double(constant->type, constant->node->as.constant.data, i));
    if (!(magnitude <= LARGEST_SMALL_CONSTANT)) return INFINITY;
    bound = fmax(bound, magnitude);
  }
  return bound;
}

static double bound_of(Value *value, int depth);

static double map_bound(Value *value, int depth) {
  double factor;
  Value *scaled = match_scaling(value, &factor);
  if (scaled) return fabs(factor) <= LARGEST_SMALL_CONSTANT ? bound_of(scaled, depth) * fabs(factor) : INFINITY;
  switch (value->node->as.scalar) {
  case SCALAR_SIGMOID:
  case SCALAR_TANH: return 1;
  case SCALAR_NEG:
  case SCALAR_ABS:
  case SCALAR_CAST: return bound_of(operand(value, 0), depth);
  case SCALAR_MIN:
  case SCALAR_MAX:
  case SCALAR_ADD:
  case SCALAR_SUB: return bound_of(operand(value, 0), depth) + bound_of(operand(value, 1), depth);
  case SCALAR_MUL: return bound_of(operand(value, 0), depth) * bound_of(operand(value, 1), depth);
  case SCALAR_SELECT: return bound_of(operand(value, 1), depth) + bound_of(operand(value, 2), depth);
  default: return INFINITY;
  }
}

// The size that a value may be expected to have, or infinity. A product counts as a large score.
static double bound_of(Value *value, int depth) {
  value = beneath_views(value);
  if (value->type == DTYPE_BOOL) return 1;
  if (depth == MOST_DEPTH) return INFINITY;
  switch (value->node->op) {
  case OP_CONSTANT: return constant_bound(value);
  case OP_IOTA: return (double)size_upper_bound(value->shape.dims[0]);
  case OP_MATMUL: return LARGEST_SMALL_CONSTANT;
  case OP_GATHER: return bound_of(operand(value, 0), depth + 1);
  case OP_PAD: return bound_of(operand(value, 0), depth + 1) + bound_of(operand(value, 1), depth + 1);
  case OP_MAP: return map_bound(value, depth + 1);
  default: return INFINITY;
  }
}

bool is_bias(Value *value) { return bound_of(value, 0) <= LARGEST_BIAS; }
