// The tactic that takes rotary embeddings and norms of heads into the projection before them: see hopper_rotary.cuh.
#include "cuda/fuser.h"
#include "cuda/layout.h"
#include "cuda/tactics/matmul/hopper_gemm.h"
#include "cuda/tactics/rotary/rotary.h"
#include "ir/sizes/ramp.h"

extern const Tactic hopper_rotary_tactic;

enum { CHUNK_COLUMNS = 32 };

// The columns of the projection that one rotary group reads, in every row.
typedef struct Section {
  int64_t first_head, heads;
  int head_axis;            // of the root, or -1 for a single head
  Size row_steps[MAX_RANK]; // of the root's other axes
} Section;

// The group's parts are the product, and then a rotary group for each section.
typedef struct Projection {
  Gemm gemm; // with the additions set
  Section sections[MOST_SIBLINGS];
  int head;
  int64_t first_rest, end_rest; // the other columns, if the group's last output stands for them
} Projection;

// ---- Sections ----

// True if the axes with a step, taken in some order, count through all the rows.
static bool covers_rows(const Section *section, const Shape *shape, Size rows) {
  Size covered = size_of(1);
  unsigned left = 0;
  for (int axis = 0; axis < shape->rank - 1; ++axis)
    if (axis != section->head_axis && !size_is(shape->dims[axis], 1)) left |= 1u << axis;
  while (left) {
    int axis = 0;
    while (axis < shape->rank && !(left >> axis & 1 && size_same(section->row_steps[axis], covered))) ++axis;
    if (axis == shape->rank) return false;
    left &= ~(1u << axis);
    covered = size_mul(covered, shape->dims[axis]);
  }
  return size_same(covered, rows);
}

static bool find_section(const Group *group, const Gemm *gemm, Section *section) {
  const Rotary *r = group->detail;
  const RotaryRead *read = &r->reads[ROTARY_HEADS];
  const Shape *shape = &r->root->shape, *source = &read->value->shape;
  const Strided *column = &read->coordinates[read->inner_axis];
  if (read->inner_axis != source->rank - 1 || r->p.head % CHUNK_COLUMNS || !size_is_constant(column->offset) ||
      column->offset.constant % r->p.head || (!r->p.interleaved && r->p.rotated % (2 * CHUNK_COLUMNS)))
    return false;
  *section = (Section){.first_head = column->offset.constant / r->p.head, .heads = 1, .head_axis = -1};
  for (int axis = 0; axis < shape->rank - 1; ++axis) {
    if (size_is(shape->dims[axis], 1)) continue;
    for (int i = 0; i < read->inner_axis; ++i) {
      if (!size_is(read->coordinates[i].offset, 0)) return false;
      const Size step = size_mul(read->coordinates[i].strides[axis], shape_product(source, i + 1, read->inner_axis));
      section->row_steps[axis] = size_add(section->row_steps[axis], step);
    }
    if (size_is(column->strides[axis], 0)) continue;
    if (section->head_axis >= 0 || !size_is(column->strides[axis], r->p.head) || !size_is_constant(shape->dims[axis]) ||
        !size_is(section->row_steps[axis], 0))
      return false;
    section->head_axis = axis, section->heads = shape->dims[axis].constant;
  }
  for (int i = ROTARY_COSINES; i < (int)r->read_count && section->head_axis >= 0; ++i)
    if (!size_is(rotary_placement(group, i).walk.strides[section->head_axis], 0)) return false;
  return covers_rows(section, shape, epilogue_rows(&gemm->epilogue));
}

// True if the group reads the product's first result as its heads, and nothing else that the product writes.
static bool reads_only_heads(const Group *group, const Group *product) {
  for (int i = ROTARY_HEADS + 1; i < group->inputs.count; ++i)
    vec_each (output, &product->outputs) {
      if (group->inputs.items[i].at.buffer == output->at.buffer) return false;
    }
  const Operand *heads = &group->inputs.items[ROTARY_HEADS];
  return heads->value == product->outputs.items[0].value &&
         gemm_writes_rows_of(product, heads, heads->value->shape.rank - 1);
}

// ---- The other columns ----

static bool is_read_outside(const Group *group, const Value *value) {
  for_each_use (use, value) {
    if (use->node->op == OP_VIEW ? is_read_outside(group, use->node->outputs[0]) : !group_has_node(group, use->node))
      return true;
  }
  return false;
}

// If all else reads the projection through one view of a range of its columns, such as the values, stores those alone.
static void store_only_the_rest(Backend *backend, Group *group, Projection *own) {
  Operand *whole = group->outputs.items;
  const Shape *shape = &whole->value->shape;
  Value *rest = NULL;
  for_each_use (use, whole->value) {
    if (use->node->op == OP_VIEW ? !is_read_outside(group, use->node->outputs[0]) : group_has_node(group, use->node))
      continue;
    if (rest || use->node->op != OP_VIEW) return;
    rest = use->node->outputs[0];
  }
  Strided along = {0}, columns;
  along.strides[shape->rank - 1] = size_of(1);
  Size low, high;
  Operand stored = {.value = rest};
  if (!rest || !strided_compose(&rest->node->as.view, &rest->shape, &along, shape, &columns) ||
      !ramp_bounds(&columns, &rest->shape, &low, &high) || !size_is_constant(low) || !size_is_constant(high) ||
      low.constant % ROTARY_VECTOR || (high.constant + 1) % ROTARY_VECTOR ||
      !size_same(shape_count(&rest->shape),
                 size_times(epilogue_rows(&own->gemm.epilogue), high.constant + 1 - low.constant)) ||
      !placement_through_views(rest, whole->value, &whole->at, &stored.at) ||
      backend->plan->buffers.items[whole->at.buffer].kind != BUFFER_ACTIVATION)
    return;
  own->first_rest = low.constant, own->end_rest = high.constant + 1;
  whole->internal = true;
  vec_push(backend->arena, &group->outputs, stored);
}

// ---- The offer ----

static void offer(Backend *backend, Fuser *fuser, const Group *last) {
  if (last->tactic != &rotary_tactic) return;
  Siblings *siblings = ((const Rotary *)last->detail)->siblings;
  if (siblings->count < MOST_SIBLINGS) siblings->groups[siblings->count] = last;
  if (++siblings->count != min_i64(siblings->claimed, MOST_SIBLINGS)) return;
  const Group *parts[1 + MOST_SIBLINGS] = {fuser_writer(fuser, &last->inputs.items[ROTARY_HEADS])};
  if (!parts[0] || parts[0]->tactic != &hopper_gemm_tactic || gemm_width(parts[0]) != ROTARY_VECTOR) return;
  Projection own = {.gemm = *(const Gemm *)parts[0]->detail, .head = ((const Rotary *)last->detail)->p.head};
  int count = 1;
  for (int i = 0; i < siblings->count; ++i) {
    const Group *group = siblings->groups[i];
    if (((const Rotary *)group->detail)->p.head == own.head && reads_only_heads(group, parts[0]) &&
        find_section(group, &own.gemm, &own.sections[count - 1]))
      parts[count++] = group;
  }
  Group *group = parts[count - 1] == last && own.gemm.sum.products[0].pointwise
                     ? fuser_merge(fuser, &hopper_rotary_tactic, parts, count)
                     : NULL;
  if (!group) return;
  store_only_the_rest(backend, group, &own);
  own.gemm.additions =
      (GemmAdditions){.map_work = ((const Rotary *)last->detail)->p.normalises ? 6 : 3, .whole_chunks = true};
  group->detail = arena_copy(backend->arena, &own, sizeof own);
  fuser_offer(fuser, group);
}

static void configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates) {
  const Group product = group_part_as(backend, group, 0, &((Projection *)group->detail)->gemm);
  Candidates all = {0};
  gemm_configure(backend, &product, shapes, &all);
  vec_each (candidate, &all.list) {
    if (tiling_of(&candidate->configuration).columns % ((const Projection *)group->detail)->head == 0)
      vec_push(backend->arena, &candidates->list, *candidate);
  }
}

// ---- Writing ----

static void write_section(KernelWriter *k, const char *name, const Group *group, const Section *section) {
  const Shape *shape = &((const Rotary *)group->detail)->root->shape;
  Text members = {.arena = k->backend->arena};
  text_printf(&members,
              "static constexpr int FIRST_HEAD = %d, HEADS = %d;\n"
              "DEVICE Place place_of(const Arguments &args, u32 row, u32 head) { return {",
              (int)section->first_head, (int)section->heads);
  for (int axis = 0; axis < shape->rank - 1; ++axis) {
    if (axis == section->head_axis || size_is(shape->dims[axis], 1))
      text_printf(&members, axis == section->head_axis ? "head, " : "0, ");
    else
      text_printf(&members, "row / (u32)%s %% (u32)%s, ", kernel_size(k, NULL, section->row_steps[axis]),
                  kernel_size(k, NULL, shape->dims[axis]));
  }
  text_printf(&members, "}; }\n");
  rotary_write(k, name, group, text_string(&members));
}

static void write_rest(KernelWriter *k, const Group *group) {
  const Projection *own = group->detail;
  Placement at = group->outputs.items[0].at;
  text_printf(&k->code, "DEVICE f32 decode_projection(%s x) { return %s; }\n", device_type(at.type),
              kernel_cast(k, at.type, DTYPE_F32, "x"));
  text_printf(&k->code, "DEVICE void store_rest(const Arguments &args, int row, int column, Columns<%s, 8> packed) {\n",
              device_type(at.type));
  if (own->end_rest) {
    const Shape *shape = &group->outputs.items[0].value->shape;
    int axis = shape->rank - 2;
    while (axis > 0 && size_is(shape->dims[axis], 1)) --axis;
    at.buffer = group->outputs.items[group->outputs.count - 1].at.buffer;
    text_printf(&k->code,
                "  if (column >= %d && column < %d) store_columns<true>(packed, %s + (i64)row * %s + column, 1, 8);\n",
                (int)own->first_rest, (int)own->end_rest, kernel_pointer(k, NULL, &at, ACCESS_WRITE),
                kernel_size(k, NULL, at.walk.strides[axis]));
  }
  text_printf(&k->code, "}\n");
}

static void emit(Backend *backend, Block *block, const Group *group, const Configuration *configuration) {
  _Static_assert(MOST_SIBLINGS == 2, "the kernel has a first section and a last");
  const Group product = group_part_as(backend, group, 0, &((Projection *)group->detail)->gemm);
  const Tiling tiling = tiling_of(configuration);
  GemmParameters p;
  ensure(gemm_resources(backend, &product, &tiling, &p));
  KernelWriter *k = gemm_begin_kernel(backend, "hopper_rotary", &product, &p);
  const int sections = group->parts.count - 1;
  for (int i = 0; i < sections; ++i) {
    const Group part = group_part(backend, group, 1 + i);
    write_section(k, i ? "LastSection" : "FirstSection", &part, &((const Projection *)group->detail)->sections[i]);
  }
  write_rest(k, group);
  text_printf(&k->code, "#define ROTARY\nconstexpr int SECTIONS = %d;\n%s", sections,
              sections > 1 ? "" : "typedef FirstSection LastSection;\n");
  gemm_finish_kernel(k, block, &product, group, &p);
}

const Tactic hopper_rotary_tactic = {
    .name = "hopper_rotary", .tier = TIER_HOPPER, .configure = configure, .emit = emit, .offer = offer, .thrift = 2};
