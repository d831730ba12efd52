// Failure. fail() unwinds to the innermost attempt() on its thread, running the cleanups registered in between.
// Every public function is one attempt(), so no failure crosses a caller's frames.
#pragma once

#include <stdbool.h>

#include "ferrule.h"

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

typedef struct Error {
  ferrule_status status;
  char message[4096];
} Error;

// The message is prefixed with the notes that are open within the attempt, outermost first, and passes message_escape.
_Noreturn void fail(ferrule_status status, const char *format, ...) PRINTF_LIKE(2);

// Names come from strangers' models, so control characters in a message are written as \x0a and the like. If
// `keep_list`, a line break before two spaces stays, as the items of a list have it. `room` is the buffer's size.
void message_escape(char *message, size_t room, bool keep_list);

// Returns true if `body` returned, and false with `*error` filled in if it failed.
bool attempt(void (*body)(void *argument), void *argument, Error *error);

// States an invariant of Ferrule's own code. Bad input is reported with fail() instead.
#define ensure(condition)                                                                                              \
  ((condition) ? (void)0 : fail(FERRULE_INTERNAL_ERROR, "internal error in %s: %s does not hold", __func__, #condition))

// Something to undo if the work fails. The record must stay in place until it is popped.
typedef struct Cleanup {
  struct Cleanup *outer;
  void (*undo)(void *argument); // must not fail; NULL for a note
  void *argument;
} Cleanup;

void cleanup_push(Cleanup *cleanup, void (*undo)(void *), void *argument);
void cleanup_pop(Cleanup *cleanup); // forgets it
void cleanup_run(Cleanup *cleanup); // forgets it, and undoes now

// Says what is being worked on, such as "node 'conv1' (Conv)", until cleanup_pop(note). `text` is not copied.
void note_push(Cleanup *note, const char *text);
