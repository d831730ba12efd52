// jansson, with its failures turned into fail(). Attach a value to its parent as soon as it is made, so that a failure
// frees it with the root.
#pragma once

#include <jansson.h>

#include "base/file.h"

// Each takes the result of a jansson constructor, which may be NULL, and returns it once it has an owner.
json_t *json_own(Arena *arena, json_t *value);
json_t *json_put(json_t *object, const char *key, json_t *value);
json_t *json_add(json_t *array, json_t *value);

// Constructors, which return NULL only when memory runs out.
json_t *json_text(const char *text); // null for NULL; bytes that are not UTF-8 become '?'
json_t *json_finite(double number);  // null if it is not finite
// Likewise, to three digits, so that the last bits of a host's arithmetic seldom reach the engine file.
json_t *json_rounded(double number);
json_t *json_extents(int rank, const int64_t *dims);
json_t *json_hex(const void *bytes, size_t size);

// For free().
char *json_export(const json_t *value);
// In the arena, without spaces.
Bytes json_encode(Arena *arena, const json_t *value);

// These read an engine's own JSON, and fail with FERRULE_INVALID_ENGINE if it is not as expected.
json_t *json_decode(Arena *arena, Bytes text);
json_t *json_field(const json_t *object, const char *key, json_type type);
const char *json_text_field(const json_t *object, const char *key);
double json_number_field(const json_t *object, const char *key);
int json_extents_field(const json_t *object, const char *key, int64_t *dims); // at most MAX_RANK; returns the rank
void *json_hex_field(Arena *arena, const json_t *object, const char *key, size_t size);
