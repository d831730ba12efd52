#include "cli/shapes.h"

#include <string.h>

enum { MAX_PROFILES = 1024 };

void shapes_parse(Arena *arena, const char *text, ShapeFlag common, ShapeFlags *shapes) {
  ferrule_tensor *parsed;
  int32_t count;
  const ferrule_status status = ferrule_parse_shapes(text, &parsed, &count);
  if (status == FERRULE_INVALID_ARGUMENT) refuse_usage("%s: %s", common.flag, ferrule_last_error());
  check(status);
  arena_defer(arena, ferrule_free, parsed);
  if (!count) refuse_usage("%s: \"%s\" is not a shape", common.flag, text);
  for (const ferrule_tensor *shape = parsed; shape < parsed + count; shape++) {
    common.pattern = shape->name;
    common.rank = shape->rank;
    common.dims = shape->dims;
    vec_push(arena, shapes, common);
  }
}

bool shape_equals(const ShapeFlag *shape, int rank, const int64_t *dims) {
  return shape->rank == rank && (!rank || !memcmp(shape->dims, dims, (size_t)rank * sizeof *dims));
}

int infos_find(TensorInfos infos, const char *name) {
  for (int i = 0; i < infos.count; i++)
    if (!strcmp(infos.items[i].name, name)) return i;
  return -1;
}

const char *infos_names(Arena *arena, TensorInfos infos) {
  const char *names = infos.count ? "" : "none";
  for (int i = 0; i < infos.count; i++)
    names = arena_printf(arena, "%s%s'%s'", names, i ? ", " : "", infos.items[i].name);
  return names;
}

bool wildcard_matches(const char *pattern, const char *name) {
  const char *star = strchr(pattern, '*');
  if (!star) return !strcmp(pattern, name);
  size_t before = (size_t)(star - pattern), after = strlen(star + 1), length = strlen(name);
  return length >= before + after && !strncmp(name, pattern, before) && !strcmp(name + length - after, star + 1);
}

// 0 for no match, 1 for one through a wildcard, 2 for an exact one.
static int match_strength(const ShapeFlag *shape, TensorInfos inputs, int input) {
  const char *name = inputs.items[input].name, *pattern = shape->pattern;
  if (pattern ? !strcmp(pattern, name) : input == 0) return 2;
  return pattern && wildcard_matches(pattern, name);
}

const ShapeFlag *shapes_find(const Settings *settings, TensorInfos inputs, int input, ShapeRole role, int profile) {
  const ShapeFlag *found = NULL;
  int strongest = 1;
  for (int i = 0; i < settings->shapes.count; i++) {
    const ShapeFlag *shape = &settings->shapes.items[i];
    int strength = shape->role == role && shape->profile == profile ? match_strength(shape, inputs, input) : 0;
    if (strength < strongest) continue;
    strongest = strength;
    found = shape;
  }
  return found;
}

void shapes_check(const Settings *settings, TensorInfos inputs) {
  Arena *arena = settings->arena;
  for (int i = 0; i < settings->shapes.count; i++) {
    const ShapeFlag *shape = &settings->shapes.items[i];
    if (shape->profile >= MAX_PROFILES) refuse_usage("an engine has at most %d profiles", MAX_PROFILES);
    bool matched = false;
    for (int input = 0; input < inputs.count; input++) {
      const ferrule_tensor_info *info = &inputs.items[input];
      const int strength = match_strength(shape, inputs, input);
      const ShapeFlag *chosen = shapes_find(settings, inputs, input, shape->role, shape->profile);
      matched |= strength > 0;
      if (!strength || strength < match_strength(chosen, inputs, input)) continue;
      if (!shape_equals(shape, chosen->rank, chosen->dims))
        refuse_usage("%s gives input '%s' both the shape %s and %s", shape->flag, info->name,
                     shape_text(arena, shape->rank, shape->dims), shape_text(arena, chosen->rank, chosen->dims));
      if (info->kind == FERRULE_TENSOR && info->rank >= 0 && info->rank != shape->rank)
        refuse("%s gives input '%s' the shape %s, but its shape is %s", shape->flag, info->name,
               shape_text(arena, shape->rank, shape->dims), shape_text(arena, info->rank, info->dims));
    }
    if (!matched)
      refuse("%s: there is no input '%s'; the inputs are %s", shape->flag, shape->pattern ? shape->pattern : "",
             infos_names(arena, inputs));
  }
}

static Span *spans_find(Spans spans, const char *name) {
  for (int i = 0; i < spans.count; i++)
    if (!strcmp(spans.items[i].name, name)) return &spans.items[i];
  return NULL;
}

static void lower_to(int64_t *dims, const int64_t *other, int rank) {
  for (int axis = 0; axis < rank; axis++)
    if (other[axis] < dims[axis]) dims[axis] = other[axis];
}

static void raise_to(int64_t *dims, const int64_t *other, int rank) {
  for (int axis = 0; axis < rank; axis++)
    if (other[axis] > dims[axis]) dims[axis] = other[axis];
}

void spans_cover(Arena *arena, Spans *spans, const ferrule_tensor *tensor) {
  if (tensor->rank > MAX_RANK) refuse("input '%s' has more than %d axes", tensor->name, MAX_RANK);
  Span *span = spans_find(*spans, tensor->name);
  if (!span) {
    vec_push(arena, spans, (Span){.name = arena_string(arena, tensor->name), .rank = tensor->rank});
    span = &spans->items[spans->count - 1];
    for (int role = shape_min; role <= shape_max; role++) raise_to(span->dims[role], tensor->dims, tensor->rank);
  }
  if (span->rank != tensor->rank)
    refuse("input '%s' is given with %d axes and with %d, and an engine takes one rank", tensor->name, span->rank,
           tensor->rank);
  lower_to(span->dims[shape_min], tensor->dims, span->rank);
  raise_to(span->dims[shape_max], tensor->dims, span->rank);
}

static void set_range(ferrule_options *options, int profile, const Span *range) {
  check(ferrule_options_set_shape_range(options, profile, range->name, range->rank, range->dims[shape_min],
                                        range->dims[shape_opt], range->dims[shape_max]));
}

// Returns false if the flags say nothing of this input. `span` may be NULL.
static bool set_flagged_range(const Settings *settings, TensorInfos inputs, int input, int profile, const Span *span,
                              ferrule_options *options) {
  const ShapeFlag *given[3];
  for (int role = shape_min; role <= shape_max; role++)
    given[role] = shapes_find(settings, inputs, input, (ShapeRole)role, profile);
  const ShapeFlag *opt = given[shape_opt] ? given[shape_opt] : given[shape_max] ? given[shape_max] : given[shape_min];
  if (!opt) return false;
  Span range = {.name = inputs.items[input].name, .rank = opt->rank};
  for (int role = shape_min; role <= shape_max; role++) {
    const ShapeFlag *shape = given[role] ? given[role] : opt;
    if (shape->rank != opt->rank) refuse("%s and %s give '%s' different ranks", shape->flag, opt->flag, range.name);
    raise_to(range.dims[role], shape->dims, range.rank);
    // An open end says nothing of where the range starts.
    for (int axis = 0; axis < range.rank && role != shape_max && shape == given[shape_max]; axis++)
      if (shape->dims[axis] == FERRULE_OPEN_EXTENT)
        range.dims[role][axis] = role == shape_opt && range.dims[shape_min][axis] ? range.dims[shape_min][axis] : 1;
  }
  if (span && span->rank == range.rank) {
    if (opt == given[shape_min]) raise_to(range.dims[shape_opt], span->dims[shape_opt], range.rank);
    if (!given[shape_min]) lower_to(range.dims[shape_min], span->dims[shape_min], range.rank);
    if (!given[shape_max]) raise_to(range.dims[shape_max], span->dims[shape_max], range.rank);
  }
  set_range(options, profile, &range);
  return true;
}

void shapes_set_ranges(const Settings *settings, TensorInfos inputs, Spans spans, ferrule_options *options) {
  int profiles = 1;
  for (int i = 0; i < settings->shapes.count; i++)
    if (settings->shapes.items[i].profile >= profiles) profiles = settings->shapes.items[i].profile + 1;
  for (int profile = 0; profile < profiles; profile++) {
    for (int input = 0; input < inputs.count; input++) {
      const Span *span = spans_find(spans, inputs.items[input].name);
      if (!set_flagged_range(settings, inputs, input, profile, profiles == 1 ? span : NULL, options) && span)
        set_range(options, profile, span);
    }
    // The parts of sequences and optionals, which the model does not list.
    for (int i = 0; i < spans.count; i++)
      if (infos_find(inputs, spans.items[i].name) < 0) set_range(options, profile, &spans.items[i]);
  }
}
