// trtexec's flags, from TensorRT 10 and 11.
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "cli/flag.h"
#include "cli/terminal.h"

// Each flag only allows a precision, so the one that allows most wins. A row's number is its place here.
static const char *const precisions[] = {NULL, "fp32", "bf16", "fp16", "fp8", "int8", "best"};

static void allow_precision(Settings *settings, const Flag *flag, const char *value) {
  if (value) refuse_usage("%s takes no value", flag->name);
  if ((int)flag->number < settings->trtexec.precision_rank) return;
  settings->trtexec.precision_rank = (int)flag->number;
  if (flag->number > 1) settings->trtexec.lowering_flag = flag->name;
  add_option(settings, flag, "precision", precisions[flag->number]);
}

// A node has one precision for its arithmetic and its outputs, so FP32 wins wherever it is one of those given.
static void pin_layers(Settings *settings, const Flag *flag, const char *value) {
  Arena *arena = settings->arena;
  Texts pins = split_list(arena, value);
  for (int i = 0; i < pins.count; i++) {
    const char *pin = pins.items[i], *colon = strrchr(pin, ':');
    if (!colon) refuse_usage("%s takes NAME:PRECISION, not \"%s\"", flag->name, pin);
    const char *name = unquoted(arena, pin, (size_t)(colon - pin)), *wide = arena_printf(arena, "%s=fp32", name);
    bool is_wide = strstr(colon, "fp32");
    for (int j = 0; j < settings->trtexec.pins.count; j++)
      is_wide |= !strcmp(settings->trtexec.pins.items[j].value, wide);
    const char *setting =
        is_wide ? wide : arena_printf(arena, "%s=%.*s", name, (int)strcspn(colon + 1, "+"), colon + 1);
    vec_push(arena, &settings->trtexec.pins, (LibraryOption){flag->name, "pin", setting});
  }
}

static void set_device(Settings *settings, const Flag *flag, const char *value) {
  bool numbered = isdigit((unsigned char)value[0]);
  add_option(settings, flag, "device", numbered ? arena_printf(settings->arena, "cuda:%s", value) : value);
}

static void add_list(Settings *settings, const Flag *flag, const char *value) {
  Texts parts = split_list(settings->arena, value);
  for (int i = 0; i < parts.count; i++) add_text(settings, flag, parts.items[i]);
}

// Scripts name TensorRT's standard library for its NMS operators, which are built in.
static void add_plugins(Settings *settings, const Flag *flag, const char *value) {
  static const char standard[] = "libnvinfer_plugin.so";
  Texts paths = split_list(settings->arena, value);
  for (int i = 0; i < paths.count; i++) {
    const char *path = paths.items[i], *slash = strrchr(path, '/');
    if (!strncmp(slash ? slash + 1 : path, standard, strlen(standard)))
      note("%s: %s is TensorRT's, and is not loaded; its NMS operators are built in", flag->name, path);
    else
      vec_push(settings->arena, &settings->plugins, path);
  }
}

static void set_percentiles(Settings *settings, const Flag *flag, const char *value) {
  set_numbers(settings, flag, value);
  Numbers given = settings->trtexec.percentiles;
  for (int i = 0; i < given.count; i++)
    if (given.items[i] < 0 || given.items[i] > 100) refuse_usage("%s takes numbers from 0 to 100", flag->name);
}

// The row's value lists them, as in "prefer|obey".
static void check_choice(const Flag *flag, const char *value) {
  for (const char *choice = flag->value; *choice; choice += strspn(choice, "|")) {
    size_t length = strcspn(choice, "|");
    if (strlen(value) == length && !strncmp(choice, value, length)) return;
    choice += length;
  }
  refuse_usage("%s takes %s, not \"%s\"", flag->name, flag->value, value);
}

static void set_compatibility(Settings *settings, const Flag *flag, const char *value) {
  check_choice(flag, value);
  add_option(settings, flag, "portable", strcmp(value, "ampere+") ? "false" : "true");
}

static void set_constraints(Settings *settings, const Flag *flag, const char *value) {
  check_choice(flag, value);
  settings->trtexec.unconstrained = !strcmp(value, "none");
}

static void ignore(Settings *settings, const Flag *flag, const char *value) {
  (void)settings;
  if (flag->value && strchr(flag->value, '|')) check_choice(flag, value);
  note("%s has no effect: %s", flag->name, flag->help);
}

// Mebibytes, unless a unit follows.
static bool is_memory_size(const char *text) {
  char *end;
  if (!(strtod(text, &end) >= 0) || end == text) return false;
  return !*end || !strcmp(end, "B") || (strchr("KMG", *end) && (!end[1] || !strcmp(end + 1, "iB")));
}

static void ignore_pools(Settings *settings, const Flag *flag, const char *value) {
  Texts pools = split_list(settings->arena, value);
  for (int i = 0; i < pools.count; i++) {
    const char *colon = strchr(pools.items[i], ':');
    if (!colon != !strchr(flag->value, ':') || !is_memory_size(colon ? colon + 1 : pools.items[i]))
      refuse_usage("%s takes %s, with N in MiB or followed by B, K, M or G, not \"%s\"", flag->name, flag->value,
                   value);
  }
  ignore(settings, flag, value);
}

static void decline(Settings *settings, const Flag *flag, const char *value) {
  (void)settings, (void)value;
  refuse("%s is not supported: %s", flag->name, flag->help);
}

static void ignore_sparsity(Settings *settings, const Flag *flag, const char *value) {
  if (!strcmp(value, "force")) refuse("%s=force is not supported: it would change the weights", flag->name);
  ignore(settings, flag, value);
}

static void ignore_no_dla(Settings *settings, const Flag *flag, const char *value) {
  (strcmp(value, "-1") ? decline : ignore)(settings, flag, value);
}

static void disable_cache(Settings *settings, const Flag *flag, const char *value) {
  (void)value;
  add_option(settings, flag, "cache", "off");
}

static void keep_model(Settings *settings, const Flag *flag, const char *value) {
  (void)value;
  add_option(settings, flag, "portable", "true");
}

#define PRECISION(rank) allow_precision, rank, "--precision"
#define DECLINED decline, 0, NULL
#define PLUGINS add_plugins, 0, "--plugin"
#define IGNORED ignore, 0, NULL

// Where a row's text starts with a hyphen, it is Ferrule's own spelling, suggested to those who mix the two.
static const Flag rows[] = {
    {.help = "Files"},
    {"--onnx", "FILE", for_trtexec, "the model to build", FIELD(set_text, model)},
    {"--saveEngine", "FILE", for_trtexec, "where to save the engine", set_text, offsetof(Settings, output), "--output"},
    {"--loadEngine", "FILE", for_trtexec, "an engine to run", FIELD(set_text, trtexec.load_engine)},
    {"--timingCacheFile", "FILE", for_trtexec, "keep the tuner's timings here", OPTION("timing_cache")},
    {"--plugins", "FILE,...", for_trtexec, "load Ferrule's plugin libraries; TensorRT's own NMS is built in", PLUGINS},
    {"--staticPlugins", "FILE,...", for_trtexec, "the same", PLUGINS},
    {"--dynamicPlugins", "FILE,...", for_trtexec, "the same", PLUGINS},

    {.help = "Shapes"},
    {"--minShapes", "NAME:DIMS,...", for_trtexec, "the smallest shapes that the engine takes", SHAPES(shape_min)},
    {"--optShapes", "NAME:DIMS,...", for_trtexec, "the shapes to tune for", SHAPES(shape_opt)},
    {"--maxShapes", "NAME:DIMS,...", for_trtexec, "the largest shapes that the engine takes", SHAPES(shape_max)},
    {"--shapes", "NAME:DIMS,...", for_trtexec, "the shapes to run", SHAPES(shape_in_use)},
    {"--profile", "N", for_trtexec, "the ranges that follow belong to profile N", FIELD(set_index, shape_profile)},
    {"--useProfile", "N", for_trtexec, "run this profile", FIELD(set_index, profile_in_use)},

    {.help = "Types"},
    {"--noTF32", NULL, for_trtexec, "exact FP32", PRECISION(1)},
    {"--bf16", NULL, for_trtexec, "allow BF16", PRECISION(2)},
    {"--fp16", NULL, for_trtexec, "allow FP16", PRECISION(3)},
    {"--fp8", NULL, for_trtexec, "allow FP8", PRECISION(4)},
    {"--int8", NULL, for_trtexec, "allow INT8", PRECISION(5)},
    {"--best", NULL, for_trtexec, "allow the fastest precision there is", PRECISION(6)},
    {"--calib", "FILE", for_trtexec, "the calibration cache: read if it exists, else written from --samples",
     OPTION("calibration_cache")},
    {"--layerPrecisions", "NAME:TYPE,...", for_trtexec, "the precision of some nodes", pin_layers, 0, "--pin"},
    {"--layerOutputTypes", "NAME:TYPE,...", for_trtexec, "the same", pin_layers, 0, "--pin"},
    {"--precisionConstraints", "none|prefer|obey", for_trtexec, "none sets --layerPrecisions aside", set_constraints, 0,
     NULL},
    {"--stronglyTyped", NULL, for_trtexec, "keep to the model's types", FIELD(set_switch, trtexec.strongly_typed)},
    {"--inputIOFormats", "TYPE:chw,...", for_trtexec, "the inputs' types, such as fp16:chw",
     FIELD(add_list, trtexec.formats[FERRULE_INPUT])},
    {"--outputIOFormats", "TYPE:chw,...", for_trtexec, "the outputs' types",
     FIELD(add_list, trtexec.formats[FERRULE_OUTPUT])},

    {.help = "Building"},
    {"--builderOptimizationLevel", "0..5", for_trtexec, "how many candidates the tuner times", OPTION("level")},
    {"--noBuilderCache", NULL, for_trtexec, "keep and use no kernels or timings", disable_cache, 0, "--cache"},
    {"--refit", NULL, for_trtexec, "keep the model in the engine, for ferrule refit", keep_model, 0, NULL},
    {"--hardwareCompatibilityLevel", "none|sameComputeCapability|ampere+", for_trtexec,
     "ampere+ makes a portable engine", set_compatibility, 0, "--portable"},
    {"--skipInference", NULL, for_trtexec, "stop once the engine is built", FIELD(set_switch, trtexec.skip_inference)},
    {"--buildOnly", NULL, for_trtexec, "the same", FIELD(set_switch, trtexec.skip_inference)},

    {.help = "Timing"},
    {"--device", "N|cpu", for_trtexec, "where to run", set_device, 0, NULL},
    {"--warmUp", "MS", for_trtexec, "untimed running first (200)", FIELD(set_number, warm_up_ms)},
    {"--duration", "SECONDS", for_trtexec, "time at least this long (3)", FIELD(set_number, duration_s)},
    {"--iterations", "N", for_trtexec, "and at least this many runs (10)", FIELD(set_index, iterations)},
    {"--avgRuns", "N", for_trtexec, "also print the mean of each N runs", FIELD(set_count, trtexec.averaged_runs)},
    {"--percentile", "P,...", for_trtexec, "percentiles to print (90,95,99)",
     FIELD(set_percentiles, trtexec.percentiles)},
    {"--infStreams", "N", for_trtexec, "run this many contexts at once (1)", FIELD(set_count, trtexec.streams)},
    {"--streams", "N", for_trtexec, "the same", FIELD(set_count, trtexec.streams)},
    {"--useCudaGraph", NULL, for_trtexec, "replay a CUDA graph (the default)", FIELD(clear_switch, no_graph)},
    {"--noCudaGraph", NULL, for_trtexec, "launch kernels directly", FIELD(set_switch, no_graph)},
    {"--noDataTransfers", NULL, for_trtexec, "leave data on the device (the default)", FIELD(clear_switch, transfers)},
    {"--includeDataTransfers", NULL, for_trtexec, "copy inputs and outputs in every run", FIELD(set_switch, transfers)},

    {.help = "Data"},
    {"--loadInputs", "NAME:FILE,...", for_trtexec, "inputs as raw bytes", FIELD(add_list, trtexec.raw_inputs)},
    {"--loadRefOutputs", "NAME:FILE,...", for_trtexec, "expected outputs as raw bytes",
     FIELD(add_list, trtexec.raw_references)},
    {"--atol", "X", for_trtexec, "absolute tolerance for them (1e-5)", FIELD(set_number, atol)},
    {"--rtol", "X", for_trtexec, "relative tolerance for them (1e-5)", FIELD(set_number, rtol)},
    {"--dumpOutput", NULL, for_trtexec, "print the outputs", FIELD(set_switch, trtexec.dump_output)},
    {"--exportOutput", "FILE", for_trtexec, "write them as JSON", FIELD(set_text, trtexec.export_output)},

    {.help = "Reports"},
    {"--dumpProfile", NULL, for_trtexec, "print each kernel's time", FIELD(set_switch, per_kernel)},
    {"--dumpLayerInfo", NULL, for_trtexec, "print each kernel", FIELD(set_switch, trtexec.dump_layers)},
    {"--exportTimes", "FILE", for_trtexec, "write each run's times as JSON", FIELD(set_text, trtexec.export_times)},
    {"--exportProfile", "FILE", for_trtexec, "write each kernel's time as JSON",
     FIELD(set_text, trtexec.export_profile)},
    {"--exportLayerInfo", "FILE", for_trtexec, "write the kernels as JSON", FIELD(set_text, trtexec.export_layers)},

    {.help = "Accepted, with no effect"},
    {"--memPoolSize", "POOL:N", for_trtexec, "there is no workspace pool", ignore_pools, 0, NULL},
    {"--workspace", "N", for_trtexec, "there is no workspace pool", ignore_pools, 0, NULL},
    {"--tacticSources", "LIST", for_trtexec, "all kernels are Ferrule's own", IGNORED},
    {"--versionCompatible", NULL, for_trtexec, "later releases always load an engine", IGNORED},
    {"--profilingVerbosity", "none|layer_names_only|detailed", for_trtexec, "an engine always describes its kernels",
     IGNORED},
    {"--separateProfileRun", NULL, for_trtexec, "kernels are always timed in a run of their own", IGNORED},
    {"--useSpinWait", NULL, for_trtexec, "runs are timed by the device", IGNORED},
    {"--explicitBatch", NULL, for_trtexec, "the batch is always explicit", IGNORED},
    {"--avgTiming", "N", for_trtexec, "the tuner decides how often to time a kernel", IGNORED},
    {"--minTiming", "N", for_trtexec, "the tuner decides how often to time a kernel", IGNORED},
    {"--maxAuxStreams", "N", for_trtexec, "an inference uses one stream", IGNORED},
    {"--sparsity", "disable|enable", for_trtexec, "all kernels are dense", ignore_sparsity, 0, NULL},
    {"--preview", "LIST", for_trtexec, "these are features of TensorRT", IGNORED},
    {"--directIO", NULL, for_trtexec, "inputs and outputs have one layout", IGNORED},
    {"--threads", NULL, for_trtexec, "each stream always has its own thread", IGNORED},
    {"--exposeDMA", NULL, for_trtexec, "transfers never overlap with computing", IGNORED},
    {"--allowGPUFallback", NULL, for_trtexec, "everything runs on the GPU", IGNORED},

    {.help = "Refused"},
    {"--useDLACore", "N", for_trtexec, "there is no DLA back end", ignore_no_dla, 0, NULL},
    {"--safe", NULL, for_trtexec, "there is no safety runtime", DECLINED},
    {"--stripWeights", NULL, for_trtexec, "an engine always holds its weights", DECLINED},
    {"--allowWeightStreaming", NULL, for_trtexec, "all weights must fit in the GPU's memory", DECLINED},
    {"--setPluginsToSerialize", "FILE", for_trtexec, "an engine never holds a plugin library; use --plugins", DECLINED},
    {"--batch", "N", for_trtexec, "give the batch in --shapes", DECLINED},
    {"--maxBatch", "N", for_trtexec, "give the batch in --maxShapes", DECLINED},
};

const FlagTable trtexec_flags = {rows, COUNT_OF(rows)};
