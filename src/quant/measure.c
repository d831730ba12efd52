// How far a scheme moves a model's outputs, on the units that calibration did not see.
#include <math.h>

#include "quant/calibrator.h"
#include "quant/error_power.h"

typedef struct Measuring {
  const Calibrator *c;
  const Module *module;
  int count, lanes;
  Power *powers; // for each unit, of each output
  Reporter *reporter;
} Measuring;

static void run_lane(void *argument, int64_t lane) {
  const Measuring *m = argument;
  const int outputs = m->module->signature.outputs.count;
  Arena *arena = arena_open();
  const Units *units = m->c->units;
  Runner *runner = runner_create(arena, m->module, units->gpu);
  for (int64_t first = lane * units->pack; first < m->count; first += (int64_t)m->lanes * units->pack) {
    if (m->reporter && !lane) report_progress(m->reporter, "measuring the error", first, m->count);
    const HeldOut *held = &m->c->held_out.items[first];
    const int count = (int)min_i64(m->count - first, units->pack);
    const HostTensor *inputs[MOST_PACKED];
    HostTensor *results[MOST_PACKED];
    for (int k = 0; k < count; ++k) inputs[k] = held[k].inputs;
    Arena *scratch = arena_open();
    // A bad index that quantising causes is an error like any other.
    units_run(scratch, units, runner, inputs, count, (EvalOptions){.unchecked = true}, results);
    for (int k = 0; k < count; ++k)
      for (int i = 0; i < outputs; ++i)
        m->powers[(first + k) * outputs + i] = power_between(&held[k].outputs[i], &results[k][i]);
    arena_close(scratch);
  }
  arena_close(arena);
}

double measure_error(const Calibrator *c, const Scheme *scheme, int count, Reporter *reporter) {
  if (!scheme->tensors.count) return 0;
  Arena *arena = arena_open();
  Module *module = onnx_import(arena, c->units->model, &c->units->import);
  scheme_apply(scheme, module);
  const int outputs = module->signature.outputs.count;
  Measuring m = {
      c, module, count, (int)min_i64(units_width(c->units), count), arena_new(arena, Power, count * outputs), reporter};
  units_share_out(c->units, m.lanes, run_lane, &m);
  double worst = 0;
  for (int i = 0; i < outputs; ++i) {
    Power total = {0};
    for (int unit = 0; unit < count; ++unit) total = power_sum(total, m.powers[unit * outputs + i]);
    const double error = power_error(total);
    for (int unit = 0; reporter && error > worst && unit < count; ++unit)
      c->held_out.items[unit].blame = m.powers[unit * outputs + i].error / total.error;
    worst = fmax(worst, error);
  }
  arena_close(arena);
  return worst;
}
