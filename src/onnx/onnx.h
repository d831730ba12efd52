// Reading ONNX files, and importing them as graphs.
#pragma once

#include "base/file.h"
#include "base/report.h"
#include "base/table.h"
#include "ir/graph.h"

typedef struct OnnxModel OnnxModel;

// The model points into `bytes`, and into the external files that it maps; all must last as long as it does. `name`
// is for messages. `folder` holds the external data, and may be NULL.
OnnxModel *onnx_parse(Arena *arena, Bytes bytes, const char *name, const char *folder);

// The files of external data that were read, and NULL past the last.
const char *onnx_external_path(const OnnxModel *model, int index);

// Lets go of the memory that reading the model's files took. It is read again if it is needed.
void onnx_release_pages(const OnnxModel *model);

// The declared inputs, with those that have initializers apart, or outputs.
int onnx_value_count(const OnnxModel *model, ferrule_side side);
ferrule_tensor_info onnx_value_info(const OnnxModel *model, ferrule_side side, int index);

// The names that the main graph defines, each standing for itself.
Table onnx_tensor_names(Arena *arena, const OnnxModel *model);

// One run of bytes that holds the model with all its external data, and the way back.
Bytes onnx_bundle(Arena *arena, const OnnxModel *model);
OnnxModel *onnx_unbundle(Arena *arena, Bytes bundle, const char *name);

// The value of one of the model's metadata properties; its data is NULL if there is none.
Bytes onnx_metadata(const OnnxModel *model, const char *key);
// The key of a JSON account of the network that the model was written from.
#define NETWORK_METADATA "ferrule.network"

// The default domain is "".
bool onnx_has_operator(const char *domain, const char *name, int opset);

typedef struct NamedTensor {
  const char *name;
  HostTensor tensor;
} NamedTensor;

typedef struct TensorSet {
  NamedTensor *items;
  int count;
} TensorSet;

// The initializers and the outputs of Constant nodes, without their data.
TensorSet onnx_weights(Arena *arena, const OnnxModel *model);
// One of those, with its data. False if there is none of that name.
bool onnx_weight(Arena *arena, const OnnxModel *model, const char *name, HostTensor *tensor);
// A bundle in which some of those have new values of the same type and shape.
Bytes onnx_bundle_with_weights(Arena *arena, const OnnxModel *model, TensorSet weights);

// See ferrule_decode_onnx_value.
TensorSet onnx_decode_value(Arena *arena, Bytes bytes, ferrule_value_kind kind, const char *name);

typedef struct NamedRange {
  const char *input;
  int profile;
  ShapeRange range;
} NamedRange;

typedef struct ImportOptions {
  // An input that varies and has no range gets one that holds its sample's shape, and the log says which.
  const NamedRange *ranges;
  int range_count;
  bool override_extents; // a range may contradict the extents that the model declares for its input
  bool hides_caches;     // they will all stay in a state, so no caller depends on their layout
  // May be empty. Gives undeclared ranks, and the values of inputs that decide a rank or an axis.
  TensorSet sample;
  // Set to the sample's tensors whose values were built in. The graph checks them when it runs. May be NULL.
  TensorSet *fixed;
  Reporter *reporter;
} ImportOptions;

// The module's constants point into the model. Everything that is unsupported is reported in one failure.
Module *onnx_import(Arena *arena, const OnnxModel *model, const ImportOptions *options);
