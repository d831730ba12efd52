#include "base/plugin.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>

enum { MOST_PLUGINS = 1024 };

// Entries are only added, so readers need no lock.
static const ferrule_plugin *plugins[MOST_PLUGINS];
static atomic_int plugin_count;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;

const ferrule_plugin *plugin_find(const char *domain, const char *op_type) {
  for (int i = 0, count = plugin_count; i < count; ++i)
    if (!strcmp(plugins[i]->op_type, op_type) && !strcmp(plugins[i]->domain, domain)) return plugins[i];
  return NULL;
}

const ferrule_plugin *plugin_at(int index) { return index < plugin_count ? plugins[index] : NULL; }

void plugin_register(const ferrule_plugin *plugin) {
  if (plugin->struct_size < offsetof(ferrule_plugin, reference) + sizeof plugin->reference)
    fail(FERRULE_INVALID_ARGUMENT, "a plugin's struct_size must be sizeof(ferrule_plugin)");
  if (plugin->interface_version != FERRULE_PLUGIN_INTERFACE)
    fail(FERRULE_UNSUPPORTED, "a plugin is for version %d of the interface, and this release has version %d",
         plugin->interface_version, FERRULE_PLUGIN_INTERFACE);
  if (!plugin->domain || !plugin->op_type || !plugin->infer || (!plugin->enqueue && !plugin->reference))
    fail(FERRULE_INVALID_ARGUMENT, "a plugin needs a domain, an op_type, infer, and enqueue or reference");
  pthread_mutex_lock(&adding);
  const ferrule_plugin *known = plugin_find(plugin->domain, plugin->op_type);
  const bool full = plugin_count == MOST_PLUGINS;
  if (!known && !full) {
    plugins[plugin_count] = plugin;
    ++plugin_count;
  }
  pthread_mutex_unlock(&adding);
  if (known && known != plugin)
    fail(FERRULE_INVALID_ARGUMENT, "another plugin for %s of domain '%s' is registered already", plugin->op_type,
         plugin->domain);
  if (!known && full) fail(FERRULE_LIMIT_EXCEEDED, "there are more than %d plugins", MOST_PLUGINS);
}

void plugin_load(const char *path) {
  Arena *scratch = arena_open();
  // Without a slash, the loader would search the system's folders and not this one.
  void *library = dlopen(strchr(path, '/') ? path : arena_printf(scratch, "./%s", path), RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    const char *reason = dlerror();
    fail(FERRULE_IO_ERROR, "cannot load the plugin library %s%s", reason,
         strstr(reason, "libnvinfer.so") ? ". It was linked with TensorRT: compile it against Ferrule's headers" : "");
  }
  const ferrule_plugin *(*listed)(int32_t);
  void (*register_creators)(void *library); // of Ferrule's libnvinfer, which a TensorRT plugin library is linked with
  *(void **)&listed = dlsym(library, "ferrule_plugin_at");
  *(void **)&register_creators = dlsym(library, "ferrule_tensorrt_register_library");
  if (!listed && !register_creators) {
    dlclose(library);
    fail(FERRULE_INVALID_ARGUMENT,
         "%s is not a Ferrule plugin library: it does not define ferrule_plugin_at, and is not linked with Ferrule's "
         "libnvinfer",
         path);
  }
  if (register_creators) register_creators(library);
  Cleanup note;
  note_push(&note, path);
  const ferrule_plugin *plugin;
  for (int32_t i = 0; listed && i <= MOST_PLUGINS && (plugin = listed(i)); ++i) plugin_register(plugin);
  cleanup_pop(&note);
  arena_close(scratch);
}

const ferrule_plugin *plugin_require(const PluginUse *use, bool on_gpu) {
  const ferrule_plugin *plugin = plugin_find(use->domain, use->op_type);
  if (!plugin)
    fail(FERRULE_UNSUPPORTED, "the engine needs the plugin %s of domain '%s': load its library first", use->op_type,
         use->domain);
  if (plugin->version != use->version)
    fail(FERRULE_UNSUPPORTED, "the engine needs version %d of the plugin %s, but version %d is loaded", use->version,
         use->op_type, plugin->version);
  if (on_gpu ? !plugin->enqueue : !plugin->reference)
    fail(FERRULE_UNSUPPORTED, "the plugin %s cannot run on %s", use->op_type,
         on_gpu ? "a GPU" : "the host: it has no reference");
  return plugin;
}

ferrule_plugin_call plugin_call(const PluginUse *use, const ferrule_plugin_tensor *tensors, int input_count,
                                int output_count) {
  return (ferrule_plugin_call){.struct_size = sizeof(ferrule_plugin_call),
                               .attributes = use->attributes.items,
                               .inputs = tensors,
                               .outputs = tensors + input_count,
                               .attribute_count = use->attributes.count,
                               .input_count = input_count,
                               .output_count = output_count,
                               .plugin = plugin_find(use->domain, use->op_type)};
}

void plugin_check(const ferrule_plugin *plugin, ferrule_status status, const char *message) {
  if (message) fail(status, "the plugin %s says: %s", plugin->op_type, message);
}
