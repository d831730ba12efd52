#include "cli/terminal.h"

#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static ferrule_log_level shown_level = FERRULE_LOG_INFO;
static bool stamped, stdout_yielded;
static bool progress_visible; // guarded by stderr's lock
static double work_start, next_progress;
static volatile sig_atomic_t interruption;

void terminal_set_level(ferrule_log_level level) { shown_level = level; }
void terminal_set_stamps(bool stamps) { stamped = stamps; }
int terminal_interruption(void) { return interruption; }

bool terminal_yield_stdout(void) {
  const bool was_free = !stdout_yielded;
  stdout_yielded = true;
  return was_free;
}

// The bytes of the character at `text`, or 0 if it is a control, reorders its line or is not UTF-8.
static int printable_length(const unsigned char *text) {
  if (text[0] < 0x80) return text[0] >= ' ' && text[0] != 0x7f;
  if (text[0] < 0xc2 || text[0] > 0xf4) return 0;
  int length = text[0] < 0xe0 ? 2 : text[0] < 0xf0 ? 3 : 4;
  uint32_t code = text[0] & (0x7fU >> length);
  for (int i = 1; i < length; i++) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3fU);
  }
  static const uint32_t least[] = {0xa0, 0x800, 0x10000};
  bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  bool invalid = code < least[length - 2] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000);
  return reorders || invalid ? 0 : length;
}

static void write_escaped(FILE *stream, const char *text, size_t size) {
  for (const unsigned char *at = (const unsigned char *)text, *end = at + size; at < end;) {
    int length = printable_length(at);
    if (length)
      fwrite(at, 1, (size_t)length, stream);
    else
      fprintf(stream, "\\x%02x", *at);
    at += length ? length : 1;
  }
}

static void erase_progress(void) {
  flockfile(stderr);
  if (progress_visible) fputs("\r\033[K", stderr);
  progress_visible = false;
  funlockfile(stderr);
}

static void write_part(FILE *stream, char severity, const char *text, size_t size) {
  erase_progress();
  flockfile(stream);
  if (stamped) {
    char stamp[32];
    struct tm local;
    strftime(stamp, sizeof stamp, "%m/%d/%Y-%H:%M:%S", localtime_r(&(time_t){time(NULL)}, &local));
    fprintf(stream, "[%s] [%c] ", stamp, severity);
  } else if (severity == 'W' || severity == 'E') {
    fputs(severity == 'W' ? "warning: " : "error: ", stream);
  }
  write_escaped(stream, text, size);
  fputc('\n', stream);
  fflush(stream);
  funlockfile(stream);
}

static void write_line(FILE *stream, char severity, const char *text) {
  write_part(stream, severity, text, strlen(text));
}

static void write_formatted(FILE *stream, char severity, const char *format, va_list arguments) {
  char *text;
  if (vasprintf(&text, format, arguments) < 0) fail(FERRULE_OUT_OF_MEMORY, "out of host memory");
  write_line(stream, severity, text);
  free(text);
}

void print_line(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  write_formatted(stdout_yielded ? stderr : stdout, 'I', format, arguments);
  va_end(arguments);
}

void note(const char *format, ...) {
  if (shown_level < FERRULE_LOG_INFO) return;
  va_list arguments;
  va_start(arguments, format);
  write_formatted(stderr, 'I', format, arguments);
  va_end(arguments);
}

void warn(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  write_formatted(stderr, 'W', format, arguments);
  va_end(arguments);
}

void print_error(const char *message) {
  for (const char *end; (end = strstr(message, "\n  ")); message = end + 1)
    write_part(stderr, 'E', message, (size_t)(end - message));
  write_line(stderr, 'E', message);
}

void terminal_log(void *user, ferrule_log_level level, const char *message) {
  (void)user;
  if (level <= shown_level) write_line(stderr, " WIV"[level], message);
}

int terminal_progress(void *user, const char *phase, int64_t done, int64_t total) {
  (void)user;
  double now = seconds_now();
  if (interruption || shown_level < FERRULE_LOG_INFO || now < next_progress) return interruption;
  char line[80];
  if (total > 1)
    snprintf(line, sizeof line, "%.40s: %lld of %lld (%.0f s)", phase, (long long)done, (long long)total,
             now - work_start);
  else
    snprintf(line, sizeof line, "%.40s (%.0f s)", phase, now - work_start);
  if (!isatty(STDERR_FILENO)) {
    write_line(stderr, 'I', line);
    next_progress = now + 5;
    return 0;
  }
  flockfile(stderr);
  erase_progress();
  write_escaped(stderr, line, strlen(line));
  fflush(stderr);
  progress_visible = true;
  funlockfile(stderr);
  next_progress = now + 0.1;
  return 0;
}

static void interrupt(int number) { interruption = number; }

static int was_interrupted(void *user) {
  (void)user;
  return interruption;
}

// A signal that the parent has us ignore, as nohup and background jobs do, stays ignored.
static void handle_signals(void (*handler)(int)) {
  const int numbers[] = {SIGINT, SIGTERM};
  for (int i = 0; i < 2; i++) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = (int)(SA_RESETHAND | SA_RESTART)}, before;
    if (!sigaction(numbers[i], NULL, &before) && before.sa_handler != SIG_IGN) sigaction(numbers[i], &action, NULL);
  }
}

void terminal_begin_work(void) {
  work_start = seconds_now();
  next_progress = work_start + (isatty(STDERR_FILENO) ? 0.3 : 3);
  handle_signals(interrupt);
  ferrule_set_interrupt(was_interrupted, NULL);
}

void terminal_end_work(void) {
  handle_signals(SIG_DFL);
  ferrule_set_interrupt(NULL, NULL);
  erase_progress();
  if (interruption) fail(FERRULE_CANCELLED, "interrupted");
}
