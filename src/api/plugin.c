#include "base/plugin.h"

#include "api/api.h"

static void register_one(void *plugin) {
  api_require(plugin, "plugin");
  plugin_register(plugin);
}

ferrule_status ferrule_plugin_register(const ferrule_plugin *plugin) { return api_call(register_one, (void *)plugin); }

static void load(void *path) {
  api_require(path, "path");
  plugin_load(path);
}

ferrule_status ferrule_plugin_load(const char *path) { return api_call(load, (void *)path); }
