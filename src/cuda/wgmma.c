#include "cuda/wgmma.h"

#include "ir/scalar_math.h"

OperandFormat operand_format(Arithmetic arithmetic) {
  switch (arithmetic) {
  case ARITHMETIC_F16: return (OperandFormat){DTYPE_F16, "f16"};
  case ARITHMETIC_BF16: return (OperandFormat){DTYPE_BF16, "bf16"};
  case ARITHMETIC_TF32: return (OperandFormat){DTYPE_F32, "tf32"};
  default: return (OperandFormat){DTYPE_NONE, NULL};
  }
}

void operand_store(OperandFormat format, void *place, float weight) {
  if (format.storage == DTYPE_F32)
    *(f32 *)place = weight != weight ? weight : float_of_bits((bits_of_float(weight) + 0x1000) & ~0x1FFFu);
  else
    *(u16 *)place = format.storage == DTYPE_F16 ? f16_encode(weight) : bf16_encode(weight);
}

float operand_round(OperandFormat format, float weight) {
  union {
    f32 wide;
    u16 half;
  } stored;
  operand_store(format, &stored, weight);
  return format.storage == DTYPE_F32   ? stored.wide
         : format.storage == DTYPE_F16 ? f16_decode(stored.half)
                                       : bf16_decode(stored.half);
}

void wgmma_define(KernelWriter *k, const char *name, OperandFormat format, int n, bool from_registers,
                  bool transposed_b) {
  Text *out = &k->functions;
  const int sums = n / 2, b = sums + (from_registers ? 4 : 1), bytes = dtype_bytes(format.storage);
  text_printf(out, "#include \"wgmma.cuh\"\n\nDEFINE_WGMMA%s(%s, f32, %s, %s, %d, %d,\n",
              from_registers ? "_FROM_REGISTERS" : "", name, format.name, format.name, n, transposed_b);
  text_printf(out, "  \"{.reg .pred p; setp.ne.b32 p, %%%d, 0; wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s {",
              b + 1, n, 32 / bytes, format.name, format.name);
  for (int i = 0; i < sums; ++i) text_printf(out, i ? ", %%%d" : "%%%d", i);
  if (from_registers)
    text_printf(out, "}, {%%%d, %%%d, %%%d, %%%d}", sums, sums + 1, sums + 2, sums + 3);
  else
    text_printf(out, "}, %%%d", sums);
  text_printf(out, ", %%%d, p, 1, 1", b);
  // Only 16-bit operands in shared memory can be transposed.
  if (bytes == 2) text_printf(out, from_registers ? ", %d" : ", 0, %d", transposed_b);
  text_printf(out, ";}\"");
  for (int i = 0; i < sums; ++i) text_printf(out, ", \"+f\"(d[%d])", i);
  text_printf(out, ")\n\n");
}
