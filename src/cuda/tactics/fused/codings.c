#include "cuda/tactics/fused/codings.h"

#include "eval/eval.h"

const Value *codings_find(const Value *value, int axis, ChannelCoding *codings) {
  const int64_t channels = value->shape.dims[axis].constant;
  for (int64_t c = 0; c < channels; ++c) codings[c] = (ChannelCoding){1, 0};
  for (; node_is_map(value->node, SCALAR_MUL) || node_is_map(value->node, SCALAR_SUB); value = value->node->inputs[0]) {
    Strided walk;
    Value *constant = value->node->inputs[1];
    if (node_is_map(constant->node, SCALAR_CAST) && dtype_bytes(constant->node->inputs[0]->type) == 1)
      constant = constant->node->inputs[0];
    const void *numbers = value_constant_data(constant, &walk);
    if (!numbers || value->type != DTYPE_F32 || !strided_is_constant(&walk, value->shape.rank)) return NULL;
    for (int other = 0; other < value->shape.rank; ++other)
      if (other != axis && !size_is(value->shape.dims[other], 1) && !size_is(walk.strides[other], 0)) return NULL;
    for (int64_t c = 0; c < channels; ++c) {
      const float number =
          (float)element_get_double(constant->type, numbers, walk.offset.constant + c * walk.strides[axis].constant);
      if (node_is_map(value->node, SCALAR_MUL))
        codings[c].scale *= number;
      else
        codings[c].shift -= number * codings[c].scale;
    }
  }
  return node_is_map(value->node, SCALAR_CAST) && value->type == DTYPE_F32 &&
                 dtype_bytes(value->node->inputs[0]->type) == 1
             ? value->node->inputs[0]
             : NULL;
}
