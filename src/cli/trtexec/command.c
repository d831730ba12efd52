// What trtexec does: build or load, save, time, and report.
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "cli/commands/commands.h"
#include "cli/commands/description.h"
#include "cli/commands/timing.h"
#include "cli/files/feed.h"
#include "cli/files/ledger.h"
#include "cli/flag.h"
#include "cli/terminal.h"
#include "cli/trtexec/accuracy.h"
#include "cli/trtexec/formats.h"
#include "cli/trtexec/pins.h"
#include "cli/trtexec/reports.h"

enum { MAX_STREAMS = 256 };

static const ferrule_timing_options default_timing = {.iterations = 10, .duration_ms = 3000, .warm_up_ms = 200};

// Reads "NAME:FILE", the raw bytes of one of `tensors`. Names and paths may both hold colons.
static ferrule_tensor read_raw(Arena *arena, const char *flag, const char *argument, Tensors tensors) {
  for (const char *colon = argument + strlen(argument); colon-- > argument;) {
    const ferrule_tensor *like =
        *colon == ':' ? tensors_find(tensors, unquoted(arena, argument, (size_t)(colon - argument))) : NULL;
    if (!like) continue;
    Bytes bytes = file_read(arena, colon + 1);
    if (bytes.size != tensor_bytes(like))
      refuse("%s: %s has %zu bytes, but '%s' (%s %s) needs %zu", flag, colon + 1, bytes.size, like->name,
             ferrule_dtype_name(like->dtype), shape_text(arena, like->rank, like->dims), tensor_bytes(like));
    return (ferrule_tensor){like->name, like->dtype, like->rank, like->dims, bytes.data};
  }
  const char *names = "";
  for (int i = 0; i < tensors.count; i++)
    names = arena_printf(arena, "%s%s'%s'", names, i ? ", " : "", tensors.items[i].name);
  refuse("%s: \"%s\" is not NAME:FILE with one of the names %s", flag, argument, names);
}

// Seeded values stand in for the inputs that no file gives.
static Tensors gather_inputs(const Subject *subject, ferrule_context *context, Tensors given) {
  Arena *arena = subject->arena;
  const ferrule_tensor *seeded = subject_seed_inputs(subject, context, given);
  Tensors all = {.items = (ferrule_tensor *)seeded,
                 .count = ferrule_engine_tensor_count(subject->engine, FERRULE_INPUT)};
  Tensors inputs = {0};
  Texts raw = subject->settings->trtexec.raw_inputs;
  for (int i = 0; i < raw.count; i++) vec_push(arena, &given, read_raw(arena, "--loadInputs", raw.items[i], all));
  for (int i = 0; i < all.count; i++) {
    const ferrule_tensor *loaded = tensors_find(given, seeded[i].name);
    const ferrule_tensor *flagged = tensors_find(subject->shape_tensors, seeded[i].name);
    const ferrule_tensor *input = loaded ? loaded : flagged ? flagged : &seeded[i];
    print_line("Input %s: %s %s, %s", input->name, ferrule_dtype_name(input->dtype),
               shape_text(arena, input->rank, input->dims),
               loaded    ? "from a file"
               : flagged ? "from --shapes"
                         : "seeded values");
    vec_push(arena, &inputs, *input);
  }
  return inputs;
}

static bool report_outputs(const Subject *subject, ferrule_context *context, Tensors inputs) {
  Arena *arena = subject->arena;
  const Settings *settings = subject->settings;
  Texts references = settings->trtexec.raw_references;
  if (!settings->trtexec.dump_output && !settings->trtexec.export_output && !settings->trtexec.dump_raw &&
      !references.count)
    return true;
  Tensors outputs = subject_run(subject, context, inputs);
  if (settings->trtexec.dump_output) trtexec_print_outputs(arena, outputs);
  if (settings->trtexec.export_output) trtexec_export_outputs(arena, settings->trtexec.export_output, outputs);
  if (settings->trtexec.dump_raw) {
    trtexec_export_raw(settings, "input", inputs);
    trtexec_export_raw(settings, "output", outputs);
  }
  bool passed = true;
  for (int i = 0; i < references.count; i++) {
    ferrule_tensor expected = read_raw(arena, "--loadRefOutputs", references.items[i], outputs);
    passed &= trtexec_is_accurate(settings, tensors_find(outputs, expected.name), &expected);
  }
  return passed;
}

typedef struct Stream {
  const Settings *settings;
  Arena *arena;
  ferrule_context *context;
  Tensors inputs;
  pthread_t thread;
  json_t *timing; // NULL after a problem
  Error problem;
} Stream;

static void time_stream(void *argument) {
  Stream *stream = argument;
  stream->timing = time_context(stream->arena, stream->settings, stream->context, stream->inputs, default_timing);
}

static void *stream_thread(void *stream) {
  attempt(time_stream, stream, &((Stream *)stream)->problem);
  return NULL;
}

static void time_streams(const Subject *subject, ferrule_context *first, Tensors inputs) {
  Arena *arena = subject->arena;
  const Settings *settings = subject->settings;
  int count = settings->trtexec.streams, started = 1;
  Stream *streams = arena_new(arena, Stream, count);
  for (int i = 0; i < count; i++) {
    streams[i] = (Stream){settings, arena_child(arena), i ? subject_context(subject) : first, .inputs = inputs};
    subject_choose_profile(subject, streams[i].context, inputs);
  }
  while (started < count && !pthread_create(&streams[started].thread, NULL, stream_thread, &streams[started]))
    started++;
  stream_thread(&streams[0]);
  for (int i = 1; i < started; i++) pthread_join(streams[i].thread, NULL);
  if (started < count) refuse("cannot start a thread for each of %d streams", count);

  json_t *runs = json_owned(arena, json_array());
  double wall_ms = 0;
  for (int i = 0; i < count; i++) {
    if (!streams[i].timing) fail(streams[i].problem.status, "%s", streams[i].problem.message);
    for_each_json (run, json_object_get(streams[i].timing, "runs")) json_push(runs, json_incref(run));
    wall_ms = fmax(wall_ms, number_of(streams[i].timing, "wall_ms"));
  }
  print_line("Timed %zu runs on %s, %s data transfers.", json_array_size(runs), text_of(streams[0].timing, "device"),
             settings->transfers ? "with" : "without");
  trtexec_print_summary(settings, runs, wall_ms);
  if (settings->trtexec.export_times) trtexec_export_times(arena, settings->trtexec.export_times, runs);
}

static void profile_kernels(const Settings *settings, ferrule_context *context, Tensors inputs) {
  if (!settings->per_kernel && !settings->trtexec.export_profile) return;
  Settings brief = *settings;
  brief.duration_s = brief.warm_up_ms = 0;
  ferrule_timing_options options = {.iterations = default_timing.iterations, .per_kernel = 1};
  const json_t *timing = time_context(settings->arena, &brief, context, inputs, options);
  if (settings->per_kernel) {
    print_line("=== Profile (%.0f iterations) ===", number_of(timing, "profile_runs"));
    print_kernel_times(settings->arena, timing);
  }
  if (settings->trtexec.export_profile)
    trtexec_export_profile(settings->arena, settings->trtexec.export_profile, timing);
}

// What depends on several flags, in whatever order they came.
static const Settings *settle_types(const Settings *given) {
  Settings *settings = arena_new(given->arena, Settings, 1);
  *settings = *given;
  const char *lowering = given->trtexec.pins.count ? given->trtexec.pins.items[0].flag : given->trtexec.lowering_flag;
  if (given->trtexec.strongly_typed && lowering) refuse_usage("%s cannot go with --stronglyTyped", lowering);
  trtexec_settle_pins(settings);
  return settings;
}

// trtexec's --int8 and --fp8 allow a precision and do not demand it. With nothing to take scales from, they are --best.
static void relax_precision(const Settings *settings) {
  bool has_scales = settings->samples;
  for (int i = 0; i < settings->options.count; i++) {
    const char *name = settings->options.items[i].name;
    has_scales |= !strcmp(name, "calibration_cache") || !strcmp(name, "timing_only");
  }
  for (int i = 0; !has_scales && i < settings->options.count; i++) {
    LibraryOption *option = &settings->options.items[i];
    if (!strcmp(option->flag, "--int8") || !strcmp(option->flag, "--fp8")) option->value = "best";
  }
}

static void report_engine(const Subject *subject) {
  Arena *arena = subject->arena;
  const Settings *settings = subject->settings;
  const json_t *description = subject_describe(subject);
  if (settings->trtexec.dump_version) print_line("Plan was created with Ferrule %s", text_of(description, "version"));
  if (settings->trtexec.dump_profiles) trtexec_print_profiles(arena, description);
  if (settings->trtexec.dump_weights) trtexec_print_weights(arena, description);
  if (settings->trtexec.dump_layers) {
    print_line("Layer Information:");
    print_kernels(arena, description);
  }
  if (settings->trtexec.export_layers) trtexec_export_layers(arena, settings->trtexec.export_layers, description);
}

bool command_trtexec(const Settings *settings) {
  settings = settle_types(settings);
  Arena *arena = settings->arena;
  const char *engine = settings->trtexec.load_engine, *source = engine ? engine : settings->model;
  if (!source) refuse_usage("give --onnx=MODEL or --loadEngine=ENGINE");
  if (settings->trtexec.streams > MAX_STREAMS) refuse_usage("at most %d streams can be timed", MAX_STREAMS);
  if (engine && settings->model) warn("--onnx has no effect beside --loadEngine");
  if (settings->trtexec.accuracy_algorithm && settings->trtexec.accuracy_threshold <= 0)
    refuse_usage("--accuracyAlgorithm needs an --accuracyThreshold above 0");
  ledger_read(settings, settings->model);
  relax_precision(settings);
  Subject *subject = subject_open(arena, settings, source, engine ? engine_file : model_file);
  trtexec_warn_of_idle_pins(subject);
  trtexec_apply_formats(subject, FERRULE_INPUT);
  trtexec_apply_formats(subject, FERRULE_OUTPUT);
  Feed *feed = feed_open(subject, settings->inputs);
  Tensors given = feed_read(feed, arena, 0).inputs;
  feed_prepare(feed, true);
  subject_build(subject);
  print_line("Engine %s in %f sec.", engine ? "loaded" : "built", subject->build_s + subject->load_s);
  if (settings->trtexec.refit_model)
    subject_refit(subject, model_open(arena, settings, settings->trtexec.refit_model), (Tensors){0});
  if (settings->output) subject_save(subject, settings->output);
  report_engine(subject);
  if (settings->trtexec.skip_inference || settings->trtexec.dump_version) return true;

  ferrule_context *context = subject_context(subject);
  Tensors inputs = gather_inputs(subject, context, given);
  bool passed = report_outputs(subject, context, inputs);
  time_streams(subject, context, inputs);
  profile_kernels(settings, context, inputs);
  return passed;
}
