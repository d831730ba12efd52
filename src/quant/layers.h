// The convolutions, matmuls and attention of an imported graph, as calibration sees them.
#pragma once

#include "base/table.h"
#include "ir/graph.h"

typedef struct Layer {
  Node *node;
  const char *key;   // its source node's name, made unique; the same in every import of the model
  const char *unfit; // why it cannot be quantised, and then the rest is not set; or NULL
  // It multiplies an attention's queries by its keys, which stand for its weights: one column, with one scale.
  bool scores;
  int axis; // of the channels in its input, and of the columns in its result
  int64_t columns, channels, taps;
  const float *weights;
  int64_t column_stride, channel_stride;
  const int64_t *tap_offsets;
} Layer;

typedef struct Layers {
  Vec(Layer) all;
  Table by_key;
} Layers;

// Those of the main graph, in order.
Layers layers_find(Arena *arena, const Module *module);

static inline float layer_weight(const Layer *layer, int64_t column, int64_t channel, int64_t tap) {
  return layer->weights[column * layer->column_stride + channel * layer->channel_stride + layer->tap_offsets[tap]];
}

// The largest magnitude among the taps.
float layer_peak(const Layer *layer, int64_t column, int64_t channel);

// True if the use is an addition of the tensor and another one that is computed.
bool is_residual_use(const Use *use);

// True if the graph quantises or dequantises anything that a product reads.
bool module_is_quantised(const Module *module);
