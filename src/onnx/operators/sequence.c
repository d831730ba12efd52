// Sequences and optionals.
#include <inttypes.h>

#include "onnx/import/importer.h"

static const Sequence *input_sequence(Lowering *l, int index) {
  const Datum *datum = input_datum(l, index);
  if (!kind_is_sequence(datum->kind)) fail(FERRULE_INVALID_MODEL, "input %d is not a sequence", index);
  return datum->sequence;
}

static Datum sequence_datum(const Sequence *sequence, DType declared) {
  return (Datum){FERRULE_SEQUENCE, declared, .sequence = sequence};
}

static void set_sequence(Lowering *l, const Sequence *sequence) {
  set_output_datum(l, 0, sequence_datum(sequence, declared_type(l, 0)));
}

static Value *element_input(Lowering *l, int index) {
  if (declared_type(l, index) != declared_type(l, 0))
    fail(FERRULE_INVALID_MODEL, "a sequence of %s cannot hold %s", dtype_name(declared_type(l, 0)),
         dtype_name(declared_type(l, index)));
  return input(l, index);
}

// A position from the start, which may be the end itself if `beyond` is 1. An absent one is the last allowed.
static Size input_position(Lowering *l, int index, const Sequence *sequence, int beyond) {
  const Size length = sequence_length(sequence), last = size_plus(length, beyond - 1);
  Size position = last;
  if (has_input(l, index)) {
    position = input_size(l, index, "the position", -MOST_EXTENT, MOST_EXTENT);
    position = size_add(position, size_mul(size_less(position, size_of(0)), length));
  }
  op_check(l->g, size_min(size_less(size_of(-1), position), size_less(position, size_plus(last, 1))),
           "the position is outside the sequence");
  return size_max(position, size_of(0));
}

static void lower_sequence_empty(Lowering *l) {
  set_output_datum(l, 0, sequence_datum(sequence_of_list(l->arena, NULL, 0), attribute_dtype(l, "dtype", DTYPE_F32)));
}

static void lower_sequence_construct(Lowering *l) {
  Value **items = arena_new(l->arena, Value *, l->input_count);
  for (int i = 0; i < l->input_count; ++i) items[i] = element_input(l, i);
  set_sequence(l, sequence_of_list(l->arena, items, l->input_count));
}

static void lower_sequence_length(Lowering *l) {
  set_output(l, 0, op_size(l->g, sequence_length(input_sequence(l, 0))));
}

static void lower_sequence_at(Lowering *l) {
  const Sequence *sequence = input_sequence(l, 0);
  input_datum(l, 1);
  set_output_as(l, 0, sequence_at(l, sequence, input_position(l, 1, sequence, 0)), declared_type(l, 0));
}

static void lower_sequence_insert(Lowering *l) {
  const Sequence *sequence = input_sequence(l, 0);
  Value *item = element_input(l, 1);
  set_sequence(l, sequence_insert(l, sequence, input_position(l, 2, sequence, 1), item));
}

static void lower_sequence_erase(Lowering *l) {
  const Sequence *sequence = input_sequence(l, 0);
  set_sequence(l, sequence_erase(l, sequence, input_position(l, 1, sequence, 0)));
}

static void lower_concat_from_sequence(Lowering *l) {
  const Sequence *sequence = input_sequence(l, 0);
  const bool stacks = attribute_int(l, "new_axis", 0);
  op_check(l->g, size_less(size_of(0), sequence_length(sequence)), "the sequence is empty");
  const int axis = normalize_axis(required_int(l, "axis"), sequence->form.rank + stacks);
  set_output_as(l, 0, (stacks ? sequence_stack : sequence_concat)(l, sequence, axis), declared_type(l, 0));
}

// Pieces of `each`, and then the rest.
static Value *chunk_lengths(Graph *g, Size extent, Size each) {
  const Shape shape = SHAPE(size_ceil_div(extent, each));
  if (size_is(each, 1)) return filled(g, DTYPE_I64, &shape, 1);
  Value *starts = op_mul(g, op_iota(g, shape.dims[0]), op_size(g, each));
  return op_binary(g, SCALAR_MIN, op_sub(g, op_size(g, extent), starts), op_size(g, each));
}

static void lower_split_to_sequence(Lowering *l) {
  Value *x = input(l, 0), *lengths = optional_input(l, 1);
  const int axis = attribute_axis(l, "axis", 0, x->shape.rank);
  const bool keep_axis = attribute_int(l, "keepdims", 1) || lengths;
  if (lengths && lengths->shape.rank)
    lengths = op_cast(l->g, input_of_rank(l, 1, 1), DTYPE_I64);
  else
    lengths =
        chunk_lengths(l->g, x->shape.dims[axis], lengths ? input_size(l, 1, "the length", 1, MOST_EXTENT) : size_of(1));
  set_sequence(l, sequence_split(l, x, axis, lengths, keep_axis));
}

// Appends the body's results for one position to `outputs`.
static Value *map_position(Lowering *l, Size position, const Datum *outputs, Datum *results, const void *body) {
  Datum *inputs = arena_new(importer_of(l)->scratch, Datum, l->input_count + l->output_count);
  Datum *mapped = inputs + l->input_count;
  for (int i = 0; i < l->input_count; ++i) {
    inputs[i] = *input_datum(l, i);
    if (inputs[i].sequence) inputs[i] = tensor_datum(sequence_at(l, inputs[i].sequence, position), inputs[i].declared);
  }
  lower_subgraph(l, body, inputs, l->input_count, mapped, l->output_count);
  for (int i = 0; i < l->output_count; ++i) {
    if (mapped[i].kind != FERRULE_TENSOR) fail(FERRULE_INVALID_MODEL, "the body's output %d is not a tensor", i);
    const Sequence *before = outputs[i].sequence;
    results[i] =
        sequence_datum(sequence_insert(l, before, sequence_length(before), mapped[i].tensor), mapped[i].declared);
  }
  return NULL;
}

static void lower_sequence_map(Lowering *l) {
  enum { LONGEST_UNROLLED = 64 };
  const OnnxGraph *body = attribute_graph(l, "body");
  Size length = sequence_length(input_sequence(l, 0));
  for (int i = 1; i < l->input_count; ++i)
    if (input_datum(l, i)->sequence)
      length = op_check_equal(l->g, length, sequence_length(input_sequence(l, i)), "the sequences' lengths");
  Datum *outputs = arena_new(importer_of(l)->scratch, Datum, l->output_count);
  for (int i = 0; i < l->output_count; ++i) {
    const int64_t declared = i < body->output_count ? body->outputs[i].type.element : 0;
    outputs[i] = sequence_datum(sequence_of_list(l->arena, NULL, 0),
                                declared ? require_element_type(declared) : declared_type(l, 0));
  }
  if (size_is_constant(length) && length.constant <= LONGEST_UNROLLED) {
    for (int position = 0; position < length.constant; ++position)
      map_position(l, size_of(position), outputs, outputs, body);
  } else {
    outputs = build_loop(l, &(LoopPlan){length, NULL, outputs, l->output_count, 0, map_position, body});
  }
  for (int i = 0; i < l->output_count; ++i) set_output_datum(l, i, outputs[i]);
}

// ---- Optionals ----

static Datum absent_of_type(Lowering *l, const OnnxAttribute *attribute) {
  if (!attribute) fail(FERRULE_INVALID_MODEL, "it needs an input or the attribute 'type'");
  const OnnxType *type = attribute->value_type;
  if (type->refusal) fail(FERRULE_UNSUPPORTED, "%s", type->refusal);
  const DType declared = require_element_type(type->element);
  return kind_is_sequence(type->kind) ? sequence_datum(sequence_of_list(l->arena, NULL, 0), declared)
                                      : tensor_datum(NULL, declared);
}

static void lower_optional(Lowering *l) {
  const OnnxAttribute *type = read_attribute(l, "type", ATTRIBUTE_TYPE);
  Datum datum = has_input(l, 0) ? *input_datum(l, 0) : absent_of_type(l, type);
  if (kind_is_optional(datum.kind)) fail(FERRULE_INVALID_MODEL, "the input is already an optional");
  datum.kind = kind_is_sequence(datum.kind) ? FERRULE_OPTIONAL_SEQUENCE : FERRULE_OPTIONAL_TENSOR;
  datum.present = op_integer(l->g, DTYPE_BOOL, has_input(l, 0));
  set_output_datum(l, 0, datum);
}

static void lower_optional_has_element(Lowering *l) {
  Value *present = has_input(l, 0) ? input_datum(l, 0)->present : NULL;
  set_output(l, 0, present ? present : op_integer(l->g, DTYPE_BOOL, has_input(l, 0)));
}

static void lower_optional_get_element(Lowering *l) {
  Datum datum = *input_datum(l, 0);
  if (!datum.tensor && !datum.sequence) fail(FERRULE_INVALID_MODEL, "the optional is empty");
  if (datum.present)
    op_check(l->g, value_sizes(l, datum.present, "the presence", 0, 1).items[0], "the optional is empty");
  datum.kind = kind_is_sequence(datum.kind) ? FERRULE_SEQUENCE : FERRULE_TENSOR;
  datum.present = NULL;
  set_output_datum(l, 0, datum);
}

#define MOVES(name, opset, lowering)                                                                                   \
  { name, opset, .lower = (lowering), .flags = TAKES_STORAGE_TYPES }

const Operator sequence_operators[] = {
    MOVES("ConcatFromSequence", 11, lower_concat_from_sequence),
    MOVES("Optional", 15, lower_optional),
    MOVES("OptionalGetElement", 15, lower_optional_get_element),
    MOVES("OptionalHasElement", 15, lower_optional_has_element),
    {"SequenceAt", 11, .lower = lower_sequence_at,
     .note = "If data decides the position, the elements must agree in rank."},
    MOVES("SequenceConstruct", 11, lower_sequence_construct),
    MOVES("SequenceEmpty", 11, lower_sequence_empty),
    MOVES("SequenceErase", 11, lower_sequence_erase),
    MOVES("SequenceInsert", 11, lower_sequence_insert),
    MOVES("SequenceLength", 11, lower_sequence_length),
    MOVES("SequenceMap", 17, lower_sequence_map),
    MOVES("SplitToSequence", 11, lower_split_to_sequence),
    {0},
};
