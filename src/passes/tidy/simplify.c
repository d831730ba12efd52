// Identities that hold for every input, NaN, infinities and signed zeros included; and the merging of views.
#include <math.h>

#include "passes/pass.h"

// True if `x op value` is x.
static bool is_neutral(ScalarOp op, Value *value) {
  double number;
  if (!uniform_number(value, &number)) return false;
  const bool real = dtype_is_float(value->type), flag = value->type == DTYPE_BOOL;
  switch (op) {
  case SCALAR_ADD: return number == 0 && (!real || signbit(number)); // -0 + 0 is +0
  case SCALAR_SUB: return number == 0 && !signbit(number);
  case SCALAR_MUL:
  case SCALAR_DIV: return number == 1;
  case SCALAR_AND: return flag && number == 1;
  case SCALAR_OR:
  case SCALAR_XOR: return number == 0;
  case SCALAR_MIN: return number == INFINITY;
  case SCALAR_MAX: return number == -INFINITY;
  default: return false;
  }
}

// True if `x op value` is the value.
static bool is_absorbing(ScalarOp op, Value *value) {
  if (dtype_is_float(value->type)) return false;
  if (op == SCALAR_MUL || op == SCALAR_AND) return value_is_uniform(value, 0);
  return op == SCALAR_OR && value->type == DTYPE_BOOL && value_is_uniform(value, 1);
}

static Value *simplify_binary(const Node *node) {
  const ScalarOp op = node->as.scalar;
  Value *a = node->inputs[0], *b = node->inputs[1];
  if (is_neutral(op, b) || is_absorbing(op, a)) return a;
  if ((op != SCALAR_SUB && op != SCALAR_DIV && is_neutral(op, a)) || is_absorbing(op, b)) return b;
  if (a == b && (op == SCALAR_AND || op == SCALAR_OR || op == SCALAR_MIN || op == SCALAR_MAX)) return a;
  if (op == SCALAR_XOR && is_map(a, SCALAR_XOR) && operand(a, 1) == b) return operand(a, 0);
  return NULL;
}

// True if each value of the first type is a value of the second, of the same kind.
static bool widens(DType from, DType to) {
  const DTypeInfo *a = dtype_info(from), *b = dtype_info(to);
  if (from == DTYPE_BOOL) return !dtype_is_storage_only(to);
  if (dtype_is_storage_only(to) || to == DTYPE_BOOL || dtype_is_float(from) != dtype_is_float(to)) return false;
  return a->lowest >= b->lowest && a->highest <= b->highest;
}

static Value *simplify_cast(Graph *g, const Node *node) {
  Value *middle = node->inputs[0];
  const DType type = node->outputs[0]->type;
  if (middle->type == type) return middle;
  if (!is_map(middle, SCALAR_CAST) || !widens(operand(middle, 0)->type, middle->type)) return NULL;
  Value *x = operand(middle, 0);
  return x->type == type || !dtype_is_storage_only(type) ? op_cast(g, x, type) : NULL;
}

static Value *simplify_select(const Node *node) {
  Value *const *in = node->inputs;
  if (in[1] == in[2] || value_is_uniform(in[0], 1)) return in[1];
  if (value_is_uniform(in[0], 0)) return in[2];
  return in[1]->type == DTYPE_BOOL && value_is_uniform(in[1], 1) && value_is_uniform(in[2], 0) ? in[0] : NULL;
}

static Value *simplify_map(Graph *g, const Node *node) {
  Value *x = node->inputs[0];
  switch (node->as.scalar) {
  case SCALAR_CAST: return simplify_cast(g, node);
  case SCALAR_SELECT: return simplify_select(node);
  case SCALAR_NEG: return is_map(x, SCALAR_NEG) ? operand(x, 0) : NULL;
  default: return node->input_count == 2 ? simplify_binary(node) : NULL;
  }
}

// An outer product, such as that of positions and frequencies, is a map that its readers can compute.
static Value *simplify_outer_product(Graph *g, const Node *matmul) {
  Value *a = matmul->inputs[0];
  return size_is(a->shape.dims[a->shape.rank - 1], 1) && a->type == matmul->outputs[0]->type && dtype_is_float(a->type)
             ? op_mul(g, a, matmul->inputs[1])
             : NULL;
}

void simplify(Pass *pass, Graph *graph) {
  for_each_node (node, graph) {
    Value *simpler = node->op == OP_MAP ? simplify_map(rewrite_at(node), node) : NULL;
    if (node->op == OP_MATMUL) simpler = simplify_outer_product(rewrite_at(node), node);
    if (simpler) replace_node(pass, node, simpler);
    if (node->op == OP_VIEW) merge_view(pass, node);
  }
}
