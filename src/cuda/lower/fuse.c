// Gathers results into generic kernels. A kernel stays open, and later results may join it, until something outside it
// reads one of its results; that is when it is scheduled.
#include "cuda/lower/lowering.h"

enum { MOST_OPEN = 16, MOST_RESULTS = 24, MOST_READS = 48, MOST_COST = 600, MOST_REDUCTIONS = 4 };

void fuse_forget(Lowering *l, const Fusion *fusion) {
  int kept = 0;
  for (int i = 0; i < l->open.count; ++i)
    if (l->open.items[i]->fusion != fusion) l->open.items[kept++] = l->open.items[i];
  l->open.count = kept;
}

static void close_fusion(Lowering *l, const Fusion *fusion) {
  const int count = l->open.count;
  fuse_forget(l, fusion);
  if (l->open.count < count) vec_push(l->context.arena, &l->tasks, (Task){.fusion = fusion});
}

void fuse_settle(Lowering *l, Result *result) {
  if (!result) return;
  result->stored = true;
  close_fusion(l, result->fusion);
}

void fuse_close_all(Lowering *l) {
  while (l->open.count) close_fusion(l, l->open.items[0]->fusion);
}

// The node that the result computes. A copy has none.
static Node *node_of(const Result *result) { return result->defines ? result->value->node : NULL; }
static bool is_reduction(const Result *result) { return result->defines && value_is(result->value, OP_REDUCE); }

static const Shape *domain_of(const Result *result) {
  return is_reduction(result) ? &result->value->node->inputs[0]->shape : &result->value->shape;
}

static void rehearse(Emitter *probe, const Result *result, const Shape *shape, const Index *at) {
  if (is_reduction(result))
    result_term(probe, result, shape, at, ALWAYS);
  else
    result_compute(probe, result, shape, at, ALWAYS);
}

// ---- Joining ----

static Shape row_shape(const Fusion *fusion) {
  Shape shape = fusion->domain;
  for (int axis = 0; axis < shape.rank; ++axis)
    if (fusion->reduced_axes >> axis & 1) shape.dims[axis] = size_of(1);
  return shape;
}

// Sets the result's role, and changes `fusion` to what it would be with the result.
static bool find_role(Fusion *fusion, Result *result, bool columns) {
  const Size count = shape_count(domain_of(result));
  const Shape rows = row_shape(fusion);
  if (!is_reduction(result)) {
    result->role = size_same(count, shape_count(&fusion->domain)) ? ROLE_ELEMENT : ROLE_ROW;
    return result->role == ROLE_ELEMENT || (fusion->reduced_axes && size_same(count, shape_count(&rows)));
  }
  result->role = ROLE_REDUCTION;
  const unsigned axes = result->value->node->as.reduce.axes;
  int reductions = 0;
  vec_each (other, &fusion->results) reductions += (*other)->role == ROLE_REDUCTION;
  if (reductions)
    return reductions < MOST_REDUCTIONS && axes == fusion->reduced_axes &&
           shape_same(domain_of(result), &fusion->domain);
  if (!size_same(count, shape_count(&fusion->domain)) || fusion_contraction(fusion)) return false;
  fusion->domain = *domain_of(result);
  fusion->reduced_axes = axes;
  fusion->columns = columns;
  return true;
}

// Sets the result's level. False if it reads one of the fusion's results anywhere but at its own element or row.
static bool reads_in_step(Lowering *l, const Fusion *original, const Fusion *fusion, Result *result) {
  const Shape rows = row_shape(fusion), *shape = result->role == ROLE_ROW ? &rows : &fusion->domain;
  Index at[MAX_RANK];
  Emitter *probe = probe_begin(&l->context, shape, at);
  rehearse(probe, result, shape, at);
  const Index element = index_flatten(probe, at, shape), row = index_flatten(probe, at, &rows);
  result->level = 0;
  vec_each (read, &probe->reads) {
    const Result *source = slot_of(l, read->value)->result;
    if (!source || source->fusion != original) continue;
    if (source->role == ROLE_ELEMENT && result->role == ROLE_ROW) return false;
    if (!index_same(read->position, source->role == ROLE_ELEMENT ? element : row)) return false;
    result->level = (int)max_i64(result->level, source->level);
  }
  const bool sweeps_again = result->level > 0 && result->role != ROLE_ROW;
  result->level += result->role == ROLE_REDUCTION;
  return !(sweeps_again && rows_want_splitting(l->backend, fusion));
}

// `*joined` is what the kernel would be with the result.
static bool can_join(Lowering *l, const OpenFusion *open, Result *result, const Emitter *probe, bool columns,
                     Fusion *joined) {
  *joined = *open->fusion;
  if (joined->results.count >= MOST_RESULTS || open->reads.count + probe->reads.count > MOST_READS ||
      open->cost + probe->summary.nodes.count > MOST_COST)
    return false;
  return find_role(joined, result, columns) && reads_in_step(l, open->fusion, joined, result);
}

static bool feeds(Lowering *l, const OpenFusion *open, const Emitter *probe) {
  vec_each (read, &probe->reads) {
    const Result *source = slot_of(l, read->value)->result;
    if (source && source->fusion == open->fusion) return true;
  }
  return false;
}

static bool same_innermost_axis(Lowering *l, const Result *a, const Result *b) {
  const Shape *shape = &a->value->shape;
  if (!shape_same(shape, &b->value->shape)) return false;
  for (int axis = 0; axis < shape->rank; ++axis)
    if (size_is(a->at.walk.strides[axis], 1) != size_is(b->at.walk.strides[axis], 1) && !size_is(shape->dims[axis], 1))
      return false;
  return backend_is_small(l->backend, shape);
}

// True if joining would save reading something large twice, or a launch: for one of many small copies, or for a map
// that is not large beside one whose results are final, so that waiting costs them nothing.
static bool is_sibling(Lowering *l, const OpenFusion *open, const Result *result, const Emitter *probe) {
  enum { SMALL = 1 << 16 };
  const Shape *domain = domain_of(result);
  if (fusion_contraction(open->fusion) || !shape_same(domain, &open->fusion->domain)) return false;
  if (!result->defines && !open->fusion->results.items[0]->defines &&
      backend_typical(l->backend, shape_count(domain)) <= SMALL)
    return true;
  bool final = !open->fusion->reduced_axes && !is_reduction(result);
  vec_each (other, &open->fusion->results) final &= (*other)->stored && same_innermost_axis(l, *other, result);
  if (final) return true;
  vec_each (read, &probe->reads) {
    vec_each (other, &open->reads) {
      if (*other == read->value && size_same(shape_count(&read->value->shape), shape_count(domain))) return true;
    }
  }
  return false;
}

static OpenFusion *find_host(Lowering *l, Result *result, const Emitter *probe, bool columns) {
  const Node *node = node_of(result);
  if (node && (op_is_contraction(node->op) || op_stands_alone(node->op))) return NULL;
  for (int siblings = 0; siblings < 2; ++siblings) {
    for (int i = l->open.count - 1; i >= 0; --i) {
      OpenFusion *open = l->open.items[i];
      const bool related = feeds(l, open, probe) ? !siblings : siblings && is_sibling(l, open, result, probe);
      Fusion joined;
      if (!related || !can_join(l, open, result, probe, columns, &joined)) continue;
      *open->fusion = joined;
      open->weight += siblings && result->defines;
      return open;
    }
  }
  return NULL;
}

static OpenFusion *open_fusion(Lowering *l, Result *result, bool columns) {
  Arena *arena = l->context.arena;
  OpenFusion *open = arena_new(arena, OpenFusion, 1);
  open->fusion = arena_new(arena, Fusion, 1);
  open->fusion->domain = *domain_of(result);
  open->fusion->columns = columns;
  open->weight = 1;
  result->role = is_reduction(result) ? ROLE_REDUCTION : ROLE_ELEMENT;
  result->level = is_reduction(result);
  if (is_reduction(result)) open->fusion->reduced_axes = result->value->node->as.reduce.axes;
  vec_push(arena, &l->open, open);
  return open;
}

static void add_result(Lowering *l, Result *result, const Emitter *probe, bool columns) {
  Arena *arena = l->context.arena;
  OpenFusion *open = find_host(l, result, probe, columns);
  if (!open) open = open_fusion(l, result, columns);
  result->fusion = open->fusion;
  vec_push(arena, &open->fusion->results, result);
  open->cost += probe->summary.nodes.count;
  vec_each (read, &probe->reads) {
    Result *source = slot_of(l, read->value)->result;
    if (source && source->fusion == open->fusion) continue;
    fuse_settle(l, source);
    vec_push(arena, &open->reads, read->value);
  }
  // An open kernel keeps all that it reads alive.
  int weight = 0;
  vec_each (other, &l->open) weight += (*other)->weight;
  if (weight > MOST_OPEN) close_fusion(l, l->open.items[0]->fusion);
}

Result *fuse_copy(Lowering *l, Value *value, const Placement *at) {
  Result *result = arena_new(l->context.arena, Result, 1);
  *result = (Result){.value = value, .at = *at};
  Index coordinates[MAX_RANK];
  Emitter *probe = probe_begin(&l->context, &value->shape, coordinates);
  rehearse(probe, result, &value->shape, coordinates);
  add_result(l, result, probe, false);
  return result;
}

// ---- Nodes ----

// Neighbouring threads of a convolution or a matrix product read neighbouring weights, if those are constant.
static void arrange_weights(Lowering *l, const Node *node, const Placement *output) {
  Value *weights = node->inputs[1], *source = beneath_views(weights);
  const int rank = weights->shape.rank, inner = node->op == OP_MATMUL ? rank - 1 : 1;
  if (!value_is_weight(source) || value_uniform_element(source) || placement_of(l, source) ||
      !size_is(output->walk.strides[inner], 1))
    return;
  const WeightForm form = weight_form(source);
  const bool dequantises = form.has_scales || form.has_zero_points;
  if (dequantises && value_is_large_weight(source)) return; // it is smaller as it lies
  const DType type = dequantises || source->storage != source->type ? source->storage : form.type;
  const bool by_filter = node->op == OP_CONV && (!node->as.conv.transposed || size_is(weights->shape.dims[1], 1));
  Layout layout = layout_of_demand(&(Demand){.vector_rows = true, .inner_axis = by_filter ? 0 : inner}, type, rank);
  layout.padded = false;
  for (const Value *view = weights; view != source; view = view->node->inputs[0])
    layout = layout_before_view(l->backend, view->node, layout);
  const Placement at = placement_of_constant(l->backend, source, &layout);
  placement_record(l, source, &at);
}

// A value that is enlarged on its way to a destination takes that one's order, so that the smaller is transposed.
static Axes order_before_enlarging(Lowering *l, const Value *value, Axes order) {
  enum { FARTHEST = 8, LEAST_GROWTH = 2 };
  const Value *later = value;
  for (int step = 0; step < FARTHEST && (later == value || !slot_of(l, later)->kept); ++step) {
    const Use *use = later->uses;
    if (!use || !(use->node->op == OP_MAP || (use->node->op == OP_GATHER && !use->index))) return order;
    later = use->node->outputs[0];
  }
  const Destination *to = slot_of(l, later)->destination;
  const bool enlarged = backend_typical(l->backend, shape_count(&later->shape)) / LEAST_GROWTH >=
                        backend_typical(l->backend, shape_count(&value->shape));
  return to && to->value == later && enlarged ? axes_of_placement(l->backend, &to->at, &later->shape) : order;
}

static Placement place_result(Lowering *l, Node *node, Axes order) {
  Value *value = node->outputs[0];
  const Layout natural = {value->storage, order, false};
  if (node->op != OP_COMPACT) return place_output(l, value, natural, NULL, NULL);
  // Its extent is not known until it has been written.
  const Placement at = place_in_new_buffer(l, &natural, &node->inputs[0]->shape);
  placement_record(l, value, &at);
  return at;
}

static void fuse_alone(Lowering *l, Node *node, Result *result) {
  Index at[MAX_RANK];
  Emitter *probe = probe_begin(&l->context, &(Shape){0}, at);
  for (int i = 0; i < node->input_count; ++i) {
    Emitter *operand = probe_begin(&l->context, &node->inputs[i]->shape, at);
    emit_element(operand, node->inputs[i], at, ALWAYS);
    vec_each (read, &operand->reads) vec_push(l->context.arena, &probe->reads, *read);
  }
  const bool inherits = node->op == OP_SCAN || node->op == OP_SCATTER;
  result->at = place_result(
      l, node, inherits ? order_in_memory(&l->context, node->inputs[0]) : axes_in_order(result->value->shape.rank));
  add_result(l, result, probe, false);
  fuse_settle(l, result);
}

// A small table that a much larger result reads against its grain, such as the cosines of rotary embeddings, is laid
// out again, while no kernel has read it yet. Returns true if one was.
static bool turn_table(Lowering *l, Emitter *probe, const Shape *domain, const Index *at) {
  enum { LEAST_REPEATS = 4 };
  const Axes all = probe_main_read(probe, domain, at).order, order = axes_select(&all, ~0u, domain);
  const int64_t count = backend_typical(l->backend, shape_count(domain));
  vec_each (read, &probe->reads) {
    ValueState *slot = slot_of(l, read->value);
    const Shape *shape = &read->value->shape;
    if (!order.count || !slot->result || slot->result->stored || slot->turned || slot->demanded || slot->destination ||
        slot->whole || slot->result->role != ROLE_ELEMENT || fusion_contraction(slot->result->fusion) ||
        shape_is_late(shape) || backend_typical(l->backend, shape_count(shape)) > count / LEAST_REPEATS)
      continue;
    const Variable *inner = at[order.at[order.count - 1]].terms[0].variable;
    const double step = index_slope(probe, read->position, inner);
    const Strided dense = strided_dense(shape);
    for (int axis = 0; index_slope(probe, read->address, inner) > 1 && axis < shape->rank; ++axis) {
      if (size_is(shape->dims[axis], 1) || (double)backend_typical(l->backend, dense.strides[axis]) != step) continue;
      Layout layout = layout_of_demand(&(Demand){.vector_rows = true, .inner_axis = axis}, read->at->type, shape->rank);
      layout.padded = false;
      slot->result->at = place_in_new_buffer(l, &layout, shape);
      placement_record(l, read->value, &slot->result->at);
      return slot->turned = true;
    }
  }
  return false;
}

// A dry run of the result, once it computes what is not worth a kernel of its own. One open kernel that it can join is
// left to it.
static Emitter *rehearse_with_recomputing(Lowering *l, Result *result, Index *at) {
  const Shape *domain = domain_of(result);
  for (;;) {
    Emitter *probe = probe_begin(&l->context, domain, at);
    rehearse(probe, result, domain, at);
    bool changed = false, has_host = false;
    for (int i = l->open.count - 1; i >= 0 && !changed; --i) {
      const OpenFusion *open = l->open.items[i];
      Fusion joined;
      if (!feeds(l, open, probe)) continue;
      if (!has_host && !op_is_contraction(result->value->node->op) && can_join(l, open, result, probe, false, &joined))
        has_host = true;
      else
        changed = recompute_in_reader(l, open->fusion, result->value->node, probe, domain, at);
    }
    if (!changed && (op_is_contraction(result->value->node->op) || !turn_table(l, probe, domain, at))) return probe;
  }
}

void fuse_node(Lowering *l, Node *node) {
  Value *value = node->outputs[0];
  Result *result = slot_of(l, value)->result = arena_new(l->context.arena, Result, 1);
  *result = (Result){.value = value, .defines = true};
  if (op_stands_alone(node->op)) {
    fuse_alone(l, node, result);
    return;
  }
  const bool multiplies = node->op == OP_CONV || node->op == OP_MATMUL;
  if (multiplies) {
    result->at = place_result(l, node,
                              node->op == OP_CONV ? order_in_memory(&l->context, node->inputs[0])
                                                  : axes_in_order(value->shape.rank));
    arrange_weights(l, node, &result->at);
  }
  const Shape *domain = domain_of(result);
  Index at[MAX_RANK];
  Emitter *probe = rehearse_with_recomputing(l, result, at);
  const Axes order = probe_main_read(probe, domain, at).order, moving = axes_select(&order, ~0u, domain);
  if (!multiplies) result->at = place_result(l, node, order_before_enlarging(l, value, order));
  add_result(l, result, probe,
             node->op == OP_REDUCE && moving.count && !(node->as.reduce.axes >> moving.at[moving.count - 1] & 1));
}
