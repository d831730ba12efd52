#include "cli/commands/commands.h"
#include "cli/commands/description.h"
#include "cli/files/feed.h"
#include "cli/terminal.h"

static void print_declared(const Subject *subject, const char *title, ferrule_side side) {
  TensorInfos infos = model_tensors(subject->pool, subject->model, side);
  for (int i = 0; i < infos.count; i++) {
    const char *dtype = ferrule_dtype_name(infos.items[i].dtype);
    print_line("%-12s %s: %s %s", title, infos.items[i].name, dtype ? dtype : "unsupported type",
               shape_text(subject->pool, infos.items[i].rank, infos.items[i].dims));
  }
}

static void build(void *subject) { subject_build(subject); }

// A model that cannot be built still shows what it declares, which is often what the user needs to get further.
static void build_or_show_model(Subject *subject) {
  Problem *problem = pool_array(subject->pool, Problem, 1);
  if (survive(build, subject, problem)) return;
  if (!subject->settings->json && problem->status != FERRULE_CANCELLED) {
    print_declared(subject, "Input", FERRULE_INPUT);
    print_declared(subject, "Output", FERRULE_OUTPUT);
  }
  refuse_as(problem->status, "%s", problem->message);
}

bool command_inspect(const Settings *settings) {
  Pool *pool = settings->pool;
  const char *path = settings->operands.items[0];
  Subject *subject = subject_open(pool, settings, path, either_file);
  if (settings->html) check_result_path(pool, settings->html, path);
  feed_prepare(feed_open(subject, settings->inputs), false);
  build_or_show_model(subject);
  const json_t *description = subject_describe(subject);
  if (settings->html) write_description_page(pool, settings->html, path_name(pool, path), description, NULL);
  if (settings->json)
    json_print(description);
  else
    print_description(pool, description);
  return true;
}
