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

// What those options say. Each input that one of them names is in all three, with one rank.
typedef struct ShapeRanges {
  ferrule_tensor *shapes[POINTS];
  int32_t counts[POINTS];
  char problem[1024];
} ShapeRanges;

// A list may be NULL. After false, `problem` says why. The ranges must be freed in either case.
bool shape_ranges_read(ShapeRanges *ranges, const char *const lists[POINTS]);
void shape_ranges_free(ShapeRanges *ranges);
// False, with ranks of -1, if the input has no range.
bool shape_ranges_find(const ShapeRanges *ranges, const char *input, Dims range[POINTS]);

bool range_holds(const Dims range[POINTS], const Dims *dims);
size_t bytes_of(ferrule_dtype dtype, int32_t rank, const int64_t *extents);
