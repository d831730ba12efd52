#include "shapes.h"

#include <stdio.h>
#include <string.h>

const char *const shape_options[POINTS] = {"min_shapes", "opt_shapes", "max_shapes"};

bool is_shape_option(const char *name) {
  for (int point = 0; point < POINTS; ++point)
    if (!strcmp(name, shape_options[point])) return true;
  return false;
}

static const ferrule_tensor *find_shape(const ShapeRanges *ranges, int point, const char *input) {
  for (int i = 0; i < ranges->counts[point]; ++i)
    if (ranges->shapes[point][i].name && !strcmp(ranges->shapes[point][i].name, input))
      return &ranges->shapes[point][i];
  return NULL;
}

static bool check_entry(ShapeRanges *ranges, int point, const ferrule_tensor *entry) {
  const char *option = shape_options[point];
  if (!entry->name) {
    snprintf(ranges->problem, sizeof ranges->problem, "%s is not of the form NAME:1x3x224x224", option);
  } else if (find_shape(ranges, point, entry->name) != entry) {
    snprintf(ranges->problem, sizeof ranges->problem, "%s gives input '%s' two shapes", option, entry->name);
  } else {
    for (int other = 0; other < POINTS; ++other) {
      const ferrule_tensor *shape = find_shape(ranges, other, entry->name);
      if (shape && shape->rank == entry->rank) continue;
      snprintf(ranges->problem, sizeof ranges->problem,
               "input '%s' needs a shape of one rank in each of min_shapes, opt_shapes and max_shapes", entry->name);
    }
  }
  return !*ranges->problem;
}

bool shape_ranges_read(ShapeRanges *ranges, const char *const lists[POINTS]) {
  *ranges = (ShapeRanges){0};
  for (int point = 0; point < POINTS; ++point) {
    if (!lists[point] || !ferrule_parse_shapes(lists[point], &ranges->shapes[point], &ranges->counts[point])) continue;
    snprintf(ranges->problem, sizeof ranges->problem, "%s: %s", shape_options[point], ferrule_last_error());
    return false;
  }
  for (int point = 0; point < POINTS; ++point)
    for (int i = 0; i < ranges->counts[point]; ++i)
      if (!check_entry(ranges, point, &ranges->shapes[point][i])) return false;
  return true;
}

void shape_ranges_free(ShapeRanges *ranges) {
  for (int point = 0; point < POINTS; ++point) ferrule_free(ranges->shapes[point]);
}

bool shape_ranges_find(const ShapeRanges *ranges, const char *input, Dims range[POINTS]) {
  for (int point = 0; point < POINTS; ++point) {
    const ferrule_tensor *shape = find_shape(ranges, point, input);
    range[point].rank = shape ? shape->rank : -1;
    for (int axis = 0; axis < range[point].rank; ++axis) range[point].extents[axis] = shape->dims[axis];
  }
  return range[MIN].rank >= 0;
}

bool range_holds(const Dims range[POINTS], const Dims *dims) {
  bool holds = dims->rank == range[MIN].rank;
  for (int axis = 0; holds && axis < dims->rank; ++axis)
    holds = dims->extents[axis] >= range[MIN].extents[axis] && dims->extents[axis] <= range[MAX].extents[axis];
  return holds;
}

size_t bytes_of(ferrule_dtype dtype, int32_t rank, const int64_t *extents) {
  size_t bytes = ferrule_dtype_size(dtype);
  for (int axis = 0; axis < rank; ++axis) bytes *= (size_t)extents[axis];
  return bytes;
}
