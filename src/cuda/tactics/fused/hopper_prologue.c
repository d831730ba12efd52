// The tactic that takes the maps in front of a pointwise product into its kernel: see hopper_prologue.cuh.
#include "cuda/fuser.h"
#include "cuda/layout.h"
#include "cuda/tactics/fused/pointwise.h"
#include "cuda/tactics/matmul/hopper_gemm.h"

extern const Tactic hopper_prologue_tactic;

// Each tile of columns repeats the maps.
enum { MOST_COLUMNS = 1024, LARGEST_TABLE = 32 << 10, MOST_LOADED_REGISTERS = 8 };
enum { OPERAND_REGISTERS = 16 }; // for a block of 64 rows: those being multiplied, and those in the making

// The group's parts are the generic kernel and the product.
typedef struct Prologue {
  Gemm gemm;      // with the additions set
  Value *fetched; // the input of the maps that the product fetches in place of its own
  Value *root;    // that input, or its cast to float32
} Prologue;

// True if the operand could be the product's input itself.
static bool can_be_fetched(const Backend *backend, const Operand *operand, const Operand *input) {
  const Buffer *buffer = &backend->plan->buffers.items[operand->at.buffer];
  Demand demand = input->demand;
  if (dtype_bytes(input->at.type) == 1 && dtype_bytes(operand->at.type) == 1) demand.type = operand->at.type;
  return buffer->kind != BUFFER_WEIGHT && placement_meets(&operand->at, &operand->value->shape, &demand, buffer->bytes);
}

// The float32 value that the maps make of an input by loading it, or NULL.
static Value *root_of(const Group *maps, Value *input) {
  if (input->type == DTYPE_F32) return input;
  for_each_use (use, input) {
    if (dtype_bytes(input->type) == 1 && node_is_map(use->node, SCALAR_CAST) &&
        use->node->outputs[0]->type == DTYPE_F32 && group_has_node(maps, use->node))
      return use->node->outputs[0];
  }
  return NULL;
}

static int vector_of(const Gemm *gemm) { return 16 / dtype_bytes(gemm->format.storage); }

static void offer(Backend *backend, Fuser *fuser, const Group *product) {
  Pointwise pointwise;
  if (product->tactic != &hopper_gemm_tactic || !pointwise_of_any_type(product, &pointwise) ||
      pointwise.format.storage == DTYPE_F32)
    return;
  const Group *maps = fuser_writer(fuser, &product->inputs.items[0]);
  const Product *p = pointwise.product;
  const int vector = vector_of(product->detail);
  Adopted adopted;
  if (!maps || maps->tactic != &generic_tactic || !feeds_first_input(maps, product) || p->channels % vector ||
      p->columns > MOST_COLUMNS || !epilogue_adopt(backend, maps, NULL, p->column_axis, &adopted))
    return;
  Prologue prologue = {.gemm = *(const Gemm *)product->detail};
  vec_each (operand, &adopted.group.inputs) {
    if (prologue.root || !can_be_fetched(backend, operand, &product->inputs.items[0])) continue;
    prologue.fetched = operand->value;
    prologue.root = root_of(maps, operand->value);
  }
  if (!prologue.root || !epilogue_adopt(backend, maps, prologue.root, p->column_axis, &adopted)) return;
  const int shared = epilogue_shared_registers(&adopted.group, &adopted.epilogue, vector);
  const int loaded = epilogue_loaded_registers(&adopted.group, &adopted.epilogue, vector);
  const int64_t table_bytes = round_up(shared, 4) * 4 * p->channels / vector;
  Group *group = table_bytes <= LARGEST_TABLE && loaded <= MOST_LOADED_REGISTERS
                     ? fuser_merge(fuser, &hopper_prologue_tactic, (const Group *[]){maps, product}, 2)
                     : NULL;
  if (!group || !group->outputs.items[0].internal) return;
  Gemm *gemm = &prologue.gemm;
  // Each of a row's four threads takes whole vectors.
  if (gemm->step_bytes < 64) {
    gemm->step_bytes = 64;
    gemm->steps[0] = gemm->channel_steps[0] = (int)ceil_div(p->channels, 4ll * vector);
  }
  gemm->packed = arena_copy(backend->arena, &(GemmPacked){.arena = backend->arena}, sizeof(GemmPacked));
  gemm->additions =
      (GemmAdditions){.table_bytes = (int)table_bytes,
                      .thread_bytes = gemm->step_bytes / 4,
                      .registers = shared + vector,
                      .block_registers = OPERAND_REGISTERS + gemm->step_bytes / 32 * (int)max_i64(loaded, 2),
                      .prologue_work = 2 + epilogue_map_work(&adopted.epilogue)};
  group->detail = arena_copy(backend->arena, &prologue, sizeof prologue);
  group->model = product;
  group->overwriter = 1;
  group->first_overwritable = maps->inputs.count + product->first_overwritable - 1;
  group->end_overwritable = maps->inputs.count + product->end_overwritable - 1;
  fuser_offer(fuser, group);
}

// The product, as one that reads the maps' operand.
static Group product_of_root(Backend *backend, const Group *group, Adopted *maps) {
  Prologue *prologue = group->detail;
  const Group generic = group_part(backend, group, 0);
  const Group product = group_part_as(backend, group, 1, &prologue->gemm);
  ensure(epilogue_adopt(backend, &generic, prologue->root, prologue->gemm.epilogue.column_axis, maps));
  Operand *input = product.inputs.items;
  input->value = prologue->fetched;
  ensure(group_find_operand(&generic, prologue->fetched, &input->at));
  placement_tidy(&input->at, &input->value->shape, &input->demand);
  return product;
}

// The product's smallest tiles are allowed whatever they need, which in 8 bits is often too much.
static bool would_spill(const Group *product, GemmParameters p) {
  enum { FEWEST_WORKING_REGISTERS = 24 };
  const Gemm *gemm = product->detail;
  const Tiling t = p.tiling;
  if (!format_is_8_bit(gemm->format)) return false;
  const int sums = t.blocks * t.columns / (p.promotion ? 1 : 2);
  return sums + epilogue_shared_registers(product, &gemm->epilogue, p.width) + gemm->additions.registers +
             t.blocks * gemm->additions.block_registers + FEWEST_WORKING_REGISTERS >
         gemm_share_registers(sums, &p);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  Adopted maps;
  const Group product = product_of_root(backend, group, &maps);
  gemm_configure(backend, &product, shapes, candidates);
  int kept = 0;
  vec_each (candidate, &candidates->list) {
    const Tiling tiling = tiling_of(&candidate->configuration);
    GemmParameters p;
    ensure(gemm_resources(backend, &product, &tiling, &p));
    // The last pair's second tile could be without a real row.
    if (!would_spill(&product, p) && (!tiling.paired || p.full_tiles)) candidates->list.items[kept++] = *candidate;
  }
  candidates->list.count = kept;
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  Adopted maps;
  const Group product = product_of_root(backend, group, &maps);
  const Gemm *gemm = product.detail;
  const Tiling tiling = tiling_of(configuration);
  GemmParameters p;
  ensure(gemm_resources(backend, &product, &tiling, &p));
  KernelWriter *k = gemm_begin_kernel(backend, "hopper_prologue", &product, &p);
  wgmma_define(k, "mma_from_registers", gemm->format, tiling.columns, true, false);
  epilogue_write_in(k, "prologue", &maps.group, &maps.epilogue, vector_of(gemm));
  const DType fetched = product.inputs.items[0].at.type;
  text_printf(&k->code, "typedef %s Fetched;\n", device_type(fetched));
  text_printf(&k->code,
              "#define PROLOGUE %d // channels\n#define TABLE_HOLDS_WEIGHTS %d\n#define DECODE(vector, i) %s\n",
              (int)gemm->sum.products[0].channels, epilogue_shares_weights_only(&maps.group, &maps.epilogue),
              column_as_float(k, fetched, "vector"));
  gemm_finish_kernel(k, block, &product, group, &p);
}

const Tactic hopper_prologue_tactic = {
    .name = "hopper_prologue", .tier = TIER_HOPPER, .configure = configure, .emit = emit, .offer = offer, .thrift = 3};
