#include "job/options.h"

#include <float.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/tactic.h"
#include "runner/tensors.h"

enum { MOST_PROFILES = 256 };

static const char *const precisions[] = {"fp32", "tf32", "fp16", "bf16", NULL};
static const char *const tiers[] = {"hopper", "portable", "generic", NULL};
static const char *const guard_levels[] = {"off", "quick", "full", NULL};
static const char *const switches[] = {"false", "true", NULL};

const char *precision_name(Precision precision) { return precisions[precision]; }
const char *tier_name(Tier tier) { return tiers[tier]; }
const char *guard_level_name(GuardLevel level) { return guard_levels[level]; }

Options *options_create(Arena *arena) {
  Options *options = arena_new(arena, Options, 1);
  *options = (Options){.arena = arena, .ordinal = -1, .guard = GUARD_QUICK, .tier = TIER_HOPPER, .level = 3};
  options->choices.precision = PRECISION_TF32;
  options->reporter = arena_new(arena, Reporter, 1);
  return options;
}

// A vector with no spare capacity moves before it grows, so a copy of it never writes to the original.
Choices choices_copy(const Choices *choices) {
  Choices copy = *choices;
  copy.pins.capacity = 0;
  return copy;
}

Options *options_derive(Arena *arena, const Options *options) {
  Options *copy = arena_copy(arena, options, sizeof *options);
  copy->arena = arena;
  copy->choices = choices_copy(&options->choices);
  copy->value_ranges.capacity = copy->port_types.capacity = copy->samples.capacity = copy->ranges.capacity = 0;
  copy->quant.ranges.capacity = copy->state.pairs.capacity = 0;
  copy->ranges.items = arena_copy(arena, options->ranges.items, (size_t)options->ranges.count * sizeof(NamedRange));
  return copy;
}

const char *name_list_add(Arena *arena, const char *list, const char *name) {
  if (name_list_has(list, name)) return list;
  return list ? arena_printf(arena, "%s,%s", list, name) : arena_string(arena, name);
}

bool name_list_has(const char *list, const char *name) {
  while (list) {
    const size_t length = strcspn(list, ",");
    if (length == strlen(name) && !memcmp(list, name, length)) return true;
    list = list[length] ? list + length + 1 : NULL;
  }
  return false;
}

static _Noreturn void refuse(const char *value, const char *expected) {
  fail(FERRULE_INVALID_ARGUMENT, "'%s' is not %s", value, expected);
}

static int choose(const char *value, const char *const *words, const char *expected) {
  for (int i = 0; words[i]; ++i)
    if (!strcmp(value, words[i])) return i;
  refuse(value, expected);
}

// The number that follows `prefix` and makes up the rest of the text, or -1.
static int number_after(const char *text, const char *prefix) {
  if (strncmp(text, prefix, strlen(prefix)) != 0) return -1;
  text += strlen(prefix);
  const size_t digits = strspn(text, "0123456789");
  return digits && digits <= 4 && !text[digits] ? (int)strtol(text, NULL, 10) : -1;
}

static void set_device(Options *options, const char *value) {
  const int ordinal = number_after(value, "cuda:");
  const bool cpu = !strcmp(value, "cpu");
  if (!cpu && ordinal < 0 && strcmp(value, "cuda") != 0) refuse(value, "cpu, cuda or cuda:N");
  options->device = cpu ? CHOICE_CPU : CHOICE_CUDA;
  options->ordinal = ordinal;
}

static void set_arch(Options *options, const char *value) {
  const int arch = strcmp(value, "sm_90a") ? number_after(value, "sm_") : 90;
  if (arch < 0) refuse(value, "an architecture such as sm_90");
  if (arch < OLDEST_ARCH) fail(FERRULE_UNSUPPORTED, "%s is older than sm_%d, the oldest supported", value, OLDEST_ARCH);
  options->arch = arch;
}

static Precision parse_precision(const char *value, const char *expected) {
  return (Precision)choose(value, precisions, expected);
}

// What is not quantised is FP16.
static void set_precision(Options *options, const char *value) {
  QuantGoal goal = GOAL_BEST;
  while (goal && strcmp(value, goal_name(goal)) != 0) --goal;
  options->choices.precision =
      goal ? PRECISION_FP16 : parse_precision(value, "fp32, tf32, fp16, bf16, int8, fp8 or best");
  options->quant.goal = goal;
}

// Splits NAME=REST at the last '=', since names may hold one.
static const char *split_name(Options *options, const char *value, const char *form, const char **rest) {
  char *name = arena_string(options->arena, value), *equals = strrchr(name, '=');
  if (!equals || equals == name) refuse(value, form);
  *equals = 0;
  *rest = equals + 1;
  return name;
}

static void add_pin(Options *options, const char *value) {
  const char *precision, *pattern = split_name(options, value, "PATTERN=PRECISION", &precision);
  const bool optional = *precision && precision[strlen(precision) - 1] == '?';
  precision = arena_printf(options->arena, "%.*s", (int)strlen(precision) - optional, precision);
  vec_push(options->arena, &options->choices.pins,
           (PrecisionPin){pattern, parse_precision(precision, "fp32, tf32, fp16 or bf16"), optional});
}

// Whatever the host program's locale.
static double parse_number(const char *text, char **end) {
  const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
  if (!plain) fail(FERRULE_OUT_OF_MEMORY, "out of host memory");
  const double number = strtod_l(text, end, plain);
  freelocale(plain);
  return *end == text ? NAN : number;
}

static void add_input_range(Options *options, const char *value) {
  const char *form = "NAME=LOW:HIGH, with LOW at most HIGH", *bounds,
             *input = split_name(options, value, form, &bounds);
  char *end;
  const double low = parse_number(bounds, &end), high = *end == ':' ? parse_number(end + 1, &end) : NAN;
  if (*end || !isfinite(low) || !isfinite(high) || low > high) refuse(value, form);
  vec_push(options->arena, &options->value_ranges, (ValueRange){.input = input, .low = low, .high = high});
}

static void add_input_values(Options *options, const char *value) {
  const char *form = "NAME=NUMBER,NUMBER,...", *numbers;
  ValueRange range = {.input = split_name(options, value, form, &numbers)};
  for (char *end;; numbers = end + 1) {
    const double number = parse_number(numbers, &end);
    if (!isfinite(number) || (*end && *end != ',')) refuse(value, form);
    vec_push(options->arena, &range.values, number);
    if (!*end) break;
  }
  vec_push(options->arena, &options->value_ranges, range);
}

static void add_port_type(Options *options, ferrule_side side, const char *value) {
  static const DType types[] = {DTYPE_F16, DTYPE_BF16, DTYPE_F32, DTYPE_I8, DTYPE_U8, DTYPE_I32, DTYPE_I64};
  const char *type, *name = split_name(options, value, "NAME=TYPE", &type);
  for (int i = 0; i < COUNT_OF(types); ++i) {
    if (strcmp(type, dtype_name(types[i])) != 0) continue;
    vec_push(options->arena, &options->port_types, (PortType){side, name, types[i]});
    return;
  }
  refuse(type, "float16, bfloat16, float32, int8, uint8, int32 or int64");
}

static void add_input_type(Options *o, const char *v) { add_port_type(o, FERRULE_INPUT, v); }
static void add_output_type(Options *o, const char *v) { add_port_type(o, FERRULE_OUTPUT, v); }

static void add_state(Options *options, const char *value) {
  StatePair pair = {0};
  if (strcmp(value, "auto") != 0) pair.input = split_name(options, value, "auto or INPUT=OUTPUT", &pair.output);
  if (pair.input) vec_push(options->arena, &options->state.pairs, pair);
  options->state.automatic |= !pair.input;
}

static void require_pass(const char *name) {
  for (int i = 0; i < passes_count(); ++i)
    if (!strcmp(name, passes_name(i))) return;
  Text names = {.arena = arena_open()};
  for (int i = 0; i < passes_count(); ++i) text_printf(&names, "%s%s", i ? ", " : "", passes_name(i));
  fail(FERRULE_INVALID_ARGUMENT, "there is no pass '%s'; the passes are %s", name, text_string(&names));
}

static void require_tactic(const char *name) {
  if (!tactics_has(name)) refuse(name, "a tactic; an engine's description names those that it uses");
}

static const char *add_names(Options *options, const char *list, const char *value, void (*check)(const char *)) {
  char *state = NULL;
  for (char *name = strtok_r(arena_string(options->arena, value), ", ", &state); name;
       name = strtok_r(NULL, ", ", &state)) {
    check(name);
    list = name_list_add(options->arena, list, name);
  }
  return list;
}

static void add_disabled_passes(Options *options, const char *value) {
  options->choices.disabled_passes = add_names(options, options->choices.disabled_passes, value, require_pass);
}

static void add_disabled_tactics(Options *options, const char *value) {
  options->choices.disabled_tactics = add_names(options, options->choices.disabled_tactics, value, require_tactic);
}

static void set_level(Options *options, const char *value) {
  const int level = number_after(value, "");
  if (level < 0 || level > 5) refuse(value, "a level from 0 to 5");
  options->level = level;
}

static const char *path(Options *options, const char *value) {
  if (!*value) refuse(value, "a path");
  return arena_string(options->arena, value);
}

static void set_guard(Options *o, const char *v) {
  o->guard = (GuardLevel)choose(v, guard_levels, "off, quick or full");
}
static void set_tier(Options *o, const char *v) { o->tier = (Tier)choose(v, tiers, "hopper, portable or generic"); }
static void set_strict(Options *o, const char *v) { o->strict = choose(v, switches, "true or false"); }
static void set_run_checks(Options *o, const char *v) { o->unchecked = !choose(v, switches, "true or false"); }
static void set_check_nans(Options *o, const char *v) { o->check_nans = choose(v, switches, "true or false"); }
static void set_portable(Options *o, const char *v) { o->portable = choose(v, switches, "true or false"); }
static void set_cache(Options *o, const char *v) { o->cache = path(o, v); }
static void set_timing_cache(Options *o, const char *v) { o->timing_cache = path(o, v); }
static void set_dump(Options *o, const char *v) { o->dump = path(o, v); }

static void set_timing_only(Options *o, const char *v) { o->quant.timing_only = choose(v, switches, "true or false"); }
static void set_calibration_cache(Options *o, const char *v) { o->quant.cache = path(o, v); }
static void set_export_quantised(Options *o, const char *v) { o->quant.export_path = path(o, v); }

static void set_calibration(Options *options, const char *value) {
  Method method = METHOD_LEAST_ERROR;
  while (strcmp(value, method_name(method)) != 0)
    if (method++ == METHOD_ENTROPY) refuse(value, "least-error, min-max, percentile or entropy");
  options->quant.method = method;
}

static void set_max_error(Options *options, const char *value) {
  char *end;
  const double error = parse_number(value, &end);
  if (*end || !(error > 0) || !isfinite(error)) refuse(value, "a number above 0");
  options->quant.max_error = error;
}

static void set_weight_bits(Options *options, const char *value) {
  static const char *const widths[] = {"4", "8", NULL};
  options->weight_bits = 4 << choose(value, widths, "4 or 8");
}

static void set_weight_block(Options *options, const char *value) {
  static const char *const blocks[] = {"16", "32", "64", "128", NULL};
  options->weight_block = 16 << choose(value, blocks, "16, 32, 64 or 128");
}

static void add_dynamic_range(Options *options, const char *value) {
  const char *form = "NAME=MAGNITUDE, with a magnitude above 0", *number,
             *tensor = split_name(options, value, form, &number);
  char *end;
  const double limit = parse_number(number, &end);
  if (*end || !(limit > 0 && limit <= FLT_MAX)) refuse(value, form);
  vec_push(options->arena, &options->quant.ranges, (DynamicRange){tensor, limit});
}

static const struct {
  const char *name;
  void (*set)(Options *options, const char *value);
} setters[] = {
    {"device", set_device},
    {"arch", set_arch},
    {"precision", set_precision},
    {"pin", add_pin},
    {"input_type", add_input_type},
    {"output_type", add_output_type},
    {"state", add_state},
    {"calibration", set_calibration},
    {"calibration_cache", set_calibration_cache},
    {"dynamic_range", add_dynamic_range},
    {"max_error", set_max_error},
    {"weight_bits", set_weight_bits},
    {"weight_block", set_weight_block},
    {"timing_only", set_timing_only},
    {"export_quantised", set_export_quantised},
    {"guard", set_guard},
    {"strict", set_strict},
    {"input_range", add_input_range},
    {"input_values", add_input_values},
    {"portable", set_portable},
    {"check_nans", set_check_nans},
    {"run_checks", set_run_checks},
    {"tier", set_tier},
    {"level", set_level},
    {"cache", set_cache},
    {"timing_cache", set_timing_cache},
    {"disable_passes", add_disabled_passes},
    {"disable_tactics", add_disabled_tactics},
    {"dump", set_dump},
};

void options_set(Options *options, const char *name, const char *value) {
  for (int i = 0; i < COUNT_OF(setters); ++i) {
    if (strcmp(name, setters[i].name) != 0) continue;
    Cleanup note;
    note_push(&note, name);
    setters[i].set(options, value);
    cleanup_pop(&note);
    return;
  }
  Text names = {.arena = arena_open()};
  for (int i = 0; i < COUNT_OF(setters); ++i) text_printf(&names, "%s%s", i ? ", " : "", setters[i].name);
  fail(FERRULE_INVALID_ARGUMENT, "there is no option '%s'; the options are %s", name, text_string(&names));
}

void options_set_range(Options *options, const char *input, int profile, const ShapeRange *range) {
  if (profile < 0 || profile >= MOST_PROFILES)
    fail(FERRULE_INVALID_ARGUMENT, "profile %d is not from 0 to %d", profile, MOST_PROFILES - 1);
  for (int axis = 0; axis < range->rank; ++axis)
    if (range->min[axis] < 0 || range->min[axis] > range->opt[axis] || range->opt[axis] > range->max[axis])
      fail(FERRULE_INVALID_ARGUMENT, "axis %d of input '%s' needs 0 <= min <= opt <= max, but has %lld, %lld and %lld",
           axis, input, (long long)range->min[axis], (long long)range->opt[axis], (long long)range->max[axis]);
  for (int axis = 0; axis < range->rank; ++axis)
    if (range->opt[axis] == OPEN_EXTENT)
      fail(FERRULE_INVALID_ARGUMENT, "axis %d of input '%s' may be * only in its largest shape", axis, input);
  vec_each (earlier, &options->ranges) {
    if (earlier->profile != profile || strcmp(earlier->input, input) != 0) continue;
    earlier->range = *range;
    return;
  }
  vec_push(options->arena, &options->ranges, (NamedRange){arena_string(options->arena, input), profile, *range});
}

void options_add_sample(Options *options, const ferrule_tensor *inputs, int count) {
  TensorSet sample = {arena_new(options->arena, NamedTensor, count), 0};
  for (int i = 0; i < count; ++i) {
    const HostTensor tensor = tensor_from_public(&inputs[i]);
    if (tensor_set_find(sample, inputs[i].name))
      fail(FERRULE_INVALID_ARGUMENT, "input '%s' is given twice", inputs[i].name);
    sample.items[sample.count++] =
        (NamedTensor){arena_string(options->arena, inputs[i].name), tensor_clone(options->arena, &tensor)};
  }
  vec_push(options->arena, &options->samples, sample);
  options->import_sample = options->samples.items[0];
}

void options_take_data(Options *options, const Options *given) {
  vec_each (sample, &given->samples) vec_push(options->arena, &options->samples, *sample);
  options->fetch_sample = given->fetch_sample;
  options->fetch_user = given->fetch_user;
  options->fetch_count = given->fetch_count;
  vec_each (range, &given->value_ranges) vec_push(options->arena, &options->value_ranges, *range);
}

static const char *environment(const char *name) {
  const char *value = getenv(name);
  return value && *value ? value : NULL;
}

const char *options_cache_folder(Arena *arena, const Options *options) {
  const char *named = options->cache ? options->cache : environment("FERRULE_CACHE");
  if (named) return strcmp(named, "off") ? arena_string(arena, named) : NULL;
  const char *caches = environment("XDG_CACHE_HOME"), *home = environment("HOME");
  if (caches) return arena_printf(arena, "%s/ferrule", caches);
  return home ? arena_printf(arena, "%s/.cache/ferrule", home) : NULL;
}
