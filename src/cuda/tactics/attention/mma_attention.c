// The tactics for attention on every card: by mma.sync, and in exact float32. See mma_attention.cuh.
#include <math.h>

#include "cuda/tactics/attention/mask.h"
#include "cuda/tactics/attention/mma_attention_parameters.cuh"

enum {
  MOST_COLUMNS = 256,       // of the result that a block holds in registers
  MOST_WHOLE_BYTES = 512,   // of a key that is held whole
  PART_BYTES = 256,         // of one part of a longer key
  SPARE_REGISTERS = 52,     // for addresses, operands and the epilogue
  TILE_REGISTERS = 12,      // for each tile of queries, beside its scores and sums
  LEAST_SLICE_COLUMNS = 64, // narrower slices repeat too much of the scores' work
};

// The knobs of a Configuration.
typedef struct Blocking {
  int warps, tiles, keys, stages, slices, parts, further_teams;
} Blocking;

typedef struct Tiling {
  AttentionParameters a;
  MmaAttention p;
  MmaAttentionShared shared;
} Tiling;

extern const Tactic simt_attention_tactic;

static bool wants_mma(Backend *backend, Node *node) {
  const DType storage = operand_format(node->arithmetic).storage;
  return storage && target_multiplies(&backend->target, storage) && attention_fits(node);
}

static bool wants_simt(Backend *backend, Node *node) {
  (void)backend;
  return attention_fits(node);
}

static bool claim_mma(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  if (!wants_mma(backend, anchor)) return false;
  attention_claim(backend, anchor, owners, group, operand_format(anchor->arithmetic).storage);
  return true;
}

static bool claim_simt(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  if (!wants_simt(backend, anchor)) return false;
  attention_claim(backend, anchor, owners, group, DTYPE_F32);
  return true;
}

static int element_bytes(const Group *group) { return dtype_bytes(group->inputs.items[ATTENTION_QUERIES].at.type); }
static int queries_of(const MmaAttention *p) { return 16 * p->tiles * p->warps; }

// The occupancy is 0 if the blocking does not fit.
static Tiling tiling_of(const Backend *backend, const Group *group, Blocking b) {
  Tiling t = {attention_parameters(group, b.keys, b.slices),
              {.warps = b.warps,
               .tiles = b.tiles,
               .element_bytes = element_bytes(group),
               .exact = group->tactic == &simt_attention_tactic,
               .parts = b.parts,
               .stages = b.stages,
               .teams = 1 + b.further_teams},
              {0}};
  t.shared = mma_attention_shared(t.a, t.p);
  const int registers =
      b.tiles * (b.keys / 2 + t.a.columns / 2 + mask_elements(group, b.keys) + TILE_REGISTERS) + SPARE_REGISTERS;
  if (registers <= MOST_THREAD_REGISTERS)
    t.p.occupancy = (int)min_i64(PROCESSOR_REGISTERS / 32 / (round_up(registers, 8) * b.warps * t.p.teams),
                                 target_blocks_that_fit(&backend->target, t.shared.bytes));
  return t;
}

// The constants are estimates, in clock cycles of one multiprocessor.
static double estimate(const Backend *backend, const Group *group, const Tiling *t, const AttentionExtents *extents) {
  const double start = 2000, per_tile = 100, wait = t->p.stages > 1 ? 100 : 700, softmax_per_key = 4, per_team = 150;
  const double product_bytes_per_cycle = t->p.exact ? 8 : 40, read_bytes_per_cycle = t->p.exact ? 10 : 40;
  const double copied_bytes_per_cycle = 100, cycles_per_microsecond = 1750;

  const int queries = queries_of(&t->p), keys = t->a.keys, key_bytes = t->shared.part_bytes * t->p.parts;
  const int head_bytes = key_bytes + t->a.columns * t->p.element_bytes;
  const double teams = t->p.teams, key_blocks = attention_steps(extents, &t->a, queries);
  const double steps = teams > 1 ? ceil(key_blocks / teams) : key_blocks;
  const int64_t tiles = extents->heads * ceil_div(extents->queries, queries) * ceil_div(t->a.width, t->a.columns);
  const double blocks = (double)ceil_div(tiles, backend->target.processors);
  const double warps = (double)min_i64(t->p.warps, ceil_div(extents->queries, 16ll * t->p.tiles));
  const double tile_step = keys * (head_bytes / product_bytes_per_cycle + softmax_per_key) + per_tile +
                           mask_elements(group, keys) * mask_instructions(group);
  const double copied = (double)keys * head_bytes + (t->p.parts > 1 ? (double)queries * key_bytes : 0);
  const double per_chunk = t->p.element_bytes == 4 && !t->p.exact ? 22 : 11; // for a thread to copy it, and to round it
  const double warp_step =
      t->p.tiles * tile_step + keys * head_bytes / read_bytes_per_cycle + copied / 16 / (32 * t->p.warps) * per_chunk;
  const double team_step = warp_step * warps / 4 + copied / copied_bytes_per_cycle, step = teams * team_step;
  // A team waits for a third of its time, in which others can work.
  const double alone =
      start + (teams - 1) * per_team + steps * (fmax(fmax(team_step, warp_step) * 1.5, step) + t->p.parts * wait);
  return 2 + hypot(blocks * steps * step, ceil(blocks / t->p.occupancy) * alone) / cycles_per_microsecond;
}

// Teams pay where each has keys, and the queries alone would leave the schedulers with under two warps each.
static bool has_work_for_teams(const Backend *backend, const AttentionExtents *extents, Blocking b) {
  return b.parts == 1 && b.tiles == 1 && b.warps <= 4 && extents->keys > (int64_t)b.further_teams * b.keys &&
         extents->heads * ceil_div(extents->queries, 16) * b.slices < 8ll * backend->target.processors;
}

// Offers the blocking with one stage and with two, as far as those fit and are of use.
static void offer_stages(Backend *backend, const Group *group, const AttentionExtents *extents, Blocking b,
                         Candidates *candidates) {
  const int teams = 1 + b.further_teams;
  if (teams > 1 ? !has_work_for_teams(backend, extents, b) : b.warps == 1) return;
  const bool wants_stages =
      b.parts > 1 || (backend->target.async_copies && attention_most_keys(group) > (int64_t)teams * b.keys);
  for (b.stages = b.parts > 1 ? 2 : 1; b.stages <= (wants_stages ? 2 : 1); ++b.stages) {
    const Tiling t = tiling_of(backend, group, b);
    if (!t.p.occupancy) continue;
    vec_push(backend->arena, &candidates->list,
             (Candidate){.configuration = {{b.warps, b.tiles, b.keys, b.stages, b.slices, b.parts, b.further_teams}},
                         .microseconds = estimate(backend, group, &t, extents)});
  }
}

static void list_blockings(Backend *backend, const Group *group, const AttentionExtents *extents, int slices, int parts,
                           Candidates *candidates) {
  enum { MOST_TEAMS = 4 };
  static const int rows[][2] = {{1, 1}, {2, 1}, {4, 1}, {8, 1}, {4, 2}}, key_counts[] = {16, 32, 64, 80, 112, 128};
  // Blocks grow only until one holds all the keys.
  int sizes = 1;
  while (sizes < COUNT_OF(key_counts) && key_counts[sizes - 1] < attention_most_keys(group)) ++sizes;
  for (int r = 0; r < COUNT_OF(rows); ++r)
    for (int teams = 1; teams <= MOST_TEAMS; teams *= 2)
      for (int i = 0; i < sizes; ++i)
        offer_stages(backend, group, extents,
                     (Blocking){rows[r][0], rows[r][1], key_counts[i], 1, slices, parts, teams - 1}, candidates);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const AttentionExtents extents = attention_extents(backend, group, shapes);
  const AttentionParameters a = attention_parameters(group, 16, 1);
  const int key_bytes = a.depth * element_bytes(group), fewest = (int)ceil_div(a.width, MOST_COLUMNS);
  for (int slices = fewest; slices <= 2 * fewest; slices += fewest) {
    if (slices > fewest && a.width <= slices * LEAST_SLICE_COLUMNS) break;
    if (key_bytes <= 2 * MOST_WHOLE_BYTES) list_blockings(backend, group, &extents, slices, 1, candidates);
    for (int bytes = PART_BYTES; key_bytes > MOST_WHOLE_BYTES && bytes >= PART_BYTES / 2; bytes /= 2)
      list_blockings(backend, group, &extents, slices, (int)ceil_div(key_bytes, bytes), candidates);
  }
}

// Strides count chunks of 16 bytes.
static void write_operand(KernelWriter *k, const char *name, const Placement *at) {
  static const char *const axes[] = {"batch", "head", "row"};
  kernel_pointer(k, name, at, ACCESS_READ);
  for (int axis = 0; axis < COUNT_OF(axes); ++axis)
    kernel_size(k, kernel_text(k, "%s_%s", name, axes[axis]),
                size_div(at->walk.strides[axis], size_of(16 / dtype_bytes(at->type))));
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  Blocking b;
  memcpy(&b, configuration->knobs, sizeof b);
  Tiling t = tiling_of(backend, group, b);
  const char *format = t.p.exact ? "f32" : operand_format(group->anchor->arithmetic).name;

  KernelWriter *k = kernel_begin(backend, group->tactic->name);
  write_operand(k, "q", &group->inputs.items[ATTENTION_QUERIES].at);
  write_operand(k, "k", &group->inputs.items[ATTENTION_KEYS].at);
  write_operand(k, "v", &group->inputs.items[ATTENTION_VALUES].at);
  attention_write(k, group, &t.a);
  kernel_parameters(k, "mma_attention_parameters.cuh", MmaAttention, "P", &t.p);
  text_printf(&k->code, "#define tensor_product mma_%s\n#include \"mma_attention.cuh\"\n", t.p.exact ? "f16" : format);

  k->launch.grid[0] = attention_tiles(group, &t.a, queries_of(&t.p));
  k->launch.threads = 32 * b.warps * t.p.teams;
  k->launch.shared_bytes = t.shared.bytes;
  Text text = {.arena = backend->arena};
  text_printf(&text, "%s %d queries by %d keys, %d warps, %d stages, %d per SM", format, queries_of(&t.p), b.keys,
              b.warps, b.stages, t.p.occupancy);
  if (t.p.teams > 1) text_printf(&text, ", keys shared by %d teams", t.p.teams);
  if (b.slices > 1) text_printf(&text, ", %d columns", t.a.columns);
  if (b.parts > 1) text_printf(&text, ", depth in %d parts", b.parts);
  kernel_finish(k, block, group_label(backend, group, text_string(&text)));
}

const Tactic mma_attention_tactic = {.name = "mma_attention",
                                     .tier = TIER_PORTABLE,
                                     .claim = claim_mma,
                                     .configure = configure,
                                     .emit = emit,
                                     .wants_composite = wants_mma};

// It belongs to every tier, since the generic kernels would store the scores.
const Tactic simt_attention_tactic = {.name = "simt_attention",
                                      .tier = TIER_GENERIC,
                                      .claim = claim_simt,
                                      .configure = configure,
                                      .emit = emit,
                                      .wants_composite = wants_simt};
