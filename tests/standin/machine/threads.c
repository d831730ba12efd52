// The scheduler. To bring races out, a warp runs as far ahead as it can, and every other cluster runs its threads in
// reverse order.
#include "machine/threads.h"

#include <sanitizer/asan_interface.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct Fiber {
  void *stack_pointer;
  struct Fiber *next_free, *next_made;
  const void *bottom;
  size_t size;
} Fiber;

EXPORT StandinIndex threadIdx, blockIdx, blockDim, gridDim;
Cluster cluster;
Thread *self;

static Thread threads[MAX_CLUSTER * 1024];
static Warp warps[MAX_CLUSTER * 32];
static Fiber host, *running, *free_fibers, *made_fibers;
static int warp_count, sleeps;
static bool reversed, faulted;

// ---- Fibers ----

void swap_stacks(void **save, void *load);
__asm__(".text\n.hidden swap_stacks\n.globl swap_stacks\nswap_stacks:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

static void switch_fiber(Fiber *to) {
  Fiber *from = running;
  running = to;
#ifdef __SANITIZE_ADDRESS__
  void *fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, to->bottom, to->size);
  swap_stacks(&from->stack_pointer, to->stack_pointer);
  __sanitizer_finish_switch_fiber(fake_stack, NULL, NULL);
#else
  swap_stacks(&from->stack_pointer, to->stack_pointer);
#endif
}

static void fiber_main(void);

static Fiber *fiber_take(void) {
  enum { STACK_BYTES = 256 << 10, GUARD_BYTES = 4096 };
  static size_t made;
  Fiber *fiber = free_fibers;
  if (fiber) {
    free_fibers = fiber->next_free;
    ASAN_UNPOISON_MEMORY_REGION(fiber->stack_pointer,
                                (size_t)((u8 *)fiber->bottom + fiber->size - (u8 *)fiber->stack_pointer));
  } else {
    u8 *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, GUARD_BYTES, PROT_NONE)) abort();
    fiber = allocate(sizeof *fiber);
    // Stacks end at staggered places, or they would all fall in the same sets of the host's caches.
    *fiber = (Fiber){.next_made = made_fibers, .bottom = stack, .size = STACK_BYTES - made++ % 199 * 320};
    made_fibers = fiber;
  }
  void (**frame)(void) = (void (**)(void))((u8 *)fiber->bottom + fiber->size) - 8;
  memset((void *)frame, 0, 8 * sizeof *frame);
  frame[6] = fiber_main;
  fiber->stack_pointer = (void *)frame;
  return fiber;
}

// ---- Faults ----

static void report(const char *format, va_list arguments) {
  fprintf(stderr, "stand-in: kernel %s, block (%u, %u, %u), thread %d: ", cluster.grid->name, blockIdx.x, blockIdx.y,
          blockIdx.z, self->index);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
}

void standin_fault(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  report(format, arguments);
  va_end(arguments);
  faulted = true;
  switch_fiber(&host);
}

static bool same_wait(const Thread *a, const Thread *b) {
  return a->block == b->block && a->waiting_for == b->waiting_for && a->detail == b->detail;
}

static void deadlock(void) {
  const int count = cluster.threads_per_block * cluster.grid->cluster;
  for (int first = 0, end = 0; first < count; first = end) {
    const Thread *thread = &threads[first];
    while (end < count && same_wait(thread, &threads[end])) ++end;
    fprintf(stderr, "stand-in: block %u, threads %d to %d: ", thread->block->position.x, thread->index,
            threads[end - 1].index);
    fprintf(stderr, thread->waiting_for, thread->detail);
    for (int i = 0; i < thread->block->own.barrier_count; ++i) {
      const Barrier *barrier = &thread->block->barriers[i];
      if (barrier->waiters.first && same_wait(barrier->waiters.first, thread))
        fprintf(stderr, ", whose phase %u lacks %d of %d arrivals and %d bytes", barrier->phase, barrier->pending,
                barrier->arrivals, barrier->bytes);
    }
    fputc('\n', stderr);
  }
  standin_fault("deadlock");
}

// Sanitizer builds have better handlers than these.
#ifndef __SANITIZE_ADDRESS__
typedef struct Place {
  const char *file;
  u32 line, column;
} Place;

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler's checks call these names.
EXPORT void __ubsan_handle_type_mismatch_v1_abort(const Place *place, const void *pointer) {
  standin_fault("%s:%u: misaligned access at %p", place->file, place->line, pointer);
}

EXPORT void __ubsan_handle_out_of_bounds_abort(const Place *place, i64 index) {
  standin_fault("%s:%u: index %d is outside its array", place->file, place->line, (int)index);
}
// NOLINTEND(bugprone-reserved-identifier)
#endif

static const int signals[] = {SIGSEGV, SIGFPE};
static struct sigaction usual_actions[2];
static pid_t machine_thread;

static void on_signal(int number, siginfo_t *info, void *context) {
  (void)context;
  if (gettid() != machine_thread || running == &host)
    sigaction(number, &usual_actions[number == SIGFPE], NULL);
  else if (number == SIGFPE)
    standin_fault("integer division by zero");
  else
    standin_fault("illegal address %p", info->si_addr);
}

// ---- Scheduling ----

static Thread *first_lane(const Warp *warp) {
  return warp->lanes + (reversed ? 31 - __builtin_clz(warp->runnable) : __builtin_ctz(warp->runnable));
}

static Thread *runnable_after(const Warp *warp) {
  for (int i = 0, at = (int)(warp - warps); i < warp_count; ++i) {
    at = reversed ? (at ? at : warp_count) - 1 : at + 1 < warp_count ? at + 1 : 0;
    if (warps[at].runnable) return first_lane(&warps[at]);
  }
  return NULL;
}

static Thread *next_thread(void) {
  if (self->warp->runnable) return first_lane(self->warp);
  Thread *next;
  while (!(next = runnable_after(self->warp)))
    if (!copies_land()) deadlock();
  return next;
}

static void become(Thread *thread) {
  self = thread;
  threadIdx = thread->position;
  if (thread->block == cluster.resident) return;
  blockIdx = thread->block->position;
  shared_make_resident(thread->block);
}

void yield_to(Thread *other) {
  if (other == self) return;
  if (!other->fiber) other->fiber = fiber_take();
  become(other);
  switch_fiber(other->fiber);
}

static void block_self(const char *format, u32 detail) {
  self->waiting_for = format;
  self->detail = detail;
  self->warp->runnable &= ~(1u << self->lane);
  yield_to(next_thread());
}

void wait_on(Waiters *waiters, const char *format, u32 detail) {
  self->next_waiter = waiters->first;
  waiters->first = self;
  block_self(format, detail);
}

void wake_all(Waiters *waiters) {
  for (Thread *thread = waiters->first; thread; thread = thread->next_waiter)
    thread->warp->runnable |= 1u << thread->lane;
  waiters->first = NULL;
}

void standin_sleep(void) {
  if (++sleeps > 1 << 22) standin_fault("it spins for ever; only the blocks of one cluster run together here");
  const u32 later = self->warp->runnable & (reversed ? (1u << self->lane) - 1 : ~1u << self->lane);
  yield_to(later ? first_lane(&(Warp){self->warp->lanes, .runnable = later}) : runnable_after(self->warp));
}

void standin_await_predecessors(void) { cluster.awaited = true; }

static bool complete_collective(const Thread *member) {
  Warp *warp = member->warp;
  const u32 lanes = member->mask & warp->alive;
  if (lanes & ~warp->gathered) return false;
  void *records[32];
  for (int lane = 0; lane < 32; ++lane) {
    const Thread *other = lanes >> lane & 1 ? &warp->lanes[lane] : NULL;
    if (other && (other->mask != member->mask || other->collective != member->collective)) return false;
    records[lane] = other ? other->record : NULL;
  }
  if (member->collective) member->collective(records);
  warp->gathered &= ~lanes;
  warp->runnable |= lanes;
  return true;
}

void warp_gather(u32 mask, Collective collective, void *record) {
  if (!(mask >> self->lane & 1)) standin_fault("its lane is not in the mask %#x", mask);
  self->mask = mask;
  self->collective = collective;
  self->record = record;
  self->warp->gathered |= 1u << self->lane;
  if (!complete_collective(self)) block_self("waiting for lanes %#x of the warp", mask);
}

void warp_gather_all(const char *instruction, Collective collective, void *record) {
  if (self->warp->alive != ~0u) standin_fault("%s needs a whole warp", instruction);
  warp_gather(~0u, collective, record);
}

static void end_thread(void) {
  Warp *warp = self->warp;
  warp->alive &= ~(1u << self->lane);
  warp->runnable &= warp->alive;
  self->waiting_for = "ended";
  self->detail = 0;
  --cluster.alive;
  --self->block->own.alive;
  for (int lane = 0; warp->gathered && lane < 32; ++lane)
    if (warp->gathered >> lane & 1) complete_collective(&warp->lanes[lane]);
  rendezvous_thread_ended();
  if (self->block->own.alive) return;
  copies_end_block(self->block);
  products_end_block(self->block);
  shared_end_block(self->block);
}

// A thread that never waits hands its stack straight to the next.
static void fiber_main(void) {
#ifdef __SANITIZE_ADDRESS__
  const void *bottom;
  size_t size;
  __sanitizer_finish_switch_fiber(NULL, &bottom, &size);
  if (!host.size) host.bottom = bottom, host.size = size;
#endif
  Fiber *next = NULL;
  while (!next) {
    self->fiber = running;
    memset(&self->own, 0, sizeof self->own);
    cluster.grid->entry(cluster.grid->arguments);
    end_thread();
    if (cluster.alive) become(next_thread());
    next = cluster.alive ? self->fiber : &host;
  }
  running->next_free = free_fibers;
  free_fibers = running;
  switch_fiber(next);
}

// ---- Launches ----

static void arrange_threads(const Grid *grid) {
  const StandinIndex size = grid->threads;
  const int count = (int)(size.x * size.y * size.z);
  cluster.threads_per_block = count;
  warp_count = 0;
  for (int rank = 0; rank < grid->cluster; ++rank) {
    Block *block = &cluster.blocks[rank];
    block->rank = rank;
    block->threads = &threads[(size_t)rank * (size_t)count];
    for (u32 i = 0; i < (u32)count; ++i) {
      if (i % 32 == 0) warps[warp_count++].lanes = &block->threads[i];
      block->threads[i] = (Thread){.block = block,
                                   .warp = &warps[warp_count - 1],
                                   .index = (int)i,
                                   .lane = (int)(i % 32),
                                   .position = {i % size.x, i / size.x % size.y, i / size.x / size.y}};
    }
  }
}

static void run_cluster(StandinIndex first) {
  const int count = cluster.threads_per_block;
  cluster.alive = count * cluster.grid->cluster;
  cluster.barrier = (Rendezvous){0};
  cluster.resident = NULL;
  for (int i = 0; i < cluster.alive; ++i) threads[i].fiber = NULL;
  for (Warp *warp = warps; warp < warps + warp_count; ++warp) {
    const int left = count - warp->lanes->index;
    warp->alive = warp->runnable = left < 32 ? (1u << left) - 1 : ~0u;
    warp->gathered = 0;
  }
  for (Block *block = cluster.blocks; block < cluster.blocks + cluster.grid->cluster; ++block) {
    block->position = (StandinIndex){first.x + (u32)block->rank, first.y, first.z};
    memset(&block->own, 0, sizeof block->own);
    block->own.alive = count;
    shared_start_block(block);
  }
  sleeps = 0;
  become(first_lane(&warps[reversed ? warp_count - 1 : 0]));
  switch_fiber(fiber_take());
  reversed = !reversed;
  copies_reset();
  products_reset();
}

bool machine_run(const Grid *grid) {
  cluster.grid = grid;
  cluster.awaited = faulted = reversed = false;
  blockDim = grid->threads;
  gridDim = grid->blocks;
  host.size = 0;
  running = &host;
  machine_thread = gettid();
  arrange_threads(grid);
  shared_prepare();
  const struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_NODEFER};
  for (int i = 0; !SANITIZED && i < 2; ++i) sigaction(signals[i], &action, &usual_actions[i]);
  for (u32 z = 0; z < gridDim.z; ++z)
    for (u32 y = 0; y < gridDim.y; ++y)
      for (u32 x = 0; x < gridDim.x && !faulted; x += (u32)grid->cluster) run_cluster((StandinIndex){x, y, z});
  for (int i = 0; !SANITIZED && i < 2; ++i) sigaction(signals[i], &usual_actions[i], NULL);
  shared_release();

  if (faulted) {
    free_fibers = made_fibers;
    for (Fiber *fiber = made_fibers; fiber; fiber = fiber->next_made) fiber->next_free = fiber->next_made;
  } else if (grid->overlaps && !cluster.awaited) {
    fprintf(stderr, "stand-in: kernel %s may start early, but never awaits its predecessors\n", grid->name);
    return false;
  }
  return !faulted;
}
