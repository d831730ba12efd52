// The interpreter: takes each node in turn, tracks when values die, and steers If and Loop.
#include "eval/eval.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/interrupt.h"
#include "eval/accelerator.h"
#include "eval/kernels/kernels.h"
#include "eval/streaming.h"
#include "eval/work.h"
#include "ir/weight.h"

// A value whose only reader is a map is not computed in its turn. It waits, and joins that map's chain.
typedef struct LiveValue {
  Tensor tensor; // holds a reference while there are uses left
  int uses_left;
  int waiting;   // the length of the chain that waits, up to this value; 0 once computed
  bool streamed; // it is part of a large weight that its readers compute as they need it, and has no data
} LiveValue;

struct Evaluator {
  Arena *arena;
  const Module *module;
  LiveValue *slots; // by value id
  int slot_count;
  Vec(Value *) weights; // those that may be streamed, readers first
  Machine machine;
  EvalOptions options;
  int64_t iterations, nodes_done, node_total;
  double operations, next_poll;
  const Node *current;
  const HostTensor *inputs;
};

Evaluator *evaluator_create(Arena *arena, const Module *module) {
  Arena *own = arena_child(arena); // runs allocate, and the caller's arena may be in use on another thread
  Evaluator *e = arena_new(own, Evaluator, 1);
  *e = (Evaluator){.arena = own, .module = module, .machine.memory = memory_create(own)};
  return e;
}

// ---- Values ----

static LiveValue *slot_of(const Evaluator *e, const Value *value) { return &e->slots[value->id]; }

static bool is_wanted(const Evaluator *e, const Value *value) {
  return (e->options.observe || e->options.substitute) && !value->node->graph->parent &&
         (!e->options.wants || e->options.wants(e->options.user, value));
}

static bool is_measured(const Evaluator *e, const Value *value) {
  return e->options.magnitudes && e->options.measures(value);
}

static bool is_disturbed(const Evaluator *e, const Value *value) {
  return e->options.noise && is_noisy(e->options.noise, value->id) &&
         (value->type == DTYPE_F32 || value->type == DTYPE_F64);
}

// The same tensor, with its bytes where the host can read them.
static Tensor on_host(const Evaluator *e, Tensor tensor) {
  if (e->options.accelerator) e->options.accelerator->fetch(e->options.accelerator, &tensor);
  return tensor;
}

static void measure(const Evaluator *e, const Value *value, const Tensor *tensor) {
  Accelerator *accelerator = e->options.accelerator;
  if (accelerator && accelerator->measure(accelerator, tensor, value)) return;
  float *largest = &e->options.magnitudes[value->id];
  *largest = fmaxf(*largest, largest_magnitude(e->machine.memory, tensor));
}

static bool is_rounded(const Evaluator *e, const Value *value) {
  if (!e->options.simulate_precision || value->storage == value->type) return false;
  return !value_is(value, OP_VIEW) || value->node->inputs[0]->storage != value->storage;
}

static void require_shape(const Evaluator *e, const Value *value, const HostTensor *given, const char *role) {
  const Tensor wanted = shape_now(&e->machine, value);
  if (given->type != wanted.type || given->rank != wanted.rank ||
      memcmp(given->dims, wanted.dims, (size_t)wanted.rank * sizeof(int64_t)) != 0)
    fail(FERRULE_INVALID_ARGUMENT, "the %s for '%s' has the wrong type or shape", role,
         value->name ? value->name : op_name(value->node->op));
}

static void define(Evaluator *e, const Value *value, Tensor tensor) {
  Memory *memory = e->machine.memory;
  Accelerator *accelerator = e->options.accelerator;
  if (is_measured(e, value)) measure(e, value, &tensor);
  if (is_rounded(e, value))
    tensor = accelerator ? accelerator->round(accelerator, &e->machine, &tensor, value->storage)
                         : round_to_storage(memory, &tensor, value->storage);
  if (is_disturbed(e, value)) {
    const NoiseStep step = noise_step(e->options.noise, value->id);
    tensor = accelerator ? accelerator->disturb(accelerator, &e->machine, &tensor, step)
                         : noise_apply(memory, &tensor, step);
  }
  const bool wanted = is_wanted(e, value);
  if (wanted && e->options.observe) {
    const Tensor fetched = on_host(e, tensor), dense = tensor_dense(memory, &fetched);
    const HostTensor seen = tensor_as_host(&dense);
    e->options.observe(e->options.user, value, &seen);
  }
  const HostTensor *substitute = wanted && e->options.substitute ? e->options.substitute(e->options.user, value) : NULL;
  if (substitute) {
    require_shape(e, value, substitute, "substitute");
    const Tensor borrowed = tensor_borrow(substitute);
    tensor = tensor_copy(memory, &borrowed);
  }
  *slot_of(e, value) = (LiveValue){.tensor = tensor, .uses_left = value->use_count};
  if (value->use_count) storage_retain(tensor.storage);
}

// Spends one use of the value. The tensor is held.
static Tensor take(Evaluator *e, const Value *value) {
  LiveValue *slot = slot_of(e, value);
  memory_hold(e->machine.memory, slot->tensor.storage);
  if (!--slot->uses_left) storage_release(e->machine.memory, slot->tensor.storage);
  return slot->tensor;
}

static Tensor *take_inputs(Evaluator *e, const Node *node) {
  Tensor *inputs = memory_new(e->machine.memory, Tensor, node->input_count);
  for (int i = 0; i < node->input_count; ++i) inputs[i] = take(e, node->inputs[i]);
  return inputs;
}

// ---- Chains ----

static const Value *waiting_input(const Evaluator *e, const Node *node) {
  for (int i = node->input_count - 1; i >= 0; --i)
    if (slot_of(e, node->inputs[i])->waiting) return node->inputs[i];
  return NULL;
}

// Computes a value together with all that waits for it.
static void run_chain(Evaluator *e, const Value *result) {
  const int mark = memory_mark(e->machine.memory);
  const Node *maps[CHAIN_MOST_MAPS], *head = result->node;
  int count = 0;
  while (head && head->op == OP_MAP) {
    maps[count++] = head;
    const Value *earlier = waiting_input(e, head);
    head = earlier ? earlier->node : NULL;
  }
  const Tensor *head_inputs = head ? take_inputs(e, head) : NULL;
  Chain chain;
  chain_begin(&chain, DTYPE_F32);
  while (count--) {
    const Node *map = maps[count];
    Tensor taken[3];
    const Tensor *operands[3] = {0};
    for (int i = 0; i < map->input_count; ++i) {
      if (slot_of(e, map->inputs[i])->waiting) continue;
      taken[i] = take(e, map->inputs[i]);
      operands[i] = &taken[i];
    }
    chain_add(&chain, map->as.scalar, map->outputs[0]->type, operands);
  }
  define(e, result, compute_chain(&e->machine, head, head_inputs, &chain, result));
  memory_release_to(e->machine.memory, mark);
}

static bool streams(const Evaluator *e, const Node *node) {
  const int operand = streamed_operand(node);
  return operand >= 0 && slot_of(e, node->inputs[operand])->streamed;
}

static bool can_wait(const Evaluator *e, const Value *value) {
  const Node *user = value_sole_user(value);
  return user && user->op == OP_MAP && !user->fault && !is_rounded(e, value) && !is_wanted(e, value) &&
         !is_measured(e, value) && !is_disturbed(e, value);
}

static void visit_link(Evaluator *e, const Node *node) {
  const Value *earlier = waiting_input(e, node), *result = node->outputs[0];
  for (int i = 0; i < node->input_count; ++i)
    if (node->inputs[i] != earlier && slot_of(e, node->inputs[i])->waiting) run_chain(e, node->inputs[i]);
  const int length = earlier ? slot_of(e, earlier)->waiting + 1 : 1;
  if (length < CHAIN_MOST_MAPS && can_wait(e, result))
    slot_of(e, result)->waiting = length;
  else
    run_chain(e, result);
}

// ---- Control flow ----

static void run_nodes(Evaluator *e, const Graph *graph);

// Runs a body. Its inputs each come with a reference, which it spends; its outputs each come back with one.
static void run_body(Evaluator *e, const Graph *body, const Tensor *inputs, Tensor *outputs) {
  Memory *memory = e->machine.memory;
  const int mark = memory_mark(memory);
  if (e->options.bodies_run) e->options.bodies_run[body->owner->id] |= body == body->owner->bodies[0] ? 1 : 2;
  for (int i = 0; i < body->inputs.count; ++i) {
    define(e, body->inputs.items[i], inputs[i]);
    storage_release(memory, inputs[i].storage);
  }
  memory_release_to(memory, mark);
  run_nodes(e, body);
  const Node *end = graph_output(body);
  for (int i = 0; i < end->input_count; ++i) {
    outputs[i] = take(e, end->inputs[i]);
    storage_retain(outputs[i].storage);
  }
  memory_release_to(memory, mark);
  e->current = body->owner;
}

// Gives the node's symbols that stand in the value's shape their values from the tensor.
static void bind_extents(Evaluator *e, const Node *node, const Value *value, const Tensor *tensor) {
  for (int axis = 0; axis < tensor->rank; ++axis) {
    const Symbol *symbol = size_as_symbol(value->shape.dims[axis]);
    vec_each (bound, &node->binds) {
      if (*bound == symbol) bindings_set(e->machine.bindings, symbol, tensor->dims[axis]);
    }
  }
}

static void define_outputs(Evaluator *e, const Node *node, const Tensor *outputs) {
  for (int i = 0; i < node->output_count; ++i) {
    define(e, node->outputs[i], outputs[i]);
    storage_release(e->machine.memory, outputs[i].storage);
  }
}

static void run_if(Evaluator *e, const Node *node) {
  const Tensor *inputs = take_inputs(e, node);
  const bool condition = *on_host(e, inputs[0]).data;
  const Graph *body = node->bodies[!condition];
  inputs += 1 + (condition ? 0 : node->bodies[0]->inputs.count);
  for (int i = 0; i < body->inputs.count; ++i) storage_retain(inputs[i].storage);
  Tensor *outputs = memory_new(e->machine.memory, Tensor, node->output_count);
  run_body(e, body, inputs, outputs);
  for (int i = 0; i < node->output_count; ++i) bind_extents(e, node, node->outputs[i], &outputs[i]);
  define_outputs(e, node, outputs);
}

// A stack's first extent is its capacity until the loop ends. It holds a reference.
static Tensor new_stack(Evaluator *e, const Value *value, int64_t capacity) {
  Tensor shape = {.rank = value->shape.rank, .dims = {capacity}};
  for (int axis = 1; axis < shape.rank; ++axis)
    shape.dims[axis] = size_eval(value->shape.dims[axis], e->machine.bindings);
  const int mark = memory_mark(e->machine.memory);
  const Tensor stack = tensor_new(e->machine.memory, value->type, &shape);
  storage_retain(stack.storage);
  memory_release_to(e->machine.memory, mark);
  return stack;
}

static void stack_slice(Evaluator *e, const Value *value, Tensor *stack, int64_t index, const Tensor *slice) {
  if (index == stack->dims[0]) {
    const Tensor larger = new_stack(e, value, 2 * index), filled = tensor_slice(larger, 0, 0, index);
    tensor_assign(&filled, stack);
    storage_release(e->machine.memory, stack->storage);
    *stack = larger;
  }
  Tensor place = tensor_shaped(stack->type, stack->rank - 1, stack->dims + 1);
  place.data = tensor_slice(*stack, 0, index, 1).data;
  const Tensor fetched = on_host(e, *slice);
  tensor_assign(&place, &fetched);
  storage_release(e->machine.memory, slice->storage);
}

static void run_loop(Evaluator *e, const Node *node) {
  enum { FIRST_CAPACITY = 8 };
  Memory *memory = e->machine.memory;
  const LoopAttributes *loop = &node->as.loop;
  const int64_t trips = size_eval(loop->trips, e->machine.bindings);
  Tensor *state = take_inputs(e, node), *results = memory_new(memory, Tensor, node->output_count);
  Tensor *outputs = memory_new(memory, Tensor, node->output_count);
  for (int i = 0; i < loop->carried; ++i) storage_retain(state[i].storage);
  for (int i = loop->carried; i < node->output_count; ++i)
    outputs[i] = new_stack(e, node->outputs[i], loop->conditional ? FIRST_CAPACITY : max_i64(trips, 0));
  int64_t done = 0;
  for (;; ++done) {
    bindings_set(e->machine.bindings, loop->iteration, done);
    for (int i = 0; i < loop->carried; ++i) bind_extents(e, node, node->bodies[0]->inputs.items[i], &state[i]);
    if (done >= trips || (loop->conditional && !*on_host(e, state[0]).data)) break;
    if (++e->iterations > e->options.most_iterations && e->options.most_iterations)
      fail(FERRULE_LIMIT_EXCEEDED, "the model's loops ran more than %" PRId64 " times", e->options.most_iterations);
    for (int i = loop->carried; i < node->input_count; ++i) storage_retain(state[i].storage);
    run_body(e, node->bodies[0], state, results);
    for (int i = 0; i < loop->carried; ++i) state[i] = results[i];
    for (int i = loop->carried; i < node->output_count; ++i)
      stack_slice(e, node->outputs[i], &outputs[i], done, &results[i]);
  }
  for (int i = 0; i < loop->carried; ++i) outputs[i] = state[i];
  for (int i = loop->carried; i < node->output_count; ++i) outputs[i].dims[0] = done;
  define_outputs(e, node, outputs);
}

// ---- Graphs ----

static void read_sizes(Evaluator *e, const Node *node) {
  const Tensor x = on_host(e, take(e, node->inputs[0]));
  for (int i = 0; i < node->binds.count; ++i)
    bindings_set(e->machine.bindings, node->binds.items[i], ((int64_t *)x.data)[tensor_offset(&x, 0, x.rank, i)]);
}

static void run_plugin(Evaluator *e, const Node *node) {
  Tensor *inputs = take_inputs(e, node);
  for (int i = 0; i < node->input_count; ++i) on_host(e, inputs[i]);
  const Tensor *outputs = compute_plugin(&e->machine, node, inputs);
  for (int i = 0; i < node->output_count; ++i) define(e, node->outputs[i], outputs[i]);
}

static void check_operands(Evaluator *e, const Node *node) {
  Tensor inputs[3];
  for (int i = 0; i < node->input_count; ++i) inputs[i] = slot_of(e, node->inputs[i])->tensor;
  on_host(e, slot_of(e, node->inputs[node->input_count > 1])->tensor); // the one whose elements are checked
  if (operands_are_valid(node, inputs)) return;
  e->current = NULL; // the message names the node
  fail(FERRULE_VALUE_FAULT, "%s", node->fault);
}

static void count_work(Evaluator *e, const Node *node) {
  e->operations += node_operations(node, e->machine.bindings);
  if (e->options.operations) *e->options.operations = e->operations;
  if (e->options.most_operations > 0 && e->operations > e->options.most_operations)
    fail(FERRULE_LIMIT_EXCEEDED, "the run would take too long");
}

static bool stays_in_place(const Evaluator *e, const Tensor *x) {
  const StateLayout *state = e->options.destinations ? e->module->signature.state : NULL;
  for (int i = 0; state && !x->storage && tensor_is_dense(x) && i < state->parts.count; ++i) {
    const StatePart *part = &state->parts.items[i];
    const HostTensor *whole = &e->inputs[part->input];
    if (state_is_in_place(part) && x->data == whole->data && x->data == e->options.destinations[part->output])
      return tensor_count(x) == host_tensor_count(whole);
  }
  return false;
}

static bool appends_in_place(const Evaluator *e, const Node *node) {
  return node->op == OP_APPEND && !node->as.append.clears &&
         shape_same(&node->inputs[0]->shape, &node->outputs[0]->shape) &&
         stays_in_place(e, &slot_of(e, node->inputs[0])->tensor);
}

static void append_in_place(Evaluator *e, const Node *node) {
  const Tensor *inputs = take_inputs(e, node);
  kernel_append(inputs, node->as.append, inputs);
  define(e, node->outputs[0], *inputs);
}

static void run_node(Evaluator *e, const Node *node) {
  if (e->options.operations || e->options.most_operations > 0) count_work(e, node);
  if (node->fault && !e->options.unchecked) check_operands(e, node);
  switch (node->op) {
  case OP_INPUT:
  case OP_OUTPUT: break;
  case OP_READ: read_sizes(e, node); break;
  case OP_IF: run_if(e, node); break;
  case OP_LOOP: run_loop(e, node); break;
  case OP_PLUGIN: run_plugin(e, node); break;
  case OP_CHECK:
    e->current = NULL; // the message names the node
    if (!size_eval(node->as.check.condition, e->machine.bindings))
      fail(FERRULE_INVALID_ARGUMENT, "%s", node->as.check.message);
    break;
  default:
    if (e->options.accelerator)
      define(e, node->outputs[0],
             e->options.accelerator->compute(e->options.accelerator, &e->machine, node, take_inputs(e, node)));
    else if (slot_of(e, node->outputs[0])->streamed)
      *slot_of(e, node->outputs[0]) = (LiveValue){.tensor = shape_now(&e->machine, node->outputs[0]), .streamed = true};
    else if (appends_in_place(e, node))
      append_in_place(e, node);
    else if (streams(e, node))
      define(e, node->outputs[0], compute_streaming(&e->machine, node, take_inputs(e, node)));
    else if (node->op == OP_MAP || node_feeds_chain(node))
      visit_link(e, node);
    else
      define(e, node->outputs[0], compute_node(&e->machine, node, take_inputs(e, node)));
  }
}

static void poll_reporter(Evaluator *e) {
  const double interval = 0.1, now = seconds_now();
  if (now < e->next_poll) return;
  e->next_poll = now + interval;
  e->current = NULL;
  report_progress(e->options.reporter, "evaluating", e->nodes_done, e->node_total);
}

static void run_nodes(Evaluator *e, const Graph *graph) {
  const int mark = memory_mark(e->machine.memory);
  for_each_node (node, graph) {
    interrupt_poll();
    if (e->options.reporter) poll_reporter(e);
    e->current = node;
    run_node(e, node);
    memory_release_to(e->machine.memory, mark);
    e->nodes_done += !graph->parent;
  }
}

// Lists the large weights that are smaller as they lie, and all that they are made of.
static void list_weights(Evaluator *e, const Graph *graph) {
  for_each_node_backwards (node, graph) {
    for (int i = 0; i < 2 && node->bodies[i]; ++i) list_weights(e, node->bodies[i]);
    Value *value = node->output_count == 1 ? node->outputs[0] : NULL;
    if (!value || !(slot_of(e, value)->streamed || (value_is_large_weight(value) && weight_is_compact(value))))
      continue;
    vec_push(e->arena, &e->weights, value);
    for (int i = 0; i < node->input_count; ++i) slot_of(e, node->inputs[i])->streamed = true;
  }
}

// A weight is streamed if all its readers can take it so, and no observer wants it whole.
static void choose_streamed_weights(Evaluator *e) {
  vec_each (weight, &e->weights) {
    bool streamed = !e->options.accelerator && !is_wanted(e, *weight) && !is_measured(e, *weight);
    for_each_use (use, *weight) {
      const Node *reader = use->node;
      streamed &= (use->index == streamed_operand(reader) && value_is_weight(*weight)) ||
                  (reader->output_count == 1 && slot_of(e, reader->outputs[0])->streamed);
    }
    slot_of(e, *weight)->streamed = streamed;
  }
}

typedef struct Call {
  Evaluator *evaluator;
  const HostTensor *inputs;
  HostTensor *outputs;
} Call;

static void run_main_graph(void *argument) {
  const Call *call = argument;
  Evaluator *e = call->evaluator;
  Memory *memory = e->machine.memory;
  const Graph *graph = e->module->graph;
  for (int i = 0; i < graph->inputs.count; ++i) {
    require_shape(e, graph->inputs.items[i], &call->inputs[i], "input");
    Tensor input = tensor_borrow(&call->inputs[i]);
    if (!tensor_count(&input)) input = tensor_new(memory, input.type, &input); // its data may be NULL
    // An accelerator keeps what has no storage, as a constant.
    if (e->options.accelerator && !input.storage) input = tensor_copy(memory, &input);
    define(e, graph->inputs.items[i], input);
    memory_release_to(memory, 0);
  }
  run_nodes(e, graph);
  const Node *end = graph_output(graph);
  for (int i = 0; i < end->input_count; ++i) {
    const Tensor x = on_host(e, take(e, end->inputs[i])),
                 own = x.storage || stays_in_place(e, &x) ? tensor_dense(memory, &x) : tensor_copy(memory, &x);
    call->outputs[i] = tensor_as_host(&own);
  }
}

void evaluator_run(Evaluator *e, Bindings *bindings, const HostTensor *inputs, HostTensor *outputs,
                   const EvalOptions *options) {
  if (e->slot_count < e->module->value_count) {
    e->slots = arena_new(e->arena, LiveValue, e->module->value_count);
    e->weights.count = 0;
    list_weights(e, e->module->graph);
    e->slot_count = e->module->value_count;
  }
  memory_reset(e->machine.memory);
  e->options = options ? *options : (EvalOptions){0};
  choose_streamed_weights(e);
  e->inputs = inputs;
  e->machine.bindings = bindings;
  e->machine.simulate_precision = e->options.simulate_precision;
  e->iterations = e->nodes_done = e->node_total = 0;
  e->operations = e->next_poll = 0;
  e->current = NULL;
  for (const Node *node = e->module->graph->first; node && e->options.reporter; node = node->next) ++e->node_total;

  Error error;
  if (attempt(run_main_graph, &(Call){e, inputs, outputs}, &error)) return;
  if (!e->current || !e->current->origin.count) fail(error.status, "%s", error.message);
  const Source *source = e->current->origin.sources[0];
  fail(error.status, "node '%s' (%s): %s", source->name, source->op_type, error.message);
}
