// Where a run's buffers are: the arena, growing buffers, and the caller's inputs and outputs.
#include <inttypes.h>

#include "runtime/run.h"

enum { ALIGNMENT = 16, ARENA_ALIGNMENT = 256, MOST_SLACK = 1 << 30 };

typedef struct Growth {
  DeviceBlock *block;
  size_t bytes, kept;
  CudaStream stream;
} Growth;

static void grow(void *argument) {
  const Growth *growth = argument;
  device_block_reserve(growth->block, growth->bytes, growth->kept, growth->stream);
}

// What has grown once is likely to again, so it gets room to spare if the device has it.
static void grow_with_slack(Growth growth) {
  Growth generous = growth;
  if (growth.block->address)
    generous.bytes += (size_t)min_i64((int64_t)growth.bytes / (growth.kept ? 1 : 4), MOST_SLACK);
  Error error;
  if (attempt(grow, &generous, &error)) return;
  if (error.status != FERRULE_OUT_OF_MEMORY || generous.bytes == growth.bytes) fail(error.status, "%s", error.message);
  grow(&growth);
}

static _Noreturn void fail_under_capture(const char *purpose) {
  fail(FERRULE_INVALID_ARGUMENT,
       "the stream is being captured, and this run would have to allocate memory for %s: run these shapes once before "
       "capturing",
       purpose);
}

static DeviceAddress store_reserve(const Enqueue *run, Store *store, int64_t bytes, int64_t kept, const char *purpose) {
  const DeviceBlock *old = store->block;
  if (bytes > (old ? (int64_t)old->bytes : 0)) {
    if (run->capturing) fail_under_capture(purpose);
    DeviceBlock *block = old && !store->captured ? store->block : device_block(run->executor->arena);
    grow_with_slack((Growth){block, (size_t)round_up(bytes, ARENA_ALIGNMENT), (size_t)kept, run->stream});
    if (old && old != block)
      device_copy(block->address, old->address, (size_t)min_i64(kept, (int64_t)old->bytes), run->stream);
    *store = (Store){.block = block};
  }
  if (!store->block || !store->block->address) return run->executor->nowhere;
  store->captured |= run->capturing;
  return store->block->address;
}

static DeviceAddress place_arena(const Enqueue *run) {
  Executor *executor = run->executor;
  const int64_t bytes = run->schedule->arena_bytes;
  if (!executor->given_memory) return store_reserve(run, &executor->activations, bytes, 0, "activations");
  if ((uint64_t)bytes > executor->given_bytes)
    fail(FERRULE_INVALID_ARGUMENT, "these shapes need %" PRId64 " bytes of activation memory, but %zu were given",
         bytes, executor->given_bytes);
  return executor->given_memory;
}

// ---- Inputs and outputs ----

static bool is_input(const Program *program, int slot) { return slot < program->input_count; }

static const char *endpoint_name(const Program *program, int slot) {
  const Signature *signature = &program->plan->signature;
  if (is_input(program, slot)) return slot < signature->inputs.count ? signature->inputs.items[slot].name : "";
  slot -= program->input_count;
  return slot < signature->outputs.count ? signature->outputs.items[slot].name : "";
}

static _Noreturn void fail_without_address(const Program *program, int slot) {
  fail(FERRULE_INVALID_ARGUMENT, "%s '%s' has no address", is_input(program, slot) ? "input" : "output",
       endpoint_name(program, slot));
}

// For an endpoint whose destination and size are set.
static void place_endpoint(const Enqueue *run, int slot, int64_t kept) {
  Executor *executor = run->executor;
  Endpoint *endpoint = &executor->endpoints[slot];
  DeviceAddress *address = &executor->slots[slot];
  endpoint->staged |= endpoint->destination % ALIGNMENT != 0;
  if (endpoint->staged)
    *address = store_reserve(run, &endpoint->staging, endpoint->bytes, kept, "a copy of a misaligned tensor");
  else
    *address = endpoint->destination || endpoint->bytes ? endpoint->destination : executor->nowhere;
}

static void stage_input(const Enqueue *run, int slot) {
  const Executor *executor = run->executor;
  const Endpoint *input = &executor->endpoints[slot];
  const size_t bytes = (size_t)max_i64(input->bytes, 0);
  if (input->given) {
    device_copy(executor->slots[slot], input->given, bytes, run->stream);
    return;
  }
  if (run->capturing)
    fail(FERRULE_INVALID_ARGUMENT, "the stream is being captured, and kernels read input '%s', so it needs an address",
         endpoint_name(executor->program, slot));
  device_upload(executor->slots[slot], input->value.data, (size_t)min_i64((int64_t)bytes, (int64_t)input->value.size),
                run->stream);
}

// The plan works on such a part in its output's memory.
static void bring_state_over(const Enqueue *run, const StatePart *part) {
  const Executor *executor = run->executor;
  const DeviceAddress from = executor->slots[part->input],
                      to = executor->slots[executor->program->input_count + part->output];
  if (from && to && from != to)
    device_copy(to, from, (size_t)max_i64(executor->endpoints[part->input].bytes, 0), run->stream);
}

void run_place(const Enqueue *run) {
  Executor *executor = run->executor;
  const Program *program = executor->program;
  for (int slot = 0; slot < arena_slot(program); ++slot) {
    Endpoint *endpoint = &executor->endpoints[slot];
    endpoint->destination = endpoint->given;
    endpoint->bytes = run->schedule->port_bytes[slot];
    endpoint->staged = !endpoint->given && endpoint->value.size && program->on_device[slot];
    place_endpoint(run, slot, 0);
  }
  executor->slots[arena_slot(program)] = place_arena(run);
  for (int slot = 0; slot < program->input_count; ++slot) {
    const Endpoint *input = &executor->endpoints[slot];
    if (input->staged) stage_input(run, slot);
  }
  const StateLayout *state = program->plan->signature.state;
  for (int i = 0; state && i < state->parts.count; ++i)
    if (state_is_in_place(&state->parts.items[i])) bring_state_over(run, &state->parts.items[i]);
}

void run_deliver(const Enqueue *run) {
  const Executor *executor = run->executor;
  for (int slot = executor->program->input_count; slot < arena_slot(executor->program); ++slot) {
    const Endpoint *output = &executor->endpoints[slot];
    if (output->staged)
      device_copy(output->destination, executor->slots[slot], (size_t)max_i64(output->bytes, 0), run->stream);
  }
}

// The allocator may free what it gave earlier, so an output that grows moves to its staging memory first.
static void ask_allocator(const Enqueue *run, int slot, int64_t bytes, int64_t kept) {
  const Executor *executor = run->executor;
  Endpoint *output = &executor->endpoints[slot];
  const char *name = endpoint_name(executor->program, slot);
  if (!executor->allocate)
    fail(FERRULE_INVALID_ARGUMENT, "output '%s' has no address, and there is no allocator to ask for one", name);
  if (run->capturing)
    fail(FERRULE_INVALID_ARGUMENT, "the stream is being captured, so output '%s' needs an address", name);
  if (output->destination && !output->staged) {
    output->staged = kept > 0;
    if (kept)
      device_copy(store_reserve(run, &output->staging, bytes, 0, name), output->destination, (size_t)kept, run->stream);
    device_wait(run->stream);
  }
  output->destination =
      executor->allocate(executor->allocator_user, slot - executor->program->input_count, (size_t)bytes);
  if (!output->destination && bytes)
    fail(FERRULE_OUT_OF_MEMORY, "the allocator gave no memory for output '%s' (%" PRId64 " bytes)", name, bytes);
}

static void allocate_output(const Enqueue *run, int slot, int64_t bytes, int64_t kept) {
  Endpoint *output = &run->executor->endpoints[slot];
  kept = min_i64(kept, max_i64(output->bytes, 0));
  if (!output->given && (!output->destination || bytes > output->bytes)) ask_allocator(run, slot, bytes, kept);
  output->bytes = bytes;
  place_endpoint(run, slot, kept);
}

// ---- Buffers ----

void run_allocate(const Enqueue *run, int buffer, int64_t bytes, int64_t kept) {
  const Program *program = run->executor->program;
  const Buffer *declared = &program->plan->buffers.items[buffer];
  bytes = max_i64(bytes, 0);
  kept = min_i64(max_i64(kept, 0), bytes);
  if (declared->kind == BUFFER_OUTPUT) {
    allocate_output(run, program->input_count + declared->index, bytes, kept);
  } else {
    ensure(declared->kind == BUFFER_GROWING);
    store_reserve(run, &run->executor->growing[buffer], bytes, kept, "a tensor that grows");
  }
}

static Region endpoint_region(const Enqueue *run, int slot) {
  const Executor *executor = run->executor;
  const int64_t bytes = executor->endpoints[slot].bytes;
  if (executor->slots[slot]) return (Region){slot, executor->slots[slot], bytes < 0 ? INT64_MAX : bytes};
  fail_without_address(executor->program, slot);
}

void run_check_addresses(const Enqueue *run, const Recording *recording) {
  for (int slot = 0; slot < arena_slot(run->executor->program); ++slot)
    if (recording->slots[slot].relocations.count) endpoint_region(run, slot);
}

Region run_region(const Enqueue *run, int buffer) {
  const Executor *executor = run->executor;
  const Program *program = executor->program;
  const Buffer *declared = &program->plan->buffers.items[buffer];
  switch (declared->kind) {
  case BUFFER_INPUT: return endpoint_region(run, declared->index);
  case BUFFER_OUTPUT: return endpoint_region(run, program->input_count + declared->index);
  case BUFFER_WEIGHT:
    return (Region){-1, program->weights[declared->index], (int64_t)program->plan->weights.items[declared->index].size};
  case BUFFER_COUNTERS: return (Region){-1, executor->counters[buffer], declared->bytes.constant};
  case BUFFER_STATUS: return (Region){-1, executor->status, sizeof(uint32_t)};
  case BUFFER_REPORT: return (Region){-1, (uintptr_t)executor->report, sizeof(uint32_t)};
  case BUFFER_ACTIVATION: {
    const int64_t offset = run->schedule->offsets[buffer];
    return (Region){arena_slot(program), executor->slots[arena_slot(program)] + (uint64_t)offset,
                    run->schedule->arena_bytes - offset};
  }
  default: {
    Store *store = &executor->growing[buffer];
    return (Region){-1, store_reserve(run, store, 0, 0, ""), store->block ? (int64_t)store->block->bytes : 0};
  }
  }
}
