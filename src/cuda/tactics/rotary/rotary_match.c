// Recognises a rotary embedding by what it computes, whatever its spelling. Each element of a head is traced back
// through views, concatenations and sums to its terms, which must be itself and its partner, each times a table's
// entry.
#include "cuda/tactics/rotary/rotary.h"
#include "ir/composites/norm.h"

enum { WIDEST_HEAD = 256, MOST_STEPS = 32 };

// A place in a value's row-major order, as a function of the coordinates in some shape.
typedef struct Cursor {
  Value *value;
  Strided at;
} Cursor;

typedef struct RotaryTerm {
  Cursor x, table; // the table has no value if there is none
  bool negated;
} RotaryTerm;

typedef struct Tracer {
  Arena *arena;
  Rotary *rotary;
  Shape heads;        // the root's axes but the last
  const Value *start; // what the rotation reads, once that is known
  RotaryTerm terms[2];
  int term_count, steps;
} Tracer;

static bool has_node(const Rotary *r, const Node *node) {
  vec_each (own, &r->nodes) {
    if (*own == node) return true;
  }
  return false;
}

static void note_node(Tracer *t, Node *node) {
  if (!has_node(t->rotary, node)) vec_push(t->arena, &t->rotary->nodes, node);
}

static bool leave_views(Cursor *c, const Shape *shape) {
  for (; value_is(c->value, OP_VIEW); c->value = c->value->node->inputs[0])
    if (!strided_compose(&c->at, shape, &c->value->node->as.view, &c->value->shape, &c->at)) return false;
  return true;
}

static bool find_coordinate(const Cursor *c, const Shape *shape, int axis, Strided *coordinate) {
  Strided along = {0};
  along.strides[axis] = size_of(1);
  return strided_compose(&c->at, shape, &along, &c->value->shape, coordinate);
}

static bool moves(const Strided *walk, const Shape *shape, int axis) {
  return !size_is(shape->dims[axis], 1) && !size_is(walk->strides[axis], 0);
}

static bool is_fixed(const Strided *walk, const Shape *shape, int axes) {
  for (int axis = 0; axis < axes; ++axis)
    if (moves(walk, shape, axis)) return false;
  return size_is_constant(walk->offset);
}

// ---- Tracing one element ----

// False if which part it is depends on the head or the token.
static bool enter_part(Cursor *c, const Shape *shape) {
  const Node *concat = c->value->node;
  const int axis = concat->as.axis;
  Strided along;
  if (!find_coordinate(c, shape, axis, &along) || !is_fixed(&along, shape, shape->rank)) return false;
  for (int64_t i = 0, start = 0; i < concat->input_count; ++i) {
    Value *part = concat->inputs[i];
    if (!size_is_constant(part->shape.dims[axis])) return false;
    Strided within = strided_dense(&part->shape);
    within.offset = size_times(within.strides[axis], -start);
    start += part->shape.dims[axis].constant;
    if (along.offset.constant >= start) continue;
    if (!strided_compose(&c->at, shape, &within, &c->value->shape, &within)) return false;
    *c = (Cursor){part, within};
    return true;
  }
  return false;
}

static bool holds_angles(Value *value, int depth) {
  const Node *node = beneath_views(value)->node;
  if (node->op == OP_CONSTANT || node->op == OP_GATHER || node_is_map(node, SCALAR_SIN) ||
      node_is_map(node, SCALAR_COS))
    return true;
  const bool passes = node->op == OP_CONCAT || node_is_map(node, SCALAR_CAST) ||
                      (node_is_map(node, SCALAR_MUL) && value_uniform_element(node->inputs[1]));
  return passes && depth < MOST_STEPS && holds_angles(node->inputs[0], depth + 1);
}

// Which operand of a product is the table: the one that serves several heads, or else that is made of angles. Or -1.
static int table_operand(const Tracer *t, const Cursor *c, Cursor *table) {
  Cursor operands[2];
  int scores[2] = {0};
  for (int i = 0; i < 2; ++i) {
    operands[i] = (Cursor){c->value->node->inputs[i], c->at};
    if (!leave_views(&operands[i], &t->heads)) return -1;
    for (int axis = 0; axis < t->heads.rank; ++axis) scores[i] += 2 * !moves(&operands[i].at, &t->heads, axis);
    scores[i] += holds_angles(operands[i].value, 0);
  }
  *table = operands[scores[1] > scores[0]];
  return scores[0] == scores[1] ? -1 : scores[1] > scores[0];
}

static bool trace(Tracer *t, RotaryTerm term) {
  if (++t->steps > MOST_STEPS || !leave_views(&term.x, &t->heads)) return false;
  Node *node = term.x.value->node;
  const bool open = term.x.value != t->start, sums = node_is_map(node, SCALAR_ADD) || node_is_map(node, SCALAR_SUB);
  if (open && !term.table.value && sums) {
    RotaryTerm second = term;
    term.x.value = node->inputs[0], second.x.value = node->inputs[1];
    second.negated ^= node_is_map(node, SCALAR_SUB);
    note_node(t, node);
    return trace(t, term) && trace(t, second);
  }
  if (open && !term.table.value && node_is_map(node, SCALAR_MUL)) {
    const int table = table_operand(t, &term.x, &term.table);
    if (table < 0) return false;
    term.x.value = node->inputs[!table];
  } else if (open && node_is_map(node, SCALAR_NEG)) {
    term.x.value = node->inputs[0], term.negated ^= true;
  } else if (!open || node->op != OP_CONCAT || !enter_part(&term.x, &t->heads)) {
    if (t->term_count == COUNT_OF(t->terms)) return false;
    t->terms[t->term_count++] = term;
    return true;
  }
  note_node(t, node);
  return trace(t, term);
}

// Leaves the element's own term first.
static bool trace_element(Tracer *t, int element, const Cursor *first) {
  Value *root = t->rotary->root;
  RotaryTerm term = {.x = {root, strided_dense(&root->shape)}};
  term.x.at.offset = size_of(element);
  t->term_count = t->steps = 0;
  if (!trace(t, term)) return false;
  const Size one = t->terms[0].x.at.offset, other = t->terms[1].x.at.offset;
  if (t->term_count == 2 &&
      (first ? size_same(other, size_plus(first->at.offset, element)) : size_proves_le(other, one)))
    term = t->terms[0], t->terms[0] = t->terms[1], t->terms[1] = term;
  return true;
}

// ---- The rotation ----

static bool lies_past(const Cursor *c, const Cursor *first, int64_t distance, const Shape *shape) {
  for (int axis = 0; axis < shape->rank; ++axis)
    if (!size_is(shape->dims[axis], 1) && !size_same(c->at.strides[axis], first->at.strides[axis])) return false;
  return c->value == first->value && size_same(c->at.offset, size_plus(first->at.offset, distance));
}

// `firsts` are the terms of element 0.
static bool is_rotated(const Tracer *t, const RotaryTerm *firsts, int element) {
  const RotaryParameters *p = &t->rotary->p;
  const int distance = p->interleaved ? 1 : p->rotated / 2, second = element / distance % 2;
  const int entry = !p->pair_tables ? element : p->interleaved ? element / 2 << p->spaced_tables : element % distance;
  const RotaryTerm *own = &t->terms[0], *partner = &t->terms[1];
  return t->term_count == 2 && !own->negated && partner->negated == (p->negates && !second) &&
         lies_past(&own->x, &firsts[0].x, element, &t->heads) &&
         lies_past(&partner->x, &firsts[0].x, element + (second ? -distance : distance), &t->heads) &&
         lies_past(&own->table, &firsts[0].table, entry, &t->heads) &&
         lies_past(&partner->table, &firsts[1].table, entry, &t->heads);
}

// Returns how far the cursor went.
static int back_to_even(Cursor *c) {
  const int odd = !size_divides(c->at.offset, size_of(2), NULL);
  c->at.offset = size_plus(c->at.offset, -odd);
  return odd;
}

// Gives the cursors of element 0, for each of the reads.
static bool match_rotation(Tracer *t, Cursor *cursors) {
  RotaryParameters *p = &t->rotary->p;
  if (!trace_element(t, 0, NULL) || t->term_count != 2 || !t->terms[0].table.value || !t->terms[1].table.value)
    return false;
  const RotaryTerm firsts[] = {t->terms[0], t->terms[1]};
  const Size distance = size_sub(firsts[1].x.at.offset, firsts[0].x.at.offset);
  t->start = firsts[0].x.value;
  if (!size_is_constant(distance) || distance.constant < 1 || 2 * distance.constant > p->head ||
      !trace_element(t, (int)distance.constant, &firsts[0].x))
    return false;
  p->interleaved = distance.constant == 1;
  p->rotated = p->interleaved ? p->head : 2 * (int)distance.constant;
  p->negates = firsts[1].negated;
  p->pair_tables = lies_past(&t->terms[0].table, &firsts[0].table, 0, &t->heads);
  p->spaced_tables = p->interleaved && p->pair_tables && trace_element(t, 2, &firsts[0].x) &&
                     lies_past(&t->terms[0].table, &firsts[0].table, 2, &t->heads);
  for (int element = 0; element < p->head; ++element) {
    if (!trace_element(t, element, &firsts[0].x)) return false;
    const RotaryTerm *own = &t->terms[0];
    const bool passes = t->term_count == 1 && !own->table.value && !own->negated &&
                        lies_past(&own->x, &firsts[0].x, element, &t->heads);
    if (passes && p->interleaved && element < p->rotated) p->rotated = element;
    if (element < p->rotated ? !is_rotated(t, firsts, element) : !passes) return false;
  }
  cursors[ROTARY_HEADS] = firsts[0].x, cursors[ROTARY_COSINES] = firsts[0].table,
  cursors[ROTARY_SINES] = firsts[1].table;
  for (int i = 0; i < ROTARY_READS; ++i) cursors[i].at.strides[t->heads.rank] = size_of(1);
  if (p->spaced_tables)
    p->first_cosine = back_to_even(&cursors[ROTARY_COSINES]), p->first_sine = back_to_even(&cursors[ROTARY_SINES]);
  return p->rotated % (p->interleaved ? ROTARY_VECTOR : 2 * ROTARY_VECTOR) == 0;
}

// ---- The norm ----

// True if the value's last axis is the head.
static bool has_head_last(const Cursor *c, const Shape *shape) {
  const int last = c->value->shape.rank - 1;
  Strided along;
  return last >= 0 && size_same(c->value->shape.dims[last], shape->dims[shape->rank - 1]) &&
         find_coordinate(c, shape, last, &along) && is_fixed(&along, shape, shape->rank - 1) &&
         size_is(along.offset, 0) && size_is(along.strides[shape->rank - 1], 1);
}

static const float *constants_by_element(Arena *arena, Value *value) {
  const int last = value->shape.rank - 1;
  Strided walk;
  const float *data = value_constant_data(value, &walk);
  if (!data || !is_fixed(&walk, &value->shape, last) || !size_is_constant(walk.strides[last])) return NULL;
  float *constants = arena_new(arena, float, value->shape.dims[last].constant);
  for (int64_t i = 0; i < value->shape.dims[last].constant; ++i)
    constants[i] = data[walk.offset.constant + i * walk.strides[last].constant];
  return constants;
}

// Returns what the step reads, or NULL.
static Value *match_adjustment(Tracer *t, Node *node, Adjustment *step) {
  note_node(t, node);
  Value *half = node_is_map(node, SCALAR_CAST) ? node->inputs[0] : NULL;
  if (half && (half->type == DTYPE_F16 || half->type == DTYPE_BF16) && node_is_map(half->node, SCALAR_CAST)) {
    note_node(t, half->node);
    *step = (Adjustment){.op = SCALAR_CAST, .rounding = half->type};
    return half->node->inputs[0]->type == DTYPE_F32 ? half->node->inputs[0] : NULL;
  }
  for (int i = 0; i < 2 && (node_is_map(node, SCALAR_MUL) || node_is_map(node, SCALAR_ADD)); ++i) {
    *step = (Adjustment){.op = node->as.scalar, .constants = constants_by_element(t->arena, node->inputs[i])};
    if (step->constants) return node->inputs[!i];
  }
  return NULL;
}

static bool is_only_read_within(const Rotary *r, const Value *value) {
  for_each_use (use, value) {
    if (!has_node(r, use->node) && !(use->node->op == OP_VIEW && is_only_read_within(r, use->node->outputs[0])))
      return false;
  }
  return true;
}

static bool is_closed(const Rotary *r) {
  vec_each (node, &r->nodes) {
    if ((*node)->outputs[0] != r->root && !is_only_read_within(r, (*node)->outputs[0])) return false;
  }
  return true;
}

// Moves the cursor from the result of a norm and its adjustments to the norm's input.
static bool match_head_norm(Tracer *t, Cursor *c) {
  Rotary *r = t->rotary;
  Norm norm;
  for (;;) {
    if (!leave_views(c, &r->root->shape) || !value_is(c->value, OP_MAP) || !has_head_last(c, &r->root->shape))
      return false;
    if (match_norm(c->value, &norm)) break;
    if (!r->p.rotated || r->adjustment_count == MOST_ADJUSTMENTS) return false;
    c->value = match_adjustment(t, c->value->node, &r->adjustments[r->adjustment_count++]);
    if (!c->value) return false;
  }
  for (int i = 0; i < norm.node_count; ++i)
    if (norm.nodes[i]->op != OP_VIEW) note_node(t, norm.nodes[i]);
  r->p.normalises = true, r->p.centres = norm.centres, r->epsilon = norm.epsilon;
  c->value = norm.input;
  return norm.axes == 1u << (c->value->shape.rank - 1) && leave_views(c, &r->root->shape) && is_closed(r);
}

// ---- The whole ----

// The value's axes but the last, as one, at the innermost that moves. A video's table has three for its tokens.
static bool find_merged_coordinate(const Cursor *c, const Shape *shape, RotaryRead *read) {
  const Shape *table = &c->value->shape;
  int axis = table->rank - 2;
  if (axis < 1) return false;
  Shape rows = *table;
  --rows.rank;
  const Strided along = strided_dense(&rows);
  read->merged_axes = (2u << axis) - 1;
  while (axis > 0 && size_is(table->dims[axis], 1)) --axis;
  return strided_compose(&c->at, shape, &along, table, &read->coordinates[axis]);
}

// `count` neighbouring elements are read from the cursor on.
static bool read_from(const Cursor *c, Shape shape, int count, bool merges, RotaryRead *read) {
  const int last = shape.rank - 1;
  shape.dims[last] = size_of(count);
  *read = (RotaryRead){.value = c->value, .inner_axis = -1};
  if (merges && !find_merged_coordinate(c, &shape, read)) return false;
  for (int axis = 0; axis < c->value->shape.rank; ++axis) {
    const Strided *coordinate = &read->coordinates[axis];
    const bool merged = read->merged_axes >> axis & 1;
    if (!merged && !find_coordinate(c, &shape, axis, &read->coordinates[axis])) return false;
    if (size_is(coordinate->strides[last], 0)) continue;
    bool aligned = !merged && size_is(coordinate->strides[last], 1) &&
                   size_divides(coordinate->offset, size_of(ROTARY_VECTOR), NULL);
    for (int i = 0; i < last; ++i)
      aligned &= !moves(coordinate, &shape, i) || size_divides(coordinate->strides[i], size_of(ROTARY_VECTOR), NULL);
    if (!aligned || read->inner_axis >= 0) return false;
    read->inner_axis = axis;
  }
  return read->inner_axis >= 0 && c->value->type == DTYPE_F32 && !value_uniform_element(c->value);
}

bool rotary_match(Arena *arena, Value *root, Rotary *rotary) {
  const Shape *shape = &root->shape;
  if (root->type != DTYPE_F32 || shape->rank < 2 || size_is(shape_count(shape), 0)) return false;
  const Size head = shape->dims[shape->rank - 1];
  if (!size_is_constant(head) || head.constant % ROTARY_VECTOR || head.constant > WIDEST_HEAD) return false;
  const Rotary blank = {.p.head = (int)head.constant, .root = root};
  Tracer t = {.arena = arena, .rotary = rotary, .heads = *shape};
  --t.heads.rank;
  Cursor cursors[ROTARY_READS];
  *rotary = blank;
  note_node(&t, root->node);
  if (!match_rotation(&t, cursors) || !is_closed(rotary)) {
    *rotary = blank;
    cursors[ROTARY_HEADS] = (Cursor){root, strided_dense(shape)};
    if (!value_is(root, OP_MAP)) return false;
  }
  const Rotary rotation = *rotary;
  Cursor input = cursors[ROTARY_HEADS];
  if (!match_head_norm(&t, &input) || !read_from(&input, *shape, rotary->p.head, false, &rotary->reads[ROTARY_HEADS])) {
    *rotary = rotation;
    if (!rotary->p.rotated ||
        !read_from(&cursors[ROTARY_HEADS], *shape, rotary->p.head, false, &rotary->reads[ROTARY_HEADS]))
      return false;
  }
  rotary->read_count = rotary->p.rotated ? ROTARY_READS : ROTARY_COSINES;
  const int entries = rotary->p.rotated >> rotary->p.pair_tables << rotary->p.spaced_tables;
  for (int i = ROTARY_COSINES; i < (int)rotary->read_count; ++i)
    if (!read_from(&cursors[i], *shape, entries, false, &rotary->reads[i]) &&
        !read_from(&cursors[i], *shape, entries, true, &rotary->reads[i]))
      return false;
  return true;
}
