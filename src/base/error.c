#include "base/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

typedef struct Attempt {
  sigjmp_buf landing;
  Cleanup *cleanups;
  Error *error;
} Attempt;

static _Thread_local Attempt *innermost;

bool attempt(void (*body)(void *), void *argument, Error *error) {
  Attempt *const outer = innermost;
  Attempt frame = {.error = error};
  if (sigsetjmp(frame.landing, 0)) {
    innermost = outer;
    return false;
  }
  innermost = &frame;
  body(argument);
  innermost = outer;
  return true;
}

void message_escape(char *message, size_t room, bool keep_list) {
  for (char *at = message; *at; ++at) {
    const unsigned char byte = (unsigned char)*at;
    if ((byte >= ' ' && byte != 0x7f) || (keep_list && !strncmp(at, "\n  ", 3))) continue;
    char code[sizeof "\\x00"];
    const size_t left = room - (size_t)(at - message), length = (size_t)snprintf(code, sizeof code, "\\x%02x", byte);
    if (left <= length) {
      *at = 0;
      return;
    }
    const size_t kept = strnlen(at + 1, left - length - 1);
    memmove(at + length, at + 1, kept);
    at[length + kept] = 0;
    memcpy(at, code, length);
  }
}

static void prepend_note(Error *error, const char *text) {
  char note[300];
  snprintf(note, sizeof note, "%s", text);
  message_escape(note, sizeof note, false);
  const size_t length = strlen(note), room = sizeof error->message - 1 - (length + 2);
  const size_t kept = strnlen(error->message, room);
  memmove(error->message + length + 2, error->message, kept);
  memcpy(error->message, note, length);
  memcpy(error->message + length, ": ", 2);
  error->message[length + 2 + kept] = 0;
}

void fail(ferrule_status status, const char *format, ...) {
  Attempt *frame = innermost;
  Error error = {.status = status}; // an argument may point into frame->error
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error.message, sizeof error.message, format, arguments);
  va_end(arguments);
  message_escape(error.message, sizeof error.message, true);

  // Notes first: their text may live in memory that a cleanup frees.
  for (const Cleanup *c = frame->cleanups; c; c = c->outer)
    if (!c->undo) prepend_note(&error, c->argument);
  while (frame->cleanups) {
    if (frame->cleanups->undo)
      cleanup_run(frame->cleanups);
    else
      cleanup_pop(frame->cleanups);
  }
  *frame->error = error;
  siglongjmp(frame->landing, 1);
}

void cleanup_push(Cleanup *cleanup, void (*undo)(void *), void *argument) {
  *cleanup = (Cleanup){innermost->cleanups, undo, argument};
  innermost->cleanups = cleanup;
}

void cleanup_pop(Cleanup *cleanup) {
  Cleanup **link = &innermost->cleanups;
  while (*link && *link != cleanup) link = &(*link)->outer;
  if (*link) *link = cleanup->outer;
}

void cleanup_run(Cleanup *cleanup) {
  cleanup_pop(cleanup);
  cleanup->undo(cleanup->argument);
}

void note_push(Cleanup *note, const char *text) { cleanup_push(note, NULL, (void *)text); }
