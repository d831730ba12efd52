// Scalar functions, casts and literals as device code.
#include <inttypes.h>
#include <math.h>

#include "cuda/codegen/kernel.h"

// Faster spellings for float32, which give the table's results.
static const char *exact_shortcut(ScalarOp op) {
  return op == SCALAR_MAX ? "max_or_nan(a, b)" : op == SCALAR_MIN ? "min_or_nan(a, b)" : NULL;
}

// Spellings for float32 whose error is lost in a rounding to float16. GELU is h * (1 + tanh(p(h))), where h is a / 2,
// for an odd polynomial fitted to within 3e-5 of it. One instruction squares h, scales it, and caps it where tanh has
// long been flat.
static const char *approximation(ScalarOp op) {
  switch (op) {
  case SCALAR_EXP: return "fast_exp2(a * 1.44269504f)";
  case SCALAR_SIGMOID: return "fast_reciprocal(1.f + fast_exp2(a * -1.44269504f))";
  case SCALAR_TANH: return "fast_tanh(a)";
  case SCALAR_GELU:
    return "[](f32 h) { const f32 s = __saturatef(h * h * 0.125f); "
           "return h + h * fast_tanh(h * (1.59501578f + s * (2.3683616f - s * 0.71991296f))); }(0.5f * a)";
  default: return NULL;
  }
}

const char *kernel_scalar(KernelWriter *k, ScalarOp op, DType type, const char *const *operands, bool approximate) {
  const char *tag = device_type(type);
  if (op == SCALAR_SELECT)
    return kernel_text(k, "(%s ? (%s)%s : (%s)%s)", operands[0], tag, operands[1], tag, operands[2]);
  const ScalarInfo *info = scalar_info(op);
  ensure(info->on_floats && scalar_takes(op, type));
  const char *rough = approximate && type == DTYPE_F32 ? approximation(op) : NULL;
  const char *name = kernel_text(k, "%s_%s_%s", rough ? "rough" : "scalar", info->name, tag);
  if (!table_get_string(&k->known, name)) {
    table_put_string(&k->known, name, name);
    const char *body = dtype_is_float(type) ? info->on_floats : info->on_integers;
    if (type == DTYPE_F32 && exact_shortcut(op)) body = exact_shortcut(op);
    const char *result = info->gives_bool ? "boolean" : tag;
    text_printf(&k->functions, "DEVICE %s %s(%s a%s) {\n  typedef %s T;\n", result, name, tag,
                info->operands > 1 ? kernel_text(k, ", %s b", tag) : "", tag);
    if (!dtype_is_float(type))
      text_printf(&k->functions, "  typedef %s U;\n  constexpr bool IS_SIGNED = %d;\n",
                  dtype_bytes(type) == 8 ? "u64" : "u32", dtype_info(type)->kind == KIND_SIGNED);
    text_printf(&k->functions, "  return (%s)(%s);\n}\n\n", result, rough ? rough : body);
  }
  return info->operands > 1 ? kernel_text(k, "%s(%s, %s)", name, operands[0], operands[1])
                            : kernel_text(k, "%s(%s)", name, operands[0]);
}

const char *kernel_cast(KernelWriter *k, DType from, DType to, const char *operand) {
  if (from == to) return operand;
  if (from == DTYPE_F8_E4M3FN && target_multiplies(&k->backend->target, from))
    return kernel_cast(k, DTYPE_F16, to, kernel_text(k, "(f16)widen_e4m3fn(%s)", operand));
  if (dtype_is_storage_only(from))
    return kernel_cast(k, dtype_info(from)->widened, to, kernel_text(k, "%s_decode(%s)", device_type(from), operand));
  if (dtype_is_storage_only(to))
    return kernel_text(k, "%s_encode(%s)", device_type(to), kernel_cast(k, from, dtype_info(to)->widened, operand));
  if (to == DTYPE_BOOL) return kernel_text(k, "(boolean)((%s) != 0)", operand);
  if (dtype_is_float(from) && !dtype_is_float(to))
    return kernel_text(k, "(%s)%s_to_%s(%s)", device_type(to), device_type(from),
                       dtype_bytes(to) < 4 ? "i32" : device_type(to), operand);
  return kernel_text(k, "(%s)(%s)", device_type(to), operand);
}

static const char *bitcast(KernelWriter *k, DType from, DType to, const char *operand) {
  const char *in = device_type(from), *out = device_type(to), *name = kernel_text(k, "bitcast_%s_%s", in, out);
  if (!table_get_string(&k->known, name)) {
    table_put_string(&k->known, name, name);
    text_printf(&k->functions,
                "DEVICE %s %s(%s a) {\n  union { %s in; %s out; } both = {a};\n  return both.out;\n}\n\n", out, name,
                in, in, out);
  }
  return kernel_text(k, "%s(%s)", name, operand);
}

const char *kernel_map(KernelWriter *k, const Node *map, const char *const *operands, bool approximate) {
  const DType from = map->inputs[map->input_count - 1]->type, to = map->outputs[0]->type;
  if (map->as.scalar == SCALAR_CAST) return kernel_cast(k, from, to, operands[0]);
  if (map->as.scalar == SCALAR_BITCAST) return bitcast(k, from, to, operands[0]);
  return kernel_scalar(k, map->as.scalar, from, operands, approximate);
}

const char *kernel_literal(KernelWriter *k, DType type, const void *element) {
  uint64_t bits = 0;
  memcpy(&bits, element, (size_t)dtype_bytes(type));
  if (type == DTYPE_F64) return bitcast(k, DTYPE_U64, type, kernel_text(k, "0x%" PRIx64 "ull", bits));
  if (type == DTYPE_F32) return kernel_text(k, "float_of_bits(0x%" PRIx64 "u)", bits);
  return kernel_text(k, "((%s)0x%" PRIx64 "ull)", device_type(type), bits);
}
