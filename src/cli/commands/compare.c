#include "cli/commands/compare.h"

#include <math.h>
#include <string.h>

static const char *position_text(Arena *arena, const ferrule_tensor *tensor, size_t index) {
  const char *text = "]";
  for (int axis = tensor->rank; axis-- > 0; index /= (size_t)tensor->dims[axis])
    text = arena_printf(arena, "%s%zu%s", axis ? ", " : "", index % (size_t)tensor->dims[axis], text);
  return arena_printf(arena, "[%s", text);
}

// How far past the tolerance the element is: positive for a mismatch.
static long double excess(long double actual, long double expected, Tolerance tolerance) {
  if (actual == expected || (isnan(actual) && isnan(expected))) return 0;
  if (!isfinite(actual) || !isfinite(expected)) return INFINITY;
  return fabsl(actual - expected) - (tolerance.absolute + tolerance.relative * fabsl(expected));
}

const char *compare_tensors(Arena *arena, const ferrule_tensor *actual, const ferrule_tensor *expected,
                            Tolerance tolerance) {
  const char *shape = shape_text(arena, actual->rank, actual->dims);
  const char *expected_shape = shape_text(arena, expected->rank, expected->dims);
  if (actual->dtype != expected->dtype || strcmp(shape, expected_shape) != 0)
    return arena_printf(arena, "output '%s' is %s %s, not %s %s", actual->name, ferrule_dtype_name(actual->dtype),
                        shape, ferrule_dtype_name(expected->dtype), expected_shape);
  if (!dtype_is_float(actual->dtype)) tolerance = (Tolerance){0, 0};
  size_t count = tensor_count(actual), wrong = 0, worst = 0;
  long double largest = 0;
  for (size_t i = 0; i < count; i++) {
    long double over = excess(tensor_get(actual, i), tensor_get(expected, i), tolerance);
    wrong += over > 0;
    if (over <= largest) continue;
    largest = over;
    worst = i;
  }
  if (!wrong) return NULL;
  return arena_printf(arena, "output '%s' differs in %zu of %zu elements; at %s it is %s, not %s", actual->name, wrong,
                      count, position_text(arena, actual, worst), tensor_element_text(arena, actual, worst),
                      tensor_element_text(arena, expected, worst));
}
