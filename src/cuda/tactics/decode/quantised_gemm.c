// The tactic for products of any number of rows with quantised weights, and with experts: see quantised_gemm.cuh.
#include <math.h>

#include "cuda/codegen/epilogue.h"
#include "cuda/codegen/wgmma.h"
#include "cuda/tactics/decode/quantised_gemm_parameters.cuh"
#include "cuda/tactics/decode/weight_units.h"
#include "ir/composites/decoding.h"

enum { ROWS, EXPERTS, MOST_EXPERTS = 65535 }; // the group's first inputs

typedef struct Multiplying {
  UnitWeights *weights;
  Epilogue epilogue;
} Multiplying;

// The knobs of a Configuration.
typedef struct Blocking {
  int wgmma, warps, tiles, rows;
} Blocking;

static UnitWeights *weights_taken(Backend *backend, Node *node) {
  if (node->op != OP_MATMUL && node->op != OP_ROUTED) return NULL;
  const Value *result = node->outputs[0];
  if (!epilogue_fits(result, result->shape.rank - 1) || (node->op == OP_MATMUL && !product_is_quantised(node)))
    return NULL;
  UnitWeights *weights = unit_weights_of(backend, node);
  return weights && weights->experts <= MOST_EXPERTS && (node->op == OP_ROUTED || weights->format.code != CODE_NONE)
             ? weights
             : NULL;
}

static bool wants(Backend *backend, Node *node) { return node->op == OP_ROUTED && weights_taken(backend, node); }

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  UnitWeights *weights = weights_taken(backend, anchor);
  if (!weights) return false;
  Multiplying *m = group->detail = arena_new(backend->arena, Multiplying, 1);
  const int last = anchor->outputs[0]->shape.rank - 1;
  const Demand rows = {
      .type = unit_operand_type(weights->format), .vector_rows = true, .inner_axis = last, .may_repeat = true};
  m->weights = weights;
  group_add_node(backend, group, anchor);
  vec_push(backend->arena, &group->inputs, (Operand){.value = anchor->inputs[0], .demand = rows});
  if (anchor->op == OP_ROUTED)
    vec_push(backend->arena, &group->inputs, (Operand){.value = anchor->inputs[ROUTED_EXPERTS]});
  epilogue_claim(backend, group, owners, anchor->outputs[0], last, &m->epilogue);
  return true;
}

// ---- Configurations ----

// The occupancy is 0 if the blocking does not fit.
static QuantisedGemm parameters_of(const Backend *backend, const Group *group, Blocking b) {
  enum { MOST_STAGES = 5, OTHER_REGISTERS = 64 };
  const UnitWeights *weights = ((const Multiplying *)group->detail)->weights;
  const Target *target = &backend->target;
  QuantisedGemm p = {weights->format,
                     (int)weights->depth,
                     (int)weights->columns,
                     group->anchor->op == OP_ROUTED,
                     b.wgmma,
                     b.warps,
                     0,
                     b.tiles,
                     b.rows,
                     0};
  const int registers = b.tiles * (b.rows / 2 + 16) + OTHER_REGISTERS, fewest = b.wgmma ? 3 : 2;
  const int wanted = (int)min_i64(PROCESSOR_REGISTERS / (32 * b.warps * round_up(registers, 8)), 3);
  p.stages = target->async_copies ? MOST_STAGES : fewest;
  while (p.stages > fewest + target->async_copies &&
         target_blocks_that_fit(target, quantised_gemm_shared(p).bytes) < wanted)
    --p.stages;
  p.occupancy = (int)min_i64(wanted, target_blocks_that_fit(target, quantised_gemm_shared(p).bytes));
  return p;
}

// A step along K takes as long as the slowest of the tensor cores, the expansion and the copies.
static double estimate(const Backend *backend, const Group *group, const QuantisedGemm *p, Bindings *shapes) {
  const double launch_microseconds = 3, l2_bytes_per_cycle = 36, lone_block_penalty = 1.3, cycles_per_output = 0.06;
  const Multiplying *m = group->detail;
  const Target *target = &backend->target;
  const int64_t rows = backend_extent(backend, epilogue_rows(&m->epilogue), shapes);
  const int64_t busy = min_i64(m->weights->experts, max_i64(rows, 1)),
                columns = (int64_t)p->warps * p->tiles * UNIT_COLUMNS;
  const int64_t blocks = busy * ceil_div(ceil_div(rows, busy), p->rows) * ceil_div(p->columns, columns);
  const double weights = (double)columns * unit_depth(p->format);
  const double rate = p->format.operand == OPERAND_EXACT ? target->simt_rate / 2.0
                      : p->wgmma                         ? 0.8 * target->half_rate
                                                         : 2.0 * target->mma_rate / operand_bytes(p->format);
  const double expansion = p->format.code == CODE_NONE ? 0 : weights / (p->format.halves ? 56 : 24);
  const double step =
      fmax(weights * p->rows / rate + expansion / 2, quantised_gemm_shared(*p).stage_bytes / l2_bytes_per_cycle);
  const double block =
      step * (double)ceil_div(p->depth, unit_depth(p->format)) + cycles_per_output * (double)(columns * p->rows);
  const int64_t each = ceil_div(blocks, target->processors);
  const bool is_lone = min_i64(each, p->occupancy) * p->warps < 8;
  return launch_microseconds + (double)each * block * (is_lone ? lone_block_penalty : 1) / target->clock_hertz * 1e6;
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  static const Blocking blockings[] = {{0, 4, 1, 32},  {0, 4, 2, 32},  {0, 4, 2, 64}, {0, 4, 2, 128},
                                       {0, 8, 2, 128}, {0, 2, 1, 16},  {1, 4, 1, 32}, {1, 4, 1, 64},
                                       {1, 4, 2, 64},  {1, 4, 2, 128}, {1, 8, 2, 64}, {1, 8, 2, 128}};
  const UnitFormat format = ((const Multiplying *)group->detail)->weights->format;
  const bool has_wgmma = backend->target.wgmma && backend->options->tier == TIER_HOPPER && operand_bytes(format) == 2;
  for (const Blocking *b = blockings; b < blockings + COUNT_OF(blockings); ++b) {
    const QuantisedGemm p = parameters_of(backend, group, *b);
    if (b->wgmma == has_wgmma && p.occupancy)
      vec_push(backend->arena, &candidates->list,
               (Candidate){.configuration = {{b->wgmma, b->warps, b->tiles, b->rows}},
                           .microseconds = estimate(backend, group, &p, shapes)});
  }
}

// ---- Emitting ----

// The offset of a row in an operand that has the result's leading axes.
static const char *row_offset(KernelWriter *k, const Operand *operand, int axes) {
  const char *offset = "0";
  Size inside = size_of(1);
  for (int axis = axes - 1; axis >= 0; inside = size_mul(inside, operand->value->shape.dims[axis--])) {
    const Size extent = operand->value->shape.dims[axis];
    if (size_is(extent, 1) || size_is(operand->at.walk.strides[axis], 0)) continue;
    offset = kernel_text(k, "%s + (i64)((u32)row / (u32)%s %% (u32)%s) * %s", offset, kernel_size(k, NULL, inside),
                         kernel_size(k, NULL, extent), kernel_size(k, NULL, operand->at.walk.strides[axis]));
  }
  return offset;
}

static void write_operands(KernelWriter *k, const Group *group) {
  const Operand *inputs = group->inputs.items;
  const int axes = inputs[ROWS].value->shape.rank - 1;
  const char *rows = kernel_pointer(k, NULL, &inputs[ROWS].at, ACCESS_READ),
             *offset = row_offset(k, &inputs[ROWS], axes);
  text_printf(&k->code,
              "DEVICE const u8 *row_start(const Arguments &args, int row) { return (const u8 *)(%s + (%s)); }\n", rows,
              offset);
  const char *expert = "0";
  if (group->anchor->op == OP_ROUTED) {
    const char *experts = kernel_pointer(k, NULL, &inputs[EXPERTS].at, ACCESS_READ);
    const UnitWeights *weights = ((const Multiplying *)group->detail)->weights;
    expert = kernel_text(k, "min((u32)%s[%s], %du)", experts, row_offset(k, &inputs[EXPERTS], axes),
                         (int)weights->experts - 1);
  }
  text_printf(&k->code, "DEVICE u32 expert_of(const Arguments &args, int row) { return %s; }\n", expert);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  const Multiplying *m = group->detail;
  Blocking b;
  memcpy(&b, configuration->knobs, sizeof b);
  unit_weights_pack(backend, &m->weights, 1);
  const QuantisedGemm p = parameters_of(backend, group, b);
  const Size rows = epilogue_rows(&m->epilogue);
  const int columns = p.warps * p.tiles * UNIT_COLUMNS;

  KernelWriter *k = kernel_begin(backend, p.routed ? "expert_matmul" : "quantised_matmul");
  kernel_parameters(k, "quantised_gemm_parameters.cuh", QuantisedGemm, "P", &p);
  kernel_define(k, "WGMMA", p.wgmma);
  kernel_int(k, "rows", rows);
  unit_weights_write(k, m->weights, 0);
  if (p.wgmma) wgmma_define(k, "multiply_rows", operand_format(group->anchor->arithmetic), p.rows, true, false);
  epilogue_write(k, group, &m->epilogue, 8);
  write_operands(k, group);
  text_printf(&k->code, "#include \"quantised_gemm.cuh\"\n");
  const Size row_blocks = p.routed ? size_min(rows, size_of(1)) : size_ceil_div(rows, size_of(p.rows));
  k->launch.grid[0] = size_times(row_blocks, ceil_div(p.columns, columns));
  k->launch.grid[1] = size_of(m->weights->experts);
  k->launch.threads = 32 * p.warps;
  k->launch.shared_bytes = quantised_gemm_shared(p).bytes;
  Label *label =
      group_label(backend, group,
                  kernel_text(k, "%s, %dx%d tiles on %s, %d stages, %d per SM", unit_weights_describe(k, m->weights),
                              p.rows, columns, p.wgmma ? "wgmma" : "mma.sync", p.stages, p.occupancy));
  const Size read = size_min(size_max(rows, size_of(1)), size_of(m->weights->experts));
  label->bytes = size_add(label->bytes, size_times(read, (int64_t)m->weights->bytes.size / m->weights->experts));
  kernel_finish(k, block, label);
}

const Tactic quantised_gemm_tactic = {.name = "quantised_gemm",
                                      .tier = TIER_PORTABLE,
                                      .claim = claim,
                                      .configure = configure,
                                      .emit = emit,
                                      .wants_composite = wants,
                                      .thrift = 3};
