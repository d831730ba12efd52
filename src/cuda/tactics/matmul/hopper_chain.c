// The tactic that fuses a pointwise product into the one before it on Hopper: see cuda/tactics/matmul/hopper_chain.cuh.
#include <math.h>

#include "cuda/fuser.h"
#include "cuda/tactics/matmul/hopper_gemm.h"

enum { WIDEST_FOLLOWER = 256, SLAB_BYTES = 128, WORKING_REGISTERS = 36, MOST_ROW_SETS = 3 };
enum { PREFETCHED_BYTES = 32 << 10 }; // for each processor: enough to cover the latency of memory

extern const Tactic hopper_chain_tactic;

// The group's two parts are the leader and the follower.
typedef struct Chain {
  Bytes weights; // the follower's, packed on first use
} Chain;

// ---- Offering ----

static bool is_plain_gemm(const Group *group) {
  return group && group->tactic == &hopper_gemm_tactic && !((const Gemm *)group->detail)->slabs.groups;
}

static bool can_follow(const Group *leading, const Group *following) {
  const Gemm *leader = leading->detail, *follower = following->detail;
  const Product *first = leader->sum.products, *second = follower->sum.products;
  const Operand *middle = &following->inputs.items[0];
  if (follower->sum.product_count > 1 || !second->pointwise || second->columns > WIDEST_FOLLOWER) return false;
  // The follower's epilogue would read what is not stored yet.
  for (int i = 1; i < following->inputs.count; ++i)
    if (following->inputs.items[i].at.buffer == middle->at.buffer) return false;
  return leading->outputs.count == 1 && leading->outputs.items[0].value == middle->value &&
         leader->epilogue.column_axis == follower->epilogue.column_axis &&
         first->columns * dtype_bytes(middle->at.type) % 16 == 0 &&
         // The saving is the reading of the middle tensor, which a narrow one does not repay.
         first->columns > second->columns;
}

static void offer(Backend *backend, Fuser *fuser, const Group *follower) {
  const Group *leader = is_plain_gemm(follower) ? fuser_writer(fuser, &follower->inputs.items[0]) : NULL;
  if (!is_plain_gemm(leader) || !can_follow(leader, follower)) return;
  Group *group = fuser_merge(fuser, &hopper_chain_tactic, (const Group *[]){leader, follower}, 2);
  if (!group) return;
  group->first_overwritable = leader->first_overwritable;
  group->end_overwritable = leader->end_overwritable;
  group->detail = arena_new(backend->arena, Chain, 1);
  fuser_offer(fuser, group);
}

// ---- Configurations ----

static int follower_tile(const Group *follower) {
  return (int)round_up(((const Gemm *)follower->detail)->sum.products[0].columns,
                       max_i64(32, 4ll * gemm_width(follower)));
}

// Shares the room between sets of rows and the weights, whose parts take `all` bytes together.
static bool make_room(int64_t set, int64_t room, int64_t parts, int64_t all, Resources *r) {
  const bool stay = parts <= GEMM_MOST_STAGES && all + set <= room;
  const int64_t least = stay ? all : 4ll * r->stage_bytes;
  r->row_sets = (int)min_i64(max_i64((room - least) / set, 1), MOST_ROW_SETS);
  r->stages =
      (int)(stay ? parts : min_i64((room - r->row_sets * set) / r->stage_bytes, min_i64(parts - 1, GEMM_MOST_STAGES)));
  r->shared_bytes = (int)(GEMM_FIXED_BYTES + r->row_sets * set + (stay ? all : r->stages * (int64_t)r->stage_bytes));
  return stay || r->stages >= 3;
}

static bool find_resources(const Backend *backend, const Group *parts, const Tiling *t, Resources *r) {
  const Gemm *leader = parts[0].detail;
  const int width = gemm_width(&parts[0]), chunks = t->columns / 2 / width, tile = follower_tile(&parts[1]);
  const int loaded = epilogue_loaded_registers(&parts[0], &leader->epilogue, width);
  const int held = t->columns / 2 + tile / 2 + chunks * loaded +
                   (int)max_i64(4ll * chunks - 12, epilogue_shared_registers(&parts[0], &leader->epilogue, width));
  const int64_t depth = (leader->steps[0] + leader->steps[1]) * (int64_t)leader->row_bytes,
                room = gemm_shared_room(backend, t);
  *r = (Resources){.rows = 64 * t->groups, .ahead = chunks};
  if (t->columns % (8 * width) || r->rows * depth > room) return false;
  r->prefetch = loaded ? (int)ceil_div(PREFETCHED_BYTES, (int64_t)r->rows * t->occupancy * chunks * loaded * 8) : 0;
  const int64_t own = t->columns * depth, following = chunks / 4 * (int64_t)tile * SLAB_BYTES;
  const int64_t rounds = ceil_div(leader->sum.products[0].columns, t->columns);
  r->stage_bytes = (int)max_i64(own, following);
  return make_room(r->rows * depth, room, 2 * rounds, rounds * (own + following), r) &&
         gemm_share_registers(t, held - 16, r) >= held + WORKING_REGISTERS &&
         gemm_can_start(r, (int)max_i64(t->columns, tile));
}

static double estimate(Backend *backend, const Group *group, const Group *parts, const Tiling *t, const Resources *r,
                       Bindings *shapes) {
  const Gemm *leader = parts[0].detail;
  const int64_t rows = max_i64(backend_extent(backend, epilogue_rows(&leader->epilogue), shapes), 1);
  const double load = (double)ceil_div(rows, r->rows) / backend->target.processors, tile = follower_tile(&parts[1]);
  const double slabs = t->columns / 8.0 / gemm_width(&parts[0]),
               rounds = (double)ceil_div(leader->sum.products[0].columns, t->columns),
               depth = (leader->steps[0] + leader->steps[1]) * (double)leader->row_bytes;
  const double products = t->groups * (depth / 32 * gemm_wgmma_cycles(t->columns) + 2 * slabs * tile);
  const double loads = r->stages == 2 * rounds && load > 1
                           ? 0
                           : (t->columns * depth + slabs * tile * SLAB_BYTES) / 42 * fmax(fmin(load, 1), 0.5);
  const double main = 600 + rounds * (fmax(products, loads) + 200);
  const double filled = t->even ? load / ceil(load) : 1;
  const double ending = 2 * (rounds * gemm_ending_cycles(&parts[0], t, filled * r->rows * t->columns) +
                             gemm_ending_cycles(&parts[1], t, filled * r->rows * tile));
  // Tiles that are even anyway gain nothing by being cut.
  return (t->even && filled > 0.95 ? 2 : 0.5) +
         gemm_microseconds(backend, group, shapes,
                           main + ending + (ceil(load) - 1) * (t->occupancy > 1 ? 0.6 : 0.75) * (main + ending));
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
    Resources r;
    if (!find_resources(backend, parts, &t, &r)) continue;
    Candidate candidate = {.microseconds = estimate(backend, group, parts, &t, &r, shapes)};
    memcpy(candidate.configuration.knobs, &t, sizeof t);
    vec_push(backend->arena, &candidates->list, candidate);
  }
}

// ---- Emitting ----

static void write_follower(KernelWriter *k, Chain *chain, const Group *part) {
  Gemm *gemm = part->detail;
  const int width = gemm_width(part);
  gemm_pack(gemm, width);
  if (!chain->weights.size) chain->weights = gemm_pack_weights(gemm, width, SLAB_BYTES, true);
  const KernelConstant constants[] = {{"FOLLOWER_TILE", follower_tile(part)},
                                      {"FOLLOWER_WIDTH", width},
                                      {"FOLLOWER_COLUMNS", gemm->sum.products[0].columns},
                                      {"FOLLOWER_PADDED_COLUMNS", gemm_padded_columns(gemm)},
                                      {"FOLLOWER_HAS_BIAS", gemm->sum.bias_count > 0}};
  kernel_define_all(k, constants, COUNT_OF(constants));
  kernel_weights(k, "follower_weights", DTYPE_U8, chain->weights);
  kernel_weights(k, "follower_bias", DTYPE_F32, gemm->bias);
  wgmma_define(k, "follower_mma", gemm->format, follower_tile(part), true, false);
  epilogue_write_in(k, "follower", part, &gemm->epilogue, width);
  text_printf(&k->code, "typedef %s FollowerSum;\n#define FOLLOWER_OPERAND(word) %s\n",
              device_type(format_sum_type(gemm->format)),
              gemm->format.storage == DTYPE_F32 ? "round_to_tf32(float_of_bits(word))" : "(word)");
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const Tiling t = tiling_of(configuration);
  const Group parts[] = {group_part(backend, group, 0), group_part(backend, group, 1)};
  Resources r;
  ensure(find_resources(backend, parts, &t, &r));
  const Gemm *leader = parts[0].detail;
  KernelWriter *k = gemm_begin_kernel(backend, "hopper_chain", &parts[0], &t, &r);
  kernel_define(k, "ROW_SETS", r.row_sets);
  write_follower(k, group->detail, &parts[1]);
  text_printf(&k->code, "#include \"hopper_chain.cuh\"\n");
  const Size rows = epilogue_rows(&leader->epilogue),
             blocks = size_of((int64_t)backend->target.processors * t.occupancy);
  Size unit_rows = size_of(r.rows);
  if (t.even) {
    const Size some = size_max(rows, size_of(1)),
               units = size_mul(size_ceil_div(some, size_times(blocks, r.rows)), blocks);
    unit_rows = size_max(size_ceil_div(some, units), size_of(16));
  }
  kernel_int(k, "unit_rows", unit_rows);
  k->launch.grid[0] = size_min(size_ceil_div(rows, unit_rows), blocks);
  kernel_finish(k, block,
                group_label(backend, group,
                            kernel_text(k, "%s %dx%d tiles into %d columns, %d stages, %d per SM%s",
                                        leader->format.name, r.rows, t.columns, follower_tile(&parts[1]), r.stages,
                                        t.occupancy, t.even ? ", shared evenly" : "")));
}

const Tactic hopper_chain_tactic = {
    .name = "hopper_chain", .tier = TIER_HOPPER, .configure = configure, .emit = emit, .offer = offer};
