// What the files of the tactic for cuda/tactics/matmul/hopper_gemm.cuh share.
#pragma once

#include "cuda/codegen/epilogue.h"
#include "cuda/codegen/wgmma.h"
#include "cuda/tactics/matmul/product.h"

// A grouped convolution is cut into slabs of whole groups, each one tile wide, which read their own channels alone. Its
// Product then has one slab's channels, and a whole tile's columns for each slab. All zeros if there are no groups.
typedef struct Slabs {
  int64_t groups;                          // in a slab
  int64_t channels, columns, tile_columns; // of a slab
} Slabs;

// How a convolution's pixels are fetched in strips that serve `taps` each. The kernel's file explains it.
typedef struct Strips {
  int taps, reach, gap; // `reach` is the pixels between the first tap and the last
} Strips;

typedef struct Gemm {
  LinearSum sum;
  Slabs slabs;
  Strips strips; // all zeros if there can be none
  Epilogue epilogue;
  OperandFormat format;
  int row_bytes;                                          // of K in one step
  int channel_steps[MOST_PRODUCTS], steps[MOST_PRODUCTS]; // for a tap, and for a whole product
  Arena *arena;
  Bytes weights, bias; // packed on first use
} Gemm;

// The knobs of a Configuration. The kernel's file explains them.
typedef struct Tiling {
  int groups, blocks, columns; // warpgroups; 64-row blocks for each; the tile's columns
  int occupancy, turns, paired, split;
  int resident, strips;
  int even; // of a chain
} Tiling;

// What follows from a tiling.
typedef struct Resources {
  int rows, stage_bytes, stages, shared_bytes, threads;
  int entry_registers, producer_registers, consumer_registers; // 0 where no registers change hands
  int ahead, prefetch;
  int row_sets; // of a chain
} Resources;

Tiling tiling_of(const Configuration *configuration);

// One tap, unless the tiling has strips.
Strips gemm_strips(const Gemm *gemm, const Tiling *tiling);
// The rows that tiles cover: those of the result, and the gaps between its lines.
Size gemm_places(const Gemm *gemm, const Tiling *tiling);

// The clusters, or lone blocks, that run at once. With resident weights, each keeps to its columns.
int64_t gemm_most_clusters(const Backend *backend, const Gemm *gemm, const Tiling *tiling);

// Sets the threads and their registers for a tile of this many sums each, and returns a consumer's registers.
int gemm_share_registers(const Tiling *tiling, int sums, Resources *resources);
// The assembler refuses a wgmma whose sums leave too few of the registers that the kernel has at entry.
static inline bool gemm_can_start(const Resources *resources, int columns) {
  return !resources->entry_registers || columns / 2 + 32 <= resources->entry_registers;
}
// The shared memory that is left for stages and the like.
int gemm_shared_room(const Backend *backend, const Tiling *tiling);
enum { GEMM_FIXED_BYTES = 1024 + 256, GEMM_MOST_STAGES = 12 }; // alignment and barriers

// False if the tiling cannot serve the group.
bool gemm_resources(const Backend *backend, const Group *group, const Tiling *tiling, Resources *resources);

// A narrow product waits for shared memory.
static inline double gemm_wgmma_cycles(int columns) { return columns < 64 ? 16 + columns / 4.0 : columns / 2.0; }
// Cycles for a tile's epilogue; and microseconds for a kernel that takes `cycles` on each processor, given the memory
// that the group touches.
double gemm_ending_cycles(const Group *group, const Tiling *tiling, double elements);
double gemm_microseconds(Backend *backend, const Group *group, Bindings *shapes, double cycles);

void gemm_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates);

// The neighbouring columns that a thread finishes at once.
static inline int gemm_width(const Group *group) { return (int)max_i64(epilogue_natural_width(group), 4); }

extern const Tactic hopper_gemm_tactic;

// The weights in steps of `row_bytes`. `from_registers` orders K for an operand that is another product's result, as
// its epilogue left it.
Bytes gemm_pack_weights(const Gemm *gemm, int width, int row_bytes, bool from_registers);
// Sets `weights` and `bias`, unless they are set.
void gemm_pack(Gemm *gemm, int width);
int64_t gemm_padded_columns(const Gemm *gemm);

// Begins a kernel with all that hopper_tile.cuh needs for the group, and its epilogue.
KernelWriter *gemm_begin_kernel(Backend *backend, const char *name, const Group *group, const Tiling *tiling,
                                const Resources *resources);
