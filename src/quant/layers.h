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
  // Columns and channels are counted through all the groups. A column reads the `depth` channels of its own group.
  int64_t columns, channels, groups, depth, taps;
  const float *weights;
  int64_t column_stride, channel_stride; // the second is that of a channel within its group
  int64_t group_stride;                  // added for each group, where the columns' stride does not reach the next
  const int64_t *tap_offsets;
} Layer;

typedef struct Layers {
  Vec(Layer) all;
  Table by_key;
} Layers;

// Those of the main graph, in order.
Layers layers_find(Arena *arena, const Module *module);

// The first channel that a column reads, and the first column that reads a channel.
static inline int64_t layer_first_channel(const Layer *layer, int64_t column) {
  return column / (layer->columns / layer->groups) * layer->depth;
}
static inline int64_t layer_first_column(const Layer *layer, int64_t channel) {
  return channel / layer->depth * (layer->columns / layer->groups);
}

// `channel` counts from the column's first.
static inline float layer_weight(const Layer *layer, int64_t column, int64_t channel, int64_t tap) {
  const int64_t start = layer->group_stride ? column / (layer->columns / layer->groups) * layer->group_stride : 0;
  return layer
      ->weights[start + column * layer->column_stride + channel * layer->channel_stride + layer->tap_offsets[tap]];
}

// The largest magnitude among the taps.
float layer_peak(const Layer *layer, int64_t column, int64_t channel);

static inline bool layer_is_depthwise(const Layer *layer) { return layer->groups > 1 && layer->depth == 1; }

// True for a convolution of a few channels, which gains from signed integer codes alone.
bool layer_reads_picture(const Layer *layer);

// If a convolution's input is a tensor times a gate for each of its channels, and nothing else but pools reads that
// tensor, returns it; or else NULL.
Value *layer_ungated_input(const Layer *layer);

// True if the use is an addition of the tensor and another one that is computed.
bool is_residual_use(const Use *use);

// True if the graph quantises or dequantises anything that a product reads.
bool module_is_quantised(const Module *module);
