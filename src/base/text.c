#include "base/text.h"

#include <stdio.h>
#include <string.h>

static void reserve(Text *text, size_t more) {
  const size_t needed = text->length + more + 1;
  if (text->chars && needed <= text->capacity) return;
  const size_t capacity = needed > 2 * text->capacity ? needed : 2 * text->capacity;
  char *chars = arena_alloc(text->arena, capacity, 1);
  if (text->chars) memcpy(chars, text->chars, text->length);
  text->chars = chars;
  text->capacity = capacity;
}

void text_append(Text *text, const void *bytes, size_t size) {
  reserve(text, size);
  if (size) memcpy(text->chars + text->length, bytes, size);
  text->length += size;
  text->chars[text->length] = 0;
}

void text_vprintf(Text *text, const char *format, va_list arguments) {
  va_list copy;
  va_copy(copy, arguments);
  const int length = vsnprintf(NULL, 0, format, copy);
  va_end(copy);
  ensure(length >= 0);
  reserve(text, (size_t)length);
  vsnprintf(text->chars + text->length, (size_t)length + 1, format, arguments);
  text->length += (size_t)length;
}

void text_printf(Text *text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  text_vprintf(text, format, arguments);
  va_end(arguments);
}
