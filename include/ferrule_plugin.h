/* Custom operators. docs/plugins.md is the guide, and examples/circular_pad.c a whole plugin.
 *
 * A plugin needs this header and ferrule.h, and does not link with Ferrule. Its functions may be called from many
 * threads at once. Each returns NULL for success, or a message that stays valid until that thread's next call.
 * Structures only grow at their end.
 */
#ifndef FERRULE_PLUGIN_H
#define FERRULE_PLUGIN_H

#include "ferrule.h"

#ifdef __cplusplus
extern "C" {
#endif

#define FERRULE_PLUGIN_INTERFACE 1

/* A node's attributes are named tensors in host memory: an integer is an int64 of rank 0 and a float a float32, a list
 * of either has rank 1, and a string is uint8 of rank 1, followed by a zero byte. */

typedef struct ferrule_plugin ferrule_plugin;

/* ---- Shapes ---- */

/* An extent that may depend on the engine's input shapes. It means nothing outside the call that it came from. */
typedef int32_t ferrule_extent;

typedef enum ferrule_extent_op {
  FERRULE_EXTENT_ADD = 0,
  FERRULE_EXTENT_SUBTRACT = 1,
  FERRULE_EXTENT_MULTIPLY = 2,
  FERRULE_EXTENT_DIVIDE = 3, /* rounds down */
  FERRULE_EXTENT_MIN = 4,
  FERRULE_EXTENT_MAX = 5,
  FERRULE_EXTENT_LESS = 6, /* these two give 0 or 1 */
  FERRULE_EXTENT_EQUAL = 7
} ferrule_extent_op;

typedef struct ferrule_plugin_shape {
  ferrule_dtype dtype;
  int32_t rank;
  const ferrule_extent *dims;
} ferrule_plugin_shape;

/* One node, while a model is imported. A misuse of these functions fails the import once `infer` returns. */
typedef struct ferrule_plugin_node ferrule_plugin_node;
struct ferrule_plugin_node {
  size_t struct_size;
  const ferrule_tensor *attributes;
  const ferrule_plugin_shape *inputs;
  int32_t attribute_count, input_count, output_count;

  ferrule_extent (*constant)(ferrule_plugin_node *node, int64_t value);
  ferrule_extent (*combine)(ferrule_plugin_node *node, ferrule_extent_op op, ferrule_extent a, ferrule_extent b);
  /* Refuses shapes at which `condition` is 0: at once if that is known, else when the engine runs. */
  void (*require)(ferrule_plugin_node *node, ferrule_extent condition, const char *message);
  /* Must be called for every output. It copies the shape. */
  void (*set_output)(ferrule_plugin_node *node, int32_t index, const ferrule_plugin_shape *shape);
  /* Asks for scratch memory. */
  void (*set_workspace)(ferrule_plugin_node *node, ferrule_extent bytes);

  const ferrule_plugin *plugin;
  /* The least and the greatest that an extent can be. They are equal for a constant. */
  void (*bounds)(ferrule_plugin_node *node, ferrule_extent extent, int64_t *least, int64_t *greatest);
  /* An element of a small integer input, such as one that holds a shape. */
  ferrule_extent (*element)(ferrule_plugin_node *node, int32_t input, int32_t index);
  /* Has the engine convert a tensor, so that the plugin reads or writes it as `dtype`. Positions count the inputs and
   * then the outputs. */
  void (*convert)(ferrule_plugin_node *node, int32_t position, ferrule_dtype dtype);
  /* Lets data decide an extent. The one that set_output gave is then the most, and the plugin writes the real one to
   * `size_output`, an integer scalar. It packs the output's elements as the real extents say. */
  void (*set_size_output)(ferrule_plugin_node *node, int32_t output, int32_t axis, int32_t size_output);
};

/* ---- Running ---- */

/* Dense and row-major, in the type that the model declares, and aligned to its element. */
typedef struct ferrule_plugin_tensor {
  ferrule_dtype dtype;
  int32_t rank;
  const int64_t *dims;
  void *data;
} ferrule_plugin_tensor;

/* Nothing in it outlasts the call. The inputs must not be written, and the outputs overlap nothing. */
typedef struct ferrule_plugin_call {
  size_t struct_size;
  const ferrule_tensor *attributes;
  const ferrule_plugin_tensor *inputs, *outputs;
  int32_t attribute_count, input_count, output_count;
  void *workspace; /* not zeroed; aligned to 16 bytes */
  const ferrule_plugin *plugin;
  /* For `enqueue`: a pointer that the plugin keeps for this node in this context. It starts as NULL. */
  void **state;
  size_t workspace_bytes;
} ferrule_plugin_call;

/* `enqueue` only queues work on its stream, and neither allocates nor waits, so it may be captured in a CUDA graph. */
#define FERRULE_PLUGIN_CAPTURABLE 1u
/* Ferrule never captures it, but lets a caller who knows the plugin do so. */
#define FERRULE_PLUGIN_CALLER_MAY_CAPTURE 2u
/* `reference` runs the same code as `enqueue`, and may not give the same result twice. It serves to check and calibrate
 * the rest of the model, and the verdict says that the plugin's own arithmetic is unchecked. */
#define FERRULE_PLUGIN_UNCHECKED 4u

/* The outputs must depend only on the inputs and the attributes. */
struct ferrule_plugin {
  size_t struct_size;
  int32_t interface_version; /* FERRULE_PLUGIN_INTERFACE */
  int32_t version;           /* the plugin's own. An engine runs only with the version that it was built with */
  const char *domain;        /* "" is ONNX's default one. "*" is any in which Ferrule has no such operator */
  const char *op_type;
  uint32_t flags;

  /* Checks a node, and gives its outputs' types and shapes. */
  const char *(*infer)(ferrule_plugin_node *node);
  /* Queues the work on `stream`, a CUstream of the current CUDA context. Tensors and the workspace are device memory.
   * May be NULL in a plugin for the CPU alone. */
  const char *(*enqueue)(const ferrule_plugin_call *call, void *stream);
  /* Does the same in host memory, for the guard and for CPU engines. May be NULL. */
  const char *(*reference)(const ferrule_plugin_call *call);

  /* These may be NULL. The first frees a call's `*state`, unless that is NULL, when its context is destroyed. */
  void (*release)(void *state);
  /* The others let ferrule_network_add_plugin add a plugin of the domain "*". `describe` returns its entries for
   * ferrule_plugin_list, as a JSON list. */
  const char *(*describe)(const ferrule_plugin *plugin);
  const char *(*count_outputs)(const ferrule_plugin *plugin, const ferrule_tensor *fields, int32_t field_count,
                               int32_t *count);
};

/* A plugin library defines this. It returns its plugins for indices from 0, and then NULL. */
__attribute__((visibility("default"))) const ferrule_plugin *ferrule_plugin_at(int32_t index);

/* ---- Defined by Ferrule ---- */

/* Makes a plugin known to the whole process, for good; it is not copied. It takes the place of a built-in operator of
 * its name. Registering it again does nothing, and another plugin of the same name is refused. */
FERRULE_API ferrule_status ferrule_plugin_register(const ferrule_plugin *plugin);

/* Loads a shared library, which runs its code, and registers its plugins. The library stays loaded. It may also be a
 * TensorRT plugin library that was compiled against Ferrule's headers. */
FERRULE_API ferrule_status ferrule_plugin_load(const char *path);

#ifdef __cplusplus
}
#endif
#endif
