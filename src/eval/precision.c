#include "eval/kernels/block_loops.h"
#include "eval/kernels/kernels.h"
#include "ir/arithmetic.h"

VECTOR_KERNEL(round_to_tf32, 1, f32, f32, tf32_round(a))

static Tensor rounded(Memory *memory, const Tensor *x, DType through) {
  const Tensor distinct = tensor_without_repeats(*x), y = tensor_new(memory, DTYPE_F32, &distinct);
  Chain chain;
  chain_begin(&chain, DTYPE_F32);
  chain_unary(&chain, SCALAR_CAST, through, &distinct);
  if (through == DTYPE_F32)
    chain.steps[0].kernel = round_to_tf32;
  else
    chain_unary(&chain, SCALAR_CAST, DTYPE_F32, NULL);
  chain_end(&chain, &y);
  chain_run(&chain);
  return tensor_spread(y, x);
}

Tensor round_to_storage(Memory *memory, const Tensor *x, DType storage) {
  return x->type != DTYPE_F32 || storage == DTYPE_F32 ? *x : rounded(memory, x, storage);
}

Tensor round_to_arithmetic(Memory *memory, const Tensor *x, Arithmetic arithmetic) {
  static const DType through[] = {
      [ARITHMETIC_TF32] = DTYPE_F32, [ARITHMETIC_F16] = DTYPE_F16, [ARITHMETIC_BF16] = DTYPE_BF16};
  return x->type != DTYPE_F32 || arithmetic == ARITHMETIC_EXACT || arithmetic >= ARITHMETIC_I8
             ? *x
             : rounded(memory, x, through[arithmetic]);
}
