// The tactic that fuses a pointwise product into the one before it on Hopper: see cuda/tactics/matmul/hopper_chain.cuh.
// A chain has two layers, since taking in a bottleneck's 3x3 convolution as a third is no faster on an H100.
#include <math.h>

#include "cuda/fuser.h"
#include "cuda/tactics/fused/pointwise.h"
#include "cuda/tactics/matmul/hopper_gemm.h"
#include "cuda/tactics/matmul/hopper_gemm_cost.h"

#include "cuda/tactics/matmul/hopper_chain_parameters.cuh"

enum { WIDEST_FOLLOWER = 256, WORKING_REGISTERS = 36 };
enum { PREFETCHED_BYTES = 32 << 10 }; // for each processor: enough to cover the latency of memory

extern const Tactic hopper_chain_tactic;

// The group's two parts are the leader and the follower.
typedef struct Chain {
  Bytes weights; // the follower's, packed on first use
} Chain;

// ---- Offering ----

static bool is_plain_gemm(const Group *group) {
  const Gemm *gemm = group && group->tactic == &hopper_gemm_tactic ? group->detail : NULL;
  return gemm && product_is_plain(gemm->sum.products) && !gemm_promotion(gemm);
}

static bool can_follow(const Group *leading, const Group *following) {
  const Gemm *leader = leading->detail, *follower = following->detail;
  const Product *first = leader->sum.products, *second = follower->sum.products;
  const Operand *middle = &following->inputs.items[0];
  if (follower->sum.product_count > 1 || !second->pointwise || second->columns > WIDEST_FOLLOWER) return false;
  return feeds_first_input(leading, following) && leader->epilogue.column_axis == follower->epilogue.column_axis &&
         first->columns * dtype_bytes(middle->at.type) % 16 == 0 &&
         gemm_width(leading) * dtype_bytes(middle->at.type) == 16 &&
         // The saving is the reading of the middle tensor, which a narrow one does not repay.
         first->columns > second->columns;
}

static void offer(Backend *backend, Fuser *fuser, const Group *follower) {
  const Group *leader = is_plain_gemm(follower) ? fuser_writer(fuser, &follower->inputs.items[0]) : NULL;
  if (!leader || !is_plain_gemm(leader) || !can_follow(leader, follower)) return;
  Group *group = fuser_merge(fuser, &hopper_chain_tactic, (const Group *[]){leader, follower}, 2);
  if (!group) return;
  group->first_overwritable = leader->first_overwritable;
  group->end_overwritable = leader->end_overwritable;
  group->detail = arena_new(backend->arena, Chain, 1);
  fuser_offer(fuser, group);
}

// ---- Configurations ----

typedef struct ChainResources {
  GemmParameters leader;
  ChainParameters chain;
} ChainResources;

// Shares the room between sets of rows and stages of weights.
static bool make_room(int64_t room, ChainResources *r) {
  enum { USUAL_STAGES = 4, FEWEST_STAGES = 3 };
  const ChainShared empty = chain_shared(r->leader, r->chain);
  const int64_t parts = 2ll * empty.rounds, all = (int64_t)empty.rounds * (empty.leader_bytes + empty.follower_bytes);
  room -= empty.bytes;
  const bool stay = parts <= GEMM_MOST_STAGES && all + empty.set_bytes <= room;
  const int64_t least = stay ? all : (int64_t)USUAL_STAGES * empty.stage_bytes;
  const int64_t sets = min_i64(max_i64((room - least) / empty.set_bytes, 1), CHAIN_MOST_ROW_SETS);
  const int64_t stages =
      min_i64((room - sets * empty.set_bytes) / empty.stage_bytes, min_i64(parts - 1, GEMM_MOST_STAGES));
  r->chain.row_sets = (int)sets;
  r->leader.stages = (int)(stay ? parts : stages);
  return stay || stages >= FEWEST_STAGES;
}

static ChainParameters follower_of(const Group *part) {
  const Gemm *gemm = part->detail;
  const int width = gemm_width(part);
  return (ChainParameters){.element_bytes = dtype_bytes(gemm->format.storage),
                           .has_bias = gemm->sum.bias_count > 0,
                           .columns = (int)gemm->columns.constant,
                           .padded_columns = (int)gemm_padded_columns(gemm),
                           .tile = (int)round_up(gemm->columns.constant, max_i64(32, 4ll * width)),
                           .width = width};
}

// Only 8-bit layers have enough constants to be worth a table.
static int table_words(const Group *part, int width) {
  const Gemm *gemm = part->detail;
  if (!format_is_8_bit(gemm->format) || width != 16 || !epilogue_shares_weights_only(part, &gemm->epilogue)) return 0;
  return epilogue_shared_registers(part, &gemm->epilogue, width) / 4;
}

static bool find_resources(const Backend *backend, const Group *parts, const Tiling *t, ChainResources *r) {
  const Gemm *leader = parts[0].detail;
  GemmParameters *p = &r->leader;
  *r = (ChainResources){gemm_problem(backend, &parts[0], t), follower_of(&parts[1])};
  const int chunks = p->ahead = t->columns / 2 / p->width;
  const int loaded = epilogue_loaded_registers(&parts[0], &leader->epilogue, p->width);
  const int held = t->columns / 2 + r->chain.tile / 2 + chunks * loaded +
                   (int)max_i64(4ll * chunks - 12, epilogue_shared_registers(&parts[0], &leader->epilogue, p->width));
  const int64_t depth = (leader->steps[0] + leader->steps[1]) * (int64_t)leader->step_bytes;
  const int room = gemm_shared_room(backend, t);
  if (t->columns % (8 * p->width) || p->rows * depth > room) return false;
  p->prefetch = loaded ? (int)ceil_div(PREFETCHED_BYTES, (int64_t)p->rows * t->occupancy * chunks * loaded * 8) : 0;
  r->chain.table_words[0] = table_words(&parts[0], p->width);
  r->chain.table_words[1] = table_words(&parts[1], r->chain.width);
  return make_room(room, r) && gemm_share_registers(held - 16, p) >= held + WORKING_REGISTERS &&
         gemm_can_start(p, (int)max_i64(t->columns, r->chain.tile));
}

// The epilogues and the memory are weighed as in a lone GEMM. The rest is set by hand from an H100's timings.
static const struct {
  double unit_cycles, round_cycles, weight_bytes_per_cycle;
  double ending_factor;                                // no products run under a chain's epilogues
  double further_unit_share, further_share_of_several; // of the first unit's time, for one block or more on an SM
  double start_us, needless_cut_us;
} costs = {.unit_cycles = 600,
           .round_cycles = 200,
           .weight_bytes_per_cycle = 42,
           .ending_factor = 2,
           .further_unit_share = 0.75,
           .further_share_of_several = 0.6,
           .start_us = 0.5,
           .needless_cut_us = 1.5};

static double estimate(Backend *backend, const Group *group, const Group *parts, const ChainResources *r,
                       Bindings *shapes) {
  const Gemm *leader = parts[0].detail;
  const GemmParameters *p = &r->leader;
  const Tiling *t = &p->tiling;
  const ChainShared shared = chain_shared(*p, r->chain);
  const int64_t rows = max_i64(backend_extent(backend, epilogue_rows(&leader->epilogue), shapes), 1);
  const double load = (double)ceil_div(rows, p->rows) / backend->target.processors, tile = r->chain.tile;
  const double slices = (p->first.steps + p->second.steps) * p->step_bytes / 32.0;
  const double products = t->groups * (slices * gemm_wgmma_cycles(t->columns) + 2 * shared.slabs * tile);
  const double fetched = shared.weights_stay && load > 1 ? 0 : shared.leader_bytes + shared.follower_bytes;
  const double loads = fetched / costs.weight_bytes_per_cycle * fmax(fmin(load, 1), 0.5);
  const double filled = t->even ? load / ceil(load) : 1;
  const double ending = shared.rounds * gemm_ending_cycles(&parts[0], t, filled * p->rows * t->columns) +
                        gemm_ending_cycles(&parts[1], t, filled * p->rows * tile);
  const double unit =
      costs.unit_cycles + shared.rounds * (fmax(products, loads) + costs.round_cycles) + costs.ending_factor * ending;
  const double further = t->occupancy > 1 ? costs.further_share_of_several : costs.further_unit_share;
  // Tiles that are even anyway gain nothing by being cut.
  return costs.start_us + (t->even && filled > 0.95 ? costs.needless_cut_us : 0) +
         gemm_microseconds(backend, group, shapes, unit + (ceil(load) - 1) * further * unit);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  static const int crews[][2] = {{1, 1}, {1, 2}, {1, 3},
                                 {2, 1}, {2, 2}, {3, 1}}; // warpgroups, blocks for each processor
  const Group parts[] = {group_part(backend, group, 0), group_part(backend, group, 1)};
  for (int i = 0; i < 6 * COUNT_OF(crews); ++i) {
    const Tiling t = {.groups = crews[i / 6][0],
                      .blocks = 1,
                      .columns = 32 << i % 3,
                      .occupancy = crews[i / 6][1],
                      .split = 1,
                      .even = i / 3 % 2};
    ChainResources r;
    if (!find_resources(backend, parts, &t, &r)) continue;
    Candidate candidate = {.microseconds = estimate(backend, group, parts, &r, shapes)};
    memcpy(candidate.configuration.knobs, &t, sizeof t);
    vec_push(backend->arena, &candidates->list, candidate);
  }
}

// ---- Emitting ----

static void write_follower(KernelWriter *k, Chain *chain, const Group *part, const ChainParameters *p) {
  const Gemm *gemm = part->detail;
  if (!chain->weights.size) chain->weights = gemm_pack_weights(gemm, p->width, CHAIN_SLAB_BYTES, 16);
  kernel_parameters(k, "hopper_chain_parameters.cuh", ChainParameters, "CHAIN", p);
  kernel_weights(k, "follower_weights", DTYPE_U8, chain->weights);
  kernel_weights(k, "follower_bias", DTYPE_F32, gemm_pack(gemm, p->width)->bias);
  wgmma_define(k, "follower_mma", gemm->format, p->tile, true, false);
  epilogue_write_in(k, "follower", part, &gemm->epilogue, p->width);
  text_printf(&k->code, "typedef %s FollowerSum;\n", device_type(format_sum_type(gemm->format)));
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  enum { FEWEST_UNIT_ROWS = 16 };
  const Tiling t = tiling_of(configuration);
  const Group parts[] = {group_part(backend, group, 0), group_part(backend, group, 1)};
  ChainResources r;
  ensure(find_resources(backend, parts, &t, &r));
  const Gemm *leader = parts[0].detail;
  KernelWriter *k = gemm_begin_kernel(backend, "hopper_chain", &parts[0], &r.leader);
  write_follower(k, group->detail, &parts[1], &r.chain);
  text_printf(&k->code, "#include \"hopper_chain.cuh\"\n");
  const Size rows = epilogue_rows(&leader->epilogue),
             blocks = size_of((int64_t)backend->target.processors * t.occupancy);
  Size unit_rows = size_of(r.leader.rows);
  if (t.even) {
    const Size some = size_max(rows, size_of(1)),
               units = size_mul(size_ceil_div(some, size_times(blocks, r.leader.rows)), blocks);
    unit_rows = size_max(size_ceil_div(some, units), size_of(FEWEST_UNIT_ROWS));
  }
  kernel_int(k, "unit_rows", unit_rows);
  k->launch.grid[0] = size_min(size_ceil_div(rows, unit_rows), blocks);
  k->launch.shared_bytes = chain_shared(r.leader, r.chain).bytes;
  kernel_finish(k, block,
                group_label(backend, group,
                            kernel_text(k, "%s %dx%d tiles into %d columns, %d stages, %d per SM%s",
                                        leader->format.name, r.leader.rows, t.columns, r.chain.tile, r.leader.stages,
                                        t.occupancy, t.even ? ", shared evenly" : "")));
}

const Tactic hopper_chain_tactic = {
    .name = "hopper_chain", .tier = TIER_HOPPER, .configure = configure, .emit = emit, .offer = offer};
