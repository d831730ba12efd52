// The tactic that takes the attention over short sequences into their QKV projection: see hopper_self_attention.cuh.
#include "cuda/fuser.h"
#include "cuda/tactics/attention/hopper_blockings.h"
#include "cuda/tactics/attention/mask.h"
#include "cuda/tactics/matmul/hopper_gemm.h"

extern const Tactic hopper_attention_tactic, hopper_self_attention_tactic;

enum { CHUNK_COLUMNS = 32, CHUNK_WIDTH = 8 };

// True if the product's one result is a dense matrix of half floats, whose rows its tiles have in order.
static bool is_projection(const Group *product) {
  if (!product || product->tactic != &hopper_gemm_tactic || product->outputs.count != 1) return false;
  const Gemm *gemm = product->detail;
  const Operand *result = product->outputs.items;
  const Shape *shape = &result->value->shape;
  const Strided dense = strided_dense(shape);
  for (int axis = 0; axis < shape->rank; ++axis)
    if (!size_is(shape->dims[axis], 1) && !size_same(result->at.walk.strides[axis], dense.strides[axis])) return false;
  return gemm->sum.product_count == 1 && gemm->sum.products[0].pointwise && gemm_width(product) == CHUNK_WIDTH &&
         dtype_bytes(result->at.type) == 2 && gemm->epilogue.column_axis == shape->rank - 1 &&
         gemm_writes_rows_of(product, result, shape->rank - 1);
}

static bool is_whole_chunks(Size columns) {
  return size_is_constant(columns) && columns.constant >= 0 && columns.constant % CHUNK_COLUMNS == 0;
}

// False unless the queries, the keys and the values are each some columns of all the projection's rows.
static bool find_heads(const Group *product, const Group *attention, GemmHeads *heads) {
  static const int sections[] = {ATTENTION_KEYS, ATTENTION_VALUES, ATTENTION_QUERIES};
  const Gemm *gemm = product->detail;
  const Placement *whole = &product->outputs.items[0].at;
  const Operand *inputs = attention->inputs.items;
  const Shape *shape = &inputs->value->shape;
  const Size batch = shape->dims[0], count = shape->dims[1], tokens = shape->dims[2], head = shape->dims[3];
  const Size stride = size_is(count, 1) ? head : inputs->at.walk.strides[1];
  if (!size_is_constant(count) || !is_whole_chunks(stride) || stride.constant < head.constant ||
      !size_is(gemm->columns, 3 * count.constant * head.constant) ||
      !size_same(size_mul(batch, tokens), epilogue_rows(&gemm->epilogue)))
    return false;
  *heads = (GemmHeads){.size = (int)head.constant, .stride = (int)stride.constant, .sequences = batch, .rows = tokens};
  for (int i = 0; i < COUNT_OF(sections); ++i) {
    const Operand *input = &inputs[sections[i]];
    const Strided *walk = &input->at.walk;
    const Size start = size_sub(walk->offset, whole->walk.offset);
    const Size strides[] = {size_mul(tokens, gemm->columns), stride, gemm->columns, size_of(1)};
    if (input->at.buffer != whole->buffer || !shape_same(&input->value->shape, shape) || !is_whole_chunks(start) ||
        start.constant + (count.constant - 1) * stride.constant + head.constant > gemm->columns.constant)
      return false;
    for (int axis = 0; axis < COUNT_OF(strides); ++axis)
      if (!size_is(shape->dims[axis], 1) && !size_same(walk->strides[axis], strides[axis])) return false;
    heads->starts[i] = (int)start.constant;
  }
  return true;
}

static void offer(Backend *backend, Fuser *fuser, const Group *attention) {
  const double work_per_score = 60; // as instructions of an epilogue
  if (attention->tactic != &hopper_attention_tactic || !hopper_attention_suits_projection(backend, attention)) return;
  const Group *product = fuser_writer(fuser, attention->inputs.items);
  GemmHeads heads;
  if (!is_projection(product) || !find_heads(product, attention, &heads)) return;
  Group *group = fuser_merge(fuser, &hopper_self_attention_tactic, (const Group *[]){product, attention}, 2);
  if (!group || !group->outputs.items[0].internal || fuser_links(group) != COUNT_OF(heads.starts)) return;
  Gemm *gemm = group->detail = arena_copy(backend->arena, product->detail, sizeof *gemm);
  const double scores = (double)size_upper_bound(heads.rows) / (3 * heads.size); // for each element of a tile
  gemm->additions = (GemmAdditions){.map_work = scores * (work_per_score + 2 * mask_instructions(attention)),
                                    .moved_bytes = dtype_bytes(attention->outputs.items[0].at.type) / 3.0 - 2,
                                    .whole_chunks = true,
                                    .heads = heads};
  fuser_offer(fuser, group);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const Group product = group_part_as(backend, group, 0, group->detail);
  gemm_configure(backend, &product, shapes, candidates);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const GemmHeads *heads = &((const Gemm *)group->detail)->additions.heads;
  const Group product = group_part_as(backend, group, 0, group->detail), attention = group_part(backend, group, 1);
  const Tiling tiling = tiling_of(configuration);
  GemmParameters p;
  ensure(gemm_resources(backend, &product, &tiling, &p));
  const AttentionParameters a = attention_parameters(&attention, (int)round_up(size_upper_bound(heads->rows), 16), 1);
  const OperandFormat format = operand_format(attention.anchor->arithmetic);
  KernelWriter *k = gemm_begin_kernel(backend, "hopper_self_attention", &product, &p);
  wgmma_define(k, "score", format, a.keys, true, false);
  wgmma_define(k, "gather", format, a.columns, true, true);
  text_printf(&k->code, "namespace attended {\n\n");
  attention_write_in(k, "attended", &attention, &a);
  text_printf(&k->code, "#include \"attention.cuh\"\n\n}\n\n#define SELF_ATTENTION\n");
  gemm_finish_kernel(k, block, &product, group, &p);
}

const Tactic hopper_self_attention_tactic = {.name = "hopper_self_attention",
                                             .tier = TIER_HOPPER,
                                             .configure = configure,
                                             .emit = emit,
                                             .offer = offer,
                                             .thrift = 5};
