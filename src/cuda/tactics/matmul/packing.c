#include "cuda/tactics/matmul/packing.h"

#include "base/parallel.h"
#include "ir/arithmetic.h"

// A task's weights should stay in a core's cache, and its columns should fill the cache lines of a [K, N] matrix.
enum { TASK_ELEMENTS = 1 << 17, FEWEST_TASK_COLUMNS = 32, MOST_TASK_CHANNELS = 4096 };
enum { CHUNK_BYTES = 16, WORD_BYTES = 4 };

typedef struct Packing {
  const Product *product;
  OperandFormat format;
  const PackedLayout *layout;
  const TapPlace *taps;
  uint8_t *bytes;
  int64_t task_columns, channel_tasks;
} Packing;

static int64_t row_of_column(const Packing *packing, int64_t column) {
  const PackedLayout *layout = packing->layout;
  const int64_t slab_columns = layout->slab_groups * packing->product->columns, width = layout->width;
  if (slab_columns) column = column / slab_columns * layout->slab_rows + column % slab_columns;
  if (!width) return column;
  const int64_t within = column % (4 * width), i = within % width;
  return column - within + i / 2 * 8 + within / width * 2 + i % 2;
}

static int64_t place_of_byte(const PackedLayout *layout, int64_t byte) {
  const int own = layout->thread_bytes;
  if (!own) return byte;
  const int within = (int)byte & (4 * own - 1), thread = within / own, word = within % own / WORD_BYTES;
  return byte - within + (4 * word + thread) * WORD_BYTES + byte % WORD_BYTES;
}

// Copies a run of one row, from byte `start` of K on, in the pieces that stay together.
static void store_run(const Packing *packing, int64_t row, int64_t start, const uint8_t *run, int64_t size) {
  const PackedLayout *layout = packing->layout;
  const int64_t piece = layout->thread_bytes ? WORD_BYTES : CHUNK_BYTES;
  uint8_t *step = packing->bytes + start / layout->step_bytes * layout->step_stride;
  for (int64_t done = 0, byte = start % layout->step_bytes, count; done < size; done += count, byte += count) {
    if (byte == layout->step_bytes) byte = 0, step += layout->step_stride;
    count = min_i64(size - done, piece - (byte & (piece - 1)));
    const int64_t place = row * layout->row_stride + place_of_byte(layout, byte);
    uint8_t *to = step + (layout->swizzled ? swizzled_offset(place, layout->step_bytes) : place);
    if (count == CHUNK_BYTES)
      memcpy(to, run + done, CHUNK_BYTES);
    else
      memcpy(to, run + done, (size_t)count);
  }
}

static void pack_tile(void *argument, int64_t task) {
  const Packing *packing = argument;
  const Product *p = packing->product;
  WeightTile tile = {.column = task / packing->channel_tasks * packing->task_columns,
                     .channel = task % packing->channel_tasks * MOST_TASK_CHANNELS};
  tile.columns = min_i64(packing->task_columns, p->groups * p->columns - tile.column);
  tile.channels = min_i64(MOST_TASK_CHANNELS, p->channels - tile.channel);
  const DType type = packing->format.storage == DTYPE_U8 ? DTYPE_I8 : packing->format.storage;
  const int64_t size = dtype_bytes(type), count = p->tap_count * tile.columns * tile.channels;
  Arena *arena = arena_open();
  void *weights = arena_alloc(arena, (size_t)count, (size_t)size);
  product_read(p, WEIGHT_VALUES, type, tile, weights);
  for (int64_t i = 0; type == DTYPE_F32 && packing->format.name && i < count; ++i)
    ((float *)weights)[i] = tf32_round(((float *)weights)[i]);

  const uint8_t *run = weights;
  for (const TapPlace *tap = packing->taps; tap < packing->taps + p->tap_count; ++tap)
    for (int64_t column = tile.column; column < tile.column + tile.columns; ++column, run += tile.channels * size) {
      const int64_t channel = column / p->columns % max_i64(packing->layout->slab_groups, 1) * p->channels;
      store_run(packing, tap->row + row_of_column(packing, column), tap->byte + (channel + tile.channel) * size, run,
                tile.channels * size);
    }
  arena_close(arena);
}

void product_pack(const Product *p, OperandFormat format, const PackedLayout *layout, const TapPlace *taps,
                  uint8_t *bytes) {
  const int64_t column_elements = p->tap_count * min_i64(p->channels, MOST_TASK_CHANNELS);
  Packing packing = {p,
                     format,
                     layout,
                     taps,
                     bytes,
                     round_up(ceil_div(TASK_ELEMENTS, column_elements), FEWEST_TASK_COLUMNS),
                     ceil_div(p->channels, MOST_TASK_CHANNELS)};
  parallel_for(ceil_div(p->groups * p->columns, packing.task_columns) * packing.channel_tasks, pack_tile, &packing);
  weight_release_pages(p->weight.value);
}

void product_note_packed(Backend *backend, const Product *p, PackedMatrix packed) {
  table_put_pointer(&backend->packed_matrices, p->node, arena_copy(backend->arena, &packed, sizeof packed));
}

const PackedMatrix *product_packed(const Backend *backend, const Node *node) {
  return table_get_pointer(&backend->packed_matrices, node);
}
