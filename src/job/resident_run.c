#include "job/resident_run.h"

#include "eval/kernels/kernels.h"
#include "runner/tensors.h"

enum { SPARE_ROWS = 3 };

// What a run of the model does to its growing parts.
typedef struct Growth {
  int64_t past, appended;
} Growth;

static Bindings *bind_model(Arena *arena, const Signature *model, int profile, const HostTensor *inputs) {
  Bindings *bindings = bindings_create(arena);
  signature_bind(model, profile, inputs, bindings);
  return bindings;
}

static Growth growth_of_run(const StateLayout *layout, const HostTensor *inputs, Bindings *bindings) {
  const StatePart *growing = state_part_of_kind(layout, STATE_GROWING);
  if (!growing) return (Growth){0};
  const bool has_past = layout->started < 0 || *(const uint8_t *)inputs[layout->started].data;
  return (Growth){has_past ? inputs[growing->input].dims[growing->axis] : 0, size_eval(layout->appended, bindings)};
}

static HostTensor filled(Arena *arena, HostTensor shape, double value) {
  shape.data = arena_alloc(arena, host_tensor_bytes(&shape), 1);
  const int64_t bytes = dtype_bytes(shape.type), count = host_tensor_count(&shape);
  if (value != 0 && count) element_set_double(shape.type, shape.data, 0, value);
  for (int64_t done = 1; value != 0 && done < count; done *= 2)
    memcpy((char *)shape.data + done * bytes, shape.data, (size_t)(min_i64(done, count - done) * bytes));
  return shape;
}

// Copies the corner that both have, in `to`'s type.
static void copy_corner(Tensor to, Tensor from) {
  for (int axis = 0; axis < to.rank; ++axis) to.dims[axis] = from.dims[axis] = min_i64(to.dims[axis], from.dims[axis]);
  if (tensor_count(&to)) tensor_assign(&to, &from);
}

static HostTensor resized(Arena *arena, const HostTensor *x, HostTensor shape, double fill) {
  if (shape.type == x->type && tensor_same_shape(x, &shape)) return *x;
  shape = filled(arena, shape, fill);
  copy_corner(tensor_borrow(&shape), tensor_borrow(x));
  return shape;
}

// All but the length of a past, which is not the capacity.
static void bind_extents(const Port *port, const StatePart *part, const HostTensor *x, Bindings *bindings) {
  const int past_axis = part && part->kind == STATE_GROWING ? part->axis : -1;
  for (int axis = 0; axis < port->shape.rank; ++axis)
    if (axis != past_axis && size_as_symbol(port->shape.dims[axis]))
      bindings_set(bindings, size_as_symbol(port->shape.dims[axis]), x->dims[axis]);
}

// GroupQueryAttention may see rows past a short row's end when its input is padded, and finds zeros there.
static HostTensor with_room(Arena *arena, const HostTensor *past, HostTensor shape, int axis, Growth growth) {
  const double rubbish = 7;
  HostTensor used = shape;
  used.dims[axis] = growth.past + growth.appended;
  used = filled(arena, used, 0);
  copy_corner(tensor_borrow(&used), tensor_slice(tensor_borrow(past), axis, 0, growth.past));
  return resized(arena, &used, shape, rubbish);
}

void add_empty_state(Arena *arena, const Signature *model, HostTensor *inputs) {
  const StateLayout *layout = model->state;
  if (!layout) return;
  Bindings *bindings = bindings_create(arena);
  signature_bind_point(model, 0, POINT_OPT, bindings);
  const StatePart *growing = state_part_of_kind(layout, STATE_GROWING);
  if (growing) bindings_set(bindings, size_as_symbol(model->inputs.items[growing->input].shape.dims[growing->axis]), 0);
  for (int i = 0; i < model->inputs.count; ++i) {
    const Shape *shape = &model->inputs.items[i].shape;
    for (int axis = 0; inputs[i].type && inputs[i].rank == shape->rank && axis < shape->rank; ++axis) {
      const Symbol *symbol = size_as_symbol(shape->dims[axis]);
      const int64_t extent = inputs[i].dims[axis];
      if (symbol && extent >= symbol->min && extent <= symbol->max) bindings_set(bindings, symbol, extent);
    }
  }
  for (int i = 0; i < model->inputs.count; ++i)
    if (!inputs[i].type && state_gives_input(layout, i))
      inputs[i] = filled(arena, tensor_of_port(&model->inputs.items[i], bindings), 0);
}

HostTensor *resident_inputs(Arena *arena, const Signature *engine, const Signature *model, int profile,
                            const HostTensor *inputs) {
  const StateLayout *layout = engine->state;
  const Growth growth = growth_of_run(model->state, inputs, bind_model(arena, model, profile, inputs));
  Bindings *bindings = bindings_create(arena);
  for (int i = 0; i < model->inputs.count; ++i)
    if (i != layout->mask) bind_extents(&engine->inputs.items[i], state_part_of_input(layout, i), &inputs[i], bindings);
  const StatePart *growing = state_part_of_kind(layout, STATE_GROWING);
  if (growing) {
    const ShapeRange *range = &engine->profiles.items[profile][growing->input];
    const int64_t wanted = max_i64(growth.past + growth.appended + SPARE_ROWS, range->min[growing->axis]);
    bindings_set(bindings, size_as_symbol(engine->inputs.items[growing->input].shape.dims[growing->axis]),
                 min_i64(wanted, range->max[growing->axis]));
  }
  HostTensor *resident = arena_new(arena, HostTensor, engine->inputs.count);
  for (int i = 0; i < engine->inputs.count; ++i) {
    const StatePart *part = state_part_of_input(layout, i);
    const HostTensor shape = tensor_of_port(&engine->inputs.items[i], bindings);
    if (part && part->kind == STATE_LENGTHS) {
      resident[i] = filled(arena, shape, (double)growth.past);
    } else if (part && part->kind == STATE_GROWING) {
      resident[i] = with_room(arena, &inputs[i < model->inputs.count ? i : layout->mask], shape, part->axis, growth);
    } else if (i == layout->mask) {
      resident[i] = filled(arena, shape, 0);
      copy_corner(tensor_borrow(&resident[i]),
                  tensor_slice(tensor_borrow(&inputs[i]), 1, growth.past, growth.appended));
    } else {
      resident[i] = resized(arena, &inputs[i], shape, 0);
    }
  }
  return resident;
}

HostTensor *resident_outputs(Arena *arena, const Signature *engine, const Signature *model, int profile,
                             const HostTensor *inputs, const HostTensor *outputs) {
  Bindings *bindings = bind_model(arena, model, profile, inputs);
  const Growth growth = growth_of_run(model->state, inputs, bindings);
  HostTensor *cropped = arena_new(arena, HostTensor, model->outputs.count);
  for (int i = 0; i < model->outputs.count; ++i) {
    const StatePart *part = state_part_of_output(engine->state, i);
    HostTensor shape = tensor_of_port(&model->outputs.items[i], bindings);
    for (int axis = 0; axis < shape.rank; ++axis)
      if (shape.dims[axis] < 0) shape.dims[axis] = outputs[i].dims[axis];
    if (part && part->kind == STATE_GROWING) shape.dims[part->axis] = growth.past + growth.appended;
    cropped[i] = resized(arena, &outputs[i], shape, 0);
  }
  return cropped;
}
