// Shapes, and the text in which an adapter's options give ranges of them.
#pragma once

#include <stdbool.h>

#include "ferrule.h"

enum { MAX_RANK = 12 };

typedef struct Dims {
  int32_t rank; // -1 if it is not known
  int64_t extents[MAX_RANK];
} Dims;

typedef enum Point { MIN, OPT, MAX, POINTS } Point;

// The names of the options that give each point of the ranges.
extern const char *const shape_options[POINTS];
bool is_shape_option(const char *name);

// One entry of a list such as "a:1x3,b:4". A name may hold colons.
typedef struct NamedShape {
  const char *text;
  int length, name_length;
  Dims dims; // of rank -1 if the entry is malformed
} NamedShape;

// Reads the entry at `*list`, which may be NULL, and moves past it. False if there are no more.
bool shape_list_next(const char **list, NamedShape *entry);
bool shape_is_of(const NamedShape *entry, const char *input);
// Of rank -1 if the list does not name the input.
Dims shape_list_find(const char *list, const char *input);

bool range_holds(const Dims range[POINTS], const Dims *dims);
size_t bytes_of(ferrule_dtype dtype, int32_t rank, const int64_t *extents);
