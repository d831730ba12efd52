// Matmuls in the types that no tensor core of ours takes: float64, and 32- and 64-bit integers.
#include "cuda/codegen/kernel.h"

enum { SIDE = 16, TILE_ROWS = 64, MOST_BLOCKS = 1 << 20 };

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  (void)owners;
  if (anchor->op != OP_MATMUL) return false;
  Value *result = anchor->outputs[0];
  if (result->type == DTYPE_F32 || dtype_bytes(result->type) < 4 || size_is(shape_count(&result->shape), 0) ||
      size_is(shape_count(&anchor->inputs[0]->shape), 0) || anchor->inputs[0]->type != result->type)
    return false;
  group_add_node(backend, group, anchor);
  for (int i = 0; i < 2; ++i) vec_push(backend->arena, &group->inputs, (Operand){.value = anchor->inputs[i]});
  vec_push(backend->arena, &group->outputs, (Operand){.value = result});
  group->any_output_layout = true;
  return true;
}

// Defines NAME_matrix(args, batch), and gives the strides of its rows and columns.
static void add_matrices(KernelWriter *k, const char *name, const Operand *operand, Access access) {
  const Shape *shape = &operand->value->shape;
  const Size *strides = operand->at.walk.strides;
  kernel_long(k, kernel_text(k, "%s_down", name), strides[shape->rank - 2]);
  kernel_long(k, kernel_text(k, "%s_across", name), strides[shape->rank - 1]);
  text_printf(&k->code, "DEVICE auto %s_matrix(const Arguments &args, i64 batch) {\n  auto at = %s;\n", name,
              kernel_pointer(k, name, &operand->at, access));
  for (int axis = shape->rank - 3; axis >= 0; --axis) {
    const char *extent = kernel_size(k, NULL, shape->dims[axis]);
    text_printf(&k->code, "  at += batch %% %s * %s;\n  batch /= %s;\n", extent, kernel_size(k, NULL, strides[axis]),
                extent);
  }
  text_printf(&k->code, "  return at;\n}\n");
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  (void)configuration;
  const Value *result = group->anchor->outputs[0];
  const int last = result->shape.rank - 1;
  const Size rows = result->shape.dims[last - 1], columns = result->shape.dims[last];
  const int tile_columns = size_upper_bound(columns) <= SIDE                ? SIDE
                           : size_upper_bound(columns) <= 2 * (int64_t)SIDE ? 2 * SIDE
                                                                            : 4 * SIDE;
  const Size tiles =
      size_mul(shape_product(&result->shape, 0, last - 1),
               size_mul(size_ceil_div(rows, size_of(TILE_ROWS)), size_ceil_div(columns, size_of(tile_columns))));
  KernelWriter *k = kernel_begin(backend, "wide_gemm");
  kernel_define(k, "SIDE", SIDE);
  kernel_define(k, "TILE_ROWS", TILE_ROWS);
  kernel_define(k, "TILE_COLUMNS", tile_columns);
  kernel_long(k, "rows", rows);
  kernel_long(k, "columns", columns);
  kernel_long(k, "depth", group->anchor->inputs[0]->shape.dims[last]);
  kernel_long(k, "tiles", tiles);
  add_matrices(k, "a", &group->inputs.items[0], ACCESS_READ);
  add_matrices(k, "b", &group->inputs.items[1], ACCESS_READ);
  add_matrices(k, "y", &group->outputs.items[0], ACCESS_WRITE);
  // Sums of integers wrap, which only unsigned ones may.
  const DType sum = result->type == DTYPE_F64 ? DTYPE_F64 : dtype_bytes(result->type) == 8 ? DTYPE_U64 : DTYPE_U32;
  text_printf(&k->code, "typedef %s Number;\n#include \"wide_gemm.cuh\"\n", device_type(sum));
  k->launch.grid[0] = size_min(tiles, size_of(MOST_BLOCKS));
  k->launch.threads = SIDE * SIDE;
  kernel_finish(k, block, group_label(backend, group, kernel_text(k, "%dx%d", TILE_ROWS, tile_columns)));
}

const Tactic wide_gemm_tactic = {.name = "wide_gemm", .tier = TIER_PORTABLE, .claim = claim, .emit = emit};
