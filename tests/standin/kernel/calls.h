// What a kernel compiled for the host calls in the stand-in driver. Both C and C++ compile this text.
#pragma once

#include "scalar_math.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct StandinIndex {
  u32 x, y, z;
} StandinIndex;

// KERNEL puts one in the section ".standin".
typedef struct StandinKernel {
  int threads, blocks_per_processor, argument_bytes;
} StandinKernel;

// Ends the launch with an error. It does not return.
void standin_fault(const char *format, ...) __attribute__((format(printf, 1, 2)));
void standin_sleep(void);
void standin_await_predecessors(void);

u8 *standin_dynamic_shared(void);
u32 standin_shared_address(const void *pointer);

// Returns how many threads gave a predicate other than 0.
int standin_block_sync(int predicate);
void standin_named_barrier(int id, int threads, int wait);
u64 standin_shuffle(u32 mask, u64 value, int source_lane);
u32 standin_ballot(u32 mask, int predicate);

// ---- Hopper ----

void standin_barrier_init(u32 barrier, u32 arrivals);
void standin_barrier_wait(u32 barrier, u32 parity);
void standin_barrier_arrive(u32 barrier, u32 expected_bytes, int remote);

u32 standin_cluster_rank(void);
u32 standin_cluster_address(u32 address, u32 rank);
void standin_cluster_arrive(void);
void standin_cluster_wait(void);

typedef struct StandinBox {
  int rank, im2col, at[5], tap[3];
} StandinBox;

void standin_store_remote(u32 to, const u32 *words, u32 barrier);
// `blocks` is the multicast mask, or -1 for none.
void standin_bulk_load(u32 to, const void *from, u32 bytes, u32 barrier, int blocks);
void standin_tma_load(u32 to, const void *map, u32 barrier, int blocks, const StandinBox *box);

void standin_set_registers(int registers, int raise);

typedef enum StandinType {
  STANDIN_f16,
  STANDIN_bf16,
  STANDIN_tf32,
  STANDIN_i8,
  STANDIN_u8,
  STANDIN_e4m3fn,
  STANDIN_e5m2
} StandinType;

typedef struct StandinProduct {
  StandinType a_type, b_type;
  int columns, transposed_b;
} StandinProduct;

void standin_wgmma_fence(void);
// A is the descriptor `a` if `a_registers` is NULL.
void standin_wgmma(const StandinProduct *product, void *d, u64 a, const u32 *a_registers, u64 b, int accumulate);
void standin_wgmma_commit(void);
void standin_wgmma_wait(int pending);

// ---- The portable tier ----

void standin_async_copy(u32 to, const void *from, int bytes);
void standin_async_commit(void);
void standin_async_wait(int pending);
void standin_load_matrices(u32 *words, u32 address, int transpose);
void standin_mma(StandinType type, void *d, const u32 *a, u32 b0, u32 b1);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
