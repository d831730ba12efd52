// Defines the TileKernels named NAMED(kernels). tile.c includes it once for each set of these macros:
//   ELEMENT, VECTOR_BYTES, TARGET (function attributes), MULTIPLY_ADD(a, b, c) on vectors, and
//   MOST_VECTORS: how many vectors wide a tile can be and stay in registers; 2 or 4.

typedef ELEMENT NAMED(Vector) __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(ELEMENT)), may_alias));
#define VECTOR NAMED(Vector)
#define LANES ((int64_t)(VECTOR_BYTES / sizeof(ELEMENT)))
#define UNROLLED _Pragma("GCC unroll 16")

TARGET static void NAMED(pack)(const Rows *rows, char *panel) {
  const Move *moves = rows->moves;
  const int count = rows->move_count;
  for (int64_t k = 0; k < rows->depth; ++k, panel += PANEL_BYTES) {
    const char *from = rows->data + rows->offsets[k] * (int64_t)sizeof(ELEMENT);
    // Rows are far apart, so the hardware prefetcher does not find them.
    const char *later = rows->data + rows->offsets[min_i64(k + PACK_AHEAD, rows->depth - 1)] * (int64_t)sizeof(ELEMENT);
    for (int m = 0; m < count; ++m) {
      const Move move = moves[m];
      __builtin_prefetch(later + move.from);
      UNROLLED for (int i = 0; i < MOVE_BYTES / VECTOR_BYTES; ++i) {
        ((VECTOR *)(panel + move.to))[i] = ((const VECTOR *)(from + move.from))[i];
      }
    }
  }
}

// `height` and `width` are constants wherever this is inlined, so the sums stay in registers.
TARGET __attribute__((always_inline)) static inline void NAMED(tile)(int height, int width, const Left *left,
                                                                     int64_t row, const char *panel, int64_t depth,
                                                                     char *sums, bool add) {
  const ELEMENT *factors[TILE_ROWS];
  VECTOR totals[TILE_ROWS][MOST_VECTORS];
  const int64_t step = left->depth_stride, ahead = TILE_ROWS * left->row_stride * (int64_t)sizeof(ELEMENT);
  UNROLLED for (int i = 0; i < height; ++i) {
    factors[i] = (const ELEMENT *)left->data + min_i64(row + i, left->rows - 1) * left->row_stride;
    UNROLLED for (int j = 0; j < width; ++j) totals[i][j] = (VECTOR){0};
  }
  for (int64_t k = 0, at = 0; k < depth;) {
    // The next tile's rows are too short and too far apart for the hardware prefetcher.
    UNROLLED for (int i = 0; i < height; ++i) __builtin_prefetch((const void *)((uintptr_t)(factors[i] + at) + ahead));
    for (const int64_t end = min_i64(k + 64 / sizeof(ELEMENT), depth); k < end; ++k, at += step) {
      const VECTOR *right = (const VECTOR *)(panel + k * PANEL_BYTES);
      UNROLLED for (int i = 0; i < height; ++i) {
        const VECTOR factor = factors[i][at] - (VECTOR){0};
        UNROLLED for (int j = 0; j < width; ++j) totals[i][j] = MULTIPLY_ADD(factor, right[j], totals[i][j]);
      }
    }
  }
  UNROLLED for (int i = 0; i < height; ++i) {
    VECTOR *to = (VECTOR *)(sums + (row + i) * PANEL_BYTES);
    UNROLLED for (int j = 0; j < width; ++j) {
      if (add) totals[i][j] += to[j];
      to[j] = totals[i][j];
    }
  }
}

TARGET __attribute__((always_inline)) static inline void NAMED(strip)(int width, const Left *left, const char *panel,
                                                                      int64_t depth, char *sums, bool add) {
  int64_t row = 0;
  for (; row + TILE_ROWS - 1 <= left->rows; row += TILE_ROWS)
    NAMED(tile)(TILE_ROWS, width, left, row, panel, depth, sums, add);
  for (; row < left->rows; row += 2) NAMED(tile)(2, width, left, row, panel, depth, sums, add);
}

TARGET static void NAMED(multiply)(const Left *left, const char *panel, int64_t depth, int64_t columns, char *sums,
                                   bool add) {
  for (int64_t column = 0; column < columns; column += MOST_VECTORS * LANES) {
    const int64_t width = min_i64(ceil_div(columns - column, LANES), MOST_VECTORS), skip = column * sizeof(ELEMENT);
    if (width == MOST_VECTORS) NAMED(strip)(MOST_VECTORS, left, panel + skip, depth, sums + skip, add);
#if MOST_VECTORS == 4
    if (width == 3) NAMED(strip)(3, left, panel + skip, depth, sums + skip, add);
    if (width == 2) NAMED(strip)(2, left, panel + skip, depth, sums + skip, add);
#endif
    if (width == 1) NAMED(strip)(1, left, panel + skip, depth, sums + skip, add);
  }
}

TARGET static void NAMED(multiply_row)(const Left *left, const Rows *rows, char *sums) {
  enum { PER_MOVE = MOVE_BYTES / VECTOR_BYTES, AT_ONCE = 8 };
  for (int first = 0; first < rows->move_count; first += AT_ONCE / PER_MOVE) {
    VECTOR totals[AT_ONCE];
    Move moves[AT_ONCE];
    UNROLLED for (int j = 0; j < AT_ONCE; ++j) {
      const Move move = rows->moves[min_i64(first + j / PER_MOVE, rows->move_count - 1)];
      const int64_t within = (int64_t)(j % PER_MOVE) * VECTOR_BYTES;
      moves[j] = (Move){move.from + within, move.to + within};
      totals[j] = (VECTOR){0};
    }
    for (int64_t k = 0; k < rows->depth; ++k) {
      const VECTOR factor = ((const ELEMENT *)left->data)[k * left->depth_stride] - (VECTOR){0};
      const char *from = rows->data + rows->offsets[k] * (int64_t)sizeof(ELEMENT);
      UNROLLED for (int j = 0; j < AT_ONCE; ++j) {
        totals[j] = MULTIPLY_ADD(factor, *(const VECTOR *)(from + moves[j].from), totals[j]);
      }
    }
    UNROLLED for (int j = 0; j < AT_ONCE; ++j) { *(VECTOR *)(sums + moves[j].to) = totals[j]; }
  }
}

static const TileKernels NAMED(kernels) = {NAMED(pack), NAMED(multiply), NAMED(multiply_row)};

#undef VECTOR
#undef LANES
#undef UNROLLED
#undef NAMED
#undef ELEMENT
