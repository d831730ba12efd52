// A classifier's scores as named classes.
#pragma once

#include "cli/files/files.h"
#include "cli/json.h"
#include "cli/tensor.h"

// A name a line; or JSON: a list, an object from index to name, or a model hub's config with "id2label".
Texts labels_read(Arena *arena, const char *path);

// The length of a row of scores, if the tensor is floats with one such row for each item of a batch; else 0.
size_t class_count(const ferrule_tensor *scores);

// The best `top` classes of one row, as [{index, label, probability}]. Scores that are not yet probabilities go through
// a softmax. `labels` may be empty.
json_t *top_classes(Arena *arena, const ferrule_tensor *scores, size_t row, int top, Texts labels);
