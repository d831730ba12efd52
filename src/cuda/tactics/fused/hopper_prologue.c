// The tactic that takes the maps in front of a pointwise product into its kernel: see hopper_prologue.cuh.
#include "cuda/fuser.h"
#include "cuda/layout.h"
#include "cuda/tactics/fused/pointwise.h"
#include "cuda/tactics/matmul/hopper_gemm.h"

extern const Tactic hopper_prologue_tactic;

// Each tile of columns repeats the maps.
enum { MOST_COLUMNS = 1024, LARGEST_TABLE = 32 << 10, MOST_LOADED_REGISTERS = 8, VECTOR = 8 };

// The group's parts are the generic kernel and the product.
typedef struct Prologue {
  Gemm gemm;   // with the additions set
  Value *root; // the operand of the maps that the product fetches
} Prologue;

// True if the operand could be the product's input itself.
static bool can_be_fetched(const Backend *backend, const Operand *operand, const Operand *input) {
  const Buffer *buffer = &backend->plan->buffers.items[operand->at.buffer];
  return operand->value->type == DTYPE_F32 && buffer->kind != BUFFER_WEIGHT &&
         placement_meets(&operand->at, &operand->value->shape, &input->demand, buffer->bytes);
}

static void offer(Backend *backend, Fuser *fuser, const Group *product) {
  Pointwise pointwise;
  if (product->tactic != &hopper_gemm_tactic || !pointwise_of(product, &pointwise)) return;
  const Group *maps = fuser_writer(fuser, &product->inputs.items[0]);
  const Product *p = pointwise.product;
  Adopted adopted;
  if (!maps || maps->tactic != &generic_tactic || !feeds_first_input(maps, product) || p->channels % VECTOR ||
      p->columns > MOST_COLUMNS || !epilogue_adopt(backend, maps, NULL, p->column_axis, &adopted))
    return;
  Prologue prologue = {.gemm = *(const Gemm *)product->detail};
  vec_each (operand, &adopted.group.inputs) {
    if (!prologue.root && can_be_fetched(backend, operand, &product->inputs.items[0])) prologue.root = operand->value;
  }
  if (!prologue.root || !epilogue_adopt(backend, maps, prologue.root, p->column_axis, &adopted)) return;
  const int shared = epilogue_shared_registers(&adopted.group, &adopted.epilogue, VECTOR);
  const int loaded = epilogue_loaded_registers(&adopted.group, &adopted.epilogue, VECTOR);
  const int64_t table_bytes = round_up(shared, 4) * 4 * p->channels / VECTOR;
  Group *group = table_bytes <= LARGEST_TABLE && loaded <= MOST_LOADED_REGISTERS
                     ? fuser_merge(fuser, &hopper_prologue_tactic, (const Group *[]){maps, product}, 2)
                     : NULL;
  if (!group || !group->outputs.items[0].internal) return;
  prologue.gemm.additions = (GemmAdditions){.table_bytes = (int)table_bytes,
                                            .registers = shared + 8,
                                            .block_registers = prologue.gemm.step_bytes / 32 * (4 + 2 * loaded),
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
  Group product = group_part(backend, group, 1);
  ensure(epilogue_adopt(backend, &generic, prologue->root, prologue->gemm.epilogue.column_axis, maps));
  Operand *input = product.inputs.items;
  input->value = prologue->root;
  input->at = maps->root_at;
  placement_tidy(&input->at, &input->value->shape, &input->demand);
  product.detail = &prologue->gemm;
  return product;
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  Adopted maps;
  const Group product = product_of_root(backend, group, &maps);
  gemm_configure(backend, &product, shapes, candidates);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  Adopted maps;
  const Group product = product_of_root(backend, group, &maps);
  const Gemm *gemm = product.detail;
  const Tiling tiling = tiling_of(configuration);
  GemmParameters p;
  ensure(gemm_resources(backend, &product, &tiling, &p));
  KernelWriter *k = gemm_begin_kernel(backend, "hopper_prologue", &product, &p);
  epilogue_write_in(k, "prologue", &maps.group, &maps.epilogue, VECTOR);
  text_printf(&k->code,
              "#define PROLOGUE %d // channels\n#define TABLE_HOLDS_WEIGHTS %d\n#define DECODE(vector, i) %s\n",
              (int)gemm->sum.products[0].channels, epilogue_shares_weights_only(&maps.group, &maps.epilogue),
              kernel_cast(k, gemm->format.storage, DTYPE_F32, "column_at(vector, i)"));
  gemm_finish_kernel(k, block, &product, group, &p);
}

const Tactic hopper_prologue_tactic = {
    .name = "hopper_prologue", .tier = TIER_HOPPER, .configure = configure, .emit = emit, .offer = offer, .thrift = 3};
