// An ONNX model as parsed. It is never changed afterwards, so many imports may share it.
#pragma once

#include "base/table.h"
#include "onnx/onnx.h"

// The limits that docs/onnx.md states.
enum {
  MOST_NODES = 1000000, // with functions inlined
  MOST_NESTING = 64,    // of subgraphs and function calls together
  MOST_STRUCTURE_BYTES = 400 << 20,
};
#define MOST_TENSOR_ELEMENTS (INT64_C(1) << 40)
#define MOST_SPARSE_BYTES (INT64_C(1) << 31) // once made dense

typedef struct OnnxTensor {
  const char *name;
  int64_t type; // a TensorProto.DataType, which Ferrule may lack
  int rank;
  int64_t dims[MAX_RANK];
  Bytes message;
  Bytes raw;                                 // its data is NULL if the elements are in the message's typed fields
  const struct OnnxTensor *values, *indices; // of a sparse one
  Bytes stored;                              // where the file has `raw`, which may be an aligned copy
} OnnxTensor;

typedef struct OnnxType {
  ferrule_value_kind kind;
  const char *refusal; // why Ferrule cannot hold such a value, or NULL
  int64_t element;     // a TensorProto.DataType; 0 if it is not declared
  int rank;            // -1 if it is not declared
  int64_t *dims;       // -1 for one that varies
  const char **names;  // of the dimensions, or NULL for each without one
} OnnxType;

typedef struct OnnxValue {
  const char *name;
  OnnxType type;
  DType exchanged; // the type that callers give or get instead, for a tensor of the main graph; else 0
} OnnxValue;

// Numbered as AttributeProto.AttributeType is.
typedef enum AttributeType {
  ATTRIBUTE_FLOAT = 1,
  ATTRIBUTE_INT = 2,
  ATTRIBUTE_STRING = 3,
  ATTRIBUTE_TENSOR = 4,
  ATTRIBUTE_GRAPH = 5,
  ATTRIBUTE_FLOATS = 6,
  ATTRIBUTE_INTS = 7,
  ATTRIBUTE_STRINGS = 8,
  ATTRIBUTE_SPARSE_TENSOR = 11,
  ATTRIBUTE_TYPE = 13
} AttributeType;

typedef struct OnnxAttribute {
  const char *name;
  const char *reference; // the enclosing function's attribute that it stands for, or NULL
  int type;              // an AttributeType, or one that nothing reads
  int count;             // of a list
  int64_t integer;
  float real;
  const char *string;
  const void *list;
  const OnnxTensor *tensor;
  const struct OnnxGraph *graph;
  const OnnxType *value_type;
} OnnxAttribute;

typedef struct OnnxNode {
  const char *name; // its first output's, if it has none of its own
  const char *op_type, *overload;
  const char *domain;             // "" for the default one
  const char **inputs, **outputs; // "" for an absent one
  OnnxAttribute *attributes;
  int input_count, output_count, attribute_count;
  int opset; // of its domain, if it has one of its own; else 0
} OnnxNode;

// With a number after it, this is the default domain at that opset. It lets layers be added to a model of any opset.
#define OWN_OPSET_DOMAIN "ai.onnx.opset"
// The names of a network's own small constants start with this. They are not offered for refitting.
#define OWN_CONSTANT "(constant)"

typedef struct OnnxGraph {
  OnnxNode *nodes; // in an order in which they can run
  OnnxTensor *initializers;
  OnnxValue *inputs, *outputs;
  int node_count, initializer_count, input_count, output_count;
  Vec(const char *) outer_names; // those that it reads and does not define
} OnnxGraph;

typedef struct OnnxFunction {
  const char *name;
  OnnxGraph body;
  Table opsets; // domain -> int
  OnnxAttribute *defaults;
  int default_count;
} OnnxFunction;

typedef struct ExternalFile {
  const char *location;
  Bytes bytes;
  const char *path; // where it was read from; NULL in a bundle
} ExternalFile;

typedef struct ExternalFiles {
  Arena *arena;
  const char *folder; // NULL if only those already here may be used
  Table by_location;
  Vec(const ExternalFile *) all;
} ExternalFiles;

struct OnnxModel {
  const char *name;
  Bytes bytes;
  OnnxGraph graph; // its inputs leave out the initializers
  Table opsets;    // domain -> int
  Table functions; // see function_key
  ExternalFiles files;
  Vec(OnnxValue) defaulted; // the graph's inputs that are initializers too
};

static inline bool kind_is_sequence(ferrule_value_kind kind) {
  return kind == FERRULE_SEQUENCE || kind == FERRULE_OPTIONAL_SEQUENCE;
}
static inline bool kind_is_optional(ferrule_value_kind kind) {
  return kind == FERRULE_OPTIONAL_TENSOR || kind == FERRULE_OPTIONAL_SEQUENCE;
}

// ---- parse.c ----

OnnxModel *model_parse(Bytes bytes, const char *name, ExternalFiles files);
// The local function that the node calls, or NULL.
const OnnxFunction *model_find_function(const OnnxModel *model, const OnnxNode *node);

// ---- order.c ----

// Sorts the nodes and finds the outer names. Fails on a cycle, or on a name that two nodes define.
void graph_put_in_order(Arena *arena, OnnxGraph *graph);

// ---- tensor.c ----

// `files` may be NULL, where external data is not allowed.
OnnxTensor tensor_parse(Arena *arena, Bytes message, ExternalFiles *files);
OnnxTensor sparse_tensor_parse(Arena *arena, Bytes message, ExternalFiles *files);
// Copies only if the stored bytes cannot be used as they lie.
HostTensor tensor_decode(Arena *arena, const OnnxTensor *tensor);
// A tensor of a 4-bit type as uint8, two elements to a byte, where it lies. False unless its rows are whole bytes.
bool tensor_as_bytes(const OnnxTensor *tensor, HostTensor *bytes);
// Why Ferrule lacks a TensorProto.DataType, or NULL if it has it.
const char *element_type_refusal(int64_t type);
DType require_element_type(int64_t type);

// ---- external.c ----

void external_add(ExternalFiles *files, const char *location, Bytes bytes);
Bytes external_file(ExternalFiles *files, const char *location);
