// How far the reference's outputs move when its inner values are disturbed.
#include <math.h>

#include "guard/judge.h"
#include "runner/tensors.h"

static bool map_rounds(const Node *node) {
  switch (node->as.scalar) {
  case SCALAR_NEG:
  case SCALAR_ABS:
  case SCALAR_SIGN:
  case SCALAR_FLOOR:
  case SCALAR_CEIL:
  case SCALAR_ROUND:
  case SCALAR_MIN:
  case SCALAR_MAX:
  case SCALAR_SELECT:
  case SCALAR_CAST:
  case SCALAR_BITCAST: return false;
  default: return true;
  }
}

// An input is exact, but noise in it stands for the order in which its elements are summed.
static bool rounds(const Node *node) {
  switch (node->op) {
  case OP_MAP: return map_rounds(node);
  case OP_REDUCE: return node->as.reduce.kind == REDUCE_SUM || node->as.reduce.kind == REDUCE_PRODUCT;
  case OP_WINDOW: return node->as.pool.kind == REDUCE_SUM;
  case OP_INPUT:
  case OP_SCAN:
  case OP_MATMUL:
  case OP_CONV:
  case OP_IF:
  case OP_LOOP:
  case OP_PLUGIN:
  case OP_SOFTMAX:
  case OP_ATTENTION:
  case OP_ROUTED:
  case OP_DEQUANTIZE: return true;
  default: return false;
  }
}

static double rounding_noise(DType storage) {
  switch (storage) {
  case DTYPE_F16: return 0x1p-10;
  case DTYPE_BF16: return 0x1p-7;
  case DTYPE_F64: return 0x1p-49;
  default: return 0x1p-20;
  }
}

Noise noise_of_rounding(Arena *arena, const Module *module) {
  const bool *from_inputs = values_from_inputs(arena, module);
  Noise noise = {.relative = arena_new(arena, double, module->value_count),
                 .absolute = arena_new(arena, double, module->value_count),
                 .spare_whole_numbers = true};
  for_each_node (node, module->graph) {
    for (int i = 0; rounds(node) && i < node->output_count; ++i) {
      const Value *value = node->outputs[i];
      if (from_inputs[value->id] && dtype_is_float(value->type) && !dtype_is_storage_only(value->type))
        noise.relative[value->id] = rounding_noise(value->storage);
    }
  }
  return noise;
}

typedef struct Trial {
  Arena *arena;
  const Job *job;
  const Case *c;
  Noise noise;
  const Expected *outputs;
} Trial;

static void run_trial(void *argument) {
  Trial *trial = argument;
  trial->outputs = reference_run(trial->arena, trial->job, trial->c, (EvalOptions){.noise = &trial->noise});
}

// The outputs, or NULL if the noise makes the run fail.
static const Expected *run_noisy(Arena *arena, const Job *job, const Case *c, Noise noise, int number) {
  noise.trial = number;
  Trial trial = {arena, job, c, noise, NULL};
  Error error;
  return job_try(run_trial, &trial, &error) ? trial.outputs : NULL;
}

Difference *noise_response(Arena *arena, const Job *job, const Case *c, Noise noise, Limits limits) {
  const int count = c->subject->reference->signature.outputs.count;
  const double operations = fmax(c->trace.operations, case_cost(arena, c).operations);
  const int trials = operations < CHEAP_OPERATIONS / 100 ? 16 : operations < CHEAP_OPERATIONS ? 4 : 2;
  Difference *most = arena_new(arena, Difference, count);
  for (int number = 0; number < trials; ++number) {
    Arena *scratch = arena_open();
    const Expected *outputs = run_noisy(scratch, job, c, noise, number);
    for (int i = 0; outputs && i < count; ++i) {
      const Difference moved = compare(arena, &c->expected[i], &outputs[i].tensor, limits);
      most[i] = (Difference){fmax(most[i].relative, moved.relative), fmax(most[i].worst, moved.worst),
                             moved.problem ? moved.problem : most[i].problem};
    }
    arena_close(scratch);
  }
  return most;
}

// ---- Cancellation ----

// Noise of a few units in the last place must dwarf the output, which then holds nothing else. And stronger noise must
// move it in proportion, which tells terms that cancel from an output that is merely chaotic.
enum { DWARFING = 4, STRONGER = 16 };

// For each output, how far each of its parts moves; all zeros where that cannot be said.
static PartSize *movements(Arena *arena, const Job *job, const Case *c, Noise noise) {
  const int count = c->subject->reference->signature.outputs.count;
  PartSize *sizes = arena_new(arena, PartSize, (int64_t)count * PART_COUNT);
  const Expected *outputs = run_noisy(arena, job, c, noise, 0);
  for (int i = 0; outputs && i < count; ++i) {
    const HostTensor *moved = &outputs[i].tensor;
    PartSize *own = sizes + (int64_t)i * PART_COUNT;
    if (!dtype_is_float(moved->type) || !tensor_same_shape(moved, &c->expected[i].tensor) ||
        !measure_parts(&c->expected[i], moved, own))
      memset(own, 0, PART_COUNT * sizeof *own);
  }
  return sizes;
}

static bool is_dwarfed(PartSize size) { return size.errors > DWARFING * size.values; }

void noise_find_floors(Job *job, Case *c) {
  const Module *module = c->subject->reference;
  const int parts = module->signature.outputs.count * PART_COUNT;
  Arena *scratch = arena_open();
  Noise noise = noise_of_rounding(scratch, module);
  noise.spare_whole_numbers = false;
  noise.breaks_ties = true;
  const PartSize *weak = movements(scratch, job, c, noise), *strong = NULL;
  double unit = 0;
  for (int i = 0; i < module->value_count; ++i) {
    unit = fmax(unit, noise.relative[i]);
    noise.relative[i] *= STRONGER;
  }
  for (int i = 0; i < parts; ++i) {
    if (!is_dwarfed(weak[i])) continue;
    if (!strong) strong = movements(scratch, job, c, noise);
    if (fabs(log2(strong[i].errors / weak[i].errors / STRONGER)) > 1) continue;
    Expected *expected = &c->expected[i / PART_COUNT];
    if (!expected->floors) expected->floors = arena_new(job->arena, double, PART_COUNT);
    expected->floors[i % PART_COUNT] = weak[i].errors / unit;
  }
  arena_close(scratch);
}
