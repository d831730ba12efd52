// The process's plugins, and what a graph or a plan keeps of a node that uses one.
#pragma once

#include "base/arena.h"
#include "ferrule_plugin.h"

// Any thread may call these.
void plugin_register(const ferrule_plugin *plugin);
void plugin_load(const char *path);
const ferrule_plugin *plugin_find(const char *domain, const char *op_type); // NULL if there is none
const ferrule_plugin *plugin_at(int index);                                 // NULL past the last

#define ANY_DOMAIN "*"
// NULL for a member that the plugin's version of the structure lacks.
#define PLUGIN_MEMBER(plugin, member)                                                                                  \
  ((plugin)->struct_size > offsetof(ferrule_plugin, member) ? (plugin)->member : NULL)

typedef struct PluginUse {
  const char *domain, *op_type;
  int version;
  Vec(ferrule_tensor) attributes;
} PluginUse;

// Fails unless that version is registered, and can run on that side.
const ferrule_plugin *plugin_require(const PluginUse *use, bool on_gpu);

// A call with the use's attributes. `tensors` has the inputs and then the outputs.
ferrule_plugin_call plugin_call(const PluginUse *use, const ferrule_plugin_tensor *tensors, int input_count,
                                int output_count);

// Fails with a message that one of the plugin's functions returned, unless it is NULL.
void plugin_check(const ferrule_plugin *plugin, ferrule_status status, const char *message);
