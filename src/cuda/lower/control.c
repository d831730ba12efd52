// Reads, checks, branches and loops. Values cross into a body where they are; they leave it by being written to places
// that its owner chose.
#include "cuda/lower/lowering.h"
#include "cuda/tactics/recurrent/recurrence.h"
#include "ir/sizes/branch.h"

static Size bytes_of(const Value *value) { return size_times(shape_count(&value->shape), dtype_bytes(value->type)); }

static bool is_growing(const Backend *backend, int buffer) {
  return backend->plan->buffers.items[buffer].kind == BUFFER_GROWING;
}

static Placement dense_in(int buffer, DType type, const Shape *shape) {
  return (Placement){buffer, type, strided_dense(shape)};
}

// ---- Scheduling ----

// A value whose extents differ from one branch or iteration to the next is dense, at whatever extents it has. A
// branch computes it straight into one of the caller's outputs.
static Placement place_changing(Lowering *l, const Value *value) {
  const Destination *to = slot_of(l, value)->destination;
  const bool lodges = value_is(value, OP_IF) && to && to->value == value && to->grows && size_is(to->at.walk.offset, 0);
  const Placement at =
      lodges ? to->at : dense_in(activation_buffer(l->backend, bytes_of(value)), value->type, &value->shape);
  if (lodges) table_put(&l->unallocated, &at.buffer, sizeof at.buffer, NULL);
  placement_record(l, value, &at);
  return at;
}

static void place_carried(Lowering *l, Node *node, Placement *operands) {
  const int carried = node->as.loop.carried;
  Result **writers = arena_new(l->context.arena, Result *, carried);
  for (int i = 0; i < carried; ++i) {
    Value *initial = node->inputs[i];
    operands[i] = *placement_of(l, node->outputs[i]);
    const Placement at = dense_in(operands[i].buffer, initial->type, &initial->shape);
    if (is_growing(l->backend, at.buffer)) allocate_later(l, at.buffer, size_of(0), bytes_of(initial));
    // The loop overwrites this place, so it is not recorded as a copy of the initial value.
    writers[i] = fuse_copy(l, initial, &at);
  }
  if (node->as.loop.conditional)
    operands[node->input_count + node->output_count] = place_densely(l, node->inputs[0], DTYPE_I64);
  for (int i = 0; i < carried; ++i) fuse_settle(l, writers[i]);
}

// One of the caller's inputs is read as it is, since the host may then know its value.
static Placement place_for_reading(Lowering *l, Value *value) {
  if (node_is_map(value->node, SCALAR_CAST) && value->type == DTYPE_I64 && value->node->inputs[0]->type == DTYPE_I32)
    value = value->node->inputs[0];
  const Placement *at = placement_of(l, beneath_views(value));
  const bool is_given = at && l->backend->plan->buffers.items[at->buffer].kind == BUFFER_INPUT;
  return place_densely(l, value, is_given && (at->type == DTYPE_BOOL || at->type == DTYPE_I32) ? at->type : DTYPE_I64);
}

void schedule_control(Lowering *l, Node *node) {
  // The last is for a loop's first condition.
  Placement *operands = arena_new(l->context.arena, Placement, node->input_count + node->output_count + 1);
  const int first_passed = node->op == OP_LOOP ? node->as.loop.carried : 1;
  Size decided;
  if (node->op == OP_READ || (node->op == OP_IF && !if_condition_size(node, &decided)))
    operands[0] = place_for_reading(l, node->inputs[0]);
  for (int i = first_passed; i < node->input_count; ++i) operands[i] = place_operand(l, node->inputs[i], &(Demand){0});
  for (int i = 0; i < node->output_count; ++i) {
    Value *value = node->outputs[i];
    operands[node->input_count + i] =
        node->op == OP_LOOP || shape_is_late(&value->shape)
            ? place_changing(l, value)
            : place_output(l, value, layout_dense(value->storage, value->shape.rank), NULL, NULL);
  }
  if (node->op == OP_LOOP) place_carried(l, node, operands);
  vec_push(l->context.arena, &l->tasks, (Task){.node = node, .operands = operands});
}

// ---- Steps ----

static Step *add_step(Lowering *l, Block *block, StepKind kind, Node *node) {
  static const char *const names[] = {[STEP_COPY] = "copy",   [STEP_READ] = "read", [STEP_BIND] = "bind",
                                      [STEP_CHECK] = "check", [STEP_IF] = "if",     [STEP_WHILE] = "loop"};
  Label *label = group_label(l->backend, &(Group){.nodes = {&node, 1, 1}}, NULL);
  label->tactic = names[kind];
  Step *step = plan_add_step(l->backend->plan, block, kind);
  step->label = label;
  return step;
}

static void add_read(Lowering *l, Block *block, Node *node, const Placement *from, const Symbol *const *symbols,
                     int count) {
  Step *step = add_step(l, block, STEP_READ, node);
  step->from = placement_address(from);
  if (from->type != DTYPE_I64) step->type = from->type;
  for (int i = 0; i < count; ++i) vec_push(l->backend->plan->arena, &step->symbols, symbols[i]);
}

static void add_binding(Lowering *l, Step *step, const Symbol *symbol, Size value) {
  vec_each (bound, &step->symbols) {
    if (*bound == symbol) return;
  }
  vec_push(l->backend->plan->arena, &step->symbols, symbol);
  vec_push(l->backend->plan->arena, &step->values, value);
}

// Binds those extents of the node's first outputs that are its own symbols to the extents of `values`.
static void bind_extents(Lowering *l, Step *step, const Node *node, Value *const *values, int count) {
  for (int i = 0; i < count; ++i) {
    for (int axis = 0; axis < values[i]->shape.rank; ++axis) {
      const Symbol *symbol = size_as_symbol(node->outputs[i]->shape.dims[axis]);
      vec_each (own, &node->binds) {
        if (*own == symbol) add_binding(l, step, symbol, values[i]->shape.dims[axis]);
      }
    }
  }
}

static const Symbol *new_condition(Lowering *l) {
  return symbol_create(l->graph->module->sizes, "condition", 0, 1, true);
}

static void emit_if(Lowering *l, Block *block, Node *node, const Placement *operands) {
  const Placement *outputs = operands + node->input_count, *inputs = operands + 1;
  for (int i = 0; i < node->output_count; ++i) allocate_now(l, block, outputs[i].buffer);
  Size decided;
  if (!if_condition_size(node, &decided)) {
    const Symbol *condition = new_condition(l);
    add_read(l, block, node, &operands[0], &condition, 1);
    decided = size_of_atom(condition);
  }
  Step *step = add_step(l, block, STEP_IF, node);
  step->size = decided;
  for (int branch = 0; branch < 2; ++branch) {
    Graph *body = node->bodies[branch];
    const Node *end = graph_output(body);
    Destinations destinations = {0};
    for (int i = 0; i < node->output_count; ++i) {
      Destination to = {end->inputs[i], outputs[i], false};
      if (shape_is_late(&node->outputs[i]->shape)) {
        to.at = dense_in(to.at.buffer, to.at.type, &to.value->shape);
        to.grows =
            is_growing(l->backend, to.at.buffer) || l->backend->plan->buffers.items[to.at.buffer].kind == BUFFER_OUTPUT;
      }
      vec_push(l->context.arena, &destinations.list, to);
    }
    lower_graph(l->backend, body, l->uses_tactics, &step->bodies[branch], inputs, &destinations);
    if (node->binds.count)
      bind_extents(l, add_step(l, &step->bodies[branch], STEP_BIND, node), node, end->inputs, end->input_count);
    inputs += body->inputs.count;
  }
}

// Where one iteration writes its slice of a stacked output.
static Destination destination_of_slice(Lowering *l, Block *block, const Node *node, int index, int buffer) {
  const LoopAttributes *loop = &node->as.loop;
  Value *slice = graph_output(node->bodies[0])->inputs[index];
  Destination to = {slice, dense_in(buffer, slice->type, &slice->shape), false};
  to.at.walk.offset = size_mul(size_of_atom(loop->iteration), shape_count(&slice->shape));
  if (!is_growing(l->backend, buffer)) return to;
  to.grows = loop->conditional;
  emit_allocation(l->backend, block, buffer, size_of(0), to.grows ? size_of(0) : bytes_of(node->outputs[index]));
  return to;
}

// The body writes each carried value to a second buffer, since it may still be reading the first. Where the two are
// alike, they then trade their memory, and otherwise the value is copied back.
static bool is_swapped(const Backend *backend, const Destination *next, int buffer) {
  const Buffer *a = &backend->plan->buffers.items[next->at.buffer], *b = &backend->plan->buffers.items[buffer];
  return a->kind == BUFFER_ACTIVATION && b->kind == BUFFER_ACTIVATION && size_same(a->bytes, b->bytes);
}

static void swap_over(Lowering *l, Block *block, const Destination *next, int buffer) {
  Step *swap = plan_add_step(l->backend->plan, block, STEP_SWAP);
  swap->from = (Address){.buffer = next->at.buffer};
  swap->to = (Address){.buffer = buffer};
}

static void copy_over(Lowering *l, Block *block, Node *node, const Destination *next, int buffer) {
  if (is_growing(l->backend, buffer)) emit_allocation(l->backend, block, buffer, size_of(0), bytes_of(next->value));
  Step *copy = add_step(l, block, STEP_COPY, node);
  copy->from = placement_address(&next->at);
  copy->to = (Address){.buffer = buffer};
  copy->size = bytes_of(next->value);
}

// After an odd number of swaps, the value goes back to the memory that the plan keeps for it.
static void swap_back(Lowering *l, Block *block, Node *node, const Destination *next, int buffer) {
  Step *odd = plan_add_step(l->backend->plan, block, STEP_IF);
  odd->size = size_mod(size_of_atom(node->as.loop.iteration), size_of(2));
  swap_over(l, &odd->bodies[0], next, buffer);
  copy_over(l, &odd->bodies[0], node, next, buffer);
  odd->bodies[0].steps.items[1]->size = l->backend->plan->buffers.items[buffer].bytes;
}

// What the body adds to the end of a carried value's memory, if it does nothing else to that value; or NULL.
static Value *appended_piece(const Backend *backend, const Graph *body, int index, int buffer) {
  const Value *next = graph_output(body)->inputs[index];
  const Node *concat = next->node;
  if (concat->op != OP_CONCAT || concat->input_count != 2 || concat->inputs[0] != body->inputs.items[index] ||
      next->use_count != 1 || !is_growing(backend, buffer))
    return NULL;
  for (int axis = 0; axis < concat->as.axis; ++axis)
    if (!size_is(next->shape.dims[axis], 1)) return NULL;
  return concat->inputs[1];
}

static Destination destination_of_piece(const Value *carried, Value *piece, int buffer) {
  Destination to = {piece, dense_in(buffer, piece->type, &piece->shape), true};
  to.at.walk.offset = shape_count(&carried->shape);
  return to;
}

// While it is lowered, the body gives the pieces, and nothing reads the concatenations that they stand for.
static void lower_body(Lowering *l, Node *node, Value *const *pieces, Block *block, const Placement *operands,
                       const Destinations *destinations) {
  Node *end = graph_output(node->bodies[0]);
  Value **wholes = arena_copy(l->context.arena, (const void *)end->inputs, (size_t)end->input_count * sizeof(Value *));
  for (int i = 0; i < node->as.loop.carried; ++i)
    if (pieces[i]) node_set_input(end, i, pieces[i]);
  lower_graph(l->backend, node->bodies[0], l->uses_tactics, block, operands, destinations);
  for (int i = 0; i < node->as.loop.carried; ++i)
    if (pieces[i]) node_set_input(end, i, wholes[i]);
}

static void emit_loop_node(Lowering *l, Block *block, Node *node, const Placement *operands) {
  const LoopAttributes *loop = &node->as.loop;
  Graph *body = node->bodies[0];
  const Node *end = graph_output(body);
  const Placement *outputs = operands + node->input_count;
  const Size iteration = size_of_atom(loop->iteration);
  Destinations destinations = {0};
  Value **pieces = arena_new(l->context.arena, Value *, loop->carried);
  for (int i = 0; i < loop->carried; ++i) {
    Value *next = end->inputs[i];
    if (next == body->inputs.items[i]) continue;
    pieces[i] = appended_piece(l->backend, body, i, outputs[i].buffer);
    if (pieces[i]) {
      vec_push(l->context.arena, &destinations.list,
               destination_of_piece(body->inputs.items[i], pieces[i], outputs[i].buffer));
      continue;
    }
    const int buffer = activation_buffer(l->backend, bytes_of(next));
    vec_push(l->context.arena, &destinations.list,
             (Destination){next, dense_in(buffer, next->type, &next->shape), is_growing(l->backend, buffer)});
  }
  for (int i = loop->carried; i < end->input_count; ++i)
    vec_push(l->context.arena, &destinations.list, destination_of_slice(l, block, node, i, outputs[i].buffer));

  Step *bind = add_step(l, block, STEP_BIND, node);
  add_binding(l, bind, loop->iteration, size_max(loop->trips, size_of(0))); // as a kernel for the whole loop leaves it
  if (l->uses_tactics && !(block = emit_recurrent(l->backend, block, node, operands, outputs))) return;

  bind = add_step(l, block, STEP_BIND, node);
  add_binding(l, bind, loop->iteration, size_of(0));
  bind_extents(l, bind, node, node->inputs, loop->carried);
  const Symbol *condition = loop->conditional ? new_condition(l) : NULL;
  const bool rereads = condition && end->inputs[0] != body->inputs.items[0];
  const Placement flag = {.buffer = rereads ? activation_buffer(l->backend, size_of(8)) : -1, .type = DTYPE_I64};
  if (rereads) vec_push(l->context.arena, &destinations.list, (Destination){end->inputs[0], flag, false});
  if (condition) add_read(l, block, node, &outputs[node->output_count], &condition, 1);

  Step *step = add_step(l, block, STEP_WHILE, node);
  step->size = size_mul(size_less(iteration, loop->trips), condition ? size_of_atom(condition) : size_of(1));
  Block *inside = &step->bodies[0];
  lower_body(l, node, pieces, inside, operands, &destinations);
  const Destination *next = destinations.list.items;
  for (int i = 0; i < loop->carried; ++i) {
    if (end->inputs[i] == body->inputs.items[i]) continue;
    ensure(next);
    if (is_swapped(l->backend, next, outputs[i].buffer)) {
      swap_over(l, inside, next, outputs[i].buffer);
      swap_back(l, block, node, next, outputs[i].buffer);
    } else if (!pieces[i]) {
      copy_over(l, inside, node, next, outputs[i].buffer);
    }
    ++next;
  }
  if (rereads) add_read(l, inside, node, &flag, &condition, 1);
  bind = add_step(l, inside, STEP_BIND, node);
  add_binding(l, bind, loop->iteration, size_plus(iteration, 1));
  bind_extents(l, bind, node, end->inputs, loop->carried);
}

void emit_control(Lowering *l, Block *block, const Task *task) {
  Node *node = task->node;
  if (node->op == OP_READ) add_read(l, block, node, &task->operands[0], node->binds.items, node->binds.count);
  if (node->op == OP_IF) emit_if(l, block, node, task->operands);
  if (node->op == OP_LOOP) emit_loop_node(l, block, node, task->operands);
  if (node->op != OP_CHECK) return;
  Step *step = add_step(l, block, STEP_CHECK, node);
  step->size = node->as.check.condition;
  step->message = node->as.check.message;
}
