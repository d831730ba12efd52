// The kernel for reductions over the same axes, and the maps before, between and after them. A team of threads sweeps
// along each row once for each level of reductions. A short row is unrolled into chunks that stay in registers; a long
// one is a loop that computes its elements again. Rows that are few and long are split between blocks, and a second
// kernel combines the parts.
#include "cuda/generic/fusion.h"

enum { BLOCK = 256, LARGEST_TEAM = 1024, MOST_CHUNKS = 16, MOST_HELD = 32 };

typedef struct Geometry {
  Axes kept, reduced;
  Size rows, length;
  bool columns; // neighbouring threads and lanes have neighbouring rows, not neighbouring elements of one row
  bool small;   // all its threads run at once, so latency counts for more than registers
  int lanes, team, threads;
  int chunks; // 0 for a loop
  int splits;
} Geometry;

typedef struct RowWriter {
  Emitter *e;
  const Fusion *fusion;
  const Geometry *g;
  Shape row_shape;
  Index row, row_at[MAX_RANK];
  const char *member; // the thread's place in its team
  Expression live;    // the thread's row exists; any other repeats the last row and stores nothing
  Expression *totals; // by result
  Expression *held;   // by chunk and result
  const int *parts;   // by result: the buffer for the totals of split rows
} RowWriter;

// ---- Geometry ----

static int dividing_lanes(Size extent, int lanes) {
  while (lanes > 1 && !size_divides(extent, size_of(lanes), NULL)) lanes /= 2;
  return lanes;
}

static int last_level(const Fusion *fusion, bool of_elements) {
  int level = 0;
  vec_each (result, &fusion->results) {
    if ((*result)->role == (of_elements ? ROLE_ELEMENT : ROLE_REDUCTION)) level = (int)max_i64(level, (*result)->level);
  }
  return level;
}

static bool sweeps_once(const Fusion *fusion) { return last_level(fusion, false) == 1 && !last_level(fusion, true); }
static bool finds_position(const Node *node) { return node->as.reduce.kind >= REDUCE_ARGMIN; }
static int teams_in_block(const Geometry *g) { return g->threads / g->team; }
static Size row_vectors(const Geometry *g) { return size_div(g->rows, size_of(g->columns ? g->lanes : 1)); }
static Size length_vectors(const Geometry *g) { return size_div(g->length, size_of(g->columns ? 1 : g->lanes)); }
static Size block_count(const Geometry *g) { return size_ceil_div(row_vectors(g), size_of(teams_in_block(g))); }

static void choose_team(Backend *backend, const Fusion *fusion, Geometry *g) {
  const int64_t rows = backend_typical(backend, row_vectors(g)), length = backend_typical(backend, length_vectors(g));
  const int64_t enough_threads = backend->target.processors * (int64_t)512;
  int64_t team = 1, largest = sweeps_once(fusion) ? BLOCK : LARGEST_TEAM;
  if (g->columns) {
    largest = BLOCK / min_i64(power_of_two_from(rows), 8);
    while (!sweeps_once(fusion) && team < largest && length * g->lanes > team * MOST_HELD) team *= 2;
  } else {
    const int64_t share = g->lanes > 2 ? 4 : 8;
    team = min_i64(max_i64(power_of_two_from(ceil_div(length, share)), min_i64(power_of_two_from(length), 8)), largest);
  }
  while (team < min_i64(largest, BLOCK) && team < length && rows * team < enough_threads) team *= 2;
  g->team = (int)team;
  g->small = rows * team <= enough_threads;
  g->threads = (int)max_i64(team, g->small && !g->columns ? BLOCK / 2 : BLOCK);
}

static Geometry choose_geometry(Backend *backend, const Fusion *fusion, const FusionSurvey *survey) {
  const Shape *domain = &fusion->domain;
  Geometry g = {.columns = fusion->columns, .lanes = survey->lanes, .splits = 1};
  g.kept = axes_select(&survey->read.order, ~fusion->reduced_axes, domain);
  g.reduced = axes_select(&survey->read.order, fusion->reduced_axes, domain);
  g.rows = axes_product(&g.kept, domain);
  g.length = axes_product(&g.reduced, domain);
  vec_each (result, &fusion->results) {
    const Value *value = (*result)->value;
    // Totals that are wider than a float would take too much shared memory in lanes.
    if (g.columns && (*result)->role == ROLE_REDUCTION && dtype_bytes(value->type) > 4) g.lanes = 1;
  }
  g.lanes = dividing_lanes(g.columns ? g.rows : g.length, g.lanes);
  choose_team(backend, fusion, &g);

  const int64_t longest = size_upper_bound(length_vectors(&g)), chunks = ceil_div(max_i64(longest, 1), g.team);
  if (chunks <= MOST_CHUNKS && chunks * g.lanes <= (g.team == LARGEST_TEAM ? MOST_HELD / 2 : MOST_HELD))
    g.chunks = (int)chunks;
  const int64_t blocks = max_i64(backend_typical(backend, block_count(&g)), 1);
  const int64_t rounds = backend_typical(backend, length_vectors(&g)) / g.team, processors = backend->target.processors;
  if (sweeps_once(fusion) && !g.chunks && blocks < 2 * processors && rounds >= 64)
    g.splits = (int)min_i64(rounds / 8, 8 * processors / blocks);
  return g;
}

// Cuts the domain's axes where another shape of as many elements has a boundary. False if the two do not nest.
static bool refine_domain(Fusion *fusion, const Shape *other) {
  Size extents[2 * MAX_RANK], rest = size_of(1);
  bool reduced[2 * MAX_RANK];
  int count = 0, next = other->rank;
  for (int axis = fusion->domain.rank - 1; axis >= 0; --axis) {
    for (Size left = fusion->domain.dims[axis]; !size_is(left, 1); ++count) {
      while (size_is(rest, 1) && next) rest = other->dims[--next];
      extents[count] = size_divides(left, rest, NULL) ? rest : left;
      reduced[count] = fusion->reduced_axes >> axis & 1;
      if (count == MAX_RANK || size_is(rest, 1) || !size_divides(rest, extents[count], &rest) ||
          !size_divides(left, extents[count], &left))
        return false;
    }
  }
  fusion->domain.rank = count;
  fusion->reduced_axes = 0;
  for (int axis = 0; axis < count; ++axis) {
    fusion->domain.dims[axis] = extents[count - 1 - axis];
    fusion->reduced_axes |= (unsigned)reduced[count - 1 - axis] << axis;
  }
  return true;
}

// A row may join axes that lie apart in memory, as a group of channels and the pixels do in channels-last order. With
// those axes parted again, the threads can follow memory.
static Fusion follow_memory(Context *context, const Fusion *fusion, FusionSurvey *survey) {
  *survey = fusion_survey(context, fusion, &fusion->domain);
  const Value *read = survey->read.value;
  Fusion finer = *fusion;
  if (!read || shape_same(&read->shape, &fusion->domain)) return *fusion;
  vec_each (result, &fusion->results) {
    if ((*result)->role == ROLE_REDUCTION && finds_position((*result)->value->node)) return *fusion;
  }
  const Placement *at = table_get_pointer(&context->placements, read);
  if (strided_is_dense(&at->walk, &read->shape) ||
      !size_same(shape_count(&read->shape), shape_count(&fusion->domain)) || !refine_domain(&finer, &read->shape) ||
      !finer.reduced_axes)
    return *fusion;
  *survey = fusion_survey(context, &finer, &finer.domain);
  finer.columns = !(finer.reduced_axes >> survey->read.order.at[finer.domain.rank - 1] & 1);
  return finer;
}

bool rows_want_splitting(Backend *backend, const Fusion *fusion) {
  const Axes all = axes_in_order(fusion->domain.rank);
  const Axes kept = axes_select(&all, ~fusion->reduced_axes, &fusion->domain);
  const Axes reduced = axes_select(&all, fusion->reduced_axes, &fusion->domain);
  const int64_t rows = backend_typical(backend, axes_product(&kept, &fusion->domain));
  const int64_t length = backend_typical(backend, axes_product(&reduced, &fusion->domain));
  const int64_t blocks = fusion->columns ? rows / 32 : rows;
  return blocks < backend->target.processors / 2 && length >= (fusion->columns ? 2048 : 1 << 16);
}

// ---- Totals ----

static const char *total_type(Emitter *e, const Node *node) {
  const char *type = device_type(node->inputs[0]->type);
  return finds_position(node) ? emit_text(e, "Found<%s>", type) : type;
}

static bool lanes_are_rows(const RowWriter *w) { return w->g->columns && w->g->lanes > 1; }

static bool is_reduced_in(const Result *result, int sweep) {
  return result->role == ROLE_REDUCTION && result->level == sweep + 1;
}

static void begin_totals(RowWriter *w, int sweep) {
  Emitter *e = w->e;
  for (int i = 0; i < w->fusion->results.count; ++i) {
    if (!is_reduced_in(w->fusion->results.items[i], sweep)) continue;
    Node *node = w->fusion->results.items[i]->value->node;
    emitter_note_node(e, node);
    const char *type = total_type(e, node);
    const char *identity = finds_position(node) ? emit_text(e, "(%s{0, -1})", type)
                                                : reduction_identity(e, node->as.reduce.kind, node->inputs[0]->type);
    w->totals[i] = emit_mutable(e, type, lanes_are_rows(w), identity);
  }
}

static void add_to_total(RowWriter *w, int i, const char *term, Expression guard) {
  const ReduceAttributes *reduce = &w->fusion->results.items[i]->value->node->as.reduce;
  const char *total = w->totals[i].text;
  emit_guarded(w->e, guard, w->e->lanes > 1, "%s = %s::of(%s, %s)", total, reduction_name(reduce->kind, reduce->last),
               total, term);
}

static void combine_totals(RowWriter *w, int sweep) {
  const Geometry *g = w->g;
  for (int i = 0; i < w->fusion->results.count && g->team > 1; ++i) {
    if (!is_reduced_in(w->fusion->results.items[i], sweep)) continue;
    const ReduceAttributes *reduce = &w->fusion->results.items[i]->value->node->as.reduce;
    emit_line(w->e, "combine_across<%s, %d, %d, %d, %d, %d>(%s%s);", reduction_name(reduce->kind, reduce->last),
              g->team, g->columns ? teams_in_block(g) : 1, g->threads, w->totals[i].varies ? g->lanes : 1,
              !sweeps_once(w->fusion), w->totals[i].varies ? "" : "&", emit_array_name(w->e, w->totals[i]));
  }
}

static Expression leads_team(RowWriter *w) {
  return emit_both(w->e, w->live, emit_value(w->e, "bool", false, "%s == 0", w->member));
}

// Computes the results of a level that are one for each row, and stores them if `stores`.
static void finish_rows(RowWriter *w, int level, bool stores) {
  Emitter *e = w->e;
  for (int i = 0; i < w->fusion->results.count; ++i) {
    const Result *result = w->fusion->results.items[i];
    if (result->role == ROLE_ELEMENT || result->level != level) continue;
    Expression value = w->totals[i];
    if (result->role == ROLE_ROW) {
      value = result_compute(e, result, &w->row_shape, w->row_at, ALWAYS);
    } else {
      if (finds_position(result->value->node))
        value = emit_value(e, "i64", value.varies, "%s.position < 0 ? 0 : %s.position", value.text, value.text);
      emit_bind(e, result->value, value);
    }
    if (stores && result->stored) result_store(e, result, &w->row_shape, w->row_at, value, leads_team(w));
  }
}

// ---- Sweeps ----

static void locate(RowWriter *w, Index vector, Index *position, Index *at) {
  *position = w->g->columns ? vector : index_lanes(w->e, vector);
  memcpy(at, w->row_at, sizeof w->row_at);
  index_spread(w->e, *position, &w->fusion->domain, &w->g->reduced, at);
}

// `elements` has those that earlier sweeps left in registers, and gets the rest.
static void visit(RowWriter *w, int sweep, Index vector, Expression guard, Expression *elements) {
  Emitter *e = w->e;
  Index position, at[MAX_RANK];
  locate(w, vector, &position, at);
  for (int i = 0; i < w->fusion->results.count; ++i) {
    const Result *result = w->fusion->results.items[i];
    if (result->role == ROLE_ELEMENT && result->level <= sweep) {
      if (!elements[i].text) elements[i] = result_compute(e, result, &w->fusion->domain, at, guard);
      if (result->defines) emit_bind(e, result->value, elements[i]);
    }
    if (!is_reduced_in(result, sweep)) continue;
    const Node *node = result->value->node;
    const char *term = result_term(e, result, &w->fusion->domain, at, guard).text;
    if (finds_position(node))
      term = emit_text(e, "%s{%s, (i64)%s}", total_type(e, node), term, index_text(e, position).text);
    add_to_total(w, i, term, guard);
  }
}

static void store_elements(RowWriter *w, int sweep, Index vector, Expression guard, const Expression *elements) {
  Index position, at[MAX_RANK];
  locate(w, vector, &position, at);
  for (int i = 0; i < w->fusion->results.count; ++i) {
    const Result *result = w->fusion->results.items[i];
    if (result->role == ROLE_ELEMENT && result->level == sweep && result->stored)
      result_store(w->e, result, &w->fusion->domain, at, elements[i], emit_both(w->e, w->live, guard));
  }
}

static void sweep_in_registers(RowWriter *w, int sweep) {
  Emitter *e = w->e;
  const Geometry *g = w->g;
  const Size vectors = length_vectors(g);
  for (int stores = 0; stores < 2; ++stores) {
    for (int chunk = 0; chunk < g->chunks; ++chunk) {
      const Index vector = index_define(e, vectors, "%s + %d", w->member, chunk * g->team);
      const Expression guard =
          size_lower_bound(vectors) >= (chunk + 1) * (int64_t)g->team
              ? ALWAYS
              : emit_value(e, "bool", false, "%s < %s", index_text(e, vector).text, emit_size(e, vectors));
      Expression *elements = w->held + (ptrdiff_t)chunk * w->fusion->results.count;
      if (stores)
        store_elements(w, sweep, vector, guard, elements);
      else
        visit(w, sweep, vector, guard, elements);
    }
  }
}

static Index open_team_loop(RowWriter *w, Size extent, int splits) {
  Emitter *e = w->e;
  const char *start = splits > 1 ? emit_text(e, "blockIdx.y * %d + %s", w->g->team, w->member) : w->member;
  emit_line(e, "#pragma unroll 4");
  emit_open(e, "for (Index i = %s; i < %s; i += %d)", start, emit_size(e, extent), w->g->team * splits);
  return index_define(e, extent, "i");
}

static void sweep_in_loop(RowWriter *w, int sweep) {
  const Index vector = open_team_loop(w, length_vectors(w->g), w->g->splits);
  Expression *elements = arena_new(w->e->arena, Expression, w->fusion->results.count);
  visit(w, sweep, vector, ALWAYS, elements);
  store_elements(w, sweep, vector, ALWAYS, elements);
  emit_close(w->e);
}

// ---- Kernels ----

static RowWriter begin_rows(Context *context, const Fusion *fusion, const Geometry *g, const FusionSurvey *survey,
                            const char *name) {
  Emitter *e = emitter_begin(context, name, g->threads);
  e->approximate = survey->approximate;
  e->hoists = g->small && g->threads <= BLOCK && g->chunks * g->lanes <= MOST_HELD / 2;
  emitter_reach(e, shape_count(&fusion->domain));
  emitter_reach(e, size_times(g->rows, g->splits));
  emitter_set_lanes(e, g->lanes);
  RowWriter w = {.e = e, .fusion = fusion, .g = g, .row_shape = fusion->domain};
  for (int axis = 0; axis < w.row_shape.rank; ++axis)
    if (fusion->reduced_axes >> axis & 1) w.row_shape.dims[axis] = size_of(1);
  w.totals = arena_new(e->arena, Expression, fusion->results.count);
  w.held = arena_new(e->arena, Expression, fusion->results.count * g->chunks);

  const int teams = teams_in_block(g), divisor = g->columns ? teams : g->team;
  w.member = emit_value(e, "Index", false, "threadIdx.x %c %d", g->columns ? '/' : '%', divisor).text;
  const char *vector = emit_value(e, "Index", false, "(Index)blockIdx.x * %d + threadIdx.x %c %d", teams,
                                  g->columns ? '%' : '/', divisor)
                           .text;
  const Size vectors = row_vectors(g);
  if (!size_divides(vectors, size_of(teams), NULL)) {
    w.live = emit_value(e, "bool", false, "%s < %s", vector, emit_size(e, vectors));
    vector = emit_text(e, "%s ? %s : %s - 1", w.live.text, vector, emit_size(e, vectors));
  }
  w.row = index_define(e, vectors, "%s", vector);
  if (g->columns) w.row = index_lanes(e, w.row);
  index_spread(e, w.row, &fusion->domain, &g->kept, w.row_at);
  return w;
}

// The total that a split of the thread's row has in memory.
static const char *part_of_total(RowWriter *w, int i, const char *split, Access access) {
  Emitter *e = w->e;
  const char *bytes = kernel_address(e->k, NULL, DTYPE_U8, (Address){.buffer = w->parts[i]}, access);
  return emit_text(e, "((%s *)%s)[%s * %s + %s]", total_type(e, w->fusion->results.items[i]->value->node), bytes, split,
                   emit_size(e, w->g->rows), index_text(e, w->row).text);
}

static void emit_split_rows(Context *context, Block *block, const Fusion *fusion, const Geometry *g,
                            const FusionSurvey *survey) {
  const int count = fusion->results.count;
  int *parts = arena_new(context->arena, int, count);
  RowWriter w = begin_rows(context, fusion, g, survey, "generic_reduce_parts");
  w.parts = parts;
  finish_rows(&w, 0, false);
  begin_totals(&w, 0);
  sweep_in_loop(&w, 0);
  combine_totals(&w, 0);
  for (int i = 0; i < count; ++i) {
    const Value *value = fusion->results.items[i]->value;
    if (fusion->results.items[i]->role != ROLE_REDUCTION) continue;
    const int64_t bytes = finds_position(value->node) ? 16 : dtype_bytes(value->type);
    parts[i] = scratch_buffer(context->backend, block, size_times(g->rows, g->splits * bytes));
    emit_guarded(w.e, leads_team(&w), w.totals[i].varies, "%s = %s",
                 part_of_total(&w, i, "(Index)blockIdx.y", ACCESS_WRITE), w.totals[i].text);
  }
  w.e->k->launch.grid[1] = size_of(g->splits);
  emitter_finish(w.e, block, "generic.cuh", block_count(g), emit_text(w.e, "%d parts", g->splits));

  Geometry last = *g;
  if (!g->columns) last.lanes = 1;
  w = begin_rows(context, fusion, &last, survey, "generic_reduce");
  w.parts = parts;
  finish_rows(&w, 0, true);
  begin_totals(&w, 0);
  const Index split = open_team_loop(&w, size_of(g->splits), 1);
  for (int i = 0; i < count; ++i)
    if (fusion->results.items[i]->role == ROLE_REDUCTION)
      add_to_total(&w, i, part_of_total(&w, i, index_text(w.e, split).text, ACCESS_READ), ALWAYS);
  emit_close(w.e);
  combine_totals(&w, 0);
  finish_rows(&w, 1, true);
  emitter_finish(w.e, block, "generic.cuh", block_count(&last), "of parts");
}

void emit_row_kernel(Context *context, Block *block, const Fusion *given) {
  FusionSurvey survey;
  const Fusion arranged = follow_memory(context, given, &survey), *fusion = &arranged;
  const Geometry g = choose_geometry(context->backend, fusion, &survey);
  if (g.splits > 1) {
    emit_split_rows(context, block, fusion, &g, &survey);
    return;
  }
  RowWriter w = begin_rows(context, fusion, &g, &survey, "generic_reduce");
  const int levels = last_level(fusion, false);
  for (int level = 0; level <= levels; ++level) {
    finish_rows(&w, level, true);
    if (level == levels && last_level(fusion, true) < level) break;
    begin_totals(&w, level);
    (g.chunks ? sweep_in_registers : sweep_in_loop)(&w, level);
    combine_totals(&w, level);
  }
  emitter_finish(w.e, block, "generic.cuh", block_count(&g),
                 emit_text(w.e, "%s, teams of %d, %d lanes%s", g.columns ? "columns" : "rows", g.team, g.lanes,
                           g.chunks ? ", in registers" : ""));
}
