#include "cli/trtexec/formats.h"

#include <string.h>

#include "cli/terminal.h"

typedef struct TypeName {
  const char *name;
  ferrule_dtype type;
} TypeName;

static const TypeName type_names[] = {
    {"fp32", FERRULE_FLOAT32}, {"fp16", FERRULE_FLOAT16}, {"bf16", FERRULE_BFLOAT16}, {"fp8", FERRULE_FLOAT8_E4M3FN},
    {"int8", FERRULE_INT8},    {"uint8", FERRULE_UINT8},  {"int32", FERRULE_INT32},   {"int64", FERRULE_INT64},
    {"int4", FERRULE_INT4},    {"bool", FERRULE_BOOL},
};

// In the order of a network's formats.
static const char *const layout_names[] = {"chw",    "chw2", "hwc8",       "chw4",     "chw16", "chw32", "dhwc8",
                                           "cdhw32", "hwc",  "dla_linear", "dla_hwc4", "hwc16", "dhwc"};
enum { LINEAR = 1 };

typedef struct Format {
  ferrule_dtype type;
  int64_t layouts; // a mask of those allowed
} Format;

static bool spells(const char *text, size_t length, const char *name) {
  return strlen(name) == length && !strncmp(text, name, length);
}

ferrule_dtype trtexec_type_named(const char *text, size_t length) {
  for (int i = 0; i < COUNT_OF(type_names); i++)
    if (spells(text, length, type_names[i].name)) return type_names[i].type;
  return 0;
}

const char *trtexec_type_name(ferrule_dtype type) {
  for (int i = 0; i < COUNT_OF(type_names); i++)
    if (type_names[i].type == type) return type_names[i].name;
  return ferrule_dtype_name(type);
}

// "TYPE:LAYOUT+LAYOUT". Version 11 leaves out the type, and the tensor then keeps its own.
static Format parse_format(const char *flag, const char *text, ferrule_dtype own) {
  const char *colon = strchr(text, ':');
  Format format = {colon ? trtexec_type_named(text, (size_t)(colon - text)) : own, 0};
  for (const char *at = colon ? colon + 1 : text;; at++) {
    const size_t length = strcspn(at, "+");
    int layout = 0;
    while (layout < COUNT_OF(layout_names) && !spells(at, length, layout_names[layout])) layout++;
    if (!format.type || layout == COUNT_OF(layout_names))
      refuse_usage("%s takes formats such as fp16:chw, int8:chw4 or hwc, not \"%s\"", flag, text);
    format.layouts |= INT64_C(1) << layout;
    if (!*(at += length)) return format;
  }
}

// ---- A model's ----

static void destroy_network(void *network) { ferrule_network_destroy(network); }

ferrule_network *trtexec_network(Subject *subject) {
  if (subject->network) return subject->network;
  check(ferrule_network_create(&subject->network));
  arena_defer(subject->arena, destroy_network, subject->network);
  check_file(ferrule_network_open(subject->network, subject->path), subject->path);
  return subject->network;
}

static void set_port(Subject *subject, ferrule_side side, const char *name, const char *attribute, int64_t number) {
  ferrule_network *network = trtexec_network(subject);
  for (int i = 0; i < ferrule_network_value_count(network, side); i++) {
    ferrule_value *value = ferrule_network_value(network, side, i);
    ferrule_attribute own;
    check(ferrule_value_get(value, "name", &own));
    if (strcmp(own.values, name) != 0) continue;
    check(ferrule_value_set(value, &(ferrule_attribute){attribute, FERRULE_INTEGER, 1, &number}));
    return;
  }
  refuse("input '%s' has a default value, so it cannot be given another layout or a scale", name);
}

// The library's options cast a tensor. A layout or a scale takes nodes, which a network adds.
static void request_format(Subject *subject, ferrule_side side, ferrule_tensor_info *info, Format format,
                           const char *context) {
  if (!(format.layouts & LINEAR)) set_port(subject, side, info->name, "formats", format.layouts);
  if (format.type == info->dtype) return;
  if (format.type == FERRULE_INT8 && dtype_is_float(info->dtype)) {
    set_port(subject, side, info->name, "type", format.type);
  } else {
    const char *setting = arena_printf(subject->arena, "%s=%s", info->name, ferrule_dtype_name(format.type));
    if (ferrule_options_set(subject->options, side == FERRULE_INPUT ? "input_type" : "output_type", setting))
      refuse("%s: %s", context, ferrule_last_error());
  }
  info->dtype = format.type; // so that files and samples are read as that type
}

// ---- An engine's ----

static int layout_in(const json_t *description, const char *tensor) {
  return (int)number_of(json_object_get(json_object_get(json_object_get(description, "network"), "ports"), tensor),
                        "format");
}

// An implicit batch is given as the engine has it, as the first extent.
static void convert(const Subject *subject, const json_t *description, const char *name, ferrule_conversion conversion,
                    int32_t *rank, const int64_t **dims) {
  if (!layout_in(description, name) || number_of(json_object_get(description, "network"), "max_batch")) return;
  ferrule_shape *shape = arena_new(subject->arena, ferrule_shape, 1);
  if (*rank > COUNT_OF(shape->dims)) refuse("the shape of '%s' has too many axes", name);
  shape->rank = *rank;
  memcpy(shape->dims, *dims, (size_t)*rank * sizeof **dims);
  check(ferrule_engine_convert_shape(subject->engine, name, conversion, 1, shape));
  *rank = shape->rank;
  *dims = shape->dims;
}

void trtexec_declare_inputs(Subject *subject) {
  const json_t *description = subject_describe(subject);
  vec_each (input, &subject->inputs)
    convert(subject, description, input->name, FERRULE_TO_NETWORK, &input->rank, &input->dims);
}

void trtexec_lay_out_shapes(Subject *subject) {
  const json_t *description = subject->shapes.count ? subject_describe(subject) : NULL;
  vec_each (shape, &subject->shapes)
    convert(subject, description, shape->name, FERRULE_TO_ENGINE, &shape->rank, &shape->dims);
}

void trtexec_apply_formats(Subject *subject, ferrule_side side) {
  Arena *arena = subject->arena;
  const Texts formats = subject->settings->trtexec.formats[side];
  if (!formats.count) return;
  const bool in = side == FERRULE_INPUT;
  const char *flag = in ? "--inputIOFormats" : "--outputIOFormats";
  const TensorInfos infos = in               ? subject->inputs
                            : subject->model ? model_tensors(arena, subject->model, side)
                                             : engine_tensors(arena, subject->engine, side);
  if (formats.count > 1 && formats.count != infos.count)
    refuse("%s gives %d formats for %s", flag, formats.count, infos_names(arena, infos));
  const json_t *description = subject->model ? NULL : subject_describe(subject);
  for (int i = 0; i < infos.count; i++) {
    ferrule_tensor_info *info = &infos.items[i];
    const char *text = formats.items[i % formats.count]; // one stands for all
    const Format format = parse_format(flag, text, info->dtype);
    const int layout = layout_in(description, info->name);
    if (subject->model)
      request_format(subject, side, info, format,
                     arena_printf(arena, "%s: '%s' cannot be made %s", flag, info->name, text));
    else if (format.type != info->dtype || !(format.layouts >> layout & 1))
      refuse("%s: '%s' is %s:%s in %s, which is already built, and cannot be made %s", flag, info->name,
             trtexec_type_name(info->dtype), layout_names[layout], subject->path, text);
  }
}
