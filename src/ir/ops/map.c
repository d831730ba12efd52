#include "ir/ops.h"

static Value *map_node(Graph *g, ScalarOp op, Value *const *operands, int count, DType type) {
  Shape shape = {0};
  for (int i = 0; i < count; ++i) shape = op_broadcast_shape(g, &shape, &operands[i]->shape);
  Value *spread[3];
  for (int i = 0; i < count; ++i) spread[i] = op_broadcast(g, operands[i], &shape);
  Value *result = op_node(g, OP_MAP, spread, count, type, &shape);
  result->node->as.scalar = op;
  return result;
}

Value *op_map(Graph *g, ScalarOp op, Value *const *operands) {
  ensure(op != SCALAR_CAST && op != SCALAR_BITCAST);
  const ScalarInfo *info = scalar_info(op);
  const Value *last = operands[info->operands - 1];
  if (op == SCALAR_SELECT && operands[0]->type != DTYPE_BOOL)
    fail(FERRULE_INVALID_MODEL, "the condition is %s, not bool", dtype_name(operands[0]->type));
  if (info->operands > 1) op_require_same_type(operands[info->operands - 2], last);
  if (!scalar_takes(op, last->type))
    fail(FERRULE_INVALID_MODEL, "%s does not take %s", info->name, dtype_name(last->type));
  return map_node(g, op, operands, info->operands, info->gives_bool ? DTYPE_BOOL : last->type);
}

Value *op_unary(Graph *g, ScalarOp op, Value *a) {
  ensure(scalar_info(op)->operands == 1);
  return op_map(g, op, (Value *[]){a, a, a});
}

Value *op_binary(Graph *g, ScalarOp op, Value *a, Value *b) {
  ensure(scalar_info(op)->operands == 2);
  return op_map(g, op, (Value *[]){a, b, b});
}

Value *op_binary_number(Graph *g, ScalarOp op, Value *a, double b) {
  return op_binary(g, op, a, op_number(g, a->type, b));
}

Value *op_select(Graph *g, Value *condition, Value *if_true, Value *if_false) {
  return op_map(g, SCALAR_SELECT, (Value *[]){condition, if_true, if_false});
}

Value *op_cast(Graph *g, Value *x, DType type) {
  return x->type == type ? op_capture(g, x) : map_node(g, SCALAR_CAST, &x, 1, type);
}

Value *op_bitcast(Graph *g, Value *x, DType type) {
  if (dtype_bytes(type) != dtype_bytes(x->type))
    fail(FERRULE_INVALID_MODEL, "%s and %s differ in size", dtype_name(x->type), dtype_name(type));
  return x->type == type ? op_capture(g, x) : map_node(g, SCALAR_BITCAST, &x, 1, type);
}
