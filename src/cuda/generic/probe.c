// Dry runs of the emitter, which tell how an expression walks through memory.
#include "cuda/generic/emitter.h"

Emitter *probe_begin(Context *context, const Shape *shape, Index *at) {
  // The writer's text goes to the context's arena, so that it does not outlive the lowering.
  Backend *scratch = arena_copy(context->arena, context->backend, sizeof *scratch);
  scratch->arena = context->arena;
  CudaOptions *options = arena_copy(context->arena, scratch->options, sizeof *options);
  options->unchecked = true; // or it would add faults to the plan
  scratch->options = options;
  Emitter *e = emitter_begin(&(Context){scratch, context->arena, {0}}, "probe", 1);
  e->context = context;
  for (int axis = 0; axis < shape->rank; ++axis)
    at[axis] = size_is(shape->dims[axis], 1) ? (Index){0} : index_define(e, shape->dims[axis], "axis%d", axis);
  return e;
}

MainRead probe_main_read(Emitter *probe, const Shape *shape, const Index *at) {
  const Axes plain = axes_in_order(shape->rank);
  MainRead best = {.order = plain};
  double best_score = 0;
  vec_each (read, &probe->reads) {
    double strides[MAX_RANK] = {0}, elements = 1;
    for (int axis = 0; axis < shape->rank; ++axis) {
      if (at[axis].count) strides[axis] = index_slope(probe, read->address, at[axis].terms[0].variable);
      if (strides[axis] != 0) elements *= (double)backend_typical(probe->context->backend, shape->dims[axis]);
    }
    const Axes order = axes_by_stride(shape->rank, strides);
    // Among equals, an order that something chose wins over the default, and any activation over a constant.
    const bool chosen = memcmp(&order, &plain, sizeof order) != 0;
    const double score = elements * (value_is(read->value, OP_CONSTANT) ? 0.9 : chosen ? 1.1 : 1);
    if (score <= best_score) continue;
    best = (MainRead){read->value, order, elements < 0x1p62 ? (int64_t)elements : INT64_MAX};
    best_score = score;
  }
  return best;
}

Axes order_in_memory(Context *context, Value *value) {
  Index at[MAX_RANK];
  Emitter *probe = probe_begin(context, &value->shape, at);
  emit_element(probe, value, at, ALWAYS);
  return probe_main_read(probe, &value->shape, at).order;
}
