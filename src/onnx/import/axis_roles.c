// What each axis stands for, going by its name, its place and the nodes that read it, and the span that this suggests.
// A role decides the tuned extent, and whether the axis may be empty. It never sets an upper limit.
#include <strings.h>

#include "onnx/import/dimensions.h"

enum { MOST_CHANNELS = 4, MOST_TERMS = 8 };

bool is_placeholder_name(const char *name) {
  static const char *const words[] = {"none", "null", "nil", "unk", "unknown", "any", "dynamic", "dyn", "variable"};
  for (int i = 0; i < COUNT_OF(words); ++i)
    if (!strcasecmp(name, words[i])) return true;
  return !name[strspn(name, "?*_-. ")] || !strcmp(name, "-1");
}

// `words` has a bar after each.
static bool mentions(const char *name, const char *words) {
  for (const char *word = words; *word; word = strchr(word, '|') + 1)
    for (const char *at = name; *at; ++at)
      if (!strncasecmp(at, word, strcspn(word, "|"))) return true;
  return false;
}

// ---- Pasts ----

static bool takes_a_past(const OnnxNode *node, int index) {
  static const struct {
    const char *op_type, *domain;
    int first, last;
  } pasts[] = {{"Attention", "", 4, 5},
               {"Attention", "com.microsoft", 4, 4},
               {"MultiHeadAttention", "com.microsoft", 6, 7},
               {"GroupQueryAttention", "com.microsoft", 3, 4}};
  for (int i = 0; i < COUNT_OF(pasts); ++i)
    if (index >= pasts[i].first && index <= pasts[i].last && !strcmp(node->op_type, pasts[i].op_type) &&
        !strcmp(node->domain, pasts[i].domain))
      return true;
  return false;
}

static bool is_output_of(const OnnxGraph *graph, const char *name) {
  for (int i = 0; i < graph->output_count; ++i)
    if (!strcmp(graph->outputs[i].name, name)) return true;
  return false;
}

// The axis along which the node appends to its input, or -1.
static int64_t appended_axis(const OnnxGraph *graph, const OnnxNode *node, int index, int rank) {
  if (takes_a_past(node, index)) return rank - 2;
  if (index || node->input_count != 2 || !node->output_count || strcmp(node->op_type, "Concat") != 0 ||
      !strcmp(node->inputs[0], node->inputs[1]))
    return -1;
  for (int i = 0; i < node->attribute_count; ++i) {
    const int64_t axis = node->attributes[i].integer + (node->attributes[i].integer < 0 ? rank : 0);
    if (!strcmp(node->attributes[i].name, "axis") && is_output_of(graph, node->outputs[0])) return axis;
  }
  return -1;
}

static void find_pasts(const Table *entrances, const OnnxGraph *graph) {
  for (const OnnxNode *node = graph->nodes; node && node < graph->nodes + graph->node_count; ++node) {
    for (int i = 0; i < node->input_count; ++i) {
      const Entrance *entrance = table_get_string(entrances, node->inputs[i]);
      const int64_t axis = entrance ? appended_axis(graph, node, i, entrance->rank) : -1;
      if (axis >= 0 && axis < entrance->rank && entrance->dimensions[axis])
        entrance->dimensions[axis]->role = AXIS_PAST;
    }
    for (int i = 0; i < node->attribute_count; ++i)
      if (node->attributes[i].graph) find_pasts(entrances, node->attributes[i].graph);
  }
}

// ---- Roles ----

// The axis of a picture's or a volume's few channels, or -1.
static int channel_axis(const Entrance *entrance) {
  const int64_t *dims = entrance->declared;
  const int rank = entrance->rank, first = rank > 3;
  if (rank < 3 || rank > 5 || (!dtype_is_float(entrance->type) && entrance->type != DTYPE_U8) ||
      mentions(entrance->name, "attention|attn|past|cache|"))
    return -1;
  if (dims[rank - 1] < 0 && dims[rank - 2] < 0)
    return (rank == 3 ? dims[first] == 3 : dims[first] <= MOST_CHANNELS) ? first : -1;
  const bool last = rank == 3 ? dims[2] == 3 && mentions(entrance->name, "im|") : dims[rank - 1] <= MOST_CHANNELS;
  return last && dims[rank - 1] >= 0 && dims[rank - 2] < 0 && dims[rank - 3] < 0 ? rank - 1 : -1;
}

static bool is_sound(const Entrance *entrance, int axis, const char *name) {
  static const char words[] = "audio|wav|pcm|samples|input_values|";
  return dtype_is_float(entrance->type) && axis == entrance->rank - 1 && entrance->rank <= 3 &&
         (mentions(name, words) || mentions(entrance->name, words));
}

static AxisRole role_of(const Entrance *entrance, int axis) {
  const char *name =
      entrance->dimension_names && entrance->dimension_names[axis] ? entrance->dimension_names[axis] : "";
  const int rank = entrance->rank, channels = channel_axis(entrance);
  if (kind_is_sequence(entrance->kind)) return rank == 1 ? AXIS_SEQUENCE_ELEMENTS : AXIS_SEQUENCE_COUNT;
  if (mentions(name, "batch|")) return AXIS_BATCH;
  if (mentions(name, "past|cache|") && !strchr(name, '+')) return AXIS_PAST;
  if (!axis && rank > 1 && !(rank == 3 && channels >= 0) && !mentions(name, "len|time|seq|frames|")) return AXIS_BATCH;
  if (channels >= 0) return axis == channels ? AXIS_CHANNELS : rank < 5 ? AXIS_PICTURE_SIDE : AXIS_VOLUME_SIDE;
  if (mentions(entrance->name, "past|cache|") && rank > 2) return AXIS_CACHED;
  return is_sound(entrance, axis, name) ? AXIS_SOUND : AXIS_LENGTH;
}

static Span usual_span(const Dimension *dimension) {
  static const int64_t tuned[] = {
      [AXIS_CACHED] = 128,       [AXIS_LENGTH] = 128,  [AXIS_CHANNELS] = 3,       [AXIS_VOLUME_SIDE] = 64,
      [AXIS_PICTURE_SIDE] = 224, [AXIS_SOUND] = 16000, [AXIS_SEQUENCE_COUNT] = 4, [AXIS_SEQUENCE_ELEMENTS] = 1024,
      [AXIS_BATCH] = 1,          [AXIS_PAST] = 128};
  const AxisRole role = dimension->role;
  const bool may_be_empty = role == AXIS_CACHED || role == AXIS_PAST || role == AXIS_SEQUENCE_COUNT ||
                            role == AXIS_SEQUENCE_ELEMENTS || !dimension->sampled;
  const int64_t opt = dimension->sampled >= 0 ? dimension->sampled : tuned[role];
  return (Span){!may_be_empty, opt, max_i64(opt, OPEN_EXTENT)};
}

// ---- Relations between names ----

static void tune_for(const Entrances *entrances, Dimension *dimension, const Dimension *a, const Dimension *b,
                     int64_t more) {
  for (int profile = 0; profile < entrances->profile_count && dimension->sampled < 0; ++profile) {
    Extents *extents = &dimension->extents[profile];
    const int64_t opt = (a ? a->extents[profile].span.opt : 0) + (b ? b->extents[profile].span.opt : 0) + more;
    if (!extents->given) extents->span.opt = min_i64(max_i64(opt, extents->span.min), extents->span.max);
  }
}

// A decoder mostly takes one new token at a time, and its mask covers the past as well.
static void tune_for_decoding(Entrances *entrances, const Dimension *past) {
  static const char prefix[] = "past_";
  if (strncmp(past->name, prefix, strlen(prefix)) != 0) return;
  const char *rest = past->name + strlen(prefix);
  Dimension *new = table_get_string(&entrances->named, rest);
  Dimension *total = table_get_string(&entrances->named, arena_printf(entrances->arena, "total_%s", rest));
  // Exporters write this whatever the number of new tokens, so it is no more than a hint.
  Dimension *next = table_get_string(&entrances->named, arena_printf(entrances->arena, "%s + 1", past->name));
  if (new) tune_for(entrances, new, NULL, NULL, 1);
  if (total) tune_for(entrances, total, past, new, !new);
  if (next) tune_for(entrances, next, past, new, !new);
}

// The dimensions that a name such as "a + b" adds up. Returns 0 for any other name.
static int terms_in_name(Entrances *entrances, const char *name, Dimension **terms) {
  int count = 0;
  for (const char *at = name; strchr(name, '+'); ++at) {
    at += strspn(at, " ");
    const size_t whole = strcspn(at, "+");
    size_t length = whole;
    while (length && at[length - 1] == ' ') --length;
    if (count == MOST_TERMS || !(terms[count++] = table_get(&entrances->named, at, length))) return 0;
    at += whole;
    if (!*at) break;
  }
  return count;
}

// A merged decoder's first step ignores its past, which may then have any length.
static bool may_ignore_inputs(const Table *entrances, const OnnxGraph *graph) {
  for (const OnnxNode *node = graph->nodes; node && node < graph->nodes + graph->node_count; ++node)
    if (!strcmp(node->op_type, "If") && node->input_count && table_get_string(entrances, node->inputs[0])) return true;
  return false;
}

void choose_usual_spans(Entrances *entrances) {
  Table by_name = {.arena = entrances->arena};
  vec_each (entrance, &entrances->all) {
    table_put_string(&by_name, entrance->name, entrance);
    for (int axis = 0; axis < entrance->rank; ++axis) {
      Dimension *dimension = entrance->dimensions[axis];
      if (dimension && role_of(entrance, axis) > dimension->role) dimension->role = role_of(entrance, axis);
    }
  }
  if (!entrances->dimensions.count) return;
  find_pasts(&by_name, &entrances->model->graph);
  vec_each (dimension, &entrances->dimensions)
    for (int profile = 0; profile < entrances->profile_count; ++profile)
      if (!(*dimension)->extents[profile].given) (*dimension)->extents[profile].span = usual_span(*dimension);
  vec_each (dimension, &entrances->dimensions) tune_for_decoding(entrances, *dimension);
  const bool loosely = may_ignore_inputs(&by_name, &entrances->model->graph);
  vec_each (dimension, &entrances->dimensions) {
    Dimension *terms[MOST_TERMS];
    const int count = terms_in_name(entrances, (*dimension)->name, terms);
    if (count == 2) tune_for(entrances, *dimension, terms[0], terms[1], 0);
    if (count && !loosely) dimension_define(entrances, *dimension, terms, count);
  }
}
