// Top-1 and top-5 accuracy on labelled pictures, and agreement with the source model.
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands/classes.h"
#include "cli/commands/commands.h"
#include "cli/files/feed.h"
#include "cli/terminal.h"

enum { TOP = 5 };

// What one engine made of the samples.
typedef struct Score {
  Subject *subject;
  ferrule_context *context;
  int top1, top5;
} Score;

typedef struct Evaluation {
  Feed *feed;
  Texts labels;
  Score engine, source; // the source's subject is NULL if there is no model
  int count, labelled, agreeing;
  double error_squares, squares;
} Evaluation;

// A file's name starts with its class: the number, or one of the labels, and then _ or a dot. -1 if it does not.
static long class_of(const Evaluation *e, Arena *arena, const char *path) {
  const char *name = path_name(arena, path);
  long found = -1;
  for (int i = 0; i < e->labels.count; i++) {
    size_t length = strlen(e->labels.items[i]);
    bool matches = length && !strncmp(name, e->labels.items[i], length) && strchr("_.", name[length]);
    if (matches && (found < 0 || length > strlen(e->labels.items[found]))) found = i;
  }
  if (found >= 0 || !isdigit((unsigned char)*name)) return found;
  char *end;
  found = strtol(name, &end, 10);
  return *end == '_' ? found : -1;
}

// How many classes are ahead of this one. The lower index wins a tie, and NaN never does.
static size_t place_of(const ferrule_tensor *scores, size_t row, size_t index) {
  size_t count = class_count(scores), ahead = 0;
  long double own = tensor_get(scores, row * count + index);
  for (size_t i = 0; i < count; i++) {
    long double other = tensor_get(scores, row * count + i);
    ahead += isnan(own) || other > own || (other == own && i < index);
  }
  return ahead;
}

static size_t best_of(const ferrule_tensor *scores, size_t row) {
  size_t count = class_count(scores), best = 0;
  for (size_t i = 1; i < count; i++)
    if (tensor_get(scores, row * count + i) > tensor_get(scores, row * count + best)) best = i;
  return best;
}

static const ferrule_tensor *scores_of(Tensors outputs) {
  for (int i = 0; i < outputs.count; i++)
    if (class_count(&outputs.items[i])) return &outputs.items[i];
  return NULL;
}

static void count_hit(Score *score, const ferrule_tensor *scores, size_t row, size_t label) {
  size_t place = place_of(scores, row, label);
  score->top1 += place < 1;
  score->top5 += place < TOP;
}

// Leaves out the rows that only fill the batch.
static void add_errors(Evaluation *e, Tensors ours, Tensors theirs, const Batch *batch) {
  for (int i = 0; i < theirs.count; i++) {
    const ferrule_tensor *wanted = &theirs.items[i], *got = tensors_find(ours, wanted->name);
    if (!got)
      refuse("%s has no output '%s', as %s has", e->engine.subject->path, wanted->name, e->source.subject->path);
    size_t count = tensor_count(wanted);
    bool alike = tensor_count(got) == count;
    if (wanted->rank && batch->picture_rows && wanted->dims[0] == batch->picture_rows)
      count = count / (size_t)batch->picture_rows * (size_t)batch->item_count;
    for (size_t j = 0; j < count && dtype_is_float(wanted->dtype); j++) {
      double x = (double)tensor_get(wanted, j), y = alike ? (double)tensor_get(got, j) : 0;
      if (!isfinite(x)) continue;
      e->error_squares += (x - y) * (x - y);
      e->squares += x * x;
    }
  }
}

static void score_batch(Evaluation *e, Arena *arena, const Batch *batch, int item) {
  Tensors ours = subject_run(e->engine.subject, e->engine.context, batch->inputs), theirs = {0};
  if (e->source.subject) theirs = subject_run(e->source.subject, e->source.context, batch->inputs);
  add_errors(e, ours, theirs, batch);
  const ferrule_tensor *scores = scores_of(ours), *wanted = scores ? tensors_find(theirs, scores->name) : NULL;
  if (!scores) return;
  if (e->labels.count && (size_t)e->labels.count != class_count(scores))
    refuse("%s has %d labels, but output '%s' has %zu classes", e->engine.subject->settings->labels, e->labels.count,
           scores->name, class_count(scores));
  if (wanted && (tensor_count(wanted) != tensor_count(scores) || class_count(wanted) != class_count(scores)))
    refuse("output '%s' has another shape in %s than in %s", scores->name, e->source.subject->path,
           e->engine.subject->path);
  size_t rows = tensor_count(scores) / class_count(scores);
  if (batch->picture_rows && rows > (size_t)batch->item_count) rows = (size_t)batch->item_count;
  for (size_t row = 0; row < rows; row++, e->count++) {
    const char *path = e->feed->items.items[item + (batch->picture_rows ? (int)row : 0)];
    long label = batch->picture_rows || rows == 1 ? class_of(e, arena, path) : -1;
    if (label >= (long)class_count(scores))
      refuse("%s is named for class %ld, but output '%s' has %zu classes", path, label, scores->name,
             class_count(scores));
    e->agreeing += wanted && !place_of(scores, row, best_of(wanted, row));
    if (label < 0) continue;
    e->labelled++;
    count_hit(&e->engine, scores, row, (size_t)label);
    if (wanted) count_hit(&e->source, wanted, row, (size_t)label);
  }
}

// The model in exact FP32, on the engine's device and for the samples' shapes.
static Subject *open_source(const Settings *given, const Subject *engine) {
  Arena *arena = given->arena;
  Settings *settings = arena_new(arena, Settings, 1);
  *settings = *given;
  memset(&settings->options, 0, sizeof settings->options);
  settings->samples = NULL;
  for (int i = 0; i < given->options.count; i++)
    if (!strcmp(given->options.items[i].name, "cache") || !strcmp(given->options.items[i].name, "device"))
      vec_push(arena, &settings->options, given->options.items[i]);
  if (!ferrule_engine_uses_gpu(engine->engine))
    vec_push(arena, &settings->options, (LibraryOption){"--device", "device", "cpu"});
  vec_push(arena, &settings->options, (LibraryOption){"--precision", "precision", "fp32"});
  vec_push(arena, &settings->options, (LibraryOption){"--level", "level", "0"});
  return subject_open(arena, settings, given->model, model_file);
}

static void prepare_source(Evaluation *e, const Settings *settings) {
  Subject *source = e->source.subject = open_source(settings, e->engine.subject);
  Feed borrowed = *e->feed;
  borrowed.subject = source;
  Arena *scratch = arena_child(settings->arena);
  feed_read(e->feed, scratch, 0); // settles how pictures are read, by the engine's shapes
  arena_clear(scratch);
  feed_prepare(&borrowed, true);
  subject_build(source);
  e->source.context = subject_context(source);
}

static json_t *share_of(int count, int of) { return of ? json_finite((double)count / of) : json_null(); }

static void print_json(const Evaluation *e, Arena *arena, double error) {
  bool compared = e->source.subject;
  json_t *report = json_owned(arena, json_object());
  json_put(report, "files", json_integer(e->feed->items.count));
  json_put(report, "skipped", json_integer(e->feed->skipped.count));
  json_put(report, "classified", json_integer(e->count));
  json_put(report, "labelled", json_integer(e->labelled));
  json_put(report, "top1", share_of(e->engine.top1, e->labelled));
  json_put(report, "top5", share_of(e->engine.top5, e->labelled));
  json_put(report, "source_top1", share_of(e->source.top1, compared ? e->labelled : 0));
  json_put(report, "source_top5", share_of(e->source.top5, compared ? e->labelled : 0));
  json_put(report, "agreeing", compared ? json_integer(e->agreeing) : json_null());
  json_put(report, "relative_error", json_finite(compared ? error : NAN));
  json_print(report);
}

static void print_accuracy(const Evaluation *e, const char *title, int ours, int theirs) {
  const char *beside = e->source.subject ? arena_printf(e->feed->subject->arena, "; the model in FP32 has %.1f%%",
                                                        100.0 * theirs / e->labelled)
                                         : "";
  print_line("%-10s %.1f%% (%d of %d)%s", title, 100.0 * ours / e->labelled, ours, e->labelled, beside);
}

static void print_report(const Evaluation *e, double error) {
  if (e->labelled) {
    print_accuracy(e, "Top-1", e->engine.top1, e->source.top1);
    print_accuracy(e, "Top-5", e->engine.top5, e->source.top5);
  }
  if (!e->source.subject) return;
  if (e->count)
    print_line("Agreement  %.1f%% (%d of %d) get the model's top class", 100.0 * e->agreeing / e->count, e->agreeing,
               e->count);
  print_line("Error      %.3g, relative to the model's outputs", error);
}

bool command_eval(const Settings *settings) {
  Arena *arena = settings->arena, *scratch = arena_child(arena);
  if (!settings->samples) refuse_usage("eval needs --samples DIR, the inputs to score");
  Evaluation e = {.engine.subject = subject_open(arena, settings, settings->operands.items[0], engine_file)};
  Texts files = {0};
  vec_push(arena, &files, settings->samples);
  vec_each (input, &settings->inputs) vec_push(arena, &files, *input);
  e.feed = feed_open(e.engine.subject, files);
  if (settings->labels) e.labels = labels_read(arena, settings->labels);
  bool any_label = false;
  for (int i = 0; i < e.feed->items.count; i++) any_label |= class_of(&e, scratch, e.feed->items.items[i]) >= 0;
  if (!any_label && !settings->model)
    refuse("no file in %s starts with its class, as 207_dog.jpg does, and there is no --model to compare with",
           settings->samples);
  e.engine.context = subject_context(e.engine.subject);
  if (settings->model)
    prepare_source(&e, settings);
  else
    note("add --model FILE for the agreement with the source model");
  for (int item = 0; item < e.feed->items.count;) {
    arena_clear(scratch);
    Batch batch = feed_read(e.feed, scratch, item);
    score_batch(&e, scratch, &batch, item);
    item += batch.item_count;
  }
  if (!e.labelled && !settings->model)
    refuse("no output of %s is a row of class scores for each file", e.engine.subject->path);
  double error = e.error_squares == 0 ? 0 : sqrt(e.error_squares / e.squares);
  if (settings->json)
    print_json(&e, arena, error);
  else
    print_report(&e, error);
  return true;
}
