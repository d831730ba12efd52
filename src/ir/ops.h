// Making nodes. Each function checks its operands, failing with FERRULE_INVALID_MODEL, works out the result's shape
// and adds nodes at the graph's cursor. Where two extents must agree and that cannot be proved, it adds a run-time
// check. An operand may belong to an enclosing graph. Axes are not negative.
#pragma once

#include "ir/graph.h"

// ---- Sources and ends ----

Value *op_input(Graph *g, DType type, const Shape *shape);
void op_output(Graph *g, Value *const *values, int count);

// `data` is not copied.
Value *op_constant(Graph *g, DType type, const Shape *shape, const void *data);
// Rank-0 constants.
Value *op_number(Graph *g, DType type, double number);
Value *op_integer(Graph *g, DType type, int64_t number);
// An int64 tensor of constant shape, and a rank-0 one.
Value *op_sizes(Graph *g, const Shape *shape, const Size *sizes);
Value *op_size(Graph *g, Size size);
Value *op_iota(Graph *g, Size count);
// int64, of rank `rank`: counts along `axis`, and has extent 1 elsewhere.
Value *op_iota_along(Graph *g, Size count, int axis, int rank);

// The same value, as one of g's own.
Value *op_capture(Graph *g, Value *value);

// Fails now if the condition is known to be 0, and adds an OP_CHECK if it is not known.
void op_check(Graph *g, Size condition, const char *format, ...) PRINTF_LIKE(3);
// Requires a == b, and returns the simpler of the two.
Size op_check_equal(Graph *g, Size a, Size b, const char *what);

// ---- Views (ops_view.c) ----

// Merges with a view that it reads where it can, and returns x itself if nothing moves.
Value *op_view(Graph *g, Value *x, const Shape *shape, const Strided *walk);
Value *op_reshape(Graph *g, Value *x, const Shape *shape);
Value *op_permute(Graph *g, Value *x, const int *order); // the result's axis i is x's order[i]
Value *op_swap_axes(Graph *g, Value *x, int a, int b);
Value *op_unsqueeze(Graph *g, Value *x, int axis);
Value *op_squeeze(Graph *g, Value *x, int axis);
// `count` elements from `start`, `step` apart. The caller makes sure that they are within x.
Value *op_slice(Graph *g, Value *x, int axis, Size start, Size count, Size step);
// NumPy's rules, also for an extent that only turns out to be 1 at run time.
Value *op_broadcast(Graph *g, Value *x, const Shape *shape);
Shape op_broadcast_shape(Graph *g, const Shape *a, const Shape *b);

// ---- Maps (ops_map.c) ----

// Operands broadcast together, and have one type.
Value *op_map(Graph *g, ScalarOp op, Value *const *operands);
Value *op_unary(Graph *g, ScalarOp op, Value *a);
Value *op_binary(Graph *g, ScalarOp op, Value *a, Value *b);
// With a number of a's type as the second operand.
Value *op_binary_number(Graph *g, ScalarOp op, Value *a, double b);
Value *op_select(Graph *g, Value *condition, Value *if_true, Value *if_false);
Value *op_cast(Graph *g, Value *x, DType type);
Value *op_bitcast(Graph *g, Value *x, DType type);

static inline Value *op_add(Graph *g, Value *a, Value *b) { return op_binary(g, SCALAR_ADD, a, b); }
static inline Value *op_sub(Graph *g, Value *a, Value *b) { return op_binary(g, SCALAR_SUB, a, b); }
static inline Value *op_mul(Graph *g, Value *a, Value *b) { return op_binary(g, SCALAR_MUL, a, b); }
static inline Value *op_div(Graph *g, Value *a, Value *b) { return op_binary(g, SCALAR_DIV, a, b); }

// ---- The other primitives and the composites (ops_tensor.c) ----

Value *op_pad(Graph *g, Value *x, const Size *before, const Size *after, Value *fill);
Value *op_concat(Graph *g, Value *const *parts, int count, int axis);
Value *op_reduce(Graph *g, Value *x, Reduction kind, unsigned axes);
Value *op_arg_reduce(Graph *g, Value *x, Reduction kind, int axis, bool last);
Value *op_scan(Graph *g, Value *x, ScanAttributes scan);
// `extents` are the result's spatial ones.
Value *op_window(Graph *g, Value *x, const PoolAttributes *pool, const Size *extents);
Value *op_conv(Graph *g, Value *x, Value *w, const ConvAttributes *conv, const Size *extents);
// Ranks of at least 2. The leading axes broadcast.
Value *op_matmul(Graph *g, Value *a, Value *b);
// The axes other than `axis` broadcast between x and the indices, which have one rank.
Value *op_gather(Graph *g, Value *x, Value *indices, int axis);
// NumPy's take: `axis` of x gives way to all the axes of the indices.
Value *op_take(Graph *g, Value *x, Value *indices, int axis);
// The indices broadcast to the shape of the updates.
Value *op_scatter(Graph *g, Value *x, Value *indices, Value *updates, int axis, Reduction kind);
Value *op_sort(Graph *g, Value *x, int axis, bool descending);
// The first `count` of those positions. The caller makes sure that there are so many.
Value *op_best(Graph *g, Value *x, int axis, bool descending, Size count);
Value *op_compact(Graph *g, Value *mask);
Value *op_suppress(Graph *g, Value *boxes, Value *eligible, Value *threshold, SuppressAttributes suppress);

Value *op_softmax(Graph *g, Value *x, int axis);
// The mask broadcasts, and may be NULL. ir/composites/attention.h has the form that takes further operands.
Value *op_attention(Graph *g, Value *q, Value *k, Value *v, Value *mask, AttentionAttributes attention);
// The scale is float32 and the zero point has the quantised type. Both broadcast to the first operand.
Value *op_quantize(Graph *g, Value *x, Value *scale, Value *zero_point, bool saturate);
Value *op_dequantize(Graph *g, Value *q, Value *scale, Value *zero_point);

// ---- Data that steers (ops_control.c) ----

// Gives each element of an integer tensor of constant shape as a late size. The run fails if one is out of bounds.
void op_read(Graph *g, Value *x, const char *name, int64_t min, int64_t max, Size *sizes);

// The bodies come from graph_create_body(g), have no inputs but captured ones, and end in op_output with values of
// the same types and ranks.
Node *op_if(Graph *g, Value *condition, Graph *if_true, Graph *if_false);

// Building a loop: loop_begin; loop_carry for each carried value; the body's nodes; op_output(body, carried values
// and then slices); loop_end.
typedef struct LoopBuilder {
  Graph *body;
  Size iteration;
  LoopAttributes attributes;
  Vec(const Symbol *) binds;
  Vec(Value *) initial;
} LoopBuilder;

LoopBuilder loop_begin(Graph *g, Size trips, bool conditional);
// Returns the body's view of a carried value. `varying_axes` has a bit for each extent that the body may change.
Value *loop_carry(LoopBuilder *loop, Value *initial, unsigned varying_axes);
Node *loop_end(LoopBuilder *loop);
// True if the size may differ from one iteration to the next, as a slice's must not.
bool loop_changes_size(const LoopBuilder *loop, Size size);

// True if the size mentions a symbol that is bound inside `body`, at any depth.
bool size_depends_on_body(Size size, const Graph *body);

// ---- For the files above ----

// A node with one output, whose operands are captured first.
Value *op_node(Graph *g, Op op, Value *const *operands, int count, DType type, const Shape *shape);
// Text for a message, which lives as long as the module.
const char *op_spell_shape(Graph *g, const Shape *shape);
void op_require_axis(const Value *x, int axis);
void op_require_same_type(const Value *a, const Value *b);
