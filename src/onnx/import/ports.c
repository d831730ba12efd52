// The graph's inputs and outputs, as the values that the model's nodes read and give.
#include "onnx/import/importer.h"

static Value *enter(Module *module, int index) {
  const Port *port = &module->signature.inputs.items[index];
  Value *value = op_input(module->graph, port->type, &port->shape);
  value->name = port->name;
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

static Datum enter_value(Importer *importer, int index, const OnnxType *type) {
  const Port *first = &importer->module->signature.inputs.items[index];
  Carrier layout = {type->kind, (DType)type->element, {.rank = first->shape.rank}};
  if (kind_is_sequence(type->kind)) {
    layout.form.rank = (int)first[1].shape.dims[1].constant;
    for (int axis = 0; axis < layout.form.rank; ++axis) layout.form.extents[axis] = -1;
  }
  Value *parts[MOST_PARTS] = {enter(importer->module, index)};
  for (int i = 1; i < carrier_part_count(&layout); ++i) parts[i] = enter(importer->module, index + i);
  if (first->type != layout.declared) {
    require_exchangeable("input", first->name, &layout, first->type);
    Graph *g = importer->module->graph;
    parts[0] = widen_half(g, exchange_as(g, parts[0], layout.declared, "input", first->name));
  }
  parts[0]->name = first->name; // calibration caches know the converted value by it
  return datum_from_parts(importer->scratch, &layout, parts);
}

Datum *import_inputs(Importer *importer, Entrances *entrances) {
  const OnnxGraph *graph = &importer->model->graph;
  entrances_declare(entrances, importer->module);
  Datum *inputs = arena_new(importer->scratch, Datum, graph->input_count);
  for (int i = 0; i < graph->input_count; ++i)
    inputs[i] = enter_value(importer, entrances->firsts[i], &graph->inputs[i].type);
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
