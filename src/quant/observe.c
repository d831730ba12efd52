// Runs the model on every unit, to gather statistics or to keep what it gives.
#include <inttypes.h>

#include "quant/calibrator.h"
#include "runner/tensors.h"

enum { HELD_OUT_ONE_IN = 5, MOST_HELD_OUT = 32 };

// The units are run in two rounds: those for the statistics, and then those that are held out.
typedef struct Observation {
  Calibrator *c;
  Magnitudes *magnitudes;
  pthread_mutex_t lock; // over the rest, the magnitudes, the sample callback and the calibrator's arena
  int64_t next, done, spacing;
  bool holding_out, failed;
} Observation;

// The units of one run.
typedef struct Watch {
  const Calibrator *c;
  int64_t units[MOST_PACKED];
  const HostTensor *inputs[MOST_PACKED];
  int count;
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
  const Units *units = watch->c->units;
  const int bad =
      statistics_add(watch->c->statistics[value->id], tensor, units->pack, watch->count, units_width(units) == 1);
  if (bad >= 0 && is_site(watch->c, value))
    fail(FERRULE_INVALID_ARGUMENT, "sample %" PRId64 " makes tensor '%s' NaN or infinite, so it cannot be calibrated",
         unit_sample(units, watch->units[bad]), value->name ? value->name : "?");
}

static void unlock(void *lock) { pthread_mutex_unlock(lock); }
static void give_up(void *observation) {
  __atomic_store_n(&((Observation *)observation)->failed, true, __ATOMIC_RELAXED);
}

static void hold(Observation *o, Cleanup *held) {
  pthread_mutex_lock(&o->lock);
  cleanup_push(held, unlock, &o->lock);
}

static bool is_held_out(const Observation *o, int64_t unit) {
  return unit % o->spacing == o->spacing - 1 && unit / o->spacing < o->c->held_out.count;
}

static Watch take_units(Arena *arena, Observation *o) {
  const Calibrator *c = o->c;
  Watch watch = {.c = c};
  Cleanup held;
  hold(o, &held);
  for (; o->next < c->units->count && watch.count < c->units->pack && !__atomic_load_n(&o->failed, __ATOMIC_RELAXED);
       ++o->next) {
    if (o->holding_out ? !is_held_out(o, o->next) : is_held_out(o, o->next) && !c->in_sample) continue;
    report_progress(c->request->reporter, "calibrating", min_i64(o->done++, c->units->count), c->units->count);
    watch.units[watch.count] = o->next;
    watch.inputs[watch.count++] = unit_inputs(arena, c->units, o->next);
  }
  cleanup_run(&held);
  return watch;
}

// Returns false when there are no more units.
static bool run_next(Observation *o, Runner *runner, float *magnitudes) {
  Calibrator *c = o->c;
  const Signature *signature = &c->module->signature;
  Arena *scratch = arena_open();
  Watch watch = take_units(scratch, o);
  HostTensor *outputs[MOST_PACKED];
  const EvalOptions options = {.observe = o->holding_out ? NULL : observe,
                               .wants = wants,
                               .user = &watch,
                               .magnitudes = magnitudes,
                               .measures = is_named_activation};
  if (watch.count) units_run(scratch, c->units, runner, watch.inputs, watch.count, options, outputs);
  Cleanup held;
  hold(o, &held);
  for (int i = 0; o->holding_out && i < watch.count; ++i)
    c->held_out.items[watch.units[i] / o->spacing] =
        (HeldOut){tensors_clone(c->arena, watch.inputs[i], signature->inputs.count),
                  tensors_clone(c->arena, outputs[i], signature->outputs.count), 0};
  if (!watch.count) magnitudes_add(o->magnitudes, c->module, magnitudes);
  cleanup_run(&held);
  arena_close(scratch);
  return watch.count > 0;
}

static void run_lane(void *argument, int64_t lane) {
  (void)lane;
  Observation *o = argument;
  Arena *arena = arena_open();
  Cleanup failure;
  cleanup_push(&failure, give_up, o);
  Runner *runner = runner_create(arena, o->c->module, o->c->units->gpu);
  float *magnitudes = magnitudes_blank(arena, o->c->module);
  while (run_next(o, runner, magnitudes)) {
  }
  cleanup_pop(&failure);
  arena_close(arena);
}

void observe_units(Calibrator *c, Magnitudes *magnitudes) {
  const int64_t count = c->units->count;
  // No scale is fitted to seeded inputs, so all of them can be used to measure the error.
  c->in_sample = c->seeded || count < 2 || c->units->all_alike;
  const int64_t held_out = c->seeded      ? min_i64(count, MOST_HELD_OUT)
                           : c->in_sample ? 1
                                          : min_i64(max_i64(count / HELD_OUT_ONE_IN, 1), MOST_HELD_OUT);
  for (int i = 0; i < held_out; ++i) vec_push(c->arena, &c->held_out, (HeldOut){0});
  Observation o = {.c = c, .magnitudes = magnitudes, .lock = PTHREAD_MUTEX_INITIALIZER, .spacing = count / held_out};
  units_share_out(c->units, count, run_lane, &o);
  o.next = 0;
  o.holding_out = true;
  units_share_out(c->units, held_out, run_lane, &o);
  report_progress(c->request->reporter, "calibrating", count, count);
}
