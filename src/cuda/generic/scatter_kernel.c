// Scattering without atomics. The data is copied; then, of the updates to one place, the first one's thread combines
// them all in order. It finds the others by looking at every index if they are few, and otherwise by sorting them.
#include "cuda/codegen/faults.h"
#include "cuda/generic/fusion.h"

enum { THREADS = 256, MOST_UNSORTED = 64 };

typedef struct Scatter {
  Emitter *e;
  const Node *node;
  int axis;
  Size length; // of a row of updates
  Index at[MAX_RANK];
  Value *order; // the positions of the indices, sorted by target; NULL if they are few
} Scatter;

Expression emit_target(Emitter *e, Expression index, Size extent) {
  Expression valid = ALWAYS;
  const Index place = emit_lookup(e, index, extent, (Index){0}, &valid);
  return emit_value(e, "Index", false, "%s ? %s : %s", valid.text, index_text(e, place).text, emit_size(e, extent));
}

// Rows that share their indices share one sort.
static Value *sort_indices(Context *context, Block *block, Node *node) {
  Module *module = node->graph->module;
  Value *indices = node->inputs[1];
  const int axis = node->as.scatter.axis;
  Strided walk;
  value_view_source(indices, &walk);
  Value *order = arena_new(context->arena, Value, 1);
  *order = (Value){.node = node, .id = module->value_count++, .type = DTYPE_I64, .shape = indices->shape};
  for (int other = 0; other < order->shape.rank; ++other)
    if (other != axis && size_is(walk.strides[other], 0))
      order->shape.dims[other] = size_min(order->shape.dims[other], size_of(1));

  const Layout layout = layout_dense(DTYPE_I64, order->shape.rank);
  Size bytes;
  Placement *at = arena_new(context->arena, Placement, 1);
  *at = layout_place(&layout, &order->shape, &bytes);
  at->buffer = scratch_buffer(context->backend, block, bytes);
  for (int other = 0; other < order->shape.rank; ++other)
    if (other != axis && size_is(walk.strides[other], 0)) at->walk.strides[other] = size_of(0);
  emit_sorting(context, block,
               &(Sorting){.node = node,
                          .keys = indices,
                          .axis = axis,
                          .wraps = true,
                          .extent = node->inputs[0]->shape.dims[axis],
                          .positions = order,
                          .at = at});
  table_put_pointer(&context->placements, order, at);
  return order;
}

// Moves to the update that has this rank in the row, and returns its target.
static Expression seek(Scatter *s, const char *rank) {
  Emitter *e = s->e;
  s->at[s->axis] = index_define(e, s->length, "%s", rank);
  if (s->order) s->at[s->axis] = index_define(e, s->length, "(Index)%s", emit_element(e, s->order, s->at, ALWAYS).text);
  return emit_target(e, emit_element(e, s->node->inputs[1], s->at, ALWAYS), s->node->inputs[0]->shape.dims[s->axis]);
}

static void emit_updates(Scatter *s, const Result *result) {
  Emitter *e = s->e;
  const Size extent = result->value->shape.dims[s->axis];
  const Reduction kind = s->node->as.scatter.kind;
  emit_line(e, "const Index rank = %s;", index_text(e, s->at[s->axis]).text);
  const Expression target = seek(s, "rank");
  const Expression outside = {emit_text(e, "%s == %s", target.text, emit_size(e, extent)), false};
  emit_fault(e, kernel_fault(e->k, s->node->fault), outside, ALWAYS);
  emit_line(e, "if (%s) return;", outside.text);
  if (s->order) {
    emit_open(e, "if (rank)");
    emit_line(e, "if (%s == %s) return;", seek(s, "rank - 1").text, target.text);
    emit_close(e);
  }
  const Index place = s->at[s->axis] = index_define(e, extent, "%s", target.text);
  const Expression total =
      emit_mutable(e, device_type(result->value->type), false,
                   kind == REDUCE_REPLACE ? "0" : emit_element(e, s->node->inputs[0], s->at, ALWAYS).text);
  emit_open(e, "for (Index other = %s; other < %s; ++other)", s->order ? "rank" : "0", emit_size(e, s->length));
  emit_line(e, "if (%s != %s) %s;", seek(s, "other").text, target.text, s->order ? "break" : "continue");
  if (!s->order) emit_line(e, "if (other < rank) return;");
  const Expression update = emit_element(e, s->node->inputs[2], s->at, ALWAYS);
  emit_line(e, "%s = %s::of(%s, %s);", total.text, reduction_name(kind, false), total.text, update.text);
  emit_close(e);
  s->at[s->axis] = place;
  emit_store(e, result->value, &result->at, s->at, total, ALWAYS);
}

void emit_scatter(Context *context, Block *block, const Result *result) {
  Node *node = result->value->node;
  Result copy = {.value = node->inputs[0], .at = result->at, .stored = true}, *copies = &copy;
  fusion_emit(context, block, &(Fusion){.results = {&copies, 1, 1}, .domain = copy.value->shape});
  const Shape *shape = &node->inputs[2]->shape;
  const Size count = shape_count(shape);
  if (size_is(count, 0)) return;

  Scatter s = {.node = node, .axis = node->as.scatter.axis, .length = shape->dims[node->as.scatter.axis]};
  if (size_upper_bound(s.length) > MOST_UNSORTED) s.order = sort_indices(context, block, node);
  Emitter *e = s.e = emitter_begin(context, "generic_scatter", THREADS);
  emitter_note_node(e, node);
  const Index thread = index_define(e, count, "(Index)blockIdx.x * %d + threadIdx.x", THREADS);
  emit_line(e, "if (%s >= %s) return;", index_text(e, thread).text, emit_size(e, count));
  const Axes placed = axes_of_placement(context->backend, &result->at, &result->value->shape);
  const Axes order = axes_select(&placed, ~0u, shape);
  index_spread(e, thread, shape, &order, s.at);
  emit_updates(&s, result);
  emitter_finish(e, block, "generic.cuh", size_ceil_div(count, size_of(THREADS)), s.order ? "sorted" : "searched");
}
