// A node's inputs and outputs, as lowerings see them.
#include <inttypes.h>

#include "onnx/import/importer.h"

Value *constant_of(Graph *g, const HostTensor *tensor) {
  const Shape shape = shape_of_ints(tensor->rank, tensor->dims);
  return op_constant(g, tensor->type, &shape, tensor->data);
}

Value *widen_half(Graph *g, Value *x) {
  if (!dtype_is_half(x->type)) return x;
  Value *wide = op_cast(g, x, DTYPE_F32);
  wide->storage = x->type;
  return wide;
}

Value *narrow_to(Graph *g, Value *x, DType declared) {
  const bool was_widened = dtype_is_half(declared) && x->type == DTYPE_F32 && node_is_map(x->node, SCALAR_CAST) &&
                           x->node->inputs[0]->type == declared;
  return op_cast(g, was_widened ? x->node->inputs[0] : x, declared);
}

bool has_input(Lowering *l, int index) {
  if (index >= l->state->inputs_seen) l->state->inputs_seen = index + 1;
  return index < l->input_count && l->state->inputs[index];
}

const Datum *input_datum(Lowering *l, int index) {
  if (!has_input(l, index)) fail(FERRULE_INVALID_MODEL, "input %d is missing", index);
  return l->state->inputs[index];
}

Value *input(Lowering *l, int index) {
  const Datum *datum = input_datum(l, index);
  if (datum->kind != FERRULE_TENSOR)
    fail(FERRULE_INVALID_MODEL, "input %d is %s, not a tensor", index,
         kind_is_optional(datum->kind) ? "an optional" : "a sequence");
  const DType widened = dtype_info(datum->tensor->type)->widened;
  return l->state->flags & TAKES_STORAGE_TYPES || widened == datum->tensor->type
             ? datum->tensor
             : op_cast(l->g, datum->tensor, widened);
}

Value *optional_input(Lowering *l, int index) { return has_input(l, index) ? input(l, index) : NULL; }

Value *input_of_rank(Lowering *l, int index, int rank) {
  Value *value = input(l, index);
  if (value->shape.rank != rank)
    fail(FERRULE_INVALID_MODEL, "input %d has rank %d, not %d", index, value->shape.rank, rank);
  return value;
}

Value *scalar_input(Lowering *l, int index, DType type, double absent) {
  if (!has_input(l, index)) return op_number(l->g, type, absent);
  Value *value = input(l, index);
  op_check(l->g, size_equal(shape_count(&value->shape), size_of(1)), "input %d must have one element, but has shape %s",
           index, op_spell_shape(l->g, &value->shape));
  return op_reshape(l->g, value, &(Shape){0});
}

DType declared_type(Lowering *l, int index) { return input_datum(l, index)->declared; }

bool wants_output(Lowering *l, int index) { return index < l->output_count && *l->state->node->outputs[index]; }

void set_output_datum(Lowering *l, int index, Datum datum) {
  if (wants_output(l, index)) l->state->outputs[index] = datum;
}

void set_output_as(Lowering *l, int index, Value *value, DType declared) {
  if (!wants_output(l, index)) return;
  if (value->type == declared)
    value = widen_half(l->g, value);
  else if (value->type != held_type(declared))
    value = widen_half(l->g, op_cast(l->g, value, declared));
  // Only what this node made may be rounded on its behalf.
  for (Value *own = value; dtype_is_half(declared) && own->id >= l->state->first_value; own = own->node->inputs[0]) {
    own->storage = declared;
    if (!value_is(own, OP_VIEW)) break;
  }
  set_output_datum(l, index, tensor_datum(value, declared));
}

void set_output(Lowering *l, int index, Value *value) {
  if (!wants_output(l, index)) return;
  DType declared = value->type;
  for (int i = 0; i < l->input_count && value->type == DTYPE_F32; ++i) {
    if (!has_input(l, i) || !dtype_is_float(declared_type(l, i))) continue;
    if (dtype_is_half(declared_type(l, i))) declared = declared_type(l, i);
    break;
  }
  set_output_as(l, index, value, declared);
}

SizeList input_sizes(Lowering *l, int index, const char *what, int64_t min, int64_t max) {
  return value_sizes(l, input(l, index), what, min, max);
}

Size input_size(Lowering *l, int index, const char *what, int64_t min, int64_t max) {
  input_datum(l, index);
  return value_sizes(l, scalar_input(l, index, DTYPE_I64, 0), what, min, max).items[0];
}

int64_t constant_extent(Size extent, const char *what) {
  if (!size_is_constant(extent))
    fail(FERRULE_UNSUPPORTED, "%s must be known when the engine is built, but %s", what,
         size_is_late(extent) ? "depends on data" : "varies with the inputs' shapes");
  return extent.constant;
}

Size run_counter(Lowering *l) {
  Module *module = l->g->module;
  if (!module->signature.run_counter)
    module->signature.run_counter = symbol_create(module->sizes, "run", 0, INT64_MAX, false);
  return size_of_atom(module->signature.run_counter);
}

bool caches_are_hidden(Lowering *l) { return importer_of(l)->options->hides_caches; }

int64_t node_number(Lowering *l) { return importer_of(l)->nodes_lowered; }
