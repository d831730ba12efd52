// trtexec's flags, from TensorRT 8.6, 10 and 11.
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli/flag.h"
#include "cli/terminal.h"
#include "cli/trtexec/accuracy.h"
#include "cli/trtexec/pins.h"

// Each flag only allows a precision, so the one that allows most wins. A row's number is its place here.
static const char *const precisions[] = {NULL, "fp32", "bf16", "fp16", "fp8", "int8", "best"};

static void allow_precision(Settings *settings, const Flag *flag, const char *value) {
  if (value) refuse_usage("%s takes no value", flag->name);
  if ((int)flag->number < settings->trtexec.precision_rank) return;
  settings->trtexec.precision_rank = (int)flag->number;
  if (flag->number > 1) settings->trtexec.lowering_flag = flag->name;
  add_option(settings, flag, "precision", precisions[flag->number]);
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

static void set_algorithm(Settings *settings, const Flag *flag, const char *value) {
  check_choice(flag, value);
  settings->trtexec.accuracy_algorithm = value;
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
  return !*end || !strcasecmp(end, "B") || (strchr("KMGkmg", *end) && (!end[1] || !strcasecmp(end + 1, "iB")));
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

static void ignore_gpu_layers(Settings *settings, const Flag *flag, const char *value) {
  (strstr(value, ":DLA") ? decline : ignore)(settings, flag, value);
}

static void ignore_own_platform(Settings *settings, const Flag *flag, const char *value) {
  (strcmp(value, "SameAsBuild") ? decline : ignore)(settings, flag, value);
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
#define VERBOSITIES "none|layer_names_only|detailed|default|verbose"
#define IGNORED ignore, 0, NULL

// Where a row's text starts with a hyphen, it is Ferrule's own spelling, suggested to those who mix the two.
static const Flag rows[] = {
    {.help = "Files"},
    {"--onnx", "FILE", for_trtexec, "the model to build", FIELD(set_text, model)},
    {"--saveEngine", "FILE", for_trtexec, "where to save the engine", set_text, offsetof(Settings, output), "--output"},
    {"--loadEngine", "FILE", for_trtexec, "an engine to run", FIELD(set_text, trtexec.load_engine)},
    {"--timingCacheFile", "FILE", for_trtexec, "keep the tuner's timings here", OPTION("timing_cache")},
    {"--plugins", "FILE,...", for_trtexec, "load plugin libraries that were compiled against Ferrule's headers",
     PLUGINS},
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
    {"--layerPrecisions", "NAME:TYPE,...", for_trtexec, "the precision of some nodes", trtexec_pin_layers, 0, "--pin"},
    {"--layerOutputTypes", "NAME:TYPE,...", for_trtexec, "the same", trtexec_pin_layers, 0, "--pin"},
    {"--precisionConstraints", "none|prefer|obey", for_trtexec, "none sets --layerPrecisions aside", set_constraints, 0,
     NULL},
    {"--stronglyTyped", NULL, for_trtexec, "keep to the model's types", FIELD(set_switch, trtexec.strongly_typed)},
    {"--inputIOFormats", "[TYPE:]LAYOUT,...", for_trtexec, "the inputs' types and layouts, such as fp16:chw or hwc",
     FIELD(add_list, trtexec.formats[FERRULE_INPUT])},
    {"--outputIOFormats", "[TYPE:]LAYOUT,...", for_trtexec, "the same for the outputs",
     FIELD(add_list, trtexec.formats[FERRULE_OUTPUT])},

    {.help = "Building"},
    {"--builderOptimizationLevel", "0..5", for_trtexec, "how many candidates the tuner times", OPTION("level")},
    {"--noBuilderCache", NULL, for_trtexec, "keep and use no kernels or timings", disable_cache, 0, "--cache"},
    {"--noCompilationCache", NULL, for_trtexec, "the same", disable_cache, 0, "--cache"},
    {"--refit", NULL, for_trtexec, "keep the model in the engine, for ferrule refit", keep_model, 0, NULL},
    {"--refitFromOnnx", "FILE", for_trtexec, "give the engine this model's weights",
     FIELD(set_text, trtexec.refit_model)},
    {"--hardwareCompatibilityLevel", "none|sameComputeCapability|ampere+", for_trtexec,
     "ampere+ makes a portable engine", set_compatibility, 0, "--portable"},
    {"--skipInference", NULL, for_trtexec, "stop once the engine is built", FIELD(set_switch, trtexec.skip_inference)},
    {"--buildOnly", NULL, for_trtexec, "the same", FIELD(set_switch, trtexec.skip_inference)},
    {"--timeDeserialize", NULL, for_trtexec, "stop once it is loaded", FIELD(set_switch, trtexec.skip_inference)},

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
    {"--accuracyThreshold", "X", for_trtexec, "pass if the loss against them is below this",
     FIELD(set_number, trtexec.accuracy_threshold)},
    {"--accuracyAlgorithm", ACCURACY_ALGORITHMS, for_trtexec, "how that loss is measured (l0)", set_algorithm, 0, NULL},
    {"--dumpRawBindingsToFile", NULL, for_trtexec, "write the inputs and outputs as raw bytes",
     FIELD(set_switch, trtexec.dump_raw)},
    {"--dumpOutput", NULL, for_trtexec, "print the outputs", FIELD(set_switch, trtexec.dump_output)},
    {"--exportOutput", "FILE", for_trtexec, "write them as JSON", FIELD(set_text, trtexec.export_output)},

    {.help = "Reports"},
    {"--dumpProfile", NULL, for_trtexec, "print each kernel's time", FIELD(set_switch, per_kernel)},
    {"--dumpLayerInfo", NULL, for_trtexec, "print each kernel", FIELD(set_switch, trtexec.dump_layers)},
    {"--dumpOptimizationProfile", NULL, for_trtexec, "print the shape ranges",
     FIELD(set_switch, trtexec.dump_profiles)},
    {"--dumpRefit", NULL, for_trtexec, "print the weights that a refit can name",
     FIELD(set_switch, trtexec.dump_weights)},
    {"--getPlanVersionOnly", NULL, for_trtexec, "print the release that built the engine, and stop",
     FIELD(set_switch, trtexec.dump_version)},
    {"--exportTimes", "FILE", for_trtexec, "write each run's times as JSON", FIELD(set_text, trtexec.export_times)},
    {"--exportProfile", "FILE", for_trtexec, "write each kernel's time as JSON",
     FIELD(set_text, trtexec.export_profile)},
    {"--exportLayerInfo", "FILE", for_trtexec, "write the kernels as JSON", FIELD(set_text, trtexec.export_layers)},

    {.help = "Accepted, with no effect"},
    {"--memPoolSize", "POOL:N", for_trtexec, "there is no workspace pool", ignore_pools, 0, NULL},
    {"--workspace", "N", for_trtexec, "there is no workspace pool", ignore_pools, 0, NULL},
    {"--tacticSources", "LIST", for_trtexec, "all kernels are Ferrule's own", IGNORED},
    {"--versionCompatible", NULL, for_trtexec, "later releases always load an engine", IGNORED},
    {"--profilingVerbosity", VERBOSITIES, for_trtexec, "an engine always describes its kernels", IGNORED},
    {"--separateProfileRun", NULL, for_trtexec, "kernels are always timed in a run of their own", IGNORED},
    {"--useSpinWait", NULL, for_trtexec, "runs are timed by the device", IGNORED},
    {"--explicitBatch", NULL, for_trtexec, "the batch is always explicit", IGNORED},
    {"--avgTiming", "N", for_trtexec, "the tuner decides how often to time a kernel", IGNORED},
    {"--minTiming", "N", for_trtexec, "the tuner decides how often to time a kernel", IGNORED},
    {"--maxAuxStreams", "N", for_trtexec, "an inference uses one stream", IGNORED},
    {"--sparsity", "disable|enable", for_trtexec, "all kernels are dense", ignore_sparsity, 0, NULL},
    {"--preview", "LIST", for_trtexec, "these are features of TensorRT", IGNORED},
    {"--directIO", NULL, for_trtexec, "inputs and outputs are converted wherever that is needed", IGNORED},
    {"--threads", NULL, for_trtexec, "each stream always has its own thread", IGNORED},
    {"--exposeDMA", NULL, for_trtexec, "transfers never overlap with computing", IGNORED},
    {"--allowGPUFallback", NULL, for_trtexec, "everything runs on the GPU", IGNORED},
    {"--vc", NULL, for_trtexec, "later releases always load an engine", IGNORED},
    {"--excludeLeanRuntime", NULL, for_trtexec, "there is one runtime, and no engine holds it", IGNORED},
    {"--leanDLLPath", "FILE", for_trtexec, "there is one runtime, and no engine holds it", IGNORED},
    {"--useRuntime", "full|lean|dispatch", for_trtexec, "there is one runtime, and no engine holds it", IGNORED},
    {"--tempdir", "DIR", for_trtexec, "loading an engine makes no temporary files", IGNORED},
    {"--tempfileControls", "LIST", for_trtexec, "loading an engine makes no temporary files", IGNORED},
    {"--ignoreParsedPluginLibs", NULL, for_trtexec, "an engine never holds a plugin library", IGNORED},
    {"--pluginInstanceNorm", NULL, for_trtexec, "instance normalisation is always built in", IGNORED},
    {"--pi", NULL, for_trtexec, "instance normalisation is always built in", IGNORED},
    {"--asyncFileReader", NULL, for_trtexec, "an engine's file is mapped", IGNORED},
    {"--nvtxMode", VERBOSITIES, for_trtexec, "an engine always describes its kernels", IGNORED},
    {"--int4", NULL, for_trtexec, "a model's Q/DQ nodes always count", IGNORED},
    {"--explicitPrecision", NULL, for_trtexec, "a model's Q/DQ nodes always count", IGNORED},
    {"--minShapesCalib", "NAME:DIMS,...", for_trtexec, "calibration takes the shapes of its samples", IGNORED},
    {"--optShapesCalib", "NAME:DIMS,...", for_trtexec, "calibration takes the shapes of its samples", IGNORED},
    {"--maxShapesCalib", "NAME:DIMS,...", for_trtexec, "calibration takes the shapes of its samples", IGNORED},
    {"--calibProfile", "N", for_trtexec, "calibration takes the shapes of its samples", IGNORED},
    {"--heuristic", NULL, for_trtexec, "--builderOptimizationLevel limits the tuner", IGNORED},
    {"--maxTactics", "N", for_trtexec, "--builderOptimizationLevel limits the tuner", IGNORED},
    {"--tilingOptimizationLevel", "N", for_trtexec, "the tuner chooses the tiles", IGNORED},
    {"--l2LimitForTiling", "N", for_trtexec, "the tuner chooses the tiles", IGNORED},
    {"--decomposableAttentions", "LIST", for_trtexec, "any attention may be split up", IGNORED},
    {"--allocationStrategy", "static|profile|runtime", for_trtexec, "a context takes the memory that its shapes need",
     IGNORED},
    {"--weightStreamingBudget", "N", for_trtexec, "all weights stay in the GPU's memory", IGNORED},
    {"--useManagedMemory", NULL, for_trtexec, "inputs and outputs are in device memory", IGNORED},
    {"--persistentCacheRatio", "X", for_trtexec, "no part of L2 is set aside", IGNORED},
    {"--monitorMemory", NULL, for_trtexec, "--verbose says how much memory the engine needs", IGNORED},
    {"--noSpinWait", NULL, for_trtexec, "runs are timed by the device", IGNORED},
    {"--idleTime", "MS", for_trtexec, "runs are timed back to back", IGNORED},
    {"--sleepTime", "MS", for_trtexec, "runs are timed back to back", IGNORED},
    {"--timeRefit", NULL, for_trtexec, "ferrule refit says how long it takes", IGNORED},
    {"--adjustForDLA", NULL, for_trtexec, "everything runs on the GPU", IGNORED},
    {"--reportCapabilityDLA", NULL, for_trtexec, "everything runs on the GPU", IGNORED},
    {"--uint8AsymmetricQuantizationDLA", NULL, for_trtexec, "everything runs on the GPU", IGNORED},

    {.help = "Refused"},
    {"--useDLACore", "N", for_trtexec, "there is no DLA back end", ignore_no_dla, 0, NULL},
    {"--safe", NULL, for_trtexec, "there is no safety runtime", DECLINED},
    {"--stripWeights", NULL, for_trtexec, "an engine always holds its weights", DECLINED},
    {"--allowWeightStreaming", NULL, for_trtexec, "all weights must fit in the GPU's memory", DECLINED},
    {"--setPluginsToSerialize", "FILE", for_trtexec, "an engine never holds a plugin library; use --plugins", DECLINED},
    {"--batch", "N", for_trtexec, "give the batch in --shapes", DECLINED},
    {"--maxBatch", "N", for_trtexec, "give the batch in --maxShapes", DECLINED},
    {"--layerDeviceTypes", "NAME:DEVICE,...", for_trtexec, "there is no DLA back end", ignore_gpu_layers, 0, NULL},
    {"--runtimePlatform", "NAME", for_trtexec, "engines run on Linux alone", ignore_own_platform, 0, NULL},
    {"--buildDLAStandalone", NULL, for_trtexec, "there is no DLA back end", DECLINED},
    {"--consistency", NULL, for_trtexec, "there is no safety runtime", DECLINED},
    {"--restricted", NULL, for_trtexec, "there is no safety runtime", DECLINED},
    {"--safetyPlugins", "FILE", for_trtexec, "there is no safety runtime", DECLINED},
    {"--serialized", "FILE", for_trtexec, "there is no safety runtime", DECLINED},
    {"--dumpKernelText", NULL, for_trtexec, "there is no safety runtime", DECLINED},
    {"--remoteAutoTuningConfig", "URL", for_trtexec, "there is no safety runtime", DECLINED},
    {"--cpuOnly", NULL, for_trtexec, "--arch builds without a GPU", DECLINED},
    {"--stripAllWeights", NULL, for_trtexec, "an engine always holds its weights", DECLINED},
    {"--weightless", NULL, for_trtexec, "an engine always holds its weights", DECLINED},
    {"--deploy", "FILE", for_trtexec, "convert Caffe and UFF models to ONNX", DECLINED},
    {"--model", "FILE", for_trtexec, "convert Caffe and UFF models to ONNX", DECLINED},
    {"--output", "NAME", for_trtexec, "convert Caffe and UFF models to ONNX", DECLINED},
    {"--uff", "FILE", for_trtexec, "convert Caffe and UFF models to ONNX", DECLINED},
    {"--uffInput", "NAME,DIMS", for_trtexec, "convert Caffe and UFF models to ONNX", DECLINED},
    {"--uffNHWC", NULL, for_trtexec, "convert Caffe and UFF models to ONNX", DECLINED},
    {"--markDebug", "LIST", for_trtexec, "ferrule-tools compare shows inner tensors", DECLINED},
    {"--markUnfusedTensorsAsDebugTensors", NULL, for_trtexec, "ferrule-tools compare shows inner tensors", DECLINED},
    {"--saveDebugTensors", "LIST", for_trtexec, "ferrule-tools compare shows inner tensors", DECLINED},
    {"--saveAllDebugTensors", "LIST", for_trtexec, "ferrule-tools compare shows inner tensors", DECLINED},
    {"--errorOnTimingCacheMiss", NULL, for_trtexec, "the tuner times whatever the cache lacks", DECLINED},
    {"--distributiveIndependence", NULL, for_trtexec, "a row's rounding may depend on its place", DECLINED},
    {"--enablePluginOverride", NULL, for_trtexec, "a plugin cannot replace a standard operator", DECLINED},
    {"--refPair", "N", for_trtexec, "run once for each pair of files, or use ferrule test", DECLINED},
    {"--tuneBuildRoutes", "ROUTES", for_trtexec, "build routes are settings of TensorRT's compiler", DECLINED},
    {"--tuneBuildRouteFile", "FILE", for_trtexec, "build routes are settings of TensorRT's compiler", DECLINED},
    {"--setBuildRoute", "ROUTE", for_trtexec, "build routes are settings of TensorRT's compiler", DECLINED},
    {"--helpBuildRoute", NULL, for_trtexec, "build routes are settings of TensorRT's compiler", DECLINED},
    {"--tuningSearch", "NAME", for_trtexec, "build routes are settings of TensorRT's compiler", DECLINED},
    {"--tuningTimeOut", "SECONDS", for_trtexec, "build routes are settings of TensorRT's compiler", DECLINED},
    {"--tuningCacheFile", "FILE", for_trtexec, "build routes are settings of TensorRT's compiler", DECLINED},
    {"--tuningResultFile", "FILE", for_trtexec, "build routes are settings of TensorRT's compiler", DECLINED},
    {"--saveAllEngines", NULL, for_trtexec, "build routes are settings of TensorRT's compiler", DECLINED},
    {"--dryRun", NULL, for_trtexec, "build routes are settings of TensorRT's compiler", DECLINED},
    {"--continue", NULL, for_trtexec, "build routes are settings of TensorRT's compiler", DECLINED},
};

const FlagTable trtexec_flags = {rows, COUNT_OF(rows)};
