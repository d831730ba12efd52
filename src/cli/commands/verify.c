#include <string.h>

#include "cli/commands/commands.h"
#include "cli/files/feed.h"
#include "cli/terminal.h"

static json_t *compare(const Subject *subject, const ferrule_model *model) {
  char *text = NULL;
  terminal_begin_work();
  ferrule_status status = ferrule_engine_verify(subject->engine, model, subject->options, &text);
  json_t *verdict = text ? json_from_library(subject->arena, text) : NULL;
  terminal_end_work();
  subject_check_samples(subject);
  if (!verdict && !model && status == FERRULE_INVALID_ARGUMENT)
    refuse("%s: %s (--model FILE names the model)", subject->path, ferrule_last_error());
  if (!verdict) check_file(status, subject->path);
  return verdict;
}

static void build(void *subject) { subject_build(subject); }

// The guard runs within the build, since what it finds decides types. A failed build leaves no verdict to show, so that
// case is built again unguarded and then compared.
static json_t *verify_model(Subject *subject) {
  Error *problem = arena_new(subject->arena, Error, 1);
  if (attempt(build, subject, problem)) return json_object_get(subject_describe(subject), "verdict");
  if (problem->status == FERRULE_CHECK_FAILED) {
    check(ferrule_options_set(subject->options, "guard", "off"));
    subject_build(subject);
    check(ferrule_options_set(subject->options, "guard", "full"));
    json_t *verdict = compare(subject, subject->model);
    if (!strcmp(text_of(verdict, "status"), "failed")) return verdict;
  }
  fail(problem->status, "%s", problem->message);
}

static const char *error_text(Arena *arena, const json_t *object, const char *key) {
  return json_is_number(json_object_get(object, key)) ? arena_printf(arena, "%.2e", number_of(object, key))
                                                      : "not finite";
}

static void print_verdict(Arena *arena, const json_t *verdict) {
  for_each_json (output, json_object_get(verdict, "outputs")) {
    const char *problem = text_of(output, "problem");
    print_line("%s  %s: relative error %s, worst %s%s%s",
               json_is_true(json_object_get(output, "passed")) ? "ok  " : "FAIL", text_of(output, "name"),
               error_text(arena, output, "relative_error"), error_text(arena, output, "worst_error"),
               *problem ? "; " : "", problem);
  }
  const json_t *departure = json_object_get(verdict, "first_departure");
  if (json_is_object(departure))
    print_line("First departure: tensor '%s' of node '%s' (%s), relative error %s", text_of(departure, "tensor"),
               text_of(departure, "node"), text_of(departure, "op_type"),
               error_text(arena, departure, "relative_error"));
  for_each_json (culprit, json_object_get(verdict, "culprits"))
    print_line("At fault: %s %s", text_of(culprit, "kind"), text_of(culprit, "name"));
  for_each_json (gap, json_object_get(verdict, "unchecked")) print_line("Unchecked: %s", json_string_value(gap));
  print_line("%s", text_of(verdict, "summary"));
}

bool command_verify(const Settings *settings) {
  Arena *arena = settings->arena;
  Subject *subject = subject_open(arena, settings, settings->operands.items[0], either_file);
  if (subject->model && settings->model) refuse_usage("--model goes with an engine, and %s is a model", subject->path);
  const ferrule_model *model = settings->model ? model_open(arena, settings, settings->model) : NULL;
  feed_prepare(feed_open(subject, settings->inputs), true);
  const json_t *verdict = subject->model ? verify_model(subject) : compare(subject, model);
  if (settings->json)
    json_print(verdict);
  else
    print_verdict(arena, verdict);
  return !strcmp(text_of(verdict, "status"), "passed");
}
