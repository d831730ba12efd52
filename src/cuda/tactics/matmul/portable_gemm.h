// What the files of the two tactics for cuda/tactics/matmul/portable_gemm.cuh share.
#pragma once

#include "cuda/codegen/epilogue.h"
#include "cuda/codegen/wgmma.h"
#include "cuda/tactics/conv_geometry.h"
#include "cuda/tactics/matmul/packing.h"

enum { CHUNK_BYTES = 16, WIDEST_STEP_BYTES = 128, WIDEST_BLOCK = 256 };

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
  Bytes weights, bias; // packed on first use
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

// The knobs of a Configuration.
typedef struct BlockTiling {
  int warps_m, warps_n, warp_rows, warp_columns, step_bytes, stages;
} BlockTiling;

// What follows from them.
typedef struct BlockNeeds {
  int rows, columns, threads, shared_bytes, registers, occupancy;
  int width, ahead; // of the epilogue
} BlockNeeds;

// portable_gemm_claim.c
bool tiled_claim_with_mma(Backend *backend, Node *anchor, Group *const *owners, Group *group);
bool tiled_claim_exactly(Backend *backend, Node *anchor, Group *const *owners, Group *group);

// portable_gemm_tilings.c
BlockNeeds tiled_needs(const Backend *backend, const Group *group, const BlockTiling *tiling);
Size tiled_blocks(const PortableGemm *gemm, const BlockNeeds *needs);
void tiled_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates);
