// What the files of the two tactics for portable_gemm.cuh share.
#pragma once

#include "cuda/codegen/epilogue.h"
#include "cuda/codegen/wgmma.h"
#include "cuda/tactics/conv_geometry.h"
#include "cuda/tactics/matmul/packing.h"
#include "cuda/tactics/matmul/repair.h"

#include "cuda/tactics/matmul/portable/portable_gemm_parameters.cuh"

extern const Tactic mma_gemm_tactic;

enum { WIDEST_STEP_BYTES = 128, WIDEST_BLOCK = 256 };

// `parts` x `groups` products of `rows` x K and K x `columns`, where K is `slots` taps of `channels`.
typedef struct PortableGemm {
  Node *node;
  OperandFormat format; // has no name if the arithmetic is exact
  bool batched;         // B is an input, and each part is a matrix of the batch; else the parts are phases
  bool b_transposed;    // B is an input with its columns innermost
  int spatial;          // the axes that a window moves along; 0 for a matmul or a pointwise convolution
  Product product;
  int64_t merged; // of the filter's groups that make one of `groups`, with zeros between them
  int64_t groups, slots;
  Size parts, rows, columns, channels;
  LinearSum sum;
  const Product *shortcut; // a second product, of one tap, whose channels come after K; or NULL
  Epilogue epilogue;
  Arena *arena;
  Bytes weights, bias; // packed on first use, like what follows
  Repair repair;
} PortableGemm;

static inline int tiled_element_bytes(const PortableGemm *gemm) { return dtype_bytes(gemm->format.storage); }
static inline int tiled_per_chunk(const PortableGemm *gemm) { return CHUNK_BYTES / tiled_element_bytes(gemm); }

static inline int64_t tiled_shortcut_chunks(const PortableGemm *gemm) {
  return gemm->shortcut ? gemm->shortcut->channels / tiled_per_chunk(gemm) : 0;
}

// The length of K in chunks, and that of a column of the packed weights.
static inline Size tiled_chunks(const PortableGemm *gemm) {
  const Size own = size_times(size_ceil_div(gemm->channels, size_of(tiled_per_chunk(gemm))), gemm->slots);
  return size_plus(own, tiled_shortcut_chunks(gemm));
}
static inline int64_t tiled_packed_chunks(const PortableGemm *gemm) {
  return round_up(tiled_chunks(gemm).constant, WIDEST_STEP_BYTES / CHUNK_BYTES);
}

static inline bool tiled_promotes(const PortableGemm *gemm) {
  return gemm->format.storage == DTYPE_F8_E4M3FN && tiled_chunks(gemm).constant * CHUNK_BYTES > FP8_LONGEST_PLAIN_SUM;
}

// ---- portable_gemm_claim.c ----

bool tiled_claim_with_mma(Backend *backend, Node *anchor, Group *const *owners, Group *group);
bool tiled_claim_exactly(Backend *backend, Node *anchor, Group *const *owners, Group *group);

// ---- portable_gemm_tilings.c ----

// The occupancy is 0 if the tiling cannot serve the group.
BlockParameters tiled_parameters(const Backend *backend, const Group *group, const BlockTiling *tiling);
Size tiled_tiles(const PortableGemm *gemm, const BlockParameters *p);
// Each tile's K is split into this many. If there are several, the blocks number at most `split` for each processor.
Size tiled_pieces(const Backend *backend, const PortableGemm *gemm, const BlockParameters *p);
const char *tiled_describe(Arena *arena, const PortableGemm *gemm, const BlockParameters *p);
void tiled_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates);

// ---- portable_gemm.c ----

// Packs all of K into `size` new bytes.
Bytes tiled_pack_weights(const PortableGemm *gemm, const PackedLayout *layout, int64_t size);
// A float for each column, and zeros for a tile beyond the last.
Bytes tiled_pack_bias(const PortableGemm *gemm);
// Adds `args.a`, `args.a_step` and `args.rows`, and the functions shortcut_of and shortcut_offset. Strides count
// chunks.
void tiled_write_rows(KernelWriter *k, const Group *group);
// True unless stretches of that many columns of the result, from the start of each row on, are whole cache lines.
bool tiled_shares_cache_lines(const Group *group, int columns);
