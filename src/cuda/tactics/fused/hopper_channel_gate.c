// The tactic that takes a squeeze-and-excite gate into the convolution after it: see hopper_channel_gate.cuh.
#include "cuda/codegen/faults.h"
#include "cuda/fuser.h"
#include "cuda/layout.h"
#include "cuda/tactics/fused/pointwise.h"
#include "cuda/tactics/matmul/hopper_gemm.h"

extern const Tactic hopper_channel_gate_tactic;

// The tables have room for TABLE_GROUPS warpgroups of one block of rows each.
enum { TABLE_GROUPS = 3, LARGEST_TABLE = 32 << 10 };

// The group's parts are the generic kernel and the convolution.
typedef struct ChannelGate {
  Gemm gemm; // with the additions set
  Value *rows, *gates;
} ChannelGate;

static Size pixels_of(const ChannelGate *g) { return shape_product(&g->rows->shape, 2, g->rows->shape.rank); }

// The most images that a warpgroup's rows belong to.
static int64_t images_within(const ChannelGate *g, int64_t blocks) {
  return min_i64((64 * blocks - 2) / max_i64(size_lower_bound(pixels_of(g)), 1) + 2,
                 max_i64(size_upper_bound(g->rows->shape.dims[0]), 1));
}

// Of one image's gates. A load of them may take 64 bytes at once.
static int64_t row_bytes(const Gemm *gemm) { return round_up((int64_t)gemm->steps[0] * gemm->step_bytes, 64); }

// A gate of at most 1 cannot make its product overflow, so the kernel has nothing to check.
static bool find_operands(const Backend *backend, const Group *maps, const Operand *input, ChannelGate *g) {
  const Node *gating = input->value->node;
  for (int i = 0; i < 2 && node_is_map(gating, SCALAR_MUL); ++i) {
    Placement at;
    g->rows = gating->inputs[i], g->gates = gating->inputs[!i];
    if (is_gate_for_channels(maps, g->gates) && is_at_most_one_in_size(g->gates) &&
        group_find_operand(maps, g->rows, &at) && backend->plan->buffers.items[at.buffer].kind != BUFFER_WEIGHT &&
        placement_meets(&at, &g->rows->shape, &input->demand, backend->plan->buffers.items[at.buffer].bytes))
      return true;
  }
  return false;
}

static void offer(Backend *backend, Fuser *fuser, const Group *product) {
  Pointwise layer;
  if (product->tactic != &hopper_gemm_tactic || !pointwise_of(product, &layer) || layer.format.storage != DTYPE_F16 ||
      layer.product->node->op != OP_CONV || layer.product->channels % 8)
    return;
  const Group *maps = fuser_writer(fuser, &product->inputs.items[0]);
  ChannelGate g = {.gemm = *(const Gemm *)product->detail};
  if (!maps || maps->tactic != &generic_tactic || !feeds_first_input(maps, product) ||
      !find_operands(backend, maps, &product->inputs.items[0], &g))
    return;
  const int64_t table_bytes = TABLE_GROUPS * images_within(&g, 1) * row_bytes(&g.gemm);
  Group *group = table_bytes <= LARGEST_TABLE
                     ? fuser_merge(fuser, &hopper_channel_gate_tactic, (const Group *[]){maps, product}, 2)
                     : NULL;
  if (!group || !group->outputs.items[0].internal) return;
  g.gemm.additions = (GemmAdditions){
      .table_bytes = (int)table_bytes, .block_registers = g.gemm.step_bytes / 32 * 10, .prologue_work = 1};
  group->detail = arena_copy(backend->arena, &g, sizeof g);
  group->model = product;
  group->overwriter = 1;
  group->first_overwritable = maps->inputs.count + product->first_overwritable - 1;
  group->end_overwritable = maps->inputs.count + product->end_overwritable - 1;
  fuser_offer(fuser, group);
}

// The convolution, as one that reads what is gated.
static Group product_of_rows(Backend *backend, const Group *group) {
  ChannelGate *g = group->detail;
  const Group maps = group_part(backend, group, 0), product = group_part_as(backend, group, 1, &g->gemm);
  Operand *input = product.inputs.items;
  input->value = g->rows;
  ensure(group_find_operand(&maps, g->rows, &input->at));
  placement_tidy(&input->at, &input->value->shape, &input->demand);
  return product;
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const Group product = product_of_rows(backend, group);
  gemm_configure(backend, &product, shapes, candidates);
  int kept = 0;
  vec_each (candidate, &candidates->list) {
    const Tiling t = tiling_of(&candidate->configuration);
    if (t.groups * images_within(group->detail, t.blocks) <= TABLE_GROUPS * images_within(group->detail, 1))
      candidates->list.items[kept++] = *candidate;
  }
  candidates->list.count = kept;
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const ChannelGate *g = group->detail;
  const Group maps = group_part(backend, group, 0), product = product_of_rows(backend, group);
  const Tiling tiling = tiling_of(configuration);
  GemmParameters p;
  Placement gates;
  ensure(gemm_resources(backend, &product, &tiling, &p) && group_find_operand(&maps, g->gates, &gates));
  KernelWriter *k = gemm_begin_kernel(backend, "hopper_channel_gate", &product, &p);
  wgmma_define(k, "mma_from_registers", g->gemm.format, tiling.columns, true, false);
  kernel_define(k, "GATED_CHANNELS", g->gemm.sum.products->channels);
  kernel_define(k, "GATE_ROW_BYTES", row_bytes(&g->gemm));
  kernel_define(k, "GATE_IMAGES", images_within(g, tiling.blocks));
  kernel_define(k, "WARPS_KEEP_TO_IMAGES", size_divides(pixels_of(g), size_of(16), NULL));
  kernel_pointer(k, "gates", &gates, ACCESS_READ);
  kernel_size(k, "gate_step", gates.walk.strides[0]);
  kernel_size(k, "pixels", pixels_of(g));
  kernel_int(k, "images", g->rows->shape.dims[0]);
  gemm_finish_kernel(k, block, &product, group, &p);
}

const Tactic hopper_channel_gate_tactic = {.name = "hopper_channel_gate",
                                           .tier = TIER_HOPPER,
                                           .configure = configure,
                                           .emit = emit,
                                           .offer = offer,
                                           .thrift = 3};
