// All that the program prints. Text may come from a stranger's model, so control characters are always escaped.
#pragma once

#include <stdint.h>
#include <stdio.h>

#include "base/report.h"
#include "cli/refusal.h"

// One line of results, on stdout.
void print_line(const char *format, ...) PRINTF_LIKE(1);

// Sends those lines to stderr from now on, so that a file can go to stdout. False if that was asked for already.
bool terminal_yield_stdout(void);

// A message on stderr. An error may have a list, each of whose lines is marked as the first is.
void note(const char *format, ...) PRINTF_LIKE(1);
void warn(const char *format, ...) PRINTF_LIKE(1);
void print_error(const char *message);

// Chooses the least important level shown; FERRULE_LOG_INFO at first.
void terminal_set_level(ferrule_log_level level);

// Starts each line with the time and a severity, as trtexec does, until switched off.
void terminal_set_stamps(bool stamps);

// The library's callbacks. Progress is one changing line on a terminal, and an occasional line elsewhere.
void terminal_log(void *user, ferrule_log_level level, const char *message);
int terminal_progress(void *user, const char *phase, int64_t done, int64_t total);

// Between these two calls, Ctrl-C makes terminal_progress cancel the work; a second one ends the program.
void terminal_begin_work(void);
void terminal_end_work(void);

// The signal that asked for cancellation, or 0.
int terminal_interruption(void);
