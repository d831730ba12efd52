// The cost model of portable_gemm.cuh. It depends on nothing else, so that tools/fit_cost_model.py can compile it alone
// and fit its constants. Both structs are therefore all doubles. Cycles are those of one multiprocessor.
#pragma once

// One tiling of one problem.
typedef struct PortableGemmWork {
  double warps, occupancy, stages, pipelined, direct; // as in the kernel's parameters
  double blocks;                                      // for the busiest multiprocessor
  double pieces;                                      // that each tile's K is split into
  double steps;                                       // of one block
  double product_cycles;                              // that a step's products need
  double fetched_bytes, read_bytes;                   // that a step copies into shared memory, and loads from there
  double elements, warp_rows;                         // of a tile, and of a warp's part
  double maps;                                        // of the epilogue
  double memory_us;                                   // that the operands which L2 cannot hold take to stream
} PortableGemmWork;

typedef struct PortableGemmCosts {
  double product_factor, shared_bytes_per_cycle, l2_bytes_per_cycle, warp_step_cycles;
  double barrier_cycles, pipelined_barrier_cycles, latency_cycles;
  double slab_cycles_per_sum, direct_cycles_per_sum, maps_per_cycle, start_cycles, row_cycles, block_cycles;
  double gather_cycles, gathered_sums_per_cycle;
  double memory_factor, cycles_per_us, launch_us;
} PortableGemmCosts;

extern const PortableGemmCosts portable_gemm_costs;

double portable_gemm_microseconds(const PortableGemmCosts *c, const PortableGemmWork *w);
