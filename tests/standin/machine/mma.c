// The instructions of the portable tier. A copy poisons its destination at once, and lands when its thread waits.
#include <string.h>

#include "machine/tensor_core.h"
#include "machine/threads.h"

// ---- Copies ----

enum { MAX_COPIES = 256 };

struct SmallCopy {
  u32 address;
  int group;
  u8 data[16];
};

static struct SmallCopy *copy_slot(int number) {
  static struct SmallCopy *rings[MAX_CLUSTER][1024];
  struct SmallCopy **ring = &rings[self->block->rank][self->index];
  if (!*ring) *ring = allocate(MAX_COPIES * sizeof **ring);
  return *ring + number % MAX_COPIES;
}

void standin_async_copy(u32 to, const void *from, int bytes) {
  if ((to | (u64)from) % 16 || (u32)bytes > 16) standin_fault("cp.async of %d bytes from %p to %#x", bytes, from, to);
  if (self->own.copies - self->own.landed == MAX_COPIES) standin_fault("too many copies in flight for the stand-in");
  struct SmallCopy *copy = copy_slot(self->own.copies++);
  *copy = (struct SmallCopy){.address = to, .group = self->own.copy_groups};
  if (bytes) memcpy(copy->data, from, (size_t)bytes);
  memset(shared_bytes(self->block, to, 16), POISON, 16);
}

void standin_async_commit(void) { ++self->own.copy_groups; }

void standin_async_wait(int pending) {
  for (; self->own.landed < self->own.copies; ++self->own.landed) {
    const struct SmallCopy *copy = copy_slot(self->own.landed);
    if (copy->group >= self->own.copy_groups - pending) return;
    memcpy(shared_bytes(self->block, copy->address, 16), copy->data, 16);
  }
}

// ---- Matrices ----

typedef struct MatrixLoad {
  u32 *words, address;
  int transpose;
} MatrixLoad;

static void load_matrices(void *const records[32]) {
  u16 halves[4][8][8];
  for (int lane = 0; lane < 32; ++lane) {
    const u32 address = ((const MatrixLoad *)records[lane])->address;
    if (address % 16) standin_fault("ldmatrix: lane %d's row at %#x is not aligned to 16 bytes", lane, address);
    memcpy(halves[lane / 8][lane % 8], shared_bytes(self->block, address, 16), 16);
  }
  for (int lane = 0; lane < 32; ++lane) {
    const MatrixLoad *load = records[lane];
    for (int i = 0, row = lane / 4, column = lane % 4 * 2; i < 4; ++i)
      load->words[i] = load->transpose ? halves[i][column][row] | (u32)halves[i][column + 1][row] << 16
                                       : halves[i][row][column] | (u32)halves[i][row][column + 1] << 16;
  }
}

void standin_load_matrices(u32 *words, u32 address, int transpose) {
  warp_gather_all("ldmatrix", load_matrices, &(MatrixLoad){words, address, transpose});
}

typedef struct Fragments {
  StandinType type;
  void *d;
  const u32 *a;
  u32 b[2];
} Fragments;

static void multiply(void *const records[32]) {
  const StandinType type = ((const Fragments *)records[0])->type;
  const int depth = 32 / type_bytes(type);
  u32 words[24][8]; // the rows of A, and then the columns of B
  for (int lane = 0; lane < 32; ++lane) {
    const Fragments *own = records[lane];
    for (int i = 0; i < 4; ++i) words[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = own->a[i];
    for (int i = 0; i < 2; ++i) words[16 + lane / 4][lane % 4 + i * 4] = own->b[i];
  }
  f32 values[24 * MAX_DEPTH], sums[16][8];
  decode_elements(type, words, 16 * depth, values);
  decode_elements(type == STANDIN_u8 ? STANDIN_i8 : type, words + 16, 8 * depth, values + 16 * depth);
  multiply_tile(values, values + 16 * depth, depth, sums);
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i) {
      void *d = ((const Fragments *)records[lane])->d;
      const f32 sum = sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
      if (type_is_integer(type))
        ((u32 *)d)[i] += (u32)(i32)sum;
      else
        ((f32 *)d)[i] = (type_bytes(type) == 1 ? kept_of_fp8_sum(((f32 *)d)[i]) : ((f32 *)d)[i]) + sum;
    }
}

void standin_mma(StandinType type, void *d, const u32 *a, u32 b0, u32 b1) {
  warp_gather_all("mma", multiply, &(Fragments){type, d, a, {b0, b1}});
}
