// The tactic that fuses two pointwise products on any card: see mma_chain.cuh.
#include <math.h>

#include "cuda/fuser.h"
#include "cuda/tactics/fused/pointwise.h"
#include "cuda/tactics/matmul/portable/portable_gemm.h"

#include "cuda/tactics/matmul/portable/mma_chain_parameters.cuh"

extern const Tactic mma_chain_tactic;

// The group's two parts are the leader and the follower.
typedef struct Chain {
  Link links[2];
  Bytes weights[2], biases[2]; // packed on first use
} Chain;

// ---- Offering ----

// NULL unless the group is a pointwise product on tensor cores, with a weight that is small enough to stay.
static const PortableGemm *short_product(const Backend *backend, const Group *group) {
  const PortableGemm *gemm = group && group->tactic == &mma_gemm_tactic ? group->detail : NULL;
  if (!gemm || gemm->batched || gemm->spatial || !product_is_plain(&gemm->product) || tiled_promotes(gemm)) return NULL;
  const int64_t bytes = tiled_chunks(gemm).constant * CHUNK_BYTES * gemm->columns.constant;
  return gemm->channels.constant % tiled_per_chunk(gemm) == 0 && bytes < backend->target.block_shared_bytes ? gemm
                                                                                                            : NULL;
}

static Link link_of(const Group *group, int width, int column_unit) {
  const PortableGemm *gemm = group->detail;
  return (Link){.element_bytes = tiled_element_bytes(gemm),
                .has_bias = gemm->sum.bias_count > 0,
                .chunks = (int)tiled_chunks(gemm).constant,
                .shortcut_chunks = (int)tiled_shortcut_chunks(gemm),
                .columns = (int)gemm->columns.constant,
                .padded_columns = (int)round_up(gemm->columns.constant, column_unit),
                .width = width};
}

static void offer(Backend *backend, Fuser *fuser, const Group *following) {
  const PortableGemm *follower = short_product(backend, following);
  if (!follower) return;
  const Group *leading = fuser_writer(fuser, &following->inputs.items[0]);
  const PortableGemm *leader = short_product(backend, leading);
  // The saving is the reading of the middle tensor, which a narrow one does not repay.
  if (!leader || follower->shortcut || !feeds_first_input(leading, following) ||
      leader->epilogue.column_axis != follower->epilogue.column_axis ||
      leading->outputs.items[0].at.type != follower->format.storage ||
      leader->columns.constant <= follower->columns.constant)
    return;
  Group *group = fuser_merge(fuser, &mma_chain_tactic, (const Group *[]){leading, following}, 2);
  if (!group) return;
  group->first_overwritable = leading->first_overwritable;
  group->end_overwritable = leading->end_overwritable;
  const int width = tiled_per_chunk(follower), last_width = (int)max_i64(epilogue_natural_width(following), 4);
  Chain *chain = group->detail = arena_new(backend->arena, Chain, 1);
  chain->links[0] = link_of(leading, width, ROUND_SPANS * 4 * width);
  chain->links[1] = link_of(following, last_width, 4 * last_width);
  fuser_offer(fuser, group);
}

// ---- Configurations ----

static MmaChainParameters parameters_of(const Chain *chain, Crew crew) {
  return (MmaChainParameters){crew, chain->links[0], chain->links[1]};
}

static int count_registers(const Group *leading, const MmaChainParameters *p) {
  enum { WORKING = 64 };
  const Epilogue *epilogue = &((const PortableGemm *)leading->detail)->epilogue;
  const int vectors = 2 * ROUND_SPANS, width = p->leader.width;
  const int each_block = 8 * mma_chain_shared(*p).spans + p->follower.padded_columns / 2 + 2 * width +
                         vectors * (4 + epilogue_loaded_registers(leading, epilogue, width));
  return p->crew.blocks * each_block + epilogue_shared_registers(leading, epilogue, width) + WORKING;
}

// Set by hand from an H100's timings.
static const struct {
  double shared_bytes_per_cycle, l2_bytes_per_cycle;
  double cycles_per_sum, maps_per_cycle; // of the epilogues
  double round_latency_cycles;           // that a warp waits for a round's operands
  double cycles_per_us;
} costs = {.shared_bytes_per_cycle = 128,
           .l2_bytes_per_cycle = 45,
           .cycles_per_sum = 0.06,
           .maps_per_cycle = 64,
           .round_latency_cycles = 1200,
           .cycles_per_us = 1750};

static double estimate(Backend *backend, const Group *group, const MmaChainParameters *p, Bindings *shapes) {
  const PortableGemm *leader = group->parts.items[0].group->detail;
  const MmaChainShared shared = mma_chain_shared(*p);
  const double rows = 16.0 * p->crew.blocks, warps = p->crew.warps * p->crew.occupancy;
  const double units = ceil((double)backend_extent(backend, leader->rows, shapes) / rows / backend->target.processors);
  const double products = rows * shared.bytes / 2 / backend->target.mma_rate;
  const double ending = rows * (p->leader.padded_columns + p->follower.padded_columns) *
                        (costs.cycles_per_sum + leader->epilogue.nodes.count / costs.maps_per_cycle);
  const double unit = fmax(products, shared.bytes / costs.shared_bytes_per_cycle) + ending;
  // A warp by itself has a quarter of the multiprocessor.
  const double waiting = ceil(units / warps) * (4 * unit + shared.rounds * costs.round_latency_cycles);
  const double cycles = p->crew.occupancy * shared.bytes / costs.l2_bytes_per_cycle + hypot(units * unit, waiting);
  return hypot(cycles / costs.cycles_per_us,
               streaming_microseconds(backend, (double)backend_extent(backend, group_bytes(group), shapes)));
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  static const int crews[][2] = {{4, 1}, {8, 1}, {12, 1}, {16, 1}, {20, 1}, {4, 2}, {8, 2}, {4, 3}};
  for (int i = 0; i < 2 * COUNT_OF(crews); ++i) {
    const Crew crew = {crews[i / 2][0], crews[i / 2][1], 1 + i % 2};
    const MmaChainParameters p = parameters_of(group->detail, crew);
    const int registers = (int)round_up(count_registers(group->parts.items[0].group, &p), 8);
    if (registers > MOST_THREAD_REGISTERS || registers * 32 * crew.warps * crew.occupancy > PROCESSOR_REGISTERS ||
        target_blocks_that_fit(&backend->target, mma_chain_shared(p).bytes) < crew.occupancy)
      continue;
    Candidate candidate = {.microseconds = estimate(backend, group, &p, shapes)};
    memcpy(candidate.configuration.knobs, &crew, sizeof crew);
    vec_push(backend->arena, &candidates->list, candidate);
  }
}

// ---- Emitting ----

static void pack(Chain *chain, const Group *parts, const MmaChainShared *shared) {
  for (int i = 0; i < 2; ++i) {
    const PackedLayout layout = {.step_bytes = SPAN_BYTES,
                                 .step_stride = (int64_t)chain->links[i].padded_columns * SPAN_BYTES,
                                 .row_stride = SPAN_BYTES,
                                 .swizzled = true,
                                 .thread_bytes = 16,
                                 .width = chain->links[i].width};
    chain->weights[i] =
        tiled_pack_weights(parts[i].detail, &layout, i ? shared->bytes - shared->follower : shared->follower);
    chain->biases[i] = tiled_pack_bias(parts[i].detail);
  }
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  Chain *chain = group->detail;
  const Group parts[] = {group_part(backend, group, 0), group_part(backend, group, 1)};
  const PortableGemm *leader = parts[0].detail, *follower = parts[1].detail;
  Crew crew;
  memcpy(&crew, configuration->knobs, sizeof crew);
  const MmaChainParameters p = parameters_of(chain, crew);
  const MmaChainShared shared = mma_chain_shared(p);
  if (!chain->weights[0].size) pack(chain, parts, &shared);

  KernelWriter *k = kernel_begin(backend, "mma_chain");
  kernel_parameters(k, "mma_chain_parameters.cuh", MmaChainParameters, "P", &p);
  text_printf(&k->defines, "#define MMA mma_%s\n#define FOLLOWER_MMA mma_%s\n", leader->format.name,
              follower->format.name);
  tiled_write_rows(k, &parts[0]);
  kernel_weights(k, "weights", DTYPE_U8, chain->weights[0]);
  kernel_weights(k, "bias", DTYPE_F32, chain->biases[0]);
  kernel_weights(k, "follower_weights", DTYPE_U8, chain->weights[1]);
  kernel_weights(k, "follower_bias", DTYPE_F32, chain->biases[1]);
  kernel_neighbours(k);
  epilogue_write(k, &parts[0], &leader->epilogue, p.leader.width);
  epilogue_write_in(k, "follower", &parts[1], &follower->epilogue, p.follower.width);
  text_printf(&k->code, "typedef %s Sum;\ntypedef %s FollowerSum;\n#include \"mma_chain.cuh\"\n",
              device_type(format_sum_type(leader->format)), device_type(format_sum_type(follower->format)));
  k->launch.grid[0] = size_min(size_ceil_div(leader->rows, size_of(16ll * crew.blocks)),
                               size_of((int64_t)backend->target.processors * crew.occupancy));
  k->launch.threads = 32 * crew.warps;
  k->launch.shared_bytes = shared.bytes;
  k->reads_late = tiled_shares_cache_lines(&parts[0], ROUND_SPANS * 4 * p.leader.width);
  const char *described =
      kernel_text(k, "%s %d rows into %d columns, %d warps, %d per SM, resident weights", leader->format.name,
                  16 * crew.blocks, p.follower.columns, crew.warps, crew.occupancy);
  kernel_finish(k, block, group_label(backend, group, described));
}

const Tactic mma_chain_tactic = {
    .name = "mma_chain", .tier = TIER_PORTABLE, .configure = configure, .emit = emit, .offer = offer};
