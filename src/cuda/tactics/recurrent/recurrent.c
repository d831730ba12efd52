// The tactic for recurrent.cuh: chooses how blocks share a layer, and when the kernel beats the loop.
#include <math.h>

#include "cuda/codegen/wgmma.h"
#include "cuda/generic/fusion.h"
#include "cuda/tactics/recurrent/cell.h"
#include "cuda/tactics/recurrent/recurrent_parameters.cuh"

// It claims no node: the lowering of loops asks it.
const Tactic recurrent_tactic = {.name = "recurrent", .tier = TIER_PORTABLE};

enum { MOST_ROWS = 32, MOST_HIDDEN = 1 << 14 };
// Registers that a thread needs beside its weights, sums and operand: for itself, and for each of its cells.
enum { THREAD_REGISTERS = 56, CELL_REGISTERS = 20 };

// The cost model, in microseconds for one phase.
static const double BARRIERS = 0.15, GLOBAL_EXCHANGE = 1.0, EACH_CELL = 0.12, EACH_MMA = 0.008,
                    EACH_SHARED_FRAGMENT = 0.02, EACH_OPERAND_VECTOR = 0.06;
// A step of the loop as separate kernels.
static const double LOOP_STEP = 13;

typedef struct Choice {
  RecurrentParameters p;
  double step_microseconds; // for one team's rows
} Choice;

static int blocks_for_same_rows(RecurrentParameters p) { return recurrent_layout(p).team * p.directions; }

// Puts as many weights in registers as there is room for. False if the rest do not fit either.
static bool place_weights(const Target *target, RecurrentParameters *p) {
  const RecurrentLayout l = recurrent_layout(*p);
  const int taken = THREAD_REGISTERS + l.cells * CELL_REGISTERS + (l.chunks + MOST_GATES) * p->rows / 2;
  p->register_fragments = (int)min_i64((MOST_THREAD_REGISTERS - taken) / 4, l.fragments);
  return p->register_fragments > 0 && recurrent_layout(*p).bytes <= target->block_shared_bytes &&
         (l.team == 1 || blocks_for_same_rows(*p) <= target->processors);
}

static double step_microseconds(RecurrentParameters p) {
  const RecurrentLayout l = recurrent_layout(p);
  const double exchange = l.team > 1 ? GLOBAL_EXCHANGE + EACH_OPERAND_VECTOR * l.chunks * p.rows / 8 : 0;
  return (p.second_gates ? 2 : 1) * (BARRIERS + exchange + EACH_CELL * l.cells) + EACH_MMA * l.fragments * p.rows / 8 +
         EACH_SHARED_FRAGMENT * (l.fragments - p.register_fragments);
}

static bool choose(const Backend *backend, const Recurrence *r, DType operand_type, Choice *best) {
  const Node *end = graph_output(r->body);
  RecurrentParameters p = {.directions = (int)r->directions,
                           .hidden = (int)r->hidden,
                           .states = r->loop->as.loop.carried,
                           .slices = end->input_count - r->loop->as.loop.carried,
                           .first_gates = gates_of(r, r->products[0]->outputs[0]),
                           .second_gates = r->product_count > 1 ? gates_of(r, r->products[1]->outputs[0]) : 0,
                           .element_bytes = dtype_bytes(operand_type)};
  const int64_t batch = max_i64(backend_typical(backend, r->batch), 1);
  double least = INFINITY;
  for (p.units = 16; p.units <= 16 * RECURRENT_WARPS; p.units *= 2)
    for (p.rows = 8; p.rows <= MOST_ROWS; p.rows *= 2) {
      if (!place_weights(&backend->target, &p)) continue;
      const int64_t at_once = max_i64(backend->target.processors / blocks_for_same_rows(p), 1) * p.rows;
      const double total = (double)ceil_div(batch, at_once) * step_microseconds(p);
      if (total < least) least = total, *best = (Choice){p, step_microseconds(p)};
    }
  return least < INFINITY;
}

static Label *label_of(Emitter *e, const Recurrence *r, OperandFormat format, RecurrentParameters p,
                       const Placement *outputs) {
  Backend *backend = e->context->backend;
  emitter_note_node(e, r->loop);
  for (int i = 0; i < r->loop->output_count; ++i)
    emitter_note_operand(e, r->loop->outputs[i], &outputs[i], ACCESS_WRITE);
  Label *label = group_label(backend, &e->summary,
                             arena_printf(backend->arena, "%s, %d blocks of %d units for each %d rows", format.name,
                                          blocks_for_same_rows(p), p.units, p.rows));
  label->tactic = recurrent_tactic.name;
  const int64_t weights = r->directions * r->hidden * r->hidden * (p.first_gates + p.second_gates);
  label->operations = size_times(size_mul(r->loop->as.loop.trips, r->batch), 2 * weights);
  return label;
}

// Zeroed memory in which a team's blocks publish their operands.
static Address exchange_memory(Backend *backend, Block *block, const Recurrence *r, RecurrentParameters p) {
  const Size rows = size_mul(size_max(r->loop->as.loop.trips, size_of(0)), r->batch);
  const Size bytes = size_times(rows, r->product_count * r->directions * recurrent_layout(p).operand_words * 4);
  const Address memory = {.buffer = scratch_buffer(backend, block, bytes)};
  Step *fill = plan_add_step(backend->plan, block, STEP_FILL);
  fill->to = memory;
  fill->size = bytes;
  return memory;
}

static void emit_kernel(Backend *backend, Block *block, const Recurrence *r, RecurrentParameters p, Size teams,
                        const Placement *inputs, const Placement *outputs) {
  Arena *arena = arena_open();
  Context context = {backend, arena, {.arena = arena}};
  for (int i = p.states; i < r->body->inputs.count; ++i)
    table_put_pointer(&context.placements, r->body->inputs.items[i], &inputs[i]);
  Emitter *e = emitter_begin(&context, "recurrent", RECURRENT_THREADS);
  KernelWriter *k = e->k;
  const RecurrentLayout l = recurrent_layout(p);
  const OperandFormat format = operand_format(r->products[0]->arithmetic);
  kernel_parameters(k, "recurrent_parameters.cuh", RecurrentParameters, "P", &p);
  kernel_int(k, "steps", r->loop->as.loop.trips);
  kernel_int(k, "batch", r->batch);
  if (l.team > 1)
    kernel_address(k, "exchange", DTYPE_U32, exchange_memory(backend, block, r, p), ACCESS_BOTH);
  else
    text_printf(&k->fields, "  static constexpr u32 *exchange = nullptr;\n");
  cell_write(e, r, outputs, format.storage);
  kernel_define(k, "WIDE_INDICES", e->reach > INT32_MAX);
  text_printf(&k->code, "#include \"generic.cuh\"\n\n%s\n#define MMA mma_%s\n", text_string(&e->body), format.name);
  if (format.storage == DTYPE_F32)
    text_printf(&k->code, "#define ENCODE(low, high) round_to_tf32(low)\n");
  else
    text_printf(&k->code, "#define ENCODE pack_%s\n", format.name);
  text_printf(&k->code, "#include \"recurrent.cuh\"\n");
  k->launch.grid[0] = size_times(teams, blocks_for_same_rows(p));
  k->launch.shared_bytes = l.bytes;
  k->launch.cooperative = l.team > 1;
  k->launch.overlaps &= !k->launch.cooperative;
  kernel_finish(k, block, label_of(e, r, format, p, outputs));
  arena_close(arena);
}

// How many multiprocessors the context has. A partitioned card has fewer than the one that the engine was built on.
static Size processors_at_run_time(Backend *backend, Block *block) {
  const Symbol *symbol = symbol_create(backend->module->sizes, "processors", 1, 1 << 16, true);
  Step *step = plan_add_step(backend->plan, block, STEP_PROCESSORS);
  vec_push(backend->plan->arena, &step->symbols, symbol);
  return size_of_atom(symbol);
}

Block *emit_recurrent(Backend *backend, Block *block, Node *loop, const Placement *inputs, const Placement *outputs) {
  Recurrence r;
  Choice choice = {0};
  if (!tactic_is_allowed(backend, &recurrent_tactic) || !recurrence_of(backend->arena, loop, &r)) return block;
  const DType type = operand_format(r.products[0]->arithmetic).storage;
  if (!type || !target_multiplies(&backend->target, type) || r.hidden > MOST_HIDDEN ||
      r.directions > backend->target.processors || !choose(backend, &r, type, &choice))
    return block;
  const Size tiles = size_ceil_div(r.batch, size_of(choice.p.rows));
  Size teams = tiles, suits = size_less(size_max(loop->as.loop.trips, r.batch), size_of(1 << 30));
  if (recurrent_layout(choice.p).team > 1) {
    const Size at_once = size_div(processors_at_run_time(backend, block), size_of(blocks_for_same_rows(choice.p)));
    const int64_t most_turns = max_i64((int64_t)(LOOP_STEP / choice.step_microseconds), 1);
    teams = size_min(tiles, at_once);
    suits = size_mul(suits, size_less(tiles, size_plus(size_times(at_once, most_turns), 1)));
  }
  if (size_is(suits, 0)) return block;
  Step *branch = plan_add_step(backend->plan, block, STEP_IF);
  branch->size = suits;
  emit_kernel(backend, &branch->bodies[0], &r, choice.p, teams, inputs, outputs);
  return size_is(suits, 1) ? NULL : &branch->bodies[1];
}
