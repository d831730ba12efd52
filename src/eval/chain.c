#include "eval/chain.h"

#include <stdlib.h>

enum { PIECE_ELEMENTS = 1024, TILE_ELEMENTS = 16384, TRANSPOSING_COLUMNS = 32 };

void chain_begin(Chain *chain, DType type) {
  chain->type = type;
  chain->step_count = 0;
  chain->tensor_count = 1;
}

static void add_step(Chain *chain, BlockKernel kernel, DType type, const Tensor *const *operands, int count) {
  ensure(chain->step_count < COUNT_OF(chain->steps));
  ChainStep *step = &chain->steps[chain->step_count++];
  *step = (ChainStep){kernel, dtype_bytes(type), count, {0}};
  for (int i = 0; i < count; ++i) {
    if (!operands[i]) continue;
    ensure(chain->tensor_count < COUNT_OF(chain->tensors));
    step->operands[i] = chain->tensor_count;
    chain->tensors[chain->tensor_count++] = *operands[i];
  }
  chain->type = type;
}

void chain_add(Chain *chain, ScalarOp op, DType type, const Tensor *const *operands) {
  const int count = scalar_info(op)->operands;
  const DType from = operands[count - 1] ? operands[count - 1]->type : chain->type;
  if (op != SCALAR_CAST) {
    add_step(chain, block_kernel(op, from), type, operands, count);
    return;
  }
  const DType stop = from == type ? type : block_cast_stop(from, type);
  add_step(chain, block_cast_kernel(from, stop), stop, operands, 1);
  if (stop != type) add_step(chain, block_cast_kernel(stop, type), type, (const Tensor *[]){NULL}, 1);
}

void chain_unary(Chain *chain, ScalarOp op, DType type, const Tensor *a) {
  chain_add(chain, op, type, (const Tensor *[]){a, NULL, NULL});
}

void chain_binary(Chain *chain, ScalarOp op, const Tensor *a, const Tensor *b) {
  const DType type = scalar_info(op)->gives_bool ? DTYPE_BOOL : b ? b->type : chain->type;
  chain_add(chain, op, type, (const Tensor *[]){a, b, NULL});
}

void chain_end(Chain *chain, const Tensor *result) {
  if (!chain->step_count) chain_unary(chain, SCALAR_BITCAST, chain->type, NULL);
  ensure(chain->type == result->type);
  chain->tensors[0] = *result;
  for (int i = 1; i < chain->tensor_count; ++i) {
    ensure(chain->tensors[i].rank == result->rank);
    for (int axis = 0; axis < result->rank; ++axis) ensure(chain->tensors[i].dims[axis] == result->dims[axis]);
  }
}

static Block block_from(Block block, int64_t row, int64_t column) {
  block.data += row * block.pitch + column * block.step;
  return block;
}

static void run_piece(const Chain *chain, const Block *blocks, Block running, Rectangle piece) {
  _Alignas(64) char buffers[2][PIECE_ELEMENTS * sizeof(int64_t)];
  for (int s = 0; s < chain->step_count; ++s) {
    const ChainStep *step = &chain->steps[s];
    Block arguments[4];
    arguments[0] = s == chain->step_count - 1 ? block_from(blocks[0], piece.row, piece.column)
                                              : (Block){buffers[s % 2], piece.columns * step->bytes, step->bytes};
    for (int i = 0; i < step->operand_count; ++i)
      arguments[i + 1] = step->operands[i] ? block_from(blocks[step->operands[i]], piece.row, piece.column) : running;
    step->kernel(arguments, piece.rows, piece.columns);
    running = arguments[0];
  }
}

void chain_apply(const Chain *chain, const Block *fed, Rectangle part) {
  Block blocks[COUNT_OF(chain->tensors)];
  const int row_axis = chain->tensors[0].rank - 2;
  for (int i = 0; i < chain->tensor_count; ++i) {
    const Tensor *x = &chain->tensors[i];
    const int64_t bytes = dtype_bytes(x->type);
    const Block whole = {x->data + tensor_offset(x, 0, row_axis, part.outer) * bytes, x->strides[row_axis] * bytes,
                         x->strides[row_axis + 1] * bytes};
    blocks[i] = block_from(whole, part.row, part.column);
  }
  const int64_t columns = min_i64(part.columns, PIECE_ELEMENTS), rows = PIECE_ELEMENTS / columns;
  for (int64_t row = 0; row < part.rows; row += rows)
    for (int64_t column = 0; column < part.columns; column += columns)
      run_piece(chain, blocks, fed ? block_from(*fed, row, column) : (Block){0},
                (Rectangle){0, row, column, min_i64(rows, part.rows - row), min_i64(columns, part.columns - column)});
}

bool chain_merge(Chain *chain, int axis) {
  for (int i = 0; i < chain->tensor_count; ++i)
    if (!tensor_can_merge(&chain->tensors[i], axis)) return false;
  for (int i = 0; i < chain->tensor_count; ++i) tensor_merge(&chain->tensors[i], axis);
  return true;
}

// Leaves as few axes as will do, but at least two.
static void simplify_axes(Chain *chain) {
  for (int axis = chain->tensors[0].rank - 2; axis >= 0; --axis) chain_merge(chain, axis);
  for (int i = 0; i < chain->tensor_count; ++i) {
    Tensor *x = &chain->tensors[i];
    if (!x->rank) {
      x->dims[x->rank++] = 1;
      x->strides[0] = 0;
    }
    if (x->rank == 1) *x = tensor_split_axis(*x, 0, 1);
  }
}

// If an operand is contiguous along some axis but not the last, makes that axis the rows: narrow tiles then read and
// write whole cache lines.
static bool arrange_transpose(Chain *chain) {
  const int last = chain->tensors[0].rank - 1;
  for (int i = 1; i < chain->tensor_count; ++i)
    for (int axis = 0; axis < last && llabs(chain->tensors[i].strides[last]) > 1; ++axis) {
      if (chain->tensors[i].strides[axis] != 1 || chain->tensors[i].dims[axis] == 1) continue;
      for (int j = 0; j < chain->tensor_count; ++j)
        chain->tensors[j] = tensor_swap_axes(chain->tensors[j], axis, last - 1);
      return chain->tensors[i].dims[last - 1] >= TRANSPOSING_COLUMNS / 2;
    }
  return false;
}

typedef struct Tiling {
  const Chain *chain;
  int64_t rows, columns, tile_rows, tile_columns, down, across;
} Tiling;

static void run_tiles(void *argument, int64_t first, int64_t end) {
  const Tiling *t = argument;
  for (int64_t tile = first; tile < end; ++tile) {
    const int64_t column = tile % t->across * t->tile_columns, row = tile / t->across % t->down * t->tile_rows;
    chain_apply(t->chain, NULL,
                (Rectangle){tile / t->across / t->down, row, column, min_i64(t->tile_rows, t->rows - row),
                            min_i64(t->tile_columns, t->columns - column)});
  }
}

void chain_run(Chain *chain) {
  const Tensor *result = &chain->tensors[0];
  if (!tensor_count(result)) return;
  simplify_axes(chain);
  const bool transposing = arrange_transpose(chain);
  Tiling t = {.chain = chain, .rows = result->dims[result->rank - 2], .columns = result->dims[result->rank - 1]};
  t.tile_columns = min_i64(t.columns, transposing ? TRANSPOSING_COLUMNS : TILE_ELEMENTS);
  t.tile_rows = min_i64(t.rows, TILE_ELEMENTS / t.tile_columns);
  t.down = ceil_div(t.rows, t.tile_rows);
  t.across = ceil_div(t.columns, t.tile_columns);
  share_out(tensor_extent(result, 0, result->rank - 2) * t.down * t.across, t.tile_rows * t.tile_columns, run_tiles,
            &t);
}

void tensor_assign(const Tensor *to, const Tensor *from) {
  Chain chain;
  chain_begin(&chain, from->type);
  chain_unary(&chain, SCALAR_CAST, to->type, from);
  chain_end(&chain, to);
  chain_run(&chain);
}

Tensor tensor_copy(Memory *memory, const Tensor *x) {
  const Tensor y = tensor_new(memory, x->type, x);
  tensor_assign(&y, x);
  return y;
}

Tensor tensor_dense(Memory *memory, const Tensor *x) { return tensor_is_dense(x) ? *x : tensor_copy(memory, x); }

Tensor tensor_cast(Memory *memory, const Tensor *x, DType type) {
  if (x->type == type) return *x;
  const Tensor distinct = tensor_without_repeats(*x), y = tensor_new(memory, type, &distinct);
  tensor_assign(&y, &distinct);
  return tensor_spread(y, x);
}

Tensor tensor_flatten(Memory *memory, const Tensor *x, int first_axis) {
  Tensor y = *x;
  while (y.rank > first_axis + 1) {
    if (!tensor_can_merge(&y, first_axis)) y = tensor_copy(memory, &y);
    tensor_merge(&y, first_axis);
  }
  return y;
}
