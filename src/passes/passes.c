#include "base/file.h"
#include "ir/dead.h"
#include "ir/print.h"
#include "ir/verify.h"
#include "passes/pass.h"
#include "passes/precision/source_facts.h"
#include "passes/state/resident.h"

typedef enum PassId {
  DEAD,
  COMMON,
  BROADCASTS,
  FOLD,
  SIMPLIFY,
  INDICES,
  POWERS,
  READS,
  GELU,
  SOFTMAX,
  ATTENTION,
  MASKS,
  LOOKUPS,
  DIAGONALS,
  BLOCKS,
  COPIES,
  CROPS,
  SELECTIONS,
  PADDING,
  INTEGERS,
  PATCHES,
  JOINS,
  PICTURES,
  UPSAMPLING,
  HALVES,
  BATCHES,
  GROUPS,
  NORMS,
  HOIST,
  SCALES,
  PARALLELS,
  SIBLINGS,
  POOLS,
  GROUP_COUNTS,
  CONCATS,
  MATMULS,
  RECIPROCALS,
  ORDER,
  PRECISION,
  ROUNDING,
  PAIRS,
  REQUANTISE,

  PASS_COUNT,

  // These give the engine its interface, so they cannot be disabled.
  STATE = PASS_COUNT,
  STATE_TYPES,
  ALL_PASSES
} PassId;

static void remove_dead_nodes(Pass *pass, Graph *graph) { graph_remove_dead_nodes(pass->scratch, graph); }

static const struct {
  const char *name;
  void (*run)(Pass *pass, Graph *graph);
  bool gpu_only;
} passes[ALL_PASSES] = {
    [DEAD] = {"dead", remove_dead_nodes, false},
    [COMMON] = {"common", share_common_nodes, false},
    [BROADCASTS] = {"broadcasts", delay_broadcasts, false},
    [FOLD] = {"fold", fold_constants, false},
    [SIMPLIFY] = {"simplify", simplify, false},
    [INDICES] = {"indices", simplify_indices, false},
    [POWERS] = {"powers", spell_out_powers, false},
    [READS] = {"reads", join_reads, true},
    [GELU] = {"gelu", recover_gelu, false},
    [SOFTMAX] = {"softmax", recover_softmax, false},
    [ATTENTION] = {"attention", recover_attention, false},
    [MASKS] = {"masks", simplify_masks, false},
    [LOOKUPS] = {"lookups", multiply_before_lookups, false},
    [DIAGONALS] = {"diagonals", shrink_diagonals, false},
    [BLOCKS] = {"blocks", summarise_masks, true},
    [COPIES] = {"copies", copy_masks, true},
    [CROPS] = {"crops", crop_products, false},
    [SELECTIONS] = {"selections", select_before_products, false},
    [PADDING] = {"padding", absorb_padding, false},
    [INTEGERS] = {"integers", multiply_codes, false},
    [PATCHES] = {"patches", multiply_patches, true},
    [JOINS] = {"joins", rejoin_slices, false},
    [PICTURES] = {"pictures", view_pictures_first, true},
    [UPSAMPLING] = {"upsampling", fold_upsampling, true},
    [HALVES] = {"halves", split_gated_halves, true},
    [BATCHES] = {"batches", split_batches, true},
    [GROUPS] = {"groups", ungroup_norms, true},
    [NORMS] = {"norms", fold_norms, true},
    [HOIST] = {"hoist", hoist_epilogues, false},
    [SCALES] = {"scales", fold_scales, false},
    [PARALLELS] = {"parallels", merge_parallel_convolutions, false},
    [SIBLINGS] = {"siblings", merge_siblings, true},
    [POOLS] = {"pools", pool_before_products, true},
    [GROUP_COUNTS] = {"group_counts", pad_groups, true},
    [CONCATS] = {"concats", fold_concats, true},
    [MATMULS] = {"matmuls", merge_matmuls, true},
    [RECIPROCALS] = {"reciprocals", multiply_by_reciprocals, true},
    [ORDER] = {"order", order_epilogues, true},
    [PRECISION] = {"precision", choose_precision, true},
    [ROUNDING] = {"rounding", round_first_filters, true},
    [PAIRS] = {"pairs", pair_pixels, true},
    [REQUANTISE] = {"requantise", shape_requantising, true},
    [STATE] = {"state", make_state_resident, false},
    [STATE_TYPES] = {"state-types", narrow_state, true},
};

// Dead nodes are also removed after each of these.
// clang-format off
static const PassId schedule[] = {
    DEAD, COMMON, BROADCASTS, FOLD, INDICES, SIMPLIFY,     // tidy what the importer made
    BROADCASTS, FOLD, INDICES, SIMPLIFY, POWERS, COMMON,   // and what that uncovered
    READS,                                                 // wait for the GPU less often
    GELU, SOFTMAX, ATTENTION, MASKS, GROUPS,               // recover what exporters took apart
    CROPS, SELECTIONS,                                     // leave out rows that nothing reads
    STATE,                                                 // keep caches in place
    LOOKUPS, BROADCASTS, DIAGONALS, BLOCKS,                // make attention masks cheap
    PADDING, INTEGERS, BROADCASTS, FOLD,                   // multiply quantised operands as they are
    JOINS, PICTURES, BATCHES,                              // leave less to copy
    UPSAMPLING, HALVES, PATCHES, HOIST, NORMS, SCALES,     // shape each product and its epilogue
    PARALLELS, SCALES,                                     // make one convolution of a sum of them
    POOLS, CONCATS,                                        // give pointwise layers less to read
    GROUP_COUNTS,                                          // let a tactic take any number of groups
    BROADCASTS, FOLD, COMMON, MATMULS, RECIPROCALS,        // merge products
    BROADCASTS, FOLD, SIMPLIFY, COMMON,                    // tidy again
    PRECISION, STATE_TYPES, ROUNDING, PAIRS, REQUANTISE, SIBLINGS, ORDER, COPIES};
// clang-format on

int passes_count(void) { return PASS_COUNT; }
const char *passes_name(int index) { return passes[index].name; }

static _Noreturn void refuse_name(Arena *arena, const char *name, size_t length) {
  Text names = {.arena = arena};
  for (int id = 0; id < PASS_COUNT; ++id) text_printf(&names, "%s%s", id ? ", " : "", passes[id].name);
  fail(FERRULE_INVALID_ARGUMENT, "there is no pass '%.*s'; the passes are %s", (int)length, name, text_string(&names));
}

// A flag for each pass.
static const bool *parse_disabled(Arena *arena, const char *list) {
  bool *disabled = arena_new(arena, bool, ALL_PASSES);
  for (const char *at = list ? list : ""; *(at += strspn(at, ", "));) {
    const size_t length = strcspn(at, ", ");
    int id = 0;
    while (id < PASS_COUNT && (strlen(passes[id].name) != length || strncmp(passes[id].name, at, length) != 0)) ++id;
    if (id == PASS_COUNT) refuse_name(arena, at, length);
    disabled[id] = true;
    at += length;
  }
  return disabled;
}

static void run_on_graph(Pass *pass, PassId id, Graph *graph) {
  for_each_node (node, graph) {
    for (int i = 0; i < 2 && node->bodies[i]; ++i) run_on_graph(pass, id, node->bodies[i]);
  }
  passes[id].run(pass, graph);
  graph->cursor = NULL;
}

static void dump(const Pass *pass, int step, const char *name) {
  const char *folder = pass->options->dump_folder;
  if (!folder) return;
  Text text = {.arena = pass->scratch};
  module_print(&text, pass->module);
  folder_create(folder);
  file_replace(arena_printf(pass->scratch, "%s/%02d-%s.txt", folder, step, name),
               &(Bytes){(const uint8_t *)text.chars, text.length}, 1, false);
}

static void run_step(Pass pass, int step, bool sweep) {
  const PassId id = schedule[step];
  pass.scratch = arena_open();
  Cleanup note;
  note_push(&note, arena_printf(pass.scratch, "pass '%s'", passes[id].name));
  run_on_graph(&pass, id, pass.module->graph);
  if (sweep && id != DEAD) run_on_graph(&pass, DEAD, pass.module->graph);
  dump(&pass, step + 1, passes[id].name);
  if (pass.options->verify) module_verify(pass.module);
  cleanup_pop(&note);
  arena_close(pass.scratch);
}

void passes_run(Module *module, const PassOptions *options) {
  Arena *arena = arena_open();
  const bool *disabled = parse_disabled(arena, options->disabled);
  const Pass pass = {module, options, arena, source_facts_collect(arena, module, options), {0}};
  dump(&pass, 0, "imported");
  if (options->verify) module_verify(module);
  for (int step = 0; step < COUNT_OF(schedule); ++step) {
    if (disabled[schedule[step]] || (passes[schedule[step]].gpu_only && !options->for_gpu)) continue;
    report_progress(options->reporter, "optimising", step, COUNT_OF(schedule));
    run_step(pass, step, !disabled[DEAD]);
  }
  report_progress(options->reporter, "optimising", COUNT_OF(schedule), COUNT_OF(schedule));
  module->origin = (Origin){0};
  arena_close(arena);
}
