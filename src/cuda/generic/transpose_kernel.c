// The map kernel for results that are read along one axis and written along another. A block computes a tile with its
// threads along the first, and passes it through shared memory to write it with its threads along the second.
#include "cuda/generic/fusion.h"

enum { THREADS = 256, TILE_ELEMENTS = 4096, TILE_SIDE = 64, MOST_SHARED_BYTES = 44 << 10, FEWEST_ELEMENTS = 512 };

// Axes that are neighbours in what is read, or in what is written, taken as one.
typedef struct Side {
  Axes axes;
  Size extent;
  int tile, lanes;
  Index origin; // which tile this block has
} Side;

typedef struct Tiling {
  const Shape *shape;
  Side read, write;
  Index at[MAX_RANK]; // on the other axes
} Tiling;

// The innermost axes of an order, up to the first that is taken.
static Side take_side(const Axes *order, const Shape *shape, unsigned *taken) {
  unsigned mask = 0;
  for (int i = order->count - 1; i >= 0 && !(*taken >> order->at[i] & 1); --i) mask |= 1u << order->at[i];
  *taken |= mask;
  Side side = {.axes = axes_select(order, mask, shape)};
  side.extent = axes_product(&side.axes, shape);
  return side;
}

static void choose_lanes(Side *side, int most) {
  side->lanes = (int)min_i64(most, side->tile);
  while (!size_divides(side->extent, size_of(side->lanes), NULL)) side->lanes /= 2;
}

static bool goes_through_tile(const Tiling *t, const Result *result) {
  const int inner = t->read.axes.at[t->read.axes.count - 1];
  return result->stored && !(shape_same(&result->value->shape, t->shape) && size_is(result->at.walk.strides[inner], 1));
}

static Expression is_within(Emitter *e, const Side *side, Index x, Size end) {
  if (size_divides(side->extent, size_of(side->tile), NULL)) return ALWAYS;
  return emit_value(e, "bool", false, "%s < %s", index_text(e, x).text, emit_size(e, end));
}

// Opens the loop in which the threads cover the tile, neighbours being `along` one side. Sets the coordinates, and
// each lane's place along that side and across it. Returns where those are within the tensor.
static Expression open_sweep(Emitter *e, Tiling *t, const Side *along, const Side *across, const char **places) {
  emitter_set_lanes(e, along->lanes);
  const int width = along->tile / along->lanes, slots = width * across->tile;
  const Index round = emit_loop(e, size_of(ceil_div(slots, THREADS)), 0);
  const char *slot = emit_value(e, "Index", false, "threadIdx.x + %s * %d", index_text(e, round).text, THREADS).text;
  const Size vectors = size_div(along->extent, size_of(along->lanes));
  const Index vector =
      index_define(e, vectors, "%s * %d + %s %% %d", index_text(e, along->origin).text, width, slot, width);
  const Index line = index_define(e, across->extent, "%s * %d + %s / %d", index_text(e, across->origin).text,
                                  across->tile, slot, width);
  index_spread(e, index_lanes(e, vector), t->shape, &along->axes, t->at);
  index_spread(e, line, t->shape, &across->axes, t->at);
  places[0] = emit_text(e, "%s %% %d * %d%s", slot, width, along->lanes, along->lanes > 1 ? " + l" : "");
  places[1] = emit_text(e, "%s / %d", slot, width);
  const Expression has_slot = slots % THREADS ? emit_value(e, "bool", false, "%s < %d", slot, slots) : ALWAYS;
  return emit_both(e, has_slot,
                   emit_both(e, is_within(e, along, vector, vectors), is_within(e, across, line, across->extent)));
}

static void emit_sweeps(Emitter *e, const Fusion *fusion, Tiling *t) {
  const int count = fusion->results.count;
  Result *const *results = fusion->results.items;
  for (int i = 0; i < count; ++i)
    if (goes_through_tile(t, results[i]))
      emit_line(e, "__shared__ %s tile%d[%d][%d];", device_type(results[i]->value->type), i, t->write.tile,
                t->read.tile + 1);
  const char *places[2];
  Expression inside = open_sweep(e, t, &t->read, &t->write, places);
  Expression *elements = arena_new(e->arena, Expression, count);
  for (int i = 0; i < count; ++i) elements[i] = result_compute(e, results[i], t->shape, t->at, inside);
  for (int i = 0; i < count; ++i) {
    if (goes_through_tile(t, results[i]))
      emit_guarded(e, inside, e->lanes > 1, "tile%d[%s][%s] = %s", i, places[1], places[0], elements[i].text);
    else
      result_store(e, results[i], t->shape, t->at, elements[i], inside);
  }
  emit_close(e);
  emit_line(e, "__syncthreads();");
  inside = open_sweep(e, t, &t->write, &t->read, places);
  emit_open(e, "if (%s)", inside.text ? inside.text : "true");
  for (int i = 0; i < count; ++i) {
    if (!goes_through_tile(t, results[i])) continue;
    const Expression element =
        emit_value(e, device_type(results[i]->value->type), e->lanes > 1, "tile%d[%s][%s]", i, places[0], places[1]);
    result_store(e, results[i], t->shape, t->at, element, ALWAYS);
  }
  emit_close(e);
  emit_close(e);
}

// Sizes the tile. False if no useful one fits.
static bool choose_tile(Backend *backend, const Fusion *fusion, Tiling *t) {
  int bytes = 0;
  vec_each (result, &fusion->results) bytes += goes_through_tile(t, *result) ? dtype_bytes((*result)->value->type) : 0;
  const int64_t read = power_of_two_from(backend_typical(backend, t->read.extent));
  const int64_t write = power_of_two_from(backend_typical(backend, t->write.extent));
  const int64_t count = backend_typical(backend, shape_count(t->shape));
  for (int64_t area = TILE_ELEMENTS; area >= TILE_ELEMENTS / 4; area /= 2) {
    if (area > TILE_ELEMENTS / 4 && count / area < 2 * (int64_t)backend->target.processors) continue;
    const int64_t side = area == TILE_ELEMENTS ? TILE_SIDE : TILE_SIDE / 2;
    t->read.tile = (int)min_i64(read, area / min_i64(write, side));
    t->write.tile = (int)min_i64(write, area / t->read.tile);
    if (t->write.tile * (t->read.tile + 1) * bytes <= MOST_SHARED_BYTES) return true;
  }
  return false;
}

bool emit_transpose_kernel(Context *context, Block *block, const Fusion *fusion, const Result *main,
                           const FusionSurvey *survey) {
  Backend *backend = context->backend;
  const Shape *shape = &main->value->shape;
  const Axes placed = axes_of_placement(backend, &main->at, shape);
  const Axes read = axes_select(&survey->read.order, ~0u, shape), written = axes_select(&placed, ~0u, shape);
  const int64_t count = backend_typical(backend, shape_count(shape));
  if (read.count < 2 || read.at[read.count - 1] == written.at[written.count - 1]) return false;
  if (count < FEWEST_ELEMENTS || survey->read.count < count) return false;

  Tiling t = {.shape = shape};
  const unsigned written_inner = 1u << written.at[written.count - 1];
  unsigned taken = written_inner;
  t.read = take_side(&read, shape, &taken);
  taken &= ~written_inner;
  t.write = take_side(&written, shape, &taken);
  if (!choose_tile(backend, fusion, &t)) return false;
  choose_lanes(&t.read, survey->lanes);
  choose_lanes(&t.write, (int)min_i64(16 / dtype_bytes(main->at.type), 8));

  Emitter *e = emitter_begin(context, "generic_transpose", THREADS);
  e->approximate = survey->approximate;
  emitter_reach(e, shape_count(shape));
  const Axes others = axes_select(&written, ~taken, shape);
  const Size read_tiles = size_ceil_div(t.read.extent, size_of(t.read.tile));
  const Size write_tiles = size_ceil_div(t.write.extent, size_of(t.write.tile));
  const Size blocks = size_mul(size_mul(read_tiles, write_tiles), axes_product(&others, shape));
  Index rest = index_define(e, blocks, "blockIdx.x");
  index_divide(e, rest, write_tiles, &rest, &t.write.origin);
  index_divide(e, rest, read_tiles, &rest, &t.read.origin);
  index_spread(e, rest, shape, &others, t.at);
  emit_sweeps(e, fusion, &t);
  emitter_finish(e, block, "generic.cuh", blocks, emit_text(e, "%dx%d tiles", t.read.tile, t.write.tile));
  return true;
}
