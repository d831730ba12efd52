// What a lowering is written against. A lowering turns one ONNX node into primitives: it reads the node's attributes
// and inputs, builds with ir/ops.h on `l->g`, and sets the outputs. To add an operator, write its lowering and add a
// row to its family's table; a new family is also named in onnx/operators/table.c.
//
// The importer names the node in every failure. It refuses a node that has an attribute which the lowering did not
// read, an input past the last that it asked about, or a wanted output which it did not set. Fail with
// FERRULE_INVALID_MODEL for what ONNX forbids, and with FERRULE_UNSUPPORTED for what it allows.
#pragma once

#include "ir/ops.h"

enum { OLDEST_OPSET = 7, NEWEST_OPSET = 29 }; // of the default domain

typedef struct Lowering {
  Graph *g;
  Arena *arena;                  // lives as long as the module
  const char *op_type;           // as in "Conv"
  int opset;                     // of the node's domain
  int variant;                   // from the operator's row
  int input_count, output_count; // as listed, absent ones included
  struct NodeState *state;       // the importer's
} Lowering;

// ---- The operator table ----

typedef enum OperatorFlags {
  // Float8, float4 and 4-bit integer inputs arrive as they are, to be moved or cast. Otherwise they are widened.
  TAKES_STORAGE_TYPES = 1,
} OperatorFlags;

// Write rows as {"Relu", 6, .lower = lower_relu}. A family's table ends with {0}.
typedef struct Operator {
  const char *name;
  int first_opset, last_opset; // a last of 0 is the newest
  void (*lower)(Lowering *l);  // NULL: refused, with `note` as the reason
  int variant;                 // lets several rows share a lowering
  unsigned flags;
  const char *domain; // NULL is the default one. "*" is any, as for plugin operators, whose domains vary by exporter
  const char *note;   // for docs/operators.md: a limit or a choice that users should know of, or NULL
} Operator;

// ---- Attributes ----

typedef struct IntList {
  const int64_t *items;
  int count;
} IntList;

typedef struct FloatList {
  const float *items;
  int count;
} FloatList;

typedef struct StringList {
  const char *const *items;
  int count;
} StringList;

// Does not count as reading it.
bool has_attribute(Lowering *l, const char *name);
// For one that cannot change the result.
void ignore_attribute(Lowering *l, const char *name);

// Each fails if the attribute has another type. An absent list is empty.
int64_t attribute_int(Lowering *l, const char *name, int64_t absent);
int64_t required_int(Lowering *l, const char *name);
float attribute_float(Lowering *l, const char *name, float absent);
const char *attribute_string(Lowering *l, const char *name, const char *absent);
IntList attribute_ints(Lowering *l, const char *name);
FloatList attribute_floats(Lowering *l, const char *name);
StringList attribute_strings(Lowering *l, const char *name);
bool attribute_tensor(Lowering *l, const char *name, HostTensor *tensor);
// A TensorProto.DataType; 0 counts as absent. Refuses the types that Ferrule lacks.
DType attribute_dtype(Lowering *l, const char *name, DType absent);
// The position of a string attribute among `choices`, as in "constant|reflect|edge". An absent one is 0.
int attribute_choice(Lowering *l, const char *name, const char *choices);
// The attribute, as an axis of a tensor of that rank.
int attribute_axis(Lowering *l, const char *name, int64_t absent, int rank);
// A list of exactly `count` integers, or `absent` for each.
void attribute_int_array(Lowering *l, const char *name, int count, int64_t absent, int64_t *values);

// Lowers a graph attribute of tensors in place, as a function of `inputs`.
void inline_graph_attribute(Lowering *l, const char *name, Value *const *inputs, int input_count, Value **outputs,
                            int output_count);

// ---- Inputs and outputs ----
//
// A float16 or bfloat16 tensor always arrives as float32. Its declared type is the one that the model gives it.

bool has_input(Lowering *l, int index);
Value *input(Lowering *l, int index);          // fails if it is absent
Value *optional_input(Lowering *l, int index); // NULL if it is absent
Value *input_of_rank(Lowering *l, int index, int rank);
// An input of one element, as rank 0. If it is absent, a constant of type `type`.
Value *scalar_input(Lowering *l, int index, DType type, double absent);
DType declared_type(Lowering *l, int index);

// True if the caches that operators append to will stay in a state, where they may have any layout.
bool caches_are_hidden(Lowering *l);

bool wants_output(Lowering *l, int index);
// A float32 result is declared as the node's first float input is, if that is float16 or bfloat16. An output that is
// not wanted is ignored.
void set_output(Lowering *l, int index, Value *value);
// Declares the type, and casts to it if need be. It does not round a float32 that is declared a half float.
void set_output_as(Lowering *l, int index, Value *value, DType declared);

// ---- Inputs that steer ----

typedef struct SizeList {
  const Size *items;
  int count;
} SizeList;

// The elements of a small integer or bool tensor, if they follow from constants and shapes.
bool known_sizes(Lowering *l, Value *value, SizeList *sizes);
// The same, or else read when the graph runs, which then fails on one outside [min, max]. `what` names them.
SizeList value_sizes(Lowering *l, Value *value, const char *what, int64_t min, int64_t max);
// Extents and counts stay below this, so that sums and products of a few do not overflow.
#define MOST_EXTENT (INT64_C(1) << 40)
SizeList input_sizes(Lowering *l, int index, const char *what, int64_t min, int64_t max);
Size input_size(Lowering *l, int index, const char *what, int64_t min, int64_t max); // of one element

// The elements of a value that depends on constants alone, if it has no more than about a million.
bool known_constant(Lowering *l, Value *value, HostTensor *tensor);
// For an input that decides a rank or an axis. If it depends on the graph's inputs, it takes the sample's value, and
// the graph checks that when it runs. Fails if there is no sample.
HostTensor fixed_input(Lowering *l, int index);
IntList fixed_ints(Lowering *l, int index);
// An extent that must be known when the engine is built.
int64_t constant_extent(Size extent, const char *what);

// The number of runs so far, and a number that differs between the model's nodes: for random operators.
Size run_counter(Lowering *l);
int64_t node_number(Lowering *l);
// Floats in [0, 1), fresh in each run and in each iteration of a loop. Equal seeds give equal numbers.
Value *random_uniform(Lowering *l, const Shape *shape, DType type, uint64_t seed);

// ---- Shared pieces ----

// Counts a negative axis from the end, and fails on one out of range.
int normalize_axis(int64_t axis, int rank);
// A bit for each axis. Fails on a repeated one.
unsigned axis_mask(IntList axes, int rank);
// Removes axes of extent 1.
Value *drop_axes(Graph *g, Value *x, unsigned axes);
Value *flatten_all(Graph *g, Value *x);
Value *move_axis(Graph *g, Value *x, int from, int to); // the others keep their order
// A vector [C], as a tensor of rank `rank` that runs along `axis`.
Value *along_axis(Graph *g, Value *vector, int axis, int rank);
Value *filled(Graph *g, DType type, const Shape *shape, double number);
// A size, as a rank-0 tensor of any type.
Value *size_as(Graph *g, Size size, DType type);
Value *logical_not(Graph *g, Value *x);
Value *clamp_between(Graph *g, Value *x, Value *low, Value *high);
Value *mean_over(Graph *g, Value *x, unsigned axes); // they keep extent 1
Value *log_softmax(Graph *g, Value *x, int axis);
// log(sum(exp(shifted))), where the largest element along the axes is 0.
Value *log_sum_exp_of_shifted(Graph *g, Value *shifted, unsigned axes);
Value *softplus(Graph *g, Value *x);
Value *gelu_tanh(Graph *g, Value *x);
// (x - mean) / sqrt(variance + epsilon). `mean` and `inverse_deviation` receive those, unless they are NULL.
Value *standardize(Graph *g, Value *x, unsigned axes, double epsilon, Value **mean, Value **inverse_deviation);
// x / sqrt(mean(x * x) + epsilon)
Value *rms_normalize(Graph *g, Value *x, unsigned axes, double epsilon);
// NumPy's matmul: a factor may be a vector.
Value *matrix_product(Graph *g, Value *a, Value *b);

typedef struct Sliding {
  Window window;
  Size after[MAX_SPATIAL];   // the padding at the far end
  Size extents[MAX_SPATIAL]; // the number of positions
} Sliding;

// Reads strides, dilations, pads and auto_pad, for a window of `taps` that slides over `rank` extents.
Sliding read_sliding(Lowering *l, int rank, const Size *extents, const int64_t *taps, bool ceil_mode);
// Conv without its bias. Reads all of Conv's attributes.
Value *convolve(Lowering *l, Value *x, Value *w);

// ---- Checks at run time (faults.c) ----

// Each returns `result`, which is a gather or a scatter by the node's own indices, or a division of its own operands,
// and makes bad values a fault. The numbers are those of the node's inputs.
Value *checking_indices(Lowering *l, Value *result, int indices, int data);
Value *checking_divisor(Lowering *l, Value *result, int divisor);
// The same indices, as int64, with a fault unless each is at least 0 and below `limit`.
Value *checked_below(Lowering *l, Value *x, Size limit, int indices, int data);
// The cast for an input or output that callers exchange in another type. A value that does not fit is a fault.
Value *exchange_as(Graph *g, Value *x, DType type, const char *side, const char *name);
