// cmocka, for code that reports failure with fail().
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#undef fail

#include "base/arena.h"

// A test is a function of an arena. It runs within an attempt, and any failure that it lets through fails it.
typedef void (*ArenaTest)(Arena *arena);
void unit_run(void **state);
#define UNIT_TEST(function)                                                                                            \
  {                                                                                                                    \
    .name = #function, .test_func = unit_run, .initial_state = &(ArenaTest) { function }                               \
  }

// The same for a test of so much arithmetic that it takes minutes under AddressSanitizer, where it is skipped.
void unit_skip(void **state);
#ifdef __SANITIZE_ADDRESS__
#define SLOW_TEST(function)                                                                                            \
  {                                                                                                                    \
    .name = #function, .test_func = unit_skip, .initial_state = &(ArenaTest) { function }                              \
  }
#else
#define SLOW_TEST UNIT_TEST
#endif

// Asserts that `body` fails with this status and a message that contains `text`.
void assert_fails(void (*body)(void *), void *argument, ferrule_status status, const char *text);
