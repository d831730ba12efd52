// Running a context on some of the rows of a state.
#include <inttypes.h>

#include "api/state.h"

typedef struct Attachment {
  ferrule_context *context;
  ferrule_state *state;
  int32_t first_row;
} Attachment;

static void attach(void *argument) {
  const Attachment *call = argument;
  ferrule_context *context = call->context;
  api_require(context, "context");
  ferrule_state *state = call->state, *old = context->state;
  if (state && (state->owner != context->owner || state->cuda != context->cuda))
    fail(FERRULE_INVALID_ARGUMENT, "the state belongs to another engine, or to another CUDA context");
  if (state) api_require_index(call->first_row, state->rows, "row");
  if (state) atomic_fetch_add(&state->owners, 1);
  if (old && old != state) old->may_be_ahead = true;
  for (int i = 0; old && i < context->signature->state->parts.count; ++i) {
    const StatePart *part = &context->signature->state->parts.items[i];
    context->inputs[part->input].data = context->output_addresses[part->output] = NULL;
  }
  ferrule_state_destroy(old);
  context->state = state;
  context->first_row = call->first_row;
  context->bound = false;
}

ferrule_status ferrule_context_set_state(ferrule_context *context, ferrule_state *state, int32_t first_row) {
  return api_call(attach, &(Attachment){context, state, first_row});
}

void context_shape_state(const ferrule_context *context, HostTensor *inputs) {
  if (!context->state) return;
  const Signature *signature = context->signature;
  signature_bind_point(signature, context->profile, POINT_OPT, context->bindings);
  for (int i = 0; i < signature->inputs.count; ++i) {
    const Shape *shape = &signature->inputs.items[i].shape;
    for (int axis = 0; !state_gives_input(signature->state, i) && inputs[i].rank == shape->rank && axis < shape->rank;
         ++axis)
      if (size_as_symbol(shape->dims[axis]))
        bindings_set(context->bindings, size_as_symbol(shape->dims[axis]), inputs[i].dims[axis]);
  }
  state_bind_extents(context->state, context->bindings, true);
  for (int i = 0; i < signature->inputs.count; ++i)
    if (state_gives_input(signature->state, i))
      inputs[i] = tensor_of_port(&signature->inputs.items[i], context->bindings);
}

// ---- One run ----

static int rows_of_run(const ferrule_context *context) {
  return (int)max_i64(size_eval(context->state->row_extent, context->bindings),
                      !size_as_symbol(context->state->row_extent));
}

static void require_rows(const ferrule_context *context) {
  const ferrule_state *state = context->state;
  const int rows = rows_of_run(context);
  if (rows > state->rows - context->first_row)
    fail(FERRULE_INVALID_ARGUMENT, "the inputs have %d rows, but the state has %d from row %d on", rows,
         state->rows - context->first_row, context->first_row);
  for (int i = 0; rows < state->rows && i < context->signature->state->parts.count; ++i)
    if (state->parts[i].row_axis)
      fail(FERRULE_INVALID_ARGUMENT, "the inputs have %d rows, but this engine runs all %d of its state at once", rows,
           state->rows);
}

// The shortest and the longest of the run's rows.
typedef struct Lengths {
  int64_t least, most;
} Lengths;

static Lengths lengths_of(const ferrule_state *state, int first, int count) {
  Lengths lengths = {count ? INT64_MAX : 0, 0};
  for (int row = first; row < first + count; ++row)
    lengths = (Lengths){min_i64(lengths.least, state->lengths[row]), max_i64(lengths.most, state->lengths[row])};
  return lengths;
}

static void read_lengths_if_free(ferrule_state *state, CudaStream stream) {
  if (!state->cuda || !device_is_capturing(stream)) state_read_lengths(state, stream);
}

// An empty state takes the shapes of its first run, such as the length of an encoder's output.
static void fit_part(ferrule_context *context, int index, CudaStream stream) {
  ferrule_state *state = context->state;
  HeldPart *part = &state->parts[index];
  const int input = context->signature->state->parts.items[index].input;
  HostTensor wanted = context->inputs[input];
  if (part->row_axis >= 0) wanted.dims[part->row_axis] = state->rows;
  if (tensor_same_shape(&wanted, &part->whole)) return;
  if (state->cuda && device_is_capturing(stream))
    fail(FERRULE_INVALID_ARGUMENT,
         "the stream is being captured, and the state needs another shape: run these shapes once before capturing");
  state_read_lengths(state, stream);
  if (state->lengths_part ? lengths_of(state, 0, state->rows).most : state->has_run) {
    Arena *scratch = arena_open();
    fail(FERRULE_INVALID_ARGUMENT,
         "these inputs need '%s' to have shape %s, but the state holds it as %s: reset the state first",
         context->signature->inputs.items[input].name, tensor_spell_shape(scratch, &wanted),
         tensor_spell_shape(scratch, &part->whole));
  }
  state_reshape_part(state, part, wanted, stream);
}

static void require_room(const ferrule_context *context, CudaStream stream) {
  ferrule_state *state = context->state;
  const int64_t appended = size_eval(context->signature->state->appended, context->bindings);
  const int first = context->first_row, rows = rows_of_run(context);
  if (!state->lengths_part || lengths_of(state, first, rows).most <= state->capacity - appended) return;
  read_lengths_if_free(state, stream);
  const int64_t longest = lengths_of(state, first, rows).most;
  if (longest > state->capacity - appended)
    fail(FERRULE_LIMIT_EXCEEDED,
         "the state holds %" PRId64 " positions, and %" PRId64 " more would pass its capacity of %" PRId64, longest,
         appended, state->capacity);
}

static void say_whether_started(ferrule_context *context, CudaStream stream) {
  ferrule_state *state = context->state;
  if (state->may_be_ahead) read_lengths_if_free(state, stream);
  const Lengths lengths = lengths_of(state, context->first_row, rows_of_run(context));
  if (!lengths.least && lengths.most)
    fail(FERRULE_INVALID_ARGUMENT,
         "this model's first step differs from the others, so empty rows cannot run beside ones that have started");
  context_hold_value(context, context->signature->state->started,
                     &(uint8_t){state->lengths_part ? lengths.most > 0 : state->has_run});
}

void context_lend_state(ferrule_context *context, CudaStream stream) {
  const ferrule_state *state = context->state;
  if (!state) return;
  const StateLayout *layout = context->signature->state;
  require_rows(context);
  require_room(context, stream);
  if (layout->started >= 0) say_whether_started(context, stream);
  for (int i = 0; i < layout->parts.count; ++i) {
    fit_part(context, i, stream);
    const StatePart *part = &layout->parts.items[i];
    char *address = (char *)state->parts[i].whole.data + (size_t)context->first_row * held_row_bytes(&state->parts[i]);
    context->inputs[part->input].data = context->output_addresses[part->output] = address;
    context->values[part->input].is_set = false;
  }
}

void context_advance_state(const ferrule_context *context) {
  ferrule_state *state = context->state;
  if (!state) return;
  const int64_t appended = size_eval(context->signature->state->appended, context->bindings);
  for (int row = 0, rows = rows_of_run(context); row < rows; ++row)
    state->lengths[context->first_row + row] += appended;
  state->has_run = true;
}
