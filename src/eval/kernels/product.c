#include "eval/kernels/product.h"

#include <string.h>

#include "base/parallel.h"
#include "eval/kernels/tile.h"

// A panel of this depth stays in the first-level cache. Summing each panel from zero also keeps long sums accurate.
enum { PANEL_DEPTH = 128, MOST_ROWS = 44 * TILE_ROWS, LEAST_ROWS = 4 * TILE_ROWS };
enum { THIN_COLUMNS = 256, MOST_PANEL_MOVES = 24, PRODUCTS_PER_COST = 32 };

typedef struct Work {
  const Product *product;
  const TileKernels *kernels;
  int batch_rank;
  int64_t bytes, batches, rows, depth, columns;
  int64_t task_rows, task_columns, down, across;
  const char *readable_end; // of the right factor's memory
} Work;

// Where some neighbouring columns lie within a row of the right factor.
typedef struct Columns {
  int64_t first, count;
  int64_t offsets[THIN_COLUMNS]; // in bytes
  Move moves[THIN_COLUMNS];
  int move_count;
  int64_t reach; // the moves read nothing from this offset on
} Columns;

static void locate_columns(const Work *work, int64_t first, Columns *columns) {
  const Tensor *right = &work->product->right;
  const int64_t line = right->dims[right->rank - 1], step = right->strides[right->rank - 1] * work->bytes;
  columns->first = first;
  columns->count = min_i64(work->task_columns, work->columns - first);
  columns->move_count = 0;
  columns->reach = INT64_MIN;
  Move move = {0};
  for (int64_t i = 0, left_in_line = 0, from = 0; i < columns->count; ++i, --left_in_line, from += step) {
    if (!left_in_line) {
      from = tensor_offset(right, work->batch_rank, right->rank, first + i) * work->bytes;
      left_in_line = line - (first + i) % line;
    }
    columns->offsets[i] = from;
    const int64_t to = i * work->bytes;
    if (i && to - move.to < MOVE_BYTES && from - move.from == to - move.to) continue;
    columns->moves[columns->move_count++] = move = (Move){from, to};
    columns->reach = max_i64(columns->reach, from + MOVE_BYTES);
  }
}

static bool can_move(const Work *work, const Rows *rows, const Columns *columns) {
  if (columns->move_count > MOST_PANEL_MOVES) return false;
  if (work->product->right.storage) return true;
  int64_t furthest = INT64_MIN;
  for (int64_t k = 0; k < rows->depth; ++k) furthest = max_i64(furthest, rows->offsets[k]);
  return furthest * work->bytes + columns->reach <= work->readable_end - rows->data;
}

#define PACK_ELEMENTS(bytes)                                                                                           \
  for (int64_t k = 0; k < depth; ++k) memcpy(to + k * PANEL_BYTES, from + offsets[k] * (bytes), bytes)

static void pack_elements(const Work *work, const Rows *rows, const Columns *columns, char *panel) {
  const int64_t *offsets = rows->offsets, depth = rows->depth;
  for (int64_t i = 0; i < columns->count; ++i) {
    const char *from = rows->data + columns->offsets[i];
    char *to = panel + i * work->bytes;
    if (work->bytes == 4)
      PACK_ELEMENTS(4);
    else
      PACK_ELEMENTS(8);
  }
}

static Left left_part(const Work *work, int64_t batch, int64_t row, int64_t rows) {
  const Tensor *left = &work->product->left;
  const int64_t *strides = left->strides + work->batch_rank;
  return (Left){tensor_at(left, tensor_offset(left, 0, work->batch_rank, batch) + row * strides[0]), rows, strides[0],
                strides[1]};
}

static Rows right_part(const Work *work, int64_t batch, const Columns *columns) {
  const Tensor *right = &work->product->right;
  return (Rows){tensor_at(right, tensor_offset(right, 0, work->batch_rank, batch)), work->product->depth_offsets,
                work->depth, columns->moves, columns->move_count};
}

static void finish_sums(const Work *work, char *sums, int64_t batch, int64_t row, int64_t rows,
                        const Columns *columns) {
  const Chain *finish = work->product->finish;
  const int64_t image = finish->tensors[0].dims[finish->tensors[0].rank - 1];
  for (int64_t done = 0, count; done < columns->count; done += count) {
    const int64_t column = columns->first + done;
    count = min_i64(columns->count - done, image - column % image);
    chain_apply(finish, &(Block){sums + done * work->bytes, PANEL_BYTES, work->bytes},
                (Rectangle){column / image * work->batches + batch, row, column % image, rows, count});
  }
}

static void run_tile(const Work *work, int64_t batch, int64_t row, const Columns *columns) {
  _Alignas(64) char panel[PANEL_DEPTH * PANEL_BYTES + MOVE_BYTES], sums[MOST_ROWS * PANEL_BYTES];
  const Left left = left_part(work, batch, row, min_i64(work->task_rows, work->rows - row));
  Rows rows = right_part(work, batch, columns);
  // Spare lanes are multiplied too, and stray subnormal numbers in them would be slow.
  if (columns->count < work->task_columns) memset(panel, 0, (size_t)min_i64(work->depth, PANEL_DEPTH) * PANEL_BYTES);
  if (!work->depth) memset(sums, 0, (size_t)left.rows * PANEL_BYTES);
  for (int64_t k = 0; k < work->depth; k += PANEL_DEPTH) {
    rows.offsets = work->product->depth_offsets + k;
    rows.depth = min_i64(PANEL_DEPTH, work->depth - k);
    if (can_move(work, &rows, columns))
      work->kernels->pack(&rows, panel);
    else
      pack_elements(work, &rows, columns, panel);
    Left part = left;
    part.data += k * left.depth_stride * work->bytes;
    work->kernels->multiply(&part, panel, rows.depth, columns->count, sums, k > 0);
  }
  finish_sums(work, sums, batch, row, left.rows, columns);
}

static void run_tiles(void *argument, int64_t first, int64_t end) {
  const Work *work = argument;
  Columns columns;
  for (int64_t task = first; task < end; ++task) {
    locate_columns(work, task % work->across * work->task_columns, &columns);
    run_tile(work, task / work->across / work->down, task / work->across % work->down * work->task_rows, &columns);
  }
}

static void run_thin(void *argument, int64_t first, int64_t end) {
  const Work *work = argument;
  _Alignas(64) char sums[THIN_COLUMNS * sizeof(int64_t) + MOVE_BYTES];
  Columns columns;
  for (int64_t task = first; task < end; ++task) {
    const int64_t batch = task % work->batches;
    if (task == first || !batch) locate_columns(work, task / work->batches * THIN_COLUMNS, &columns);
    const Rows rows = right_part(work, batch, &columns);
    for (int64_t row = 0; row < work->rows; ++row) {
      const Left left = left_part(work, batch, row, 1);
      work->kernels->multiply_row(&left, &rows, sums);
      finish_sums(work, sums, batch, row, 1, &columns);
    }
  }
}

static const char *end_of_right(const Work *work) {
  const Tensor *right = &work->product->right;
  int64_t furthest = 0;
  for (int64_t k = 0; k < work->depth; ++k) furthest = max_i64(furthest, work->product->depth_offsets[k]);
  for (int axis = 0; axis < right->rank; ++axis) furthest += max_i64((right->dims[axis] - 1) * right->strides[axis], 0);
  return tensor_at(right, furthest + 1);
}

// A task with many rows packs the right factor least often, but every thread needs a few tasks. The order of each sum
// is the same however the rows are divided.
static int64_t choose_task_rows(const Work *work) {
  const int64_t tasks = parallel_width() > 1 ? 3 * (int64_t)parallel_width() : 1;
  const int64_t wanted = min_i64(ceil_div(tasks, work->batches * work->across), ceil_div(work->rows, LEAST_ROWS));
  return round_up(ceil_div(work->rows, max_i64(wanted, ceil_div(work->rows, MOST_ROWS))), TILE_ROWS);
}

void product_run(const Product *product) {
  const Tensor *left = &product->left, *right = &product->right;
  Work work = {.product = product,
               .kernels = tile_kernels(left->type, MOVE_BYTES),
               .batch_rank = left->rank - 2,
               .bytes = dtype_bytes(left->type),
               .batches = tensor_extent(left, 0, left->rank - 2),
               .rows = left->dims[left->rank - 2],
               .depth = left->dims[left->rank - 1],
               .columns = tensor_extent(right, left->rank - 2, right->rank)};
  work.task_columns = product->thin ? THIN_COLUMNS : PANEL_BYTES / work.bytes;
  work.across = ceil_div(work.columns, work.task_columns);
  const int64_t row_cost = min_i64(work.columns, work.task_columns) * (1 + work.depth / PRODUCTS_PER_COST);
  if (product->thin) {
    share_out(work.across * work.batches, 2 * work.rows * row_cost, run_thin, &work);
    return;
  }
  work.task_rows = choose_task_rows(&work);
  work.down = ceil_div(work.rows, work.task_rows);
  if (!right->storage && work.depth) work.readable_end = end_of_right(&work);
  share_out(work.batches * work.down * work.across, (work.task_rows + LEAST_ROWS) * row_cost, run_tiles, &work);
}
