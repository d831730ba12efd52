// Fills in the arguments that kernel_neighbours adds.
#include "cuda/backend.h"

// Fetching more than this share of L2 ahead would push out what is still in use.
enum { L2_SHARE = 6 };

typedef struct Successor {
  int weights; // a buffer, or -1
  bool backwards;
} Successor;

static int largest_weights(const Plan *plan, const Launch *launch) {
  int largest = -1;
  vec_each (argument, &launch->arguments) {
    if (argument->kind != ARGUMENT_ADDRESS) continue;
    const Buffer *buffer = &plan->buffers.items[argument->address.buffer];
    if (buffer->kind == BUFFER_WEIGHT &&
        (largest < 0 || buffer->bytes.constant > plan->buffers.items[largest].bytes.constant))
      largest = argument->address.buffer;
  }
  return largest;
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
      // Other kernels go forwards.
      if (step->kind == STEP_LAUNCH) next.backwards = false;
      continue;
    }
    const Successor own = {largest_weights(plan, &step->launch), !next.backwards};
    Argument *arguments = &step->launch.arguments.items[slots->first_argument];
    if (next.weights >= 0) {
      arguments[0].address = (Address){.buffer = next.weights};
      arguments[1].value = size_of(
          min_i64(plan->buffers.items[next.weights].bytes.constant, backend->target.l2_bytes / L2_SHARE) / 16 * 16);
    }
    arguments[2].value = size_of(own.backwards);
    next = own;
  }
  return next;
}

void link_neighbours(Backend *backend) { link_block(backend, &backend->plan->main, (Successor){-1, false}); }
