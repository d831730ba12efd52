#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands/commands.h"
#include "cli/commands/test_case.h"
#include "cli/subject.h"
#include "cli/terminal.h"

typedef enum Outcome { outcome_passed, outcome_wrong, outcome_unsupported, outcome_error, OUTCOME_COUNT } Outcome;

static const struct {
  const char *word, *status;
} outcomes[] = {{"PASS", "passed"}, {"WRONG", "wrong"}, {"UNSUPPORTED", "unsupported"}, {"ERROR", "error"}};

typedef struct Case {
  const Settings *settings;
  const char *folder;
  Outcome outcome;
  char *message; // from malloc; NULL for a pass
  double seconds;
} Case;

typedef struct Suite {
  Vec(Case) cases;
  atomic_int next;
} Suite;

static bool is_case(Arena *arena, const char *folder) {
  return file_exists(arena_printf(arena, "%s/model.onnx", folder));
}

// A folder of cases stands for them all.
static void add_cases(Suite *suite, const Settings *settings, const char *folder) {
  Arena *arena = settings->arena;
  int before = suite->cases.count;
  Texts entries = is_folder(folder) && !is_case(arena, folder) ? folder_list(arena, folder) : (Texts){0};
  for (int i = 0; i < entries.count; i++)
    if (is_case(arena, entries.items[i])) vec_push(arena, &suite->cases, (Case){settings, .folder = entries.items[i]});
  if (suite->cases.count > before) return;
  if (file_exists(folder) && !is_folder(folder) && settings->operands.count > 1)
    warn("skipped %s, which is not a folder", folder);
  else
    vec_push(arena, &suite->cases, (Case){settings, .folder = folder});
}

static void run_case(void *argument) {
  Case *test = argument;
  Arena *arena = arena_open();
  test_case_run(arena, test->settings, test->folder);
  arena_close(arena);
}

static void print_case(void *argument) {
  Case *test = argument;
  Arena *arena = arena_open();
  char *message = arena_printf(arena, "%s%s", test->message ? ": " : "", test->message ? test->message : "");
  for (char *at = message; (at = strchr(at, '\n'));) *at = ' ';
  print_line("%-11s %s%s", outcomes[test->outcome].word, test->folder, message);
  arena_close(arena);
}

static void *work(void *argument) {
  Suite *suite = argument;
  Error problem;
  for (int index; (index = suite->next++) < suite->cases.count;) {
    Case *test = &suite->cases.items[index];
    double start = seconds_now();
    if (!attempt(run_case, test, &problem)) {
      test->outcome = problem.status == FERRULE_CHECK_FAILED  ? outcome_wrong
                      : problem.status == FERRULE_UNSUPPORTED ? outcome_unsupported
                                                              : outcome_error;
      test->message = strdup(problem.message);
    }
    test->seconds = seconds_now() - start;
    if (!test->settings->json && !attempt(print_case, test, &problem)) print_error(problem.message);
  }
  return NULL;
}

// A thread that cannot be started only makes the rest take longer.
static void run_suite(Arena *arena, Suite *suite, int jobs) {
  int wanted = (jobs < suite->cases.count ? jobs : suite->cases.count) - 1, started = 0;
  pthread_t *threads = arena_new(arena, pthread_t, wanted);
  while (started < wanted && !pthread_create(&threads[started], NULL, work, suite)) started++;
  work(suite);
  while (started) pthread_join(threads[--started], NULL);
}

static void free_messages(void *argument) {
  const Suite *suite = argument;
  for (int i = 0; i < suite->cases.count; i++) free(suite->cases.items[i].message);
}

static void print_json(Arena *arena, const Suite *suite, const int *counts) {
  json_t *report = json_owned(arena, json_object());
  json_put(report, "failed", json_integer(suite->cases.count - counts[outcome_passed]));
  for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++)
    json_put(report, outcomes[outcome].status, json_integer(counts[outcome]));
  json_t *entries = json_put(report, "cases", json_array());
  for (int i = 0; i < suite->cases.count; i++) {
    const Case *test = &suite->cases.items[i];
    json_t *entry = json_push(entries, json_object());
    json_put(entry, "name", json_text(path_name(arena, test->folder)));
    json_put(entry, "path", json_text(test->folder));
    json_put(entry, "status", json_text(outcomes[test->outcome].status));
    json_put(entry, "message", test->message ? json_text(test->message) : json_null());
    json_put(entry, "seconds", json_finite(test->seconds));
  }
  json_print(report);
}

bool command_test(const Settings *settings) {
  Arena *arena = settings->arena;
  options_from_settings(arena, settings); // a bad flag is refused once, not by every case
  Suite *suite = arena_new(arena, Suite, 1);
  for (int i = 0; i < settings->operands.count; i++) add_cases(suite, settings, settings->operands.items[i]);
  if (!suite->cases.count) refuse("none of these is a folder with a model.onnx");
  arena_defer(arena, free_messages, suite);
  run_suite(arena, suite, settings->jobs);

  int counts[OUTCOME_COUNT] = {0};
  for (int i = 0; i < suite->cases.count; i++) counts[suite->cases.items[i].outcome]++;
  int failed = suite->cases.count - counts[outcome_passed];
  if (settings->json) {
    print_json(arena, suite, counts);
    return !failed;
  }
  if (failed)
    print_line("Failures: %d wrong, %d unsupported, %d with other errors", counts[outcome_wrong],
               counts[outcome_unsupported], counts[outcome_error]);
  print_line("%d passed, %d failed", counts[outcome_passed], failed);
  return !failed;
}
