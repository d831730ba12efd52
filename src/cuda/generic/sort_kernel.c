// Stable sorting of rows of any length. The plan has as many merging passes as the longest row could need, and those
// that a run does not need have empty grids. Where only a few of a long row are wanted, they are selected first.
#include "cuda/generic/fusion.h"

enum { LARGEST_TILE = 2048, FEWEST_SLOTS = 512, MOST_THREADS = 512, MERGE_THREADS = 256, WAYS = 8 };
enum { SELECT_THREADS = 512, MOST_EACH = 16 };

static const int64_t LONGEST_ROW = INT64_C(1) << 35; // more than a card can hold

typedef struct Sorter {
  const Sorting *sorting;
  Axes kept;
  Size rows, length, wanted;
  const char *key_type;
  int tile;
  int threads, each; // of a block that selects, and the entries for each
  int position_bytes;
  int buffers[2]; // of entries, if a row can be longer than a tile
} Sorter;

static Emitter *begin(Context *context, const Sorter *s, const char *name, int threads) {
  Emitter *e = emitter_begin(context, name, threads);
  emitter_note_node(e, s->sorting->node);
  emitter_reach(e, size_mul(s->rows, s->length));
  emit_line(e, "typedef Entry<%s> Item;", s->key_type);
  emit_line(e, "const Index rows = %s, length = %s;", emit_size(e, s->rows), emit_size(e, s->length));
  return e;
}

static void locate(Emitter *e, const Sorter *s, Size extent, const char *position, Index *at) {
  index_spread(e, index_define(e, s->rows, "row"), &s->sorting->positions->shape, &s->kept, at);
  at[s->sorting->axis] = index_define(e, extent, "%s", position);
}

static const char *entries(Emitter *e, int buffer, Access access) {
  return emit_text(e, "((Item *)%s)", kernel_address(e->k, NULL, DTYPE_U8, (Address){.buffer = buffer}, access));
}

// Writes `entry` at `place` of `row`: as a result if runs of this length finish the sort, else for the next pass.
static void emit_delivery(Emitter *e, const Sorter *s, const char *run, int buffer) {
  if (buffer >= 0)
    emit_line(e, "if (length > %s) %s[row * length + place] = entry;", run, entries(e, buffer, ACCESS_WRITE));
  Index at[MAX_RANK] = {0};
  emit_open(e, "if (length <= %s && place < %s)", run, emit_size(e, s->wanted));
  locate(e, s, s->wanted, "place", at);
  emit_store(e, s->sorting->positions, s->sorting->at, at, (Expression){"(i64)entry.position", false}, ALWAYS);
  emit_close(e);
}

static void emit_key_reader(Emitter *e, const Sorter *s) {
  const Sorting *sorting = s->sorting;
  emit_open(e, "const auto read = [&](Index row, Index position) -> %s", s->key_type);
  Index at[MAX_RANK] = {0};
  locate(e, s, s->length, "position", at);
  const Expression key = emit_element(e, sorting->keys, at, ALWAYS);
  if (sorting->wraps)
    emit_line(e, "return %s;", emit_target(e, key, sorting->extent).text);
  else
    emit_line(e, "return %ssort_key(%s);", sorting->descending ? "~" : "", key.text);
  emit_close_function(e);
}

static void emit_tiles(Context *context, Block *block, const Sorter *s) {
  const int slots = (int)max_i64(s->tile, FEWEST_SLOTS), threads = (int)min_i64(slots / 2, MOST_THREADS);
  Emitter *e = begin(context, s, "generic_sort", threads);
  emit_key_reader(e, s);
  emit_open(e, "const auto write = [&](Index row, Index place, Item entry)");
  emit_delivery(e, s, emit_text(e, "%d", s->tile), s->buffers[0]);
  emit_close_function(e);
  emit_line(e, "sort_tiles<%s, %d, %d, %d>(rows, length, read, write);", s->key_type, s->tile, slots, threads);
  const Size tiles = size_mul(s->rows, size_ceil_div(s->length, size_of(s->tile)));
  emitter_finish(e, block, "sort.cuh", size_ceil_div(tiles, size_of(slots / s->tile)),
                 emit_text(e, "tiles of %d", s->tile));
}

static void emit_merge(Context *context, Block *block, const Sorter *s, int64_t run, int from, int to) {
  Emitter *e = begin(context, s, "generic_merge", MERGE_THREADS);
  // The run is an argument, so that all the passes are one kernel.
  emit_line(e, "const u64 run = 1ull << %s;", kernel_int(e->k, "run_bits", size_of(__builtin_ctzll((uint64_t)run))));
  emit_line(e, "const Index thread = (Index)blockIdx.x * %d + threadIdx.x, row = thread / length;", MERGE_THREADS);
  emit_line(e, "if (row >= rows) return;");
  emit_line(e, "const Item *runs = %s + row * length, entry = runs[thread %% length];", entries(e, from, ACCESS_READ));
  emit_line(e, "const Index place = merged_place<%d>(runs, length, run, thread %% length);", WAYS);
  emit_delivery(e, s, emit_text(e, "run * %d", WAYS), to);
  const Size blocks = size_ceil_div(size_mul(s->rows, s->length), size_of(MERGE_THREADS));
  emitter_finish(e, block, "sort.cuh", size_mul(blocks, size_less(size_of(run), s->length)),
                 emit_text(e, "runs of %lld", (long long)run));
}

// One round: each block keeps the best of a chunk of `count` entries. A row's only chunk sorts those, and is done.
// `from` is -1 in the first round, which reads the keys.
static void emit_selection(Context *context, Block *block, const Sorter *s, Size count, Size needed, int from, int to) {
  Emitter *e = begin(context, s, "generic_select", s->threads);
  const int room = s->tile, chunk = s->threads * s->each;
  emit_line(e, "const Index count = (Index)%s, chunks = (count + %d) / %d;", kernel_size(e->k, NULL, count), chunk - 1,
            chunk);
  emit_line(e, "const Index row = blockIdx.x / chunks, first = blockIdx.x %% chunks * %d;", chunk);
  if (from < 0) emit_key_reader(e, s);
  emit_line(e, "__shared__ Item best[%d];", room);
  emit_open(e, "const auto read_entry = [&](Index i) -> Item");
  emit_line(e, "if (i >= count - first) return no_entry<%s>();", s->key_type);
  if (from < 0)
    emit_line(e, "return {read(row, first + i), (%s)(first + i)};", s->key_type);
  else
    emit_line(e, "return %s[(u64)row * count + first + i];", entries(e, from, ACCESS_READ));
  emit_close_function(e);
  enum { LONG_READ_CHARACTERS = 2500 };
  emit_line(e, "select_best<%s, %d, %d, %d, %d, %d>((u32)%s, best, read_entry);", s->key_type, s->each, room,
            s->threads, s->position_bytes, e->body.length > LONG_READ_CHARACTERS, emit_size(e, s->wanted));
  if (to >= 0) {
    emit_open(e, "if (chunks > 1)");
    emit_line(e, "for (int i = threadIdx.x; i < %d; i += %d) %s[(u64)blockIdx.x * %d + i] = best[i];", room, s->threads,
              entries(e, to, ACCESS_WRITE), room);
    emit_line(e, "return;");
    emit_close(e);
  }
  emit_line(e, "sort_shared<%d, %d, %d>(best);", room, room, s->threads);
  emit_open(e, "for (Index place = threadIdx.x; place < %d; place += %d)", room, s->threads);
  emit_line(e, "const Item entry = best[place];");
  emit_delivery(e, s, "length", -1);
  emit_close(e);
  emitter_finish(e, block, "sort.cuh", size_mul(needed, size_mul(s->rows, size_ceil_div(count, size_of(chunk)))),
                 emit_text(e, "the best %d of each %d", room, chunk));
}

static void emit_selections(Context *context, Block *block, Sorter *s, int64_t longest, int entry_bytes) {
  s->tile = (int)power_of_two_from(max_i64(size_upper_bound(s->wanted), 1));
  // A block of twice the threads can save the second round, if its registers hold the entries.
  const int usual_chunk = SELECT_THREADS * MOST_EACH;
  s->threads = SELECT_THREADS << (longest > usual_chunk && longest <= 2ll * usual_chunk && entry_bytes <= 8);
  s->each = (int)min_i64(ceil_div(longest, s->threads), MOST_EACH);
  s->position_bytes = (64 - __builtin_clzll((uint64_t)longest - 1) + 7) / 8;
  const int chunk = s->threads * s->each;
  Size count = s->length, needed = size_of(1);
  for (int from = -1; longest;) {
    const Size next = size_times(size_ceil_div(count, size_of(chunk)), s->tile);
    longest = longest > chunk ? ceil_div(longest, chunk) * s->tile : 0;
    const int to =
        longest ? scratch_buffer(context->backend, block, size_times(size_mul(s->rows, next), entry_bytes)) : -1;
    emit_selection(context, block, s, count, needed, from, to);
    needed = size_less(size_of(chunk), count);
    count = next;
    from = to;
  }
}

void emit_sorting(Context *context, Block *block, const Sorting *sorting) {
  const Shape *shape = &sorting->positions->shape;
  const Axes all = axes_in_order(shape->rank);
  Sorter s = {.sorting = sorting, .kept = axes_select(&all, ~(1u << sorting->axis), shape), .buffers = {-1, -1}};
  s.rows = axes_product(&s.kept, shape);
  s.length = sorting->keys->shape.dims[sorting->axis];
  s.wanted = shape->dims[sorting->axis];
  const bool wide =
      sorting->wraps ? size_upper_bound(sorting->extent) > INT32_MAX : dtype_bytes(sorting->keys->type) > 4;
  const int64_t longest = min_i64(size_upper_bound(s.length), LONGEST_ROW);
  const int key_bytes = wide || longest > INT32_MAX ? 8 : 4;
  s.key_type = key_bytes == 8 ? "u64" : "u32";
  if (longest > LARGEST_TILE && size_upper_bound(s.wanted) <= LARGEST_TILE) {
    emit_selections(context, block, &s, longest, 2 * key_bytes);
    return;
  }
  s.tile = (int)power_of_two_from(min_i64(longest, LARGEST_TILE));
  const Size bytes = size_times(size_mul(s.rows, s.length), 2 * (int64_t)key_bytes);
  if (longest > s.tile) s.buffers[0] = scratch_buffer(context->backend, block, bytes);
  if (longest > (int64_t)s.tile * WAYS) s.buffers[1] = scratch_buffer(context->backend, block, bytes);
  emit_tiles(context, block, &s);
  for (int64_t run = s.tile, pass = 0; run < longest; run *= WAYS, ++pass)
    emit_merge(context, block, &s, run, s.buffers[pass % 2], s.buffers[1 - pass % 2]);
}

void emit_sort(Context *context, Block *block, const Result *result) {
  Node *node = result->value->node;
  emit_sorting(context, block,
               &(Sorting){.node = node,
                          .keys = node->inputs[0],
                          .axis = node->as.sort.axis,
                          .descending = node->as.sort.descending,
                          .positions = result->value,
                          .at = &result->at});
}
