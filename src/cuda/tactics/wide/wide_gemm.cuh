// A block takes a tile of the result, and goes along the depth SIDE elements at a time, through shared memory. Its
// threads form a square, and each has every SIDE-th row and column of the tile.
constexpr int OWN_ROWS = TILE_ROWS / SIDE, OWN_COLUMNS = TILE_COLUMNS / SIDE;

KERNEL((SIDE * SIDE), 1) {
  __shared__ Number left[TILE_ROWS][SIDE + 1], right[SIDE][TILE_COLUMNS];
  const int across = threadIdx.x % SIDE, down = threadIdx.x / SIDE;
  const i64 row_tiles = (args.rows + TILE_ROWS - 1) / TILE_ROWS;
  const i64 column_tiles = (args.columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
  await_predecessors();
  for (i64 tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
    const i64 batch = tile / column_tiles / row_tiles;
    const i64 row = tile / column_tiles % row_tiles * TILE_ROWS + down,
              column = tile % column_tiles * TILE_COLUMNS + across;
    const auto a = a_matrix(args, batch);
    const auto b = b_matrix(args, batch);
    Number sums[OWN_ROWS][OWN_COLUMNS] = {};
    for (i64 start = 0; start < args.depth; start += SIDE) {
#pragma unroll
      for (int i = 0; i < OWN_ROWS; ++i) {
        const i64 r = row + i * SIDE, k = start + across;
        left[down + i * SIDE][across] =
            r < args.rows && k < args.depth ? (Number)a[r * args.a_down + k * args.a_across] : 0;
      }
#pragma unroll
      for (int j = 0; j < OWN_COLUMNS; ++j) {
        const i64 k = start + down, c = column + j * SIDE;
        right[down][across + j * SIDE] =
            k < args.depth && c < args.columns ? (Number)b[k * args.b_down + c * args.b_across] : 0;
      }
      __syncthreads();
      const int steps = args.depth - start < SIDE ? (int)(args.depth - start) : SIDE;
      for (int k = 0; k < steps; ++k) {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) {
#pragma unroll
          for (int j = 0; j < OWN_COLUMNS; ++j) sums[i][j] += left[down + i * SIDE][k] * right[k][across + j * SIDE];
        }
      }
      __syncthreads();
    }
    const auto y = y_matrix(args, batch);
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) {
#pragma unroll
      for (int j = 0; j < OWN_COLUMNS; ++j) {
        const i64 r = row + i * SIDE, c = column + j * SIDE;
        if (r < args.rows && c < args.columns) y[r * args.y_down + c * args.y_across] = sums[i][j];
      }
    }
  }
}
