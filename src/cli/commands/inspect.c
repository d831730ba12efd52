#include "cli/commands/commands.h"
#include "cli/commands/description.h"
#include "cli/files/feed.h"
#include "cli/terminal.h"

static void print_declared(const Subject *subject, const char *title, ferrule_side side) {
  TensorInfos infos = model_tensors(subject->arena, subject->model, side);
  for (int i = 0; i < infos.count; i++) {
    const char *dtype = ferrule_dtype_name(infos.items[i].dtype);
    print_line("%-12s %s: %s %s", title, infos.items[i].name, dtype ? dtype : "unsupported type",
               shape_text(subject->arena, infos.items[i].rank, infos.items[i].dims));
  }
}

static void build(void *subject) { subject_build(subject); }

// A model that cannot be built still shows what it declares, which is often what the user needs to get further.
static void build_or_show_model(Subject *subject) {
  Error *problem = arena_new(subject->arena, Error, 1);
  if (attempt(build, subject, problem)) return;
  if (!subject->settings->json && problem->status != FERRULE_CANCELLED) {
    print_declared(subject, "Input", FERRULE_INPUT);
    print_declared(subject, "Output", FERRULE_OUTPUT);
  }
  fail(problem->status, "%s", problem->message);
}

bool command_inspect(const Settings *settings) {
  Arena *arena = settings->arena;
  const char *path = settings->operands.items[0];
  Subject *subject = subject_open(arena, settings, path, either_file);
  feed_prepare(feed_open(subject, settings->inputs), false);
  build_or_show_model(subject);
  const json_t *description = subject_describe(subject);
  if (settings->html) write_description_page(arena, settings->html, path_name(arena, path), description, NULL);
  if (settings->json)
    json_print(description);
  else
    print_description(arena, description);
  return true;
}
