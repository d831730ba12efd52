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

// Of "TYPE:LAYOUT+LAYOUT". Any layout but chw would change the bytes that callers exchange.
static ferrule_dtype type_of_format(Arena *arena, const char *flag, const char *tensor, const char *format) {
  const size_t length = strcspn(format, ":");
  for (const TypeName *row = type_names; format[length] && row < type_names + COUNT_OF(type_names); row++) {
    if (strlen(row->name) != length || strncmp(format, row->name, length) != 0) continue;
    if (!strstr(arena_printf(arena, "+%s+", format + length + 1), "+chw+"))
      refuse("%s: '%s' cannot be made %s: chw is the only layout", flag, tensor, format);
    return row->type;
  }
  refuse_usage("%s takes formats such as fp32:chw, fp16:chw or int32:chw, not \"%s\"", flag, format);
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
  for (int i = 0; i < infos.count; i++) {
    ferrule_tensor_info *info = &infos.items[i];
    const char *format = formats.items[i % formats.count]; // one stands for all
    const ferrule_dtype type = type_of_format(arena, flag, info->name, format);
    if (type == info->dtype) continue;
    if (!subject->model)
      refuse("%s: '%s' is %s in %s, which is already built, and cannot be made %s", flag, info->name,
             ferrule_dtype_name(info->dtype), subject->path, format);
    const char *setting = arena_printf(arena, "%s=%s", info->name, ferrule_dtype_name(type));
    if (ferrule_options_set(subject->options, in ? "input_type" : "output_type", setting) != FERRULE_OK)
      refuse("%s: '%s' cannot be made %s: %s", flag, info->name, format, ferrule_last_error());
    info->dtype = type; // so that files and samples are read as that type
  }
}
