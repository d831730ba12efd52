#include "runtime/command.h"

#include "runtime/range.h"

enum { ARGUMENT_ALIGNMENT = 128 };
// Earlier drivers cannot capture a programmatic dependent launch in a graph.
enum { FIRST_VERSION_TO_CAPTURE_OVERLAP = 12030 };

uint8_t *command_arguments(Arena *arena, int bytes) {
  uint8_t *room = arena_alloc(arena, (size_t)round_up(bytes + 1, ARGUMENT_ALIGNMENT) + ARGUMENT_ALIGNMENT - 16, 1);
  return room + -(uintptr_t)room % ARGUMENT_ALIGNMENT;
}

static _Noreturn void fail_to_launch(const Command *command, CudaResult result) {
  const Launch *launch = &command->step->launch;
  const Label *label = command->step->label;
  Cleanup note;
  note_push(&note, arena_printf(arena_open(), "%s for node '%s' (grid %ux%ux%u, %d threads, %d shared bytes)",
                                label && label->tactic ? label->tactic : "a kernel",
                                label && label->nodes.count ? label->nodes.items[0] : "", command->grid[0],
                                command->grid[1], command->grid[2], launch->threads, launch->shared_bytes));
  driver_fail("cuLaunchKernelEx", result);
}

static void launch_kernel(const Command *command, CudaStream stream) {
  const Launch *launch = &command->step->launch;
  CudaLaunchAttribute attributes[3] = {0};
  unsigned count = 0;
  if (launch->cluster) {
    attributes[count].id = LAUNCH_CLUSTER;
    for (int axis = 0; axis < 3; ++axis) attributes[count].value.cluster[axis] = axis ? 1 : (unsigned)launch->cluster;
    ++count;
  }
  if (launch->cooperative) {
    attributes[count].id = LAUNCH_COOPERATIVE;
    attributes[count++].value.cooperative = 1;
  }
  if (command->overlaps && (driver()->version >= FIRST_VERSION_TO_CAPTURE_OVERLAP || !device_is_capturing(stream))) {
    attributes[count].id = LAUNCH_OVERLAP;
    attributes[count++].value.overlap = 1;
  }
  const CudaLaunchConfig config = {.grid = {command->grid[0], command->grid[1], command->grid[2]},
                                   .block = {(unsigned)launch->threads, 1, 1},
                                   .shared_bytes = (unsigned)launch->shared_bytes,
                                   .stream = stream,
                                   .attributes = count ? attributes : NULL,
                                   .attribute_count = count};
  void *parameters[] = {command->arguments};
  const CudaResult result = driver()->LaunchKernelEx(&config, command->function, parameters, NULL);
  if (result != DRIVER_SUCCESS) fail_to_launch(command, result);
}

static void call_plugin(const Command *command, CudaStream stream) {
  if (!(command->plugin->flags & (FERRULE_PLUGIN_CAPTURABLE | FERRULE_PLUGIN_CALLER_MAY_CAPTURE)) &&
      device_is_capturing(stream))
    fail(FERRULE_INVALID_ARGUMENT, "the plugin %s cannot run while its stream is being captured",
         command->plugin->op_type);
  plugin_check(command->plugin, FERRULE_DEVICE_ERROR, command->plugin->enqueue(command->call, stream));
}

void command_issue(const Command *command, CudaStream stream) {
  const Label *label = command->step->label;
  Range range = {0};
  if (label && label->nodes.count) range_open(&range, label->nodes.items[0]);
  switch (command->step->kind) {
  case STEP_LAUNCH: launch_kernel(command, stream); break;
  case STEP_EXTERNAL: call_plugin(command, stream); break;
  case STEP_COPY: device_copy(command->to, command->from, command->bytes, stream); break;
  default: device_fill(command->to, 0, command->bytes, stream); break;
  }
  range_close(&range);
}

static CudaCopySide copy_side(DeviceAddress address, size_t bytes) {
  return (CudaCopySide){.memory_type = MEMORY_TYPE_DEVICE, .device = address, .pitch = bytes, .height = 1};
}

// A node's cluster and its edges are not among these parameters, and stay as they were captured.
bool command_patch(const Command *command, CudaGraphExec graph, CudaContext context) {
  if (!command->node || command->plugin) return false;
  const size_t bytes = command->bytes;
  if (command->step->kind == STEP_COPY) {
    const CudaCopyNode copy = {copy_side(command->from, bytes), copy_side(command->to, bytes), bytes, 1, 1};
    return driver()->GraphExecMemcpyNodeSetParams(graph, command->node, &copy, context) == DRIVER_SUCCESS;
  }
  if (command->step->kind == STEP_FILL) {
    const CudaFillNode fill = {.to = command->to, .pitch = bytes, .element_bytes = 1, .width = bytes, .height = 1};
    return driver()->GraphExecMemsetNodeSetParams(graph, command->node, &fill, context) == DRIVER_SUCCESS;
  }
  const Launch *launch = &command->step->launch;
  void *parameters[] = {command->arguments};
  const CudaKernelNode kernel = {.function = command->function,
                                 .grid = {command->grid[0], command->grid[1], command->grid[2]},
                                 .block = {(unsigned)launch->threads, 1, 1},
                                 .shared_bytes = (unsigned)launch->shared_bytes,
                                 .parameters = parameters};
  return driver()->GraphExecKernelNodeSetParams(graph, command->node, &kernel) == DRIVER_SUCCESS;
}
