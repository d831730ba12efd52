// Runs the model on every unit, to gather statistics or to keep what it gives.
#include <inttypes.h>

#include "base/parallel.h"
#include "eval/eval.h"
#include "quant/calibrator.h"
#include "runner/tensors.h"

enum { HELD_OUT_ONE_IN = 5, MOST_HELD_OUT = 32 };

typedef struct Observation {
  Calibrator *c;
  pthread_mutex_t lock; // over the rest, the sample callback and the calibrator's arena
  int64_t next, spacing;
  bool failed;
} Observation;

typedef struct Watch {
  const Calibrator *c;
  int64_t unit;
} Watch;

static bool wants(void *user, const Value *value) { return ((const Watch *)user)->c->statistics[value->id] != NULL; }

static bool is_site(const Calibrator *c, const Value *value) {
  vec_each (site, &c->sites) {
    if (site->value == value) return true;
  }
  return false;
}

static void observe(void *user, const Value *value, const HostTensor *tensor) {
  const Watch *watch = user;
  if (!wants(user, value) || statistics_add(watch->c->statistics[value->id], tensor) || !is_site(watch->c, value))
    return;
  fail(FERRULE_INVALID_ARGUMENT, "sample %" PRId64 " makes tensor '%s' NaN or infinite, so it cannot be calibrated",
       unit_sample(watch->c->units, watch->unit), value->name ? value->name : "?");
}

static void unlock(void *lock) { pthread_mutex_unlock(lock); }
static void give_up(void *observation) {
  __atomic_store_n(&((Observation *)observation)->failed, true, __ATOMIC_RELAXED);
}

static void hold(Observation *o, Cleanup *held) {
  pthread_mutex_lock(&o->lock);
  cleanup_push(held, unlock, &o->lock);
}

// Returns false when there are no more units.
static bool run_next(Observation *o, Evaluator *evaluator) {
  Calibrator *c = o->c;
  const Signature *signature = &c->module->signature;
  Arena *scratch = arena_open();
  Cleanup held;
  hold(o, &held);
  const int64_t unit = o->next++, slot = unit / o->spacing;
  const bool more = unit < c->units->count && !__atomic_load_n(&o->failed, __ATOMIC_RELAXED);
  const bool held_out = unit % o->spacing == o->spacing - 1 && slot < c->held_out.count;
  if (more) report_progress(c->request->reporter, "calibrating", unit, c->units->count);
  const HostTensor *inputs = more ? unit_inputs(scratch, c->units, unit) : NULL;
  cleanup_run(&held);
  if (more) {
    Bindings *bindings = bindings_create(scratch);
    HostTensor *outputs = arena_new(scratch, HostTensor, signature->outputs.count);
    signature_bind(signature, 0, inputs, bindings);
    const EvalOptions watching = {.observe = observe, .wants = wants, .user = &(Watch){c, unit}};
    evaluator_run(evaluator, bindings, inputs, outputs, held_out ? NULL : &watching);
    hold(o, &held);
    if (held_out)
      c->held_out.items[slot] = (HeldOut){tensors_clone(c->arena, inputs, signature->inputs.count),
                                          tensors_clone(c->arena, outputs, signature->outputs.count), 0};
    cleanup_run(&held);
  }
  arena_close(scratch);
  return more;
}

static void run_lane(void *argument, int64_t lane) {
  (void)lane;
  Observation *o = argument;
  Arena *arena = arena_open();
  Cleanup failure;
  cleanup_push(&failure, give_up, o);
  Evaluator *evaluator = evaluator_create(arena, o->c->module);
  while (run_next(o, evaluator)) {
  }
  cleanup_pop(&failure);
  arena_close(arena);
}

void observe_units(Calibrator *c) {
  const int64_t count = c->units->count;
  const int64_t held_out = count < 2 ? 0 : min_i64(max_i64(count / HELD_OUT_ONE_IN, 1), MOST_HELD_OUT);
  for (int i = 0; i < held_out; ++i) vec_push(c->arena, &c->held_out, (HeldOut){0});
  Observation o = {.c = c, .lock = PTHREAD_MUTEX_INITIALIZER, .spacing = held_out ? count / held_out : 1};
  parallel_for(min_i64(units_width(c->units), count), run_lane, &o);
  report_progress(c->request->reporter, "calibrating", count, count);
}
