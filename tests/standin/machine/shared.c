// Shared memory. The static part is the module's own .bss, so the blocks of a cluster take turns in it.
#include <stdlib.h>
#include <string.h>

#include "machine/threads.h"

enum { FENCE_BYTES = SANITIZED ? 0 : 1024, FENCE = 0xFD, OFFSET_MASK = 0xFFFFFF };

static u32 dynamic_start(void) { return SHARED_START + (cluster.grid->static_bytes + 1023) / 1024 * 1024; }

// AddressSanitizer's red zones lie between the variables, so the C library may not do this.
__attribute__((no_sanitize("address"))) static void copy_static(u8 *to, const u8 *from) {
  size_t bytes = cluster.grid->static_bytes;
  __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
}

void shared_prepare(void) {
  const Grid *grid = cluster.grid;
  for (Block *block = cluster.blocks; block < cluster.blocks + grid->cluster; ++block) {
    if (posix_memalign((void **)&block->dynamic_shared, 1024, grid->dynamic_bytes + FENCE_BYTES)) abort();
    memset(block->dynamic_shared + grid->dynamic_bytes, FENCE, FENCE_BYTES);
    block->parked_static = allocate(grid->static_bytes);
  }
}

void shared_release(void) {
  for (Block *block = cluster.blocks; block < cluster.blocks + cluster.grid->cluster; ++block) {
    free(block->dynamic_shared);
    free(block->parked_static);
  }
}

void shared_start_block(Block *block) {
  memset(block->dynamic_shared, POISON, cluster.grid->dynamic_bytes);
  memset(block->parked_static, POISON, cluster.grid->static_bytes);
}

void shared_end_block(const Block *block) {
  const u8 *fence = block->dynamic_shared + cluster.grid->dynamic_bytes;
  if (!SANITIZED && (*fence != FENCE || memcmp(fence, fence + 1, (size_t)FENCE_BYTES - !SANITIZED) != 0))
    standin_fault("the block wrote past its %u bytes of dynamic shared memory", cluster.grid->dynamic_bytes);
}

void shared_make_resident(Block *block) {
  if (cluster.resident) copy_static(cluster.resident->parked_static, cluster.grid->static_shared);
  copy_static(cluster.grid->static_shared, block->parked_static);
  cluster.resident = block;
}

Block *block_of(u32 cluster_address) {
  const u32 rank = cluster_address >> 24;
  if (rank >= (u32)cluster.grid->cluster) standin_fault("the cluster has no block of rank %u", rank);
  if (!cluster.blocks[rank].own.alive) standin_fault("it uses the shared memory of rank %u, which has ended", rank);
  return &cluster.blocks[rank];
}

u8 *shared_bytes(const Block *block, u32 address, u32 bytes) {
  const Grid *grid = cluster.grid;
  const u64 offset = address & OFFSET_MASK, dynamic = dynamic_start();
  if (offset >= dynamic && offset + bytes <= dynamic + grid->dynamic_bytes)
    return block->dynamic_shared + (offset - dynamic);
  if (offset < SHARED_START || offset + bytes > SHARED_START + grid->static_bytes)
    standin_fault("%u bytes at shared address %#x are out of range: dynamic shared memory is %u bytes from %#llx",
                  bytes, address, grid->dynamic_bytes, dynamic);
  return (block == cluster.resident ? grid->static_shared : block->parked_static) + (offset - SHARED_START);
}

u8 *standin_dynamic_shared(void) { return self->block->dynamic_shared; }

u32 standin_shared_address(const void *pointer) {
  const u64 in_dynamic = (u64)pointer - (u64)self->block->dynamic_shared;
  const u64 in_static = (u64)pointer - (u64)cluster.grid->static_shared;
  const u32 window = (u32)self->block->rank << 24;
  if (in_dynamic <= cluster.grid->dynamic_bytes) return window + dynamic_start() + (u32)in_dynamic;
  if (in_static > cluster.grid->static_bytes) standin_fault("%p is not in shared memory", pointer);
  return window + SHARED_START + (u32)in_static;
}

u32 standin_cluster_rank(void) { return (u32)self->block->rank; }

u32 standin_cluster_address(u32 address, u32 rank) {
  if (rank >= (u32)cluster.grid->cluster) standin_fault("the cluster has no block of rank %u", rank);
  return rank << 24 | (address & OFFSET_MASK);
}
