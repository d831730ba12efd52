// A growing string in an arena. Start one with `Text text = {.arena = arena};`.
#pragma once

#include <stdarg.h>

#include "base/arena.h"

typedef struct Text {
  Arena *arena;
  char *chars;
  size_t length, capacity;
} Text;

void text_append(Text *text, const void *bytes, size_t size);
void text_printf(Text *text, const char *format, ...) PRINTF_LIKE(2);
void text_vprintf(Text *text, const char *format, va_list arguments);

static inline const char *text_string(const Text *text) { return text->chars ? text->chars : ""; }
