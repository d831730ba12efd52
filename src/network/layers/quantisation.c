// Layers that quantise and dequantise.
#include "network/emitter.h"

// A scale with the input's rank is one for each block. Blocks along a single axis are ONNX's own; those along several
// are repeated until only one axis is left with them.
static Name with_blocks(Emitter *e, const char *op_type, Operand x, Operand scale, Name zero_point) {
  int blocked = x.rank - 1;
  for (int axis = x.rank - 1; axis >= 0; --axis) {
    if (scale.dims[axis] == x.dims[axis]) continue;
    if (x.dims[axis] < 1 || scale.dims[axis] < 1) REFUSE("the extents of an axis with blocks must not vary");
    if (scale.dims[blocked] == x.dims[blocked]) blocked = axis;
    if (blocked == axis) continue;
    const Name block = constant_integer(e, ceil_div(x.dims[axis], scale.dims[axis]));
    const Name index = NODE(e, "Div", counting_to(e, constant_integer(e, x.dims[axis])), block);
    scale.name = with_int(e, NODE(e, "Gather", scale.name, index), "axis", axis);
    if (zero_point) zero_point = with_int(e, NODE(e, "Gather", zero_point, index), "axis", axis);
  }
  const Name y = with_int(e, NODE(e, op_type, x.name, scale.name, zero_point), "axis", blocked);
  return with_int(e, y, "block_size", x.dims[blocked] < 0 ? 1 : ceil_div(x.dims[blocked], scale.dims[blocked]));
}

static Name with_scales(Emitter *e, const char *op_type, DType codes) {
  const Operand x = operand_at(e, 0), scale = parameter_at(e, 1);
  const Name zero_point = has_operand(e, 2) ? converted(e, parameter_at(e, 2), codes) : NULL;
  bool is_single = true;
  for (int axis = 0; axis < scale.rank; ++axis) is_single &= scale.dims[axis] == 1;
  if (!is_single && scale.rank > 1 && scale.rank == x.rank) return with_blocks(e, op_type, x, scale, zero_point);
  const Name y = NODE(e, op_type, x.name, scale.name, zero_point);
  return is_single ? y : with_int(e, y, "axis", axis_of(e, "axis", x.rank));
}

static DType result_type(const Emitter *e) {
  return (DType)(is_set(e, "to_type") ? integer_of(e, "to_type")
                                      : part_integer(&e->layer->part, "output_type.0", integer_of(e, "to_type")));
}

static void emit_quantize(Emitter *e) {
  set_result(e, 0, with_int(e, with_scales(e, "QuantizeLinear", result_type(e)), "output_dtype", result_type(e)));
}

static void emit_dequantize(Emitter *e) {
  set_result(e, 0,
             with_int(e, with_scales(e, "DequantizeLinear", operand_at(e, 0).type), "output_dtype", result_type(e)));
}

static List block_shape(const Emitter *e, Operand x) {
  List block = is_set(e, "block_shape") ? required_list(e, "block_shape", x.rank) : list_repeat(x.rank, 1);
  if (!is_set(e, "block_shape")) block.items[axis_of(e, "axis", x.rank)] = integer_of(e, "block_size");
  for (int axis = 0; axis < x.rank; ++axis) {
    if (block.items[axis] == -1) block.items[axis] = x.dims[axis];
    if (block.items[axis] < 1 || (x.dims[axis] >= 0 && x.dims[axis] % block.items[axis]))
      REFUSE("its blocks do not divide axis %d of its input", axis);
  }
  return block;
}

// Each block's scale takes its largest magnitude to the largest code. A second input scales the scales.
static void emit_dynamic_quantize(Emitter *e) {
  const Operand x = operand_at(e, 0);
  const List block = block_shape(e, x);
  const DType codes = (DType)integer_of(e, "to_type"), scale_type = (DType)integer_of(e, "scale_type");
  Name split[2 * MAX_RANK], counts[MAX_RANK];
  List within = {0};
  int rank = 0;
  for (int axis = 0; axis < x.rank; ++axis) {
    const Name size = INTS(e, block.items[axis]);
    split[rank++] = counts[axis] = NODE(e, "Div", extents(e, x.name, axis, axis + 1), size);
    if (block.items[axis] == 1) continue;
    list_add(&within, rank);
    split[rank++] = size;
  }
  const Name blocks = reshaped(e, converted(e, x, DTYPE_F32), joined(e, 0, split, rank));
  const Name outer = has_operand(e, 1) ? converted(e, operand_at(e, 1), DTYPE_F32) : constant_number(e, DTYPE_F32, 1);
  Name largest = NODE(e, "Abs", blocks);
  if (within.count) largest = reduced(e, "ReduceMax", largest, within, true);
  const Name unit = NODE(e, "Mul", outer, constant_number(e, DTYPE_F32, dtype_info(codes)->highest));
  const Name scales = cast_to(e, NODE(e, "Div", largest, unit), scale_type);
  const Name step = NODE(e, "Mul", cast_to(e, scales, DTYPE_F32), outer), zero = constant_number(e, DTYPE_F32, 0);
  const Name is_zero = NODE(e, "Equal", step, zero),
             ratio = NODE(e, "Where", is_zero, zero, NODE(e, "Div", blocks, step));
  const Name y = with_int(e, NODE(e, "QuantizeLinear", ratio, constant_number(e, DTYPE_F32, 1)), "output_dtype", codes);
  set_result(e, 0, reshaped(e, y, NODE(e, "Shape", x.name)));
  set_result(e, 1, reshaped(e, scales, joined(e, 0, counts, x.rank)));
}

// The scale's own shape says what "block_shape" does.
static const Property quantize[] = {{"axis", .kind = FERRULE_INTEGER, -1},
                                    {"to_type", FERRULE_INTEGER, DTYPE_I8, .is_type = true},
                                    {"block_shape", .kind = FERRULE_INTEGERS},
                                    {0}};
static const Property dequantize[] = {{"axis", .kind = FERRULE_INTEGER, -1},
                                      {"to_type", FERRULE_INTEGER, DTYPE_F32, .is_type = true},
                                      {"block_shape", .kind = FERRULE_INTEGERS},
                                      {0}};
static const Property dynamic_quantize[] = {{"axis", .kind = FERRULE_INTEGER, -1},
                                            {"block_size", FERRULE_INTEGER, 16, .replaces = "block_shape"},
                                            {"block_shape", .kind = FERRULE_INTEGERS},
                                            {"to_type", FERRULE_INTEGER, DTYPE_F4_E2M1, .is_type = true},
                                            {"scale_type", FERRULE_INTEGER, DTYPE_F8_E4M3FN, .is_type = true},
                                            {0}};

const LayerKind quantisation_kinds[] = {
    {"quantize", "Quantize", .emit = emit_quantize, 2, 3, 1, quantize, true},
    {"dequantize", "Dequantize", .emit = emit_dequantize, 2, 3, 1, dequantize, true},
    {"dynamic_quantize", "DynamicQuantize", .emit = emit_dynamic_quantize, 1, 2, 2, dynamic_quantize},
    {0},
};
