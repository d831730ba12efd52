// jansson, with refusals for its failures and arenas for its references.
#pragma once

#include <jansson.h>

#include "cli/refusal.h"

// Takes over a new reference. Refuses NULL, which is what a failed constructor returns.
json_t *json_owned(Arena *arena, json_t *value);

// Parses and frees text that the library handed over.
json_t *json_from_library(Arena *arena, char *text);
json_t *json_from_file(Arena *arena, const char *path);

// These two take over the reference to `value`, and return it.
json_t *json_put(json_t *object, const char *key, json_t *value);
json_t *json_push(json_t *array, json_t *value);

// New references. Bytes that are not UTF-8 become question marks, and a number that is not finite becomes null.
json_t *json_text(const char *text);
json_t *json_finite(double number);
json_t *json_shape(int rank, const int64_t *dims);

// "" and 0 where the member is missing or null.
const char *text_of(const json_t *object, const char *key);
double number_of(const json_t *object, const char *key);

// The strings and numbers of an array, joined.
const char *json_joined(Arena *arena, const json_t *array, const char *separator);
const char *json_shape_text(Arena *arena, const json_t *shape);

void json_print(const json_t *value);
void json_save(Arena *arena, const char *path, const json_t *value);

#define for_each_json(item, array)                                                                                     \
  for (size_t item##_index = 0, item##_once = 1; item##_once; item##_once = 0)                                         \
    for (json_t * (item); ((item) = json_array_get(array, item##_index)); item##_index++)
