#include "selftest/selftest.h"
#include "api/api.h"

typedef struct Call {
  const ferrule_options *options;
  const char *only;
  char **json;
} Call;

static void run(void *argument) {
  const Call *call = argument;
  api_require((void *)call->json, "json");
  Arena *scratch = arena_open();
  json_t *report = json_own(scratch, json_object());
  const char *failure = selftest_run(report, api_options(scratch, call->options), call->only);
  *call->json = json_export(report);
  if (failure) fail(FERRULE_CHECK_FAILED, "%s", failure);
  arena_close(scratch);
}

ferrule_status ferrule_selftest(const ferrule_options *options, const char *only, char **json) {
  return api_call(run, &(Call){options, only, json});
}
