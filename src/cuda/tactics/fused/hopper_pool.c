// The tactic that takes a pool into the convolution before it: see hopper_pool.cuh.
#include "cuda/fuser.h"
#include "cuda/tactics/matmul/hopper_gemm.h"

extern const Tactic hopper_pool_tactic;

// The group's parts are the convolution and the generic kernel.
typedef struct Pooled {
  Gemm gemm; // with the additions set
  Node *pool;
} Pooled;

// True if the windows tile the image, with two pixels along a line, and one or two along the other axes.
static bool tiles_in_pairs(const Node *pool) {
  const Window *w = &pool->as.pool.window;
  for (int axis = 0; axis < w->rank; ++axis)
    if (w->taps[axis] > 2 || w->stride[axis] != w->taps[axis] || (w->taps[axis] > 1 && w->dilation[axis] > 1) ||
        !size_is(w->before[axis], 0) ||
        !size_same(size_times(pool->outputs[0]->shape.dims[2 + axis], w->taps[axis]),
                   pool->inputs[0]->shape.dims[2 + axis]))
      return false;
  return w->taps[w->rank - 1] == 2 && (pool->as.pool.kind == REDUCE_MAX || pool->as.pool.kind == REDUCE_SUM);
}

// Finds the kernel's pool of something that it loads.
static Node *find_pool(const Group *generic, Operand *input) {
  vec_each (node, &generic->nodes) {
    if ((*node)->op != OP_WINDOW) continue;
    *input = (Operand){.value = (*node)->inputs[0]};
    return tiles_in_pairs(*node) && group_find_operand(generic, input->value, &input->at) ? *node : NULL;
  }
  return NULL;
}

static bool pairs_along(const Node *pool, int axis) {
  const int own = pool->as.pool.window.rank - MAX_SPATIAL + axis;
  return own >= 0 && pool->as.pool.window.taps[own] == 2;
}

// Counts the second epilogue, which runs once for each window.
static void add_work(const Group *group, const Adopted *after, int width, GemmAdditions *additions) {
  const int window = 2 << (additions->pool_y + additions->pool_z), own_outputs = group->parts.items[1].first_output;
  additions->registers = window * width / 2 + epilogue_shared_registers(&after->group, &after->epilogue, width) +
                         epilogue_loaded_registers(&after->group, &after->epilogue, width);
  additions->map_work = 2 + (8 + epilogue_map_work(&after->epilogue)) / window;
  additions->whole_chunks = true;
  for (int i = 0; i < group->outputs.count; ++i) {
    const Operand *output = &group->outputs.items[i];
    additions->moved_bytes += (i < own_outputs ? -output->internal : 1.0 / window) * dtype_bytes(output->at.type);
  }
}

static void offer(Backend *backend, Fuser *fuser, const Group *generic) {
  Pooled own;
  Operand input;
  Adopted after;
  if (generic->tactic != &generic_tactic || !(own.pool = find_pool(generic, &input))) return;
  const Group *product = fuser_writer(fuser, &input);
  if (!product || product->tactic != &hopper_gemm_tactic || !gemm_writes_rows_of(product, &input, 1)) return;
  own.gemm = *(const Gemm *)product->detail;
  if (!own.gemm.sum.products[0].spatial || !shape_same(&own.gemm.sum.root->shape, &input.value->shape) ||
      !gemm_pair_lines(&own.gemm, pairs_along(own.pool, AXIS_Y), pairs_along(own.pool, AXIS_Z)) ||
      !epilogue_adopt(backend, generic, own.pool->outputs[0], 1, &after) || adopted_reads_from(&after, product))
    return;
  Group *group = fuser_merge(fuser, &hopper_pool_tactic, (const Group *[]){product, generic}, 2);
  if (!group) return;
  add_work(group, &after, gemm_width(product), &own.gemm.additions);
  // The pooled result is alive beside the convolution's input. It can stand in for a result that is not stored, unless
  // that would have taken its residual's place.
  if (!group->outputs.items[0].internal || product->end_overwritable > product->first_overwritable)
    vec_each (output, &generic->outputs)
      group->scratch_bytes = size_add(group->scratch_bytes, backend->plan->buffers.items[output->at.buffer].bytes);
  if (!group->outputs.items[0].internal) {
    group->first_overwritable = product->first_overwritable;
    group->end_overwritable = product->end_overwritable;
  }
  group->detail = arena_copy(backend->arena, &own, sizeof own);
  fuser_offer(fuser, group);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const Group product = group_part_as(backend, group, 0, &((Pooled *)group->detail)->gemm);
  gemm_configure(backend, &product, shapes, candidates);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const Node *pool = ((const Pooled *)group->detail)->pool;
  const Group product = group_part_as(backend, group, 0, &((Pooled *)group->detail)->gemm),
              generic = group_part(backend, group, 1);
  const Tiling tiling = tiling_of(configuration);
  GemmParameters p;
  Adopted after;
  ensure(gemm_resources(backend, &product, &tiling, &p) &&
         epilogue_adopt(backend, &generic, pool->outputs[0], 1, &after));
  KernelWriter *k = gemm_begin_kernel(backend, "hopper_pool", &product, &p);
  epilogue_write_in(k, "pooled", &after.group, &after.epilogue, p.width);
  const ScalarOp combine = pool->as.pool.kind == REDUCE_MAX ? SCALAR_MAX : SCALAR_ADD;
  text_printf(&k->code, "#define POOL(a, b) %s\n#define DECODE(vector, i) %s\n",
              kernel_scalar(k, combine, DTYPE_F32, (const char *[]){"a", "b"}, false),
              kernel_cast(k, product.outputs.items[0].at.type, DTYPE_F32, "column_at(vector, i)"));
  gemm_finish_kernel(k, block, &product, group, &p);
}

const Tactic hopper_pool_tactic = {
    .name = "hopper_pool", .tier = TIER_HOPPER, .configure = configure, .emit = emit, .offer = offer, .thrift = 3};
