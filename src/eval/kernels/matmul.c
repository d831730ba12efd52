#include "eval/kernels/kernels.h"
#include "eval/kernels/product.h"
#include "eval/kernels/tile.h"

// Matrices that share their right factor become one tall matrix, so that the factor is packed once.
static void stack_rows(Tensor *a, Tensor *b, Chain *finish) {
  for (int axis = a->rank - 3; axis >= 0; --axis) {
    if ((b->dims[axis] > 1 && b->strides[axis]) || !tensor_can_merge(a, axis) || !chain_merge(finish, axis)) return;
    tensor_merge(a, axis);
    b->dims[axis] = 1;
    tensor_merge(b, axis);
  }
}

void kernel_matmul(Memory *memory, const Tensor *a, const Tensor *b, Chain *finish, const Tensor *y) {
  const DType type = tile_type(a->type);
  if (type != a->type) {
    chain_begin(finish, type);
    chain_unary(finish, SCALAR_CAST, a->type, NULL);
  }
  chain_end(finish, y);
  Product product = {.left = tensor_cast(memory, a, type), .right = tensor_cast(memory, b, type), .finish = finish};
  stack_rows(&product.left, &product.right, finish);

  const int depth_axis = product.right.rank - 2;
  const int64_t depth = product.right.dims[depth_axis];
  int64_t *offsets = memory_new(memory, int64_t, depth);
  for (int64_t k = 0; k < depth; ++k) offsets[k] = k * product.right.strides[depth_axis];
  product.depth_offsets = offsets;
  product.right.dims[depth_axis] = 1;
  tensor_merge(&product.right, depth_axis);
  product_run(&product);
}
