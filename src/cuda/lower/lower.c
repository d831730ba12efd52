// From a graph to steps: forms the tactics' groups, and walks the nodes in order.
#include "cuda/fuser.h"
#include "cuda/lower/lowering.h"
#include "cuda/regimes.h"
#include "ir/composites/composite.h"
#include "ir/dead.h"
#include "ir/ops.h"
#include "plan/walk.h"

ValueState *slot_of(Lowering *l, const Value *value) {
  ValueState *slot = table_get_pointer(&l->slots, value);
  if (slot) return slot;
  slot = arena_new(l->context.arena, ValueState, 1);
  table_put_pointer(&l->slots, value, slot);
  return slot;
}

static void expand_composites(Backend *backend, Graph *graph, bool uses_tactics) {
  graph_remove_dead_nodes(backend->arena, graph);
  for_each_node (node, graph) {
    for (int i = 0; i < 2; ++i)
      if (node->bodies[i]) expand_composites(backend, node->bodies[i], uses_tactics);
    if (op_is_composite(node->op) && !(uses_tactics && tactics_want_composite(backend, node))) composite_expand(node);
  }
  graph->cursor = NULL;
  graph_remove_dead_nodes(backend->arena, graph);
}

static void form_groups(Lowering *l) {
  graph_number_nodes(l->graph);
  l->owners = arena_new(l->context.arena, Group *, l->graph->module->node_count);
  if (!l->uses_tactics) return;
  for_each_node_backwards (node, l->graph) {
    if (l->owners[node->id]) continue;
    Group *group = tactics_claim(l->backend, node, l->owners);
    if (!group) continue;
    vec_each (member, &group->nodes) l->owners[(*member)->id] = group;
  }
  for_each_node (node, l->graph) {
    if ((node->op == OP_CONV || node->op == OP_MATMUL) && !l->owners[node->id])
      vec_push(l->backend->arena, &l->backend->generic_products, node);
  }
}

static void schedule_group(Lowering *l, Group *group) {
  vec_each (input, &group->inputs) {
    input->at = place_operand(l, input->value, &input->demand);
    placement_tidy(&input->at, &input->value->shape, &input->demand);
  }
  vec_each (output, &group->outputs) {
    Value *value = output->value;
    const Layout natural = layout_of_demand(&output->demand, value->storage, value->shape.rank);
    output->at = place_output(l, value, natural, group, &output->demand);
    if (placement_meets(&output->at, &value->shape, &output->demand,
                        l->backend->plan->buffers.items[output->at.buffer].bytes))
      placement_tidy(&output->at, &value->shape, &output->demand);
  }
  for (int i = 0, count = group->outputs.count; i < count; ++i) {
    Operand copy = group->outputs.items[i];
    if (place_copy_for_reader(l, group, &group->outputs.items[i], &copy.at))
      vec_push(l->backend->arena, &group->outputs, copy);
  }
  vec_push(l->context.arena, &l->tasks, (Task){.group = group});
}

static void fill_destination(Lowering *l, const Destination *to) {
  Result *result = deliver(l, to->value, &to->at);
  if (result) result->stored = true;
}

static void schedule_node(Lowering *l, Node *node) {
  Group *group = l->owners[node->id];
  if (group) {
    if (node == group->nodes.items[group->nodes.count - 1]) schedule_group(l, group);
  } else if (node->op == OP_PLUGIN) {
    schedule_plugin(l, node);
  } else if (op_steers(node->op)) {
    schedule_control(l, node);
  } else if (node->op > OP_CONSTANT && slot_of(l, node->outputs[0])->kept) {
    ensure(!op_is_composite(node->op));
    const ValueState *slot = slot_of(l, node->outputs[0]);
    if (slot->assembled)
      assemble_concat(l, node->outputs[0]);
    else
      fuse_node(l, node);
    // If that takes a copy, the kernel is still open to write it.
    if (slot->destination) fill_destination(l, slot->destination);
  }
}

// The position of the node by which all that read the value, through any views, are scheduled.
static int last_reading(const Lowering *l, const Value *value) {
  int last = 0;
  for_each_use (use, value) {
    const Node *node = use->node;
    const Group *group = l->owners[node->id];
    if (group) node = group->nodes.items[group->nodes.count - 1];
    if (node->op == OP_OUTPUT || node->graph != l->graph) continue;
    last = (int)max_i64(last, node->op == OP_VIEW ? last_reading(l, node->outputs[0]) : node->position);
  }
  return last;
}

// A destination that a group cannot write itself, such as a layer's values among its projections, keeps the group's
// result alive until it is copied. The copies wait to share a kernel, but only up to a limit on that memory.
static void schedule_graph(Lowering *l, const Destinations *destinations) {
  enum { MOST_WAITING_BYTES = 16 << 20 };
  typedef Vec(const Destination *) Parts;
  Arena *arena = l->context.arena;
  Parts *finished_at = arena_new(arena, Parts, l->graph->last->position + 1), waiting = {0};
  vec_each (to, &destinations->list) {
    const Value *source = beneath_views(to->value);
    const Group *group = l->owners[source->node->id];
    if (group && !shape_is_late(&source->shape) && !shape_is_late(&to->value->shape))
      vec_push(arena,
               &finished_at[max_i64(last_reading(l, source), group->nodes.items[group->nodes.count - 1]->position)],
               to);
  }
  double bytes = 0;
  for_each_node (node, l->graph) {
    schedule_node(l, node);
    vec_each (to, &finished_at[node->position]) {
      const Value *source = beneath_views((*to)->value);
      const Placement *at = placement_of(l, source);
      if (at && at->buffer == (*to)->at.buffer) continue; // it was computed in its place
      bytes += (double)size_upper_bound(shape_count(&source->shape)) * dtype_bytes(source->storage);
      vec_push(arena, &waiting, *to);
    }
    if (bytes < MOST_WAITING_BYTES) continue;
    vec_each (to, &waiting) fill_destination(l, *to);
    vec_each (to, &waiting) fuse_settle(l, deliver(l, (*to)->value, &(*to)->at));
    waiting.count = 0, bytes = 0;
  }
  vec_each (to, &destinations->list) fill_destination(l, to);
}

// ---- Emitting ----

// Returns the block that holds the group's steps, or that will once it is tuned.
static Block *add_pending(Lowering *l, Block *block, const Group *group) {
  Step *place = plan_add_step(l->backend->plan, block, STEP_IF);
  place->size = size_of(1);
  vec_push(l->backend->arena, &l->backend->pending, (PendingGroup){group, &place->bodies[0]});
  fuser_add_group(l->fuser);
  return &place->bodies[0];
}

static void note_outside_address(void *fuser, Address address, Access access) {
  (void)access;
  fuser_add_outsider(fuser, address.buffer, true);
}

static void note_outside_step(void *fuser, Step *step) { step_each_address(step, note_outside_address, fuser); }

static void emit_fusion(Lowering *l, Block *block, const Fusion *fusion) {
  vec_each (result, &fusion->results) {
    if ((*result)->stored) allocate_now(l, block, (*result)->at.buffer);
  }
  Block own = {0};
  fusion_emit(&l->context, &own, fusion);
  Group *group = l->makes_offers && own.steps.count ? fusion_group(&l->context, fusion) : NULL;
  if (group) {
    group->tactic = &generic_tactic;
    block = add_pending(l, block, group);
  } else {
    plan_each_step(&own, note_outside_step, l->fuser);
  }
  vec_each (step, &own.steps) vec_push(l->backend->plan->arena, &block->steps, *step);
}

static void emit_task(Lowering *l, Block *block, const Task *task) {
  const Group *group = task->group;
  Node *node = task->node;
  if (node) {
    (node->op == OP_PLUGIN ? emit_plugin : emit_control)(l, block, task);
    // The last of a loop's operands is its first condition.
    const int count = node->input_count + node->output_count + (node->op == OP_LOOP && node->as.loop.conditional);
    for (int i = 0; i < count; ++i) fuser_add_outsider(l->fuser, task->operands[i].buffer, true);
  } else if (group) {
    vec_each (output, &group->outputs) allocate_now(l, block, output->at.buffer);
    group_emit_requirements(l->backend, block, group);
    Block *own = add_pending(l, block, group);
    if (!group->tactic->configure && !group->tactic->emits_last) group->tactic->emit(l->backend, own, group, NULL);
  } else {
    emit_fusion(l, block, task->fusion);
  }
}

static void lower_once(Backend *backend, Graph *graph, bool uses_tactics, Block *block, const Placement *inputs,
                       const Destinations *destinations) {
  Arena *arena = arena_open();
  Lowering *l = arena_new(arena, Lowering, 1);
  *l = (Lowering){
      .context = {backend, arena, {.arena = arena}}, .backend = backend, .graph = graph, .uses_tactics = uses_tactics};
  l->slots.arena = l->unallocated.arena = arena;
  form_groups(l);
  for (int i = 0; i < graph->inputs.count; ++i) placement_record(l, graph->inputs.items[i], &inputs[i]);
  vec_each (to, &destinations->list) {
    const Size start = placement_address(&to->at).offset;
    if (to->grows)
      allocate_later(l, to->at.buffer, start,
                     size_add(start, size_times(shape_count(&to->value->shape), dtype_bytes(to->at.type))));
  }
  survey_graph(l, destinations);
  schedule_graph(l, destinations);
  fuse_close_all(l);
  const bool watches = uses_tactics && backend->options->check_nans;
  // The check for NaNs reads every group's results.
  l->makes_offers = uses_tactics && !watches;
  l->fuser = fuser_create(backend, arena);
  if (watches && !graph->parent) watch_inputs(l, block);
  vec_each (task, &l->tasks) {
    emit_task(l, block, task);
    if (watches) watch_task(l, block, task);
  }
  vec_each (to, &destinations->list) {
    allocate_now(l, block, to->at.buffer);
    fuser_add_outsider(l->fuser, to->at.buffer, false);
  }
  if (l->makes_offers) fuser_finish(l->fuser);
  arena_close(arena);
}

void lower_graph(Backend *backend, Graph *graph, bool uses_tactics, Block *block, const Placement *inputs,
                 const Destinations *destinations) {
  const Regimes regimes = uses_tactics ? graph_regimes(backend, graph) : (Regimes){0};
  for (const Regime *regime = regimes.list; regime < regimes.list + regimes.count; ++regime) {
    Step *branch = plan_add_step(backend->plan, block, STEP_IF);
    branch->size = regime->condition;
    backend->few = regime->few;
    lower_once(backend, graph, true, &branch->bodies[0], inputs, destinations);
    backend->few = size_of(0);
    block = &branch->bodies[1];
  }
  lower_once(backend, graph, uses_tactics, block, inputs, destinations);
}

void lower_module(Backend *backend) {
  Graph *graph = backend->module->graph;
  const Node *end = graph_output(graph);
  Destinations destinations = {0};
  const Placement *inputs = place_ports(backend, &destinations);
  backend->decodes = graph_decodes(graph);
  expand_composites(backend, graph, true);
  for (int i = 0; i < end->input_count; ++i) destinations.list.items[i].value = end->inputs[i];
  lower_graph(backend, graph, true, &backend->plan->main, inputs, &destinations);
}

static Value *clone_into(Graph *graph, Table *clones, const Value *value) {
  Value *clone = table_get_pointer(clones, value);
  if (clone) return clone;
  const Node *node = value->node;
  ensure(node->op != OP_INPUT && node->output_count == 1);
  Value **inputs = arena_new(clones->arena, Value *, node->input_count);
  for (int i = 0; i < node->input_count; ++i) inputs[i] = clone_into(graph, clones, node->inputs[i]);
  clone = node_clone(graph, node, inputs)->outputs[0];
  table_put_pointer(clones, value, clone);
  return clone;
}

void lower_group_generically(Backend *backend, Block *block, const Group *group) {
  // The group is copied to a module of its own, where composites can be expanded.
  Arena *arena = backend->arena;
  Module *module = arena_new(arena, Module, 1);
  *module = (Module){.arena = arena, .sizes = backend->module->sizes, .graph = arena_new(arena, Graph, 1)};
  Graph *graph = module->graph;
  graph->module = module;
  Table clones = {.arena = arena};
  Placement *inputs = arena_new(arena, Placement, group->inputs.count);
  for (int i = 0; i < group->inputs.count; ++i) {
    const Operand *input = &group->inputs.items[i];
    table_put_pointer(&clones, input->value, op_input(graph, input->value->type, &input->value->shape));
    inputs[i] = input->at;
  }
  Value **outputs = arena_new(arena, Value *, group->outputs.count);
  for (int i = 0; i < group->outputs.count; ++i) outputs[i] = clone_into(graph, &clones, group->outputs.items[i].value);
  op_output(graph, outputs, group->outputs.count);
  expand_composites(backend, graph, false);
  Destinations destinations = {0};
  for (int i = 0; i < group->outputs.count; ++i)
    vec_push(arena, &destinations.list,
             (Destination){graph_output(graph)->inputs[i], group->outputs.items[i].at, false});
  lower_graph(backend, graph, false, block, inputs, &destinations);
}

static void emit_generically(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  (void)configuration;
  lower_group_generically(backend, block, group);
}

const Tactic generic_tactic = {.name = "generic", .tier = TIER_GENERIC, .emit = emit_generically};
