// How far a scheme moves a model's outputs, on the units that calibration did not see.
#include <math.h>

#include "quant/calibrator.h"
#include "runner/tensors.h"

// An output's error is divided by its standard deviation, since a large offset that all its elements share would hide
// errors. That does not work for an output of very few elements, or of equal ones.
enum { LEAST_FOR_SPREAD = 8 };

typedef struct Power {
  double error, signal;
  double sum, count; // of the float elements
} Power;

typedef struct Measuring {
  const Calibrator *c;
  const Module *module;
  int count, lanes;
  Power *powers; // for each unit, of each output
  Reporter *reporter;
} Measuring;

// Elements that are not floats count as right or wrong.
static Power power_of(const HostTensor *wanted, const HostTensor *got) {
  const int64_t count = host_tensor_count(wanted);
  const bool alike = tensor_same_shape(wanted, got), real = dtype_is_float(wanted->type);
  Power power = {0};
  for (int64_t i = 0; i < count; ++i) {
    const double x = element_get_double(wanted->type, wanted->data, i),
                 y = alike ? element_get_double(got->type, got->data, i) : 0;
    if (real && !(fabs(x) < 1e30)) continue;
    power.error += real ? (x - y) * (x - y) : !alike || x != y;
    power.signal += real ? x * x : 1;
    power.sum += real ? x : 0;
    power.count += real;
  }
  return power;
}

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
        m->powers[(first + k) * outputs + i] = power_of(&held[k].outputs[i], &results[k][i]);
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
    for (int unit = 0; unit < count; ++unit) {
      const Power *own = &m.powers[unit * outputs + i];
      total =
          (Power){total.error + own->error, total.signal + own->signal, total.sum + own->sum, total.count + own->count};
    }
    const double spread = total.count >= LEAST_FOR_SPREAD ? total.signal - total.sum * total.sum / total.count : 0;
    if (spread > 1e-12 * total.signal) total.signal = spread;
    const double error = total.error == 0 ? 0 : sqrt(total.error / total.signal);
    for (int unit = 0; reporter && error > worst && unit < count; ++unit)
      c->held_out.items[unit].blame = m.powers[unit * outputs + i].error / total.error;
    worst = isnan(error) ? INFINITY : fmax(worst, error);
  }
  arena_close(arena);
  return worst;
}
