// From sections to a plan. This checks what decoding itself relies on, and plan_validate checks the rest.
#include <limits.h>

#include "plan/format.h"

typedef struct Reader {
  const EngineFile *file;
  Arena *arena;
  Plan *plan;
  Decoder in;
  SizeTable sizes;
  Vec(const Label *) labels;
  int version;
} Reader;

static int read_int(Reader *reader) { return get_bounded(&reader->in, INT_MIN, INT_MAX, "number"); }
static bool read_flag(Reader *reader) { return get_bounded(&reader->in, 0, 1, "flag"); }
static Size read_size(Reader *reader) { return get_size(&reader->sizes, &reader->in); }

// Reads a count, and pushes that many values of the expression.
#define read_list(reader, vec, ...)                                                                                    \
  for (int left_ = get_count(&(reader)->in); left_; --left_) vec_push((reader)->arena, vec, __VA_ARGS__)

static Address read_address(Reader *reader) {
  const int buffer = read_int(reader);
  return (Address){buffer, read_size(reader)};
}

static Port read_port(Reader *reader) {
  Port port = {.name = get_string(&reader->in)};
  port.type = get_bounded(&reader->in, 0, DTYPE_END, "element type");
  port.kind = get_bounded(&reader->in, FERRULE_TENSOR, FERRULE_OPTIONAL_SEQUENCE, "kind of value");
  port.shape.rank = get_bounded(&reader->in, 0, MAX_RANK, "rank");
  for (int axis = 0; axis < port.shape.rank; ++axis) port.shape.dims[axis] = read_size(reader);
  return port;
}

static ShapeRange *read_profile(Reader *reader, int input_count) {
  ShapeRange *ranges = arena_new(reader->arena, ShapeRange, input_count);
  for (ShapeRange *range = ranges; range < ranges + input_count; ++range) {
    range->rank = get_bounded(&reader->in, 0, MAX_RANK, "rank");
    for (int axis = 0; axis < range->rank; ++axis) {
      range->min[axis] = get_int(&reader->in);
      range->opt[axis] = get_int(&reader->in);
      range->max[axis] = get_int(&reader->in);
    }
  }
  return ranges;
}

static ShapeLimit read_limit(Reader *reader, const Signature *signature) {
  ShapeLimit limit = {.profile = get_bounded(&reader->in, 0, signature->profiles.count - 1, "limit of a shape")};
  limit.input = get_bounded(&reader->in, 0, signature->inputs.count - 1, "limit of a shape");
  limit.axis = get_bounded(&reader->in, 0, signature->inputs.items[limit.input].shape.rank - 1, "limit of a shape");
  limit.upper = read_flag(reader);
  limit.asked = get_int(&reader->in);
  limit.reason = get_string(&reader->in);
  expect(limit.reason, "limit of a shape");
  return limit;
}

static StatePart read_part(Reader *reader, const Signature *signature) {
  const char *what = "part of the state";
  StatePart part = {.kind = get_bounded(&reader->in, STATE_REPLACED, STATE_KEPT, what)};
  part.input = get_bounded(&reader->in, 0, signature->inputs.count - 1, what);
  part.output = get_bounded(&reader->in, 0, signature->outputs.count - 1, what);
  const Port *input = &signature->inputs.items[part.input], *output = &signature->outputs.items[part.output];
  part.axis = get_bounded(&reader->in, part.kind == STATE_GROWING ? 0 : -1, input->shape.rank - 1, what);
  expect(input->type == output->type && shape_same(&input->shape, &output->shape), what);
  expect(part.kind != STATE_GROWING || size_as_symbol(input->shape.dims[part.axis]), what);
  expect(part.kind != STATE_LENGTHS || (input->type == DTYPE_I64 && input->shape.rank == 1), what);
  return part;
}

static const StateLayout *read_state(Reader *reader, const Signature *signature) {
  StateLayout state = {.resident = true};
  read_list(reader, &state.parts, read_part(reader, signature));
  if (!state.parts.count) return NULL;
  state.appended = read_size(reader);
  state.mask = get_bounded(&reader->in, -1, signature->inputs.count - 1, "state");
  state.started = get_bounded(&reader->in, -1, signature->inputs.count - 1, "state");
  return arena_copy(reader->arena, &state, sizeof state);
}

static void read_signature(Reader *reader, Signature *signature) {
  read_list(reader, &signature->inputs, read_port(reader));
  read_list(reader, &signature->outputs, read_port(reader));
  read_list(reader, &signature->profiles, read_profile(reader, signature->inputs.count));
  signature->run_counter = get_symbol(&reader->sizes, &reader->in);
  if (reader->version >= 2) read_list(reader, &signature->limits, read_limit(reader, signature));
  if (reader->version >= 2) signature->state = read_state(reader, signature);
}

static const char *read_text(Reader *reader) {
  const char *text = get_string(&reader->in);
  return text ? text : "";
}

static const Label *read_label(Reader *reader) {
  const int number = get_bounded(&reader->in, 0, reader->labels.count + 1, "label");
  if (number <= reader->labels.count) return number ? reader->labels.items[number - 1] : NULL;
  Label *label = arena_new(reader->arena, Label, 1);
  label->tactic = get_string(&reader->in);
  label->configuration = get_string(&reader->in);
  read_list(reader, &label->nodes, read_text(reader));
  read_list(reader, &label->inputs, read_text(reader));
  read_list(reader, &label->outputs, read_text(reader));
  label->operations = read_size(reader);
  label->bytes = read_size(reader);
  const int64_t bits = get_int(&reader->in);
  memcpy(&label->microseconds, &bits, sizeof bits);
  vec_push(reader->arena, &reader->labels, label);
  return label;
}

static const TensorMap *read_tensor_map(Reader *reader) {
  TensorMap *map = arena_new(reader->arena, TensorMap, 1);
  map->base = read_address(reader);
  map->element_bytes = read_int(reader);
  map->rank = get_bounded(&reader->in, 1, COUNT_OF(map->extents), "rank of a tensor map");
  map->round_to_tf32 = read_flag(reader);
  map->swizzle_bytes = read_int(reader);
  map->im2col = read_flag(reader);
  for (int axis = 0; axis < map->rank; ++axis) {
    map->extents[axis] = read_size(reader);
    if (axis) map->strides[axis] = read_size(reader);
    map->element_strides[axis] = read_int(reader);
    map->box[axis] = read_int(reader);
  }
  for (int axis = 0; map->im2col && axis < map->rank - 2; ++axis) {
    map->lower_corner[axis] = read_size(reader);
    map->upper_corner[axis] = read_size(reader);
  }
  return map;
}

static Argument read_argument(Reader *reader) {
  Argument argument = {.kind = get_bounded(&reader->in, ARGUMENT_ADDRESS, ARGUMENT_TENSOR_MAP, "kind of argument")};
  argument.position = read_int(reader);
  if (argument.kind == ARGUMENT_I32 || argument.kind == ARGUMENT_I64) {
    argument.value = read_size(reader);
    return argument;
  }
  argument.access = get_bounded(&reader->in, 0, ACCESS_BOTH, "access");
  if (argument.kind == ARGUMENT_ADDRESS)
    argument.address = read_address(reader);
  else
    argument.map = read_tensor_map(reader);
  return argument;
}

static void read_launch(Reader *reader, Launch *launch) {
  launch->kernel = read_int(reader);
  for (int axis = 0; axis < 3; ++axis) launch->grid[axis] = read_size(reader);
  launch->threads = read_int(reader);
  launch->shared_bytes = read_int(reader);
  launch->cluster = read_int(reader);
  launch->overlaps = read_flag(reader);
  launch->cooperative = reader->version >= 2 && get_bounded(&reader->in, 0, 1, "flag");
  launch->argument_bytes = read_int(reader);
  read_list(reader, &launch->arguments, read_argument(reader));
}

static DType read_type(Reader *reader) {
  const int type = read_int(reader);
  expect(dtype_is_valid(type), "element type");
  return (DType)type;
}

static ferrule_tensor read_attribute(Reader *reader) {
  ferrule_tensor attribute = {.name = read_text(reader)};
  attribute.dtype = (ferrule_dtype)read_type(reader);
  attribute.rank = get_bounded(&reader->in, 0, MAX_RANK, "rank");
  int64_t *dims = arena_new(reader->arena, int64_t, attribute.rank), bytes = dtype_bytes((DType)attribute.dtype);
  for (int axis = 0; axis < attribute.rank; ++axis) {
    dims[axis] = get_bounded(&reader->in, 0, INT_MAX, "extent of an attribute");
    bytes = checked_mul(bytes, dims[axis]);
  }
  expect(bytes <= reader->in.end - reader->in.cursor, "size of an attribute");
  attribute.dims = dims;
  // One byte more, since a string ends in a zero.
  attribute.data = memcpy(arena_alloc(reader->arena, (size_t)bytes + 1, 1), reader->in.cursor, (size_t)bytes);
  reader->in.cursor += bytes;
  return attribute;
}

static ExternalTensor read_external_tensor(Reader *reader) {
  ExternalTensor tensor = {.type = read_type(reader)};
  tensor.shape.rank = get_bounded(&reader->in, 0, MAX_RANK, "rank");
  for (int axis = 0; axis < tensor.shape.rank; ++axis) tensor.shape.dims[axis] = read_size(reader);
  tensor.address = read_address(reader);
  return tensor;
}

static const External *read_external(Reader *reader) {
  External *external = arena_new(reader->arena, External, 1);
  external->use.domain = read_text(reader);
  external->use.op_type = read_text(reader);
  external->use.version = read_int(reader);
  read_list(reader, &external->use.attributes, read_attribute(reader));
  read_list(reader, &external->tensors, read_external_tensor(reader));
  external->input_count = get_bounded(&reader->in, 0, external->tensors.count, "number of a plugin's inputs");
  return external;
}

static void read_block(Reader *reader, Block *block, int depth);

static Step *read_step(Reader *reader, int depth) {
  Step *step = arena_new(reader->arena, Step, 1);
  const StepKind kind = step->kind = get_bounded(&reader->in, STEP_LAUNCH, STEP_SWAP, "kind of step");
  step->label = read_label(reader);
  if (reader->version >= 2) {
    step->lane = get_bounded(&reader->in, 0, MOST_STEP_LANES - 1, "lane");
    read_list(reader, &step->after, read_int(reader));
  }
  if (kind == STEP_LAUNCH) read_launch(reader, &step->launch);
  if (kind == STEP_EXTERNAL) step->external = read_external(reader);
  if (kind == STEP_COPY || kind == STEP_FILL || kind == STEP_ALLOCATE || kind == STEP_EXTERNAL || kind == STEP_SWAP)
    step->to = read_address(reader);
  if (kind == STEP_COPY || kind == STEP_READ || kind == STEP_SWAP) step->from = read_address(reader);
  if (kind == STEP_READ && reader->version >= 2) step->type = get_bounded(&reader->in, 0, DTYPE_END, "element type");
  expect(!step->type || step->type == DTYPE_BOOL || step->type == DTYPE_I32, "element type");
  if (kind == STEP_READ || kind == STEP_BIND || kind == STEP_PROCESSORS) {
    for (int left = get_count(&reader->in); left; --left) {
      vec_push(reader->arena, &step->symbols, get_symbol(&reader->sizes, &reader->in));
      if (kind == STEP_BIND) vec_push(reader->arena, &step->values, read_size(reader));
    }
  } else if (kind != STEP_LAUNCH) {
    step->size = read_size(reader);
  }
  if (kind == STEP_CHECK) step->message = get_string(&reader->in);
  if (kind == STEP_IF || kind == STEP_WHILE) read_block(reader, &step->bodies[0], depth + 1);
  if (kind == STEP_IF) read_block(reader, &step->bodies[1], depth + 1);
  return step;
}

static void read_block(Reader *reader, Block *block, int depth) {
  expect(depth <= MOST_BLOCK_DEPTH, "depth of blocks");
  read_list(reader, &block->steps, read_step(reader, depth));
}

static Buffer read_buffer(Reader *reader) {
  Buffer buffer = {.kind = get_bounded(&reader->in, BUFFER_INPUT, BUFFER_REPORT, "kind of buffer")};
  buffer.index = read_int(reader);
  buffer.bytes = read_size(reader);
  read_list(reader, &buffer.above, read_int(reader));
  return buffer;
}

// What is left of a section of blobs. One that plan_to_sections made has two pieces for each: itself, and its padding.
typedef struct Blobs {
  Bytes whole;
  const Bytes *pieces, *end;
} Blobs;

static Blobs blobs_of(const EngineFile *file, const char *name) {
  vec_each (section, &file->sections) {
    const Pieces *content = &section->content;
    if (strcmp(section->name, name) != 0) continue;
    if (content->count == 1) return (Blobs){.whole = content->items[0]};
    return content->count ? (Blobs){.pieces = content->items, .end = content->items + content->count} : (Blobs){0};
  }
  expect(false, "set of sections");
  return (Blobs){0};
}

// Reads a size, and takes that many bytes and their padding.
static Bytes read_blob(Reader *reader, Blobs *blobs) {
  const int64_t size = get_int(&reader->in);
  if (blobs->pieces != blobs->end) {
    ensure(blobs->pieces->size == (size_t)size);
    blobs->pieces += 2;
    return blobs->pieces[-2];
  }
  Bytes *rest = &blobs->whole;
  expect(size >= 0 && (uint64_t)round_up(size, BLOB_ALIGNMENT) <= rest->size, "size of a kernel or a weight");
  const Bytes blob = {rest->data, (size_t)size};
  const size_t padded = (size_t)round_up(size, BLOB_ALIGNMENT);
  *rest = (Bytes){rest->data + padded, rest->size - padded};
  return blob;
}

static Kernel read_kernel(Reader *reader, Blobs *blobs) {
  const char *name = get_string(&reader->in);
  return (Kernel){name, read_blob(reader, blobs)};
}

static void read_plan(void *argument) {
  Reader *reader = argument;
  Plan *plan = reader->plan;
  Blobs kernels = blobs_of(reader->file, "kernels"), weights = blobs_of(reader->file, "weights");
  reader->version = read_int(reader);
  if (reader->version < 1 || reader->version > PLAN_VERSION)
    fail(FERRULE_INVALID_ENGINE,
         "the engine's plan has version %d, and Ferrule " FERRULE_VERSION
         " reads versions 1 to %d: use a later release",
         reader->version, PLAN_VERSION);
  reader->sizes = get_size_table(&reader->in, plan->sizes);
  plan->arch = read_int(reader);
  read_signature(reader, &plan->signature);
  read_list(reader, &plan->kernels, read_kernel(reader, &kernels));
  read_list(reader, &plan->weights, read_blob(reader, &weights));
  read_list(reader, &plan->buffers, read_buffer(reader));
  read_list(reader, &plan->arena_order, read_int(reader));
  read_block(reader, &plan->main, 0);
  if (reader->version >= 2) read_list(reader, &plan->faults, get_string(&reader->in));
  expect(reader->in.cursor == reader->in.end && !kernels.whole.size && !weights.whole.size, "length");
  plan_validate(plan);
}

Plan *plan_from_sections(const EngineFile *file) {
  const Bytes section = engine_file_find(file, "plan");
  if (!section.data) return NULL;
  Plan *plan = arena_new(file->arena, Plan, 1);
  *plan = (Plan){.arena = file->arena, .sizes = size_pool_create(file->arena)};
  Reader reader = {
      .file = file, .arena = file->arena, .plan = plan, .in = {file->arena, section.data, section.data + section.size}};
  Error error;
  if (attempt(read_plan, &reader, &error)) return plan;
  // Arithmetic on sizes fails in words of its own.
  if (error.status == FERRULE_INVALID_ENGINE || error.status == FERRULE_OUT_OF_MEMORY)
    fail(error.status, "%s", error.message);
  fail(FERRULE_INVALID_ENGINE, "the engine's plan is invalid: %s", error.message);
}
