#include "cuda/codegen/compiler.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/parallel.h"
#include "cuda/codegen/embedded.h"
#include "cuda/codegen/nvrtc.h"

struct Compiler {
  Arena *arena;
  const CudaOptions *options;
  int driver_version;
  const Nvrtc *nvrtc;
  Digest tools, identity; // without the embedded code, and with it
  Digest *embedded;
  Table sources, adopted;
};

// A cache entry is this, the cubin, and the digest of both.
typedef struct EntryHeader {
  uint32_t registers, spills;
} EntryHeader;

typedef struct Job {
  KernelSource *source;
  Arena *arena; // receives the cubin
  const char *stem, *cache_path;
  int place; // of the source's first mention
  EntryHeader header;
  atomic_bool done;
} Job;

typedef struct Batch {
  Compiler *compiler;
  Vec(Job) jobs;
  atomic_int done;
  // The calling thread's alone.
  pthread_t caller;
  CompiledUser use;
  void *argument;
  int first_undone;
} Batch;

Compiler *compiler_create(Arena *arena, const CudaOptions *options, int driver_version) {
  Compiler *compiler = arena_new(arena, Compiler, 1);
  *compiler = (Compiler){.arena = arena, .options = options, .driver_version = driver_version, .sources.arena = arena};
  compiler->adopted.arena = arena;
  return compiler;
}

Digest compiler_identity(Compiler *compiler) {
  if (compiler->nvrtc) return compiler->identity;
  const Nvrtc *nvrtc = nvrtc_load(compiler->driver_version);
  const char *tools =
      arena_printf(compiler->arena, "%s %d %d", FERRULE_VERSION, nvrtc_version(nvrtc), compiler->options->arch);
  Digest *parts = arena_new(compiler->arena, Digest, embedded_count + 1);
  for (int i = 0; i < embedded_count; ++i) parts[i] = digest_of(embedded_texts[i], strlen(embedded_texts[i]));
  compiler->tools = parts[embedded_count] = digest_of(tools, strlen(tools));
  compiler->embedded = parts;
  compiler->nvrtc = nvrtc;
  return compiler->identity = digest_of(parts, (size_t)(embedded_count + 1) * sizeof *parts);
}

KernelSource *compiler_request(Compiler *compiler, const char *name, const char *text, int least_registers) {
  const Digest key = digest_of(text, strlen(text));
  KernelSource *source = table_get(&compiler->sources, &key, sizeof key);
  if (source) return source;
  source = arena_new(compiler->arena, KernelSource, 1);
  source->name = arena_string(compiler->arena, name);
  source->text = arena_string(compiler->arena, text);
  source->least_registers = least_registers;
  table_put(&compiler->sources, &key, sizeof key, source);
  return source;
}

// Gives each embedded file that the text may include, directly or not, its digest among `included`.
static void follow_includes(const Compiler *compiler, const char *text, Digest *included) {
  static const char directive[] = "#include \"";
  for (const char *name = text; (name = strstr(name, directive));) {
    name += sizeof directive - 1;
    const size_t length = strcspn(name, "\"");
    for (int i = 0; i < embedded_count; ++i) {
      if (strncmp(embedded_names[i], name, length) != 0 || embedded_names[i][length]) continue;
      if (!memcmp(&included[i], &compiler->embedded[i], sizeof *included)) continue;
      included[i] = compiler->embedded[i];
      follow_includes(compiler, embedded_texts[i], included);
    }
  }
}

Digest compiler_key(Compiler *compiler, const KernelSource *source) {
  compiler_identity(compiler);
  Arena *scratch = arena_open();
  Digest *parts = arena_new(scratch, Digest, embedded_count + 2);
  follow_includes(compiler, source->text, parts);
  int count = 0;
  for (int i = 0; i < embedded_count; ++i)
    if (parts[i].low || parts[i].high) parts[count++] = parts[i];
  parts[count++] = compiler->tools;
  parts[count++] = digest_of(source->text, strlen(source->text));
  const Digest key = digest_of(parts, (size_t)count * sizeof *parts);
  arena_close(scratch);
  return key;
}

void compiler_adopt(Compiler *compiler, Digest key, Bytes cubin) {
  table_put(&compiler->adopted, &key, sizeof key, arena_copy(compiler->arena, &cubin, sizeof cubin));
}

static void read_entry(void *argument) {
  Job *job = argument;
  Arena *scratch = arena_open();
  const Bytes entry = file_map(scratch, job->cache_path);
  if (entry.size > sizeof job->header + sizeof(Digest)) {
    const size_t covered = entry.size - sizeof(Digest), size = covered - sizeof job->header;
    const Digest digest = digest_of(entry.data, covered);
    if (!memcmp(&digest, entry.data + covered, sizeof digest)) {
      memcpy(&job->header, entry.data, sizeof job->header);
      job->source->cubin = (Bytes){arena_copy(job->arena, entry.data + sizeof job->header, size), size};
    }
  }
  arena_close(scratch);
}

static void write_entry(void *argument) {
  const Job *job = argument;
  Text entry = {.arena = arena_open()};
  text_append(&entry, &job->header, sizeof job->header);
  text_append(&entry, job->source->cubin.data, job->source->cubin.size);
  const Digest digest = digest_of(entry.chars, entry.length);
  const Bytes pieces[] = {{(const uint8_t *)entry.chars, entry.length}, {(const uint8_t *)&digest, sizeof digest}};
  file_replace_private(job->cache_path, pieces, 2);
  arena_close(entry.arena);
}

// A report that gives no count (0) starves nothing. C75xx are the assembler's warnings that it serialised the tensor
// cores' work or ignored a change of registers.
static EntryHeader read_report(const char *log) {
  const char *used = strstr(log, "Used "), *stores = strstr(log, " bytes spill stores");
  const bool spills = stores && strncmp(stores - 2, " 0", 2) != 0;
  return (EntryHeader){used ? (uint32_t)strtoul(used + 5, NULL, 10) : 0, spills || strstr(log, "(C75")};
}

static void run_job(void *argument, int64_t index) {
  Batch *batch = argument;
  const Compiler *compiler = batch->compiler;
  Job *job = &batch->jobs.items[index];
  KernelSource *source = job->source;
  const char *dump_folder = getenv("FERRULE_DUMP_KERNELS");
  if (dump_folder)
    file_replace(arena_printf(job->arena, "%s/%s.cu", dump_folder, job->stem),
                 &(Bytes){(const uint8_t *)source->text, strlen(source->text)}, 1, false);
  Error ignored; // a cache that is missing, damaged or read-only only costs time
  if (job->cache_path) attempt(read_entry, job, &ignored);
  if (!source->cubin.size) {
    const Compilation compilation =
        nvrtc_compile(compiler->nvrtc, job->arena, source->name, source->text, compiler->options->arch);
    source->cubin = compilation.cubin;
    job->header = read_report(compilation.log);
    if (job->cache_path) attempt(write_entry, job, &ignored);
  }
  source->spills = job->header.spills;
  source->starved = job->header.registers && (int)job->header.registers < source->least_registers;
  if (!batch->use) report_progress(compiler->options->reporter, "compiling kernels", ++batch->done, batch->jobs.count);
  job->done = true;
  if (!batch->use || !pthread_equal(pthread_self(), batch->caller)) return;
  while (batch->first_undone < batch->jobs.count && batch->jobs.items[batch->first_undone].done) ++batch->first_undone;
  if (batch->first_undone < batch->jobs.count)
    batch->use(batch->argument, batch->jobs.items[batch->first_undone].place);
}

void compiler_run(Compiler *compiler, KernelSource *const *sources, int count) {
  compiler_run_and_use(compiler, sources, count, NULL, NULL);
}

void compiler_run_and_use(Compiler *compiler, KernelSource *const *sources, int count, CompiledUser use,
                          void *argument) {
  Arena *scratch = arena_open();
  Batch batch = {.compiler = compiler, .caller = pthread_self(), .argument = argument};
  if (parallel_width() > 1) batch.use = use;
  Table queued = {.arena = scratch};
  const char *folder = compiler->options->cache_folder;
  for (int i = 0; i < count; ++i) {
    KernelSource *source = sources[i];
    if (source->cubin.size || table_get_pointer(&queued, source)) continue;
    table_put_pointer(&queued, source, source);
    const Digest key = compiler_key(compiler, source);
    const Bytes *adopted = table_get(&compiler->adopted, &key, sizeof key);
    if (adopted) {
      source->cubin = *adopted;
      continue;
    }
    const char *stem = arena_printf(scratch, "%s-%016" PRIx64 "%016" PRIx64, source->name, key.high, key.low);
    vec_push(scratch, &batch.jobs,
             (Job){.source = source,
                   .arena = arena_child(compiler->arena),
                   .stem = stem,
                   .cache_path = folder ? arena_printf(scratch, "%s/kernels/%s", folder, stem) : NULL,
                   .place = i});
  }
  const double start = seconds_now();
  parallel_for(batch.jobs.count, run_job, &batch);
  if (batch.jobs.count)
    report_log(compiler->options->reporter, FERRULE_LOG_VERBOSE, "compiled or found %d kernels in %.2f s",
               batch.jobs.count, seconds_now() - start);
  arena_close(scratch);
  if (use) use(argument, count);
}
