// Finds what each input is to the model (indices, a mask, a shape or plain data) by following its uses.
#include <math.h>

#include "guard/seed_roles.h"
#include "runner/tensors.h"

enum { MOST_STEERING_ELEMENTS = 2 * MAX_RANK };

// A value that is the input times `scale` plus `offset`, element for element. If it is not `linear`, it only derives
// from the input.
typedef struct Trail {
  const Value *value;
  double scale, offset;
  bool linear;
  bool summed;
} Trail;

typedef struct Roles {
  Arena *arena;
  Bindings *bindings;
  Vec(Trail) trails;
  Table visited;
  bool small;          // few enough elements to be a shape
  double index_limit;  // the input must be below this; infinite if it indexes nothing
  double length_limit; // it is compared with positions up to this, as sequences' lengths are; else 0
  bool mask, steers;
  bool paces; // it steers through a sum, as a voice's speed does through its durations
} Roles;

static void follow(Roles *roles, Trail trail, const Value *value) {
  if (!trail.linear && !roles->small) return;
  const uintptr_t key[] = {(uintptr_t)value, trail.linear, trail.summed};
  if (table_get(&roles->visited, key, sizeof key)) return;
  table_put(&roles->visited, key, sizeof key, value);
  trail.value = value;
  vec_push(roles->arena, &roles->trails, trail);
}

static Trail derived(Trail trail) {
  trail.linear = false;
  return trail;
}

static void meet_table(Roles *roles, Trail trail, Size extent) {
  int64_t rows;
  if (!roles->bindings || !size_try_eval(extent, roles->bindings, &rows)) rows = max_i64(size_lower_bound(extent), 1);
  if (!trail.linear || trail.scale <= 0) return;
  // A limit below 1 comes from the branch that adds the table's size to negative indices, and is ignored.
  const double limit = ceil(((double)rows - trail.offset) / trail.scale);
  if (limit >= 1) roles->index_limit = fmin(roles->index_limit, limit);
}

static Trail through_arithmetic(Trail trail, const Use *use) {
  Value *other = use->node->inputs[1 - use->index];
  const void *element = value_uniform_element(other);
  if (!element) return derived(trail);
  const double number = element_get_double(other->type, element, 0);
  if (node_is_map(use->node, SCALAR_MUL))
    return (Trail){NULL, trail.scale * number, trail.offset * number, trail.linear, trail.summed};
  if (node_is_map(use->node, SCALAR_ADD))
    return (Trail){NULL, trail.scale, trail.offset + number, trail.linear, trail.summed};
  if (use->index == 0) return (Trail){NULL, trail.scale, trail.offset - number, trail.linear, trail.summed};
  return (Trail){NULL, -trail.scale, number - trail.offset, trail.linear, trail.summed};
}

// How many positions from 0 the value lists, or 0 if it is anything else.
static int64_t count_positions(const Roles *roles, Value *value) {
  while (value_is(value, OP_VIEW) || node_is_map(value->node, SCALAR_CAST)) value = value->node->inputs[0];
  int64_t count;
  if (!roles->bindings || !size_try_eval(shape_count(&value->shape), roles->bindings, &count)) return 0;
  if (!value_is(value, OP_CONSTANT)) return value_is(value, OP_IOTA) ? count : 0;
  for (int64_t i = 0; i < count; ++i)
    if (element_get_double(value->type, value->node->as.constant.data, i) != (double)i) return 0;
  return count > 1 ? count : 0;
}

static void meet_positions(Roles *roles, Value *other) {
  const double count = (double)count_positions(roles, other);
  if (count && (!roles->length_limit || count < roles->length_limit)) roles->length_limit = count;
}

static void meet_map(Roles *roles, Trail trail, const Use *use) {
  const Value *result = use->node->outputs[0];
  const bool plain = trail.linear && trail.scale == 1 && trail.offset == 0;
  const bool from_integer = dtype_is_integer(trail.value->type);
  switch (use->node->as.scalar) {
  case SCALAR_CAST:
    roles->mask |= plain && (result->type == DTYPE_BOOL || (from_integer && dtype_is_float(result->type)));
    if (result->type == DTYPE_BOOL) trail = derived(trail);
    break;
  case SCALAR_ADD:
  case SCALAR_SUB:
  case SCALAR_MUL:
    trail = through_arithmetic(trail, use);
    // (1 - x) * -10000 and the like: 1 is kept, and 0 is masked.
    roles->mask |= trail.linear && trail.scale >= 1000 && trail.scale == -trail.offset;
    break;
  case SCALAR_EQ:
  case SCALAR_NE:
    roles->mask |= plain && from_integer;
    trail = derived(trail);
    break;
  case SCALAR_LT:
  case SCALAR_LE:
    if (plain && from_integer) meet_positions(roles, use->node->inputs[1 - use->index]);
    trail = derived(trail);
    break;
  case SCALAR_SELECT:
  case SCALAR_MIN:
  case SCALAR_MAX: break;
  default: trail = derived(trail);
  }
  follow(roles, trail, result);
}

static void meet_control(Roles *roles, Trail trail, const Use *use) {
  int index = use->index - (use->node->op == OP_IF);
  for (int b = 0; b < 2 && index >= 0 && use->node->bodies[b]; ++b) {
    const Graph *body = use->node->bodies[b];
    if (index < body->inputs.count) follow(roles, trail, body->inputs.items[index]);
    index -= body->inputs.count;
  }
}

static void meet(Roles *roles, Trail trail, const Use *use) {
  const Node *node = use->node;
  switch (node->op) {
  case OP_VIEW:
  case OP_PAD:
  case OP_CONCAT: follow(roles, trail, node->outputs[0]); break;
  case OP_GATHER:
  case OP_SCATTER:
    if (use->index == 1)
      meet_table(roles, trail,
                 node->inputs[0]->shape.dims[node->op == OP_GATHER ? node->as.axis : node->as.scatter.axis]);
    else
      follow(roles, trail, node->outputs[0]);
    break;
  case OP_MAP: meet_map(roles, trail, use); break;
  case OP_REDUCE:
  case OP_SCAN:
    trail.summed |= (node->op == OP_SCAN ? node->as.scan.kind : node->as.reduce.kind) == REDUCE_SUM;
    follow(roles, derived(trail), node->outputs[0]);
    break;
  case OP_READ:
    roles->steers |= roles->small;
    roles->paces |= roles->small && trail.summed;
    break;
  case OP_IF:
  case OP_LOOP: meet_control(roles, trail, use); break;
  default: break;
  }
}

static Seed whole(double low, double high) { return (Seed){.kind = SEED_WHOLE, .low = low, .high = high}; }

static Seed seed_for_roles(const Roles *roles, DType type) {
  const DTypeInfo *info = dtype_info(type);
  if (type == DTYPE_BOOL) return (Seed){.kind = SEED_MASK};
  if (isfinite(roles->index_limit)) return whole(0, fmin(roles->index_limit - 1, info->highest));
  if (roles->length_limit)
    return whole(fmin(ceil(roles->length_limit / 2), info->highest), fmin(roles->length_limit, info->highest));
  if (roles->paces && dtype_is_float(type)) return (Seed){.kind = SEED_REAL, .low = 0.7, .high = 1, .steers = true};
  if (roles->steers) return (Seed){.kind = SEED_WHOLE, .low = 1, .high = 4, .steers = true};
  // Bytes are pixels or quantised numbers.
  if (dtype_is_integer(type) && info->bytes == 1) return whole(info->lowest, info->highest);
  if (roles->mask) return (Seed){.kind = SEED_MASK};
  if (dtype_is_integer(type)) return whole(1, 9);
  return info->lowest < 0 ? (Seed){.kind = SEED_NORMAL} : (Seed){.kind = SEED_REAL, .low = 0.5, .high = 2};
}

static Seed infer(const Value *input, Bindings *bindings) {
  Arena *scratch = arena_open();
  Roles roles = {.arena = scratch, .bindings = bindings, .visited = {.arena = scratch}, .index_limit = INFINITY};
  int64_t count = 1;
  for (int axis = 0; axis < input->shape.rank; ++axis)
    count = min_i64(count * min_i64(size_upper_bound(input->shape.dims[axis]), INT32_MAX), INT32_MAX);
  roles.small = count <= MOST_STEERING_ELEMENTS;
  follow(&roles, (Trail){.scale = 1, .linear = true}, input);
  for (int i = 0; i < roles.trails.count; ++i)
    for_each_use (use, roles.trails.items[i].value) meet(&roles, roles.trails.items[i], use);
  const Seed seed = seed_for_roles(&roles, input->type);
  arena_close(scratch);
  return seed;
}

static Seed seed_for_range(const ValueRange *range, DType type) {
  const DTypeInfo *info = dtype_info(type);
  Seed seed = {.kind = SEED_REAL, .low = fmax(range->low, info->lowest), .high = fmin(range->high, info->highest)};
  if (!dtype_is_float(type)) seed = whole(ceil(seed.low), floor(seed.high));
  if (seed.low > seed.high)
    fail(FERRULE_INVALID_ARGUMENT, "input_range: %g to %g holds no %s for input '%s'", range->low, range->high,
         info->name, range->input);
  seed.given = true;
  return seed;
}

static Seed seed_for_values(Arena *arena, const ValueRange *range, const Port *port) {
  if (!size_is(shape_count(&port->shape), range->values.count))
    fail(FERRULE_INVALID_ARGUMENT, "input_values: input '%s' does not have a fixed shape of %d elements", port->name,
         range->values.count);
  HostTensor tensor = tensor_of_port(port, bindings_create(arena));
  tensor.data = arena_alloc(arena, host_tensor_bytes(&tensor), 1);
  for (int i = 0; i < range->values.count; ++i) {
    const double value = range->values.items[i];
    element_set_double(tensor.type, tensor.data, i, value);
    if (!dtype_is_float(tensor.type) && element_get_double(tensor.type, tensor.data, i) != value)
      fail(FERRULE_INVALID_ARGUMENT, "input_values: input '%s' is %s, which cannot hold %g", port->name,
           dtype_name(tensor.type), value);
  }
  return (Seed){.kind = SEED_FIXED, .fixed = tensor, .given = true};
}

Seed *seeds_infer(Arena *arena, const Module *module, const Options *options, TensorSet fixed, Bindings *bindings) {
  const Signature *signature = &module->signature;
  Seed *seeds = arena_new(arena, Seed, signature->inputs.count);
  for (int i = 0; i < signature->inputs.count; ++i) seeds[i] = infer(module->graph->inputs.items[i], bindings);
  vec_each (range, &options->value_ranges) {
    Cleanup note;
    note_push(&note, range->values.count ? "input_values" : "input_range");
    const int index = input_index(signature, range->input);
    cleanup_pop(&note);
    const Port *port = &signature->inputs.items[index];
    seeds[index] = range->values.count ? seed_for_values(arena, range, port) : seed_for_range(range, port->type);
  }
  for (int i = 0; i < fixed.count; ++i)
    seeds[input_index(signature, fixed.items[i].name)] = (Seed){.kind = SEED_FIXED, .fixed = fixed.items[i].tensor};
  return seeds;
}
