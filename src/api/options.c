#include "api/api.h"

const Options *api_options(Arena *arena, const ferrule_options *options) {
  return options ? options->options : options_create(arena);
}

static void create(void *result) {
  api_require(result, "options");
  Arena *arena = arena_open();
  ferrule_options *options = arena_new(arena, ferrule_options, 1);
  options->options = options_create(arena);
  arena_keep(arena);
  *(ferrule_options **)result = options;
}

ferrule_status ferrule_options_create(ferrule_options **options) { return api_call(create, (void *)options); }

void ferrule_options_destroy(ferrule_options *options) {
  if (options) arena_free(options->options->arena);
}

typedef struct Setting {
  ferrule_options *options;
  const char *name, *value;
} Setting;

static void set(void *argument) {
  const Setting *call = argument;
  api_require(call->options, "options");
  api_require(call->name, "name");
  api_require(call->value, "value");
  options_set(call->options->options, call->name, call->value);
}

ferrule_status ferrule_options_set(ferrule_options *options, const char *name, const char *value) {
  return api_call(set, &(Setting){options, name, value});
}

typedef struct Ranging {
  ferrule_options *options;
  int32_t profile, rank;
  const char *input;
  const int64_t *min, *opt, *max;
} Ranging;

static void set_range(void *argument) {
  const Ranging *call = argument;
  api_require(call->options, "options");
  api_require(call->input, "input");
  ShapeRange range = {.rank = call->rank};
  api_read_extents(call->rank, call->min, range.min, call->input);
  api_read_extents(call->rank, call->opt, range.opt, call->input);
  api_read_extents(call->rank, call->max, range.max, call->input);
  options_set_range(call->options->options, call->input, call->profile, &range);
}

ferrule_status ferrule_options_set_shape_range(ferrule_options *options, int32_t profile, const char *input,
                                               int32_t rank, const int64_t *min, const int64_t *opt,
                                               const int64_t *max) {
  return api_call(set_range, &(Ranging){options, profile, rank, input, min, opt, max});
}

typedef struct Sampling {
  ferrule_options *options;
  const ferrule_tensor *inputs;
  int32_t count;
} Sampling;

static void add_sample(void *argument) {
  const Sampling *call = argument;
  api_require(call->options, "options");
  if (call->count < 0) fail(FERRULE_INVALID_ARGUMENT, "the number of inputs is negative");
  if (call->count) api_require(call->inputs, "inputs");
  options_add_sample(call->options->options, call->inputs, call->count);
}

ferrule_status ferrule_options_add_sample(ferrule_options *options, const ferrule_tensor *inputs, int32_t count) {
  return api_call(add_sample, &(Sampling){options, inputs, count});
}

typedef struct Supplying {
  ferrule_options *options;
  int64_t count;
  ferrule_sample_fn supply;
  void *user;
} Supplying;

static void set_sample_source(void *argument) {
  const Supplying *call = argument;
  api_require(call->options, "options");
  if (call->count < 0 || call->count > INT32_MAX)
    fail(FERRULE_INVALID_ARGUMENT, "the number of samples is not from 0 to %d", INT32_MAX);
  if (call->count && !call->supply) api_require(NULL, "supply");
  Options *options = call->options->options;
  options->fetch_sample = call->supply;
  options->fetch_user = call->user;
  options->fetch_count = call->count;
}

ferrule_status ferrule_options_set_sample_source(ferrule_options *options, int64_t count, ferrule_sample_fn supply,
                                                 void *user) {
  return api_call(set_sample_source, &(Supplying){options, count, supply, user});
}

void ferrule_options_set_log(ferrule_options *options, ferrule_log_fn log, void *user) {
  if (!options) return;
  options->options->reporter->log = log;
  options->options->reporter->log_user = user;
}

void ferrule_options_set_progress(ferrule_options *options, ferrule_progress_fn progress, void *user) {
  if (!options) return;
  options->options->reporter->progress = progress;
  options->options->reporter->progress_user = user;
}
