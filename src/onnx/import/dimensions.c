#include "onnx/import/dimensions.h"

#include <inttypes.h>

#include "onnx/import/importer.h"

enum { MOST_PROFILES = 1024 };

const HostTensor *sample_of(const ImportOptions *options, const char *input) {
  for (int i = 0; i < options->sample.count; ++i)
    if (!strcmp(options->sample.items[i].name, input)) return &options->sample.items[i].tensor;
  return NULL;
}

const char *part_name(Arena *arena, const char *name, ferrule_value_kind kind, int part) {
  return arena_printf(arena, "%s%s", name, !part ? "" : part == 1 && kind_is_sequence(kind) ? ".shapes" : ".present");
}

static void list_entrances(Entrances *entrances, const OnnxValue *value) {
  const OnnxType *type = &value->type;
  if (!type->element) fail(FERRULE_INVALID_MODEL, "input '%s' has no element type", value->name);
  Entrance parts[MOST_PARTS] = {
      {.type = value->exchanged ? value->exchanged : (DType)type->element, .rank = 1, .declared = {-1}}};
  int count = 1;
  if (kind_is_sequence(type->kind)) {
    parts[count++] = (Entrance){.type = DTYPE_I64, .rank = 2, .declared = {-1, -1}};
  } else {
    parts[0].rank = type->rank;
    parts[0].dimension_names = type->names;
    for (int axis = 0; axis < type->rank; ++axis) parts[0].declared[axis] = type->dims[axis];
  }
  if (kind_is_optional(type->kind)) parts[count++] = (Entrance){.type = DTYPE_BOOL};
  for (int i = 0; i < count; ++i) {
    parts[i].name = part_name(entrances->arena, value->name, type->kind, i);
    parts[i].kind = type->kind;
    parts[i].ranges = arena_new(entrances->arena, const ShapeRange *, entrances->profile_count);
    vec_push(entrances->arena, &entrances->all, parts[i]);
  }
}

// ---- Ranges ----

static Entrance *find_entrance(Entrances *entrances, const char *name) {
  Text names = {.arena = entrances->arena};
  vec_each (entrance, &entrances->all) {
    if (!strcmp(entrance->name, name)) return entrance;
  }
  vec_each (entrance, &entrances->all) text_printf(&names, "%s'%s'", names.length ? ", " : "", entrance->name);
  fail(FERRULE_INVALID_ARGUMENT, "a shape is given for '%s', but the model's inputs are: %s", name,
       names.length ? text_string(&names) : "none");
}

static void settle_rank(Entrance *entrance, int rank) {
  if (entrance->rank >= 0) return;
  entrance->rank = rank;
  for (int axis = 0; axis < rank; ++axis) entrance->declared[axis] = -1;
}

static void require_declared(Arena *arena, const Entrance *entrance, int rank, const int64_t *dims) {
  bool fits = rank == entrance->rank;
  for (int axis = 0; axis < rank && fits; ++axis)
    fits = entrance->declared[axis] < 0 || entrance->declared[axis] == dims[axis];
  if (!fits)
    fail(FERRULE_INVALID_ARGUMENT, "input '%s' is given the shape %s, but the model declares %s", entrance->name,
         extents_spell(arena, rank, dims), extents_spell(arena, entrance->rank, entrance->declared));
}

static void attach_range(Entrances *entrances, const NamedRange *named) {
  Arena *scratch = entrances->arena;
  Entrance *entrance = find_entrance(entrances, named->input);
  const ShapeRange *range = &named->range;
  settle_rank(entrance, range->rank);
  for (int axis = 0; axis < range->rank && entrances->options->override_extents; ++axis)
    if (range->min[axis] != entrance->declared[axis] || range->max[axis] != entrance->declared[axis])
      entrance->declared[axis] = -1;
  require_declared(scratch, entrance, range->rank, range->min);
  require_declared(scratch, entrance, range->rank, range->max);
  for (int axis = 0; axis < range->rank; ++axis)
    if (range->min[axis] < 0 || range->min[axis] > range->opt[axis] || range->opt[axis] > range->max[axis])
      fail(FERRULE_INVALID_ARGUMENT, "the shapes of input '%s' must grow from min to opt to max, but are %s, %s and %s",
           entrance->name, extents_spell(scratch, range->rank, range->min),
           extents_spell(scratch, range->rank, range->opt), extents_spell(scratch, range->rank, range->max));
  entrance->ranges[named->profile] = range;
}

static const ShapeRange *first_range(const Entrances *entrances, const Entrance *entrance) {
  for (int profile = 0; profile < entrances->profile_count; ++profile)
    if (entrance->ranges[profile]) return entrance->ranges[profile];
  return NULL;
}

// The rank of a sequence's elements is the width of its table of shapes, which cannot vary.
static void settle_element_rank(Entrances *entrances, Entrance *shapes, const OnnxValue *value) {
  const ShapeRange *range = first_range(entrances, shapes);
  const HostTensor *sample = sample_of(entrances->options, shapes->name);
  const int64_t rank = range ? range->max[1] : sample && sample->rank == 2 ? sample->dims[1] : value->type.rank;
  if (rank < 0 || rank > MAX_RANK)
    fail(FERRULE_INVALID_ARGUMENT, "the rank of the elements of input '%s' is not known: give a shape for '%s'",
         value->name, shapes->name);
  shapes->declared[1] = rank;
}

// ---- Dimensions ----

static Span span_of(const ShapeRange *range, int axis) {
  return (Span){range->min[axis], range->opt[axis], range->max[axis]};
}

static bool same_span(Span a, Span b) { return a.min == b.min && a.opt == b.opt && a.max == b.max; }

static bool agrees(const Entrances *entrances, const Dimension *dimension, const Entrance *entrance, int axis) {
  for (int profile = 0; profile < entrances->profile_count; ++profile) {
    const Extents *known = &dimension->extents[profile];
    if (entrance->ranges[profile] && known->given && !same_span(span_of(entrance->ranges[profile], axis), known->span))
      return false;
  }
  return true;
}

static Dimension *dimension_for(Entrances *entrances, const Entrance *entrance, int axis) {
  Arena *arena = entrances->arena;
  const char *name = entrance->dimension_names ? entrance->dimension_names[axis] : NULL;
  if (name && is_placeholder_name(name)) name = NULL;
  Dimension *dimension = name ? table_get_string(&entrances->named, name) : NULL;
  if (dimension && agrees(entrances, dimension, entrance, axis)) return dimension;
  if (dimension) {
    report_log(entrances->options->reporter, FERRULE_LOG_WARNING,
               "the model names axis %d of input '%s' '%s', but it is given other extents than that dimension has "
               "elsewhere; they are treated as two dimensions",
               axis, entrance->name, name);
    name = NULL;
  }
  dimension = arena_new(arena, Dimension, 1);
  *dimension = (Dimension){.name = name ? name : arena_printf(arena, "%s[%d]", entrance->name, axis),
                           .sampled = -1,
                           .extents = arena_new(arena, Extents, entrances->profile_count)};
  if (name) table_put_string(&entrances->named, name, dimension);
  vec_push(arena, &entrances->dimensions, dimension);
  return dimension;
}

static void find_dimensions(Entrances *entrances, Entrance *entrance) {
  const HostTensor *sample = sample_of(entrances->options, entrance->name);
  if (sample) settle_rank(entrance, sample->rank);
  if (entrance->rank < 0)
    fail(FERRULE_INVALID_ARGUMENT, "the model does not declare the rank of input '%s': give its shape", entrance->name);
  if (sample && (sample->rank != entrance->rank || !entrances->options->override_extents))
    require_declared(entrances->arena, entrance, sample->rank, sample->dims);
  for (int axis = 0; axis < entrance->rank; ++axis) {
    if (entrance->declared[axis] >= 0) continue;
    Dimension *dimension = entrance->dimensions[axis] = dimension_for(entrances, entrance, axis);
    for (int profile = 0; profile < entrances->profile_count; ++profile)
      if (entrance->ranges[profile])
        dimension->extents[profile] = (Extents){.span = span_of(entrance->ranges[profile], axis), .given = true};
    if (sample) dimension->sampled = sample->dims[axis];
  }
}

static Span sum_of_spans(Dimension *const *terms, int count, int profile) {
  Span sum = {0};
  for (int i = 0; i < count; ++i) {
    const Span term = dimension_span(terms[i], profile);
    const bool open = sum.max == OPEN_EXTENT || term.max == OPEN_EXTENT;
    sum = (Span){checked_add(sum.min, term.min), checked_add(sum.opt, term.opt),
                 open ? OPEN_EXTENT : checked_add(sum.max, term.max)};
  }
  sum.max = max_i64(sum.max, sum.opt);
  return sum;
}

Span dimension_span(const Dimension *dimension, int profile) {
  const Extents *own = &dimension->extents[profile];
  if (!dimension->terms.count) return own->span;
  const Span sum = sum_of_spans(dimension->terms.items, dimension->terms.count, profile);
  if (!own->given || dimension->terms.count == 1) return sum;
  return (Span){min_i64(max_i64(sum.min, own->span.min), sum.opt), sum.opt,
                max_i64(min_i64(sum.max, own->span.max), sum.opt)};
}

bool dimension_define(const Entrances *entrances, Dimension *dimension, Dimension *const *terms, int count) {
  for (int profile = 0; profile < entrances->profile_count; ++profile) {
    const Extents *own = &dimension->extents[profile];
    const Span sum = sum_of_spans(terms, count, profile);
    if ((own->given || dimension->sampled >= 0) && own->span.opt != sum.opt) return false;
    if (own->given && count == 1 && !same_span(own->span, sum)) return false;
  }
  for (int i = 0; i < count; ++i) vec_push(entrances->arena, &dimension->terms, terms[i]);
  return true;
}

Entrances *entrances_create(Arena *arena, const OnnxModel *model, const ImportOptions *options) {
  const OnnxGraph *graph = &model->graph;
  Entrances *entrances = arena_new(arena, Entrances, 1);
  *entrances =
      (Entrances){.arena = arena, .model = model, .options = options, .profile_count = 1, .named.arena = arena};
  for (int i = 0; i < options->range_count; ++i) {
    const int profile = options->ranges[i].profile;
    if (profile < 0 || profile >= MOST_PROFILES)
      fail(FERRULE_INVALID_ARGUMENT, "profile %d is outside 0 to %d", profile, MOST_PROFILES - 1);
    if (profile >= entrances->profile_count) entrances->profile_count = profile + 1;
  }
  entrances->firsts = arena_new(arena, int, graph->input_count);
  for (int i = 0; i < graph->input_count; ++i) {
    entrances->firsts[i] = entrances->all.count;
    list_entrances(entrances, &graph->inputs[i]);
  }
  for (int i = 0; i < options->range_count; ++i) attach_range(entrances, &options->ranges[i]);
  for (int i = 0; i < graph->input_count; ++i)
    if (kind_is_sequence(graph->inputs[i].type.kind))
      settle_element_rank(entrances, &entrances->all.items[entrances->firsts[i] + 1], &graph->inputs[i]);
  vec_each (entrance, &entrances->all) find_dimensions(entrances, entrance);
  choose_usual_spans(entrances);
  return entrances;
}

// ---- The signature ----

static ShapeRange range_in(const Entrance *entrance, int profile) {
  ShapeRange range = {.rank = entrance->rank};
  int64_t room = MOST_TENSOR_ELEMENTS;
  for (int axis = 0; axis < range.rank; ++axis) {
    const int64_t declared = entrance->declared[axis];
    const Dimension *dimension = entrance->dimensions[axis];
    const Span span = dimension ? dimension_span(dimension, profile) : (Span){declared, declared, declared};
    range.min[axis] = span.min;
    range.opt[axis] = span.opt;
    range.max[axis] = span.max;
    room /= max_i64(span.min, 1);
    if (!room || span.max > MOST_EXTENT)
      fail(FERRULE_LIMIT_EXCEEDED, "input '%s' has more than %" PRId64 " elements", entrance->name,
           MOST_TENSOR_ELEMENTS);
  }
  return range;
}

static Size size_of_dimension(const Entrances *entrances, Dimension *dimension, SizePool *pool) {
  if (dimension->has_size) return dimension->size;
  dimension->has_size = true;
  dimension->size = size_of(0);
  vec_each (term, &dimension->terms)
    dimension->size = size_add(dimension->size, size_of_dimension(entrances, *term, pool));
  if (dimension->terms.count) return dimension->size;
  int64_t min = INT64_MAX, max = 0;
  for (int profile = 0; profile < entrances->profile_count; ++profile) {
    min = min_i64(min, dimension->extents[profile].span.min);
    max = max_i64(max, dimension->extents[profile].span.max);
  }
  dimension->size = min == max ? size_of(min) : size_of_atom(symbol_create(pool, dimension->name, min, max, false));
  return dimension->size;
}

static void declare_limits(Module *module, const Dimension *dimension, ShapeLimit place) {
  while (dimension->terms.count == 1) dimension = dimension->terms.items[0];
  for (int upper = 0; upper < 2 && !dimension->terms.count; ++upper) {
    const Bound *bound = &dimension->extents[place.profile].bounds[upper];
    if (!bound->reason) continue;
    place.upper = upper;
    place.asked = bound->asked;
    place.reason = arena_string(module->arena, bound->reason);
    vec_push(module->arena, &module->signature.limits, place);
  }
}

void entrances_declare(Entrances *entrances, Module *module) {
  for (int profile = 0; profile < entrances->profile_count; ++profile) {
    ShapeRange *ranges = arena_new(module->arena, ShapeRange, entrances->all.count);
    for (int i = 0; i < entrances->all.count; ++i) {
      const Entrance *entrance = &entrances->all.items[i];
      ranges[i] = range_in(entrance, profile);
      for (int axis = 0; axis < entrance->rank; ++axis)
        if (entrance->dimensions[axis])
          declare_limits(module, entrance->dimensions[axis],
                         (ShapeLimit){.profile = profile, .input = i, .axis = axis});
    }
    vec_push(module->arena, &module->signature.profiles, ranges);
  }
  vec_each (dimension, &entrances->dimensions) (*dimension)->has_size = false;
  vec_each (entrance, &entrances->all) {
    Port port = {arena_string(module->arena, entrance->name), entrance->type, {0}, entrance->kind};
    for (int axis = 0; axis < entrance->rank; ++axis) {
      Dimension *dimension = entrance->dimensions[axis];
      shape_append(&port.shape, dimension ? size_of_dimension(entrances, dimension, module->sizes)
                                          : size_of(entrance->declared[axis]));
    }
    vec_push(module->arena, &module->signature.inputs, port);
  }
}

static bool is_given(const Entrance *entrance, int profile) {
  for (int axis = 0; axis < entrance->rank; ++axis)
    if (entrance->dimensions[axis] && !entrance->dimensions[axis]->extents[profile].given) return false;
  return true;
}

void entrances_report(const Entrances *entrances, const Signature *signature) {
  Reporter *reporter = entrances->options->reporter;
  Arena *arena = entrances->arena;
  for (int profile = 0; profile < entrances->profile_count; ++profile)
    for (int i = 0; i < entrances->all.count; ++i) {
      const ShapeRange *range = &signature->profiles.items[profile][i];
      if (!is_given(&entrances->all.items[i], profile))
        report_log(reporter, FERRULE_LOG_INFO, "input '%s' has no shape range; using %s, tuned for %s",
                   entrances->all.items[i].name, range_spell(arena, range),
                   extents_spell(arena, range->rank, range->opt));
    }
  Table said = {.arena = arena};
  vec_each (limit, &signature->limits) {
    const Entrance *entrance = &entrances->all.items[limit->input];
    const Extents *extents = &entrance->dimensions[limit->axis]->extents[limit->profile];
    if (table_get_pointer(&said, &extents->bounds[limit->upper])) continue;
    table_put_pointer(&said, &extents->bounds[limit->upper], limit);
    const ShapeRange *range = &signature->profiles.items[limit->profile][limit->input];
    report_log(reporter, extents->given ? FERRULE_LOG_WARNING : FERRULE_LOG_VERBOSE,
               "the range of axis %d of input '%s' %s at %" PRId64 ", since the model takes nothing %s that: %s",
               limit->axis, entrance->name, limit->upper ? "ends" : "starts",
               (limit->upper ? range->max : range->min)[limit->axis], limit->upper ? "above" : "below", limit->reason);
  }
}
