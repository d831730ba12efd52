// Moves each convolution and matmul, with the maps that follow it, down to the last of those maps. Their other operands
// are then ready before the product starts. The cast of an output moves up to what it casts, whose kernel can then
// write it too, and whose memory need not last until the end.
#include "passes/pass.h"

typedef struct Place {
  bool follows_product;
  int cluster; // the position of the node that stays where it is, and that this one has joined
  Node *head;  // in that node's place: the cluster's first node
} Place;

// The earliest cluster that reads the value, if the value is read there by a map; else -1.
static int cluster_to_join(const Value *value, const Place *places) {
  const Node *first = NULL;
  for_each_use (use, value) {
    if (!first || places[use->node->position].cluster < places[first->position].cluster) first = use->node;
  }
  return first && first->op == OP_MAP ? places[first->position].cluster : -1;
}

static void raise_output_casts(Graph *graph) {
  const Node *end = graph_output(graph);
  for (int i = 0; i < end->input_count; ++i) {
    Node *cast = end->inputs[i]->node;
    if (!node_is_map(cast, SCALAR_CAST) || cast->fault || shape_is_late(&cast->outputs[0]->shape)) continue;
    Node *source = cast->inputs[0]->node;
    if (source->op > OP_CONSTANT && source->next != cast) node_move_before(cast, source->next);
  }
}

void order_epilogues(Pass *pass, Graph *graph) {
  raise_output_casts(graph);
  graph_number_nodes(graph);
  Place *places = arena_new(pass->scratch, Place, graph->last->position + 1);
  for_each_node (node, graph) {
    Place *place = &places[node->position];
    *place = (Place){is_product(node), node->position, node};
    for (int i = 0; node->op == OP_MAP && i < node->input_count; ++i)
      place->follows_product |= places[node->inputs[i]->node->position].follows_product;
  }
  for_each_node_backwards (node, graph) {
    const int cluster = places[node->position].follows_product ? cluster_to_join(node->outputs[0], places) : -1;
    if (cluster < 0) continue;
    node_move_before(node, places[cluster].head);
    places[cluster].head = node;
    places[node->position].cluster = cluster;
  }
}
