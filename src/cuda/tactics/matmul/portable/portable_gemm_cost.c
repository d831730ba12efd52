#include "cuda/tactics/matmul/portable/portable_gemm_cost.h"

#include <math.h>

// Fitted to the tuner's timings on an H100, so that the model ranks a layer's tilings well.
const PortableGemmCosts portable_gemm_costs = {
    .product_factor = 1, // of the target's own rate
    .shared_bytes_per_cycle = 128,
    .l2_bytes_per_cycle = 45,
    .warp_step_cycles = 4,          // to issue one warp's copies
    .barrier_cycles = 90,           // in which a lone block multiplies nothing
    .pipelined_barrier_cycles = 20, // and the same, with its next fragments loaded
    .latency_cycles = 650,          // of a copy
    .slab_cycles_per_sum = 0.12,    // of an epilogue without maps
    .direct_cycles_per_sum = 0.1,
    .maps_per_cycle = 64,
    .start_cycles = 1200, // that a block waits at its start and its end
    .row_cycles = 6,      // more, for each of a warp's rows
    .block_cycles = 150,  // that it keeps the multiprocessor busy there
    .gather_cycles = 2000,
    .gathered_sums_per_cycle = 12,
    .memory_factor = 1,
    .cycles_per_us = 1750,
    .launch_us = 2,
};

// The largest when they are far apart, and a little more when they are close.
static double overlapped(double a, double b, double c) { return cbrt(a * a * a + b * b * b + c * c * c); }

// A multiprocessor's blocks share its throughput, and hide each other's latency.
double portable_gemm_microseconds(const PortableGemmCosts *c, const PortableGemmWork *w) {
  const double step =
      overlapped(w->product_cycles * c->product_factor, (w->fetched_bytes + w->read_bytes) / c->shared_bytes_per_cycle,
                 w->fetched_bytes / c->l2_bytes_per_cycle) +
      c->warp_step_cycles * w->warps;
  const double step_alone = fmax(step + (w->pipelined ? c->pipelined_barrier_cycles : c->barrier_cycles),
                                 c->latency_cycles / (w->stages - 1));
  const double each = (w->direct ? c->direct_cycles_per_sum : c->slab_cycles_per_sum) + w->maps / c->maps_per_cycle;
  const double gathered = w->pieces > 1 ? w->elements / c->gathered_sums_per_cycle : 0;
  const double ending = w->elements * each / w->pieces + 2 * gathered;
  const double ending_alone = c->start_cycles + w->elements * each + c->row_cycles * w->warp_rows +
                              (w->pieces > 1 ? c->gather_cycles + gathered * (w->pieces + 1) : 0);

  const double busy = w->blocks * (w->steps * step + ending + c->block_cycles);
  const double waiting = ceil(w->blocks / w->occupancy) * (w->steps * step_alone + ending_alone);
  return c->launch_us +
         overlapped(busy / c->cycles_per_us, waiting / c->cycles_per_us, w->memory_us * c->memory_factor);
}
