// The tactic for matrix products of at most 16 rows: see few_rows.cuh. It takes the normalisation before a product, the
// maps after it, and a second product of the same rows that those maps read, such as a gate.
#include "cuda/tactics/decode/few_rows.h"

#include "cuda/codegen/epilogue.h"
#include "ir/composites/decoding.h"

enum { MOST_NORM_NODES = 48, MOST_GATE_NODES = 16, MOST_CHOICES = 64 };
_Static_assert((int)FEW <= FEW_ROWS, "the kernel takes what the regime promises");

// ---- The normalisation ----

// True for a view that keeps each row whole, whichever rows it takes.
static bool takes_whole_rows(const Value *view) {
  const Value *source = view->node->inputs[0];
  const Strided *walk = &view->node->as.view;
  const Size depth = view->shape.dims[last_axis(view)];
  bool whole = source->shape.rank && size_same(depth, source->shape.dims[last_axis(source)]) &&
               size_is(walk->strides[last_axis(view)], 1) && size_divides(walk->offset, depth, NULL);
  for (int axis = 0; axis < last_axis(view); ++axis) whole &= size_divides(walk->strides[axis], depth, NULL);
  return whole;
}

// True for a view that repeats a row's one element along it.
static bool spreads_along_rows(const Value *view) {
  const Value *source = view->node->inputs[0];
  Shape narrow = view->shape;
  narrow.dims[last_axis(view)] = size_of(1);
  return size_is(view->node->as.view.strides[last_axis(view)], 0) && size_is(view->node->as.view.offset, 0) &&
         size_same(shape_count(&source->shape), shape_count(&narrow)) &&
         strided_is_dense(&view->node->as.view, &narrow);
}

static bool is_row_sum(const Value *value, const Shape *domain) {
  const Node *node = value->node;
  return node->op == OP_REDUCE && node->as.reduce.kind == REDUCE_SUM && value->type == DTYPE_F32 &&
         node->as.reduce.axes == 1u << (domain->rank - 1) && shape_same(&node->inputs[0]->shape, domain);
}

typedef struct Normalising {
  const Region *region;
  Products *products;
  const Shape *domain; // of the normalised value
  int budget;          // of nodes to look at
} Normalising;

// True if the value comes from a sum along its own row, by way of maps that no group has.
static bool needs_statistic(Normalising *norm, const Value *value, int depth) {
  enum { FARTHEST = 16 };
  const Node *node = value->node;
  if (depth > FARTHEST || --norm->budget < 0 || norm->region->owners[node->id]) return false;
  if (node->op == OP_VIEW)
    return value->shape.rank && spreads_along_rows(value) && needs_statistic(norm, node->inputs[0], depth + 1);
  for (int i = 0; node->op == OP_MAP && i < node->input_count; ++i)
    if (needs_statistic(norm, node->inputs[i], depth + 1)) return true;
  return is_row_sum(value, norm->domain);
}

// Takes what depends on a statistic, and the maps that only give a statistic its terms.
static void take_norm(Normalising *norm, Value *value, bool is_term) {
  Group *group = norm->region->group;
  Products *p = norm->products;
  norm->budget = 4 * MOST_NORM_NODES;
  const bool dependent = needs_statistic(norm, value, 0);
  if (dependent) value = beneath_views(value);
  Node *node = value->node;
  if (group->nodes.count >= MOST_NORM_NODES || !region_may_take(norm->region, value) ||
      !(dependent || (is_term && node->op == OP_MAP && value_sole_user(value))))
    return;
  if (node->op == OP_REDUCE) {
    if (p->statistic_count == MOST_STATISTICS) return;
    p->statistics[p->statistic_count++] = value;
  }
  group_add_node(norm->region->backend, group, node);
  for (int i = 0; i < node->input_count; ++i) take_norm(norm, node->inputs[i], node->op == OP_REDUCE);
}

// True if the group's nodes read the value at the row that they are computing, and at no other.
static bool is_read_in_its_row(const Value *value) {
  for_each_use (use, value) {
    if (use->node->op == OP_VIEW && !(use->node->outputs[0]->shape.rank && spreads_along_rows(use->node->outputs[0]) &&
                                      is_read_in_its_row(use->node->outputs[0])))
      return false;
  }
  return true;
}

Value *beneath_row_views(Value *value) {
  while (value_is(value, OP_VIEW) && takes_whole_rows(value)) value = value->node->inputs[0];
  return value;
}

// The norm is taken whole or not at all: without its sums, every block would repeat work for no kernel saved.
static void claim_norm(const Region *region, Products *p) {
  Group *group = region->group, trial = *group;
  Value *normalised = beneath_row_views(p->rows);
  trial.nodes.items =
      arena_copy(region->backend->arena, group->nodes.items, (size_t)group->nodes.count * sizeof(Node *));
  trial.nodes.capacity = trial.nodes.count;
  const Region tried = {region->backend, &trial, region->owners};
  if (!value_is(normalised, OP_VIEW)) take_norm(&(Normalising){&tried, p, &normalised->shape, 0}, normalised, false);
  bool sound = p->statistic_count > 0;
  vec_each (node, &trial.nodes) {
    const Value *value = (*node)->outputs[0];
    if (!group_has_node(group, *node) && value != normalised) sound &= is_read_in_its_row(value);
  }
  if (!sound) {
    p->statistic_count = 0;
    return;
  }
  *group = trial;
  if (p->statistic_count > 1 && p->statistics[0]->node->position > p->statistics[1]->node->position) {
    Value *first = p->statistics[1];
    p->statistics[1] = p->statistics[0];
    p->statistics[0] = first;
  }
}

// ---- The gate ----

static bool same_operands(const Node *a, const Node *b) {
  return a->op == b->op && a->arithmetic == b->arithmetic && a->inputs[0] == b->inputs[0] &&
         (a->op != OP_ROUTED || a->inputs[ROUTED_EXPERTS] == b->inputs[ROUTED_EXPERTS]) &&
         shape_same(&a->outputs[0]->shape, &b->outputs[0]->shape);
}

// The other product of the same rows that the value comes from by maps alone, or NULL.
static Node *find_twin(const Region *region, const Value *value, int depth) {
  Node *node = value->node, *anchor = region->group->anchor, *found = NULL;
  if (region->owners[node->id] || node == anchor) return NULL;
  if (node->op == anchor->op) return same_operands(node, anchor) ? node : NULL;
  for (int i = 0; !found && depth && node->op == OP_MAP && i < node->input_count; ++i)
    found = find_twin(region, node->inputs[i], depth - 1);
  return found;
}

static void take_path(const Region *region, Value *value, const Node *twin) {
  if (find_twin(region, value, MOST_GATE_NODES / 2) != twin || !region_may_take(region, value)) return;
  Node *node = value->node;
  group_add_node(region->backend, region->group, node);
  for (int i = 0; node != twin && i < node->input_count; ++i) take_path(region, node->inputs[i], twin);
}

static void claim_gate(const Region *region, Products *p, Value *value) {
  Node *twin = find_twin(region, value, MOST_GATE_NODES / 2);
  UnitWeights *weights = twin && p->count < MOST_MATRICES ? unit_weights_of(region->backend, twin) : NULL;
  if (!weights || weights->levels != p->weights[0]->levels ||
      memcmp(&weights->format, &p->weights[0]->format, sizeof weights->format) != 0)
    return;
  take_path(region, value, twin);
  if (group_has_node(region->group, twin)) p->weights[p->count++] = weights;
}

// ---- Claiming ----

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  if (!product_streams_weights(backend, anchor) || !backend_is_few(backend, product_rows(anchor))) return false;
  UnitWeights *weights = unit_weights_of(backend, anchor);
  if (!weights || weights->depth % ROW_VECTOR || choices_of(anchor) > MOST_CHOICES) return false;
  Products *p = group->detail = arena_new(backend->arena, Products, 1);
  *p = (Products){.weights = {weights}, .count = 1, .rows = anchor->inputs[0]};
  const Region region = {backend, group, owners};
  Epilogue epilogue;
  group_add_node(backend, group, anchor);
  epilogue_claim(backend, group, owners, anchor->outputs[0], last_axis(anchor->outputs[0]), &epilogue);
  const Operand *read = group->inputs.items, *end = read + group->inputs.count;
  memset(&group->inputs, 0, sizeof group->inputs);
  for (const Operand *input = read; input < end; ++input) claim_gate(&region, p, input->value);
  claim_norm(&region, p);
  vec_each (node, &group->nodes) {
    for (int i = 0; i < (*node)->input_count; ++i) {
      Value *input = (*node)->inputs[i];
      const bool is_weight = ((*node)->op == OP_MATMUL || (*node)->op == OP_ROUTED) && i == 1;
      if (!is_weight && !group_has_node(group, beneath_views(input)->node)) region_add_inputs(&region, input);
    }
  }
  return true;
}

const Tactic few_rows_tactic = {
    .name = "few_rows", .tier = TIER_PORTABLE, .claim = claim, .emit = few_rows_emit, .emits_last = true};
