#include "ir/ops.h"

void op_read(Graph *g, Value *x, const char *name, int64_t min, int64_t max, Size *sizes) {
  ensure(shape_is_constant(&x->shape) && !dtype_is_float(x->type));
  const int64_t count = shape_count(&x->shape).constant;
  if (!count) return;
  Node *node = node_create(g, OP_READ, (Value *[]){op_cast(g, x, DTYPE_I64)}, 1, 0);
  for (int64_t i = 0; i < count; ++i) {
    const Symbol *symbol = symbol_create(g->module->sizes, name, min, max, true);
    vec_push(g->module->arena, &node->binds, symbol);
    sizes[i] = size_of_atom(symbol);
  }
}

static bool is_bound_inside(const Symbol *symbol, const void *body) {
  if (!symbol->late) return false;
  for_each_node (node, (const Graph *)body) {
    vec_each (bound, &node->binds) {
      if (*bound == symbol) return true;
    }
    for (int i = 0; i < 2; ++i)
      if (node->bodies[i] && is_bound_inside(symbol, node->bodies[i])) return true;
  }
  return false;
}

bool size_depends_on_body(Size size, const Graph *body) {
  return size_is_late(size) && size_any_symbol(size, is_bound_inside, body);
}

static Size bind_new_extent(Node *node, int64_t max) {
  Module *module = node->graph->module;
  const Symbol *symbol = symbol_create(module->sizes, "extent", 0, max_i64(max, 1), true);
  vec_push(module->arena, &node->binds, symbol);
  return size_of_atom(symbol);
}

// The node's inputs are `condition`, if there is one, and then what its bodies captured.
static Node *owner_of_bodies(Graph *g, Op op, Value *condition, Graph *first, Graph *second, int output_count) {
  Graph *bodies[] = {first, second};
  Vec(Value *) inputs = {0};
  if (condition) vec_push(g->module->arena, &inputs, condition);
  for (int i = 0; i < 2 && bodies[i]; ++i) {
    ensure(bodies[i]->parent == g);
    vec_each (outer, &bodies[i]->captured) vec_push(g->module->arena, &inputs, *outer);
    bodies[i]->captured.count = 0;
  }
  Node *node = node_create(g, op, inputs.items, inputs.count, output_count);
  for (int i = 0; i < 2 && bodies[i]; ++i) {
    node->bodies[i] = bodies[i];
    bodies[i]->owner = node;
  }
  return node;
}

static void require_alike(const Value *a, const Value *b, const char *what, int index) {
  if (a->type != b->type)
    fail(FERRULE_INVALID_MODEL, "%s %d is both %s and %s", what, index, dtype_name(a->type), dtype_name(b->type));
  if (a->shape.rank != b->shape.rank)
    fail(FERRULE_UNSUPPORTED, "%s %d has both rank %d and rank %d, and data must not decide a rank", what, index,
         a->shape.rank, b->shape.rank);
}

Node *op_if(Graph *g, Value *condition, Graph *if_true, Graph *if_false) {
  if (condition->type != DTYPE_BOOL)
    fail(FERRULE_INVALID_MODEL, "the condition is %s, not bool", dtype_name(condition->type));
  const Node *yes = graph_output(if_true), *no = graph_output(if_false);
  if (yes->input_count != no->input_count)
    fail(FERRULE_INVALID_MODEL, "one branch has %d outputs and the other %d", yes->input_count, no->input_count);
  Node *node = owner_of_bodies(g, OP_IF, op_reshape(g, condition, &(Shape){0}), if_true, if_false, yes->input_count);
  for (int i = 0; i < yes->input_count; ++i) {
    require_alike(yes->inputs[i], no->inputs[i], "output", i);
    Shape shape = yes->inputs[i]->shape;
    for (int axis = 0; axis < shape.rank; ++axis) {
      const Size a = shape.dims[axis], b = no->inputs[i]->shape.dims[axis];
      if (!size_same(a, b)) shape.dims[axis] = bind_new_extent(node, max_i64(size_upper_bound(a), size_upper_bound(b)));
    }
    node_define_output(node, i, yes->inputs[i]->type, &shape);
  }
  return node;
}

LoopBuilder loop_begin(Graph *g, Size trips, bool conditional) {
  trips = size_max(trips, size_of(0));
  const Symbol *iteration = symbol_create(g->module->sizes, "iteration", 0, max_i64(size_upper_bound(trips), 1), true);
  LoopBuilder loop = {graph_create_body(g), size_of_atom(iteration), {trips, iteration, 0, conditional}, {0}, {0}};
  vec_push(g->module->arena, &loop.binds, iteration);
  return loop;
}

Value *loop_carry(LoopBuilder *loop, Value *initial, unsigned varying_axes) {
  Graph *body = loop->body;
  const int index = loop->attributes.carried++;
  ensure(body->inputs.count == index);
  Shape shape = initial->shape;
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (!(varying_axes >> axis & 1)) continue;
    const Symbol *extent = symbol_create(body->module->sizes, "extent", 0, INT64_MAX, true);
    vec_push(body->module->arena, &loop->binds, extent);
    shape.dims[axis] = size_of_atom(extent);
  }
  // Recorded apart from the captures, since the body may also read the initial value as it is.
  vec_push(body->module->arena, &loop->initial, op_capture(body->parent, initial));
  return op_input(body, initial->type, &shape);
}

static bool is_bound_by_loop(const Symbol *symbol, const void *builder) {
  vec_each (bound, &((const LoopBuilder *)builder)->binds) {
    if (*bound == symbol) return true;
  }
  return false;
}

bool loop_changes_size(const LoopBuilder *loop, Size size) {
  return size_depends_on_body(size, loop->body) ||
         (size_is_late(size) && size_any_symbol(size, is_bound_by_loop, loop));
}

// Checks that the body leaves alone the extents of a carried value that were not declared to vary.
static void settle_carried(LoopBuilder *loop, int index) {
  Node *end = graph_output(loop->body);
  Value *next = end->inputs[index];
  const Value *current = loop->body->inputs.items[index];
  require_alike(current, next, "carried value", index);
  Shape shape = next->shape;
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (!size_same(current->shape.dims[axis], loop->initial.items[index]->shape.dims[axis])) continue;
    op_check_equal(loop->body, shape.dims[axis], current->shape.dims[axis], "a carried value's extents");
    shape.dims[axis] = current->shape.dims[axis];
  }
  const Strided dense = strided_dense(&shape);
  node_set_input(end, index, op_view(loop->body, next, &shape, &dense));
}

Node *loop_end(LoopBuilder *loop) {
  Graph *body = loop->body;
  const Node *end = graph_output(body);
  const LoopAttributes attributes = loop->attributes;
  ensure(end->input_count >= attributes.carried);
  ensure(!attributes.conditional || (body->inputs.items[0]->type == DTYPE_BOOL && !body->inputs.items[0]->shape.rank));
  for (int i = 0; i < attributes.carried; ++i) settle_carried(loop, i);
  for (int i = 0; i < attributes.carried; ++i) body->captured.items[i] = loop->initial.items[i];

  Node *node = owner_of_bodies(body->parent, OP_LOOP, NULL, body, NULL, end->input_count);
  node->as.loop = attributes;
  vec_each (symbol, &loop->binds) vec_push(body->module->arena, &node->binds, *symbol);
  for (int i = 0; i < attributes.carried; ++i)
    node_define_output(node, i, body->inputs.items[i]->type, &body->inputs.items[i]->shape);
  for (int i = attributes.carried; i < end->input_count; ++i) {
    const Value *slice = end->inputs[i];
    Shape shape = SHAPE(attributes.conditional ? loop->iteration : attributes.trips);
    for (int axis = 0; axis < slice->shape.rank; ++axis) {
      ensure(!loop_changes_size(loop, slice->shape.dims[axis]));
      shape_append(&shape, slice->shape.dims[axis]);
    }
    node_define_output(node, i, slice->type, &shape);
  }
  return node;
}
