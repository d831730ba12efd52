// Replacing a model's weights by name. New data has the size of the old, so it is written over it in a bundle.
#include <inttypes.h>

#include "onnx/format/model.h"
#include "onnx/format/wire.h"

// The fields of a TensorProto whose packed elements are laid out as raw data is.
enum { FIELD_FLOATS = 4, FIELD_DOUBLES = 10 };

typedef struct Weight {
  const char *name;
  const OnnxTensor *tensor;
} Weight;

typedef Vec(Weight) Weights;

static void list_weights(Arena *arena, const OnnxGraph *graph, Weights *weights) {
  for (int i = 0; i < graph->initializer_count; ++i)
    vec_push(arena, weights, (Weight){graph->initializers[i].name, &graph->initializers[i]});
  for (int i = 0; i < graph->node_count; ++i) {
    const OnnxNode *node = &graph->nodes[i];
    const bool is_constant = !*node->domain && !strcmp(node->op_type, "Constant") && node->output_count == 1;
    for (int a = 0; a < node->attribute_count; ++a) {
      if (node->attributes[a].graph) list_weights(arena, node->attributes[a].graph, weights);
      if (is_constant && node->attributes[a].tensor)
        vec_push(arena, weights, (Weight){node->outputs[0], node->attributes[a].tensor});
    }
  }
}

static const char *spell(Arena *arena, int64_t type, int rank, const int64_t *dims) {
  Text text = {.arena = arena};
  text_printf(&text, "%s [", dtype_is_valid(type) ? dtype_name((DType)type) : "an unsupported type");
  for (int axis = 0; axis < rank; ++axis) text_printf(&text, "%s%" PRId64, axis ? ", " : "", dims[axis]);
  text_printf(&text, "]");
  return text_string(&text);
}

// Where the elements lie, if they lie as a HostTensor's do.
static Bytes plain_data(const OnnxTensor *tensor) {
  if (tensor->stored.data || tensor->values) return tensor->stored;
  for_each_field (field, tensor->message) {
    if ((field.number == FIELD_FLOATS || field.number == FIELD_DOUBLES) && field.type == WIRE_BYTES) return field.bytes;
  }
  return (Bytes){0};
}

static void overwrite(Arena *arena, const OnnxTensor *old, const NamedTensor *given) {
  const HostTensor *tensor = &given->tensor;
  if (old->type != tensor->type || old->rank != tensor->rank ||
      memcmp(old->dims, tensor->dims, (size_t)old->rank * sizeof old->dims[0]) != 0)
    fail(FERRULE_INVALID_ARGUMENT, "weight '%s' must be %s, not %s", given->name,
         spell(arena, old->type, old->rank, old->dims), spell(arena, tensor->type, tensor->rank, tensor->dims));
  const Bytes place = plain_data(old);
  const bool packed = tensor->type == DTYPE_U4 || tensor->type == DTYPE_I4 || tensor->type == DTYPE_F4_E2M1;
  if (packed || place.size != host_tensor_bytes(tensor))
    fail(FERRULE_UNSUPPORTED,
         "weight '%s' is stored sparse, packed or as a list of integers: refit from a model that has the new value",
         given->name);
  if (place.size) memcpy((void *)place.data, tensor->data, place.size);
}

// Tied weights may be one stretch of an external file.
static void require_unshared(const Weights *weights, const Weight *replaced, TensorSet given) {
  const Bytes a = replaced->tensor->stored;
  vec_each (other, weights) {
    const Bytes b = other->tensor->stored;
    if (other == replaced || !a.data || !b.data || a.data >= b.data + b.size || b.data >= a.data + a.size) continue;
    bool agrees = false;
    for (int i = 0; i < given.count; ++i)
      agrees |= !strcmp(given.items[i].name, other->name) && !memcmp(given.items[i].tensor.data, b.data, b.size);
    if (!agrees)
      fail(FERRULE_INVALID_ARGUMENT, "weights '%s' and '%s' share their data, so both must be given the same new value",
           replaced->name, other->name);
  }
}

TensorSet onnx_weights(Arena *arena, const OnnxModel *model) {
  Weights weights = {0};
  list_weights(arena, &model->graph, &weights);
  TensorSet set = {arena_new(arena, NamedTensor, weights.count), 0};
  vec_each (weight, &weights) {
    if (!dtype_is_valid(weight->tensor->type) || !strncmp(weight->name, OWN_CONSTANT, strlen(OWN_CONSTANT))) continue;
    NamedTensor *item = &set.items[set.count++];
    *item = (NamedTensor){weight->name, {.type = (DType)weight->tensor->type, .rank = weight->tensor->rank}};
    memcpy(item->tensor.dims, weight->tensor->dims, sizeof item->tensor.dims);
  }
  return set;
}

bool onnx_weight(Arena *arena, const OnnxModel *model, const char *name, HostTensor *tensor) {
  Arena *scratch = arena_open();
  Weights weights = {0};
  list_weights(scratch, &model->graph, &weights);
  const OnnxTensor *found = NULL;
  vec_each (weight, &weights) {
    if (!strcmp(weight->name, name)) found = weight->tensor;
  }
  arena_close(scratch);
  if (found) *tensor = tensor_decode(arena, found);
  return found;
}

Bytes onnx_bundle_with_weights(Arena *arena, const OnnxModel *model, TensorSet given) {
  const Bytes bundle = onnx_bundle(arena, model);
  Arena *scratch = arena_open();
  Weights weights = {0};
  list_weights(scratch, &onnx_unbundle(scratch, bundle, model->name)->graph, &weights);
  Vec(const Weight *) changed = {0};
  for (int i = 0; i < given.count; ++i) {
    const int before = changed.count;
    vec_each (weight, &weights) {
      if (strcmp(weight->name, given.items[i].name) != 0) continue;
      overwrite(scratch, weight->tensor, &given.items[i]);
      vec_push(scratch, &changed, weight);
    }
    if (changed.count == before)
      fail(FERRULE_INVALID_ARGUMENT, "the model has no initializer or Constant named '%s'", given.items[i].name);
  }
  vec_each (weight, &changed) require_unshared(&weights, *weight, given);
  arena_close(scratch);
  return bundle;
}
