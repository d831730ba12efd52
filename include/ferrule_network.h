/* Networks: models that a program puts together layer by layer, or that it reads from ONNX and then changes.
 *
 * A network is made of layers and of the values (tensors) that join them. The kinds of layer are TensorRT's, and a
 * layer may also be any ONNX node. Building turns the network into an ONNX model, so the guard, calibration and
 * refitting treat it as they treat any other. docs/networks.md lists the kinds of layer and all attributes.
 *
 * The contracts of ferrule.h hold here too. A network serves one thread at a time, and owns its layers and values.
 */
#ifndef FERRULE_NETWORK_H
#define FERRULE_NETWORK_H

#include "ferrule.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ferrule_network ferrule_network;
typedef struct ferrule_layer ferrule_layer;
typedef struct ferrule_value ferrule_value;

/* ---- Attributes ---- */

typedef enum ferrule_attribute_kind {
  FERRULE_UNSET = 0,    /* setting this restores the default */
  FERRULE_INTEGER = 1,  /* one int64_t. An attribute that is a choice also takes the choice's name, as FERRULE_TEXT */
  FERRULE_REAL = 2,     /* one double */
  FERRULE_TEXT = 3,     /* characters that end in a zero */
  FERRULE_INTEGERS = 4, /* `count` of int64_t */
  FERRULE_REALS = 5,    /* `count` of double */
  FERRULE_TEXTS = 6,    /* `count` of const char * */
  FERRULE_WEIGHTS = 7   /* one ferrule_tensor, which needs no name. Here 4-bit types are packed, as they are in ONNX */
} ferrule_attribute_kind;

typedef struct ferrule_attribute {
  const char *name;
  ferrule_attribute_kind kind;
  int64_t count;
  const void *values;
} ferrule_attribute;

/* An unknown name, or a value of the wrong kind, is refused. What a getter gives lives as long as the network. Getting
 * a value's "type" or "shape" works it out from the layers before it, and fails if one of those is invalid. */
FERRULE_API ferrule_status ferrule_network_set(ferrule_network *network, const ferrule_attribute *attribute);
FERRULE_API ferrule_status ferrule_network_get(ferrule_network *network, const char *name, ferrule_attribute *result);
FERRULE_API ferrule_status ferrule_layer_set(ferrule_layer *layer, const ferrule_attribute *attribute);
FERRULE_API ferrule_status ferrule_layer_get(ferrule_layer *layer, const char *name, ferrule_attribute *result);
FERRULE_API ferrule_status ferrule_value_set(ferrule_value *value, const ferrule_attribute *attribute);
FERRULE_API ferrule_status ferrule_value_get(ferrule_value *value, const char *name, ferrule_attribute *result);

/* ---- Making a network ---- */

FERRULE_API ferrule_status ferrule_network_create(ferrule_network **network);
FERRULE_API void ferrule_network_destroy(ferrule_network *network);

/* Add an ONNX model's inputs, nodes and outputs. The arguments are those of ferrule_model_open and ferrule_model_parse.
 * A network takes at most one model. */
FERRULE_API ferrule_status ferrule_network_open(ferrule_network *network, const char *path);
FERRULE_API ferrule_status ferrule_network_parse(ferrule_network *network, const void *bytes, size_t size,
                                                 const char *folder);

/* An extent of -1 varies. A rank of -1 is left to the build's shape ranges. */
FERRULE_API ferrule_status ferrule_network_add_input(ferrule_network *network, const char *name, ferrule_dtype dtype,
                                                     int32_t rank, const int64_t *dims, ferrule_value **value);
/* Refuses an input that a layer reads. */
FERRULE_API ferrule_status ferrule_network_remove_input(ferrule_network *network, ferrule_value *value);

/* `kind` is a name such as "convolution". An input that the layer can do without may be NULL. */
FERRULE_API ferrule_status ferrule_network_add_layer(ferrule_network *network, const char *kind,
                                                     ferrule_value *const *inputs, int32_t input_count,
                                                     ferrule_layer **layer);

/* Adds an ONNX node, which means what it does in that opset of its domain. Apart from those that every layer has, its
 * attributes are the operator's, with "onnx." before their names. An output whose name is set to "" is left out. */
FERRULE_API ferrule_status ferrule_network_add_node(ferrule_network *network, const char *domain, const char *op_type,
                                                    int32_t opset, ferrule_value *const *inputs, int32_t input_count,
                                                    int32_t output_count, ferrule_layer **layer);

/* Adds one of the plugins that ferrule_plugin_list names. `fields` are its parameters. With an `output_count` of 0, the
 * plugin says how many outputs it has. */
FERRULE_API ferrule_status ferrule_network_add_plugin(ferrule_network *network, const char *name,
                                                      const ferrule_tensor *fields, int32_t field_count,
                                                      ferrule_value *const *inputs, int32_t input_count,
                                                      int32_t output_count, ferrule_layer **layer);

/* The plugins that can be added by name, as a JSON list of {name, version, namespace, built_in, outputs, fields}, where
 * a field is {name, type}. Pass `*json` to ferrule_free. */
FERRULE_API ferrule_status ferrule_plugin_list(char **json);

FERRULE_API ferrule_status ferrule_layer_set_input(ferrule_layer *layer, int32_t index, ferrule_value *value);

/* Makes a value an output of the network, or with 0 stops it being one. Outputs keep the order of their marking. */
FERRULE_API ferrule_status ferrule_network_mark_output(ferrule_network *network, ferrule_value *value, int marked);

/* Gives a name, for refitting, to the weights that were or will be copied from `data`. */
FERRULE_API ferrule_status ferrule_network_name_weights(ferrule_network *network, const void *data, const char *name);

/* ---- Looking at one. An index out of range, or an absent input, gives NULL. ---- */

FERRULE_API int32_t ferrule_network_layer_count(const ferrule_network *network);
FERRULE_API ferrule_layer *ferrule_network_layer(const ferrule_network *network, int32_t index);
FERRULE_API int32_t ferrule_network_value_count(const ferrule_network *network, ferrule_side side);
FERRULE_API ferrule_value *ferrule_network_value(const ferrule_network *network, ferrule_side side, int32_t index);
FERRULE_API int32_t ferrule_layer_value_count(const ferrule_layer *layer, ferrule_side side);
FERRULE_API ferrule_value *ferrule_layer_value(const ferrule_layer *layer, ferrule_side side, int32_t index);

/* ---- Using one. Shapes in `options`, which may be NULL, are those that the network declares. ---- */

/* Fails as a build would on an invalid or unsupported layer, but compiles nothing and needs no GPU. */
FERRULE_API ferrule_status ferrule_network_check(ferrule_network *network, const ferrule_options *options);

/* As ferrule_build. The engine outlives the network. */
FERRULE_API ferrule_status ferrule_network_build(ferrule_network *network, const ferrule_options *options,
                                                 ferrule_engine **engine);

/* The network as an ONNX model that holds all its weights. Pass `*bytes` to ferrule_free. */
FERRULE_API ferrule_status ferrule_network_serialize(ferrule_network *network, void **bytes, size_t *size);

/* ---- The inputs and outputs of its engine ----
 *
 * An engine's tensors are dense and row-major, so their shapes differ from the declared ones where the network has an
 * implicit batch, where a value has another format than "linear", and where an input holds a shape. */

typedef struct ferrule_shape {
  int32_t rank;
  int64_t dims[12];
} ferrule_shape;

typedef enum ferrule_conversion {
  FERRULE_TO_ENGINE = 0,  /* from the declared shape, or from the numbers of an input that holds a shape */
  FERRULE_TO_NETWORK = 1, /* the way back */
  FERRULE_TO_STRIDES = 2  /* from the engine's shape to the stride of each declared axis, counted in vectors */
} ferrule_conversion;

/* Converts `*shape` in place. `batch` counts only on the way to an engine with an implicit batch. */
FERRULE_API ferrule_status ferrule_engine_convert_shape(const ferrule_engine *engine, const char *tensor,
                                                        ferrule_conversion conversion, int64_t batch,
                                                        ferrule_shape *shape);

#ifdef __cplusplus
}
#endif
#endif
