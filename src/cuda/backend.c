#include "cuda/codegen/compiler.h"
#include "cuda/tactic.h"
#include "cuda/tune/record.h"
#include "ir/sizes/late.h"
#include "runtime/device.h"

Backend *backend_fork(const Backend *parent, Arena *arena) {
  Backend *backend = arena_new(arena, Backend, 1);
  *backend = (Backend){.arena = arena,
                       .module = parent->module,
                       .options = parent->options,
                       .target = parent->target,
                       .plan = arena_new(arena, Plan, 1),
                       .typical = parent->typical,
                       .compiler = parent->compiler};
  backend->kernels.arena = backend->weights.arena = backend->neighbour_slots.arena = backend->late_readers.arena =
      arena;
  backend->fault_numbers.arena = backend->packed_matrices.arena = backend->unit_weights.arena = arena;
  *backend->plan = (Plan){.arena = arena, .sizes = parent->module->sizes, .arch = parent->target.arch};
  return backend;
}

int backend_weight(Backend *backend, const void *bytes, size_t size) {
  // Two keys of different lengths: the place, which spares hashing the same weights again, and the content.
  const uint64_t place[] = {(uintptr_t)bytes, size, 0};
  const int *buffer = table_get(&backend->weights, place, sizeof place);
  if (buffer) return *buffer;
  const Digest content = digest_of(bytes, size);
  buffer = table_get(&backend->weights, &content, sizeof content);
  if (!buffer) {
    Plan *plan = backend->plan;
    const int added = plan_add_buffer(plan, BUFFER_WEIGHT, plan->weights.count, size_of((int64_t)size));
    vec_push(plan->arena, &plan->weights, (Bytes){bytes, size});
    buffer = arena_copy(backend->arena, &added, sizeof added);
    table_put(&backend->weights, &content, sizeof content, buffer);
  }
  table_put(&backend->weights, place, sizeof place, buffer);
  return *buffer;
}

static bool guess_if_unbound(const Symbol *symbol, const void *bindings) {
  int64_t value;
  if (!bindings_get(bindings, symbol, &value))
    bindings_set((Bindings *)bindings, symbol,
                 symbol->seen ? symbol->likely : max_i64(symbol->min, min_i64(symbol->max, GUESSED_EXTENT)));
  return false;
}

int64_t backend_typical(const Backend *backend, Size size) {
  if (size_is_late(size)) size_any_symbol(size, guess_if_unbound, backend->typical);
  return size_eval(size, backend->typical);
}

int64_t backend_extent(const Backend *backend, Size size, Bindings *shapes) {
  int64_t value;
  return size_try_eval(size, shapes, &value) ? value : backend_typical(backend, size);
}

bool backend_is_small(const Backend *backend, const Shape *shape) {
  enum { ELEMENTS_PER_PROCESSOR = 4096 };
  return backend_typical(backend, shape_count(shape)) <= backend->target.processors * (int64_t)ELEMENTS_PER_PROCESSOR;
}

// Replaces each branch whose condition is known with its steps.
static void flatten(Plan *plan, Block *block) {
  const Block nested = *block;
  *block = (Block){0};
  vec_each (item, &nested.steps) {
    Step *step = *item;
    flatten(plan, &step->bodies[0]);
    flatten(plan, &step->bodies[1]);
    if (step->kind == STEP_IF && size_is_constant(step->size))
      vec_each (inner, &step->bodies[!step->size.constant].steps) vec_push(plan->arena, &block->steps, *inner);
    else
      vec_push(plan->arena, &block->steps, step);
  }
}

void backend_finish(Backend *backend) {
  compiler_run(backend->compiler, backend->sources.items, backend->sources.count);
  for (int i = 0; i < backend->sources.count; ++i) {
    const KernelSource *source = backend->sources.items[i];
    backend->plan->kernels.items[i].cubin = source->cubin;
    if (source->spills) report_log(backend->options->reporter, FERRULE_LOG_VERBOSE, "kernel %s spills", source->name);
  }
  flatten(backend->plan, &backend->plan->main);
  link_neighbours(backend);
  plan_memory(backend->plan);
}

static void list_tactics(Arena *arena, const Block *block, Table *seen, CudaOutcome *outcome) {
  vec_each (step, &block->steps) {
    const char *name = (*step)->label ? (*step)->label->tactic : NULL;
    if (name && tactics_has(name) && !table_get_string(seen, name)) {
      table_put_string(seen, name, name);
      vec_push(arena, &outcome->tactics, name);
    }
    for (int i = 0; i < 2; ++i) list_tactics(arena, &(*step)->bodies[i], seen, outcome);
  }
}

static void emit_last_groups(Backend *backend) {
  vec_each (pending, &backend->pending) {
    const Group *group = pending->group;
    if (group && group->tactic->emits_last) group->tactic->emit(backend, pending->block, group, NULL);
  }
}

Plan *cuda_compile(Module *module, const CudaOptions *options, CudaOutcome *outcome) {
  if (options->arch < OLDEST_ARCH)
    fail(FERRULE_UNSUPPORTED, "sm_%d is too old: Ferrule needs sm_%d or newer", options->arch, OLDEST_ARCH);
  Arena *arena = module->arena;
  Backend root = {
      .module = module, .options = options, .target = target_typical(options->arch), .typical = bindings_create(arena)};
  int driver_version = 0;
  if (options->use_gpu) {
    const DeviceProperties card = device_properties(DEFAULT_DEVICE);
    root.target.name = arena_string(arena, card.name);
    root.target.processors = card.processors;
    root.target.block_shared_bytes = card.block_shared_bytes;
    root.target.processor_shared_bytes = card.processor_shared_bytes;
    root.target.l2_bytes = card.l2_bytes;
    driver_version = card.driver_version;
  }
  root.compiler = compiler_create(arena, options, driver_version);
  const Record *replayed = options->record.data ? record_read(arena, options, root.compiler) : NULL;
  if (replayed) root.target = replayed->target;
  signature_bind_point(&module->signature, 0, POINT_OPT, root.typical);

  Backend *backend = backend_fork(&root, arena);
  backend->plan->signature = module->signature;
  backend->record = arena_new(arena, Record, 1);
  backend->replayed = replayed;
  *outcome = (CudaOutcome){0};
  lower_module(backend);
  explain_generic_products(backend, outcome);
  tune_groups(backend, outcome);
  emit_last_groups(backend);
  emit_state_commit(backend);
  emit_fault_report(backend);
  overwrite_dead_operands(backend);
  backend_finish(backend);
  spread_blocks(backend);
  tune_branches(backend);
  outcome->record = record_write(backend);
  list_tactics(arena, &backend->plan->main, &(Table){.arena = arena}, outcome);
  return backend->plan;
}

int64_t network_weight_bytes(const Backend *backend) {
  int64_t bytes = 0;
  for_each_node (node, backend->module->graph)
    if (node->op == OP_CONSTANT) bytes += shape_count(&node->outputs[0]->shape).constant * 2;
  return bytes;
}
