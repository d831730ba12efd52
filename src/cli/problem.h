// Refusals. refuse() unwinds to the thread's innermost survive(); what was acquired meanwhile belongs to a pool.
#pragma once

#include <stdbool.h>

#include "ferrule.h"

#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))

typedef struct Problem {
  ferrule_status status;
  bool bad_usage; // the command line is at fault, not a file
  char message[16384];
} Problem;

_Noreturn void refuse(const char *format, ...) PRINTF_LIKE(1);
_Noreturn void refuse_as(ferrule_status status, const char *format, ...) PRINTF_LIKE(2);
_Noreturn void refuse_usage(const char *format, ...) PRINTF_LIKE(1);

// Refuses with the library's message unless `status` is FERRULE_OK. check_file puts `path` before the message.
void check(ferrule_status status);
void check_file(ferrule_status status, const char *path);

// Calls `work`. Returns false, with `*problem` filled in, if it refused.
bool survive(void (*work)(void *), void *argument, Problem *problem);
