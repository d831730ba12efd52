// The tactic that fuses a pointwise product into the one before it on Hopper: see kernels/hopper_chain.cuh.
#include <math.h>

#include "cuda/hopper_chain.h"

enum {
  WIDEST_FOLLOWER = 256,
  SLAB_BYTES = 128,
  SEARCH_DEPTH = 16,
  WORKING_REGISTERS = 36,
  MOST_ROW_SETS = 3,
  MOST_BARRIER_PAIRS = 16
};
enum { PREFETCHED_BYTES = 32 << 10 }; // for each processor: enough to cover the latency of memory

// The group's inputs are the leader's and then the follower's, less the one between them; its outputs are the
// leader's one and then the follower's.
typedef struct Chain {
  Group leader, follower;

} Chain;

// ---- Claiming ----

static Node *product_behind(Value *value, Group *const *owners, int depth, int *visits) {
  Node *node = value->node, *latest = NULL;
  if (owners[node->id] || !depth || --*visits < 0) return NULL;
  if (node->op == OP_CONV || node->op == OP_MATMUL) return node;
  for (int i = 0; node->op == OP_MAP && i < node->input_count; ++i) {
    Node *found = product_behind(node->inputs[i], owners, depth - 1, visits);
    if (found && (!latest || found->position > latest->position)) latest = found;
  }
  return latest;
}

Node *chain_product_behind(Value *value, Group *const *owners) {
  return product_behind(value, owners, SEARCH_DEPTH, &(int){4 * SEARCH_DEPTH});
}

static void lend_nodes(Group *const *owners, const Group *group, Group *owner) {
  for (int i = 0; group && i < group->nodes.count; ++i) ((Group **)owners)[group->nodes.items[i]->id] = owner;
}

bool chain_claim_part(Backend *backend, Node *anchor, Group *const *owners, Group *taken, Group *part) {
  *part = (Group){.tactic = &hopper_gemm_tactic, .anchor = anchor};
  lend_nodes(owners, taken, taken);
  const bool claimed = anchor && hopper_gemm_tactic.claim(backend, anchor, owners, part);
  lend_nodes(owners, taken, NULL);
  return claimed && !((const Gemm *)part->detail)->slabs.groups;
}

static int end_of(const Group *group) { return group->nodes.items[group->nodes.count - 1]->position; }

// The leader's result is written when the follower runs, so its other readers must come after that.
static bool may_wait(const Value *middle, Group *follower, Group *const *owners) {
  bool later = true;
  lend_nodes(owners, follower, follower);
  for_each_use (use, middle) {
    const Group *owner = owners[use->node->id];
    later &= owner == follower || (owner ? end_of(owner) : use->node->position) >= end_of(follower);
  }
  lend_nodes(owners, follower, NULL);
  for (int i = 1; i < follower->inputs.count; ++i) later &= follower->inputs.items[i].value != middle;
  return later;
}

static bool claim_leader(Backend *backend, Group *const *owners, Chain *chain) {
  Value *middle = chain->follower.inputs.items[0].value;
  const Gemm *follower = chain->follower.detail;
  if (middle->storage != follower->format.storage || !may_wait(middle, &chain->follower, owners) ||
      !chain_claim_part(backend, chain_product_behind(middle, owners), owners, &chain->follower, &chain->leader))
    return false;
  const Gemm *leader = chain->leader.detail;
  return chain->leader.outputs.count == 1 && chain->leader.outputs.items[0].value == middle &&
         leader->epilogue.column_axis == follower->epilogue.column_axis &&
         leader->sum.products[0].columns * dtype_bytes(middle->storage) % 16 == 0 &&
         // The saving is the reading of the middle tensor, which a narrow one does not repay.
         leader->sum.products[0].columns > follower->sum.products[0].columns;
}

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  Chain chain = {0};
  if (!chain_claim_part(backend, anchor, owners, NULL, &chain.follower)) return false;
  const LinearSum *sum = &((const Gemm *)chain.follower.detail)->sum;
  if (sum->product_count > 1 || !sum->products[0].pointwise || sum->products[0].columns > WIDEST_FOLLOWER) return false;

  // Alone, the follower could write straight into a concatenation, which saves more.
  for_each_use (use, chain.follower.outputs.items[0].value) {
    if (use->node->op == OP_CONCAT) return false;
  }

  if (!claim_leader(backend, owners, &chain)) return false;

  const Group *parts[] = {&chain.leader, &chain.follower};
  for (int p = 0; p < 2; ++p) {
    vec_each (node, &parts[p]->nodes) group_add_node(backend, group, *node);
    for (int i = p; i < parts[p]->inputs.count; ++i)
      vec_push(backend->arena, &group->inputs, parts[p]->inputs.items[i]);
    vec_each (output, &parts[p]->outputs) vec_push(backend->arena, &group->outputs, *output);
  }
  group->outputs.items[0].demand = chain.follower.inputs.items[0].demand;
  group->outputs.items[0].internal = group->outputs.items[0].value->use_count == 1;
  for (int i = 1; i < group->outputs.count; ++i)
    group->outputs.items[i].demand.type = group->outputs.items[i].value->storage;
  group->first_overwritable = chain.leader.first_overwritable;
  group->end_overwritable = chain.leader.end_overwritable;
  group->detail = arena_copy(backend->arena, &chain, sizeof chain);
  return true;
}

static void divide(Backend *backend, const Group *group, Group parts[2]) {
  const Chain *chain = group->detail;
  const int first_count = chain->leader.inputs.count;
  parts[0] = chain->leader;
  parts[0].inputs.items = group->inputs.items;
  Operand middle = group->outputs.items[0];
  middle.internal = false;
  parts[0].outputs.items = operands_with_first(backend, middle, NULL, 1);
  parts[1] = chain->follower;
  parts[1].inputs.items =
      operands_with_first(backend, middle, group->inputs.items + first_count, parts[1].inputs.count);
  parts[1].outputs.items = group->outputs.items + 1;
}

// ---- Configurations ----

static int follower_tile(const Group *follower) {
  return (int)round_up(((const Gemm *)follower->detail)->sum.products[0].columns,
                       max_i64(32, 4ll * gemm_width(follower)));
}

// With a head, a set of rows is one of its strips, and all the weights must stay. `all` is the bytes of all the parts.
static bool make_room_for_head(const Gemm *head, int64_t room, int64_t parts, int64_t all, Resources *r) {
  const int64_t strip = round_up((r->rows + head->strips.reach) * (int64_t)head->row_bytes, 1024),
                weights = head->steps[0] * gemm_padded_columns(head) * head->row_bytes + all;
  if (parts > GEMM_MOST_STAGES || weights + 3 * strip > room) return false;
  r->stages = (int)parts;
  r->row_sets = (int)min_i64((room - weights) / strip, MOST_BARRIER_PAIRS - 1 - parts);
  r->shared_bytes = (int)(GEMM_FIXED_BYTES + weights + r->row_sets * strip);
  return true;
}

static bool make_room(int64_t set, int64_t room, int64_t parts, int64_t all, Resources *r) {
  const bool stay = parts <= GEMM_MOST_STAGES && all + set <= room;
  const int64_t least = stay ? all : 4ll * r->stage_bytes;
  r->row_sets = (int)min_i64(max_i64((room - least) / set, 1), MOST_ROW_SETS);
  r->stages =
      (int)(stay ? parts : min_i64((room - r->row_sets * set) / r->stage_bytes, min_i64(parts - 1, GEMM_MOST_STAGES)));
  r->shared_bytes = (int)(GEMM_FIXED_BYTES + r->row_sets * set + (stay ? all : r->stages * (int64_t)r->stage_bytes));
  return stay || r->stages >= 3;
}

static bool find_resources(const Backend *backend, const Group *parts, const Group *head, const Tiling *t,
                           Resources *r) {
  const Gemm *leader = parts[0].detail;
  const int width = gemm_width(&parts[0]), chunks = t->columns / 2 / width, tile = follower_tile(&parts[1]);
  const int loaded = epilogue_loaded_registers(&parts[0], &leader->epilogue, width);
  const int held = t->columns / 2 + tile / 2 + (head ? leader->row_bytes / 8 : 0) + chunks * loaded +
                   (int)max_i64(4ll * chunks - 12, epilogue_shared_registers(&parts[0], &leader->epilogue, width));
  const int64_t depth = (leader->steps[0] + leader->steps[1]) * (int64_t)leader->row_bytes,
                room = gemm_shared_room(backend, t);
  *r = (Resources){.rows = 64 * t->groups, .ahead = chunks};
  if (t->columns % (8 * width) || r->rows * depth > room) return false;
  r->prefetch = loaded ? (int)ceil_div(PREFETCHED_BYTES, (int64_t)r->rows * t->occupancy * chunks * loaded * 8) : 0;
  const int64_t own = t->columns * depth, following = chunks / 4 * (int64_t)tile * SLAB_BYTES;
  r->stage_bytes = (int)max_i64(own, following);
  const int64_t rounds = ceil_div(leader->sum.products[0].columns, t->columns), all = rounds * (own + following);
  return (head ? make_room_for_head(head->detail, room, 2 * rounds, all, r)
               : make_room(r->rows * depth, room, 2 * rounds, all, r)) &&
         gemm_share_registers(t, held - 16, r) >= held + WORKING_REGISTERS &&
         gemm_can_start(r, (int)max_i64(t->columns, tile));
}

static double estimate(Backend *backend, Chained layers, const Group *parts, const Tiling *t, const Resources *r,
                       Bindings *shapes) {
  const Gemm *leader = parts[0].detail;
  const Gemm *source = layers.head ? layers.head->detail : leader;
  const int64_t rows = max_i64(backend_extent(backend, gemm_places(source, t), shapes), 1);
  const double load = (double)ceil_div(rows, r->rows) / backend->target.processors, tile = follower_tile(&parts[1]);
  const double slabs = t->columns / 8.0 / gemm_width(&parts[0]),
               rounds = (double)ceil_div(leader->sum.products[0].columns, t->columns),
               depth = (leader->steps[0] + leader->steps[1]) * (double)leader->row_bytes;
  const double products = t->groups * (depth / 32 * gemm_wgmma_cycles(t->columns) + 2 * slabs * tile);
  const double loads = r->stages == 2 * rounds && load > 1
                           ? 0
                           : (t->columns * depth + slabs * tile * SLAB_BYTES) / 42 * fmax(fmin(load, 1), 0.5);
  const double head =
      layers.head ? 800 + t->groups * source->steps[0] * source->row_bytes / 32.0 * gemm_wgmma_cycles(64) : 0;
  const double main = 600 + head + rounds * (fmax(products, loads) + 200);
  const double filled = t->even ? load / ceil(load) : 1;
  const double ending = 2 * (rounds * gemm_ending_cycles(&parts[0], t, filled * r->rows * t->columns) +
                             gemm_ending_cycles(&parts[1], t, filled * r->rows * tile));
  // Tiles that are even anyway gain nothing by being cut.
  return (t->even && filled > 0.95 ? 2 : 0.5) +
         gemm_microseconds(backend, layers.whole, shapes,
                           main + ending + (ceil(load) - 1) * (t->occupancy > 1 ? 0.6 : 0.75) * (main + ending));
}

void chain_configure(Backend *backend, Chained layers, Bindings *shapes, Candidates *candidates) {
  static const int crews[][2] = {{1, 1}, {1, 2}, {1, 3},
                                 {2, 1}, {2, 2}, {3, 1}}; // warpgroups, blocks for each processor
  Group parts[2];
  divide(backend, layers.chain, parts);
  for (int i = 0; i < 6 * COUNT_OF(crews); ++i) {
    const Tiling t = {.groups = crews[i / 6][0],
                      .blocks = 1,
                      .columns = 32 << i % 3,
                      .occupancy = crews[i / 6][1],
                      .split = 1,
                      .strips = layers.head != NULL,
                      .even = i / 3 % 2};
    Resources r;
    if (!find_resources(backend, parts, layers.head, &t, &r)) continue;
    Candidate candidate = {.microseconds = estimate(backend, layers, parts, &t, &r, shapes)};
    memcpy(candidate.configuration.knobs, &t, sizeof t);
    vec_push(backend->arena, &candidates->list, candidate);
  }
}

// ---- Emitting ----

static void write_follower(KernelWriter *k, const Group *part) {
  Gemm *gemm = part->detail;
  const int width = gemm_width(part);
  gemm_pack(gemm, width);
  if (!gemm->chained_weights.size) gemm->chained_weights = gemm_pack_weights(gemm, width, SLAB_BYTES, true);
  const KernelConstant constants[] = {{"FOLLOWER_TILE", follower_tile(part)},
                                      {"FOLLOWER_WIDTH", width},
                                      {"FOLLOWER_COLUMNS", gemm->sum.products[0].columns},
                                      {"FOLLOWER_PADDED_COLUMNS", gemm_padded_columns(gemm)},
                                      {"FOLLOWER_HAS_BIAS", gemm->sum.bias_count > 0}};
  kernel_define_all(k, constants, COUNT_OF(constants));
  kernel_weights(k, "follower_weights", DTYPE_U8, gemm->chained_weights);
  kernel_weights(k, "follower_bias", DTYPE_F32, gemm->bias);
  wgmma_define(k, "follower_mma", gemm->format, follower_tile(part), true, false);
  epilogue_write_in(k, "follower", part, &gemm->epilogue, width);
  text_printf(&k->code, "typedef %s FollowerSum;\n#define FOLLOWER_OPERAND(word) %s\n",
              device_type(format_sum_type(gemm->format)),
              gemm->format.storage == DTYPE_F32 ? "round_to_tf32(float_of_bits(word))" : "(word)");
}

static void write_head(KernelWriter *k, const Group *part) {
  Gemm *gemm = part->detail;
  gemm_pack(gemm, gemm_width(part));
  kernel_define(k, "HEAD_COLUMNS", gemm->sum.products[0].columns);
  kernel_define(k, "HEAD_HAS_BIAS", gemm->sum.bias_count > 0);
  kernel_weights(k, "head_weights", DTYPE_U8, gemm->weights);
  kernel_weights(k, "head_bias", DTYPE_F32, gemm->bias);
  wgmma_define(k, "head_mma", gemm->format, (int)gemm->sum.products[0].columns, false, false);
  epilogue_write_in(k, "head", part, &gemm->epilogue, gemm_width(part));
}

void chain_emit(Backend *backend, Block *block, Chained layers, const Configuration *configuration) {
  const Tiling t = tiling_of(configuration);
  Group parts[2];
  Resources r;
  divide(backend, layers.chain, parts);
  ensure(find_resources(backend, parts, layers.head, &t, &r));
  const Gemm *leader = parts[0].detail;
  const Group *source = layers.head ? layers.head : &parts[0];
  parts[0].outputs.items = layers.chain->outputs.items;
  KernelWriter *k = gemm_begin_kernel(backend, layers.whole->tactic->name, &parts[0], source, &t, &r);
  kernel_define(k, "HEADED", layers.head != NULL);
  if (layers.head) write_head(k, layers.head);
  kernel_define(k, "ROW_SETS", r.row_sets);
  write_follower(k, &parts[1]);
  text_printf(&k->code, "#include \"hopper_chain.cuh\"\n");
  const Size rows = gemm_places(source->detail, &t),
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
                group_label(backend, layers.whole,
                            kernel_text(k, "%s %dx%d tiles into %d columns, %d stages, %d per SM%s",
                                        leader->format.name, r.rows, t.columns, follower_tile(&parts[1]), r.stages,
                                        t.occupancy, t.even ? ", shared evenly" : "")));
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  chain_configure(backend, (Chained){group, group, NULL}, shapes, candidates);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  chain_emit(backend, block, (Chained){group, group, NULL}, configuration);
}

const Tactic hopper_chain_tactic = {.name = "hopper_chain",
                                    .tier = TIER_HOPPER,
                                    .claim = claim,
                                    .configure = configure,
                                    .emit = emit,
                                    .divide = divide};
