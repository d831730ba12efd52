#include "cli/commands/commands.h"
#include "cli/files/feed.h"
#include "cli/terminal.h"

bool command_build(const Settings *settings) {
  Arena *arena = settings->arena;
  const char *path = settings->operands.items[0];
  if (!settings->output) refuse_usage("build needs -o ENGINE, the file to write");
  Subject *subject = subject_open(arena, settings, path, model_file);
  feed_prepare(feed_open(subject, settings->inputs), false);
  subject_build(subject);
  subject_save(subject, settings->output);

  json_t *report = subject_describe(subject);
  if (settings->json) {
    json_put(report, "build_s", json_finite(subject->build_s));
    json_print(report);
    return true;
  }
  bool on_gpu = ferrule_engine_uses_gpu(subject->engine);
  print_line("Built %s in %.1f s: %s for %s, %zu %s, %s of weights", settings->output, subject->build_s,
             text_of(report, "precision"), on_gpu ? text_of(report, "arch") : "the CPU",
             json_array_size(json_object_get(report, "kernels")), on_gpu ? "kernels" : "operations",
             quantity_text(arena, number_of(report, "weight_bytes"), "B"));
  return true;
}
