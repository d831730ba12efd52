// Making a state, and changing it between runs.
#include "api/state.h"

#include <inttypes.h>

static const StateLayout *layout_of(const ferrule_state *state) { return state->signature->state; }
static const Port *port_of(const ferrule_state *state, const StatePart *part) {
  return &state->signature->inputs.items[part->input];
}

// ---- Memory on either device ----

static void copy(const ferrule_state *state, void *to, const void *from, size_t bytes, CudaStream stream) {
  if (state->cuda)
    device_copy((uintptr_t)to, (uintptr_t)from, bytes, stream);
  else
    memcpy(to, from, bytes);
}

static void clear(const ferrule_state *state, void *memory, size_t bytes, CudaStream stream) {
  if (state->cuda)
    device_fill((uintptr_t)memory, 0, bytes, stream);
  else
    memset(memory, 0, bytes);
}

static void *allocate(const ferrule_state *state, Arena *arena, size_t bytes) {
  void *memory = state->cuda ? NULL : arena_alloc(arena, bytes + 1, 1);
  const DeviceAddress address = state->cuda ? device_alloc(arena, bytes + 1) : 0;
  if (state->cuda) memcpy((void *)&memory, &address, sizeof memory);
  return memory;
}

void state_reshape_part(ferrule_state *state, HeldPart *part, HostTensor shape, CudaStream stream) {
  const size_t bytes = host_tensor_bytes(&shape);
  const bool grows = !part->memory || bytes > part->room;
  if (grows) {
    Arena *memory = arena_open();
    part->whole.data = allocate(state, memory, bytes);
    arena_keep(memory);
    arena_free(part->memory);
    part->memory = memory;
    part->room = bytes;
  }
  shape.data = part->whole.data;
  part->whole = shape;
  if (state->cuda || !grows) clear(state, shape.data, bytes, stream);
}

size_t held_row_bytes(const HeldPart *part) {
  size_t bytes = (size_t)dtype_bytes(part->whole.type);
  for (int axis = part->row_axis + 1; axis < part->whole.rank; ++axis) bytes *= (size_t)part->whole.dims[axis];
  return bytes;
}

// The axes before that of the rows cut a part into this many stretches, each with every row.
static int64_t stretches_of(const HeldPart *part) {
  int64_t count = 1;
  for (int axis = 0; axis < part->row_axis; ++axis) count *= part->whole.dims[axis];
  return count;
}

static char *row_of(const HeldPart *part, int64_t stretch, int row) {
  const int64_t rows = part->row_axis < 0 ? 1 : part->whole.dims[part->row_axis];
  return (char *)part->whole.data + (size_t)(stretch * rows + row) * held_row_bytes(part);
}

void state_read_lengths(ferrule_state *state, CudaStream stream) {
  const HostTensor *held = state->lengths_part ? &state->lengths_part->whole : NULL;
  if (held && !state->cuda) memcpy(state->lengths, held->data, host_tensor_bytes(held));
  if (held && state->cuda) device_download(state->lengths, (uintptr_t)held->data, host_tensor_bytes(held), stream);
  if (state->cuda) device_wait(stream);
  for (int64_t row = held ? held->dims[0] : state->rows; row < state->rows; ++row)
    state->lengths[row] = state->lengths[0];
  state->may_be_ahead = false;
}

static void write_lengths(const ferrule_state *state, CudaStream stream) {
  const HostTensor *held = state->lengths_part ? &state->lengths_part->whole : NULL;
  if (held && !state->cuda) memcpy(held->data, state->lengths, host_tensor_bytes(held));
  if (held && state->cuda) device_upload((uintptr_t)held->data, state->lengths, host_tensor_bytes(held), stream);
}

// ---- Making one ----

static int axis_with(const Shape *shape, Size extent) {
  for (int axis = 0; axis < (size_is_constant(extent) ? min_i64(shape->rank, 1) : shape->rank); ++axis)
    if (size_same(shape->dims[axis], extent)) return axis;
  return -1;
}

// The rows are the batch: an extent that every part shares with one of the other inputs.
static Size find_row_extent(const Signature *signature) {
  const StateLayout *layout = signature->state;
  const Shape *first = &signature->inputs.items[layout->parts.items[0].input].shape;
  for (int axis = 0; axis < first->rank; ++axis) {
    bool in_parts = true, in_others = false;
    for (int i = 0; i < signature->inputs.count; ++i) {
      const StatePart *part = state_part_of_input(layout, i);
      const bool has = axis_with(&signature->inputs.items[i].shape, first->dims[axis]) >= 0;
      in_parts &= has || !part || part->kind == STATE_LENGTHS;
      in_others |= has && !state_gives_input(layout, i);
    }
    if (in_parts && in_others) return first->dims[axis];
  }
  return size_of(0);
}

static const Symbol *capacity_symbol(const ferrule_state *state) {
  const StatePart *growing = state_part_of_kind(layout_of(state), STATE_GROWING);
  return growing ? size_as_symbol(port_of(state, growing)->shape.dims[growing->axis]) : NULL;
}

void state_bind_extents(const ferrule_state *state, Bindings *bindings, bool keeps_rows) {
  if (capacity_symbol(state)) bindings_set(bindings, capacity_symbol(state), state->capacity);
  if (!keeps_rows && size_as_symbol(state->row_extent))
    bindings_set(bindings, size_as_symbol(state->row_extent), state->rows);
}

static void require_extents(const ferrule_state *state) {
  const int64_t fixed = size_is_constant(state->row_extent) ? max_i64(state->row_extent.constant, 1) : 0;
  if (state->rows < 1) fail(FERRULE_INVALID_ARGUMENT, "a state needs at least one row");
  if (fixed && state->rows != fixed)
    fail(FERRULE_INVALID_ARGUMENT, "a state of %d rows was asked for, but this engine's always has %" PRId64,
         state->rows, fixed);
  const Symbol *capacity = capacity_symbol(state);
  if (capacity && (state->capacity < capacity->min || state->capacity > capacity->max))
    fail(FERRULE_INVALID_ARGUMENT,
         "a capacity of %" PRId64 " was asked for, but the model and the engine's shape ranges allow %" PRId64
         " to %" PRId64,
         state->capacity, capacity->min, capacity->max);
}

static void free_parts(void *argument) {
  const ferrule_state *state = argument;
  for (int i = 0; i < layout_of(state)->parts.count; ++i) arena_free(state->parts[i].memory);
}

static void make_parts(ferrule_state *state) {
  const StateLayout *layout = layout_of(state);
  Bindings *bindings = bindings_create(state->arena);
  signature_bind_point(state->signature, 0, POINT_OPT, bindings);
  state_bind_extents(state, bindings, false);
  state->lengths = arena_new(state->arena, int64_t, state->rows);
  state->parts = arena_new(state->arena, HeldPart, layout->parts.count);
  arena_defer(state->arena, free_parts, state);
  for (int i = 0; i < layout->parts.count; ++i) {
    const Port *port = port_of(state, &layout->parts.items[i]);
    HeldPart *part = &state->parts[i];
    part->row_axis = axis_with(&port->shape, state->row_extent);
    if (layout->parts.items[i].kind == STATE_LENGTHS) state->lengths_part = part;
    state_reshape_part(state, part, tensor_of_port(port, bindings), NULL);
  }
  if (state->cuda) device_wait(NULL);
}

typedef struct Creation {
  ferrule_engine *engine;
  int32_t rows;
  int64_t capacity;
  ferrule_state **state;
} Creation;

static void create(void *argument) {
  const Creation *call = argument;
  api_require(call->engine, "engine");
  api_require((void *)call->state, "state");
  const Engine *engine = call->engine->engine;
  if (!engine->signature->state)
    fail(FERRULE_INVALID_ARGUMENT,
         "the engine has no state: build it with the option state=auto, or with state=INPUT=OUTPUT");
  Arena *arena = arena_open();
  ferrule_state *state = arena_new(arena, ferrule_state, 1);
  *state = (ferrule_state){.arena = arena,
                           .owner = call->engine,
                           .signature = engine->signature,
                           .owners = 1,
                           .rows = call->rows,
                           .row_extent = find_row_extent(engine->signature),
                           .capacity = call->capacity};
  require_extents(state);
  DeviceScope scope;
  if (engine->plan) {
    engine_require_device(engine, call->engine->ordinal);
    device_enter(&scope, state->cuda = device_context(call->engine->ordinal));
  }
  make_parts(state);
  if (engine->plan) device_leave(&scope);
  arena_keep(arena);
  atomic_fetch_add(&call->engine->owners, 1);
  *call->state = state;
}

ferrule_status ferrule_state_create(ferrule_engine *engine, int32_t rows, int64_t capacity, ferrule_state **state) {
  return api_call(create, &(Creation){engine, rows, capacity, state});
}

void ferrule_state_destroy(ferrule_state *state) {
  if (!state || atomic_fetch_sub(&state->owners, 1) > 1) return;
  ferrule_engine *owner = state->owner;
  arena_free(state->arena);
  ferrule_engine_destroy(owner);
}

// ---- Changing one ----

typedef struct Change {
  void (*make)(const struct Change *change);
  ferrule_state *state;
  CudaStream stream;
  const void *given;
  void *result;
} Change;

// Each change starts from the true lengths, and is complete when it returns.
static void make_change(void *argument) {
  const Change *change = argument;
  ferrule_state *state = change->state;
  api_require(state, "state");
  DeviceScope scope;
  if (state->cuda) device_enter(&scope, state->cuda);
  if (state->cuda && device_is_capturing(change->stream))
    fail(FERRULE_INVALID_ARGUMENT, "a state cannot be read or changed while the stream is being captured");
  state_read_lengths(state, change->stream);
  change->make(change);
  if (state->cuda) device_wait(change->stream);
  if (state->cuda) device_leave(&scope);
}

static void give_lengths(const Change *change) {
  api_require(change->result, "lengths");
  memcpy(change->result, change->state->lengths, (size_t)change->state->rows * sizeof(int64_t));
}

ferrule_status ferrule_state_get_lengths(ferrule_state *state, int64_t *lengths, void *stream) {
  return api_call(make_change, &(Change){give_lengths, state, stream, NULL, lengths});
}

static bool starts_from_zeros(const StatePart *part) {
  return part->kind == STATE_REPLACED || part->kind == STATE_UPDATED;
}

static void clear_row(const ferrule_state *state, int row, CudaStream stream) {
  for (int i = 0; i < layout_of(state)->parts.count; ++i) {
    const HeldPart *part = &state->parts[i];
    for (int64_t stretch = 0; starts_from_zeros(&layout_of(state)->parts.items[i]) && stretch < stretches_of(part);
         ++stretch)
      clear(state, row_of(part, stretch, row), held_row_bytes(part), stream);
  }
}

static void reset(const Change *change) {
  ferrule_state *state = change->state;
  for (int row = 0; row < state->rows; ++row) {
    state->lengths[row] = 0;
    clear_row(state, row, change->stream);
  }
  write_lengths(state, change->stream);
  state->has_run = false;
}

ferrule_status ferrule_state_reset(ferrule_state *state, void *stream) {
  return api_call(make_change, &(Change){reset, state, stream, NULL, NULL});
}

static void truncate_rows(const Change *change) {
  ferrule_state *state = change->state;
  const int64_t *lengths = change->given;
  api_require(lengths, "lengths");
  if (!state->lengths_part) fail(FERRULE_INVALID_ARGUMENT, "no part of this state grows, so it can only be reset");
  const StatePart *replaced = state_part_of_kind(layout_of(state), STATE_REPLACED);
  for (int row = 0; row < state->rows; ++row) {
    if (lengths[row] < 0 || lengths[row] > state->lengths[row])
      fail(FERRULE_INVALID_ARGUMENT, "row %d has length %" PRId64 ", so it cannot be truncated to %" PRId64, row,
           state->lengths[row], lengths[row]);
    if (lengths[row] != lengths[0] && state->lengths_part->row_axis < 0)
      fail(FERRULE_INVALID_ARGUMENT, "the rows of this engine have one length: build it with a range of batch sizes");
    if (replaced && lengths[row] && lengths[row] < state->lengths[row])
      fail(FERRULE_INVALID_ARGUMENT, "'%s' keeps no earlier values, so a row can only be truncated to 0",
           port_of(state, replaced)->name);
  }
  for (int row = 0; row < state->rows; ++row)
    if (!(state->lengths[row] = lengths[row])) clear_row(state, row, change->stream);
  write_lengths(state, change->stream);
}

ferrule_status ferrule_state_truncate(ferrule_state *state, const int64_t *lengths, void *stream) {
  return api_call(make_change, &(Change){truncate_rows, state, stream, lengths, NULL});
}

// Row -1 is a spare one.
typedef struct Move {
  int to, from;
} Move;

typedef Vec(Move) Moves;

// A row is overwritten once no other needs it. When only cycles are left, one of their rows steps aside.
static Moves plan_moves(Arena *arena, const int32_t *sources, int rows) {
  int *from = arena_new(arena, int, rows), *readers = arena_new(arena, int, rows);
  Moves moves = {0};
  for (int row = 0; row < rows; ++row)
    if ((from[row] = sources[row]) != row) ++readers[from[row]];
  for (int breaks_cycles = 0; breaks_cycles < 2; ++breaks_cycles)
    for (int start = 0; start < rows; ++start) {
      if (breaks_cycles && from[start] != start) {
        vec_push(arena, &moves, (Move){-1, start});
        readers[start] = 0;
      }
      for (int row = start, next; from[row] != row && !readers[row]; row = next) {
        next = from[row];
        vec_push(arena, &moves, (Move){row, breaks_cycles && next == start ? -1 : next});
        from[row] = row;
        --readers[next];
      }
    }
  return moves;
}

static void reorder(const Change *change) {
  ferrule_state *state = change->state;
  const int32_t *sources = change->given;
  api_require(sources, "sources");
  for (int row = 0; row < state->rows; ++row) api_require_index(sources[row], state->rows, "row");
  Arena *scratch = arena_open();
  const Moves moves = plan_moves(scratch, sources, state->rows);
  const HeldPart *end = state->parts + layout_of(state)->parts.count;
  size_t longest = 0;
  for (const HeldPart *part = state->parts; part < end; ++part)
    longest = (size_t)max_i64((int64_t)longest, (int64_t)held_row_bytes(part));
  char *spare = NULL;
  vec_each (move, &moves) {
    if (move->to < 0 && !spare) spare = allocate(state, scratch, longest);
  }
  for (const HeldPart *part = state->parts; part < end; ++part)
    for (int64_t stretch = 0; part->row_axis >= 0 && stretch < stretches_of(part); ++stretch)
      vec_each (move, &moves)
        copy(state, move->to < 0 ? spare : row_of(part, stretch, move->to),
             move->from < 0 ? spare : row_of(part, stretch, move->from), held_row_bytes(part), change->stream);
  state_read_lengths(state, change->stream);
  arena_close(scratch);
}

ferrule_status ferrule_state_reorder(ferrule_state *state, const int32_t *sources, void *stream) {
  return api_call(make_change, &(Change){reorder, state, stream, sources, NULL});
}

static void give_tensor(void *argument) {
  const Change *call = argument;
  const ferrule_state *state = call->state;
  api_require(state, "state");
  api_require(call->given, "input");
  api_require(call->result, "tensor");
  const StatePart *part = state_part_of_input(layout_of(state), input_index(state->signature, call->given));
  if (!part) fail(FERRULE_INVALID_ARGUMENT, "input '%s' is no part of the state", (const char *)call->given);
  *(ferrule_tensor *)call->result =
      tensor_to_public(port_of(state, part)->name, &state->parts[part - layout_of(state)->parts.items].whole);
}

ferrule_status ferrule_state_get_tensor(ferrule_state *state, const char *input, ferrule_tensor *tensor) {
  return api_call(give_tensor, &(Change){.state = state, .given = input, .result = tensor});
}
