#include "unit.h"

#include <string.h>

static void run_with_arena(void *test) {
  Arena *arena = arena_open();
  (*(ArenaTest *)test)(arena);
  arena_close(arena);
}

void unit_run(void **state) {
  Error error;
  if (!attempt(run_with_arena, *state, &error)) assert_string_equal(error.message, "(no failure)");
}

void unit_skip(void **state) {
  (void)state;
  skip();
}

void assert_fails(void (*body)(void *), void *argument, ferrule_status status, const char *text) {
  Error error = {0};
  assert_false(attempt(body, argument, &error));
  if (!strstr(error.message, text)) assert_string_equal(error.message, text);
  assert_int_equal(error.status, status);
}
