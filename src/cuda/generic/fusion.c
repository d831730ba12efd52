// What the kinds of generic kernel share.
#include "cuda/generic/fusion.h"

void reshape_coordinates(Emitter *e, const Index *at, const Shape *from, const Shape *to, Index *result) {
  const Strided dense = strided_dense(from);
  if (shape_same(from, to))
    memcpy(result, at, (size_t)to->rank * sizeof *at);
  else
    index_through_view(e, at, from, &dense, to, result);
}

Expression result_compute(Emitter *e, const Result *result, const Shape *shape, const Index *at, Expression guard) {
  Index own[MAX_RANK];
  reshape_coordinates(e, at, shape, &result->value->shape, own);
  if (!result->defines) return emit_element(e, result->value, own, guard);
  const Expression element = emit_computation(e, result->value, own, guard);
  emit_bind(e, result->value, element);
  return element;
}

Expression result_term(Emitter *e, const Result *reduction, const Shape *shape, const Index *at, Expression guard) {
  Value *input = reduction->value->node->inputs[0];
  Index own[MAX_RANK];
  reshape_coordinates(e, at, shape, &input->shape, own);
  return emit_element(e, input, own, guard);
}

void result_store(Emitter *e, const Result *result, const Shape *shape, const Index *at, Expression element,
                  Expression guard) {
  if (!result->stored) return;
  Index own[MAX_RANK];
  reshape_coordinates(e, at, shape, &result->value->shape, own);
  emit_store(e, result->value, &result->at, own, element, guard);
}

static void rehearse(Emitter *probe, const Result *result, const Shape *shape, const Index *at) {
  const Index origin[MAX_RANK] = {0};
  if (result->role == ROLE_ELEMENT) result_compute(probe, result, shape, at, ALWAYS);
  if (result->role == ROLE_ROW) result_compute(probe, result, &result->value->shape, origin, ALWAYS);
  if (result->role != ROLE_REDUCTION) return;
  result_term(probe, result, shape, at, ALWAYS);
  emitter_note_node(probe, result->value->node);
  emit_bind(probe, result->value, (Expression){"total", false});
}

int fusion_statements(Context *context, const Fusion *fusion) {
  Index at[MAX_RANK];
  Emitter *probe = probe_begin(context, &fusion->domain, at);
  vec_each (result, &fusion->results) rehearse(probe, *result, &fusion->domain, at);
  return probe->name_count;
}

Group *fusion_group(Context *context, const Fusion *fusion) {
  const Result *first = fusion->results.items[0];
  if (first->defines && op_stands_alone(first->value->node->op)) return NULL;
  Arena *arena = context->backend->arena;
  Index at[MAX_RANK];
  Emitter *probe = probe_begin(context, &fusion->domain, at);
  Group *group = arena_new(arena, Group, 1);
  vec_each (result, &fusion->results) {
    rehearse(probe, *result, &fusion->domain, at);
    if ((*result)->stored) vec_push(arena, &group->outputs, (Operand){.value = (*result)->value, .at = (*result)->at});
  }
  vec_each (node, &probe->summary.nodes) vec_push(arena, &group->nodes, *node);
  vec_each (input, &probe->summary.inputs) vec_push(arena, &group->inputs, *input);
  if (!group->nodes.count || !group->outputs.count) return NULL;
  group->anchor = group->nodes.items[group->nodes.count - 1];
  return group;
}

FusionSurvey fusion_survey(Context *context, const Fusion *fusion, const Shape *shape) {
  Backend *backend = context->backend;
  Index at[MAX_RANK];
  Emitter *probe = probe_begin(context, shape, at);
  FusionSurvey survey = {.approximate = true};
  int narrowest = 16, widest = 1;
  vec_each (item, &fusion->results) {
    const Result *result = *item;
    rehearse(probe, result, shape, at);
    if (!result->stored) continue;
    // A cast that the model asks for must round the exact value.
    survey.approximate &= result->value->type == DTYPE_F32 && result->at.type != DTYPE_F32;
    if (result->role != ROLE_ELEMENT) continue;
    narrowest = (int)min_i64(narrowest, dtype_bytes(result->at.type));
    widest = (int)max_i64(widest, dtype_bytes(result->at.type));
  }
  survey.read = probe_main_read(probe, shape, at);
  survey.approximate &= !probe->discontinuous;
  vec_each (read, &probe->reads) {
    if (backend_typical(backend, shape_count(&read->value->shape)) >= survey.read.count)
      narrowest = (int)min_i64(narrowest, dtype_bytes(read->at->type));
  }
  survey.lanes = (int)min_i64(min_i64(16 / narrowest, 32 / widest), 8);
  return survey;
}

int activation_buffer(Backend *backend, Size bytes) {
  enum { LARGEST_USABLE_BOUND = 64 << 20 };
  if (size_is_late(bytes) && size_upper_bound(bytes) <= LARGEST_USABLE_BOUND)
    bytes = size_of(max_i64(size_upper_bound(bytes), 0));
  return plan_add_buffer(backend->plan, size_is_late(bytes) ? BUFFER_GROWING : BUFFER_ACTIVATION, 0, bytes);
}

void emit_allocation(Backend *backend, Block *block, int buffer, Size kept_bytes, Size bytes) {
  Step *step = plan_add_step(backend->plan, block, STEP_ALLOCATE);
  step->to = (Address){buffer, kept_bytes};
  step->size = bytes;
}

int scratch_buffer(Backend *backend, Block *block, Size bytes) {
  const int buffer = activation_buffer(backend, bytes);
  if (backend->plan->buffers.items[buffer].kind == BUFFER_GROWING)
    emit_allocation(backend, block, buffer, size_of(0), bytes);
  return buffer;
}

void fusion_emit(Context *context, Block *block, const Fusion *fusion) {
  const Result *first = fusion->results.items[0];
  const Op op = first->defines ? first->value->node->op : OP_VIEW;
  bool writes = op == OP_COMPACT;
  vec_each (result, &fusion->results) writes |= (*result)->stored && !size_is(shape_count(&(*result)->value->shape), 0);
  if (!writes) return;
  switch (op) {
  case OP_SCAN: emit_scan(context, block, first); break;
  case OP_COMPACT: emit_compact(context, block, first); break;
  case OP_SORT: emit_sort(context, block, first); break;
  case OP_SCATTER: emit_scatter(context, block, first); break;
  case OP_SUPPRESS: emit_suppress(context, block, first); break;
  default: (fusion->reduced_axes ? emit_row_kernel : emit_map_kernel)(context, block, fusion);
  }
}
