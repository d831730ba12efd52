// The tactic for OP_APPEND. It stores the new rows, computing them on the way, and copies the others only if the
// cache's next value does not go where the cache lies.
#include "cuda/tactics/decode/append.h"

#include "cuda/tactics/decode/inlined.h"
#include "ir/composites/decoding.h"

enum { THREADS = 128, MOST_LANES = 8 };

bool append_is_in_place(const Operand *cache, const Operand *next) {
  return shape_same(&cache->value->shape, &next->value->shape) &&
         placement_same(&cache->at, &next->at, &next->value->shape);
}

static bool wants(Backend *backend, Node *node) {
  (void)backend;
  return node->op == OP_APPEND;
}

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  if (!wants(backend, anchor)) return false;
  group_add_node(backend, group, anchor);
  region_take_operands(&(Region){backend, group, owners}, anchor->inputs, anchor->input_count);
  vec_push(backend->arena, &group->outputs, (Operand){.value = anchor->outputs[0]});
  group->any_output_layout = true;
  return true;
}

// A kernel with a thread for each few elements of a shape.
typedef struct Sweep {
  Emitter *e;
  Size threads;
  Index at[MAX_RANK];
  Expression start; // of the new rows, for this thread's batch entry
} Sweep;

static Sweep begin_sweep(Backend *backend, const Group *group, const char *name, const Shape *shape) {
  const Node *node = group->anchor;
  const int last = shape->rank - 1;
  int lanes = node->as.append.axis == last ? 1 : MOST_LANES;
  while (!size_divides(shape->dims[last], size_of(lanes), NULL)) lanes /= 2;
  Sweep s = {.e = inlined_begin(backend, group, name, THREADS),
             .threads = size_div(shape_count(shape), size_of(lanes))};
  emitter_note_node(s.e, group->anchor);
  emitter_reach(s.e, shape_count(shape));
  emitter_set_lanes(s.e, lanes);
  const Index thread = index_define(s.e, s.threads, "(Index)blockIdx.x * %d + threadIdx.x", THREADS);
  emit_line(s.e, "if (%s >= %s) return;", index_text(s.e, thread).text, emit_size(s.e, s.threads));
  const Axes all = axes_in_order(shape->rank), order = axes_select(&all, ~0u, shape);
  index_spread(s.e, index_lanes(s.e, thread), shape, &order, s.at);
  const Index entry = node->as.append.axis ? s.at[0] : (Index){0};
  s.start = emit_element(s.e, node->inputs[APPEND_STARTS], &entry, ALWAYS);
  return s;
}

static void finish_sweep(const Sweep *s, Block *block, const char *description) {
  emitter_finish(s->e, block, "generic.cuh", size_ceil_div(s->threads, size_of(THREADS)), description);
}

static void emit_old_rows(Backend *backend, Block *block, const Group *group) {
  const Node *node = group->anchor;
  const Operand *next = group->outputs.items;
  const int axis = node->as.append.axis;
  Value *cache = node->inputs[APPEND_CACHE];
  Sweep s = begin_sweep(backend, group, "append_copy", &next->value->shape);
  Expression kept = index_within(s.e, s.at[axis], cache->shape.dims[axis]);
  if (node->as.append.clears)
    kept = emit_both(s.e, kept,
                     emit_value(s.e, "bool", false, "(i64)%s < %s", index_text(s.e, s.at[axis]).text, s.start.text));
  Expression element = emit_element(s.e, cache, s.at, kept);
  if (kept.text)
    element = emit_value(s.e, device_type(cache->type), element.varies, "%s ? %s : %s", kept.text, element.text,
                         emit_zero(s.e, cache->type));
  emit_store(s.e, next->value, &next->at, s.at, element, ALWAYS);
  finish_sweep(&s, block, "the old rows");
}

static void emit_new_rows(Backend *backend, Block *block, const Group *group) {
  const Node *node = group->anchor;
  const Operand *next = group->outputs.items;
  const int axis = node->as.append.axis;
  const Size extent = next->value->shape.dims[axis];
  Sweep s = begin_sweep(backend, group, "append", &node->inputs[APPEND_ROWS]->shape);
  const Expression element = emit_element(s.e, node->inputs[APPEND_ROWS], s.at, ALWAYS);
  const Expression place =
      emit_value(s.e, "u64", false, "(u64)%s + %s", s.start.text, index_text(s.e, s.at[axis]).text);
  s.at[axis] = index_define(s.e, extent, "(Index)%s", place.text);
  emit_store(s.e, next->value, &next->at, s.at, element,
             emit_value(s.e, "bool", false, "%s < (u64)%s", place.text, emit_size(s.e, extent)));
  finish_sweep(&s, block, "the new rows");
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  (void)configuration;
  bool in_place = false;
  vec_each (input, &group->inputs)
    in_place |= input->value == group->anchor->inputs[APPEND_CACHE] && append_is_in_place(input, group->outputs.items);
  if (!in_place || group->anchor->as.append.clears) emit_old_rows(backend, block, group);
  emit_new_rows(backend, block, group);
}

const Tactic append_tactic = {
    .name = "append", .tier = TIER_GENERIC, .claim = claim, .emit = emit, .wants_composite = wants};
