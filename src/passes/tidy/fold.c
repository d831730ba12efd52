// Computes at build time what depends on constants alone. Only the last value of each such computation is kept, views
// stay views, and a result that is far larger than what it is made from is left to run time. A large weight stays an
// expression too (see ir/weight.h), if all that read it can take it so.
#include "eval/eval.h"
#include "eval/streaming.h"
#include "ir/sizes/mentions.h"
#include "ir/weight.h"
#include "passes/pass.h"

enum {
  FREE_FOR_MAPS = 1 << 16,   // elements that any result may have; a map costs little at run time, since it fuses
  FREE_FOR_OTHERS = 1 << 21, // these would take a kernel and a buffer of that size anyway
  MOST_ON_THE_WAY = 1 << 25, // unless the constants themselves are larger
  MOST_DEPTH = 64
};

typedef struct Folding {
  bool constant, wanted, chosen;
  bool only_maps, stays;
  int depth;
  int64_t elements; // of the constants that it is made from
} Folding;

static bool can_fold(const Node *node) {
  if (node->op == OP_INPUT || node->op == OP_SIZES || node->op == OP_QUANTIZE || node->op == OP_DEQUANTIZE)
    return false;
  return node->output_count == 1 && !node->binds.count && !node->bodies[0] &&
         shape_is_constant(&node->outputs[0]->shape);
}

static int64_t count_of(const Node *node) { return shape_count(&node->outputs[0]->shape).constant; }

static void find_symbolic(void *found, Size size) { *(bool *)found |= !size_is_constant(size); }

static Folding examine(const Node *node, const Folding *all) {
  bool symbolic = false;
  node_visit_attribute_sizes(node, find_symbolic, &symbolic);
  if (symbolic || !can_fold(node)) return (Folding){0};
  Folding folding = {.constant = true, .only_maps = node->op == OP_MAP || node->op == OP_VIEW || !node->input_count};
  if (node->op == OP_CONSTANT) folding.elements = count_of(node);
  for (int i = 0; i < node->input_count; ++i) {
    const Folding *input = &all[node->inputs[i]->node->position];
    if (!input->constant) return (Folding){0};
    folding.only_maps &= input->only_maps;
    if (input->depth >= folding.depth) folding.depth = input->depth + 1;
    folding.elements = node->op == OP_CONCAT ? min_i64(folding.elements + input->elements, count_of(node))
                                             : max_i64(folding.elements, input->elements);
  }
  folding.constant = count_of(node) <= max_i64(folding.elements, MOST_ON_THE_WAY);
  return folding;
}

static bool is_modest(const Node *node, const Folding *folding) {
  return count_of(node) <= max_i64(folding->elements, folding->only_maps ? FREE_FOR_MAPS : FREE_FOR_OTHERS);
}

// A GPU's kernels pack their weights from any expression. The host's products want theirs in memory, unless they can
// stream them from fewer bytes. Passes rewrite the filters of a picture's first layer, which are few, as constants.
static bool takes_expression(const Pass *pass, const Use *use) {
  enum { FEW_CHANNELS = 4 };
  const Node *node = use->node;
  if (!pass->options->for_gpu)
    return use->index == streamed_operand(node) && value_is_weight(node->inputs[use->index]) &&
           weight_is_compact(node->inputs[use->index]);
  if (node->op == OP_CONV) return use->index == 1 && size_lower_bound(node->inputs[1]->shape.dims[1]) > FEW_CHANNELS;
  return node->op == OP_MATMUL || (node->op == OP_GATHER && use->index == 0);
}

static bool stays_an_expression(const Pass *pass, const Node *node, const Folding *all) {
  if (node->output_count != 1 || size_upper_bound(shape_count(&node->outputs[0]->shape)) <= LARGE_WEIGHT) return false;
  for_each_use (use, node->outputs[0]) {
    if (!all[use->node->position].stays && !(takes_expression(pass, use) && value_is_large_weight(node->outputs[0])))
      return false;
  }
  return node->outputs[0]->uses;
}

// Besides the last values, it takes small ones that are shared or deep, so that no work is done again and again.
static void choose(const Pass *pass, Graph *graph, Folding *all) {
  for_each_node_backwards (node, graph) {
    Folding *folding = &all[node->position];
    folding->stays = stays_an_expression(pass, node, all);
    if (folding->constant && !folding->stays && node->op != OP_VIEW && node->op != OP_CONSTANT) {
      const bool waypoint = node->outputs[0]->use_count > 1 || folding->depth % MOST_DEPTH < 2;
      folding->chosen = folding->wanted ? is_modest(node, folding) : waypoint && count_of(node) <= FREE_FOR_MAPS;
    }
    // A small constant that the importer worked out may repeat itself too.
    if (node->op == OP_CONSTANT && !node->as.constant.name)
      folding->chosen = folding->wanted && count_of(node) > 1 && count_of(node) <= FREE_FOR_MAPS;
    if (!folding->constant || (folding->wanted && !folding->chosen))
      for (int i = 0; i < node->input_count; ++i) all[node->inputs[i]->node->position].wanted = true;
  }
}

// Drops each axis along which the tensor repeats itself.
static void drop_repeats(HostTensor *tensor) {
  if (!host_tensor_count(tensor)) return;
  char *data = tensor->data;
  size_t outer = 1, slice = host_tensor_bytes(tensor);
  for (int axis = 0; axis < tensor->rank; outer *= (size_t)tensor->dims[axis++]) {
    const size_t block = slice;
    slice /= (size_t)tensor->dims[axis];
    size_t same = 0;
    while (same < outer && !memcmp(data + same * block, data + same * block + slice, block - slice)) ++same;
    if (same < outer || slice == block) continue;
    for (size_t i = 1; i < outer; ++i) memmove(data + i * slice, data + i * block, slice);
    tensor->dims[axis] = 1;
  }
}

static void fold(Pass *pass, Node *node, const Folding *folding) {
  Value *value = node->outputs[0];
  Arena *arena = arena_open();
  HostTensor tensor;
  if (eval_constant(arena, value, max_i64(folding->elements, MOST_ON_THE_WAY), &tensor)) {
    drop_repeats(&tensor);
    const Shape shape = shape_of_ints(tensor.rank, tensor.dims);
    if (node->op != OP_CONSTANT || !shape_same(&shape, &value->shape)) {
      Graph *g = rewrite_at(node);
      const void *data = arena_copy(pass->module->arena, tensor.data, host_tensor_bytes(&tensor));
      replace_node(pass, node, op_broadcast(g, op_constant(g, value->type, &shape, data), &value->shape));
    }
  }
  arena_close(arena);
}

void fold_constants(Pass *pass, Graph *graph) {
  graph_number_nodes(graph);
  Folding *all = arena_new(pass->scratch, Folding, graph->last->position + 1);
  for_each_node (node, graph) all[node->position] = examine(node, all);
  choose(pass, graph, all);
  for_each_node (node, graph) {
    if (all[node->position].chosen) fold(pass, node, &all[node->position]);
    if (node->op == OP_VIEW) merge_view(pass, node);
  }
}
