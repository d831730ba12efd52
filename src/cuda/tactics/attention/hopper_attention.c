// The tactic for attention in half floats on Hopper, with scores in FP8 where the queries and keys are. Its two kernels
// are hopper_attention.cuh, for few keys, and hopper_pipeline.cuh.
#include "cuda/tactics/attention/hopper_blockings.h"
#include "cuda/tactics/matmul/product.h"

static bool wants(Backend *backend, Node *node) {
  (void)backend;
  return (node->arithmetic == ARITHMETIC_F16 || node->arithmetic == ARITHMETIC_BF16) && attention_fits(node) &&
         node->inputs[ATTENTION_QUERIES]->shape.dims[3].constant <= HOPPER_DEEPEST_HEAD;
}

static bool is_fp8_cast(const Value *value, Group *const *owners) {
  return node_is_map(value->node, SCALAR_CAST) && value->node->inputs[0]->type == DTYPE_F8_E4M3FN &&
         value->use_count == 1 && !owners[value->node->id];
}

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  if (!wants(backend, anchor)) return false;
  attention_claim(backend, anchor, owners, group, operand_format(anchor->arithmetic).storage);
  // Codes are read as they are.
  if (!is_fp8_cast(anchor->inputs[ATTENTION_QUERIES], owners) || !is_fp8_cast(anchor->inputs[ATTENTION_KEYS], owners))
    return true;
  for (Operand *input = group->inputs.items; input <= group->inputs.items + ATTENTION_KEYS; ++input) {
    group_add_node(backend, group, input->value->node);
    input->value = input->value->node->inputs[0];
    input->demand.type = DTYPE_F8_E4M3FN;
  }
  return true;
}

static void write_operand(KernelWriter *k, const char *name, const Operand *operand, int row_bytes, int rows) {
  TensorMap map = {.base = placement_address(&operand->at),
                   .element_bytes = dtype_bytes(operand->at.type),
                   .rank = 4,
                   .swizzle_bytes = row_bytes,
                   .element_strides = {1, 1, 1, 1, 1},
                   .box = {row_bytes / dtype_bytes(operand->at.type), rows, 1, 1}};
  for (int i = 0; i < 4; ++i) {
    map.extents[i] = operand->value->shape.dims[3 - i];
    if (i) map.strides[i] = tensor_map_stride(&operand->at, map.extents[i], operand->at.walk.strides[3 - i]);
  }
  kernel_tensor_map(k, name, &map, ACCESS_READ);
}

static void launch_short_kernel(KernelWriter *k, const Group *group, const HopperTiling *t, Text *description) {
  const HopperAttention *p = &t->p;
  text_printf(&k->code, "#include \"hopper_attention.cuh\"\n");
  k->launch.grid[0] = attention_tiles(group, &t->a, 64 * p->groups * p->tiles);
  k->launch.threads = 128 * p->groups;
  text_printf(description, " %dx%d queries by %d keys, %d stages, %d per SM%s", p->tiles, 64 * p->groups, t->a.keys,
              p->stages, p->occupancy, p->early_release ? ", early release" : "");
}

static void launch_pipeline(KernelWriter *k, const Group *group, const HopperTiling *t, bool persistent,
                            Text *description) {
  const HopperAttention *p = &t->p;
  const int cluster = 1 + p->paired;
  const Size items = attention_tiles(group, &t->a, 64 * p->groups * cluster),
             runs = size_ceil_div(items, size_of(p->run));
  attention_count(k, "items", items);
  text_printf(&k->code, "#include \"hopper_pipeline.cuh\"\n");
  const int64_t most = hopper_attention_most_clusters(k->backend, p);
  const Size clusters = persistent ? size_min(size_times(runs, p->tail ? most : 1), size_of(most)) : runs;
  // A block has at most two pieces. For each, a thread leaves its sums, and its two rows' references and totals.
  const int64_t threads = most * cluster * 128 * p->groups;
  if (p->tail) product_write_workspace(k, 2 * threads * (hopper_attention_sums(t->a, *p) + 4), threads / 32);
  k->launch.grid[0] = size_times(clusters, cluster);
  k->launch.cluster = p->paired ? cluster : 0;
  k->launch.threads = 128 * (p->groups + 1);
  k->least_registers = t->entry_registers;
  text_printf(description, " %d queries by %d keys, %d stages, pipelined%s%s%s", 64 * p->groups, t->a.keys, p->stages,
              persistent ? ", persistent" : "", p->ping_pong ? ", ping-pong" : "", p->paired ? ", paired" : "");
  if (p->tail) text_printf(description, ", last wave split");
  if (p->ones) text_printf(description, ", totals on tensor cores");
  if (t->a.columns < t->a.width) text_printf(description, ", %d columns", t->a.columns);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  HopperBlocking b;
  memcpy(&b, configuration->knobs, sizeof b);
  HopperTiling t = hopper_attention_tiling(backend, group, b);
  const OperandFormat format = operand_format(group->anchor->arithmetic);
  const Operand *inputs = group->inputs.items;

  KernelWriter *k = kernel_begin(backend, "hopper_attention");
  write_operand(k, "q", &inputs[ATTENTION_QUERIES], b.row_bytes, 64 * b.groups);
  write_operand(k, "k", &inputs[ATTENTION_KEYS], b.row_bytes, b.keys >> t.p.paired);
  write_operand(k, "v", &inputs[ATTENTION_VALUES], b.row_bytes, b.keys >> t.p.paired);
  attention_write(k, group, &t.a);
  kernel_parameters(k, "hopper_attention_parameters.cuh", HopperAttention, "P", &t.p);
  const bool codes = t.p.key_element_bytes == 1;
  wgmma_define(k, "score", codes ? (OperandFormat){DTYPE_F8_E4M3FN, "e4m3fn"} : format, b.keys, false, false);
  wgmma_define(k, "gather", format, t.p.ones ? b.row_bytes / 2 + 8 : t.a.columns, true, true);
  k->launch.shared_bytes = t.shared.bytes;
  Text description = {.arena = backend->arena};
  text_printf(&description, codes ? "e4m3fn scores, %s" : "%s", format.name);
  if (b.options & HOPPER_PIPELINED)
    launch_pipeline(k, group, &t, b.options & HOPPER_PERSISTENT, &description);
  else
    launch_short_kernel(k, group, &t, &description);
  kernel_finish(k, block, group_label(backend, group, text_string(&description)));
}

const Tactic hopper_attention_tactic = {.name = "hopper_attention",
                                        .tier = TIER_HOPPER,
                                        .abilities = ABILITY_FP8_ATTENTION,
                                        .claim = claim,
                                        .configure = hopper_attention_configure,
                                        .emit = emit,
                                        .wants_composite = wants};
