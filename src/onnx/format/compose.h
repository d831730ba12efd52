// Writes the parser's own structures as an ONNX file.
#pragma once

#include "onnx/format/model.h"

typedef struct OnnxOpset {
  const char *domain;
  int version;
} OnnxOpset;

// A node of the default domain may have an opset of its own. It is written with the domain "ai.onnx.opsetN", which only
// Ferrule reads.
typedef struct Composition {
  OnnxGraph graph;
  Vec(OnnxOpset) opsets;
  const OnnxModel *source; // whose local functions are copied, or NULL
  Bytes account;           // for NETWORK_METADATA
} Composition;

// The whole file, in memory for free().
Bytes compose_file(const Composition *composition);

// A model whose large tensors stay where they are, as its external data. They must last as long as it does.
OnnxModel *compose_model(Arena *arena, const Composition *composition, const char *name);

// The opsets that a model imports, in its file's order.
void compose_add_opsets_of(Arena *arena, Composition *composition, const OnnxModel *model);
