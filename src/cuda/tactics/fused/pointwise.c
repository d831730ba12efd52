#include "cuda/tactics/fused/pointwise.h"

#include "cuda/tactics/matmul/hopper_gemm.h"
#include "cuda/tactics/matmul/portable/portable_gemm.h"

bool pointwise_of_any_type(const Group *group, Pointwise *pointwise) {
  if (group && group->tactic == &hopper_gemm_tactic) {
    const Gemm *gemm = group->detail;
    *pointwise = (Pointwise){&gemm->sum, gemm->sum.products, &gemm->epilogue, gemm->format};
  } else if (group && group->tactic == &mma_gemm_tactic) {
    const PortableGemm *gemm = group->detail;
    *pointwise = (Pointwise){&gemm->sum, &gemm->product, &gemm->epilogue, gemm->format};
  } else {
    return false;
  }
  const Value *input = pointwise->product->node->inputs[0];
  return pointwise->sum->product_count == 1 && product_is_plain(pointwise->product) && pointwise->product->pointwise &&
         group->inputs.items[0].value == (format_is_8_bit(pointwise->format) ? input->node->inputs[0] : input) &&
         group->inputs.items[0].demand.vector_rows &&
         group->inputs.items[0].demand.inner_axis == pointwise->product->column_axis;
}

bool pointwise_of(const Group *group, Pointwise *pointwise) {
  return pointwise_of_any_type(group, pointwise) && dtype_bytes(pointwise->format.storage) == 2;
}

bool feeds_first_input(const Group *group, const Group *reader) {
  const Operand *output = group->outputs.items;
  for (int i = 1; i < reader->inputs.count; ++i)
    if (reader->inputs.items[i].at.buffer == output->at.buffer) return false;
  return group->outputs.count == 1 && output->value == reader->inputs.items[0].value;
}

bool is_gate_for_channels(const Group *maps, const Value *gates) {
  Placement at;
  if (!group_find_operand(maps, gates, &at)) return false;
  const Strided *walk = &at.walk;
  bool fits = at.type == DTYPE_F16 && size_is(walk->strides[1], 1) && size_divides(walk->offset, size_of(8), NULL) &&
              (size_is(gates->shape.dims[0], 1) || size_divides(walk->strides[0], size_of(8), NULL));
  for (int axis = 2; axis < gates->shape.rank; ++axis)
    fits &= size_is(gates->shape.dims[axis], 1) || size_is(walk->strides[axis], 0);
  return fits;
}
