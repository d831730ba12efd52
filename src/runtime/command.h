// A launch, a copy, a fill or a call to a plugin, with every size and address worked out.
#pragma once

#include "plan/plan.h"
#include "runtime/device.h"

typedef struct Command {
  const Step *step;
  int main_step; // the one of the main block that it is, or is within
  CudaFunction function;
  unsigned grid[3];
  bool overlaps;
  uint8_t *arguments;
  DeviceAddress to, from;
  size_t bytes;
  const ferrule_plugin *plugin;
  ferrule_plugin_call *call;
  CudaGraphNode node; // in its schedule's graph, if it can change and the driver named one
  bool movable;       // it holds an address or a value that can change between runs
  bool stale;         // it has changed since its node was set
} Command;

// Zeroed room for a kernel's parameter, aligned and padded as one that holds tensor maps is.
uint8_t *command_arguments(Arena *arena, int bytes);

void command_issue(const Command *command, CudaStream stream);

// Brings the command's node up to date. Returns false if the driver cannot, as for a copy from another kind of memory.
bool command_patch(const Command *command, CudaGraphExec graph, CudaContext context);
