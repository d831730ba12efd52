// The tilings of portable_gemm.cuh: which there are, what each needs, and the work that the cost model weighs.
#include <math.h>

#include "cuda/fuser.h"
#include "cuda/tactics/matmul/portable/portable_gemm.h"
#include "cuda/tactics/matmul/portable/portable_gemm_cost.h"

enum { MOST_EXACT_SUMS = 64, MOST_PIECES = 8, FEWEST_PIECE_BYTES = 512 };

// ---- What a tiling needs ----

// A group's first column must start a vector.
static int epilogue_width(const Group *group, const BlockTiling *t) {
  const PortableGemm *gemm = group->detail;
  int width = (int)min_i64(max_i64(epilogue_natural_width(group), 4), t->direct ? t->warp_columns / 4 : 8);
  while (gemm->groups > 1 && gemm->columns.constant % width) width /= 2;
  return width;
}

static int row_vectors(const BlockParameters *p) {
  return p->tiling.direct ? p->tiling.warp_columns / (4 * p->width) : 1;
}

static int count_ahead(const Group *group, const BlockParameters *p) {
  enum { LOADED_REGISTERS = 32 };
  const PortableGemm *gemm = group->detail;
  const BlockTiling *t = &p->tiling;
  const int loaded = epilogue_loaded_registers(group, &gemm->epilogue, p->width) * row_vectors(p);
  if (!t->direct) return (int)min_i64(t->warp_columns / 2 / p->width, loaded > 16 ? 1 : loaded > 8 ? 2 : 4);
  return loaded ? (int)min_i64(t->warp_rows / 8, max_i64(LOADED_REGISTERS / loaded, 1)) : 1;
}

static int count_registers(const Backend *backend, const Group *group, const BlockParameters *p) {
  enum { ALWAYS = 24, FOR_PHASES = 8, EXACT_OPERANDS = 40 };
  const PortableGemm *gemm = group->detail;
  const BlockTiling *t = &p->tiling;
  const int a_chunks = (int)ceil_div(p->rows * t->step_bytes / CHUNK_BYTES, p->threads);
  const int b_chunks = (int)ceil_div(p->columns * t->step_bytes / CHUNK_BYTES, p->threads);
  const int operands = gemm->format.name ? (t->warp_rows + t->warp_columns) * (t->pipelined ? 4 : 3) / 8
                                         : t->warp_rows / 2 + EXACT_OPERANDS;
  const int copying = a_chunks * (2 + p->spatial) + (p->batched ? 2 * b_chunks : 0) +
                      (backend->target.async_copies ? 0 : 4 * (a_chunks + b_chunks));
  const int ending = p->ahead * (3 + row_vectors(p) * epilogue_loaded_registers(group, &gemm->epilogue, p->width)) +
                     4 * p->width + row_vectors(p) * epilogue_shared_registers(group, &gemm->epilogue, p->width);
  return t->warp_rows * t->warp_columns / 32 + (int)max_i64(operands + copying, ending) + ALWAYS +
         (gemm->product.transposed ? FOR_PHASES : 0);
}

static bool is_multiple(Size size, int64_t unit) { return size_divides(size, size_of(unit), NULL); }

static int64_t most_depth(const PortableGemm *gemm) {
  return min_i64(size_upper_bound(tiled_chunks(gemm)), INT32_MAX) * CHUNK_BYTES;
}

BlockParameters tiled_parameters(const Backend *backend, const Group *group, const BlockTiling *t) {
  enum { MOST_THREADS = 1024 }; // of a multiprocessor
  const PortableGemm *gemm = group->detail;
  const int size = tiled_element_bytes(gemm), per_chunk = tiled_per_chunk(gemm);
  BlockParameters p = {.tiling = *t,
                       .element_bytes = size,
                       .has_bias = gemm->sum.bias_count > 0,
                       .spatial = gemm->spatial,
                       .transposed = gemm->product.transposed && gemm->spatial,
                       .phases = gemm->batched ? 1 : (int)gemm->parts.constant,
                       .groups = (int)gemm->groups,
                       .batched = gemm->batched,
                       .b_transposed = gemm->b_transposed,
                       .shortcut_chunks = (int)tiled_shortcut_chunks(gemm),
                       .ragged = !is_multiple(gemm->channels, per_chunk) ||
                                 (gemm->b_transposed && !is_multiple(gemm->columns, per_chunk)),
                       .reread = gemm->slots > 1 && gemm->channels.constant * size <= WIDEST_STEP_BYTES,
                       .promotes = tiled_promotes(gemm),
                       .rows = t->warps_m * t->warp_rows,
                       .columns = t->warps_n * t->warp_columns,
                       .threads = 32 * t->warps_m * t->warps_n,
                       .used_stages = (int)min_i64(t->stages, ceil_div(most_depth(gemm), t->step_bytes)),
                       .whole_steps = is_multiple(gemm->channels, t->step_bytes / size),
                       .width = epilogue_width(group, t)};
  p.whole_columns = is_multiple(gemm->columns, p.columns);
  if (t->direct && p.width < 2) return p;
  p.ahead = count_ahead(group, &p);
  const int registers = count_registers(backend, group, &p);
  if (registers > MOST_THREAD_REGISTERS) return p;
  p.occupancy = (int)min_i64(min_i64(PROCESSOR_REGISTERS / round_up(registers, 8), MOST_THREADS) / p.threads,
                             target_blocks_that_fit(&backend->target, block_shared(p).bytes));
  if (t->split) p.occupancy = p.occupancy < t->split ? 0 : t->split;
  return p;
}

Size tiled_tiles(const PortableGemm *gemm, const BlockParameters *p) {
  const Size tiles =
      size_mul(size_ceil_div(gemm->rows, size_of(p->rows)), size_ceil_div(gemm->columns, size_of(p->columns)));
  return size_times(size_mul(tiles, gemm->parts), gemm->groups);
}

Size tiled_pieces(const Backend *backend, const PortableGemm *gemm, const BlockParameters *p) {
  const Size one = size_of(1), blocks = size_of((int64_t)backend->target.processors * p->tiling.split);
  if (!p->tiling.split) return one;
  const Size most =
      size_min(size_div(tiled_chunks(gemm), size_of(FEWEST_PIECE_BYTES / CHUNK_BYTES)), size_of(MOST_PIECES));
  return size_max(size_min(size_div(blocks, size_max(tiled_tiles(gemm, p), one)), most), one);
}

// ---- Estimates ----

const char *tiled_describe(Arena *arena, const PortableGemm *gemm, const BlockParameters *p) {
  const BlockTiling *t = &p->tiling;
  return arena_printf(arena, "%s %dx%d tiles, %d warps, %d stages of %d bytes, %d per SM%s%s%s",
                      gemm->format.name ? gemm->format.name : "f32", p->rows, p->columns, p->threads / 32, t->stages,
                      t->step_bytes, p->occupancy, t->pipelined ? ", pipelined" : "", t->direct ? ", direct" : "",
                      t->split ? ", K split" : "");
}

static double size_at(const Backend *backend, Size size, Bindings *shapes) {
  return (double)max_i64(backend_extent(backend, size, shapes), 1);
}

static PortableGemmWork work_of(const Backend *backend, const Group *group, const BlockParameters *p,
                                Bindings *shapes) {
  const PortableGemm *gemm = group->detail;
  const Target *target = &backend->target;
  const BlockTiling *t = &p->tiling;
  const double bytes = t->step_bytes, elements = (double)p->rows * p->columns, warps = p->threads / 32.0;
  const double pieces = size_at(backend, tiled_pieces(backend, gemm, p), shapes);
  const double rate = gemm->format.name ? 2.0 * target->mma_rate / p->element_bytes : target->simt_rate;
  const double streamed = size_at(backend, group_bytes(group), shapes) - (double)target->l2_bytes / 3;
  return (PortableGemmWork){
      .warps = warps,
      .occupancy = p->occupancy,
      .stages = t->stages,
      .pipelined = t->pipelined,
      .direct = t->direct,
      .blocks = ceil(size_at(backend, tiled_tiles(gemm, p), shapes) * pieces / target->processors),
      .pieces = pieces,
      .steps = ceil(size_at(backend, tiled_chunks(gemm), shapes) * CHUNK_BYTES / bytes / pieces),
      .product_cycles = elements * bytes / p->element_bytes / rate,
      .fetched_bytes = (p->rows + p->columns) * bytes,
      .read_bytes = warps * (t->warp_rows + t->warp_columns) * bytes * (gemm->format.name ? 1 : 2),
      .elements = elements,
      .warp_rows = t->warp_rows,
      .maps = gemm->epilogue.nodes.count,
      .memory_us = fmax(streamed, 0) / target->bytes_per_second * 1e6};
}

static Candidate estimate(Backend *backend, const Group *group, const BlockParameters *p, Bindings *shapes) {
  const double needless_us = 10; // for a split that these shapes do not use
  const PortableGemmWork w = work_of(backend, group, p, shapes);
  Candidate candidate = {.microseconds = portable_gemm_microseconds(&portable_gemm_costs, &w),
                         .unfitted = p->tiling.direct};
  if (p->tiling.split && w.pieces == 1) candidate.microseconds += needless_us;
  memcpy(candidate.configuration.knobs, &p->tiling, sizeof p->tiling);
  if (tactic_logs_costs(backend))
    tactic_log_cost(backend, group, "portable_gemm", tiled_describe(backend->arena, group->detail, p), &w, sizeof w);
  return candidate;
}

// ---- The tilings on offer ----

// Warps down and across, and the rows and columns of each. Those of 48 rows make tiles fill the card more often.
static const int shapes[][4] = {{1, 4, 16, 16}, {2, 2, 16, 16}, {4, 1, 16, 16}, {2, 2, 16, 32}, {2, 2, 32, 16},
                                {4, 1, 32, 16}, {2, 2, 32, 32}, {4, 1, 32, 32}, {4, 2, 32, 32}, {2, 2, 32, 64},
                                {2, 2, 64, 32}, {2, 4, 64, 32}, {4, 2, 64, 32}, {2, 2, 64, 64}, {4, 1, 64, 64},
                                {4, 2, 64, 64}, {2, 4, 64, 64}, {1, 4, 48, 32}, {2, 2, 48, 32}, {2, 4, 48, 32},
                                {2, 2, 48, 64}, {4, 1, 48, 64}, {4, 2, 48, 64}, {2, 4, 48, 64}};

// The bytes of K in a step, and the stages. Without asynchronous copies there are always two.
static const int rings[][2] = {{64, 2}, {128, 2}, {64, 4}, {128, 3}, {128, 5}};

// True if a tile half as large would still cover the extent.
static bool is_oversized(int tile, Size extent) {
  enum { SMALLEST = 32 };
  return tile > SMALLEST && size_upper_bound(extent) <= tile / 2;
}

static bool ring_suits(const Backend *backend, const PortableGemm *gemm, const BlockTiling *t) {
  const int64_t depth = most_depth(gemm);
  if (t->stages > 2 && (!backend->target.async_copies || depth <= (t->stages - 2ll) * t->step_bytes)) return false;
  if (t->step_bytes == 64) return t->stages > 2 || !backend->target.async_copies || depth <= 256;
  return depth > 64 && (t->stages < 5 || t->warp_rows * t->warp_columns <= (t->direct ? 48 : 32) * 32);
}

static bool is_worth_trying(const Backend *backend, const PortableGemm *gemm, const BlockParameters *p) {
  const BlockTiling *t = &p->tiling;
  if (!p->occupancy || is_oversized(p->rows, gemm->rows) || is_oversized(p->columns, gemm->columns) ||
      (!gemm->format.name && t->warp_rows * t->warp_columns / 32 > MOST_EXACT_SUMS))
    return false;
  if (!t->direct) return t->warp_columns <= 32 * p->width && (t->warp_rows != 48 || gemm->b_transposed);
  return !gemm->b_transposed && (!t->split || size_upper_bound(tiled_pieces(backend, gemm, p)) > 1);
}

void tiled_configure(Backend *backend, const Group *group, Bindings *bindings, Candidates *candidates) {
  enum { VARIANTS = 4 }; // through slabs; direct; and direct with K split for one or two blocks on each multiprocessor
  const PortableGemm *gemm = group->detail;
  for (int i = 0; i < COUNT_OF(shapes) * COUNT_OF(rings) * VARIANTS; ++i) {
    const int *shape = shapes[i / VARIANTS / COUNT_OF(rings)], *ring = rings[i / VARIANTS % COUNT_OF(rings)];
    const int variant = i % VARIANTS;
    BlockTiling t = {shape[0],
                     shape[1],
                     shape[2],
                     shape[3],
                     ring[0],
                     ring[1],
                     .direct = variant > 0,
                     .split = variant > 1 ? variant - 1 : 0};
    if (!ring_suits(backend, gemm, &t) || (t.split && t.stages == 2 && backend->target.async_copies)) continue;
    t.pipelined = t.direct && gemm->format.name && t.stages > 2 && most_depth(gemm) >= t.stages * t.step_bytes;
    const BlockParameters p = tiled_parameters(backend, group, &t);
    if (is_worth_trying(backend, gemm, &p))
      vec_push(backend->arena, &candidates->list, estimate(backend, group, &p, bindings));
  }
}
