#include "quant/rows.h"

#include <inttypes.h>
#include <math.h>
#include <unistd.h>

#include "base/parallel.h"
#include "runner/compare.h"
#include "runner/tensors.h"

// The most that the tensors of a pack of rows may take at once.
#define PACKED_BYTES 1e9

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

// True for a row of one value, or of one for each of a picture's channels.
static bool is_flat(const HostTensor *tensor, const char *row, int64_t count) {
  const PictureLayout layout = picture_layout(tensor);
  const int64_t *last = tensor->dims + max_i64(tensor->rank - 1, 0);
  const int64_t period = layout == CHANNELS_LAST ? last[0] : 1,
                plane = layout == CHANNELS_FIRST ? last[0] * last[-1] : count;
  for (int64_t i = period; i < count; ++i)
    if (i % plane && element_get_double(tensor->type, row, i) != element_get_double(tensor->type, row, i - period))
      return false;
  return true;
}

// How much the samples say about one input.
typedef struct Variety {
  Digest first; // of its first row
  bool started, rows_differ, has_detail;
} Variety;

static void note_variety(Variety *variety, const HostTensor *tensor, int64_t sample_rows) {
  enum { LEAST_WITH_DETAIL = 16 };
  const int64_t rows = tensor->rank > 1 && tensor->dims[0] == sample_rows ? max_i64(sample_rows, 1) : 1;
  const size_t bytes = host_tensor_bytes(tensor) / (size_t)rows;
  for (int64_t i = 0; bytes && i < rows && !(variety->rows_differ && variety->has_detail); ++i) {
    const char *row = (const char *)tensor->data + (size_t)i * bytes;
    const Digest digest = digest_of(row, bytes);
    if (!variety->started) variety->first = digest;
    variety->started = true;
    variety->rows_differ |= memcmp(&digest, &variety->first, sizeof digest) != 0;
    // A short row, such as one number, has no detail but in how it differs from the others.
    variety->has_detail |= !is_flat(tensor, row, host_tensor_count(tensor) / rows) ||
                           (variety->rows_differ && host_tensor_count(tensor) / rows < LEAST_WITH_DETAIL);
  }
}

static void require_variety(Units *units, const Signature *signature, const Variety *varieties) {
  bool has_detail = false;
  units->all_alike = true;
  for (int i = 0; i < signature->inputs.count; ++i) {
    has_detail |= varieties[i].has_detail;
    units->all_alike &= !varieties[i].rows_differ;
  }
  if (!has_detail)
    fail(FERRULE_INVALID_ARGUMENT, "the samples cannot calibrate the model: each is blank, with one value throughout, "
                                   "such as 0. Give real inputs");
}

// Returns false if a sample has no rows.
static bool survey(Arena *arena, Units *units, const Signature *signature, NamedRange *hulls) {
  Variety *varieties = arena_new(arena, Variety, signature->inputs.count);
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
      note_variety(&varieties[i], &inputs[i], sample_rows(sample));
    }
    has_rows &= sample_rows(sample) > 0;
    units->row_ends[index] = rows += sample_rows(sample);
    cleanup_pop(&note);
    arena_close(scratch);
  }
  require_variety(units, signature, varieties);
  return has_rows;
}

// ---- Choosing the unit ----

// Returns an empty set if the rows differ in shape.
static TensorSet rows_from(Arena *arena, const Units *units, int64_t first, int64_t count) {
  RowCursor cursor = {0};
  while (units->row_ends[cursor.sample] <= first) ++cursor.sample;
  cursor.row = first - (cursor.sample ? units->row_ends[cursor.sample - 1] : 0);
  int64_t distinct;
  const TensorSet batch = rows_deal(arena, units->source, &cursor, count, &distinct);
  return distinct == count || cursor.sample == sample_count(units->source) ? batch : (TensorSet){0};
}

static TensorSet unit_tensors(Arena *arena, const Units *units, int64_t unit) {
  if (!units->rows_each) return sample_copy(arena, sample_get(arena, units->source, unit));
  const TensorSet batch = rows_from(arena, units, unit * units->rows_each, units->rows_each);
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

static const HostTensor *run_rows(Arena *arena, const Units *units, TensorSet rows) {
  const HostTensor *inputs = in_order(arena, &units->module->signature, rows);
  Bindings *bindings = bindings_create(arena);
  signature_bind(&units->module->signature, 0, inputs, bindings);
  return runner_run(runner_create(arena, units->module, units->gpu), bindings, inputs, (EvalOptions){0});
}

// One of `parts` equal parts along the first axis.
static HostTensor part_of(HostTensor whole, int index, int parts) {
  whole.dims[0] /= parts;
  whole.data = (char *)whole.data + (size_t)index * host_tensor_bytes(&whole);
  return whole;
}

// Fails unless the first two rows give alone what they give together.
static void split_rows(void *argument) {
  const Splitting *s = argument;
  Units *units = s->units, pair = *units;
  const int64_t rows = units->row_ends[sample_count(units->source) - 1];
  units->rows_each = 1;
  import_for(s->arena, units, s->hulls, s->count, unit_tensors(s->arena, units, 0));

  Arena *scratch = arena_open();
  TensorSet two = rows_from(scratch, units, 0, 2);
  pair.rows_each = 2;
  if (!two.count) fail(FERRULE_UNSUPPORTED, "the first two rows differ in shape");
  import_for(scratch, &pair, s->hulls, s->count, two);
  const HostTensor *together = run_rows(scratch, &pair, two);
  for (int row = 0; row < 2; ++row) {
    const HostTensor *alone = run_rows(scratch, units, unit_tensors(scratch, units, row));
    for (int i = 0; i < units->module->signature.outputs.count; ++i) {
      const bool halves = together[i].rank && !tensor_same_shape(&together[i], &alone[i]);
      const Expected half = {.tensor = halves ? part_of(together[i], row, 2) : together[i]};
      units->splits[i] = halves;
      if (compare(scratch, &half, &alone[i], limits_for(PRECISION_FP32)).problem)
        fail(FERRULE_UNSUPPORTED, "its rows depend on each other");
    }
  }
  arena_close(scratch);
  units->count = rows;
}

static Cost cost_of_run(Arena *arena, const Units *units) {
  Bindings *bindings = bindings_create(arena);
  signature_bind_point(&units->module->signature, 0, POINT_MAX, bindings);
  return cost_of(units->module, bindings);
}

// Rows are packed only if they have one shape, and no input is shared between them.
static void pack_rows(void *argument) {
  const Splitting *s = argument;
  Units packed = *s->units;
  const Cost row = cost_of_run(s->arena, &packed);
  packed.rows_each = (int64_t)fmin(fmin(PACKED_BYTES / (row.bytes + 1), MOST_PACKED), (double)packed.count / 4);
  if (packed.rows_each < 2 || !runner_gpu_is_worth(packed.gpu, row.operations * (double)packed.rows_each,
                                                   row.operations * (double)packed.count))
    return;
  const TensorSet first = unit_tensors(s->arena, &packed, 0);
  for (int i = 0; i < s->count; ++i) {
    const ShapeRange *hull = &s->hulls[i].range;
    if (!hull->rank || tensor_set_find(first, s->hulls[i].input)->dims[0] != packed.rows_each) return;
    for (int axis = 1; axis < hull->rank; ++axis)
      if (hull->min[axis] != hull->max[axis]) return;
  }
  vec_each (port, &packed.module->signature.outputs)
    if (shape_is_late(&port->shape)) return;
  import_for(s->arena, &packed, s->hulls, s->count, first);
  packed.pack = (int)packed.rows_each;
  packed.rows_each = 1;
  *s->units = packed;
}

static bool try_step(void (*step)(void *), Splitting splitting, const char *instead) {
  Error error;
  if (attempt(step, &splitting, &error)) return true;
  if (error.status == FERRULE_CANCELLED || error.status == FERRULE_DEVICE_ERROR)
    fail(error.status, "%s", error.message);
  report_log(splitting.units->reporter, FERRULE_LOG_VERBOSE, "calibrating %s: %s", instead, error.message);
  return false;
}

static void choose_unit(Arena *arena, Units *units, const QuantRequest *request, const NamedRange *hulls,
                        bool has_rows) {
  const int inputs = request->module->signature.inputs.count;
  const int64_t samples = sample_count(units->source), rows = units->row_ends[samples - 1];
  const int64_t needed =
      has_rows ? rows_needed(units->model, &(ImportOptions){0}, sample_get(arena, units->source, 0)) : 0;
  const Splitting splitting = {arena, units, hulls, inputs};
  // Samples of one row are split only to learn whether they can be packed.
  const bool may_pack = units->gpu && rows >= 8;
  if (has_rows && (needed || rows > samples || may_pack) &&
      try_step(split_rows, splitting, "on whole batches, not on rows")) {
    if (may_pack) try_step(pack_rows, splitting, "one row at a time");
    return;
  }
  units->rows_each = needed;
  units->count = needed ? ceil_div(rows, needed) : samples;
  import_for(arena, units, hulls, inputs, unit_tensors(arena, units, 0));
}

Units *units_create(Arena *arena, const QuantRequest *request, const SampleSource *source) {
  const Signature *signature = &request->module->signature;
  Units *units = arena_new(arena, Units, 1);
  *units =
      (Units){.model = request->model, .source = source, .gpu = request->gpu, .pack = 1, .reporter = request->reporter};
  units->row_ends = arena_new(arena, int64_t, sample_count(source));
  units->splits = arena_new(arena, bool, signature->outputs.count);
  NamedRange *hulls = arena_new(arena, NamedRange, signature->inputs.count);
  choose_unit(arena, units, request, hulls, survey(arena, units, signature, hulls));
  units->cost = cost_of_run(arena, units);
  const double all = units->cost.operations * (double)units->count / units->pack;
  if (!runner_gpu_is_worth(units->gpu, units->cost.operations, units->pack > 1 ? 0 : all)) units->gpu = NULL;
  return units;
}

int units_width(const Units *units) {
  const double room = fmin(4e9, 0.25 * (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE));
  return units->gpu ? 1 : (int)fmax(1, fmin(parallel_width(), room / (2 * units->cost.bytes + 1)));
}

void units_share_out(const Units *units, int64_t most, void (*lane)(void *argument, int64_t index), void *argument) {
  if (units->gpu)
    lane(argument, 0);
  else
    parallel_for(min_i64(units_width(units), most), lane, argument);
}

// A pack that is not full repeats its units.
static HostTensor *pack_inputs(Arena *arena, const Units *units, const HostTensor *const *inputs, int count) {
  HostTensor *packed = arena_new(arena, HostTensor, units->module->signature.inputs.count);
  for (int i = 0; i < units->module->signature.inputs.count; ++i) {
    const size_t bytes = host_tensor_bytes(&inputs[0][i]);
    packed[i] = inputs[0][i];
    packed[i].dims[0] = units->pack;
    packed[i].data = arena_alloc(arena, (size_t)units->pack, bytes);
    for (int row = 0; bytes && row < units->pack; ++row)
      memcpy((char *)packed[i].data + (size_t)row * bytes, inputs[row % count][i].data, bytes);
  }
  return packed;
}

void units_run(Arena *arena, const Units *units, Runner *runner, const HostTensor *const *inputs, int count,
               EvalOptions options, HostTensor **outputs) {
  const Signature *signature = &runner_module(runner)->signature;
  const HostTensor *packed = units->pack > 1 ? pack_inputs(arena, units, inputs, count) : inputs[0];
  Bindings *bindings = bindings_create(arena);
  signature_bind(signature, 0, packed, bindings);
  const HostTensor *results = runner_run(runner, bindings, packed, options);
  for (int unit = 0; unit < count; ++unit) {
    outputs[unit] = arena_new(arena, HostTensor, signature->outputs.count);
    for (int i = 0; i < signature->outputs.count; ++i)
      outputs[unit][i] = units->pack > 1 && units->splits[i] ? part_of(results[i], unit, units->pack) : results[i];
  }
}
