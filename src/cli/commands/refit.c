#include <string.h>

#include "cli/commands/commands.h"
#include "cli/files/feed.h"
#include "cli/files/npy.h"
#include "cli/terminal.h"

static void add_weight(Arena *arena, Tensors *weights, const char *name, Bytes bytes, const char *path) {
  ferrule_tensor tensor = npy_decode(arena, bytes, path, FERRULE_BFLOAT16);
  tensor.name = name;
  vec_push(arena, weights, tensor);
}

// Each argument is NAME=FILE.npy, or a .npz file whose arrays are named as the weights are.
static Tensors read_weights(Arena *arena, Texts arguments) {
  Tensors weights = {0};
  for (int i = 0; i < arguments.count; i++) {
    const char *argument = arguments.items[i], *equals = strchr(argument, '=');
    if (equals && !file_exists(argument)) {
      add_weight(arena, &weights, arena_printf(arena, "%.*s", (int)(equals - argument), argument),
                 file_read(arena, equals + 1), equals + 1);
      continue;
    }
    if (path_has_extension(argument, ".npy")) refuse_usage("--weights %s needs a name: NAME=%s", argument, argument);
    NpzMembers members = npz_unpack(arena, file_read(arena, argument), argument);
    for (int m = 0; m < members.count; m++)
      add_weight(arena, &weights, members.items[m].name, members.items[m].bytes, argument);
  }
  return weights;
}

bool command_refit(const Settings *settings) {
  Arena *arena = settings->arena;
  if (!settings->output) refuse_usage("refit needs -o ENGINE, the file to write");
  if (!settings->model && !settings->weights.count) refuse_usage("refit needs --weights, or --model with new weights");
  Subject *subject = subject_open(arena, settings, settings->operands.items[0], engine_file);
  const ferrule_model *model = settings->model ? model_open(arena, settings, settings->model) : NULL;
  Tensors weights = read_weights(arena, settings->weights);
  feed_prepare(feed_open(subject, settings->inputs), true);

  double start = seconds_now();
  subject_refit(subject, model, weights);
  double seconds = seconds_now() - start;
  subject_save(subject, settings->output);
  if (settings->json) {
    json_t *report = subject_describe(subject);
    json_put(report, "build_s", json_finite(seconds));
    json_print(report);
  } else {
    print_line("Refitted %s in %.1f s", settings->output, seconds);
  }
  return true;
}
