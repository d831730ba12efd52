// Keeps a kernel that has fewer blocks than the card has multiprocessors from getting two of them on one. It starts
// while its predecessor runs, and the card puts its blocks wherever there is most room: two on a multiprocessor that
// the predecessor left idle, where both then take up to twice as long.
//
// Such kernels take turns. One asks for just over half of the shared memory, so that no two of its blocks can share. It
// also gets idle blocks, which hold the remaining multiprocessors for a moment. The next then finds room for exactly
// one block on each, and still starts early.
#include "cuda/backend.h"

// A briefer kernel loses little by sharing, and may end before its idle blocks. One with fewer blocks is rarely
// crowded.
static const double SHORTEST_MICROSECONDS = 2, LEAST_SHARE_OF_CARD = 0.3;
// Larger clusters cannot cover every multiprocessor.
enum { LARGEST_COVERING_CLUSTER = 2, SHARED_GRANULE = 128 };

// The most that each of two blocks can ask for.
static int half_of_shared(const Target *target) {
  return target->processor_shared_bytes / 2 - target->reserved_shared_bytes;
}

static bool could_be_crowded(const Backend *backend, const Step *step) {
  const NeighbourSlots *slots = table_get_pointer(&backend->neighbour_slots, step);
  const Launch *launch = &step->launch;
  if (!slots || !slots->takes_idle_blocks || !size_is_constant(launch->grid[0])) return false;
  const Target *target = &backend->target;
  const int64_t blocks = launch->grid[0].constant;
  const int room = target->processors - (launch->cluster > LARGEST_COVERING_CLUSTER ? target->processors / 11 : 0);
  return launch->overlaps && launch->shared_bytes <= half_of_shared(target) && blocks <= room &&
         (double)blocks >= LEAST_SHARE_OF_CARD * target->processors &&
         step->label->microseconds >= SHORTEST_MICROSECONDS;
}

void spread_blocks(Backend *backend) {
  const Target *target = &backend->target;
  Launch *leader = NULL; // the step before, if its blocks cannot share
  vec_each (item, &backend->plan->main.steps) {
    Launch *launch = &(*item)->launch;
    if (!could_be_crowded(backend, *item)) {
      leader = NULL;
    } else if (leader && launch->shared_bytes <= half_of_shared(target) - SHARED_GRANULE) {
      leader->grid[0] = size_of(target->processors - target->processors % max_i64(leader->cluster, 1));
      leader = NULL;
    } else {
      launch->shared_bytes = half_of_shared(target) + SHARED_GRANULE;
      leader = launch->cluster <= LARGEST_COVERING_CLUSTER ? launch : NULL;
    }
  }
}
