#include "cli/refusal.h"

#include <string.h>

void check(ferrule_status status) {
  if (status != FERRULE_OK) fail(status, "%s", ferrule_last_error());
}

void check_file(ferrule_status status, const char *path) {
  if (status != FERRULE_OK && !strstr(ferrule_last_error(), path)) fail(status, "%s: %s", path, ferrule_last_error());
  check(status);
}
