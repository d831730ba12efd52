// Steps that stop a run if a value holds a NaN.
#include "cuda/generic/fusion.h"

enum { THREADS = 256, FLAG_BYTES = 8 };

void emit_nan_check(Context *context, Block *block, Value *value, const Placement *at, const char *message) {
  Backend *backend = context->backend;
  const Size count = shape_count(&value->shape);
  if (!dtype_is_float(value->type) || size_is(count, 0)) return;
  const Address flag = {.buffer = activation_buffer(backend, size_of(FLAG_BYTES))};
  Step *step = plan_add_step(backend->plan, block, STEP_FILL);
  step->to = flag;
  step->size = size_of(FLAG_BYTES);

  Context own = {backend, context->arena, {.arena = context->arena}};
  table_put_pointer(&own.placements, value, at);
  Emitter *e = emitter_begin(&own, "nan_check", THREADS);
  const Index thread = index_define(e, count, "(Index)blockIdx.x * %d + threadIdx.x", THREADS);
  emit_line(e, "if (%s >= %s) return;", index_text(e, thread).text, emit_size(e, count));
  const Axes placed = axes_of_placement(backend, at, &value->shape), order = axes_select(&placed, ~0u, &value->shape);
  Index coordinates[MAX_RANK] = {0};
  index_spread(e, thread, &value->shape, &order, coordinates);
  const Expression x =
      emit_cast(e, emit_element(e, value, coordinates, ALWAYS), value->type, dtype_info(value->type)->widened);
  emit_line(e, "if (%s != %s) *%s = 1;", x.text, x.text, kernel_address(e->k, NULL, DTYPE_I64, flag, ACCESS_BOTH));
  emitter_finish(e, block, "generic.cuh", size_ceil_div(count, size_of(THREADS)), "");

  const Symbol *found = symbol_create(backend->plan->sizes, "nan", 0, 1, true);
  step = plan_add_step(backend->plan, block, STEP_READ);
  step->from = flag;
  vec_push(backend->plan->arena, &step->symbols, found);
  step = plan_add_step(backend->plan, block, STEP_CHECK);
  step->size = size_sub(size_of(1), size_of_atom(found));
  step->message = message;
}
