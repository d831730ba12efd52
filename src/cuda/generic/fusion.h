// Generic kernels: what each computes, and the functions that write them.
#pragma once

#include "cuda/generic/emitter.h"

typedef struct Fusion Fusion;

// How a result lines up with its kernel's domain. Shapes may differ: elements correspond in row-major order.
typedef enum Role {
  ROLE_ELEMENT,  // one for each element of the domain
  ROLE_ROW,      // one for each row
  ROLE_REDUCTION // a row's elements, reduced
} Role;

// A value that a kernel has in registers, and may write to memory.
typedef struct Result {
  Value *value;
  Placement at;
  bool defines; // this is where the value is computed, and not a further copy of it
  bool stored;  // something outside the kernel reads it
  Role role;
  int level; // how many sweeps along the row it waits for
  Fusion *fusion;
} Result;

// Results that one kernel computes, in order. Each reads those before it only at its own element or row. A node that
// has kernels of its own (see op_stands_alone) is a fusion of one result.
struct Fusion {
  Vec(Result *) results;
  Shape domain;
  unsigned reduced_axes; // of the domain; 0 if it has no rows
  bool columns;          // a row's elements are not neighbours in memory
};

static inline bool op_stands_alone(Op op) { return op >= OP_SCATTER ? op <= OP_SUPPRESS : op == OP_SCAN; }
static inline bool op_is_contraction(Op op) { return op == OP_WINDOW || op == OP_MATMUL || op == OP_CONV; }

// The window, convolution or matrix product that the kernel computes, if any. It is always the first result.
static inline const Node *fusion_contraction(const Fusion *fusion) {
  const Result *first = fusion->results.items[0];
  return first->defines && op_is_contraction(first->value->node->op) ? first->value->node : NULL;
}

// ---- fusion.c ----

// Adds the fusion's steps to the block.
void fusion_emit(Context *context, Block *block, const Fusion *fusion);

// The nodes and the operands of a fusion that has been emitted, as a group without a tactic. NULL for one that computes
// no node, or that stands alone.
Group *fusion_group(Context *context, const Fusion *fusion);

// About how many values its kernel names for one element.
int fusion_statements(Context *context, const Fusion *fusion);

// The coordinates in a shape that correspond to those in another with as many elements.
void reshape_coordinates(Emitter *e, const Index *at, const Shape *from, const Shape *to, Index *result);
// Computes an element or row result at coordinates in `shape`, and makes it known to those after it.
Expression result_compute(Emitter *e, const Result *result, const Shape *shape, const Index *at, Expression guard);
// The element that a reduction takes in.
Expression result_term(Emitter *e, const Result *reduction, const Shape *shape, const Index *at, Expression guard);
void result_store(Emitter *e, const Result *result, const Shape *shape, const Index *at, Expression element,
                  Expression guard);

// What a dry run of the whole kernel finds.
typedef struct FusionSurvey {
  MainRead read;
  int lanes; // that make an access to the narrowest large operand 16 bytes, at most 8
  bool approximate;
} FusionSurvey;

FusionSurvey fusion_survey(Context *context, const Fusion *fusion, const Shape *shape);

// A buffer that is allocated, if need be, by a step that this adds to the block.
int scratch_buffer(Backend *backend, Block *block, Size bytes);
// A buffer for a value. If its kind is BUFFER_GROWING, it needs a STEP_ALLOCATE.
int activation_buffer(Backend *backend, Size bytes);
void emit_allocation(Backend *backend, Block *block, int buffer, Size kept_bytes, Size bytes);

static inline int64_t power_of_two_from(int64_t least) {
  int64_t power = 1;
  while (power < least && power < INT64_MAX / 2) power *= 2;
  return power;
}

// ---- A file each ----

void emit_map_kernel(Context *context, Block *block, const Fusion *fusion);
// Returns false, having done nothing, unless the results are read along one axis and written along another.
bool emit_transpose_kernel(Context *context, Block *block, const Fusion *fusion, const Result *main,
                           const FusionSurvey *survey);
void emit_row_kernel(Context *context, Block *block, const Fusion *fusion);
// True if the rows are so few and long that several blocks should share each; no result can then wait for another.
bool rows_want_splitting(Backend *backend, const Fusion *fusion);
void emit_scan(Context *context, Block *block, const Result *result);
void emit_compact(Context *context, Block *block, const Result *result);
void emit_sort(Context *context, Block *block, const Result *result);
void emit_scatter(Context *context, Block *block, const Result *result);
void emit_suppress(Context *context, Block *block, const Result *result);
// Waits for the device, and fails the run with the message if the value holds a NaN.
void emit_nan_check(Context *context, Block *block, Value *value, const Placement *at, const char *message);

// Writes, for each place along an axis, the position of the key that sorts there.
typedef struct Sorting {
  Node *node;
  Value *keys;
  int axis;
  bool descending;
  bool wraps; // the keys are indices, to be sorted as emit_target gives them for `extent`
  Size extent;
  Value *positions; // may be shorter along the axis, and have extent 1 along others on which the keys are the same
  const Placement *at;
} Sorting;

void emit_sorting(Context *context, Block *block, const Sorting *sorting);
// Where an index points, or `extent` if it is out of range. (scatter_kernel.c)
Expression emit_target(Emitter *e, Expression index, Size extent);
