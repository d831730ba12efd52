#include "cli/json.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/files/files.h"

enum { STYLE = JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9) };

static _Noreturn void out_of_memory(void) { fail(FERRULE_OUT_OF_MEMORY, "out of host memory"); }
static void release(void *value) { json_decref(value); }

json_t *json_owned(Arena *arena, json_t *value) {
  if (!value) out_of_memory();
  arena_defer(arena, release, value);
  return value;
}

json_t *json_from_library(Arena *arena, char *text) {
  json_t *value = json_loads(text, 0, NULL);
  ferrule_free(text);
  return json_owned(arena, value);
}

json_t *json_from_file(Arena *arena, const char *path) {
  json_error_t error;
  json_t *value = json_loads(file_text(arena, path), 0, &error);
  if (!value) refuse("%s is not valid JSON: line %d: %s", path, error.line, error.text);
  return json_owned(arena, value);
}

json_t *json_put(json_t *object, const char *key, json_t *value) {
  if (json_object_set_new(object, key, value)) out_of_memory();
  return value;
}

json_t *json_push(json_t *array, json_t *value) {
  if (json_array_append_new(array, value)) out_of_memory();
  return value;
}

json_t *json_text(const char *text) {
  json_t *value = json_string(text);
  char *plain = value ? NULL : strdup(text);
  if (!plain) return value;
  for (char *at = plain; *at; at++)
    if (*at & 0x80) *at = '?';
  value = json_string(plain);
  free(plain);
  return value;
}

json_t *json_finite(double number) { return isfinite(number) ? json_real(number) : json_null(); }

json_t *json_shape(int rank, const int64_t *dims) {
  json_t *shape = json_array();
  for (int axis = 0; axis < rank; axis++)
    if (json_array_append_new(shape, json_integer(dims[axis]))) {
      json_decref(shape);
      return NULL;
    }
  return shape;
}

const char *text_of(const json_t *object, const char *key) {
  const char *text = json_string_value(json_object_get(object, key));
  return text ? text : "";
}

double number_of(const json_t *object, const char *key) { return json_number_value(json_object_get(object, key)); }

const char *json_joined(Arena *arena, const json_t *array, const char *separator) {
  char *text = NULL;
  size_t size;
  FILE *stream = open_memstream(&text, &size);
  if (!stream) out_of_memory();
  for_each_json (item, array) {
    if (item_index) fputs(separator, stream);
    if (json_is_string(item))
      fputs(json_string_value(item), stream);
    else
      fprintf(stream, "%.15g", json_number_value(item));
  }
  bool failed = ferror(stream);
  failed |= fclose(stream) != 0;
  arena_defer(arena, free, text);
  if (failed || !text) out_of_memory();
  return text;
}

const char *json_shape_text(Arena *arena, const json_t *shape) {
  bool named = false;
  for_each_json (extent, shape) named |= json_is_string(extent);
  return json_array_size(shape) ? json_joined(arena, shape, named ? " x " : "x") : "scalar";
}

void json_print(const json_t *value) {
  if (json_dumpf(value, stdout, STYLE) && !ferror(stdout)) out_of_memory();
  putchar('\n');
}

void json_save(Arena *arena, const char *path, const json_t *value) {
  char *text = json_dumps(value, STYLE | JSON_INDENT(1));
  if (!text) out_of_memory();
  arena_defer(arena, free, text);
  Bytes parts[] = {{(const uint8_t *)text, strlen(text)}, {(const uint8_t *)"\n", 1}};
  file_write(path, parts, COUNT_OF(parts));
}
