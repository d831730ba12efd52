// The pipeline: import, run the reference, optimise, compile, check, and repair if need be.
#include "builder/builder.h"
#include "builder/port_types.h"
#include "builder/quantise.h"
#include "builder/recipe.h"
#include "builder/weight_bits.h"
#include "guard/guard.h"
#include "guard/knowledge.h"
#include "guard/seed_roles.h"
#include "runner/tensors.h"
#include "runtime/device.h"

enum { MOST_REPAIRS = 6 };

// Sets `*arch` unless it is the CPU.
static Place choose_place(const Options *options, int *arch) {
  Reporter *reporter = options->reporter;
  Error why;
  if (options->device == CHOICE_CPU) {
    if (options->arch) fail(FERRULE_INVALID_ARGUMENT, "arch sm_%d is a GPU's, but the device is cpu", options->arch);
    report_log(reporter, FERRULE_LOG_INFO, "building for the CPU");
    return ON_CPU;
  }
  if (options->arch) {
    *arch = options->arch;
    report_log(reporter, FERRULE_LOG_INFO, "building for sm_%d without a GPU: kernels are neither timed nor checked",
               *arch);
    return ON_SIMULATION;
  }
  if (!device_available(options->ordinal, &why)) {
    if (options->device == CHOICE_CUDA) fail(why.status, "%s", why.message);
    report_log(reporter, FERRULE_LOG_INFO,
               "building for the CPU, since there is no GPU: %s. Loaded where there is one, the engine moves to it",
               why.message);
    return ON_CPU;
  }
  const DeviceProperties device = device_properties(options->ordinal);
  *arch = device.arch;
  report_log(reporter, FERRULE_LOG_INFO, "building for GPU %d: %s (sm_%d)", device.ordinal, device.name, device.arch);
  return ON_GPU;
}

static void log_precision(const Options *options, Place place) {
  if (place == ON_CPU && !options->quant.goal && options->choices.precision > PRECISION_TF32)
    report_log(options->reporter, FERRULE_LOG_INFO, "the CPU computes in fp32, not %s",
               precision_name(options->choices.precision));
}

// Builds candidates until one agrees with the model. That one's arena is left open, in `*arena`.
static Candidate build_checked(Job *job, Arena **arena) {
  Choices choices = choices_copy(&job->options->choices);
  for (int repairs = 0;; ++repairs) {
    *arena = arena_open();
    Candidate candidate = {.subject = &job->subject, .choices = choices, .place = job->place, .is_final = true};
    candidate_build(*arena, job, &candidate);
    const Miss miss = guard_check(job, &candidate);
    if (!miss.c && job->options->strict && job->options->guard != GUARD_OFF && job->verdict.status == VERDICT_UNCHECKED)
      fail(FERRULE_CHECK_FAILED, "the build is strict, and the engine is %s", verdict_summary(&job->verdict));
    if (!miss.c) return candidate;
    if (repairs == MOST_REPAIRS || !guard_investigate(job, &candidate, miss, &choices) || job->options->strict)
      fail(FERRULE_CHECK_FAILED, "%s", verdict_summary(&job->verdict));
    arena_close(*arena);
  }
}

static void log_verdict(const Job *job) {
  const Verdict *verdict = &job->verdict;
  const bool expected = verdict->status == VERDICT_PASSED || job->options->guard == GUARD_OFF;
  report_log(job->options->reporter, expected ? FERRULE_LOG_INFO : FERRULE_LOG_WARNING, "guard: %s",
             verdict_summary(verdict));
  vec_each (note, &verdict->unchecked)
    report_log(job->options->reporter, FERRULE_LOG_VERBOSE, "not checked: %s", *note);
}

static void write_about(Arena *arena, const Job *job, const Candidate *candidate, Engine *engine) {
  json_t *about = json_own(arena, json_object());
  json_put(about, "version", json_text(FERRULE_VERSION));
  json_put(about, "model", json_hex(&job->model.identity, sizeof job->model.identity));
  json_put(about, "precision",
           json_text(precision_name(job->place == ON_CPU ? PRECISION_FP32 : candidate->choices.precision)));
  json_put(about, "rounding", json_text(precision_name(candidate->rounding)));
  quantise_write_account(about, job, candidate);
  recipe_write(json_put(about, "recipe", json_object()), job, &candidate->choices);
  if (engine->awaits_gpu) json_put(about, "awaits_gpu", json_true());
  json_t *defaulted = json_put(about, "defaulted_inputs", json_array());
  for (int i = 0; i < onnx_value_count(job->model.onnx, FERRULE_DEFAULTED_INPUT); ++i)
    json_add(defaulted, json_text(onnx_value_info(job->model.onnx, FERRULE_DEFAULTED_INPUT, i).name));
  knowledge_write(about, job);
  const Module *reference = job->subject.reference;
  Seed *seeds = seeds_infer(job->arena, reference, job->options, job->fixed, NULL);
  seeds_vary(seeds, reference->signature.inputs.count, job->seed_variation);
  seeds_write(json_put(about, "seeds", json_array()), seeds, reference->signature.inputs.count);
  verdict_write(json_put(about, "verdict", json_object()), &job->verdict);
  engine->about = about;
  engine->about_text = json_encode(arena, about);
}

static void free_arena(void *arena) { arena_free(arena); }

static void require_host_plugins(const Graph *graph) {
  for_each_node (node, graph) {
    if (node->op == OP_PLUGIN) plugin_require(node->as.plugin.use, false);
    for (int b = 0; b < 2 && node->bodies[b]; ++b) require_host_plugins(node->bodies[b]);
  }
}

// The candidate's graph is the engine.
static Engine *finish_for_cpu(Arena *arena, const Job *job, const Candidate *candidate, Arena *candidate_arena,
                              Bytes bundle) {
  require_host_plugins(candidate->module->graph);
  arena_keep(candidate_arena);
  arena_defer(arena, free_arena, candidate_arena);
  Engine *engine = arena_new(arena, Engine, 1);
  *engine = (Engine){.signature = &candidate->module->signature, .module = candidate->module, .bundle = bundle};
  engine->checks_nans = job->options->check_nans;
  engine->awaits_gpu = job->options->device == CHOICE_ANY || job->options->awaits_gpu;
  engine->unchecked = job->options->unchecked;
  write_about(arena, job, candidate, engine);
  engine->seeds = seeds_read(arena, json_field(engine->about, "seeds", JSON_ARRAY), engine->signature);
  return engine;
}

static Engine *finish_for_gpu(Arena *arena, Job *job, Candidate *candidate, Arena *candidate_arena) {
  // The checks for NaNs are added only after the guard has run, since its inputs may well make a model give NaNs.
  candidate->checks_nans = job->options->check_nans;
  if (candidate->checks_nans && candidate->plan) candidate_build(candidate_arena, job, candidate);
  if (!candidate->plan) candidate_compile(job, candidate);
  job->verdict.kernels_checked = candidate->outcome.kernels_checked;
  vec_each (sentence, &candidate->outcome.slow_products)
    report_log(job->options->reporter, FERRULE_LOG_WARNING, "%s", *sentence);
  Engine draft = {.plan = candidate->plan, .record = candidate->outcome.record};
  if (job->options->portable) draft.bundle = onnx_bundle(job->arena, job->model.onnx);
  write_about(job->arena, job, candidate, &draft);
  onnx_release_pages(job->model.onnx); // or the weights would be in memory three times
  Engine *engine = engine_copy(arena, &draft);
  arena_close(candidate_arena);
  return engine;
}

// The first sample gives the import what the model leaves open, unless an engine recorded that.
static void choose_import_sample(Options *options, const OnnxModel *model) {
  const SampleSource samples = options_samples(options);
  const ImportOptions import = {.ranges = options->ranges.items, .range_count = options->ranges.count};
  if (sample_count(&samples) && !options->about)
    options->import_sample = sample_next(options->arena, &samples, &(RowCursor){0}, model, &import);
}

Engine *engine_build(Arena *arena, Model model, const Options *given) {
  Arena *scratch = arena_open(), *candidate_arena;
  Options *options = options_derive(scratch, given);
  int arch = 0;
  const Place place = choose_place(options, &arch);
  log_precision(options, place);
  model.onnx = port_types_apply(scratch, model.onnx, options);
  choose_import_sample(options, model.onnx);
  DeviceScope scope;
  if (place == ON_GPU) device_enter(&scope, device_context(options->ordinal));
  Bytes bundle = {0};
  // A CPU engine's graph points into its model and its options, so it is built from copies that the engine owns.
  if (place == ON_CPU) {
    bundle = onnx_bundle(arena, model.onnx);
    model.onnx = port_types_apply(arena, onnx_unbundle(arena, bundle, model.name), options);
    options->import_sample = sample_copy(arena, options->import_sample);
  }

  weight_bits_choose(place == ON_CPU ? arena : scratch, model, options, place, arch);
  Job *job = job_create(scratch, model, options, place, arch);
  knowledge_recall_ranges(job);
  quantise_job(job);
  if (options->guard == GUARD_OFF)
    verdict_note(&job->verdict, "the guard is off");
  else
    cases_prepare(job);
  knowledge_recall_magnitudes(job);
  knowledge_recall_late_sizes(job);
  Candidate candidate = build_checked(job, &candidate_arena);
  Engine *engine = place == ON_CPU ? finish_for_cpu(arena, job, &candidate, candidate_arena, bundle)
                                   : finish_for_gpu(arena, job, &candidate, candidate_arena);
  engine_log_kernels(engine, options->reporter);
  log_verdict(job);
  if (place == ON_GPU) device_leave(&scope);
  arena_close(scratch);
  return engine;
}
