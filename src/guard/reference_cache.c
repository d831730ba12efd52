// The reference's outputs and trace, from the cache or from a run. An entry is the trace and then each output's
// elements, behind a digest of them all. Its name covers everything that decides them. The cache only saves time:
// whatever goes wrong with it is ignored, and a miss is always confirmed by a real run.
#include <inttypes.h>
#include <sys/stat.h>

#include "base/parallel.h"
#include "guard/reference.h"
#include "runner/shapes.h"
#include "runner/tensors.h"

#define LEAST_CACHED_OPERATIONS 2e9
enum { MOST_CACHED_BYTES = 256 << 20, TRACE_PARTS = 4 };

typedef struct Entry {
  Arena *arena;
  Case *c;
  Bindings *bindings;
  const char *folder, *path;
} Entry;

static void trace_parts(const Case *c, Bytes parts[TRACE_PARTS]) {
  const Module *module = c->subject->reference;
  const Trace *trace = &c->trace;
  parts[0] = (Bytes){(const uint8_t *)&trace->operations, sizeof trace->operations};
  parts[1] = (Bytes){trace->bodies_run, (size_t)module->node_count};
  parts[2] =
      (Bytes){(const uint8_t *)trace->magnitudes, trace->magnitudes ? (size_t)module->value_count * sizeof(float) : 0};
  parts[3] = (Bytes){(const uint8_t *)trace->late_sizes.items, (size_t)trace->late_sizes.count * sizeof(int64_t)};
}

// What the key stands for by digests, which are made in parallel.
typedef struct Contents {
  Vec(Bytes) pieces;
  Digest *digests;
} Contents;

static void digest_piece(void *argument, int64_t index) {
  const Contents *contents = argument;
  contents->digests[index] = digest_of(contents->pieces.items[index].data, contents->pieces.items[index].size);
}

// External data is not in the model's own digest.
static void add_constants(Arena *arena, Contents *contents, const Graph *graph, Bindings *bindings) {
  for_each_node (node, graph) {
    for (int b = 0; b < 2; ++b)
      if (node->bodies[b]) add_constants(arena, contents, node->bodies[b], bindings);
    if (node->op != OP_CONSTANT) continue;
    const HostTensor tensor =
        tensor_of_port(&(Port){.type = node->outputs[0]->type, .shape = node->outputs[0]->shape}, bindings);
    vec_push(arena, &contents->pieces, (Bytes){node->as.constant.data, host_tensor_bytes(&tensor)});
  }
}

static Digest entry_key(Arena *arena, const Job *job, const Entry *entry) {
  const Module *module = entry->c->subject->reference;
  Text key = {.arena = arena};
  text_printf(&key, "%s %d %d %d %d %d ", FERRULE_VERSION, TRACE_PARTS, module->node_count, module->value_count,
              job->may_use_fp16, job->options->unchecked);
  text_append(&key, &job->model.identity, sizeof job->model.identity);
  vec_each (port, &job->options->port_types) text_printf(&key, "%d %s=%d;", port->side, port->name, port->type);
  Contents contents = {0};
  add_constants(arena, &contents, module->graph, entry->bindings);
  for (int i = 0; i < module->signature.inputs.count; ++i) {
    const HostTensor *input = &entry->c->inputs[i];
    text_printf(&key, "%s;", tensor_spell_shape(arena, input));
    vec_push(arena, &contents.pieces, (Bytes){input->data, host_tensor_bytes(input)});
  }
  contents.digests = arena_new(arena, Digest, contents.pieces.count);
  parallel_for(contents.pieces.count, digest_piece, &contents);
  text_append(&key, contents.digests, (size_t)contents.pieces.count * sizeof(Digest));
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
  Bytes parts[TRACE_PARTS];
  const void *traced[TRACE_PARTS];
  trace_parts(entry->c, parts);
  for (int i = 0; i < TRACE_PARTS; ++i) traced[i] = take(&rest, parts[i].size);
  Expected *expected = arena_new(entry->arena, Expected, module->signature.outputs.count);
  for (int i = 0; i < module->signature.outputs.count; ++i) {
    HostTensor tensor = tensor_of_port(&module->signature.outputs.items[i], entry->bindings);
    tensor.data = (void *)take(&rest, host_tensor_bytes(&tensor));
    expected[i] = (Expected){tensor_clone(entry->arena, &tensor),
                             concat_parts(entry->arena, graph_output(module->graph)->inputs[i], entry->bindings), NULL};
  }
  for (int i = 0; i < TRACE_PARTS; ++i)
    if (parts[i].size) memcpy((void *)parts[i].data, traced[i], parts[i].size);
  entry->c->expected = expected;
  arena_close(scratch);
}

static void write_entry(void *argument) {
  const Entry *entry = argument;
  Arena *scratch = arena_open();
  Text content = {.arena = scratch};
  Bytes parts[TRACE_PARTS];
  trace_parts(entry->c, parts);
  for (int i = 0; i < TRACE_PARTS; ++i)
    if (parts[i].size) text_append(&content, parts[i].data, parts[i].size);
  for (int i = 0; i < entry->c->subject->reference->signature.outputs.count; ++i)
    text_append(&content, entry->c->expected[i].tensor.data, host_tensor_bytes(&entry->c->expected[i].tensor));
  const Digest digest = digest_of(text_string(&content), content.length);
  const Bytes pieces[] = {{(const uint8_t *)&digest, sizeof digest},
                          {(const uint8_t *)text_string(&content), content.length}};
  file_replace_private(entry->path, pieces, COUNT_OF(pieces));
  arena_close(scratch);
}

// No key could cover a plugin's code.
static bool has_plugin(const Graph *graph) {
  for_each_node (node, graph) {
    if (node->op == OP_PLUGIN) return true;
    for (int b = 0; b < 2 && node->bodies[b]; ++b)
      if (has_plugin(node->bodies[b])) return true;
  }
  return false;
}

// A GPU runs the reference in about the time that its key would take.
static bool worth_caching(const Job *job, const Module *module, Bindings *bindings) {
  const Cost cost = cost_of(module, bindings);
  if (!cost.valid || cost.operations < LEAST_CACHED_OPERATIONS || has_plugin(module->graph) ||
      runner_gpu_is_worth(job->gpu, cost.operations, 0))
    return false;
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
  c->trace = trace_create(arena, job, module);
  if (job->cache_folder && worth_caching(job, module, entry.bindings)) {
    const Digest key = entry_key(scratch, job, &entry);
    entry.folder = arena_printf(scratch, "%s/reference", job->cache_folder);
    chmod(entry.folder, S_IRWXU); // it holds results of the user's data, whoever made it
    entry.path = arena_printf(scratch, "%s/%016" PRIx64 "%016" PRIx64, entry.folder, key.high, key.low);
  }
  Error error;
  c->cached = entry.path && may_read_cache && attempt(read_entry, &entry, &error);
  if (!c->cached) {
    reference_run_traced(arena, job, c);
    if (entry.path && !attempt(write_entry, &entry, &error))
      report_log(job->options->reporter, FERRULE_LOG_VERBOSE, "the reference's result is not cached: %s",
                 error.message);
  }
  arena_close(scratch);
}
