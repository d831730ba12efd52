// The cost model of hopper_gemm.cuh. It depends on nothing else, so that tools/fit_cost_model.py can compile it alone
// and fit its constants. Both structs are therefore all doubles. Cycles are those of one multiprocessor.
#pragma once

// One tiling of one problem.
typedef struct HopperGemmWork {
  double groups, occupancy, turns, paired, split, resident, stages; // as in the kernel's parameters
  double load;                                                      // tiles for each multiprocessor
  double pieces;                                                    // that each tile of the last wave is split into
  double steps;                                                     // of one tile, or of one block's share of it
  double product_cycles;                                            // that the tensor cores need for a step
  double row_bytes, weight_bytes;                                   // that a step reads
  double elements;                                                  // of a tile, or of one block's share of it
  double moved_bytes; // that the epilogue loads and stores for each element
  double map_work;    // its operations for each element
  double waits;       // times that it waits for operands which found no registers early
  double footprint;   // all the operands' bytes, in units of L2's size
  double l2_bytes;
  double refetched_bytes; // of weights that leave L2 before they are needed again
} HopperGemmWork;

typedef struct HopperGemmCosts {
  double step_cycles, paired_step_cycles, paired_weight_users, epilogue_traffic_factor;
  double shared_l2_bytes_per_cycle, own_l2_bytes_per_cycle, l2_latency_cycles, memory_latency_cycles;
  double ending_cycles, epilogue_bytes_per_cycle, maps_per_cycle, lone_group_slowdown, wait_cycles;
  double exchange_cycles, exchanged_sums_per_cycle, gather_cycles, gathered_sums_per_cycle;
  double shared_main_factor, serial_ending_factor, cycles_per_us;
  double cached_share, memory_bytes_per_us, launch_us, full_block_us, full_split_block_us, paired_start_us;
} HopperGemmCosts;

extern const HopperGemmCosts hopper_gemm_costs;

// A narrow product waits for shared memory.
static inline double gemm_wgmma_cycles(int columns) { return columns < 64 ? 16 + columns / 4.0 : columns / 2.0; }

double hopper_gemm_main_cycles(const HopperGemmCosts *c, const HopperGemmWork *w);   // a tile's products
double hopper_gemm_ending_cycles(const HopperGemmCosts *c, const HopperGemmWork *w); // and its epilogue
// A kernel that takes so many cycles, unless memory is slower.
double hopper_gemm_bounded_microseconds(const HopperGemmCosts *c, const HopperGemmWork *w, double cycles);
double hopper_gemm_microseconds(const HopperGemmCosts *c, const HopperGemmWork *w);
