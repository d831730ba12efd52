// How far the reference's outputs move when its inner values are disturbed.
#include <math.h>

#include "guard/judge.h"
#include "runner/shapes.h"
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
  Noise noise = {arena_new(arena, double, module->value_count), arena_new(arena, double, module->value_count), true};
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
  const Job *job;
  const Case *c;
  Noise noise;
  int number;
  Arena *arena, *value_arena;
  HostTensor disturbed;
  const Expected *outputs;
} Trial;

static bool is_noisy(void *user, const Value *value) {
  const Noise *noise = &((const Trial *)user)->noise;
  return noise->relative[value->id] > 0 || noise->absolute[value->id] > 0;
}

// From -1 to 1. Equal elements move alike, so that ties stay ties. Each odd trial mirrors the one before it.
static double direction(double x, int trial) {
  uint64_t state;
  memcpy(&state, &x, sizeof state);
  state += (uint64_t)(trial / 2) * 0x632BE59BD9B4E019u;
  return ((double)(random_next(&state) >> 11) * 0x1p-52 - 1) * (trial % 2 ? -1 : 1);
}

static void free_value_arena(void *trial) { arena_free(((Trial *)trial)->value_arena); }

static void disturb(void *user, const Value *value, const HostTensor *tensor) {
  Trial *trial = user;
  Arena *arena = arena_open();
  arena_keep(arena);
  free_value_arena(trial);
  trial->value_arena = arena;
  trial->disturbed = tensor_clone(arena, tensor);
  const double relative = trial->noise.relative[value->id], absolute = trial->noise.absolute[value->id];
  for (int64_t i = 0, count = host_tensor_count(tensor); i < count; ++i) {
    const double x = element_get_double(tensor->type, tensor->data, i);
    if (x == 0 || !(fabs(x) < 1e30) || (trial->noise.spare_whole_numbers && fabs(x) <= 0x1p16 && x == rint(x)))
      continue;
    element_set_double(tensor->type, trial->disturbed.data, i,
                       x + direction(x, trial->number) * (relative * fabs(x) + absolute));
  }
}

static const HostTensor *disturbed(void *user, const Value *value) {
  return is_noisy(user, value) ? &((Trial *)user)->disturbed : NULL;
}

static void run_trial(void *argument) {
  Trial *trial = argument;
  trial->outputs =
      reference_run(trial->arena, trial->job, trial->c,
                    (EvalOptions){.observe = disturb, .wants = is_noisy, .substitute = disturbed, .user = trial});
}

Difference *noise_response(Arena *arena, const Job *job, const Case *c, Noise noise, Limits limits) {
  const Module *module = c->subject->reference;
  Bindings *bindings = bindings_create(arena);
  signature_bind(&module->signature, c->profile, c->inputs, bindings);
  const int trials = cost_of(module, bindings).operations < CHEAP_OPERATIONS / 100 ? 16 : 4;
  Difference *most = arena_new(arena, Difference, module->signature.outputs.count);
  for (int number = 0; number < trials; ++number) {
    Arena *scratch = arena_open();
    Trial *trial = arena_new(scratch, Trial, 1);
    *trial = (Trial){.job = job, .c = c, .noise = noise, .number = number, .arena = scratch};
    arena_defer(scratch, free_value_arena, trial);
    Error error;
    const int count = job_try(run_trial, trial, &error) ? module->signature.outputs.count : 0;
    for (int i = 0; i < count; ++i) {
      const Difference moved = compare(arena, &c->expected[i], &trial->outputs[i].tensor, limits);
      most[i] = (Difference){fmax(most[i].relative, moved.relative), fmax(most[i].worst, moved.worst),
                             moved.problem ? moved.problem : most[i].problem};
    }
    arena_close(scratch);
  }
  return most;
}
