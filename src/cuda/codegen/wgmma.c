#include "cuda/codegen/wgmma.h"

#include "ir/arithmetic.h"

OperandFormat operand_format(Arithmetic arithmetic) {
  switch (arithmetic) {
  case ARITHMETIC_F16: return (OperandFormat){DTYPE_F16, "f16"};
  case ARITHMETIC_BF16: return (OperandFormat){DTYPE_BF16, "bf16"};
  case ARITHMETIC_TF32: return (OperandFormat){DTYPE_F32, "tf32"};
  default: return (OperandFormat){DTYPE_NONE, NULL};
  }
}

OperandFormat product_format(const Node *node) {
  const Value *input = node->inputs[0];
  if (node->arithmetic < ARITHMETIC_I8) return operand_format(node->arithmetic);
  const DType type =
      node_is_map(input->node, SCALAR_CAST) && input->use_count == 1 ? input->node->inputs[0]->type : DTYPE_NONE;
  const bool kept = node->arithmetic == ARITHMETIC_F8 ? type == DTYPE_F8_E4M3FN : type == DTYPE_I8 || type == DTYPE_U8;
  return kept ? (OperandFormat){type, device_type(type)} : operand_format(ARITHMETIC_EXACT);
}

Value *product_claim_input(Backend *backend, Group *group, const Node *node, OperandFormat format) {
  Value *input = node->inputs[0];
  if (!format_is_8_bit(format)) return input;
  group_add_node(backend, group, input->node);
  return input->node->inputs[0];
}

void operand_store(OperandFormat format, void *place, float weight) {
  switch (format.storage) {
  case DTYPE_F32: *(f32 *)place = tf32_round(weight); break;
  case DTYPE_F16: *(f16 *)place = f16_encode(weight); break;
  case DTYPE_BF16: *(bf16 *)place = bf16_encode(weight); break;
  case DTYPE_F8_E4M3FN: *(e4m3fn *)place = e4m3fn_encode(weight); break;
  default: *(i8 *)place = (i8)f32_to_i32(weight); break;
  }
}

static const char *ptx_type(const char *name) {
  return !strcmp(name, "i8") ? "s8" : !strcmp(name, "e4m3fn") ? "e4m3" : name;
}

void wgmma_define(KernelWriter *k, const char *name, OperandFormat format, int n, bool from_registers,
                  bool transposed_b) {
  Text *out = &k->functions;
  const int sums = n / 2, b = sums + (from_registers ? 4 : 1), bytes = dtype_bytes(format.storage);
  const bool integers = format_sum_type(format) == DTYPE_I32;
  const char *weights = integers ? "i8" : format.name;
  text_printf(out, "#include \"wgmma.cuh\"\n\nDEFINE_WGMMA%s(%s, %s, %s, %s, %d, %d,\n",
              from_registers ? "_FROM_REGISTERS" : "", name, integers ? "i32" : "f32", format.name, weights, n,
              transposed_b);
  text_printf(out, "  \"{.reg .pred p; setp.ne.b32 p, %%%d, 0; wgmma.mma_async.sync.aligned.m64n%dk%d.%s.%s.%s {",
              b + 1, n, 32 / bytes, integers ? "s32" : "f32", ptx_type(format.name), ptx_type(weights));
  for (int i = 0; i < sums; ++i) text_printf(out, i ? ", %%%d" : "%%%d", i);
  if (from_registers)
    text_printf(out, "}, {%%%d, %%%d, %%%d, %%%d}", sums, sums + 1, sums + 2, sums + 3);
  else
    text_printf(out, "}, %%%d", sums);
  text_printf(out, ", %%%d, p%s", b, integers ? "" : ", 1, 1");
  // Only 16-bit operands in shared memory can be transposed.
  if (bytes == 2) text_printf(out, from_registers ? ", %d" : ", 0, %d", transposed_b);
  text_printf(out, ";}\"");
  for (int i = 0; i < sums; ++i) text_printf(out, ", \"+%c\"(d[%d])", integers ? 'r' : 'f', i);
  text_printf(out, ")\n\n");
}
