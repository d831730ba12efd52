// Shape flags, and the ranges that they and the inputs at hand give a build.
#pragma once

#include "cli/settings.h"

typedef Vec(ferrule_tensor_info) TensorInfos;

// Appends the shapes in "a:1x3,b=4" to `shapes`, each as a copy of `common` with its name and extents.
void shapes_parse(Arena *arena, const char *text, ShapeFlag common, ShapeFlags *shapes);

bool shape_equals(const ShapeFlag *shape, int rank, const int64_t *dims);

// The pattern may hold one *.
bool wildcard_matches(const char *pattern, const char *name);

// Refuses a shape that names no input, has the wrong rank, or contradicts another.
void shapes_check(const Settings *settings, TensorInfos inputs);

// The flag that gives inputs.items[input] that shape, or NULL. A name outranks a wildcard.
const ShapeFlag *shapes_find(const Settings *settings, TensorInfos inputs, int input, ShapeRole role, int profile);

// The shapes that one input is known to take.
typedef struct Span {
  const char *name;
  int rank;
  int64_t dims[3][MAX_RANK]; // by role; the first shape seen is the one to tune for
} Span;
typedef Vec(Span) Spans;

void spans_cover(Arena *arena, Spans *spans, const ferrule_tensor *tensor);

// Sets every range that the flags give. What they leave open stretches to cover `spans`.
void shapes_set_ranges(const Settings *settings, TensorInfos inputs, Spans spans, ferrule_options *options);

// The index of the tensor, or -1.
int infos_find(TensorInfos infos, const char *name);

// "'a', 'b'"
const char *infos_names(Arena *arena, TensorInfos infos);
