// A scheme in an engine's recipe. Scales are written as the bytes of their float32 values, so that they come back
// exact.
#include <math.h>

#include "quant/scheme.h"

static void put_floats(json_t *object, const char *key, const float *numbers, int64_t count) {
  if (numbers) json_put(object, key, json_hex(numbers, (size_t)count * sizeof(float)));
}

void scheme_write(json_t *list, const Scheme *scheme) {
  vec_each (tensor, &scheme->tensors) {
    json_t *object = json_add(list, json_object());
    json_put(object, "type", json_integer(tensor->type));
    put_floats(object, "scale", &tensor->scale, 1);
    json_put(object, "channels", json_integer(tensor->channels));
    put_floats(object, "spread", tensor->spread, tensor->channels);
    put_floats(object, "means", tensor->means, tensor->channels);
    put_floats(object, "ungated_scales", tensor->ungated_scales, tensor->channels);
    if (tensor->ungated_scales) json_put(object, "ungated_type", json_integer(tensor->ungated_type));
    if (tensor->stored_zeros)
      json_put(object, "stored_zeros", json_hex(tensor->stored_zeros, (size_t)tensor->channels));
    json_put(object, "residual", json_boolean(tensor->residual));
    json_t *layers = json_put(object, "layers", json_array());
    vec_each (layer, &tensor->layers) {
      json_t *entry = json_add(layers, json_object());
      json_put(entry, "key", json_text(layer->key));
      json_put(entry, "columns", json_integer(layer->columns));
      put_floats(entry, "scales", layer->scales, layer->columns);
    }
  }
}

static _Noreturn void damaged(void) { fail(FERRULE_INVALID_ENGINE, "the engine is damaged: its scales are not valid"); }

static int64_t count_field(const json_t *object, const char *key) {
  const double number = json_number_field(object, key);
  if (!(number >= 1 && number <= 1 << 24)) damaged();
  return (int64_t)number;
}

static float *floats_field(Arena *arena, const json_t *object, const char *key, int64_t count, float above) {
  float *numbers = json_hex_field(arena, object, key, (size_t)count * sizeof(float));
  for (int64_t i = 0; i < count; ++i)
    if (!(numbers[i] > above) || !isfinite(numbers[i])) damaged();
  return numbers;
}

static SchemeTensor read_tensor(Arena *arena, const json_t *object) {
  SchemeTensor tensor = {.type = (DType)count_field(object, "type"),
                         .scale = *floats_field(arena, object, "scale", 1, 0),
                         .channels = count_field(object, "channels"),
                         .residual = json_is_true(json_object_get(object, "residual"))};
  if (tensor.type != DTYPE_I8 && tensor.type != DTYPE_U8 && tensor.type != DTYPE_F8_E4M3FN) damaged();
  if (json_object_get(object, "spread")) tensor.spread = floats_field(arena, object, "spread", tensor.channels, 0);
  if (json_object_get(object, "means")) tensor.means = floats_field(arena, object, "means", tensor.channels, -INFINITY);
  if (json_object_get(object, "ungated_scales")) {
    tensor.ungated_scales = floats_field(arena, object, "ungated_scales", tensor.channels, 0);
    tensor.ungated_type = (DType)count_field(object, "ungated_type");
    if (tensor.ungated_type != DTYPE_I8 && tensor.ungated_type != DTYPE_U8 && tensor.ungated_type != DTYPE_F8_E4M3FN)
      damaged();
    if (json_object_get(object, "stored_zeros"))
      tensor.stored_zeros = json_hex_field(arena, object, "stored_zeros", (size_t)tensor.channels);
  }
  const json_t *layers = json_field(object, "layers", JSON_ARRAY);
  for (size_t i = 0; i < json_array_size(layers); ++i) {
    const json_t *entry = json_array_get(layers, i);
    const int64_t columns = count_field(entry, "columns");
    float *scales = tensor.stored_zeros ? NULL : floats_field(arena, entry, "scales", columns, 0);
    vec_push(arena, &tensor.layers, (SchemeLayer){json_text_field(entry, "key"), columns, scales});
  }
  return tensor;
}

Scheme *scheme_read(Arena *arena, const json_t *list) {
  Scheme *scheme = arena_new(arena, Scheme, 1);
  for (size_t i = 0; i < json_array_size(list); ++i)
    vec_push(arena, &scheme->tensors, read_tensor(arena, json_array_get(list, i)));
  return scheme;
}
