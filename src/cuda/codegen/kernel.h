// Writing a kernel and its launch together, so that the text and the arguments cannot disagree.
//
// The finished text is: the #define lines, #include "device.cuh", struct Arguments, the functions, and the code. The
// code defines the entry point with the KERNEL macro of device.cuh, and reads its arguments from `args`. No text from a
// model may reach it. Kernels with equal text are compiled once.
#pragma once

#include "cuda/tactic.h"

typedef struct KernelWriter {
  Backend *backend;
  const char *name;
  Text defines, fields, functions, code;
  Launch launch;       // the caller sets the grid, the threads and any shared bytes or cluster
  Table known;         // the arguments and functions that there already are
  int least_registers; // that it needs at entry, if it moves registers between warpgroups
  // It loads part of a cache line of an operand after storing to the same line of its result. Were the two one buffer,
  // an H100 would take four times as long.
  bool reads_late;
  // A symbol that the kernel counts itself, such as a loop's iteration, and the i64 variable that holds it. May be
  // NULL.
  const Symbol *own_symbol;
  const char *own_symbol_name;
  NeighbourSlots *neighbour_slots;
} KernelWriter;

KernelWriter *kernel_begin(Backend *backend, const char *name);
void kernel_define(KernelWriter *k, const char *name, int64_t value);

typedef struct KernelConstant {
  const char *name;
  int64_t value;
} KernelConstant;

void kernel_define_all(KernelWriter *k, const KernelConstant *constants, int count);

// A hand-written kernel declares its compile-time parameters once, as a struct of ints (or of arrays and structs of
// them) in a header NAME_parameters.cuh that both the tactic and the kernel read. Functions there that are marked
// HOST_AND_KERNEL, such as the one that lays out shared memory, serve the launch and, as constants, the kernel. This
// includes the header, by its bare name, and defines `constexpr Type name` with the value of `*parameters`.
#define kernel_parameters(k, header, Type, name, parameters)                                                           \
  kernel_write_parameters(k, header, #Type, name, _Generic(*(parameters), Type : (parameters)), sizeof(Type))
void kernel_write_parameters(KernelWriter *k, const char *header, const char *type, const char *name, const void *ints,
                             size_t bytes);
#define HOST_AND_KERNEL static inline

// Text that stays valid until the plan is done.
const char *kernel_text(KernelWriter *k, const char *format, ...) PRINTF_LIKE(2);

// Each of these adds an argument and returns the expression that reads it. With a NULL `name`, one is made up and
// equal arguments are shared.

// A pointer to the first element of a placement, or to an address.
const char *kernel_pointer(KernelWriter *k, const char *name, const Placement *at, Access access);
const char *kernel_address(KernelWriter *k, const char *name, DType type, Address address, Access access);
// A pointer to bytes that become one of the plan's weights, and must last as long.
const char *kernel_weights(KernelWriter *k, const char *name, DType type, Bytes bytes);
// An i32 if the bounds allow and otherwise an i64. A constant size becomes a literal, or a constant field if named.
const char *kernel_size(KernelWriter *k, const char *name, Size size);
// An i32 argument even if it is constant, so that kernels that differ only in it are compiled once.
const char *kernel_int(KernelWriter *k, const char *name, Size size);
const char *kernel_long(KernelWriter *k, const char *name, Size size); // likewise, an i64
const char *kernel_tensor_map(KernelWriter *k, const char *name, const TensorMap *map, Access access);

// Adds arguments that are filled in once the whole plan is known. `args.next0` to `args.next4`, with `args.next0_bytes`
// and so on, are the weights that the next steps will read, largest first, to fetch into L2 meanwhile. `args.backwards`
// alternates, so that a kernel can start on the rows that its predecessor wrote last, which are still in L2.
// `args.next_is_large` says that a multiprocessor has room for only one block of the next kernel.
void kernel_neighbours(KernelWriter *k);

Address placement_address(const Placement *at);

// Adds the launch to the block. Every kernel calls await_predecessors() before it touches anything but weights.
Step *kernel_finish(KernelWriter *k, Block *block, const Label *label);

// ---- Scalar expressions (kernel_scalar.c) ----

// The name of a type in device code. Storage-only types are their bits.
static inline const char *device_type(DType type) { return dtype_info(type)->tag; }

// An expression for one element of a map node, given expressions for its operands. The function that it calls is
// defined ahead of the code. `approximate` allows a few units in the last place of float16 for speed.
const char *kernel_map(KernelWriter *k, const Node *map, const char *const *operands, bool approximate);
const char *kernel_scalar(KernelWriter *k, ScalarOp op, DType type, const char *const *operands, bool approximate);
const char *kernel_cast(KernelWriter *k, DType from, DType to, const char *operand);
const char *kernel_literal(KernelWriter *k, DType type, const void *element);
