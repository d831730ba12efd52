#include "shapes.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

const char *const shape_options[POINTS] = {"min_shapes", "opt_shapes", "max_shapes"};

bool is_shape_option(const char *name) {
  for (int point = 0; point < POINTS; ++point)
    if (!strcmp(name, shape_options[point])) return true;
  return false;
}

static bool parse_dims(const char *at, const char *end, Dims *dims) {
  for (dims->rank = 0; dims->rank < MAX_RANK && isdigit((unsigned char)*at); ++at) {
    errno = 0;
    dims->extents[dims->rank++] = strtoll(at, (char **)&at, 10);
    if (errno || at == end || tolower((unsigned char)*at) != 'x') return !errno && at == end;
  }
  return false;
}

bool shape_list_next(const char **list, NamedShape *entry) {
  if (!*list || !**list) return false;
  const char *text = *list, *end = text + strcspn(text, ",");
  const char *colon = memrchr(text, ':', (size_t)(end - text));
  *entry = (NamedShape){.text = text, .length = (int)(end - text), .name_length = colon ? (int)(colon - text) : 0};
  if (!colon || !parse_dims(colon + 1, end, &entry->dims)) entry->dims.rank = -1;
  *list = end + strspn(end, ", ");
  return true;
}

bool shape_is_of(const NamedShape *entry, const char *input) {
  return (size_t)entry->name_length == strlen(input) && !strncmp(entry->text, input, strlen(input));
}

Dims shape_list_find(const char *list, const char *input) {
  Dims found = {.rank = -1};
  for (NamedShape entry; shape_list_next(&list, &entry);)
    if (shape_is_of(&entry, input)) found = entry.dims;
  return found;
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
