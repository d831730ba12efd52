#include "cuda/tactics/decode/inlined.h"

#include "cuda/codegen/faults.h"

// Bounds the code, and the loads, that one operand takes.
enum { MOST_NODES = 96 };

// ---- Claiming ----

bool region_is_only_reader(const Region *region, const Value *value) {
  for_each_use (use, value) {
    const Node *reader = use->node;
    if (!group_has_node(region->group, reader) &&
        !(reader->op == OP_VIEW && region_is_only_reader(region, reader->outputs[0])))
      return false;
  }
  return true;
}

static bool is_input(const Group *group, Value *value) {
  vec_each (input, &group->inputs) {
    if (input->value == value) return true;
  }
  return false;
}

bool region_may_take(const Region *region, const Value *value) {
  vec_each (input, &region->group->inputs) {
    if (beneath_views(input->value) == value) return false;
  }
  return !region->owners[value->node->id] && !group_has_node(region->group, value->node) &&
         region_is_only_reader(region, value);
}

static void add_inputs(const Region *region, Table *seen, Value *value) {
  value = beneath_views(value);
  const Node *node = value->node;
  if (table_get_pointer(seen, value) || node->op == OP_IOTA || node->op == OP_SIZES || value_uniform_element(value))
    return;
  table_put_pointer(seen, value, value);
  if (group_has_node(region->group, node))
    for (int i = 0; i < node->input_count; ++i) add_inputs(region, seen, node->inputs[i]);
  else if (!is_input(region->group, value))
    vec_push(region->backend->arena, &region->group->inputs, (Operand){.value = value});
}

void region_add_inputs(const Region *region, Value *value) {
  Arena *scratch = arena_open();
  add_inputs(region, &(Table){.arena = scratch}, value);
  arena_close(scratch);
}

static bool follows_product(const Value *value, int depth) {
  const Node *node = value->node;
  for (int i = 0; node->op == OP_MAP && depth && i < node->input_count; ++i)
    if (follows_product(node->inputs[i], depth - 1)) return true;
  return node->op == OP_MATMUL || node->op == OP_CONV;
}

static bool is_worth_inlining(const Value *value) {
  enum { LONGEST_EPILOGUE = 4, MOST_PARTS = 4 };
  const Node *node = value->node;
  if (node->op == OP_CONCAT) return node->input_count <= MOST_PARTS;
  return node->op == OP_PAD || node->op == OP_GATHER ||
         (node->op == OP_MAP && !follows_product(value, LONGEST_EPILOGUE));
}

static void take_operand(const Region *region, Value *value) {
  value = beneath_views(value);
  if (region->group->nodes.count >= MOST_NODES || !is_worth_inlining(value) || !region_may_take(region, value)) return;
  // A value that several nodes read is taken when the last of them is.
  group_add_node(region->backend, region->group, value->node);
  for (int i = 0; i < value->node->input_count; ++i) take_operand(region, value->node->inputs[i]);
}

void region_take_operands(const Region *region, Value *const *values, int count) {
  for (int i = 0; i < count; ++i)
    if (values[i]) take_operand(region, values[i]);
  for (int i = 0; i < count; ++i)
    if (values[i]) region_add_inputs(region, values[i]);
}

// ---- Writing ----

Emitter *inlined_begin(Backend *backend, const Group *group, const char *name, int threads) {
  Context *context = arena_new(backend->arena, Context, 1);
  *context = (Context){backend, backend->arena, {.arena = backend->arena}};
  vec_each (input, &group->inputs) table_put_pointer(&context->placements, input->value, &input->at);
  return emitter_begin(context, name, threads);
}

void inlined_end(Emitter *e) {
  kernel_define(e->k, "WIDE_INDICES", e->reach > INT32_MAX / 2);
  text_printf(&e->k->code, "#include \"generic.cuh\"\n\n%s\n", text_string(&e->body));
}

void inlined_open(Emitter *e, const char *signature, int lanes) {
  emit_open(e, "DEVICE %s", signature);
  emitter_set_lanes(e, lanes);
}

Index inlined_coordinate(Emitter *e, const char *parameter, Size extent) {
  return size_is(extent, 1) ? (Index){0} : index_define(e, extent, "(Index)%s", parameter);
}

Index inlined_lanes(Emitter *e, const char *parameter, Size extent) {
  return index_lanes(e, index_define(e, size_div(extent, size_of(e->lanes)), "(Index)%s / %d", parameter, e->lanes));
}

void inlined_assign(Emitter *e, const char *array, Expression element) {
  emit_guarded(e, ALWAYS, true, "%s[l] = %s", array, element.text);
}

void inlined_store_outputs(Emitter *e, const Group *group, int first, const Index *at) {
  const Operand *outputs = group->outputs.items;
  Expression *elements = arena_new(e->arena, Expression, group->outputs.count);
  e->approximate = true;
  for (int i = first; i < group->outputs.count; ++i)
    e->approximate &= outputs[i].at.type == DTYPE_F16 || outputs[i].at.type == DTYPE_BF16;
  // All the loads come first, so that they need not wait for stores that might alias them.
  for (int i = first; i < group->outputs.count; ++i) elements[i] = emit_element(e, outputs[i].value, at, ALWAYS);
  for (int i = first; i < group->outputs.count; ++i)
    emit_store(e, outputs[i].value, &outputs[i].at, at, elements[i], ALWAYS);
  e->approximate = false;
}

const char *inlined_check(Emitter *e, Value *value, DType type) {
  const Placement *stored = table_get_pointer(&e->context->placements, beneath_views(value));
  const char *fault = stored && stored->type == type ? NULL : kernel_overflow_fault(e->k, value, type);
  return fault ? emit_text(e, "check_f16<8>(x, 8, %s);", fault) : "";
}
