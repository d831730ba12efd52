#include "cuda/tactics/matmul/hopper_gemm_cost.h"

#include <math.h>

// Fitted to the tuner's timings on an H100, so that the model ranks a layer's tilings well.
const HopperGemmCosts hopper_gemm_costs = {
    .step_cycles = 40,                 // to wait for a stage and release it
    .paired_step_cycles = 163,         // more in a pair, whose blocks wait for each other
    .paired_weight_users = 1.25,       // the share of the weights' traffic that multicast saves, as a divisor
    .epilogue_traffic_factor = 4.1,    // what a byte of the epilogue costs L2, beside a byte of an operand
    .shared_l2_bytes_per_cycle = 70.5, // to one multiprocessor, while all are busy
    .own_l2_bytes_per_cycle = 103,     // and while it is alone
    .l2_latency_cycles = 764,          // of a TMA load
    .memory_latency_cycles = 1470,     // more, if it misses
    .ending_cycles = 316,              // to drain the products, and start an epilogue
    .epilogue_bytes_per_cycle = 76,
    .maps_per_cycle = 560,
    .lone_group_slowdown = 0.26, // of an epilogue that one warpgroup runs by itself
    .wait_cycles = 1100,         // for operands that the epilogue loads late
    .exchange_cycles = 307,      // of sums within a cluster
    .exchanged_sums_per_cycle = 5.7,
    .gather_cycles = 2000, // of sums through L2
    .gathered_sums_per_cycle = 12,
    .shared_main_factor = 1.86,   // how long products take while another tile shares the multiprocessor
    .serial_ending_factor = 1.25, // and an epilogue that nothing overlaps
    .cycles_per_us = 2000,
    .cached_share = 0.34, // of L2, which keeps operands from one kernel to the next
    .memory_bytes_per_us = 2.8e6,
    .launch_us = 1,
    .full_block_us = 0.23, // a block that fills its multiprocessor keeps the next kernel from starting early there
    .full_split_block_us = 0.32,
    .paired_start_us = 0.2,
};

// The larger of two times when they are far apart, and a little more when they are close.
static double overlapped(double a, double b, double sharpness) {
  return pow(pow(a, sharpness) + pow(b, sharpness), 1 / sharpness);
}

double hopper_gemm_main_cycles(const HopperGemmCosts *c, const HopperGemmWork *w) {
  const double sharing = fmin(ceil(w->load), w->occupancy);
  const double products = w->product_cycles + c->step_cycles / sharing + w->paired * c->paired_step_cycles;
  const double weight_users = w->paired ? c->paired_weight_users : w->resident ? fmax(w->load / w->occupancy, 1) : 1;
  const double fetched = w->row_bytes + w->weight_bytes / weight_users;
  const double traffic = fetched + c->epilogue_traffic_factor * w->moved_bytes * w->elements / w->steps;
  const double loads =
      fmax(traffic / c->shared_l2_bytes_per_cycle * fmin(w->load, 1), fetched / c->own_l2_bytes_per_cycle);
  const double latency = c->l2_latency_cycles + c->memory_latency_cycles * fmin(w->footprint, 1);
  return w->steps * overlapped(overlapped(products, loads, 2), latency / sharing / (w->stages - 1), 4);
}

double hopper_gemm_ending_cycles(const HopperGemmCosts *c, const HopperGemmWork *w) {
  const double each = w->moved_bytes / c->epilogue_bytes_per_cycle + w->map_work / c->maps_per_cycle;
  const double exchange = w->split > 1 ? c->exchange_cycles + w->elements * w->split / c->exchanged_sums_per_cycle : 0;
  return c->ending_cycles + w->elements * each * (1 + c->lone_group_slowdown / (w->turns ? 1 : w->groups)) + exchange +
         c->wait_cycles * w->waits;
}

double hopper_gemm_bounded_microseconds(const HopperGemmCosts *c, const HopperGemmWork *w, double cycles) {
  const double streamed = fmax(w->footprint - c->cached_share, 0) * w->l2_bytes + w->refetched_bytes;
  return c->launch_us + overlapped(cycles / c->cycles_per_us, streamed / c->memory_bytes_per_us, 3);
}

double hopper_gemm_microseconds(const HopperGemmCosts *c, const HopperGemmWork *w) {
  const double main = hopper_gemm_main_cycles(c, w), ending = hopper_gemm_ending_cycles(c, w);
  const double workers = w->turns ? w->groups : w->occupancy;
  const double further = workers > 1 ? fmax(main, (c->shared_main_factor * main + ending) / workers)
                                     : main + c->serial_ending_factor * ending;
  double cycles = main + ending + (ceil(w->load) - 1) * further;
  if (w->pieces > 1)
    cycles +=
        c->gather_cycles + w->elements * (w->pieces + 1) / c->gathered_sums_per_cycle - main * (1 - 1 / w->pieces);
  const double full_block = w->occupancy > 1 ? 0 : w->split > 1 ? c->full_split_block_us : c->full_block_us;
  return w->paired * c->paired_start_us + full_block + hopper_gemm_bounded_microseconds(c, w, cycles);
}
