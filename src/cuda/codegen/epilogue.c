#include "cuda/codegen/epilogue.h"

#include <math.h>

#include "cuda/codegen/faults.h"
#include "ir/weight.h"

enum { MOST_MAPS = 64, MOST_WIDENING = 4, MOST_SIDE_MAPS = 12, MOST_INPUTS = 6 };

static Size rows_of(const Shape *shape, int column_axis) {
  return size_mul(shape_product(shape, 0, column_axis), shape_product(shape, column_axis + 1, shape->rank));
}

bool epilogue_fits(const Value *root, int column_axis) {
  return root->type == DTYPE_F32 && size_may_be_at_most(rows_of(&root->shape, column_axis), MOST_EPILOGUE_ROWS) &&
         size_may_be_at_most(root->shape.dims[column_axis], MOST_EPILOGUE_ROWS);
}

Size epilogue_rows(const Epilogue *epilogue) { return rows_of(&epilogue->root->shape, epilogue->column_axis); }

// ---- Claiming ----

// The root, and then the result of each map.
typedef struct Chain {
  Value *values[MOST_MAPS + 1];
  int count;
} Chain;

static int chain_find(const Chain *chain, const Node *node) {
  for (int i = 0; i < chain->count; ++i)
    if (chain->values[i]->node == node) return i;
  return -1;
}

static bool is_read_outside(const Chain *chain, const Value *value) {
  for_each_use (use, value) {
    if (chain_find(chain, use->node) < 0) return true;
  }
  return false;
}

static Node *first_outside_reader(const Chain *chain) {
  Node *first = NULL;
  for (int i = 0; i < chain->count; ++i)
    for_each_use (use, chain->values[i]) {
      if (chain_find(chain, use->node) < 0 && (!first || use->node->position < first->position)) first = use->node;
    }
  return first;
}

static bool needs_loading(const Chain *chain, Value *value) {
  return chain_find(chain, value->node) < 0 && !value_uniform_element(value);
}

// The number of maps, back to a cast from a narrower type or to what others read too, that only scale or shift a value
// on its way into the chain: a quantised residual is better widened here than in memory. 0 if the value is not made so.
static int widening_maps(Group *const *owners, Value *value) {
  Strided walk;
  for (int count = 1;
       count <= MOST_WIDENING && value_is(value, OP_MAP) && value->use_count == 1 && !owners[value->node->id];
       ++count) {
    const Node *map = value->node;
    if (map->fault) break;
    if (map->as.scalar == SCALAR_CAST)
      return dtype_bytes(map->inputs[0]->storage) < dtype_bytes(value->type) ? count : 0;
    if (map->input_count != 2 || !value_constant_data(map->inputs[1], &walk)) break;
    value = map->inputs[0];
    if (value->use_count > 1) return count;
  }
  return 0;
}

// Adds a value after the `count` - 1 maps that lead to it, and returns how many operands they load.
static int chain_add(Chain *chain, Value *value, int count) {
  int inputs = count > 1 ? chain_add(chain, value->node->inputs[0], count - 1) : 0;
  for (int i = 0; i < value->node->input_count; ++i) inputs += needs_loading(chain, value->node->inputs[i]);
  chain->values[chain->count++] = value;
  return inputs;
}

static bool reaches_chain(const Chain *chain, const Value *value, int count) {
  return chain_find(chain, value->node) >= 0 || (count > 0 && reaches_chain(chain, value->node->inputs[0], count - 1));
}

static bool is_read_only_within(const Chain *chain, const Value *value, const Node *reader) {
  for_each_use (use, value) {
    if (use->node != reader && chain_find(chain, use->node) < 0) return false;
  }
  return true;
}

// The maps, last first, that make an operand of `reader` alone out of one tensor that others read too. They would be a
// kernel of their own. None if the operand is not made so.
static Chain find_side_maps(Group *const *owners, const Chain *chain, const Node *reader, Value *operand) {
  Chain side = {0};
  Value *source = NULL;
  for (int i = -1; i < side.count; ++i)
    for (int j = 0; j < (i < 0 ? 1 : side.values[i]->node->input_count); ++j) {
      Value *value = i < 0 ? operand : side.values[i]->node->inputs[j];
      if (value_is(value, OP_MAP) && !value->node->fault && !owners[value->node->id] && side.count < MOST_SIDE_MAPS &&
          needs_loading(chain, value) && needs_loading(&side, value) && !value_is_weight(value) &&
          is_read_only_within(&side, value, i < 0 ? reader : NULL))
        side.values[side.count++] = value;
    }
  for (int i = 0; i < side.count; ++i)
    for (int j = 0; j < side.values[i]->node->input_count; ++j) {
      Value *value = side.values[i]->node->inputs[j];
      if (!needs_loading(&side, value)) continue;
      if ((source && source != value) || !is_read_outside(&side, value) || !needs_loading(chain, value))
        return (Chain){0};
      source = value;
    }
  return side;
}

// Adds the maps in front of an operand that are better done here, and returns how many operands they load.
static int chain_add_before(Group *const *owners, Chain *chain, const Node *reader, Value *operand, bool small) {
  const int count = widening_maps(owners, operand);
  if (count) return reaches_chain(chain, operand, count) ? 0 : chain_add(chain, operand, count);
  if (!small || chain->count + MOST_SIDE_MAPS >= MOST_MAPS - 3 * MOST_WIDENING) return 0;
  const Chain side = find_side_maps(owners, chain, reader, operand);
  for (int i = side.count - 1; i >= 0; --i) chain->values[chain->count++] = side.values[i];
  return side.count > 0;
}

// True if the map joins the chain to another activation, for a product to read.
static bool joins_for_product(const Chain *chain, const Node *map) {
  bool joins = false, feeds = false;
  for (int i = 0; i < map->input_count; ++i)
    joins |= needs_loading(chain, map->inputs[i]) && !value_is_weight(map->inputs[i]);
  for_each_use (use, map->outputs[0]) feeds |= use->node->op == OP_MATMUL || use->node->op == OP_CONV;
  return joins && feeds;
}

// The cast in front of an 8-bit product is that product's own.
static bool feeds_8_bit_product(const Node *node) {
  const Node *reader = value_sole_user(node->outputs[0]);
  return reader && reader->arithmetic >= ARITHMETIC_I8 && reader->inputs[0] == node->outputs[0];
}

static bool is_read_by_8_bit_product(const Value *codes) {
  for_each_use (use, codes) {
    if (use->node->op == OP_MAP && feeds_8_bit_product(use->node)) return true;
  }
  return false;
}

// Takes readers in graph order, which keeps all the others after the group. Of the possible ends it picks the last of
// those that leave the fewest values to store. A `small` result takes less time than a launch, so it takes more maps.
static Chain find_chain(Group *const *owners, Value *root, bool small) {
  Chain chain = {{root}, 1};
  int best_count = 1, fewest_outputs = 1, inputs = 0;
  for (Node *next; chain.count < MOST_MAPS - 3 * MOST_WIDENING && (next = first_outside_reader(&chain));) {
    if (next->op != OP_MAP || next->fault || owners[next->id] || feeds_8_bit_product(next)) break;
    for (int i = 0; i < next->input_count; ++i)
      inputs += chain_add_before(owners, &chain, next, next->inputs[i], small);
    inputs += chain_add(&chain, next->outputs[0], 1);
    if (inputs > MOST_INPUTS) break;
    int outputs = 0;
    for (int i = 0; i < chain.count; ++i) outputs += is_read_outside(&chain, chain.values[i]);
    // Codes are worth one more store, beside the floats that a residual reads: it saves a kernel.
    const bool quantises = dtype_bytes(next->outputs[0]->type) == 1 && node_is_map(next, SCALAR_CAST) &&
                           is_read_by_8_bit_product(next->outputs[0]);
    const bool saves_kernel = quantises || (small && joins_for_product(&chain, next));
    if (outputs && outputs <= fewest_outputs + saves_kernel) best_count = chain.count, fewest_outputs = outputs;
  }
  chain.count = best_count;
  return chain;
}

static int find_input(const Group *group, const Epilogue *epilogue, const Value *value) {
  for (int i = epilogue->first_input; i < group->inputs.count; ++i)
    if (group->inputs.items[i].value == value) return i;
  return -1;
}

void epilogue_claim(Backend *backend, Group *group, Group *const *owners, Value *root, int column_axis,
                    Epilogue *epilogue) {
  *epilogue = (Epilogue){.root = root, .column_axis = column_axis, .first_input = group->inputs.count};
  group_checks_at_most(backend, group, epilogue_rows(epilogue), MOST_EPILOGUE_ROWS);
  group_checks_at_most(backend, group, root->shape.dims[column_axis], MOST_EPILOGUE_ROWS);
  const Chain chain = find_chain(owners, root, backend_is_small(backend, &root->shape));
  for (int i = 1; i < chain.count; ++i) {
    Node *map = chain.values[i]->node;
    group_add_node(backend, group, map);
    vec_push(backend->arena, &epilogue->nodes, map);
    for (int j = 0; j < map->input_count; ++j)
      if (needs_loading(&chain, map->inputs[j]) && find_input(group, epilogue, map->inputs[j]) < 0)
        vec_push(backend->arena, &group->inputs, (Operand){.value = map->inputs[j]});
  }
  const unsigned row_axes = ((1u << root->shape.rank) - 1) & ~(1u << column_axis);
  const Demand layout = {.vector_rows = true, .inner_axis = column_axis, .merged_axes = row_axes};
  for (int i = chain.count - 1; i >= 0; --i)
    if (i == chain.count - 1 || is_read_outside(&chain, chain.values[i]))
      vec_push(backend->arena, &group->outputs, (Operand){.value = chain.values[i], .demand = layout});
  group->any_output_layout = true;
}

// ---- Writing ----

int epilogue_natural_width(const Group *group) { return 16 / dtype_bytes(group->outputs.items[0].at.type); }

double epilogue_map_work(const Epilogue *epilogue) {
  enum { TRANSCENDENTAL_WORK = 8 };
  double work = 0;
  vec_each (map, &epilogue->nodes)
    work += (*map)->as.scalar > SCALAR_ROUND && (*map)->as.scalar <= SCALAR_GELU ? TRANSCENDENTAL_WORK : 1;
  return work;
}

static bool varies_along(const Operand *operand, int axis) {
  return !size_is(operand->value->shape.dims[axis], 1) && !size_is(operand->at.walk.strides[axis], 0);
}

// False for what is the same in every row, such as a bias, or in all that a thread finishes, such as a picture's gate.
static bool is_loaded_early(const Operand *operand, const Epilogue *epilogue) {
  if (operand->internal) return true;
  Size run = size_of(1);
  for (int axis = operand->value->shape.rank - 1; axis >= 0; --axis) {
    if (axis == epilogue->column_axis) continue;
    if (varies_along(operand, axis))
      return !epilogue->alike_rows || !size_divides(run, size_of(epilogue->alike_rows), NULL);
    run = size_mul(run, operand->value->shape.dims[axis]);
  }
  return false;
}

// True if no two rows read the same, so that L1 need not keep it.
static bool is_read_once(const Operand *operand, const Epilogue *epilogue) {
  for (int axis = 0; axis < operand->value->shape.rank; ++axis)
    if (axis != epilogue->column_axis && !size_is(operand->value->shape.dims[axis], 1) && !varies_along(operand, axis))
      return false;
  return is_loaded_early(operand, epilogue);
}

static int input_registers(const Group *group, const Epilogue *epilogue, int width, bool early) {
  int registers = 0;
  for (int i = epilogue->first_input; i < group->inputs.count; ++i) {
    const Operand *input = &group->inputs.items[i];
    if (!input->internal && is_loaded_early(input, epilogue) == early)
      registers += (int)ceil_div((int64_t)width * dtype_bytes(input->at.type), 4);
  }
  return registers;
}

int epilogue_loaded_registers(const Group *group, const Epilogue *epilogue, int width) {
  return input_registers(group, epilogue, width, true);
}
int epilogue_shared_registers(const Group *group, const Epilogue *epilogue, int width) {
  return input_registers(group, epilogue, width, false);
}

bool epilogue_shares_weights_only(const Group *group, const Epilogue *epilogue) {
  for (int i = epilogue->first_input; i < group->inputs.count; ++i) {
    const Operand *input = &group->inputs.items[i];
    if (!is_loaded_early(input, epilogue) && !value_is(beneath_views(input->value), OP_CONSTANT)) return false;
  }
  return true;
}

// The offset of a row, with neighbouring axes merged where they step as one.
static const char *row_offset(KernelWriter *k, const Operand *operand, int column_axis) {
  const Shape *shape = &operand->value->shape;
  const Size *strides = operand->at.walk.strides;
  Size extents[MAX_RANK], steps[MAX_RANK], inside = size_of(1);
  int count = 0;
  for (int axis = shape->rank - 1; axis >= 0; --axis) {
    if (axis == column_axis || size_is(shape->dims[axis], 1)) continue;
    if (count && size_same(strides[axis], size_mul(steps[count - 1], extents[count - 1]))) {
      extents[count - 1] = size_mul(extents[count - 1], shape->dims[axis]);
    } else {
      extents[count] = shape->dims[axis];
      steps[count++] = strides[axis];
    }
  }
  const char *offset = "0";
  for (int run = 0; run < count; inside = size_mul(inside, extents[run++])) {
    if (size_is(steps[run], 0)) continue;
    const char *position = run ? kernel_text(k, "(u32)row / (u32)%s", kernel_size(k, NULL, inside)) : "row";
    if (run < count - 1) position = kernel_text(k, "(u32)%s %% (u32)%s", position, kernel_size(k, NULL, extents[run]));
    offset = kernel_text(k, "%s + (i64)(%s) * %s", offset, position, kernel_size(k, NULL, steps[run]));
  }
  return offset;
}

static bool takes_vectors(const Operand *operand, int column_axis, int width) {
  const Size alignment = size_of(min_i64(width, 16 / dtype_bytes(operand->at.type)));
  bool aligned =
      size_is(operand->at.walk.strides[column_axis], 1) && size_divides(operand->at.walk.offset, alignment, NULL);
  for (int axis = 0; axis < operand->value->shape.rank; ++axis)
    if (axis != column_axis && varies_along(operand, axis))
      aligned &= size_divides(operand->at.walk.strides[axis], alignment, NULL);
  return aligned;
}

// The columns from a thread's first to the row's end, or `width` where there are never fewer.
static const char *columns_left(KernelWriter *k, const Epilogue *epilogue, int width) {
  const Size columns = epilogue->root->shape.dims[epilogue->column_axis];
  if (size_divides(columns, size_of(width), NULL)) return kernel_text(k, "%d", width);
  return kernel_text(k, "%s - column", kernel_size(k, NULL, columns));
}

// A call of one of the functions of epilogue.cuh that move columns.
static const char *transfer(KernelWriter *k, const Operand *operand, const Epilogue *epilogue, int width, Access access,
                            const char *pack) {
  const int axis = epilogue->column_axis;
  const char *stride = kernel_size(k, NULL, operand->at.walk.strides[axis]);
  const char *pointer = kernel_pointer(k, NULL, &operand->at, access), *offset = row_offset(k, operand, axis);
  const char *left = columns_left(k, epilogue, width);
  return kernel_text(k, "  %s<%d%s>(%s, %s + (%s) + (i64)column * %s, %s, %s);\n",
                     access == ACCESS_READ ? "load_columns" : "store_columns", takes_vectors(operand, axis, width),
                     access != ACCESS_READ             ? ""
                     : is_read_once(operand, epilogue) ? ", true"
                                                       : ", false",
                     pack, pointer, offset, stride, stride, left);
}

static const char *prefetch(KernelWriter *k, const Operand *operand, int column_axis) {
  if (!size_is(operand->at.walk.strides[column_axis], 1)) return "";
  const char *pointer = kernel_pointer(k, NULL, &operand->at, ACCESS_READ);
  return kernel_text(k, "  prefetch_to_l2(%s + (%s) + column);\n", pointer, row_offset(k, operand, column_axis));
}

static const char *holder_of(KernelWriter *k, const Group *group, const Epilogue *epilogue, int input) {
  return kernel_text(k, "%s.in%d", is_loaded_early(&group->inputs.items[input], epilogue) ? "loaded" : "shared", input);
}

static const char *element_of(KernelWriter *k, const Group *group, const Epilogue *epilogue, Value *value) {
  if (value == epilogue->root) return "results[i]";
  for (int i = 0; i < epilogue->nodes.count; ++i)
    if (epilogue->nodes.items[i] == value->node) return kernel_text(k, "v%d", i);
  const int input = find_input(group, epilogue, value);
  if (input < 0) return kernel_literal(k, value->type, value_uniform_element(value));
  return kernel_cast(k, group->inputs.items[input].at.type, value->type,
                     kernel_text(k, "column_at(%s, i)", holder_of(k, group, epilogue, input)));
}

const char *column_as_float(KernelWriter *k, DType type, const char *columns) {
  if (type == DTYPE_I8 || type == DTYPE_U8) return kernel_text(k, "byte_as_float(%s, i)", columns);
  if (type == DTYPE_F8_E4M3FN) return kernel_text(k, "e4m3fn_as_float(%s, i)", columns);
  return kernel_cast(k, type, DTYPE_F32, kernel_text(k, "column_at(%s, i)", columns));
}

// The first operand of the epilogue's map that makes `value`, if that map is `op`; else NULL.
static Value *operand_of(const Epilogue *epilogue, const Value *value, ScalarOp op) {
  vec_each (node, &epilogue->nodes) {
    if (value && *node == value->node && node_is_map(*node, op)) return (*node)->inputs[0];
  }
  return NULL;
}

// Which operand is x, if the map is x * sigmoid(x) in float32, or x * sigmoid(x * y) as in two forms of GELU; else -1.
static int self_gated_operand(const Epilogue *epilogue, const Node *map) {
  for (int i = 0; i < 2 && node_is_map(map, SCALAR_MUL) && map->outputs[0]->type == DTYPE_F32; ++i) {
    const Value *x = map->inputs[i], *gate = operand_of(epilogue, map->inputs[!i], SCALAR_SIGMOID);
    if (gate == x) return i;
    if (operand_of(epilogue, gate, SCALAR_MUL) && (gate->node->inputs[0] == x || gate->node->inputs[1] == x)) return i;
  }
  return -1;
}

static const char *map_of(KernelWriter *k, const Group *group, const Epilogue *epilogue, const Node *map,
                          bool approximate) {
  const int input = find_input(group, epilogue, map->inputs[0]);
  const DType from = map->inputs[0]->type;
  if (node_is_map(map, SCALAR_CAST) && input >= 0 && dtype_bytes(from) == 1 &&
      group->inputs.items[input].at.type == from && map->outputs[0]->type == DTYPE_F32)
    return column_as_float(k, from, holder_of(k, group, epilogue, input));
  const int gated = approximate ? self_gated_operand(epilogue, map) : -1;
  if (gated >= 0)
    return kernel_text(k, "rough_gating(%s, %s)", element_of(k, group, epilogue, map->inputs[gated]),
                       element_of(k, group, epilogue, map->inputs[!gated]->node->inputs[0]));
  const char *operands[3];
  for (int j = 0; j < map->input_count; ++j) operands[j] = element_of(k, group, epilogue, map->inputs[j]);
  return kernel_map(k, map, operands, approximate);
}

// One instruction rounds, clamps and packs, where an output is the cast of a float32 that was rounded and clamped to
// its 8-bit type. Returns what to give that instruction, or NULL.
static Value *before_saturation(const Epilogue *epilogue, const Value *output) {
  const DType type = output->type;
  Value *capped = operand_of(epilogue, output, SCALAR_CAST), *floored = operand_of(epilogue, capped, SCALAR_MIN);
  Value *value = operand_of(epilogue, floored, SCALAR_MAX);
  if (!value || !floored || !capped || value->type != DTYPE_F32 ||
      (type != DTYPE_I8 && type != DTYPE_U8 && type != DTYPE_F8_E4M3FN) ||
      !value_is_uniform(capped->node->inputs[1], dtype_info(type)->highest) ||
      !value_is_uniform(floored->node->inputs[1], dtype_info(type)->lowest))
    return NULL;
  if (dtype_is_float(type)) return value;
  if (operand_of(epilogue, value, SCALAR_ROUND)) return value->node->inputs[0];
  const void *zero_point = operand_of(epilogue, operand_of(epilogue, value, SCALAR_ADD), SCALAR_ROUND)
                               ? value_uniform_element(value->node->inputs[1])
                               : NULL;
  return zero_point && rintf(*(const float *)zero_point) == *(const float *)zero_point ? value : NULL;
}

// Rounding keeps the order of numbers, so a cap such as ReLU6's can follow it, and then takes two values at once.
// Returns the cap, or NULL.
static const void *cap_after_rounding(const Epilogue *epilogue, const Operand *output) {
  const Value *value = output->value;
  if (output->at.type != DTYPE_F16 || value->type != DTYPE_F32 || !operand_of(epilogue, value, SCALAR_MIN)) return NULL;
  return value_uniform_element(value->node->inputs[1]);
}

static void write_finish(KernelWriter *k, Text *finish, Text *shared_fields, const Group *group,
                         const Epilogue *epilogue, int width) {
  Text keep = {.arena = k->backend->arena}, store = keep;
  bool approximate = true;
  for (int i = 0; i < group->outputs.count; ++i) {
    const Operand *output = &group->outputs.items[i];
    Value *unrounded = before_saturation(epilogue, output->value), *kept = unrounded ? unrounded : output->value;
    approximate &= output->at.type == DTYPE_F16 || output->at.type == DTYPE_BF16 ||
                   (unrounded && group->anchor->arithmetic != ARITHMETIC_EXACT);
    text_printf(finish, "  %s out%d[%d];\n", device_type(kept->type), i, width);
    const DType stored = epilogue->unrounded ? kept->type : output->at.type;
    const char *fault = kernel_overflow_fault(k, kept, stored);
    const void *cap = fault || epilogue->unrounded ? NULL : cap_after_rounding(epilogue, output);
    text_printf(&keep, "    out%d[i] = %s;\n", i, element_of(k, group, epilogue, cap ? kept->node->inputs[0] : kept));
    const char *packed = kernel_text(k, "%s_columns(out%d)", stored == kept->type ? "same" : device_type(stored), i);
    if (cap) packed = kernel_text(k, "capped_columns(%s, %s)", packed, kernel_literal(k, DTYPE_F32, cap));
    text_printf(&store, "  const auto packed%d = %s;\n%s", i, packed,
                output->internal ? ""
                                 : transfer(k, output, epilogue, width, ACCESS_WRITE, kernel_text(k, "packed%d", i)));
    if (!fault) continue;
    // Looking in front of a ReLU leaves that to the instruction that rounds.
    const bool one_sided = is_bounded_below_for_f16(kept);
    Value *unclamped = one_sided ? operand_of(epilogue, kept, SCALAR_MAX) : NULL;
    Value *watched = unclamped && value_is_uniform(kept->node->inputs[1], 0) ? unclamped : kept;
    text_printf(shared_fields, "  mutable OverflowWatch watch%d;\n", i);
    text_printf(finish, "  f32 watched%d[%d];\n", i, width);
    text_printf(&keep, "    watched%d[i] = %s;\n", i, element_of(k, group, epilogue, watched));
    text_printf(&store, "  shared.watch%d.note<%d>(watched%d, %s, %s);\n", i, !one_sided, i,
                columns_left(k, epilogue, width), fault);
  }
  text_printf(finish, "#pragma unroll\n  for (int i = 0; i < %d; ++i) {\n", width);
  for (int i = 0; i < epilogue->nodes.count; ++i) {
    const Node *map = epilogue->nodes.items[i];
    text_printf(finish, "    const %s v%d = %s;\n", device_type(map->outputs[0]->type), i,
                map_of(k, group, epilogue, map, approximate));
  }
  text_printf(finish, "%s  }\n%s  return packed0;\n", text_string(&keep), text_string(&store));
}

void epilogue_write(KernelWriter *k, const Group *group, const Epilogue *epilogue, int width) {
  epilogue_write_in(k, "", group, epilogue, width);
}

void epilogue_write_in(KernelWriter *k, const char *space, const Group *group, const Epilogue *epilogue, int width) {
  Text finish = {.arena = k->backend->arena}, fields[] = {finish, finish}, loads[] = {finish, finish},
       prefetches = finish, watches = finish;
  for (int i = epilogue->first_input; i < group->inputs.count; ++i) {
    const Operand *input = &group->inputs.items[i];
    const bool early = is_loaded_early(input, epilogue);
    text_printf(&fields[early], "  Columns<%s, %d> in%d;\n", device_type(input->at.type), width, i);
    if (input->internal) continue;
    text_printf(&loads[early], "%s",
                transfer(k, input, epilogue, width, ACCESS_READ, holder_of(k, group, epilogue, i)));
    if (early) text_printf(&prefetches, "%s", prefetch(k, input, epilogue->column_axis));
  }
  write_finish(k, &finish, &watches, group, epilogue, width);
  text_printf(
      &k->functions,
      "#include \"epilogue.cuh\"\n\nnamespace %s {\n\nstruct EpilogueConstants {\n%s};\n\n"
      "struct EpilogueShared : EpilogueConstants {\n%s};\n\nstruct EpilogueLoaded {\n%s};\n\n"
      "DEVICE void epilogue_share(const Arguments &args, int column, EpilogueShared &shared, int row = 0) {\n%s}\n\n"
      "DEVICE void epilogue_load(const Arguments &args, int row, int column, EpilogueLoaded &loaded) {\n%s}\n\n"
      "DEVICE void epilogue_prefetch(const Arguments &args, int row, int column) {\n%s}\n\n"
      "DEVICE auto epilogue_finish(const Arguments &args, int row, int column, const f32 *results,\n"
      "                            const EpilogueLoaded &loaded, const EpilogueShared &shared) {\n%s}\n\n"
      "#include \"epilogue_shorthand.cuh\"\n\n}\n\n",
      space, text_string(&fields[0]), text_string(&watches), text_string(&fields[1]), text_string(&loads[0]),
      text_string(&loads[1]), text_string(&prefetches), text_string(&finish));
}
