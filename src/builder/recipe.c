#include "builder/recipe.h"

#include "runner/tensors.h"

static void write_setting(json_t *list, const char *name, const char *value) {
  if (!value) return;
  json_t *entry = json_add(list, json_object());
  json_put(entry, "name", json_text(name));
  json_put(entry, "value", json_text(value));
}

static void write_settings(json_t *object, const Job *job, const Choices *choices) {
  const Options *options = job->options;
  json_t *list = json_put(object, "settings", json_array());
  write_setting(list, "precision", precision_name(choices->precision));
  vec_each (pin, &choices->pins)
    write_setting(
        list, "pin",
        arena_printf(job->arena, "%s=%s%s", pin->pattern, precision_name(pin->precision), pin->optional ? "?" : ""));
  vec_each (port, &options->port_types)
    write_setting(list, port->side == FERRULE_INPUT ? "input_type" : "output_type",
                  arena_printf(job->arena, "%s=%s", port->name, dtype_name(port->type)));
  if (options->state.automatic) write_setting(list, "state", "auto");
  vec_each (pair, &options->state.pairs)
    write_setting(list, "state", arena_printf(job->arena, "%s=%s", pair->input, pair->output));
  if (options->weight_scheme) {
    write_setting(list, "weight_bits", arena_printf(job->arena, "%d", options->weight_bits));
    write_setting(list, "weight_block", arena_printf(job->arena, "%d", options->weight_scheme->block));
  }
  write_setting(list, "guard", guard_level_name(options->guard));
  write_setting(list, "strict", options->strict ? "true" : "false");
  if (options->unchecked) write_setting(list, "run_checks", "false");
  if (options->check_nans) write_setting(list, "check_nans", "true");
  write_setting(list, "tier", tier_name(options->tier));
  write_setting(list, "level", arena_printf(job->arena, "%d", options->level));
  // Apart from the settings, since a later release may not have passes of these names.
  json_put(object, "disabled_passes", json_text(choices->disabled_passes));
  json_put(object, "disabled_tactics", json_text(choices->disabled_tactics));

  list = json_put(object, "value_ranges", json_array());
  vec_each (range, &options->value_ranges) {
    json_t *entry = json_add(list, json_object());
    json_put(entry, "input", json_text(range->input));
    json_put(entry, "low", json_finite(range->low));
    json_put(entry, "high", json_finite(range->high));
    json_t *values = range->values.count ? json_put(entry, "values", json_array()) : NULL;
    vec_each (value, &range->values) json_add(values, json_finite(*value));
  }
}

static void write_range(json_t *list, const char *input, int profile, const ShapeRange *range) {
  json_t *entry = json_add(list, json_object());
  json_put(entry, "input", json_text(input));
  json_put(entry, "profile", json_integer(profile));
  json_put(entry, "min", json_extents(range->rank, range->min));
  json_put(entry, "opt", json_extents(range->rank, range->opt));
  json_put(entry, "max", json_extents(range->rank, range->max));
}

static bool is_plain_input(const Signature *signature, const char *name) {
  const int index = signature_find_input(signature, name);
  return index >= 0 && signature->inputs.items[index].kind == FERRULE_TENSOR;
}

// An import finds the model's own limits again, and with them their reasons.
static ShapeRange range_as_asked(const Signature *signature, int profile, int input) {
  ShapeRange range = signature->profiles.items[profile][input];
  vec_each (limit, &signature->limits) {
    if (limit->profile == profile && limit->input == input)
      (limit->upper ? range.max : range.min)[limit->axis] = limit->asked;
  }
  return range;
}

// The ranges that were chosen by default are written too, so that they outlast the defaults.
static void write_ranges(json_t *list, const Job *job) {
  const Signature *signature = &job->subject.reference->signature;
  for (int profile = 0; profile < signature->profiles.count; ++profile)
    for (int i = 0; i < signature->inputs.count; ++i) {
      const ShapeRange range = range_as_asked(signature, profile, i);
      if (signature->inputs.items[i].kind == FERRULE_TENSOR)
        write_range(list, signature->inputs.items[i].name, profile, &range);
    }
  vec_each (range, &job->options->ranges) {
    if (!is_plain_input(signature, range->input)) write_range(list, range->input, range->profile, &range->range);
  }
}

static bool ends_with(const char *text, const char *end) {
  return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

// Of the sample, the import needs the values that it built in, and how sequences and optionals are laid out.
static void write_sample(json_t *list, const Job *job) {
  const TensorSet sample = job->options->import_sample;
  for (const NamedTensor *item = sample.items; item && item < sample.items + sample.count; ++item) {
    const bool fixed = tensor_set_find(job->fixed, item->name);
    if (!fixed && is_plain_input(&job->subject.reference->signature, item->name)) continue;
    json_t *entry = json_add(list, json_object());
    json_put(entry, "name", json_text(item->name));
    json_put(entry, "type", json_integer(item->tensor.type));
    json_put(entry, "shape", json_extents(item->tensor.rank, item->tensor.dims));
    if (fixed || ends_with(item->name, ".shapes") || ends_with(item->name, ".present"))
      json_put(entry, "data", json_hex(item->tensor.data, host_tensor_bytes(&item->tensor)));
  }
}

void recipe_write(json_t *object, const Job *job, const Choices *choices) {
  write_settings(object, job, choices);
  write_ranges(json_put(object, "ranges", json_array()), job);
  write_sample(json_put(object, "sample", json_array()), job);
  const Bytes account = onnx_metadata(job->model.onnx, NETWORK_METADATA);
  if (account.size) json_put(object, "network", json_incref(json_decode(job->arena, account)));
  if (job->scheme) scheme_write(json_put(object, "scheme", json_array()), job->scheme);
}

static _Noreturn void damaged(void) {
  fail(FERRULE_INVALID_ENGINE, "the engine is damaged: its options are not valid");
}

static int small_number(const json_t *object, const char *key) {
  const double number = json_number_field(object, key);
  if (number < 0 || number > INT16_MAX) damaged();
  return (int)number;
}

static void read_settings(Options *options, const json_t *object) {
  size_t i;
  const json_t *entry;
  json_array_foreach(json_field(object, "settings", JSON_ARRAY), i, entry) {
    options_set(options, json_text_field(entry, "name"), json_text_field(entry, "value"));
  }
  const char *disabled = json_string_value(json_object_get(object, "disabled_passes"));
  for (int pass = 0; pass < passes_count(); ++pass)
    if (name_list_has(disabled, passes_name(pass))) options_set(options, "disable_passes", passes_name(pass));
  options->choices.disabled_tactics = json_string_value(json_object_get(object, "disabled_tactics"));
  json_array_foreach(json_field(object, "value_ranges", JSON_ARRAY), i, entry) {
    ValueRange range = {.input = json_text_field(entry, "input"),
                        .low = json_number_field(entry, "low"),
                        .high = json_number_field(entry, "high")};
    const json_t *values = json_object_get(entry, "values");
    for (size_t k = 0; k < json_array_size(values); ++k)
      vec_push(options->arena, &range.values, json_number_value(json_array_get(values, k)));
    vec_push(options->arena, &options->value_ranges, range);
  }
}

static void read_ranges(Options *options, const json_t *list) {
  for (size_t i = 0; i < json_array_size(list); ++i) {
    const json_t *entry = json_array_get(list, i);
    ShapeRange range = {0};
    range.rank = json_extents_field(entry, "min", range.min);
    if (json_extents_field(entry, "opt", range.opt) != range.rank ||
        json_extents_field(entry, "max", range.max) != range.rank)
      damaged();
    options_set_range(options, json_text_field(entry, "input"), small_number(entry, "profile"), &range);
  }
}

static TensorSet read_sample(Arena *arena, const json_t *list) {
  TensorSet sample = {arena_new(arena, NamedTensor, json_array_size(list)), (int)json_array_size(list)};
  for (int i = 0; i < sample.count; ++i) {
    const json_t *entry = json_array_get(list, (size_t)i);
    HostTensor *tensor = &sample.items[i].tensor;
    sample.items[i].name = json_text_field(entry, "name");
    if (!dtype_is_valid(small_number(entry, "type"))) damaged();
    tensor->type = (DType)small_number(entry, "type");
    tensor->rank = json_extents_field(entry, "shape", tensor->dims);
    const size_t bytes = host_tensor_bytes(tensor);
    tensor->data =
        json_object_get(entry, "data") ? json_hex_field(arena, entry, "data", bytes) : arena_alloc(arena, bytes, 1);
  }
  return sample;
}

Options *recipe_read(Arena *arena, const json_t *about, const Options *local) {
  const json_t *object = json_field(about, "recipe", JSON_OBJECT);
  Options *options = options_create(arena);
  options->device = local->device;
  options->ordinal = local->ordinal;
  options->cache = local->cache;
  options->timing_cache = local->timing_cache;
  options->reporter = local->reporter;
  read_settings(options, object);
  read_ranges(options, json_field(object, "ranges", JSON_ARRAY));
  options->import_sample = read_sample(arena, json_field(object, "sample", JSON_ARRAY));
  if (options->weight_bits) {
    const json_t *account = json_field(about, "weight_quantisation", JSON_OBJECT);
    options->weight_scheme = weight_scheme_read(arena, account);
    options->quant.max_error = json_number_field(account, "max_error");
  }
  if (!json_object_get(object, "scheme")) return options;
  options->scheme = scheme_read(arena, json_field(object, "scheme", JSON_ARRAY));
  options->scales_account = json_field(about, "quantisation", JSON_OBJECT);
  return options;
}
