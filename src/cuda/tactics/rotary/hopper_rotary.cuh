// Rotary embeddings and norms of heads, added to the projection's kernel: see hopper_gemm_additions.cuh.
//
// A tile is whole heads. Four neighbouring threads have a row between them, each eight of every 32 columns, so a thread
// has the partners of its own elements. It keeps the tile as the epilogue rounded it, and then takes the heads that
// lie in each section of the projection, such as the queries and the keys, through that section's arithmetic.
//
// The host defines SECTIONS, FirstSection, LastSection, decode_projection, and store_rest for the columns of no
// section. Beside what rotary_heads.cuh needs, a section has FIRST_HEAD, HEADS, and `place_of` for a row and one of its
// heads.
#include "rotary_heads.cuh"

constexpr int HEAD = FirstSection::R.head, HEAD_CHUNKS = HEAD / 32, TILE_HEADS = T.columns / HEAD;
static_assert(P.width == 8 && T.columns % HEAD == 0 && T.split == 1, "a thread has its share of whole heads");

DEVICE int element_of_chunk(int chunk) { return 32 * chunk + threadIdx.x % 4 * 8; }

struct Addition : NoAddition {
  Packed kept[CHUNKS];

  __device__ __forceinline__ void note(const Arguments &, int chunk, int, Packed packed) { kept[chunk] = packed; }

  // The head in that slot of the tile, in the thread's row `r`.
  template <class S>
  __device__ __forceinline__ void finish_head(const Arguments &args, typename S::Place place, int r, int slot,
                                              const Angles<S> (&angles)[HEAD_CHUNKS], bool stores) {
    constexpr RotaryParameters R = S::R;
    constexpr int ACROSS = R.interleaved ? 0 : R.rotated / 64;
    f32 x[HEAD_CHUNKS][8];
#pragma unroll
    for (int i = 0; i < 8 * HEAD_CHUNKS; ++i)
      x[i / 8][i % 8] = decode_projection(column_at(kept[(slot * HEAD_CHUNKS + i / 8) * THREAD_ROWS + r], i % 8));
    if (R.normalises) normalise<S, 4>(x, true);
#pragma unroll
    for (int c = 0; c < HEAD_CHUNKS; ++c) S::adjust(args, element_of_chunk(c), x[c]);
    if (!stores) return;
#pragma unroll
    for (int c = 0; c < HEAD_CHUNKS; ++c)
      rotate_and_store(args, place, element_of_chunk(c), x[c], x[c < ACROSS ? c + ACROSS : c - ACROSS], angles[c]);
  }

  // The heads of a row share their angles. Those of two rows are fetched together, if the registers allow.
  template <class S> __device__ __forceinline__ void finish_section(const Arguments &args, int row, int first_column) {
    constexpr int ROWS = sizeof(Angles<S>) * HEAD_CHUNKS <= 128 ? 2 : 1;
    const int first_head = first_column / HEAD - S::FIRST_HEAD;
    if (first_head <= -TILE_HEADS || first_head >= S::HEADS) return;
#pragma unroll
    for (int start = 0; start < THREAD_ROWS; start += ROWS) {
      Angles<S> angles[ROWS][HEAD_CHUNKS];
#pragma unroll
      for (int i = 0; i < ROWS * HEAD_CHUNKS; ++i) {
        const int r = i / HEAD_CHUNKS, c = i % HEAD_CHUNKS;
        angles[r][c].load(args, S::place_of(args, min(row + chunk_row(start + r), args.rows - 1), 0),
                          element_of_chunk(c));
      }
#pragma unroll
      for (int i = 0; i < TILE_HEADS * ROWS; ++i) {
        const int slot = i / ROWS, r = start + i % ROWS;
        if ((u32)(first_head + slot) >= S::HEADS) continue;
        finish_head<S>(args, S::place_of(args, min(row + chunk_row(r), args.rows - 1), first_head + slot), r, slot,
                       angles[i % ROWS], row + chunk_row(r) < args.rows);
      }
    }
  }

  __device__ __forceinline__ void finish(const Arguments &args, SharedMemory, int, int row, int column) {
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c)
      if (row + chunk_row(c) < args.rows) store_rest(args, row + chunk_row(c), column + chunk_column(c), kept[c]);
    finish_section<FirstSection>(args, row, column - element_of_chunk(0));
    if constexpr (SECTIONS > 1) finish_section<LastSection>(args, row, column - element_of_chunk(0));
  }
};
