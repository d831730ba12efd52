#include <stdlib.h>
#include <string.h>

#include "cli/commands/classes.h"
#include "cli/commands/commands.h"
#include "cli/files/feed.h"
#include "cli/files/ledger.h"
#include "cli/files/npy.h"
#include "cli/terminal.h"

enum { DEFAULT_TOP = 5, VALUES_SHOWN = 8 };

typedef struct RunCommand {
  const Settings *settings;
  Feed *feed;
  Texts labels;
  json_t *results;
} RunCommand;

static int alphabetical(const void *a, const void *b) {
  return strcmp(*(const char *const *)a, *(const char *const *)b);
}

// Each of several items gets a folder named after its file.
static void check_distinct_names(Arena *arena, Texts items) {
  const char **names = arena_new(arena, const char *, items.count);
  for (int i = 0; i < items.count; i++) names[i] = path_name(arena, items.items[i]);
  qsort((void *)names, (size_t)items.count, sizeof *names, alphabetical);
  for (int i = 1; i < items.count; i++)
    if (!strcmp(names[i - 1], names[i]))
      refuse("two inputs are named %s, so their outputs would overwrite each other", names[i]);
}

static void check_complete(const Subject *subject, Tensors given) {
  for (int i = 0; i < subject->inputs.count; i++) {
    const ferrule_tensor_info *info = &subject->inputs.items[i];
    if (info->kind <= FERRULE_SEQUENCE && !tensors_find(given, info->name))
      refuse("input '%s' (%s) is missing: add --input %s=FILE", info->name,
             shape_text(subject->arena, info->rank, info->dims), info->name);
  }
}

// One picture's part of the outputs. An output that does not follow the batch stays whole.
static Tensors outputs_of_row(Arena *arena, Tensors outputs, int row, int rows) {
  Tensors parts = {0};
  for (int i = 0; i < outputs.count; i++) {
    ferrule_tensor part = outputs.items[i];
    if (rows > 1 && part.rank && part.dims[0] == rows) {
      int64_t *dims = memcpy(arena_new(arena, int64_t, part.rank), part.dims, (size_t)part.rank * sizeof *dims);
      dims[0] = 1;
      part.dims = dims;
      part.data = (const char *)part.data + (size_t)row * tensor_bytes(&part);
    }
    vec_push(arena, &parts, part);
  }
  return parts;
}

// The output that holds class scores, or NULL if none are wanted.
static const ferrule_tensor *find_scores(const RunCommand *run, Arena *arena, Tensors outputs, bool from_picture) {
  bool asked = run->labels.count || run->settings->top > 0;
  if (!asked && !(from_picture && outputs.count == 1)) return NULL;
  for (int i = 0; i < outputs.count; i++) {
    size_t count = class_count(&outputs.items[i]);
    if (run->labels.count ? count == (size_t)run->labels.count : count > 0) return &outputs.items[i];
  }
  if (!asked) return NULL;
  const ferrule_tensor *first = outputs.items;
  const char *found = outputs.count
                          ? arena_printf(arena, " ('%s' is %s %s)", first->name, ferrule_dtype_name(first->dtype),
                                         shape_text(arena, first->rank, first->dims))
                          : "";
  if (!run->labels.count) refuse("--top: no output is a row of class scores%s", found);
  refuse("%s has %d labels, but no output has that many scores%s", run->settings->labels, run->labels.count, found);
}

static void print_values(Arena *arena, const ferrule_tensor *output, const char *indent) {
  size_t count = tensor_count(output);
  const char *values = "";
  for (size_t i = 0; i < count && i < VALUES_SHOWN; i++)
    values = arena_printf(arena, "%s %s", values, tensor_element_text(arena, output, i));
  print_line("%s%s: %s %s:%s%s", indent, output->name, ferrule_dtype_name(output->dtype),
             shape_text(arena, output->rank, output->dims), values, count > VALUES_SHOWN ? " ..." : "");
}

static void print_classes(const json_t *rows) {
  for_each_json (row, rows) {
    if (json_array_size(rows) > 1) print_line("row %zu", row_index);
    for_each_json (entry, row)
      print_line("  %5.1f%%  %s%sclass %.0f%s", 100 * number_of(entry, "probability"), text_of(entry, "label"),
                 *text_of(entry, "label") ? " (" : "", number_of(entry, "index"), *text_of(entry, "label") ? ")" : "");
  }
}

static const char *folder_of_item(const RunCommand *run, Arena *arena, const char *item) {
  const char *folder = run->settings->output_folder;
  return run->feed->items.count > 1 ? arena_printf(arena, "%s/%s", folder, path_name(arena, item)) : folder;
}

static const char *output_path(Arena *arena, const char *folder, int output) {
  return arena_printf(arena, "%s/output_%d.npy", folder, output);
}

static void enter_outputs(const RunCommand *run, const Subject *subject) {
  Arena *scratch = arena_open();
  const Texts items = run->feed->items;
  for (int item = 0; item < items.count || !item; item++) {
    const char *folder = folder_of_item(run, scratch, items.count ? items.items[item] : NULL);
    for (int i = 0; i < ferrule_engine_tensor_count(subject->engine, FERRULE_OUTPUT); i++)
      ledger_write(run->settings, "--output-dir", output_path(scratch, folder, i));
  }
  arena_close(scratch);
}

static void save_outputs(const RunCommand *run, Arena *arena, const char *item, Tensors outputs, json_t *entries) {
  const char *folder = folder_of_item(run, arena, item);
  folder_create(folder);
  for (int i = 0; i < outputs.count; i++) {
    const char *path = output_path(arena, folder, i);
    npy_write(arena, path, &outputs.items[i]);
    json_put(json_array_get(entries, (size_t)i), "file", json_text(path));
  }
}

static void report_item(const RunCommand *run, Arena *arena, const char *item, Tensors outputs, bool from_picture) {
  const Settings *settings = run->settings;
  json_t *result = json_owned(arena, json_object());
  json_put(result, "input", item ? json_text(item) : json_null());
  json_t *entries = json_put(result, "outputs", json_array());
  for (int i = 0; i < outputs.count; i++) {
    json_t *entry = json_push(entries, json_object());
    json_put(entry, "name", json_text(outputs.items[i].name));
    json_put(entry, "dtype", json_text(ferrule_dtype_name(outputs.items[i].dtype)));
    json_put(entry, "shape", json_shape(outputs.items[i].rank, outputs.items[i].dims));
  }
  if (settings->output_folder) save_outputs(run, arena, item, outputs, entries);
  const ferrule_tensor *scores = find_scores(run, arena, outputs, from_picture);
  json_t *rows = scores ? json_put(result, "classes", json_array()) : NULL;
  int top = settings->top > 0 ? settings->top : DEFAULT_TOP;
  for (size_t row = 0; scores && row * class_count(scores) < tensor_count(scores); row++)
    json_push(rows, json_incref(top_classes(arena, scores, row, top, run->labels)));

  if (settings->json) {
    json_push(run->results, json_incref(result));
    return;
  }
  bool headed = item && (from_picture || run->feed->items.count > 1);
  if (headed) print_line("%s", item);
  for (int i = 0; i < outputs.count; i++)
    if (&outputs.items[i] != scores || !run->labels.count) print_values(arena, &outputs.items[i], headed ? "  " : "");
  print_classes(rows);
}

bool command_run(const Settings *settings) {
  Arena *arena = settings->arena;
  Subject *subject = subject_open(arena, settings, settings->operands.items[0], either_file);
  json_t *report = json_owned(arena, json_object());
  RunCommand run = {settings, feed_open(subject, settings->inputs),
                    .results = json_put(report, "results", json_array())};
  Texts items = run.feed->items;
  if (settings->labels) run.labels = labels_read(arena, settings->labels);
  if (settings->output_folder) check_distinct_names(arena, items);
  Arena *scratch = arena_child(arena);
  Batch batch = feed_read(run.feed, scratch, 0);
  check_complete(subject, batch.inputs);
  if (settings->output_folder) folder_create(settings->output_folder);
  feed_prepare(run.feed, true);
  subject_build(subject);
  if (settings->output_folder) enter_outputs(&run, subject);

  ferrule_context *context = subject_context(subject);
  for (int item = 0;; batch = feed_read(run.feed, scratch, item)) {
    Tensors outputs = subject_run(subject, context, batch.inputs);
    for (int row = 0; row < batch.item_count; row++, item++)
      report_item(&run, scratch, items.count ? items.items[item] : NULL,
                  outputs_of_row(scratch, outputs, row, batch.picture_rows), batch.picture_rows > 0);
    arena_clear(scratch);
    if (item >= items.count) break;
  }
  json_t *skipped = json_put(report, "skipped", json_array());
  vec_each (path, &run.feed->skipped) json_push(skipped, json_text(*path));
  if (settings->json) json_print(report);
  return true;
}
