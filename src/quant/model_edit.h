// A changed copy of an ONNX model. The caller goes through the main graph's nodes in order, keeping each and adding
// others between them. Saving leaves out what nothing reads any more, and holds external data in the one file.
#pragma once

#include "onnx/format/writer.h"

typedef struct EditedNode {
  Bytes message;
  const OnnxNode *original; // NULL for a new one
  const char *const *inputs, *const *outputs;
  int input_count, output_count;
} EditedNode;

typedef struct ModelEdit {
  Arena *arena;
  const OnnxModel *model;
  int first_opset, opset;   // of the default domain: the model's, and the copy's
  const char *extra_domain; // one more to import, or NULL
  Table initializers;       // from a name to its OnnxTensor
  Table names, messages;    // all that are taken; from a node's outputs to its Bytes
  Vec(EditedNode) nodes;
  Text constants; // the new initializers, as fields of the graph
} ModelEdit;

ModelEdit *edit_begin(Arena *arena, const OnnxModel *model);

// Call it before any node is kept. Fails if the model's operators cannot be brought up to it.
void edit_raise_opset(ModelEdit *edit, int opset);

const char *edit_fresh_name(ModelEdit *edit, const char *base, const char *role);
const char *edit_add_constant(ModelEdit *edit, const char *base, const char *role, DType type, int rank,
                              const int64_t *dims, const void *data);

typedef struct NewNode {
  const char *op_type, *domain;
  const char *inputs[3]; // up to the first NULL
  const char *output;    // NULL for a fresh name
  const char *attribute; // of an integer, or NULL
  int64_t value;
} NewNode;

// Returns its output's name.
const char *edit_add_node(ModelEdit *edit, const NewNode *node);

typedef struct NodeEdit {
  const OnnxNode *node;
  const char **inputs; // as many as it had
  const char *output;  // in place of its first, or NULL
  const char *without; // an attribute to leave out, or NULL
} NodeEdit;

void edit_keep_node(ModelEdit *edit, const NodeEdit *change);
void edit_save(ModelEdit *edit, const char *path);

// NULL if the node has none of that name.
const OnnxAttribute *node_attribute(const OnnxNode *node, const char *name);
