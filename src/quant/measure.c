// How far a scheme moves a model's outputs, on the units that calibration did not see.
#include <math.h>

#include "base/parallel.h"
#include "eval/eval.h"
#include "quant/calibrator.h"
#include "runner/tensors.h"

// An offset that all of an output's elements share says nothing, and would hide errors, so the error is set against the
// spread round the mean. Too few elements have no spread to speak of.
enum { LEAST_FOR_SPREAD = 8 };

typedef struct Power {
  double error, signal;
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
  double sum = 0, seen = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double x = element_get_double(wanted->type, wanted->data, i),
                 y = alike ? element_get_double(got->type, got->data, i) : 0;
    if (real && !(fabs(x) < 1e30)) continue;
    power.error += real ? (x - y) * (x - y) : !alike || x != y;
    power.signal += real ? x * x : 1;
    sum += x;
    seen += 1;
  }
  if (real && seen >= LEAST_FOR_SPREAD) power.signal = fmax(power.signal - sum * sum / seen, 0);
  return power;
}

static void run_lane(void *argument, int64_t lane) {
  const Measuring *m = argument;
  const int outputs = m->module->signature.outputs.count;
  Arena *arena = arena_open();
  Evaluator *evaluator = evaluator_create(arena, m->module);
  Bindings *bindings = bindings_create(arena);
  HostTensor *results = arena_new(arena, HostTensor, outputs);
  for (int64_t unit = lane; unit < m->count; unit += m->lanes) {
    if (m->reporter && !lane) report_progress(m->reporter, "measuring the error", unit, m->count);
    const HeldOut *held = &m->c->held_out.items[unit];
    signature_bind(&m->module->signature, 0, held->inputs, bindings);
    evaluator_run(evaluator, bindings, held->inputs, results, NULL);
    for (int i = 0; i < outputs; ++i) m->powers[unit * outputs + i] = power_of(&held->outputs[i], &results[i]);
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
  parallel_for(m.lanes, run_lane, &m);
  double worst = 0;
  for (int i = 0; i < outputs; ++i) {
    Power total = {0};
    for (int unit = 0; unit < count; ++unit) {
      total.error += m.powers[unit * outputs + i].error;
      total.signal += m.powers[unit * outputs + i].signal;
    }
    const double error = total.error == 0 ? 0 : sqrt(total.error / total.signal);
    for (int unit = 0; reporter && error > worst && unit < count; ++unit)
      c->held_out.items[unit].blame = m.powers[unit * outputs + i].error / total.error;
    worst = isnan(error) ? INFINITY : fmax(worst, error);
  }
  arena_close(arena);
  return worst;
}
