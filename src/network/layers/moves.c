// Layers that make tensors, or move their elements.
#include "network/emitter.h"

// ---- Making ----

// Unless the weights have a name of their own, or must be changed, they take the output's and need no node.
static void emit_constant(Emitter *e) {
  ferrule_value *output = e->layer->outputs.items[0];
  Setting *setting = part_find(&e->layer->part, "weights");
  const bool direct = setting && !e->is_sketch && !output->emissions && setting->draft != e->draft &&
                      !table_get_pointer(&e->network->weight_names, setting->origin);
  const Name y =
      weights_of(e, "weights", DTYPE_NONE, list_join(list_repeat(e->lead, 1), required_list(e, "shape", -1)));
  if (!direct) {
    set_result(e, 0, y);
    return;
  }
  setting->symbol = e->initializers.items[e->initializers.count - 1].name = claim_symbol(e, output);
  if (e->weights)
    json_put(json_array_get(e->weights, json_array_size(e->weights) - 1), "name", json_text(setting->symbol));
}

static void emit_shape(Emitter *e) {
  const Name y = NODE(e, "Shape", operand_at(e, 0).name);
  set_result(e, 0, part_integer(&e->network->part, "narrow_integers", 0) ? cast_to(e, y, DTYPE_I32) : y);
}

// A fill's alpha or beta, in the type that it computes in.
static Name fill_parameter(Emitter *e, int index, const char *name, DType type) {
  if (has_operand(e, index)) return converted(e, operand_at(e, index), type);
  const ferrule_attribute given = layer_get(e->layer, name);
  if (given.kind == FERRULE_INTEGER) return cast_to(e, constant_integer(e, *(const int64_t *)given.values), type);
  if (given.kind && given.kind != FERRULE_REAL) REFUSE("attribute '%s' must be a number", name);
  return constant_number(e, type, given.kind ? *(const double *)given.values : index - 1);
}

// alpha, plus beta times the index along each axis. Beta is one number, or one for each axis.
static Name linear_fill(Emitter *e, Name shape, int rank, DType type) {
  Name y = NODE(e, "Expand", fill_parameter(e, 1, "alpha", type), shape);
  const Name steps = NODE(e, "Expand", fill_parameter(e, 2, "beta", type), INTS(e, rank));
  for (int axis = 0; axis < rank; ++axis) {
    const Name index = constant_integer(e, axis);
    Name along = cast_to(e, counting_to(e, NODE(e, "Gather", shape, index)), type);
    if (axis < rank - 1) along = NODE(e, "Unsqueeze", along, constant_list(e, list_range(1, rank - axis)));
    y = NODE(e, "Add", y, NODE(e, "Mul", along, NODE(e, "Gather", steps, index)));
  }
  return y;
}

static Name random_fill(Emitter *e, Name shape, bool is_normal) {
  const Name like = NODE(e, "Expand", constant_number(e, DTYPE_F32, 0), shape);
  const Name alpha = fill_parameter(e, 1, "alpha", DTYPE_F32), beta = fill_parameter(e, 2, "beta", DTYPE_F32);
  const Name spread = is_normal ? beta : NODE(e, "Sub", beta, alpha);
  return NODE(e, "Add", NODE(e, "Mul", NODE(e, is_normal ? "RandomNormalLike" : "RandomUniformLike", like), spread),
              alpha);
}

static void emit_fill(Emitter *e) {
  enum { LINSPACE, RANDOM_UNIFORM, RANDOM_NORMAL };
  const Name shape =
      has_operand(e, 0) ? converted(e, operand_at(e, 0), DTYPE_I64) : constant_list(e, required_list(e, "shape", -1));
  const int64_t rank = has_operand(e, 0) ? operand_at(e, 0).dims[0] : list_of(e, "shape").count;
  if (rank < 0 || rank > MAX_RANK) REFUSE("the length of its shape must be a constant of at most %d", MAX_RANK);
  const DType inferred = has_operand(e, 1) ? operand_at(e, 1).type : DTYPE_F32;
  const DType type =
      (DType)part_integer(&e->layer->part, "to_type", part_integer(&e->layer->part, "output_type.0", inferred));
  const int64_t operation = integer_of(e, "operation");
  const Name y = operation == LINSPACE ? linear_fill(e, shape, (int)rank, dtype_is_float(type) ? DTYPE_F32 : DTYPE_I64)
                                       : random_fill(e, shape, operation == RANDOM_NORMAL);
  set_result(e, 0, cast_to(e, y, type));
}

static void emit_one_hot(Emitter *e) {
  const Name y = NODE(e, "OneHot", operand_at(e, 0).name, operand_at(e, 2).name, operand_at(e, 1).name);
  set_result(e, 0, with_int(e, y, "axis", integer_of(e, "axis")));
}

// ---- Rearranging ----

// An order may be longer than the rank, as TensorRT's always has eight entries.
static Name permuted(Emitter *e, Name x, int rank, const char *name) {
  if (!is_set(e, name)) return x;
  const List given = list_of(e, name);
  List order = list_range(0, e->lead);
  for (int axis = 0; axis < rank - e->lead; ++axis) {
    if (axis >= given.count || given.items[axis] < 0) REFUSE("'%s' is not an order of %d axes", name, rank - e->lead);
    list_add(&order, given.items[axis] + e->lead);
  }
  return transposed(e, x, order);
}

static void emit_shuffle(Emitter *e) {
  const Operand x = operand_at(e, 0);
  Name y = permuted(e, x.name, x.rank, "first_transpose"), shape = NULL;
  int64_t rank = x.rank - e->lead;
  if (has_operand(e, 1)) {
    const Operand given = parameter_at(e, 1);
    if (given.rank != 1 || given.dims[0] < 0) REFUSE("its shape must be a vector of a constant length");
    rank = given.dims[0];
    shape = converted(e, given, DTYPE_I64);
  } else if (is_set(e, "reshape_dims")) {
    rank = list_of(e, "reshape_dims").count;
    shape = constant_list(e, list_of(e, "reshape_dims"));
  }
  if (shape && e->lead) shape = JOINED(e, 0, extents(e, x.name, 0, 1), shape);
  if (shape) y = with_int(e, NODE(e, "Reshape", y, shape), "allowzero", !integer_of(e, "zero_is_placeholder"));
  set_result(e, 0, permuted(e, y, (int)min_i64(rank, MAX_RANK) + e->lead, "second_transpose"));
}

static void emit_squeeze(Emitter *e) {
  const Name axes = converted(e, operand_at(e, 1), DTYPE_I64);
  set_result(e, 0, NODE(e, e->layer->kind->title, operand_at(e, 0).name, axes));
}

static void emit_concatenation(Emitter *e) {
  const int count = e->layer->inputs.count;
  DType type = operand_at(e, 0).type;
  bool has_batch = false;
  for (int i = 0; i < count; ++i) {
    type = common_type(type, operand_at(e, i).type);
    has_batch |= e->lead && operand_at(e, i).dims[0] != 1;
  }
  Name *parts = arena_new(e->arena, Name, count);
  for (int i = 0; i < count; ++i) {
    Operand x = operand_at(e, i);
    if (has_batch) x.name = for_whole_batch(e, x);
    parts[i] = converted(e, x, type);
  }
  set_result(e, 0, joined(e, axis_of(e, "axis", operand_at(e, 0).rank), parts, count));
}

static void emit_reverse_sequence(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const int batch = axis_of(e, "batch_axis", x.rank), sequence = axis_of(e, "sequence_axis", x.rank);
  if (batch == sequence) REFUSE("its batch axis and its sequence axis are the same");
  List order = LIST_OF(sequence, batch), back = list_repeat(x.rank, 0);
  for (int axis = 0; axis < x.rank; ++axis)
    if (axis != batch && axis != sequence) list_add(&order, axis);
  for (int axis = 0; axis < x.rank; ++axis) back.items[order.items[axis]] = axis;
  const Name lengths = converted(e, operand_at(e, 1), DTYPE_I64);
  set_result(e, 0, transposed(e, NODE(e, "ReverseSequence", transposed(e, x.name, order), lengths), back));
}

// ---- Indexing ----

// Each row of the data, along its first axis, has its own indices.
static Name gathered_by_row(Emitter *e, Operand x, Operand indices, int axis) {
  if (!axis || !indices.rank) REFUSE("its first axis cannot be both gathered and shared with the indices");
  const Name own_rows = extents(e, x.name, 0, 1), rows = NODE(e, "Max", own_rows, extents(e, indices.name, 0, 1));
  const Name data = NODE(e, "Expand", x.name, JOINED(e, 0, rows, constant_list(e, list_repeat(x.rank - 1, 1))));
  Name places = NODE(e, "Unsqueeze", converted(e, indices, DTYPE_I64), INTS(e, -1));
  places = NODE(e, "Expand", places, JOINED(e, 0, rows, constant_list(e, list_repeat(indices.rank, 1))));
  const Name y = with_int(e, NODE(e, "GatherND", axis_moved(e, data, x.rank, axis, 1), places), "batch_dims", 1);
  const int listed = indices.rank; // the result is [rows, the indices' axes, the data's others]
  const List before = list_join(LIST_OF(0), list_range(listed, listed + axis - 1));
  return transposed(
      e, y, list_join(list_join(before, list_range(1, listed)), list_range(listed + axis - 1, listed + x.rank - 2)));
}

static void emit_gather(Emitter *e) {
  enum { DEFAULT, ELEMENT, ND };
  const Operand x = operand_at(e, 0), indices = operand_at(e, 1);
  const int64_t mode = integer_of(e, "mode"), shared = integer_of(e, "num_elementwise_dims") + e->lead;
  if (mode != DEFAULT && e->lead) REFUSE("this mode needs a network with an explicit batch");
  if (mode != ND && (shared < 0 || shared > (mode == DEFAULT))) REFUSE("it shares too many axes with its indices");
  const int axis = mode == ND ? 0 : axis_of(e, "axis", x.rank);
  Name y;
  if (mode == ND)
    y = with_int(e, NODE(e, "GatherND", x.name, converted(e, indices, DTYPE_I64)), "batch_dims", shared);
  else if (e->lead && indices.dims[0] == 1)
    y = with_int(e, NODE(e, "Gather", x.name, parameter_at(e, 1).name), "axis", axis);
  else if (shared)
    y = gathered_by_row(e, x, indices, axis);
  else
    y = with_int(e, NODE(e, mode == ELEMENT ? "GatherElements" : "Gather", x.name, indices.name), "axis", axis);
  set_result(e, 0, y);
}

static void emit_scatter(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const bool by_element = !integer_of(e, "mode");
  const Name indices = converted(e, operand_at(e, 1), DTYPE_I64), updates = converted(e, operand_at(e, 2), x.type);
  const Name y = NODE(e, by_element ? "ScatterElements" : "ScatterND", x.name, indices, updates);
  set_result(e, 0, by_element ? with_int(e, y, "axis", axis_of(e, "axis", x.rank)) : y);
}

static void emit_non_zero(Emitter *e) {
  set_result(e, 0, cast_to(e, NODE(e, "NonZero", operand_at(e, 0).name), (DType)integer_of(e, "indices_type")));
}

// ---- The table ----

static const Property constant[] = {{"shape", .kind = FERRULE_INTEGERS}, {"weights", .kind = FERRULE_WEIGHTS}, {0}};
static const Property fill[] = {{"shape", FERRULE_INTEGERS, .input = 1},
                                {"operation", FERRULE_INTEGER, .choices = "linspace|random_uniform|random_normal"},
                                {"alpha", FERRULE_UNSET, .input = 2},
                                {"beta", FERRULE_UNSET, .input = 3},
                                {"to_type", FERRULE_INTEGER, DTYPE_F32, .is_type = true},
                                {0}};
static const Property one_hot[] = {{"axis", .kind = FERRULE_INTEGER}, {0}};
static const Property shuffle[] = {{"first_transpose", FERRULE_INTEGERS, .usual = USUAL_ORDER},
                                   {"reshape_dims", FERRULE_INTEGERS, .input = 2},
                                   {"second_transpose", FERRULE_INTEGERS, .usual = USUAL_ORDER},
                                   {"zero_is_placeholder", .kind = FERRULE_INTEGER, 1},
                                   {0}};
static const Property concatenation[] = {{"axis", FERRULE_INTEGER, .usual = USUAL_CHANNEL_AXIS}, {0}};
static const Property reverse_sequence[] = {
    {"batch_axis", .kind = FERRULE_INTEGER, 1}, {"sequence_axis", .kind = FERRULE_INTEGER}, {0}};
static const Property gather[] = {{"axis", .kind = FERRULE_INTEGER},
                                  {"num_elementwise_dims", .kind = FERRULE_INTEGER},
                                  {"mode", FERRULE_INTEGER, .choices = "default|element|nd"},
                                  {0}};
static const Property scatter[] = {
    {"axis", .kind = FERRULE_INTEGER}, {"mode", FERRULE_INTEGER, .choices = "element|nd"}, {0}};
static const Property non_zero[] = {{"indices_type", FERRULE_INTEGER, DTYPE_I32, .is_type = true}, {0}};

const LayerKind move_kinds[] = {
    {"constant", "Constant", .emit = emit_constant, 0, 0, 1, constant, true},
    {"shape", "Shape", .emit = emit_shape, 1, 1, 1},
    {"fill", "Fill", .emit = emit_fill, 0, 3, 1, fill},
    {"one_hot", "OneHot", .emit = emit_one_hot, 3, 3, 1, one_hot},
    {"shuffle", "Shuffle", .emit = emit_shuffle, 1, 2, 1, shuffle, true},
    {"squeeze", "Squeeze", .emit = emit_squeeze, 2, 2, 1},
    {"unsqueeze", "Unsqueeze", .emit = emit_squeeze, 2, 2, 1},
    {"concatenation", "Concatenation", .emit = emit_concatenation, 1, MOST_INPUTS, 1, concatenation, true},
    {"reverse_sequence", "ReverseSequence", .emit = emit_reverse_sequence, 2, 2, 1, reverse_sequence},
    {"gather", "Gather", .emit = emit_gather, 2, 2, 1, gather, true},
    {"scatter", "Scatter", .emit = emit_scatter, 3, 3, 1, scatter},
    {"non_zero", "NonZero", .emit = emit_non_zero, 1, 1, 1, non_zero},
    {0},
};
