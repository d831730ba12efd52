#include "quant/rows.h"

#include <inttypes.h>
#include <math.h>
#include <unistd.h>

#include "base/parallel.h"
#include "eval/eval.h"
#include "runner/compare.h"
#include "runner/shapes.h"
#include "runner/tensors.h"

// ---- Checking the samples ----

static void require_finite(const char *name, const HostTensor *tensor) {
  const int64_t count = dtype_is_float(tensor->type) ? host_tensor_count(tensor) : 0;
  for (int64_t i = 0; i < count; ++i) {
    const double x = tensor->type == DTYPE_F32 ? ((const float *)tensor->data)[i]
                                               : element_get_double(tensor->type, tensor->data, i);
    if (isnan(x)) fail(FERRULE_INVALID_ARGUMENT, "element %" PRId64 " of input '%s' is NaN", i, name);
  }
}

static void widen_hull(Arena *arena, const Port *port, const HostTensor *tensor, bool first, ShapeRange *hull) {
  bool fits = tensor->rank == port->shape.rank;
  for (int axis = 1; fits && axis < tensor->rank; ++axis)
    fits = !size_is_constant(port->shape.dims[axis]) || size_is(port->shape.dims[axis], tensor->dims[axis]);
  if (!fits) {
    Text shape = {.arena = arena};
    shape_print(&shape, &port->shape);
    fail(FERRULE_INVALID_ARGUMENT, "input '%s' is %s, but the model takes %s", port->name,
         tensor_spell_shape(arena, tensor), text_string(&shape));
  }
  hull->rank = tensor->rank;
  for (int axis = 0; axis < tensor->rank; ++axis) {
    hull->min[axis] = first ? tensor->dims[axis] : min_i64(hull->min[axis], tensor->dims[axis]);
    hull->opt[axis] = hull->max[axis] = max_i64(hull->max[axis], tensor->dims[axis]);
  }
}

static HostTensor *in_order(Arena *arena, const Signature *signature, TensorSet sample) {
  HostTensor *inputs = arena_new(arena, HostTensor, signature->inputs.count);
  for (int i = 0; i < sample.count; ++i) inputs_place(signature, sample.items[i].name, &sample.items[i].tensor, inputs);
  inputs_require_all(signature, inputs);
  return inputs;
}

// Returns false if a sample has no rows.
static bool survey(Units *units, const Signature *signature, NamedRange *hulls) {
  bool has_rows = true;
  for (int64_t index = 0, rows = 0; index < sample_count(units->source); ++index) {
    report_progress(units->reporter, "reading samples", index, sample_count(units->source));
    Arena *scratch = arena_open();
    Cleanup note;
    note_push(&note, arena_printf(scratch, "sample %" PRId64, index + 1));
    const TensorSet sample = sample_get(scratch, units->source, index);
    const HostTensor *inputs = in_order(scratch, signature, sample);
    for (int i = 0; i < signature->inputs.count; ++i) {
      const Port *port = &signature->inputs.items[i];
      if (port->kind != FERRULE_TENSOR)
        fail(FERRULE_UNSUPPORTED, "input '%s' is a sequence or an optional, which calibration does not take",
             port->name);
      hulls[i].input = port->name;
      widen_hull(scratch, port, &inputs[i], !index, &hulls[i].range);
      require_finite(port->name, &inputs[i]);
    }
    has_rows &= sample_rows(sample) > 0;
    units->row_ends[index] = rows += sample_rows(sample);
    cleanup_pop(&note);
    arena_close(scratch);
  }
  return has_rows;
}

// ---- Choosing the unit ----

static TensorSet unit_tensors(Arena *arena, const Units *units, int64_t unit) {
  if (!units->rows_each) return sample_keep(arena, units->source, unit);
  const TensorSet batch = rows_gather(arena, units->source, units->row_ends, unit * units->rows_each, units->rows_each);
  if (!batch.count)
    fail(FERRULE_INVALID_ARGUMENT,
         "the samples from %" PRId64 " on differ in shape, so they cannot fill a batch of %" PRId64,
         unit_sample(units, unit), units->rows_each);
  return batch;
}

HostTensor *unit_inputs(Arena *arena, const Units *units, int64_t unit) {
  return in_order(arena, &units->module->signature, unit_tensors(arena, units, unit));
}

int64_t unit_sample(const Units *units, int64_t unit) {
  if (!units->rows_each) return unit + 1;
  int64_t index = 0;
  while (units->row_ends[index] <= unit * units->rows_each) ++index;
  return index + 1;
}

// `first` is the first unit's tensors.
static void import_for(Arena *arena, Units *units, const NamedRange *hulls, int count, TensorSet first) {
  NamedRange *ranges = arena_copy(arena, hulls, (size_t)count * sizeof *hulls);
  for (int i = 0; units->rows_each && i < count; ++i) {
    const HostTensor *tensor = tensor_set_find(first, ranges[i].input);
    if (tensor->rank) ranges[i].range.min[0] = ranges[i].range.opt[0] = ranges[i].range.max[0] = tensor->dims[0];
  }
  units->import = (ImportOptions){
      .ranges = ranges, .range_count = count, .override_extents = units->rows_each > 0, .sample = first};
  units->module = onnx_import(arena, units->model, &units->import);
}

typedef struct Splitting {
  Arena *arena;
  Units *units;
  const NamedRange *hulls;
  int count;
} Splitting;

static const HostTensor *run_rows(Arena *arena, const Module *module, TensorSet rows) {
  const HostTensor *inputs = in_order(arena, &module->signature, rows);
  HostTensor *outputs = arena_new(arena, HostTensor, module->signature.outputs.count);
  Bindings *bindings = bindings_create(arena);
  signature_bind(&module->signature, 0, inputs, bindings);
  evaluator_run(evaluator_create(arena, module), bindings, inputs, outputs, NULL);
  return outputs;
}

// Fails unless the first two rows give alone what they give together.
static void split_rows(void *argument) {
  const Splitting *s = argument;
  Units *units = s->units, pair = *units;
  const int64_t rows = units->row_ends[sample_count(units->source) - 1];
  units->rows_each = 1;
  import_for(s->arena, units, s->hulls, s->count, unit_tensors(s->arena, units, 0));

  Arena *scratch = arena_open();
  TensorSet two = rows_gather(scratch, units->source, units->row_ends, 0, 2);
  pair.rows_each = 2;
  if (!two.count) fail(FERRULE_UNSUPPORTED, "the first two rows differ in shape");
  import_for(scratch, &pair, s->hulls, s->count, two);
  const HostTensor *together = run_rows(scratch, pair.module, two);
  for (int row = 0; row < 2; ++row) {
    const HostTensor *alone = run_rows(scratch, units->module, unit_tensors(scratch, units, row));
    for (int i = 0; i < units->module->signature.outputs.count; ++i) {
      HostTensor half = together[i];
      if (half.rank && !tensor_same_shape(&half, &alone[i])) {
        half.dims[0] /= 2;
        half.data = (char *)half.data + (size_t)row * host_tensor_bytes(&half);
      }
      if (compare(scratch, &(Expected){half, NULL}, &alone[i], limits_for(PRECISION_FP32)).problem)
        fail(FERRULE_UNSUPPORTED, "its rows depend on each other");
    }
  }
  arena_close(scratch);
  units->count = rows;
}

static void choose_unit(Arena *arena, Units *units, const QuantRequest *request, const NamedRange *hulls,
                        bool has_rows) {
  const int inputs = request->module->signature.inputs.count;
  const int64_t samples = sample_count(units->source), rows = units->row_ends[samples - 1];
  const int64_t needed =
      has_rows ? rows_needed(units->model, &(ImportOptions){0}, sample_get(arena, units->source, 0)) : 0;
  Error error;
  if (has_rows && (needed || rows > samples)) {
    if (attempt(split_rows, &(Splitting){arena, units, hulls, inputs}, &error)) return;
    if (error.status == FERRULE_CANCELLED) fail(error.status, "%s", error.message);
    report_log(units->reporter, FERRULE_LOG_VERBOSE, "calibrating on whole batches, not on rows: %s", error.message);
  }
  units->rows_each = needed;
  units->count = needed ? ceil_div(rows, needed) : samples;
  import_for(arena, units, hulls, inputs, unit_tensors(arena, units, 0));
}

Units *units_create(Arena *arena, const QuantRequest *request) {
  const Signature *signature = &request->module->signature;
  Units *units = arena_new(arena, Units, 1);
  *units = (Units){.model = request->model, .source = request->samples, .reporter = request->reporter};
  units->row_ends = arena_new(arena, int64_t, sample_count(units->source));
  NamedRange *hulls = arena_new(arena, NamedRange, signature->inputs.count);
  choose_unit(arena, units, request, hulls, survey(units, signature, hulls));
  Bindings *bindings = bindings_create(arena);
  signature_bind_point(&units->module->signature, 0, POINT_MAX, bindings);
  units->bytes_each = cost_of(units->module, bindings).bytes;
  return units;
}

int units_width(const Units *units) {
  const double room = fmin(4e9, 0.25 * (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE));
  return (int)fmax(1, fmin(parallel_width(), room / (2 * units->bytes_each + 1)));
}
