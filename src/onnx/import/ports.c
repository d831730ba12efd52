// The signature: the graph's inputs with their ranges and symbols, and its outputs.
#include <inttypes.h>

#include "onnx/import/importer.h"

typedef struct Span {
  int64_t min, opt, max;
} Span;

// An extent that varies. The axes that have the same name in the model share one.
typedef struct Dimension {
  const char *name;
  Span *spans; // for each profile
  bool *given; // by a range, in that profile
  Span usual;  // for the profiles that give none
  bool has_size;
  Size size;
} Dimension;

// A tensor that crosses the API.
typedef struct Entrance {
  const char *name;
  DType type;
  ferrule_value_kind kind;
  int rank; // -1 until it is known
  int64_t declared[MAX_RANK];
  const char *const *dimension_names; // may be NULL
  Dimension *dimensions[MAX_RANK];    // NULL for a declared extent
  const ShapeRange **ranges;          // for each profile; NULL where none is given
} Entrance;

typedef struct Entrances {
  Importer *importer;
  Vec(Entrance) all;
  int profile_count;
  Table named; // -> Dimension
} Entrances;

enum { MOST_PROFILES = 1024 };

const HostTensor *sample_of(const Importer *importer, const char *input) {
  const TensorSet *sample = &importer->options->sample;
  for (int i = 0; i < sample->count; ++i)
    if (!strcmp(sample->items[i].name, input)) return &sample->items[i].tensor;
  return NULL;
}

static const char *spell(Arena *arena, int rank, const int64_t *dims) {
  Text text = {.arena = arena};
  for (int axis = 0; axis < rank; ++axis) {
    if (axis) text_printf(&text, "x");
    text_printf(&text, dims[axis] < 0 ? "?" : "%" PRId64, dims[axis]);
  }
  return rank ? text_string(&text) : "scalar";
}

// The names of the tensors that stand for a value, in the order of datum_to_parts.
static const char *part_name(Arena *arena, const char *name, ferrule_value_kind kind, int part) {
  return arena_printf(arena, "%s%s", name, !part ? "" : part == 1 && kind_is_sequence(kind) ? ".shapes" : ".present");
}

static void list_entrances(Entrances *entrances, const OnnxValue *value) {
  Importer *importer = entrances->importer;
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
    parts[i].name = part_name(importer->arena, value->name, type->kind, i);
    parts[i].kind = type->kind;
    parts[i].ranges = arena_new(importer->scratch, const ShapeRange *, entrances->profile_count);
    vec_push(importer->scratch, &entrances->all, parts[i]);
  }
}

// ---- Ranges ----

static Entrance *find_entrance(Entrances *entrances, const char *name) {
  Text names = {.arena = entrances->importer->scratch};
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
         spell(arena, rank, dims), spell(arena, entrance->rank, entrance->declared));
}

static void attach_range(Entrances *entrances, const NamedRange *named) {
  Arena *scratch = entrances->importer->scratch;
  Entrance *entrance = find_entrance(entrances, named->input);
  const ShapeRange *range = &named->range;
  settle_rank(entrance, range->rank);
  for (int axis = 0; axis < range->rank && entrances->importer->options->override_extents; ++axis)
    if (range->min[axis] != entrance->declared[axis] || range->max[axis] != entrance->declared[axis])
      entrance->declared[axis] = -1;
  require_declared(scratch, entrance, range->rank, range->min);
  require_declared(scratch, entrance, range->rank, range->max);
  for (int axis = 0; axis < range->rank; ++axis)
    if (range->min[axis] < 0 || range->min[axis] > range->opt[axis] || range->opt[axis] > range->max[axis])
      fail(FERRULE_INVALID_ARGUMENT, "the shapes of input '%s' must grow from min to opt to max, but are %s, %s and %s",
           entrance->name, spell(scratch, range->rank, range->min), spell(scratch, range->rank, range->opt),
           spell(scratch, range->rank, range->max));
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
  const HostTensor *sample = sample_of(entrances->importer, shapes->name);
  const int64_t rank = range ? range->max[1] : sample && sample->rank == 2 ? sample->dims[1] : value->type.rank;
  if (rank < 0 || rank > MAX_RANK)
    fail(FERRULE_INVALID_ARGUMENT, "the rank of the elements of input '%s' is not known: give a shape for '%s'",
         value->name, shapes->name);
  shapes->declared[1] = rank;
}

// A few channels, first or last, and extents that vary between them and the batch.
static bool looks_like_a_picture(const Entrance *entrance) {
  enum { MOST_CHANNELS = 4 };
  const int64_t *dims = entrance->declared;
  if (entrance->rank < 4 || dims[2] >= 0) return false;
  const int64_t last = dims[entrance->rank - 1];
  return last < 0 ? dims[1] <= MOST_CHANNELS : last <= MOST_CHANNELS && dims[1] < 0;
}

static Span usual_span(const Entrance *entrance, int axis) {
  const int rank = entrance->rank;
  if (kind_is_sequence(entrance->kind)) return rank == 1 ? (Span){0, 1024, 1 << 24} : (Span){0, 4, 1024};
  if (!axis && rank > 1) return (Span){1, 1, 32};
  if (!looks_like_a_picture(entrance)) return (Span){1, 128, 512};
  if (axis == 1 && entrance->declared[rank - 1] < 0) return (Span){1, 3, 4};
  return rank == 4 ? (Span){32, 224, 1024} : (Span){8, 64, 256};
}

static Span span_of(const ShapeRange *range, int axis) {
  return (Span){range->min[axis], range->opt[axis], range->max[axis]};
}

static bool agrees(const Entrances *entrances, const Dimension *dimension, const Entrance *entrance, int axis) {
  for (int profile = 0; profile < entrances->profile_count; ++profile) {
    if (!entrance->ranges[profile] || !dimension->given[profile]) continue;
    const Span own = span_of(entrance->ranges[profile], axis);
    if (memcmp(&own, &dimension->spans[profile], sizeof own) != 0) return false;
  }
  return true;
}

static Dimension *dimension_for(Entrances *entrances, const Entrance *entrance, int axis) {
  Arena *scratch = entrances->importer->scratch;
  const char *name = entrance->dimension_names ? entrance->dimension_names[axis] : NULL;
  Dimension *dimension = name ? table_get_string(&entrances->named, name) : NULL;
  if (dimension && agrees(entrances, dimension, entrance, axis)) return dimension;
  if (dimension) {
    report_log(entrances->importer->options->reporter, FERRULE_LOG_WARNING,
               "the model names axis %d of input '%s' '%s', but it is given other extents than that dimension has "
               "elsewhere; they are treated as two dimensions",
               axis, entrance->name, name);
    name = NULL;
  }
  dimension = arena_new(scratch, Dimension, 1);
  *dimension = (Dimension){.name = name ? name : arena_printf(scratch, "%s[%d]", entrance->name, axis),
                           .spans = arena_new(scratch, Span, entrances->profile_count),
                           .given = arena_new(scratch, bool, entrances->profile_count),
                           .usual = usual_span(entrance, axis)};
  if (name) table_put_string(&entrances->named, name, dimension);
  return dimension;
}

static void find_dimensions(Entrances *entrances, Entrance *entrance) {
  const HostTensor *sample = sample_of(entrances->importer, entrance->name);
  if (sample) settle_rank(entrance, sample->rank);
  if (entrance->rank < 0)
    fail(FERRULE_INVALID_ARGUMENT, "the model does not declare the rank of input '%s': give its shape", entrance->name);
  if (sample && (sample->rank != entrance->rank || !entrances->importer->options->override_extents))
    require_declared(entrances->importer->scratch, entrance, sample->rank, sample->dims);
  for (int axis = 0; axis < entrance->rank; ++axis) {
    if (entrance->declared[axis] >= 0) continue;
    Dimension *dimension = entrance->dimensions[axis] = dimension_for(entrances, entrance, axis);
    for (int profile = 0; profile < entrances->profile_count; ++profile) {
      if (!entrance->ranges[profile]) continue;
      dimension->spans[profile] = span_of(entrance->ranges[profile], axis);
      dimension->given[profile] = true;
    }
    if (!sample) continue;
    const int64_t extent = sample->dims[axis];
    dimension->usual = (Span){min_i64(dimension->usual.min, extent), extent, max_i64(dimension->usual.max, extent)};
  }
}

static Span span_in(const Entrance *entrance, int axis, int profile) {
  const Dimension *dimension = entrance->dimensions[axis];
  if (!dimension) return (Span){entrance->declared[axis], entrance->declared[axis], entrance->declared[axis]};
  return dimension->given[profile] ? dimension->spans[profile] : dimension->usual;
}

static ShapeRange range_in(Entrances *entrances, const Entrance *entrance, int profile) {
  Arena *scratch = entrances->importer->scratch;
  ShapeRange range = {.rank = entrance->rank};
  bool chosen = false;
  int64_t room = MOST_TENSOR_ELEMENTS;
  for (int axis = 0; axis < range.rank; ++axis) {
    const Span span = span_in(entrance, axis, profile);
    range.min[axis] = span.min;
    range.opt[axis] = span.opt;
    range.max[axis] = span.max;
    chosen |= entrance->dimensions[axis] && !entrance->dimensions[axis]->given[profile];
    room /= max_i64(span.min, 1);
    if (!room || span.max > MOST_EXTENT)
      fail(FERRULE_LIMIT_EXCEEDED, "input '%s' has more than %" PRId64 " elements", entrance->name,
           MOST_TENSOR_ELEMENTS);
  }
  if (chosen)
    report_log(entrances->importer->options->reporter, FERRULE_LOG_INFO,
               "input '%s' has no shape range; using %s to %s, tuned for %s", entrance->name,
               spell(scratch, range.rank, range.min), spell(scratch, range.rank, range.max),
               spell(scratch, range.rank, range.opt));
  return range;
}

// ---- Values ----

static Size extent_of(Entrances *entrances, const Entrance *entrance, int axis) {
  Dimension *dimension = entrance->dimensions[axis];
  if (!dimension) return size_of(entrance->declared[axis]);
  if (dimension->has_size) return dimension->size;
  int64_t min = INT64_MAX, max = 0;
  for (int profile = 0; profile < entrances->profile_count; ++profile) {
    min = min_i64(min, span_in(entrance, axis, profile).min);
    max = max_i64(max, span_in(entrance, axis, profile).max);
  }
  SizePool *pool = entrances->importer->module->sizes;
  dimension->has_size = true;
  dimension->size = min == max ? size_of(min) : size_of_atom(symbol_create(pool, dimension->name, min, max, false));
  return dimension->size;
}

static Value *enter(Entrances *entrances, const Entrance *entrance) {
  Module *module = entrances->importer->module;
  Port port = {entrance->name, entrance->type, {0}, entrance->kind};
  for (int axis = 0; axis < entrance->rank; ++axis) shape_append(&port.shape, extent_of(entrances, entrance, axis));
  vec_push(module->arena, &module->signature.inputs, port);
  Value *value = op_input(module->graph, port.type, &port.shape);
  value->name = port.name;
  return widen_half(module->graph, value);
}

// Between a float and an integer there would have to be a scale.
static void require_exchangeable(const char *side, const char *name, const Carrier *own, DType type) {
  const DType held = held_type(own->declared);
  const bool alike = dtype_is_float(type) ? dtype_is_float(held) : dtype_is_integer(held);
  if (own->kind == FERRULE_TENSOR && alike && !dtype_is_storage_only(held)) return;
  fail(FERRULE_INVALID_ARGUMENT,
       "%s '%s' is %s, and cannot be made %s: a tensor of floats can only take another float type, and one of "
       "integers another integer type",
       side, name, own->kind == FERRULE_TENSOR ? dtype_name(own->declared) : "not a tensor", dtype_name(type));
}

static Datum enter_value(Entrances *entrances, const Entrance *first, const OnnxType *type) {
  Carrier layout = {type->kind, (DType)type->element, {.rank = first->rank}};
  if (kind_is_sequence(type->kind)) {
    layout.form.rank = (int)first[1].declared[1];
    for (int axis = 0; axis < layout.form.rank; ++axis) layout.form.extents[axis] = -1;
  }
  Value *parts[MOST_PARTS] = {enter(entrances, first)};
  for (int i = 1; i < carrier_part_count(&layout); ++i) parts[i] = enter(entrances, &first[i]);
  if (first->type != layout.declared) {
    require_exchangeable("input", first->name, &layout, first->type);
    Graph *g = entrances->importer->module->graph;
    parts[0] = widen_half(g, exchange_as(g, parts[0], layout.declared, "input", first->name));
  }
  parts[0]->name = first->name; // calibration caches know the converted value by it
  return datum_from_parts(entrances->importer->scratch, &layout, parts);
}

Datum *import_inputs(Importer *importer) {
  const OnnxGraph *graph = &importer->model->graph;
  const ImportOptions *options = importer->options;
  Entrances entrances = {.importer = importer, .profile_count = 1, .named.arena = importer->scratch};
  for (int i = 0; i < options->range_count; ++i) {
    const int profile = options->ranges[i].profile;
    if (profile < 0 || profile >= MOST_PROFILES)
      fail(FERRULE_INVALID_ARGUMENT, "profile %d is outside 0 to %d", profile, MOST_PROFILES - 1);
    if (profile >= entrances.profile_count) entrances.profile_count = profile + 1;
  }
  int *firsts = arena_new(importer->scratch, int, graph->input_count);
  for (int i = 0; i < graph->input_count; ++i) {
    firsts[i] = entrances.all.count;
    list_entrances(&entrances, &graph->inputs[i]);
  }
  for (int i = 0; i < options->range_count; ++i) attach_range(&entrances, &options->ranges[i]);
  for (int i = 0; i < graph->input_count; ++i)
    if (kind_is_sequence(graph->inputs[i].type.kind))
      settle_element_rank(&entrances, &entrances.all.items[firsts[i] + 1], &graph->inputs[i]);
  vec_each (entrance, &entrances.all) find_dimensions(&entrances, entrance);
  for (int profile = 0; profile < entrances.profile_count; ++profile) {
    ShapeRange *ranges = arena_new(importer->arena, ShapeRange, entrances.all.count);
    for (int i = 0; i < entrances.all.count; ++i) ranges[i] = range_in(&entrances, &entrances.all.items[i], profile);
    vec_push(importer->arena, &importer->module->signature.profiles, ranges);
  }
  Datum *inputs = arena_new(importer->scratch, Datum, graph->input_count);
  for (int i = 0; i < graph->input_count; ++i)
    inputs[i] = enter_value(&entrances, &entrances.all.items[firsts[i]], &graph->inputs[i].type);
  return inputs;
}

static Carrier output_layout(const OnnxValue *declared, const Datum *datum) {
  Carrier layout = carrier_of(datum);
  if (!declared->type.element) return layout;
  if (kind_is_sequence(declared->type.kind) != kind_is_sequence(layout.kind))
    fail(FERRULE_INVALID_MODEL, "output '%s' is %sa sequence, against its declaration", declared->name,
         kind_is_sequence(layout.kind) ? "" : "not ");
  if (declared->type.element != layout.declared)
    fail(FERRULE_INVALID_MODEL, "output '%s' is declared as %s, but the graph computes %s", declared->name,
         dtype_name((DType)declared->type.element), dtype_name(layout.declared));
  layout.kind = declared->type.kind;
  return layout;
}

void export_outputs(Importer *importer, const Datum *outputs) {
  const OnnxGraph *graph = &importer->model->graph;
  Module *module = importer->module;
  Vec(Value *) results = {0};
  for (int i = 0; i < graph->output_count; ++i) {
    const Carrier layout = output_layout(&graph->outputs[i], &outputs[i]);
    Value *parts[MOST_PARTS];
    datum_to_parts(module->graph, &outputs[i], &layout, parts);
    module->origin = parts[0]->node->origin;
    const DType exchanged = graph->outputs[i].exchanged;
    if (exchanged && exchanged != layout.declared) {
      require_exchangeable("output", graph->outputs[i].name, &layout, exchanged);
      parts[0] = exchange_as(module->graph, parts[0], exchanged, "output", graph->outputs[i].name);
    } else {
      parts[0] = narrow_to(module->graph, parts[0], layout.declared);
    }
    module->origin = (Origin){0};
    for (int part = 0; part < carrier_part_count(&layout); ++part) {
      const char *name = part_name(module->arena, graph->outputs[i].name, layout.kind, part);
      vec_push(module->arena, &module->signature.outputs,
               (Port){name, parts[part]->type, parts[part]->shape, layout.kind});
      vec_push(importer->scratch, &results, parts[part]);
    }
  }
  op_output(module->graph, results.items, results.count);
}
