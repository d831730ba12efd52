// The threads of the cluster that is running. Each is a fiber, and runs until it has to wait.
#pragma once

#include "machine/machine.h"

typedef struct Thread Thread;
typedef struct Block Block;

typedef struct Waiters {
  Thread *first;
} Waiters;

// Given each lane's record, or NULL for a lane that takes no part.
typedef void (*Collective)(void *const records[32]);

typedef struct Warp {
  Thread *lanes;
  u32 alive, runnable, gathered;
} Warp;

struct Thread {
  struct Fiber *fiber; // NULL until it starts
  Block *block;
  Warp *warp;
  int index, lane;
  StandinIndex position;
  Thread *next_waiter;
  const char *waiting_for; // a format for `detail`
  u32 detail;
  u32 mask; // of the collective that it is in
  Collective collective;
  void *record;
  struct {
    int registers, product_groups, products, copy_groups, copies, landed;
    u32 cluster_phase;
    bool in_cluster_barrier, fenced;
  } own; // zeroed when it starts
};

typedef struct Rendezvous {
  int arrived, expected, votes, last_votes;
  u32 phase;
  Waiters waiters;
} Rendezvous;

typedef struct Barrier {
  u32 address, phase;
  int arrivals, pending, bytes;
  Waiters waiters;
} Barrier;

enum { MAX_CLUSTER = 16, MAX_BARRIERS = 256, SHARED_START = 1024 };

struct Block {
  StandinIndex position;
  int rank;
  u8 *dynamic_shared, *parked_static; // the latter holds its static shared memory while another block runs
  Thread *threads;
  struct {
    int alive, barrier_count, free_registers;
    Rendezvous named[16];
    Waiters register_waiters;
  } own; // zeroed when it starts
  Barrier barriers[MAX_BARRIERS];
};

typedef struct Cluster {
  const Grid *grid;
  Block blocks[MAX_CLUSTER];
  int threads_per_block, alive;
  Block *resident; // the one whose static shared memory is in place
  Rendezvous barrier;
  bool awaited;
} Cluster;

extern Cluster cluster;
extern Thread *self;

// ---- Scheduling (threads.c) ----

void wait_on(Waiters *waiters, const char *format, u32 detail);
void wake_all(Waiters *waiters);
// Runs `other` now. This thread stays runnable.
void yield_to(Thread *other);

// Waits for the living lanes of `mask`, one of which then calls `collective` for all.
void warp_gather(u32 mask, Collective collective, void *record);
// The same for an instruction that all 32 lanes must execute.
void warp_gather_all(const char *instruction, Collective collective, void *record);

// ---- Shared memory (shared.c). An address holds its block's rank from bit 24 up, as on the card. ----

void shared_prepare(void);
void shared_release(void);
void shared_start_block(Block *block);
void shared_end_block(const Block *block);
void shared_make_resident(Block *block);
// These fault unless the block is running and holds the bytes.
Block *block_of(u32 cluster_address);
u8 *shared_bytes(const Block *block, u32 address, u32 bytes);

static inline u32 swizzled(u32 address, u32 width) { return width ? address ^ (address >> 3 & (width - 16)) : address; }

// ---- The other parts ----

void rendezvous_thread_ended(void);
Barrier *barrier_at(Block *block, u32 address);
void barrier_count_bytes(Barrier *barrier, int bytes);

// Completes the oldest loads that a thread waits for. Returns false if there are none.
bool copies_land(void);
void copies_end_block(const Block *block);
void copies_reset(void);
void products_end_block(const Block *block);
void products_reset(void);
