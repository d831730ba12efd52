// The ways in which threads meet: shuffles and votes, the barriers of a block and of a cluster, transaction barriers,
// and the pool of registers.
#include <string.h>

#include "machine/threads.h"

// ---- Warps ----

typedef struct Exchange {
  u64 value, result;
  int source;
} Exchange;

static void shuffle(void *const records[32]) {
  for (int lane = 0; lane < 32; ++lane) {
    Exchange *mine = records[lane];
    const Exchange *source = mine ? records[mine->source] : NULL;
    if (mine) mine->result = source ? source->value : ~0ull;
  }
}

u64 standin_shuffle(u32 mask, u64 value, int source_lane) {
  Exchange exchange = {.value = value, .source = source_lane & 31};
  warp_gather(mask, shuffle, &exchange);
  return exchange.result;
}

static void ballot(void *const records[32]) {
  u32 votes = 0;
  for (int lane = 0; lane < 32; ++lane)
    if (records[lane]) votes |= *(u32 *)records[lane] << lane;
  for (int lane = 0; lane < 32; ++lane)
    if (records[lane]) *(u32 *)records[lane] = votes;
}

u32 standin_ballot(u32 mask, int predicate) {
  u32 vote = predicate != 0;
  warp_gather(mask, ballot, &vote);
  return vote;
}

// ---- Blocks and clusters ----

static void release_if_complete(Rendezvous *meeting, int expected) {
  if (!meeting->arrived || meeting->arrived < expected) return;
  meeting->last_votes = meeting->votes;
  meeting->arrived = meeting->votes = 0;
  ++meeting->phase;
  wake_all(&meeting->waiters);
}

int standin_block_sync(int predicate) {
  Rendezvous *meeting = &self->block->own.named[0];
  meeting->votes += predicate != 0;
  ++meeting->arrived;
  release_if_complete(meeting, self->block->own.alive);
  if (meeting->arrived) wait_on(&meeting->waiters, "in __syncthreads", 0);
  return meeting->last_votes;
}

typedef struct Arrival {
  int id, threads;
  u32 phase;
} Arrival;

// The card counts whole warps, however many of their lanes live.
static void arrive_as_warp(void *const records[32]) {
  int first = 0;
  while (!records[first]) ++first;
  const Arrival asked = *(Arrival *)records[first];
  Rendezvous *meeting = &self->block->own.named[asked.id];
  if (meeting->arrived && meeting->expected != asked.threads)
    standin_fault("barrier %d is used for both %d and %d threads", asked.id, meeting->expected, asked.threads);
  for (int lane = first; lane < 32; ++lane) {
    Arrival *arrival = records[lane];
    if (arrival && arrival->id != asked.id) standin_fault("the lanes of a warp name different barriers");
    if (arrival) arrival->phase = meeting->phase;
  }
  meeting->expected = asked.threads;
  meeting->arrived += 32;
  release_if_complete(meeting, asked.threads);
}

void standin_named_barrier(int id, int threads, int wait) {
  if (id < 1 || id > 15 || threads <= 0 || threads % 32) standin_fault("no barrier %d for %d threads", id, threads);
  Arrival arrival = {id, threads, 0};
  warp_gather(~0u, arrive_as_warp, &arrival);
  Rendezvous *meeting = &self->block->own.named[id];
  if (wait && meeting->phase == arrival.phase) wait_on(&meeting->waiters, "at named barrier %u", (u32)id);
}

void standin_cluster_arrive(void) {
  if (self->own.in_cluster_barrier) standin_fault("it arrives twice at the cluster's barrier without waiting");
  self->own.in_cluster_barrier = true;
  self->own.cluster_phase = cluster.barrier.phase;
  ++cluster.barrier.arrived;
  release_if_complete(&cluster.barrier, cluster.alive);
}

void standin_cluster_wait(void) {
  if (!self->own.in_cluster_barrier) standin_fault("it waits at the cluster's barrier without arriving");
  if (self->own.cluster_phase == cluster.barrier.phase)
    wait_on(&cluster.barrier.waiters, "at the cluster's barrier", 0);
  self->own.in_cluster_barrier = false;
}

void rendezvous_thread_ended(void) {
  if (self->own.in_cluster_barrier && self->own.cluster_phase == cluster.barrier.phase) --cluster.barrier.arrived;
  release_if_complete(&self->block->own.named[0], self->block->own.alive);
  release_if_complete(&cluster.barrier, cluster.alive);
}

// ---- Transaction barriers. Their state is kept aside, and a mark in shared memory shows any overwriting. ----

static const u64 barrier_mark = 0xFFFE7FFDFFFC7FFBull;

static Barrier *find_barrier(Block *block, u32 address) {
  for (Barrier *barrier = block->barriers; barrier < block->barriers + block->own.barrier_count; ++barrier)
    if (barrier->address == (address & 0xFFFFFF)) return barrier;
  return NULL;
}

Barrier *barrier_at(Block *block, u32 address) {
  Barrier *barrier = find_barrier(block, address);
  if (!barrier) standin_fault("rank %d has not initialised a barrier at %#x", block->rank, address);
  if (memcmp(shared_bytes(block, address, 8), &barrier_mark, 8) != 0)
    standin_fault("the barrier at %#x has been overwritten", address);
  return barrier;
}

void standin_barrier_init(u32 address, u32 arrivals) {
  Block *block = self->block;
  if (address % 8 || !arrivals || arrivals >> 20) standin_fault("no barrier at %#x for %u arrivals", address, arrivals);
  memcpy(shared_bytes(block, address, 8), &barrier_mark, 8);
  Barrier *barrier = find_barrier(block, address);
  if (barrier && barrier->waiters.first) standin_fault("the barrier at %#x is initialised while in use", address);
  if (!barrier && block->own.barrier_count == MAX_BARRIERS) standin_fault("too many barriers for the stand-in");
  if (!barrier) barrier = &block->barriers[block->own.barrier_count++];
  *barrier = (Barrier){.address = address & 0xFFFFFF, .arrivals = (int)arrivals, .pending = (int)arrivals};
}

void barrier_count_bytes(Barrier *barrier, int bytes) {
  barrier->bytes += bytes;
  if (barrier->bytes >= 1 << 20 || barrier->bytes <= -(1 << 20))
    standin_fault("the byte count of the barrier at %#x overflows", barrier->address);
  if (barrier->pending || barrier->bytes) return;
  barrier->pending = barrier->arrivals;
  ++barrier->phase;
  wake_all(&barrier->waiters);
}

void standin_barrier_arrive(u32 address, u32 expected_bytes, int remote) {
  Barrier *barrier = barrier_at(remote ? block_of(address) : self->block, address);
  if (!barrier->pending) standin_fault("the barrier at %#x gets more than its %d arrivals", address, barrier->arrivals);
  Thread *waiter = barrier->waiters.first;
  --barrier->pending;
  barrier_count_bytes(barrier, (int)expected_bytes);
  // A buffer that was released too early is then refilled at the worst time.
  if (waiter && !barrier->waiters.first) yield_to(waiter);
}

void standin_barrier_wait(u32 address, u32 parity) {
  if (parity > 1) standin_fault("a parity of %u", parity);
  Barrier *barrier = barrier_at(self->block, address);
  while (barrier->phase % 2 == parity) wait_on(&barrier->waiters, "waiting on the barrier at %#x", barrier->address);
}

// ---- Registers ----

void standin_set_registers(int registers, int raise) {
  const int held = self->own.registers ? self->own.registers : (cluster.grid->registers + 7) / 8 * 8;
  if (registers < 24 || registers > 256 || registers % 8 || (raise ? registers < held : registers > held))
    standin_fault("it cannot %s its %d registers to %d", raise ? "raise" : "lower", held, registers);
  warp_gather_all("setmaxnreg", NULL, NULL);
  Block *block = self->block;
  while (block->own.free_registers < registers - held)
    wait_on(&block->own.register_waiters, "waiting to have %u registers", (u32)registers);
  block->own.free_registers -= registers - held;
  self->own.registers = registers;
  if (!raise) wake_all(&block->own.register_waiters);
}
