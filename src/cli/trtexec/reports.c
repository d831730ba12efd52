#include "cli/trtexec/reports.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands/timing.h"
#include "cli/files/ledger.h"
#include "cli/flag.h"
#include "cli/terminal.h"
#include "cli/trtexec/formats.h"

typedef struct Interval {
  const char *title, *start, *end, *exported_start, *exported_end, *exported_length;
} Interval;

static const Interval intervals[] = {
    {"Latency", "h2d_start_ms", "d2h_end_ms", NULL, NULL, "latencyMs"},
    {"Enqueue Time", "enqueue_start_ms", "enqueue_end_ms", "startEnqMs", "endEnqMs", NULL},
    {"H2D Latency", "h2d_start_ms", "compute_start_ms", "startH2dMs", "endH2dMs", "h2dMs"},
    {"GPU Compute Time", "compute_start_ms", "compute_end_ms", "startComputeMs", "endComputeMs", "computeMs"},
    {"D2H Latency", "compute_end_ms", "d2h_end_ms", "startD2hMs", "endD2hMs", "d2hMs"},
};
static const Interval *const latency = &intervals[0], *const enqueue = &intervals[1], *const compute = &intervals[3];

static double length_in(const json_t *run, const Interval *interval) {
  return number_of(run, interval->end) - number_of(run, interval->start);
}

static void print_averages(const json_t *runs, int group) {
  double sums[3] = {0};
  for_each_json (run, runs) {
    sums[0] += length_in(run, compute);
    sums[1] += length_in(run, latency);
    sums[2] += length_in(run, enqueue);
    if ((run_index + 1) % (size_t)group) continue;
    print_line("Average on %d runs - GPU latency: %f ms - Host latency: %f ms (enqueue %f ms)", group, sums[0] / group,
               sums[1] / group, sums[2] / group);
    memset(sums, 0, sizeof sums);
  }
}

void trtexec_print_summary(const Settings *settings, const json_t *runs, double wall_ms) {
  Arena *arena = settings->arena;
  Numbers percents = settings->trtexec.percentiles;
  double usual[] = {90, 95, 99};
  if (!percents.count) percents = (Numbers){.items = usual, .count = COUNT_OF(usual)};
  if (settings->trtexec.averaged_runs) print_averages(runs, settings->trtexec.averaged_runs);
  print_line("=== Performance summary ===");
  print_line("Throughput: %f qps", 1000 * (double)json_array_size(runs) / wall_ms);
  for (const Interval *interval = intervals; interval < intervals + COUNT_OF(intervals); interval++) {
    Numbers times = run_intervals(arena, runs, interval->start, interval->end);
    const char *tail = "";
    for (int i = 0; i < percents.count; i++)
      tail = arena_printf(arena, "%s, percentile(%g%%) = %f ms", tail, percents.items[i],
                          percentile(times, percents.items[i]));
    print_line("%s: min = %f ms, max = %f ms, mean = %f ms, median = %f ms%s", interval->title, times.items[0],
               times.items[times.count - 1], total(times) / times.count, median(times), tail);
  }
  print_line("Total Host Walltime: %f s", wall_ms / 1000);
  print_line("Total GPU Compute Time: %f s", total(run_intervals(arena, runs, compute->start, compute->end)) / 1000);
}

void trtexec_export_times(Arena *arena, const char *path, const json_t *runs) {
  json_t *entries = json_owned(arena, json_array());
  for_each_json (run, runs) {
    json_t *entry = json_push(entries, json_object());
    for (const Interval *interval = intervals; interval < intervals + COUNT_OF(intervals); interval++) {
      if (interval->exported_start) {
        json_put(entry, interval->exported_start, json_finite(number_of(run, interval->start)));
        json_put(entry, interval->exported_end, json_finite(number_of(run, interval->end)));
      }
      if (interval->exported_length) json_put(entry, interval->exported_length, json_finite(length_in(run, interval)));
    }
  }
  json_save(arena, path, entries);
}

static json_t *layer_name(Arena *arena, const json_t *kernel) {
  const char *nodes = json_joined(arena, json_object_get(kernel, "nodes"), " + ");
  return json_text(*nodes ? nodes : text_of(kernel, "name"));
}

void trtexec_export_profile(Arena *arena, const char *path, const json_t *timing) {
  const json_t *kernels = json_object_get(timing, "kernels");
  double all_ms = 0, count = fmax(number_of(timing, "profile_runs"), 1);
  for_each_json (kernel, kernels) all_ms += number_of(kernel, "total_ms");
  json_t *entries = json_owned(arena, json_array());
  json_put(json_push(entries, json_object()), "count", json_integer((json_int_t)count));
  for_each_json (kernel, kernels) {
    json_t *entry = json_push(entries, json_object());
    double time = number_of(kernel, "total_ms");
    json_put(entry, "name", layer_name(arena, kernel));
    json_put(entry, "timeMs", json_finite(time));
    json_put(entry, "averageMs", json_finite(time / count));
    json_put(entry, "medianMs", json_finite(number_of(kernel, "median_ms")));
    json_put(entry, "percentage", json_finite(all_ms > 0 ? 100 * time / all_ms : 0));
  }
  json_save(arena, path, entries);
}

// From "float16 [batch, 64, 56, 56] NHWC". An extent that varies becomes -1.
static void add_layer_tensor(Arena *arena, json_t *tensors, const char *name, const char *text) {
  int before = (int)strcspn(text, "[");
  const char *close = strrchr(text, ']');
  bool shaped = close && close > text + before;
  json_t *tensor = json_push(tensors, json_object());
  json_put(tensor, "Name", json_text(name));
  json_t *dims = json_put(tensor, "Dimensions", json_array());
  int depth = 0;
  for (const char *start = text + before + 1, *at = start; shaped && at <= close && start < close; at++) {
    depth += (*at == '(') - (*at == ')');
    if (at < close && (*at != ',' || depth)) continue;
    char *end;
    long long extent = strtoll(start, &end, 10);
    json_push(dims, json_integer(end == at ? extent : -1));
    start = at + 1;
  }
  const char *format = arena_printf(arena, "%s%s", unquoted(arena, text, (size_t)before), shaped ? close + 1 : "");
  json_put(tensor, "Format/Datatype", json_text(format));
}

static void add_layer(Arena *arena, json_t *layers, const json_t *kernel) {
  static const char *const sides[][2] = {{"inputs", "Inputs"}, {"outputs", "Outputs"}};
  json_t *layer = json_push(layers, json_object());
  json_put(layer, "Name", layer_name(arena, kernel));
  json_put(layer, "LayerType", json_text(text_of(kernel, *text_of(kernel, "tactic") ? "tactic" : "name")));
  for (int side = 0; side < 2; side++) {
    json_t *tensors = json_put(layer, sides[side][1], json_array());
    for_each_json (tensor, json_object_get(kernel, sides[side][0]))
      add_layer_tensor(arena, tensors,
                       arena_printf(arena, "%s.%s[%zu]", text_of(kernel, "name"), sides[side][0], tensor_index),
                       json_string_value(tensor));
  }
  const char *tactic = arena_printf(arena, "%s %s", text_of(kernel, "name"), text_of(kernel, "configuration"));
  json_put(layer, "TacticName", json_text(unquoted(arena, tactic, strlen(tactic))));
  json_put(layer, "StreamId", json_integer(0));
  const char *nodes = json_joined(arena, json_object_get(kernel, "nodes"), "]\x1e[ONNX Layer: ");
  json_put(layer, "Metadata", json_text(*nodes ? arena_printf(arena, "[ONNX Layer: %s]", nodes) : ""));
}

void trtexec_export_layers(Arena *arena, const char *path, const json_t *description) {
  json_t *report = json_owned(arena, json_object());
  json_t *layers = json_put(report, "Layers", json_array()), *bindings = json_put(report, "Bindings", json_array());
  for_each_json (kernel, json_object_get(description, "kernels"))
    if (!json_is_false(json_object_get(kernel, "reached"))) add_layer(arena, layers, kernel);
  for_each_json (input, json_object_get(description, "inputs")) json_push(bindings, json_text(text_of(input, "name")));
  for_each_json (output, json_object_get(description, "outputs"))
    json_push(bindings, json_text(text_of(output, "name")));
  json_save(arena, path, report);
}

static json_t *values_of(Arena *arena, const ferrule_tensor *tensor, bool as_text) {
  json_t *values = json_owned(arena, json_array());
  Arena *scratch = arena_child(arena);
  for (size_t i = 0, count = tensor_count(tensor); i < count; i++) {
    long double value = tensor_get(tensor, i);
    bool whole = !dtype_is_float(tensor->dtype) && value <= INT64_MAX;
    json_push(values, as_text ? json_text(tensor_element_text(scratch, tensor, i))
                      : whole ? json_integer((json_int_t)value)
                              : json_finite((double)value));
    arena_clear(scratch);
  }
  return values;
}

void trtexec_print_outputs(Arena *arena, Tensors outputs) {
  print_line("Output Tensors:");
  for (int i = 0; i < outputs.count; i++) {
    const ferrule_tensor *output = &outputs.items[i];
    print_line("%s: (%s)", output->name, shape_text(arena, output->rank, output->dims));
    print_line("%s", json_joined(arena, values_of(arena, output, true), " "));
  }
}

void trtexec_export_outputs(Arena *arena, const char *path, Tensors outputs) {
  json_t *entries = json_owned(arena, json_array());
  for (int i = 0; i < outputs.count; i++) {
    const ferrule_tensor *output = &outputs.items[i];
    json_t *entry = json_push(entries, json_object());
    json_put(entry, "name", json_text(output->name));
    json_put(entry, "dimensions", json_text(shape_text(arena, output->rank, output->dims)));
    json_put(entry, "values", json_incref(values_of(arena, output, false)));
  }
  json_save(arena, path, entries);
}

void trtexec_export_raw(const Settings *settings, const char *side, Tensors tensors) {
  Arena *arena = settings->arena;
  vec_each (tensor, &tensors) {
    const char *extents = json_joined(arena, json_owned(arena, json_shape(tensor->rank, tensor->dims)), ".");
    char *path = arena_printf(arena, "%s.%s.%s.%s.raw", tensor->name, side, extents, trtexec_type_name(tensor->dtype));
    for (char *at = path; *at; at++)
      if (!isalnum((unsigned char)*at) && !strchr("._-,", *at)) *at = '_';
    ledger_write(settings, "--dumpRawBindingsToFile", path);
    file_replace(path, &(Bytes){tensor->data, tensor_bytes(tensor)}, 1, false);
    print_line("Wrote %s", path);
  }
}

void trtexec_print_profiles(Arena *arena, const json_t *description) {
  for_each_json (profile, json_object_get(description, "profiles"))
    for_each_json (range, profile)
      print_line("Model input %s (profile %zu): min=%s, opt=%s, max=%s", text_of(range, "name"), profile_index,
                 json_shape_text(arena, json_object_get(range, "min")),
                 json_shape_text(arena, json_object_get(range, "opt")),
                 json_shape_text(arena, json_object_get(range, "max")));
}

void trtexec_print_weights(Arena *arena, const json_t *description) {
  const json_t *weights = json_object_get(description, "weights");
  if (!json_is_array(weights)) warn("--dumpRefit: the engine was not built with --refit");
  for_each_json (weight, weights)
    print_line("Refittable weight %s: %s %s", text_of(weight, "name"), text_of(weight, "dtype"),
               json_shape_text(arena, json_object_get(weight, "shape")));
}
