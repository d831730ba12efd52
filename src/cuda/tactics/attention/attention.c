#include "cuda/tactics/attention/attention.h"

#include <math.h>

#include "ir/attention.h"

enum { LONGEST = 1 << 28 };

static bool is_head_size(Size size, int widest) {
  return size_is_constant(size) && size.constant > 0 && size.constant <= widest;
}

bool attention_fits(const Node *node, int widest_head) {
  if (node->op != OP_ATTENTION || node->outputs[0]->type != DTYPE_F32) return false;
  const Shape *q = &node->inputs[QUERY]->shape, *v = &node->inputs[VALUE]->shape;
  const AttentionAttributes *as = &node->as.attention;
  if (as->windowed || as->soft_cap != 0 || as->extras >> ATTENTION_KEPT) return false;
  return is_head_size(q->dims[3], widest_head) && is_head_size(v->dims[3], widest_head) &&
         size_lower_bound(v->dims[1]) > 0 && as->scale > 0 && isfinite(as->scale) &&
         epilogue_fits(node->outputs[0], 3) && size_upper_bound(q->dims[2]) <= LONGEST &&
         size_upper_bound(v->dims[2]) <= LONGEST && size_upper_bound(as->causal_offset) <= LONGEST &&
         size_lower_bound(as->causal_offset) >= -LONGEST;
}

void attention_claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  const Demand rows = {.type = operand_format(anchor->arithmetic).storage, .vector_rows = true, .inner_axis = 3};
  group_add_node(backend, group, anchor);
  for (int i = 0; i < anchor->input_count; ++i)
    vec_push(backend->arena, &group->inputs,
             (Operand){.value = anchor->inputs[i], .demand = i == MASK ? (Demand){0} : rows});
  Epilogue *epilogue = group->detail = arena_new(backend->arena, Epilogue, 1);
  epilogue_claim(backend, group, owners, anchor->outputs[0], 3, epilogue);
  // What reads the result usually wants the heads of a query side by side.
  vec_each (output, &group->outputs) output->demand.merged_axes = 0;
}

static bool has_mask(const Group *group) { return group->anchor->input_count > MASK; }

static bool mask_varies_by_query(const Group *group) {
  return has_mask(group) && !size_is(group->inputs.items[MASK].at.walk.strides[2], 0) &&
         !size_is(group->anchor->inputs[MASK]->shape.dims[2], 1);
}

int attention_mask_registers(const Group *group, int keys) {
  return !has_mask(group) ? 0 : mask_varies_by_query(group) ? keys / 2 : keys / 4;
}

static void write_mask(KernelWriter *k, const Operand *mask) {
  static const char *const strides[] = {"mask_batch", "mask_head", "mask_row", "mask_column"};
  kernel_pointer(k, "mask", &mask->at, ACCESS_READ);
  for (int axis = 0; axis < 4; ++axis) kernel_size(k, strides[axis], mask->at.walk.strides[axis]);
  text_printf(&k->code, "#define DECODE_MASK(x) %s\n", kernel_cast(k, mask->at.type, DTYPE_F32, "(x)"));
}

void attention_write(KernelWriter *k, const Group *group) {
  const AttentionAttributes *as = &group->anchor->as.attention;
  const Operand *inputs = group->inputs.items;
  const Size *q = inputs[QUERY].value->shape.dims, *keys = inputs[KEY].value->shape.dims;
  const KernelConstant constants[] = {
      {"DEPTH", q[3].constant},    {"WIDTH", inputs[VALUE].value->shape.dims[3].constant},
      {"CAUSAL", as->causal},      {"ZERO_MASKED_ROWS", as->zero_masked_rows},
      {"MASKED", has_mask(group)}, {"MASK_VARIES_BY_QUERY", mask_varies_by_query(group)}};
  kernel_define_all(k, constants, COUNT_OF(constants));
  if (has_mask(group)) write_mask(k, &inputs[MASK]);

  kernel_size(k, "heads", q[1]);
  kernel_size(k, "heads_per_key", size_div(q[1], keys[1]));
  kernel_size(k, "queries", q[2]);
  kernel_size(k, "keys", keys[2]);
  kernel_size(k, "causal_offset", as->causal_offset);
  epilogue_write(k, group, group->detail, 8);
  text_printf(&k->code, "#define SCALE %s\n#define PACK_OPERAND pack_%s\n", kernel_literal(k, DTYPE_F32, &as->scale),
              operand_format(group->anchor->arithmetic).name);
}
