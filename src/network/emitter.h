// What the kinds of layer are written against. A kind's function reads the layer's attributes and inputs, writes ONNX
// nodes and names its results. To add a kind, write that function and a row in its family's table.
//
// Where the network has an implicit batch, `lead` is 1 and every tensor has one more axis in front than the user sees:
// the batch, or 1 for what is constant.
#pragma once

#include <inttypes.h>

#include "network/network.h"

typedef const char *Name; // the name of an ONNX value

typedef Vec(OnnxNode) Nodes;

struct Emitter {
  Arena *arena;
  ferrule_network *network;
  int lead, draft;
  bool is_sketch;
  int model_opset; // of the default domain. A node of another opset states its own
  Nodes *nodes;    // of the graph that is being written
  Vec(OnnxTensor) initializers;
  Table taken, named_weights; // all names; the names that the user gave -> Setting
  Table exits;                // the number of a block -> one of its exits
  Vec(OnnxOpset) domains;     // other than the default one
  json_t *weights;            // receives {layer, role, name} for each of the layers' weights; may be NULL
  ferrule_layer *layer;
  const char *label; // for the names of nodes and of the values between them
  int first_node, parts;
  const QuantOptions *quant; // of the build; NULL if there is none
};

// An input of the layer. An extent is -1 unless it is a constant.
typedef struct Operand {
  Name name;
  DType type;
  int rank;
  int64_t dims[MAX_RANK];
} Operand;

typedef struct List {
  int count; // -1 for an attribute that is not set
  int64_t items[2 * MAX_RANK];
} List;

enum { MOST_INPUTS = 1 << 20 };
#define PLUGIN_DOMAIN "tensorrt"
#define SAMPLE_MODES "strict_bounds|wrap|clamp|fill|reflect"
#define REFUSE(...) fail(FERRULE_INVALID_MODEL, __VA_ARGS__)

// ---- Drivers ----

Emitter emitter_for_sketch(ferrule_network *network, Nodes *nodes);
Emitter emitter_for_model(Arena *arena, ferrule_network *network, Nodes *nodes);
void emit_layer(Emitter *e, ferrule_layer *layer);
// Starts a run of nodes that belong together, and names them when it ends.
void begin_nodes(Emitter *e, const char *label);
void end_nodes(Emitter *e);
const char *layer_title(Arena *arena, const ferrule_layer *layer); // "layer 'conv1' (convolution)"

Name fresh_name(Emitter *e, const char *wanted);
Name symbol_of(const Emitter *e, const ferrule_value *value);
// The name under which the value is about to be written. A value that is written again gets another.
Name claim_symbol(Emitter *e, ferrule_value *value);

// ---- Attributes, with their defaults ----

bool is_set(const Emitter *e, const char *name);
int64_t integer_of(const Emitter *e, const char *name);
double real_of(const Emitter *e, const char *name);
const char *text_of(const Emitter *e, const char *name);
List list_of(const Emitter *e, const char *name);
List required_list(const Emitter *e, const char *name, int count); // of any length if `count` is negative
// The attribute as an axis of a tensor of that rank, both with the lead.
int axis_of(const Emitter *e, const char *name, int rank);
// The axes of a mask, with the lead.
List axes_of(const Emitter *e, const char *name, int rank);

// The number of weights; 0 if there are none.
int64_t weights_count(const Emitter *e, const char *name);
// An initializer of that shape, cast to `type` unless that is DTYPE_NONE.
Name weights_of(Emitter *e, const char *name, DType type, List shape);

// ---- Inputs and outputs ----

bool has_operand(const Emitter *e, int index);
Operand operand_at(const Emitter *e, int index);
// One that is the same for the whole batch, without the lead.
Operand parameter_at(Emitter *e, int index);
// The elements of a small integer input, if they are constants. Otherwise the count is -1.
List constant_elements(const Emitter *e, int index);
void set_result(Emitter *e, int index, Name name);

// ---- Nodes ----

// Returns its first output. An absent input is NULL.
Name add_node(Emitter *e, const char *op_type, const Name *inputs, int count);
#define NODE(e, op_type, ...)                                                                                          \
  add_node(e, op_type, (Name[]){__VA_ARGS__}, (int)(sizeof((Name[]){__VA_ARGS__}) / sizeof(Name)))

// Each changes the node whose first output is `node`. All but the last two return that name again.
Name with_attribute(Emitter *e, Name node, OnnxAttribute attribute);
Name with_int(Emitter *e, Name node, const char *name, int64_t value);
Name with_float(Emitter *e, Name node, const char *name, double value);
Name with_text(Emitter *e, Name node, const char *name, const char *value);
Name with_list(Emitter *e, Name node, const char *name, List values);
Name another_output(Emitter *e, Name node);
OnnxNode *node_of(const Emitter *e, Name node);
void use_domain(Emitter *e, const char *domain, int version);

// ---- Shorthand ----

#define LIST_OF(...) ((List){(int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), {__VA_ARGS__}})
void list_add(List *list, int64_t number);
List list_repeat(int count, int64_t number);
List list_range(int first, int end);
List list_join(List a, List b);

Name constant_list(Emitter *e, List list); // int64, of rank 1
#define INTS(e, ...) constant_list(e, LIST_OF(__VA_ARGS__))
Name constant_integer(Emitter *e, int64_t number); // int64, of rank 0
Name constant_number(Emitter *e, DType type, double number);

Name cast_to(Emitter *e, Name x, DType type);
Name converted(Emitter *e, Operand x, DType type); // with no node if it has that type
Name transposed(Emitter *e, Name x, List order);
Name axis_moved(Emitter *e, Name x, int rank, int from, int to);
Name reshaped(Emitter *e, Name x, Name shape); // where 0 is an extent like any other
Name extents(Emitter *e, Name x, int first_axis, int end_axis);
Name extent_at(Emitter *e, Name x, int axis); // of rank 0
Name joined(Emitter *e, int axis, const Name *parts, int count);
#define JOINED(e, axis, ...) joined(e, axis, (Name[]){__VA_ARGS__}, (int)(sizeof((Name[]){__VA_ARGS__}) / sizeof(Name)))
Name counting_to(Emitter *e, Name end);
Name reduced(Emitter *e, const char *op_type, Name x, List axes, bool keep);
// Fails the run, or the build if that is known, unless all of a bool tensor is true.
void assert_all(Emitter *e, Name condition, const char *message);

// The type in which a layer computes from operands of both types.
DType common_type(DType a, DType b);
// A tensor with a lead of 1, repeated for the batch.
Name for_whole_batch(Emitter *e, Operand x);

// Each family's table ends with {0}.
extern const LayerKind window_kinds[], map_kinds[], move_kinds[], slice_kinds[], reduction_kinds[], product_kinds[],
    recurrent_kinds[], quantisation_kinds[], block_kinds[];

// ---- layers/blocks.c ----

// Writes those of the layers that `roots` need which lie directly in the block. Block -1 is the main graph.
void emit_layers(Emitter *e, LayerList roots, int64_t block);
// Finds the blocks that each layer lies within.
void find_blocks(Emitter *e, LayerList roots);
