// Fills in the arguments that kernel_neighbours adds.
#include "cuda/backend.h"

// All but the largest are fetched by one block each. A bias that comes from memory delays its kernel by a microsecond.
enum { SMALL_BYTES = 32 << 10 };
// A kernel that does less than this loses more by fetching those than the next one gains.
static const int64_t BRIEF_OPERATIONS = 2000000000;

typedef struct Successor {
  int weights[UPCOMING_WEIGHTS], count; // buffers, largest first
  bool backwards, large;
} Successor;

static int64_t bytes_of(const Plan *plan, int buffer) { return plan->buffers.items[buffer].bytes.constant; }

static void add_weights(const Plan *plan, Successor *next, int buffer) {
  int place = 0;
  for (int i = 0; i < next->count; ++i) {
    if (next->weights[i] == buffer) return;
    place += bytes_of(plan, next->weights[i]) >= bytes_of(plan, buffer);
  }
  if (place == UPCOMING_WEIGHTS) return;
  next->count += next->count < UPCOMING_WEIGHTS;
  memmove(next->weights + place + 1, next->weights + place, (size_t)(next->count - 1 - place) * sizeof buffer);
  next->weights[place] = buffer;
}

static bool is_large(const Backend *backend, const Launch *launch) {
  return target_blocks_that_fit(&backend->target, launch->shared_bytes) == 1;
}

static void add_launch(const Plan *plan, Successor *next, const Launch *launch, int64_t most_bytes) {
  vec_each (argument, &launch->arguments) {
    const int buffer = argument->address.buffer;
    if (argument->kind == ARGUMENT_ADDRESS && plan->buffers.items[buffer].kind == BUFFER_WEIGHT &&
        bytes_of(plan, buffer) <= most_bytes)
      add_weights(plan, next, buffer);
  }
}

// Goes from the last step to the first, and returns what the step before the block should know.
static Successor link_block(Backend *backend, Block *block, Successor next) {
  const Plan *plan = backend->plan;
  for (int i = block->steps.count - 1; i >= 0; --i) {
    Step *step = block->steps.items[i];
    if (step->kind == STEP_IF || step->kind == STEP_WHILE) {
      link_block(backend, &step->bodies[1], next);
      next = link_block(backend, &step->bodies[0], next);
    }
    const NeighbourSlots *slots = table_get_pointer(&backend->neighbour_slots, step);
    if (!slots) {
      if (step->kind != STEP_LAUNCH) continue;
      next.backwards = false; // as other kernels go
      next.large = is_large(backend, &step->launch);
      add_launch(plan, &next, &step->launch, SMALL_BYTES);
      continue;
    }
    Successor own = {.backwards = !next.backwards, .large = is_large(backend, &step->launch)};
    add_launch(plan, &own, &step->launch, INT64_MAX);
    Argument *arguments = &step->launch.arguments.items[slots->first_argument];
    arguments[0].value = size_of(own.backwards);
    arguments[1 + 2 * UPCOMING_WEIGHTS].value = size_of(next.large);
    const bool brief = !step->label || backend_typical(backend, step->label->operations) < BRIEF_OPERATIONS;
    for (int n = 0; n < (brief ? min_i64(next.count, 1) : next.count); ++n) {
      arguments[1 + 2 * n].address = (Address){.buffer = next.weights[n]};
      arguments[2 + 2 * n].value =
          size_of(min_i64(bytes_of(plan, next.weights[n]), n ? SMALL_BYTES : most_prefetched_bytes(backend)) / 16 * 16);
    }
    next = own;
  }
  return next;
}

void link_neighbours(Backend *backend) { link_block(backend, &backend->plan->main, (Successor){0}); }
