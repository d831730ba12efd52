// The tactic that takes a LayerNorm or an RMSNorm into the product before it: see hopper_row_norm.cuh.
#include "cuda/fuser.h"
#include "cuda/layout.h"
#include "cuda/tactics/matmul/hopper_gemm.h"
#include "ir/composites/norm.h"

extern const Tactic hopper_row_norm_tactic;

// The group's parts are the product and the generic kernel.
typedef struct RowNorm {
  Gemm gemm; // with the additions set
  Norm norm;
} RowNorm;

static int axis_of(const Norm *norm) { return __builtin_ctz(norm->axes); }

// Finds the kernel's one norm, over one axis of something that the kernel loads.
static bool find_norm(const Group *generic, Norm *norm, Operand *input) {
  vec_each (node, &generic->nodes) {
    if ((*node)->op != OP_MAP || !match_norm((*node)->outputs[0], norm)) continue;
    *input = (Operand){.value = norm->input};
    return __builtin_popcount(norm->axes) == 1 && group_find_operand(generic, norm->input, &input->at);
  }
  return false;
}

static bool lie_alike(const Operand *a, const Operand *b) {
  Placement moved = b->at;
  moved.buffer = a->at.buffer;
  return shape_same(&a->value->shape, &b->value->shape) && placement_same(&a->at, &moved, &a->value->shape);
}

static void offer(Backend *backend, Fuser *fuser, const Group *generic) {
  RowNorm own;
  Operand input;
  Adopted after;
  if (generic->tactic != &generic_tactic || !find_norm(generic, &own.norm, &input)) return;
  const Group *product = fuser_writer(fuser, &input);
  if (!product || product->tactic != &hopper_gemm_tactic || !gemm_writes_rows_of(product, &input, axis_of(&own.norm)) ||
      !epilogue_adopt(backend, generic, own.norm.output, axis_of(&own.norm), &after) ||
      adopted_reads_from(&after, product))
    return;
  own.gemm = *(const Gemm *)product->detail;
  const int width = gemm_width(product);
  if (own.gemm.columns.constant % width || own.gemm.columns.constant > GEMM_LARGEST_CLUSTER * GEMM_WIDEST_TILE) return;
  Group *group = fuser_merge(fuser, &hopper_row_norm_tactic, (const Group *[]){product, generic}, 2);
  if (!group) return;
  own.gemm.additions = (GemmAdditions){.registers = (epilogue_shared_registers(&after.group, &after.epilogue, width) +
                                                     epilogue_loaded_registers(&after.group, &after.epilogue, width)) /
                                                    2,
                                       .map_work = 8 + epilogue_map_work(&after.epilogue),
                                       .whole_chunks = true,
                                       .whole_rows = true};
  vec_each (output, &group->outputs) {
    const bool second = output >= group->outputs.items + product->outputs.count;
    own.gemm.additions.moved_bytes += (second - output->internal) * dtype_bytes(output->at.type);
  }
  // Both results are alive beside the product's input, which the norm alone would outlive.
  if (!group->outputs.items[0].internal)
    group->scratch_bytes = backend->plan->buffers.items[generic->outputs.items[0].at.buffer].bytes;
  group->detail = arena_copy(backend->arena, &own, sizeof own);
  // The normalised rows are stored after the residual's last load, so they can take its place at no cost in speed.
  const Operand *sum = &group->outputs.items[0], *normalised = &group->outputs.items[product->outputs.count];
  group->overwriter = sum->internal || lie_alike(sum, normalised) ? product->outputs.count : 0;
  group->first_overwritable = product->first_overwritable;
  group->end_overwritable = product->end_overwritable;
  fuser_offer(fuser, group);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const Group product = group_part_as(backend, group, 0, &((RowNorm *)group->detail)->gemm);
  gemm_configure(backend, &product, shapes, candidates);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const Norm *norm = &((const RowNorm *)group->detail)->norm;
  const Group product = group_part_as(backend, group, 0, &((RowNorm *)group->detail)->gemm),
              generic = group_part(backend, group, 1);
  const Tiling tiling = tiling_of(configuration);
  GemmParameters p;
  Adopted after;
  ensure(gemm_resources(backend, &product, &tiling, &p) &&
         epilogue_adopt(backend, &generic, norm->output, axis_of(norm), &after));
  KernelWriter *k = gemm_begin_kernel(backend, "hopper_row_norm", &product, &p);
  epilogue_write_in(k, "normalised", &after.group, &after.epilogue, p.width);
  text_printf(&k->code, "#define ROW_NORM\n#define CENTRES %d\n#define EPSILON %s\n#define DECODE(vector, i) %s\n",
              norm->centres, kernel_literal(k, DTYPE_F32, &norm->epsilon),
              kernel_cast(k, product.outputs.items[0].at.type, DTYPE_F32, "column_at(vector, i)"));
  gemm_finish_kernel(k, block, &product, group, &p);
}

const Tactic hopper_row_norm_tactic = {
    .name = "hopper_row_norm", .tier = TIER_HOPPER, .configure = configure, .emit = emit, .offer = offer, .thrift = 3};
