// Networks: see ferrule_network.h.
//
// A network holds what its user said, and nothing that could be worked out from that. Each kind of layer has one
// function that writes it as ONNX nodes. That function serves twice: into a sketch, to learn the types and shapes of
// the layer's outputs (resolve.c), and into the model that is built (model.c).
#pragma once

#include "engine/engine.h"
#include "ferrule_network.h"
#include "job/options.h"
#include "onnx/format/compose.h"
#include "onnx/sketch.h"
#include "runner/json.h"

enum { NETWORK_OPSET = 24 }; // in which layers are written
enum { BATCH_EXPLICIT, BATCH_IMPLICIT, BATCH_EITHER };
#define IMPLICIT_BATCH_NAME "batch"

// ---- Attributes ----

// What an attribute is until it is set.
typedef enum Usual {
  USUAL_NUMBER,       // the property's number, for an integer or a real; else unset
  USUAL_UNSET,        //
  USUAL_FOR_WINDOW,   // that number for each axis of the window, which is the kind's first property
  USUAL_CHANNEL_AXIS, // the third axis from the end, or the first
  USUAL_CHANNEL_BIT,  // the same axis, as a bit
  USUAL_ORDER         // 0, 1, 2 and so on
} Usual;

// An attribute that a network, a value or a kind of layer has. Write rows as {"axis", FERRULE_INTEGER, .number = 1}. A
// list of them ends with {0}.
typedef struct Property {
  const char *name;            // one that ends in a dot stands for all that start so
  ferrule_attribute_kind kind; // FERRULE_UNSET takes any
  double number;
  Usual usual;
  const char *choices;  // names with bars between, in the order of their numbers; or NULL
  int input;            // 1 + the index of the input that may take its place, or 0
  const char *replaces; // another attribute, which setting this one unsets; or NULL
  bool is_type;         // a ferrule_dtype
  bool is_label;        // it bears on no type or shape
} Property;

typedef struct Setting {
  ferrule_attribute attribute;
  const void *origin; // the caller's address of weights
  const char *symbol; // of the initializer that they became, in draft number `draft`
  int draft;
} Setting;

// What networks, layers and values have in common.
typedef struct Part {
  ferrule_network *network;
  Vec(Setting) settings;
} Part;

// ---- Networks ----

typedef struct Emitter Emitter;

typedef enum Role { ROLE_NONE, ROLE_ENTRY, ROLE_STEERING, ROLE_EXIT } Role; // in a loop or a conditional

typedef struct LayerKind {
  const char *name;
  const char *title; // in default names, which are TensorRT's so that its calibration caches apply
  void (*emit)(Emitter *e);
  int least_inputs, most_inputs, outputs;
  const Property *properties; // may be NULL
  bool takes_implicit_batch;
  Role role;
} LayerKind;

struct ferrule_value {
  Part part;
  ferrule_layer *producer;       // NULL for an input, and for an initializer of the parsed model
  const OnnxTensor *initializer; //
  const OnnxValue *declared;     // by the parsed model, for its inputs and outputs; else NULL
  const char *key;               // in the sketch, and its name until one is set
  bool is_input;

  // What the sketch of that number found. The shape includes an implicit batch.
  int sketched;
  const Error *problem;      // NULL if the type and the shape are known
  bool sketched_as_sequence; // or as an optional: it has a problem, yet nodes can read it
  DType type;
  Shape shape;

  const char *symbol; // in the model that is being written
  int draft, emissions;
};

typedef Vec(ferrule_value *) Values;
typedef Vec(ferrule_layer *) LayerList;

struct ferrule_layer {
  Part part;
  const LayerKind *kind;
  const char *usual_name;
  Values inputs, outputs; // an absent input is NULL

  // Of an ONNX node or a plugin: its operator, and its attributes if it was parsed.
  OnnxNode node;
  int opset;
  bool is_parsed;
  Values captures; // what its subgraphs read from outside

  int sketched, visit;
  bool is_read;        // by a layer in the present sketch
  Vec(int64_t) blocks; // the loops and conditionals that it lies within
};

struct ferrule_network {
  Part part;
  Arena *arena;
  LayerList layers;
  Values inputs, outputs;
  Table weight_names; // the caller's address -> name

  Model source;                // `onnx` is NULL unless one was parsed
  const ferrule_model *parsed; // the same, as the API has it
  bool is_edited;              // so that it no longer is that model
  bool needs_explicit_batch, lacks_batch_axis;

  Arena *sketch_arena; // NULL while there is no sketch
  Sketch *sketch;
  int sketch_number, sketch_lead, visits, drafts, value_count;
};

// ---- attributes.c ----

extern const Property network_properties[], value_properties[], layer_properties[];

// `more` is a second list, or NULL. Returns the attribute's row.
const Property *part_set(Part *part, const Property *properties, const Property *more, const ferrule_attribute *given);
const Property *property_find(const Property *properties, const Property *more, const char *name); // or fails
Setting *part_find(const Part *part, const char *name); // NULL unless it is set
int64_t part_integer(const Part *part, const char *name, int64_t absent);
const char *part_text(const Part *part, const char *name, const char *absent);

void network_set(ferrule_network *network, const ferrule_attribute *attribute);
void layer_set(ferrule_layer *layer, const ferrule_attribute *attribute);
void value_set(ferrule_value *value, const ferrule_attribute *attribute);
// These give the default of one that is not set.
ferrule_attribute network_get(ferrule_network *network, const char *name);
ferrule_attribute layer_get(ferrule_layer *layer, const char *name);
ferrule_attribute value_get(ferrule_value *value, const char *name);

static inline const char *layer_name(const ferrule_layer *layer) {
  return part_text(&layer->part, "name", layer->usual_name);
}
static inline const char *value_name(const ferrule_value *value) { return part_text(&value->part, "name", value->key); }
static inline size_t weights_bytes(DType type, int64_t count) {
  const bool packed = type == DTYPE_U4 || type == DTYPE_I4 || type == DTYPE_F4_E2M1;
  return (size_t)(packed ? (count + 1) / 2 : checked_mul(count, dtype_bytes(type)));
}

// ---- network.c ----

ferrule_network *network_create(Arena *arena);
ferrule_value *network_add_input(ferrule_network *network, const char *name, DType type, int rank, const int64_t *dims);
void network_remove_input(ferrule_network *network, ferrule_value *value);
ferrule_layer *network_add_layer(ferrule_network *network, const LayerKind *kind, ferrule_value *const *inputs,
                                 int input_count, int output_count);
void layer_connect(ferrule_layer *layer, int index, ferrule_value *value);
void network_mark_output(ferrule_network *network, ferrule_value *value, bool marked);
bool value_is_output(const ferrule_value *value);
// The model must last as long as the network.
void network_adopt(ferrule_network *network, Model model);

// 1 if the network has an implicit batch, which then is the first axis of every tensor; else 0.
int network_lead(const ferrule_network *network);

// ---- layers/ ----

const LayerKind *layer_kind_find(const char *name); // or fails
extern const LayerKind node_kind;
// What TensorRT's parser would make of an ONNX node.
const char *node_resembles(const ferrule_layer *layer);
// The operation of that layer, such as "prod" for Mul; or NULL.
const char *node_choice(const ferrule_layer *layer);
ferrule_layer *network_add_node(ferrule_network *network, const char *domain, const char *op_type, int opset,
                                ferrule_value *const *inputs, int input_count, int output_count);
ferrule_layer *network_add_plugin(ferrule_network *network, const char *name, const ferrule_tensor *fields,
                                  int field_count, ferrule_value *const *inputs, int input_count, int output_count);
void plugins_describe(json_t *list);

// ---- resolve.c ----

// The layers that `roots` need, each after those that it reads. A loop's way back is not followed.
LayerList layers_in_order(Arena *arena, ferrule_network *network, LayerList roots, bool skip_sketched);
Values layer_needs(Arena *arena, const ferrule_layer *layer);
// The layers of one loop or conditional that have a role in it.
LayerList block_members(Arena *arena, const ferrule_network *network, int64_t block);

// Brings the value's type and shape up to date, or else its problem. The second fails with that.
void value_resolve(ferrule_value *value);
void value_require(ferrule_value *value);
void layer_changed(ferrule_layer *layer);
void network_forget_sketch(ferrule_network *network);

// ---- shape_tensors.c ----

// Whether it is a few integers that a shape depends on.
bool value_is_shape_tensor(ferrule_value *value);

// ---- model.c ----

// Also adds to the options what the network says of precisions, types and ranges, and converts their shapes.
Model network_model(Arena *arena, ferrule_network *network, Options *options);
Bytes network_file(ferrule_network *network); // for free()

// ---- view.c ----

// How an input or output, as the network declares it, lies in the engine's dense tensor.
typedef struct PortView {
  int lead;
  int format;
  int64_t channels;
  int count;                 // of the numbers of an input that holds a shape; else -1
  int64_t offsets[MAX_RANK]; // the least of each. The engine takes the rest as extents, after a first extent of 0
} PortView;

typedef struct Format {
  const char *name;
  int vector;       // the channels are padded to a multiple of this
  bool is_last;     // the channels come last; else each vector of them does
  int spatial_rank; // the axes after the channels; 0 for "linear", and -1 for a format that is not supported
} Format;

enum { FORMAT_COUNT = 13 };
extern const Format port_formats[FORMAT_COUNT];

void view_write(json_t *object, const PortView *view, int rank);
// `account` is the engine's account of its network, and may be NULL.
PortView view_read(const json_t *account, const char *tensor);
void view_convert(const PortView *view, ferrule_conversion conversion, int64_t batch, ferrule_shape *shape);
