// Where values go in memory, and the copies that are made when they are wanted somewhere else too.
#include "cuda/lower/lowering.h"

const Placement *placement_of(Lowering *l, const Value *value) {
  return table_get_pointer(&l->context.placements, value);
}

void placement_record(Lowering *l, const Value *value, const Placement *at) {
  table_put_pointer(&l->context.placements, value, arena_copy(l->context.arena, at, sizeof *at));
}

static Size buffer_bytes(Lowering *l, int buffer) { return l->backend->plan->buffers.items[buffer].bytes; }

// ---- Buffers ----

void allocate_later(Lowering *l, int buffer, Size kept_bytes, Size bytes) {
  const Size sizes[] = {kept_bytes, bytes};
  table_put(&l->unallocated, &buffer, sizeof buffer, arena_copy(l->context.arena, sizes, sizeof sizes));
}

void allocate_now(Lowering *l, Block *block, int buffer) {
  const Size *sizes = table_get(&l->unallocated, &buffer, sizeof buffer);
  if (!sizes) return;
  emit_allocation(l->backend, block, buffer, sizes[0], sizes[1]);
  table_put(&l->unallocated, &buffer, sizeof buffer, NULL);
}

Placement place_in_new_buffer(Lowering *l, const Layout *layout, const Shape *shape) {
  Size bytes;
  Placement at = layout_place(layout, shape, &bytes);
  at.buffer = activation_buffer(l->backend, bytes);
  if (l->backend->plan->buffers.items[at.buffer].kind == BUFFER_GROWING)
    allocate_later(l, at.buffer, size_of(0), bytes);
  return at;
}

// ---- Looking through views ----

static bool serves(const Value *value, const Demand *demand, const Value *source, const Placement *at, Size bytes,
                   Placement *result) {
  return placement_through_views(value, source, at, result) && placement_meets(result, &value->shape, demand, bytes);
}

bool layout_for_demand(Lowering *l, Value *value, const Demand *demand, Layout *layout) {
  enum { LARGEST_SURPLUS = 4 };
  const Value *source = beneath_views(value);
  if (backend_typical(l->backend, shape_count(&source->shape)) / LARGEST_SURPLUS >
      backend_typical(l->backend, shape_count(&value->shape)))
    return false;
  *layout = layout_of_demand(demand, source->storage, value->shape.rank);
  for (const Value *view = value; view != source; view = view->node->inputs[0])
    *layout = layout_before_view(l->backend, view->node, *layout);
  // Padding the source's rows would part them where a view joins them, so that is tried last.
  const bool padded = layout->padded;
  for (int attempt = source == value && padded; attempt <= padded; ++attempt) {
    layout->padded = attempt;
    Size bytes;
    Placement at = layout_place(layout, &source->shape, &bytes), viewed;
    if (serves(value, demand, source, &at, bytes, &viewed)) return true;
  }
  return source == value;
}

bool placement_beneath_views(Backend *backend, const Value *value, const Placement *at, Placement *result) {
  *result = *at;
  for (; value_is(value, OP_VIEW); value = value->node->inputs[0]) {
    const Shape *shape = &value->shape, *source = &value->node->inputs[0]->shape;
    if (!size_same(shape_count(shape), shape_count(source))) return false;
    // The inverse of the view is the layout of its source in which the view is dense.
    const Layout layout = layout_before_view(backend, value->node, layout_dense(at->type, shape->rank));
    Size bytes;
    const Strided inverse = layout_place(&layout, source, &bytes).walk;
    Strided round_trip;
    if (!strided_compose(&value->node->as.view, shape, &inverse, source, &round_trip) ||
        !size_is(round_trip.offset, 0) || !strided_is_dense(&round_trip, shape) ||
        !strided_compose(&inverse, source, &result->walk, shape, &result->walk))
      return false;
  }
  return true;
}

// ---- Outputs ----

static bool is_only_read_once(const Value *part) {
  while (part->use_count == 1 && value_is(part, OP_VIEW)) part = part->node->inputs[0];
  return part->use_count == 1;
}

static bool suits_reader(Lowering *l, const Value *value, const Placement *at) {
  const ValueState *slot = slot_of(l, value);
  Placement viewed;
  return !slot->demanded || serves(slot->demanded, &slot->demand, value, at, buffer_bytes(l, at->buffer), &viewed);
}

// True if one more store in the group's kernel would serve the value's reader, and cost less than a launch.
static bool can_copy_for_reader(Lowering *l, const Value *value, const Group *group, const Demand *demand) {
  const ValueState *slot = slot_of(l, value);
  return group && group->writes_copies && slot->demand.vector_rows && value->type == DTYPE_F32 &&
         !shape_is_late(&value->shape) && backend_is_small(l->backend, &value->shape) &&
         slot->wish.order.at[value->shape.rank - 1] == demand->inner_axis;
}

// True if the value can be computed straight into a place that was not made for it.
static bool can_lodge(Lowering *l, const Value *value, const Placement *at, const Group *group, const Demand *demand) {
  const bool copied = can_copy_for_reader(l, value, group, demand) && size_is(at->walk.strides[demand->inner_axis], 1);
  if (!suits_reader(l, value, at) && !copied) return false;
  if (!group || group->any_output_layout) return true;
  // A tactic might write whole vectors past the end of a row.
  const Size vector = size_of(16 / dtype_bytes(at->type));
  return placement_meets(at, &value->shape, demand, buffer_bytes(l, at->buffer)) &&
         (!demand->vector_rows || size_divides(value->shape.dims[demand->inner_axis], vector, NULL));
}

static Placement part_of(Placement whole, int axis, Size start) {
  whole.walk.offset = size_add(whole.walk.offset, size_mul(start, whole.walk.strides[axis]));
  return whole;
}

static bool find_place_in_whole(Lowering *l, const Value *value, Layout natural, Placement *at) {
  const ValueState *slot = slot_of(l, value);
  Value *whole = slot->whole;
  if (!whole) return false;
  if (!placement_of(l, whole)) {
    // The whole is laid out as the part would be if the value had its way.
    Size bytes;
    const Placement own = layout_place(&natural, &value->shape, &bytes);
    Placement viewed;
    if (slot->part != value)
      natural = (Layout){.order = placement_through_views(slot->part, value, &own, &viewed)
                                      ? axes_of_placement(l->backend, &viewed, &slot->part->shape)
                                      : axes_in_order(whole->shape.rank)};
    natural.type = whole->storage;
    place_output(l, whole, natural, NULL, NULL);
  }
  const Placement part = part_of(*placement_of(l, whole), whole->node->as.axis, slot->start);
  // Other readers must not see it rounded more than it may be.
  const bool precise = part.type == value->type || part.type == value->storage || is_only_read_once(slot->part);
  return precise && placement_beneath_views(l->backend, slot->part, &part, at);
}

static Layout own_layout(Lowering *l, const Value *value, Layout natural, const Group *group, const Demand *demand) {
  const ValueState *slot = slot_of(l, value);
  if (!slot->demanded) return natural;
  Layout wish = slot->wish;
  if (!slot->demand.vector_rows) wish = (Layout){wish.type, natural.order, natural.padded};
  // If the reader wants it rounded more than it may be, that is a copy, which the same kernel can write.
  const bool sole_reader = slot_of(l, value)->assembled && is_only_read_once(slot->demanded);
  if (wish.type != value->type && !sole_reader) wish.type = natural.type;
  if (!group) return wish;
  // A tactic that can write anywhere is still fastest along its own rows.
  const int last = value->shape.rank - 1;
  if (group->any_output_layout && (last < 0 || wish.order.at[last] == natural.order.at[last])) return wish;
  wish.type = demand->type ? demand->type : wish.type;
  Size bytes;
  const Placement at = layout_place(&wish, &value->shape, &bytes);
  return placement_meets(&at, &value->shape, demand, bytes) ? wish : natural;
}

Placement place_output(Lowering *l, Value *value, Layout natural, const Group *group, const Demand *demand) {
  const Destination *to = slot_of(l, value)->destination;
  Placement at;
  bool lodged =
      to && placement_beneath_views(l->backend, to->value, &to->at, &at) && can_lodge(l, value, &at, group, demand);
  if (!lodged) lodged = find_place_in_whole(l, value, natural, &at) && can_lodge(l, value, &at, group, demand);
  if (!lodged) {
    const Layout layout = own_layout(l, value, natural, group, demand);
    at = place_in_new_buffer(l, &layout, &value->shape);
  }
  placement_record(l, value, &at);
  return at;
}

// ---- Operands and copies ----

static Copy add_copy(Lowering *l, Value *value, const Placement *at) {
  const Copy copy = {*at, fuse_copy(l, value, at)};
  vec_push(l->context.arena, &slot_of(l, value)->copies, copy);
  return copy;
}

static Copy copy_in_layout(Lowering *l, Value *value, const Layout *layout) {
  if (!value_is_weight(value) || !shape_is_constant(&value->shape)) {
    const Placement at = place_in_new_buffer(l, layout, &value->shape);
    return add_copy(l, value, &at);
  }
  const Copy copy = {placement_of_constant(l->backend, value, layout), NULL};
  vec_push(l->context.arena, &slot_of(l, value)->copies, copy);
  return copy;
}

// Steps through the places where the value already is: in itself or in anything that it views.
typedef struct Search {
  Value *value, *source;
  int next;   // 0 for the source's own place, and then its copies
  Copy found; // the value's place, and the result that fills it
} Search;

static bool search_next(Lowering *l, Search *s) {
  for (;;) {
    const ValueState *slot = slot_of(l, s->source);
    if (s->next > slot->copies.count) {
      if (!value_is(s->source, OP_VIEW)) return false;
      s->source = s->source->node->inputs[0];
      s->next = 0;
      continue;
    }
    const Copy *copy = s->next ? &slot->copies.items[s->next - 1] : NULL;
    const Placement *at = copy ? &copy->at : placement_of(l, s->source);
    ++s->next;
    s->found.result = copy ? copy->result : slot->result;
    if (at && placement_through_views(s->value, s->source, at, &s->found.at)) return true;
  }
}

static bool find_operand(Lowering *l, Value *value, const Demand *demand, Copy *copy) {
  for (Search s = {.value = value, .source = value}; search_next(l, &s);) {
    const DType type = s.found.at.type;
    const bool precise = demand->type || type == value->type || type == beneath_views(value)->storage;
    *copy = s.found;
    if (precise && placement_meets(&copy->at, &value->shape, demand, buffer_bytes(l, copy->at.buffer))) return true;
  }
  return false;
}

Placement place_operand(Lowering *l, Value *value, const Demand *demand) {
  Copy copy;
  Layout layout;
  bool found = find_operand(l, value, demand, &copy);
  if (!found && value_is(value, OP_VIEW) && layout_for_demand(l, value, demand, &layout)) {
    copy_in_layout(l, beneath_views(value), &layout);
    found = find_operand(l, value, demand, &copy);
  }
  if (!found) {
    layout = layout_of_demand(demand, beneath_views(value)->storage, value->shape.rank);
    copy = copy_in_layout(l, value, &layout);
  }
  fuse_settle(l, copy.result);
  return copy.at;
}

bool place_copy_for_reader(Lowering *l, const Group *group, const Operand *output, Placement *at) {
  Value *value = output->value;
  ValueState *slot = slot_of(l, value);
  if (suits_reader(l, value, &output->at) || !can_copy_for_reader(l, value, group, &output->demand)) return false;
  *at = place_in_new_buffer(l, &slot->wish, &value->shape);
  vec_push(l->context.arena, &slot->copies, (Copy){*at, NULL});
  return true;
}

Placement place_densely(Lowering *l, Value *value, DType type) {
  Search s = {.value = value, .source = value};
  bool found = false;
  while (!found && search_next(l, &s))
    found = s.found.at.type == type && strided_is_dense(&s.found.at.walk, &value->shape);
  const Layout layout = layout_dense(type, value->shape.rank);
  if (!found) s.found = copy_in_layout(l, value, &layout);
  fuse_settle(l, s.found.result);
  return s.found.at;
}

Result *deliver(Lowering *l, Value *value, const Placement *at) {
  for (Search s = {.value = value, .source = value}; search_next(l, &s);)
    if (placement_same(&s.found.at, at, &value->shape)) return s.found.result;
  // Copying what is beneath the views lets the kernel that computes it write the copy too.
  Value *source = beneath_views(value);
  Placement beneath;
  const bool rearranges = slot_of(l, source)->result && placement_beneath_views(l->backend, value, at, &beneath);
  return rearranges ? add_copy(l, source, &beneath).result : add_copy(l, value, at).result;
}

void assemble_concat(Lowering *l, Value *whole) {
  const Node *node = whole->node;
  if (!placement_of(l, whole)) {
    const Layout natural = {whole->storage, order_in_memory(&l->context, node->inputs[0]), false};
    place_output(l, whole, natural, NULL, NULL);
  }
  Result **writers = arena_new(l->context.arena, Result *, node->input_count);
  Size start = size_of(0);
  for (int i = 0; i < node->input_count; ++i) {
    const Placement part = part_of(*placement_of(l, whole), node->as.axis, start);
    writers[i] = deliver(l, node->inputs[i], &part);
    start = size_add(start, node->inputs[i]->shape.dims[node->as.axis]);
  }
  for (int i = 0; i < node->input_count; ++i) fuse_settle(l, writers[i]);
}
