// The tactic that runs two products of one input in one tile of hopper_gemm.cuh, where one's epilogue reads the other's
// result, as in a gated MLP. The input is fetched once, and the gate never reaches memory.
#include "cuda/fuser.h"
#include "cuda/tactics/matmul/hopper_gemm.h"

extern const Tactic hopper_gated_tactic;

// The group's parts are the gate, and then the product that reads it.
typedef struct Gated {
  Gemm gemm;      // the second part's, with its gate set
  int gate_input; // among the second part's inputs
} Gated;

static bool is_one_plain_product(const Group *group) {
  if (!group || group->tactic != &hopper_gemm_tactic) return false;
  const LinearSum *sum = &((const Gemm *)group->detail)->sum;
  return sum->product_count == 1 && product_is_plain(sum->products);
}

static bool read_alike(const Group *first, const Group *second) {
  const Gemm *a = first->detail, *b = second->detail;
  const Product *p = a->sum.products, *q = b->sum.products;
  for (int axis = AXIS_Z; axis <= AXIS_X; ++axis) {
    const GemmAxis axes[] = {gemm_axis(p, axis), gemm_axis(q, axis)};
    if (memcmp(&axes[0], &axes[1], sizeof *axes) != 0) return false;
  }
  return first->inputs.items[0].value == second->inputs.items[0].value && a->format.storage == b->format.storage &&
         p->column_axis == q->column_axis && shape_same(&a->sum.root->shape, &b->sum.root->shape) &&
         gemm_width(first) == gemm_width(second);
}

// True if the reader takes the gate's first result as that input, and nothing else that the gate writes.
static bool reads_only_result(const Group *reader, int input, const Group *gate) {
  for (int i = 0; i < reader->inputs.count; ++i)
    vec_each (output, &gate->outputs) {
      if (i != input && reader->inputs.items[i].at.buffer == output->at.buffer) return false;
    }
  return reader->inputs.items[input].value == gate->outputs.items[0].value;
}

static void offer(Backend *backend, Fuser *fuser, const Group *reader) {
  if (!is_one_plain_product(reader)) return;
  const Gemm *gemm = reader->detail;
  for (int i = gemm->epilogue.first_input; i < reader->inputs.count; ++i) {
    const Group *gate = fuser_writer(fuser, &reader->inputs.items[i]);
    if (!is_one_plain_product(gate) || !read_alike(gate, reader) || !reads_only_result(reader, i, gate)) continue;
    Group *group = fuser_merge(fuser, &hopper_gated_tactic, (const Group *[]){gate, reader}, 2);
    if (!group) continue;
    Gated gated = {*gemm, i};
    gated.gemm.gate = gate->detail;
    group->detail = arena_copy(backend->arena, &gated, sizeof gated);
    fuser_offer(fuser, group);
    return;
  }
}

// The second part, as a product whose epilogue is handed the gate's result.
static Group reader_of(Backend *backend, const Group *group) {
  Gated *gated = group->detail;
  Group reader = group_part_as(backend, group, 1, &gated->gemm);
  reader.inputs.items[gated->gate_input].internal = true;
  return reader;
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const Group reader = reader_of(backend, group);
  gemm_configure(backend, &reader, shapes, candidates);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const Gated *gated = group->detail;
  const Group gate = group_part(backend, group, 0), reader = reader_of(backend, group);
  const Tiling tiling = tiling_of(configuration);
  GemmParameters p;
  ensure(gemm_resources(backend, &reader, &tiling, &p));
  KernelWriter *k = gemm_begin_kernel(backend, "hopper_gated", &reader, &p);
  const GemmPacked *packed = gemm_pack(gated->gemm.gate, p.width);
  gemm_note_packed(backend, gated->gemm.gate);
  kernel_weights(k, "gate_weights", DTYPE_U8, packed->weights);
  kernel_weights(k, "gate_bias", DTYPE_F32, packed->bias);
  epilogue_write_in(k, "gate", &gate, &gated->gemm.gate->epilogue, p.width);
  text_printf(
      &k->code,
      "typedef gate::EpilogueShared GateShared;\n"
      "DEVICE const u8 *gate_weights(const Arguments &args) { return args.gate_weights; }\n"
      "DEVICE const f32 *gate_bias(const Arguments &args) { return args.gate_bias; }\n"
      "DEVICE void finish_gate(const Arguments &args, int row, int column, const f32 *sums, GateShared &shared,\n"
      "                        EpilogueLoaded &to) {\n"
      "  gate::EpilogueLoaded loaded;\n"
      "  gate::epilogue_share(args, column, shared);\n"
      "  gate::epilogue_load(args, row, column, loaded);\n"
      "  to.in%d = gate::epilogue_finish(args, row, column, sums, loaded, shared);\n}\n",
      gated->gate_input);
  gemm_finish_kernel(k, block, &reader, group, &p);
}

const Tactic hopper_gated_tactic = {
    .name = "hopper_gated", .tier = TIER_HOPPER, .configure = configure, .emit = emit, .offer = offer};
