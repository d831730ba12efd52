#include "cli/problem.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

typedef struct Landing {
  jmp_buf jump;
  Problem *problem;
  struct Landing *outer;
} Landing;

static _Thread_local Landing *innermost;

bool survive(void (*work)(void *), void *argument, Problem *problem) {
  Landing landing = {.problem = problem, .outer = innermost};
  innermost = &landing;
  if (setjmp(landing.jump)) {
    innermost = landing.outer;
    return false;
  }
  work(argument);
  innermost = landing.outer;
  return true;
}

static void record(ferrule_status status, bool bad_usage, const char *format, va_list arguments) {
  Problem *problem = innermost->problem;
  problem->status = status;
  problem->bad_usage = bad_usage;
  vsnprintf(problem->message, sizeof problem->message, format, arguments);
}

void refuse(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record(FERRULE_INVALID_ARGUMENT, false, format, arguments);
  va_end(arguments);
  longjmp(innermost->jump, 1);
}

void refuse_as(ferrule_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record(status, false, format, arguments);
  va_end(arguments);
  longjmp(innermost->jump, 1);
}

void refuse_usage(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record(FERRULE_INVALID_ARGUMENT, true, format, arguments);
  va_end(arguments);
  longjmp(innermost->jump, 1);
}

void check(ferrule_status status) {
  if (status != FERRULE_OK) refuse_as(status, "%s", ferrule_last_error());
}

void check_file(ferrule_status status, const char *path) {
  if (status != FERRULE_OK && !strstr(ferrule_last_error(), path))
    refuse_as(status, "%s: %s", path, ferrule_last_error());
  check(status);
}
