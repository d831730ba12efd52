#include "ir/weight.h"

#include "base/integer.h"
#include "ir/ops.h"

// A weight is walked as a tree, so these bound the work of every function here. GGUF's formats take some 100 nodes.
enum { MOST_NODES = 1024, MOST_DEPTH = 48, MOST_GROWTH = 16, LARGEST_TABLE = 256 };

static int64_t count_of(const Value *value) { return shape_count(&value->shape).constant; }

// ---- What is a weight ----

static bool looks_up_small_table(const Node *gather) {
  Value *table = gather->inputs[0];
  Strided walk;
  if (!value_constant_data(table, &walk) || !strided_is_constant(&walk, table->shape.rank)) return false;
  for (int axis = 0; axis < table->shape.rank; ++axis)
    if (axis != gather->as.axis && !size_is(table->shape.dims[axis], 1) && !size_is(walk.strides[axis], 0))
      return false;
  return size_upper_bound(table->shape.dims[gather->as.axis]) <= LARGEST_TABLE;
}

typedef struct Census {
  int nodes;
  int64_t elements, bytes; // of the constants
} Census;

static bool is_made_of_constants(const Value *value, int depth, Census *census) {
  const Node *node = value->node;
  const Op op = node->op;
  const bool elementwise = op == OP_CONSTANT || op == OP_IOTA || op == OP_MAP || op == OP_CONCAT ||
                           op == OP_DEQUANTIZE || (op == OP_GATHER && looks_up_small_table(node)) ||
                           (op == OP_VIEW && strided_is_constant(&node->as.view, value->shape.rank));
  if (!elementwise || node->fault || depth > MOST_DEPTH || ++census->nodes > MOST_NODES ||
      !shape_is_constant(&value->shape))
    return false;
  if (op == OP_CONSTANT) {
    census->elements += count_of(value);
    census->bytes += count_of(value) * dtype_bytes(value->type);
  }
  for (int i = 0; i < node->input_count; ++i)
    if (!is_made_of_constants(node->inputs[i], depth + 1, census)) return false;
  return true;
}

bool value_is_weight(Value *value) {
  Strided walk;
  const Value *source = value_view_source(value, &walk);
  Census census = {0};
  return strided_is_constant(&walk, value->shape.rank) && is_made_of_constants(source, 0, &census) &&
         count_of(beneath_views(value)) <= MOST_GROWTH * census.elements;
}

bool value_is_large_weight(Value *value) {
  const Value *source = beneath_views(value);
  return shape_is_constant(&source->shape) && count_of(source) > LARGE_WEIGHT && value_is_weight(value);
}

bool weight_is_compact(Value *weight) {
  const Value *source = beneath_views(weight);
  Census census = {0};
  is_made_of_constants(source, 0, &census);
  return census.bytes < count_of(source) * dtype_bytes(source->type);
}

Value *weight_clone(Graph *graph, Value *weight) {
  const Node *node = weight->node;
  Value **inputs = arena_new(graph->module->arena, Value *, node->input_count);
  for (int i = 0; i < node->input_count; ++i) inputs[i] = weight_clone(graph, node->inputs[i]);
  return node_clone(graph, node, inputs)->outputs[0];
}

// ---- Quantised weights ----

Value *op_unpack_nibbles(Graph *g, Value *bytes, DType type) {
  static const uint8_t shifts[] = {0, 4};
  ensure(bytes->type == DTYPE_U8 && bytes->shape.rank > 0);
  Shape shape = bytes->shape;
  shape.dims[shape.rank - 1] = size_times(shape.dims[shape.rank - 1], 2);
  Value *pairs = op_binary(g, SCALAR_SHR, op_unsqueeze(g, bytes, shape.rank),
                           op_constant(g, DTYPE_U8, &SHAPE(size_of(2)), shifts));
  return op_reshape(g, op_bitcast(g, op_binary_number(g, SCALAR_AND, pairs, 15), type), &shape);
}

const uint8_t *nibbles_source(const Value *value) {
  const int last = value->shape.rank - 1;
  if (!node_is_map(value->node, SCALAR_BITCAST) || last < 1 || !size_is(value->shape.dims[last], 2)) return NULL;
  const Node *mask = value->node->inputs[0]->node, *shift = mask->input_count ? mask->inputs[0]->node : mask;
  if (!node_is_map(mask, SCALAR_AND) || mask->outputs[0]->type != DTYPE_U8 || !value_is_uniform(mask->inputs[1], 15) ||
      !node_is_map(shift, SCALAR_SHR))
    return NULL;
  Strided walk, steps;
  const uint8_t *bytes = value_constant_data(shift->inputs[0], &walk);
  const uint8_t *shifts = value_constant_data(shift->inputs[1], &steps);
  if (!bytes || !shifts || !size_is(walk.strides[last], 0) || !size_is(steps.strides[last], 1)) return NULL;
  const Strided dense = strided_dense(&value->shape);
  for (int axis = 0; axis < last; ++axis)
    if (!size_is(value->shape.dims[axis], 1) &&
        (!size_is(steps.strides[axis], 0) || !size_same(size_times(walk.strides[axis], 2), dense.strides[axis])))
      return NULL;
  shifts += steps.offset.constant;
  return shifts[0] == 0 && shifts[1] == 4 ? bytes + walk.offset.constant : NULL;
}

static bool is_code_type(DType type) { return dtype_bytes(type) == 1 && type != DTYPE_BOOL; }

static bool same_form(WeightForm a, WeightForm b) {
  bool same = a.type == b.type && a.quantised == b.quantised && !a.levels == !b.levels;
  for (int i = 0; same && a.levels && i < WEIGHT_LEVELS; ++i) same = a.levels[i] == b.levels[i];
  return same;
}

// Scales may be 8-bit floats themselves, but they repeat, and the operand with the codes does not.
static int scaled_operand(const Node *multiply) {
  return count_of(beneath_views(multiply->inputs[0])) < count_of(multiply->inputs[0]);
}

static bool cast_keeps_form(WeightForm form, DType from, DType to) {
  if (!form.quantised || form.has_scales || form.has_zero_points || form.levels)
    return to == DTYPE_F32 && from != DTYPE_F64 && dtype_bytes(form.type) < 4;
  const DTypeInfo *codes = dtype_info(form.type), *wider = dtype_info(to);
  return wider->lowest <= codes->lowest && wider->highest >= codes->highest &&
         (dtype_is_float(to) || dtype_is_integer(form.type));
}

static WeightForm form_of_map(const Node *map, WeightForm plain) {
  const DType type = map->outputs[0]->type;
  if (node_is_map(map, SCALAR_CAST)) {
    const WeightForm form = weight_form(map->inputs[0]);
    return cast_keeps_form(form, map->inputs[0]->type, type) ? form : plain;
  }
  const bool scales = node_is_map(map, SCALAR_MUL) && type == DTYPE_F32;
  if (!scales && !(node_is_map(map, SCALAR_SUB) && (type == DTYPE_F32 || type == DTYPE_I32))) return plain;
  WeightForm form = weight_form(map->inputs[scales && scaled_operand(map)]);
  if (!form.quantised || (!scales && (form.has_zero_points || form.has_scales))) return plain;
  *(scales ? &form.has_scales : &form.has_zero_points) = true;
  return form;
}

static WeightForm form_of_look_up(const Node *gather, WeightForm plain) {
  Value *table = gather->inputs[0];
  Strided walk;
  const float *levels = value_constant_data(table, &walk);
  WeightForm form = weight_form(gather->inputs[1]);
  if (table->type != DTYPE_F32 || !size_is(table->shape.dims[gather->as.axis], WEIGHT_LEVELS) ||
      !size_is(walk.strides[gather->as.axis], 1) || form.type != DTYPE_U4 || form.has_zero_points || form.levels)
    return plain;
  form.levels = levels + walk.offset.constant;
  return form;
}

WeightForm weight_form(Value *weight) {
  const Node *node = weight->node;
  const WeightForm plain = {.type = weight->type, .quantised = is_code_type(weight->type)};
  if (plain.quantised) return plain;
  switch (node->op) {
  case OP_VIEW: return weight_form(node->inputs[0]);
  case OP_MAP: return form_of_map(node, plain);
  case OP_GATHER: return form_of_look_up(node, plain);
  case OP_DEQUANTIZE:
    if (!is_code_type(node->inputs[0]->type)) return plain;
    return (WeightForm){node->inputs[0]->type, true, !value_is_uniform(node->inputs[2], 0), true, NULL};
  case OP_CONCAT: {
    WeightForm all = weight_form(node->inputs[0]);
    for (int i = 1; i < node->input_count; ++i) {
      const WeightForm part = weight_form(node->inputs[i]);
      if (!same_form(all, part)) return plain;
      all.has_zero_points |= part.has_zero_points;
      all.has_scales |= part.has_scales;
    }
    return all;
  }
  default: return plain;
  }
}

FieldSource weight_field_source(Value *weight, WeightField field) {
  const Node *node = weight->node;
  Value *const *inputs = node->inputs;
  if (is_code_type(weight->type)) return (FieldSource){NULL, field == WEIGHT_CODES ? weight : NULL};
  if (node->op == OP_DEQUANTIZE)
    return (FieldSource){NULL, inputs[field == WEIGHT_CODES ? 0 : field == WEIGHT_SCALES ? 1 : 2]};
  if (node_is_map(node, SCALAR_SUB) && field == WEIGHT_ZERO_POINTS) return (FieldSource){NULL, inputs[1]};
  if (!node_is_map(node, SCALAR_MUL)) return (FieldSource){inputs[node->op == OP_GATHER], NULL};
  const int coded = scaled_operand(node);
  return (FieldSource){inputs[coded], field == WEIGHT_SCALES ? inputs[!coded] : NULL};
}

// ---- Blocks ----
// A run is the length of the aligned stretches of an axis within which a field does not change; 0 if it never does.

static int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a; }

static int64_t run_of(Value *value, int axis, WeightField field);

// The view's axis must step along one axis of its source, and everything else must keep to the starts of the runs.
static int64_t run_of_view(const Value *view, int axis, WeightField field) {
  Value *source = view->node->inputs[0];
  const Strided *walk = &view->node->as.view, dense = strided_dense(&source->shape);
  const int64_t step = walk->strides[axis].constant;
  if (!step || size_is(view->shape.dims[axis], 1)) return 0;
  int inner = source->shape.rank - 1;
  while (inner >= 0 && (dense.strides[inner].constant != step || size_is(source->shape.dims[inner], 1))) --inner;
  if (inner < 0) return 1;
  const int64_t extent = source->shape.dims[inner].constant;
  int64_t below = walk->offset.constant % step, starts = walk->offset.constant / step % extent, last = starts;
  for (int i = 0; i < view->shape.rank; ++i) {
    const int64_t stride = walk->strides[i].constant, moves = view->shape.dims[i].constant - 1;
    if (!stride) continue;
    if (stride < 0) return 1;
    below += moves * (stride % step);
    last += moves * (stride / step % extent);
    if (i != axis && moves) starts = gcd(starts, stride / step % extent);
  }
  if (below >= step) return 1;
  const int64_t run = gcd(run_of(source, inner, field), last >= extent ? extent : 0);
  return run ? gcd(run, starts) : 0;
}

static int64_t run_of(Value *value, int axis, WeightField field) {
  const Node *node = value->node;
  if (field != WEIGHT_VALUES && is_code_type(value->type)) return 0;
  if (node->op == OP_VIEW) return run_of_view(value, axis, field);
  if (size_is(value->shape.dims[axis], 1)) return 0;
  if (field != WEIGHT_VALUES && node->op != OP_CONCAT) {
    const FieldSource from = weight_field_source(value, field);
    return gcd(from.coded ? run_of(from.coded, axis, field) : 0,
               from.plain ? run_of(from.plain, axis, WEIGHT_VALUES) : 0);
  }
  int64_t run = !node->input_count;
  for (int i = node->op == OP_GATHER; i < node->input_count; ++i) {
    run = gcd(run, run_of(node->inputs[i], axis, field));
    if (node->op == OP_CONCAT && node->as.axis == axis) run = gcd(run, node->inputs[i]->shape.dims[axis].constant);
  }
  return run;
}

int64_t weight_block(Value *weight, int axis) {
  const int64_t run = gcd(run_of(weight, axis, WEIGHT_SCALES), run_of(weight, axis, WEIGHT_ZERO_POINTS));
  return run ? min_i64(run, weight->shape.dims[axis].constant) : weight->shape.dims[axis].constant;
}
