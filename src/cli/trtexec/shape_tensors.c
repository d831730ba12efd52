#include "cli/trtexec/shape_tensors.h"

#include <inttypes.h>
#include <string.h>

static bool names(const ShapeFlag *flag, const ferrule_tensor_info *input) {
  return flag->pattern && !strcmp(flag->pattern, input->name);
}

// An integer scalar or vector of fixed length, for which a flag gives as many numbers, and not its shape.
static bool is_given_values(const Settings *settings, const ferrule_tensor_info *input) {
  if (input->kind != FERRULE_TENSOR || input->rank < 0 || input->rank > 1 ||
      (input->dtype != FERRULE_INT64 && input->dtype != FERRULE_INT32 && input->dtype != FERRULE_BOOL))
    return false;
  bool given = false;
  vec_each (flag, &settings->shapes) {
    if (!names(flag, input)) continue;
    if (flag->rank != (input->rank ? input->dims[0] : 1)) return false;
    given |= !shape_equals(flag, input->rank, input->dims);
  }
  return given;
}

static void require_order(const ferrule_tensor_info *input, const ShapeFlag *low, const ShapeFlag *high) {
  for (int i = 0; low && high && i < low->rank; i++)
    if (low->dims[i] > high->dims[i])
      refuse("%s gives shape tensor '%s' the value %" PRId64 ", which is above the %" PRId64 " of %s", low->flag,
             input->name, low->dims[i], high->dims[i], high->flag);
}

static void take_values(Subject *subject, const ferrule_tensor_info *input) {
  Arena *arena = subject->arena;
  const ShapeFlag *given[shape_in_use + 1] = {0};
  vec_each (flag, &subject->settings->shapes) {
    if (names(flag, input) && (!given[flag->role] || flag->profile <= given[flag->role]->profile))
      given[flag->role] = flag;
  }
  require_order(input, given[shape_min], given[shape_opt]);
  require_order(input, given[shape_opt], given[shape_max]);
  if (given[shape_in_use]) {
    const int64_t count = given[shape_in_use]->rank;
    const ferrule_tensor wide = {input->name, FERRULE_INT64, input->rank, input->dims,
                                 arena_copy(arena, given[shape_in_use]->dims, (size_t)count * sizeof(int64_t))};
    vec_push(arena, &subject->shape_tensors, tensor_convert(arena, &wide, input->dtype, given[shape_in_use]->flag));
  }
  static const ShapeRole preferred[] = {shape_opt, shape_in_use, shape_max, shape_min};
  const ShapeFlag *tuned = NULL;
  for (int i = 0; i < COUNT_OF(preferred) && !tuned; i++) tuned = given[preferred[i]];
  const char *values = input->name;
  for (int i = 0; tuned && i < tuned->rank; i++)
    values = arena_printf(arena, "%s%c%" PRId64, values, i ? ',' : '=', tuned->dims[i]);
  check(ferrule_options_set(subject->options, "input_values", values));
}

void trtexec_take_shape_tensors(Subject *subject) {
  Settings *settings = arena_copy(subject->arena, subject->settings, sizeof *settings);
  vec_each (input, &subject->inputs) {
    if (!is_given_values(subject->settings, input)) continue;
    take_values(subject, input);
    ShapeFlags others = {0};
    vec_each (flag, &settings->shapes) {
      if (!names(flag, input)) vec_push(subject->arena, &others, *flag);
    }
    settings->shapes = others;
  }
  subject->settings = settings;
}
