// What the files of the tactic for hopper_gemm.cuh share, with each other and with the tactics that build on it.
#pragma once

#include "cuda/codegen/epilogue.h"
#include "cuda/tactics/matmul/packing.h"
#include "cuda/tactics/matmul/repair.h"

#include "cuda/tactics/matmul/hopper_gemm_parameters.cuh"

// A tile may hang over the last column by up to this many. What it multiplies there is never stored.
enum { GEMM_WIDEST_TILE = 256, GEMM_LARGEST_CLUSTER = 8 };

// A grouped convolution is cut into slabs of whole groups, each one tile wide, which read their own channels alone. All
// zeros if there are no groups.
typedef struct Slabs {
  int64_t groups;                          // in a slab
  int64_t channels, columns, tile_columns; // of a slab
} Slabs;

// How a convolution's pixels can be fetched in strips that serve `taps` each. All zeros if they cannot.
typedef struct Strips {
  int taps, reach, gap;
} Strips;

// Made on first use, for all configurations and sizes.
typedef struct GemmPacked {
  Arena *arena;
  PackedLayout layout;
  Bytes weights, bias;
  Repair repair;
} GemmPacked;

// The columns are three sections of heads, and the rows are sequences. A tile has one sequence's rows, and one head of
// each section. All zeros for any other product.
typedef struct GemmHeads {
  int size, stride, starts[3]; // in columns
  Size sequences, rows;        // the rows are those of one
} GemmHeads;

// What a merged group adds to the kernel (see hopper_gemm_additions.cuh), for the choice of tilings. All zeros for
// none.
typedef struct GemmAdditions {
  int table_bytes;                // of shared memory
  int registers, block_registers; // of a consumer, and more for each of its blocks of 64 rows
  int thread_bytes;               // of a step, if the input is multiplied from registers: see PackedLayout
  double prologue_work;           // instructions for each element of the input
  double map_work, moved_bytes;   // and for each of the result
  int pool_y, pool_z;             // see GemmParameters
  bool whole_chunks;              // K must not be split within a cluster
  bool whole_rows;                // a tile, or a cluster of them, must have all the columns
  GemmHeads heads;
} GemmAdditions;

typedef struct Gemm {
  LinearSum sum;
  Epilogue epilogue;
  OperandFormat format;
  Slabs slabs;
  Strips strips;
  Size columns;                                           // that tiles cover, with the padding of slabs
  int step_bytes;                                         // of K
  int channel_steps[MOST_PRODUCTS], steps[MOST_PRODUCTS]; // for a tap, and for a whole product; at most, if K varies
  bool batched, b_transposed;                             // the second operand is an activation; with N innermost
  const struct Gemm *gate;                                // the other half of a gated tile, or NULL
  GemmAdditions additions;
  GemmPacked *packed;
} Gemm;

extern const Tactic hopper_gemm_tactic;

// ---- hopper_gemm_claim.c ----

bool gemm_claim(Backend *backend, Node *anchor, Group *const *owners, Group *group);

GemmAxis gemm_axis(const Product *p, int axis);
// The windows along an axis: the result's extent, or that of one phase of a transposed convolution.
Size gemm_windows(const Product *p, int axis);
// The far corner of the box that windows start in, relative to the image's, as an im2col tensor map wants it.
Size gemm_upper_corner(const Product *p, int axis);
// The rows that tiles cover, in one part: the windows, and with strips the gaps between their lines.
Size gemm_places(const Gemm *gemm, bool strips);
// Has a convolution's tiles take two lines, or planes, at once, in even numbers of places. False if TMA cannot.
bool gemm_pair_lines(Gemm *gemm, bool lines, bool planes);
// The matrices of a batch, or the phases of a transposed convolution.
Size gemm_parts(const Gemm *gemm);
// True if some phases meet more taps than others.
bool gemm_is_uneven(const Gemm *gemm);
// The innermost batch axis that can exceed 1. Those outside it step as one.
int gemm_inner_batch_axis(const Gemm *gemm);

// The neighbouring columns that a thread finishes at once.
int gemm_width(const Group *group);
// The steps after which FP8 sums are promoted, or 0.
int gemm_promotion(const Gemm *gemm);

// ---- hopper_gemm_tilings.c ----

Tiling tiling_of(const Configuration *configuration);

// Fills in the problem, and the tiling's rows and strips.
GemmParameters gemm_problem(const Backend *backend, const Group *group, const Tiling *tiling);
// Fills in everything. False if the tiling cannot serve the group.
bool gemm_resources(const Backend *backend, const Group *group, const Tiling *tiling, GemmParameters *p);

// The epilogue, as that kernel runs it, and the registers of its EpilogueLoaded.
Epilogue gemm_epilogue(const Gemm *gemm, const GemmParameters *p);
int gemm_loaded_registers(const Group *group, const GemmParameters *p);

// Sets the threads and their registers for a tile of this many sums each, and returns a consumer's registers.
int gemm_share_registers(int sums, GemmParameters *p);
// The assembler refuses a wgmma whose sums leave too few of the registers that the kernel has at entry.
static inline bool gemm_can_start(const GemmParameters *p, int columns) {
  return !p->entry_registers || columns / 2 + 32 <= p->entry_registers;
}
// The shared memory that a block may launch with.
int gemm_shared_room(const Backend *backend, const Tiling *tiling);

// Tiles, or pairs of them; and the clusters, or lone blocks, that run at once.
Size gemm_units(const Gemm *gemm, const GemmParameters *p);
int64_t gemm_most_clusters(const Backend *backend, const Gemm *gemm, const Tiling *tiling);

const char *gemm_describe(Arena *arena, const Gemm *gemm, const GemmParameters *p);

// Cycles for a tile's epilogue; and microseconds for a kernel that takes `cycles` on each multiprocessor, given the
// memory that the group touches.
double gemm_ending_cycles(const Group *group, const Tiling *tiling, double elements);
double gemm_microseconds(Backend *backend, const Group *group, Bindings *shapes, double cycles);

void gemm_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates);

// ---- hopper_gemm.c ----

// True if both are the same matrix, with its columns innermost and on these axes, but for the buffer that they are in.
bool have_same_rows(const Operand *a, int a_axis, const Operand *b, int b_axis);

// True if the operand shows just the group's first output, in floats, with the same rows in the same order and its
// columns on that axis; and if the kernel's tiles have those rows and columns in order.
bool gemm_writes_rows_of(const Group *group, const Operand *operand, int column_axis);

int64_t gemm_padded_columns(const Gemm *gemm);
// The weights, in steps of `step_bytes`. See PackedLayout for the rest.
Bytes gemm_pack_weights(const Gemm *gemm, int width, int step_bytes, int thread_bytes);
const GemmPacked *gemm_pack(const Gemm *gemm, int width);
// See product_note_packed.
void gemm_note_packed(Backend *backend, const Gemm *gemm);

// Begins a kernel with all that hopper_tile.cuh needs for the group, and its epilogue.
KernelWriter *gemm_begin_kernel(Backend *backend, const char *name, const Group *group, const GemmParameters *p);
// Ends it as hopper_gemm.cuh. `whole` is the group that the label names. If `p` is gated, the caller has defined
// gate_weights, gate_bias, GateShared and finish_gate.
void gemm_finish_kernel(KernelWriter *k, Block *block, const Group *group, const Group *whole, const GemmParameters *p);
