// The built-in plugins, which are created by name through the registry.
#ifndef NV_INFER_PLUGIN_H
#define NV_INFER_PLUGIN_H

#include "NvInfer.h"
#include "NvInferPluginUtils.h"

// They are in the registry from the start. This also enters them under `pluginNamespace`.
extern "C" TENSORRTAPI bool initLibNvInferPlugins(void *logger, char const *pluginNamespace);

#endif
