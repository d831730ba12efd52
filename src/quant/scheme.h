// A scheme says which products of a model run in 8 bits, and with which scales. Applied to the imported graph, it makes
// the graph of a quantised model, which the passes and the guard then treat as they would one that came so.
#pragma once

#include "quant/layers.h"
#include "runner/json.h"

typedef struct SchemeLayer {
  const char *key; // see Layer
  int64_t columns;
  float *scales; // of each column's weights, or of an attention's keys
} SchemeLayer;

// A tensor, and the layers that multiply its codes. Channel c is `scale * spread[c]` times its code, and the layers'
// weights are multiplied by the spread before they are quantised.
typedef struct SchemeTensor {
  DType type; // of the codes; the zero point is 0
  float scale;
  int64_t channels;
  float *spread; // NULL for all 1
  float *means;  // of each channel, to cancel what rounding the weights adds on average; or NULL
  // If the tensor is another one times a gate, that one is kept in 8 bits too, with these scales for its channels; or
  // NULL.
  float *ungated_scales;
  DType ungated_type;
  // NULL unless only that one is quantised. Then these are its channels' zero points, the one layer multiplies floats,
  // and nothing else here counts but the layer's key and columns.
  uint8_t *stored_zeros;
  bool residual; // the additions that read the tensor read the codes too
  Vec(SchemeLayer) layers;
} SchemeTensor;

typedef struct Scheme {
  Vec(SchemeTensor) tensors;
} Scheme;

static inline DType weight_type(DType codes) { return codes == DTYPE_U8 ? DTYPE_I8 : codes; }

// Fails with FERRULE_INVALID_ARGUMENT if the scheme is not for this model. NULL changes nothing. (apply.c)
void scheme_apply(const Scheme *scheme, Module *module);

// The layer that the scheme means, checked against the tensor. `layers` are the module's. (apply.c)
const Layer *scheme_find_layer(const Layers *layers, const SchemeTensor *tensor, const SchemeLayer *wanted);

// (scheme_json.c)
void scheme_write(json_t *list, const Scheme *scheme);
Scheme *scheme_read(Arena *arena, const json_t *list);

// ---- Weights (rounding.c) ----

typedef struct RoundedWeights {
  uint8_t *codes; // a convolution's as it takes them; a matmul's as [channels, columns]
  float *bias;    // to add to each column, or NULL
} RoundedWeights;

RoundedWeights weights_round(Arena *arena, const Layer *layer, const SchemeTensor *tensor, const SchemeLayer *scales);

// For a transposed convolution in groups, whose columns lie along no one axis of its filters: the scale of each pair of
// a channel and a column of its group.
float *weights_stacked_scales(Arena *arena, const Layer *layer, const SchemeLayer *scales);
