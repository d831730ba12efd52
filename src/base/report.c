#include "base/report.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "base/interrupt.h"

void report_log(Reporter *reporter, ferrule_log_level level, const char *format, ...) {
  if (!reporter || !reporter->log) return;
  char message[4096];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  message_escape(message, sizeof message, false);
  pthread_mutex_lock(&reporter->lock);
  reporter->log(reporter->log_user, level, message);
  pthread_mutex_unlock(&reporter->lock);
}

void report_progress(Reporter *reporter, const char *phase, int64_t done, int64_t total) {
  interrupt_poll();
  if (!reporter || !reporter->progress) return;
  pthread_mutex_lock(&reporter->lock);
  const int stop = reporter->progress(reporter->progress_user, phase, done, total);
  pthread_mutex_unlock(&reporter->lock);
  if (stop) fail(FERRULE_CANCELLED, "cancelled by the caller");
}

double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
