#include "cuda/tune/trial.h"

#include <math.h>

#include "cuda/codegen/kernel.h"
#include "cuda/codegen/wgmma.h"
#include "ir/composites/decoding.h"
#include "ir/ops.h"
#include "ir/weight.h"
#include "runtime/device.h"
#include "runtime/executor.h"

// The trial's plan is a branch for each of these, chosen by a symbol. Entries follow them.
enum { PHASE_REFERENCE, PHASE_COMPARE, FIRST_ENTRY };
// 0xFF is NaN in every float type that activations are kept in.
enum { POISON = 0xFF, MOST_ENTRIES = 1000 };

typedef struct Output {
  int expected, actual, verdict; // buffers
} Output;

struct Trial {
  const Backend *parent;
  Backend *backend;
  Group group; // writes to the `actual` buffers
  Vec(Output) outputs;
  Vec(const Block *) entries;
  const Symbol *phase;
  bool continuous;
  Program *program;
  Executor *executor;
  Vec(Executor *) executors; // that one, and those with copies of the cold weights
  CudaStream stream;
  DeviceAddress *addresses; // by buffer
  int repeats;
};

// ---- The plan ----

// The trial supplies all its memory as inputs.
static int add_buffer(Trial *trial, Size bytes) {
  Plan *plan = trial->backend->plan;
  vec_push(plan->arena, &plan->signature.inputs, (Port){"trial", DTYPE_U8, SHAPE(bytes), FERRULE_TENSOR});
  return plan_add_buffer(plan, BUFFER_INPUT, plan->signature.inputs.count - 1, bytes);
}

static Block *add_phase(Trial *trial, int phase) {
  Step *branch = plan_add_step(trial->backend->plan, &trial->backend->plan->main, STEP_IF);
  branch->size = size_equal(size_of_atom(trial->phase), size_of(phase));
  return &branch->bodies[0];
}

static KernelWriter *begin_sweep(Trial *trial, const char *name, int buffer, DType type) {
  KernelWriter *k = kernel_begin(trial->backend, name);
  const Size count = size_div(trial->backend->plan->buffers.items[buffer].bytes, size_of(dtype_bytes(type)));
  kernel_long(k, "count", count);
  k->launch.grid[0] =
      size_min(size_ceil_div(count, size_of(1024)), size_of(8 * (int64_t)trial->backend->target.processors));
  k->launch.threads = 256;
  return k;
}

// Seeded integers stay below this, so that they are valid as the numbers of experts.
static int64_t integer_limit(const Group *group) {
  enum { USUAL_LIMIT = 24 };
  const Node *anchor = group->anchor;
  return anchor->op == OP_ROUTED ? anchor->inputs[ROUTED_WEIGHTS]->shape.dims[0].constant : USUAL_LIMIT;
}

static void emit_fill(Trial *trial, Block *block, const Operand *input) {
  const int buffer = input->at.buffer;
  const DType type = input->at.type;
  KernelWriter *k = begin_sweep(trial, "trial_fill", buffer, type);
  kernel_address(k, "to", type, (Address){.buffer = buffer}, ACCESS_WRITE);
  kernel_int(k, "seed", size_of(buffer));
  kernel_define(k, "INTEGERS", dtype_is_float(type) ? 0 : type == DTYPE_BOOL ? 2 : integer_limit(&trial->group));
  text_printf(&k->code, "#define ENCODE(x) %s\n#include \"trial_fill.cuh\"\n",
              input->steers ? kernel_text(k, "%d", input->in_trials) : kernel_cast(k, DTYPE_F32, type, "(x)"));
  kernel_finish(k, block, NULL);
}

// Inputs and weights are exact in both versions, so they differ by a rounding or two. Integers may differ by a step.
static void emit_compare(Trial *trial, Block *block, const Output *output, DType type, bool counting) {
  KernelWriter *k = begin_sweep(trial, "trial_compare", output->expected, type);
  kernel_address(k, "expected", type, (Address){.buffer = output->expected}, ACCESS_READ);
  kernel_address(k, "actual", type, (Address){.buffer = output->actual}, ACCESS_READ);
  kernel_address(k, "verdict", DTYPE_U32, (Address){.buffer = output->verdict}, ACCESS_BOTH);
  kernel_define(k, "COUNTING", counting);
  const bool coarse = type == DTYPE_BF16 || trial->group.anchor->arithmetic == ARITHMETIC_BF16 ||
                      trial->group.anchor->arithmetic == ARITHMETIC_F8;
  kernel_define(k, "STEP", dtype_is_integer(type));
  text_printf(&k->code, "#define TOLERANCE %s\n#define DECODE(x) %s\n#include \"trial_compare.cuh\"\n",
              coarse ? "0.02f" : "0.004f", kernel_cast(k, type, DTYPE_F32, "(x)"));
  kernel_finish(k, block, NULL);
}

static void place_inputs(Trial *trial, const Group *group, Block *reference) {
  const Plan *plan = trial->parent->plan;
  vec_each (input, &group->inputs) {
    const Buffer *buffer = &plan->buffers.items[input->at.buffer];
    const Operand *twin = group->inputs.items;
    while (twin->at.buffer != input->at.buffer) ++twin;
    Operand moved = *input;
    if (twin != input) {
      moved.at.buffer = trial->group.inputs.items[twin - group->inputs.items].at.buffer;
    } else if (buffer->kind == BUFFER_WEIGHT) {
      moved.at.buffer = backend_weight(trial->backend, plan->weights.items[buffer->index].data,
                                       plan->weights.items[buffer->index].size);
    } else {
      moved.at.buffer = add_buffer(trial, buffer->bytes);
      emit_fill(trial, reference, &moved);
    }
    vec_push(trial->backend->arena, &trial->group.inputs, moved);
  }
}

// A group may read one value in two layouts or types, as a block does whose residual is its own input. The later
// operand becomes a copy of the earlier.
static void equate_repeated_inputs(Trial *trial, Block *reference) {
  Arena *arena = trial->backend->arena;
  vec_each (input, &trial->group.inputs) {
    const Operand *first = trial->group.inputs.items;
    while (first->value != input->value) ++first;
    if (first->at.buffer == input->at.buffer) continue;
    if (trial->backend->plan->buffers.items[input->at.buffer].kind == BUFFER_WEIGHT) continue;
    Group copy = {0};
    vec_push(arena, &copy.inputs, *first);
    vec_push(arena, &copy.outputs, *input);
    lower_group_generically(trial->backend, reference, &copy);
  }
}

// While the generic version is written, the graph says what the tactic really computes: weights rounded to its
// arithmetic, and nothing else rounded before the outputs.
typedef struct Disguise {
  Vec(Value *) values;
  Vec(DType) storages;
  Vec(Node *) products;
  Vec(Value *) weights;
} Disguise;

static void remove_disguise(void *argument) {
  const Disguise *disguise = argument;
  for (int i = 0; i < disguise->storages.count; ++i) disguise->values.items[i]->storage = disguise->storages.items[i];
  for (int i = 0; i < disguise->weights.count; ++i) disguise->products.items[i]->inputs[1] = disguise->weights.items[i];
}

static Value *rounded_to(Graph *g, Value *x, DType operand) {
  if (operand != DTYPE_F32) return op_cast(g, op_cast(g, x, operand), DTYPE_F32);
  Value *bits = op_binary_number(g, SCALAR_ADD, op_bitcast(g, x, DTYPE_U32), 0x1000); // as tf32_round does
  return op_bitcast(g, op_binary_number(g, SCALAR_AND, bits, 0xFFFFE000), DTYPE_F32);
}

// The rounded weights are an expression in a graph of their own, which only this product's list of inputs knows.
static void round_weights(const Trial *trial, Disguise *disguise, Node *product) {
  Arena *arena = trial->backend->arena;
  Value *weights = product->inputs[1];
  const DType operand = operand_format(product->arithmetic).storage;
  bool packed = operand && value_is_weight(weights);
  vec_each (input, &trial->group.inputs) packed &= input->value != weights;
  if (!packed) return;
  Module *module = arena_new(arena, Module, 1);
  *module = (Module){.arena = arena, .sizes = trial->backend->module->sizes, .graph = arena_new(arena, Graph, 1)};
  Graph *g = module->graph;
  g->module = module;
  Strided walk;
  Value *rounded = rounded_to(g, weight_clone(g, value_view_source(weights, &walk)), operand);
  vec_push(arena, &disguise->products, product);
  vec_push(arena, &disguise->weights, weights);
  product->inputs[1] = op_view(g, rounded, &weights->shape, &walk);
}

static void emit_reference(Trial *trial, Block *block) {
  Arena *arena = trial->backend->arena;
  Group *generic = arena_copy(arena, &trial->group, sizeof trial->group);
  memset(&generic->outputs, 0, sizeof generic->outputs);
  for (int i = 0; i < trial->outputs.count; ++i) {
    Operand output = trial->group.outputs.items[i];
    output.at.buffer = trial->outputs.items[i].expected;
    if (!output.unrounded) vec_push(arena, &generic->outputs, output);
  }

  Disguise disguise = {0};
  Cleanup disguised;
  cleanup_push(&disguised, remove_disguise, &disguise);
  vec_each (node, &generic->nodes) {
    Value *result = (*node)->outputs[0];
    vec_push(arena, &disguise.values, result);
    vec_push(arena, &disguise.storages, result->storage);
    result->storage = result->type;
    if ((*node)->op == OP_CONV || (*node)->op == OP_MATMUL) round_weights(trial, &disguise, *node);
  }
  lower_group_generically(trial->backend, block, generic);
  cleanup_run(&disguised);
}

// A step or a pole in the epilogue turns a last-place difference into a large one, here and there.
static bool is_continuous(const Node *node) {
  static const ScalarOp gentle[] = {SCALAR_NEG, SCALAR_ABS,  SCALAR_ADD, SCALAR_SUB,     SCALAR_MUL, SCALAR_MIN,
                                    SCALAR_MAX, SCALAR_TANH, SCALAR_ERF, SCALAR_SIGMOID, SCALAR_GELU};
  bool continuous = node->op != OP_MAP;
  for (int i = 0; i < COUNT_OF(gentle); ++i) continuous |= node_is_map(node, gentle[i]);
  return continuous;
}

Trial *trial_create(Backend *backend, Arena *arena, const Group *group) {
  Trial *trial = arena_new(arena, Trial, 1);
  *trial = (Trial){.parent = backend, .backend = backend_fork(backend, arena), .group = *group, .continuous = true};
  if (!backend->trial_phase)
    backend->trial_phase = symbol_create(backend->module->sizes, "phase", 0, FIRST_ENTRY + MOST_ENTRIES, false);
  trial->phase = backend->trial_phase;
  memset(&trial->group.inputs, 0, sizeof trial->group.inputs);
  memset(&trial->group.outputs, 0, sizeof trial->group.outputs);
  vec_each (node, &group->nodes) trial->continuous &= is_continuous(*node);

  Block *reference = add_phase(trial, PHASE_REFERENCE), *compare = add_phase(trial, PHASE_COMPARE);
  place_inputs(trial, group, reference);
  equate_repeated_inputs(trial, reference);
  vec_each (operand, &group->outputs) {
    const Size bytes = backend->plan->buffers.items[operand->at.buffer].bytes;
    Output output;
    output.expected = add_buffer(trial, bytes);
    output.actual = add_buffer(trial, bytes);
    output.verdict = add_buffer(trial, size_of(16));
    vec_push(arena, &trial->outputs, output);
    vec_push(arena, &trial->group.outputs, *operand);
    trial->group.outputs.items[trial->group.outputs.count - 1].at.buffer = output.actual;
  }
  if (backend->options->for_timing) return trial;
  emit_reference(trial, reference);
  for (int i = 0; i < trial->outputs.count; ++i) {
    if (group->outputs.items[i].internal) continue;
    emit_compare(trial, reference, &trial->outputs.items[i], group->outputs.items[i].at.type, false);
    emit_compare(trial, compare, &trial->outputs.items[i], group->outputs.items[i].at.type, true);
  }
  return trial;
}

int trial_add(Trial *trial, const Configuration *configuration) {
  ensure(trial->entries.count < MOST_ENTRIES);
  Block *block = add_phase(trial, FIRST_ENTRY + trial->entries.count);
  trial->group.tactic->emit(trial->backend, block, &trial->group, configuration);
  vec_push(trial->backend->arena, &trial->entries, block);
  return trial->entries.count - 1;
}

Backend *trial_backend(Trial *trial) { return trial->backend; }
const Block *trial_steps(const Trial *trial, int entry) { return trial->entries.items[entry]; }

// ---- On the card ----

void trial_load(Trial *trial, Arena *arena) {
  backend_finish(trial->backend);
  trial->stream = device_stream(arena);
  trial->program = program_load(arena, trial->backend->plan);
}

static void run_phase(Trial *trial, int phase) {
  bindings_set(executor_bindings(trial->executor), trial->phase, phase);
  executor_enqueue(trial->executor, trial->stream, LAUNCH_DIRECTLY);
}

static size_t buffer_bytes(Trial *trial, int buffer) {
  return (size_t)size_eval(trial->backend->plan->buffers.items[buffer].bytes, executor_bindings(trial->executor));
}

// A network that does not fit in L2 reads its weights from memory, unless the kernel before has prefetched them. Timed
// alone, a kernel would find them in L2. So it takes turns among enough copies of them to push one another out.
static int cold_copies(const Trial *trial, size_t most_prefetched) {
  const Backend *backend = trial->backend;
  size_t largest = 0;
  vec_each (weight, &backend->plan->weights) largest = weight->size > largest ? weight->size : largest;
  if (largest <= most_prefetched || network_weight_bytes(backend) < backend->target.l2_bytes) return 1;
  return (int)ceil_div(2 * backend->target.l2_bytes, (int64_t)largest);
}

static Executor *add_executor(Trial *trial, Arena *arena, Program *program, Bindings *shapes) {
  const Plan *plan = trial->backend->plan;
  Executor *executor = executor_create(arena, program);
  int64_t value;
  for (int id = 0; id < size_pool_atom_count(plan->sizes); ++id) {
    const Atom *atom = size_pool_atom(plan->sizes, id);
    if (atom->kind == ATOM_SYMBOL && bindings_get(shapes, atom, &value))
      bindings_set(executor_bindings(executor), atom, value);
  }
  vec_push(arena, &trial->executors, executor);
  return executor;
}

void trial_prepare(Trial *trial, Arena *arena, Bindings *shapes) {
  const Plan *plan = trial->backend->plan;
  const size_t most_prefetched = (size_t)most_prefetched_bytes(trial->backend);
  memset(&trial->executors, 0, sizeof trial->executors);
  trial->executor = add_executor(trial, arena, trial->program, shapes);
  for (int copies = cold_copies(trial, most_prefetched); copies > 1; --copies)
    add_executor(trial, arena, program_with_copied_weights(arena, trial->program, most_prefetched), shapes);
  trial->addresses = arena_new(arena, DeviceAddress, plan->buffers.count);
  for (int i = 0; i < plan->buffers.count; ++i) {
    if (plan->buffers.items[i].kind != BUFFER_INPUT) continue;
    trial->addresses[i] = device_alloc(arena, buffer_bytes(trial, i));
    vec_each (executor, &trial->executors)
      executor_set_input(*executor, plan->buffers.items[i].index, trial->addresses[i]);
  }
  vec_each (output, &trial->outputs) {
    device_fill(trial->addresses[output->expected], POISON, buffer_bytes(trial, output->expected), trial->stream);
    device_fill(trial->addresses[output->verdict], 0, 16, trial->stream);
  }
  run_phase(trial, PHASE_REFERENCE);
  device_wait(trial->stream);
}

static void steer(Trial *trial, bool timing) {
  vec_each (input, &trial->group.inputs) {
    const int buffer = input->at.buffer;
    if (input->in_timings && trial->addresses[buffer])
      device_fill(trial->addresses[buffer], timing ? input->in_timings : (uint8_t)input->in_trials,
                  buffer_bytes(trial, buffer), trial->stream);
  }
}

bool trial_check(Trial *trial, int entry) {
  steer(trial, false);
  vec_each (output, &trial->outputs) {
    device_fill(trial->addresses[output->actual], POISON, buffer_bytes(trial, output->actual), trial->stream);
    device_fill(trial->addresses[output->verdict] + 4, 0, 4, trial->stream);
  }
  run_phase(trial, FIRST_ENTRY + entry);
  run_phase(trial, PHASE_COMPARE);
  for (int i = 0; i < trial->outputs.count; ++i) {
    uint32_t misses;
    device_download(&misses, trial->addresses[trial->outputs.items[i].verdict] + 4, sizeof misses, trial->stream);
    device_wait(trial->stream);
    const int64_t count =
        size_eval(shape_count(&trial->group.outputs.items[i].value->shape), executor_bindings(trial->executor));
    if (misses > (trial->continuous ? 0 : 2 + count / 50)) return false;
  }
  return true;
}

static void enqueue_repeatedly(void *argument, CudaStream stream) {
  const Trial *trial = argument;
  for (int i = 0; i < trial->repeats; ++i)
    executor_enqueue(trial->executors.items[i % trial->executors.count], stream, LAUNCH_DIRECTLY);
}

double trial_time(Trial *trial, int entry, double estimate, int replays) {
  enum { GRAPH_MICROSECONDS = 200, MOST_REPEATS = 24 }; // long enough to hide the start of a graph
  Arena *scratch = arena_open();
  trial->repeats = (int)min_i64(MOST_REPEATS, 2 + (int64_t)(GRAPH_MICROSECONDS / (estimate + 1)));
  trial->repeats = (int)round_up(trial->repeats, trial->executors.count);
  steer(trial, true);
  vec_each (executor, &trial->executors) {
    bindings_set(executor_bindings(*executor), trial->phase, FIRST_ENTRY + entry);
    executor_enqueue(*executor, trial->stream, LAUNCH_DIRECTLY);
  }
  const double total = device_time_graph(device_capture(scratch, trial->stream, enqueue_repeatedly, trial),
                                         trial->stream, replays, NULL);
  arena_close(scratch);
  return total / trial->repeats;
}

// At its power limit the card lowers its clock, so the energy of each fetch is time. Short kernels leave enough gaps to
// stay below that limit. The rate is what multicast saved an H100 in long runs of matmuls and attention.
double trial_power_microseconds(const Candidate *candidate) {
  const double microseconds_per_byte = 1.2e-8, cool_microseconds = 10, hot_microseconds = 20;
  const double heat = (candidate->microseconds - cool_microseconds) / (hot_microseconds - cool_microseconds);
  return fmin(fmax(heat, 0), 1) * microseconds_per_byte * candidate->fetched_bytes;
}
