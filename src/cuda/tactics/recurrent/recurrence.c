#include "cuda/tactics/recurrent/recurrence.h"

#include "ir/sizes/mentions.h"

static bool has_gates(const Recurrence *r, const Value *value) {
  const Shape *shape = &value->shape;
  if (!shape->rank) return false;
  const Size columns = shape->dims[shape->rank - 1];
  return size_is_constant(columns) && columns.constant > 0 && columns.constant % r->hidden == 0 &&
         size_same(shape_product(shape, 0, shape->rank - 1), size_times(r->batch, r->directions));
}

// True of a view that keeps the rows, and takes some neighbouring gates.
static bool selects_gates(const Recurrence *r, const Node *view) {
  const Shape *shape = &view->outputs[0]->shape;
  const Strided *walk = &view->as.view;
  const int last = shape->rank - 1;
  const int64_t pitch = gates_of(r, view->inputs[0]) * r->hidden;
  if (!size_is_constant(walk->offset) || walk->offset.constant % r->hidden ||
      walk->offset.constant + shape->dims[last].constant > pitch)
    return false;
  for (int axis = 0; axis <= last; ++axis) {
    const Size wanted = axis == last ? size_of(1) : size_times(shape_product(shape, axis + 1, last), pitch);
    if (!size_is(shape->dims[axis], 1) && !size_same(walk->strides[axis], wanted)) return false;
  }
  return true;
}

static void note_iteration(void *pair, const Symbol *symbol) {
  const Symbol **symbols = pair;
  if (symbol == symbols[0]) symbols[1] = symbol;
}

static bool mentions_iteration(const Recurrence *r, const Node *node) {
  const Symbol *symbols[] = {r->loop->as.loop.iteration, NULL};
  node_visit_late_symbols(node, note_iteration, (void *)symbols);
  return symbols[1];
}

static bool is_iteration(const Symbol *symbol, const void *iteration) { return symbol == iteration; }

static bool has_steady_shape(const Recurrence *r, const Value *value) {
  for (int axis = 0; axis < value->shape.rank; ++axis)
    if (size_any_symbol(value->shape.dims[axis], is_iteration, r->loop->as.loop.iteration)) return false;
  return true;
}

static bool take_product(Recurrence *r, const Node *product, const bool *changes) {
  const Value *state = r->body->inputs.items[0];
  if (r->product_count == MOST_PHASES || !shape_same(&product->inputs[0]->shape, &state->shape) ||
      changes[product->inputs[1]->node->position] || gates_of(r, product->outputs[0]) > MOST_GATES ||
      product->outputs[0]->type != DTYPE_F32 || (r->product_count && product->arithmetic != r->products[0]->arithmetic))
    return false;
  r->products[r->product_count++] = product;
  return true;
}

// What a generic kernel computes on the spot.
static bool is_inlined(Op op) { return op <= OP_MAP || op == OP_GATHER; }

static bool examine_body(Arena *arena, Recurrence *r) {
  graph_number_nodes(r->body);
  const int count = r->body->last->position + 1;
  bool *stateful = arena_new(arena, bool, count), *changes = arena_new(arena, bool, count);
  r->stateful = stateful;
  for (int i = 0; i < r->loop->as.loop.carried; ++i) stateful[r->body->inputs.items[i]->node->position] = true;
  for_each_node (node, r->body) {
    if (node->op == OP_OUTPUT) continue;
    if (node->output_count != 1 || !has_steady_shape(r, node->outputs[0])) return false;
    bool *own = &stateful[node->position];
    for (int i = 0; i < node->input_count; ++i) {
      *own |= is_stateful(r, node->inputs[i]);
      changes[node->position] |= changes[node->inputs[i]->node->position];
    }
    changes[node->position] |= *own || mentions_iteration(r, node);
    if (!*own && !is_inlined(node->op)) return false;
    if (!*own || node->op == OP_INPUT) continue;
    if (!has_gates(r, node->outputs[0]) || node->fault) return false;
    const bool fits = node->op == OP_MAP || (node->op == OP_VIEW && selects_gates(r, node)) ||
                      (node->op == OP_MATMUL && take_product(r, node, changes));
    if (!fits) return false;
  }
  return r->product_count > 0;
}

bool recurrence_of(Arena *arena, Node *loop, Recurrence *r) {
  const LoopAttributes *attributes = &loop->as.loop;
  if (attributes->conditional || !attributes->carried || attributes->carried > MOST_STATES || loop->binds.count > 1)
    return false;
  Graph *body = loop->bodies[0];
  const Shape *shape = &body->inputs.items[0]->shape;
  if (shape->rank != 2 && shape->rank != 3) return false;
  const Size directions = shape->rank == 3 ? shape->dims[0] : size_of(1), hidden = shape->dims[shape->rank - 1];
  if (!size_is_constant(directions) || !size_is_constant(hidden) || directions.constant < 1 || hidden.constant < 1)
    return false;
  const Node *end = graph_output(body);
  for (int i = 0; i < end->input_count; ++i)
    if (end->inputs[i]->type != DTYPE_F32 || !shape_same(&end->inputs[i]->shape, shape)) return false;
  *r = (Recurrence){.loop = loop,
                    .body = body,
                    .directions = directions.constant,
                    .hidden = hidden.constant,
                    .batch = shape->dims[shape->rank - 2]};
  return examine_body(arena, r);
}
