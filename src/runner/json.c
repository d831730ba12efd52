#include "runner/json.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ir/sizes/shape.h"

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

json_t *json_text(const char *text) { return text ? json_string_nocheck(text) : json_null(); }

json_t *json_finite(double number) { return isfinite(number) ? json_real(number) : json_null(); }

json_t *json_rounded(double number) {
  if (!isfinite(number) || number == 0) return json_finite(number);
  const double scale = pow(10, 2 - floor(log10(fabs(number))));
  return json_finite(round(number * scale) / scale);
}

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

// ---- Names that are not UTF-8 ----
// JSON cannot hold them. An engine's file has each as this noncharacter and then its bytes in hex, and a report has
// question marks.
static const char hex_mark[] = "\xef\xb7\x90";

typedef const char *Spelling(Arena *arena, const char *text);

static bool is_utf8(const char *text) {
  json_t *value = json_string(text);
  json_decref(value);
  return value;
}

static const char *spell_for_report(Arena *arena, const char *text) {
  if (is_utf8(text)) return text;
  char *plain = arena_string(arena, text);
  for (char *c = plain; *c; ++c)
    if ((unsigned char)*c >= 0x80) *c = '?';
  return plain;
}

static const char *spell_for_file(Arena *arena, const char *text) {
  if (is_utf8(text)) return text;
  return arena_printf(arena, "%s%s", hex_mark, json_string_value(json_own(arena, json_hex(text, strlen(text)))));
}

static uint8_t *decode_hex(Arena *arena, const char *text) {
  uint8_t *bytes = arena_alloc(arena, strlen(text) / 2 + 2, 1);
  for (size_t i = 0; text[i]; ++i)
    bytes[i / 2] = (uint8_t)(bytes[i / 2] << 4 | (text[i] <= '9' ? text[i] - '0' : text[i] - 'a' + 10));
  return bytes;
}

static const char *spell_as_it_was(Arena *arena, const char *text) {
  return strncmp(text, hex_mark, strlen(hex_mark)) ? text : (const char *)decode_hex(arena, text + strlen(hex_mark));
}

// A copy, which the arena owns, with every string and key respelled.
static json_t *respell(Arena *arena, const json_t *value, Spelling *spelling) {
  if (json_is_string(value)) return json_own(arena, json_text(spelling(arena, json_string_value(value))));
  if (!json_is_object(value) && !json_is_array(value)) return json_own(arena, json_deep_copy(value));
  json_t *copy = json_own(arena, json_is_object(value) ? json_object() : json_array());
  const char *key;
  json_t *item;
  json_object_foreach((json_t *)value, key, item) {
    const char *name = spelling(arena, key);
    json_put(copy, name, json_incref(respell(arena, item, spelling)));
  }
  for (size_t i = 0; i < json_array_size(value); ++i)
    json_add(copy, json_incref(respell(arena, json_array_get(value, i), spelling)));
  return copy;
}

// ---- Text ----

// The caller of the library may have given jansson another allocator, so its own buffers are never handed on.
static char *dump(const json_t *value, size_t flags, Spelling *spelling) {
  Arena *scratch = arena_open();
  size_t size = json_dumpb(value, NULL, 0, flags);
  if (!size) {
    value = respell(scratch, value, spelling);
    size = json_dumpb(value, NULL, 0, flags);
  }
  char *text = heap_alloc(size + 1);
  if (!size || json_dumpb(value, text, size, flags) != size) {
    free(text);
    out_of_memory();
  }
  text[size] = 0;
  arena_close(scratch);
  return text;
}

char *json_export(const json_t *value) { return dump(value, JSON_COMPACT | JSON_REAL_PRECISION(10), spell_for_report); }

Bytes json_encode(Arena *arena, const json_t *value) {
  char *text = dump(value, JSON_COMPACT, spell_for_file);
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
  return memmem(text.data, text.size, hex_mark, strlen(hex_mark)) ? respell(arena, value, spell_as_it_was) : value;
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
  return decode_hex(arena, text);
}
