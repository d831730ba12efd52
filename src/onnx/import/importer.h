// The importer's own state, and what the lowerings of control flow, sequences and optionals need beyond lowering.h.
#pragma once

#include "onnx/import/dimensions.h"
#include "onnx/import/lowering.h"

// ---- ONNX values ----

// What holds for all the elements of a sequence.
typedef struct ElementForm {
  int rank;                  // the highest, or -1 if there never are any elements
  bool mixed;                // some may have a lower one
  int64_t extents[MAX_RANK]; // -1 where they are not known to be one constant
} ElementForm;

// A list, while its length is known. Otherwise packed, as it would cross the API.
typedef struct Sequence {
  Value *const *items;
  int count;
  Value *flat;   // NULL for a list
  Value *shapes; // a row of an element of lower rank ends in -1s
  ElementForm form;
} Sequence;

// What an ONNX name stands for. Half floats are held as float32.
typedef struct Datum {
  ferrule_value_kind kind;
  DType declared; // of the tensor, or of the elements
  Value *tensor;  // NULL in a sequence, and in an optional that is known to be absent
  const Sequence *sequence;
  Value *present; // of an optional: a rank-0 bool
} Datum;

static inline bool dtype_is_half(DType type) { return type == DTYPE_F16 || type == DTYPE_BF16; }
static inline DType held_type(DType declared) { return dtype_is_half(declared) ? DTYPE_F32 : declared; }
static inline Datum tensor_datum(Value *tensor, DType declared) {
  return (Datum){.declared = declared, .tensor = tensor};
}

// ---- State ----

// An unsupported part of the model.
typedef struct Problem {
  const char *line;
  bool repeat; // an earlier one is of the same kind
} Problem;

typedef struct Iteration {
  Size number;
  const struct Iteration *outer;
} Iteration;

// A condition that decides the rank of a node's result. A size stands for every node with the same one.
typedef struct Fork {
  const OnnxNode *node;
  Size size;
  Value *value; // a rank-0 bool, where data decides and there is no size
} Fork;

typedef struct Decision {
  Fork fork;
  bool settled;  // else the two sides could not be joined, and the node must choose one
  bool holds;    // if it is settled
  bool declared; // if it is not, and one side alone gives outputs of the declared ranks: `holds` says which
  int open;      // the number of forks that are being lowered both ways
  const struct Decision *outer;
} Decision;

typedef struct Importer {
  Arena *arena;   // the module's
  Arena *scratch; // freed when the import ends
  const OnnxModel *model;
  const ImportOptions *options;
  Module *module;
  Table operators;
  Table facts;        // see symbolic.c
  Table presumed;     // the condition of a check on a presumption -> the graph that last checked it
  Table selections;   // see operators/common/assignment.c
  Table last_uses;    // OnnxGraph -> a Table of each name's last reader
  Table *said;        // what earlier rounds logged; may be NULL
  Fork fork;          // that the failure under way asks for, if it has a node
  bool malformed;     // the failure under way would happen whatever the shapes
  Table fixed_inputs; // the graph's input -> the constant that stands for it
  Vec(NamedTensor) fixed;
  Vec(Problem) problems;
  Table listed, kinds_listed; // the nodes among them, and their operators with their reasons
  int64_t node_count, nodes_lowered;
  const Iteration *iteration; // of the innermost loop that is being lowered, or NULL
} Importer;

// The names of one graph or function, as it is lowered once.
typedef struct Scope {
  Importer *importer;
  struct Scope *parent; // whose names it sees too
  Graph *g;
  Table names;
  int depth;
  const OnnxFunction *function;       // that it is, or lies within; or NULL
  const struct NodeState *call;       // of that function
  const struct NodeState *inlined_by; // the node that lowers it onto that node's own graph, or NULL
  const Decision *decisions;
  Table hoisted; // the nodes that were lowered ahead of their turn
} Scope;

typedef struct NodeState {
  Scope *scope;
  const OnnxNode *node;
  const char *name; // with those of the calls around it
  unsigned flags;
  const Datum **inputs; // NULL for an absent one
  Datum *outputs;       // one that is not set has no declared type
  bool *attributes_read;
  int inputs_seen; // one more than the last that the lowering asked about
  int first_value; // values with lower ids were there before the node
  int first_atom;  // and so were such atoms
} NodeState;

static inline Importer *importer_of(const Lowering *l) { return l->state->scope->importer; }

// ---- import.c ----

Importer importer_create(Arena *arena, Arena *scratch, const OnnxModel *model, const ImportOptions *options);
// Logs each message once, however often the model is lowered.
void importer_log(Importer *importer, ferrule_log_level level, const char *message);

// ---- scope.c ----

// `around` is NULL for the main graph.
Scope open_scope(Importer *importer, Graph *g, const OnnxGraph *graph, const Scope *around);
void scope_define(Scope *scope, const char *name, Datum datum);
void scope_define_initializer(Scope *scope, const OnnxTensor *initializer);
// For the outputs of an unsupported node.
void scope_define_lost(Scope *scope, const char *name);
bool scope_has_lost(Scope *scope, const char *name);
// NULL for an absent input.
const Datum *look_up(Scope *scope, const char *name);
Datum graph_result(Scope *scope, const char *name);

// The first names the node in a failure, and the second leaves that to its caller.
void lower_node(Scope *scope, const OnnxNode *node);
void lower_unnoted(Scope *scope, const OnnxNode *node);
int64_t most_nodes_lowered(const Importer *importer);

// Lowers a graph attribute onto l->g.
void lower_subgraph(Lowering *l, const OnnxGraph *graph, const Datum *inputs, int input_count, Datum *outputs,
                    int output_count);

// ---- fork.c ----

// Lowers the node at `position` with `lower`, and more if it forks. Returns the position of the next to lower.
int lower_or_fork(Scope *scope, const OnnxGraph *graph, int position, void (*lower)(Scope *, const OnnxNode *));
// What has been decided about the fork, or NULL.
const Decision *find_decision(const Lowering *l, Fork fork);
// The same. If nothing has been, it abandons the lowering, which runs again once something is.
const Decision *require_decision(Lowering *l, Fork fork);
// Makes a run fail with `reason` unless the condition is `holds`, and lets the rest of the scope rely on that.
void settle_fork(Scope *scope, Fork fork, bool holds, const char *reason);
// The size at the tuned shapes, with a few of whatever data counts.
bool holds_when_tuned(const Module *module, Size condition);
// Lowers something that may be invalid without the model being so. Returns false, with the reason, if it is.
bool try_lowering(Importer *importer, void (*body)(void *), void *argument, Error *error);

// ---- plugin.c ----

// The plugin that implements the node, or NULL.
const ferrule_plugin *plugin_for(const Importer *importer, const OnnxNode *node);
void lower_plugin(Lowering *l, const ferrule_plugin *plugin);

// ---- support.c ----

// Lists what can be seen to be unsupported without lowering it, and fails on a model that is past a limit.
void survey_model(Importer *importer);
void list_node_problem(Importer *importer, const OnnxNode *node, const char *reason);
// Fails with the list, unless it is empty.
void report_problems(const Importer *importer);
// The version of the node's domain, within `function` unless that is NULL.
int opset_of(const OnnxModel *model, const OnnxFunction *function, const OnnxNode *node);

// ---- ports.c ----

// Makes the graph's inputs and their part of the signature. Returns a datum for each of the model's inputs.
Datum *import_inputs(Importer *importer, Entrances *entrances);
void export_outputs(Importer *importer, const Datum *outputs);

// ---- attributes.c ----

// Follows references to a function's attributes. NULL if it is absent.
const OnnxAttribute *read_attribute(Lowering *l, const char *name, AttributeType type);
const OnnxAttribute *read_any_attribute(Lowering *l, const char *name);
const OnnxGraph *attribute_graph(Lowering *l, const char *name);
void require_attributes_read(const Lowering *l);

// ---- operands.c ----

const Datum *input_datum(Lowering *l, int index);
void set_output_datum(Lowering *l, int index, Datum datum);
Value *constant_of(Graph *g, const HostTensor *tensor);
// Between a value in its declared type, and as it is held.
Value *widen_half(Graph *g, Value *x);
Value *narrow_to(Graph *g, Value *x, DType declared);

// ---- symbolic.c ----

// A small integer or bool tensor whose elements are known, as a constant or as OP_SIZES. Any other, as it is.
Value *fold_known(Lowering *l, Value *value);
// The enclosing graph's value that an input of an unfinished body stands for, or NULL.
Value *captured_value(const Value *input);
// True if a float tensor of one element is a constant, even as part of a tensor that is not.
bool known_number(Lowering *l, Value *value, double *number);
// True if the one element of an integer or bool tensor is known to be `number`.
bool known_to_be(Lowering *l, Value *value, int64_t number);

// ---- sequence.c ----

const Sequence *sequence_of_list(Arena *arena, Value *const *items, int count);
const Sequence *sequence_of_parts(Arena *arena, Value *flat, Value *shapes, ElementForm form);
// Widens `form` to cover `other`, and says whether that changed it.
bool form_cover(ElementForm *form, const ElementForm *other);
// `form` covers the sequence's own. `type` is that of the elements as they are held.
const Sequence *sequence_pack(Graph *g, const Sequence *sequence, DType type, const ElementForm *form);
Size sequence_length(const Sequence *sequence);
// Positions are not negative, and the caller has checked them.
Value *sequence_at(Lowering *l, const Sequence *sequence, Size position);
const Sequence *sequence_insert(Lowering *l, const Sequence *sequence, Size position, Value *item);
const Sequence *sequence_erase(Lowering *l, const Sequence *sequence, Size position);
Value *sequence_concat(Lowering *l, const Sequence *sequence, int axis);
Value *sequence_stack(Lowering *l, const Sequence *sequence, int axis);
// The pieces of x along `axis`, whose extents are the int64 vector `lengths`.
const Sequence *sequence_split(Lowering *l, Value *x, int axis, Value *lengths, bool keep_axis);

// ---- carriers.c ----

// How an ONNX value is spread over tensors, to cross into or out of a graph.
typedef struct Carrier {
  ferrule_value_kind kind;
  DType declared;
  ElementForm form; // of a tensor, only the rank counts
} Carrier;

enum { MOST_PARTS = 3 };

Carrier carrier_of(const Datum *datum);
// Widens `layout` to cover `other`, and says whether that changed it.
bool carrier_cover(Carrier *layout, const Carrier *other);
int carrier_part_count(const Carrier *layout);
void datum_to_parts(Graph *g, const Datum *datum, const Carrier *layout, Value **parts);
Datum datum_from_parts(Arena *arena, const Carrier *layout, Value *const *parts);
// Ends two bodies of `g` with their `results`, and gives what the one that runs computed. Index 1 is the true side.
void join_branches(Graph *g, Value *condition, Graph *const bodies[2], Datum *const results[2], int count,
                   Datum *joined);

// ---- loop.c ----

typedef struct LoopPlan {
  Size trips;
  Value *condition; // a rank-0 bool that starts the loop, or NULL if the body never stops it
  const Datum *initial;
  int carried_count, slice_count;
  // Builds one iteration on l->g, and returns its condition. `results` receives the carried values and then the
  // slices. It may be called several times, until the carried values' shapes have settled.
  Value *(*iterate)(Lowering *l, Size iteration, const Datum *carried, Datum *results, const void *argument);
  const void *argument;
} LoopPlan;

// Returns the final carried values, and then the stacked slices.
Datum *build_loop(Lowering *l, const LoopPlan *plan);
