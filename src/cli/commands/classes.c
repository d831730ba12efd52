#include "cli/commands/classes.h"

#include <math.h>
#include <stdlib.h>

Texts labels_read(Arena *arena, const char *path) {
  Texts labels = {0};
  if (path_has_extension(path, ".json")) {
    const json_t *root = json_from_file(arena, path), *config = json_object_get(root, "id2label");
    const json_t *names = config ? config : root;
    for (size_t i = 0; i < json_array_size(names) + json_object_size(names); i++) {
      const json_t *name =
          json_is_array(names) ? json_array_get(names, i) : json_object_get(names, arena_printf(arena, "%zu", i));
      if (json_is_array(name)) name = json_array_get(name, json_array_size(name) - 1); // [synset, name]
      if (!json_is_string(name))
        refuse("%s has no name for class %zu; it must name each class from 0 up, and hold nothing else", path, i);
      vec_push(arena, &labels, json_string_value(name));
    }
  } else {
    labels = file_lines(arena, path);
  }
  if (!labels.count) refuse("%s holds no labels", path);
  return labels;
}

size_t class_count(const ferrule_tensor *scores) {
  if (!dtype_is_float(scores->dtype) || !scores->rank || !tensor_count(scores)) return 0;
  int first = scores->rank > 1, long_axes = 0;
  for (int axis = first; axis < scores->rank; axis++) long_axes += scores->dims[axis] > 1;
  return long_axes == 1 ? element_count(scores->rank - first, scores->dims + first) : 0;
}

typedef struct Class {
  size_t index;
  double score;
} Class;

// NaN comes last, and the lower index wins a tie.
static int best_first(const void *left, const void *right) {
  const Class *a = left, *b = right;
  if (!isnan(a->score) != !isnan(b->score)) return isnan(a->score) ? 1 : -1;
  if (a->score > b->score || a->score < b->score) return a->score > b->score ? -1 : 1;
  return a->index < b->index ? -1 : 1;
}

json_t *top_classes(Arena *arena, const ferrule_tensor *scores, size_t row, int top, Texts labels) {
  size_t count = class_count(scores);
  Class *classes = arena_new(arena, Class, count);
  for (size_t i = 0; i < count; i++) classes[i] = (Class){i, (double)tensor_get(scores, row * count + i)};
  qsort(classes, count, sizeof *classes, best_first);
  double sum = 0, exponentials = 0;
  for (size_t i = 0; i < count; i++) {
    sum += classes[i].score;
    exponentials += exp(classes[i].score - classes[0].score);
  }
  bool are_probabilities = classes[count - 1].score >= 0 && fabs(sum - 1) < 0.01;
  json_t *best = json_owned(arena, json_array());
  for (size_t i = 0; i < count && i < (size_t)top; i++) {
    json_t *entry = json_push(best, json_object());
    double score = classes[i].score;
    json_put(entry, "index", json_integer((json_int_t)classes[i].index));
    json_put(entry, "label", labels.count ? json_text(labels.items[classes[i].index]) : json_null());
    json_put(entry, "probability",
             json_finite(are_probabilities ? score : exp(score - classes[0].score) / exponentials));
  }
  return best;
}
