// Warpgroup products. Each reads shared memory and updates its accumulators only when a thread waits for it.
#include <stdlib.h>
#include <string.h>

#include "machine/tensor_core.h"
#include "machine/threads.h"

enum { MAX_IN_FLIGHT = 256 };

typedef struct Product {
  const StandinProduct *form;
  u64 a, b;
  bool from_registers;
  int accumulate, group, issued; // `issued` counts threads
  void *d[128];
  u32 registers[128][4];
} Product;

typedef struct Warpgroup {
  int begun, done; // counts of products
  Waiters waiters;
  Product *ring[MAX_IN_FLIGHT];
} Warpgroup;

static Warpgroup warpgroups[MAX_CLUSTER][8];

static Warpgroup *own_warpgroup(void) { return &warpgroups[self->block->rank][self->index / 128]; }

typedef struct Descriptor {
  u32 start, leading, stride, swizzle_bytes;
} Descriptor;

static Descriptor unpack(u64 bits) {
  static const u32 widths[] = {0, 128, 64, 32};
  if (bits & ~0xC0003FFF3FFF3FFFull) standin_fault("the descriptor %#llx has a base offset or reserved bits set", bits);
  return (Descriptor){(bits & 0x3FFF) << 4, (bits >> 16 & 0x3FFF) << 4, (bits >> 32 & 0x3FFF) << 4, widths[bits >> 62]};
}

static const u8 *chunk(Descriptor matrix, u32 offset) {
  return shared_bytes(self->block, swizzled(matrix.start + offset, matrix.swizzle_bytes), 16);
}

// One row of a matrix that has K innermost. Rows come in eights, `stride` apart. Unswizzled, each eight is two pieces
// of 8 x 16 bytes, `leading` apart.
static void read_row(Descriptor matrix, StandinType type, u32 row, f32 *values) {
  const u32 width = matrix.swizzle_bytes, offset = row / 8 * matrix.stride + row % 8 * (width ? width : 16);
  u32 words[8];
  memcpy(words, chunk(matrix, offset), 16);
  memcpy(words + 4, chunk(matrix, offset + (width ? 16 : matrix.leading)), 16);
  decode_elements(type, words, 32 / type_bytes(type), values);
}

// Where eight columns lie in a 16-bit matrix that has N innermost. The two offsets swap roles under a swizzle.
static u32 transposed_offset(Descriptor matrix, u32 k, u32 column) {
  const u32 width = matrix.swizzle_bytes, byte = 2 * column;
  if (!width) return column / 8 * matrix.stride + k % 8 * 16 + k / 8 * matrix.leading;
  return byte % width + byte / width * matrix.leading + k % 8 * width + k / 8 * matrix.stride;
}

static void read_b(const StandinProduct *form, Descriptor matrix, Planes *b) {
  const int depth = 32 / type_bytes(form->b_type);
  f32 values[MAX_DEPTH];
  for (int column = 0; !form->transposed_b && column < form->columns; ++column) {
    read_row(matrix, form->b_type, (u32)column, values);
    for (int k = 0; k < depth; ++k) planes_set(b, k, column, values[k]);
  }
  for (int column = 0; form->transposed_b && column < form->columns; column += 8)
    for (int k = 0; k < depth; ++k) {
      decode_elements(form->b_type, chunk(matrix, transposed_offset(matrix, (u32)k, (u32)column)), 8, values);
      for (int i = 0; i < 8; ++i) planes_set(b, k, column + i, values[i]);
    }
}

// Four neighbouring lanes hold a row between them: its first half in one register, and its second two further on.
static void gather_row(const Product *product, int first_thread, int lower, f32 *values) {
  u32 words[8];
  for (int i = 0; i < 8; ++i) words[i] = product->registers[first_thread + i % 4][i / 4 * 2 + lower];
  decode_elements(product->form->a_type, words, 32 / type_bytes(product->form->a_type), values);
}

static void execute(const Product *product) {
  static Planes b;
  const StandinProduct *form = product->form;
  read_b(form, unpack(product->b), &b);
  for (int first = 0; first < 128; first += 4) {
    f32 rows[2][MAX_DEPTH];
    for (int lower = 0; lower < 2; ++lower) {
      const u32 row = (u32)(first / 32 * 16 + first % 32 / 4 + 8 * lower);
      if (product->from_registers)
        gather_row(product, first, lower, rows[lower]);
      else
        read_row(unpack(product->a), form->a_type, row, rows[lower]);
    }
    for (int thread = first; thread < first + 4; ++thread)
      multiply_lane(form, rows[0], rows[1], &b, thread, product->d[thread], product->accumulate);
  }
}

static void check_form(const StandinProduct *form) {
  const int n = form->columns;
  if (n < 8 || n > MAX_COLUMNS || n % (type_is_integer(form->a_type) && n > 24 ? 16 : 8))
    standin_fault("wgmma has no shape with N = %d for this type", n);
  if (form->transposed_b && type_bytes(form->b_type) != 2) standin_fault("only 16-bit operands can be transposed");
}

void standin_wgmma_fence(void) { self->own.fenced = true; }

void standin_wgmma(const StandinProduct *form, void *d, u64 a, const u32 *a_registers, u64 b, int accumulate) {
  Warpgroup *group = own_warpgroup();
  if (!self->own.fenced) standin_fault("wgmma before any wgmma_fence");
  const int number = self->own.products++;
  if (number - group->done >= MAX_IN_FLIGHT) standin_fault("too many products in flight for the stand-in");
  Product **slot = &group->ring[number % MAX_IN_FLIGHT];
  if (!*slot) *slot = allocate(sizeof **slot);
  Product *product = *slot;
  if (number == group->begun) {
    check_form(form);
    ++group->begun;
    product->form = form, product->a = a, product->b = b, product->from_registers = a_registers;
    product->accumulate = accumulate != 0, product->group = self->own.product_groups, product->issued = 0;
  } else if (product->form != form || product->a != a || product->b != b || product->accumulate != (accumulate != 0)) {
    standin_fault("the threads of a warpgroup give wgmma different operands");
  }
  product->d[self->index % 128] = d;
  if (a_registers) memcpy(product->registers[self->index % 128], a_registers, 16);
  if (++product->issued == 128) wake_all(&group->waiters);
}

void standin_wgmma_commit(void) { ++self->own.product_groups; }

void standin_wgmma_wait(int pending) {
  Warpgroup *group = own_warpgroup();
  warp_gather_all("wgmma_wait", NULL, NULL);
  while (group->done < self->own.products) {
    const Product *product = group->ring[group->done % MAX_IN_FLIGHT];
    if (product->group >= self->own.product_groups - pending) return;
    if (product->issued < 128) {
      wait_on(&group->waiters, "waiting for the rest of the warpgroup to issue product %u", (u32)group->done);
    } else {
      execute(product);
      ++group->done;
    }
  }
}

void products_end_block(const Block *block) {
  for (const Warpgroup *group = warpgroups[block->rank]; group < warpgroups[block->rank] + 8; ++group)
    if (group->done < group->begun) standin_fault("the block ends without waiting for all its products");
}

void products_reset(void) {
  for (int rank = 0; rank < cluster.grid->cluster; ++rank)
    for (Warpgroup *group = warpgroups[rank]; group < warpgroups[rank] + 8; ++group)
      group->begun = group->done = 0, group->waiters.first = NULL;
}
