#include "cuda/tactics/matmul/repair.h"

#include "cuda/tactics/conv_geometry.h"
#include "cuda/tactics/matmul/repair_parameters.cuh"

Repair repair_prepare(Arena *arena, const LinearSum *sum, OperandFormat format) {
  if (!dtype_is_float(format.storage)) return (Repair){0};
  const Product *p = sum->products;
  const WeightTile all = {.columns = p->groups * p->columns, .channels = p->channels};
  const size_t bytes = (size_t)(p->tap_count * all.columns * all.channels * dtype_bytes(format.storage));
  void *weights = arena_alloc(arena, bytes, 1);
  product_read(p, WEIGHT_VALUES, format.storage, all, weights);
  float *bias = arena_new(arena, float, all.columns);
  for (int64_t column = 0; column < all.columns; ++column) bias[column] = linear_sum_bias(sum, column);
  return (Repair){{weights, bytes}, {(const uint8_t *)bias, (size_t)all.columns * sizeof *bias}};
}

void repair_write(KernelWriter *k, const Repair *repair, const Product *p, const Operand *input) {
  if (!repair->weights.size) {
    text_printf(&k->functions,
                "template <int N> DEVICE void repair_columns(const Arguments &, int, int, f32 (&)[N]) {}\n\n");
    return;
  }
  const RepairParameters parameters = {.spatial = p->spatial,
                                       .transposed = p->transposed,
                                       .taps = (int)p->tap_count,
                                       .groups = (int)p->groups,
                                       .channels = (int)p->channels,
                                       .columns = (int)p->columns};
  kernel_parameters(k, "repair_parameters.cuh", RepairParameters, "REPAIR", &parameters);
  kernel_pointer(k, "repair_input", &input->at, ACCESS_READ);
  kernel_size(k, "repair_image_stride", input->at.walk.strides[0]);
  kernel_weights(k, "repair_weights", input->at.type, repair->weights);
  kernel_weights(k, "repair_bias", DTYPE_F32, repair->bias);
  conv_write_named_axes(k, "repair_axis", p->node, &input->at, p->spatial, 1);
  const char *widened = kernel_cast(k, input->at.type, DTYPE_F32, "x");
  text_printf(&k->functions, "DEVICE f32 repair_widen(%s x) { return %s; }\n#include \"repair.cuh\"\n\n",
              device_type(input->at.type), widened);
}
