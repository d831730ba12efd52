// The importer's own state, and what the lowerings of control flow, sequences and optionals need beyond lowering.h.
#pragma once

#include "onnx/format/model.h"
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

typedef struct Importer {
  Arena *arena;   // the module's
  Arena *scratch; // freed when the import ends
  const OnnxModel *model;
  const ImportOptions *options;
  Module *module;
  Table operators;
  Table facts;        // see symbolic.c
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
  const OnnxFunction *function; // that it is, or lies within; or NULL
  const struct NodeState *call; // of that function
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
} NodeState;

static inline Importer *importer_of(const Lowering *l) { return l->state->scope->importer; }

// ---- import.c ----

// Lowers a graph attribute onto l->g.
void lower_subgraph(Lowering *l, const OnnxGraph *graph, const Datum *inputs, int input_count, Datum *outputs,
                    int output_count);

// ---- plugin.c ----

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
Datum *import_inputs(Importer *importer);
void export_outputs(Importer *importer, const Datum *outputs);
const HostTensor *sample_of(const Importer *importer, const char *input);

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
