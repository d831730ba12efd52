// Runs engines from many threads at changing shapes, and checks that every result has the bits that one thread got,
// that memory stays flat, and that running out of device memory is an error from which the process recovers.
//
//   ferrule_stress [--threads N] [--runs N] [--devices N] [--build MODEL] ENGINE...
//
// With --build, one more thread builds that model while the others warm up. The last check takes all of GPU 0's free
// memory for a moment. It prints a JSON object, and exits with 1 if a check fails.
#include <getopt.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/integer.h"
#include "base/report.h"
#include "cases.h"
#include "runtime/device.h"

enum { MOST_ENGINES = 8, MOST_THREADS = 64, WARM_UP_REPEATS = 3, HOST_SLACK = 8 << 20, DEVICE_SLACK = 4 << 20 };

typedef struct Stress {
  int threads, devices, engine_count;
  long runs;
  const char *model;
  Subject subjects[MOST_ENGINES];
  pthread_barrier_t meeting; // where the workers wait while memory is measured
} Stress;

typedef struct Worker {
  pthread_t thread;
  Stress *stress;
  int number;
  long runs, wrong;
} Worker;

static void meet_twice(Stress *stress) {
  pthread_barrier_wait(&stress->meeting);
  pthread_barrier_wait(&stress->meeting);
}

// A shape comes a few times in a row, so that both direct launches and graphs are used.
static void *work(void *argument) {
  Worker *worker = argument;
  Stress *stress = worker->stress;
  ferrule_context *contexts[MOST_ENGINES] = {0};
  for (int e = 0; e < stress->engine_count; ++e) {
    require(ferrule_context_create(stress->subjects[e].engines[worker->number % stress->devices], &contexts[e]));
    for (int i = 0; i < CASE_COUNT * WARM_UP_REPEATS; ++i)
      worker->wrong += !case_holds(&stress->subjects[e].cases[i % CASE_COUNT], contexts[e]);
  }
  meet_twice(stress);
  uint64_t seed = (uint64_t)worker->number;
  for (uint64_t choice = 0; worker->runs < ceil_div(stress->runs, stress->threads); ++worker->runs) {
    if (!choice || random_next(&seed) % 3 == 0) choice = random_next(&seed);
    const uint64_t e = choice / CASE_COUNT % (uint64_t)stress->engine_count;
    worker->wrong += !case_holds(&stress->subjects[e].cases[choice % CASE_COUNT], contexts[e]);
  }
  meet_twice(stress);
  for (int e = 0; e < stress->engine_count; ++e) ferrule_context_destroy(contexts[e]);
  return NULL;
}

static void build(const char *path, bool on_gpu) {
  ferrule_model *model;
  ferrule_options *options;
  ferrule_engine *engine;
  require(ferrule_model_open(path, &model));
  require(ferrule_options_create(&options));
  const char *const settings[][2] = {
      {"device", on_gpu ? "cuda" : "cpu"}, {"precision", "fp16"}, {"strict", "true"}, {"level", "1"}, {"guard", "off"}};
  for (int i = 0; i < COUNT_OF(settings); ++i) require(ferrule_options_set(options, settings[i][0], settings[i][1]));
  require(ferrule_build(model, options, &engine));
  ferrule_engine_destroy(engine);
  ferrule_options_destroy(options);
  ferrule_model_destroy(model);
}

typedef struct Usage {
  int64_t host, device;
} Usage;

static Usage measure(bool on_gpu) {
  char line[256] = "";
  FILE *file = fopen("/proc/self/statm", "r");
  if (!file || !fgets(line, sizeof line, file)) give_up("cannot read /proc/self/statm");
  fclose(file);
  Usage usage = {.host = strtoll(line + strcspn(line, " "), NULL, 10) * sysconf(_SC_PAGESIZE)};
  if (!on_gpu) return usage;
  DeviceScope scope;
  device_enter(&scope, device_context(0));
  usage.device = -device_free_bytes();
  device_leave(&scope);
  return usage;
}

static bool recovers_from_a_full_device(const Subject *subject) {
  const Case *largest = &subject->cases[0];
  const ferrule_tensor *outputs;
  ferrule_context *context;
  require(ferrule_context_create(subject->engines[0], &context));
  DeviceScope scope;
  device_enter(&scope, device_context(0));
  DeviceAddress taken[4096];
  int count = 0;
  for (size_t bytes = (size_t)1 << 36; bytes && count < COUNT_OF(taken);)
    if (driver()->MemAlloc(&taken[count], bytes) == DRIVER_SUCCESS)
      ++count;
    else
      bytes /= 2;
  const ferrule_status status = ferrule_context_run(context, largest->inputs, largest->input_count, &outputs);
  while (count) DRIVER_CALL(MemFree, taken[--count]);
  device_leave(&scope);
  const bool recovered = status == FERRULE_OUT_OF_MEMORY && case_holds(largest, context);
  ferrule_context_destroy(context);
  return recovered;
}

static void run(void *argument) {
  Stress *stress = argument;
  const bool on_gpu = ferrule_engine_uses_gpu(stress->subjects[0].engines[0]);
  Worker workers[MOST_THREADS] = {0};
  pthread_barrier_init(&stress->meeting, NULL, (unsigned)stress->threads + 1);
  for (int i = 0; i < stress->threads; ++i) {
    workers[i] = (Worker){.stress = stress, .number = i};
    if (pthread_create(&workers[i].thread, NULL, work, &workers[i])) give_up("cannot start a thread");
  }
  if (stress->model) build(stress->model, on_gpu);
  Usage usage[2];
  double times[2];
  for (int i = 0; i < 2; ++i) {
    pthread_barrier_wait(&stress->meeting);
    usage[i] = measure(on_gpu);
    times[i] = seconds_now();
    pthread_barrier_wait(&stress->meeting);
  }
  long runs = 0, wrong = 0;
  for (int i = 0; i < stress->threads; ++i) {
    pthread_join(workers[i].thread, NULL);
    runs += workers[i].runs;
    wrong += workers[i].wrong;
  }
  const long host = usage[1].host - usage[0].host, device = usage[1].device - usage[0].device;
  const bool recovered = !on_gpu || recovers_from_a_full_device(&stress->subjects[0]);
  printf("{\"threads\": %d, \"runs\": %ld, \"seconds\": %.1f, \"wrong\": %ld, \"host_growth_bytes\": %ld, "
         "\"device_growth_bytes\": %ld, \"recovered\": %s}\n",
         stress->threads, runs, times[1] - times[0], wrong, host, device,
         !on_gpu     ? "null"
         : recovered ? "true"
                     : "false");
  if (wrong) give_up("results differ from those of one thread");
  if (!recovered) give_up("a full device did not give a recoverable error");
  if ((host > HOST_SLACK && !SANITIZED) || device > DEVICE_SLACK) give_up("memory grew");
}

int main(int count, char **words) {
  static const struct option flags[] = {{"threads", required_argument, NULL, 't'},
                                        {"runs", required_argument, NULL, 'r'},
                                        {"devices", required_argument, NULL, 'd'},
                                        {"build", required_argument, NULL, 'b'},
                                        {0}};
  static Stress stress = {.threads = 8, .runs = 100000, .devices = 1};
  for (int flag; (flag = getopt_long(count, words, "", flags, NULL)) != -1;) {
    if (flag == '?') return 2;
    if (flag == 't') stress.threads = (int)strtol(optarg, NULL, 10);
    if (flag == 'r') stress.runs = strtol(optarg, NULL, 10);
    if (flag == 'd') stress.devices = (int)strtol(optarg, NULL, 10);
    if (flag == 'b') stress.model = optarg;
  }
  stress.engine_count = count - optind;
  if (stress.engine_count < 1 || stress.engine_count > MOST_ENGINES || stress.threads < 1 ||
      stress.threads > MOST_THREADS || stress.devices < 1 || stress.devices > MOST_DEVICES) {
    fprintf(stderr, "usage: %s [--threads N] [--runs N] [--devices N] [--build MODEL] ENGINE...\n", words[0]);
    return 2;
  }
  for (int e = 0; e < stress.engine_count; ++e) subject_load(&stress.subjects[e], words[optind + e], stress.devices);
  Error error;
  if (!attempt(run, &stress, &error)) give_up(error.message);
  for (int e = 0; e < stress.engine_count; ++e) subject_free(&stress.subjects[e]);
  return 0;
}
