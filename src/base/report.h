// The way from the library to the caller's log and progress callbacks. A NULL reporter reports nothing.
#pragma once

#include <pthread.h>

#include "base/error.h"

// All zeros is a valid reporter. Any thread may use it.
typedef struct Reporter {
  ferrule_log_fn log;
  ferrule_progress_fn progress;
  void *log_user, *progress_user;
  pthread_mutex_t lock;
} Reporter;

void report_log(Reporter *reporter, ferrule_log_level level, const char *format, ...) PRINTF_LIKE(3);

// Fails with FERRULE_CANCELLED if the caller asks to stop, through the reporter or through interrupt_poll.
void report_progress(Reporter *reporter, const char *phase, int64_t done, int64_t total);

// A monotonic clock.
double seconds_now(void);
