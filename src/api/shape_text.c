// Lists of named shapes, as people write them in flags and configuration files.
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include "api/api.h"

typedef struct WrittenShape {
  const char *name; // NULL if it has none
  size_t name_length;
  int rank;
  int64_t dims[MAX_RANK];
} WrittenShape;

typedef struct Parsing {
  const char *text;
  ferrule_tensor **shapes;
  int32_t *count;
} Parsing;

static const char *skip_padding(const char *at) { return at + strspn(at, " \t\r\n()[]"); }

// Extents stand between x, X, a multiplication sign or blanks. A * is an end without a limit.
static void append_extents(WrittenShape *shape, const char *extents, const char *whole) {
  const char *at = skip_padding(extents);
  if (!strncmp(at, "scalar", strlen("scalar")) && !*skip_padding(at + strlen("scalar"))) return;
  bool expecting = true;
  while (isdigit((unsigned char)*at) || *at == '*') {
    if (shape->rank == MAX_RANK) fail(FERRULE_INVALID_ARGUMENT, "\"%s\" has more than %d axes", whole, MAX_RANK);
    char *end = (char *)at + 1;
    errno = 0;
    shape->dims[shape->rank++] = *at == '*' ? FERRULE_OPEN_EXTENT : strtoll(at, &end, 10);
    if (errno) fail(FERRULE_INVALID_ARGUMENT, "an extent of \"%s\" is too large", whole);
    at = skip_padding(end);
    const size_t sign = *at == 'x' || *at == 'X' ? 1 : !strncmp(at, "\xc3\x97", 2) ? 2 : 0;
    expecting = sign > 0;
    at = skip_padding(at + sign);
  }
  if (*at || expecting)
    fail(FERRULE_INVALID_ARGUMENT, "\"%s\" is not a shape; write whole numbers, as in data:1x3x224x224", whole);
}

// Without the blanks round it, and then without a pair of single quotes.
static void set_name(WrittenShape *shape, const char *start, const char *end) {
  while (start < end && isspace((unsigned char)*start)) ++start;
  while (start < end && isspace((unsigned char)end[-1])) --end;
  const bool quoted = end - start >= 2 && *start == '\'' && end[-1] == '\'';
  *shape = (WrittenShape){.name = start + quoted, .name_length = (size_t)(end - start) - (quoted ? 2 : 0)};
}

// Cuts the text at its first comma outside single quotes, as strsep would.
static char *take_part(char **rest) {
  char *part = *rest, *at = part;
  for (bool quoted = false; *at && (*at != ',' || quoted); ++at) quoted ^= *at == '\'';
  *rest = *at ? at + 1 : NULL;
  *at = 0;
  return part;
}

static ferrule_tensor *hand_over(const WrittenShape *shapes, int count, size_t name_bytes) {
  ferrule_tensor *tensors = heap_alloc((size_t)count * (sizeof *tensors + sizeof shapes->dims + 1) + name_bytes);
  int64_t(*dims)[MAX_RANK] = (void *)(tensors + count);
  char *names = (char *)(dims + count);
  for (int i = 0; i < count; ++i) {
    tensors[i] = (ferrule_tensor){.rank = shapes[i].rank, .dims = memcpy(dims[i], shapes[i].dims, sizeof *dims)};
    if (!shapes[i].name) continue;
    tensors[i].name = names;
    names = mempcpy(names, shapes[i].name, shapes[i].name_length);
    *names++ = 0;
  }
  return tensors;
}

static void parse(void *argument) {
  const Parsing *call = argument;
  api_require(call->text, "text");
  api_require((void *)call->shapes, "shapes");
  api_require(call->count, "count");
  Arena *scratch = arena_open();
  Vec(WrittenShape) shapes = {0};
  for (char *rest = arena_string(scratch, call->text); rest;) {
    const char *part = take_part(&rest), *extents = part + strlen(part);
    if (!part[strspn(part, " \t\r\n")]) continue;
    while (extents > part && extents[-1] != ':' && extents[-1] != '=') --extents;
    // A later part without a name goes on from the one before, as in data=1,3,224,224.
    if (extents > part || !shapes.count) vec_push(scratch, &shapes, (WrittenShape){0});
    if (extents > part) set_name(&shapes.items[shapes.count - 1], part, extents - 1);
    append_extents(&shapes.items[shapes.count - 1], extents, call->text);
  }
  *call->shapes = hand_over(shapes.items, shapes.count, strlen(call->text));
  *call->count = shapes.count;
  arena_close(scratch);
}

ferrule_status ferrule_parse_shapes(const char *text, ferrule_tensor **shapes, int32_t *count) {
  return api_call(parse, &(Parsing){text, shapes, count});
}
