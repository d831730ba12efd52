#include "job/job.h"

#include <math.h>

#include "job/resident_run.h"
#include "runner/host_io.h"
#include "runner/tensors.h"

Module *job_import(Arena *arena, const Job *job, const ImportOptions *import) {
  ImportOptions own = *import;
  own.hides_caches = job->options->state.automatic;
  Module *module = onnx_import(arena, job->model.onnx, &own);
  late_values_apply(job->late_sizes, module);
  scheme_apply(job->scheme, module);
  weight_scheme_apply(job->options->weight_scheme, module);
  state_prepare(module, &job->options->state);
  return module;
}

static int pass_progress_on(void *user, const char *phase, int64_t done, int64_t total) {
  (void)phase;
  Reporter *reporter = user;
  pthread_mutex_lock(&reporter->lock);
  const int stop = reporter->progress(reporter->progress_user, "checking", done, total);
  pthread_mutex_unlock(&reporter->lock);
  return stop;
}

Reporter *job_quiet_reporter(Arena *arena, Reporter *reporter) {
  if (!reporter->progress) return NULL;
  const Reporter quiet = {.progress = pass_progress_on, .progress_user = reporter};
  return arena_copy(arena, &quiet, sizeof quiet);
}

static bool declares_fp16(const Graph *graph) {
  for_each_node (node, graph) {
    for (int i = 0; i < node->output_count; ++i)
      if (node->outputs[i]->storage == DTYPE_F16) return true;
    for (int b = 0; b < 2 && node->bodies[b]; ++b)
      if (declares_fp16(node->bodies[b])) return true;
  }
  return false;
}

static bool may_use_fp16(const Choices *choices, const Module *module) {
  bool may = choices->precision == PRECISION_FP16;
  vec_each (pin, &choices->pins) may |= pin->precision == PRECISION_FP16;
  return may || (choices->precision == PRECISION_TF32 && declares_fp16(module->graph));
}

static Span *empty_spans(Arena *arena, int count) {
  Span *spans = arena_new(arena, Span, count);
  for (int i = 0; i < count; ++i) spans[i] = (Span){INFINITY, -INFINITY};
  return spans;
}

Job *job_create(Arena *arena, Model model, const Options *options, Place place, int arch) {
  Job *job = arena_new(arena, Job, 1);
  *job = (Job){.arena = arena, .model = model, .options = options, .place = place, .arch = arch};
  job->cache_folder = options_cache_folder(arena, options);
  job->magnitudes.by_name.arena = job->bodies_run.arena = arena;
  job->held = arena_new(arena, HeldRunner, 1);
  if (place == ON_GPU) job->gpu = runner_gpu_create(arena, job->cache_folder, options->reporter);
  job->scheme = options->scheme;
  job->subject.import = (ImportOptions){
      .ranges = options->ranges.items, .range_count = options->ranges.count, .sample = options->import_sample};

  report_progress(options->reporter, "importing", 0, 1);
  ImportOptions first = job->subject.import;
  first.fixed = &job->fixed;
  first.reporter = options->reporter;
  job->subject.reference = job_import(arena, job, &first);
  report_progress(options->reporter, "importing", 1, 1);
  job->may_use_fp16 = may_use_fp16(&options->choices, job->subject.reference);
  job->late_sizes = late_values_blank(arena, job->subject.reference);
  job->sampled = empty_spans(arena, job->subject.reference->signature.inputs.count);
  job->recalled = empty_spans(arena, job->subject.reference->signature.inputs.count);
  job->verdict = (Verdict){.arena = arena, .signature = &job->subject.reference->signature, .place = place};
  const WeightScheme *weights = options->weight_scheme;
  const json_t *error = json_object_get(weights ? weights->account : options->scales_account, "error");
  job->verdict.calibrated = job->scheme || weights;
  job->verdict.source_error = json_is_number(error) ? json_number_value(error) : NAN;
  return job;
}

unsigned job_abilities(const Job *job, const Choices *choices) {
  if (!job->arch) return ABILITY_INT8 | ABILITY_FP8 | ABILITY_FP8_ATTENTION | ABILITY_GATED_CODES;
  return cuda_abilities(
      &(CudaOptions){.arch = job->arch, .tier = job->options->tier, .disabled = choices->disabled_tactics});
}

bool job_try(void (*body)(void *), void *argument, Error *error) {
  if (attempt(body, argument, error)) return true;
  if (error->status == FERRULE_CANCELLED || error->status == FERRULE_OUT_OF_MEMORY ||
      error->status == FERRULE_DEVICE_ERROR)
    fail(error->status, "%s", error->message);
  return false;
}

static void add_probes(Module *module, const Probes *probes) {
  Arena *arena = module->arena;
  Value **by_id = arena_new(arena, Value *, module->value_count);
  for_each_node (node, module->graph)
    for (int i = 0; i < node->output_count; ++i) by_id[node->outputs[i]->id] = node->outputs[i];

  Node *old = graph_output(module->graph);
  Vec(Value *) outputs = {0};
  for (int i = 0; i < old->input_count; ++i) vec_push(arena, &outputs, old->inputs[i]);
  vec_each (probe, probes) {
    ensure((*probe)->id < module->value_count && by_id[(*probe)->id]);
    Value *value = by_id[(*probe)->id];
    vec_push(arena, &outputs, value);
    vec_push(arena, &module->signature.outputs,
             (Port){arena_printf(arena, "probe %d", value->id), value->type, value->shape, FERRULE_TENSOR});
  }
  node_remove(old);
  module->graph->cursor = NULL;
  node_create(module->graph, OP_OUTPUT, outputs.items, outputs.count, 0);
}

static Reporter *reporter_for(Arena *arena, const Job *job, const Candidate *candidate) {
  return candidate->is_final ? job->options->reporter : job_quiet_reporter(arena, job->options->reporter);
}

void candidate_build(Arena *arena, const Job *job, Candidate *candidate) {
  const Choices *choices = &candidate->choices;
  const bool for_gpu = candidate->place != ON_CPU;
  Module *module = job_import(arena, job, &candidate->subject->import);
  candidate->products = (ProductOutcomes){0};
  if (candidate->probes.count) add_probes(module, &candidate->probes);
  if (candidate->probes.count || candidate->keeps_ports) module->signature.state = NULL;
  passes_run(module, &(PassOptions){.for_gpu = for_gpu,
                                    .abilities = job_abilities(job, choices),
                                    .products = &candidate->products,
                                    .calibrated = job_is_calibrated(job),
                                    .precision = for_gpu ? choices->precision : PRECISION_FP32,
                                    .magnitudes = job->magnitudes.all.count ? &job->magnitudes.by_name : NULL,
                                    .pins = choices->pins.items,
                                    .pin_count = choices->pins.count,
                                    .disabled = choices->disabled_passes,
                                    .dump_folder = candidate->is_final ? job->options->dump : NULL,
                                    .verify = job->options->strict,
                                    .reporter = reporter_for(arena, job, candidate)});
  candidate->module = module;
  candidate->plan = NULL;
  candidate->rounding = module_rounding(module, for_gpu);
  if (candidate->place == ON_GPU) candidate_compile(job, candidate);
}

void candidate_compile(const Job *job, Candidate *candidate) {
  const Options *options = job->options;
  Module *module = (Module *)candidate->module;
  const CudaOptions cuda = {.arch = job->arch,
                            .use_gpu = job->place == ON_GPU,
                            .tier = options->tier,
                            .level = candidate->tuning == TUNING_NONE ? 0 : options->level,
                            .audit = candidate->audit,
                            .for_timing = candidate->tuning == TUNING_FOR_TIMING,
                            .follows_trials = job->scheme && job->calibration && !isnan(job->calibration->chosen_us),
                            .strict = options->strict && candidate->is_final,
                            .unchecked = options->unchecked,
                            .check_nans = candidate->checks_nans,
                            .disabled = candidate->choices.disabled_tactics,
                            .cache_folder = job->cache_folder,
                            .timing_cache = options->timing_cache,
                            .record = options->record,
                            .recorded_plan = options->recorded_plan,
                            .reporter = reporter_for(module->arena, job, candidate)};
  candidate->outcome = (CudaOutcome){0};
  candidate->plan = cuda_compile(module, &cuda, &candidate->outcome);
  candidate->module = NULL;
}

static const HostTensor *run_plan(Arena *arena, const Plan *plan, int profile, const HostTensor *inputs) {
  Executor *executor = executor_create(arena, program_load(arena, plan));
  signature_bind(&plan->signature, profile, inputs, executor_bindings(executor));
  return host_io_run(host_io_create(arena, &plan->signature, executor), inputs);
}

static const HostTensor *run_module(Arena *arena, const Job *job, const Candidate *candidate, int profile,
                                    const HostTensor *inputs) {
  const Module *module = candidate->module;
  Bindings *bindings = bindings_create(arena);
  signature_bind(&module->signature, profile, inputs, bindings);
  return runner_run(runner_create(arena, module, job->gpu), bindings, inputs,
                    (EvalOptions){.simulate_precision = candidate->place == ON_SIMULATION,
                                  .unchecked = job->options->unchecked,
                                  .most_iterations = GUARD_MOST_ITERATIONS,
                                  .reporter = job->options->reporter});
}

HostTensor *candidate_run(Arena *arena, const Job *job, const Candidate *candidate, int profile,
                          const HostTensor *inputs) {
  Arena *scratch = arena_open();
  const Plan *plan = candidate->plan;
  const Signature *signature = plan ? &plan->signature : &candidate->module->signature;
  const Signature *model =
      signature->state ? &(candidate->subject ? candidate->subject : &job->subject)->reference->signature : signature;
  const HostTensor *given = signature->state ? resident_inputs(scratch, signature, model, profile, inputs) : inputs;
  const HostTensor *outputs =
      plan ? run_plan(scratch, plan, profile, given) : run_module(scratch, job, candidate, profile, given);
  if (signature->state) outputs = resident_outputs(scratch, signature, model, profile, inputs, outputs);
  HostTensor *copies = tensors_clone(arena, outputs, model->outputs.count);
  arena_close(scratch);
  return copies;
}
