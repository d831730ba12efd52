// Writes the code that computes any element of a value. What is not in memory is computed on the spot, so maps, views,
// pads, concatenations and gathers fuse into whatever reads them.
#pragma once

#include "cuda/codegen/kernel.h"
#include "cuda/layout.h"

// Device code for one value in each of a thread's lanes. As a condition, no text means true.
typedef struct Expression {
  const char *text;
  bool varies; // from lane to lane: the text mentions `l`
} Expression;

static const Expression ALWAYS = {0};

typedef struct Variable Variable;

typedef struct IndexTerm {
  const Variable *variable;
  Size coefficient;
} IndexTerm;

// A sum of multiples of variables, in order of their ids. All zeros is 0.
typedef struct Index {
  Size constant;
  int count;
  const IndexTerm *terms;
} Index;

typedef enum VariableKind { VARIABLE_NAMED, VARIABLE_QUOTIENT, VARIABLE_REMAINDER } VariableKind;

// Wherever it matters, it is at least 0 and below `extent`, which is INT64_MAX if it is not known.
struct Variable {
  VariableKind kind;
  int id;
  Size extent;
  Expression name; // the other kinds use only `varies`
  Index source;    // what is divided; for a named variable, the coordinate that it tends to follow, if any
  Size divisor;
  Index quotient; // that goes with a remainder
};

// A place in the code that reads a value from memory.
typedef struct Read {
  Value *value;
  const Placement *at;
  Index position; // in the value's row-major order
  Index address;
} Read;

// What the kernels of one graph share.
typedef struct Context {
  Backend *backend;
  Arena *arena;     // for what is not part of the plan
  Table placements; // of the values that are in memory
} Context;

typedef struct Emitter {
  Context *context;
  Arena *arena;
  KernelWriter *k;
  Text prologue, body; // before and after the wait for earlier kernels
  bool hoists;         // outermost values that depend on no activation go in the prologue
  bool hoists_loads;   // activations too: the prologue is not before the wait, but outside a loop
  Table awaited;       // the names of those that do, and of the activations
  struct Scope *scope;
  Table variables, visited;
  int name_count, variable_count, depth;
  int lanes;
  const Variable *lane;
  double reach;       // the largest magnitude of an index
  bool approximate;   // see kernel_map
  bool discontinuous; // something was rounded to a whole number, which would magnify a small error
  Vec(Read) reads;
  Group summary; // for the label
} Emitter;

// ---- Statements (emitter.c) ----

Emitter *emitter_begin(Context *context, const char *name, int threads);
// Includes `header`, and runs on `blocks` blocks along x.
void emitter_finish(Emitter *e, Block *block, const char *header, Size blocks, const char *configuration);

const char *emit_text(Emitter *e, const char *format, ...) PRINTF_LIKE(2);
void emit_line(Emitter *e, const char *format, ...) PRINTF_LIKE(2);
// A statement that runs where the guard holds: once, or for each lane if either it or the guard varies.
void emit_guarded(Emitter *e, Expression guard, bool varies, const char *format, ...) PRINTF_LIKE(4);
// Opens and closes braces. What is defined between them is forgotten.
void emit_open(Emitter *e, const char *format, ...) PRINTF_LIKE(2);
void emit_close(Emitter *e);
void emit_close_function(Emitter *e); // of a lambda that is being named
// Opens a loop from 0. `unroll` is how many rounds to unroll; 0 for all.
Index emit_loop(Emitter *e, Size extent, int unroll);

// Names a value, unless an equal one is in scope.
Expression emit_value(Emitter *e, const char *type, bool varies, const char *format, ...) PRINTF_LIKE(4);
// A variable that can be assigned to.
Expression emit_mutable(Emitter *e, const char *type, bool varies, const char *initial);
Expression emit_both(Emitter *e, Expression a, Expression b);
// The bare name of what emit_value or emit_mutable returned.
const char *emit_array_name(Emitter *e, Expression value);
const char *emit_size(Emitter *e, Size size); // as an Index

// What is remembered lasts until its scope closes.
const Expression *scope_recall(const Emitter *e, const void *key, size_t size);
void scope_remember(Emitter *e, const void *key, size_t size, Expression value);

// From here on, a thread has this many lanes.
void emitter_set_lanes(Emitter *e, int lanes);
// Says that what mentions the expression, a bare name, must wait for earlier kernels.
void emitter_await(Emitter *e, const char *expression);
void emitter_reach(Emitter *e, Size size);
void emitter_note_node(Emitter *e, Node *node);
void emitter_note_operand(Emitter *e, Value *value, const Placement *at, Access access);

// ---- Indices (index.c) ----

static inline Index index_of(Size size) { return (Index){.constant = size}; }
Index index_named(Emitter *e, Expression name, Size extent, Index follows);
// Defines a variable that is the same in all lanes.
Index index_define(Emitter *e, Size extent, const char *format, ...) PRINTF_LIKE(3);
// a + b * scale.
Index index_add(Emitter *e, Index a, Index b, Size scale);
// Where each lane is, for a thread that has the `vector`th run of lanes.
Index index_lanes(Emitter *e, Index vector);
void index_divide(Emitter *e, Index x, Size divisor, Index *quotient, Index *remainder);
// The sum of coordinates times strides, with quotients and remainders put together again.
Index index_dot(Emitter *e, const Index *at, const Size *strides, const Shape *shape);
Index index_flatten(Emitter *e, const Index *at, const Shape *shape);
// Sets the coordinates on `axes`, outermost first, from a position in their order.
void index_spread(Emitter *e, Index x, const Shape *shape, const Axes *axes, Index *at);
// The coordinates in a tensor of shape `source` that a view of it reads.
void index_through_view(Emitter *e, const Index *at, const Shape *shape, const Strided *walk, const Shape *source,
                        Index *result);

bool index_same(Index a, Index b);
bool index_varies(Index x);
void index_append_key(Text *key, Index x);
// True if the lanes are neighbours and the first is at a multiple of `alignment`; `*first` is the first's index.
bool index_is_vector(Emitter *e, Index x, int alignment, Index *first);
// The smallest step that x takes as the variable goes up, at the typical shapes; 0 if it does not move.
double index_slope(Emitter *e, Index x, const Variable *variable);
Expression index_text(Emitter *e, Index x);
// 0 <= x < extent.
Expression index_within(Emitter *e, Index x, Size extent);

// ---- Elements (element.c) ----

// The element at some coordinates. Memory is read only where the guard holds; elsewhere the result is arbitrary.
Expression emit_element(Emitter *e, Value *value, const Index *at, Expression guard);
// The same, from the value's node even if it is in memory.
Expression emit_computation(Emitter *e, Value *value, const Index *at, Expression guard);
// Until the scope closes, this is the element that is read of the value, whatever the coordinates.
void emit_bind(Emitter *e, const Value *value, Expression element);
void emit_store(Emitter *e, Value *value, const Placement *place, const Index *at, Expression element,
                Expression guard);
// Turns an element of an index tensor into a coordinate. `*guard` is narrowed to where that is within `extent`.
Index emit_lookup(Emitter *e, Expression index, Size extent, Index follows, Expression *guard);
// Records `fault`, from kernel_fault, where the condition and the guard hold. Does nothing if it is NULL.
void emit_fault(Emitter *e, const char *fault, Expression condition, Expression guard);
Expression emit_cast(Emitter *e, Expression element, DType from, DType to);
const char *emit_zero(Emitter *e, DType type);

// ---- Elements that take a loop (contraction.c) ----

Expression emit_window(Emitter *e, const Node *node, const Index *at, Expression guard);
Expression emit_conv(Emitter *e, const Node *node, const Index *at, Expression guard);
Expression emit_matmul(Emitter *e, const Node *node, const Index *at, Expression guard);
// The structure of generic.cuh that combines two values, and the result of combining none.
const char *reduction_name(Reduction kind, bool last);
const char *reduction_identity(Emitter *e, Reduction kind, DType type);

// ---- Dry runs (probe.c) ----

// An emitter whose code is thrown away, to learn what it reads. `at` gets a free variable for each axis.
Emitter *probe_begin(Context *context, const Shape *shape, Index *at);
// The largest thing that it read.
typedef struct MainRead {
  const Value *value; // NULL if it read nothing
  Axes order;         // in which the axes of the probe's shape step through its memory
  int64_t count;      // of the elements that are typically read
} MainRead;

MainRead probe_main_read(Emitter *probe, const Shape *shape, const Index *at);
// That order, for a value that may be computed on the spot.
Axes order_in_memory(Context *context, Value *value);
