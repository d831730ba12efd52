#include "runner/json.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ir/shape.h"

static const char hex_digits[] = "0123456789abcdef";

static _Noreturn void out_of_memory(void) { fail(FERRULE_OUT_OF_MEMORY, "out of host memory"); }
static void release(void *value) { json_decref(value); }

json_t *json_own(Arena *arena, json_t *value) {
  if (!value) out_of_memory();
  arena_defer(arena, release, value);
  return value;
}

json_t *json_put(json_t *object, const char *key, json_t *value) {
  if (json_object_set_new_nocheck(object, key, value)) out_of_memory();
  return value;
}

json_t *json_add(json_t *array, json_t *value) {
  if (json_array_append_new(array, value)) out_of_memory();
  return value;
}

json_t *json_text(const char *text) {
  if (!text) return json_null();
  json_t *value = json_string(text);
  char *plain = value ? NULL : strdup(text);
  if (!plain) return value;
  for (char *c = plain; *c; ++c)
    if ((unsigned char)*c >= 0x80) *c = '?';
  value = json_string(plain);
  free(plain);
  return value;
}

json_t *json_finite(double number) { return isfinite(number) ? json_real(number) : json_null(); }

json_t *json_extents(int rank, const int64_t *dims) {
  json_t *array = json_array();
  for (int axis = 0; axis < rank; ++axis)
    if (json_array_append_new(array, json_integer(dims[axis]))) {
      json_decref(array);
      return NULL;
    }
  return array;
}

json_t *json_hex(const void *bytes, size_t size) {
  char *text = malloc(2 * size + 1);
  if (!text) return NULL;
  for (size_t i = 0; i < size; ++i) {
    text[2 * i] = hex_digits[((const uint8_t *)bytes)[i] >> 4];
    text[2 * i + 1] = hex_digits[((const uint8_t *)bytes)[i] & 15];
  }
  text[2 * size] = 0;
  json_t *value = json_string(text);
  free(text);
  return value;
}

// The caller of the library may have given jansson another allocator, so its own buffers are never handed on.
static char *dump(const json_t *value, size_t flags) {
  const size_t size = json_dumpb(value, NULL, 0, flags);
  char *text = heap_alloc(size + 1);
  if (!size || json_dumpb(value, text, size, flags) != size) {
    free(text);
    out_of_memory();
  }
  text[size] = 0;
  return text;
}

char *json_export(const json_t *value) { return dump(value, JSON_COMPACT | JSON_REAL_PRECISION(10)); }

Bytes json_encode(Arena *arena, const json_t *value) {
  char *text = dump(value, JSON_COMPACT);
  arena_defer(arena, free, text);
  return (Bytes){(const uint8_t *)text, strlen(text)};
}

static _Noreturn void damaged(const char *key) {
  fail(FERRULE_INVALID_ENGINE, "the engine is damaged: its description has no valid '%s'", key);
}

// When memory runs out, jansson's parser may report a syntax error or drop a character. So two readings must agree.
json_t *json_decode(Arena *arena, Bytes text) {
  errno = 0;
  json_t *value = json_loadb((const char *)text.data, text.size, 0, NULL);
  json_t *again = json_loadb((const char *)text.data, text.size, 0, NULL);
  const bool is_malformed = !value && !again && errno != ENOMEM, agree = json_equal(value, again);
  json_decref(again);
  if (is_malformed) fail(FERRULE_INVALID_ENGINE, "the engine is damaged: its description is not JSON");
  json_own(arena, value);
  if (!agree) out_of_memory();
  return value;
}

json_t *json_field(const json_t *object, const char *key, json_type type) {
  json_t *value = json_object_get(object, key);
  if (!value || json_typeof(value) != type) damaged(key);
  return value;
}

const char *json_text_field(const json_t *object, const char *key) {
  return json_string_value(json_field(object, key, JSON_STRING));
}

double json_number_field(const json_t *object, const char *key) {
  const json_t *value = json_object_get(object, key);
  if (!json_is_number(value)) damaged(key);
  return json_number_value(value);
}

int json_extents_field(const json_t *object, const char *key, int64_t *dims) {
  const json_t *array = json_field(object, key, JSON_ARRAY);
  const size_t rank = json_array_size(array);
  if (rank > MAX_RANK) damaged(key);
  for (size_t axis = 0; axis < rank; ++axis) {
    const json_t *extent = json_array_get(array, axis);
    if (!json_is_integer(extent) || json_integer_value(extent) < 0) damaged(key);
    dims[axis] = json_integer_value(extent);
  }
  return (int)rank;
}

void *json_hex_field(Arena *arena, const json_t *object, const char *key, size_t size) {
  const char *text = json_text_field(object, key);
  const size_t length = strlen(text);
  if (length % 2 || length / 2 != size || strspn(text, hex_digits) != length) damaged(key);
  uint8_t *bytes = arena_alloc(arena, size, 1);
  for (size_t i = 0; i < length; ++i)
    bytes[i / 2] = (uint8_t)(bytes[i / 2] << 4 | (text[i] <= '9' ? text[i] - '0' : text[i] - 'a' + 10));
  return bytes;
}
