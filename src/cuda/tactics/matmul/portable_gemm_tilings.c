// The tilings of cuda/tactics/matmul/portable_gemm.cuh: which there are, what each needs, and how long it should take.
#include <math.h>

#include "cuda/tactics/matmul/portable_gemm.h"

enum { MOST_EXACT_SUMS = 64 };

// Warps down and across, and the rows and columns of each.
static const int shapes[][4] = {{1, 4, 16, 16}, {2, 2, 16, 16}, {4, 1, 16, 16}, {2, 2, 16, 32}, {2, 2, 32, 16},
                                {4, 1, 32, 16}, {2, 2, 32, 32}, {4, 1, 32, 32}, {4, 2, 32, 32}, {2, 2, 32, 64},
                                {2, 2, 64, 32}, {2, 4, 64, 32}, {4, 2, 64, 32}, {2, 2, 64, 64}, {4, 1, 64, 64},
                                {4, 2, 64, 64}, {2, 4, 64, 64}};

// A group's first column must start a vector.
static int epilogue_width(const Group *group) {
  const PortableGemm *gemm = group->detail;
  int width = (int)min_i64(max_i64(epilogue_natural_width(group), 4), 8);
  while (gemm->groups > 1 && gemm->columns.constant % width) width /= 2;
  return width;
}

static int count_registers(const Backend *backend, const Group *group, const BlockTiling *t, const BlockNeeds *n) {
  const PortableGemm *gemm = group->detail;
  const int a_chunks = (int)ceil_div(n->rows * t->step_bytes / CHUNK_BYTES, n->threads);
  const int b_chunks = (int)ceil_div(n->columns * t->step_bytes / CHUNK_BYTES, n->threads);
  const int operands = gemm->format.name ? (t->warp_rows + t->warp_columns) * 3 / 8 : t->warp_rows / 2 + 40;
  const int copying = a_chunks * (2 + gemm->spatial) + (gemm->batched ? 2 * b_chunks : 0) +
                      (backend->target.async_copies ? 0 : 4 * (a_chunks + b_chunks));
  const int ending = n->ahead * (3 + epilogue_loaded_registers(group, &gemm->epilogue, n->width)) + 4 * n->width +
                     epilogue_shared_registers(group, &gemm->epilogue, n->width);
  return t->warp_rows * t->warp_columns / 32 + (int)max_i64(operands + copying, ending) + 24 +
         (gemm->product.transposed ? 8 : 0);
}

BlockNeeds tiled_needs(const Backend *backend, const Group *group, const BlockTiling *t) {
  const PortableGemm *gemm = group->detail;
  BlockNeeds n = {.rows = t->warps_m * t->warp_rows,
                  .columns = t->warps_n * t->warp_columns,
                  .threads = 32 * t->warps_m * t->warps_n,
                  .width = epilogue_width(group)};
  const int loaded = epilogue_loaded_registers(group, &gemm->epilogue, n.width);
  n.ahead = (int)min_i64(t->warp_columns / 2 / n.width, loaded > 16 ? 1 : loaded > 8 ? 2 : 4);

  const int64_t steps = ceil_div(min_i64(size_upper_bound(tiled_chunks(gemm)), INT32_MAX) * CHUNK_BYTES, t->step_bytes);
  const int stage = (n.rows + n.columns + (gemm->b_transposed ? 8 : 0)) * t->step_bytes;
  const int slabs = n.threads / 32 * 16 * (t->warp_columns + 8) * (int)sizeof(float);
  n.shared_bytes = (int)max_i64(min_i64(t->stages, steps) * stage, slabs);
  n.registers = count_registers(backend, group, t, &n);
  n.occupancy = (int)min_i64(min_i64(PROCESSOR_REGISTERS / (n.threads * round_up(n.registers, 8)), 1024 / n.threads),
                             target_blocks_that_fit(&backend->target, n.shared_bytes));
  return n;
}

Size tiled_blocks(const PortableGemm *gemm, const BlockNeeds *needs) {
  const Size tiles =
      size_mul(size_ceil_div(gemm->rows, size_of(needs->rows)), size_ceil_div(gemm->columns, size_of(needs->columns)));
  return size_times(size_mul(tiles, gemm->parts), gemm->groups);
}

// What a processor multiplies and adds in a cycle.
static double products_per_cycle(const Target *target, const PortableGemm *gemm) {
  return gemm->format.name ? 2.0 * target->mma_rate / tiled_element_bytes(gemm) : target->simt_rate;
}

static double size_at(const Backend *backend, Size size, Bindings *bindings) {
  int64_t value;
  return (double)max_i64(size_try_eval(size, bindings, &value) ? value : backend_typical(backend, size), 1);
}

// Times are in clock cycles of one processor. Its blocks share its throughput, and hide each other's latency.
static double estimate(const Backend *backend, const Group *group, const BlockTiling *t, const BlockNeeds *n,
                       Bindings *bindings) {
  const PortableGemm *gemm = group->detail;
  const double bytes = t->step_bytes, elements = (double)n->rows * n->columns, warps = n->threads / 32.0;
  const double steps = ceil(size_at(backend, tiled_chunks(gemm), bindings) * CHUNK_BYTES / bytes);
  const double blocks = ceil(size_at(backend, tiled_blocks(gemm, n), bindings) / backend->target.processors);

  const double fetched = (n->rows + n->columns) * bytes, read = warps * (t->warp_rows + t->warp_columns) * bytes;
  const double products = elements * bytes / tiled_element_bytes(gemm) / products_per_cycle(&backend->target, gemm);
  const double step =
      cbrt(pow(products, 3) + pow((fetched + read * (gemm->format.name ? 1 : 2)) / 128, 3) + pow(fetched / 45, 3)) +
      4 * warps;
  const double step_alone = fmax(step + 90, 650.0 / (t->stages - 1));
  const double ending = elements * (0.12 + gemm->epilogue.nodes.count / 64.0);
  const double ending_alone = 1200 + ending + 6.0 * t->warp_rows;

  const double busy = blocks * (steps * step + ending + 150);
  const double waiting = ceil(blocks / n->occupancy) * (steps * step_alone + ending_alone);
  return 2.0 + cbrt(pow(busy, 3) + pow(waiting, 3)) / 1750;
}

// True if a tile half as large would still cover the extent.
static bool is_oversized(int tile, int smallest, Size extent) {
  return tile > smallest && size_upper_bound(extent) <= tile / 2;
}

void tiled_configure(Backend *backend, const Group *group, Bindings *bindings, Candidates *candidates) {
  // The bytes of K in a step, and the stages. Without asynchronous copies there are always two.
  static const int rings[][2] = {{64, 2}, {128, 2}, {64, 4}, {128, 3}, {128, 5}};
  const PortableGemm *gemm = group->detail;
  const int64_t depth = min_i64(size_upper_bound(tiled_chunks(gemm)), INT32_MAX) * CHUNK_BYTES;
  for (int i = 0; i < COUNT_OF(shapes); ++i)
    for (int ring = 0; ring < (backend->target.async_copies ? COUNT_OF(rings) : 2); ++ring) {
      const int *s = shapes[i], sums = s[2] * s[3] / 32;
      const BlockTiling t = {s[0], s[1], s[2], s[3], rings[ring][0], rings[ring][1]};
      const BlockNeeds n = tiled_needs(backend, group, &t);
      const bool needless = (t.step_bytes > 64 && depth <= 64) ||
                            (t.stages > 2 && depth <= (t.stages - 2) * t.step_bytes) || (t.stages == 5 && sums > 32) ||
                            (ring == 0 && backend->target.async_copies && depth > 256) ||
                            is_oversized(n.rows, 32, gemm->rows) || is_oversized(n.columns, 32, gemm->columns);
      if (needless || t.warp_columns > 32 * n.width || (!gemm->format.name && sums > MOST_EXACT_SUMS) ||
          n.registers > MOST_THREAD_REGISTERS || !n.occupancy)
        continue;
      Candidate candidate = {.microseconds = estimate(backend, group, &t, &n, bindings)};
      memcpy(candidate.configuration.knobs, &t, sizeof t);
      vec_push(backend->arena, &candidates->list, candidate);
    }
}
