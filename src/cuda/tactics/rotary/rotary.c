// The tactic that runs a rotary embedding, with any norm of the head before it, as one kernel: see rotary.cuh.
#include "cuda/tactics/rotary/rotary.h"

#include <math.h>

#include "cuda/fuser.h"

enum { THREADS = 256 };

// ---- Claiming ----

static Siblings *find_siblings(Group *const *owners, const Value *value) {
  for_each_use (use, value) {
    const Group *owner = owners[use->node->id];
    Siblings *found = owner && owner->tactic == &rotary_tactic ? ((const Rotary *)owner->detail)->siblings
                      : use->node->op == OP_VIEW               ? find_siblings(owners, use->node->outputs[0])
                                                               : NULL;
    if (found) return found;
  }
  return NULL;
}

// A constant table of sines or cosines may be rounded as the result is.
static DType table_type(const Rotary *r, const Value *table) {
  enum { LARGEST_ENTRY = 16 };
  if (r->root->storage != DTYPE_F16 || !value_is(table, OP_CONSTANT)) return DTYPE_NONE;
  const float *entries = table->node->as.constant.data;
  for (int64_t i = 0; i < shape_count(&table->shape).constant; ++i)
    if (!(fabsf(entries[i]) <= LARGEST_ENTRY)) return DTYPE_NONE;
  return DTYPE_F16;
}

// A norm alone is left to the generic kernels, unless its rows are heads of a product that could then run it.
static bool is_worthwhile(const Rotary *r) {
  const RotaryRead *read = &r->reads[ROTARY_HEADS];
  const Value *source = read->value;
  if (r->p.rotated) return true;
  if (size_is(source->shape.dims[read->inner_axis], r->p.head)) return false;
  for (int i = 0; i < 2 && node_is_map(source->node, SCALAR_ADD); ++i)
    if (value_is(source->node->inputs[i], OP_MATMUL)) return true;
  return value_is(source, OP_MATMUL);
}

static bool claim(Backend *backend, Node *anchor, Group *const *owners, Group *group) {
  const bool may_end = anchor->op == OP_MAP || anchor->op == OP_CONCAT ||
                       (anchor->op == OP_VIEW && anchor->inputs[0]->shape.rank == anchor->outputs[0]->shape.rank + 1);
  Rotary matched;
  if (!may_end || !rotary_match(backend->arena, anchor->outputs[0], &matched) || !is_worthwhile(&matched) ||
      !epilogue_fits(matched.root, matched.root->shape.rank - 1))
    return false;
  vec_each (node, &matched.nodes) {
    if (owners[(*node)->id]) return false;
  }
  Rotary *r = group->detail = arena_copy(backend->arena, &matched, sizeof matched);
  vec_each (node, &r->nodes) group_add_node(backend, group, *node);
  for (int i = 0; i < (int)r->read_count; ++i) {
    const Demand rows = {.type = i == ROTARY_HEADS ? DTYPE_NONE : table_type(r, r->reads[i].value),
                         .vector_rows = true,
                         .inner_axis = r->reads[i].inner_axis,
                         .merged_axes = r->reads[i].merged_axes};
    vec_push(backend->arena, &group->inputs, (Operand){.value = r->reads[i].value, .demand = rows});
  }
  r->siblings = find_siblings(owners, r->reads[ROTARY_HEADS].value);
  if (!r->siblings) r->siblings = arena_new(backend->arena, Siblings, 1);
  ++r->siblings->claimed;
  epilogue_claim(backend, group, owners, r->root, r->root->shape.rank - 1, &r->epilogue);
  return true;
}

// ---- Writing ----

Placement rotary_placement(const Group *group, int input) {
  const Rotary *r = group->detail;
  const RotaryRead *read = &r->reads[input];
  const Placement *source = &group->inputs.items[input].at;
  Placement at = {source->buffer, source->type, {.offset = source->walk.offset}};
  for (int axis = 0; axis < read->value->shape.rank; ++axis) {
    const Strided *coordinate = &read->coordinates[axis];
    const Size step = source->walk.strides[axis];
    at.walk.offset = size_add(at.walk.offset, size_mul(coordinate->offset, step));
    for (int i = 0; i < r->root->shape.rank; ++i)
      if (!size_is(r->root->shape.dims[i], 1))
        at.walk.strides[i] = size_add(at.walk.strides[i], size_mul(coordinate->strides[i], step));
  }
  return at;
}

static const char *head_pointer(KernelWriter *k, const Group *group, int input) {
  const Placement at = rotary_placement(group, input);
  const char *pointer = kernel_pointer(k, NULL, &at, ACCESS_READ);
  for (int axis = 0; axis < ((const Rotary *)group->detail)->root->shape.rank - 1; ++axis)
    if (!size_is(at.walk.strides[axis], 0))
      pointer =
          kernel_text(k, "%s + (i64)place.at[%d] * %s", pointer, axis, kernel_size(k, NULL, at.walk.strides[axis]));
  return pointer;
}

// Defines the type of an input's elements, `function`, which points to a head's, and `decoder`.
static void write_read(KernelWriter *k, Text *out, const Group *group, int input, const char *type,
                       const char *function, const char *decoder) {
  const bool present = input < (int)((const Rotary *)group->detail)->read_count;
  const DType stored = present ? group->inputs.items[input].at.type : DTYPE_F32;
  text_printf(out,
              "typedef %s %s;\nDEVICE const %s *%s(const Arguments &args, Place place) { return %s; }\n"
              "DEVICE f32 %s(%s x) { return %s; }\n",
              device_type(stored), type, type, function, present ? head_pointer(k, group, input) : "nullptr", decoder,
              type, kernel_cast(k, stored, DTYPE_F32, "x"));
}

static void write_adjustments(KernelWriter *k, Text *out, const Rotary *r) {
  text_printf(out, "DEVICE void adjust(const Arguments &args, int element, f32 (&x)[8]) {\n");
  for (int n = r->adjustment_count - 1; n >= 0; --n) {
    const Adjustment *step = &r->adjustments[n];
    const char *result = NULL;
    if (step->constants) {
      const Bytes bytes = {(const uint8_t *)step->constants, (size_t)r->p.head * sizeof(float)};
      text_printf(out, "  const auto c%d = *(const Pack<f32, 8> *)(%s + element);\n", n,
                  kernel_weights(k, NULL, DTYPE_F32, bytes));
      result = kernel_scalar(k, step->op, DTYPE_F32, (const char *[]){"x[i]", kernel_text(k, "c%d.at[i]", n)}, false);
    } else {
      result = kernel_cast(k, step->rounding, DTYPE_F32, kernel_cast(k, DTYPE_F32, step->rounding, "x[i]"));
    }
    text_printf(out, "#pragma unroll\n  for (int i = 0; i < 8; ++i) x[i] = %s;\n", result);
  }
  text_printf(out, "}\n");
}

void rotary_write(KernelWriter *k, const char *name, const Group *group, const char *members) {
  Rotary *r = group->detail;
  const Shape *shape = &r->root->shape;
  const char *parameters = kernel_text(k, "%sParameters", name), *space = kernel_text(k, "%sEpilogue", name);
  const char *row = "place.at[0]";
  kernel_parameters(k, "rotary_parameters.cuh", RotaryParameters, parameters, &r->p);
  epilogue_write_in(k, space, group, &r->epilogue, ROTARY_VECTOR);
  for (int axis = 1; axis < shape->rank - 1; ++axis)
    row = kernel_text(k, "(%s) * (u32)%s + place.at[%d]", row, kernel_size(k, NULL, shape->dims[axis]), axis);
  Text *out = &k->code;
  text_printf(out,
              "struct %s {\nstatic constexpr RotaryParameters R = %s;\nstruct Place { u32 at[%d]; };\n"
              "DEVICE f32 epsilon() { return %s; }\n"
              "DEVICE void store(const Arguments &args, Place place, int element, const f32 *results) {\n"
              "  %s::epilogue_run(args, %s, element, results);\n}\n",
              name, parameters, shape->rank - 1, kernel_literal(k, DTYPE_F32, &r->epsilon), space, row);
  write_read(k, out, group, ROTARY_COSINES, "Cosine", "cosines_of", "decode_cosine");
  write_read(k, out, group, ROTARY_SINES, "Sine", "sines_of", "decode_sine");
  write_adjustments(k, out, r);
  text_printf(out, "%s};\n\n", members);
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  (void)configuration;
  const Rotary *r = group->detail;
  const Shape *shape = &r->root->shape;
  int team = 1;
  while (team * ROTARY_VECTOR < r->p.head) team *= 2;
  KernelWriter *k = kernel_begin(backend, "rotary");
  kernel_int(k, "rows", epilogue_rows(&r->epilogue));
  Text members = {.arena = backend->arena};
  write_read(k, &members, group, ROTARY_HEADS, "Input", "input_of", "decode_input");
  text_printf(&members, "DEVICE Place place_of(const Arguments &args, u32 row) {\n  Place place;\n");
  for (int axis = shape->rank - 2; axis > 0; --axis) {
    const char *extent = kernel_size(k, NULL, shape->dims[axis]);
    text_printf(&members, "  place.at[%d] = row %% (u32)%s, row /= (u32)%s;\n", axis, extent, extent);
  }
  text_printf(&members, "  place.at[0] = row;\n  return place;\n}\n");
  rotary_write(k, "Heads", group, text_string(&members));
  text_printf(&k->code, "constexpr int THREADS = %d, TEAM = %d;\n#include \"rotary.cuh\"\n", THREADS, team);
  k->launch.grid[0] = size_ceil_div(epilogue_rows(&r->epilogue), size_of(THREADS / team));
  k->launch.threads = THREADS;
  const char *rotation = !r->p.rotated ? "" : r->p.interleaved ? "interleaved" : "halves";
  kernel_finish(k, block,
                group_label(backend, group,
                            kernel_text(k, "%s%s%s", r->p.normalises ? "norm" : "",
                                        r->p.normalises && r->p.rotated ? ", " : "", rotation)));
}

// The one configuration lets the tuner check the kernel, and time it against a product that would take it in.
static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const double bytes = (double)backend_extent(backend, group_bytes(group), shapes);
  vec_push(backend->arena, &candidates->list, (Candidate){.microseconds = streaming_microseconds(backend, bytes)});
}

const Tactic rotary_tactic = {
    .name = "rotary", .tier = TIER_PORTABLE, .claim = claim, .configure = configure, .emit = emit};
