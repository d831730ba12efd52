// Graphs, which hold captured work.
#include <stdlib.h>

#include "driver/state.h"

struct CUgraphExec_st {
  Handle handle;
  CudaGraph graph;
  Work *first;
};

CudaResult cuGraphDestroy(CudaGraph graph) {
  ENTER(RELEASING);
  REQUIRE_HANDLE(graph, GRAPH);
  work_free(graph->first);
  handle_free(graph);
  return DRIVER_SUCCESS;
}

static bool is_ready(const Work *node) {
  for (size_t i = 0; i < node->after.count; ++i)
    if (!node->after.nodes[i]->placed) return false;
  return !node->placed;
}

// The latest node that may run, which is the order most likely to show a missing edge.
static Work *latest_ready(Work *from, bool branches) {
  Work *found = NULL;
  for (Work *node = from; node && (branches || !found); node = node->next)
    if (is_ready(node)) found = node;
  return found;
}

CudaResult cuGraphInstantiateWithFlags(CudaGraphExec *executable, CudaGraph graph, unsigned long long flags) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(graph, GRAPH);
  REQUIRE(!flags, NOT_SUPPORTED, "the stand-in knows no flags");
  *executable = handle_new(EXECUTABLE, sizeof **executable);
  (*executable)->graph = graph;
  Work **link = &(*executable)->first;
  bool branches = false;
  for (Work *node = graph->first; node; node = node->next) {
    node->placed = false;
    branches |= node->next && (node->next->after.count != 1 || node->next->after.nodes[0] != node);
  }
  for (Work *node = graph->first; (node = latest_ready(branches ? graph->first : node, branches));
       link = &(*link)->next) {
    node->placed = true;
    *link = work_clone(node);
    (*link)->original = node;
  }
  return DRIVER_SUCCESS;
}

CudaResult cuGraphExecDestroy(CudaGraphExec executable) {
  ENTER(RELEASING);
  REQUIRE_HANDLE(executable, EXECUTABLE);
  work_free(executable->first);
  handle_free(executable);
  return DRIVER_SUCCESS;
}

CudaResult cuGraphLaunch(CudaGraphExec executable, CudaStream stream) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(executable, EXECUTABLE);
  REQUIRE(!stream_is_capturing(stream), STREAM_CAPTURE_UNSUPPORTED, "a graph is launched into a capture");
  for (const Work *node = executable->first; node; node = node->next) {
    REQUIRE(!node->function || handle_is(node->function, FUNCTION), INVALID_HANDLE, "a node's module was unloaded");
    TRY(memory_check(node));
  }
  for (const Work *node = executable->first; node; node = node->next) TRY(stream_submit(stream, node));
  return DRIVER_SUCCESS;
}

static CudaResult find_node(CudaGraphExec executable, CudaGraphNode node, WorkKind kind, Work **found) {
  REQUIRE_HANDLE(executable, EXECUTABLE);
  REQUIRE(handle_is(executable->graph, GRAPH), INVALID_VALUE, "the node's graph has been destroyed");
  *found = executable->first;
  while (*found && (*found)->original != node) *found = (*found)->next;
  REQUIRE(*found && (*found)->kind == kind, INVALID_VALUE, "the graph has no such node of this kind");
  return DRIVER_SUCCESS;
}

static CudaResult replace_node(Work *node, const Work *changed) {
  TRY(memory_check(changed));
  Work *clone = work_clone(changed);
  clone->next = node->next;
  free(node->owned);
  *node = *clone;
  free(clone);
  return DRIVER_SUCCESS;
}

CudaResult cuGraphExecKernelNodeSetParams_v2(CudaGraphExec executable, CudaGraphNode node,
                                             const CudaKernelNode *kernel) {
  ENTER(IN_CONTEXT);
  TRY(find_node(executable, node, WORK_KERNEL, &node));
  Work changed = *node;
  TRY(kernel_work(&changed, kernel->function, kernel->grid, kernel->block, kernel->shared_bytes, kernel->parameters,
                  kernel->extra));
  return replace_node(node, &changed);
}

static u8 *side_address(const CudaCopySide *side) {
  return (side->memory_type == MEMORY_TYPE_DEVICE ? (u8 *)side->device : (u8 *)side->host) + side->x;
}

CudaResult cuGraphExecMemcpyNodeSetParams(CudaGraphExec executable, CudaGraphNode node, const CudaCopyNode *copy,
                                          CudaContext context) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(context, CONTEXT);
  TRY(find_node(executable, node, WORK_COPY, &node));
  REQUIRE(copy->width && copy->height == 1 && copy->depth == 1, INVALID_VALUE, "only a copy of one row can be changed");
  REQUIRE((copy->to.memory_type == MEMORY_TYPE_DEVICE) == node->to_device &&
              (copy->from.memory_type == MEMORY_TYPE_DEVICE) == node->from_device,
          INVALID_VALUE, "a copy cannot change its kinds of memory");
  Work changed = *node;
  changed.to = side_address(&copy->to);
  changed.from = side_address(&copy->from);
  changed.bytes = copy->width;
  return replace_node(node, &changed);
}

CudaResult cuGraphExecMemsetNodeSetParams(CudaGraphExec executable, CudaGraphNode node, const CudaFillNode *fill,
                                          CudaContext context) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(context, CONTEXT);
  TRY(find_node(executable, node, WORK_FILL, &node));
  REQUIRE(fill->width && fill->height == 1 && fill->element_bytes == 1, INVALID_VALUE, "not a fill of a row of bytes");
  Work changed = *node;
  changed.to = (u8 *)fill->to;
  changed.bytes = fill->width;
  changed.value = (u8)fill->value;
  return replace_node(node, &changed);
}
