// ONNX values as the tensors that carry them across the edge of a graph: the content, and then an optional's flag.
#include "onnx/import/importer.h"

Carrier carrier_of(const Datum *datum) {
  Carrier layout = {datum->kind, datum->declared, {.rank = datum->tensor ? datum->tensor->shape.rank : -1}};
  if (datum->sequence) layout.form = datum->sequence->form;
  return layout;
}

bool carrier_cover(Carrier *layout, const Carrier *other) {
  if (kind_is_sequence(layout->kind) != kind_is_sequence(other->kind))
    fail(FERRULE_INVALID_MODEL, "a value is both a tensor and a sequence");
  if (layout->declared != other->declared)
    fail(FERRULE_INVALID_MODEL, "a value is both %s and %s", dtype_name(layout->declared), dtype_name(other->declared));
  const bool becomes_optional = kind_is_optional(other->kind) && !kind_is_optional(layout->kind);
  if (becomes_optional) layout->kind = other->kind;
  if (!kind_is_sequence(layout->kind) && layout->form.rank >= 0) return becomes_optional;
  return form_cover(&layout->form, &other->form) || becomes_optional;
}

int carrier_part_count(const Carrier *layout) {
  return 1 + kind_is_sequence(layout->kind) + kind_is_optional(layout->kind);
}

void datum_to_parts(Graph *g, const Datum *datum, const Carrier *layout, Value **parts) {
  const DType type = held_type(layout->declared);
  if (kind_is_sequence(layout->kind)) {
    const Sequence *packed = sequence_pack(g, datum->sequence, type, &layout->form);
    *parts++ = packed->flat;
    *parts++ = packed->shapes;
  } else {
    const Shape nothing = {.rank = layout->form.rank < 0 ? 0 : layout->form.rank};
    *parts++ = datum->tensor ? datum->tensor : filled(g, type, &nothing, 0);
  }
  if (kind_is_optional(layout->kind)) *parts = datum->present ? datum->present : op_integer(g, DTYPE_BOOL, 1);
}

Datum datum_from_parts(Arena *arena, const Carrier *layout, Value *const *parts) {
  Datum datum = {.kind = layout->kind, .declared = layout->declared};
  const bool blank = layout->form.rank < 0;
  if (kind_is_sequence(layout->kind))
    datum.sequence =
        blank ? sequence_of_list(arena, NULL, 0) : sequence_of_parts(arena, parts[0], parts[1], layout->form);
  else if (!blank)
    datum.tensor = parts[0];
  if (kind_is_optional(layout->kind)) datum.present = parts[carrier_part_count(layout) - 1];
  return datum;
}

void join_branches(Graph *g, Value *condition, Graph *const bodies[2], Datum *const results[2], int count,
                   Datum *joined) {
  Arena *arena = g->module->arena;
  Carrier *layouts = arena_new(arena, Carrier, count);
  for (int i = 0; i < count; ++i) {
    const Carrier other = carrier_of(&results[1][i]);
    layouts[i] = carrier_of(&results[0][i]);
    carrier_cover(&layouts[i], &other);
  }
  for (int side = 0; side < 2; ++side) {
    Value **parts = arena_new(arena, Value *, MOST_PARTS * count);
    int total = 0;
    for (int i = 0; i < count; total += carrier_part_count(&layouts[i++]))
      datum_to_parts(bodies[side], &results[side][i], &layouts[i], parts + total);
    op_output(bodies[side], parts, total);
  }
  Value *const *next = op_if(g, condition, bodies[1], bodies[0])->outputs;
  for (int i = 0; i < count; next += carrier_part_count(&layouts[i++]))
    joined[i] = datum_from_parts(arena, &layouts[i], next);
}
