// The reference's outputs and magnitudes, from the cache or from a run. An entry is the magnitudes and then each
// output's elements, behind a digest of them all. Its name covers everything that decides those sizes. The cache only
// saves time: whatever goes wrong with it is ignored, and a miss is always confirmed by a real run.
#include <inttypes.h>
#include <math.h>

#include "base/parallel.h"
#include "guard/reference.h"
#include "runner/shapes.h"
#include "runner/tensors.h"

#define LEAST_CACHED_OPERATIONS 2e9
enum { MOST_CACHED_BYTES = 256 << 20, SCAN_CHUNK = 1 << 18, SCAN_LANES = 16 };

// ---- Magnitudes ----

typedef struct Scan {
  const float *data;
  int64_t count;
  float *largest; // of each chunk
} Scan;

// A NaN fails every comparison, and so is left out.
static void scan_chunk(void *argument, int64_t chunk) {
  const Scan *scan = argument;
  const float *data = scan->data + chunk * SCAN_CHUNK;
  const int64_t count = min_i64(SCAN_CHUNK, scan->count - chunk * SCAN_CHUNK);
  float lanes[SCAN_LANES] = {0}, largest = 0;
  int64_t i = 0;
  for (; i + SCAN_LANES <= count; i += SCAN_LANES)
    for (int k = 0; k < SCAN_LANES; ++k) lanes[k] = fabsf(data[i + k]) > lanes[k] ? fabsf(data[i + k]) : lanes[k];
  for (; i < count; ++i) largest = fmaxf(largest, fabsf(data[i]));
  for (int k = 0; k < SCAN_LANES; ++k) largest = fmaxf(largest, lanes[k]);
  scan->largest[chunk] = largest;
}

static bool wants_magnitude(void *user, const Value *value) {
  (void)user;
  const Value *source = value;
  while (value_is(source, OP_VIEW)) source = source->node->inputs[0];
  return value->name && value->type == DTYPE_F32 && !value_is(source, OP_CONSTANT);
}

static void observe_magnitude(void *user, const Value *value, const HostTensor *tensor) {
  Arena *scratch = arena_open();
  const int64_t count = host_tensor_count(tensor), chunks = ceil_div(count, SCAN_CHUNK);
  Scan scan = {tensor->data, count, arena_new(scratch, float, chunks)};
  parallel_for(chunks, scan_chunk, &scan);
  double *magnitude = (double *)user + value->id;
  for (int64_t i = 0; i < chunks; ++i) *magnitude = fmax(*magnitude, scan.largest[i]);
  arena_close(scratch);
}

// ---- Entries ----

typedef struct Entry {
  Arena *arena;
  Case *c;
  Bindings *bindings;
  const char *folder, *path;
  size_t magnitude_bytes;
} Entry;

static void add_digest(Text *key, const void *bytes, size_t size) {
  const Digest digest = digest_of(bytes, size);
  text_append(key, &digest, sizeof digest);
}

// External data is not in the model's own digest.
static void add_constants(Text *key, const Graph *graph, Bindings *bindings) {
  for_each_node (node, graph) {
    for (int b = 0; b < 2; ++b)
      if (node->bodies[b]) add_constants(key, node->bodies[b], bindings);
    if (node->op != OP_CONSTANT) continue;
    const HostTensor tensor =
        tensor_of_port(&(Port){.type = node->outputs[0]->type, .shape = node->outputs[0]->shape}, bindings);
    add_digest(key, node->as.constant.data, host_tensor_bytes(&tensor));
  }
}

static Digest entry_key(Arena *arena, const Job *job, const Entry *entry) {
  const Module *module = entry->c->subject->reference;
  Text key = {.arena = arena};
  text_printf(&key, "%s %d %d %zu ", FERRULE_VERSION, module->node_count, module->value_count, entry->magnitude_bytes);
  text_append(&key, &job->model.identity, sizeof job->model.identity);
  vec_each (port, &job->options->port_types) text_printf(&key, "%d %s=%d;", port->side, port->name, port->type);
  add_constants(&key, module->graph, entry->bindings);
  for (int i = 0; i < module->signature.inputs.count; ++i) {
    const HostTensor *input = &entry->c->inputs[i];
    text_printf(&key, "%s;", tensor_spell_shape(arena, input));
    add_digest(&key, input->data, host_tensor_bytes(input));
  }
  return digest_of(key.chars, key.length);
}

static const void *take(Bytes *rest, size_t size) {
  if (size > rest->size) fail(FERRULE_IO_ERROR, "the entry is cut short");
  rest->data += size;
  rest->size -= size;
  return rest->data - size;
}

static void read_entry(void *argument) {
  const Entry *entry = argument;
  const Module *module = entry->c->subject->reference;
  Arena *scratch = arena_open();
  Bytes rest = file_map(scratch, entry->path);
  const void *stored = take(&rest, sizeof(Digest));
  const Digest digest = digest_of(rest.data, rest.size);
  if (memcmp(stored, &digest, sizeof digest) != 0) fail(FERRULE_IO_ERROR, "the entry is damaged");
  const void *magnitudes = take(&rest, entry->magnitude_bytes);
  Expected *expected = arena_new(entry->arena, Expected, module->signature.outputs.count);
  for (int i = 0; i < module->signature.outputs.count; ++i) {
    HostTensor tensor = tensor_of_port(&module->signature.outputs.items[i], entry->bindings);
    tensor.data = (void *)take(&rest, host_tensor_bytes(&tensor));
    expected[i] = (Expected){tensor_clone(entry->arena, &tensor),
                             concat_parts(entry->arena, graph_output(module->graph)->inputs[i], entry->bindings)};
  }
  if (entry->magnitude_bytes) memcpy(entry->c->magnitudes, magnitudes, entry->magnitude_bytes);
  entry->c->expected = expected;
  arena_close(scratch);
}

static void write_entry(void *argument) {
  const Entry *entry = argument;
  Arena *scratch = arena_open();
  Text content = {.arena = scratch};
  if (entry->magnitude_bytes) text_append(&content, entry->c->magnitudes, entry->magnitude_bytes);
  for (int i = 0; i < entry->c->subject->reference->signature.outputs.count; ++i)
    text_append(&content, entry->c->expected[i].tensor.data, host_tensor_bytes(&entry->c->expected[i].tensor));
  const Digest digest = digest_of(text_string(&content), content.length);
  const Bytes pieces[] = {{(const uint8_t *)&digest, sizeof digest},
                          {(const uint8_t *)text_string(&content), content.length}};
  folder_create(entry->folder);
  file_replace(entry->path, pieces, COUNT_OF(pieces), false);
  arena_close(scratch);
}

static bool worth_caching(const Module *module, Bindings *bindings) {
  const Cost cost = cost_of(module, bindings);
  if (!cost.valid || cost.operations < LEAST_CACHED_OPERATIONS) return false;
  size_t bytes = 0;
  vec_each (port, &module->signature.outputs) {
    if (shape_is_late(&port->shape)) return false;
    const HostTensor tensor = tensor_of_port(port, bindings);
    bytes += host_tensor_bytes(&tensor);
  }
  return bytes <= MOST_CACHED_BYTES;
}

void reference_compute(Arena *arena, const Job *job, Case *c, bool may_read_cache) {
  const Module *module = c->subject->reference;
  Arena *scratch = arena_open();
  Entry entry = {.arena = arena, .c = c, .bindings = bindings_create(scratch)};
  signature_bind(&module->signature, c->profile, c->inputs, entry.bindings);
  EvalOptions options = {0};
  if (job->place != ON_CPU) {
    c->magnitudes = arena_new(arena, double, module->value_count);
    for (int i = 0; i < module->value_count; ++i) c->magnitudes[i] = -1;
    entry.magnitude_bytes = (size_t)module->value_count * sizeof(double);
    options = (EvalOptions){.observe = observe_magnitude, .wants = wants_magnitude, .user = c->magnitudes};
  }
  if (job->cache_folder && worth_caching(module, entry.bindings)) {
    const Digest key = entry_key(scratch, job, &entry);
    entry.folder = arena_printf(scratch, "%s/reference", job->cache_folder);
    entry.path = arena_printf(scratch, "%s/%016" PRIx64 "%016" PRIx64, entry.folder, key.high, key.low);
  }
  Error error;
  c->cached = entry.path && may_read_cache && attempt(read_entry, &entry, &error);
  if (!c->cached) {
    c->expected = reference_run(arena, job, c, options);
    if (entry.path && !attempt(write_entry, &entry, &error))
      report_log(job->options->reporter, FERRULE_LOG_VERBOSE, "the reference's result is not cached: %s",
                 error.message);
  }
  arena_close(scratch);
}
