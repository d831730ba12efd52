// Whether an engine can serve several requests in one run.
#include "backend.h"

enum { USUAL_ROWS = 32 }; // of a batch, where neither the engine nor the configuration has a limit

// The engine's account names the symbol of each extent that varies.
static TritonError *shares_first_axis(const Model *model, bool *shares) {
  char *text;
  TRY(error_of(ferrule_engine_describe(model->first, &text)));
  json_t *account = json_loads(text, 0, NULL);
  ferrule_free(text);
  const json_t *rows = NULL;
  *shares = account && model->counts[FERRULE_INPUT];
  for (int side = 0; side < 2; ++side) {
    const json_t *tensors = json_object_get(account, side == FERRULE_INPUT ? "inputs" : "outputs");
    for (size_t i = 0; i < json_array_size(tensors); ++i) {
      const json_t *first = json_array_get(json_object_get(json_array_get(tensors, i), "shape"), 0);
      if (!rows) rows = first;
      *shares &= json_equal(first, rows) != 0;
    }
  }
  json_decref(account);
  return NULL;
}

TritonError *batching_limit(const Model *model, int64_t *rows) {
  bool shares, takes_one = false;
  int64_t most = 0;
  TRY(shares_first_axis(model, &shares));
  for (int32_t profile = 0; shares && profile < ferrule_engine_profile_count(model->first); ++profile) {
    Dims range[POINTS];
    TRY(model_range(model, profile, model->ports[FERRULE_INPUT], range));
    takes_one |= range[MIN].extents[0] <= 1;
    int64_t limit = range[MAX].extents[0];
    if (limit >= FERRULE_OPEN_EXTENT && !json_integer_value(json_object_get(model->config, "max_batch_size")))
      limit = range[OPT].extents[0] > USUAL_ROWS ? range[OPT].extents[0] : USUAL_ROWS;
    if (limit > most) most = limit;
  }
  *rows = takes_one ? most : 0;
  return NULL;
}

static size_t row_bytes(const ferrule_tensor *tensor) {
  return bytes_of(tensor->dtype, tensor->rank - 1, tensor->dims + 1);
}

// Selects the first profile that takes two rows, with its tuned extents on the other axes.
static bool set_two_rows(const Model *model, ferrule_context *context) {
  bool set = false;
  for (int32_t profile = 0; !set && profile < ferrule_engine_profile_count(model->first); ++profile) {
    set = !ferrule_context_set_profile(context, profile);
    for (int i = 0; set && i < model->counts[FERRULE_INPUT]; ++i) {
      const Port *input = &model->ports[FERRULE_INPUT][i];
      int64_t extents[MAX_RANK];
      set = !ferrule_engine_shape_range(model->first, profile, input->name, NULL, extents, NULL);
      extents[0] = 2;
      set = set && !ferrule_context_set_shape(context, input->name, input->dims.rank, extents);
    }
  }
  return set;
}

// Runs two seeded rows, or one of them twice, and returns a copy of that row of all the outputs. NULL on any failure.
static char *results_of_row(const Model *model, ferrule_context *context, int row, bool twice, size_t *size) {
  const int count = model->counts[FERRULE_INPUT];
  const ferrule_tensor *seeded, *outputs;
  if (ferrule_context_seed_inputs(context, &seeded)) return NULL;
  ferrule_tensor *inputs = calloc((size_t)count, sizeof *inputs);
  bool ran = inputs != NULL;
  for (int i = 0; ran && i < count; ++i) {
    const size_t bytes = row_bytes(&seeded[i]);
    char *data = malloc(2 * bytes + 1);
    for (int to = 0; data && bytes && to < 2; ++to)
      memcpy(data + to * bytes, (const char *)seeded[i].data + (twice ? row : to) * bytes, bytes);
    inputs[i] = seeded[i];
    inputs[i].data = data;
    ran = data != NULL;
  }
  ferrule_context_set_run_counter(context, 0);
  ran = ran && !ferrule_context_run(context, inputs, count, &outputs);
  *size = 0;
  for (int i = 0; ran && i < model->counts[FERRULE_OUTPUT]; ++i) *size += row_bytes(&outputs[i]);
  char *results = ran ? malloc(*size + 1) : NULL, *end = results;
  for (int i = 0; results && i < model->counts[FERRULE_OUTPUT]; ++i) {
    const size_t bytes = row_bytes(&outputs[i]);
    if (bytes) end = mempcpy(end, (const char *)outputs[i].data + row * bytes, bytes);
  }
  for (int i = 0; inputs && i < count; ++i) free((void *)inputs[i].data);
  free(inputs);
  return results;
}

// All the runs have the same shapes, and so the same kernels: the results must be equal to the bit.
bool batching_keeps_rows_apart(const Model *model) {
  ferrule_context *context = NULL;
  bool apart = !ferrule_context_create(model->first, &context) && set_two_rows(model, context);
  for (int row = 0; apart && row < 2; ++row) {
    size_t size, other_size;
    char *results = results_of_row(model, context, row, false, &size);
    char *other = results_of_row(model, context, row, true, &other_size);
    apart = results && other && size == other_size && !memcmp(results, other, size);
    free(results);
    free(other);
  }
  ferrule_context_destroy(context);
  return apart;
}
