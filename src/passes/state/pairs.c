// Finds the parts of a model's state, and ties their extents together.
#include "passes/state/pairs.h"

#include <ctype.h>
#include <string.h>

#include "base/table.h"
#include "ir/body.h"
#include "ir/ops.h"
#include "ir/sizes/mentions.h"
#include "passes/state/state.h"

// ---- Patterns ----

static bool is_conversion(const Value *value) {
  const Node *node = value->node;
  if (node_is_map(node, SCALAR_CAST)) return dtype_is_float(value->type) && dtype_is_float(node->inputs[0]->type);
  if (node->op != OP_VIEW || node->inputs[0]->shape.rank != value->shape.rank) return false;
  for (int axis = 0; axis < value->shape.rank; ++axis) {
    const Size own = value->shape.dims[axis], source = node->inputs[0]->shape.dims[axis];
    if (!size_same(own, source) && !size_as_symbol(source)) return false;
  }
  return size_is(node->as.view.offset, 0) && strided_is_dense(&node->as.view, &value->shape);
}

Value *beneath_conversions(Value *value) {
  while (is_conversion(value)) value = value->node->inputs[0];
  return value;
}

Value *outermost_source(Value *value) {
  for (value = beneath_conversions(value); value_is(value, OP_INPUT) && value->node->graph->owner;)
    value = beneath_conversions(body_input_source(value));
  return value;
}

Node *growth_of(Value *next, const Value *input) {
  Node *node = beneath_conversions(next)->node;
  const bool adds = node->op == OP_APPEND || (node->op == OP_CONCAT && node->input_count == 2);
  return adds && outermost_source(node->inputs[0]) == input ? node : NULL;
}

Value *branch_result(Value *value, int branch) {
  value = beneath_conversions(value);
  const Node *node = value->node;
  int index = 0;
  while (node->outputs[index] != value) ++index;
  return node->op == OP_IF ? graph_output(node->bodies[branch])->inputs[index] : NULL;
}

// ---- Pairs ----

typedef struct Finder {
  Module *module;
  Signature *signature;
  StateLayout *layout;
  const Symbol *past;
  Table ties; // Symbol -> Size
} Finder;

static Value *input_of(const Finder *f, int index) { return f->module->graph->inputs.items[index]; }
static Value *output_of(const Finder *f, int index) { return graph_output(f->module->graph)->inputs[index]; }

// A merged decoder takes its first step in the If's second branch, and the later ones in its first.
static Node *later_growth(const Finder *f, int input, int output) {
  Value *later = branch_result(output_of(f, output), 0);
  return growth_of(later ? later : output_of(f, output), input_of(f, input));
}

// As "past_key_values.0.key" goes with "present.0.key", and "past_key" with "present_key".
static bool names_pair(const char *input, const char *output) {
  static const char *const pasts[] = {"past_key_values", "past"}, present[] = "present";
  for (int i = 0; i < COUNT_OF(pasts); ++i)
    if (!strncmp(input, pasts[i], strlen(pasts[i])) && !strncmp(output, present, strlen(present)) &&
        !strcmp(input + strlen(pasts[i]), output + strlen(present)))
      return true;
  return false;
}

static void add_pair(Finder *f, int input, int output) {
  const Port *from = &f->signature->inputs.items[input], *to = &f->signature->outputs.items[output];
  if (state_part_of_input(f->layout, input) || state_part_of_output(f->layout, output))
    fail(FERRULE_INVALID_ARGUMENT, "input '%s' or output '%s' is in two pairs of the state", from->name, to->name);
  if (from->type != to->type || from->shape.rank != to->shape.rank || from->kind != FERRULE_TENSOR ||
      to->kind != FERRULE_TENSOR)
    fail(FERRULE_INVALID_ARGUMENT,
         "output '%s' cannot be the next value of input '%s': they are not tensors of one type and rank", to->name,
         from->name);
  vec_push(f->module->arena, &f->layout->parts, (StatePart){STATE_REPLACED, input, output, -1});
}

static void find_pairs(Finder *f, const StateRequest *request) {
  const Signature *signature = f->signature;
  vec_each (pair, &request->pairs) {
    const int input = signature_find_input(signature, pair->input),
              output = signature_find_output(signature, pair->output);
    if (input < 0 || output < 0)
      fail(FERRULE_INVALID_ARGUMENT, "the state names %s '%s', which the model lacks", input < 0 ? "input" : "output",
           input < 0 ? pair->input : pair->output);
    add_pair(f, input, output);
  }
  for (int output = 0; request->automatic && output < signature->outputs.count; ++output)
    for (int input = 0; input < signature->inputs.count && !state_part_of_output(f->layout, output); ++input)
      if (!state_part_of_input(f->layout, input) &&
          (later_growth(f, input, output) ||
           names_pair(signature->inputs.items[input].name, signature->outputs.items[output].name)))
        add_pair(f, input, output);
  if (!f->layout->parts.count)
    fail(FERRULE_INVALID_ARGUMENT,
         "no output of the model adds to an input or is named as its present: declare the state's "
         "pairs as INPUT=OUTPUT");
}

// ---- Ties ----

static Size tied(const Symbol *symbol, void *argument) {
  const Size *size = table_get_pointer(&((Finder *)argument)->ties, symbol);
  return size ? size_substitute(*size, tied, argument) : size_of_atom(symbol);
}

static Size with_ties(Finder *f, Size size) { return size_substitute(size, tied, f); }

static bool is_symbol(const Symbol *symbol, const void *other) { return symbol == other; }

static void tie(Finder *f, Size extent, Size to) {
  const Symbol *symbol = size_as_symbol(with_ties(f, extent));
  to = with_ties(f, to);
  if (symbol && !symbol->late && !size_is_late(to) && !size_any_symbol(to, is_symbol, symbol))
    table_put_pointer(&f->ties, symbol, arena_copy(f->ties.arena, &to, sizeof to));
}

static _Noreturn void refuse_part(const Finder *f, const StatePart *part, const char *reason) {
  fail(FERRULE_UNSUPPORTED, "output '%s' cannot stay in place as the next value of input '%s': %s",
       f->signature->outputs.items[part->output].name, f->signature->inputs.items[part->input].name, reason);
}

static bool is_read_once(Value *value) {
  const bool is_outer = !value_is(value, OP_INPUT) || value->node->graph->owner;
  return value->use_count == 1 &&
         (!is_outer || is_read_once(value_is(value, OP_INPUT) ? body_input_source(value) : value->node->inputs[0]));
}

static void note_growth(Finder *f, StatePart *part, Node *growth) {
  const Value *input = input_of(f, part->input);
  part->axis = growth_axis(growth);
  const Size past = input->shape.dims[part->axis], rows = growth->inputs[1]->shape.dims[part->axis];
  if (growth->op == OP_APPEND && !growth->as.append.clears &&
      size_same(past, growth->outputs[0]->shape.dims[part->axis])) {
    if (is_read_once(growth->inputs[0])) part->kind = STATE_UPDATED; // or another reader would see the new rows
    return;
  }
  if (!size_as_symbol(past) || size_lower_bound(past) > 0)
    refuse_part(f, part, "its length must vary, and from 0, so give the input such a range");
  if (!f->past) f->past = size_as_symbol(past), f->layout->appended = rows;
  if (size_is_late(rows) || !size_same(with_ties(f, rows), with_ties(f, f->layout->appended)))
    refuse_part(f, part, "it grows by another number of rows than the others, or by one that data decides");
  tie(f, past, size_of_atom(f->past));
  part->kind = STATE_GROWING;
  if (growth->op == OP_APPEND) growth->as.append.clears = false; // nothing reads what follows the rows
}

// The later steps of a merged decoder read the encoder's keys and values, and give an empty tensor for them.
static void note_kept(Finder *f, StatePart *part) {
  const Value *first = branch_result(output_of(f, part->output), 1), *input = input_of(f, part->input);
  Node *choice = beneath_conversions(output_of(f, part->output))->node, *end = graph_output(choice->bodies[0]);
  int index = 0;
  while (choice->outputs[index] != beneath_conversions(output_of(f, part->output))) ++index;
  const Value *later = end->inputs[index];
  if (outermost_source(end->inputs[index]) != input && !size_is(shape_count(&later->shape), 0)) return;
  vec_each (inner, &choice->bodies[0]->inputs) {
    if (outermost_source(*inner) != input || (*inner)->type != later->type) continue;
    node_set_input(end, index, *inner);
    part->kind = STATE_KEPT;
  }
  if (part->kind != STATE_KEPT) refuse_part(f, part, "the later steps neither read it nor give it");
  for (int axis = 0; axis < input->shape.rank; ++axis) tie(f, input->shape.dims[axis], first->shape.dims[axis]);
}

static void note_branches(Finder *f, const StatePart *part) {
  Value *flag = beneath_views(beneath_conversions(output_of(f, part->output))->node->inputs[0]);
  int index = 0;
  while (index < f->signature->inputs.count && input_of(f, index) != flag) ++index;
  if (index == f->signature->inputs.count || (f->layout->started >= 0 && f->layout->started != index))
    refuse_part(f, part, "it comes from an If whose condition is not the one input that says whether there is a past");
  f->layout->started = index;
}

static void classify(Finder *f, StatePart *part) {
  Node *growth = later_growth(f, part->input, part->output);
  const bool branches = branch_result(output_of(f, part->output), 0);
  if (growth)
    note_growth(f, part, growth);
  else if (branches)
    note_kept(f, part);
  if (branches && part->kind != STATE_REPLACED) note_branches(f, part);
}

static bool has_word(const char *text, const char *word) {
  for (; *text; ++text) {
    size_t i = 0;
    while (word[i] && tolower((unsigned char)text[i]) == word[i]) ++i;
    if (!word[i]) return true;
  }
  return false;
}

static bool is_private_symbol(const Finder *f, int input, Size extent) {
  int count = 0;
  for (int i = 0; i < f->signature->inputs.count; ++i)
    for (int axis = 0; axis < input_of(f, i)->shape.rank; ++axis)
      count += size_same(input_of(f, i)->shape.dims[axis], extent);
  return size_as_symbol(extent) && count == 1 && !state_part_of_input(f->layout, input);
}

// Exporters give a mask's length a name of its own, and leave it to the caller to make it the total.
static void tie_masks(Finder *f) {
  const Size total = with_ties(f, size_add(size_of_atom(f->past), f->layout->appended));
  for (int i = 0; i < f->signature->inputs.count; ++i) {
    const Port *port = &f->signature->inputs.items[i];
    if (port->shape.rank < 2) continue;
    const Size length = port->shape.dims[port->shape.rank - 1];
    if (is_private_symbol(f, i, length) && has_word(port->name, "mask") && !has_word(port->name, "encoder"))
      tie(f, length, total);
    if (port->shape.rank == 2 && f->layout->mask < 0 && size_same(with_ties(f, length), total)) f->layout->mask = i;
  }
}

// An extent that has become another takes that one's range too.
static void share_ranges(Finder *f, int input, int axis) {
  const Signature *signature = f->signature;
  const Size extent = with_ties(f, signature->inputs.items[input].shape.dims[axis]);
  vec_each (profile, &signature->profiles) {
    ShapeRange *range = &(*profile)[input];
    if (size_is_constant(extent)) range->min[axis] = range->opt[axis] = range->max[axis] = extent.constant;
    for (int i = 0; size_as_symbol(extent) && i < signature->inputs.count; ++i)
      for (int other = 0; other < signature->inputs.items[i].shape.rank; ++other) {
        if (!size_same(signature->inputs.items[i].shape.dims[other], extent)) continue;
        range->min[axis] = (*profile)[i].min[other];
        range->opt[axis] = (*profile)[i].opt[other];
        range->max[axis] = (*profile)[i].max[other];
      }
  }
}

static void require_shapes_to_last(Finder *f, const StatePart *part) {
  Shape expected = input_of(f, part->input)->shape;
  const Node *growth = later_growth(f, part->input, part->output);
  const Value *first = branch_result(output_of(f, part->output), 1);
  const Value *next = growth ? growth->outputs[0] : part->kind == STATE_KEPT ? first : output_of(f, part->output);
  if (part->kind == STATE_GROWING && first) {
    Shape alone = expected;
    alone.dims[part->axis] = f->layout->appended;
    if (!shape_same(&alone, &first->shape)) refuse_part(f, part, "the first step does not give just the new rows");
  }
  if (part->kind == STATE_GROWING) expected.dims[part->axis] = size_add(expected.dims[part->axis], f->layout->appended);
  if (!shape_same(&expected, &next->shape))
    refuse_part(f, part,
                arena_printf(f->module->arena,
                             "its shape is %s, which is neither the input's, %s, nor that with rows added at the end",
                             op_spell_shape(f->module->graph, &next->shape),
                             op_spell_shape(f->module->graph, &input_of(f, part->input)->shape)));
}

// The capacity ends where the past's range does, and one step further.
static void limit_total(const Finder *f) {
  Graph *g = f->module->graph;
  const int64_t most = f->past->max + size_lower_bound(f->layout->appended);
  if (most >= OPEN_EXTENT) return;
  g->cursor = NULL;
  f->module->origin = (Origin){0};
  op_check(g, size_less(size_add(size_of_atom(f->past), f->layout->appended), size_of(most + 1)),
           "the past and the new rows together are longer than the past's range allows");
}

void state_prepare(Module *module, const StateRequest *request) {
  if (!request->automatic && !request->pairs.count) return;
  Arena *scratch = arena_open();
  Finder f = {module, &module->signature, arena_new(module->arena, StateLayout, 1), NULL, {.arena = scratch}};
  f.layout->mask = f.layout->started = -1;
  find_pairs(&f, request);
  vec_each (part, &f.layout->parts) classify(&f, part);
  if (f.past) tie_masks(&f);
  for (int i = 0; i < f.signature->inputs.count; ++i)
    for (int axis = 0; axis < input_of(&f, i)->shape.rank; ++axis) share_ranges(&f, i, axis);
  f.layout->appended = with_ties(&f, f.layout->appended);
  module_substitute(module, tied, &f);
  vec_each (part, &f.layout->parts) require_shapes_to_last(&f, part);
  if (f.past) limit_total(&f);
  module->signature.state = f.layout;
  arena_close(scratch);
}
