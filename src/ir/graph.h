// The graph: a list of nodes in an order in which they can run, each with typed tensors in and out.
//
// A value is a logical row-major tensor. Where it lies in memory is the back end's business. Rank 0 and extent 0 are
// ordinary. ir/ops.h makes nodes; this file says what they mean, and how to rewrite them.
#pragma once

#include "base/plugin.h"
#include "ir/scalar.h"
#include "ir/signature.h"

typedef struct Graph Graph;
typedef struct Node Node;

typedef enum Op {
  OP_INPUT,    // () -> the graph's input
  OP_OUTPUT,   // (the graph's outputs) -> (); always the last node
  OP_CONSTANT, // () -> `constant.data`
  OP_SIZES,    // () -> an int64 tensor of constant shape that holds `sizes`
  OP_IOTA,     // () -> int64 [n]: 0, 1, 2, ...
  OP_VIEW,     // (x) -> y[i] = the element of x, in row-major order, that `view` gives for i. It stays within x.
  OP_PAD,      // (x, rank-0 fill) -> y[i] = x[i - pad.before] where that is within x, else the fill; may also crop
  OP_CONCAT,   // (x...) -> joined along `axis`
  OP_MAP,      // (x...) -> `scalar` of each element; all the shapes are the same
  OP_REDUCE,   // (x) -> reduced over `reduce.axes`, which keep extent 1
  OP_SCAN,     // (x) -> the running sum or product along `scan.axis`
  OP_WINDOW,   // (x [N, C, ...]) -> the sum or maximum of each window's part within x
  OP_MATMUL,   // (a [..., M, K], b [..., K, N]) -> [..., M, N]; the leading extents are the same
  OP_CONV,     // (x [N, C, ...], w [K, C / groups, ...]) -> [N, K, ...]; transposed, w is [C, K / groups, ...]
  OP_GATHER,   // (x, indices) -> y[i] = x[i, with indices[i] in place of i's `axis`], of the shape of `indices`
  OP_SCATTER,  // (x, indices, updates) -> x, with each update combined into the place that OP_GATHER would read
  OP_SORT,     // (x) -> int64: the positions along `sort.axis` in sorted order, or only the first of them. Stable
  OP_COMPACT,  // (bool [n]) -> int64 [count]: the positions that are true, in order; binds count
  OP_SUPPRESS, // (boxes [B, N, F], bool eligible [B, N], rank-0 threshold) -> bool [B, N]: see `suppress`
  OP_READ,     // (int64 x of constant shape) -> (); binds a symbol to each element
  OP_CHECK,    // () -> (); stops the run with `check.message` if `check.condition` is 0
  OP_IF,       // (rank-0 bool, the inputs of bodies[0], the inputs of bodies[1]) -> the outputs of the one that ran
  OP_LOOP,     // (carried..., the other inputs of bodies[0]) -> (carried..., stacked...): see `loop`
  OP_PLUGIN,   // (x...) -> (y...): whatever `plugin.use` computes

  // Composites: each means what its decomposition in ir/composites/composite.c computes.
  OP_SOFTMAX,    // (x) -> along `axis`
  OP_ATTENTION,  // (q [B, H, L, D], k [B, G, S, D], v [B, G, S, E], those of ir/composites/attention.h) -> [B, H, L, E]
  OP_QUANTIZE,   // (x, scale, zero point) -> x / scale + zero point, rounded and clamped; all of one shape
  OP_DEQUANTIZE, // (q, scale, zero point) -> (q - zero point) * scale; all of one shape
  OP_APPEND,     // (cache, rows, int64 starts [B]) -> the cache with the rows written into it: see `append`
  OP_ROUTED,     // (x [..., K], w [E, K, N], int64 experts [...]) -> [..., N]: each row of x times its expert's matrix
  OP_END
} Op;

// For OP_GATHER and OP_SCATTER, the indices are int32 or int64 and have the extents of x on every other axis. A
// negative index counts from the end. One that is still out of range reads 0, or writes nothing. Updates to one place
// are combined in index order.

// A reduction of nothing gives the identity: 0, 1, or the type's highest or lowest value (an infinity for floats).
// MIN and MAX pass NaN on. The ARG kinds take one axis, give int64, and treat NaN as the best value.
typedef enum Reduction {
  REDUCE_SUM,
  REDUCE_PRODUCT,
  REDUCE_MIN,
  REDUCE_MAX,
  REDUCE_ARGMIN,
  REDUCE_ARGMAX,
  REDUCE_REPLACE // OP_SCATTER only
} Reduction;

enum { MAX_SPATIAL = 6 };

// Output position o and tap t meet input position o * stride + t * dilation - before. In a transposed convolution the
// input and the output trade places. The output's extents are the value's, so padding at the far end is implied.
typedef struct Window {
  int rank;
  int64_t taps[MAX_SPATIAL], stride[MAX_SPATIAL], dilation[MAX_SPATIAL];
  Size before[MAX_SPATIAL];
} Window;

// How precisely a matmul, convolution or attention on float32 values must multiply. It sums in float32 regardless.
// The 8-bit kinds round nothing. They promise that a matmul's or a convolution's first operand is a SCALAR_CAST, which
// nothing else reads, of int8 or uint8 (of float8_e4m3fn), and that its second is a constant whose values are all
// those of an int8 (a float8_e4m3fn). Scales and zero points are maps round it.
typedef enum Arithmetic {
  ARITHMETIC_EXACT,
  ARITHMETIC_TF32,
  ARITHMETIC_F16,
  ARITHMETIC_BF16,
  ARITHMETIC_I8,
  ARITHMETIC_F8
} Arithmetic;

typedef struct ConstantAttributes {
  const void *data; // dense; aligned to the element type; lives as long as the module
  const char *name; // of the initializer, or NULL if it was derived
} ConstantAttributes;

typedef struct PadAttributes {
  Size before[MAX_RANK];
} PadAttributes;

typedef struct ReduceAttributes {
  Reduction kind;
  unsigned axes; // a bit per axis
  bool last;     // an ARG kind picks the last of equal values, not the first
} ReduceAttributes;

typedef struct ScanAttributes {
  Reduction kind;
  int axis;
  bool reverse, exclusive;
} ScanAttributes;

typedef struct PoolAttributes {
  Reduction kind;
  Window window;
} PoolAttributes;

typedef struct ConvAttributes {
  Window window;
  int64_t groups;
  bool transposed;
} ConvAttributes;

typedef struct ScatterAttributes {
  Reduction kind;
  int axis;
} ScatterAttributes;

// NaN is the largest value.
typedef struct SortAttributes {
  int axis;
  bool descending;
} SortAttributes;

// ir/overlap.cuh defines these measures, and the F float32 fields of a box.
typedef enum Overlap { OVERLAP_OF_AREAS, OVERLAP_OF_PIXELS, OVERLAP_AS_IN_CAFFE, OVERLAP_OF_GAUSSIANS } Overlap;

static inline int overlap_fields(Overlap measure) { return measure == OVERLAP_OF_GAUSSIANS ? 5 : 4; }

// Going along N, an eligible box is kept unless `limit` already are, or its overlap with a kept one is above the
// threshold.
typedef struct SuppressAttributes {
  Size limit;
  Overlap measure;
} SuppressAttributes;

typedef struct CheckAttributes {
  Size condition;
  const char *message;
} CheckAttributes;

// The body maps (carried..., others...) to (carried..., slices...). It runs at most `trips` times and, if the loop is
// `conditional`, only while the first carried value, a rank-0 bool, is true. Each slice is stacked along a new first
// axis. A slice's shape does not depend on symbols that the loop or its body bind.
typedef struct LoopAttributes {
  Size trips;
  const Symbol *iteration; // from 0; after the loop, the number of times that the body ran
  int carried;
  bool conditional;
} LoopAttributes;

// Query head h reads key head h / (H / G). Scores are q . k * scale + mask, or minus infinity for a key that
// the query does not see.
typedef struct AttentionAttributes {
  float scale;
  bool causal; // query i sees key j only if j <= i + causal_offset
  Size causal_offset;
  bool zero_masked_rows; // a row whose scores are all minus infinity gives 0, not NaN
  bool windowed;         // query i sees key j only if j >= i + window_offset
  Size window_offset;
  float soft_cap; // unless it is 0, the scaled product x becomes soft_cap * tanh(x / soft_cap) before the mask is added
  unsigned extras; // a bit for each AttentionInput after the values that the node has
} AttentionAttributes;

// For position b of axis 0, the rows go from starts[b] on along `axis`, as far as they fit. The result's extent there
// is the value's own, and is zeros where neither operand reaches. If `axis` is 0 there is one start.
typedef struct AppendAttributes {
  int axis;
  bool clears; // what follows the rows is zeros too, and not what the cache held
} AppendAttributes;

typedef struct PluginAttributes {
  const PluginUse *use;
  Size workspace; // in bytes
} PluginAttributes;

typedef union Attributes {
  ConstantAttributes constant;
  const Size *sizes;
  Strided view;
  PadAttributes pad;
  int axis; // OP_CONCAT, OP_GATHER, OP_SOFTMAX
  ScalarOp scalar;
  ReduceAttributes reduce;
  ScanAttributes scan;
  PoolAttributes pool;
  ConvAttributes conv;
  ScatterAttributes scatter;
  SortAttributes sort;
  SuppressAttributes suppress;
  CheckAttributes check;
  LoopAttributes loop;
  PluginAttributes plugin;
  AttentionAttributes attention;
  AppendAttributes append;
  bool saturate; // OP_QUANTIZE to a float type: clamp to its finite range. Integers always are
} Attributes;

// One reading of a value: node->inputs[index].
typedef struct Use {
  Node *node;
  int index;
  struct Use *previous, *next;
} Use;

// A node of the source model.
typedef struct Source {
  const char *name, *op_type;
} Source;

// A list of the model's tensors that a pass has laid side by side in one value.
typedef struct Joined {
  const char *name;     // or NULL
  const Source *source; // that makes it
  const struct Joined *next;
} Joined;

typedef struct Value {
  Node *node; // its producer
  int id;     // unique within the module, and below module->value_count
  DType type;
  // The type to keep it in, should it reach memory: `type`, or float16 or bfloat16 for a float32 that may be rounded.
  // Graph inputs and outputs cross the API in `type` regardless.
  DType storage;
  bool fits_f16; // no input can make an element of it overflow float16
  Shape shape;
  const char *name; // of the ONNX tensor that it equals, or NULL
  const Joined *joined;
  Use *uses;
  int use_count;
} Value;

// The source nodes that a node stands for. Immutable, and shared between nodes.
typedef struct Origin {
  int count;
  const Source *const *sources;
} Origin;

struct Node {
  Graph *graph; // NULL once removed
  Node *previous, *next;
  Op op;
  int id;       // unique within the module, and below module->node_count
  int position; // in the graph, as of graph_number_nodes()
  int input_count, output_count;
  Value **inputs, **outputs;
  Use *uses; // one for each input
  Graph *bodies[2];
  // The late symbols that get their values here, which only later nodes mention. OP_READ has one for each element.
  // Those of OP_IF stand, bare, as extents of its outputs. Those of OP_LOOP are its iteration, and then extents that a
  // carried input of the body shares with the loop's output. Each takes its value from the tensor that flows in.
  Vec(const Symbol *) binds;
  Arithmetic arithmetic;
  Origin origin;
  // Unless it is NULL, the message of the fault that bad operands cause. Those are an index out of range for OP_GATHER
  // and OP_SCATTER, a divisor of 0 for a division of integers, and a finite value that a cast's type cannot hold.
  const char *fault;
  Attributes as;
};

typedef struct Module {
  Arena *arena;
  SizePool *sizes;
  Graph *graph; // its inputs and outputs are those of the signature, in order
  Signature signature;
  int node_count, value_count;
  Origin origin; // given to each new node
} Module;

// A body reads only its own values: ir/ops.h turns an outer value into an input as it meets it.
struct Graph {
  Module *module;
  Graph *parent;
  Node *owner; // the OP_IF or OP_LOOP, once it exists
  Node *first, *last;
  Node *cursor; // new nodes go in front of this one; NULL is the end, or just before OP_OUTPUT
  Vec(Value *) inputs;
  Vec(Value *) captured; // until `owner` exists: the parent's value for each input, or NULL
};

// Both allow the current node to be removed. Going forwards, nodes put in front of the current one are not visited.
#define for_each_node(node, graph)                                                                                     \
  for (Node *node = (graph)->first, *next_##node; node && (next_##node = node->next, true); node = next_##node)
#define for_each_node_backwards(node, graph)                                                                           \
  for (Node *node = (graph)->last, *next_##node; node && (next_##node = node->previous, true); node = next_##node)
#define for_each_use(use, value) for (Use *use = (value)->uses; use; use = use->next)

Module *module_create(Arena *arena);
Graph *graph_create_body(Graph *parent);
const char *op_name(Op op);
static inline bool op_is_composite(Op op) { return op >= OP_SOFTMAX; }

// True for a node that may have several outputs, and whose work its op alone does not say.
static inline bool node_is_opaque(const Node *node) { return node->bodies[0] || node->op == OP_PLUGIN; }

// The OP_OUTPUT node, whose inputs are the graph's outputs.
Node *graph_output(const Graph *graph);
void graph_number_nodes(Graph *graph);

// Makes a node at the cursor, checking nothing. The inputs must belong to `graph`.
Node *node_create(Graph *graph, Op op, Value *const *inputs, int input_count, int output_count);
Value *node_define_output(Node *node, int index, DType type, const Shape *shape);
// A copy at the cursor of `graph`, with other inputs of the same types and shapes. Not for nodes that bind or have
// bodies.
Node *node_clone(Graph *graph, const Node *node, Value *const *inputs);

// Prepares to build a replacement: new nodes go in front of `node` and take its origin.
Graph *rewrite_at(Node *node);
void node_set_input(Node *node, int index, Value *value);
// Moves all the uses of `old`, and its name, to `replacement`, which has the same type and shape.
void value_replace(Value *old, Value *replacement);
// Notes that a slice of `whole` is about to replace `part`, so that a fault in `whole` can name it.
void value_note_part(Value *whole, const Value *part);
// Its outputs must be unused.
void node_remove(Node *node);
void node_move_before(Node *node, Node *place);

Origin origin_of_source(Module *module, const char *name, const char *op_type);
Origin origin_merge(Module *module, Origin a, Origin b);

// The one node that reads the value, however often, or NULL.
Node *value_sole_user(const Value *value);
static inline bool value_is(const Value *value, Op op) { return value->node->op == op; }
static inline bool node_is_map(const Node *node, ScalarOp op) { return node->op == OP_MAP && node->as.scalar == op; }

// What the value is a view of, through any number of views; or the value itself.
Value *beneath_views(Value *value);

// Looks through as many views as compose, and returns what they read. `*walk` is the way through that value's
// row-major order.
Value *value_view_source(Value *value, Strided *walk);

// The elements of a constant or of a view of one, as `*walk` orders them; or NULL for any other value.
const void *value_constant_data(Value *value, Strided *walk);

// The one element that a broadcast constant repeats, or NULL for any other value.
const void *value_uniform_element(Value *value);
bool value_is_uniform(Value *value, double number);
