// One element of a value: loaded, computed from its node's operands, or stored.
#include <math.h>

#include "cuda/codegen/faults.h"
#include "cuda/generic/emitter.h"

const char *emit_zero(Emitter *e, DType type) { return emit_text(e, "(%s)0", device_type(type)); }

Expression emit_cast(Emitter *e, Expression element, DType from, DType to) {
  if (from == to) return element;
  return emit_value(e, device_type(to), element.varies, "%s", kernel_cast(e->k, from, to, element.text));
}

static Expression emit_choice(Emitter *e, DType type, Expression condition, Expression yes, Expression no) {
  if (!condition.text) return yes;
  return emit_value(e, device_type(type), condition.varies || yes.varies || no.varies, "%s ? %s : %s", condition.text,
                    yes.text, no.text);
}

void emit_fault(Emitter *e, const char *fault, Expression condition, Expression guard) {
  if (fault) emit_guarded(e, guard, condition.varies, "if (%s) record_fault(%s)", condition.text, fault);
}

// ---- Memory ----

static Index address_of(Emitter *e, const Placement *place, const Shape *shape, const Index *at) {
  Size span = size_of(0);
  for (int axis = 0; axis < shape->rank; ++axis) {
    if (size_is(shape->dims[axis], 1)) continue;
    const Size length = size_mul(place->walk.strides[axis], size_plus(shape->dims[axis], -1));
    emitter_reach(e, length);
    if (size_lower_bound(place->walk.strides[axis]) >= 0) span = size_add(span, length);
  }
  emitter_reach(e, span);
  return index_dot(e, at, place->walk.strides, shape);
}

// True if one access serves all the lanes.
static bool is_vector(Emitter *e, const Placement *place, Index address, Expression guard, Index *first) {
  const int alignment = (int)min_i64(e->lanes, 16 / dtype_bytes(place->type));
  return !guard.varies && size_divides(place->walk.offset, size_of(alignment), NULL) &&
         index_is_vector(e, address, alignment, first);
}

static Expression emit_load(Emitter *e, Value *value, const Placement *place, const Index *at, Expression guard) {
  const Index address = address_of(e, place, &value->shape, at);
  vec_push(e->arena, &e->reads, (Read){value, place, index_flatten(e, at, &value->shape), address});
  emitter_note_operand(e, value, place, ACCESS_READ);
  const char *type = device_type(place->type), *pointer = kernel_pointer(e->k, NULL, place, ACCESS_READ);
  if (!e->hoists_loads && e->context->backend->plan->buffers.items[place->buffer].kind != BUFFER_WEIGHT)
    emitter_await(e, pointer);
  Index first;
  Expression raw;
  if (is_vector(e, place, address, guard, &first)) {
    const Expression pack = emit_value(e, "auto", false, "load_pack<%d>(%s, %s, %s)", e->lanes, pointer,
                                       index_text(e, first).text, guard.text ? guard.text : "true");
    raw = (Expression){emit_text(e, "%s.at[l]", pack.text), true};
  } else {
    const Expression index = index_text(e, address);
    const char *element = emit_text(e, "%s[(Offset)%s]", pointer, index.text);
    raw = guard.text ? emit_value(e, type, index.varies || guard.varies, "%s ? %s : (%s)0", guard.text, element, type)
                     : emit_value(e, type, index.varies, "%s", element);
  }
  return emit_cast(e, raw, place->type, value->type);
}

void emit_store(Emitter *e, Value *value, const Placement *place, const Index *at, Expression element,
                Expression guard) {
  const Index address = address_of(e, place, &value->shape, at);
  emitter_note_operand(e, value, place, ACCESS_WRITE);
  const char *pointer = kernel_pointer(e->k, NULL, place, ACCESS_WRITE);
  const char *overflow = kernel_overflow_fault(e->k, value, place->type);
  Index first;
  if (!is_vector(e, place, address, guard, &first)) {
    emit_fault(e, overflow, (Expression){emit_text(e, "overflows_f16(%s)", element.text), element.varies}, guard);
    const Expression index = index_text(e, address), raw = emit_cast(e, element, value->type, place->type);
    emit_guarded(e, guard, index.varies || raw.varies, "%s[(Offset)%s] = %s", pointer, index.text, raw.text);
    return;
  }
  const bool halves = value->type == DTYPE_F32 && (place->type == DTYPE_F16 || place->type == DTYPE_BF16);
  if (!halves) element = emit_cast(e, element, value->type, place->type);
  const Expression lanes = emit_value(e, device_type(halves ? DTYPE_F32 : place->type), true, "%s", element.text);
  const char *store = halves ? emit_text(e, "store_halves<%d, %d>", e->lanes, place->type == DTYPE_BF16)
                             : emit_text(e, "store_pack<%d>", e->lanes);
  const char *array = emit_array_name(e, lanes);
  emit_guarded(e, guard, false, "%s(%s, %s, %s)", store, pointer, index_text(e, first).text, array);
  if (overflow) emit_guarded(e, guard, false, "check_f16<%d>(%s, %d, %s)", e->lanes, array, e->lanes, overflow);
}

// ---- Nodes ----

static Expression emit_constant(Emitter *e, Value *value, const Index *at, Expression guard) {
  if (size_is(shape_count(&value->shape), 1))
    return (Expression){kernel_literal(e->k, value->type, value->node->as.constant.data), false};
  const Layout layout = layout_dense(value->storage, value->shape.rank);
  const Placement made = placement_of_constant(e->context->backend, value, &layout);
  const Placement *place = arena_copy(e->arena, &made, sizeof made);
  table_put_pointer(&e->context->placements, value, place);
  return emit_load(e, value, place, at, guard);
}

static Expression emit_sizes(Emitter *e, const Value *value, const Index *at) {
  const Expression position = index_text(e, index_flatten(e, at, &value->shape));
  const Size *sizes = value->node->as.sizes;
  Expression result = {emit_text(e, "(i64)%s", kernel_size(e->k, NULL, sizes[0])), false};
  for (int i = 1; i < shape_count(&value->shape).constant; ++i)
    result = emit_value(e, "i64", position.varies, "%s == %d ? (i64)%s : %s", position.text, i,
                        kernel_size(e->k, NULL, sizes[i]), result.text);
  return result;
}

static bool is_discontinuous(const Node *map) {
  const ScalarOp op = map->as.scalar;
  if (!dtype_is_float(map->inputs[0]->type)) return false;
  if (op == SCALAR_CAST) return !dtype_is_float(map->outputs[0]->type) || dtype_bytes(map->outputs[0]->type) == 1;
  return op == SCALAR_FLOOR || op == SCALAR_CEIL || op == SCALAR_ROUND || op == SCALAR_REM || op == SCALAR_EQ ||
         op == SCALAR_NE || op == SCALAR_BITCAST;
}

static Expression emit_map(Emitter *e, const Node *node, const Index *at, Expression guard) {
  const char *operands[3] = {0};
  bool varies = false;
  for (int i = 0; i < node->input_count; ++i) {
    const Expression operand = emit_element(e, node->inputs[i], at, guard);
    operands[i] = operand.text;
    varies |= operand.varies;
  }
  e->discontinuous |= is_discontinuous(node);
  const Expression result = emit_value(e, device_type(node->outputs[0]->type), varies, "%s",
                                       kernel_map(e->k, node, operands, e->approximate));
  if (node->fault)
    emit_fault(e, kernel_fault(e->k, node->fault),
               (Expression){kernel_map_fails(e->k, node, operands, result.text), varies}, guard);
  return result;
}

static Expression emit_view(Emitter *e, const Node *node, const Index *at, Expression guard) {
  Value *source = node->inputs[0];
  if (size_is(shape_count(&source->shape), 0)) return (Expression){emit_zero(e, source->type), false};
  Index inner[MAX_RANK];
  index_through_view(e, at, &node->outputs[0]->shape, &node->as.view, &source->shape, inner);
  return emit_element(e, source, inner, guard);
}

static Expression emit_pad(Emitter *e, const Node *node, const Index *at, Expression guard) {
  const Shape *source = &node->inputs[0]->shape;
  Index inner[MAX_RANK] = {0};
  Expression inside = ALWAYS;
  for (int axis = 0; axis < source->rank; ++axis) {
    const Size before = node->as.pad.before[axis];
    inner[axis] = index_add(e, at[axis], index_of(before), size_of(-1));
    if (!size_is(before, 0) || !size_proves_le(node->outputs[0]->shape.dims[axis], source->dims[axis]))
      inside = emit_both(e, inside, index_within(e, inner[axis], source->dims[axis]));
  }
  const Expression element = emit_element(e, node->inputs[0], inner, emit_both(e, guard, inside));
  return emit_choice(e, node->outputs[0]->type, inside, element, emit_element(e, node->inputs[1], at, guard));
}

static bool any_varies(const Index *at, int rank, Expression guard) {
  for (int axis = 0; axis < rank; ++axis)
    if (index_varies(at[axis])) return true;
  return guard.varies;
}

static Expression emit_concat(Emitter *e, const Node *node, const Index *at, Expression guard) {
  const Value *whole = node->outputs[0];
  const int axis = node->as.axis;
  const Expression result = emit_mutable(e, device_type(whole->type), any_varies(at, whole->shape.rank, guard), "0");
  Index inner[MAX_RANK];
  memcpy(inner, at, (size_t)whole->shape.rank * sizeof *at);
  for (int i = 0; i < node->input_count; ++i) {
    Value *part = node->inputs[i];
    const Expression inside = index_within(e, inner[axis], part->shape.dims[axis]);
    const bool branches = inside.text && !inside.varies;
    if (branches) emit_open(e, "if (%s)", inside.text);
    const Expression element = emit_element(e, part, inner, branches ? guard : emit_both(e, guard, inside));
    emit_guarded(e, branches ? ALWAYS : inside, result.varies, "%s = %s", result.text, element.text);
    if (branches) emit_close(e);
    inner[axis].constant = size_sub(inner[axis].constant, part->shape.dims[axis]);
  }
  return result;
}

Index emit_lookup(Emitter *e, Expression index, Size extent, Index follows, Expression *guard) {
  const char *limit = kernel_size(e->k, NULL, extent);
  const Expression wrapped =
      emit_value(e, "i64", index.varies, "%s < 0 ? (i64)%s + %s : (i64)%s", index.text, index.text, limit, index.text);
  *guard = emit_both(e, *guard, emit_value(e, "bool", index.varies, "(u64)%s < (u64)%s", wrapped.text, limit));
  return index_named(e, emit_value(e, "Index", index.varies, "(Index)%s", wrapped.text), extent, follows);
}

static void emit_index_check(Emitter *e, const Node *node, Expression index, Size extent, Expression guard) {
  const char *fault = kernel_fault(e->k, node->fault);
  if (!fault) return;
  Expression valid = ALWAYS;
  emit_lookup(e, index, extent, (Index){0}, &valid);
  emit_fault(e, fault, (Expression){emit_text(e, "!%s", valid.text), valid.varies}, guard);
}

// Bounds of an integer that is computed on the spot, as its type and any clamps show them.
static void find_bounds(const Emitter *e, Value *value, double *lowest, double *highest) {
  const Node *node = value->node;
  const bool computed = !table_get_pointer(&e->context->placements, value);
  const bool clamps = node_is_map(node, SCALAR_MIN) || node_is_map(node, SCALAR_MAX);
  const void *limit = clamps ? value_uniform_element(node->inputs[1]) : NULL;
  const bool widens = node_is_map(node, SCALAR_CAST) && dtype_is_integer(node->inputs[0]->type) &&
                      dtype_bytes(node->inputs[0]->type) < dtype_bytes(value->type) &&
                      dtype_info(value->type)->kind == KIND_SIGNED;
  *lowest = dtype_info(value->type)->lowest, *highest = dtype_info(value->type)->highest;
  if (computed && (node->op == OP_VIEW || widens || limit)) find_bounds(e, node->inputs[0], lowest, highest);
  if (!computed || !limit) return;
  double (*clamp)(double, double) = node_is_map(node, SCALAR_MIN) ? fmin : fmax;
  *lowest = clamp(*lowest, element_get_double(value->type, limit, 0));
  *highest = clamp(*highest, element_get_double(value->type, limit, 0));
}

static Expression emit_gather(Emitter *e, const Node *node, const Index *at, Expression guard) {
  Value *table = node->inputs[0];
  const int axis = node->as.axis;
  Index inner[MAX_RANK];
  memcpy(inner, at, (size_t)table->shape.rank * sizeof *at);
  const Expression index = emit_element(e, node->inputs[1], at, guard);
  double lowest, highest;
  find_bounds(e, node->inputs[1], &lowest, &highest);
  if (lowest >= 0 && highest < (double)size_lower_bound(table->shape.dims[axis])) {
    const Expression place = emit_value(e, "Index", index.varies, "(Index)%s", index.text);
    inner[axis] = index_named(e, place, table->shape.dims[axis], at[axis]);
    return emit_element(e, table, inner, guard);
  }
  Expression found = guard;
  inner[axis] = emit_lookup(e, index, table->shape.dims[axis], at[axis], &found);
  const Expression element = emit_element(e, table, inner, found);
  emit_index_check(e, node, index, table->shape.dims[axis], guard);
  return emit_choice(e, table->type, found, element, (Expression){emit_zero(e, table->type), false});
}

Expression emit_computation(Emitter *e, Value *value, const Index *at, Expression guard) {
  Node *node = value->node;
  if (node->op != OP_CONSTANT) emitter_note_node(e, node);
  emitter_reach(e, shape_count(&value->shape));
  switch (node->op) {
  case OP_CONSTANT: return emit_constant(e, value, at, guard);
  case OP_SIZES: return emit_sizes(e, value, at);
  case OP_IOTA: return emit_value(e, "i64", index_varies(at[0]), "(i64)%s", index_text(e, at[0]).text);
  case OP_VIEW: return emit_view(e, node, at, guard);
  case OP_PAD: return emit_pad(e, node, at, guard);
  case OP_CONCAT: return emit_concat(e, node, at, guard);
  case OP_GATHER: return emit_gather(e, node, at, guard);
  case OP_WINDOW: return emit_window(e, node, at, guard);
  case OP_CONV: return emit_conv(e, node, at, guard);
  case OP_MATMUL: return emit_matmul(e, node, at, guard);
  default: ensure(node->op == OP_MAP); return emit_map(e, node, at, guard);
  }
}

static Text key_of(Emitter *e, const char *kind, const Value *value) {
  Text key = {.arena = e->arena};
  text_printf(&key, "#%s %d ", kind, value->id);
  return key;
}

void emit_bind(Emitter *e, const Value *value, Expression element) {
  const Text key = key_of(e, "bound", value);
  scope_remember(e, key.chars, key.length, element);
}

Expression emit_element(Emitter *e, Value *value, const Index *at, Expression guard) {
  if (size_is(shape_count(&value->shape), 0)) return (Expression){emit_zero(e, value->type), false};
  Text key = key_of(e, "bound", value);
  const Expression *known = scope_recall(e, key.chars, key.length);
  if (known) return *known;
  key = key_of(e, guard.text ? guard.text : "", value);
  for (int axis = 0; axis < value->shape.rank; ++axis) index_append_key(&key, at[axis]);
  known = scope_recall(e, key.chars, key.length);
  if (known) return *known;
  const Placement *place = table_get_pointer(&e->context->placements, value);
  const Expression element = place ? emit_load(e, value, place, at, guard) : emit_computation(e, value, at, guard);
  scope_remember(e, key.chars, key.length, element);
  return element;
}
