// Builds loops over ONNX values. What a body does to the shapes that it carries is only known once it is lowered, so
// it is lowered again, assuming less each time, until the assumptions hold.
#include "onnx/import/importer.h"

typedef struct Carried {
  Datum initial;
  Carrier layout;
  unsigned varying[MOST_PARTS]; // for each part, a bit for each extent that changes
  int slice;                    // the slice that it collects, or -1
} Carried;

typedef struct Trial {
  Lowering *l;
  const LoopPlan *plan;
  // The plan's own, and then a sequence for each slice whose shape is only known inside the loop.
  Vec(Carried) carried;
  bool *collected; // for each slice
  bool conditional;
  bool settled; // the latest body kept to all of the above
  LoopBuilder builder;
  Vec(Value *) inputs, outputs; // of the body, without the condition
} Trial;

static Arena *scratch_of(const Trial *trial) { return importer_of(trial->l)->scratch; }

static Datum carry(Trial *trial, const Carried *carried) {
  Value *parts[MOST_PARTS];
  datum_to_parts(trial->l->g, &carried->initial, &carried->layout, parts);
  for (int i = 0; i < carrier_part_count(&carried->layout); ++i) {
    parts[i] = loop_carry(&trial->builder, parts[i], carried->varying[i]);
    vec_push(scratch_of(trial), &trial->inputs, parts[i]);
  }
  return datum_from_parts(scratch_of(trial), &carried->layout, parts);
}

static void hand_on(Trial *trial, Carried *carried, const Datum *next, Value *const *inputs) {
  const Carrier layout = carrier_of(next);
  if (carrier_cover(&carried->layout, &layout)) {
    trial->settled = false;
    return;
  }
  Value *parts[MOST_PARTS];
  datum_to_parts(trial->builder.body, next, &carried->layout, parts);
  for (int i = 0; i < carrier_part_count(&carried->layout); ++i) {
    const Shape *before = &inputs[i]->shape, *after = &parts[i]->shape;
    for (int axis = 0; axis < before->rank && before->rank == after->rank; ++axis) {
      if (size_same(before->dims[axis], after->dims[axis]) || carried->varying[i] >> axis & 1) continue;
      carried->varying[i] |= 1u << axis;
      trial->settled = false;
    }
    vec_push(scratch_of(trial), &trial->outputs, parts[i]);
  }
}

static void stack_or_collect(Trial *trial, int index, const Datum *slice) {
  if (slice->kind != FERRULE_TENSOR) fail(FERRULE_INVALID_MODEL, "scan output %d is not a tensor", index);
  if (trial->collected[index]) return;
  vec_push(scratch_of(trial), &trial->outputs, slice->tensor);
  for (int axis = 0; axis < slice->tensor->shape.rank; ++axis)
    trial->collected[index] |= loop_changes_size(&trial->builder, slice->tensor->shape.dims[axis]);
  if (!trial->collected[index]) return;
  const Datum empty = {FERRULE_SEQUENCE, slice->declared, .sequence = sequence_of_list(scratch_of(trial), NULL, 0)};
  vec_push(scratch_of(trial), &trial->carried, (Carried){empty, carrier_of(&empty), {0}, index});
  trial->settled = false;
}

// Returns the plan's results within the body.
static const Datum *try_body(Trial *trial) {
  const LoopPlan *plan = trial->plan;
  Arena *scratch = scratch_of(trial);
  const int count = trial->carried.count;
  trial->builder = loop_begin(trial->l->g, plan->trips, trial->conditional);
  trial->inputs.count = trial->outputs.count = 0;
  trial->settled = true;
  if (trial->conditional) loop_carry(&trial->builder, plan->condition, 0);
  Datum *current = arena_new(scratch, Datum, count);
  int *first_parts = arena_new(scratch, int, count);
  for (int i = 0; i < count; ++i) {
    first_parts[i] = trial->inputs.count;
    current[i] = carry(trial, &trial->carried.items[i]);
  }

  Lowering inner = *trial->l;
  inner.g = trial->builder.body;
  Datum *results = arena_new(scratch, Datum, plan->carried_count + plan->slice_count);
  const Datum *slices = results + plan->carried_count;
  Importer *importer = importer_of(trial->l);
  const Iteration iteration = {trial->builder.iteration, importer->iteration};
  importer->iteration = arena_copy(scratch, &iteration, sizeof iteration);
  Value *condition = plan->iterate(&inner, iteration.number, current, results, plan->argument);
  importer->iteration = iteration.outer;
  if (trial->conditional)
    vec_push(scratch, &trial->outputs, op_reshape(inner.g, condition, &(Shape){0}));
  else if (plan->condition && !known_to_be(&inner, condition, 1)) {
    trial->conditional = true;
    trial->settled = false;
  }
  for (int i = 0; i < count; ++i) {
    Carried *carried = &trial->carried.items[i];
    Datum next = carried->slice < 0 ? results[i] : current[i];
    if (carried->slice >= 0)
      next.sequence =
          sequence_insert(&inner, next.sequence, sequence_length(next.sequence), slices[carried->slice].tensor);
    hand_on(trial, carried, &next, trial->inputs.items + first_parts[i]);
  }
  for (int i = 0; i < plan->slice_count; ++i) stack_or_collect(trial, i, &slices[i]);
  return results;
}

Datum *build_loop(Lowering *l, const LoopPlan *plan) {
  Arena *scratch = importer_of(l)->scratch;
  Trial trial = {.l = l, .plan = plan, .collected = arena_new(scratch, bool, plan->slice_count)};
  trial.conditional = plan->condition && !known_to_be(l, plan->condition, 1);
  for (int i = 0; i < plan->carried_count; ++i)
    vec_push(scratch, &trial.carried, (Carried){plan->initial[i], carrier_of(&plan->initial[i]), {0}, -1});
  const Datum *inside;
  do inside = try_body(&trial);
  while (!trial.settled);
  op_output(trial.builder.body, trial.outputs.items, trial.outputs.count);
  Value *const *next = loop_end(&trial.builder)->outputs + trial.conditional;

  Datum *results = arena_new(scratch, Datum, plan->carried_count + plan->slice_count);
  for (int i = 0; i < trial.carried.count; ++i) {
    const Carried *carried = &trial.carried.items[i];
    const Datum last = datum_from_parts(scratch, &carried->layout, next);
    next += carrier_part_count(&carried->layout);
    if (carried->slice < 0)
      results[i] = last;
    else
      results[plan->carried_count + carried->slice] = tensor_datum(sequence_stack(l, last.sequence, 0), last.declared);
  }
  for (int i = 0, result = plan->carried_count; i < plan->slice_count; ++i, ++result)
    if (!trial.collected[i]) results[result] = tensor_datum(*next++, inside[result].declared);
  return results;
}
