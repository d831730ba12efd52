// Ferrule's own flags. Once released, a spelling must keep working.
#include <string.h>

#include "cli/flag.h"

enum {
  with_data = for_all & ~for_test,
  with_inputs = for_run | for_bench,
  with_json = (for_all & ~for_trtexec) | for_selftest,
};

static void set_resize(Settings *settings, const Flag *flag, const char *value) {
  static const char *const modes[] = {"crop", "stretch", "letterbox", "none"};
  for (int mode = 0; mode < COUNT_OF(modes); mode++)
    if (!strcmp(value, modes[mode])) {
      settings->resize = (ResizeMode)mode;
      return;
    }
  refuse_usage("%s takes crop, stretch, letterbox or none, not \"%s\"", flag->name, value);
}

static void set_channels(Settings *settings, const Flag *flag, const char *value) {
  set_numbers(settings, flag, value);
  int count = ((const Numbers *)((char *)settings + flag->number))->count;
  if (count != 1 && count != 3) refuse_usage("%s takes one number, or three with commas", flag->name);
  for (int i = 0; i < settings->deviation.count; i++)
    if (settings->deviation.items[i] <= 0) refuse_usage("--std must be above 0");
}

static void set_samples(Settings *settings, const Flag *flag, const char *value) {
  if (settings->samples && strcmp(settings->samples, value) != 0)
    refuse_usage("%s takes one folder, but is given %s and %s", flag->name, settings->samples, value);
  set_text(settings, flag, value);
}

static const Flag rows[] = {
    {.help = "Files"},
    {"--output", "ENGINE", for_build | for_refit, "where to save the engine; also -o", FIELD(set_text, output)},
    {"--input", "[NAME=]FILE", with_data, "a .npy, .npz, .pb, JPEG or PNG file, or a folder of them; also -i",
     FIELD(add_text, inputs)},
    {"--output-dir", "DIR", for_run, "save the outputs as DIR/output_0.npy and so on; also -o",
     FIELD(set_text, output_folder)},
    {"--labels", "FILE", for_run | for_eval, "class names: one a line, or JSON", FIELD(set_text, labels)},
    {"--top", "N", for_run, "how many classes to show (5)", FIELD(set_count, top)},
    {"--model", "FILE", for_verify | for_eval | for_refit, "the engine's model, or one with new weights",
     FIELD(set_text, model)},
    {"--weights", "[NAME=]FILE", for_refit, "new weights: a .npz file, or a name and a .npy file",
     FIELD(add_text, weights)},
    {"--plugin", "LIBRARY", for_all, "load custom operators from a shared library", FIELD(add_text, plugins)},
    {"--html", "FILE", for_inspect | for_bench, "also write a web page of the kernels, their times and the memory plan",
     FIELD(set_text, html)},

    {.help = "Timing"},
    {"--iterations", "N", for_bench, "at least this many timed runs (200 on a GPU, 10 on the CPU)",
     FIELD(set_count, iterations)},
    {"--duration", "SECONDS", for_bench, "and at least this long", FIELD(set_number, duration_s)},
    {"--warm-up", "MS", for_bench, "untimed running first (50)", FIELD(set_number, warm_up_ms)},
    {"--transfers", NULL, for_bench, "copy inputs and outputs in every run", FIELD(set_switch, transfers)},
    {"--no-graph", NULL, for_bench, "launch kernels directly, not as a CUDA graph", FIELD(set_switch, no_graph)},
    {"--profile", NULL, for_bench, "also time each kernel alone", FIELD(set_switch, per_kernel)},

    {.help = "Comparing"},
    {"--rtol", "X", for_test, "relative tolerance (the case's data.json, else 1e-3)", FIELD(set_number, rtol)},
    {"--atol", "X", for_test, "absolute tolerance (the case's data.json, else 1e-4)", FIELD(set_number, atol)},
    {"--only", "PART,...", for_selftest, "run just these parts", FIELD(set_text, only)},
    {"--jobs", "N", for_test, "run this many cases at once (1); also -j", FIELD(set_count, jobs)},

    {.help = "Building"},
    {"--device", "cpu|cuda[:N]", for_all | for_selftest, "where to run (the GPU if there is one)", OPTION("device")},
    {"--arch", "sm_NN", for_all, "build for that architecture, without using a GPU", OPTION("arch")},
    {"--precision", "NAME", for_all, "fp32, tf32, fp16, bf16, int8, fp8 or best (tf32; fp32 for test)",
     OPTION("precision")},
    {"--pin", "PATTERN=PRECISION", for_all, "the precision of the nodes whose name matches", OPTION("pin")},
    {"--portable", NULL, for_all, "keep the model in the engine, to rebuild on other GPUs", OPTION("portable")},
    {"--tier", "NAME", for_all | for_selftest, "the fastest kernels to consider: hopper, portable or generic",
     OPTION("tier")},
    {"--level", "0..5", for_all, "how many candidates the tuner times (3)", OPTION("level")},
    {"--cache", "DIR|off", for_all, "compiled kernels, timings and reference results", OPTION("cache")},
    {"--timing-cache", "FILE", for_all, "keep the timings in this file instead", OPTION("timing_cache")},

    {.help = "Quantising"},
    {"--max-error", "X", for_all, "keep layers wide until the outputs' error is at most this (0.1)",
     OPTION("max_error")},
    {"--weight-bits", "4|8", for_all, "round the matmuls' weights to so many bits, and leave activations in floats",
     OPTION("weight_bits")},
    {"--weight-block", "N", for_all, "the weights that share a scale: 16, 32, 64 or 128 (32)", OPTION("weight_block")},
    {"--calibration", "METHOD", for_all, "least-error, min-max, percentile or entropy (least-error)",
     OPTION("calibration")},
    {"--calibration-cache", "FILE", for_all, "TensorRT's cache of scales: read if it exists, else written",
     OPTION("calibration_cache")},
    {"--dynamic-range", "NAME=MAX", for_all, "a tensor's largest magnitude, in place of calibrating it",
     OPTION("dynamic_range")},
    {"--export-quantised", "FILE", for_all, "also write the calibrated model as ONNX with Q/DQ nodes",
     OPTION("export_quantised")},
    {"--timing-only", NULL, for_all, "allow made-up scales; the outputs then mean nothing", OPTION("timing_only")},

    {.help = "Shapes"},
    {"--shape", "[NAME=]DIMS", with_data, "the shape to run, such as data=8x3x224x224", SHAPES(shape_in_use)},
    {"--min-shape", "[NAME=]DIMS", for_all, "the smallest shape that the engine takes", SHAPES(shape_min)},
    {"--opt-shape", "[NAME=]DIMS", for_all, "the shape to tune for", SHAPES(shape_opt)},
    {"--max-shape", "[NAME=]DIMS", for_all, "the largest shape that the engine takes", SHAPES(shape_max)},
    {"--shape-profile", "N", for_all, "the ranges that follow belong to profile N (0)",
     FIELD(set_index, shape_profile)},
    {"--use-profile", "N", with_inputs, "run this profile (the first that fits)", FIELD(set_index, profile_in_use)},

    {.help = "Checking"},
    {"--guard", "off|quick|full", for_all, "how much of the engine is compared with the model", OPTION("guard")},
    {"--strict", NULL, for_all, "fail, not repair, when they disagree", OPTION("strict")},
    {"--samples", "DIR", with_data, "real inputs: pictures, .npy or .npz", FIELD(set_samples, samples)},
    {"--state", "auto|INPUT=OUTPUT", for_all, "keep caches, or that pair, in place between runs", OPTION("state")},
    {"--input-type", "NAME=TYPE", for_all, "the type in which an input is given", OPTION("input_type")},
    {"--output-type", "NAME=TYPE", for_all, "the type in which an output is returned", OPTION("output_type")},
    {"--input-range", "NAME=LOW:HIGH", for_all, "the range of an input's seeded values", OPTION("input_range")},
    {"--input-values", "NAME=A,B,...", for_all, "an input's seeded values, such as a shape tensor's",
     OPTION("input_values")},
    {"--disable-passes", "A,B", for_all, "passes to skip", OPTION("disable_passes")},
    {"--run-checks", "true|false", for_all, "whether runs look for overflows, bad indices and the like (true)",
     OPTION("run_checks")},
    {"--check-nans", NULL, for_all, "make runs fail at the first kernel that gives a NaN; slow", OPTION("check_nans")},
    {"--disable-tactics", "A,B", for_all, "tactics not to use", OPTION("disable_tactics")},
    {"--dump", "DIR", for_all, "write the graph after each pass", OPTION("dump")},

    {.help = "Pictures"},
    {"--resize", "MODE", with_data, "crop, stretch, letterbox or none (crop)", set_resize, 0, NULL},
    {"--mean", "R,G,B", with_data, "subtracted from each pixel (ImageNet's)", FIELD(set_channels, mean)},
    {"--std", "R,G,B", with_data, "then divides it (ImageNet's)", FIELD(set_channels, deviation)},
    {"--bgr", NULL, with_data, "feed blue first; --mean and --std are then B,G,R", FIELD(set_switch, bgr)},

    {.help = "Reporting"},
    {"--json", NULL, with_json, "print the result as JSON", FIELD(set_switch, json)},
    {"--verbose", NULL, for_all | for_selftest, "log each kernel; also -v", FIELD(set_switch, verbose)},
    {"--quiet", NULL, for_all | for_selftest, "log only warnings and errors; also -q", FIELD(set_switch, quiet)},
    {"--help", NULL, for_all | for_selftest, "show this; also -h", FIELD(set_switch, help)},
};

const FlagTable own_flags = {rows, COUNT_OF(rows)};
