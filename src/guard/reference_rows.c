// A batch of 256 costs the host 256 times what one picture does. So the model is imported again for a batch of three,
// and the engine gets those three rows over and over, in an irregular order. Nothing proves that the model treats its
// rows apart: if it does not, the engine misses, and the guard then runs the whole batch.
#include "guard/reference.h"
#include "runner/tensors.h"

enum { ROWS = 3 };

static int64_t row_at(int64_t position) {
  uint64_t state = (uint64_t)position;
  return position < ROWS ? position : (int64_t)(random_next(&state) % ROWS);
}

static void repeat_rows(void *to, const void *from, size_t row_bytes, int64_t batch) {
  for (int64_t i = 0; i < batch; ++i)
    memcpy((char *)to + (size_t)i * row_bytes, (const char *)from + (size_t)row_at(i) * row_bytes, row_bytes);
}

// The first extent of the largest input.
static int64_t batch_of(const Case *c) {
  const HostTensor *largest = NULL;
  for (int i = 0; i < c->subject->reference->signature.inputs.count; ++i)
    if (!largest || host_tensor_count(&c->inputs[i]) > host_tensor_count(largest)) largest = &c->inputs[i];
  return largest && largest->rank > 1 ? largest->dims[0] : 0;
}

// True if `whole` is `part` with `batch` rows for its three, or has the same shape.
static bool scales(HostTensor part, const HostTensor *whole, int64_t batch) {
  if (tensor_same_shape(&part, whole)) return true;
  if (!part.rank || part.dims[0] % ROWS) return false;
  part.dims[0] = checked_mul(part.dims[0] / ROWS, batch);
  return tensor_same_shape(&part, whole);
}

static void require_scaling_outputs(Arena *arena, const Case *whole, const Case *part, int64_t batch) {
  const Signature *large = &whole->subject->reference->signature, *small = &part->subject->reference->signature;
  Bindings *large_bindings = bindings_create(arena), *small_bindings = bindings_create(arena);
  signature_bind(large, whole->profile, whole->inputs, large_bindings);
  signature_bind(small, 0, part->inputs, small_bindings);
  for (int i = 0; i < large->outputs.count; ++i) {
    const HostTensor output = tensor_of_port(&large->outputs.items[i], large_bindings);
    if (shape_is_late(&large->outputs.items[i].shape) ||
        !scales(tensor_of_port(&small->outputs.items[i], small_bindings), &output, batch))
      fail(FERRULE_UNSUPPORTED, "an output does not follow the batch");
  }
}

typedef struct Reducing {
  Arena *arena;
  const Job *job;
  Case *c;
  int64_t batch;
} Reducing;

static void import_rows(void *argument) {
  const Reducing *r = argument;
  const Signature *signature = &r->c->subject->reference->signature;
  const int count = signature->inputs.count;
  Subject *subject = arena_new(r->arena, Subject, 1);
  Case *part = arena_new(r->arena, Case, 1);
  *part = (Case){.subject = subject, .inputs = arena_new(r->arena, HostTensor, count)};
  NamedRange *ranges = arena_new(r->arena, NamedRange, count);
  NamedTensor *sample = arena_new(r->arena, NamedTensor, count);
  for (int i = 0; i < count; ++i) {
    const Port *port = &signature->inputs.items[i];
    if (port->kind != FERRULE_TENSOR) fail(FERRULE_UNSUPPORTED, "an input is not a plain tensor");
    HostTensor input = r->c->inputs[i];
    if (input.rank && input.dims[0] == r->batch) input.dims[0] = ROWS;
    part->inputs[i] = tensor_clone(r->arena, &input);
    sample[i] = (NamedTensor){port->name, part->inputs[i]};
    ranges[i] = (NamedRange){.input = port->name, .range.rank = input.rank};
    for (int axis = 0; axis < input.rank; ++axis)
      ranges[i].range.min[axis] = ranges[i].range.opt[axis] = ranges[i].range.max[axis] = input.dims[axis];
  }
  subject->import =
      (ImportOptions){.ranges = ranges, .range_count = count, .sample = {sample, count}, .override_extents = true};
  subject->reference = job_import(r->arena, r->job, &subject->import);
  require_scaling_outputs(r->arena, r->c, part, r->batch);
  r->c->rows = part;
}

void rows_reduce(Arena *arena, const Job *job, Case *c) {
  Reducing r = {arena, job, c, batch_of(c)};
  Error error;
  if (r.batch <= ROWS + 1 || !job_try(import_rows, &r, &error)) return;
  for (int i = 0; i < c->subject->reference->signature.inputs.count; ++i) {
    const HostTensor *part = &c->rows->inputs[i];
    if (tensor_same_shape(part, &c->inputs[i])) continue;
    c->inputs[i].data = arena_alloc(arena, host_tensor_bytes(&c->inputs[i]), 1);
    repeat_rows(c->inputs[i].data, part->data, host_tensor_bytes(part) / ROWS, r.batch);
  }
}

int64_t rows_take(Case *part, const Case *whole, int64_t first) {
  const int64_t batch = batch_of(whole), start = min_i64(first, batch - ROWS);
  for (int i = 0; i < whole->subject->reference->signature.inputs.count; ++i) {
    const size_t bytes = host_tensor_bytes(&part->inputs[i]);
    if (tensor_same_shape(&part->inputs[i], &whole->inputs[i])) continue;
    memcpy(part->inputs[i].data, (const char *)whole->inputs[i].data + (size_t)start * (bytes / ROWS), bytes);
  }
  return start + ROWS < batch ? start + ROWS : 0;
}

void rows_expand(Arena *arena, Case *c) {
  const Signature *signature = &c->subject->reference->signature;
  const int64_t batch = batch_of(c);
  Bindings *bindings = bindings_create(arena);
  signature_bind(signature, c->profile, c->inputs, bindings);
  c->expected = arena_copy(arena, c->rows->expected, (size_t)signature->outputs.count * sizeof(Expected));
  for (int i = 0; i < signature->outputs.count; ++i) {
    const HostTensor *part = &c->rows->expected[i].tensor;
    HostTensor whole = tensor_of_port(&signature->outputs.items[i], bindings);
    if (tensor_same_shape(part, &whole)) continue;
    whole.data = arena_alloc(arena, host_tensor_bytes(&whole), 1);
    repeat_rows(whole.data, part->data, host_tensor_bytes(part) / ROWS, batch);
    c->expected[i] =
        (Expected){whole, concat_parts(arena, graph_output(c->subject->reference->graph)->inputs[i], bindings), NULL};
  }
}
