// Reporting the faults of runs that nothing waited for.
#include "api/state.h"

const char *context_take_fault(ferrule_context *context) {
  const char *fault = context->executor ? executor_take_fault(context->executor) : NULL;
  if (fault && context->state) context->state->may_be_ahead = true;
  if (fault) report_log(&context->reporter, FERRULE_LOG_WARNING, "a run's results are void: %s", fault);
  return fault;
}

void context_require_no_earlier_fault(ferrule_context *context) {
  const char *fault = context_take_fault(context);
  if (fault) fail(FERRULE_VALUE_FAULT, "an earlier run's results are void, and this run was not started: %s", fault);
}

static void check_status(void *context) {
  api_require(context, "context");
  const char *fault = context_take_fault(context);
  if (fault) fail(FERRULE_VALUE_FAULT, "%s", fault);
}

ferrule_status ferrule_context_status(ferrule_context *context) { return api_call(check_status, context); }

void ferrule_context_set_log(ferrule_context *context, ferrule_log_fn log, void *user) {
  if (!context) return;
  context->reporter.log = log;
  context->reporter.log_user = user;
}
