// Short spellings for lowerings that do a lot of index arithmetic.
#pragma once

#include "onnx/import/lowering.h"

#define INVALID(...) fail(FERRULE_INVALID_MODEL, __VA_ARGS__)

static inline Size extent(const Value *x, int axis) { return x->shape.dims[axis < 0 ? axis + x->shape.rank : axis]; }

static inline Value *plus(Graph *g, Value *x, double number) {
  return number == 0 ? x : op_binary_number(g, SCALAR_ADD, x, number);
}
static inline Value *times(Graph *g, Value *x, double number) {
  return number == 1 ? x : op_binary_number(g, SCALAR_MUL, x, number);
}
// With a size as the second operand.
static inline Value *with_size(Graph *g, ScalarOp op, Value *x, Size size) {
  return op_binary(g, op, x, size_as(g, size, x->type));
}

static inline Value *is_less(Graph *g, Value *a, Value *b) { return op_binary(g, SCALAR_LT, a, b); }
static inline Value *is_at_most(Graph *g, Value *a, Value *b) { return op_binary(g, SCALAR_LE, a, b); }
static inline Value *is_equal(Graph *g, Value *a, Value *b) { return op_binary(g, SCALAR_EQ, a, b); }

// In these three, NULL stands for the operation's identity.
static inline Value *both(Graph *g, Value *a, Value *b) { return a && b ? op_binary(g, SCALAR_AND, a, b) : a ? a : b; }
static inline Value *sum_of(Graph *g, Value *a, Value *b) { return a && b ? op_add(g, a, b) : a ? a : b; }
static inline Value *product_of(Graph *g, Value *a, Value *b) { return a && b ? op_mul(g, a, b) : a ? a : b; }

// x where the condition holds, and the number elsewhere.
static inline Value *or_else(Graph *g, Value *condition, Value *x, double number) {
  return op_select(g, condition, x, op_number(g, x->type, number));
}

// A range along an axis, which the caller knows to be within x.
static inline Value *part_of(Graph *g, Value *x, int axis, Size start, Size count) {
  return op_slice(g, x, axis, start, count, size_of(1));
}
// One position along an axis, which keeps extent 1.
static inline Value *column(Graph *g, Value *x, int axis, int64_t position) {
  return part_of(g, x, axis, size_of(position), size_of(1));
}

#define RESHAPED(g, x, ...) op_reshape(g, x, &SHAPE(__VA_ARGS__))
#define ONE size_of(1)

Shape shape_with(Shape shape, int axis, Size size);
// The axes from `first` up to `end`.
Shape shape_part(const Shape *shape, int first, int end);
Shape shape_join(Shape first, Shape second);

// x, checked to have this shape. `what` names it.
Value *expect_shape(Graph *g, Value *x, Shape shape, const char *what);
Value *input_of_least_rank(Lowering *l, int index, int rank);
// An int32 or int64 input, as int64.
Value *index_input(Lowering *l, int index);
// An integer attribute in [1, 2^31).
int64_t positive_attribute(Lowering *l, const char *name, int64_t absent);
Shape shape_attribute(Lowering *l, const char *name);

// Crops or pads the far end of an axis.
Value *fit_axis(Graph *g, Value *x, int axis, Size size, double fill);
// Repeats each element along an axis.
Value *repeat_each(Graph *g, Value *x, int axis, Size count);

// 0 <= index < size
Value *is_within(Graph *g, Value *index, Size size);
Value *clamp_index(Graph *g, Value *index, Size size);
// The remainder that is not negative.
Value *wrap_index(Graph *g, Value *index, Size size);

// Numbers as the float type that holds them, and back, rounded and saturated.
Value *to_real(Graph *g, Value *x);
Value *from_real(Graph *g, Value *x, DType type);
